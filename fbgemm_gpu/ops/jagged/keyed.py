"""Selecting the same samples from every key of a keyed jagged tensor."""

from typing import Any

import torch
from torch import Tensor

from fbgemm_gpu.ops._checks import InputError, require
from fbgemm_gpu.ops._features import flat_integers
from fbgemm_gpu.ops._registry import (
    composite,
    differentiated_plainly,
    gradient_of,
    operator,
    shape_of,
)
from fbgemm_gpu.ops._segments import (
    check_indices,
    check_offsets,
    check_size_hint,
    check_weights,
    ranges,
    size_or_unbacked,
)
from fbgemm_gpu.ops.jagged._common import delegate, gradients, require_rows, require_size
from fbgemm_gpu.ops.jagged._ranges import check_ranges

ops = torch.ops.fbgemm


def _key_count(bags: int, batch_size: int) -> int:
    if batch_size < 0 or (bags % batch_size if batch_size else bags):
        raise InputError(f"batch_size is {batch_size}, but must divide the {bags} lengths")
    return bags // batch_size if batch_size else 0


def _selected(per_bag: Tensor, indices: Tensor, batch_size: int) -> Tensor:
    by_key = per_bag.reshape(_key_count(per_bag.numel(), batch_size), batch_size)
    return by_key.index_select(1, indices.flatten()).flatten()


@operator(
    "keyed_jagged_index_select_dim1(Tensor values, Tensor lengths, Tensor offsets, Tensor indices, "
    "SymInt batch_size, Tensor? weights=None, SymInt? selected_lengths_sum=None) -> Tensor[]"
)
def keyed_jagged_index_select_dim1(
    values: Tensor,
    lengths: Tensor,
    offsets: Tensor,
    indices: Tensor,
    batch_size: int,
    weights: Tensor | None = None,
    selected_lengths_sum: int | None = None,
) -> list[Tensor]:
    """Selects the bags that indices name from each key's batch. Only values get a gradient.

    values, weights: [N]; lengths: [K·batch_size]; offsets: [K·batch_size + 1]; indices: [S].
    Returns the selected values, their lengths [K·S] and, if given, their weights.
    selected_lengths_sum, if given, must be the sum of those lengths.

    >>> values, lengths = torch.tensor([1, 2, 3, 4, 5]), torch.tensor([1, 2, 1, 1])
    >>> offsets = torch.tensor([0, 1, 3, 4, 5])
    >>> ops.keyed_jagged_index_select_dim1(values, lengths, offsets, torch.tensor([1]), 2)
    [tensor([2, 3, 5]), tensor([2, 1])]
    """
    require_rows(values, "values")
    check_weights(weights, len(values))
    bounds, bags = flat_integers(offsets, "offsets"), flat_integers(lengths, "lengths").numel()
    require_size(len(bounds), "the size of offsets", bags + 1, "that of lengths + 1")
    _key_count(bags, batch_size)
    chosen = check_indices(indices, "indices", batch_size)
    starts, ends, sizes = (
        _selected(t, chosen, batch_size) for t in (bounds[:-1], bounds[1:], lengths)
    )
    check_ranges(starts, sizes, "offsets and lengths", len(values), "values")
    if (differing := (starts + sizes != ends).nonzero()).numel():
        start, end, size = (int(t[differing[0]]) for t in (starts, ends, sizes))
        raise InputError(f"lengths give a bag {size} rows, but offsets give it {start} to {end}")
    rows = ranges(starts, sizes)
    check_size_hint(selected_lengths_sum, "selected_lengths_sum", len(rows))
    selected_weights = [] if weights is None else [weights[rows].contiguous()]
    return [values[rows].contiguous(), sizes, *selected_weights]


@shape_of(keyed_jagged_index_select_dim1)
def _(
    values: Tensor,
    lengths: Tensor,
    offsets: Tensor,
    indices: Tensor,
    batch_size: int,
    weights: Tensor | None = None,
    selected_lengths_sum: int | None = None,
) -> list[Tensor]:
    rows, keys = (
        size_or_unbacked(selected_lengths_sum),
        lengths.numel() // torch.sym_max(batch_size, 1),
    )
    first, *rest = (t.new_empty(rows, *t.shape[1:]) for t in (values, weights) if t is not None)
    return [first, lengths.new_empty(keys * indices.numel()), *rest]


def _save_selection(ctx: Any, inputs: tuple[Any, ...], output: list[Tensor]) -> None:
    values, _, offsets, indices, ctx.batch_size = inputs[:5]
    ctx.rows = values.shape[0]
    ctx.save_for_backward(offsets, indices, output[1])
    ctx.mark_non_differentiable(*output[1:])


