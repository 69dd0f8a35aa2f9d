"""Finds bad offsets and indices on the device.

Under WARNING and IGNORE they are repaired as `Reporter` does, and counted in `repairs`. The strict
modes, which raise on the CPU, leave them out and write one of them to a `record` of `faults`.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from fbgemm_gpu.kernels import _tiles, faults
from fbgemm_gpu.kernels._indexing import program, span
from fbgemm_gpu.kernels._launch import divide_up, kernel, launch

NOWHERE = tl.constexpr(2**63 - 1)
_IS_BAD, _TABLE, _POSITION, _VALUE, _LIMIT = (
    tl.constexpr(getattr(faults, name))
    for name in ("IS_BAD", "TABLE", "POSITION", "VALUE", "LIMIT")
)


@triton.jit
def count_repairs(repairs: tl.tensor, counts: tl.tensor) -> None:
    if repairs is not None:
        total = tl.sum(counts.to(tl.int64))
        if total > 0:
            tl.atomic_add(repairs, total)


@triton.jit
def report(
    record: tl.tensor, values: tl.tensor, at: tl.tensor, table: tl.tensor, limit: tl.tensor
) -> None:
    """Records `values[at]`, unless that is NOWHERE or another program has come first."""
    if record is not None:  # noqa: SIM102  # the first test is made at compile time
        if at != NOWHERE:  # noqa: SIM102
            if tl.atomic_xchg(record + _IS_BAD, 1) == 0:
                tl.store(record + _TABLE, table)
                tl.store(record + _POSITION, at)
                tl.store(record + _VALUE, tl.load(values + at))
                tl.store(record + _LIMIT, limit)


@triton.jit
def checked_rows(
    indices: tl.tensor,
    live: tl.tensor,
    height: tl.tensor,
    SKIP_PRUNED: tl.constexpr,
    IS_STRICT: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Each index's row, whether it has one, and whether it was out of range."""
    index = tl.load(indices, live, other=0).to(tl.int64)
    if SKIP_PRUNED:
        live &= index != -1
    is_bad = live & ((index < 0) | (index >= height))
    has_row = live & ~is_bad if IS_STRICT else live & (height > 0)
    return tl.where(is_bad, 0, index), has_row, is_bad


@triton.jit
def checked_bags(
    offsets: tl.tensor,
    bags: tl.tensor,
    live: tl.tensor,
    all_bags: tl.tensor,
    size: tl.tensor,
    least_end: tl.tensor,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """The bounds of those bags, with bad ones emptied, and the place of the first bad offset."""
    begins = tl.load(offsets + bags, live, other=0).to(tl.int64)
    ends = tl.load(offsets + bags + 1, live, other=0).to(tl.int64)
    begins_badly = (begins < 0) | (begins > size)
    ends_early = (bags == all_bags - 1) & (ends < least_end)
    is_bad = live & (begins_badly | (begins > ends) | (ends > size) | ends_early)
    first = tl.min(tl.where(is_bad, tl.where(begins_badly, bags, bags + 1), NOWHERE))
    return tl.where(is_bad, 0, begins), tl.where(is_bad, 0, ends), first


@triton.jit
def _larger(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    return tl.maximum(a, b)


@triton.jit
def _clamped(offsets: tl.tensor, size: tl.tensor) -> tl.tensor:
    return tl.minimum(tl.maximum(offsets, 0), size)


@kernel
def _find_peaks(offsets: tl.tensor, peaks: tl.tensor, ROWS: tl.constexpr) -> None:
    tl.store(peaks + program(), tl.max(tl.load(offsets + span(program(), ROWS))))


@kernel
def _repair_offsets(
    offsets: tl.tensor,
    peaks: tl.tensor,
    repaired: tl.tensor,
    repairs: tl.tensor,
    record: tl.tensor,
    bags: tl.int64,
    size: tl.int64,
    least_end: tl.int64,
    ROWS: tl.constexpr,
) -> None:
    at = span(program(), ROWS)
    given_last = tl.load(offsets + bags).to(tl.int64)
    last = tl.where((given_last >= least_end) & (given_last < size), given_last, size)
    own = tl.where(at < bags, tl.load(offsets + at, at < bags, other=0), last)
    ends = tl.where(at + 1 < bags, tl.load(offsets + at + 1, at + 1 < bags, other=0), last)
    rising = _clamped(own, size)
    if tl.max((own > ends).to(tl.int32)) > 0:
        rising = tl.associative_scan(rising, 0, _larger)
    first = program() * 0
    while first < program():
        earlier = first + tl.arange(0, ROWS)
        peak = tl.max(tl.load(peaks + earlier, earlier < program(), other=0))
        rising = tl.maximum(rising, _clamped(peak, size))
        first += ROWS
    tl.store(repaired + at, rising, at <= bags)
    begins = tl.where(at == 0, own, rising)
    is_bad = (at < bags) & ((begins < 0) | (begins > ends) | (ends > size))
    count_repairs(repairs, is_bad | ((at == bags) & (given_last != last)))
    if record is not None:
        bad = checked_bags(offsets, at, at < bags, bags, size, least_end)[2]
        report(record, offsets, tl.where((bags == 0) & (given_last != last), 0, bad), -1, size)


def repaired_offsets(
    offsets: Tensor, size: int, least_end: int, repairs: Tensor | None, record: Tensor | None
) -> Tensor:
    """An int64 copy that rises from 0 or more up to `size`: a running maximum, in two passes."""
    tile, offsets, count = _tiles.ELEMENTS.tile(), offsets.contiguous(), offsets.numel()
    programs = divide_up(count, tile.rows)
    peaks = repaired = torch.empty_like(offsets, dtype=torch.int64)
    if programs > 1:
        peaks = repaired.new_empty(programs)
        launch(_find_peaks, programs - 1, tile, offsets, peaks)
    arguments = offsets, peaks, repaired, repairs, record, count - 1, size, least_end
    launch(_repair_offsets, programs, tile, *arguments)
    return repaired
