"""Replaces row numbers by their addresses. One outside its table gets the shared address, 0."""

from itertools import pairwise

import torch
import triton.language as tl
from torch import Tensor

from fbgemm_gpu.kernels import _tiles
from fbgemm_gpu.kernels._indexing import count_up_to, program, span
from fbgemm_gpu.kernels._launch import divide_up, kernel, launch
from fbgemm_gpu.kernels._memory import upload
from fbgemm_gpu.kernels._rows import are_indices


@kernel
def _take_addresses(
    parts: tl.tensor,
    values: tl.tensor,
    addresses: tl.tensor,
    bounds: tl.tensor,
    count: tl.int64,
    rows: tl.int64,
    ROWS: tl.constexpr,
) -> None:
    """parts: [count, 3], the start, end and table of each feature, in ascending order."""
    at = span(program(), ROWS)
    own = parts + 3 * count_up_to(parts + 3, count - 1, at, 3)
    live, table = (at >= tl.load(own)) & (at < tl.load(own + 1)), tl.load(own + 2)
    first = tl.maximum(tl.load(bounds + table).to(tl.int64), 0)
    height = tl.maximum(tl.minimum(tl.load(bounds + table + 1), rows), first) - first
    row = tl.load(values + at, live, other=-1)
    tl.store(values + at, tl.load(addresses + first + row, (row >= 0) & (row < height), 0), live)


def _remap(
    tables: Tensor,
    lengths: Tensor,
    starts: Tensor,
    values: Tensor,
    addresses: Tensor,
    utilities: Tensor,
    bounds: Tensor,
    full_values: list[Tensor],
    update_util: bool,
) -> object:
    """The one step in 39 that updates the utilities is left to the twin."""
    lists = starts, lengths, tables
    if update_util or not (
        are_indices(*lists, values, bounds)
        and all(x.shape == (tables.numel(),) for x in lists)
        and (addresses.dtype, utilities.dtype) == (torch.int64, torch.float32)
        and addresses.numel() == utilities.numel()
        and values.is_contiguous()
    ):
        return NotImplemented
    given = zip(*(x.tolist() for x in lists), strict=True)
    parts = sorted((start, start + size, table) for start, size, table in given if size)
    edges = 0, *(edge for part in parts for edge in part[:2]), values.numel()
    if not all(a <= b for a, b in pairwise(edges)):
        return NotImplemented
    if not all(0 <= part[2] < bounds.numel() - 1 for part in parts):
        return NotImplemented
    tile, tensors = _tiles.BUCKET_TILE, (values, addresses.contiguous(), bounds.contiguous())
    arguments = upload(parts, values.device), *tensors, len(parts), addresses.numel()
    launch(_take_addresses, divide_up(edges[-2], tile.rows), tile, *arguments)
    return None
