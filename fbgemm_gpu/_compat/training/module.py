"""Embedding tables that are trained by an optimizer fused into the backward pass."""

import os
import uuid
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from fbgemm_gpu._compat import observers as _observers
from fbgemm_gpu._compat import optimizers as _optimizers
from fbgemm_gpu._compat import options as c
from fbgemm_gpu._compat.monitors import TBEStatsReporterConfig
from fbgemm_gpu._compat.multiplexers import TBEInputMultiplexerConfig
from fbgemm_gpu._compat.options.cache import CacheAlgorithm, MultiPassPrefetchConfig
from fbgemm_gpu._compat.options.formats import SparseType
from fbgemm_gpu._compat.options.optimizer_types import EmbOptimType
from fbgemm_gpu._compat.training.caching import Caching
from fbgemm_gpu._compat.training.fused_step import schedule_of
from fbgemm_gpu._core import tables as _tables
from fbgemm_gpu._core.errors import (
    ensure,
    finite_number,
    member_of,
    warn_of_no_effect,
    whole_number,
)
from fbgemm_gpu._pickling import published_in
from fbgemm_gpu._storage.unified import relocated, unified_options
from fbgemm_gpu.ops.tbe._optimizers import Rule

_PRECISIONS = (*_tables.FLOAT_OUTPUTS, SparseType.NFP8, SparseType.INT8)


@dataclass
class RESParams:
    """The options of raw embedding streaming, which needs a service that only Meta has."""

    res_server_port: int = 0
    res_store_shards: int = 1
    table_names: list[str] = field(default_factory=list)
    table_offsets: list[int] = field(default_factory=list)
    table_sizes: list[int] = field(default_factory=list)


def _placement(
    specs: list[Any], device: Any, optimizer: EmbOptimType
) -> tuple[c.EmbeddingLocation, torch.device]:
    kinds = {member_of(c.ComputeDevice, spec[3], "a table's compute device") for spec in specs}
    ensure(len(kinds) == 1, "all tables of a module need the same ComputeDevice")
    if c.ComputeDevice.MTIA in kinds:
        raise NotImplementedError("ComputeDevice.MTIA is not available: use CPU or CUDA")
    on_cpu, locations = c.ComputeDevice.CPU in kinds, [spec[2] for spec in specs]
    device = _tables.device_of(device, on_cpu)
    ensure(
        device.type == "meta" or (device.type == "cpu") == on_cpu,
        f"device is {device}, but the tables ask for ComputeDevice.{min(kinds).name}",
    )
    if optimizer != EmbOptimType.NONE:
        return _tables.common_location(locations, on_cpu), device
    # The parameter that takes a sparse gradient is `weights_dev` on every device.
    locations = [
        c.EmbeddingLocation.DEVICE if at == c.EmbeddingLocation.HOST else at for at in locations
    ]
    location = _tables.common_location(locations, on_cpu=False)
    ensure(location == c.EmbeddingLocation.DEVICE, "optimizer NONE needs HOST or DEVICE tables")
    return location, device


def _bounds_check_mode(given: c.BoundsCheckMode) -> c.BoundsCheckMode:
    name = "FBGEMM_TBE_BOUNDS_CHECK_MODE"
    if text := os.environ.get(name, "").strip():
        return member_of(c.BoundsCheckMode, int(text) if text.isdigit() else text, name)
    return member_of(c.BoundsCheckMode, given, "bounds_check_mode")


