"""Matrix products that make or take one matrix for each segment, packed in a 1-D tensor."""

from typing import Any

import torch
from torch import Tensor

from fbgemm_gpu.ops._checks import require_dims
from fbgemm_gpu.ops._registry import autocast_as, gradient_of, operator, shape_of
from fbgemm_gpu.ops._segments import check_offsets, size_or_unbacked
from fbgemm_gpu.ops.jagged._common import (
    gradients,
    require_not_negative,
    require_reals,
    require_size,
    save_inputs,
)
from fbgemm_gpu.ops.sll._packed import NO_LIMIT, packed_starts, require_entries, require_packed

ops = torch.ops.fbgemm

_ARGUMENTS = (
    "(Tensor x, Tensor y, Tensor x_lengths, Tensor x_offsets, Tensor y_lengths, Tensor y_offsets, "
    "Tensor z_lengths, Tensor z_offsets, int max_seq_len, bool allow_tf32) -> Tensor"
)


def _checked_lengths(values: Tensor, name: str, lengths: Tensor, offsets: Tensor) -> Tensor:
    require_dims(values, name, 2)
    checked = check_offsets(offsets, f"{name}_offsets", len(values), name).diff()
    require_entries(lengths, f"{name}_lengths", checked, f"{name}_offsets")
    return checked


def _check_packed(name: str, lengths: Tensor, offsets: Tensor, starts: Tensor) -> None:
    require_entries(lengths, f"{name}_lengths", starts.diff(), "the matrices' shapes")
    require_entries(offsets, f"{name}_offsets", starts, "the matrices' shapes")


@autocast_as("bmm")
@operator(f"sll_jagged_jagged_bmm_jagged_out{_ARGUMENTS}")
def jagged_jagged_bmm(
    x: Tensor,
    y: Tensor,
    x_lengths: Tensor,
    x_offsets: Tensor,
    y_lengths: Tensor,
    y_offsets: Tensor,
    z_lengths: Tensor,
    z_offsets: Tensor,
    max_seq_len: int,
    allow_tf32: bool,
) -> Tensor:
    """Packs x·yᵀ of each segment, an M × N matrix. max_seq_len is a hint only.

    x: [ΣM, D]; y: [ΣN, D]; lengths: [B], those of z being M·N; offsets: [B + 1]. Returns [ΣM·N].

    >>> x, side = torch.tensor([[1.0], [2.0]]), (torch.tensor([2]), torch.tensor([0, 2]))
    >>> square = (torch.tensor([4]), torch.tensor([0, 4]))
    >>> ops.sll_jagged_jagged_bmm_jagged_out(x, x, *side, *side, *square, 2, False)
    tensor([1., 2., 2., 4.])
    """
    rows = _checked_lengths(x, "x", x_lengths, x_offsets)
    columns = _checked_lengths(y, "y", y_lengths, y_offsets)
    require_reals(x=x, y=y)
    require_size(y.shape[1], "y.size(1)", x.shape[1], "x.size(1)")
    _check_packed("z", z_lengths, z_offsets, packed_starts(rows, columns))
    return ops._jagged_outer_product(x, y, x_offsets, y_offsets, NO_LIMIT, None)


@shape_of(jagged_jagged_bmm)
def _(x: Tensor, *rest: Any) -> Tensor:
    return x.new_empty(size_or_unbacked())


@gradient_of(jagged_jagged_bmm, save_inputs)
def _(ctx: Any, grad: Tensor) -> tuple[Any, ...]:
    x, y, _, left, _, right, _, _ = ctx.saved_tensors
    needs, apply = ctx.needs_input_grad, ops._apply_packed_matrices
    grad_x = apply(grad, y, left, right, NO_LIMIT, x.shape[0], False) if needs[0] else None
    grad_y = apply(grad, x, right, left, NO_LIMIT, y.shape[0], True) if needs[1] else None
    return gradients(ctx, grad_x, grad_y)


@autocast_as("bmm")
@operator(f"sll_array_jagged_bmm_jagged_out{_ARGUMENTS}")
def array_jagged_bmm(
    x: Tensor,
    y: Tensor,
    x_lengths: Tensor,
    x_offsets: Tensor,
    y_lengths: Tensor,
    y_offsets: Tensor,
    z_lengths: Tensor,
    z_offsets: Tensor,
    max_seq_len: int,
    allow_tf32: bool,
) -> Tensor:
    """Multiplies each L × L matrix of x by its segment of y, both cut to max_seq_len.

    x: [ΣL²]; y: [ΣL, D]; lengths: [B], those of x being L², and those of y and z being L;
    offsets: [B + 1]. Returns [ΣL, D], whose rows beyond max_seq_len are 0.

    >>> x, y = torch.tensor([1.0, 2.0, 3.0, 4.0]), torch.tensor([[1.0], [10.0]])
    >>> side = (torch.tensor([2]), torch.tensor([0, 2]))
    >>> square = (torch.tensor([4]), torch.tensor([0, 4]))
    >>> ops.sll_array_jagged_bmm_jagged_out(x, y, *square, *side, *side, 2, False).T
    tensor([[21., 43.]])
    """
    sides = _checked_lengths(y, "y", y_lengths, y_offsets)
    require_entries(z_lengths, "z_lengths", sides, "y_offsets")
    require_entries(z_offsets, "z_offsets", y_offsets.flatten().long(), "y_offsets")
    starts = packed_starts(sides, sides)
    _check_packed("x", x_lengths, x_offsets, starts)
    require_packed(x, "x", starts)
    require_reals(x=x, y=y)
    require_not_negative(max_seq_len, "max_seq_len")
    return ops._apply_packed_matrices(x, y, y_offsets, y_offsets, max_seq_len, len(y), False)


@shape_of(array_jagged_bmm)
def _(x: Tensor, y: Tensor, *rest: Any) -> Tensor:
    return y.new_empty(y.shape)


@gradient_of(array_jagged_bmm, save_inputs)
def _(ctx: Any, grad: Tensor) -> tuple[Any, ...]:
    x, y, _, _, _, offsets, _, _ = ctx.saved_tensors
    needs, layout = ctx.needs_input_grad, (offsets, offsets, ctx.numbers[0])
    grad_x = ops._jagged_outer_product(grad, y, *layout, x.shape[0]) if needs[0] else None
    grad_y = ops._apply_packed_matrices(x, grad, *layout, y.shape[0], True) if needs[1] else None
    return gradients(ctx, grad_x, grad_y)
