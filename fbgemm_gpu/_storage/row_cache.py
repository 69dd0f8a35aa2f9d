"""A row source with a cache in front of its tables, which are the truth.

The lines are copies, so there is nothing to flush, and losing them costs only time.
"""

from collections.abc import Callable
from functools import partial
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor

from fbgemm_gpu import kernels
from fbgemm_gpu._core.errors import ensure
from fbgemm_gpu._core.locks import ForkSafeLock
from fbgemm_gpu._core.rows import Batch, InPlace, Result, Rows
from fbgemm_gpu._core.tables import Tables, state_of
from fbgemm_gpu._storage.stacking import Stacking
from fbgemm_gpu.kernels._memory import follow_last_stream, is_capturing, upload
from fbgemm_gpu.ops import _gpu_runtime as gpu
from fbgemm_gpu.ops._atomic import outside_inference_mode
from fbgemm_gpu.ops.cache._lines import CachedBuffers
from fbgemm_gpu.ops.cache.directory import CALLS, CONFLICTS, REQUESTED, UNIQUE, is_absent
from fbgemm_gpu.ops.tbe._layout import features_of
from fbgemm_gpu.ops.tbe._plan import SUM, check_arguments

MAX_PREFETCH_DEPTH = 100
_LINE_BYTES = 16  # its id and stamp


def _firsts(ids: Tensor) -> tuple[Tensor, Tensor]:
    """The ids in order, and which are the first of their kind and not negative. It never waits."""
    ordered = ids.sort().values
    return ordered, (ordered >= 0) & (ordered.diff(prepend=ordered[:1] - 1) != 0)


def _distinct(ids: Tensor) -> Tensor:
    return _firsts(ids)[1].sum()


