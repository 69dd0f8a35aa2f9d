"""A row map on the device, with the bytes and the slots that it has on the CPU.

Its counts stay with the host, which needs them to make room. Ids may come from either side, and
results go where the ids are. A write waits for the device, and a lookup does not.
"""

from functools import partial
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from fbgemm_gpu.kernels import _tiles, cache, faults
from fbgemm_gpu.kernels._indexing import program, span
from fbgemm_gpu.kernels._launch import divide_up, kernel, launch
from fbgemm_gpu.kernels._memory import constant, follow_last_stream, is_capturing
from fbgemm_gpu.kernels.tbe.lookup import lookup
from fbgemm_gpu.ops._atomic import EXCLUSIVE, to_the_end
from fbgemm_gpu.ops._checks import INDEX_DTYPES, require, require_dtype
from fbgemm_gpu.ops.rowmap import rows as plain
from fbgemm_gpu.ops.rowmap._index import FREE, LAST_SLOT, MOST_ROWS, PASSED, WAYS, Index, grown
from fbgemm_gpu.ops.tbe._bounds import FATAL
from fbgemm_gpu.ops.tbe._layout import Feature, features_of
from fbgemm_gpu.ops.tbe._plan import bags_per_feature

_WAYS, _PASSED, _WORDS = tl.constexpr(WAYS), tl.constexpr(PASSED), tl.constexpr(16)
_PLACE = [Feature._fields.index(name) for name in ("offset", "rows", "stride")]


