"""Trains tables that are larger than memory."""

import json
import uuid
from collections.abc import Callable, Iterable
from dataclasses import replace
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
from fbgemm_gpu._compat.placement import bounds_mode, check_fields, float_type
from fbgemm_gpu._compat.ssd.counters import parse_dram_kv_perf_stats
from fbgemm_gpu._compat.ssd.key_value import KeyValueState
from fbgemm_gpu._compat.ssd.outputs import scattered
from fbgemm_gpu._compat.ssd.pipeline import ASSOC, checked_sets, close_with
from fbgemm_gpu._compat.ssd.source import StackedSource
from fbgemm_gpu._compat.ssd.windows import checked_rows
from fbgemm_gpu._compat.training.options import frozen_flags
from fbgemm_gpu._compat.variable_batch import BatchSizes, VBEMetadata, generate_vbe_metadata
from fbgemm_gpu._core.compiled import Compiled
from fbgemm_gpu._core.errors import ensure, finite_number, member_of
from fbgemm_gpu._core.optimizer import RowOptimizer
from fbgemm_gpu._core.rows import Held
from fbgemm_gpu._core.step import Step, widened
from fbgemm_gpu._core.tables import Tables
from fbgemm_gpu._pickling import published_in
from fbgemm_gpu._storage import backends as _backends
from fbgemm_gpu._storage import saving
from fbgemm_gpu._storage.mapped import MappedRows
from fbgemm_gpu._storage.records import USAGE, FirstValues, RecordLayout
from fbgemm_gpu._storage.rocksdb import RocksStore
from fbgemm_gpu._storage.stored import StoredRows
from fbgemm_gpu._storage.stores import Ids, distinct
from fbgemm_gpu.ops._atomic import makes_lasting_tensors

# These work on whole tables.
_REFUSED = (
    EmbOptimType.NONE,
    EmbOptimType.ENSEMBLE_ROWWISE_ADAGRAD,
    EmbOptimType.EMAINPLACE_ROWWISE_ADAGRAD,
)


def _notes_of(rows: MappedRows, step: Tensor, rounding: Tensor) -> dict[str, Any]:
    """What is saved beside the rows."""
    first_values = [rows.create.seed, rows.create.lower, rows.create.upper]
    return {"first_values": first_values, "step": int(step), "updates": int(rounding[1])}


def _count_search(stats: Tensor, ids: Tensor, missing: Ids) -> None:
    stats[:4] += stats.new_tensor([1, len(ids), len(distinct(ids.numpy())), len(missing)])


def _on_cpu(tensor: Tensor | None) -> Any:
    return None if tensor is None else tensor.cpu()


