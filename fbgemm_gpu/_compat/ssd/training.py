"""Trains tables that are larger than memory."""

import uuid
import weakref
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from fbgemm_gpu._compat import observers as _observers
from fbgemm_gpu._compat import optimizers as _optimizers
from fbgemm_gpu._compat import options as c
from fbgemm_gpu._compat.controls import OptimizerControls
from fbgemm_gpu._compat.monitors import TBEStatsReporterConfig
from fbgemm_gpu._compat.options.cache import UVMCacheStatsIndex
from fbgemm_gpu._compat.options.formats import SparseType
from fbgemm_gpu._compat.options.optimizer_types import EmbOptimType
from fbgemm_gpu._compat.options.storage import BackendType, KVZCHParams
from fbgemm_gpu._compat.placement import FLOAT_OUTPUTS, bounds_mode, check_fields
from fbgemm_gpu._compat.ssd.counters import parse_dram_kv_perf_stats
from fbgemm_gpu._compat.ssd.key_value import KeyValueState
from fbgemm_gpu._compat.ssd.pipeline import ASSOC, checked_sets
from fbgemm_gpu._compat.ssd.step import Lines
from fbgemm_gpu._compat.ssd.windows import checked_rows
from fbgemm_gpu._compat.variable_batch import BatchSizes, VBEMetadata, generate_vbe_metadata
from fbgemm_gpu._core.compiled import Compiled
from fbgemm_gpu._core.errors import ensure, finite_number, member_of
from fbgemm_gpu._core.optimizer import RowOptimizer
from fbgemm_gpu._core.step import Step, widened
from fbgemm_gpu._core.tables import Tables
from fbgemm_gpu._storage import backends as _backends
from fbgemm_gpu._storage import usage as _usage
from fbgemm_gpu._storage.cached_store import CachedStore, Placement
from fbgemm_gpu._storage.records import FirstValues, RecordLayout
from fbgemm_gpu._storage.stacking import Stacking
from fbgemm_gpu._storage.stores import MemoryStore, Store

# These work on whole tables.
_REFUSED = (
    EmbOptimType.NONE,
    EmbOptimType.ENSEMBLE_ROWWISE_ADAGRAD,
    EmbOptimType.EMAINPLACE_ROWWISE_ADAGRAD,
)


def _progress(step: Tensor, rounding: Tensor) -> dict[str, Any]:
    return {"step": int(step), "updates": int(rounding[1])}


def _on_cpu(tensor: Tensor | None) -> Any:
    return None if tensor is None else tensor.cpu()


def _marks_of(*tensors: Tensor) -> list[tuple[int, int]] | None:
    """Equal for the same tensors, unless PyTorch has written to them since."""
    if any(tensor.is_inference() for tensor in tensors):
        return None
    return [(id(tensor), tensor._version) for tensor in tensors]


