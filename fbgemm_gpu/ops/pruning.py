"""Pruning of inference tables, and the maps from an index to the row that is left of it."""

import torch
from torch import Tensor

from fbgemm_gpu.ops._checks import INDEX_DTYPES, InputError, require, require_dims, require_dtype
from fbgemm_gpu.ops._features import (
    feature_bounds,
    feature_ids,
    flat_integers,
    last_occurrences,
    require_within,
    table_offsets,
)
from fbgemm_gpu.ops._hashes import avalanche_32, avalanche_64, unsigned_remainder
from fbgemm_gpu.ops._registry import operator, shape_of, without_derivative
from fbgemm_gpu.ops._segments import check_indices, size_or_unbacked

PRUNED = FREE = -1


def _check_prune_arguments(weight: Tensor, indicator: Tensor, dtype: torch.dtype) -> None:
    require_dims(weight, "weight", 2)
    require(
        indicator.numel() == weight.shape[0],
        f"indicator has {indicator.numel()} elements, but weight has {weight.shape[0]} rows",
    )
    require(
        dtype in INDEX_DTYPES,
        f"compressed_indices_dtype must be torch.int32 or torch.int64, not {dtype}",
    )


@without_derivative
@operator(
    "embedding_bag_rowwise_prune(Tensor weight, Tensor indicator, float threshold, "
    "ScalarType compressed_indices_dtype, bool abs=True, SymInt min_num_rows=0, "
    "float? min_save_ratio=1.) -> (Tensor, Tensor)"
)
def embedding_bag_rowwise_prune(
    weight: Tensor,
    indicator: Tensor,
    threshold: float,
    compressed_indices_dtype: torch.dtype,
    abs: bool = True,
    min_num_rows: int = 0,
    min_save_ratio: float | None = 1.0,
) -> tuple[Tensor, Tensor]:
    """Keeps the rows whose indicator (its magnitude, if ``abs``) exceeds ``threshold``.

    weight: [E, D]; indicator: [E]. Returns the kept rows, and [E] new row numbers, -1 for a pruned
    row. The last rows are spared as needed to keep ``min_num_rows``. Unless
    E + min_num_rows·D < min_save_ratio·E·D, pruning cannot pay for its map: the result is then all
    of ``weight`` and the map [0].

    >>> indicator = torch.tensor([0.1, 0.9, 0.2])
    >>> ops.embedding_bag_rowwise_prune(torch.eye(3), indicator, 0.5, torch.int64)
    (tensor([[0., 1., 0.]]), tensor([-1,  0, -1]))
    """
    _check_prune_arguments(weight, indicator, compressed_indices_dtype)
    require(threshold >= 0, f"threshold is {threshold}, but must not be negative")
    weight, (rows, columns) = weight.detach(), weight.shape
    if min_save_ratio is not None and not (
        rows + min_num_rows * columns < min_save_ratio * (rows * columns)
    ):
        return weight.clone(), weight.new_zeros(1, dtype=compressed_indices_dtype)
    scores = indicator.flatten().double()
    kept = (scores.abs() if abs else scores) > threshold
    pruned_later = (~kept).flip(0).cumsum(0).flip(0)
    kept |= pruned_later <= max(min_num_rows, 0) - kept.sum()
    return weight[kept], torch.where(kept, kept.cumsum(0) - 1, PRUNED).to(compressed_indices_dtype)


@shape_of(embedding_bag_rowwise_prune)
def _(
    weight: Tensor, indicator: Tensor, threshold: float, dtype: torch.dtype, *options: object
) -> tuple[Tensor, Tensor]:
    _check_prune_arguments(weight, indicator, dtype)
    kept = weight.new_empty(size_or_unbacked(), weight.shape[1])
    return kept, weight.new_empty(size_or_unbacked(), dtype=dtype)


def _parts(tables: Tensor, offsets: Tensor) -> tuple[Tensor, Tensor]:
    """The start and size of each table's part of a buffer. Table -1 has an empty one."""
    return offsets[tables], offsets.diff(append=offsets[-1:])[tables]


def _like_indices(rows: Tensor, indices: Tensor) -> Tensor:
    narrowed = rows.to(indices.dtype)
    if (unfit := rows[narrowed != rows]).numel():
        raise InputError(f"row {int(unfit[0])} does not fit the type of the indices, int32")
    return narrowed.view(indices.shape)


def _remap(
    indices: Tensor, name: str, tables: Tensor, remappings: Tensor, bounds: Tensor
) -> Tensor:
    rows = flat_integers(indices, name).clone()
    starts, sizes = _parts(tables, bounds)
    require_within(rows, name, PRUNED, sizes, sizes > 0)
    mapped = (sizes > 0) & (rows != PRUNED)
    rows[mapped] = flat_integers(remappings, "index_remappings")[(starts + rows)[mapped]]
    return _like_indices(rows, indices)


