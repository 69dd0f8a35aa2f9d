"""Embedding tables that are keyed by raw ids, and grow as those come."""

from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from fbgemm_gpu._core.compiled import Compiled
from fbgemm_gpu._core.errors import ensure, finite_number, whole_number
from fbgemm_gpu._core.optimizer import RowOptimizer
from fbgemm_gpu._core.rows import Held
from fbgemm_gpu._core.saved import is_exporting
from fbgemm_gpu._core.step import Step
from fbgemm_gpu._core.tables import FORMATS
from fbgemm_gpu._pickling import published_in
from fbgemm_gpu._storage import saving
from fbgemm_gpu._storage.delta import unpadded
from fbgemm_gpu._storage.growing import GrowingSource, Policy
from fbgemm_gpu._storage.mapped import MappedRows
from fbgemm_gpu._storage.records import FirstValues, RecordLayout, as_bytes
from fbgemm_gpu._storage.rowmap import FREE
from fbgemm_gpu.nn._dynamic_bags import bags_of, flat_ids, one_bag, pooling_named
from fbgemm_gpu.nn._dynamic_serving import (
    DeltaStream,
    QuantizedDynamicEmbedding,
    QuantizedDynamicEmbeddingBag,
)
from fbgemm_gpu.ops._atomic import makes_lasting_tensors, outside_inference_mode
from fbgemm_gpu.ops.tbe._layout import as_layout
from fbgemm_gpu.ops.tbe._optimizers import DECOUPLE, STATES, Rule, Settings
from fbgemm_gpu.ops.tbe._plan import UNPOOLED

_ADAM = ("eps", "beta1", "beta2", "weight_decay")
_FTRL = ("ftrl_learning_rate_power", "ftrl_beta", "ftrl_l1_reg", "ftrl_l2_reg")
_OPTIONS = {
    "sgd": (),
    "sgd_momentum": ("momentum", "nesterov", "weight_decay"),
    "adagrad": ("eps", "initial_accumulator_value"),
    "rowwise_adagrad": ("eps", "initial_accumulator_value", "weight_decay", "max_norm"),
    **dict.fromkeys(("adam", "partial_rowwise_adam", "lamb", "partial_rowwise_lamb"), _ADAM),
    "lars": ("eta", "momentum", "weight_decay"),
    "rmsprop": ("eps", "ema_beta", "weight_decay"),
    "rowwise_rmsprop_ar": ("eps", "ema_beta", "ar_alpha", "min_shrinkage"),
    "ftrl": ("initial_accumulator_value", *_FTRL),
}
_CPU = torch.device("cpu")
_COUNTS = ("steps", "skipped", "max_counter")
_SHARES = ("beta1", "beta2", "ema_beta", "min_shrinkage")
_BYTES_BESIDE_A_ROW = 32  # at most: its id, its usage and its share of the index


def _settings_of(optimizer: str, options: dict[str, float]) -> Settings:
    ensure(
        optimizer in _OPTIONS, f"optimizer must be one of {', '.join(_OPTIONS)}, not {optimizer!r}"
    )
    for name, value in options.items():
        ensure(
            name in _OPTIONS[optimizer],
            f"{name} is no option of the table, nor of {optimizer}, which takes "
            f"{', '.join(('lr', *_OPTIONS[optimizer]))}",
        )
        if name == "ftrl_learning_rate_power":
            ensure(finite_number(value, name) <= 0, f"{name} is {value}, but must be 0 or less")
        elif finite_number(value, name, 0) >= 1:
            ensure(name not in _SHARES, f"{name} is {value}, but must be below 1")
    decays = optimizer == "rowwise_adagrad" and options.get("weight_decay", 0) > 0
    return Settings(Rule[optimizer.upper()], DECOUPLE * decays, stochastic_rounding=True, **options)


