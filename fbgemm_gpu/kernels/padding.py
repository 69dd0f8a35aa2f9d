"""Conversions between padded tensors and jagged ones with one jagged dimension."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from fbgemm_gpu.kernels._indexing import count_up_to
from fbgemm_gpu.kernels._rows import WORDS, are_indices, are_rows, copied_rows
from fbgemm_gpu.ops._segments import check_offsets


@triton.jit
def _jagged_row(rows: tl.tensor, live: tl.tensor, arguments: tl.tuple) -> tuple[tl.tensor, ...]:
    offsets, length = arguments
    source = tl.load(offsets + rows // length, live, other=0) + rows % length
    return source, live & (source < tl.load(offsets + rows // length + 1, live, other=0))


@triton.jit
def _padded_row(rows: tl.tensor, live: tl.tensor, arguments: tl.tuple) -> tuple[tl.tensor, ...]:
    offsets, segments, length = arguments
    segment = count_up_to(offsets, segments + 1, rows) - 1
    live &= (segment >= 0) & (segment < segments)
    place = rows - tl.load(offsets + segment, live, other=0)
    return segment * length + place, live & (place < length)


def _is_one_level(offsets: list[Tensor]) -> bool:
    return len(offsets) == 1 and offsets[0].numel() > 0 and are_indices(*offsets)


def _pad(values: Tensor, offsets: list[Tensor], lengths: list[int], padding: Tensor) -> Tensor:
    if not (_is_one_level(offsets) and are_rows(values) and len(lengths) == 1 and lengths[0] >= 0):
        return NotImplemented
    fill = int(padding.to(values.dtype).view(WORDS[values.element_size()]))
    segments, arguments = offsets[0].numel() - 1, (offsets[0].contiguous(), lengths[0])
    padded = copied_rows(values, segments * lengths[0], _jagged_row, arguments, fill)
    return padded.view(segments, lengths[0], *values.shape[1:])


def jagged_to_padded_dense(
    values: Tensor, offsets: list[Tensor], max_lengths: list[int], padding_value: float = 0.0
) -> Tensor:
    padding = torch.tensor(padding_value, dtype=torch.float64, device="cpu")
    return _pad(values, offsets, max_lengths, padding)


def jagged_1d_to_dense(values: Tensor, offsets: Tensor, length: int, padding_value: int) -> Tensor:
    padding = torch.tensor(padding_value, device="cpu")
    return _pad(values, [offsets], [length], padding) if values.dim() == 1 else NotImplemented


def jagged_2d_to_dense(values: Tensor, offsets: Tensor, length: int) -> Tensor:
    return jagged_to_padded_dense(values, [offsets], [length])


def dense_to_jagged_forward(
    dense: Tensor, offsets: list[Tensor], total_L: int | None = None
) -> Tensor:
    if not (_is_one_level(offsets) and are_rows(dense) and dense.dim() >= 2):
        return NotImplemented
    if total_L is None:
        total_L = int(check_offsets(offsets[0], "x_offsets")[-1])
    if total_L < 0 or len(dense) != offsets[0].numel() - 1:
        return NotImplemented
    arguments = offsets[0].contiguous(), *dense.shape[:2]
    return copied_rows(dense, total_L, _padded_row, arguments, dims=2)


jagged_to_padded_dense_backward = dense_to_jagged_forward
