"""A `layout` tensor, checked once and kept on the device as one record for each feature."""

from collections import defaultdict
from functools import cached_property, lru_cache
from itertools import accumulate
from math import gcd
from typing import NamedTuple

import numpy as np
import torch
import triton
import triton.language as tl
from torch import Tensor

from fbgemm_gpu.kernels import _tiles
from fbgemm_gpu.kernels._launch import divide_up
from fbgemm_gpu.kernels._memory import once_per_stream, upload
from fbgemm_gpu.kernels.tbe._codecs import BYTES, WIDEST_LOAD, Codec
from fbgemm_gpu.ops._checks import require
from fbgemm_gpu.ops.tbe._layout import (
    CODE_BITS,
    DTYPES,
    Feature,
    RowFormat,
    bytes_of,
    features_of,
    stacked_tables,
)

# A record's fields. HEIGHT is the table's rows, and COLUMN the feature's place in pooled output.
OFFSET, STRIDE, DIM, HEIGHT, FIRST_ROW, FIRST_VALUE, COLUMN, TABLE = map(tl.constexpr, range(8))
_FIELDS = tl.constexpr(8)


@triton.jit
def field(records: tl.tensor, feature: tl.tensor, FIELD: tl.constexpr) -> tl.tensor:
    return tl.load(records + feature * _FIELDS + FIELD)


class Group(NamedTuple):
    """Features that one launch of the lookup serves."""

    codec: Codec
    tile: _tiles.Tile
    column_tiles: int
    features: list[int]
    members: Tensor  # `features`, on the device


def _check(feature: Feature, first: Feature) -> None:
    name = f"table {feature.table}"
    require(feature == first, f"the features of {name} disagree on how it is stored")
    require(
        feature.stride >= feature.row_bytes and min(feature.rows, feature.offset) >= 0,
        f"{name} has {feature.rows} rows of {feature.stride} bytes from byte {feature.offset}, "
        f"but a row takes {feature.row_bytes} bytes and no number may be negative",
    )
    require(
        feature.format not in CODE_BITS or feature.scale_bias_bytes in (4, 8),
        f"{name} has a scale and bias of {feature.scale_bias_bytes} bytes, not 4 or 8",
    )
    bits, bias = feature.exponent_bits, feature.exponent_bias
    require(
        feature.format != RowFormat.FP8 or (1 <= bits <= 7 and 2**bits - 128 <= bias <= 120),
        f"{name} has {bits} exponent bits and a bias of {bias}, which FP32 cannot hold",
    )


class Tables:
    def __init__(self, features: list[Feature], device: torch.device, as_bytes: bool) -> None:
        stacked = stacked_tables(features)
        for feature in features:
            _check(feature, stacked[feature.table].feature)
        self.count, self.tallest = len(stacked), max(feature.rows for feature in features)
        self.rows = sum(table.feature.rows for table in stacked.values())
        self.values = sum(table.feature.rows * table.feature.dim for table in stacked.values())
        self.last = max(features, key=lambda f: f.offset + f.rows * f.stride)
        self._size = self.last.offset + self.last.rows * self.last.stride
        self._dtypes = {torch.uint8, DTYPES.get(self.last.format)}
        if any(feature.format != self.last.format for feature in features):
            self._dtypes = {torch.uint8}
        if as_bytes:
            features = [f._replace(dim=f.row_bytes, format=BYTES) for f in features]
        self.features, self.device = features, device
        dims = [feature.dim for feature in features]
        self.dims = np.array(dims)
        self.widest, self.has_one_dim = max(dims), len(set(dims)) == 1
        self.dim_align = gcd(WIDEST_LOAD, *dims)
        *columns, self.total_dim = accumulate(dims, initial=0)
        records = [
            (f.offset, f.stride, f.dim, f.rows, *stacked[f.table][1:], column, f.table)
            for f, column in zip(features, columns, strict=True)
        ]
        self.records = upload(records, device)

    @cached_property
    def codec(self) -> Codec | None:
        return Codec.of(self.features)

    @cached_property
    def groups(self) -> list[Group]:
        by_kind = defaultdict(list)
        for number, feature in enumerate(self.features):
            by_kind[Codec.unaligned(feature), _tiles.LOOKUP.tile(feature.dim)].append(number)
        groups = []
        for (_, tile), numbers in by_kind.items():
            own = [self.features[number] for number in numbers]
            codec, widest = Codec.of(own), max(feature.dim for feature in own)
            assert codec is not None
            column_tiles, members = divide_up(widest, tile.columns), upload(numbers, self.device)
            groups.append(Group(codec, tile, column_tiles, numbers, members))
        return groups

    def bytes_in(self, weights: Tensor) -> Tensor:
        """The flat bytes of `weights`, which must hold every table."""
        is_plain = weights.dtype in self._dtypes and weights.dim() and weights.is_contiguous()
        if is_plain and 0 < self._size <= weights.nbytes:
            return weights if weights.dtype == torch.uint8 else weights.view(torch.uint8)
        stored = bytes_of(weights, [self.last])
        self.last.padded_rows(stored)
        return stored


@once_per_stream
def checked_tables(device: torch.device, content: bytes, as_bytes: bool) -> Tables:
    layout = torch.frombuffer(bytearray(content), dtype=torch.int64)
    return Tables(features_of(layout.view(-1, len(Feature._fields))), device, as_bytes)


def _content_of(layout: Tensor) -> bytes:
    content = (layout if layout.is_cpu else layout.cpu()).numpy()
    if content.shape[1:] != (len(Feature._fields),) or not content.size or content.dtype != "int64":
        features_of(layout)  # raises
    return content.tobytes()


@lru_cache(maxsize=256)
def _content_at(address: int, version: int, layout: Tensor) -> bytes:
    return _content_of(layout)


def tables_of(layout: Tensor, device: torch.device, as_bytes: bool = False) -> Tables:
    """With `as_bytes`, each stored byte of a row counts as one of its values."""
    if layout.is_inference():  # it has no version
        return checked_tables(device, _content_of(layout), as_bytes)
    return checked_tables(device, _content_at(layout.data_ptr(), layout._version, layout), as_bytes)
