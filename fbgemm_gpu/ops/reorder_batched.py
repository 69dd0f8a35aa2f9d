"""Turns concatenated requests into one batch, feature by feature.

R requests hold A candidates ("ads") in all; ``batch_offsets`` [R + 1] says where each one's start.
The input has a segment for each request, each of T features and each of the request's candidates,
in that order. With broadcasting, a request's candidates share one segment per feature. The output
has one for each feature and each candidate.
"""

from typing import Any

import torch
from torch import Tensor

from fbgemm_gpu.ops._checks import InputError, require, require_dtype
from fbgemm_gpu.ops._registry import gradient_of, operator, shape_of, without_derivative
from fbgemm_gpu.ops._segments import (
    check_offsets,
    check_size_hint,
    offsets_of,
    ranges,
    segment_ids_and_positions,
    size_or_unbacked,
)


def _columns(candidates: int, max_batch_size: int) -> int:
    if max_batch_size <= 0:
        return candidates
    if max_batch_size < candidates:
        raise InputError(
            f"max_batch_size is {max_batch_size}, but num_ads_in_batch is {candidates}"
        )
    return max_batch_size


def _sources(
    segments: int, name: str, batch_offsets: Tensor, columns: int, broadcast: bool
) -> Tensor:
    """The input segment of each feature and candidate: [T, A]."""
    require(batch_offsets.numel(), "batch_offsets must not be empty")
    firsts = check_offsets(batch_offsets, "batch_offsets", columns, "the batch")
    require(firsts[0] == 0, f"batch_offsets[0] must be 0, not {int(firsts[0])}")
    per_feature = len(firsts) - 1 if broadcast else int(firsts[-1])
    require(
        segments % per_feature == 0 if per_feature else segments == 0,
        f"{name} has {segments} segments, which is no multiple of the {per_feature} of one feature",
    )
    count, sizes = segments // max(per_feature, 1), firsts.diff()
    features = torch.arange(count, device=firsts.device)[:, None]
    requests, places = segment_ids_and_positions(sizes)
    if broadcast:
        return requests * count + features
    return firsts[requests] * count + features * sizes[requests] + places


def _padded(rows: Tensor, columns: int) -> Tensor:
    return torch.cat([rows, rows.new_zeros(len(rows), columns - rows.shape[1])], 1).flatten()


@without_derivative
@operator(
    "reorder_batched_ad_lengths(Tensor cat_ad_lengths, Tensor batch_offsets, "
    "SymInt num_ads_in_batch, bool broadcast_lengths=False, SymInt max_batch_size=0) -> Tensor"
)
def reorder_lengths(
    cat_ad_lengths: Tensor,
    batch_offsets: Tensor,
    num_ads_in_batch: int,
    broadcast_lengths: bool = False,
    max_batch_size: int = 0,
) -> Tensor:
    """Reorders the segments' lengths, padding each feature with zeros to ``max_batch_size``.

    cat_ad_lengths: [T·A], or [R·T] to broadcast. Returns [T·A], or [T·max_batch_size].

    >>> ops.reorder_batched_ad_lengths(torch.tensor([1, 5, 2, 3, 6, 7]), torch.tensor([0, 1, 3]), 3)
    tensor([1, 2, 3, 5, 6, 7])
    """
    lengths, columns = cat_ad_lengths.flatten(), _columns(num_ads_in_batch, max_batch_size)
    sources = _sources(len(lengths), "cat_ad_lengths", batch_offsets, columns, broadcast_lengths)
    candidates = sources.shape[1]
    require(
        candidates == num_ads_in_batch,
        f"num_ads_in_batch is {num_ads_in_batch}, but the true size is {candidates}",
    )
    return _padded(lengths[sources], columns)


@shape_of(reorder_lengths)
def _(
    lengths: Tensor,
    batch_offsets: Tensor,
    candidates: int,
    broadcast: bool = False,
    max_batch_size: int = 0,
) -> Tensor:
    per_feature = batch_offsets.numel() - 1 if broadcast else candidates
    features = lengths.numel() // torch.sym_max(per_feature, 1)
    return lengths.new_empty(features * _columns(candidates, max_batch_size))


