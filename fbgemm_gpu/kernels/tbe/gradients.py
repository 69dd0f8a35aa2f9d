"""The gradients that a backward pass hands back: those of rows, and those of sample weights."""

import torch
import triton.language as tl
from torch import Tensor

from fbgemm_gpu.kernels import _tiles
from fbgemm_gpu.kernels._indexing import multiple, program, span
from fbgemm_gpu.kernels._launch import divide_up, kernel, launch
from fbgemm_gpu.kernels._numbers import load
from fbgemm_gpu.kernels.tbe._batch import Batch
from fbgemm_gpu.kernels.tbe._codecs import load_rows
from fbgemm_gpu.kernels.tbe._sums import LAST, Runs, runs_of, sorted_runs, sum_runs
from fbgemm_gpu.kernels.tbe._tables import DIM, FIRST_ROW, OFFSET, STRIDE, Tables, field, tables_of
from fbgemm_gpu.ops._checks import require


@kernel
def _sum_rows(
    runs: tl.tuple,
    rows: tl.tensor,
    sums: tl.tensor,
    all_rows: tl.int64,
    dim: tl.int64,
    column_tiles: tl.int64,
    ALIGN: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    numbers = span(program() // column_tiles, ROWS)[:, None]
    key, _, begins, ends, live = runs_of(runs, numbers, all_rows)
    columns = span(program() % column_tiles, COLUMNS)[None, :]
    mask = live & (columns < multiple(dim, ALIGN))
    total = sum_runs(runs, begins, ends, columns, mask, dim, ALIGN)
    tl.store(sums + multiple(numbers * dim, ALIGN) + columns, total, mask)
    tl.store(rows + numbers, key, live & (program() % column_tiles == 0))


def sums_of(tables: Tables, runs: Runs, count: int, align: int) -> tuple[Tensor, Tensor]:
    """The rows and summed gradients of the `count` runs that have a row."""
    dim, tile = tables.widest, _tiles.UPDATE.tile(tables.widest)
    rows, sums = runs.starts.new_empty(count), runs.part_sums.new_empty((count, dim))
    column_tiles = divide_up(dim, tile.columns)
    programs = divide_up(count, tile.rows) * column_tiles
    launch(_sum_rows, programs, tile, runs, rows, sums, tables.rows, dim, column_tiles, ALIGN=align)
    return rows, sums


def row_gradients(
    layout: Tensor,
    indices: Tensor,
    offsets: Tensor,
    per_sample_weights: Tensor | None,
    pooling_mode: int,
    bounds_check_mode: int,
    blocks: Tensor | None,
    gradient: Tensor,
    dim: int,
) -> tuple[Tensor, Tensor]:
    modes = pooling_mode, bounds_check_mode, blocks
    tables = tables_of(layout, indices.device)
    batch = Batch(tables, indices, offsets, per_sample_weights, *modes)
    require(
        tables.has_one_dim and tables.widest == dim,
        f"a sparse gradient needs tables of one dimension, {dim}",
    )
    lookups, gradient, align = batch.lookups_into(gradient)
    if len(indices) == 0:
        return lookups.places, indices.new_empty((0, dim), dtype=torch.float32)
    runs = sorted_runs(batch, lookups, gradient, align)
    # The results' shapes depend on the indices, so this waits for the device.
    last, highest = torch.stack([runs.ticket[LAST.value], runs.keys[-1].long()]).tolist()
    return sums_of(tables, runs, 0 if last < 0 else last + (highest < tables.rows), align)


@kernel
def _multiply_rows(
    weights: tl.tensor,
    records: tl.tensor,
    lookups: tl.tuple,
    gradient: tl.tensor,
    output: tl.tensor,
    size: tl.int64,
    all_rows: tl.int64,
    widest: tl.int64,
    CODEC: tl.constexpr,
    ALIGN: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    at = span(program(), ROWS)[:, None]
    key = tl.load(lookups.keys + at, at < size, other=0)
    feature = tl.load(lookups.features + at, at < size, other=0)
    live, dim = (at < size) & (key < all_rows), field(records, feature, DIM)
    row = key - field(records, feature, FIRST_ROW)
    places = field(records, feature, OFFSET) + row * field(records, feature, STRIDE)
    vectors = gradient + multiple(tl.load(lookups.places + at, live, other=0), ALIGN)
    products = tl.zeros([ROWS, COLUMNS], tl.float32)
    tile = program() * 0
    while tile * COLUMNS < widest:
        columns = span(tile, COLUMNS)[None, :]
        g = load(vectors + columns, live & (columns < multiple(dim, ALIGN)))
        products += g * load_rows(weights, places, live, dim, tile, CODEC, COLUMNS)
        tile += 1
    total = tl.sum(products, 1, keep_dims=True)
    if lookups.factors is not None:
        total *= tl.load(lookups.factors + at, live, other=0.0)
    tl.store(output + at, total, at < size)


def sample_weight_gradient(
    weights: Tensor,
    layout: Tensor,
    indices: Tensor,
    offsets: Tensor,
    pooling_mode: int,
    bounds_check_mode: int,
    blocks: Tensor | None,
    gradient: Tensor,
) -> Tensor:
    tables = tables_of(layout, indices.device)
    if tables.codec is None:
        return NotImplemented
    batch = Batch(tables, indices, offsets, None, pooling_mode, bounds_check_mode, blocks)
    stored, tile = tables.bytes_in(weights), _tiles.LOOKUP.tile(tables.widest)
    lookups, gradient, align = batch.lookups_into(gradient)
    output = torch.empty_like(batch.indices, dtype=torch.float32)
    launch(
        *(_multiply_rows, divide_up(len(output), tile.rows), tile, stored, tables.records, lookups),
        *(gradient, output, len(output), tables.rows, tables.widest),
        CODEC=tables.codec.within(stored),
        ALIGN=align,
    )
    return output
