"""One matrix product per segment. Rows beyond max_L, or outside all segments, count as 0."""

from typing import Any

import torch
from torch import Tensor

from fbgemm_gpu._script_classes import add_composite_shortcut
from fbgemm_gpu.ops._checks import InputError, require_dims
from fbgemm_gpu.ops._registry import (
    autocast_as,
    composite,
    differentiated_plainly,
    gradient_of,
    operator,
    shape_of,
)
from fbgemm_gpu.ops._segments import check_offsets
from fbgemm_gpu.ops.jagged._common import (
    by_length,
    delegate,
    gradients,
    product,
    require_not_negative,
    require_reals,
    require_shape,
    require_size,
    save_inputs,
    segment_count,
)

ops = torch.ops.fbgemm


@autocast_as("bmm")
@operator(
    "jagged_dense_bmm_forward(Tensor x_values, Tensor x_offsets, Tensor y, int max_L) -> Tensor"
)
def jagged_dense_bmm_forward(x_values: Tensor, x_offsets: Tensor, y: Tensor, max_L: int) -> Tensor:
    """The values that ``jagged_dense_bmm`` returns.

    >>> ops.jagged_dense_bmm_forward(torch.ones(1, 2), torch.tensor([0, 1]), torch.ones(1, 2, 3), 1)
    tensor([[2., 2., 2.]])
    """
    require_dims(x_values, "x_values", 2)
    require_dims(y, "y", 3)
    require_reals(x_values=x_values, y=y)
    require_size(len(y), "y.size(0)", segment_count(x_offsets), "the number of segments")
    require_size(y.shape[1], "y.size(1)", x_values.shape[1], "x_values.size(1)")
    require_not_negative(max_L, "max_L")
    offsets = check_offsets(x_offsets, "x_offsets", len(x_values), "x_values")
    output = y.new_zeros(len(x_values), y.shape[2])
    for segments, rows in by_length(offsets, max_L):
        output[rows] = product(x_values[rows], y[segments])
    return output


@shape_of(jagged_dense_bmm_forward)
def _(x_values: Tensor, x_offsets: Tensor, y: Tensor, max_L: int) -> Tensor:
    return y.new_empty(x_values.shape[0], y.shape[2])


@gradient_of(jagged_dense_bmm_forward, save_inputs)
def _(ctx: Any, grad: Tensor) -> tuple[Any, ...]:
    (x, offsets, y), (limit,), needs = ctx.saved_tensors, ctx.numbers, ctx.needs_input_grad
    grad_x = ops.jagged_dense_bmm_forward(grad, offsets, y.mT, limit) if needs[0] else None
    grad_y = ops.jagged_jagged_bmm(x, grad, offsets, limit) if needs[2] else None
    return gradients(ctx, grad_x, None, grad_y)


@composite(
    "jagged_dense_bmm(Tensor x_values, Tensor x_offsets, Tensor y, int max_L) -> (Tensor, Tensor)"
)
def jagged_dense_bmm(
    x_values: Tensor, x_offsets: Tensor, y: Tensor, max_L: int
) -> tuple[Tensor, Tensor]:
    """Multiplies the first max_L rows of each segment b by the matrix y[b]. Other rows give 0.

    x_values: [N, D]; x_offsets: [B + 1]; y: [B, D, T]. Returns values [N, T] and the offsets.

    >>> y = torch.tensor([[[2.0]], [[3.0]]])
    >>> ops.jagged_dense_bmm(torch.ones(3, 1), torch.tensor([0, 1, 3]), y, 8)[0].T
    tensor([[2., 3., 3.]])
    """
    return delegate(ops.jagged_dense_bmm_forward.default, x_values, x_offsets, y, max_L), x_offsets


add_composite_shortcut("jagged_dense_bmm")


@autocast_as("bmm")
@operator(
    "jagged_jagged_bmm(Tensor x_values, Tensor y_values, Tensor x_offsets, int max_L) -> Tensor",
    "jagged_jagged_bmm_forward(Tensor x_values, Tensor y_values, Tensor x_offsets, int max_L) "
    "-> Tensor",
)
def jagged_jagged_bmm(x_values: Tensor, y_values: Tensor, x_offsets: Tensor, max_L: int) -> Tensor:
    """Computes xᵀ·y over the first max_L rows of each segment.

    x_values: [N, D]; y_values: [N, T]; x_offsets: [B + 1]. Returns [B, D, T].

    >>> ops.jagged_jagged_bmm(torch.ones(3, 1), torch.ones(3, 2), torch.tensor([0, 3]), 8)
    tensor([[[3., 3.]]])
    """
    require_dims(x_values, "x_values", 2)
    require_dims(y_values, "y_values", 2)
    require_reals(x_values=x_values, y_values=y_values)
    require_size(len(y_values), "y_values.size(0)", len(x_values), "x_values.size(0)")
    require_not_negative(max_L, "max_L")
    offsets = check_offsets(x_offsets, "x_offsets", len(x_values), "x_values")
    output = x_values.new_zeros(segment_count(offsets), x_values.shape[1], y_values.shape[1])
    for segments, rows in by_length(offsets, max_L):
        output[segments] = product(x_values[rows].mT, y_values[rows])
    return output


@shape_of(jagged_jagged_bmm)
def _(x_values: Tensor, y_values: Tensor, x_offsets: Tensor, max_L: int) -> Tensor:
    return x_values.new_empty(segment_count(x_offsets), x_values.shape[1], y_values.shape[1])