class RowCache:
    """`options` are those of `cache_options`, with the counts to keep and the memory to spare."""

    def __init__(
        self, source: InPlace, tables: Tables, options: dict[str, Any], is_served: bool
    ) -> None:
        self.source, self.tables, self.options = source, tables, options
        weights, layout = source.rows().weights.detach(), features_of(source.rows().layout)
        features, is_cached, ways = sorted(set(layout)), options["is_cached"], options["ways"]
        self._heights = [rows * own for rows, own in zip(tables.rows, is_cached, strict=True)]
        *starts, self.size = accumulate(self._heights, initial=0)
        self._first_ids = [at if own else -1 for at, own in zip(starts, is_cached, strict=True)]
        by_feature = tables.by_feature(self._first_ids), tables.by_feature(tables.rows)
        self._stacking = Stacking(*by_feature, self.size, skip_pruned=is_served)
        widths = [feature.stride // weights.itemsize for feature in features]
        self.width = max(width for width, own in zip(widths, is_cached, strict=True) if own)
        sets = options["sets"] or self._sets_for(weights)
        ensure(sets * ways < 2**31, f"the cache would have {sets * ways} lines, past 2^31")
        # Only the kernels of a GPU read the lines. On the CPU a copy is no nearer than its table.
        self.serves_lines = has_kernels = kernels.serve(weights.device)

        with outside_inference_mode():
            self.state = weights.new_full((sets, ways), -1, dtype=torch.int64)
            self.lines = weights.new_zeros(sets * ways, self.width)
            self.ranks = self.state.new_zeros(self.size + 1 if options["is_lfu"] else (sets, ways))
            numbers = self.state.new_tensor
            self._on_gpu: Any = None
            if has_kernels:
                from fbgemm_gpu.kernels.filling import Filler

                cache = self.state, self.lines, self.ranks, options["is_lfu"]
                self._on_gpu = Filler(layout, self._first_ids, self.size, *cache)
            else:
                table_of = torch.repeat_interleave(numbers(self._heights, dtype=torch.int32))
                offsets = numbers([feature.offset // weights.itemsize for feature in features])
                flat = weights, numbers([*self._first_ids, self.size]), table_of, offsets, widths
                self._buffers = CachedBuffers(*flat, self.state, self.lines, False, True)
            self.stats, self.latest_stats = numbers([0] * 6), numbers([0] * 6, dtype=torch.int32)
            self.miss_counts = numbers([0] * (4 if is_served else 2))
            self.feature_misses = numbers([0] * len(layout))
        self.time, self.latest_lines = 0, self.latest_stats[:0]
        self.queue: list[Tensor] = []  # each prefetched batch's lines
        self.queued_at: list[int] = []
        self._lock = ForkSafeLock()
        # The weights that the lines are copies of. It is None while they change, so that an
        # interrupt or a fork leaves a cache that is dropped, and never a wrong one.
        self._copied: object = None

    def _sets_for(self, weights: Tensor) -> int:
        ways = self.options["ways"]
        sets = max(-(-int(self.size * min(self.options["load_factor"], 1)) // ways), 1)
        if not gpu.is_gpu(weights.device):
            return sets
        room = gpu.free_bytes(weights.device) - int(self.options["reserved_bytes"])
        ensure(room > 0, "cache_reserved_memory leaves none of the GPU's memory for the cache")
        return min(sets, max(room // (ways * (self.width * weights.itemsize + _LINE_BYTES)), 1))

    @property
    def feature_first_ids(self) -> Tensor:
        return self.state.new_tensor([*self.tables.by_feature(self._first_ids), self.size])

    @property
    def feature_of_ids(self) -> Tensor:
        """The last feature that reads each cached row."""
        last = {table: feature for feature, table in enumerate(self.tables.feature_table_map)}
        features = self.state.new_tensor([last[t] for t in range(len(last))], dtype=torch.int32)
        return features.repeat_interleave(self.state.new_tensor(self._heights))

    def _change(self, change: Callable[[], None]) -> None:
        """Runs `change` on lines that are current, and which it must leave so."""
        with self._lock:
            weights = self.source.rows().weights
            now = state_of(weights)
            was, self._copied = self._copied, None
            if self._on_gpu:  # another stream may still be reading the lines, or filling them
                follow_last_stream(self.state, weights.device)
            if was != now:
                (self._on_gpu or self._buffers).weights = weights.detach()
                self.state.fill_(-1)
                self.ranks.zero_()
            change()
            self._copied = now

    def empty(self, after: Callable[[], None] = lambda: None) -> None:
        """Drops the lines. No lookup comes between that and `after`, which may write any row."""
        with self._lock:
            self._copied = None
            self._change(after)

    def _ids_of(self, batch: Batch) -> tuple[Tensor, Tensor]:
        if not self._on_gpu:
            return self._stacking.ids_of(*batch[:2], batch.blocks, batch.bounds)
        # Bad input is left to the lookup, which can report it without a wait.
        check_arguments(batch.indices, batch.offsets, None, SUM)
        features = self._stacking.features(batch.offsets, batch.blocks)
        return self._on_gpu.ids_of(features, *batch[:2]), batch.offsets

    def _find(self, ids: Tensor) -> Tensor:
        return torch.ops.fbgemm._cache_find.default(ids, self.size, self.state)

    def prefetch(self, batch: Batch) -> None:
        ensure(
            len(self.queue) < MAX_PREFETCH_DEPTH,
            f"{MAX_PREFETCH_DEPTH} batches are prefetched already: call forward for them",
        )
        if not is_capturing(self.state.device):
            ids, offsets = self._ids_of(batch)
            self._change(lambda: self._fill(ids, offsets, batch.blocks))

    def _fill(self, ids: Tensor, offsets: Tensor, blocks: Tensor | None) -> None:
        counts, is_lfu = self.options["gathers_stats"], self.options["is_lfu"]
        if counts:
            self.latest_stats.zero_()
        if any(self.options["metrics"]):
            self._count_misses(ids, offsets, blocks)
        self.time += 1
        found, (passes, least) = [], self.options.get("passes") or (1, 0)
        for part in ids.split(max(-(-len(ids) // passes), least, 1)):
            before = self._find(part) if counts else part
            if self._on_gpu:
                lines = self._on_gpu.fill(part, self.time)
            else:
                lines = self._buffers.fill(part, self.size, self.ranks, is_lfu, self.time, None)[0]
            found.append(lines)
            if counts:
                self._count_pass(part, before, lines)
        self.queue.append(found[0] if len(found) == 1 else torch.cat(found))
        self.queued_at.append(self.time)
        if counts:
            self.stats += self.latest_stats

    def _count_pass(self, ids: Tensor, before: Tensor, after: Tensor) -> None:
        stats, absent = self.latest_stats, [is_absent(ids, self.size, x) for x in (before, after)]
        stats[CONFLICTS] += absent[1].sum()
        if not self.options["is_lfu"]:
            stats[CALLS] += 1
            stats[REQUESTED] += len(ids)
            kinds = ids + 1, *(ids.where(own, -1) for own in absent)
            stats[UNIQUE:CONFLICTS] += torch.stack([_distinct(own) for own in kinds])

    def _count_misses(self, ids: Tensor, offsets: Tensor, blocks: Tensor | None) -> None:
        lines, (in_all, by_feature) = self._find(ids), self.options["metrics"]
        missed = torch.where(lines < 0, ids, -1)
        if self.options["gathers_stats"]:
            self.latest_stats[CONFLICTS] += is_absent(ids, self.size, lines).sum()
        if in_all:
            count = _distinct(missed)
            counts = count.clamp(max=1), count, _distinct(ids), (ids >= 0).sum()
            self.miss_counts += torch.stack(counts[: len(self.miss_counts)])
        if by_feature:
            ends = offsets[upload(self._stacking.bags(offsets, blocks).cumsum(0)[:-1], ids.device)]
            places = torch.arange(len(ids), device=ids.device)
            features = torch.searchsorted(ends.long(), places, right=True)
            keys, is_first = _firsts((features * (self.size + 1) + missed).where(missed >= 0, -1))
            self.feature_misses.index_add_(0, keys.clamp(min=0) // (self.size + 1), is_first.long())

    def read(self, batch: Batch, kernel: Callable[[Rows, Batch], Result]) -> Result:
        """A forward pass takes the oldest prefetched batch, and reads what it can from the lines.

        A CUDA graph uses only the tables, as it could not tell when they had been written.
        """
        if batch.warning is None or is_capturing(self.state.device):
            return self.source.read(batch, kernel)
        with self._lock:
            if self.queue:
                self._change(lambda: None)
            else:
                self.prefetch(batch)
            del self.queued_at[:1]
            self.latest_lines = hints = self.queue.pop(0)
            if self._uses_lines() and hints.shape == batch.indices.shape:
                return kernel(self._through(hints), batch)
        return self.source.read(batch, kernel)

    def _uses_lines(self) -> bool:
        return self._on_gpu and self.serves_lines and not self._on_gpu.weights.is_inference()

    def _through(self, hints: Tensor | None) -> Rows:
        return self.source.rows()._replace(through=partial(self._on_gpu.call, hints))

    def write(self, batch: Batch, kernel: Callable[[Rows, Batch], None]) -> None:
        def write_through() -> None:
            if self._uses_lines():
                return kernel(self._through(None), batch)
            self.source.write(batch, kernel)
            if not self._on_gpu:
                lines = self._find(ids := self._ids_of(batch)[0]).long()
                self._buffers.fetch(ids[lines >= 0], lines[lines >= 0])

        if is_capturing(self.state.device):
            self.state.fill_(-1)
            self.source.write(batch, kernel)
        else:
            self._change(write_through)
