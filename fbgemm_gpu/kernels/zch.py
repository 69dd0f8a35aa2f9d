"""Zero-collision hashing, with the slots that the CPU gives.

Known IDs are found by many programs. New ones are inserted by one, in order, a tile at a time.
Buckets that leave the table are cut to fit it.
"""

import time
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from fbgemm_gpu.kernels import _tiles
from fbgemm_gpu.kernels._hashes import murmur, remainder
from fbgemm_gpu.kernels._indexing import program, span
from fbgemm_gpu.kernels._launch import divide_up, kernel, launch
from fbgemm_gpu.kernels._rows import are_indices

_INT32_MAX, _NEVER = tl.constexpr(2**31 - 1), tl.constexpr(2**63 - 1)


class Table(NamedTuple):
    """Each column is followed by its stride."""

    identities: Tensor
    identity_stride: int
    stamps: Tensor | None = None
    stamp_stride: int = 0
    counts: Tensor | None = None
    count_stride: int = 0


class Window(NamedTuple):
    """For each ID: what the table stores of it, where it may lie, and its stamp."""

    identity: Any
    first: Any
    size: Any
    home: Any
    probes: Any
    stamp: Any


@triton.jit
def _per_id(values: tl.tensor, at: tl.tensor, live: tl.tensor, default: tl.tensor) -> tl.tensor:
    if values is None:
        return tl.zeros(at.shape, tl.int64) + default
    else:
        return tl.load(values + at, live, other=0).to(tl.int64)


@triton.jit
def _slot(w: tl.tuple, step: tl.tensor) -> tl.tensor:
    place = w.home + tl.where(step == _NEVER, 0, step)
    return tl.where(step == _NEVER, -1, w.first + tl.where(place < w.size, place, place - w.size))


@triton.jit
def _first(passed: tl.tensor, steps: tl.tensor) -> tl.tensor:
    return tl.min(tl.where(passed, steps, _NEVER), 1, keep_dims=True)


