"""Prefix sums and sums of segments."""

import torch
import triton.language as tl
from torch import Tensor

from fbgemm_gpu.kernels import _tiles
from fbgemm_gpu.kernels._indexing import program
from fbgemm_gpu.kernels._launch import kernel, launch
from fbgemm_gpu.kernels._numbers import narrowed, widened
from fbgemm_gpu.kernels._rows import are_indices
from fbgemm_gpu.ops.jagged._common import REAL_DTYPES


# PyTorch's own scan is tuned. These leave out the twins' test for overflow, which would wait.
def inclusive_cumsum(terms: Tensor) -> Tensor:
    if not are_indices(terms):
        return NotImplemented
    return terms.flatten().cumsum(0, dtype=terms.dtype).view(terms.shape)


def exclusive_cumsum(terms: Tensor) -> Tensor:
    return inclusive_cumsum(terms).sub_(terms) if are_indices(terms) else NotImplemented


def complete_cumsum(terms: Tensor) -> Tensor:
    if not are_indices(terms) or terms.dim() not in (1, 2):
        return NotImplemented
    sums = terms.new_empty(*terms.shape[:-1], terms.shape[-1] + 1)
    sums[..., 0].zero_()
    torch.cumsum(terms, -1, dtype=terms.dtype, out=sums[..., 1:])
    return sums


@kernel
def _sum_segments(
    values: tl.tensor,
    offsets: tl.tensor,
    sums: tl.tensor,
    batch_size: tl.int64,
    size: tl.int64,
    WIDE: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:
    first = tl.maximum(tl.load(offsets + program()).to(tl.int64) * batch_size, 0)
    end = tl.minimum(tl.load(offsets + program() + 1).to(tl.int64) * batch_size, size)
    totals = tl.zeros([ROWS], WIDE)
    while first < end:
        at = first + tl.arange(0, ROWS)
        totals += widened(tl.load(values + at, at < end, other=0.0)).to(WIDE)
        first += ROWS
    total = tl.sum(totals)
    if sums.dtype.element_ty.primitive_bitwidth == 16:
        total = total.to(tl.float32)
    tl.store(sums + program(), narrowed(total, sums.dtype.element_ty))


def segment_sum_csr(batch_size: int, csr_seg: Tensor, values: Tensor) -> Tensor:
    is_summable = values.dtype in REAL_DTYPES or are_indices(values)
    if not (is_summable and are_indices(csr_seg) and csr_seg.numel() and batch_size >= 0):
        return NotImplemented
    sums, wide = values.new_empty(csr_seg.numel() - 1), values.is_floating_point()
    launch(
        *(_sum_segments, len(sums), _tiles.ELEMENTS.tile(), values.detach().contiguous()),
        *(csr_seg.contiguous(), sums, batch_size, values.numel()),
        WIDE=tl.float64 if wide else tl.int64,
    )
    return sums
