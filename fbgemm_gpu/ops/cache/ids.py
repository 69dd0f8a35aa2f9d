"""A row's id is its position among the stacked cached tables."""

import time

import torch
from torch import Tensor

from fbgemm_gpu.ops._checks import require, require_dims, require_dtype
from fbgemm_gpu.ops._features import feature_bounds, feature_ids, flat_integers
from fbgemm_gpu.ops._hashes import avalanche_64
from fbgemm_gpu.ops._registry import operator, script_helper, shape_of, without_gradient
from fbgemm_gpu.ops._segments import check_indices, check_lengths, check_offsets, offsets_of
from fbgemm_gpu.ops.tbe._layout import records_of


@without_gradient
@operator(
    "_stacked_ids(Tensor features, Tensor indices, Tensor offsets, int placeholder) "
    "-> (Tensor, Tensor)"
)
def stacked_ids(
    features: Tensor, indices: Tensor, offsets: Tensor, placeholder: int
) -> tuple[Tensor, Tensor]:
    """Each index's id, and whether all indices and offsets are sound.

    features: [F, 3], each its number of bags, its table's first id or -1, and its table's rows. An
    index in an uncached table gets the placeholder, and one outside its table or all bags gets -1.
    """
    records_of(features, "features", 3)
    require((features[:, 2] >= 0).all(), "a feature has fewer than 0 rows")
    keys, is_sound = stacked_keys(torch.nn.functional.pad(features, (0, 1)), indices, offsets)
    firsts = keys[:, 1] - indices
    return keys[:, 1].masked_fill((keys[:, 0] == 0) & (firsts < 0), placeholder), is_sound


@shape_of(stacked_ids)
def _(features: Tensor, indices: Tensor, *others: object) -> tuple[Tensor, Tensor]:
    return indices.new_empty(indices.shape, dtype=torch.long), indices.new_empty(
        (), dtype=torch.bool
    )


@without_gradient
@operator("_stacked_keys(Tensor features, Tensor indices, Tensor offsets) -> (Tensor, Tensor)")
def stacked_keys(features: Tensor, indices: Tensor, offsets: Tensor) -> tuple[Tensor, Tensor]:
    """The same for a shared row map: [N, 2], each index's table and id, or -1 twice.

    features: [F, 4], which end in the table. One of -1 rows takes any index, and its ids wrap.
    """
    records_of(features, "features", 4)
    require_dims(indices, "indices", 1)
    require_dims(offsets, "offsets", 1)
    rows, offsets = flat_integers(indices, "indices"), flat_integers(offsets, "offsets")
    bags, firsts, heights, tables = features.to(indices.device).unbind(1)
    count = check_lengths(bags, "the bags") + 1
    require(len(offsets) == count, f"offsets has {len(offsets)} entries, not {count}")
    require((heights >= -1).all(), "a feature has fewer than -1 rows")
    if offsets[0] < 0 or offsets[-1] > len(rows) or (offsets[1:] < offsets[:-1]).any():
        return rows.new_full((len(rows), 2), -1), rows.new_zeros((), dtype=torch.bool)
    own = feature_ids(offsets[offsets_of(bags)], len(rows))
    is_bad = (own < 0) | ((heights[own] >= 0) & ((rows < 0) | (rows >= heights[own])))
    keys = torch.stack([tables[own], firsts[own] + rows], 1).masked_fill(is_bad[:, None], -1)
    return keys, ~is_bad[int(offsets[0]) :].any()


@shape_of(stacked_keys)
def _(features: Tensor, indices: Tensor, offsets: Tensor) -> tuple[Tensor, Tensor]:
    keys = indices.new_empty(indices.shape[0], 2, dtype=torch.long)
    return keys, indices.new_empty((), dtype=torch.bool)


@without_gradient
@operator("_draw_rows(Tensor ids, int seed, int dim) -> Tensor")
def draw_rows(ids: Tensor, seed: int, dim: int) -> Tensor:
    """[N, dim] draws from [0, 1), by seed, id and column. Stored tables depend on their bits."""
    require_dims(ids, "ids", 1)
    require_dtype(ids, "ids", torch.int64)
    require(1 <= dim < 2**31, f"dim is {dim}, outside [1, {2**31 - 1}]")
    rows = avalanche_64(ids + avalanche_64(ids.new_tensor(seed) + 1))
    bits = avalanche_64(rows[:, None] + torch.arange(1, dim + 1, device=ids.device))
    return (bits >> 40 & 2**24 - 1).float() * 2**-24