@gradient_of(jagged_jagged_bmm, save_inputs)
def _(ctx: Any, grad: Tensor) -> tuple[Any, ...]:
    (x, y, offsets), (limit,), needs = ctx.saved_tensors, ctx.numbers, ctx.needs_input_grad
    grad_x = ops.jagged_dense_bmm_forward(y, offsets, grad.mT, limit) if needs[0] else None
    grad_y = ops.jagged_dense_bmm_forward(x, offsets, grad, limit) if needs[1] else None
    return gradients(ctx, grad_x, grad_y)


def _heads_and_width(v: Tensor, a_values: Tensor, a_offsets: Tensor) -> tuple[int, int]:
    require_dims(v, "v", 2)
    require_dims(a_values, "a_values", 2)
    require_reals(v=v, a_values=a_values)
    segments, vectors, columns = segment_count(a_offsets), v.shape[0], a_values.shape[1]
    heads = torch.sym_max(vectors // torch.sym_max(segments, 1), 1)
    if vectors != segments * heads or columns % heads:
        raise InputError(
            f"v has {vectors} rows and a_values {columns} columns, but with {segments} segments "
            f"they need {segments}·H and H·D, for one number of heads H"
        )
    return heads, columns // heads


@autocast_as("bmm")
@operator(
    "batched_dense_vec_jagged_2d_mul(Tensor v, Tensor a_values, Tensor a_offsets) -> Tensor",
    "batched_dense_vec_jagged_2d_mul_forward(Tensor v, Tensor a_values, Tensor a_offsets) "
    "-> Tensor",
)
def weighted_sums(v: Tensor, a_values: Tensor, a_offsets: Tensor) -> Tensor:
    """Sums the first L rows of each segment, each of H heads having its own weights and columns.

    v: [B·H, L]; a_values: [N, H·D]; a_offsets: [B + 1]. Returns [B·H, D].

    >>> v, rows = torch.tensor([[1.0, 10.0]]), torch.tensor([[1.0, 2.0], [3.0, 4.0]])
    >>> ops.batched_dense_vec_jagged_2d_mul(v, rows, torch.tensor([0, 2]))
    tensor([[31., 42.]])
    """
    heads, width = _heads_and_width(v, a_values, a_offsets)
    offsets = check_offsets(a_offsets, "a_offsets", len(a_values), "a_values")
    weights, a = v.unflatten(0, (-1, heads)), a_values.unflatten(1, (heads, width))
    output = v.new_zeros(len(weights), heads, 1, width)
    for segments, rows in by_length(offsets, v.shape[1]):
        used = weights[segments, :, None, : rows.shape[1]]
        output[segments] = product(used, a[rows].transpose(1, 2))
    return output.view(len(v), width)


@shape_of(weighted_sums)
def _(v: Tensor, a_values: Tensor, a_offsets: Tensor) -> Tensor:
    return v.new_empty(v.shape[0], _heads_and_width(v, a_values, a_offsets)[1])


@differentiated_plainly
@operator(
    "batched_dense_vec_jagged_2d_mul_backward(Tensor grad_output, Tensor v, Tensor a_values, "
    "Tensor a_offsets) -> (Tensor, Tensor)"
)
def weighted_sums_backward(
    grad_output: Tensor, v: Tensor, a_values: Tensor, a_offsets: Tensor
) -> tuple[Tensor, Tensor]:
    """The gradients of ``batched_dense_vec_jagged_2d_mul`` for v [B·H, L] and a_values [N, H·D].

    >>> grad, v, rows = torch.tensor([[1.0]]), torch.tensor([[2.0, 3.0]]), torch.tensor([[5.0]])
    >>> ops.batched_dense_vec_jagged_2d_mul_backward(grad, v, rows, torch.tensor([0, 1]))
    (tensor([[5., 0.]]), tensor([[2.]]))
    """
    heads, width = _heads_and_width(v, a_values, a_offsets)
    require_reals(v=v, grad_output=grad_output)
    require_shape(grad_output, "grad_output", len(v), width)
    offsets = check_offsets(a_offsets, "a_offsets", len(a_values), "a_values")
    weights, a = v.unflatten(0, (-1, heads)), a_values.unflatten(1, (heads, width))
    grad = grad_output.unflatten(0, (-1, heads, 1))
    grad_v, grad_a = v.new_zeros(weights.shape), v.new_zeros(a.shape)
    for segments, rows in by_length(offsets, v.shape[1]):
        length = rows.shape[1]
        grad_v[segments, :, None, :length] = product(grad[segments], a[rows].permute(0, 2, 3, 1))
        grad_a[rows] = (weights[segments, :, :length, None] * grad[segments]).transpose(1, 2)
    return grad_v.view(v.shape), grad_a.view(a_values.shape)


@shape_of(weighted_sums_backward)
def _(grad: Tensor, v: Tensor, a_values: Tensor, a_offsets: Tensor) -> tuple[Tensor, Tensor]:
    return v.new_empty(v.shape), v.new_empty(a_values.shape)


@gradient_of(weighted_sums, save_inputs)
def _(ctx: Any, grad: Tensor) -> tuple[Any, ...]:
    return gradients(ctx, *ops.batched_dense_vec_jagged_2d_mul_backward(grad, *ctx.saved_tensors))
