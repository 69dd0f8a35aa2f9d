"""Sum-pooled lookups in tables that hold one number for each row and task."""

import math
from typing import Any

import torch
from torch import Tensor

from fbgemm_gpu.ops._checks import FLOAT_DTYPES, INDEX_DTYPES, InputError, require, require_dtype
from fbgemm_gpu.ops._registry import differentiated_plainly, gradient_of, operator, shape_of
from fbgemm_gpu.ops._segments import check_offsets, segment_ids


def _sizes(table_offsets: Tensor, offsets: Tensor) -> tuple[int, int]:
    """The batch size and the number of tables."""
    tables, bags = table_offsets.numel() - 1, offsets.numel() - 1
    require(tables > 0, f"table_offsets must have at least 2 entries, not {tables + 1}")
    require(
        bags >= 0 and bags % tables == 0,
        f"offsets has {bags + 1} entries, but {tables} tables need a multiple of {tables}, plus 1",
    )
    return bags // tables, tables


def _rows_and_slots(
    table_offsets: Tensor, offsets: Tensor, indices: Tensor, rows: int
) -> tuple[Tensor, Tensor]:
    """For each index, its row among all tables', and its bag's place in a flat [B, T]."""
    batch, tables = _sizes(table_offsets, offsets)
    require_dtype(indices, "indices", *INDEX_DTYPES)
    starts = check_offsets(table_offsets, "table_offsets", rows, "weight")
    ends = check_offsets(offsets, "offsets", indices.numel(), "indices")
    used = indices.flatten()[int(ends[0]) : int(ends[-1])]
    bags = segment_ids(ends.diff())
    table = bags // max(batch, 1)
    heights = starts.diff()[table]
    for i in ((used < 0) | (used >= heights)).nonzero()[:1, 0].tolist():
        raise InputError(
            f"indices[{i + int(ends[0])}] is {int(used[i])}, outside table {int(table[i])}'s "
            f"[0, {int(heights[i])})"
        )
    return starts[table] + used, (bags - table * batch) * tables + table


def _scatter_sums(values: Tensor, sources: Tensor, targets: Tensor, size: int) -> Tensor:
    """[N, size] sums of columns of `values`, accumulated in FP32 at least."""
    terms = values.index_select(1, sources).to(torch.promote_types(values.dtype, torch.float32))
    return terms.new_zeros(len(values), size).index_add_(1, targets, terms).to(values.dtype)


@operator(
    "batched_unary_embeddings(Tensor weight, Tensor table_offsets, Tensor offsets, Tensor indices) "
    "-> Tensor"
)
def batched_unary_embeddings(
    weight: Tensor, table_offsets: Tensor, offsets: Tensor, indices: Tensor
) -> Tensor:
    """Sums each bag's weights, for each of N tasks.

    weight: [N, E, 1], all T tables' rows; table_offsets: [T + 1], where each starts; offsets:
    [T·B + 1], cutting ``indices`` into bags, table by table. Returns [N, B, T].

    >>> weight = torch.tensor([[[1.0], [2.0], [10.0]]])
    >>> tables, offsets = torch.tensor([0, 2, 3]), torch.tensor([0, 2, 3])
    >>> ops.batched_unary_embeddings(weight, tables, offsets, torch.tensor([0, 1, 0]))
    tensor([[[ 3., 10.]]])
    """
    shape = _empty_sums(weight, table_offsets, offsets, indices).shape
    rows, slots = _rows_and_slots(table_offsets, offsets, indices, weight.shape[1])
    return _scatter_sums(weight.flatten(1), rows, slots, shape[1] * shape[2]).view(shape)


@shape_of(batched_unary_embeddings)
def _empty_sums(weight: Tensor, table_offsets: Tensor, offsets: Tensor, indices: Tensor) -> Tensor:
    require_dtype(weight, "weight", *FLOAT_DTYPES, torch.float64)
    require(
        weight.dim() >= 2 and math.prod(weight.shape[2:]) == 1,
        f"weight must have shape [N, E, 1], not {list(weight.shape)}",
    )
    return weight.new_empty((weight.shape[0], *_sizes(table_offsets, offsets)))


@differentiated_plainly
@operator(
    "_batched_unary_embeddings_backward(Tensor grad, Tensor table_offsets, Tensor offsets, "
    "Tensor indices, SymInt rows) -> Tensor"
)
def _backward(
    grad: Tensor, table_offsets: Tensor, offsets: Tensor, indices: Tensor, rows: int
) -> Tensor:
    require_dtype(grad, "grad", *FLOAT_DTYPES, torch.float64)
    batch, tables = _sizes(table_offsets, offsets)
    require(
        grad.shape[1:] == (batch, tables),
        f"grad must have shape [N, {batch}, {tables}], not {list(grad.shape)}",
    )
    targets, slots = _rows_and_slots(table_offsets, offsets, indices, rows)
    return _scatter_sums(grad.flatten(1), slots, targets, rows)


@shape_of(_backward)
def _(grad: Tensor, table_offsets: Tensor, offsets: Tensor, indices: Tensor, rows: int) -> Tensor:
    return grad.new_empty((grad.shape[0], rows))


def _save(ctx: Any, inputs: tuple[Tensor, ...], output: Tensor) -> None:
    ctx.shape = inputs[0].shape
    ctx.save_for_backward(*inputs[1:])


@gradient_of(batched_unary_embeddings, _save)
def _(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None, None]:
    flat = torch.ops.fbgemm._batched_unary_embeddings_backward(
        grad, *ctx.saved_tensors, ctx.shape[1]
    )
    return flat.view(ctx.shape), None, None, None
