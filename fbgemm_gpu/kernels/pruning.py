"""Maps indices to the rows that pruning has left. One outside its map counts as pruned."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from fbgemm_gpu.kernels import _tiles
from fbgemm_gpu.kernels._hashes import avalanche_32, avalanche_64, remainder
from fbgemm_gpu.kernels._indexing import count_up_to, program, span
from fbgemm_gpu.kernels._launch import divide_up, kernel, launch
from fbgemm_gpu.kernels._rows import are_indices


@triton.jit
def _in_array(array: tl.tensor, start: tl.tensor, size: tl.tensor, keys: tl.tensor) -> tl.tensor:
    return tl.load(array + start + keys, (keys >= 0) & (keys < size), other=-1).to(tl.int64)


@triton.jit
def _probe(
    pairs: tl.tensor, start: tl.tensor, size: tl.tensor, keys: tl.tensor, hashes: tl.tensor
) -> tl.tensor:
    """Each key's slot, or -1."""
    at, left = remainder(hashes, tl.maximum(size, 1)), size
    found = tl.full(keys.shape, -1, tl.int64)
    while tl.max(left) > 0:
        held = tl.load(pairs + 2 * (start + at), left > 0, other=-1)
        found = tl.where((held == keys) & (held != -1), start + at, found)
        left = tl.where((held == keys) | (held == -1), 0, left - 1)
        at = tl.where(at + 1 < size, at + 1, 0)
    return found


@triton.jit
def _in_hash_table(
    pairs: tl.tensor, start: tl.tensor, size: tl.tensor, keys: tl.tensor
) -> tl.tensor:
    """The table was filled by the hash of either type of index."""
    own, other = avalanche_64(keys), avalanche_32(keys)
    if keys.dtype == tl.int32:
        own, other = other, own
    slot = _probe(pairs, start, size, keys, own)
    slot = tl.maximum(slot, _probe(pairs, start, tl.where(slot < 0, size, 0), keys, other))
    return tl.load(pairs + 2 * slot + 1, slot >= 0, other=-1).to(tl.int64)


@kernel
def _remap(
    indices: tl.tensor,
    offsets: tl.tensor,
    entries: tl.tensor,
    bounds: tl.tensor,
    rows: tl.tensor,
    size: tl.int64,
    tables: tl.int64,
    bags: tl.int64,
    count: tl.int64,
    FIND: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:
    at = span(program(), ROWS)
    keys, table = tl.load(indices + at, at < size), count_up_to(offsets, tables + 1, at, bags) - 1
    live = (at < size) & (table >= 0) & (table < tables)
    start = tl.maximum(tl.load(bounds + table, live, other=0), 0).to(tl.int64)
    end = tl.minimum(tl.load(bounds + table + 1, live, other=0), count)
    own = tl.maximum(end, start) - start
    tl.store(rows + at, tl.where(own > 0, FIND(entries, start, own, keys), keys), at < size)


def _remapped(find: Any, count: int, *tensors: Tensor) -> Tensor:
    indices, offsets, _, bounds = tensors
    size, tables, bags = indices.numel(), bounds.numel() - 1, offsets.numel() - 1
    if not are_indices(*tensors) or tables < 1 or bags < 0 or bags % tables:
        return NotImplemented
    rows, tile = torch.empty_like(indices, memory_format=torch.contiguous_format), _tiles.PROBE_TILE
    arguments = *(x.contiguous() for x in tensors), rows, size, tables, bags // tables, count
    launch(_remap, divide_up(size, tile.rows), tile, *arguments, FIND=find)
    return rows


def pruned_array_lookup(indices: Tensor, offsets: Tensor, array: Tensor, bounds: Tensor) -> Tensor:
    return _remapped(_in_array, array.numel(), indices, offsets, array, bounds)


def pruned_hashmap_lookup(
    indices: Tensor, offsets: Tensor, pairs: Tensor, bounds: Tensor
) -> Tensor:
    if pairs.shape[1:] != (2,):
        return NotImplemented
    return _remapped(_in_hash_table, len(pairs), indices, offsets, pairs, bounds)
