"""Removes duplicate indices with one wait, for their number."""

import torch
from torch import Tensor

from fbgemm_gpu.kernels._rows import are_indices
from fbgemm_gpu.kernels.sums import complete_cumsum


def _segment_of(ends: Tensor, size: int) -> tuple[Tensor, Tensor]:
    """Each place up to `size`, and its segment, which exists whatever the ends."""
    places = torch.arange(size, device=ends.device)
    return places, torch.searchsorted(ends[:-1].long().contiguous(), places, right=True)


def jagged_unique_indices(
    key_offsets: Tensor, groups: Tensor, offsets: Tensor, indices: Tensor
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    features, bags, size = key_offsets.numel() - 1, offsets.numel() - 1, indices.numel()
    if not are_indices(key_offsets, groups, offsets, indices):
        return NotImplemented
    if min(features, bags, size, groups.numel() - 1) < 1 or bags % features:
        return NotImplemented
    key_offsets, indices, batch = key_offsets.flatten().long(), indices.flatten(), bags // features
    groups = groups.flatten().long().clamp(0, features)
    # The groups that only pad the list get no feature.
    first_keys = key_offsets[groups[:-1]].masked_fill_(groups[:-1] == features, 2**63 - 1)
    group = torch.searchsorted(first_keys[1:], key_offsets[:-1].contiguous(), right=True)
    feature = _segment_of(offsets.flatten()[batch::batch], size)[1]
    keys, order = (indices + (key_offsets[:-1] - first_keys[group])[feature]).sort(stable=True)
    # Narrow keys take fewer passes to sort.
    owners, by_group = group.int()[feature[order]].sort(stable=True)
    keys, order = keys[by_group], order[by_group]
    ranks = complete_cumsum(((keys[1:] != keys[:-1]) | (owners[1:] != owners[:-1])).long())
    reverse = torch.empty_like(ranks).scatter_(0, order, ranks)
    last = torch.searchsorted(ranks[1:], ranks.new_ones(int(ranks[-1]) + 1).cumsum(0))

    numbers = torch.arange(len(groups), dtype=torch.int32, device=groups.device)
    counts, first_bags = torch.searchsorted(owners[last], numbers).diff(), groups * batch
    places, owner = _segment_of(first_bags[1:], bags)
    own_bags = first_bags.diff().clamp_(min=1)[owner]
    # The first bags of a group take the remainder.
    lengths = ((counts + first_bags[1:] - 1)[owner] - places) // own_bags
    lengths = lengths.to(offsets.dtype)
    return lengths, complete_cumsum(lengths), indices[order[last]], reverse
