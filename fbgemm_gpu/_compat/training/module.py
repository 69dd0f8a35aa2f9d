"""Embedding tables that are trained by an optimizer fused into the backward pass."""

import sys
import uuid
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from fbgemm_gpu._compat import observers, optimizers, placement
from fbgemm_gpu._compat import options as c
from fbgemm_gpu._compat.cache_views import CacheViews, derived, of_cache
from fbgemm_gpu._compat.controls import OptimizerControls
from fbgemm_gpu._compat.monitors import TBEStatsReporterConfig
from fbgemm_gpu._compat.multiplexers import TBEInputMultiplexerConfig
from fbgemm_gpu._compat.options.cache import CacheAlgorithm, MultiPassPrefetchConfig
from fbgemm_gpu._compat.options.formats import SparseType
from fbgemm_gpu._compat.options.optimizer_types import EmbOptimType
from fbgemm_gpu._compat.training import checkpoints, options
from fbgemm_gpu._compat.training.buffers import MEMORIES, FlatBuffers, keeping_type
from fbgemm_gpu._compat.training.options import RESParams
from fbgemm_gpu._compat.training.programs import SavedPrograms
from fbgemm_gpu._compat.variable_batch import BatchSizes, VBEMetadata, generate_vbe_metadata
from fbgemm_gpu._compat.writeback import only_first_gradients
from fbgemm_gpu._core.accumulation import Accumulator, Passes, packed
from fbgemm_gpu._core.compiled import Compiled
from fbgemm_gpu._core.errors import UsageError, ensure, member_of, whole_number
from fbgemm_gpu._core.module import StateDict
from fbgemm_gpu._core.optimizer import RowOptimizer, new_rounding
from fbgemm_gpu._core.rows import Held, InPlace
from fbgemm_gpu._core.saved import is_being_saved
from fbgemm_gpu._core.step import Step, sparse_gradient, widened
from fbgemm_gpu._core.tables import Tables
from fbgemm_gpu._pickling import published_in
from fbgemm_gpu._storage import unified
from fbgemm_gpu.kernels import mirrors
from fbgemm_gpu.ops._atomic import at_once
from fbgemm_gpu.ops._gpu_runtime import in_stream
from fbgemm_gpu.ops.tbe._layout import of_fixed_shape
from fbgemm_gpu.ops.tbe._optimizers import EQUAL, STATE_NAMES, Rule
from fbgemm_gpu.ops.tbe.reset import pruned_rows

ops = torch.ops.fbgemm

# Assigning one of these remakes the step.
_OPTIONS = (
    *("bounds_check_mode_int", "output_dtype", "pooling_mode", "gradient_accumulation_steps"),
    *("learning_rate_tensor", "stats_reporter", "tbe_input_multiplexer", "_frozen"),
)


