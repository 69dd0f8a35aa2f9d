"""The sequence learning operators on ordinary jagged tensors."""

from typing import Any

import torch
from torch import Tensor

from fbgemm_gpu.ops._checks import require_dtype
from fbgemm_gpu.ops._registry import autocast_as, composite, gradient_of, operator, shape_of
from fbgemm_gpu.ops._segments import check_offsets
from fbgemm_gpu.ops.jagged._common import (
    delegate,
    gradients,
    require_rows,
    require_shape,
    segment_count,
)

ops = torch.ops.fbgemm

_NAMES = {"x_values": "x", "y_values": "y", "max_L": "N"}


@composite(
    "sll_jagged_dense_bmm(Tensor x, Tensor y, Tensor x_offsets, int N, bool allow_tf32, "
    "bool use_fbgemm_kernel=True) -> Tensor"
)
def jagged_dense_bmm(
    x: Tensor,
    y: Tensor,
    x_offsets: Tensor,
    N: int,
    allow_tf32: bool,
    use_fbgemm_kernel: bool = True,
) -> Tensor:
    """Multiplies the first N rows of each segment b by the matrix y[b]. Other rows give 0.

    x: [ΣL, D]; y: [B, D, T]; x_offsets: [B + 1]. Returns [ΣL, T].

    >>> x, y = torch.ones(1, 2), torch.ones(1, 2, 3)
    >>> ops.sll_jagged_dense_bmm(x, y, torch.tensor([0, 1]), 1, False)
    tensor([[2., 2., 2.]])
    """
    return delegate(ops.jagged_dense_bmm_forward.default, x, x_offsets, y, N, **_NAMES)


@composite(
    "sll_jagged_jagged_bmm(Tensor x, Tensor y, Tensor x_offsets, int N, bool allow_tf32, "
    "bool use_fbgemm_kernel=True) -> Tensor"
)
def jagged_jagged_bmm(
    x: Tensor,
    y: Tensor,
    x_offsets: Tensor,
    N: int,
    allow_tf32: bool,
    use_fbgemm_kernel: bool = True,
) -> Tensor:
    """Computes xᵀ·y over the first N rows of each segment.

    x: [ΣL, D]; y: [ΣL, T]; x_offsets: [B + 1]. Returns [B, D, T].

    >>> x, y = torch.ones(3, 1), torch.ones(3, 2)
    >>> ops.sll_jagged_jagged_bmm(x, y, torch.tensor([0, 3]), 3, False)
    tensor([[[3., 3.]]])
    """
    return delegate(ops.jagged_jagged_bmm.default, x, y, x_offsets, N, **_NAMES)


@composite(
    "sll_jagged_softmax(Tensor x, Tensor x_offsets, int max_seq_len, bool use_fbgemm_kernel=True) "
    "-> Tensor"
)
def jagged_softmax(
    x: Tensor, x_offsets: Tensor, max_seq_len: int, use_fbgemm_kernel: bool = True
) -> Tensor:
    """Softmax down each column of each segment's first max_seq_len rows. Other rows give 0.

    x: [ΣL, D]; x_offsets: [B + 1]. Returns [ΣL, D].

    >>> ops.sll_jagged_softmax(torch.zeros(3, 1), torch.tensor([0, 1, 3]), 2).T
    tensor([[1.0000, 0.5000, 0.5000]])
    """
    softmax = ops.jagged_softmax_forward.default
    return delegate(softmax, x, x_offsets, max_seq_len, values="x", max_L="max_seq_len")


@composite(
    "sll_jagged_dense_elementwise_add(Tensor x, Tensor x_offsets, Tensor y, int max_seq_len, "
    "bool use_fbgemm_kernel=True) -> Tensor"
)
def jagged_dense_elementwise_add(
    x: Tensor, x_offsets: Tensor, y: Tensor, max_seq_len: int, use_fbgemm_kernel: bool = True
) -> Tensor:
    """Adds a dense tensor to a jagged one. max_seq_len is a hint only.

    x: [ΣL, D]; x_offsets: [B + 1]; y: [B, N, D]. Returns [ΣL, D].

    >>> x, y = torch.tensor([[1], [2]]), torch.tensor([[[10], [20], [30]]])
    >>> ops.sll_jagged_dense_elementwise_add(x, torch.tensor([0, 2]), y, 3).T
    tensor([[11, 22]])
    """
    add = ops.jagged_dense_elementwise_add_jagged_output.default
    return delegate(add, x, [x_offsets], y, **_NAMES)[0]


@autocast_as("cat")
@operator(
    "sll_dense_jagged_cat_jagged_out(Tensor a, Tensor b, Tensor a_offsets, int max_seq_len) "
    "-> (Tensor, Tensor)"
)
def dense_jagged_cat(
    a: Tensor, b: Tensor, a_offsets: Tensor, max_seq_len: int
) -> tuple[Tensor, Tensor]:
    """Puts a[i] in front of segment i of b. max_seq_len is a hint only.

    a: [B]; b: [ΣL]; a_offsets: [B + 1], which bound the segments of b. Returns values [B + ΣL]
    and their int64 offsets.

    >>> a, b = torch.tensor([10, 20]), torch.tensor([1, 2, 3])
    >>> ops.sll_dense_jagged_cat_jagged_out(a, b, torch.tensor([0, 1, 3]), 2)
    (tensor([10,  1, 20,  2,  3]), tensor([0, 2, 5]))
    """
    require_rows(b, "b")
    require_shape(a, "a", segment_count(a_offsets), *b.shape[1:])
    require_dtype(a, "a", b.dtype)
    offsets = check_offsets(a_offsets, "a_offsets", len(b), "b")
    values = ops._gather_ranges(torch.cat([a, b]), *_alternating_ranges(offsets, len(b)), None)
    return values, offsets + torch.arange(len(offsets), device=offsets.device)


def _alternating_ranges(offsets: Tensor, rows: int) -> tuple[Tensor, Tensor]:
    """The ranges of cat([a, b]) that make up the output. Rows outside all segments stay."""
    bounds, count = offsets.flatten()[:-1].long(), segment_count(offsets)
    starts = torch.nn.functional.pad(bounds, (1, 0))
    lengths = starts.diff(append=starts.new_full((1,), rows))
    fronts = torch.arange(count + 1, device=offsets.device)
    return (
        torch.stack([starts + count, fronts], 1).flatten()[:-1],
        torch.stack([lengths, torch.ones_like(lengths)], 1).flatten()[:-1],
    )


@shape_of(dense_jagged_cat)
def _(a: Tensor, b: Tensor, offsets: Tensor, max_seq_len: int) -> tuple[Tensor, Tensor]:
    values = b.new_empty(a.shape[0] + b.shape[0], *b.shape[1:])
    return values, offsets.new_empty(offsets.numel(), dtype=torch.int64)


def _save_sizes(ctx: Any, inputs: tuple[Any, ...], output: object) -> None:
    ctx.sizes = [inputs[0].shape[0], inputs[1].shape[0]]
    ctx.save_for_backward(inputs[2])


@gradient_of(dense_jagged_cat, _save_sizes)
def _(ctx: Any, grad: Tensor, grad_offsets: Tensor) -> tuple[Any, ...]:
    ranges = _alternating_ranges(ctx.saved_tensors[0], ctx.sizes[1])
    return gradients(ctx, *ops._add_ranges(grad, *ranges, grad.shape[0]).split(ctx.sizes))