class _DynamicTable(saving.KeyedModule):
    _PARTS = ("_rows", "_source", "_optimizer", "_step", "_compiled", "_layout", "_device")
    _pooling = UNPOOLED

    def __init__(
        self,
        embedding_dim: int,
        optimizer: str = "rowwise_adagrad",
        lr: float = 0.01,
        *,
        admit_after: int = 1,
        sketch_bytes: int = 16 << 20,
        max_rows: int | None = None,
        max_bytes: int | None = None,
        evict_by: str = "age",
        max_age: int | None = None,
        min_count: float = 0,
        min_norm: float = 0,
        count_decay: float = 1,
        evict_every: int = 100,
        init_scale: float = 0.01,
        dtype: torch.dtype = torch.float32,
        device: Any = None,
        **optimizer_options: float,
    ) -> None:
        super().__init__()
        self.embedding_dim = whole_number(embedding_dim, "embedding_dim", 1)
        ensure(
            dtype in (torch.float32, torch.float16, torch.bfloat16),
            f"dtype must be torch.float32, torch.float16 or torch.bfloat16, not {dtype}",
        )
        self.optimizer, self.dtype = optimizer, dtype
        self._settings = tuple(map(float, _settings_of(optimizer, optimizer_options)))
        if max_bytes is not None:
            size = self._record_layout().size + _BYTES_BESIDE_A_ROW
            fitting = whole_number(max_bytes, "max_bytes", size) // size
            max_rows = fitting if max_rows is None else min(max_rows, fitting)
        limits = max_rows, evict_by, max_age, min_count, min_norm, count_decay, evict_every
        self._policy = admit_after, sketch_bytes, *limits
        # It only makes the backward pass run. The table trains while it requires a gradient.
        self.anchor = nn.Parameter(torch.zeros(0, device="cpu"))
        self.register_buffer("_repairs", torch.tensor([0], device="cpu"), persistent=False)
        self._build()
        self.lr, scale = lr, finite_number(init_scale, "init_scale", 0)
        self._optimizer.rounding[0] = seed = int(torch.randint(2**62, (), device="cpu"))
        self._rows.create = replace(self._rows.create, seed=seed, lower=-scale, upper=scale)
        if device is not None:
            self.to(device)

    def _record_layout(self) -> RecordLayout:
        states = {name: (torch.float32, own) for name, own in STATES[self._settings[0]].items()}
        return RecordLayout(self.embedding_dim, {"weights": (self.dtype, False), **states})

    @makes_lasting_tensors
    def _build(self) -> None:
        dim, layout = self.embedding_dim, self._record_layout()
        self._rows = MappedRows(layout, FirstValues(0, 0, 0, self.dtype, dim, layout.size))
        feature = unpadded(FORMATS[self.dtype], dim)
        self._source = GrowingSource(self._rows, feature, Policy(*self._policy))
        self._layout = as_layout([feature])
        self._optimizer = RowOptimizer.new(Settings(*self._settings), 0, _CPU)
        tensors = Held(self, anchor="anchor", trigger="anchor", warning="_repairs")
        self._step = Step([dim], self._pooling, 0, 0, tensors, self._source, self._optimizer)
        self._compiled = Compiled(self._step, tensors, is_traceable=False)
        self._device = self._rows.map.device

    @makes_lasting_tensors
    def _move(self, device: torch.device) -> None:
        with self._rows.lock:
            super()._move(device)
            self._device, counts = self._rows.map.device, self._optimizer.counts
            self._optimizer.counts = {name: counts[name].to(self._device) for name in _COUNTS}

    def _look_up(self, ids: Tensor, offsets: Tensor, factors: Tensor | None) -> Tensor:
        makes_rows = self.training and self.anchor.requires_grad
        # On a GPU the step would wait, to learn which ids have no row.
        if is_exporting() or (ids.is_cuda and not (makes_rows or torch.is_grad_enabled())):
            ensure(not makes_rows, "an exported program cannot grow a table: call eval() first")
            batch = ids, offsets, factors, self._pooling, self.embedding_dim, 0
            return torch.ops.fbgemm._rowmap_lookup(self._rows.map.tensors, self._layout, *batch)
        if makes_rows and (replica := nn.parallel.DistributedDataParallel._active_ddp_module):
            ensure(
                not any(own is self.anchor for own in replica._module_parameters)
                or replica.process_group.size() == 1,
                "under DistributedDataParallel each rank would grow a table of its own: shard it "
                "as a virtual table of TorchRec, or have DistributedDataParallel ignore its anchor",
            )
        step = self._compiled if torch.compiler.is_dynamo_compiling() else self._step
        return step(ids, offsets, factors, is_training=makes_rows)

    @property
    def lr(self) -> float:
        """The learning rate. Assign to change it."""
        return self._optimizer.learning_rate.item()

    @lr.setter
    def lr(self, rate: float) -> None:
        self._optimizer.learning_rate.fill_(finite_number(rate, "lr", 0))

    @property
    def num_embeddings(self) -> int:
        """The ids that have a row."""
        return len(self._rows.map)

    def ids(self) -> Tensor:
        """Those ids, ascending."""
        with self._rows.lock:
            return self._rows.map.listed()[0].sort()[0]

    def contains(self, ids: Tensor) -> Tensor:
        """Whether each id has a row."""
        with self._rows.lock:
            usage = self._rows.map.read(flat_ids(ids, self._device), 0)[0]
        return (usage != FREE).view(ids.shape).to(ids.device)

    def get_rows(self, ids: Tensor) -> Tensor:
        """A copy of each id's weights, or zeros. It counts as no use."""
        records = self._rows.read(flat_ids(ids, _CPU).long().numpy())[0]
        rows = self._rows.layout.fields["weights"].of(records, self.embedding_dim)
        return rows.view(*ids.shape, self.embedding_dim).to(ids.device)

    def set_rows(self, ids: Tensor, weights: Tensor) -> None:
        """Writes rows, admitted or not, and zeroes their optimizer state. That counts as a use."""
        flat, shape = flat_ids(ids, _CPU).long(), (*ids.shape, self.embedding_dim)
        ensure(
            weights.shape == shape, f"weights must have shape {shape}, not {tuple(weights.shape)}"
        )
        records = as_bytes(weights.reshape(len(flat), self.embedding_dim).to(self.dtype))
        self._source.write_rows(flat, torch.from_numpy(records))

    def delete(self, ids: Tensor) -> None:
        """Drops the rows of these ids. One that comes again starts afresh."""
        self._rows.delete(flat_ids(ids, _CPU).long().numpy())

    def evict(self) -> None:
        """Makes a whole round of eviction now."""
        with self._rows.lock:
            self._source.sweep(slice(None), spares_newest=False)

    def quantized(
        self, format: str = "int8"
    ) -> QuantizedDynamicEmbedding | QuantizedDynamicEmbeddingBag:
        """A module that serves the rows as they are now. `format` is as for `DeltaStream`."""
        served = self._empty_served(format)
        served.apply_delta(DeltaStream(self, format).export())
        return served

    def _empty_served(
        self, format: str
    ) -> QuantizedDynamicEmbedding | QuantizedDynamicEmbeddingBag:
        return QuantizedDynamicEmbedding(self.embedding_dim, format)

    def extra_repr(self) -> str:
        return f"{self.embedding_dim}, {self.optimizer!r}, rows={self.num_embeddings}"

    def _keys(self) -> list[str]:
        return [*saving.row_keys(self._rows), "kv_sketch", "kv_progress", "kv_numbers"]

    def _entries(self) -> saving.Entries:
        optimizer, create, source = self._optimizer, self._rows.create, self._source
        progress = [create.seed, int(optimizer.counts["steps"]), source.clock]
        return saving.saved_rows(self._rows) | {
            "kv_sketch": source.sketch.clone(),
            "kv_progress": torch.tensor(progress, device="cpu"),
            "kv_numbers": torch.tensor([create.upper, self.lr], dtype=torch.float64, device="cpu"),
        }

    def _prepared(self, entries: saving.Entries) -> saving.Calls:
        optimizer, rows, source = self._optimizer, self._rows, self._source
        seed, steps, clock = saving.require_like(entries, "kv_progress", torch.int64, 3).tolist()
        scale, rate = saving.require_like(entries, "kv_numbers", torch.float64, 2).tolist()
        sketch = entries["kv_sketch"]
        saving.require_like(entries, "kv_sketch", torch.uint8, sketch.numel() // 64, 64)
        with outside_inference_mode():
            sketch = sketch.clone() if len(sketch) and len(source.sketch) else source.sketch * 0
        create = replace(rows.create, seed=seed, lower=-scale, upper=scale)
        return [
            *saving.restored_rows(rows, entries),
            partial(setattr, rows, "create", create),
            partial(vars(source).update, clock=clock, sketch=sketch),
            partial(optimizer.counts["steps"].fill_, steps),
            partial(optimizer.rounding.copy_, torch.tensor([seed, steps], device="cpu")),
            partial(optimizer.learning_rate.fill_, rate),
        ]


class DynamicEmbedding(_DynamicTable):
    """As `torch.nn.Embedding`, but any int64 is an id, and the backward pass updates the rows.

    An id gets a row when a lookup in training mode meets it. Until then it reads as zeros. The rows
    go into the state dict with their optimizer state. The manual's page on tables that grow has the
    details.

    Args:
        embedding_dim: the values in a row.
        optimizer: sgd, sgd_momentum, adagrad, rowwise_adagrad, adam, partial_rowwise_adam, lamb,
            partial_rowwise_lamb, lars, rmsprop, rowwise_rmsprop_ar or ftrl. Its options, such as
            `eps`, are further keywords, with the names that the fused module gives them.
        lr: the learning rate.
        admit_after: the sightings that an id needs for a row, up to 255.
        sketch_bytes: the memory in which those are counted.
        max_rows: the capacity. `max_bytes` gives it in bytes.
        evict_by: which rows make room at the capacity: those of greatest "age", or of least
            "count" or "norm".
        max_age: a round of eviction drops the rows that this many training lookups have not used.
        min_count: it drops those that fewer training lookups have used.
        min_norm: it drops those of a smaller L2 norm.
        count_decay: it then multiplies the counts by this.
        evict_every: the training lookups that a round is spread over.
        init_scale: a new row is drawn from [-init_scale, init_scale), by its id.
        dtype: that of the stored rows. Outputs are FP32.
        device: where the rows and their map lie. `to` moves them.
    """

    def forward(self, input: Tensor) -> Tensor:
        """input: ids of any shape. Returns that shape, and then `embedding_dim`."""
        ids = flat_ids(input, self._device)
        rows = self._look_up(ids, one_bag(ids), None)
        return rows.view(*input.shape, self.embedding_dim).to(input.device)


class DynamicEmbeddingBag(_DynamicTable):
    """As `torch.nn.EmbeddingBag`, on a table that grows as that of `DynamicEmbedding` does.

    Args:
        mode: "sum" or "mean". An id with no row counts toward the mean, as zeros.
        include_last_offset: whether `offsets` ends with the number of ids.
        options: those of `DynamicEmbedding`.
    """

    def __init__(
        self,
        embedding_dim: int,
        optimizer: str = "rowwise_adagrad",
        lr: float = 0.01,
        *,
        mode: str = "mean",
        include_last_offset: bool = False,
        **options: Any,
    ) -> None:
        self._pooling = pooling_named(mode)
        super().__init__(embedding_dim, optimizer, lr, **options)
        self.mode, self.include_last_offset = mode, include_last_offset

    def _empty_served(self, format: str) -> QuantizedDynamicEmbeddingBag:
        return QuantizedDynamicEmbeddingBag(
            self.embedding_dim, format, mode=self.mode, include_last_offset=self.include_last_offset
        )

    def forward(
        self, input: Tensor, offsets: Tensor | None = None, per_sample_weights: Tensor | None = None
    ) -> Tensor:
        """input: [bags, length], or [N] with offsets: [bags]. Returns [bags, embedding_dim]."""
        bags = bags_of(input, offsets, per_sample_weights, self.include_last_offset, self._device)
        return self._look_up(*bags).to(input.device)


published_in("fbgemm_gpu.nn", DynamicEmbedding, DynamicEmbeddingBag)