@gradient_of(keyed_jagged_index_select_dim1, _save_selection)
def _(ctx: Any, grads: list[Tensor]) -> tuple[Any, ...]:
    offsets, indices, lengths = ctx.saved_tensors
    starts = _selected(offsets.flatten()[:-1], indices, ctx.batch_size)
    return gradients(ctx, ops._add_ranges(grads[0], starts, lengths, ctx.rows))


@composite(
    "keyed_jagged_index_select_dim1_forward(Tensor values, Tensor lengths, Tensor offsets, "
    "Tensor indices, SymInt batch_size, Tensor? weights, SymInt? selected_lengths_sum) -> Tensor[]"
)
def keyed_jagged_index_select_dim1_forward(
    values: Tensor,
    lengths: Tensor,
    offsets: Tensor,
    indices: Tensor,
    batch_size: int,
    weights: Tensor | None,
    selected_lengths_sum: int | None,
) -> list[Tensor]:
    """As ``keyed_jagged_index_select_dim1``, followed by two tensors for the backward operator.

    They are the ends of the selected bags [K·S], and, on the CPU, int64 [output size, N,
    batch_size, K].

    >>> values, lengths, offsets = torch.tensor([7, 8]), torch.tensor([2]), torch.tensor([0, 2])
    >>> indices = torch.tensor([0, 0])
    >>> ops.keyed_jagged_index_select_dim1_forward(values, lengths, offsets, indices, 1, None, 4)
    [tensor([7, 8, 7, 8]), tensor([2, 2]), tensor([2, 4]), tensor([4, 2, 1, 1])]
    """
    arguments = (values, lengths, offsets, indices, batch_size, weights, selected_lengths_sum)
    selected = delegate(ops.keyed_jagged_index_select_dim1.default, *arguments)
    keys = _key_count(lengths.numel(), batch_size)
    sizes = (selected[0].shape[0], values.shape[0], batch_size, keys)
    saved = torch.cat([torch.full((1,), size, dtype=torch.int64, device="cpu") for size in sizes])
    return [*selected, selected[1].cumsum(0, dtype=lengths.dtype), saved]


@differentiated_plainly
@operator(
    "keyed_jagged_index_select_dim1_backward(Tensor grad, Tensor indices, Tensor grad_offsets, "
    "Tensor output_offsets, Tensor saved_tensor) -> Tensor"
)
def keyed_jagged_index_select_dim1_backward(
    grad: Tensor,
    indices: Tensor,
    grad_offsets: Tensor,
    output_offsets: Tensor,
    saved_tensor: Tensor,
) -> Tensor:
    """The gradient [N] of the values that ``keyed_jagged_index_select_dim1_forward`` was given.

    grad_offsets and saved_tensor are its last two results; output_offsets is its ``offsets``.

    >>> grad, indices, ends = torch.tensor([1, 2, 3, 4]), torch.tensor([0, 0]), torch.tensor([2, 4])
    >>> offsets, saved = torch.tensor([0, 2]), torch.tensor([4, 2, 1, 1])
    >>> ops.keyed_jagged_index_select_dim1_backward(grad, indices, ends, offsets, saved)
    tensor([4, 6])
    """
    require_rows(grad, "grad")
    saved = flat_integers(saved_tensor, "saved_tensor").tolist()
    require(len(saved) == 4 and min(saved) >= 0, f"saved_tensor must hold 4 sizes, not {saved}")
    selected_rows, rows, batch_size, keys = saved
    require_size(len(grad), "grad.size(0)", selected_rows, "saved_tensor[0]")
    bounds = check_offsets(output_offsets, "output_offsets", rows, "the output")
    require_size(len(bounds), "the size of output_offsets", keys * batch_size + 1, "the bags + 1")
    chosen = check_indices(indices, "indices", batch_size)
    lengths = _selected(bounds.diff(), chosen, batch_size)
    require(
        torch.equal(flat_integers(grad_offsets, "grad_offsets"), lengths.cumsum(0)),
        "grad_offsets must be the ends of the bags that indices select from output_offsets",
    )
    starts = _selected(bounds[:-1], chosen, batch_size)
    return ops._add_ranges(grad, starts, lengths, rows)


@shape_of(keyed_jagged_index_select_dim1_backward)
def _(grad: Tensor, *layout: Tensor) -> Tensor:
    return grad.new_empty(size_or_unbacked(), *grad.shape[1:])
