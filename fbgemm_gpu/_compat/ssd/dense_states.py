"""The optimizer's states of whole tables as plain tensors, which TorchRec keeps and loads into."""

import numpy as np
import torch
from torch import Tensor

from fbgemm_gpu._core.errors import UsageError
from fbgemm_gpu._storage.keyed import Span
from fbgemm_gpu._storage.mapped import MappedRows
from fbgemm_gpu._storage.rowmap import chunks
from fbgemm_gpu._storage.stacking import PairedStacking
from fbgemm_gpu._storage.stores import Ids, Records, distinct
from fbgemm_gpu.ops._atomic import makes_lasting_tensors


class DenseStates:
    """They follow each update, so what a user writes to them is all that can differ."""

    def __init__(self, rows: MappedRows, spans: list[Span], stacking: PairedStacking) -> None:
        self._rows, self._spans, self._pairs_of = rows, spans, stacking.of_rows
        self._memory: dict[str, Records] = {}
        self._values: dict[str, Tensor] = {}
        self._versions: dict[str, int] = {}
        self._behind: list[Tensor | None] = []

    @makes_lasting_tensors
    def _allocate(self) -> None:
        layout, count = self._rows.layout, self._spans[-1].last + 1
        fields = {name: own for name, own in layout.fields.items() if name != "weights"}
        try:
            # NumPy's zeros take memory only where they are written.
            memory = {
                k: np.zeros((count + 1, f.size(layout.dim)), np.uint8) for k, f in fields.items()
            }
        except (MemoryError, ValueError):
            raise UsageError(
                f"the state of {count} rows is too large for one tensor: name the rows in "
                "sorted_id_tensor"
            ) from None
        values = {k: torch.from_numpy(own).view(fields[k].dtype) for k, own in memory.items()}
        self._behind = list(map(torch.from_numpy, self._rows.all_ids(1 << 20)))
        self._versions = {k: own._version for k, own in values.items()}
        self._rows.watchers.add(self)
        self._memory, self._values = memory, values

    def by_table(self) -> list[list[Tensor]]:
        with self._rows.lock:
            if not self._values and len(self._rows.layout.fields) > 1:
                self._allocate()
            self.adopt_edits()
        fields = self._rows.layout.fields
        return [
            [
                values[first : last + 1, 0 if fields[name].is_rowwise else slice(dim)]
                for name, values in self._values.items()
            ]
            for first, last, _, dim, _ in self._spans
        ]

    def note(self, ids: Tensor | None) -> None:
        self._behind.append(ids)

    def _nonzero_or_stored(self, name: str) -> Ids:
        nonzero = self._pairs_of(np.flatnonzero(self._memory[name].any(1)))
        return self._shown(distinct(np.concatenate([nonzero, *self._rows.all_ids(1 << 20)])))

    def _shown(self, ids: Ids) -> Ids:
        """Those within their tables' rows."""
        is_stacked = (ids[:, 1] >= 0) & (ids[:, 1] <= self._spans[-1].last)
        return ids[is_stacked & (self._pairs_of(ids[:, 1])[:, 0] == ids[:, 0])]

    def catch_up(self, _: object = None) -> None:
        if not self._behind:
            return
        with self._rows.lock:
            for noted in self._behind:
                shown = None if noted is None else self._shown(noted.numpy())
                for name, memory in self._memory.items():
                    ids = self._nonzero_or_stored(name) if shown is None else shown
                    for part in chunks(len(ids), memory.shape[1] + 8):
                        memory[ids[part, 1]] = self._rows.field_of(ids[part], name)
            self._behind = []

    def adopt_edits(self) -> None:
        """Stores what the user has written to the tensors."""
        for name, values in self._values.items():
            if values._version != self._versions[name]:
                with self._rows.lock:
                    ids, start = self._nonzero_or_stored(name), self._rows.layout.fields[name].start
                    for part in chunks(len(ids), self._rows.size):
                        self._rows.edit(ids[part], self._memory[name][ids[part, 1]], start)
                    self._versions[name] = values._version
        self.catch_up()
