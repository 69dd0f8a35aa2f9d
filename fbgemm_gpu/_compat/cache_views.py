"""What FBGEMM's modules show of their cache. Where no table is cached, every count stays zero."""

import logging
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from fbgemm_gpu._compat.options import MAX_PREFETCH_DEPTH, EmbeddingLocation, RecordCacheMetrics
from fbgemm_gpu._compat.options.cache import DEFAULT_ASSOC, CacheAlgorithm, UVMCacheStatsIndex
from fbgemm_gpu._core.errors import ensure, finite_number, member_of, whole_number
from fbgemm_gpu._core.rows import InPlace
from fbgemm_gpu._core.tables import Tables
from fbgemm_gpu._storage.row_cache import RowCache


class derived:
    """A property that TorchScript leaves alone, and that an instance's own attribute hides."""

    def __init__(self, value_of: Callable[[Any], Any]) -> None:
        self._value_of = value_of

    def __get__(self, module: Any, owner: type | None = None) -> Any:
        return None if module is None else self._value_of(module)


def of_cache(name: str, otherwise: Callable[[Any], Any]) -> derived:
    return derived(lambda m: otherwise(m) if m._cache is None else getattr(m._cache, name))


def cache_options(
    locations: list[Any], algorithm: Any, load_factor: float, sets: int, ways: int
) -> dict[str, Any] | None:
    """In plain types, for pickles. None if no table is cached."""
    is_cached = [location == EmbeddingLocation.MANAGED_CACHING for location in locations]
    if not any(is_cached):
        return None
    ensure(ways in (1, 32, 64), f"cache_assoc must be 1, 32 or 64, not {ways}")
    return {
        "is_cached": is_cached,
        "is_lfu": member_of(CacheAlgorithm, algorithm, "cache_algorithm") == CacheAlgorithm.LFU,
        "load_factor": finite_number(load_factor, "cache_load_factor", 0),
        "sets": whole_number(max(sets, 0), "cache_sets", 0),
        "ways": ways,
    }


class CacheViews:
    current_device: torch.device
    feature_table_map: list[int]
    cache_algorithm: CacheAlgorithm
    cache_reserved_memory: float
    uvm_host_mapped: bool
    _tables: Tables
    _cache_options: Any
    _cache: Any = None  # a RowCache
    _IS_SERVED = False

    cache_assoc, cache_sets, enforce_hbm = DEFAULT_ASSOC, 0, False
    max_prefetch_depth, uvm_cache_stats_size = MAX_PREFETCH_DEPTH, len(UVMCacheStatsIndex)

    lxu_cache_state = of_cache("state", lambda m: m._no_counts(1))
    lxu_state = of_cache("ranks", lambda m: m._no_counts(1))
    cache_hash_size_cumsum = of_cache("feature_first_ids", lambda m: m._no_counts(1))
    cache_index_table_map = of_cache("feature_of_ids", lambda m: m._no_counts(1))
    total_cache_hash_size = of_cache("size", lambda m: 0)
    max_D_cache = of_cache("width", lambda m: 0)
    cache_miss_counter = of_cache("miss_counts", lambda m: m._no_counts(4 if m._IS_SERVED else 2))
    uvm_cache_stats = of_cache("stats", lambda m: m._no_counts(m.uvm_cache_stats_size))
    local_uvm_cache_stats = of_cache("latest_stats", lambda m: m.uvm_cache_stats.int())

    def _choose_counts(self, metrics: RecordCacheMetrics | None, gathers: bool | None) -> None:
        self.record_cache_metrics = metrics or RecordCacheMetrics(False, False)
        self.gather_uvm_cache_stats = bool(gathers)

    def _cache_before(self, source: InPlace) -> RowCache:
        """The module's cache, which is made anew only if it does not fit these rows."""
        weights, cache = source.rows().weights, self._cache
        if cache is None or (cache.lines.device, cache.lines.dtype) != (
            weights.device,
            weights.dtype,
        ):
            # The old one goes first, as the new one is sized by the memory that is free.
            vars(self).pop("lxu_cache_weights", None)
            self._cache = cache = None
            options = self._cache_options | {
                "metrics": self.record_cache_metrics,
                "gathers_stats": self.gather_uvm_cache_stats,
                "reserved_bytes": self.cache_reserved_memory,
            }
            self._cache = cache = RowCache(source, self._tables, options, self._IS_SERVED)
        cache.source = source
        return cache

    def _no_counts(self, size: int) -> Tensor:
        return torch.zeros(size, dtype=torch.int64, device=self.current_device)

    def _cache_descriptions(self, dtype: torch.dtype) -> dict[str, Tensor]:
        by_feature = self.record_cache_metrics.record_tablewise_cache_miss
        counts = len(self.feature_table_map) if by_feature else 0
        return {
            "table_wise_cache_miss": torch.zeros(counts, dtype=torch.int64, device="cpu"),
            "lxu_cache_weights": torch.empty(0, 0, dtype=dtype, device="cpu"),
        }

    def get_cache_miss_counter(self) -> Tensor:
        """The prefetches that missed, and the distinct rows that they missed.

        The inference module adds the distinct rows asked for, and all rows asked for.
        """
        return self.cache_miss_counter

    def get_table_wise_cache_miss(self) -> Tensor:
        """The distinct rows that each feature missed."""
        if self._cache is not None:
            return self._cache.feature_misses
        return self._no_counts(len(self.feature_table_map))

    def get_uvm_cache_stats(self, use_local_cache: bool = False) -> Tensor:
        """The counts that `UVMCacheStatsIndex` names."""
        ensure(self.gather_uvm_cache_stats, "cache statistics need gather_uvm_cache_stats=True")
        return self.local_uvm_cache_stats if use_local_cache else self.uvm_cache_stats

    def print_uvm_cache_stats(self, use_local_cache: bool = False) -> None:
        counts = self.get_uvm_cache_stats(use_local_cache).tolist()
        logging.getLogger("fbgemm_gpu").info({i.name: counts[i] for i in UVMCacheStatsIndex})

    def reset_uvm_cache_stats(self) -> None:
        """Zeroes the statistics."""
        self.uvm_cache_stats.zero_()
        self.local_uvm_cache_stats.zero_()

    def reset_cache_states(self) -> None:
        """Empties the cache."""
        if self._cache is not None:
            self._cache.empty()