def _reorder(
    offsets: Tensor,
    values: Tensor,
    reordered: Tensor,
    batch_offsets: Tensor,
    columns: int,
    broadcast: bool,
) -> Tensor:
    require(offsets.numel() and reordered.numel(), "offsets must not be empty")
    bounds = check_offsets(offsets, "offsets", len(values))
    sources = _sources(len(bounds) - 1, "offsets", batch_offsets, columns, broadcast)
    lengths = bounds.diff()[sources]
    features, given = len(sources), reordered.flatten()
    if features:
        require(
            len(given) - 1 == features * columns,
            f"reordered_offsets has {len(given) - 1} segments, but must have {features * columns}",
        )
        # A request's segments of one feature move together, so only their ends are read.
        rows = torch.arange(features, device=given.device)[:, None]
        ends = (rows * columns + batch_offsets.flatten()).flatten()
        expected = offsets_of(_padded(lengths, columns))
        if len(wrong := ends[given[ends] != expected[ends]]):
            at = int(wrong[0])
            raise InputError(
                f"reordered_offsets[{at}] is {int(given[at])}, "
                f"but the segments before it hold {int(expected[at])}"
            )
    size = int(lengths.sum())
    require(
        broadcast or size == len(values),
        f"offsets covers {size} values, but there are {len(values)}",
    )
    return values.index_select(0, ranges(bounds[sources], lengths))


_OFFSETS = "Tensor reordered_cat_ad_offsets, Tensor batch_offsets, SymInt num_ads_in_batch"


@without_derivative
@operator(
    f"reorder_batched_ad_indices(Tensor cat_ad_offsets, Tensor cat_ad_indices, {_OFFSETS}, "
    "bool broadcast_indices=False, SymInt num_indices_after_broadcast=-1) -> Tensor"
)
def reorder_indices(
    cat_ad_offsets: Tensor,
    cat_ad_indices: Tensor,
    reordered_cat_ad_offsets: Tensor,
    batch_offsets: Tensor,
    num_ads_in_batch: int,
    broadcast_indices: bool = False,
    num_indices_after_broadcast: int = -1,
) -> Tensor:
    """Reorders the segments' values, given the offsets before and after.

    cat_ad_offsets: [T·A + 1], or [R·T + 1] to broadcast; cat_ad_indices: [N];
    reordered_cat_ad_offsets: [T·A + 1]. Returns [N], or [num_indices_after_broadcast].

    >>> before, after = torch.tensor([0, 1, 3, 4, 4]), torch.tensor([0, 1, 2, 4, 4])
    >>> ops.reorder_batched_ad_indices(before, torch.arange(4), after, torch.tensor([0, 1, 2]), 2)
    tensor([0, 3, 1, 2])
    """
    layout = reordered_cat_ad_offsets, batch_offsets, num_ads_in_batch, broadcast_indices
    result = _reorder(cat_ad_offsets, cat_ad_indices.flatten(), *layout)
    if num_indices_after_broadcast >= 0:
        check_size_hint(num_indices_after_broadcast, "num_indices_after_broadcast", len(result))
    return result


@shape_of(reorder_indices)
def _(offsets: Tensor, indices: Tensor, *args: Any) -> Tensor:
    return _empty_indices([indices], *args[3:])


def _empty_indices(inputs: list[Tensor], broadcast: bool = False, hint: int = -1) -> Tensor:
    if not broadcast:
        return inputs[0].new_empty(sum(indices.numel() for indices in inputs))
    return inputs[0].new_empty(size_or_unbacked(hint if hint >= 0 else None))


