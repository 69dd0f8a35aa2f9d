"""What the training module does about its cache, outside of a step."""

from typing import Any

import torch
from torch import Tensor

from fbgemm_gpu._compat.cache_views import derived
from fbgemm_gpu._compat.options.cache import DEFAULT_ASSOC, MultiPassPrefetchConfig
from fbgemm_gpu._compat.options.embedding import PoolingMode
from fbgemm_gpu._compat.options.formats import SparseType
from fbgemm_gpu._compat.saved_cache import absorb_saved_cache
from fbgemm_gpu._compat.trainable import widened
from fbgemm_gpu._compat.training.fused_step import FusedStep
from fbgemm_gpu._compat.variable_batch import BatchSizes
from fbgemm_gpu._core.errors import ensure, member_of, whole_number
from fbgemm_gpu._storage.cached_rows import TrainingCache
from fbgemm_gpu._storage.row_cache import cache_options
from fbgemm_gpu.ops._gpu_runtime import in_stream
from fbgemm_gpu.ops.tbe._optimizers import STATE_NAMES

# Plain attributes: a state dict is flushed first, so it needs no copy of the cache.
_VIEWS = {
    "lxu_cache_state": "state",
    "lxu_cache_weights": "lines",
    "lxu_cache_locking_counter": "locks",
    "lxu_cache_locations_list": "queue",
    "timesteps_prefetched": "queued_at",
    "total_cache_hash_size": "size",
}
_BUFFERS = ("dev", "host", "uvm", "offsets", "placements")


class Caching(FusedStep):
    prefetch_pipeline: bool
    multipass_prefetch_config: MultiPassPrefetchConfig | None = None

    # Names that FBGEMM's module has, for code that reads them.
    timestep = derived(lambda m: 1 + (m.step if m._cache is None else m._cache.time))
    lock_cache_line = derived(lambda m: bool(m._cache_options and m.prefetch_pipeline))
    iter_cpu = derived(lambda m: m.iter.cpu())
    stochastic_rounding = derived(lambda m: m.optimizer_args.stochastic_rounding)
    use_rowwise_bias_correction = derived(lambda m: m._extra.use_rowwise_bias_correction)
    use_writeback_bwd_prehook = derived(lambda m: m._extra.use_writeback_bwd_prehook)
    is_nobag = derived(lambda m: m.pooling_mode == PoolingMode.NONE)
    mixed_D = derived(lambda m: len(set(m.dims)) > 1)
    enable_raw_embedding_streaming = use_mtia = False

    def _set_up_cache(
        self,
        locations: list[Any],
        sizing: tuple[Any, float, int],
        precision: SparseType | None,
        multipass: MultiPassPrefetchConfig | None,
    ) -> None:
        """`sizing` is the algorithm, the load factor and the sets."""
        options = cache_options(locations, *sizing, DEFAULT_ASSOC, locks=self.prefetch_pipeline)
        if options is None:
            return self._stand_in_for_absent_states()
        ensure(self._weights_type != torch.uint8, "INT8 tables cannot be MANAGED_CACHING")
        ensure(
            not (self.prefetch_pipeline and options["is_lfu"]),
            "prefetch_pipeline needs a cache_algorithm of LRU",
        )
        options["dtype"] = None
        if precision is not None:
            kind = member_of(SparseType, precision, "cache_precision")
            ensure(
                kind.name in ("FP32", "FP16", "BF16", "NFP8"),
                f"cache_precision must be FP32, FP16, BF16 or NFP8, not {kind.name}",
            )
            options["dtype"] = kind.as_dtype()
        if multipass:
            ensure(
                self.prefetch_pipeline and not any(self.record_cache_metrics),
                "multipass_prefetch_config needs prefetch_pipeline, and no record_cache_metrics",
            )
            options["passes"] = [
                whole_number(value, f"multipass_prefetch_config.{name}", 1)
                for name, value in multipass._asdict().items()
            ]
        self._cache_options = options
        self._restore_derived(was_meta=False)

    def _stand_in_for_absent_states(self) -> None:
        """Callers read `momentum1_dev` and its kin whatever the optimizer."""
        absent = [name for name in STATE_NAMES if name not in self._flat_names]
        names = [f"{name}_{buffer}" for name in absent for buffer in _BUFFERS]
        vars(self).update(dict.fromkeys(names, self._no_counts(1)))

    def _restore_derived(self, was_meta: bool) -> None:
        super()._restore_derived(was_meta)
        self._stand_in_for_absent_states()
        if self._cache_options and not self._own_weights().is_meta:
            self._cache = TrainingCache(self)
            vars(self).update({name: getattr(self._cache, own) for name, own in _VIEWS.items()})

    def prefetch(
        self,
        indices: Tensor,
        offsets: Tensor,
        forward_stream: torch.cuda.Stream | None = None,
        batch_size_per_feature_per_rank: BatchSizes | None = None,
    ) -> None:
        """Fills the cache, if there is one, for a coming batch."""
        if self._cache is not None:
            blocks = self._blocks(batch_size_per_feature_per_rank, offsets, None, None)[0]
            batch = widened(indices), widened(offsets), blocks
            # A backward pass may still be writing the rows that this moves.
            with in_stream(forward_stream, indices.device):
                self._cache.prefetch(*batch, self.bounds_check_mode_int)

    def flush(self) -> None:
        """Writes cached rows to their tables, and leaves them cached."""
        if self._cache is not None:
            self._cache.flush()

    def _evict_all(self) -> None:
        self.flush()
        self.reset_cache_states()

    def _average(self, step: Tensor, schedule: Tensor, has_ensemble: bool) -> None:
        self._evict_all()
        super()._average(step, schedule, has_ensemble)

    def init_embedding_weights_uniform(self, min_val: float, max_val: float) -> None:
        self.reset_cache_states()
        super().init_embedding_weights_uniform(min_val, max_val)

    def reset_embedding_weight_momentum(
        self,
        pruned_indices: Tensor,
        pruned_indices_offsets: Tensor,
        logical_table_ids: Tensor,
        buffer_ids: Tensor,
    ) -> None:
        self._evict_all()
        pruned = pruned_indices, pruned_indices_offsets, logical_table_ids, buffer_ids
        super().reset_embedding_weight_momentum(*pruned)

    def _apply(self, fn: Any, recurse: bool = True) -> Any:
        self.flush()
        return super()._apply(fn, recurse)

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        self.flush()
        super()._save_to_state_dict(destination, prefix, keep_vars)

    def _prepare_to_load(self, stored: dict[str, Any], notes: dict[str, Any]) -> list[str]:
        self.flush()  # the checkpoint may lack the weights
        problems = absorb_saved_cache(stored, self._tables) or super()._prepare_to_load(
            stored, notes
        )
        if "lxu_cache_weights" in stored:
            stored["lxu_cache_weights"] = self._buffers["lxu_cache_weights"]
        return problems

    def __getstate__(self) -> dict[str, Any]:
        self.flush()
        dropped = {"_cache", *_VIEWS} if self._cache is not None else ()
        return {name: v for name, v in super().__getstate__().items() if name not in dropped}
