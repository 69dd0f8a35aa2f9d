"""Serving with MANAGED_CACHING tables. The cache holds copies, so the tables are always right."""

from typing import Any

import torch
from torch import Tensor

from fbgemm_gpu import _script_classes
from fbgemm_gpu._compat.cache_views import derived
from fbgemm_gpu._compat.inference.tables import QuantizedTables
from fbgemm_gpu._compat.options.embedding import EmbeddingLocation
from fbgemm_gpu._compat.saved_cache import drop_saved_cache
from fbgemm_gpu._core.errors import finite_number
from fbgemm_gpu._core.locks import ForkSafeLock
from fbgemm_gpu._storage.row_cache import TableCache, cache_options
from fbgemm_gpu._storage.unified import unified_options
from fbgemm_gpu.ops.tbe._bounds import UNCHECKED


def _identity(weights: Tensor) -> tuple[int, int]:
    """Changes when the tables are replaced, or written through a view."""
    return weights.data_ptr(), 0 if weights.is_inference() else weights._version


class ServingCache(TableCache):
    def __init__(self, module: Any) -> None:
        weights = module._own_weights()
        with torch.inference_mode(False):
            super().__init__(module, weights, module._features(), torch.uint8, skip_pruned=True)
        self.seen, self.lock = _identity(weights), ForkSafeLock()


def _classes() -> Any:
    if _script_classes.WHY_MISSING:
        # Scripting reads every attribute, and passes over only those that raise this.
        raise AttributeError(_script_classes.WHY_MISSING)
    return torch.classes.fbgemm


def _queued(module: Any) -> Any:
    queue = _classes().TensorQueue(module._no_counts(0).int())
    for lines in module._cache.queue if module._cache else ():
        queue.push(lines)
    return queue


def _counter(value: int) -> Any:
    counter = _classes().AtomicCounter()
    counter.set(value)
    return counter


class CachedServing(QuantizedTables):
    """A scripted, traced or compiled module reads its tables directly."""

    cache_load_factor: float
    _MISS_COUNTS = 4

    # The cache is made on first use. These are views or copies of what it holds.
    lxu_cache_state = derived(lambda m: m._made("state"))
    lxu_state = derived(lambda m: m._made("ranks"))
    lxu_cache_locations_list = derived(_queued)
    timestep_counter = derived(lambda m: _counter(m._cache.time if m._cache else 0))
    timestep_prefetch_size = derived(lambda m: _counter(len(m._cache.queue) if m._cache else 0))

    def _made(self, name: str) -> Tensor:
        is_ready = self._is_cached and self.weight_initialized and not self._own_weights().is_meta
        return getattr(self._fresh_cache(), name) if is_ready else self._no_counts(1)

    def _use_locations(self, locations: list[Any]) -> None:
        sizing = self.cache_algorithm, self.cache_load_factor, self.cache_sets, self.cache_assoc
        self._cache_options, self._cache = cache_options(locations, *sizing), None
        self._is_cached = self._cache_options is not None
        self._unified_options = unified_options(locations, self.uvm_host_mapped)
        heights = zip(self._tables.rows, locations, strict=True)
        cached = EmbeddingLocation.MANAGED_CACHING
        self.total_cache_hash_size = sum(rows for rows, at in heights if at == cached)

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__({"_is_cached": False, **state})

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in super().__getstate__().items() if name != "_cache"}

    def _prepare_to_load(self, stored: dict[str, Any], notes: dict[str, Any]) -> list[str]:
        drop_saved_cache(stored)
        return super()._prepare_to_load(stored, notes)

    def _fresh_cache(self) -> ServingCache:
        cache, identity = self._cache, _identity(self._own_weights())
        if cache is None or cache.seen[0] != identity[0] or cache.lock.was_abandoned:
            cache = self._cache = ServingCache(self)
        elif cache.seen != identity:
            cache.seen = identity
            self._drop_cached_rows()
        return cache

    def _drop_cached_rows(self) -> None:
        if self._cache is not None:
            with self._cache.lock:
                self._cache.empty()

    def _resize_cache(self, load_factor: float) -> None:
        if self._cache_options:
            share = finite_number(load_factor, "cache_load_factor", 0)
            self._cache_options = self._cache_options | {"load_factor": share, "sets": 0}
            self._cache = None

    @torch.jit.unused
    def _cached_prefetch(self, indices: Tensor, offsets: Tensor) -> None:
        module: Any = self
        if module._is_remapped_by_array or module._is_remapped_by_hash:
            indices, offsets = module._remapped(indices, offsets)
        cache = self._fresh_cache()
        with cache.lock:
            cache.prefetch(indices, offsets, None, module.bounds_check_mode_int)

    @torch.jit.unused
    def _cached_lookup(
        self, indices: Tensor, offsets: Tensor, factors: Tensor | None, bounds: int
    ) -> Tensor:
        module: Any = self
        is_eager = type(indices) is Tensor and not indices.is_meta and not torch.jit.is_tracing()
        if is_eager and not torch.compiler.is_compiling():
            cache = self._fresh_cache()
            with cache.lock:
                cache.take(indices, offsets, None, bounds)
                warning = self.bounds_check_warning
                ids, repaired = cache.stacking.ids_of(indices, offsets, None, bounds, warning)
                lines = cache.find(ids)
                if all(cache.options["is_cached"]) and not ((lines < 0) & (ids >= 0)).any():
                    hits = cache.lines, cache.layout, lines
                    return module._lookup(*hits, repaired, factors, UNCHECKED)
        return module._lookup(self._own_weights(), self._layout, indices, offsets, factors, bounds)
