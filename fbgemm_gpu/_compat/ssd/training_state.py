"""The ways to read and write the rows of a stored training module, outside of a step."""

from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from fbgemm_gpu._compat.optimizers import Optimizer
from fbgemm_gpu._compat.options.storage import BackendType
from fbgemm_gpu._compat.ssd.materialized import PartiallyMaterializedTensor
from fbgemm_gpu._compat.ssd.pipeline import CacheCopies
from fbgemm_gpu._compat.ssd.source import StackedSource
from fbgemm_gpu._compat.ssd.windows import RowDatabase, StoredTable, checked_ids
from fbgemm_gpu._core.errors import ensure
from fbgemm_gpu._core.tables import Tables
from fbgemm_gpu._storage.saving import KeyedModule
from fbgemm_gpu._storage.stored import StoredRows
from fbgemm_gpu._storage.stores import Ids

Split = tuple[list[Any], list[Tensor] | None, list[Tensor] | None, list[Tensor] | None]


class StoredTrainingState(CacheCopies, KeyedModule):
    backend_type: BackendType
    max_D: int
    iter: Tensor
    total_hash_size: int
    _tables: Tables
    _source: StackedSource
    _optimizer: Optimizer
    _bases: list[int]
    _takes_any_id: bool

    def _table(self, table: int, name: str = "weights") -> StoredTable:
        rows, span = self._rows, self._source.spans[table]
        extent = span.first, self._tables.rows[table], span.dim
        ids: Any = {"base": self._bases[table], "number": table, "takes_any_id": self._takes_any_id}
        return StoredTable(rows, rows, rows.layout.fields[name], *extent, **ids)

    def _all(self, name: str = "weights") -> list[StoredTable]:
        return [self._table(table, name) for table in range(len(self._tables.rows))]

    def _adopt_edits(self) -> None:
        self._source.dense_states.adopt_edits()

    @property
    def ssd_db(self) -> RowDatabase:
        return RowDatabase(self._rows, self._source.stacking, self.total_hash_size)

    def flush(self, force: bool = False) -> None:
        """Commits all rows, their states and the step: what the store reopens with after a crash.

        It costs nothing if nothing has changed, so `force` is never needed.
        """
        self._adopt_edits()
        self._rows.commit()

    def close(self) -> None:
        """Commits and releases a store on disk, as the end of the module or the program does.

        If the commit fails, the store stays open.
        """
        if isinstance(self._rows, StoredRows) and self._rows.is_open:
            self._adopt_edits()
            self._rows.close()

    def clear_cache(self) -> None:
        """Writes the cached rows back, and empties the cache."""
        if isinstance(self._rows, StoredRows):
            self._rows.empty()

    def create_rocksdb_hard_link_snapshot(self) -> Path | None:
        """Flushes, and returns a new `ssd_storage_directory` that holds this step for good.

        It is made of hard links, and is the caller's to delete. The DRAM back end has none.
        """
        with self._rows.lock:
            self.flush()
            return self._rows.store.export() if isinstance(self._rows, StoredRows) else None

    def split_embedding_weights(
        self, no_snapshot: bool = True, should_flush: bool = False
    ) -> Split:
        return [PartiallyMaterializedTensor(t) for t in self._views(no_snapshot)], None, None, None

    def _views(self, no_snapshot: bool) -> list[StoredTable]:
        rows = self._rows
        if not isinstance(rows, StoredRows):
            return self._all()
        if no_snapshot:
            is_readable = self.backend_type == BackendType.DRAM_SSD
            return [replace(table, is_readable=is_readable) for table in self._all()]
        with rows.lock:
            self.flush()
            frozen: Any = {"source": rows.store.snapshot(), "first_values": rows.create}
        return [replace(table, **frozen) for table in self._all()]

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
        names, count = list(self._optimizer.states), len(self._tables.rows)
        if sorted_id_tensor is None:
            return self._source.dense_states.by_table()
        ensure(
            len(sorted_id_tensor) == count,
            f"sorted_id_tensor has {len(sorted_id_tensor)} entries, but there are {count} tables",
        )
        rows = [
            self._table(t).rows_of(ids, "sorted_id_tensor")
            for t, ids in enumerate(sorted_id_tensor)
        ]
        return [[self._table(t, name).read(rows[t]) for name in names] for t in range(count)]

    def get_optimizer_state(
        self,
        sorted_id_tensor: list[Tensor] | None,
        no_snapshot: bool = True,
        should_flush: bool = False,
    ) -> list[dict[str, Tensor]]:
        """The same by name: ``momentum1``, ``momentum2`` and so on.

        The states of whole tables come with ``iter``, if the optimizer reads its step.
        """
        tables = self.split_optimizer_states(sorted_id_tensor, no_snapshot, should_flush)
        is_whole = sorted_id_tensor is None and self._source.usage is None
        counts = {"iter": self.iter} if is_whole and self._optimizer.reads_steps else {}
        return [dict(zip(self._optimizer.states, own, strict=True)) | counts for own in tables]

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
            width = 1 if self._rows.layout.fields[name].is_rowwise else self._tables.dims[table]
            ensure(
                values.numel() == len(rows) * width,
                f"{name} must be {len(rows)} rows of {width}, not {list(values.shape)}",
            )
        with self._rows.lock:
            self._adopt_edits()
            for name, values in zip(names, parts, strict=True):
                own = self._table(table, name)
                own.write(rows, values if own.field.is_rowwise else values.reshape(-1, own.dim))
            self._source.dense_states.catch_up()

    def fetch_from_l1_sp_w_row_ids(
        self, row_ids: Tensor, only_get_optimizer_states: bool = False
    ) -> tuple[list[Tensor], Tensor]:
        """The cache's copy of stacked rows, or of each of their states, and which of them it has.

        The tensors are [ids, largest dimension] or [ids, 1], with zeros for the other rows.
        """
        rows = checked_ids(row_ids, "row_ids", self.total_hash_size)
        records, held = self._rows.cached(self._source.stacking.of_rows(rows))
        names = self._optimizer.states if only_get_optimizer_states else ["weights"]
        parts = [self._rows.layout.fields[name].of(records, self.max_D) for name in names]
        parts = [part[:, None] if part.dim() == 1 else part for part in parts]
        return [part.to(row_ids.device) for part in parts], torch.tensor(
            held, device=row_ids.device
        )