def _remapping_bounds(remappings: Tensor, offsets: Tensor) -> Tensor:
    return table_offsets(
        offsets, "index_remappings_offsets", remappings.numel(), "index_remappings"
    )


def _tables_of(indices: Tensor, offsets: Tensor, bounds: Tensor) -> Tensor:
    return feature_ids(feature_bounds(offsets, len(bounds) - 1, indices.numel()), indices.numel())


@operator(
    "pruned_array_lookup(Tensor indices, Tensor offsets, Tensor index_remappings, "
    "Tensor index_remappings_offsets) -> Tensor"
)
def pruned_array_lookup(
    indices: Tensor, offsets: Tensor, index_remappings: Tensor, index_remappings_offsets: Tensor
) -> Tensor:
    """Maps index i of table t to ``index_remappings[index_remappings_offsets[t] + i]``.

    indices: [N]; offsets: [T·B + 1]; index_remappings_offsets: [T + 1]. Returns [N]. An index is
    kept if it is -1, if it is outside all bags, or if its table's remapping is empty.

    >>> indices, offsets = torch.tensor([2, 1, 7]), torch.tensor([0, 2, 3])
    >>> ops.pruned_array_lookup(indices, offsets, torch.tensor([0, -1, 1]), torch.tensor([0, 3, 3]))
    tensor([ 1, -1,  7])
    """
    bounds = _remapping_bounds(index_remappings, index_remappings_offsets)
    tables = _tables_of(indices, offsets, bounds)
    return _remap(indices, "indices", tables, index_remappings, bounds)


@operator(
    "pruned_array_lookup_from_row_idx(Tensor update_row_indices, Tensor update_table_indices, "
    "Tensor index_remappings, Tensor index_remappings_offsets) -> Tensor"
)
def pruned_array_lookup_from_row_idx(
    update_row_indices: Tensor,
    update_table_indices: Tensor,
    index_remappings: Tensor,
    index_remappings_offsets: Tensor,
) -> Tensor:
    """As ``pruned_array_lookup``, with each index's table given beside it.

    update_row_indices, update_table_indices: [N]. Returns [N].

    >>> rows, tables, remappings = torch.tensor([[7, 2, 1], [1, 0, 0], [0, -1, 1]])
    >>> ops.pruned_array_lookup_from_row_idx(rows, tables, remappings, torch.tensor([0, 3, 3]))
    tensor([ 7,  1, -1])
    """
    bounds = _remapping_bounds(index_remappings, index_remappings_offsets)
    tables = check_indices(update_table_indices, "update_table_indices", len(bounds) - 1)
    require(
        len(tables) == update_row_indices.numel(),
        f"update_table_indices has {len(tables)} elements, "
        f"but update_row_indices has {update_row_indices.numel()}",
    )
    return _remap(update_row_indices, "update_row_indices", tables, index_remappings, bounds)


# FBGEMM's tables are laid out by a hash that depends on the dtype of the inserted indices.
_HASHES = {torch.int32: avalanche_32, torch.int64: avalanche_64}


def _slot_bounds(hash_table: Tensor, offsets: Tensor) -> Tensor:
    require_dtype(hash_table, "hash_table", *INDEX_DTYPES)
    require(
        hash_table.dim() == 2 and hash_table.shape[1] == 2,
        f"hash_table must have shape [slots, 2], not {list(hash_table.shape)}",
    )
    return table_offsets(offsets, "hash_table_offsets", len(hash_table), "hash_table")


def _find(
    stored: Tensor, keys: Tensor, starts: Tensor, sizes: Tensor, dtype: torch.dtype
) -> Tensor:
    """The slot of each key, or -1. All keys take their next probe at once."""
    homes = unsigned_remainder(_HASHES[dtype](keys), sizes.clamp(min=1))
    found, active, step = torch.full_like(keys, -1), sizes.nonzero().flatten(), 0
    while len(active):
        slots = starts[active] + (homes[active] + step) % sizes[active]
        taken = stored[slots] != FREE
        hit = taken & (stored[slots] == keys[active])
        found[active[hit]] = slots[hit]
        step += 1
        active = active[taken & ~hit & (step < sizes[active])]
    return found


