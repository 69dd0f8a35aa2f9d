"""Key-value tables: those that show only the rows that exist, and that evict rows."""

import secrets
from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from fbgemm_gpu._compat.options.formats import SparseType
from fbgemm_gpu._compat.options.optimizer_types import EmbOptimType, pad4
from fbgemm_gpu._compat.options.storage import BackendType, EvictionPolicy, KVZCHParams
from fbgemm_gpu._compat.ssd import eviction as _eviction
from fbgemm_gpu._compat.ssd.materialized import PartiallyMaterializedTensor
from fbgemm_gpu._compat.ssd.training_state import Split, StoredTrainingState
from fbgemm_gpu._compat.ssd.usage import Usage
from fbgemm_gpu._compat.ssd.virtual_tables import watch_for_owner
from fbgemm_gpu._compat.ssd.whole_rows import HEADER_BYTES, WholeRows, state_places
from fbgemm_gpu._compat.ssd.windows import StoredTable
from fbgemm_gpu._core.errors import ensure, member_of, whole_number
from fbgemm_gpu._storage import backends as _backends
from fbgemm_gpu._storage.saving import Calls
from fbgemm_gpu._storage.stored import StoredRows
from fbgemm_gpu._storage.stores import Ids
from fbgemm_gpu._weak import WeakValues
from fbgemm_gpu.ops._atomic import at_once

_TOO_TALL_TO_SHOW = 2**31
_EVICTING: "WeakValues[KeyValueState]" = WeakValues()


def _evictions() -> list[_eviction.Eviction]:
    sources = [module._source for module in _EVICTING]
    return [
        source.eviction
        for source in sources
        if source.eviction and (not isinstance(source.rows, StoredRows) or source.rows.is_open)
    ]


class Staged(NamedTuple):
    """The tensors that a checkpoint's loader fills for one table."""

    weights: Tensor
    ids: Tensor
    buckets: Tensor
    metadata: Tensor
    states: list[Tensor]
    blank: int  # what `ids` had at first


def _column(values: Any) -> Tensor:
    return torch.from_numpy(np.array(values, np.int64)).view(-1, 1)


