"""Prefix sums and sums of segments. Results keep the input's dtype."""

import math
from typing import Any

import torch
from torch import Tensor

from fbgemm_gpu.ops._checks import (
    FLOAT_DTYPES,
    INDEX_DTYPES,
    InputError,
    require,
    require_dims,
    require_dtype,
)
from fbgemm_gpu.ops._registry import (
    gradient_of,
    operator,
    shape_of,
    without_derivative,
)
from fbgemm_gpu.ops._segments import check_offsets, segment_ids

_SUMMED_DTYPES = (*INDEX_DTYPES, *FLOAT_DTYPES, torch.float64)


def _inclusive(terms: Tensor, name: str) -> Tensor:
    require_dtype(terms, name, *_SUMMED_DTYPES)
    if terms.is_floating_point():
        wide = torch.promote_types(terms.dtype, torch.float32)
        return terms.cumsum(-1, dtype=wide).to(terms.dtype)
    sums = terms.cumsum(-1, dtype=terms.dtype)
    # An addition has wrapped around if the sign of its result is that of neither operand.
    wrapped = ((sums - terms) ^ sums) & (terms ^ sums) < 0
    require(not wrapped.any(), f"a prefix sum of the input overflows {str(terms.dtype)[6:]}")
    return sums


def _complete(terms: Tensor, name: str) -> Tensor:
    return torch.nn.functional.pad(_inclusive(terms, name), (1, 0))


@without_derivative
@operator("asynchronous_inclusive_cumsum(Tensor t_in) -> Tensor")
def inclusive_cumsum(t_in: Tensor) -> Tensor:
    """The sum of each element and all before it.

    t_in: any shape, read flat. Returns that shape.

    >>> ops.asynchronous_inclusive_cumsum(torch.tensor([2, 0, 3]))
    tensor([2, 2, 5])
    """
    return _inclusive(t_in.flatten(), "t_in").view(t_in.shape)


@without_derivative
@operator("asynchronous_exclusive_cumsum(Tensor t_in) -> Tensor")
def exclusive_cumsum(t_in: Tensor) -> Tensor:
    """The sum of all elements before each one.

    t_in: any shape, read flat. Returns that shape.

    >>> ops.asynchronous_exclusive_cumsum(torch.tensor([2, 0, 3]))
    tensor([0, 2, 2])
    """
    return _complete(t_in.flatten()[:-1], "t_in")[: t_in.numel()].view(t_in.shape)


@shape_of(inclusive_cumsum, exclusive_cumsum)
def _(t_in: Tensor) -> Tensor:
    return t_in.new_empty(t_in.shape)


@without_derivative
@operator("asynchronous_complete_cumsum(Tensor t_in) -> Tensor")
def complete_cumsum(t_in: Tensor) -> Tensor:
    """Turns lengths into offsets: the prefix sums from 0 to the total.

    t_in: [N], or [B, N] for B separate rows. Returns [N + 1] or [B, N + 1].

    >>> ops.asynchronous_complete_cumsum(torch.tensor([2, 0, 3]))
    tensor([0, 2, 2, 5])
    """
    if t_in.dim() not in (1, 2):
        raise InputError(f"t_in must be 1-D or 2-D, but has shape {list(t_in.shape)}")
    return _complete(t_in, "t_in")


@without_derivative
@operator("asynchronous_batched_complete_cumsum(Tensor values) -> Tensor")
def batched_complete_cumsum(values: Tensor) -> Tensor:
    """The prefix sums of each row, from 0 to its total.

    values: [B, N]. Returns [B, N + 1].

    >>> ops.asynchronous_batched_complete_cumsum(torch.tensor([[1, 2], [3, 4]]))
    tensor([[0, 1, 3],
            [0, 3, 7]])
    """
    require_dims(values, "values", 2)
    return _complete(values, "values")


@shape_of(complete_cumsum, batched_complete_cumsum)
def _(terms: Tensor) -> Tensor:
    return terms.new_empty(*terms.shape[:-1], terms.shape[-1] + 1)


@operator("segment_sum_csr(SymInt batch_size, Tensor csr_seg, Tensor values) -> Tensor")
def segment_sum_csr(batch_size: int, csr_seg: Tensor, values: Tensor) -> Tensor:
    """Sums ``values[csr_seg[i] * batch_size : csr_seg[i + 1] * batch_size]`` for each i.

    csr_seg: [S + 1]; values: any shape, read flat. Returns [S].

    >>> ops.segment_sum_csr(2, torch.tensor([0, 1, 1, 3]), torch.arange(6))
    tensor([ 1,  0, 14])
    """
    require_dtype(values, "values", *_SUMMED_DTYPES)
    require(csr_seg.numel(), "csr_seg must hold at least 1 entry, not 0")
    require(batch_size >= 0, f"batch_size is {batch_size}, but must not be negative")
    offsets = check_offsets(csr_seg, "csr_seg")
    first, last = int(offsets[0]), int(offsets[-1])
    require(
        last * batch_size <= values.numel(),
        f"csr_seg ends at {last} batches of {batch_size}, but values holds only {values.numel()}",
    )
    terms = values.flatten()[first * batch_size : last * batch_size]
    wide = terms.double() if terms.is_floating_point() else terms
    sums = wide.new_zeros(len(offsets) - 1)
    return sums.index_add_(0, segment_ids(offsets.diff() * batch_size), wide).to(values.dtype)


@shape_of(segment_sum_csr)
def _(batch_size: int, csr_seg: Tensor, values: Tensor) -> Tensor:
    return values.new_empty(csr_seg.numel() - 1)


def _save_segments(ctx: Any, inputs: tuple[int, Tensor, Tensor], output: Tensor) -> None:
    ctx.batch_size, csr_seg, values = inputs
    ctx.shape = values.shape
    ctx.save_for_backward(csr_seg)


@gradient_of(segment_sum_csr, _save_segments)
def _(ctx: Any, grad: Tensor) -> tuple[None, None, Tensor]:
    offsets = ctx.saved_tensors[0].flatten().long() * ctx.batch_size
    places = torch.arange(math.prod(ctx.shape), device=grad.device)
    # Values before the first segment and after the last find the zeros at either end.
    padded = torch.nn.functional.pad(grad, (1, 1))
    return None, None, padded[torch.searchsorted(offsets, places, right=True)].view(ctx.shape)
