"""The cache in front of a module's MANAGED_CACHING tables."""

from itertools import accumulate
from typing import Any

import torch
from torch import Tensor

from fbgemm_gpu._compat.options.cache import CacheAlgorithm
from fbgemm_gpu._compat.options.embedding import MAX_PREFETCH_DEPTH, EmbeddingLocation
from fbgemm_gpu._core.errors import ensure, finite_number, member_of, whole_number
from fbgemm_gpu._core.tables import Tables
from fbgemm_gpu._storage.stacking import Stacking, ops
from fbgemm_gpu.ops import _gpu_runtime as gpu
from fbgemm_gpu.ops.cache._lines import CachedBuffers
from fbgemm_gpu.ops.cache.directory import CONFLICTS, add_to_locks, count_filling, is_absent
from fbgemm_gpu.ops.tbe._layout import Feature, as_layout

_LINE_BYTES = 20  # its id, stamp and lock


def cache_options(
    locations: list[Any], algorithm: Any, load_factor: float, sets: int, ways: int, **others: Any
) -> dict[str, Any] | None:
    """In plain types, for pickles. None if no table is cached."""
    is_cached = [location == EmbeddingLocation.MANAGED_CACHING for location in locations]
    if not any(is_cached):
        return None
    ensure(ways in (1, 32, 64), f"cache_assoc must be 1, 32 or 64, not {ways}")
    return others | {
        "is_cached": is_cached,
        "is_lfu": member_of(CacheAlgorithm, algorithm, "cache_algorithm") == CacheAlgorithm.LFU,
        "load_factor": finite_number(load_factor, "cache_load_factor", 0),
        "sets": whole_number(max(sets, 0), "cache_sets", 0),
        "ways": ways,
    }


