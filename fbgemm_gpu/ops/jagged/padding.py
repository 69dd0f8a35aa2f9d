"""Conversions between jagged tensors, nested ones too, and padded dense ones."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from fbgemm_gpu._script_classes import add_composite_shortcut
from fbgemm_gpu.ops._checks import require, require_dims
from fbgemm_gpu.ops._registry import composite, gradient_of, operator, shape_of
from fbgemm_gpu.ops._segments import check_offsets, segment_ids_and_positions, size_or_unbacked
from fbgemm_gpu.ops.jagged._common import (
    delegate,
    gradients,
    require_not_negative,
    require_rows,
    require_size,
    segment_count,
)

ops = torch.ops.fbgemm


def _kept_rows(
    offsets: list[Tensor], name: str, max_lengths: Sequence[int], rows: int, of: str
) -> tuple[Tensor, Tensor]:
    """The jagged rows that have a place in the padded tensor, and those places, counted flat."""
    names = [name] if len(offsets) == 1 else [f"{name}[{d}]" for d in range(len(offsets))]
    holders = [*zip(map(segment_count, offsets[1:]), names[1:], strict=True), (rows, of)]
    items = places = torch.arange(segment_count(offsets[0]), device=offsets[0].device)
    for level, level_name, holder, limit in zip(offsets, names, holders, max_lengths, strict=True):
        bounds = check_offsets(level, level_name, *holder)
        parents, positions = segment_ids_and_positions(bounds.diff()[items].clamp(max=limit))
        items, places = bounds[items][parents] + positions, places[parents] * limit + positions
    return items, places


def _padded_shape(values: Tensor, offsets: list[Tensor], max_lengths: Sequence[int]) -> list[int]:
    require_rows(values, "values")
    require(offsets, "offsets must hold at least 1 tensor")
    require_size(len(max_lengths), "len(max_lengths)", len(offsets), "len(offsets)")
    for limit in max_lengths:
        require_not_negative(limit, "a maximum length")
    return [segment_count(offsets[0]), *max_lengths, *values.shape[1:]]


def pad(values: Tensor, offsets: list[Tensor], max_lengths: list[int], padding: Tensor) -> Tensor:
    shape, dims = _padded_shape(values, offsets, max_lengths), len(offsets) + 1
    rows, places = _kept_rows(offsets, "offsets", max_lengths, len(values), "values")
    padded = values.new_empty(shape).copy_(padding.to(values.dtype))
    padded.view(math.prod(shape[:dims]), *shape[dims:])[places] = values[rows]
    return padded


def _row_shape(dense: Tensor, name: str, offsets: list[Tensor], offsets_name: str) -> torch.Size:
    require(offsets, f"{offsets_name} must hold at least 1 tensor")
    dims = len(offsets) + 1
    require(dense.dim() >= dims, f"{name} must be at least {dims}-D, but is {dense.dim()}-D")
    return dense.shape[dims:]


def unpad(dense: Tensor, name: str, offsets: list[Tensor], offsets_name: str, size: int) -> Tensor:
    row, levels = _row_shape(dense, name, offsets, offsets_name), len(offsets)
    require_size(len(dense), f"{name}.size(0)", segment_count(offsets[0]), "the number of segments")
    require_not_negative(size, "total_L")
    rows, places = _kept_rows(offsets, offsets_name, dense.shape[1 : levels + 1], size, "total_L")
    values = dense.new_zeros(size, *row)
    values[rows] = dense.flatten(0, levels)[places]
    return values


@operator(
    "jagged_to_padded_dense(Tensor values, Tensor[] offsets, SymInt[] max_lengths, "
    "float padding_value=0.) -> Tensor",
    "jagged_to_padded_dense_forward(Tensor values, Tensor[] offsets, SymInt[] max_lengths, "
    "float padding_value=0.) -> Tensor",
)
def jagged_to_padded_dense(
    values: Tensor, offsets: list[Tensor], max_lengths: list[int], padding_value: float = 0.0
) -> Tensor:
    """Pads or cuts every segment to a fixed length, in each jagged dimension.

    values: [N, ...]; offsets: one tensor per jagged dimension, the outermost ([B + 1]) first.
    Returns ``[B, *max_lengths, ...]``.

    >>> values, offsets = torch.tensor([1, 2, 3, 4]), torch.tensor([0, 1, 4])
    >>> ops.jagged_to_padded_dense(values, [offsets], [2], -1)
    tensor([[ 1, -1],
            [ 2,  3]])
    """
    return pad(values, offsets, max_lengths, torch.tensor(padding_value, dtype=torch.float64))


@shape_of(jagged_to_padded_dense)
def _(values: Tensor, offsets: list[Tensor], max_lengths: list[int], padding: float = 0) -> Tensor:
    return values.new_empty(_padded_shape(values, offsets, max_lengths))


# Back ends that were written for FBGEMM's graphs look for the second name. Only compilers read
# these kernels, so an eager call stays one step.
for _key in ("AutogradCPU", "AutogradCUDA", "AutogradMeta"):
    ops.jagged_to_padded_dense.default.py_impl(getattr(torch.DispatchKey, _key))(
        ops.jagged_to_padded_dense_forward.default
    )


@operator(
    "jagged_1d_to_dense(Tensor values, Tensor offsets, SymInt max_sequence_length, "
    "int padding_value) -> Tensor"
)
def jagged_1d_to_dense(
    values: Tensor, offsets: Tensor, max_sequence_length: int, padding_value: int
) -> Tensor:
    """Pads or cuts segments of numbers to one length.

    values: [N]; offsets: [B + 1]. Returns [B, max_sequence_length].

    >>> ops.jagged_1d_to_dense(torch.tensor([1, 2, 3]), torch.tensor([0, 1, 3]), 2, 9)
    tensor([[1, 9],
            [2, 3]])
    """
    require_dims(values, "values", 1)
    return pad(values, [offsets], [max_sequence_length], torch.tensor(padding_value))


@operator("jagged_2d_to_dense(Tensor values, Tensor offsets, SymInt max_sequence_length) -> Tensor")
def jagged_2d_to_dense(values: Tensor, offsets: Tensor, max_sequence_length: int) -> Tensor:
    """Pads segments of rows with zeros, or cuts them, to one length.

    values: [N, D]; offsets: [B + 1]. Returns [B, max_sequence_length, D].

    >>> ops.jagged_2d_to_dense(torch.tensor([[1, 2]]), torch.tensor([0, 1]), 2)
    tensor([[[1, 2],
             [0, 0]]])
    """
    return pad(values, [offsets], [max_sequence_length], torch.tensor(0))


@shape_of(jagged_1d_to_dense, jagged_2d_to_dense)
def _(values: Tensor, offsets: Tensor, max_length: int, padding_value: int = 0) -> Tensor:
    return values.new_empty(_padded_shape(values, [offsets], [max_length]))


def _save_jagged_shape(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    values, offsets = inputs[:2]
    ctx.rows = values.shape[0]
    ctx.save_for_backward(*([offsets] if isinstance(offsets, Tensor) else offsets))


@gradient_of(jagged_to_padded_dense, _save_jagged_shape)
@gradient_of(jagged_1d_to_dense, _save_jagged_shape)
@gradient_of(jagged_2d_to_dense, _save_jagged_shape)
def _(ctx: Any, grad: Tensor) -> tuple[Any, ...]:
    return gradients(ctx, ops.jagged_to_padded_dense_backward(grad, ctx.saved_tensors, ctx.rows))


@operator(
    "jagged_to_padded_dense_backward(Tensor grad_output, Tensor[] offsets, SymInt total_L) "
    "-> Tensor"
)
def jagged_to_padded_dense_backward(
    grad_output: Tensor, offsets: list[Tensor], total_L: int
) -> Tensor:
    """The gradient of ``jagged_to_padded_dense``: the rows without their padding.

    grad_output: ``[B, *max_lengths, ...]``. Returns [total_L, ...]; rows that were cut are 0.

    >>> ops.jagged_to_padded_dense_backward(torch.ones(2, 2), [torch.tensor([0, 1, 4])], 4)
    tensor([1., 1., 1., 0.])
    """
    return unpad(grad_output, "grad_output", offsets, "offsets", total_L)


@operator(
    "dense_to_jagged_forward(Tensor dense, Tensor[] x_offsets, SymInt? total_L=None) -> Tensor"
)
def dense_to_jagged_forward(
    dense: Tensor, x_offsets: list[Tensor], total_L: int | None = None
) -> Tensor:
    """The values that ``dense_to_jagged`` returns.

    >>> ops.dense_to_jagged_forward(torch.tensor([[1, 2], [3, 4]]), [torch.tensor([0, 1, 3])])
    tensor([1, 3, 4])
    """
    if total_L is None:
        total_L = max(int(x_offsets[-1].max()), 0) if x_offsets and x_offsets[-1].numel() else 0
    return unpad(dense, "dense", x_offsets, "x_offsets", total_L)


@shape_of(jagged_to_padded_dense_backward, dense_to_jagged_forward)
def _(dense: Tensor, offsets: list[Tensor], total_L: int | None = None) -> Tensor:
    row = _row_shape(dense, "dense", offsets, "offsets")
    return dense.new_empty(size_or_unbacked(total_L), *row)


def _save_padded_shape(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    dense, offsets = inputs[:2]
    ctx.max_lengths = dense.shape[1 : len(offsets) + 1]
    ctx.save_for_backward(*offsets)


@gradient_of(jagged_to_padded_dense_backward, _save_padded_shape)
@gradient_of(dense_to_jagged_forward, _save_padded_shape)
def _(ctx: Any, grad: Tensor) -> tuple[Any, ...]:
    return gradients(ctx, ops.jagged_to_padded_dense(grad, ctx.saved_tensors, ctx.max_lengths))


@composite(
    "dense_to_jagged(Tensor dense, Tensor[] x_offsets, SymInt? total_L=None) -> (Tensor, Tensor[])"
)
def dense_to_jagged(
    dense: Tensor, x_offsets: list[Tensor], total_L: int | None = None
) -> tuple[Tensor, list[Tensor]]:
    """Drops the padding of a dense tensor. Rows that it has no place for are 0.

    dense: ``[B, *max_lengths, ...]``, with one length per tensor of offsets. Returns the values
    [total_L, ...] and the offsets. total_L defaults to the last offset, and may be larger.

    >>> ops.dense_to_jagged(torch.tensor([[1, 2], [3, 4]]), [torch.tensor([0, 1, 4])])
    (tensor([1, 3, 4, 0]), [tensor([0, 1, 4])])
    """
    return delegate(ops.dense_to_jagged_forward.default, dense, x_offsets, total_L), x_offsets


add_composite_shortcut("dense_to_jagged")
