"""Operators on one square matrix for each segment, packed in a 1-D tensor."""

from typing import Any

import torch
from torch import Tensor

from fbgemm_gpu.ops._checks import InputError, require, require_dims, require_dtype
from fbgemm_gpu.ops._features import flat_integers
from fbgemm_gpu.ops._registry import differentiated_plainly, gradient_of, operator, shape_of
from fbgemm_gpu.ops._segments import check_lengths, check_offsets, offsets_of, size_or_unbacked
from fbgemm_gpu.ops.jagged._common import (
    gradients,
    require_not_negative,
    require_reals,
    require_shape,
    save_inputs,
    save_layout,
    segment_count,
    widened,
)
from fbgemm_gpu.ops.jagged.softmax import softmax_gradient
from fbgemm_gpu.ops.sll._packed import (
    NO_LIMIT,
    by_shape,
    packed_starts,
    require_entries,
    require_packed,
)

ops = torch.ops.fbgemm


def _checked_starts(sides: Tensor, source: str, starts: Tensor, name: str) -> Tensor:
    expected = packed_starts(sides, sides)
    require_entries(starts, name, expected, source)
    return expected


def _matrix_rows(sides: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """For each row of each square: its segment, its number there, and its length."""
    segments = torch.repeat_interleave(sides)
    numbers = torch.arange(segments.shape[0], device=sides.device) - offsets_of(sides)[segments]
    return segments, numbers, sides[segments]


def _softmax_sides(x: Tensor, name: str, offsets: Tensor, offsets_total: Tensor) -> Tensor:
    sides = check_offsets(offsets, "offsets").diff()
    require_packed(x, name, _checked_starts(sides, "offsets", offsets_total, "offsets_total"))
    return sides


@operator(
    "sll_jagged2_softmax(Tensor x, Tensor offsets, Tensor offsets_total, int max_seq_len, "
    "bool transpose) -> Tensor"
)
def softmax(
    x: Tensor, offsets: Tensor, offsets_total: Tensor, max_seq_len: int, transpose: bool
) -> Tensor:
    """Softmax along each row of each square, or with transpose down each column.

    x: [ΣL²]; offsets, offsets_total: [B + 1], of L and of L². max_seq_len is a hint only.

    >>> offsets, squares = torch.tensor([0, 1, 3]), torch.tensor([0, 1, 5])
    >>> ops.sll_jagged2_softmax(torch.zeros(5), offsets, squares, 2, False)
    tensor([1.0000, 0.5000, 0.5000, 0.5000, 0.5000])
    """
    require_reals(x=x)
    sides, output = _softmax_sides(x, "x", offsets, offsets_total), x.new_empty(x.shape)
    for _, elements in by_shape(sides, sides, NO_LIMIT):
        output[elements] = widened(x[elements]).softmax(1 if transpose else 2).to(x.dtype)
    return output


@differentiated_plainly
@operator(
    "_square_softmax_backward(Tensor grad_output, Tensor output, Tensor offsets, "
    "Tensor offsets_total, bool transpose) -> Tensor"
)
def softmax_backward(
    grad_output: Tensor, output: Tensor, offsets: Tensor, offsets_total: Tensor, transpose: bool
) -> Tensor:
    """The gradient of ``sll_jagged2_softmax``."""
    require_reals(output=output, grad_output=grad_output)
    require_shape(grad_output, "grad_output", *output.shape)
    sides = _softmax_sides(output, "output", offsets, offsets_total)
    grad, dim = output.new_empty(output.shape), 1 if transpose else 2
    for _, elements in by_shape(sides, sides, NO_LIMIT):
        grad[elements] = softmax_gradient(grad_output[elements], output[elements], dim)
    return grad


def _save_output(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    save_inputs(ctx, (output, *inputs[1:]), output)


@gradient_of(softmax, _save_output)
def _(ctx: Any, grad: Tensor) -> tuple[Any, ...]:
    return gradients(ctx, ops._square_softmax_backward(grad, *ctx.saved_tensors, ctx.numbers[1]))


def _sides_of(offsets: Tensor) -> Tensor:
    return offsets.flatten().diff().double().sqrt().round().long()


def _as_nested(offsets: Tensor) -> list[Tensor]:
    """The offsets of packed squares as a tensor with two jagged dimensions."""
    sides = _sides_of(offsets)
    return [
        offsets_of(sides),
        offsets_of(sides.repeat_interleave(sides)) + offsets.flatten()[:1].sum(),
    ]


@operator(
    "sll_jagged2_to_padded_dense(Tensor values, Tensor offsets, int max_length, "
    "float padding_value) -> Tensor"
)
def to_padded(values: Tensor, offsets: Tensor, max_length: int, padding_value: float) -> Tensor:
    """Pads or cuts each square to one size.

    values: [ΣL²]; offsets: [B + 1], of L². Returns [B, max_length, max_length].

    >>> ops.sll_jagged2_to_padded_dense(torch.tensor([7]), torch.tensor([0, 1]), 2, -1)
    tensor([[[ 7, -1],
             [-1, -1]]])
    """
    require_dims(values, "values", 1)
    require_not_negative(max_length, "max_length")
    sizes = check_offsets(offsets, "offsets", len(values)).diff()
    if (bad := (sizes != _sides_of(offsets) ** 2).nonzero()).numel():
        i = int(bad[0])
        raise InputError(f"offsets give segment {i} {int(sizes[i])} elements, which is no square")
    return ops.jagged_to_padded_dense(values, _as_nested(offsets), [max_length] * 2, padding_value)


@shape_of(to_padded)
def _(values: Tensor, offsets: Tensor, max_length: int, padding_value: float) -> Tensor:
    return values.new_empty(segment_count(offsets), max_length, max_length)


@gradient_of(to_padded, save_layout)
def _(ctx: Any, grad: Tensor) -> tuple[Any, ...]:
    return gradients(
        ctx, ops.dense_to_jagged_forward(grad, _as_nested(*ctx.saved_tensors), ctx.rows)
    )


def _corner_ranges(y: Tensor, sides: Tensor) -> tuple[Tensor, Tensor]:
    """The ranges of y, read flat, that make up its top left corner of each size."""
    _, numbers, lengths = _matrix_rows(sides.flatten().long())
    return numbers * y.shape[1], lengths


def _times_corners(x: Tensor, y: Tensor, sides: Tensor) -> Tensor:
    return x * ops._gather_ranges(y.flatten(), *_corner_ranges(y, sides), x.shape[0]).to(x.dtype)


@operator(
    "sll_jagged_dense_elementwise_mul_jagged_out(Tensor x, Tensor y, Tensor x_seq_lengths, "
    "Tensor x_offsets, int max_seq_len) -> Tensor"
)
def multiply(
    x: Tensor, y: Tensor, x_seq_lengths: Tensor, x_offsets: Tensor, max_seq_len: int
) -> Tensor:
    """Multiplies each L × L square by y[:L, :L], element by element. max_seq_len is a hint only.

    x: [ΣL²]; y: [N, N], such as a mask; x_seq_lengths: [B]; x_offsets: [B + 1], of L².
    Returns [ΣL²].

    >>> x, y = torch.arange(1, 6), torch.tensor([[1, 0], [1, 1]])
    >>> lengths, offsets = torch.tensor([1, 2]), torch.tensor([0, 1, 5])
    >>> ops.sll_jagged_dense_elementwise_mul_jagged_out(x, y, lengths, offsets, 2)
    tensor([1, 2, 0, 4, 5])
    """
    require_dims(y, "y", 2)
    if not torch.can_cast(y.dtype, x.dtype):
        require_dtype(y, "y", x.dtype)
    check_lengths(x_seq_lengths, "x_seq_lengths")
    sides = flat_integers(x_seq_lengths, "x_seq_lengths")
    require_packed(x, "x", _checked_starts(sides, "x_seq_lengths", x_offsets, "x_offsets"))
    longest = int(sides.max()) if len(sides) else 0
    require(longest <= min(y.shape), f"a length is {longest}, but y has shape {list(y.shape)}")
    return _times_corners(x, y, sides)


@shape_of(softmax, softmax_backward, multiply)
def _(x: Tensor, *rest: Any) -> Tensor:
    return x.new_empty(x.shape)


@gradient_of(multiply, save_inputs)
def _(ctx: Any, grad: Tensor) -> tuple[Any, ...]:
    (x, y, sides, _), grad_y = ctx.saved_tensors, None
    if ctx.needs_input_grad[1]:
        grad_y = ops._add_ranges(grad * x, *_corner_ranges(y, sides), y.numel()).view(y.shape)
    return gradients(ctx, _times_corners(grad, y, sides), grad_y)


def _difference_rows(offsets: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """For each row of each square: where its minuend is, where its subtrahends are, how many."""
    bounds = offsets.flatten().long()
    segments, numbers, lengths = _matrix_rows((bounds.diff() - 1).clamp(min=0))
    return bounds[segments] + numbers, bounds[segments] + 1, lengths


@operator(
    "sll_jagged_self_substraction_jagged_out(Tensor a, Tensor offsets_a, Tensor offsets_b, "
    "int max_seq_len) -> Tensor"
)
def differences(a: Tensor, offsets_a: Tensor, offsets_b: Tensor, max_seq_len: int) -> Tensor:
    """Turns each segment of L + 1 numbers into the L × L square of a[i] − a[j + 1].

    a: [Σ(L + 1)]; offsets_a, offsets_b: [B + 1], of L + 1 and of L². Returns [ΣL²].
    max_seq_len is a hint only.

    >>> a, offsets, squares = torch.tensor([1, 4, 9]), torch.tensor([0, 3]), torch.tensor([0, 4])
    >>> ops.sll_jagged_self_substraction_jagged_out(a, offsets, squares, 2)
    tensor([-3, -8,  0, -5])
    """
    require_dims(a, "a", 1)
    sides = (check_offsets(offsets_a, "offsets_a", len(a), "a").diff() - 1).clamp(min=0)
    _checked_starts(sides, "offsets_a", offsets_b, "offsets_b")
    minuends, starts, lengths = _difference_rows(offsets_a)
    subtrahends = ops._gather_ranges(a, starts, lengths, None)
    return a[minuends].repeat_interleave(lengths).sub_(subtrahends)


@shape_of(differences)
def _(a: Tensor, *rest: Any) -> Tensor:
    return a.new_empty(size_or_unbacked())


@gradient_of(differences, save_layout)
def _(ctx: Any, grad: Tensor) -> tuple[Any, ...]:
    minuends, starts, lengths = _difference_rows(ctx.saved_tensors[0])
    terms, targets = widened(grad), minuends.repeat_interleave(lengths)
    total = ops._add_ranges(terms, starts, lengths, ctx.rows).neg().index_add(0, targets, terms)
    return gradients(ctx, total.to(grad.dtype))