class SSDTableBatchedEmbeddingBags(OptimizerControls, KeyValueState):
    """Embedding tables in a map in memory, or on a disk behind a cache of their busiest rows.

    A row is made on first use, from the seed and its id, so a table costs only what is touched.
    A store on disk is committed by `flush` and at its end. The manual's page on storage has more.

    Args:
        embedding_specs: each table's (rows, dimension). With `kv_zch_params`, or a table of 2³¹
            rows or more, any int64 is an id, whatever the rows.
        feature_table_map: each feature's table, or None for one feature for each.
        cache_sets: the cache of a store on disk holds 32 rows for each.
        ssd_storage_directory: where the store is, or is to be made.
        backend_type: SSD for RocksDB, or DRAM to keep the rows in memory.
        kv_zch_params: makes them key-value tables, which list their rows and can evict some.
        frozen_tables: the tables that are not trained, by number or by name.
    """

    parse_dram_kv_perf_stats = staticmethod(parse_dram_kv_perf_stats)
    _PARTS = (
        *("_rows", "_source", "_step", "_compiled", "_tables", "_optimizer", "_hooks", "_staged"),
        *("iter", "skipped_rows", "_rounding"),
    )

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
        frozen_tables: Iterable[int | str] = (),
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
        self.weights_precision = float_type(weights_precision, "weights_precision")
        self.output_dtype = float_type(output_dtype, "output_dtype").as_int()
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

        self._frozen = frozen_flags(frozen_tables, len(self._bases), table_names)
        self._cache_shape = checked_sets(cache_sets, ASSOC), ASSOC
        name = _backends.store_name(tbe_unique_id, table_names, pg)
        lower = finite_number(ssd_uniform_init_lower, "ssd_uniform_init_lower")
        upper = finite_number(ssd_uniform_init_upper, "ssd_uniform_init_upper", lower)
        if self._is_cache_of_others:
            lower = upper = 0.0
        notes = {
            "first_values": [_backends.first_seed(name), lower, upper],
            "step": 0,
            "updates": 0,
        }
        self.ssd_cache_stats = torch.zeros(len(UVMCacheStatsIndex), dtype=torch.int64, device="cpu")
        if backend == BackendType.DRAM:
            self._open(None, notes)
            return
        tuning = _backends.checked_tuning(
            ssd_rocksdb_write_buffer_size=ssd_rocksdb_write_buffer_size,
            ssd_max_write_buffer_num=ssd_max_write_buffer_num,
            ssd_l0_files_per_compact=ssd_l0_files_per_compact,
            ssd_rate_limit_mbps=ssd_rate_limit_mbps,
            ssd_block_cache_size_per_tbe=ssd_block_cache_size_per_tbe,
        )
        place = ssd_storage_directory, name, self._layout().size, self._description(), notes
        store = _backends.open_on_disk(*place, tuning, is_temporary=not use_passed_in_path)
        try:
            self._open(store, store.notes)
        except BaseException:
            store.close()
            raise
        rows: Any = self._rows
        rows.notes = partial(_notes_of, rows, self.iter, self._rounding)
        if gather_ssd_cache_stats or self.stats_reporter:
            rows.on_search = partial(_count_search, self.ssd_cache_stats)
        close_with(self, rows, self._source.dense_states.adopt_edits)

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
        self.total_hash_size = sum(tables.rows)
        self.register_buffer(
            "bounds_check_warning", torch.tensor([0], device="cpu"), persistent=False
        )
        self.placeholder_autograd_tensor = nn.Parameter(torch.zeros(0, device="cpu"))

    def _set_up_optimizer(
        self, kind: Any, args: _optimizers.OptimizerArgs, rate: float, asked: dict[str, SparseType]
    ) -> None:
        self.optimizer = kind = member_of(EmbOptimType, kind, "optimizer")
        ensure(kind not in _REFUSED, f"optimizer {kind.name} needs whole tables in memory")
        self._optimizer = optimizer = _optimizers.optimizer_for(kind, args)
        _optimizers.warn_of_unread_options(kind, optimizer, args)
        self._choose_numbers(args, rate)
        self._state_dtypes = _optimizers.state_dtypes(kind, optimizer, asked)

    def _layout(self) -> RecordLayout:
        kinds = {"weights": (self.weights_precision.as_dtype(), False)}
        for name, dtype in self._state_dtypes.items():
            kinds[name] = dtype, self._optimizer.states[name].is_rowwise
        return RecordLayout(
            self.max_D, kinds | ({USAGE: (torch.int64, True)} if self.kv_zch_params else {})
        )

    def _description(self) -> dict[str, Any]:
        """What a module must share with the one that made its store."""
        fields = self._layout().fields.items()
        key_value = {"first ids": self._bases, "scores": self._is_scored}
        return {
            "dimensions": self._tables.dims,
            "rows": self._tables.rows,
            "optimizer": self.optimizer.name,
            "record fields": [[name, str(f.dtype), f.is_rowwise] for name, f in fields],
        } | (key_value if self.kv_zch_params else {})

    @makes_lasting_tensors
    def _open(self, store: RocksStore | None, notes: dict[str, Any]) -> None:
        layout, (sets, ways) = self._layout(), self._cache_shape
        dtype = self.weights_precision.as_dtype()
        create = FirstValues(*notes["first_values"], dtype, self.max_D, layout.size)  # type: ignore[call-arg]
        self._rows = (
            StoredRows(store, layout, create, sets * ways)
            if store
            else MappedRows(layout, create, len(self._bases))
        )
        self._source = StackedSource(self._rows, self._tables, self._bases, self._takes_any_id)
        self.skipped_rows = torch.tensor([0], device="cpu")
        self.iter = torch.tensor([notes["step"]], device="cpu")
        self._rounding = torch.tensor([create.seed, notes["updates"]], device="cpu")
        self._hooks: list[Callable[[Tensor], None]] = [self._source.dense_states.catch_up]
        self._assemble()
        self._start_key_value()

    def _assemble(self) -> None:
        counts = {"steps": self.iter, "skipped": self.skipped_rows}
        counts["max_counter"] = torch.ones(1, device="cpu")
        numbers = self._settings, self.learning_rate_tensor, self._rounding, counts
        optimizer = RowOptimizer(*numbers, self._frozen, self._optimizer_args.gradient_limit)
        anchor = "placeholder_autograd_tensor"
        tensors = Held(self, anchor=anchor, trigger=anchor, warning="bounds_check_warning")
        modes = self._feature_dims, int(self.pooling_mode), self.bounds_check_mode_int
        parts = tensors, self._source, optimizer
        self._step = Step(*modes, self.output_dtype, *parts, hooks=self._hooks)
        self._compiled = Compiled(self._step, tensors, is_traceable=False)

    def _build(self) -> None:
        self._tables = Tables(
            *map(list, zip(*self.embedding_specs, strict=True)), self.feature_table_map
        )  # type: ignore[call-arg]
        self._optimizer = _optimizers.optimizer_for(self.optimizer, self._optimizer_args)
        self._open(None, {"first_values": [0, 0, 0], "step": 0, "updates": 0})

    def _notes(self) -> dict[str, Any]:
        return _notes_of(self._rows, self.iter, self._rounding)

    def _keys(self) -> list[str]:
        is_on_disk = isinstance(self._rows, StoredRows)
        return ["kv_commit"] if is_on_disk else [*saving.row_keys(self._rows), "kv_progress"]

    def _entries(self) -> saving.Entries:
        self.flush()
        if isinstance(self._rows, StoredRows):
            return {"kv_commit": saving.as_text(self._rows.store.name_commit())}
        progress = {"tables": self._description(), "notes": self._notes()}
        return saving.saved_rows(self._rows) | {"kv_progress": saving.as_text(progress)}

    def _prepared(self, entries: saving.Entries) -> saving.Calls:
        self._adopt_edits()
        if isinstance(rows := self._rows, StoredRows):
            notes, calls = rows.reopened_at(saving.from_text(entries, "kv_commit"))
        else:
            progress = saving.from_text(entries, "kv_progress")
            for name, own in json.loads(json.dumps(self._description())).items():
                saved = progress["tables"].get(name)
                ensure(
                    saved == own, f"the checkpoint has {name} {saved}, but this module has {own}"
                )
            notes, calls = progress["notes"], saving.restored_rows(rows, entries)
        return calls + self._continued(notes)

    def _continued(self, notes: dict[str, Any]) -> saving.Calls:
        rows, (seed, lower, upper) = self._rows, notes["first_values"]
        return [
            partial(
                setattr, rows, "create", replace(rows.create, seed=seed, lower=lower, upper=upper)
            ),
            partial(self.iter.fill_, notes["step"]),
            partial(self._rounding.copy_, self._rounding.new_tensor([seed, notes["updates"]])),
        ]

    def _restore(self, entries: saving.Entries) -> None:
        with self._rows.lock:
            super()._restore(entries)
            self._source.dense_states.catch_up()
            if self._source.eviction:
                self._source.eviction.restart()

    def _has_reopened_rows(self) -> bool:
        return isinstance(self._rows, StoredRows) and self.step > 0

    def __getstate__(self) -> dict[str, Any]:
        if isinstance(self._rows, StoredRows):
            raise TypeError(
                "a module with a store on disk cannot be pickled or copied: save its state_dict"
            )
        return super().__getstate__() | {"_optimizer_args": self._optimizer_args._asdict()}

    def __setstate__(self, state: dict[str, Any]) -> None:
        args = _optimizers.OptimizerArgs(**state["_optimizer_args"])
        super().__setstate__(state | {"_optimizer_args": args})

    def prefetch(
        self,
        indices: Tensor,
        offsets: Tensor,
        weights: Tensor | None = None,
        forward_stream: torch.cuda.Stream | None = None,
        batch_size_per_feature_per_rank: BatchSizes | None = None,
    ) -> None:
        """Starts to load a coming batch's rows, and returns. It is safe at any point of a step."""
        rows, source, scored = self._rows, self._source, self._scores_of(weights, indices)
        reads = isinstance(rows, StoredRows) and rows.wants_prefetch
        if reads or scored is not None:
            blocks = self._step.blocks_of(batch_size_per_feature_per_rank, offsets)[0]
            batch = widened(indices).cpu(), widened(offsets).cpu(), blocks
            ids = source.stacking.ids_of(*batch, self.bounds_check_mode_int)[0]
            if isinstance(rows, StoredRows):
                rows.prefetch(ids)
        source.prefetched.append(None if scored is None else (ids, scored))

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
        is_training = self.training and self.placeholder_autograd_tensor.requires_grad
        if vbe_output is not None and not vbe_output.is_cpu:
            blocks = self._step.blocks_of(rest[1], offsets, *rest[2:])[0]  # before rows are made
            packed = self.forward(indices, offsets, weights, per_sample_weights, *rest[:2])
            return scattered(packed, vbe_output, blocks, len(self._feature_dims))
        if torch.compiler.is_dynamo_compiling() and weights is None and indices.is_cpu:
            return self._compiled(indices, offsets, per_sample_weights, *rest, is_training)
        if per_sample_weights is not None and per_sample_weights.shape != indices.shape:
            shapes = list(per_sample_weights.shape), list(indices.shape)  # before rows are made
            ensure(
                False, "per_sample_weights has shape {}, but indices has shape {}".format(*shapes)
            )
        inputs = indices.cpu(), offsets.cpu(), _on_cpu(per_sample_weights), _on_cpu(rest[0])
        with self._rows.lock:
            self._source.scores = self._scores_of(weights, indices)
            output = self._step(*inputs, *rest[1:], is_training)
            self._source.scores = None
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
        ids = self._source.stacking.ids_of(*batch)[0].numpy()
        dtype = self.weights_precision.as_dtype()
        rows = checked_rows(weights, "weights", len(ids), self.max_D, dtype)
        self._rows.edit(ids[ids[:, 0] >= 0], rows[ids[:, 0] >= 0])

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
    def timesteps_prefetched(self) -> list[int]:
        """The steps whose batches are prefetched."""
        return [self.step + ahead for ahead in range(len(self._source.prefetched))]

    def _apply(self, fn: Any, recurse: bool = True) -> Any:
        return self  # the rows stay on the CPU, in their own type

    @property
    def cache_row_dim(self) -> int:
        """The weights in a line of the cache. Optimizer state lies beside them."""
        return self.max_D

    @property
    def optimizer_state_dim(self) -> int:
        """The room that a row's optimizer state takes, in weights."""
        size = sum(
            self._rows.layout.fields[name].size(self.max_D) for name in self._optimizer.states
        )
        return -(-size // self.weights_precision.as_dtype().itemsize)

    @property
    def l2_cache_hit_rate(self) -> float:
        """Zero: no second cache lies between the first and the store."""
        return 0.0


published_in("fbgemm_gpu.tbe.ssd.training", SSDTableBatchedEmbeddingBags)
