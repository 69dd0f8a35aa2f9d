"""Follows which rows of a training module change, and reads them."""

import weakref
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fbgemm_gpu._core.errors import ensure
from fbgemm_gpu._core.locks import ForkSafeLock
from fbgemm_gpu._core.rows import Batch, Result, Rows, RowSource
from fbgemm_gpu._core.tables import state_of
from fbgemm_gpu._storage.keyed import KeyedSource, stacked_spans
from fbgemm_gpu._storage.rowmap import RowMap, empty_map
from fbgemm_gpu._storage.stacking import Stacking
from fbgemm_gpu._storage.stores import Ids, Mask, distinct


class Changes:
    """The ids that have changed since the mark `known_since`, each with the mark that follows it.

    It costs time and memory only for those. Before mark 1 it knows nothing, and notes nothing.
    """

    def __init__(self, rows_held: Callable[[], int], tables: int = 0) -> None:
        self.mark, self.known_since, self._rows_held, self._tables = 0, 1, rows_held, tables
        self._marks = self._no_marks()

    def _no_marks(self) -> RowMap:
        return RowMap(empty_map([], self._tables))

    def note(self, ids: Tensor | None) -> None:
        # Where rows come and go and nobody asks, the list would outgrow the table.
        extra = len(self._marks) - 2**16
        if ids is None or (extra > 0 and extra > 2 * self._rows_held()):
            self.known_since = self.mark + 1
            self._marks = self._no_marks()
        elif self.known_since <= self.mark:
            absent = self._marks.find(ids, self.mark + 1)[1]
            self._marks.write(ids[absent].long(), self.mark + 1)

    def since(self, mark: int) -> Ids:
        """Ascending. It forgets what came before that mark."""
        ids, marks = self._marks.listed()
        kept, is_later = self._no_marks(), marks > mark
        kept.write(ids[is_later], marks[is_later])
        self.known_since = mark
        self._marks = kept
        return distinct(ids[is_later].numpy())


class KeyedTables:
    def __init__(self, source: KeyedSource) -> None:
        self._rows, self.spans, self.lock = source.rows, source.spans, source.rows.lock
        self.changes = Changes(source.rows.estimated_rows, source.rows.tables)
        source.rows.watchers.add(self.changes)

    def catch_up(self) -> None:
        """Nothing to do: each change was announced."""

    def all_ids(self) -> Ids:
        return distinct(np.concatenate(list(self._rows.all_ids(1 << 20))))

    def weights(self, table: int, ids: Ids) -> tuple[Tensor, Mask]:
        """The rows of those ids that have one, and which those are."""
        records, found = self._rows.read(ids)
        return self._rows.layout.fields["weights"].of(records[found], self.spans[table].dim), found


class _Watched:
    """A row source that tells of the rows that it updates."""

    def __init__(self, source: RowSource, tables: "FixedTables") -> None:
        self.source, self._tables = source, weakref.ref(tables)

    def read(self, batch: Batch, kernel: Callable[[Rows, Batch], Result]) -> Result:
        return self.source.read(batch, kernel)

    def write(self, batch: Batch, kernel: Callable[[Rows, Batch], None]) -> None:
        if (tables := self._tables()) is None:
            return self.source.write(batch, kernel)
        return tables.update(batch, lambda: self.source.write(batch, kernel))


class FixedTables:
    """Whatever changes the weights past their step, such as a load, counts as changing all rows."""

    def __init__(self, module: Any) -> None:
        self._module, tables, self.lock = module, module._tables, ForkSafeLock()
        ensure(module._own_weights().is_floating_point(), "deltas are made from tables of floats")
        self.spans = stacked_spans(tables.rows, tables.dims, [0] * len(tables.rows))
        *firsts, self._count = tables.row_offsets
        self._stacking = Stacking(firsts, tables.by_feature(tables.rows), -1, skip_pruned=False)
        self.changes = Changes(lambda: self._count)
        self._step: Any = None
        self._seen: object = None

    def _state(self) -> object:
        weights, learner = self._module._own_weights(), self._module._step.learner
        updates = learner.count_updates() if hasattr(learner, "count_updates") else 0
        return state_of(weights), updates

    def catch_up(self) -> None:
        module = self._module
        module._settle()  # the replays of a CUDA graph count as updates
        if self._seen != self._state():
            self.changes.note(None)
            self._seen = self._state()
        # An optimizer with a schedule changes whole tables, which the count of updates shows.
        if self._step is not module._step and getattr(module._step.learner, "schedule", 0) is None:
            self._step = module._step
            self._step.source = _Watched(self._step.source, self)
            module._compiled._is_traceable = False  # the notes are kept in Python

    def update(self, batch: Batch, write: Callable[[], None]) -> None:
        with self.lock:
            self.catch_up()
            ids = self._stacking.ids_of(batch.indices, batch.offsets, batch.blocks, batch.bounds)[0]
            self.changes.note(ids.cpu())
            write()
            self._seen = self._state()

    def all_ids(self) -> Ids:
        return np.arange(self._count)

    def weights(self, table: int, ids: Ids) -> tuple[Tensor, Mask]:
        rows = self._module.split_embedding_weights()[table]
        numbers = torch.from_numpy(ids - self.spans[table].first).to(rows.device)
        return rows[numbers].cpu(), np.ones(len(ids), bool)
