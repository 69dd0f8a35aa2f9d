"""Rows on disk, behind one write-back cache. The cache is a row map.

A row's value is in the cache if it is there, else in the queue of those that wait to be written,
else in the store. A row is copied to its next place before it leaves the last, and each move is
one native call. So an interrupt or a full disk loses none, and the next call carries on.
"""

import _thread
import threading
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from queue import SimpleQueue
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fbgemm_gpu._storage.mapped import MappedRows, Placed
from fbgemm_gpu._storage.records import USAGE, FirstValues, RecordLayout
from fbgemm_gpu._storage.rocksdb import RocksStore, require_own_process
from fbgemm_gpu._storage.rowmap import RowMap, chunks, empty_map, times_of
from fbgemm_gpu._storage.stores import Ids, Mask, Records, StorageError, distinct
from fbgemm_gpu._weak import when_collected
from fbgemm_gpu.ops._atomic import at_once
from fbgemm_gpu.ops.rowmap._index import EACH_TIME

# In the cache, a row's usage is the batch that last used it, below a count of its updates.
_DIRTY = int(np.float32(1).view(np.int32)) << 32
# The least recently used of this many rows leaves.
_SAMPLED_PER_VICTIM, _LEAST_SAMPLE = 8, 4096
# After this many batches with no miss, a prefetch would only search for each row twice.
_WARM_BATCHES = 4
_MOST_WAITING = 8  # prefetched batches whose rows stay in the cache, however small it is


class _Reading:
    """Reads records on another thread. Unlike a future, it survives an interrupt anywhere."""

    def __init__(self, read: Callable[[Ids], tuple[Records, Mask]], ids: Ids, thread: int) -> None:
        self.ids, self._read, self._running = ids, read, threading.Lock()
        self._result: tuple[Records, Mask] | None = None
        self._is_done, self._thread = False, thread
        self._running.acquire()

    def run(self) -> None:
        with suppress(Exception):  # whoever needs the rows will meet the error again
            self._result = self._read(self.ids)
        self._is_done = True
        self._running.release()

    def result(self) -> tuple[Records, Mask] | None:
        # A collection of garbage may close the module on that very thread.
        if not self._is_done and self._thread != _thread.get_ident():
            self._running.acquire()
        return self._result


def _read_in_turn(readings: "SimpleQueue[_Reading | None]") -> None:
    deque(map(_Reading.run, iter(readings.get, None)), maxlen=0)


