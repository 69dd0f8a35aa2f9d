"""Serving with MANAGED_CACHING tables."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from fbgemm_gpu import _script_classes
from fbgemm_gpu._compat.cache_views import cache_options, derived
from fbgemm_gpu._compat.inference.tables import QuantizedTables
from fbgemm_gpu._compat.options import EmbeddingLocation
from fbgemm_gpu._compat.placement import unified_options
from fbgemm_gpu._compat.saved_cache import drop_saved_cache
from fbgemm_gpu._core.errors import finite_number
from fbgemm_gpu._core.optimizer import has_values
from fbgemm_gpu._core.rows import Batch, Held, InPlace, Rows
from fbgemm_gpu._storage.row_cache import RowCache
from fbgemm_gpu.ops._atomic import EXCLUSIVE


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
    _IS_SERVED = True
    _PARTS: tuple[str, ...] = ("_cache",)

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

    def _prepare_to_load(self, stored: dict[str, Any], notes: dict[str, Any]) -> list[str]:
        drop_saved_cache(stored)
        return super()._prepare_to_load(stored, notes)

    def _restore_derived(self, was_meta: bool) -> None:
        super()._restore_derived(was_meta)
        self._cache = None

    def _fresh_cache(self) -> RowCache:
        if cache := self._cache:
            return cache
        with EXCLUSIVE:
            held = Held(self, weights="weights_host" if self._is_on_host else "weights_dev")
            return self._cache_before(InPlace(held, self._layout))

    def _past_cache(self, write: Callable[[], None]) -> None:
        self._fresh_cache().empty(write) if self._is_cached else write()

    def _resize_cache(self, load_factor: float) -> None:
        if self._cache_options:
            share = finite_number(load_factor, "cache_load_factor", 0)
            self._cache_options = self._cache_options | {"load_factor": share, "sets": 0}
            self._cache = None

    @torch.jit.unused
    def _cached_prefetch(self, indices: Tensor, offsets: Tensor) -> None:
        module: Any = self
        if module._is_remapped:
            indices, offsets = module._remapped(indices, offsets)
        batch = Batch(indices, offsets, None, module.pooling_mode, module.bounds_check_mode_int)
        self._fresh_cache().prefetch(batch)

    @torch.jit.unused
    def _cached_lookup(
        self, indices: Tensor, offsets: Tensor, factors: Tensor | None, bounds: int
    ) -> Tensor:
        module: Any = self

        def look_up(rows: Rows, batch: Batch) -> Tensor:
            if rows.through is None:
                return module._lookup(rows.weights, rows.layout, *batch[:3], batch.bounds)
            output = self.bounds_check_warning, True, module._width, module._lookup_dtype
            return module._converted(rows.through("_tbe_lookup", *rows[:2], *batch[:5], *output))

        modes = module.pooling_mode, bounds
        batch = Batch(indices, offsets, factors, *modes, warning=self.bounds_check_warning)
        if has_values(indices) and not torch.jit.is_tracing():
            return self._fresh_cache().read(batch, look_up)
        return look_up(Rows(self._own_weights(), self._layout), batch)