@operator(
    "pruned_hashmap_lookup(Tensor indices, Tensor offsets, Tensor hash_table, "
    "Tensor hash_table_offsets) -> Tensor"
)
def pruned_hashmap_lookup(
    indices: Tensor, offsets: Tensor, hash_table: Tensor, hash_table_offsets: Tensor
) -> Tensor:
    """Maps each index to the row that ``pruned_hashmap_insert`` stored for it, or else to -1.

    indices: [N]; offsets: [T·B + 1]; hash_table: [slots, 2]; hash_table_offsets: [T + 1]. Returns
    [N]. An index is kept if it is outside all bags, or if its table has no slots.

    >>> table, bounds = torch.tensor([[-1, -1], [5, 1]]), torch.tensor([0, 2])
    >>> ops.pruned_hashmap_lookup(torch.tensor([5, 6]), bounds, table, bounds)
    tensor([ 1, -1])
    """
    bounds, keys = _slot_bounds(hash_table, hash_table_offsets), flat_integers(indices, "indices")
    starts, sizes = _parts(_tables_of(indices, offsets, bounds), bounds)
    rows = torch.where(sizes > 0, PRUNED, keys)
    for dtype in sorted(_HASHES, key=lambda dtype: dtype == indices.dtype):
        slots = _find(hash_table[:, 0], keys, starts, sizes, dtype)
        rows[slots >= 0] = hash_table[slots[slots >= 0], 1].long()
    return _like_indices(rows, indices)


@shape_of(pruned_array_lookup, pruned_array_lookup_from_row_idx, pruned_hashmap_lookup)
def _(indices: Tensor, *maps: Tensor) -> Tensor:
    return indices.new_empty(indices.shape)


@operator(
    "pruned_hashmap_insert(Tensor indices, Tensor dense_indices, Tensor offsets, "
    "Tensor(a!) hash_table, Tensor hash_table_offsets) -> ()"
)
def pruned_hashmap_insert(
    indices: Tensor,
    dense_indices: Tensor,
    offsets: Tensor,
    hash_table: Tensor,
    hash_table_offsets: Tensor,
) -> None:
    """Stores, in order, each (index, dense index) pair whose dense index is not -1.

    indices, dense_indices: [N]; offsets: [T·B + 1]; hash_table: [slots, 2], filled with -1 at
    first; hash_table_offsets: [T + 1]. If a table overflows, nothing is stored.

    >>> table, bounds = torch.full((2, 2), -1), torch.tensor([0, 2])
    >>> indices, rows = torch.tensor([5, 6]), torch.tensor([1, -1])
    >>> ops.pruned_hashmap_insert(indices, rows, bounds, table, bounds)
    >>> table[table[:, 0] != -1]
    tensor([[5, 1]])
    """
    bounds, keys = _slot_bounds(hash_table, hash_table_offsets), flat_integers(indices, "indices")
    rows = flat_integers(dense_indices, "dense_indices")
    require(
        len(rows) == len(keys),
        f"dense_indices has {len(rows)} elements, but indices has {len(keys)}",
    )
    tables = _tables_of(indices, offsets, bounds)
    wanted = (_parts(tables, bounds)[1] > 0) & (rows != PRUNED)
    if len(free := (wanted & (keys == FREE)).nonzero()):
        raise InputError(f"indices[{int(free[0])}] is -1, which marks a free slot")
    pairs, tables = torch.stack([keys, rows], 1)[wanted], tables[wanted]
    if len(unfit := pairs[(pairs.to(hash_table.dtype) != pairs).any(1)]):
        pair = tuple(unfit[0].tolist())
        raise InputError(f"the pair {pair} does not fit hash_table, which is int32")
    slots = _claim(hash_table[:, 0], pairs[:, 0], tables, bounds, indices.dtype)
    last = last_occurrences(slots)
    hash_table[slots[last]] = pairs[last].to(hash_table.dtype)


def _claim(
    stored: Tensor, keys: Tensor, tables: Tensor, bounds: Tensor, dtype: torch.dtype
) -> Tensor:
    """The slots that inserting one key after another would give.

    All keys probe at once. The earliest to reach a free slot holds it, and the others move on.
    """
    starts, sizes = _parts(tables, bounds)
    homes, steps = unsigned_remainder(_HASHES[dtype](keys), sizes), torch.zeros_like(keys)
    order = torch.arange(len(keys), device=keys.device)
    holders = torch.full_like(stored, len(keys), dtype=torch.int64)
    while True:
        slots = starts + (homes + steps) % sizes
        holders.scatter_reduce_(0, slots, order, "amin")
        blocked = torch.where(stored[slots] == FREE, keys[holders[slots]], stored[slots]) != keys
        if not blocked.any():
            return slots
        steps += blocked
        if len(full := (steps == sizes).nonzero()):
            table, size = int(tables[full[0]]), int(sizes[full[0]])
            raise InputError(f"table {table} needs more than its {size} slots of hash_table")


@shape_of(pruned_hashmap_insert)
def _(*tensors: Tensor) -> None:
    return None
