"""Fills a write-through cache as `_cache_admit` would, but never learns what missed.

The misses are sorted by set, with all other indices behind them, and each kernel stops at those.
"""

from math import gcd
from typing import Any

import torch
import triton.language as tl
from torch import Tensor

from fbgemm_gpu import kernels
from fbgemm_gpu.kernels import _tiles, cache
from fbgemm_gpu.kernels._indexing import count_up_to, multiple, program, span
from fbgemm_gpu.kernels._launch import divide_up, kernel, launch
from fbgemm_gpu.kernels.cache import claimed_lines
from fbgemm_gpu.kernels.tbe._lines import Lines, line_of, set_of
from fbgemm_gpu.ops._checks import require
from fbgemm_gpu.ops.tbe._layout import Feature

_MOST_USES = 2**32 - 1


@kernel
def _note_uses(
    ids: tl.tensor,
    state: tl.tensor,
    ranks: tl.tensor,
    keys: tl.tensor,
    size: tl.int64,
    sets: tl.int64,
    placeholder: tl.int64,
    now: tl.int64,
    IS_LFU: tl.constexpr,
    WAYS: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:
    """A miss gets the key set·placeholder + id, and any other index sets·placeholder."""
    at = span(program(), ROWS)[:, None]
    own = tl.load(ids + at, at < size, other=-1)
    is_cached = (own >= 0) & (own != placeholder)
    line = line_of(own, is_cached, state, sets, WAYS)
    if IS_LFU:
        tl.atomic_add(ranks + own, 1, own >= 0, sem="relaxed")
    else:
        tl.atomic_max(ranks + line, now, line >= 0, sem="relaxed")
    key = set_of(own, sets) * placeholder + own
    tl.store(keys + at, tl.where(is_cached & (line < 0), key, sets * placeholder), at < size)


@kernel
def _claim(
    keys: tl.tensor,
    numbers: tl.tensor,
    state: tl.tensor,
    ranks: tl.tensor,
    taken: tl.tensor,
    size: tl.int64,
    sets: tl.int64,
    placeholder: tl.int64,
    now: tl.int64,
    ranked: tl.int64,
    IS_LFU: tl.constexpr,
    WAYS: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:
    """`numbers` counts the distinct keys before each but the first."""
    tile, end = program(), sets * placeholder
    while tl.load(keys + tile * ROWS, tile * ROWS < size, other=end) < end:
        at = span(tile, ROWS)[:, None]
        key = tl.load(keys + at, at < size, other=end)
        live = (key < end) & (key != tl.load(keys + at - 1, (at > 0) & (at < size), other=-1))
        line = tl.full(at.shape, -1, tl.int64)
        if tl.max(live.to(tl.int32)) > 0:
            own = key // placeholder
            first = count_up_to(keys, size, own * placeholder - 1)
            turn = tl.load(numbers + at - 1, live & (at > 0), other=0)
            turn -= tl.load(numbers + first - 1, live & (first > 0), other=0)
            highest = tl.load(ranks + key % placeholder, live, other=0) if IS_LFU else now - 1
            line = claimed_lines(own, turn, highest, live, state, ranks, None, ranked, IS_LFU, WAYS)
        tl.store(taken + at, line, at < size)
        tile += tl.num_programs(0)


@kernel
def _fetch(
    keys: tl.tensor,
    taken: tl.tensor,
    tables: tl.tensor,
    weights: tl.tensor,
    lines: tl.tensor,
    state: tl.tensor,
    times: tl.tensor,
    size: tl.int64,
    count: tl.int64,
    end: tl.int64,
    placeholder: tl.int64,
    now: tl.int64,
    stride: tl.int64,
    ALIGN: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """tables: [count, 3], each cached one's first id, and its offset and stride in bytes."""
    tile = program()
    while tl.load(keys + tile * ROWS, tile * ROWS < size, other=end) < end:
        at = span(tile, ROWS)[:, None]
        key = tl.load(keys + at, at < size, other=end)
        line, own = tl.load(taken + at, key < end, other=-1), key % placeholder
        tl.store(state + line, own, line >= 0)
        if times is not None:
            tl.store(times + line, now, line >= 0)
        table = tables + 3 * (count_up_to(tables, count, own, 3) - 1)
        width = multiple(tl.load(table + 2), ALIGN)
        source = weights + multiple(tl.load(table + 1) + (own - tl.load(table)) * width, ALIGN)
        part = tile * 0
        while part * COLUMNS < stride:
            columns = span(part, COLUMNS)[None, :]
            mask = (line >= 0) & (columns < width)
            target = lines + multiple(line * stride, ALIGN)
            tl.store(target + columns, tl.load(source + columns, mask), mask)
            part += 1
        tile += tl.num_programs(0)


class Filler:
    """`first_ids` has each table's, or -1. The ids end at `placeholder`."""

    weights: Tensor

    def __init__(
        self,
        layout: list[Feature],
        first_ids: list[int],
        placeholder: int,
        state: Tensor,
        lines: Tensor,
        ranks: Tensor,
        is_lfu: bool,
    ) -> None:
        self._placeholder, self._ranks, self._is_lfu = placeholder, ranks, is_lfu
        self._end = len(state) * placeholder
        require(self._end < 2**63, f"{placeholder} rows are too many for {len(state)} sets")
        cached = [f for f in sorted(set(layout)) if first_ids[f.table] >= 0 and f.rows]
        self._tables = state.new_tensor([(first_ids[f.table], f.offset, f.stride) for f in cached])
        rows, by_feature = lines.view(torch.uint8), [first_ids[f.table] for f in layout]
        shape = rows.shape[1], len(state)
        # Triton 3.6 cannot take None for the hints, which an update does not read.
        self._lines = Lines(rows, state, state.new_tensor(by_feature), state, *shape)
        self._align = gcd(16, shape[0], *(x for f in cached for x in (f.offset, f.stride)))

    def ids_of(self, features: Tensor, indices: Tensor, offsets: Tensor) -> Tensor:
        return cache.ids_of(features, indices, offsets, self._placeholder)

    def fill(self, ids: Tensor, now: int) -> Tensor:
        """Returns each id's line."""
        if len(ids) and self._placeholder:
            self._admit(self._sorted_misses(ids, now), now)
        return cache.lines_of(ids, self._placeholder, self._lines.state)

    def _sorted_misses(self, ids: Tensor, now: int) -> Tensor:
        state, placeholder, keys = self._lines.state, self._placeholder, torch.empty_like(ids)
        (sets, ways), size = state.shape, len(ids)
        tile = _tiles.ELEMENTS.tile(ways)
        launch(
            *(_note_uses, divide_up(size, tile.rows), tile, ids, state, self._ranks, keys),
            *(size, sets, placeholder, now),
            IS_LFU=self._is_lfu,
            WAYS=ways,
        )
        keys = keys.sort().values
        if not self._is_lfu:
            return keys
        uses = self._ranks[keys % placeholder].clamp_(max=_MOST_USES)
        return keys[(keys // placeholder * (_MOST_USES + 1) - uses).argsort(stable=True)]

    def _admit(self, keys: Tensor, now: int) -> None:
        rows, state, _, _, stride, sets = self._lines
        size, ranks, taken = len(keys), self._ranks, torch.empty_like(keys)
        tile, weights = cache.claim_tile(state.shape[1]), self.weights.view(torch.uint8)
        launch(
            *(_claim, min(divide_up(size, tile.rows), _tiles.MOST_PROGRAMS), tile),
            *(keys, keys[1:].ne(keys[:-1]).cumsum(0), state, ranks, taken),
            *(size, sets, self._placeholder, now, ranks.numel()),
            IS_LFU=self._is_lfu,
            WAYS=state.shape[1],
        )
        tile = _tiles.QUANTIZE.tile(stride)
        launch(
            *(_fetch, min(divide_up(size, tile.rows), _tiles.MOST_PROGRAMS), tile, keys, taken),
            *(self._tables, weights.contiguous(), rows, state, None if self._is_lfu else ranks),
            *(size, len(self._tables), self._end, self._placeholder, now, stride),
            ALIGN=gcd(self._align, weights.data_ptr()),
        )

    def call(self, hints: Tensor | None, name: str, *arguments: Any) -> Any:
        """A lookup that reads the lines, or an update that also writes them."""
        if hints is not None and hints.is_cuda:
            hints.record_stream(torch.cuda.current_stream(hints.device))
        lines = self._lines if hints is None else self._lines._replace(hints=hints)
        result = kernels.attempt(name, *arguments, lines=lines)
        if result is NotImplemented:
            if hints is None:
                self._lines.state.fill_(-1)
            result = getattr(torch.ops.fbgemm, name)(*arguments)
        return result