class SplitTableBatchedEmbeddingBagsCodegen(Caching):
    """Many embedding tables, looked up in one call and updated during the backward pass.

    The tables start as zeros. The manual's page on training describes every option.

    Args:
        embedding_specs: each table's (rows, dimension, location, compute device).
        feature_table_map: each feature's table; by default one feature for each.
        weights_precision: FP32, FP16, BF16 or NFP8. INT8 tables can only be read.
        output_dtype: FP32, FP16 or BF16.
        optimizer: the fused optimizer, or NONE for a sparse gradient on `weights_dev`.
        bounds_check_mode: whether a bad index or offset raises or is repaired.
        preallocated_host_buffers: memory to use as it is, by name: "weights", "momentum1", …
        gradient_accumulation_steps: how many backward passes are summed into one update.
    """

    def __init__(
        self,
        embedding_specs: list[tuple[int, int, c.EmbeddingLocation, c.ComputeDevice]],
        feature_table_map: list[int] | None = None,
        cache_algorithm: CacheAlgorithm = CacheAlgorithm.LRU,
        cache_load_factor: float = 0.2,
        cache_sets: int = 0,
        cache_reserved_memory: float = 0.0,
        cache_precision: SparseType | None = None,
        weights_precision: SparseType = SparseType.FP32,
        output_dtype: SparseType = SparseType.FP32,
        enforce_hbm: bool = False,
        optimizer: EmbOptimType = EmbOptimType.EXACT_SGD,
        record_cache_metrics: c.RecordCacheMetrics | None = None,
        gather_uvm_cache_stats: bool | None = False,
        stochastic_rounding: bool = True,
        gradient_clipping: bool = False,
        max_gradient: float = 1.0,
        max_norm: float = 0.0,
        learning_rate: float = 0.01,
        eps: float = 1.0e-8,
        momentum: float = 0.9,
        weight_decay: float = 0.0,
        weight_decay_mode: c.WeightDecayMode = c.WeightDecayMode.NONE,
        eta: float = 0.001,
        beta1: float = 0.9,
        beta2: float = 0.999,
        ensemble_mode: c.EnsembleModeDefinition | None = None,
        emainplace_mode: c.EmainplaceModeDefinition | None = None,
        counter_based_regularization: c.CounterBasedRegularizationDefinition | None = None,
        cowclip_regularization: c.CowClipDefinition | None = None,
        pooling_mode: c.PoolingMode = c.PoolingMode.SUM,
        device: str | int | torch.device | None = None,
        bounds_check_mode: c.BoundsCheckMode = c.BoundsCheckMode.WARNING,
        uvm_non_rowwise_momentum: bool = False,
        use_experimental_tbe: bool = False,
        prefetch_pipeline: bool = False,
        stats_reporter_config: TBEStatsReporterConfig | None = None,
        table_names: list[str] | None = None,
        optimizer_state_dtypes: dict[str, SparseType] | None = None,
        multipass_prefetch_config: MultiPassPrefetchConfig | None = None,
        global_weight_decay: c.GlobalWeightDecayDefinition | None = None,
        uvm_host_mapped: bool = False,
        extra_optimizer_config: c.UserEnabledConfigDefinition | None = None,
        tbe_input_multiplexer_config: TBEInputMultiplexerConfig | None = None,
        embedding_table_index_type: torch.dtype = torch.int64,
        embedding_table_offset_type: torch.dtype = torch.int64,
        embedding_shard_info: list[tuple[int, int, int, int]] | None = None,
        enable_raw_embedding_streaming: bool = False,
        res_params: RESParams | None = None,
        is_qr_tbe: bool = False,
        preallocated_host_buffers: dict[str, Tensor] | None = None,
        *,
        gradient_accumulation_steps: int = 1,
    ) -> None:
        if enable_raw_embedding_streaming:
            raise NotImplementedError(
                "enable_raw_embedding_streaming needs a service that only Meta has"
            )
        _tables.check_fields(embedding_specs, "rows", "dimension", "location", "compute device")
        pooling_mode = member_of(c.PoolingMode, pooling_mode, "pooling_mode")
        optimizer = member_of(EmbOptimType, optimizer, "optimizer")
        precision = member_of(SparseType, weights_precision, "weights_precision")
        ensure(
            precision in _PRECISIONS,
            f"weights_precision must be FP32, FP16, BF16, NFP8 or INT8, not {precision.name}",
        )
        tables = _tables.Tables.checked(embedding_specs, feature_table_map, pooling_mode)
        location, device = _placement(embedding_specs, device, optimizer)
        bounds = _bounds_check_mode(bounds_check_mode)
        super().__init__(tables, pooling_mode, precision, output_dtype, bounds, device)
        self.embedding_specs, self.table_names = relocated(embedding_specs, 2), table_names
        self.uuid = str(uuid.uuid4())
        self.use_cpu = embedding_specs[0][3] == c.ComputeDevice.CPU
        self.optimizer, self._location, self.is_qr_tbe = optimizer, location, is_qr_tbe
        self.int8_emb_row_dim_offset = c.INT8_EMB_ROW_DIM_OFFSET
        self.embedding_table_index_type = embedding_table_index_type
        self.embedding_table_offset_type = embedding_table_offset_type
        for name in ("embedding_table_index_type", "embedding_table_offset_type"):
            dtype = getattr(self, name)
            ensure(
                dtype in (torch.int32, torch.int64),
                f"{name} must be torch.int32 or torch.int64, not {dtype}",
            )

        mode = member_of(c.WeightDecayMode, weight_decay_mode, "weight_decay_mode")
        regularization = _optimizers.Regularization(
            mode, counter_based_regularization, cowclip_regularization, global_weight_decay
        )
        self._extra = extra_optimizer_config or c.UserEnabledConfigDefinition()
        args = _optimizers.OptimizerArgs(
            stochastic_rounding,
            gradient_clipping,
            max_gradient,
            max_norm,
            eps,
            beta1,
            beta2,
            weight_decay=weight_decay,
            eta=eta,
            momentum=momentum,
            total_hash_size=self.total_hash_size,
            use_rowwise_bias_correction=self._extra.use_rowwise_bias_correction,
            **regularization.fields(),
        )
        self._set_up_optimizer(args, regularization, learning_rate)
        self._set_up_schedules(ensemble_mode, emainplace_mode, gradient_accumulation_steps)

        info = _observers.table_info(tables, table_names, embedding_shard_info, self.uuid)
        multiplexing = tbe_input_multiplexer_config
        self.tbe_input_multiplexer = (
            multiplexing.create_tbe_input_multiplexer(info) if multiplexing else None
        )
        self.stats_reporter = (
            stats_reporter_config.create_reporter() if stats_reporter_config else None
        )
        self.step = 0
        self._take_tokens()

        self._record_nothing(record_cache_metrics, gather_uvm_cache_stats)
        self.prefetch_pipeline = prefetch_pipeline
        self.timesteps_prefetched: list[int] = []
        self.lxu_cache_locations_list: list[Tensor] = []
        self.lxu_cache_locations = torch.empty(0, dtype=torch.int32, device=self.current_device)
        self.lxu_cache_locking_counter = self.lxu_cache_locations.new_empty(0, 0)
        self.cache_algorithm, self.uvm_host_mapped = cache_algorithm, uvm_host_mapped
        self.multipass_prefetch_config = multipass_prefetch_config
        self.cache_reserved_memory = cache_reserved_memory
        locations = [spec[2] for spec in embedding_specs]
        self._unified_options = unified_options(locations, uvm_host_mapped)
        if uvm_non_rowwise_momentum and not self.use_cpu:
            managed = [c.EmbeddingLocation.MANAGED] * len(locations)
            self._state_options = unified_options(managed, uvm_host_mapped)
        dtypes = _optimizers.state_dtypes(optimizer, self._optimizer, optimizer_state_dtypes)
        self._allocate({"weights": precision.as_dtype(), **dtypes}, preallocated_host_buffers or {})
        sizing = cache_algorithm, cache_load_factor, cache_sets
        self._set_up_cache(locations, sizing, cache_precision, multipass_prefetch_config)

    def _set_up_optimizer(
        self,
        args: _optimizers.OptimizerArgs,
        regularization: _optimizers.Regularization,
        rate: float,
    ) -> None:
        kind = self.optimizer
        self._optimizer = _optimizers.optimizer_for(kind, args)
        self._start_iter = (
            regularization.global_decay.start_iter if regularization.global_decay else 0
        )
        self.optimizer_args = args
        _optimizers.warn_of_unread_options(kind, self._optimizer, args)
        rate = finite_number(rate, "learning_rate")
        self.learning_rate_tensor = torch.tensor(rate, dtype=torch.float32, device="cpu")
        counter = regularization.counter if self._optimizer.rule == Rule.COUNTER else None
        self._max_counter_period = counter.max_counter_update_freq if counter else 0
        self._decays_globally = regularization.mode == c.WeightDecayMode.DECOUPLE_GLOBAL
        self._reads_step = (
            "beta1" in self._optimizer.options or "prev_iter" in self._optimizer.states
        )
        if kind == EmbOptimType.NONE:
            ensure(
                len(set(self.dims)) == 1,
                f"optimizer NONE needs tables of one dimension, not {self.dims}",
            )
            ensure(
                self.weights_precision in _tables.FLOAT_OUTPUTS,
                "optimizer NONE needs a weights_precision of FP32, FP16 or BF16, "
                f"not {self.weights_precision.name}",
            )
        if self._extra.use_writeback_bwd_prehook:
            ensure(
                kind == EmbOptimType.EXACT_SGD,
                f"use_writeback_bwd_prehook needs EXACT_SGD, not {kind.name}",
            )
        elif self._extra.writeback_first_feature_only:
            warn_of_no_effect("writeback_first_feature_only", "without use_writeback_bwd_prehook")

    def _set_up_schedules(self, ensemble: Any, in_place: Any, accumulated: int) -> None:
        kind = self.optimizer
        has_ensemble = kind == EmbOptimType.ENSEMBLE_ROWWISE_ADAGRAD
        has_halves = kind == EmbOptimType.EMAINPLACE_ROWWISE_ADAGRAD
        ensemble_schedule = schedule_of(ensemble or c.EnsembleModeDefinition(), "ensemble_mode")
        own_schedule = schedule_of(in_place or c.EmainplaceModeDefinition(), "emainplace_mode")
        self._schedule = ensemble_schedule if has_ensemble else own_schedule
        if ensemble and not has_ensemble:
            warn_of_no_effect("ensemble_mode", f"with optimizer {kind.name}")
        if in_place and not has_halves:
            warn_of_no_effect("emainplace_mode", f"with optimizer {kind.name}")
        ensure(
            not has_halves or all(dim % 2 == 0 for dim in self.dims),
            f"{kind.name} needs even dimensions, not {self.dims}",
        )
        self._has_schedule = has_ensemble or has_halves or self._max_counter_period > 0
        ensure(
            not self._has_schedule or self.weights_precision != SparseType.INT8,
            f"{kind.name} cannot work on a weights_precision of INT8",
        )
        self.gradient_accumulation_steps = whole_number(
            accumulated, "gradient_accumulation_steps", 1
        )
        ensure(
            accumulated == 1 or kind != EmbOptimType.NONE,
            "gradient_accumulation_steps needs a fused optimizer, not NONE",
        )
        self._passes = []
        self._is_accumulating = False


published_in("fbgemm_gpu.tbe.training", RESParams, SplitTableBatchedEmbeddingBagsCodegen)