@shape_of(draw_rows)
def _(ids: Tensor, seed: int, dim: int) -> Tensor:
    return ids.new_empty(ids.numel(), dim, dtype=torch.float32)


@script_helper("_seconds_now() -> int")
def seconds_now() -> int:
    return int(time.time())


def _first_ids(cache_hash_size_cumsum: Tensor) -> Tensor:
    firsts = flat_integers(cache_hash_size_cumsum, "cache_hash_size_cumsum")
    require(len(firsts) >= 2, f"cache_hash_size_cumsum has {len(firsts)} entries, not 2 or more")
    return firsts


def _linearized(firsts: Tensor, features: Tensor, rows: Tensor) -> Tensor:
    is_cached = (features >= 0) & (firsts[features] >= 0) & (rows >= 0)
    return torch.where(is_cached, firsts[features] + rows, firsts[-1])


@operator(
    "linearize_cache_indices(Tensor cache_hash_size_cumsum, Tensor indices, Tensor offsets, "
    "Tensor? B_offsets=None, int max_B=-1, int indices_base_offset=0) -> Tensor"
)
def linearize(
    cache_hash_size_cumsum: Tensor,
    indices: Tensor,
    offsets: Tensor,
    B_offsets: Tensor | None = None,
    max_B: int = -1,
    indices_base_offset: int = 0,
) -> Tensor:
    """Each index's int64 id. Pruned indices and those of uncached tables get the total of rows.

    cache_hash_size_cumsum: [F + 1], each feature's first id or -1, and then that total; offsets:
    [F·B + 1]. ``B_offsets`` has each feature's first bag where batch sizes vary. ``indices`` may
    be the part of a batch that starts at ``indices_base_offset``.

    >>> ops.linearize_cache_indices(*map(torch.tensor, ([-1, 10, 30], [4, 4, -1], [0, 1, 3])))
    tensor([30, 14, 30])
    """
    firsts, rows = _first_ids(cache_hash_size_cumsum), flat_integers(indices, "indices")
    require(indices_base_offset >= 0, f"indices_base_offset is {indices_base_offset}, below 0")
    if B_offsets is None:
        bounds = feature_bounds(offsets, len(firsts) - 1, 2**63 - 1)
    else:
        bags = check_indices(B_offsets, "B_offsets", offsets.numel())
        require(len(bags) == len(firsts), f"B_offsets has {len(bags)} entries, not {len(firsts)}")
        bounds = check_offsets(offsets.flatten()[bags], "offsets[B_offsets]")
    own = feature_ids((bounds - indices_base_offset).clamp(0, len(rows)), len(rows))
    return _linearized(firsts, own, rows)


@shape_of(linearize)
def _(firsts: Tensor, indices: Tensor, *others: object) -> Tensor:
    return indices.new_empty(indices.numel(), dtype=torch.int64)


@operator(
    "linearize_cache_indices_from_row_idx(Tensor cache_hash_size_cumsum, "
    "Tensor update_table_indices, Tensor update_row_indices) -> Tensor"
)
def linearize_rows(
    cache_hash_size_cumsum: Tensor, update_table_indices: Tensor, update_row_indices: Tensor
) -> Tensor:
    """As ``linearize_cache_indices``, from [N] features and [N] rows, in the rows' dtype.

    >>> ops.linearize_cache_indices_from_row_idx(*map(torch.tensor, ([-1, 10, 30], [1, 0], [4, 4])))
    tensor([14, 30])
    """
    firsts = _first_ids(cache_hash_size_cumsum)
    features = check_indices(update_table_indices, "update_table_indices", len(firsts) - 1)
    rows = flat_integers(update_row_indices, "update_row_indices")
    require(len(features) == len(rows), f"there are {len(features)} tables for {len(rows)} rows")
    limit = torch.iinfo(update_row_indices.dtype).max
    require(int(firsts[-1]) <= limit, f"the ids reach {int(firsts[-1])}, past the rows' {limit}")
    return _linearized(firsts, features, rows).to(update_row_indices.dtype)


@shape_of(linearize_rows)
def _(firsts: Tensor, features: Tensor, rows: Tensor) -> Tensor:
    return rows.new_empty(rows.numel())