@without_derivative
@operator(
    f"cat_reorder_batched_ad_indices(Tensor cat_ad_offsets, Tensor[] cat_ad_indices, {_OFFSETS}, "
    "bool broadcast_indices, SymInt total_num_indices, bool pinned_memory=False, "
    "SymInt max_batch_size=0) -> Tensor"
)
def cat_reorder_indices(
    cat_ad_offsets: Tensor,
    cat_ad_indices: list[Tensor],
    reordered_cat_ad_offsets: Tensor,
    batch_offsets: Tensor,
    num_ads_in_batch: int,
    broadcast_indices: bool,
    total_num_indices: int,
    pinned_memory: bool = False,
    max_batch_size: int = 0,
) -> Tensor:
    """As ``reorder_batched_ad_indices``, from one tensor of values for each request.

    With a ``max_batch_size``, reordered_cat_ad_offsets is [T·max_batch_size + 1].
    Returns [total_num_indices].

    >>> before, after = torch.tensor([0, 1, 3, 4, 4]), torch.tensor([0, 1, 2, 4, 4])
    >>> requests = [torch.tensor([0, 1, 2]), torch.tensor([3])]
    >>> ops.cat_reorder_batched_ad_indices(before, requests, after, torch.arange(3), 2, False, 4)
    tensor([0, 3, 1, 2])
    """
    arrays, requests = len(cat_ad_indices), batch_offsets.numel() - 1
    require(
        arrays and arrays in (1, requests),
        f"there are {arrays} arrays of values for {requests} requests",
    )
    for indices in cat_ad_indices:
        require_dtype(indices, "cat_ad_indices", cat_ad_indices[0].dtype)
    values = torch.cat([indices.flatten() for indices in cat_ad_indices])
    columns = _columns(num_ads_in_batch, max_batch_size)
    layout = reordered_cat_ad_offsets, batch_offsets, columns, broadcast_indices
    result = _reorder(cat_ad_offsets, values, *layout)
    if total_num_indices >= 0:
        check_size_hint(total_num_indices, "total_num_indices", len(result))
    return result.pin_memory() if pinned_memory and result.is_cpu else result


@shape_of(cat_reorder_indices)
def _(offsets: Tensor, indices: list[Tensor], *args: Any) -> Tensor:
    return _empty_indices(indices, *args[3:5])


@operator(
    "reorder_batched_sequence_embeddings(Tensor cat_sequence_embeddings_offsets, "
    "Tensor cat_sequence_embeddings, Tensor reordered_cat_sequence_embeddings_offsets, "
    "Tensor batch_offsets, SymInt num_items_in_batch) -> Tensor"
)
def reorder_embeddings(
    offsets: Tensor, embeddings: Tensor, reordered: Tensor, batch_offsets: Tensor, candidates: int
) -> Tensor:
    """As ``reorder_batched_ad_indices`` without broadcasting, for rows: [N, D] in and out.

    >>> before, after = torch.tensor([0, 1, 2, 3, 3]), torch.tensor([0, 1, 2, 3, 3])
    >>> ops.reorder_batched_sequence_embeddings(before, torch.eye(3), after, torch.arange(3), 2)
    tensor([[1., 0., 0.], [0., 0., 1.], [0., 1., 0.]])
    """
    require(embeddings.dim(), "cat_sequence_embeddings must be at least 1-D, but has shape []")
    return _reorder(offsets, embeddings, reordered, batch_offsets, candidates, False)


@shape_of(reorder_embeddings)
def _(offsets: Tensor, embeddings: Tensor, *layout: Any) -> Tensor:
    return embeddings.new_empty(embeddings.shape)


def _save_layout(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    offsets, _, reordered, batch_offsets, ctx.candidates = inputs
    ctx.save_for_backward(offsets, reordered, batch_offsets)


@gradient_of(reorder_embeddings, _save_layout)
def _(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    offsets, *layout = ctx.saved_tensors
    places = torch.arange(grad.shape[0], device=grad.device)
    sources = torch.ops.fbgemm.reorder_batched_ad_indices(offsets, places, *layout, ctx.candidates)
    return None, grad.index_select(0, torch.ops.fbgemm.invert_permute(sources)), None, None, None