@triton.jit
def _hashed(tables: tl.tensor, ids: tl.tensor, count: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    bits = ids.to(tl.uint64)
    bits = (bits ^ (bits >> 32)) * 0x9E3779B97F4A7C15
    bits = (bits ^ (bits >> 32)) * 0xD6E8FEB86659FD93
    homes = (
        (bits >> 32).to(tl.int64) + tables.to(tl.int64) * 0x9E3779B9 & 0xFFFFFFFF
    ) * count >> 32
    tags = tl.maximum(((bits >> 24) & 255).to(tl.int32), 1) + (tables & 127).to(tl.int32)
    return homes, (tags - 1) % 255 + 1


@kernel
def _find_slots(
    buckets: tl.tensor,
    headers: tl.tensor,
    owners: tl.tensor,
    tables: tl.tensor,
    ids: tl.tensor,
    slots: tl.tensor,
    size: tl.int64,
    step: tl.int64,
    count: tl.int64,
    height: tl.int64,
    ROWS: tl.constexpr,
) -> None:
    """`owners` has each slot's table, or is None. `step` is that of `tables` and `ids`."""
    at, ways = span(program(), ROWS)[:, None], tl.arange(0, _WORDS)[None, :]
    own = tl.load(ids + at * step, at < size, other=0).to(tl.int64)
    table = own * 0 if owners is None else tl.load(tables + at * step, at < size, other=0)
    bucket, tag = _hashed(table, own, count)
    found, left = tl.zeros(at.shape, tl.int32), tl.where(at < size, count, 0)
    while tl.max(left) > 0:
        words, live = buckets + bucket * _WORDS, (left > 0) & (ways < _WAYS)
        live &= (tl.load(words + ways // 4, live, other=0) >> ways % 4 * 8 & 255) == tag
        slot = tl.load(words + _PASSED + 1 + ways, live, other=0)
        live &= (slot > 0) & (slot < height)
        live &= tl.load(headers + 2 * slot.to(tl.int64), live, other=0) == own
        if owners is not None:
            live &= tl.load(owners + slot, live, other=0) == table
        found |= tl.max(tl.where(live, slot, 0), 1, keep_dims=True)
        goes_on = tl.load(words + _PASSED, (left > 0) & (found == 0), other=0) != 0
        left, bucket = tl.where(goes_on, left - 1, 0), tl.where(bucket + 1 < count, bucket + 1, 0)
    tl.store(slots + at, found, at < size)


@kernel
def _move_slots(
    buckets: tl.tensor,
    keys: tl.tensor,
    slots: tl.tensor,
    size: tl.int64,
    count: tl.int64,
    enters: tl.int64,
    ROWS: tl.constexpr,
) -> None:
    """As the twin's `_move`, for all slots but 0. Each tries one way at a time."""
    at = span(program(), ROWS)
    slot = tl.load(slots + at, at < size, other=0).to(tl.int32)
    table = tl.load(keys + 2 * at, at < size, other=0)
    home, tag = _hashed(table, tl.load(keys + 2 * at + 1, at < size, other=0), count)
    live, step, change = slot != 0, program() * 0, (2 * enters - 1).to(tl.int32)
    while (tl.max(live.to(tl.int32)) > 0) & (step < count * _WAYS):
        words, way = buckets + (home + step // _WAYS) % count * _WORDS, (step % _WAYS).to(tl.int32)
        # The exchange takes no mask, but no way holds -1.
        sought = tl.where(live, tl.where(change > 0, 0, slot), -1)
        held = tl.atomic_cas(words + _PASSED + 1 + way, sought, tl.where(change > 0, slot, 0))
        tl.atomic_xor(words + way // 4, tag << way % 4 * 8, live & (held == sought))
        live &= held != sought
        tl.atomic_add(words + _PASSED, change + 0 * slot, live & (way == _WAYS - 1))
        step += 1


@kernel
def _follow_holes(
    headers: tl.tensor, chain: tl.tensor, first: tl.int64, size: tl.int64, height: tl.int64
) -> None:
    slot, done = program() + first, program() * 0
    while done < size:
        slot = tl.where((slot > 0) & (slot < height), slot, 0)
        tl.store(chain + done, slot)
        slot, done = tl.load(headers + 2 * slot), done + 1


class _Map(Index):
    def __init__(self, map: list[Tensor]) -> None:
        super().__init__(map)
        self.device = self.headers.device
        require(
            not is_capturing(self.device),
            "a CUDA graph cannot hold a table that grows, whose rows move when it does",
        )
        follow_last_stream(self.counts, self.device)

    def find_ids(self, tables: Tensor | None, ids: Tensor) -> Tensor:
        size, tile = len(ids), _tiles.ELEMENTS.tile(_WORDS.value)
        slots = ids.new_empty(size, dtype=torch.int32)
        arguments = self.buckets, self.headers, self.tables, tables, ids, slots, size, ids.stride(0)
        sizes = len(self.buckets), len(self.headers)
        launch(_find_slots, divide_up(size, tile.rows), tile, *arguments, *sizes)
        return slots

    def find(self, keys: Tensor) -> Tensor:
        return self.find_ids(keys[:, 0], keys[:, 1])

    def find_given(self, ids: Tensor) -> Tensor:
        require_dtype(ids, "ids", *INDEX_DTYPES)
        if self.tables is None and ids.dim() == 1:  # making keys of them would take launches
            return self.find_ids(None, ids.to(self.device))
        return self.find(self.keys(ids.to(self.device), "ids"))

    def reserve(self, rows: int, spare_slots: int) -> None:
        last = int(self.counts[LAST_SLOT])
        for array in self.by_slot:
            self._replace(array, grown(array, max(rows, last) + 1 + spare_slots))
        if (buckets := grown(self.buckets, divide_up(rows, MOST_ROWS))) is not self.buckets:
            slots = (self.headers[: last + 1, 1] != FREE).nonzero()[:, 0]
            _move(buckets.zero_(), self.keys_at(slots), slots, enters=True)
            self._replace(self.buckets, buckets)

    def _replace(self, array: Tensor, larger: Tensor) -> None:
        if larger is not array:
            faults.settle(array)
            if array.is_cuda:  # another stream may get the old memory at once
                torch.cuda.synchronize(self.device)
            array.data = larger

    def holes(self, first: int, size: int) -> Tensor:
        chain, tile = self.headers.new_empty(size), _tiles.Tile(1, 1, 1)
        launch(_follow_holes, 1, tile, self.headers, chain, first, size, len(self.headers))
        return chain


def _move(buckets: Tensor, keys: Tensor, slots: Tensor, enters: bool) -> tuple[()]:
    size, tile = len(keys), _tiles.PROBE_TILE
    arguments = buckets, keys.contiguous(), slots.contiguous(), size, len(buckets), int(enters)
    launch(_move_slots, divide_up(size, tile.rows), tile, *arguments)
    return ()


def _first_and_last(keys: Tensor) -> tuple[Tensor, Tensor]:
    """The distinct keys as they first come, and the position of each one's last occurrence."""
    if len(keys) < 2:
        return keys, keys.new_zeros(len(keys))
    order = keys[:, 1].argsort(stable=True)
    order = order[keys[:, 0][order].argsort(stable=True)]
    starts = (keys[order] != keys[order.roll(1)]).any(1)
    starts = starts.index_fill_(0, constant(keys.device, (0,)), True).nonzero()[:, 0]
    firsts, by_first = order[starts].sort()
    return keys[firsts], order[starts.roll(-1) - 1][by_first]


def find(map: list[Tensor], ids: Tensor, time: int, counts: int) -> tuple[Tensor, Tensor]:
    plain.check_time(time, counts)
    with EXCLUSIVE:
        index = _Map(map)
        slots = index.find_given(ids)
        if time >= 0:
            usage = index.headers[:, 1]
            usage[slots] = plain.stamped(usage[slots], time, counts).masked_fill_(slots == 0, FREE)
    slots = slots.to(ids.device)
    return slots, (slots == 0).nonzero()[:, 0]


def read(map: list[Tensor], ids: Tensor, record_bytes: int) -> tuple[Tensor, Tensor]:
    with EXCLUSIVE:
        index = _Map(map)
        found = plain.records_in(index, index.find_given(ids), record_bytes)
    return found[0].to(ids.device), found[1].to(ids.device)


def write(
    map: list[Tensor],
    ids: Tensor,
    usage: Tensor,
    records: Tensor,
    removed: Tensor,
    clears: bool,
    spare_slots: int,
) -> None:
    """All is worked out before anything changes, and each change may then be repeated."""
    with EXCLUSIVE:
        index = _Map(map)
        sizes, device = plain.check_write(index, ids, usage, records), index.device
        rows, last, free, removals = index.counts.tolist()
        ids, latest = _first_and_last(index.keys(ids.to(device), "ids"))
        removed = index.keys(removed.to(device), "removed")
        leaving = _first_and_last(removed[:0] if clears else removed)[0]
        slots, gone = index.find(ids).long(), index.find(leaving).long()
        if clears:
            rows, last, free, removals, slots = 0, 0, 0, removals + 1, slots * 0
        if len(gone):
            gone = gone[gone != 0]
            slots.masked_fill_(torch.isin(slots, gone), 0)
        new = (slots == 0).nonzero()[:, 0] if len(ids) else latest
        rows, removals = rows - len(gone), removals + len(gone)
        reused = min(len(new), last - rows)
        # The free slots, in the order in which they are taken, and the first that is left.
        stack = torch.cat([gone.flip(0), index.holes(free, max(reused - len(gone), 0) + 1)])
        end = last + 1 + len(new) - reused
        slots[new] = torch.cat([stack[:reused], torch.arange(last + 1, end, device=device)])
        free = int(stack[reused]) if reused or len(gone) else free
        counts = index.counts.new_tensor([rows + len(new), end - 1, free, removals])
        links = torch.stack([stack[1 : len(gone) + 1], torch.full_like(gone, FREE)], 1)
        usage = usage.to(device).expand(len(records))[latest]
        whole = torch.nn.functional.pad(records.to(device), (0, sum(sizes) - records.shape[1]))
        parts = whole[latest].split(sizes, 1) if sizes else ()
        index.reserve(rows + len(new), spare_slots)

        def unlist() -> Any:
            if clears:
                return [index.buckets.zero_]
            return _move(index.buckets, leaving, index.find(leaving), enters=False)

        def fill() -> Any:
            index.headers[stack[: len(gone)]] = links
            index.name(slots, ids)
            written = index.headers[:, 1], *index.planes
            for array, part in zip(written, (usage, *parts), strict=True):
                array[slots] = part
            _move(index.buckets, ids, slots * (index.find(ids) == 0), enters=True)
            return [partial(index.counts.copy_, counts)]

        to_the_end([unlist, fill])


def look_up(
    map: list[Tensor],
    layout: Tensor,
    ids: Tensor,
    offsets: Tensor,
    per_sample_weights: Tensor | None,
    pooling_mode: int,
    width: int,
    output_dtype: int,
) -> Tensor:
    with EXCLUSIVE:
        index = _Map(map)
        require_dtype(ids, "ids", *INDEX_DTYPES)
        rows, own, offsets = (
            index.planes[0],
            ids.flatten().to(index.device),
            offsets.to(index.device),
        )
        tables = None
        if index.tables is not None:
            bags = bags_per_feature(len(layout), offsets.numel() - 1)
            records = [(bags, feature.table, 1) for feature in features_of(layout)]
            features = torch.tensor(records, device="cpu")
            tables = cache.ids_of(features, torch.zeros_like(own), offsets, -1)
        slots = index.find_ids(tables, own.contiguous())
        placed = layout.cpu().numpy().copy()
        placed[:, _PLACE] = 0, *rows.shape
        factors = None if per_sample_weights is None else per_sample_weights.to(index.device)
        batch = slots, offsets, factors, pooling_mode, FATAL, slots, False
        output = lookup(rows, torch.from_numpy(placed), *batch, width, output_dtype)
    return output if output is NotImplemented else output.to(ids.device)