@triton.jit
def _search(
    table: tl.tuple,
    w: tl.tuple,
    live: tl.tensor,
    threshold: tl.tensor,
    PASSES_FREE: tl.constexpr,
    OLDEST_FIRST: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Each ID's own slot, the one that it would get, and the free one that ended its search."""
    own = tl.full(live.shape, _NEVER, tl.int64)
    hole, victim, done = own, own, program() * 0
    oldest = tl.minimum(w.stamp, threshold)  # a victim must be older
    live &= w.probes > 0
    while tl.max(live.to(tl.int32)) > 0:
        steps = done + tl.arange(0, COLUMNS)[None, :]
        inside, slots = live & (steps < w.probes), _slot(w, steps)
        held = tl.load(table.identities + slots * table.identity_stride, inside, other=0)
        own = tl.minimum(own, _first(inside & (held == w.identity), steps))
        if not PASSES_FREE:
            hole = tl.minimum(hole, _first(inside & (held == -1), steps))
        if table.stamps is not None:
            stamps = tl.load(table.stamps + slots * table.stamp_stride, inside, other=_INT32_MAX)
            if OLDEST_FIRST:
                least = tl.min(stamps, 1, keep_dims=True)
                victim = tl.where(least < oldest, _first(inside & (stamps == least), steps), victim)
                oldest = tl.minimum(oldest, least)
            else:
                victim = tl.minimum(victim, _first(inside & (stamps < oldest), steps))
        done += COLUMNS
        live &= (own == _NEVER) & (hole == _NEVER) & (done < w.probes)
    own = tl.where(own <= hole, own, _NEVER)
    spare = tl.where(hole == _NEVER, victim, hole) if OLDEST_FIRST else tl.minimum(victim, hole)
    return _slot(w, own), _slot(w, tl.where(own == _NEVER, spare, own)), _slot(w, hole)


@triton.jit
def _use(
    table: tl.tuple, slots: tl.tensor, stamp: tl.tensor, stamps: tl.tensor, counts: tl.tensor
) -> None:
    if table.stamps is not None:
        tl.atomic_max(table.stamps + slots * table.stamp_stride, stamp.to(tl.int32), stamps)
    if table.counts is not None:
        tl.atomic_add(table.counts + slots * table.count_stride, 1, counts)


@triton.jit
def _window(windows: tl.tensor, at: tl.tensor, live: tl.tensor) -> tl.tuple:
    own = windows + 6 * at
    return Window(
        tl.load(own, live, 0), tl.load(own + 1, live, 0), tl.load(own + 2, live, 0),
        tl.load(own + 3, live, 0), tl.load(own + 4, live, 0), tl.load(own + 5, live, 0),
    )  # fmt: skip


@kernel
def _find_known(
    table: tl.tuple,
    ids: tl.tensor,
    sizes: tl.tensor,
    firsts: tl.tensor,
    draws: tl.tensor,
    stamps: tl.tensor,
    slots: tl.tensor,
    windows: tl.tensor,
    count: tl.int64,
    total: tl.int64,
    reserved: tl.int64,
    max_probe: tl.int64,
    opt_in_prob: tl.int64,
    hour: tl.int64,
    IS_CIRCULAR: tl.constexpr,
    FALLS_BACK: tl.constexpr,
    IS_HASHED: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """Without `windows` it only reads. An ID that is not to be inserted gets an empty one."""
    at = span(program(), ROWS)[:, None]
    live = at < count
    identity = tl.load(ids + at, live, other=0).to(tl.int64)
    whole = tl.minimum(tl.maximum(_per_id(sizes, at, live, total), reserved + 1), total)
    first = tl.minimum(tl.maximum(_per_id(firsts, at, live, 0), 0), total - whole)
    hashes, size = murmur(identity, 0), whole - reserved
    home = remainder(hashes, size)
    if table.identities.dtype.element_ty == tl.int32 and ids.dtype.element_ty == tl.int64:
        if IS_HASHED:
            identity = remainder(murmur(identity, 23), _INT32_MAX)
        else:
            identity %= _INT32_MAX
    probes = tl.minimum(size if IS_CIRCULAR else size - home, max_probe)
    w = Window(identity, first, size, home, probes, _per_id(stamps, at, live, hour))
    identities = Table(table.identities, table.identity_stride, None, 0, None, 0)
    found = _search(identities, w, live, 0, windows is None, False, COLUMNS)[0]
    declined = _per_id(draws, at, live, -2) >= opt_in_prob
    shared = first + tl.where(reserved > 0, size + remainder(hashes, tl.maximum(reserved, 1)), home)
    slot = tl.where(found >= 0, found, tl.where(declined | FALLS_BACK, shared, -1))
    tl.store(slots + at, slot, live)
    if windows is not None:
        _use(table, slot, w.stamp, live & ((found >= 0) | declined), live & (found >= 0))
        is_new = (found < 0) & ~declined & (identity != -1)
        fields = identity, first, size, home, tl.where(is_new, probes, 0), w.stamp
        for i in tl.static_range(6):
            tl.store(windows + 6 * at + i, fields[i], live)


@kernel
def _find_room(
    table: tl.tuple,
    windows: tl.tensor,
    is_settled: tl.tensor,
    count: tl.int64,
    threshold: tl.int64,
    OLDEST_FIRST: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """An ID that finds no room now never will, so a full table leaves nothing to do in order."""
    at = span(program(), ROWS)[:, None]
    w = _window(windows, at, at < count)
    target = _search(table, w, at < count, threshold, False, OLDEST_FIRST, COLUMNS)[1]
    tl.store(is_settled + at, (target < 0).to(tl.int8), at < count)


@kernel
def _insert_new(
    table: tl.tuple,
    windows: tl.tensor,
    is_settled: tl.tensor,
    order: tl.tensor,
    slots: tl.tensor,
    evicted: tl.tensor,
    count: tl.int64,
    threshold: tl.int64,
    OLDEST_FIRST: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """Each round takes the leading IDs that no earlier one sways, as `_independent_prefix` does."""
    done, lanes = program() * 0, tl.arange(0, ROWS)[:, None]
    while tl.load(is_settled + done, done < count, other=1) == 0:
        live = tl.load(is_settled + done + lanes, done + lanes < count, other=1) == 0
        at = tl.load(order + done + lanes, live, other=0)
        w = _window(windows, at, live)
        _, target, hole = _search(table, w, live, threshold, False, OLDEST_FIRST, COLUMNS)
        earlier = tl.trans(target)
        same_target, same_id = target == earlier, w.identity == tl.trans(w.identity)
        sways = (same_target != same_id) | (~same_target & (hole == earlier))
        taken = tl.min(tl.where(sways & (earlier >= 0) & (tl.trans(lanes) < lanes), lanes, ROWS))
        placed, holder = (lanes < taken) & (target >= 0), target * table.identity_stride
        before = tl.load(table.identities + holder, placed, other=0)
        changes = placed & (before != w.identity)
        tl.debug_barrier()
        tl.store(table.identities + holder, w.identity, changes)
        tl.store(slots + at, target, placed)
        if evicted is not None:
            tl.store(evicted + at, target, changes & (before != -1))
        if table.counts is not None:
            tl.store(table.counts + target * table.count_stride, 0, changes)
        tl.debug_barrier()
        _use(table, target, w.stamp, placed, placed)
        tl.debug_barrier()
        done += taken


def _table_of(*columns: Tensor | None) -> Table | None:
    given = [x for x in columns if x is not None]
    if any(x.shape not in ((given[0].numel(),), (given[0].numel(), 1)) for x in given):
        return None
    return Table(*(field for x in columns for field in (x, 0 if x is None else x.stride(0))))  # type: ignore[arg-type]


def _looked_up(
    table: Table | None, stamps: Tensor | None, hour: int, inserts: bool, *query: Any
) -> tuple[Tensor, Tensor | None] | None:
    """The slots and the windows, or None for a call that the twin must refuse."""
    ids, *per_id, max_probe, is_circular, never_shares, is_hashed, opt_in_prob, reserved = query
    tensors, count = (ids, *per_id, stamps), ids.numel()
    is_unreserved = reserved == -1 and per_id[2] is None
    if not (
        table is not None
        and are_indices(table.identities, *tensors)
        and all(x is None or x.numel() == count for x in tensors)
        and (is_unreserved if opt_in_prob == -1 else 1 <= opt_in_prob <= 100 and reserved >= 1)
        and max_probe >= 0
        and table.identities.numel() > max(reserved, 0)
    ):
        return None
    slots, tile = ids.new_empty(count, dtype=torch.int64), _tiles.WINDOW_TILE
    windows = slots.new_empty(count, len(Window._fields)) if inserts else None
    launch(
        *(_find_known, divide_up(count, tile.rows), tile, table),
        *(*(x if x is None else x.contiguous() for x in tensors), slots, windows, count),
        *(table.identities.numel(), max(reserved, 0), max_probe, opt_in_prob, hour),
        IS_CIRCULAR=is_circular,
        FALLS_BACK=not never_shares,
        IS_HASHED=is_hashed,
    )
    return slots, windows


def _find(identities: Tensor, *query: Any) -> Tensor:
    found = _looked_up(_table_of(identities), None, 0, False, *query)
    return NotImplemented if found is None else found[0]


def _inserted(
    table: Any, slots: Tensor, windows: Any, threshold: int, oldest_first: bool
) -> Tensor | None:
    """Fills in the slots of the new IDs. Returns those that they took from others, among -1s."""
    count, tile, fixed = len(slots), _tiles.WINDOW_TILE, {"OLDEST_FIRST": oldest_first}
    is_settled, programs = torch.empty_like(slots, dtype=torch.int8), divide_up(count, tile.rows)
    launch(_find_room, programs, tile, table, windows, is_settled, count, threshold, **fixed)
    evicted = None if table.stamps is None else slots.new_full((count + 1,), -1)
    arguments = table, windows, *is_settled.sort(stable=True), slots, evicted, count, threshold
    launch(_insert_new, min(count, 1), tile, *arguments, **fixed)
    return evicted


def _insert(
    identities: Tensor,
    metadata: Tensor | None,
    counts: Tensor | None,
    stamps: Tensor | None,
    exp_hours: int,
    threshold: int,
    oldest_first: bool,
    *query: Any,
) -> tuple[Tensor, Tensor]:
    types = zip((metadata, counts), (torch.int32, torch.int64), strict=True)
    if any(x is not None and x.dtype != dtype for x, dtype in types):
        return NotImplemented
    table, hour = _table_of(identities, metadata, counts), int(time.time()) // 3600
    if (found := _looked_up(table, stamps, hour, True, *query)) is None:
        return NotImplemented
    evicted = _inserted(
        table, *found, hour - exp_hours if exp_hours > 0 else threshold, oldest_first
    )
    # The number of evicted slots is what the host must wait for.
    return found[0], found[0].new_empty(0) if evicted is None else evicted.unique()[1:].clone()
