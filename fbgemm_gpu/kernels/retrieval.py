"""The search of a table, and products with chosen rows of it. An id that is no row gives NaN."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from fbgemm_gpu.kernels import _tiles
from fbgemm_gpu.kernels._indexing import program, span
from fbgemm_gpu.kernels._launch import divide_up, kernel, launch
from fbgemm_gpu.kernels._numbers import bits_of, load, nan_where, store
from fbgemm_gpu.kernels._rows import are_indices
from fbgemm_gpu.kernels._strides import places, steps_of
from fbgemm_gpu.kernels.tbe._codecs import Codec, load_rows
from fbgemm_gpu.kernels.tbe._tables import tables_of
from fbgemm_gpu.ops import retrieval as plain
from fbgemm_gpu.ops._atomic import EXCLUSIVE
from fbgemm_gpu.ops._checks import FLOAT_DTYPES
from fbgemm_gpu.ops.jagged._common import require_shape
from fbgemm_gpu.ops.retrieval import (
    check_factors,
    check_ids,
    check_search,
    in_order_of_id,
    table_of,
    with_ids,
)

# A key is a score's rank and then the complement of its id, so the better has the greater.
_NO_KEY, _ID_BITS = tl.constexpr(-(2**63)), tl.constexpr(2**32 - 1)


def _located(rows: Tensor, layout: Tensor | None, dim: int) -> tuple[tuple[Any, ...], Codec]:
    """A table as the kernels take it: its bytes, offset, stride, height and dimension."""
    table, rows = table_of(rows, layout, dim), rows.detach()
    if layout is not None:
        stored = tables_of(layout, rows.device).bytes_in(rows)
    else:
        rows = rows if rows.stride(1) == 1 and table.rows else rows.contiguous()
        size = (table.rows - 1) * rows.stride(0) + rows.shape[1] if table.rows else 0
        stored = rows.as_strided([size], [1]).view(torch.uint8)
        table = table._replace(stride=rows.stride(0) * rows.element_size())
    codec = Codec.of([table])
    assert codec is not None
    return (stored, table.offset, table.stride, table.rows, dim), codec.within(stored)


@triton.jit
def _values(
    table: tl.tuple,
    ids: tl.tensor,
    live: tl.tensor,
    tile: tl.tensor,
    CODEC: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> tl.tensor:
    stored, offset, stride, height, dim = table
    live &= (ids >= 0) & (ids < height)
    starts = offset + ids.to(tl.int64) * stride
    return load_rows(stored, starts[:, None], live[:, None], dim, tile, CODEC, COLUMNS)


@triton.jit
def _is_excluded(excluded: tl.tuple, own: tl.tensor, live: tl.tensor, ids: tl.tensor) -> tl.tensor:
    values, offsets, size = excluded
    at = tl.minimum(tl.maximum(tl.load(offsets + own, live, other=0).to(tl.int64), 0), size)
    end = tl.minimum(tl.load(offsets + own + 1, live, other=0).to(tl.int64), size)
    found = tl.zeros(ids.shape, tl.int32)
    while tl.max((at < end).to(tl.int32)) > 0:
        window = at[:, None] + tl.arange(0, 32)[None, :]
        given = tl.load(values + window, window < end[:, None], other=-1)
        found |= tl.max((given == ids[:, None]).to(tl.int32), 1)
        at += 32
    return found > 0


@kernel
def _search(
    queries: tl.tensor,
    steps: tl.tuple,
    table: tl.tuple,
    order: tl.tensor,
    excluded: tl.tuple,
    output: tl.tensor,
    height: tl.int64,
    count: tl.int64,
    parts: tl.int64,
    CODEC: tl.constexpr,
    KEPT: tl.constexpr,
    QUERIES: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """Keeps the best keys of some queries, among every `parts`-th tile of rows, in `order`."""
    own, part = span(program() // parts, QUERIES), program() % parts
    dim, slots = table[4], tl.arange(0, KEPT)[None, :]
    best = tl.full([QUERIES, KEPT], _NO_KEY, tl.int64)
    block = part
    while block * ROWS < height:
        ids = span(block, ROWS)
        located = ids if order is None else tl.load(order + ids, ids < height, other=0)
        scores = tl.zeros([QUERIES, ROWS], tl.float32)
        tile = block * 0
        while tile * COLUMNS < dim:
            columns = span(tile, COLUMNS)[None, :]
            dense = queries + own[:, None] * dim + columns
            pointers = places(queries, steps, own[:, None], columns, dense)
            x = load(pointers, (own < count)[:, None] & (columns < dim))
            rows = _values(table, located, ids < height, tile, CODEC, COLUMNS)
            scores = tl.dot(x, rows.T, scores, input_precision="ieee")
            tile += 1
        bits = tl.where(scores == 0, 0, bits_of(scores))
        ranks = tl.where(scores == scores, bits ^ (bits >> 31 & 0x7FFFFFFF), 0x7FFFFFFF)
        keys = ranks.to(tl.int64) << 32 | (ids ^ _ID_BITS)[None, :]
        keys = tl.where((own < count)[:, None] & (ids < height)[None, :], keys, _NO_KEY)
        # After the first tiles, few rows beat the worst that is kept.
        top, worst = tl.max(keys, 1), tl.min(best, 1)
        while tl.max((top > worst).to(tl.int32)) > 0:
            enters = top > worst
            if excluded is not None:
                enters &= ~_is_excluded(excluded, own, enters, (top ^ _ID_BITS) & _ID_BITS)
            slot = tl.min(tl.where(best == worst[:, None], slots, KEPT), 1)
            best = tl.where(enters[:, None] & (slots == slot[:, None]), top[:, None], best)
            keys = tl.where(keys == top[:, None], _NO_KEY, keys)
            top, worst = tl.max(keys, 1), tl.min(best, 1)
        block += parts
    tl.store(output + (own[:, None] * parts + part) * KEPT + slots, best, (own < count)[:, None])


def top_k(
    queries: Tensor,
    rows: Tensor,
    layout: Tensor | None,
    k: int,
    *excluded: Any,
    order: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    height, count = check_search(queries, rows, layout, k, *excluded).rows, len(queries)
    height = height if order is None else len(order)
    if not (0 < k <= _tiles.SEARCH_MOST_RESULTS and height < 2**32 and are_indices(*excluded)):
        return NotImplemented
    (table, codec), tile = _located(rows, layout, queries.shape[1]), _tiles.SEARCH_TILE
    groups, kept = divide_up(count, _tiles.SEARCH_QUERIES), triton.next_power_of_2(k)
    parts = max(
        min(_tiles.SEARCH_PROGRAMS // max(groups, 1), height // (16 * tile.rows + 16 * k)), 1
    )
    keys = queries.new_empty((count, parts * kept), dtype=torch.int64)
    lists = (
        None if excluded[0] is None else (*(x.contiguous() for x in excluded), excluded[0].numel())
    )
    launch(
        *(
            _search,
            groups * parts,
            tile,
            queries.detach(),
            steps_of(queries, 1),
            table,
            order,
            lists,
            keys,
        ),
        *(height, count, parts),
        CODEC=codec,
        KEPT=kept,
        QUERIES=_tiles.SEARCH_QUERIES,
    )
    keys = keys.topk(k).values
    ranks, is_empty = (keys >> 32).int(), keys == _NO_KEY.value
    scores = (ranks ^ (ranks >> 31 & 0x7FFFFFFF)).view(torch.float32)
    return scores.masked_fill(is_empty, -torch.inf), (~keys & _ID_BITS.value).masked_fill(
        is_empty, -1
    )


def top_k_by_id(
    queries: Tensor, map: list[Tensor], layout: Tensor, k: int, *excluded: Any
) -> tuple[Tensor, Tensor]:
    """The rows are read where they lie, in the order of their ids, which breaks the ties."""
    with EXCLUSIVE:
        ids, slots, placed, skipped = in_order_of_id(map, layout, k, excluded[0])
        table = map[3].flatten(), placed, min(k, len(ids))
        best = top_k(queries, *table, skipped, excluded[1], order=slots)
        if best is NotImplemented:
            return plain.top_k_by_id(queries, map, layout, k, *excluded)
    return with_ids(*best, ids, k)


@kernel
def _multiply_chosen(
    queries: tl.tensor,
    steps: tl.tuple,
    table: tl.tuple,
    ids: tl.tensor,
    output: tl.tensor,
    chosen: tl.int64,
    CODEC: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    query, at = program() // tl.cdiv(chosen, ROWS), span(program() % tl.cdiv(chosen, ROWS), ROWS)
    own, dim = tl.load(ids + query * chosen + at, at < chosen, other=0), table[4]
    products = tl.zeros([ROWS, COLUMNS], tl.float32)
    tile = query * 0
    while tile * COLUMNS < dim:
        columns = span(tile, COLUMNS)[None, :]
        x = load(
            places(queries, steps, query, columns, queries + query * dim + columns), columns < dim
        )
        products += x * _values(table, own, at < chosen, tile, CODEC, COLUMNS)
        tile += 1
    scores = nan_where((own < 0) | (own >= table[3]), tl.sum(products, 1))
    tl.store(output + query * chosen + at, scores, at < chosen)


def _is_served(ids: Tensor, rows: torch.dtype) -> bool:
    return are_indices(ids) and ids.numel() > 0 and rows in (*FLOAT_DTYPES, torch.uint8)


def gather_dot(queries: Tensor, rows: Tensor, layout: Tensor | None, ids: Tensor) -> Tensor:
    if not _is_served(ids, rows.dtype):
        return NotImplemented
    table, codec = _located(rows, layout, check_factors(queries, "queries", rows.dtype))
    check_ids(ids, len(queries))
    output, tile = ids.new_empty(ids.shape, dtype=torch.float32), _tiles.CHOSEN.tile(table[4])
    launch(
        *(_multiply_chosen, len(ids) * divide_up(ids.shape[1], tile.rows), tile),
        *(queries.detach(), steps_of(queries, 1), table, ids.contiguous(), output, ids.shape[1]),
        CODEC=codec,
    )
    return output


@kernel
def _sum_chosen(
    table: tl.tuple,
    ids: tl.tensor,
    factors: tl.tensor,
    bounds: tl.tensor,
    output: tl.tensor,
    CODEC: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    dim = table[4]
    bag, tile = program() // tl.cdiv(dim, COLUMNS), program() % tl.cdiv(dim, COLUMNS)
    first, end = tl.load(bounds + bag), tl.load(bounds + bag + 1)
    sums = tl.zeros([ROWS, COLUMNS], tl.float32)
    while first < end:
        at = first + tl.arange(0, ROWS)
        rows = _values(table, tl.load(ids + at, at < end, other=0), at < end, tile, CODEC, COLUMNS)
        sums += load(factors + at, at < end)[:, None] * rows
        first += ROWS
    columns = span(tile, COLUMNS)
    store(output + bag * dim + columns, tl.sum(sums, 0), columns < dim)


def _sums(rows: Tensor, layout: Tensor | None, output: Tensor, *bags: Tensor) -> Tensor:
    """Sums rows by `bags`: their ids, their factors, and where each bag starts."""
    table, codec = _located(rows, layout, output.shape[1])
    tile = _tiles.CHOSEN.tile(output.shape[1])
    programs = len(output) * divide_up(output.shape[1], tile.columns)
    launch(
        _sum_chosen,
        programs,
        tile,
        table,
        *(x.detach().contiguous() for x in bags),
        output,
        CODEC=codec,
    )
    return output


def to_queries(grad: Tensor, rows: Tensor, layout: Tensor | None, ids: Tensor, dim: int) -> Tensor:
    if not _is_served(ids, rows.dtype):
        return NotImplemented
    table_of(rows, layout, dim)
    chosen = check_factors(grad, "grad", rows.dtype)
    require_shape(grad, "grad", *ids.shape)
    bounds = torch.arange(len(ids) + 1, device=ids.device) * chosen
    return _sums(
        rows, layout, ids.new_empty((len(ids), dim), dtype=torch.float32), ids, grad, bounds
    )


def to_rows(grad: Tensor, queries: Tensor, ids: Tensor, height: int, dtype: torch.dtype) -> Tensor:
    """Sorts the pairs by row, so that the sums need no atomics and have one order."""
    if not _is_served(ids, dtype) or dtype == torch.uint8:
        return NotImplemented
    dim, chosen = check_factors(queries, "queries", dtype), check_factors(grad, "grad", dtype)
    require_shape(grad, "grad", *ids.shape)
    check_ids(ids, len(queries))
    output = queries.new_empty((height, dim), dtype=dtype)
    rows, order = ids.flatten().sort(stable=True)
    bounds = torch.searchsorted(rows, torch.arange(height + 1, device=ids.device))
    return _sums(queries, None, output, order // chosen, grad.flatten()[order], bounds)
