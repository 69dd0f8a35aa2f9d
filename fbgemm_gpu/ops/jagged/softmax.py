"""Softmax over the rows of each segment. Rows beyond max_L, or outside all segments, give 0."""

from typing import Any

import torch
from torch import Tensor

from fbgemm_gpu._script_classes import add_composite_shortcut
from fbgemm_gpu.ops._registry import (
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
    require_not_negative,
    require_reals,
    require_rows,
    require_shape,
    widened,
)

ops = torch.ops.fbgemm


def softmax_gradient(grad: Tensor, output: Tensor, dim: int) -> Tensor:
    wide_grad, wide_output = widened(grad), widened(output)
    mean = (wide_grad * wide_output).sum(dim, keepdim=True)
    return ((wide_grad - mean) * wide_output).to(grad.dtype)


@operator("jagged_softmax_forward(Tensor values, Tensor x_offsets, int max_L) -> Tensor")
def jagged_softmax_forward(values: Tensor, x_offsets: Tensor, max_L: int) -> Tensor:
    """The values that ``jagged_softmax`` returns.

    >>> ops.jagged_softmax_forward(torch.zeros(4), torch.tensor([0, 1, 4]), 2)
    tensor([1.0000, 0.5000, 0.5000, 0.0000])
    """
    require_rows(values, "values")
    require_reals(values=values)
    require_not_negative(max_L, "max_L")
    output = values.new_zeros(values.shape)
    for _, rows in by_length(check_offsets(x_offsets, "x_offsets", len(values)), max_L):
        output[rows] = widened(values[rows]).softmax(1).to(values.dtype)
    return output


@differentiated_plainly
@operator(
    "jagged_softmax_backward(Tensor grad_output, Tensor output, Tensor x_offsets, int max_L) "
    "-> Tensor"
)
def jagged_softmax_backward(
    grad_output: Tensor, output: Tensor, x_offsets: Tensor, max_L: int
) -> Tensor:
    """The gradient [N, D] of the values from which ``jagged_softmax`` made output [N, D].

    >>> grad, output = torch.tensor([1.0, 0.0]), torch.tensor([0.5, 0.5])
    >>> ops.jagged_softmax_backward(grad, output, torch.tensor([0, 2]), 2)
    tensor([ 0.2500, -0.2500])
    """
    require_rows(output, "output")
    require_reals(output=output, grad_output=grad_output)
    require_shape(grad_output, "grad_output", *output.shape)
    require_not_negative(max_L, "max_L")
    grad = output.new_zeros(output.shape)
    for _, rows in by_length(check_offsets(x_offsets, "x_offsets", len(output), "output"), max_L):
        grad[rows] = softmax_gradient(grad_output[rows], output[rows], 1)
    return grad


@shape_of(jagged_softmax_forward, jagged_softmax_backward)
def _(values: Tensor, *rest: Any) -> Tensor:
    return values.new_empty(values.shape)


def _save_output(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    _, offsets, ctx.max_length = inputs
    ctx.save_for_backward(output, offsets)


@gradient_of(jagged_softmax_forward, _save_output)
def _(ctx: Any, grad: Tensor) -> tuple[Any, ...]:
    return gradients(ctx, ops.jagged_softmax_backward(grad, *ctx.saved_tensors, ctx.max_length))


@composite("jagged_softmax(Tensor values, Tensor x_offsets, int max_L) -> (Tensor, Tensor)")
def jagged_softmax(values: Tensor, x_offsets: Tensor, max_L: int) -> tuple[Tensor, Tensor]:
    """Softmax down each column of each segment's first max_L rows. Other rows give 0.

    values: [N, D]; x_offsets: [B + 1]. Returns values [N, D] and the offsets.

    >>> ops.jagged_softmax(torch.zeros(3), torch.tensor([0, 1, 3]), 8)
    (tensor([1.0000, 0.5000, 0.5000]), tensor([0, 1, 3]))
    """
    return delegate(ops.jagged_softmax_forward.default, values, x_offsets, max_L), x_offsets


add_composite_shortcut("jagged_softmax")