class SSDTableBatchedEmbeddingBags(OptimizerControls, KeyValueState):
    """Embedding tables in a store, trained through a cache of their busiest rows.

    A row is made on first use, from the seed and its id, so a table costs only what is touched.
    A store on disk reopens at its last `flush`. The manual's page on storage has every option.

    Args:
        embedding_specs: each table's (rows, dimension).
        feature_table_map: each feature's table, or None for one feature for each.
        cache_sets: the cache holds 32 rows for each.
        ssd_storage_directory: where the store is, or is to be made.
        backend_type: SSD for RocksDB, or DRAM to keep the rows in memory.
        kv_zch_params: makes them key-value tables, which list their rows and can evict some.
    """

    parse_dram_kv_perf_stats = staticmethod(parse_dram_kv_perf_stats)

    def __init__(
        self,
        embedding_specs: list[tuple[int, int]],
        feature_table_map: list[int] | None,
        cache_sets: int,
        ssd_storage_directory: str,
        ssd_rocksdb_shards: int = 1,
        ssd_memtable_flush_period: int = -1,
        ssd_memtable_flush_offset: int = -1,
        ssd_l0_files_per_compact: int = 4,
        ssd_rate_limit_mbps: int = 0,
        ssd_size_ratio: int = 10,
        ssd_compaction_trigger: int = 8,
        ssd_rocksdb_write_buffer_size: int = 2 * 1024**3,
        ssd_max_write_buffer_num: int = 4,
        ssd_cache_location: c.EmbeddingLocation = c.EmbeddingLocation.MANAGED,
        ssd_uniform_init_lower: float = -0.01,
        ssd_uniform_init_upper: float = 0.01,
        ssd_block_cache_size_per_tbe: int = 0,
        weights_precision: SparseType = SparseType.FP32,
        output_dtype: SparseType = SparseType.FP32,
        optimizer: EmbOptimType = EmbOptimType.EXACT_ROWWISE_ADAGRAD,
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
        counter_based_regularization: c.CounterBasedRegularizationDefinition | None = None,
        cowclip_regularization: c.CowClipDefinition | None = None,
        pooling_mode: c.PoolingMode = c.PoolingMode.SUM,
        bounds_check_mode: c.BoundsCheckMode = c.BoundsCheckMode.FATAL,
        ps_hosts: tuple[tuple[str, int]] | None = None,
        ps_max_key_per_request: int | None = None,
        ps_client_thread_num: int | None = None,
        ps_max_local_index_length: int | None = None,
        tbe_unique_id: int = -1,
        use_passed_in_path: int = True,
        gather_ssd_cache_stats: bool | None = False,
        stats_reporter_config: TBEStatsReporterConfig | None = None,
        l2_cache_size: int = 0,
        prefetch_pipeline: bool = False,
        uvm_host_mapped: bool = False,
        enable_async_update: bool = True,
        bulk_init_chunk_size: int = 0,
        lazy_bulk_init_enabled: bool = False,
        backend_type: BackendType = BackendType.SSD,
        kv_zch_params: KVZCHParams | None = None,
        enable_raw_embedding_streaming: bool = False,
        res_params: Any = None,
        flushing_block_size: int = 2_000_000_000,
        table_names: list[str] | None = None,
        use_rowwise_bias_correction: bool = False,
        optimizer_state_dtypes: dict[str, SparseType] = {},  # noqa: B006
        pg: Any = None,
    ) -> None:
        super().__init__()
        self.backend_type = backend = member_of(BackendType, backend_type, "backend_type")
        _backends.refuse_services(
            ps_hosts=ps_hosts,
            ps_max_key_per_request=ps_max_key_per_request,
            ps_client_thread_num=ps_client_thread_num,
            ps_max_local_index_length=ps_max_local_index_length,
            enable_raw_embedding_streaming=enable_raw_embedding_streaming,
            **{"BackendType.PS": backend == BackendType.PS},
        )
        self._describe(embedding_specs, feature_table_map, pooling_mode, table_names)
        self._choose_types(weights_precision, output_dtype)
        self._check_key_value(kv_zch_params)
        self.bounds_check_mode_int = int(bounds_mode(bounds_check_mode))
        self.tbe_unique_id, self.prefetch_pipeline = tbe_unique_id, prefetch_pipeline
        self.stats_reporter = stats_reporter_config and stats_reporter_config.create_reporter()

        mode = member_of(c.WeightDecayMode, weight_decay_mode, "weight_decay_mode")
        counter = counter_based_regularization
        ensure(
            not counter or counter.max_counter_update_freq <= 0,
            "max_counter_update_freq needs a pass over whole tables, which stored ones cannot make",
        )
        args = _optimizers.OptimizerArgs(
            *(stochastic_rounding, gradient_clipping, max_gradient, max_norm, eps, beta1, beta2),
            weight_decay=weight_decay,
            eta=eta,
            momentum=momentum,
            total_hash_size=self.total_hash_size,
            use_rowwise_bias_correction=use_rowwise_bias_correction,
            **_optimizers.Regularization(mode, counter, cowclip_regularization).fields(),
        )
        self._set_up_optimizer(optimizer, args, learning_rate, optimizer_state_dtypes)

        sets, name = (
            checked_sets(cache_sets, ASSOC),
            _backends.store_name(tbe_unique_id, table_names, pg),
        )
        lower = finite_number(ssd_uniform_init_lower, "ssd_uniform_init_lower")
        upper = finite_number(ssd_uniform_init_upper, "ssd_uniform_init_upper", lower)
        if self._is_cache_of_others:
            lower = upper = 0.0
        notes = {
            "first_values": [_backends.first_seed(name), lower, upper],
            "step": 0,
            "updates": 0,
        }
        store: Store = MemoryStore(self._records.size, notes)
        if backend != BackendType.DRAM:
            tuning = _backends.checked_tuning(
                ssd_rocksdb_write_buffer_size=ssd_rocksdb_write_buffer_size,
                ssd_max_write_buffer_num=ssd_max_write_buffer_num,
                ssd_l0_files_per_compact=ssd_l0_files_per_compact,
                ssd_rate_limit_mbps=ssd_rate_limit_mbps,
                ssd_block_cache_size_per_tbe=ssd_block_cache_size_per_tbe,
            )
            place = ssd_storage_directory, name, store.size, self._description(), notes
            store = _backends.open_on_disk(*place, tuning, is_temporary=not use_passed_in_path)
        self._open(store, sets, bool(gather_ssd_cache_stats or self.stats_reporter))

    def _describe(self, specs: Any, features: Any, pooling: Any, names: list[str] | None) -> None:
        check_fields(specs, "rows", "dimension")
        self.pooling_mode = member_of(c.PoolingMode, pooling, "pooling_mode")
        self._tables = tables = Tables.checked(
            specs, features, self.pooling_mode, is_allocated=False
        )
        self.embedding_specs, self.table_names, self.uuid = specs, names, str(uuid.uuid4())
        self.feature_table_map, self._feature_dims = (
            tables.feature_table_map,
            tables.by_feature(tables.dims),
        )
        self.total_D, self.max_D = tables.total_dim, max(tables.dims)
        *firsts, self.total_hash_size = tables.row_offsets
        self._stacking = Stacking(firsts, tables.by_feature(tables.rows), -1, skip_pruned=False)
        self.bounds_check_warning = torch.zeros(1, dtype=torch.int64, device="cpu")
        self.placeholder_autograd_tensor = nn.Parameter(torch.zeros(0, device="cpu"))

    def _choose_types(self, weights: SparseType, output: SparseType) -> None:
        for name, given in (("weights_precision", weights), ("output_dtype", output)):
            kind = member_of(SparseType, given, name)
            ensure(kind in FLOAT_OUTPUTS, f"{name} must be FP32, FP16 or BF16, not {kind.name}")
        self.weights_precision, self.output_dtype = SparseType(weights), SparseType(output).as_int()

    def _set_up_optimizer(
        self, kind: Any, args: _optimizers.OptimizerArgs, rate: float, asked: dict[str, SparseType]
    ) -> None:
        self.optimizer = kind = member_of(EmbOptimType, kind, "optimizer")
        ensure(kind not in _REFUSED, f"optimizer {kind.name} needs whole tables in memory")
        self._optimizer = optimizer = _optimizers.optimizer_for(kind, args)
        _optimizers.warn_of_unread_options(kind, optimizer, args)
        self._choose_numbers(args, rate)
        kinds = {"weights": (self.weights_precision.as_dtype(), False)}
        for name, dtype in _optimizers.state_dtypes(kind, optimizer, asked).items():
            kinds[name] = dtype, optimizer.states[name].is_rowwise
        if self.kv_zch_params:
            kinds[_usage.FIELD] = torch.int64, True
        self._records = RecordLayout(self._tables, kinds)

    def _description(self) -> dict[str, Any]:
        """What a module must share with the one that made its store."""
        fields = self._records.fields.items()
        key_value = {"first ids": self._bases, "scores": self._is_scored}
        return {
            "dimensions": self._tables.dims,
            "rows": self._tables.rows,
            "optimizer": self.optimizer.name,
            "record fields": [[name, str(f.dtype), f.is_rowwise] for name, f in fields],
        } | (key_value if self.kv_zch_params else {})

    def _open(self, store: Store, sets: int, gathers_stats: bool) -> None:
        seed, lower, upper = store.notes["first_values"]
        dtype = self.weights_precision.as_dtype()
        create = FirstValues(seed, lower, upper, dtype, self.max_D, store.size)
        try:
            self._attach(CachedStore(store, self._records.planes, sets, ASSOC, create))
        except BaseException:
            store.close()
            raise
        self.skipped_rows = torch.tensor([0], device="cpu")
        self.iter = torch.tensor([store.notes["step"]], device="cpu")
        self._rounding = torch.tensor([seed, store.notes["updates"]], device="cpu")
        self._cache.notes = partial(_progress, self.iter, self._rounding)
        self.ssd_cache_stats = torch.zeros(len(UVMCacheStatsIndex), dtype=torch.int64, device="cpu")
        self._cache.stats = self.ssd_cache_stats if gathers_stats else None
        self._dense_states = []
        self._hooks: list[Callable[[Tensor], None]] = []
        self._scores: Tensor | None = None
        self._assemble()
        self._start_key_value()

    def _assemble(self) -> None:
        counts = {"steps": self.iter, "skipped": self.skipped_rows, "max_counter": torch.ones(1)}
        numbers = self._settings, self.learning_rate_tensor, self._rounding, counts
        optimizer = RowOptimizer(*numbers, max_gradient=self._optimizer_args.gradient_limit)
        anchor = self.placeholder_autograd_tensor
        tensors = {"anchor": anchor, "trigger": anchor, "warning": self.bounds_check_warning}
        modes = int(self.pooling_mode), self.bounds_check_mode_int, self.output_dtype
        source = Lines(weakref.proxy(self))
        self._step = Step(self._feature_dims, *modes, tensors, source, optimizer, hooks=self._hooks)
        self._compiled = Compiled(self._step, tensors, is_traceable=False)

    def _begin_pass(self, ids: Tensor) -> Placement:
        scores, self._scores = self._scores, None
        if scores is None and self._is_scored and self._queue and self._queue[0].ids.equal(ids):
            scores = self._queue[0].scores
        if self.training:
            self.may_trigger_eviction()
        placement = self._take(ids)
        if self._usage and self.training and not self._is_cache_of_others:
            self._usage.touch(placement, True, None if scores is None else scores.numpy())
        self._training.append(placement.time)
        return placement

    def _ids_of(
        self, indices: Tensor, offsets: Tensor, blocks: Tensor | None, warning: Tensor | None = None
    ) -> tuple[Tensor, Tensor]:
        batch = widened(indices).cpu(), widened(offsets).cpu(), blocks
        known = self._queue[0].inputs if self._queue and warning is not None else None
        if known and blocks is None and known[0] == _marks_of(indices, offsets):
            ids = self._queue[0].ids, offsets
            self.bounds_check_warning.zero_()
        else:
            ids = self._stacking.ids_of(*batch, self.bounds_check_mode_int, warning)
        if self._dense_states:
            self._adopt_edits()
        return ids

    def prefetch(
        self,
        indices: Tensor,
        offsets: Tensor,
        weights: Tensor | None = None,
        forward_stream: torch.cuda.Stream | None = None,
        batch_size_per_feature_per_rank: BatchSizes | None = None,
    ) -> None:
        """Starts to load a coming batch's rows, and returns. It is safe at any point of a step."""
        blocks = self._step.blocks_of(batch_size_per_feature_per_rank, offsets)[0]
        scores = self._scores_of(weights, indices)
        ids, repaired = self._ids_of(indices, offsets, blocks)
        self._enqueue(ids)
        if repaired is offsets and blocks is None and (marks := _marks_of(indices, offsets)):
            # The tensors are kept so that no others take their place in memory.
            self._queue[-1].inputs = marks, indices, offsets
        self._queue[-1].scores = scores

    def _scores_of(self, weights: Tensor | None, indices: Tensor) -> Tensor | None:
        if weights is None or not self._is_scored:
            return None
        ensure(
            weights.numel() == indices.numel(),
            f"weights has {weights.numel()} scores, but there are {indices.numel()} indices",
        )
        return weights.detach().flatten().to("cpu", torch.float32).nan_to_num().clamp(min=0)

    def forward(
        self,
        indices: Tensor,
        offsets: Tensor,
        weights: Tensor | None = None,
        per_sample_weights: Tensor | None = None,
        feature_requires_grad: Tensor | None = None,
        batch_size_per_feature_per_rank: BatchSizes | None = None,
        vbe_output: Tensor | None = None,
        vbe_output_offsets: Tensor | None = None,
    ) -> Tensor:
        """As `SplitTableBatchedEmbeddingBagsCodegen.forward`. `weights` are eviction scores."""
        rest = (
            feature_requires_grad,
            batch_size_per_feature_per_rank,
            vbe_output,
            vbe_output_offsets,
        )
        if torch.compiler.is_dynamo_compiling() and weights is None:
            return self._compiled(indices, offsets, per_sample_weights, *rest, self.training)
        ensure(vbe_output is None or vbe_output.is_cpu, "vbe_output must be on the CPU")
        self._scores = self._scores_of(weights, indices)
        inputs = indices.cpu(), offsets.cpu(), _on_cpu(per_sample_weights), _on_cpu(rest[0])
        output = self._step(*inputs, *rest[1:], self.training)
        if self.stats_reporter and self.stats_reporter.should_report(self.step):
            report = _observers.Report(self.stats_reporter, self.step, self.table_names, self.uuid)
            for index, count in zip(UVMCacheStatsIndex, self.ssd_cache_stats.tolist(), strict=True):
                report.amount(f"ssd_cache.{index.name}", count)
        return output.to(indices.device)

    def prepare_inputs(
        self,
        indices: Tensor,
        offsets: Tensor,
        per_sample_weights: Tensor | None = None,
        batch_size_per_feature_per_rank: BatchSizes | None = None,
        vbe_output: Tensor | None = None,
        vbe_output_offsets: Tensor | None = None,
    ) -> tuple[Tensor, Tensor, Tensor | None, VBEMetadata]:
        """Checked and repaired copies of the inputs, and their layout. `forward` needs neither."""
        dims, device = torch.tensor(self._feature_dims), indices.device
        sizes, given = batch_size_per_feature_per_rank, (vbe_output, vbe_output_offsets)
        metadata = generate_vbe_metadata(offsets, sizes, self.pooling_mode, dims, device, *given)
        indices, offsets = (x.to(torch.int64, copy=True) for x in (indices, offsets))
        factors = None if per_sample_weights is None else per_sample_weights.float()
        heights = indices.new_tensor(self._tables.by_feature(self._tables.rows))
        torch.ops.fbgemm.bounds_check_indices(
            *(heights, indices, offsets, self.bounds_check_mode_int),
            *(self.bounds_check_warning, factors, metadata.B_offsets),
        )
        return indices, offsets, factors, metadata

    def direct_write_embedding(self, indices: Tensor, offsets: Tensor, weights: Tensor) -> None:
        """Sets the rows that a batch names to `weights`, [N, largest dimension]."""
        ensure(self._is_cache_of_others, "direct_write_embedding needs embedding_cache_mode")
        # A repair would send the weights to row 0.
        batch = widened(indices).cpu(), widened(offsets).cpu(), None, c.BoundsCheckMode.FATAL
        ids = self._stacking.ids_of(*batch)[0].numpy()
        dtype = self.weights_precision.as_dtype()
        rows = checked_rows(weights, "weights", len(ids), self.max_D, dtype)
        self._cache.write(ids[ids >= 0], rows[ids >= 0])

    def reset_inference_mode(self) -> None:
        """The same as ``eval()``."""
        self.eval()

    def register_backward_hook_before_eviction(
        self, backward_hook: Callable[[Tensor], None]
    ) -> None:
        """Calls the hook with the output's gradient after each update, before any eviction."""
        self._hooks.append(backward_hook)

    @property
    def step(self) -> int:
        """The updates so far, over the whole life of the store."""
        return int(self.iter)

    @property
    def lxu_cache_weights(self) -> Tensor:
        return self._cache.arrays[0].view(self.weights_precision.as_dtype())[
            : self._cache.state.numel()
        ]

    @property
    def cache_row_dim(self) -> int:
        """The weights in a line of the cache. Optimizer state lies beside them."""
        return self.max_D

    @property
    def optimizer_state_dim(self) -> int:
        """The room that a row's optimizer state takes, in weights."""
        size = sum(self._records.fields[name].size(self.max_D) for name in self._optimizer.states)
        return -(-size // self.weights_precision.as_dtype().itemsize)

    @property
    def l2_cache_hit_rate(self) -> float:
        """Zero: no second cache lies between the first and the store."""
        return 0.0
