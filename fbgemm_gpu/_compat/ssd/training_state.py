"""The ways to read and write the rows of a stored training module, outside of a step."""

from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fbgemm_gpu._compat.optimizers import Optimizer
from fbgemm_gpu._compat.options.storage import BackendType
from fbgemm_gpu._compat.ssd.pipeline import StoredModule
from fbgemm_gpu._compat.ssd.windows import (
    PartiallyMaterializedTensor,
    RowDatabase,
    StoredTable,
    checked_ids,
)
from fbgemm_gpu._core.errors import UsageError, ensure
from fbgemm_gpu._core.tables import Tables
from fbgemm_gpu._storage.cached_store import chunks
from fbgemm_gpu._storage.records import RecordLayout
from fbgemm_gpu._storage.rocksdb import RocksStore
from fbgemm_gpu._storage.stores import Ids, Records

Split = tuple[list[Any], list[Tensor] | None, list[Tensor] | None, list[Tensor] | None]


class DenseState:
    """One state of a whole table as a plain tensor, which TorchRec keeps, saves and loads into."""

    @torch.inference_mode(False)
    def __init__(self, table: StoredTable) -> None:
        field = table.field
        try:
            # NumPy's zeros take memory only where they are written.
            memory = np.zeros((max(table.rows, 1), field.size(table.dim)), np.uint8)
        except (MemoryError, ValueError):
            raise UsageError(
                f"the state of {table.rows} rows is too large for one tensor: name the rows in "
                "sorted_id_tensor"
            ) from None
        values = torch.from_numpy(memory).view(field.dtype)[: table.rows]
        self.table, self.values = table, values[:, 0] if field.is_rowwise else values
        self._memory, self._version = memory, self.values._version

    def follow(self, ids: Ids, records: Records) -> None:
        rows, start = ids - self.table.first_id, self.table.field.start
        own = (rows >= 0) & (rows < self.table.rows)
        self._memory[rows[own]] = records[own, start : start + self._memory.shape[1]]

    def user_edits(self) -> tuple[Ids, Tensor] | None:
        """The rows that are not zero, if the tensor was written to."""
        if self.values._version == self._version:
            return None
        self._version, rows = self.values._version, np.flatnonzero(self._memory.any(1))
        return rows, self.values.detach()[rows]


def _follow_all(states: list[DenseState], ids: Ids, records: Records) -> None:
    for state in states:
        state.follow(ids, records)