class SplitTableBatchedEmbeddingBagsCodegen(OptimizerControls, CacheViews, SavedPrograms):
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
        frozen_tables: the tables that are not trained, by number or by name.
    """

    iter: Tensor
    max_counter: Tensor
    skipped_rows: Tensor
    placeholder_autograd_tensor: nn.Parameter
    rows_per_table: Tensor

    # Names that FBGEMM's module has, for code that reads them.
    timestep = derived(lambda m: 1 + (m.step if m._cache is None else m._cache.time))
    timesteps_prefetched = of_cache("queued_at", lambda m: [])
    lxu_cache_locations_list = of_cache("queue", lambda m: [])
    lxu_cache_locations = of_cache("latest_lines", lambda m: m._no_counts(0).int())
    lxu_cache_locking_counter = derived(lambda m: m._no_counts(0).int().view(0, 0))
    iter_cpu = derived(lambda m: m.iter.cpu())
    stochastic_rounding = derived(lambda m: m.optimizer_args.stochastic_rounding)
    use_rowwise_bias_correction = derived(lambda m: m._extra.use_rowwise_bias_correction)
    use_writeback_bwd_prehook = derived(lambda m: m._extra.use_writeback_bwd_prehook)
    is_nobag = derived(lambda m: m.pooling_mode == c.PoolingMode.NONE)
    mixed_D = derived(lambda m: len(set(m.dims)) > 1)
    enable_raw_embedding_streaming = use_mtia = lock_cache_line = False
    accumulated_gradients = derived(lambda m: packed(m._accumulator.pending))

    __jit_unused_properties__ = ("optimizer_args", "step", "frozen_tables")
    _PARTS = (
        "_step",
        "_compiled",
        "_observers",
        "_accumulator",
        "_cache",
        "_optimizer",
        "lxu_cache_weights",
    )
    __jit_ignored_attributes__ = (
        *SavedPrograms.__jit_ignored_attributes__,
        *("_compiled", "_observers", "_accumulator", "_cache", "_optimizer"),
        *("split_optimizer_states", "get_optimizer_state", "get_optimizer_buffer", "get_states"),
        *("get_learning_rate", "set_learning_rate", "set_optimizer_step", "flush"),
        *("get_prefetch_passes", "get_table_name_for_logging"),
    )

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
        bounds_check_mode: c.BoundsCheckMode = c.BoundsCheckMode.FATAL,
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
        frozen_tables: Iterable[int | str] = (),
        initial_accumulator_value: float = 0.0,
        nesterov: bool = False,
        ema_beta: float = 0.99,
        ar_alpha: float = 0.0,
        min_shrinkage: float = 0.1,
        ftrl_learning_rate_power: float = -0.5,
        ftrl_beta: float = 0.0,
        ftrl_l1_reg: float = 0.0,
        ftrl_l2_reg: float = 0.0,
    ) -> None:
        if enable_raw_embedding_streaming:
            raise NotImplementedError(
                "enable_raw_embedding_streaming needs a service that only Meta has"
            )
        placement.check_fields(embedding_specs, "rows", "dimension", "location", "compute device")
        pooling_mode = member_of(c.PoolingMode, pooling_mode, "pooling_mode")
        optimizer = member_of(EmbOptimType, optimizer, "optimizer")
        precision = options.checked_precision(weights_precision, optimizer)
        tables = Tables.checked(embedding_specs, feature_table_map, pooling_mode)
        location, device = options.placement(embedding_specs, device, optimizer)
        bounds = placement.bounds_mode(bounds_check_mode)
        super().__init__(tables, pooling_mode, precision, output_dtype, bounds, device)
        self.embedding_specs = placement.relocated(embedding_specs, 2)
        self.table_names, self.uuid = table_names, str(uuid.uuid4())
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
        regularization = optimizers.Regularization(
            mode, counter_based_regularization, cowclip_regularization, global_weight_decay
        )
        self._extra = options.checked_extra(extra_optimizer_config, optimizer)
        args = optimizers.OptimizerArgs(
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
            initial_accumulator_value=initial_accumulator_value,
            nesterov=nesterov,
            ema_beta=ema_beta,
            ar_alpha=ar_alpha,
            min_shrinkage=min_shrinkage,
            ftrl_learning_rate_power=ftrl_learning_rate_power,
            ftrl_beta=ftrl_beta,
            ftrl_l1_reg=ftrl_l1_reg,
            ftrl_l2_reg=ftrl_l2_reg,
            **regularization.fields(),
        )
        self._optimizer = optimizers.optimizer_for(optimizer, args)
        optimizers.warn_of_unread_options(optimizer, self._optimizer, args)
        self._decays_globally = mode == c.WeightDecayMode.DECOUPLE_GLOBAL
        self._start_iter = global_weight_decay.start_iter if global_weight_decay else 0
        self._choose_numbers(args, learning_rate)
        counter = regularization.counter if self._optimizer.rule == Rule.COUNTER else None
        self._max_counter_period = counter.max_counter_update_freq if counter else 0
        self._schedule = options.schedule_for(optimizer, ensemble_mode, emainplace_mode, self.dims)
        ensure(
            self._schedule is None or precision != SparseType.INT8,
            f"{optimizer.name} cannot work on a weights_precision of INT8",
        )
        ensure(
            self._is_fused or len(set(self.dims)) == 1,
            f"optimizer NONE needs tables of one dimension, not {self.dims}",
        )
        steps = whole_number(gradient_accumulation_steps, "gradient_accumulation_steps", 1)
        ensure(
            steps == 1 or self._is_fused,
            "gradient_accumulation_steps needs a fused optimizer, not NONE",
        )
        self.gradient_accumulation_steps, self.rounding = steps, new_rounding()

        info = observers.table_info(tables, table_names, embedding_shard_info, self.uuid)
        self.frozen_tables = frozen_tables
        multiplexing = tbe_input_multiplexer_config
        self.tbe_input_multiplexer = (
            multiplexing.create_tbe_input_multiplexer(info) if multiplexing else None
        )
        self.stats_reporter = (
            stats_reporter_config.create_reporter() if stats_reporter_config else None
        )

        locations = [spec[2] for spec in embedding_specs]
        sizing = cache_algorithm, cache_load_factor, cache_sets
        self._cache_options = options.checked_cache(locations, sizing, multipass_prefetch_config)
        ensure(
            not self._is_cached or precision != SparseType.INT8,
            "INT8 tables cannot be MANAGED_CACHING",
        )
        self._choose_counts(record_cache_metrics, gather_uvm_cache_stats)
        self.prefetch_pipeline, self.cache_algorithm = prefetch_pipeline, cache_algorithm
        self.multipass_prefetch_config = multipass_prefetch_config
        self.cache_reserved_memory, self.uvm_host_mapped = cache_reserved_memory, uvm_host_mapped
        self._unified_options = placement.unified_options(locations, uvm_host_mapped)
        managed = [c.EmbeddingLocation.MANAGED] * len(locations)
        is_apart = uvm_non_rowwise_momentum and not self.use_cpu
        self._state_options = placement.unified_options(managed * is_apart, uvm_host_mapped)
        dtypes = optimizers.state_dtypes(optimizer, self._optimizer, optimizer_state_dtypes)
        self._allocate({"weights": precision.as_dtype(), **dtypes}, preallocated_host_buffers or {})
        if "momentum1" not in (preallocated_host_buffers or {}):
            self._start_sums()
        self._restore_derived(was_meta=False)

    def _start_sums(self) -> None:
        start = self.optimizer_args.initial_accumulator_value
        if start and "initial_accumulator_value" in self._optimizer.options:
            self._flat("momentum1").detach().fill_(start)

    def _allocate(self, dtypes: dict[str, torch.dtype], given: dict[str, Tensor]) -> None:
        """`dtypes` names the weights and the states; `given` may hold memory for any of them."""
        for name in given:
            ensure(
                name in dtypes,
                f"preallocated_host_buffers names {name!r}, which is none of {list(dtypes)}",
            )
        device, flats = self.current_device, self._flats()
        self.placeholder_autograd_tensor = nn.Parameter(
            torch.zeros(0, dtype=torch.float32, device=device)
        )
        self._flat_names = {
            name: flats.allocate(self, name, dtype, device, given.get(name))
            for name, dtype in dtypes.items()
        }
        self._register_descriptions()
        for name, start, dtype, is_saved in (
            ("bounds_check_warning", 0, torch.int64, True),
            ("iter", 0, torch.int64, self._optimizer.saves_steps),
            ("max_counter", 1, torch.float32, self._optimizer.rule in (Rule.COUNTER, Rule.COWCLIP)),
            ("skipped_rows", 0, torch.int64, False),
        ):
            self.register_buffer(name, torch.tensor([start], dtype=dtype, device=device), is_saved)

    def _assemble(self) -> None:
        roles, weights = dict(self._flat_names), self._own_weights()
        if self._has_ensemble:
            roles["averages"] = roles.pop("momentum2")
        source: Any = InPlace(flats := Held(self, **roles), self._layout)
        for name in "_step", "_compiled":  # they would keep an old cache alive
            vars(self).pop(name, None)
        if self._is_cached and not weights.is_meta:
            source = self._cache_before(source)
            # What is owed to the next step lies beside the tables, and not in the cache.
            source.serves_lines &= not self._decays_globally and self._schedule is None
            vars(self)["lxu_cache_weights"] = source.lines
        steps = {"steps": "iter"} if self._counts_steps else {}
        counts = Held(self, skipped="skipped_rows", max_counter="max_counter", **steps)
        optimizer = RowOptimizer(
            *(self._settings, self.learning_rate_tensor, self.rounding, counts, self._frozen),
            *(self._max_gradient, self._decays_globally, self._schedule, self._max_counter_period),
            "a weights_precision of INT8 has no backward pass" * (weights.dtype == torch.uint8),
        )
        if "_accumulator" not in vars(self):
            self._accumulator = Accumulator(1, optimizer.count_updates)
            self._accumulator.pending = tuple(map(Passes._make, vars(self).pop("_passes", ())))
        self._accumulator.steps = self.gradient_accumulation_steps
        accumulates = self.gradient_accumulation_steps > 1 or self._accumulator.pending
        accumulator = self._accumulator if accumulates else None
        mask = None
        if self._extra.use_writeback_bwd_prehook:
            heights = self._tables.by_feature(self._tables.rows)
            mask = partial(only_first_gradients, heights, self._extra.writeback_first_feature_only)
        watchers = self.stats_reporter, self.tbe_input_multiplexer
        passes = self.step if "_observers" in vars(self) else vars(self).pop("step", 0)
        self._observers = observers.Observers(passes, *watchers, self.table_names, self.uuid, flats)

        anchor = "placeholder_autograd_tensor"
        trigger = anchor if self._is_fused else roles["weights"]
        warning = "bounds_check_warning"
        tensors = Held(
            self, anchor=anchor, trigger=trigger, warning=warning, weights=roles["weights"]
        )
        learner = optimizer if self._is_fused else sparse_gradient
        step = Step(*self._modes(), tensors, source, learner, accumulator, mask, self._observers)
        needs_python = (
            *(self._is_cached, not self._is_fused, self._schedule is not None, accumulator, mask),
            *(optimizer.refusal, *watchers),
        )
        self._step, self._compiled = step, Compiled(step, tensors, not any(needs_python))

    def __setattr__(self, name: str, value: Any) -> None:
        is_built = "_step" in vars(self)
        is_flat = is_built and name in self._flat_names.values()
        if is_flat and name in self._parameters and type(value) is Tensor:
            value = nn.Parameter(value, requires_grad=self._parameters[name].requires_grad)  # type: ignore[union-attr]
        super().__setattr__(name, value)
        if is_flat and type(value) in (Tensor, nn.Parameter):
            # TorchRec reads the old precision after it has assigned the new weights.
            precision = self.weights_precision
            self._restore_derived(was_meta=False)
            self.weights_precision = precision
        elif is_built and name in _OPTIONS:
            self._assemble()

    @property
    def step(self) -> int:
        """The forward passes so far, which number the reports. `iter` counts the updates."""
        return self._observers.step

    @step.setter
    def step(self, passes: int) -> None:
        self._observers.step = passes

    @property
    def frozen_tables(self) -> Iterable[int | str]:
        """The numbers of the tables that are not trained. Assign numbers or names to change it."""
        return [] if self._frozen is None else self._frozen.nonzero()[:, 0].tolist()

    @frozen_tables.setter
    def frozen_tables(self, tables: Iterable[int | str]) -> None:
        flags = options.frozen_flags(tables, len(self.dims), self.table_names)
        ensure(
            flags is None
            or (self._is_fused and not self._decays_globally and self._schedule is None),
            "frozen_tables needs a fused optimizer that moves only the rows of a batch",
        )
        self._frozen: Tensor | None = flags

    def forward(
        self,
        indices: Tensor,
        offsets: Tensor,
        per_sample_weights: Tensor | None = None,
        feature_requires_grad: Tensor | None = None,
        batch_size_per_feature_per_rank: list[list[int]] | None = None,
        total_unique_indices: int | None = None,
        hash_zch_identities: Tensor | None = None,
        hash_zch_runtime_meta: Tensor | None = None,
        vbe_output: Tensor | None = None,
        vbe_output_offsets: Tensor | None = None,
    ) -> Tensor:
        """Looks up B bags for each of F features. The backward pass updates the tables.

        Args:
            indices: [N] rows, ordered by feature and then by bag.
            offsets: [F·B + 1], where each bag starts.
            per_sample_weights: [N], a factor for each index.
            feature_requires_grad: [F]; a zero keeps a feature's sample weights from a gradient.
            batch_size_per_feature_per_rank: makes batch sizes vary. Bags are then ordered by
                feature, rank and sample, and the flat output by rank, feature and sample.
            vbe_output: a flat buffer for that output, which is returned whole.
            vbe_output_offsets: [ranks, F], where each block goes in `vbe_output`.

        Returns:
            [B, sum of the features' dimensions], or [N, dimension] without pooling.
        """
        factors, wanted = per_sample_weights, feature_requires_grad
        sizes, starts = batch_size_per_feature_per_rank, vbe_output_offsets
        if torch.jit.is_scripting():
            return self._saved_forward(indices, offsets, factors, wanted, sizes, vbe_output, starts)
        else:
            call = indices, offsets, factors, wanted, sizes, vbe_output, starts
            if is_being_saved(indices):
                return self._saved_forward(*call)
            if torch.compiler.is_compiling():
                return self._compiled(*call, self.training)
            if total_unique_indices is not None and total_unique_indices > indices.numel():
                raise UsageError(
                    f"total_unique_indices is {total_unique_indices}, but there are "
                    f"{indices.numel()} indices"
                )
            return self._step(*call, self.training)

    def prefetch(
        self,
        indices: Tensor,
        offsets: Tensor,
        forward_stream: torch.cuda.Stream | None = None,
        batch_size_per_feature_per_rank: BatchSizes | None = None,
    ) -> None:
        """Fills the cache, if there is one, for a coming batch."""
        if self._cache is not None:
            blocks = self._step.blocks_of(batch_size_per_feature_per_rank, offsets)[0]
            batch = self._step.batch(widened(indices), widened(offsets), None, blocks)
            # A backward pass may still be writing the rows that this copies.
            with in_stream(forward_stream, indices.device):
                self._cache.prefetch(batch)

    get_prefetch_passes = staticmethod(options.prefetch_passes)
    get_table_name_for_logging = staticmethod(options.name_for_logging)

    def flush(self) -> None:
        """The tables are always current, so this only raises for bad input that a GPU has met."""
        self._settle()

    def apply_accumulated_gradients(self) -> None:
        """Makes the update now, from the backward passes since the last one, if there are any."""
        model = self._step.batch(self.iter, self.iter, is_training=self.training)
        self._accumulator.apply(model, self._step.update)

    def ema_inplace(self, emainplace_mode: dict[str, float] | c.EmainplaceModeDefinition) -> None:
        """Moves each row's second half toward its first, if the schedule says so of this step."""
        schedule = options.schedule_of(emainplace_mode, "emainplace_mode")
        ops._tbe_average(self._own_weights(), None, self._layout, self.iter, schedule)

    def ensemble_and_swap(self, ensemble_mode: dict[str, float] | c.EnsembleModeDefinition) -> None:
        """Updates the ensemble and swaps it in, as far as the schedule says so of this step."""
        kind = self.optimizer.name
        ensure(self._has_ensemble, f"an ensemble needs ENSEMBLE_ROWWISE_ADAGRAD, not {kind}")
        schedule, averages = (
            options.schedule_of(ensemble_mode, "ensemble_mode"),
            self._flat("momentum2"),
        )
        ops._tbe_average(self._own_weights(), averages, self._layout, self.iter, schedule)

    def prepare_inputs(
        self,
        indices: Tensor,
        offsets: Tensor,
        per_sample_weights: Tensor | None = None,
        batch_size_per_feature_per_rank: BatchSizes | None = None,
        force_cast_input_types: bool = True,
        prefetch_pipeline: bool = False,
        vbe_output: Tensor | None = None,
        vbe_output_offsets: Tensor | None = None,
    ) -> tuple[Tensor, Tensor, Tensor | None, VBEMetadata]:
        """Checked and repaired copies of the inputs, and their layout. `forward` needs neither."""
        sizes, dims = batch_size_per_feature_per_rank, torch.tensor(self._feature_dims)
        metadata = generate_vbe_metadata(
            offsets,
            sizes,
            self.pooling_mode,
            dims,
            self.current_device,
            vbe_output,
            vbe_output_offsets,
        )
        indices, offsets = widened(indices).clone(), widened(offsets).clone()
        if force_cast_input_types and per_sample_weights is not None:
            per_sample_weights = per_sample_weights.float()
        ops.bounds_check_indices(
            *(self.rows_per_table, indices, offsets, self.bounds_check_mode_int),
            *(self.bounds_check_warning, per_sample_weights, metadata.B_offsets),
        )
        if force_cast_input_types:
            offsets = offsets.to(indices.dtype)
        return indices, offsets, per_sample_weights, metadata

    def get_states(self, prefix: str) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor]:
        """A state's device, host and unified buffers, and each table's placement and offset."""
        if prefix not in self._flat_names:
            raise c.DoesNotHavePrefix(
                f"the module has {', '.join(self._flat_names)}, but no {prefix}"
            )
        dev, host, uvm = (getattr(self, f"{prefix}_{buffer}") for buffer in MEMORIES)
        placements = torch.tensor(getattr(self, f"{prefix}_physical_placements"), dtype=torch.int32)
        return dev, host, uvm, placements, torch.tensor(getattr(self, f"{prefix}_physical_offsets"))

    def get_all_states(self) -> list[tuple[Tensor, Tensor, Tensor, Tensor, Tensor]]:
        """`get_states` of the weights and of each state."""
        return [self.get_states(name) for name in self._flat_names]

    def get_optimizer_buffer(self, state: str) -> Tensor:
        """The buffer of that name, such as ``iter`` or ``momentum1_host``."""
        tensor = (self._buffers | self._parameters).get(state)
        if tensor is None:
            raise ValueError(f"the module has no optimizer buffer {state!r}")
        return tensor

    def split_optimizer_states(self) -> list[list[Tensor]]:
        """For each table, a view of each state: [rows] or [rows, dim]. SGD gives an empty list."""
        self._require_optimizer("state")
        states = self._optimizer.states.items()
        views = [self._tables.views(self._flat(name), state.is_rowwise) for name, state in states]
        return [list(table) for table in zip(*views, strict=True)]

    def get_optimizer_state(self) -> list[dict[str, Tensor]]:
        """The same views by name. An optimizer that reads its step adds all that a resume needs."""
        mirrors.settle(self.rounding)
        counts = {"iter": self.iter} if self._optimizer.reads_steps else {}
        if self._max_counter_period > 0 and self.optimizer_args.learning_rate_mode != EQUAL:
            counts["max_counter"] = self.max_counter
        if counts and self._rounds_at_random():
            counts["rounding_seed"], counts["rounding_count"] = self.rounding.split(1)
        keys = [state.key for state in self._optimizer.states.values()]
        return [dict(zip(keys, own, strict=True)) | counts for own in self.split_optimizer_states()]

    def reset_embedding_weight_momentum(
        self,
        pruned_indices: Tensor,
        pruned_indices_offsets: Tensor,
        logical_table_ids: Tensor,
        buffer_ids: Tensor,
    ) -> None:
        """Zeroes pruned rows and their state, so that they can be given to other ids.

        For each j, the rows of table ``logical_table_ids[j]`` are segment ``buffer_ids[j]`` of
        `pruned_indices`.
        """
        tables = list(range(len(self.dims)))
        # TorchRec's managed collision passes tables, but its pruning passes their first features.
        if sys._getframe(1).f_globals.get("__name__") == "torchrec.modules.itep_modules":
            tables = self.feature_table_map
        given = pruned_indices, pruned_indices_offsets, logical_table_ids, buffer_ids
        weights = self.split_embedding_weights()
        states = self.split_optimizer_states() or [[] for _ in weights]
        calls = []
        for number, rows in pruned_rows(*given, [self._tables.rows[table] for table in tables]):
            for tensor in (weights[tables[number]], *states[tables[number]]):
                target = tensor.view(torch.uint8) if tensor.element_size() == 1 else tensor
                calls.append(partial(target.index_fill_, 0, rows.to(target.device), 0))
        at_once(*calls)

    def _rounds_at_random(self) -> bool:
        is_narrow = self._own_weights().dtype not in (torch.float32, torch.uint8)
        return is_narrow and self._is_fused and bool(self.stochastic_rounding)

    def _flats(self) -> FlatBuffers:
        memory = self._location, self._unified_options, self._state_options
        return FlatBuffers(self._tables, self._optimizer, *memory)

    def _flat(self, name: str) -> Tensor:
        return getattr(self, self._flat_names[name])

    def _own_weights(self) -> Tensor:
        return self._flat("weights")

    def _descriptions(self) -> dict[str, Tensor]:
        by_feature = self._tables.by_feature
        descriptions = {"rows_per_table": torch.tensor(by_feature(self._tables.rows), device="cpu")}
        for name in self._flat_names:
            for field, dtype in (("offsets", torch.int64), ("placements", torch.int32)):
                values = by_feature(getattr(self, f"{name}_physical_{field}"))
                descriptions[f"{name}_{field}"] = torch.tensor(values, dtype=dtype, device="cpu")
        dtype = self._own_weights().dtype
        cached = torch.float16 if dtype.is_floating_point and dtype.itemsize == 1 else dtype
        return super()._descriptions() | descriptions | self._cache_descriptions(cached)

    def _restore_derived(self, was_meta: bool) -> None:
        super()._restore_derived(was_meta)
        flats = self._flats()
        for name, key in self._flat_names.items():
            if flats.home(name)[1] and unified.is_misplaced(flat := self._flat(name)):
                self._buffers[key] = flats.converted(name, flat, Tensor.detach)
        # Assigning a state dict replaces only the buffers that it holds.
        for name in ("iter", "max_counter", "skipped_rows") if was_meta else ():
            own = getattr(self, name)
            own = torch.full_like(own, name == "max_counter", device="cpu") if own.is_meta else own
            setattr(self, name, own.to(self.current_device))
        # Callers read `momentum1_dev` and its kin whatever the optimizer.
        for name in set(STATE_NAMES) - set(self._flat_names):
            keys = [f"{name}_{ending}" for ending in (*MEMORIES, "offsets", "placements")]
            vars(self).update(dict.fromkeys(keys, self._no_counts(1)))
        self._assemble()

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Any:
        was_meta, flats = self.iter.is_meta, self._flats()
        names = {id(self._flat(name)): name for name in self._flat_names}

        def move(tensor: Tensor) -> Tensor:
            name = names.get(id(tensor))
            is_state = name in self._optimizer.states or tensor is self.max_counter
            convert = keeping_type(tensor, fn) if is_state else fn
            return convert(tensor) if name is None else flats.converted(name, tensor, convert)

        super()._apply(move, recurse)
        if was_meta and not self.iter.is_meta:
            # All but the weights, which are the user's to fill, get their initial values.
            for tensor in (self.iter, self.skipped_rows, *map(self._flat, self._optimizer.states)):
                tensor.detach().zero_()
            self.max_counter.fill_(1)
            self._start_sums()
        return self

    def _notes(self) -> dict[str, Any]:
        return {} if self._optimizer.reads_steps or self.iter.is_meta else {"iter": int(self.iter)}

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        destination.update({prefix + k: v for k, v in checkpoints.further_entries(self).items()})

    def _prepare_to_load(self, stored: StateDict, notes: dict[str, Any]) -> list[str]:
        return checkpoints.prepare_to_load(self, stored, notes)

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {
            "_optimizer_args": self._optimizer_args._asdict(),
            "_passes": [tuple(own) for own in self._accumulator.pending],
            "step": self.step,
        }

    def _upgraded(self, state: dict[str, Any]) -> dict[str, Any]:
        args = optimizers.OptimizerArgs(**state["_optimizer_args"])
        optimizer = optimizers.optimizer_for(state["optimizer"], args)
        settings = optimizers.settings_of(optimizer, args, state["_start_iter"])
        return checkpoints.upgraded_pickle(state) | {
            "_settings": of_fixed_shape(settings.as_tensor()),
            "_optimizer_args": args,
            "_optimizer": optimizer,
        }


published_in("fbgemm_gpu.tbe.training", SplitTableBatchedEmbeddingBagsCodegen)
