"""A row cache in front of a store. Kernels see its lines as one more table."""

import os
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from fbgemm_gpu import _native
from fbgemm_gpu._core.errors import ensure
from fbgemm_gpu._storage.stores import Ids, Mask, Records, StorageError, Store, find_sorted
from fbgemm_gpu.ops.cache.directory import CONFLICTS, count_filling

ops = torch.ops.fbgemm
# Larger temporary arrays would stay in the heap, and count against the process's memory.
_CHUNK_BYTES = 1 << 20


class Plane(NamedTuple):
    """Bytes of a record that the cache keeps in an array of their own: of all ids, or some."""

    start: int
    size: int
    only: Callable[[Ids], Mask] | None = None


@dataclass
class Placement:
    """Where a batch's rows were put, and when."""

    ids: Tensor
    lines: Tensor
    time: int
    has_spill: bool
    inputs: Any = None  # what a prefetch keeps to know the batch again
    scores: Tensor | None = None  # for eviction, if a prefetch was given any


def chunks(count: int, record_bytes: int) -> Iterator[slice]:
    step = max(_CHUNK_BYTES // record_bytes, 1)
    return (slice(first, min(first + step, count)) for first in range(0, count, step))


class CachedStore:
    """Rows that find no way in their set spill into lines past the cache, until the next batch.

    So a whole batch is always resident. One thread reads and writes the store, in the order asked,
    while the caller computes. No order of calls can go wrong: a stale placement is made again.
    """

    def __init__(
        self,
        store: Store,
        planes: list[Plane],
        sets: int,
        ways: int,
        create: Callable[[Ids], Records],
    ) -> None:
        self.store, self._planes, self.create = store, planes, create
        self.size = store.size
        self.stats: Tensor | None = None
        self.on_write: Callable[[Ids, Records], None] | None = None
        self.on_edit: Callable[[Ids, Records], None] | None = None  # before part of one is set
        self.is_kept: Callable[[Records], Mask] | None = None  # whether a line is worth storing
        self.notes: Callable[[], dict[str, Any]] = dict  # what is committed with the rows
        self._is_uncommitted = True
        self.is_modified = False  # whether any line may differ from the store
        self.time = self._written_at = self._safe_from = 0
        self._spilled: Ids = np.zeros(0, np.int64)
        self._worker, self._owner = ThreadPoolExecutor(1, "fbgemm-store"), os.getpid()
        self._reading: tuple[Future[Any], Ids, Ids] | None = None
        self._writing: list[Future[None]] = []
        self._failure: str | None = None
        self._size = sets * ways
        self.arrays: list[Tensor] = []
        with torch.inference_mode(False):
            self.state = torch.empty(sets, ways, dtype=torch.int64, device="cpu")
            self.stamps = torch.empty_like(self.state)
        for tensor, value in ((self.state, -1), (self.stamps, 0)):
            _native.advise_huge_pages(tensor)
            tensor.fill_(value)
        self._state_version = self.state._version
        self._allocate(self._size + self._size // 8)

    @torch.inference_mode(False)
    def _allocate(self, capacity: int) -> None:
        """Spare lines take no memory until they are used."""
        arrays = [
            torch.empty(capacity, p.size, dtype=torch.uint8, device="cpu") for p in self._planes
        ]
        for number, array in enumerate(arrays):
            _native.advise_huge_pages(array)
            array[: self._size] = self.arrays[number][: self._size] if self.arrays else 0
        self.arrays, self.capacity = arrays, capacity

    def _parts(self, ids: Ids) -> Iterator[tuple[Records, Any, slice]]:
        for (start, size, only), array in zip(self._planes, self.arrays, strict=True):
            yield array.numpy(), only(ids) if only else slice(None), slice(start, start + size)

    def _gather(self, ids: Ids, lines: Ids) -> Records:
        records = np.zeros((len(ids), self.store.size), np.uint8)
        for part in chunks(len(ids), self.size):
            for array, own, columns in self._parts(ids[part]):
                records[part][own, columns] = array.take(lines[part][own], 0)
        return records

    def _scatter(self, ids: Ids, lines: Ids, records: Records) -> None:
        for array, own, columns in self._parts(ids):
            array[lines[own]] = records[own, columns]

    def check(self) -> None:
        if self._failure:
            raise StorageError(self._failure)
        ensure(os.getpid() == self._owner, "a store cannot be used in a forked process")

    @contextmanager
    def _whole(self) -> Iterator[None]:
        """Work that leaves rows in limbo if it stops halfway, after which nothing is committed."""
        try:
            yield
        except BaseException as error:
            self._failure = self._failure or (
                f"the module stopped while it moved rows ({error!r}). Close it and make a new "
                "one: a store on disk reopens at its last completed flush"
            )
            raise

    def _write_back(self, ids: Ids, lines: Ids) -> None:
        if self.is_modified and len(ids):
            records, self._is_uncommitted = self._gather(ids, lines), True
            if self.is_kept and not (kept := self.is_kept(records)).all():
                ids, records = ids[kept], records[kept]
            self._writing.append(self._worker.submit(self.store.write, ids, records))
            if self.on_write:
                self.on_write(ids, records)

    def _finish_reading(self) -> None:
        if self._reading:
            future, ids, lines = self._reading
            with self._whole():
                self._scatter(ids, lines, self.completed(ids, *future.result()))
                self._reading = None

    def _finish_writing(self, spared: int = 0) -> None:
        while self._writing and (len(self._writing) > spared or self._writing[0].done()):
            with self._whole():
                self._writing.pop(0).result()

    def settle(self) -> None:
        """Waits until the caller may use the store itself."""
        self.check()
        self._finish_writing()
        self._finish_reading()
        self._notice_purge()

    def _notice_purge(self) -> None:
        # TorchRec empties the cache by writing to its state.
        if self.state._version != self._state_version:
            self._state_version = self.state._version
            self._spilled, self._safe_from = self._spilled[:0], self.time + 1

    def completed(self, ids: Ids, records: Records, found: Mask) -> Records:
        """With the first values of the rows that were never written."""
        new = np.flatnonzero(~found)
        for part in chunks(len(new), self.size):
            records[new[part]] = self.create(ids[new[part]])
        return records

    def place(self, ids: Tensor, keep_from: int | None = None) -> Placement:
        """Starts to load a batch. The rows of placements made from time `keep_from` on stay."""
        self.check()
        self._finish_reading()
        self._finish_writing(spared=1)
        self._notice_purge()
        self.time += 1
        keep_from = min(keep_from or self.time, self.time)
        self._safe_from = max(self._safe_from, keep_from)
        with self._whole():
            lines, misses = ops._cache_admit.default(
                ids, -1, self.state, self.stamps, False, self.time, keep_from, None
            )
            self._state_version = self.state._version
            if self.stats is not None:
                count_filling(self.stats, ids, misses)
            if len(self._spilled):
                self._write_back(self._spilled, np.arange(len(self._spilled)) + self._size)
                self._spilled = self._spilled[:0]
            if len(misses):
                self._load(ids.numpy(), lines.numpy(), *misses.numpy().T.copy())
        return Placement(ids, lines, self.time, len(self._spilled) > 0)

    def _load(self, ids: Ids, lines: Any, absent: Ids, taken: Ids, displaced: Ids) -> None:
        self._spilled = absent[taken < 0]
        if count := len(self._spilled):
            if self._size + count > self.capacity:
                self._allocate(self._size + 2 * count)
            taken[taken < 0] = np.arange(count) + self._size
            waiting = np.flatnonzero((lines < 0) & (ids >= 0))
            lines[waiting] = np.searchsorted(self._spilled, ids[waiting]) + self._size
            if self.stats is not None:
                self.stats[CONFLICTS] += len(waiting)
        self._reading = self._worker.submit(self.store.read, absent), absent, taken
        self._write_back(displaced[displaced >= 0], taken[displaced >= 0])

    def ready(self, placement: Placement, keep_from: int | None = None) -> Placement:
        """The same batch, with all of its rows in their lines."""
        self.check()
        self._notice_purge()
        if placement.time < (self.time if placement.has_spill else 0) or (
            placement.time < self._safe_from
        ):
            placement = self.place(placement.ids, keep_from)
        if placement.time == self.time:
            self._finish_reading()
        return placement

    def _lines_of(self, ids: Ids) -> Ids:
        lines = ops._cache_find(torch.from_numpy(ids), -1, self.state).numpy()
        places, is_spilled = find_sorted(self._spilled, ids)
        return np.where(is_spilled, places + self._size, lines)

    def _resident(self, since: int) -> tuple[Ids, Ids]:
        held = self.state.numpy().ravel()
        lines = np.flatnonzero((held >= 0) & (self.stamps.numpy().ravel() > since))
        spare = np.arange(len(self._spilled)) + self._size
        return np.concatenate([held[lines], self._spilled]), np.concatenate([lines, spare])

    def cached(self, ids: Ids) -> tuple[Records, Mask]:
        """The records in the cache, zero for the others, and which those are."""
        self.settle()
        lines = self._lines_of(ids)
        records, held = np.zeros((len(ids), self.store.size), np.uint8), lines >= 0
        records[held] = self._gather(ids[held], lines[held])
        return records, held

    def read(self, ids: Ids) -> tuple[Records, Mask]:
        """As the store's, but from the cache where that has the row."""
        records, held = self.cached(ids)
        found = held.copy()
        records[~held], found[~held] = self.store.read(ids[~held])
        return records, found

    def write(self, ids: Ids, values: Records, start: int = 0) -> None:
        """Sets bytes of records, in store and cache. Of equal ids the last one counts."""
        self.settle()
        ids, last = np.unique(ids[::-1], return_index=True)
        for part in chunks(len(ids), self.store.size):
            own, records = ids[part], values[::-1][last[part]]
            if records.shape[1] < self.store.size:
                records, given = self.completed(own, *self.read(own)), records
                if self.on_edit:
                    self.on_edit(own, records)
                records[:, start : start + given.shape[1]] = given
            lines, self._is_uncommitted = self._lines_of(own), True
            with self._whole():
                self.store.write(own, records)
                self._scatter(own[lines >= 0], lines[lines >= 0], records[lines >= 0])
            if self.on_write:
                self.on_write(own, records)

    def delete(self, ids: Ids) -> None:
        self.write_back()
        lines, self._is_uncommitted = self._lines_of(ids), True
        with self._whole():
            self.store.delete(ids)
            self.state.numpy().ravel()[lines[(lines >= 0) & (lines < self._size)]] = -1
            self._spilled = self._spilled[:0]

    def ids_between(self, first: int, end: int) -> Ids:
        self.write_back()
        return self.store.ids_between(first, end)

    def write_back(self) -> None:
        """Brings the store up to date. Rows stay resident."""
        self.settle()
        if self.is_modified:
            ids, lines = self._resident(self._written_at)
            for part in chunks(len(ids), self.store.size):
                self._write_back(ids[part], lines[part])
                self._finish_writing(spared=1)
            self._finish_writing()
        # A batch that is still to be trained is placed again, which stamps its lines as modified.
        self._written_at, self._safe_from, self.is_modified = self.time, self.time + 1, False

    def commit(self) -> None:
        self.write_back()
        if (notes := self.store.notes | self.notes()) != self.store.notes or self._is_uncommitted:
            self.store.commit(notes)
            self._is_uncommitted = False

    def empty(self) -> None:
        self.write_back()
        self.state.fill_(-1)

    def close(self) -> None:
        if os.getpid() == self._owner:
            self._failure = "the module has been closed"
            self._worker.shutdown(cancel_futures=True)
            self.store.close()