class TableCache:
    """`features` describes each table in `weights`. The lines hold elements of `dtype`."""

    def __init__(
        self,
        module: Any,
        weights: Tensor,
        features: list[Feature],
        dtype: torch.dtype,
        skip_pruned: bool,
    ) -> None:
        tables: Tables = module._tables
        self.options, self.metrics = module._cache_options, module.record_cache_metrics
        self._gathers_stats, self.tables = module.gather_uvm_cache_stats, tables
        is_cached, ways = self.options["is_cached"], self.options["ways"]
        self.heights = heights = [
            rows * own for rows, own in zip(tables.rows, is_cached, strict=True)
        ]
        *starts, self.size = accumulate(heights, initial=0)
        self.first_ids = [
            first if own else -1 for first, own in zip(starts, is_cached, strict=True)
        ]
        by_feature = tables.by_feature(self.first_ids), tables.by_feature(tables.rows)
        self.stacking = Stacking(*by_feature, self.size, skip_pruned)
        widths = [feature.stride // weights.itemsize for feature in features]
        width = max(width for width, own in zip(widths, is_cached, strict=True) if own)
        sets = max(-(-int(self.size * min(self.options["load_factor"], 1)) // ways), 1)
        if gpu.is_gpu(weights.device) and not self.options["sets"]:
            room = gpu.free_bytes(weights.device) - int(module.cache_reserved_memory)
            ensure(room > 0, "cache_reserved_memory leaves none of the GPU's memory for the cache")
            sets = min(sets, max(room // (ways * (width * dtype.itemsize + _LINE_BYTES)), 1))
        sets = self.options["sets"] or sets
        ensure(sets * ways < 2**31, f"the cache would have {sets * ways} lines, past 2^31")

        self.state = weights.new_full((sets, ways), -1, dtype=torch.int64)
        self.lines = weights.new_zeros(sets * ways, width, dtype=dtype)
        self.ranks = self.state.new_zeros(self.size + 1 if self.options["is_lfu"] else (sets, ways))
        self.locks = torch.zeros_like(self.state, dtype=torch.int32)
        numbers = self.state.new_tensor
        table_of = torch.repeat_interleave(numbers(heights, dtype=torch.int32))
        offsets = numbers([feature.offset // weights.itemsize for feature in features])
        flat = weights, numbers([*self.first_ids, self.size]), table_of, offsets, widths
        self.buffers = CachedBuffers(*flat, self.state, self.lines)
        place = {"offset": 0, "rows": sets * ways, "stride": width * dtype.itemsize}
        self.layout = as_layout([f._replace(**place) for f in tables.by_feature(features)])

        self.time = 0
        self.queue: list[Tensor] = []  # each prefetched batch's lines
        self.queued_at: list[int] = []
        self.stats, self.latest_stats = numbers([0] * 6), numbers([0] * 6, dtype=torch.int32)
        self.miss_counts = numbers([0] * module._MISS_COUNTS)
        self.feature_misses = numbers([0] * len(tables.feature_table_map))

    @property
    def width(self) -> int:
        return self.lines.shape[1]

    @property
    def feature_first_ids(self) -> Tensor:
        return self.state.new_tensor([*self.tables.by_feature(self.first_ids), self.size])

    @property
    def feature_of_ids(self) -> Tensor:
        """The last feature that reads each cached row."""
        last = {table: feature for feature, table in enumerate(self.tables.feature_table_map)}
        features = self.state.new_tensor([last[t] for t in range(len(last))], dtype=torch.int32)
        return features.repeat_interleave(self.state.new_tensor(self.heights))

    def find(self, ids: Tensor) -> Tensor:
        return ops._cache_find.default(ids, self.size, self.state)

    def prefetch(self, indices: Tensor, offsets: Tensor, blocks: Tensor | None, mode: int) -> None:
        ensure(
            len(self.queue) < MAX_PREFETCH_DEPTH,
            f"{MAX_PREFETCH_DEPTH} batches are prefetched already: call forward for them",
        )
        ids, offsets = self.stacking.ids_of(indices, offsets, blocks, mode)
        self.latest_stats.zero_()
        if any(self.metrics):
            self._count_misses(ids, offsets, blocks)
        self.time += 1
        passes, least = self.options.get("passes") or (1, 0)
        is_lfu, locks = self.options["is_lfu"], self.locks if self.options.get("locks") else None
        found = []
        for part in ids.split(max(-(-len(ids) // passes), least, 1)):
            lines, misses = self.buffers.fill(part, self.size, self.ranks, is_lfu, self.time, locks)
            found.append(lines)
            if self._gathers_stats:
                self.latest_stats[CONFLICTS] += int(is_absent(part, self.size, lines).sum())
                if not is_lfu:
                    count_filling(self.latest_stats, part, misses)
        self.queue.append(torch.cat(found))
        self.queued_at.append(self.time)
        self.stats += self.latest_stats
        if locks is not None:
            add_to_locks(locks, self.queue[-1], 1)

    def _count_misses(self, ids: Tensor, offsets: Tensor, blocks: Tensor | None) -> None:
        lines = self.find(ids)
        missed = torch.where(lines < 0, ids, -1)
        if self._gathers_stats:
            self.latest_stats[CONFLICTS] += int(is_absent(ids, self.size, lines).sum())
        if self.metrics.record_cache_miss_counter:
            count = int((missed.unique() >= 0).sum())
            asked = ids[ids >= 0]
            counts = [count > 0, count, len(asked.unique()), len(asked)]
            self.miss_counts += self.miss_counts.new_tensor(counts[: len(self.miss_counts)])
        if self.metrics.record_tablewise_cache_miss:
            ends = offsets[self.stacking.bags(offsets, blocks).cumsum(0)].tolist()
            counts = [int((part.unique() >= 0).sum()) for part in missed.tensor_split(ends[:-1])]
            self.feature_misses += self.feature_misses.new_tensor(counts)

    def take(self, indices: Tensor, offsets: Tensor, blocks: Tensor | None, mode: int) -> Tensor:
        """The lines of the oldest prefetched batch, which is this one if there is none."""
        if not self.queue:
            self.prefetch(indices, offsets, blocks, mode)
        del self.queued_at[:1]
        return self.queue.pop(0)

    def flush(self) -> None:
        ids = self.state.view(-1)
        self.buffers.write_back(ids, torch.arange(len(ids), device=ids.device))

    def empty(self) -> None:
        self.state.fill_(-1)
        self.ranks.zero_()
