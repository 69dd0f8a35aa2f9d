"""A model's tables and linear layers, and their bytes at each precision."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from fbgemm_gpu import _native
from fbgemm_gpu._storage.delta import quantized
from fbgemm_gpu.ops._packed_layout import FORMATS, Layout
from fbgemm_gpu.ops.rowmap._index import FREE
from fbgemm_gpu.ops.tbe._codecs import decode
from fbgemm_gpu.ops.tbe._layout import DTYPES, Feature, RowFormat, row_bytes

PRECISIONS = ("int4", "int8", "bf16_dynamic", "bf16", "fp16", "fp32")
_LARGEST_HALF = 65504
_PANEL = 16
_CHUNK_VALUES = 1 << 20  # of a table, converted at a time


class Stored(NamedTuple):
    precision: str
    data: Tensor  # uint8
    words: tuple[int, ...]  # what the plan says of it
    bias: Tensor | None = None  # in place of a layer's own
    note: str = ""


@dataclass(eq=False)
class Layer:
    name: str
    weight: Tensor  # [outputs, inputs]
    bias: Tensor
    relu: bool = False
    # What a layer that the model had packed already is served as, unless it is asked otherwise.
    packed: Stored | None = None
    repeats: int = 1  # for each item

    @property
    def work(self) -> int:
        return self.weight.numel() * self.repeats

    def exact(self) -> Stored:
        return self.packed or self.stored("fp32")

    def default(self) -> Stored:
        outputs, inputs = self.weight.shape
        # Quantizing the input of so small a layer takes longer than multiplying it.
        is_small = inputs < 32 or outputs < 8 or (self.repeats > 1 and inputs * outputs < 4096)
        if self.packed or is_small or not self.weight.isfinite().all():
            return self.exact()
        return self.stored("int8" if inputs < 1 << 16 else "bf16")

    def fits_fp16(self) -> bool:
        return bool(self.weight.abs().max() < _LARGEST_HALF)

    def stored(self, precision: str) -> Stored:
        if precision == "fp32":
            padded = torch.nn.functional.pad(self.weight, (0, 0, 0, -len(self.weight) % _PANEL))
            panels = padded.unflatten(0, (-1, _PANEL)).mT.flatten()
            return Stored(precision, panels.clone().view(torch.uint8), (0, False))
        format = FORMATS.index(precision.removesuffix("_dynamic"))
        packed = torch.ops.fbgemm._pack_weights(self.weight, format, True, 0)
        return packed_layer(packed, precision in ("int8", "bf16_dynamic"))

    def fitted(self, inputs: Tensor, is_balanced: bool, headroom: int = 0) -> Stored:
        """In int8, for inputs like these [N, inputs]. The bias makes up for the mean error.

        headroom: as in ``fbgemm_cpu::PackedWeights``, which costs the codes about a bit.
        """
        inputs = inputs.nan_to_num(0, 0, 0)
        factors = self._balance(inputs) if is_balanced else torch.ones(1)
        weight = self.weight * factors
        scales = _scales_with_headroom(weight, headroom) if headroom else weight.abs().amax(1) / 127
        scales = scales.clamp(min=torch.finfo(torch.float32).tiny)[:, None]
        codes = (weight / scales).round()
        bias = self.bias + (weight - codes * scales) @ (inputs.mean(0) / factors)
        zeros = torch.zeros(1, dtype=torch.int32)
        parts = [torch.ops.fbgemm._pack_weight_codes(codes.char(), scales.flatten(), zeros)]
        parts += [(1 / factors).view(torch.uint8)] * is_balanced
        note = "; inputs balanced" * is_balanced + f"; headroom {headroom}" * bool(headroom)
        return Stored("int8", torch.cat(parts), (2, is_balanced), bias, note)

    def _balance(self, inputs: Tensor) -> Tensor:
        """Factors by which the largest inputs are scaled down, and their weights up.

        One scale serves a row of inputs, so a few large ones leave the others few codes. The two
        roundings share that harm, as in SmoothQuant. No input is scaled up, or below the median,
        since a small example may not show how large it gets.
        """
        sizes, weights = inputs.abs().amax(0), self.weight.abs().amax(0)
        excess = (sizes / sizes[sizes > 0].nanmedian()).nan_to_num(1).clamp(min=1)
        factors = (excess * weights.median() / weights).nan_to_num(1).sqrt()
        return factors.clamp(min=1).minimum(excess)


def _scales_with_headroom(weight: Tensor, lines: int) -> Tensor:
    """Codes of one sign that share a 16-bit sum stay within 128, though each may round up."""
    padded = torch.nn.functional.pad(weight, (0, -weight.shape[1] % (4 * lines)))
    groups = padded.view(len(weight), -1, lines, 2, 2)
    one_sided = (groups.abs().sum((2, 4)) + groups.sum((2, 4)).abs()) / 2
    return one_sided.amax((1, 2)) / (127.9 - lines)


def packed_layer(packed: Tensor, is_dynamic: bool) -> Stored:
    format = Layout.of(packed).format
    precision = "bf16_dynamic" if is_dynamic and format == "bf16" else format
    return Stored(precision, packed, (2 if is_dynamic else 1, False))


@dataclass(eq=False)
class Table:
    module: str
    number: int | None  # among the module's tables, if it has several
    rows: Tensor  # [rows, stride] bytes, in the model's own memory
    feature: Feature
    map: Sequence[Tensor] = ()  # if it is keyed by raw ids: the counts, the index and the headers

    @property
    def name(self) -> str:
        return self.module if self.number is None else f"{self.module}.{self.number}"

    def other_parts(self) -> list[Tensor]:
        """Those that follow its rows. It has had no delta."""
        counts, *arrays = self.map or [torch.zeros(4, dtype=torch.int64)]
        return [torch.nn.functional.pad(counts, (2, 0)), *(array.clone() for array in arrays)]

    @property
    def work(self) -> int:
        """Fetching a value takes as long as a few hundred multiplications."""
        return 256 * self.feature.dim

    def exact(self) -> Stored:
        return _stored_table(self.rows, self.feature)

    def default(self) -> Stored:
        # A scale and a bias would outweigh a narrow row.
        if self.feature.row_bytes <= self.feature.dim + 12 or self.feature.rows == 0:
            return self.stored(RowFormat(self.feature.format).name.lower())
        return self.stored("int8")

    def fits_fp16(self) -> bool:
        return all(chunk.abs().max() < _LARGEST_HALF for chunk in self._chunks())

    def stored(self, precision: str) -> Stored:
        format = RowFormat[precision.removesuffix("_dynamic").upper()]
        if format == self.feature.format:
            return self._kept(_table_bytes(*self.rows.shape).copy_(self.rows), self.feature)
        pair = 8 if format == RowFormat.INT8 and not self._suits_fp16_scales() else 4
        count, dim = self.feature.rows, self.feature.dim
        feature = Feature(0, 0, count, dim, row_bytes(format, dim, pair), format, 4, 7, pair)
        data, done = _table_bytes(count, feature.stride), 0
        for chunk in self._chunks():
            data[done : done + len(chunk)] = _encoded(chunk, feature)
            done += len(chunk)
        return self._kept(data, feature)

    def _kept(self, data: Tensor, feature: Feature) -> Stored:
        if self.map:  # a row that was removed must not reach the file
            data[self.map[2][:, 1] == FREE] = 0
        return _stored_table(data, feature)

    def _chunks(self) -> Iterator[Tensor]:
        feature, dtype = self.feature, DTYPES.get(self.feature.format)
        step = max(1, _CHUNK_VALUES // feature.dim)
        for first in range(0, feature.rows, step):
            part = self.rows[first : first + step, : feature.row_bytes]
            yield part.contiguous().view(dtype).float() if dtype else decode(feature, part)

    def _suits_fp16_scales(self) -> bool:
        """Whether FP16 holds each row's bias, and its scale or else a negligible row."""
        largest = max((float(chunk.abs().max()) for chunk in self._chunks()), default=1)
        return 0.01 < largest < _LARGEST_HALF


def _table_bytes(rows: int, stride: int) -> Tensor:
    data = torch.empty(rows, stride, dtype=torch.uint8)
    _native.advise_huge_pages(data)
    return data


def _encoded(values: Tensor, feature: Feature) -> Tensor:
    if feature.scale_bias_bytes == 4:
        return quantized(values, feature.format)
    # Not by FBGEMM's formula, whose epsilon would swamp tiny values.
    low, high = values.aminmax(dim=1, keepdim=True)
    scale = (high - low) / 255
    codes = ((values - low) / scale).nan_to_num(0).round().byte()
    return torch.cat([torch.cat([scale, low], 1).view(torch.uint8), codes], 1)


def _stored_table(data: Tensor, feature: Feature) -> Stored:
    return Stored(RowFormat(feature.format).name.lower(), data, tuple(feature[2:]))
