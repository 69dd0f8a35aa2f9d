"""Sums the gradients of each distinct row, in an order that depends on the batch alone.

The lookups are sorted by row, so that a row's are a run. Sorted lookups are cut into parts of
PART, and parts into groups of PART. A part or group that lies within one run is summed by a program
of its own, so a row of any heat costs its owner at most 4·PART + lookups / PART² steps.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from fbgemm_gpu.kernels import _tiles
from fbgemm_gpu.kernels._indexing import multiple, program, span
from fbgemm_gpu.kernels._launch import divide_up, kernel, launch
from fbgemm_gpu.kernels._numbers import load
from fbgemm_gpu.kernels.tbe._batch import Batch, Lookups
from fbgemm_gpu.kernels.tbe._tables import DIM, field

_PART = tl.constexpr(_tiles.PART)
# The entries of a `ticket`. They are this step's number; the number of the last run, or -1 if the
# offsets are unsound; the seed and count of rounding; and whether the update has been made.
STEP, LAST, SEED, COUNT, IS_DONE = map(tl.constexpr, range(5))


class Runs(NamedTuple):
    """The sorted `Lookups`, and what sums them."""

    keys: Tensor
    features: Tensor
    places: Tensor
    factors: Tensor | None
    ticket: Tensor
    starts: Tensor  # of each run, and then the end of the last
    gradient: Tensor
    part_sums: Tensor  # [parts, widest]
    group_sums: Tensor

    @property
    def varying(self) -> tuple[Tensor | None, ...]:
        return self.keys, self.factors, self.gradient


@kernel
def _arrange(
    lookups: tl.tuple,
    order: tl.tensor,
    ranks: tl.tensor,
    runs: tl.tuple,
    steps: tl.tensor,
    rounding: tl.tensor,
    size: tl.int64,
    ROWS: tl.constexpr,
) -> None:
    """`ranks` has the run of each sorted lookup but the first.

    The counts are copied to the ticket, so that the update can both read and advance them.
    """
    at = span(program(), ROWS)
    live = at < size
    source = tl.load(order + at, live, other=0)
    tl.store(runs.features + at, tl.load(lookups.features + source), live)
    tl.store(runs.places + at, tl.load(lookups.places + source), live)
    if lookups.factors is not None:
        tl.store(runs.factors + at, tl.load(lookups.factors + source), live)
    rank = tl.load(ranks + at - 1, live & (at > 0), other=0)
    next_rank = tl.load(ranks + at, at + 1 < size, other=-1)
    tl.store(runs.starts + at, 0, at == 0)
    tl.store(runs.starts + rank + 1, at + 1, live & (rank != next_rank))
    if program() == 0:
        unsound, first = program(), program()
        while first < tl.num_programs(0):
            own = first + tl.arange(0, ROWS)
            unsound |= tl.max(tl.load(lookups.places + size + own, own < tl.num_programs(0), 0))
            first += ROWS
        last = tl.load(ranks + size - 2, size > 1, other=0)
        tl.store(runs.ticket + LAST, tl.where(unsound != 0, -1, last))
        tl.store(runs.ticket + IS_DONE, 0)
        if steps is not None:
            tl.store(runs.ticket + STEP, tl.load(steps) + 1)
        if rounding is not None:
            tl.store(runs.ticket + SEED + tl.arange(0, 2), tl.load(rounding + tl.arange(0, 2)))


@triton.jit
def _terms(
    runs: tl.tuple,
    at: tl.tensor,
    live: tl.tensor,
    columns: tl.tensor,
    in_row: tl.tensor,
    widest: tl.tensor,
    LEVEL: tl.constexpr,
    ALIGN: tl.constexpr,
) -> tl.tensor:
    """The gradients of the lookups (level 0), parts (1) or groups (2) numbered `at`, [rows, 1]."""
    if LEVEL == 0:
        places = multiple(tl.load(runs.places + at, live, other=0), ALIGN)
        terms = load(runs.gradient + places + columns, live & in_row)
        if runs.factors is not None:
            terms *= tl.load(runs.factors + at, live, other=0.0)
    else:
        sums = runs.part_sums if LEVEL == 1 else runs.group_sums
        terms = load(sums + multiple(at * widest, ALIGN) + columns, live & in_row)
    return terms


@kernel
def _sum_parts(
    records: tl.tensor,
    runs: tl.tuple,
    sums: tl.tensor,
    all_rows: tl.int64,
    widest: tl.int64,
    LEVEL: tl.constexpr,
    ALIGN: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    covered: tl.constexpr = _PART if LEVEL == 0 else _PART * _PART
    first = program() * covered
    key = tl.load(runs.keys + first)
    if (key == tl.load(runs.keys + first + covered - 1)) & (key < all_rows):
        dim = multiple(field(records, tl.load(runs.features + first), DIM), ALIGN)
        at = span(program(), _PART)[:, None]
        tile = dim * 0
        while tile * COLUMNS < dim:
            columns = span(tile, COLUMNS)[None, :]
            terms = _terms(runs, at, at >= 0, columns, columns < dim, widest, LEVEL, ALIGN)
            total = tl.sum(terms, 0, keep_dims=True)
            tl.store(sums + multiple(program() * widest, ALIGN) + columns, total, columns < dim)
            tile += 1


@triton.jit
def runs_of(runs: tl.tuple, numbers: tl.tensor, all_rows: tl.tensor) -> tuple[tl.tensor, ...]:
    """Each run's key, feature and bounds, and whether it exists and has a row."""
    live = numbers <= tl.load(runs.ticket + LAST)
    begins = tl.load(runs.starts + numbers, live, other=0)
    keys = tl.load(runs.keys + begins).to(tl.int64)
    live &= keys < all_rows
    ends = tl.where(live, tl.load(runs.starts + numbers + 1, live, other=0), begins)
    return keys, tl.load(runs.features + begins), begins, ends, live


