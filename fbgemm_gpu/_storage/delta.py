"""The bytes of a delta, which fbgemm_cpu/delta.h describes, and the rule for their order."""

import math
import struct
import zlib
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from fbgemm_gpu._core.errors import ensure
from fbgemm_gpu.ops.tbe._layout import CODE_BITS, DTYPES, Feature, RowFormat, row_bytes

# Raise it when the bytes change, here and in C++, and keep reading the older ones.
FORMAT_VERSION = 1
_MAGIC, _HEAD, _CHECKSUM = b"FBGDELTA", struct.Struct("<8s5q"), struct.Struct("<I")
_DAMAGED = "the delta is damaged or cut short"
_FORMATS = {own.name.lower(): own for own in RowFormat if own < RowFormat.FP8}


def format_named(name: str) -> RowFormat:
    ensure(name in _FORMATS, f"format must be one of {', '.join(_FORMATS)}, not {name!r}")
    return _FORMATS[name]


def unpadded(format: int, dim: int) -> Feature:
    """The layout of a delta's rows: the serving modules' own, with no padding."""
    return Feature(0, 0, 0, dim, row_bytes(format, dim, 4), format)


def quantized(rows: Tensor, format: int) -> Tensor:
    """[N, dim] floats as uint8 [N, bytes], with the bits that the converter gives."""
    if format in DTYPES:
        return rows.to(DTYPES[format]).contiguous().view(torch.uint8)
    rows, bits = rows.float(), CODE_BITS[format]
    if bits == 8:
        packed = torch.ops.fbgemm.FloatToFused8BitRowwiseQuantized(rows)
        pair = packed[:, -8:].clone(memory_format=torch.contiguous_format).view(torch.float32)
        return torch.cat([pair.half().view(torch.uint8), packed[:, :-8]], 1)
    # Copies of a value fill the last byte, and leave the row's range as it is.
    rows = torch.cat([rows, rows[:, :1].expand(-1, -rows.shape[1] % (8 // bits))], 1)
    return torch.ops.fbgemm.FloatToFusedNBitRowwiseQuantizedSBHalf(rows, bits).roll(4, 1)


def layout_text(layout: Feature) -> str:
    order = ", scale last" * bool(layout.scale_bias_last and layout.format in CODE_BITS)
    return f"{layout.dim} {RowFormat(layout.format).name} values in {layout.row_bytes} bytes{order}"


def require_same_layout(given: Feature, served: Feature, whose: str, table: int) -> None:
    theirs, ours = layout_text(given), layout_text(served)
    ensure(theirs == ours, f"{whose} rows have {theirs}, but those of table {table} have {ours}")


class TableDelta(NamedTuple):
    layout: Feature
    ids: Tensor
    removed: Tensor
    rows: Tensor  # uint8 [ids, bytes]


@dataclass(frozen=True)
class Delta:
    """What changed in one stream between two marks. From mark 0 that is the whole tables."""

    stream: int
    since: int
    until: int
    tables: list[TableDelta]

    def as_bytes(self) -> bytes:
        marks, tables = (self.stream, self.since, self.until), self.tables
        shapes = [[t.layout.format, t.layout.dim, len(t.ids), len(t.removed)] for t in tables]
        arrays = [torch.tensor(shapes, device="cpu")]
        arrays += [ids for t in tables for ids in (t.ids, t.removed)] + [t.rows for t in tables]
        parts: list[Any] = [_HEAD.pack(_MAGIC, FORMAT_VERSION, *marks, len(tables))]
        parts += [array.contiguous().view(-1).numpy().data for array in arrays]
        checksum = 0
        for part in parts:
            checksum = zlib.crc32(part, checksum)
        return b"".join([*parts, _CHECKSUM.pack(checksum)])

    @staticmethod
    def from_bytes(data: bytes) -> "Delta":
        ensure(
            isinstance(data, bytes | bytearray | memoryview) and data[:8] == _MAGIC,
            "this is no delta: give the bytes that DeltaStream.export returned",
        )
        ensure(len(data) >= _HEAD.size + _CHECKSUM.size, _DAMAGED)
        _, version, stream, since, until, count = _HEAD.unpack_from(data)
        ensure(
            version <= FORMAT_VERSION,
            f"the delta has format {version}, but this release reads up to {FORMAT_VERSION}: "
            "install a newer one",
        )
        body = memoryview(data)[: -_CHECKSUM.size]
        ensure(_CHECKSUM.pack(zlib.crc32(body)) == data[len(body) :], _DAMAGED)
        ensure(stream and 0 <= since < until and count > 0, _DAMAGED)
        rest = body[_HEAD.size :]

        def take(dtype: Any, *shape: int) -> Tensor:
            nonlocal rest
            size = np.dtype(dtype).itemsize * math.prod(shape)
            ensure(0 <= size <= len(rest), _DAMAGED)
            own, rest = rest[:size], rest[size:]
            return torch.from_numpy(np.frombuffer(own, dtype).reshape(shape).copy())

        heads = []
        for format, dim, changed, removed in take(np.int64, count, 4).tolist():
            ensure(1 <= dim <= 2**31, _DAMAGED)
            heads.append((unpadded(format, dim), take(np.int64, changed), take(np.int64, removed)))
        tables = [TableDelta(*own, take(np.uint8, len(own[1]), own[0].stride)) for own in heads]
        ensure(not len(rest), _DAMAGED)
        return Delta(stream, since, until, tables)

    def require_fits(self, layouts: list[Feature], position: list[int]) -> None:
        """`position` is the stream and the mark of the last delta that the tables took, or 0s."""
        ensure(
            len(layouts) == len(self.tables),
            f"the delta has {len(self.tables)} tables, but the module has {len(layouts)}",
        )
        for number, (table, served) in enumerate(zip(self.tables, layouts, strict=True)):
            require_same_layout(table.layout, served, "the delta's", number)
        stream, mark = position
        if stream != self.stream:
            reason = "follows another trainer" if stream else "has had none"
            ensure(
                self.since == 0,
                f"the delta is out of order: the table needs a whole one first, as it {reason}",
            )
        else:
            ensure(
                self.since <= mark < self.until,
                f"the delta is out of order: it leads from mark {self.since} to {self.until}, but "
                f"the table is at {mark}",
            )
