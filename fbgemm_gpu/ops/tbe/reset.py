"""Clears the rows that in-training pruning has freed."""

import torch
from torch import Tensor

from fbgemm_gpu.ops._checks import require
from fbgemm_gpu.ops._registry import operator, shape_of
from fbgemm_gpu.ops._segments import check_indices, check_offsets

_MANAGED, _MANAGED_CACHING = 1, 2


def pruned_rows(
    pruned_indices: Tensor,
    offsets: Tensor,
    features: Tensor,
    buffer_ids: Tensor,
    heights: list[int],
) -> list[tuple[int, Tensor]]:
    """Pairs of a feature and rows of its table, all checked against the features' `heights`."""
    check_offsets(offsets, "pruned_indices_offsets", pruned_indices.numel(), "pruned_indices")
    bounds, indices = offsets.flatten().tolist(), pruned_indices.flatten()
    numbers = check_indices(features, "logical_table_ids", len(heights)).tolist()
    segments = check_indices(buffer_ids, "buffer_ids", len(bounds) - 1).tolist()
    require(
        len(numbers) == len(segments),
        f"logical_table_ids has {len(numbers)} elements, but buffer_ids has {len(segments)}",
    )
    return [
        (
            f,
            check_indices(
                indices[bounds[s] : bounds[s + 1]], f"the pruned rows of table {f}", heights[f]
            ),
        )
        for f, s in zip(numbers, segments, strict=True)
    ]


def tables_in(
    dev: Tensor, uvm: Tensor, placements: Tensor, offsets: Tensor, name: str
) -> list[Tensor]:
    """Each feature's part of a flat buffer: from its offset up to the next table in that buffer."""
    places = list(zip(placements.flatten().tolist(), offsets.flatten().tolist(), strict=False))
    require(
        len(places) == placements.numel() == offsets.numel(),
        f"{name}_placements and {name}_offsets differ in size",
    )
    parts = {}
    for buffer, is_managed in ((dev, False), (uvm, True)):
        own = [p for p in places if (p[0] in (_MANAGED, _MANAGED_CACHING)) == is_managed]
        starts = sorted({start for _, start in own})
        ends = dict(zip(starts, [*starts[1:], buffer.numel()], strict=False))
        for place in own:
            require(
                buffer.dim() == 1 and 0 <= place[1] <= buffer.numel(),
                f"{name}_offsets has {place[1]}, but its buffer has shape {list(buffer.shape)}",
            )
            parts[place] = buffer.detach()[place[1] : ends[place[1]]]
    return [parts[place] for place in places]


def dims_of(column_offsets: Tensor, features: int) -> list[int]:
    check_offsets(column_offsets, "D_offsets")
    dims = column_offsets.flatten().diff().tolist()
    require(
        len(dims) == features,
        f"D_offsets has {len(dims) + 1} entries, but there are {features} features",
    )
    require(
        features > 0 and min(dims) > 0,
        f"D_offsets must rise at each feature, but its steps are {dims}",
    )
    return dims


@operator(
    "reset_weight_momentum(Tensor(a!) dev_weights, Tensor(b!) uvm_weights, "
    "Tensor(c!) lxu_cache_weights, Tensor weights_placements, Tensor weights_offsets, "
    "Tensor(d!) momentum1_dev, Tensor(e!) momentum1_uvm, Tensor momentum1_placements, "
    "Tensor momentum1_offsets, Tensor D_offsets, Tensor pruned_indices, "
    "Tensor pruned_indices_offsets, Tensor logical_table_ids, Tensor buffer_ids, "
    "Tensor cache_hash_size_cumsum, Tensor lxu_cache_state, int total_cache_hash_size) -> ()"
)
def reset_weight_momentum(
    dev_weights: Tensor,
    uvm_weights: Tensor,
    lxu_cache_weights: Tensor,
    weights_placements: Tensor,
    weights_offsets: Tensor,
    momentum1_dev: Tensor,
    momentum1_uvm: Tensor,
    momentum1_placements: Tensor,
    momentum1_offsets: Tensor,
    D_offsets: Tensor,
    pruned_indices: Tensor,
    pruned_indices_offsets: Tensor,
    logical_table_ids: Tensor,
    buffer_ids: Tensor,
    cache_hash_size_cumsum: Tensor,
    lxu_cache_state: Tensor,
    total_cache_hash_size: int,
) -> None:
    """Zeroes rows and their rowwise momentum: the cached copy of a row if it has one.

    For each j, the rows of feature ``logical_table_ids[j]`` are segment ``buffer_ids[j]`` of
    ``pruned_indices``. The buffers are flat, as the training module keeps them.

    >>> weights, momentum = torch.ones(4), torch.ones(2)
    >>> zero, none = torch.tensor([0]), torch.ones(0)
    >>> tables = weights, none, none, zero, zero, momentum, none, zero, zero, torch.tensor([0, 2])
    >>> rows = torch.tensor([1]), torch.tensor([0, 1]), zero, zero
    >>> ops.reset_weight_momentum(*tables, *rows, zero, none.long(), 0)
    >>> weights, momentum
    (tensor([1., 1., 0., 0.]), tensor([1., 0.]))
    """
    tables = tables_in(dev_weights, uvm_weights, weights_placements, weights_offsets, "weights")
    momenta = tables_in(
        momentum1_dev, momentum1_uvm, momentum1_placements, momentum1_offsets, "momentum1"
    )
    dims = dims_of(D_offsets, len(tables))
    require(
        len(momenta) == len(tables), f"momentum1 has {len(momenta)} features, not {len(tables)}"
    )
    heights = [min(len(t) // dim, len(m)) for t, m, dim in zip(tables, momenta, dims, strict=True)]
    for feature, rows in pruned_rows(
        pruned_indices, pruned_indices_offsets, logical_table_ids, buffer_ids, heights
    ):
        momenta[feature][rows] = 0
        if total_cache_hash_size > 0 and weights_placements.flatten()[feature] == _MANAGED_CACHING:
            ids, resident = cache_hash_size_cumsum[feature] + rows, lxu_cache_state.flatten()
            lxu_cache_weights[torch.isin(resident, ids), : dims[feature]] = 0
            rows = rows[~torch.isin(ids, resident)]
        tables[feature][: heights[feature] * dims[feature]].view(-1, dims[feature])[rows] = 0


@shape_of(reset_weight_momentum)
def _(*arguments: object) -> None:
    return None