@triton.jit
def sum_runs(
    runs: tl.tuple,
    begins: tl.tensor,
    ends: tl.tensor,
    columns: tl.tensor,
    in_row: tl.tensor,
    widest: tl.tensor,
    ALIGN: tl.constexpr,
) -> tl.tensor:
    sums = tl.zeros([begins.shape[0], columns.shape[1]], tl.float32)
    for level in tl.static_range(3):
        # The terms from `inner` to `outer` are left to the next level.
        inner, outer = ends, ends
        if level < 2:
            inner = tl.minimum((begins + _PART - 1) // _PART * _PART, ends)
            outer = tl.maximum(ends // _PART * _PART, inner)
        most = tl.max(ends - begins - (outer - inner))
        done = most * 0
        while done < most:
            at = begins + done
            at = tl.where(at < inner, at, at + (outer - inner))
            sums += _terms(runs, at, at < ends, columns, in_row, widest, level, ALIGN)
            done += 1
        begins, ends = inner // _PART, outer // _PART
    return sums


def sorted_runs(
    batch: Batch,
    lookups: Lookups,
    gradient: Tensor,
    align: int,
    steps: Tensor | None = None,
    rounding: Tensor | None = None,
) -> Runs:
    """There must be at least one lookup."""
    tables, size, tile = batch.tables, batch.size, _tiles.LOCATE_TILE
    keys, order = lookups.keys.sort(stable=True)
    ranks, new = keys[1:].ne(keys[:-1]).cumsum(0), order.new_empty
    counts = size // _tiles.PART, size // _tiles.PART**2
    parts = new(counts[0] * tables.widest, dtype=torch.float32)
    runs = Runs(
        *(keys, new(size, dtype=torch.int32), new(size)),
        None if lookups.factors is None else new(size, dtype=torch.float32),
        *(new(IS_DONE.value + 1), new(min(size, tables.rows + 1) + 1), gradient, parts),
        parts.new_empty(counts[1] * tables.widest) if counts[1] else parts,
    )
    arguments = lookups, order, ranks, runs, steps, rounding, size
    launch(_arrange, divide_up(size, tile.rows), tile, *arguments)
    for level, sums in enumerate((runs.part_sums, runs.group_sums)):
        if counts[level]:
            launch(
                *(_sum_parts, counts[level], _tiles.PART_TILE),
                *(tables.records, runs, sums, tables.rows, tables.widest),
                LEVEL=level,
                ALIGN=align,
            )
    return runs
