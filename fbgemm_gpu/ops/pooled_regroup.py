"""Regroups the features of several pooled tensors into other tensors, in one pass."""

from collections.abc import Sequence
from functools import lru_cache
from itertools import accumulate
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fbgemm_gpu.ops._checks import INDEX_DTYPES, InputError, require, require_dtype
from fbgemm_gpu.ops._registry import autocast_as, composite, gradient_of, operator, shape_of
from fbgemm_gpu.ops._segments import offsets_of, ranges

_ARGUMENTS = (
    "Tensor[] pooled_embs, Tensor permutes, Tensor in_shapes, Tensor out_shapes, "
    "SymInt[] out_lengths"
)
_INT32_MAX = 2**31 - 1

Names = Sequence[Sequence[str]]
Widths = Sequence[Sequence[int]]


def _check_pooled(pooled_embs: list[Tensor]) -> None:
    require(pooled_embs, "pooled_embs must hold at least one tensor")
    first = pooled_embs[0]
    for i, tensor in enumerate(pooled_embs):
        if tensor.dim() != 2 or len(tensor) != len(first) or tensor.dtype != first.dtype:
            raise InputError(
                f"pooled_embs must be 2-D and agree in rows and dtype, but pooled_embs[{i}] is "
                f"{tensor.dtype} {list(tensor.shape)} and pooled_embs[0] is "
                f"{first.dtype} {list(first.shape)}"
            )


def _check_widths(given: Tensor, name: str, widths: list[int]) -> None:
    require_dtype(given, name, *INDEX_DTYPES)
    stated = given.flatten().tolist()
    require(stated == list(widths), f"{name} is {stated}, but the tensors have {widths} columns")


def _joined_columns(
    which: Tensor, column: Tensor, width: Tensor, widths: list[int], verb: str
) -> Tensor:
    """The columns that the ranges cover, numbered across tensors of the given widths."""
    sizes = torch.tensor([*widths, -1], device=which.device)
    which = torch.where((which >= 0) & (which < len(widths)), which, len(widths))
    outside = (column < 0) | (width < 0) | (width > sizes[which] - column)
    if outside.any():
        i = int(outside.nonzero()[0])
        raise InputError(f"permutes[{i}] {verb} outside tensors that have {widths} columns")
    return ranges(offsets_of(sizes)[which] + column, width)


@autocast_as("cat")
@operator(
    f"permute_multi_embedding({_ARGUMENTS}) -> Tensor[]",
    f"permute_multi_embedding_function({_ARGUMENTS}, bool reverse=False) -> Tensor[]",
)
def move_features(
    pooled_embs: list[Tensor],
    permutes: Tensor,
    in_shapes: Tensor,
    out_shapes: Tensor,
    out_lengths: list[int],
    reverse: bool = False,
) -> list[Tensor]:
    """Moves ranges of columns from several tensors into several others.

    pooled_embs: tensors [B, in_shapes[i]] of one dtype. permutes: [P, 6], each row holding the
    input, the output, the first column in each, the width, and a link that is not read.
    ``kt_regroup_arguments`` makes these arguments. Returns tensors [B, out_lengths[j]], in which
    columns that no range reaches are zero and those that several reach are their sum.

    ``reverse`` moves each range from the output to the input, which gives the gradient.

    >>> x, y = torch.tensor([[1.0, 2.0]]), torch.tensor([[3.0]])
    >>> plan = ops.kt_regroup_arguments(x, [["a", "b"], ["c"]], [[1, 1], [1]], [["c", "a"], ["b"]])
    >>> ops.permute_multi_embedding([x, y], *plan)
    [tensor([[3., 1.]]), tensor([[2.]])]
    """
    _check_pooled(pooled_embs)
    in_lengths = [tensor.shape[1] for tensor in pooled_embs]
    if not reverse:
        _check_widths(in_shapes, "in_shapes", in_lengths)
        _check_widths(out_shapes, "out_shapes", out_lengths)
    require(min(out_lengths, default=0) >= 0, f"out_lengths {out_lengths} must not be negative")
    require(
        permutes.dim() == 2 and permutes.shape[1] == 6,
        f"permutes must have shape [P, 6], not {list(permutes.shape)}",
    )
    require_dtype(permutes, "permutes", *INDEX_DTYPES)
    source, target, source_column, target_column, width, _ = permutes.long().unbind(1)
    if reverse:
        source, target, source_column, target_column = target, source, target_column, source_column
    reads = _joined_columns(source, source_column, width, in_lengths, "reads")
    writes = _joined_columns(target, target_column, width, out_lengths, "writes")

    joined = torch.cat(pooled_embs, 1)
    result = joined.new_zeros(len(joined), sum(out_lengths))
    result.index_add_(1, writes.to(joined.device), joined[:, reads])
    parts = result.split_with_sizes(out_lengths, 1)
    return [part.clone(memory_format=torch.contiguous_format) for part in parts]


@shape_of(move_features)
def _(
    pooled_embs: list[Tensor],
    permutes: Tensor,
    in_shapes: Tensor,
    out_shapes: Tensor,
    out_lengths: list[int],
    reverse: bool = False,
) -> list[Tensor]:
    return [pooled_embs[0].new_empty(pooled_embs[0].shape[0], length) for length in out_lengths]


def _save_plan(ctx: Any, inputs: tuple, output: list[Tensor]) -> None:
    pooled_embs, permutes, in_shapes, out_shapes, _, *reverse = inputs
    ctx.save_for_backward(permutes, out_shapes, in_shapes)
    ctx.in_lengths, ctx.reverse = [tensor.shape[1] for tensor in pooled_embs], any(reverse)