class StoredRows(MappedRows):
    """The cache holds `capacity` rows, or more for as long as the batches in flight need them."""

    def __init__(
        self, store: RocksStore, layout: RecordLayout, create: FirstValues, capacity: int
    ) -> None:
        super().__init__(layout, create, len(store.ends), keeps_usage_apart=True)
        self.store, self.capacity = store, capacity
        self.notes: Callable[[], dict[str, Any]] = dict  # what is committed with the rows
        self.on_search: Callable[[Tensor, Ids], None] | None = None  # ids, and those not cached
        self.is_open = True
        self.on_close: list[Callable[[], object]] = []
        self._clock = self._placed_at = self._upsets = self._warm_batches = self._waiting = 0
        self._unwritten: deque[tuple[Ids, Records]] = deque()
        self._reading: _Reading | None = None
        # A thread for each reading would leave its large buffers in one malloc arena after another.
        self._readings: SimpleQueue[_Reading | None] = SimpleQueue()
        self._reader = _thread.start_new_thread(_read_in_turn, (self._readings,))
        when_collected(self, self._readings.put, None)

    @property
    def version(self) -> object:
        """It stays while other rows come and go, so an update need not wait for a prefetch."""
        return self.map, self._upsets

    @property
    def usage(self) -> Tensor:
        return self.map.planes[-1].view(torch.int64)[:, 0]

    def estimated_rows(self) -> int:
        return len(self.map) + self.store.estimated_rows()

    def _drained(self, call: Callable[..., Any], *arguments: Any) -> Any:
        """Makes a call once the store has all the rows that have left the cache."""
        while self._unwritten:
            self.store.write(*self._unwritten[0])
            self._unwritten.popleft()
        return call(*arguments)

    def _on_store(self, call: Callable[..., Any], *arguments: Any) -> Any:
        with self.lock:
            self._settle()
            return self._drained(call, *arguments)

    def _settle(self) -> None:
        """Admits what a prefetch has read. That comes before any other use of those rows."""
        require_own_process()
        if not self.is_open:
            raise StorageError("the module has been closed")
        if (reading := self._reading) is not None:
            result, self._reading = reading.result(), None
            if result:
                self._admit(reading.ids, *result)

    def _admit(self, ids: Ids, records: Records, found: Mask) -> None:
        for part in chunks(len(ids), self.size):
            own, is_new = records[part], ~found[part]
            own[is_new] = self.create(ids[part][is_new])
            self.map.write(torch.from_numpy(ids[part]), self._clock, torch.from_numpy(own))

    def _make_room(self, count: int, in_flight: int) -> None:
        """Sends rows away, but none that the last `in_flight` searches found."""
        excess = len(self.map) + count - self.capacity
        if excess <= 0:
            return
        stride = max(self.map.end // max(_SAMPLED_PER_VICTIM * excess, _LEAST_SAMPLE), 1)
        ids, usage = self.map.listed(slice(self._clock % stride, None, stride))
        ages = times_of(self._clock - usage).numpy()
        oldest = np.flatnonzero(ages >= in_flight)
        if len(oldest) > excess:
            oldest = oldest[np.argpartition(-ages[oldest], excess)[:excess]]
        if (ages[oldest] <= (self._clock - self._placed_at) % 2**32).any():
            self._upsets += 1
        if len(dirty := ids[oldest][usage[oldest] >= _DIRTY].numpy()):
            self._unwritten.append((dirty, self.cached(dirty)[0]))
        self.map.remove(ids[oldest])

    def _search(self, ids: Tensor, dirties: bool, is_new: bool) -> tuple[Tensor, Tensor, Ids]:
        """The slots, the positions that have none, and their ids, for which it makes room."""
        self._settle()
        self._clock = (self._clock + 1) % 2**32
        slots, absent = self.map.find(ids, self._clock, EACH_TIME * dirties)
        missing = distinct(ids[absent].numpy())
        missing = missing[missing[:, 0] >= 0]
        if is_new:
            self._warm_batches = 0 if len(missing) else self._warm_batches + 1
            if self.on_search:
                self.on_search(ids, missing)
        self._make_room(len(missing), 1 + 2 * self._waiting)
        return slots, absent, missing

    def _resident(self, ids: Tensor, dirties: bool) -> Tensor:
        is_new, self._waiting = not self._waiting, max(self._waiting - 1, 0)
        slots, absent, missing = self._search(ids, dirties, is_new)
        if len(missing) or self._unwritten:
            self._admit(missing, *self._on_store(self.store.read, missing))
            slots[absent] = self.map.find(ids[absent], self._clock, EACH_TIME * dirties)[0]
        return slots

    @property
    def wants_prefetch(self) -> bool:
        return self._warm_batches < _WARM_BATCHES or self.on_search is not None

    def prefetch(self, ids: Tensor) -> None:
        """Starts to read a batch's rows."""
        with self.lock:
            self._waiting = min(self._waiting + 1, _MOST_WAITING)
            if len(missing := self._search(ids, False, True)[2]):
                reading = _Reading(partial(self._drained, self.store.read), missing, self._reader)
                start = partial(self._readings.put, reading)
                at_once(start, partial(setattr, self, "_reading", reading))

    def peek(self, ids: Tensor) -> Tensor:
        return self._resident(ids, dirties=False)

    def place(self, ids: Tensor, time: int, counts: int, admit: Callable[[Ids], Ids]) -> Placed:
        """Every id that has a table gets a row."""
        slots = self._resident(ids, dirties=True)
        self._placed_at, self._upsets = self._clock, self._upsets + 1
        if time < 0:
            return Placed(slots)
        halves, places = self.usage.numpy()[:, None].view(np.uint32), np.flatnonzero(slots)
        used = slots.numpy()[places]
        made = torch.from_numpy(distinct(ids.numpy()[places[halves[used, 0] == 0]]))
        self.announce(made)
        halves[used, 0] = time
        if counts:
            halves.view(np.float32)[used, 1] += 1
        return Placed(slots, made)

    def _exist(self, records: Records) -> Mask:
        """A row that was only read is in the cache, but a table that lists its rows has no such."""
        if field := self.layout.fields.get(USAGE):
            return records[:, field.start : field.start + 4].view(np.uint32)[:, 0] > 0
        return np.ones(len(records), bool)

    def read(self, ids: Ids) -> tuple[Records, Mask]:
        with self.lock:
            self._settle()
            records, held = self.cached(ids)
            found = held & self._exist(records)
            records[~held], found[~held] = self._on_store(self.store.read, ids[~held])
        return records, found

    def write(self, ids: Ids, records: Records) -> None:
        with self.lock:
            self.announce(torch.from_numpy(ids))
            self.write_usage(ids, records)

    def write_usage(self, ids: Ids, records: Records) -> None:
        own = torch.from_numpy(ids)
        with self.lock:
            self._settle()
            held = (self.map.find(own)[0] != 0).numpy()
            self._on_store(self.store.write, ids[~held], records[~held])
            self.map.write(own[held], _DIRTY | self._clock, torch.from_numpy(records[held]))

    def delete(self, ids: Ids) -> None:
        with self.lock:
            self._settle()
            self.announce(torch.from_numpy(ids))
            self._upsets += 1
            self._on_store(self.store.delete, ids)
            self.map.remove(torch.from_numpy(ids))

    def _dirty_ids(self) -> Ids:
        self._settle()
        ids, usage = self.map.listed()
        return distinct(ids[usage >= _DIRTY].numpy())

    def all_ids(self, count: int) -> Iterator[Ids]:
        with self.lock:
            dirty, known = self._dirty_ids(), RowMap(empty_map([], self.tables))
        known.write(torch.from_numpy(dirty))
        stored = dirty[:0]
        while len(stored := self._on_store(self.store.ids_after, stored[-1:], count)):
            yield stored[known.find(torch.from_numpy(stored))[1].numpy()]
        yield from np.split(dirty, range(count, len(dirty), count))

    def ids_of(self, table: int) -> Ids:
        with self.lock:
            dirty, stored = self._dirty_ids(), self._on_store(self.store.ids_of, table)
        return distinct(np.concatenate([stored, dirty[dirty[:, 0] == table, 1]]))

    def write_back(self) -> None:
        """Brings the store up to date. The rows stay in the cache."""
        with self.lock:
            dirty = self._dirty_ids()
            self._upsets += 1
            for part in chunks(len(dirty), self.size):
                self._on_store(self.store.write, dirty[part], self.cached(dirty[part])[0])
                slots = self.map.find(torch.from_numpy(dirty[part]))[0]
                self.map.usage[slots] = times_of(self.map.usage[slots])

    def commit(self) -> None:
        with self.lock:
            self.write_back()
            self._on_store(self.store.commit, self.store.notes | self.notes())

    def empty(self) -> None:
        with self.lock:
            self.write_back()
            self.map = self.new_map()

    def reopened_at(
        self, name: dict[str, Any]
    ) -> tuple[dict[str, Any], list[Callable[[], object]]]:
        """A commit's notes, and the calls that make its rows these. Hold `lock` until then."""
        self._settle()
        notes, calls = self._on_store(self.store.reopened_at, name)
        return notes, [*calls, partial(setattr, self, "map", self.new_map())]

    def close(self) -> None:
        """Commits, unless the store is temporary. If that fails, it stays open."""
        if self.store.is_inherited:
            return
        with self.lock:
            if self.is_open and not self.store.is_temporary:
                self.commit()
            self.abandon()

    def abandon(self) -> None:
        if not self.store.is_inherited:
            with self.lock:
                if self._reading:
                    self._reading.result()
                self.is_open = False
                self._readings.put(None)
                self.store.close()
                for call in self.on_close:
                    call()
