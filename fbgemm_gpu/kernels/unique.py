"""Removes duplicate indices with one wait, for their number."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from fbgemm_gpu.kernels import _tiles
from fbgemm_gpu.kernels._indexing import count_up_to, program, span
from fbgemm_gpu.kernels._launch import divide_up, kernel, launch
from fbgemm_gpu.kernels._rows import are_indices
from fbgemm_gpu.kernels.sums import complete_cumsum


@triton.jit
def _first_feature(groups: tl.tensor, group: tl.tensor, features: tl.tensor) -> tl.tensor:
    return tl.minimum(tl.maximum(tl.load(groups + group).to(tl.int64), 0), features)


@kernel
def _make_keys(
    key_offsets: tl.tensor,
    groups: tl.tensor,
    offsets: tl.tensor,
    indices: tl.tensor,
    keys: tl.tensor,
    owners: tl.tensor,
    size: tl.int64,
    features: tl.int64,
    count: tl.int64,
    batch: tl.int64,
    ROWS: tl.constexpr,
) -> None:
    """An index belongs to the last group that starts no later than its feature's keys do."""
    at = span(program(), ROWS)
    own = tl.load(key_offsets + count_up_to(offsets + batch, features - 1, at, batch)).to(tl.int64)
    group, left = tl.zeros([ROWS], tl.int64), count - 1
    while left > 0:
        step = (left + 1) // 2
        first = _first_feature(groups, group + step, features)
        # The groups that only pad the list get no feature.
        group += tl.where((first < features) & (tl.load(key_offsets + first) <= own), step, 0)
        left -= step
    start = own - tl.load(key_offsets + _first_feature(groups, group, features))
    tl.store(keys + at, tl.load(indices + at, at < size) + start, at < size)
    tl.store(owners + at, group, at < size)


@kernel
def _mark_ends(
    keys: tl.tensor,
    owners: tl.tensor,
    by_group: tl.tensor,
    ends: tl.tensor,
    size: tl.int64,
    ROWS: tl.constexpr,
) -> None:
    at = span(program(), ROWS)
    key = tl.load(keys + tl.load(by_group + at, at < size, other=0))
    next_key = tl.load(keys + tl.load(by_group + at + 1, at + 1 < size, other=0))
    owner, next_owner = tl.load(owners + at, at < size), tl.load(owners + at + 1, at + 1 < size, -1)
    tl.store(ends + at, ((key != next_key) | (owner != next_owner)).to(tl.int64), at < size)


@kernel
def _list_distinct(
    indices: tl.tensor,
    sorting: tl.tuple,
    groups: tl.tensor,
    results: tl.tuple,
    size: tl.int64,
    features: tl.int64,
    count: tl.int64,
    batch: tl.int64,
    ROWS: tl.constexpr,
) -> None:
    """`ranks` has the number of distinct keys that end before each sorted one."""
    order, by_group, owners, ranks = sorting
    lengths, distinct, reverse = results
    at = span(program(), ROWS)
    source = tl.load(order + tl.load(by_group + at, at < size, other=0))
    rank = tl.load(ranks + at, at < size, other=0)
    tl.store(reverse + source, rank, at < size)
    is_last = tl.load(ranks + at + 1, at < size, other=0) != rank
    tl.store(distinct + rank, tl.load(indices + source), is_last)

    group = count_up_to(groups + 1, count - 1, at // batch)
    kept = tl.load(ranks + count_up_to(owners, size, group))
    kept -= tl.load(ranks + count_up_to(owners, size, group - 1))
    end = _first_feature(groups, group + 1, features) * batch
    bags = tl.maximum(end - _first_feature(groups, group, features) * batch, 1)
    # The first bags of a group take the remainder.
    tl.store(lengths + at, (kept + end - 1 - at) // bags, at < features * batch)


def jagged_unique_indices(
    key_offsets: Tensor, groups: Tensor, offsets: Tensor, indices: Tensor
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    features, bags, size = key_offsets.numel() - 1, offsets.numel() - 1, indices.numel()
    if not are_indices(key_offsets, groups, offsets, indices):
        return NotImplemented
    if min(features, bags, size, groups.numel() - 1) < 1 or bags % features:
        return NotImplemented
    groups, indices, new = groups.contiguous(), indices.contiguous(), indices.new_empty
    sizes, tile = (size, features, groups.numel() - 1, bags // features), _tiles.BUCKET_TILE
    # Narrow keys take fewer passes to sort.
    keys, owners = new(size, dtype=torch.int64), new(size, dtype=torch.int32)
    programs, given = divide_up(size, tile.rows), (key_offsets.contiguous(), groups)
    launch(_make_keys, programs, tile, *given, offsets.contiguous(), indices, keys, owners, *sizes)
    keys, order = keys.sort(stable=True)
    owners, by_group = owners[order].sort(stable=True)
    ends = torch.empty_like(keys)
    launch(_mark_ends, programs, tile, keys, owners, by_group, ends, size)
    ranks = complete_cumsum(ends)
    results = offsets.new_empty(bags), new(int(ranks[-1])), torch.empty_like(keys)
    arguments = indices, (order, by_group, owners, ranks), groups, results, *sizes
    launch(_list_distinct, divide_up(max(size, bags), tile.rows), tile, *arguments)
    return results[0], complete_cumsum(results[0]), *results[1:]