@gradient_of(move_features, _save_plan)
def _(ctx: Any, grads: list[Tensor]) -> tuple[Any, ...]:
    moved = torch.ops.fbgemm.permute_multi_embedding_function(
        grads, *ctx.saved_tensors, ctx.in_lengths, not ctx.reverse
    )
    return moved, *[None] * (len(ctx.needs_input_grad) - 1)


def _locate(keys: Names, lengths: Widths) -> dict[str, tuple[int, int, int]]:
    """The tensor, first column and width of each key. Of equal keys, the first counts."""
    require(len(keys) == len(lengths), f"keys has {len(keys)} lists, but lengths {len(lengths)}")
    places: dict[str, tuple[int, int, int]] = {}
    for i, (names, widths) in enumerate(zip(keys, lengths, strict=True)):
        require(
            len(names) == len(widths),
            f"keys[{i}] has {len(names)} entries, but lengths[{i}] has {len(widths)}",
        )
        require(min(widths, default=0) >= 0, f"lengths[{i}] {list(widths)} must not be negative")
        for name, column, width in zip(names, accumulate(widths, initial=0), widths, strict=False):
            places.setdefault(name, (i, column, width))
    return places


# A model regroups the same keys on every step.
@lru_cache(maxsize=64)
def _plan(keys: Names, lengths: Widths, groups: Names) -> tuple[np.ndarray, ...]:
    places = _locate(keys, lengths)
    count = sum(map(len, groups))
    rows: list[list[int]] = []
    out_lengths = [0] * len(groups)
    latest_use: dict[str, list[int]] = {}
    for j, group in enumerate(groups):
        for name in group:
            require(name in places, f"groups[{j}] names {name!r}, which is not among the keys")
            i, column, width = places[name]
            # A key's first row links to its second, if any. Later rows hold the negated link.
            link = 0
            if earlier := latest_use.get(name):
                earlier[5], link = -len(rows) if earlier[5] else len(rows), -count
            latest_use[name] = [i, j, column, out_lengths[j], width, link]
            rows.append(latest_use[name])
            out_lengths[j] += width
    in_lengths = list(map(sum, lengths))
    widest = max(in_lengths + out_lengths, default=0)
    require(widest <= _INT32_MAX, f"lengths add up to {widest}, above the limit of {_INT32_MAX}")
    permutes = np.array(rows, np.int32).reshape(count, 6)
    return permutes, np.array(in_lengths, np.int32), np.array(out_lengths, np.int32)


def plan_of(*arguments: Names | Widths) -> tuple[np.ndarray, ...]:
    return _plan(*(tuple(map(tuple, lists)) for lists in arguments))


@operator(
    "kt_regroup_arguments(Tensor embs, str[][] keys, int[][] lengths, str[][] groups) "
    "-> (Tensor, Tensor, Tensor, int[])"
)
def regroup_arguments(
    embs: Tensor, keys: Names, lengths: Widths, groups: Names
) -> tuple[Tensor, Tensor, Tensor, list[int]]:
    """Makes the arguments of ``permute_multi_embedding``, on the device of ``embs``.

    Input i holds the features ``keys[i]``, of widths ``lengths[i]``; output j gets the features
    ``groups[j]``. Returns (permutes, in_shapes, out_shapes, out_lengths), the tensors in int32.

    >>> ops.kt_regroup_arguments(torch.empty(0), [["a", "b"]], [[4, 8]], [["b"]])[0]
    tensor([[0, 0, 4, 0, 8, 0]], dtype=torch.int32)
    """
    plan = plan_of(keys, lengths, groups)
    permutes, in_shapes, out_shapes = (torch.from_numpy(a.copy()).to(embs.device) for a in plan)
    return permutes, in_shapes, out_shapes, plan[2].tolist()


@shape_of(regroup_arguments)
def _(
    embs: Tensor, keys: Names, lengths: Widths, groups: Names
) -> tuple[Tensor, Tensor, Tensor, list[int]]:
    plan = plan_of(keys, lengths, groups)
    permutes, in_shapes, out_shapes = (embs.new_empty(a.shape, dtype=torch.int32) for a in plan)
    return permutes, in_shapes, out_shapes, plan[2].tolist()


@composite(
    "regroup_keyed_tensor(Tensor[] pooled_embs, str[][] keys, int[][] lengths, str[][] groups) "
    "-> Tensor[]"
)
def regroup(pooled_embs: list[Tensor], keys: Names, lengths: Widths, groups: Names) -> list[Tensor]:
    """``kt_regroup_arguments`` and ``permute_multi_embedding`` in one call.

    pooled_embs: tensors [B, sum(lengths[i])]. Returns a tensor [B, its features' widths] per group.

    >>> x, y = torch.tensor([[1.0, 2.0]]), torch.tensor([[3.0]])
    >>> ops.regroup_keyed_tensor([x, y], [["a", "b"], ["c"]], [[1, 1], [1]], [["c", "a"], ["b"]])
    [tensor([[3., 1.]]), tensor([[2.]])]
    """
    require(pooled_embs, "pooled_embs must hold at least one tensor")
    first, make = pooled_embs[0], regroup_arguments
    if first.is_cuda and type(first) is Tensor:  # its launcher does not wait for the GPU
        first, make = first.detach(), torch.ops.fbgemm.kt_regroup_arguments.default
    arguments = make(first, keys, lengths, groups)
    return torch.ops.fbgemm.permute_multi_embedding(pooled_embs, *arguments)