class StoredTrainingState(StoredModule):
    backend_type: BackendType
    max_D: int
    total_hash_size: int
    _tables: Tables
    _records: RecordLayout
    _optimizer: Optimizer
    _dense_states: list[DenseState]
    _bases: list[int]

    def _table(self, table: int, name: str = "weights") -> StoredTable:
        cache, records = self._cache, self._records
        extent = records.first_ids[table], self._tables.rows[table], self._tables.dims[table]
        field, base = records.fields[name], self._bases[table]
        return StoredTable(cache, cache, cache.create, field, *extent, base=base)

    def _all(self, name: str = "weights") -> list[StoredTable]:
        return [self._table(table, name) for table in range(len(self._tables.rows))]

    def _adopt_edits(self) -> None:
        """Stores what the user wrote to the tensors of `split_optimizer_states`."""
        edits = [
            (state.table, edit) for state in self._dense_states if (edit := state.user_edits())
        ]
        for table, (rows, values) in edits:
            first = table.first_id
            stored = self._cache.ids_between(first, first + table.rows) - first
            cleared = np.setdiff1d(stored, rows)
            table.write(cleared, values.new_zeros(()).expand(len(cleared), *values.shape[1:]))
            table.write(rows, values)

    @property
    def ssd_db(self) -> RowDatabase:
        weights = self._records.fields["weights"]
        return RowDatabase(self._cache, weights, self.total_hash_size, self.max_D)

    def flush(self, force: bool = False) -> None:
        """Commits all rows, their states and the step: what the store reopens with after a crash.

        It costs nothing if nothing has changed, so `force` is never needed.
        """
        self._adopt_edits()
        self._cache.commit()

    def clear_cache(self) -> None:
        """Writes the cached rows back, and empties the cache."""
        self._adopt_edits()
        self._cache.empty()

    def create_rocksdb_hard_link_snapshot(self) -> Path | None:
        """Flushes, and returns a new `ssd_storage_directory` that holds this step for good.

        It is made of hard links, and is the caller's to delete. The DRAM back end has none.
        """
        self.flush()
        store = self._cache.store
        return store.export() if isinstance(store, RocksStore) else None

    def split_embedding_weights(
        self, no_snapshot: bool = True, should_flush: bool = False
    ) -> Split:
        return [PartiallyMaterializedTensor(t) for t in self._views(no_snapshot)], None, None, None

    def _views(self, no_snapshot: bool) -> list[StoredTable]:
        store = self._cache.store
        if not isinstance(store, RocksStore):
            self.flush()
            return self._all()
        if no_snapshot:
            is_readable = self.backend_type == BackendType.DRAM_SSD
            return [replace(table, is_readable=is_readable) for table in self._all()]
        self.flush()
        snapshot = store.snapshot()
        return [replace(table, source=snapshot) for table in self._all()]

    def debug_split_embedding_weights(self) -> list[Tensor]:
        """A copy of each whole table."""
        return [table.narrow(0, 0, table.rows) for table in self._all()]

    def split_optimizer_states(
        self,
        sorted_id_tensor: list[Tensor] | None = None,
        no_snapshot: bool = True,
        should_flush: bool = False,
    ) -> list[list[Tensor]]:
        self._adopt_edits()
        self._cache.write_back()
        names, count = list(self._optimizer.states), len(self._tables.rows)
        if sorted_id_tensor is None:
            dense = self._dense_states or self._make_dense_states()
            return [[state.values for state in dense[table::count]] for table in range(count)]
        ensure(
            len(sorted_id_tensor) == count,
            f"sorted_id_tensor has {len(sorted_id_tensor)} entries, but there are {count} tables",
        )
        rows = [
            self._table(t).rows_of(ids, "sorted_id_tensor")
            for t, ids in enumerate(sorted_id_tensor)
        ]
        return [[self._table(t, name).read(rows[t]) for name in names] for t in range(count)]

    def _make_dense_states(self) -> list[DenseState]:
        states = [DenseState(table) for name in self._optimizer.states for table in self._all(name)]
        store = self._cache.store
        ids = store.ids_between(0, self.total_hash_size if states else 0)
        for part in chunks(len(ids), store.size):
            _follow_all(states, ids[part], store.read(ids[part])[0])
        self._dense_states, self._cache.on_write = states, partial(_follow_all, states)
        return states

    def get_optimizer_state(
        self,
        sorted_id_tensor: list[Tensor] | None,
        no_snapshot: bool = True,
        should_flush: bool = False,
    ) -> list[dict[str, Tensor]]:
        """The same by name: ``momentum1``, ``momentum2`` and so on."""
        tables = self.split_optimizer_states(sorted_id_tensor, no_snapshot, should_flush)
        return [dict(zip(self._optimizer.states, states, strict=True)) for states in tables]

    def streaming_write_weight_and_id_per_table(
        self, weight_state: Tensor, opt_states: list[Tensor], id_tensor: Tensor, row_offset: int
    ) -> None:
        """Writes rows of one table, and their states. An id plus `row_offset` is a stacked row."""
        tables = self._all()
        offsets = [table.first_id - table.base for table in tables]
        ensure(row_offset in offsets, f"row_offset is {row_offset}, but the tables have {offsets}")
        # Tables can share an offset, and then the ids tell them apart.
        first = int(id_tensor.flatten()[0]) if id_tensor.numel() else 0
        fitting = [number for number, offset in enumerate(offsets) if offset == row_offset]
        table = max(fitting, key=lambda t: 0 <= first - tables[t].base < tables[t].rows)
        rows = tables[table].rows_of(id_tensor, "id_tensor")
        self._write_rows(table, rows, [weight_state, *opt_states])

    def _write_rows(self, table: int, rows: Ids, parts: list[Tensor]) -> None:
        names = ["weights", *self._optimizer.states]
        ensure(len(parts) == len(names), f"opt_states must have one tensor for each of {names[1:]}")
        for name, values in zip(names, parts, strict=True):
            width = 1 if self._records.fields[name].is_rowwise else self._tables.dims[table]
            ensure(
                values.numel() == len(rows) * width,
                f"{name} must be {len(rows)} rows of {width}, not {list(values.shape)}",
            )
        self._adopt_edits()
        for name, values in zip(names, parts, strict=True):
            own = self._table(table, name)
            own.write(rows, values if own.field.is_rowwise else values.reshape(-1, own.dim))

    def fetch_from_l1_sp_w_row_ids(
        self, row_ids: Tensor, only_get_optimizer_states: bool = False
    ) -> tuple[list[Tensor], Tensor]:
        """The cache's copy of stacked rows, or of each of their states, and which of them it has.

        The tensors are [ids, largest dimension] or [ids, 1], with zeros for the other rows.
        """
        records, held = self._cache.cached(checked_ids(row_ids, "row_ids", self.total_hash_size))
        names = self._optimizer.states if only_get_optimizer_states else ["weights"]
        parts = [self._records.fields[name].of(records, self.max_D) for name in names]
        parts = [part[:, None] if part.dim() == 1 else part for part in parts]
        return [part.to(row_ids.device) for part in parts], torch.tensor(
            held, device=row_ids.device
        )