class KeyValueState(StoredTrainingState):
    """Lookups name a row within this rank's buckets. Checkpoints name it within the whole table."""

    kv_zch_params: KVZCHParams | None = None
    backend_return_whole_row = enable_optimizer_offloading = False
    optimizer: EmbOptimType
    weights_precision: SparseType
    iter: Tensor
    _continued: Callable[[dict[str, Any]], Calls]
    _description: Callable[[], dict[str, Any]]
    _notes: Callable[[], dict[str, Any]]
    _staged: list[Staged] | None = None

    def _check_key_value(self, params: KVZCHParams | None) -> None:
        self.kv_zch_params, rows = params, self._tables.rows
        # Other tables are shown and saved whole, which would leave out an id past their rows.
        self._takes_any_id = params is not None or max(rows) >= _TOO_TALL_TO_SHOW
        self._bases = [0] * len(rows)
        self.local_weight_counts = [0] * len(rows)
        self.global_id_per_rank = [torch.zeros(0, dtype=torch.int64, device="cpu")] * len(rows)
        if params is None:
            return
        _backends.refuse_services(enrichment_policy=params.enrichment_policy)
        params.validate()
        policy, header = (
            params.eviction_policy,
            HEADER_BYTES * 8 // self.weights_precision.bit_rate(),
        )
        _eviction.check_policy(policy, len(rows))
        ensure(
            not policy.enable_ssd_writeback or self.backend_type == BackendType.DRAM_SSD,
            "enable_ssd_writeback needs BackendType.DRAM_SSD",
        )
        ensure(
            set(policy.meta_header_lens or ()) <= {0, header},
            f"meta_header_lens is {policy.meta_header_lens}, but a header has {header} weights",
        )
        spans = params.bucket_offsets or [(0, 1)] * len(rows)
        sizes = params.bucket_sizes or [max(own, 1) for own in rows]
        ensure(
            len(spans) == len(rows),
            f"bucket_offsets has {len(spans)} entries, but there are {len(rows)} tables",
        )
        self._buckets: list[tuple[int, int]] = []  # each table's number of them, and their size
        for table, ((first, end), size) in enumerate(zip(spans, sizes, strict=True)):
            first = whole_number(first, f"the first bucket of table {table}", 0)
            count = whole_number(end, f"the end of table {table}'s buckets", first) - first
            size = whole_number(size, f"bucket_sizes[{table}]", 1)
            ensure(count <= 2**24, f"table {table} has {count} buckets, past 2^24")
            ensure(max(first, 1) * size < 2**63, f"the buckets of table {table} pass 2^63")
            self._buckets.append((count, size))
            self._bases[table] = first * size
        self.backend_return_whole_row = params.backend_return_whole_row
        self.enable_optimizer_offloading = params.enable_optimizer_offloading

    def _start_key_value(self) -> None:
        if params := self.kv_zch_params:
            rows, source = self._rows, self._source
            source.usage = usage = Usage(rows, self._is_scored)
            parts = rows, usage, self._tables.dims, self.iter
            source.eviction = _eviction.Eviction(params.eviction_policy, *parts)
            source.lookups_make_rows = not params.embedding_cache_mode
            _EVICTING.add(self)
            watch_for_owner()

    @property
    def _usage(self) -> Usage | None:
        return self._source.usage

    @property
    def _is_scored(self) -> bool:
        params = self.kv_zch_params
        return params is not None and params.eviction_policy.eviction_strategy == _eviction.SCORE

    @property
    def _is_cache_of_others(self) -> bool:
        return self.kv_zch_params is not None and self.kv_zch_params.embedding_cache_mode

    def _params(self, method: str) -> KVZCHParams:
        ensure(self.kv_zch_params, f"{method} is for key-value tables, which need kv_zch_params")
        assert self.kv_zch_params
        return self.kv_zch_params

    def may_trigger_eviction(self) -> None:
        """Does a step's share of any round of eviction that is due, as each training step does."""
        if self._source.eviction:
            self._source.eviction.advance()

    @staticmethod
    def trigger_evict_in_all_tbes() -> None:
        """Makes a whole round now, in each open module of this process that has a trigger."""
        for eviction in _evictions():
            eviction.run()

    @staticmethod
    def tbe_has_ongoing_eviction() -> bool:
        """Takes each round that is under way a little further, and says if any still is."""
        return sum(eviction.go_on() for eviction in _evictions()) > 0

    def set_free_mem_eviction_trigger_config(self, eviction_policy: EvictionPolicy) -> None:
        """Takes over the trigger of a policy that evicts by free memory, and ignores any other."""
        if eviction_policy.eviction_trigger_mode == _eviction.FREE_MEMORY:
            params = self._params("set_free_mem_eviction_trigger_config")
            assert self._source.eviction
            policy = self._source.eviction.policy._replace(
                **{
                    name: value
                    for name, value in eviction_policy._asdict().items()
                    if name.startswith(("eviction_trigger", "eviction_free_mem"))
                }
            )
            _eviction.check_policy(policy, len(self._bases))
            self._source.eviction.policy = policy
            self.kv_zch_params = params._replace(eviction_policy=policy)

    def _whole_rows(self, number: int, table: StoredTable, is_loading: bool) -> WholeRows:
        params, dim = self._params("backend_return_whole_row"), self._tables.dims[number]
        states = {name: self._rows.layout.fields[name] for name in self._optimizer.states}
        parts, state_bytes = {0: table.field}, 0
        if not params.load_ckpt_without_opt:
            parts |= state_places(self.optimizer, table.field, states, dim)
            widest = state_places(self.optimizer, table.field, states, self.max_D)
            ends = [at + state.size(self.max_D) for at, state in widest.items()]
            state_bytes = max(ends, default=0) - min(widest, default=0)
        elif is_loading and params.optimizer_type_for_st:
            saved = member_of(EmbOptimType, params.optimizer_type_for_st, "optimizer_type_for_st")
            types = params.optimizer_state_dtypes_for_st or ()
            state_bytes = saved.state_size_nbytes(
                self.max_D, {name: SparseType.from_int(code) for name, code in types}
            )
        size = table.field.dtype.itemsize
        width = HEADER_BYTES // size + pad4(dim) + pad4(-(-state_bytes // size))
        fields: Any = vars(table) | {"dim": width}
        return WholeRows(**fields, usage=self._usage, table_dim=dim, parts=parts)

    def _expected(self, number: int, table: StoredTable) -> Ids:
        """The rows that a loader has announced for a table that has none."""
        count, ids = self.local_weight_counts[number], self.global_id_per_rank[number]
        if not ids.numel():
            return np.zeros(count * self.backend_return_whole_row, np.int64)
        ensure(
            count in (0, ids.numel()),
            f"table {number} has a weight count of {count}, but {ids.numel()} global ids",
        )
        return table.rows_of(ids, "global_id")

    def _exported(self, number: int, table: StoredTable) -> tuple[Any, ...]:
        assert self._usage
        rows = table.existing()
        words = np.zeros(len(rows), np.int64)
        for part, records in replace(table, is_readable=True).records_of(rows):
            words[part] = self._usage.words_of(records)
        count, size = self._buckets[number]
        # A row outside this rank's buckets counts in the nearest, or a checkpoint would lose it.
        buckets = np.bincount((rows // size).clip(0, max(count - 1, 0)), minlength=count)
        if is_loading := not len(rows):
            rows = self._expected(number, table)
            words = np.zeros_like(rows)
        kind = self._record_kind() | {"bytes": self._rows.size}
        table = replace(table, listed=rows, notes={"kind": kind, "progress": self._notes()})
        if self.backend_return_whole_row:
            table = self._whole_rows(number, table, is_loading and len(rows) > 0)
        weights = PartiallyMaterializedTensor(table, is_virtual=True)
        return weights, _column(rows + table.base), _column(buckets), _column(words)

    def _record_kind(self) -> dict[str, Any]:
        description = self._description()
        return {name: description[name] for name in ("optimizer", "record fields", "scores")}

    def _resume(self, notes: dict[str, Any]) -> None:
        """For rows that have just been loaded."""
        at_once(*self._continued(notes))
        assert self._source.eviction
        self._source.eviction.restart()

    def _load_table(self, number: int, saved: StoredTable) -> None:
        """Replaces a table's rows by those that `split_embedding_weights` has shown."""
        with self._rows.lock:
            own = self._exported(number, self._table(number))[0].wrapped
            if own.copy_from(saved):
                self._resume((saved.notes or own.notes)["progress"])

    def split_embedding_weights(
        self, no_snapshot: bool = True, should_flush: bool = False
    ) -> Split:
        """A `PartiallyMaterializedTensor` for each table, and three Nones.

        On an SSD they can be read only with ``no_snapshot=False``, which flushes, and then they
        show this step whatever follows. In DRAM they always show the latest rows.

        Key-value tables show the rows that exist. In the place of the Nones come lists of int64
        columns: those rows' ascending ids, their number in each bucket, and their usage.
        """
        if not self._usage:
            return super().split_embedding_weights(no_snapshot, should_flush)
        tables: Any = self._staged
        with self._rows.lock:
            tables = tables or [self._exported(*own) for own in enumerate(self._views(no_snapshot))]
        weights, ids, buckets, metadata = ([table[i] for table in tables] for i in range(4))
        return weights, ids, buckets, metadata

    def split_optimizer_states(
        self,
        sorted_id_tensor: list[Tensor] | None = None,
        no_snapshot: bool = True,
        should_flush: bool = False,
    ) -> list[list[Tensor]]:
        """For each table, each state: [rows] or [rows, dim].

        With a tensor of ids for each table, these are copies of those rows' states. Without, they
        cover whole tables, follow each update, and writing to one replaces that state; but
        key-value tables give copies, for the rows that exist.
        """
        if self._staged:
            return [table.states for table in self._staged]
        if self._usage and sorted_id_tensor is None:
            sorted_id_tensor = [_column(t.existing() + t.base) for t in self._all()]
        return super().split_optimizer_states(sorted_id_tensor, no_snapshot, should_flush)

    def _table_number(self, table_idx: int) -> int:
        count = len(self._bases)
        ensure(0 <= table_idx < count, f"table_idx is {table_idx}, outside [0, {count})")
        return table_idx

    def set_local_weight_counts_for_table(self, table_idx: int, weight_count: int) -> None:
        """Announces how many rows a checkpoint has for this rank's part of a key-value table."""
        count = whole_number(weight_count, "weight_count", 0)
        self.local_weight_counts[self._table_number(table_idx)] = count

    def set_global_id_per_rank_for_table(self, table_idx: int, global_id: Tensor) -> None:
        """Announces their ids, which the table shows for as long as it has no rows."""
        self._table(self._table_number(table_idx)).rows_of(global_id, "global_id")
        self.global_id_per_rank[table_idx] = global_id

    def enable_load_state_dict_mode(self) -> None:
        """Makes the accessors give plain tensors, of the announced sizes, for a loader to fill.

        Whole rows need no such step: a loader writes them with ``wrapped.set_range``.
        """
        if self._params("enable_load_state_dict_mode").backend_return_whole_row:
            return
        staged = []
        for number, count in enumerate(self.local_weight_counts):
            names, dim = ("weights", *self._optimizer.states), self._tables.dims[number]
            weights, *states = (
                torch.zeros(count, *[dim] * (not own.is_rowwise), dtype=own.dtype, device="cpu")
                for own in map(self._rows.layout.fields.__getitem__, names)
            )
            # Ids that the loader leaves unfilled must not pass for a row, and any fixed one could.
            ids = _column(np.full(count, blank := -secrets.randbits(63)))
            buckets = _column(np.zeros(self._buckets[number][0]))
            staged.append(Staged(weights, ids, buckets, torch.zeros_like(ids), states, blank))
        self._staged = staged

    def apply_state_dict(self) -> None:
        """Writes what the loader has filled in to the store, and ends that mode."""
        is_whole = self._params("apply_state_dict").backend_return_whole_row
        ensure(is_whole or self._staged, "apply_state_dict needs enable_load_state_dict_mode first")
        assert self._usage
        staged = self._staged or []
        for number, own in enumerate(staged):
            ensure(
                own.blank not in own.ids, f"the loader has not filled in all ids of table {number}"
            )
        named = [self._table(t).rows_of(own.ids, "the loaded ids") for t, own in enumerate(staged)]
        for number, (own, rows) in enumerate(zip(staged, named, strict=True)):
            self._write_rows(number, rows, [own.weights, *own.states])
            table, words = self._table(number), own.metadata.numpy()[:, 0]
            for part, records in table.records_of(rows if words.any() else rows[:0]):
                self._usage.restore(records, words[part])
                self._rows.write(table.pairs_of(rows[part]), records)
        self._staged, self.local_weight_counts = None, [0] * len(self._bases)
        self.global_id_per_rank = [ids[:0] for ids in self.global_id_per_rank]
