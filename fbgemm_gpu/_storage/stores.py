"""Stores keep records of one size under non-negative ids. This one keeps them in memory."""

from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

Ids = NDArray[np.int64]
Records = NDArray[np.uint8]  # [ids, bytes]
Mask = NDArray[np.bool_]


class StorageError(RuntimeError, OSError):
    """A store cannot be opened, read or written."""


class Store(Protocol):
    size: int  # of a record
    notes: dict[str, Any]  # as last committed

    def read(self, ids: Ids) -> tuple[Records, Mask]:
        """The records, zero for those that are absent, and which are present."""

    def write(self, ids: Ids, records: Records) -> None:
        """The ids must be distinct."""

    def delete(self, ids: Ids) -> None: ...

    def ids_between(self, first: int, end: int) -> Ids:
        """Ascending."""

    def commit(self, notes: dict[str, Any]) -> None:
        """Makes the records as they are now, and the notes, what the store reopens with."""

    def close(self) -> None: ...


def find_sorted(known: Ids, ids: Ids) -> tuple[Ids, Mask]:
    """Where each id is among ascending ones, and whether it is there at all."""
    if not len(known):
        return np.zeros_like(ids), np.zeros(len(ids), bool)
    places = np.searchsorted(known, ids).clip(max=len(known) - 1)
    return places, known[places] == ids


class MemoryStore:
    """The index is a few sorted runs of doubling sizes: 16 bytes an id, and no loop over ids."""

    def __init__(self, size: int, notes: dict[str, Any]) -> None:
        self.size, self.notes = size, notes
        self._records = np.zeros((1, size), np.uint8)
        self._runs: list[Ids] = []  # each [2, n]: ids and their slots
        self._free: Ids = np.zeros(0, np.int64)
        self._end = 0

    def _slots(self, ids: Ids) -> Ids:
        slots = np.full(len(ids), -1)
        for known, own in self._runs:
            places, found = find_sorted(known, ids)
            slots[found] = own[places[found]]
        return slots

    def read(self, ids: Ids) -> tuple[Records, Mask]:
        slots = self._slots(ids)
        records = self._records.take(slots, 0)
        records[slots < 0] = 0
        return records, slots >= 0

    def write(self, ids: Ids, records: Records) -> None:
        slots = self._slots(ids)
        if len(new := np.flatnonzero(slots < 0)):
            slots[new] = self._new_slots(len(new))
            run = np.stack([ids[new], slots[new]])
            while self._runs and self._runs[-1].shape[1] <= 2 * run.shape[1]:
                run = np.concatenate([self._runs.pop(), run], 1)
            self._runs.append(run.take(run[0].argsort(kind="stable"), 1))
        self._records[slots] = records

    def _new_slots(self, count: int) -> Ids:
        reused, self._free = self._free[:count], self._free[count:]
        first, self._end = self._end, self._end + count - len(reused)
        if self._end > len(self._records):
            # In place, so that a large block is remapped rather than copied.
            self._records.resize((self._end * 9 // 8, self.size), refcheck=False)
        return np.concatenate([reused, np.arange(first, self._end)])

    def delete(self, ids: Ids) -> None:
        slots = self._slots(ids)
        self._free = np.concatenate([self._free, slots[slots >= 0]])
        self._runs = [run.compress(~np.isin(run[0], ids), 1) for run in self._runs]

    def ids_between(self, first: int, end: int) -> Ids:
        parts = [known[slice(*np.searchsorted(known, [first, end]))] for known, _ in self._runs]
        return np.sort(np.concatenate([self._free[:0], *parts]))

    def commit(self, notes: dict[str, Any]) -> None:
        self.notes = notes

    def close(self) -> None:
        """The memory goes with the last view of the tables."""
