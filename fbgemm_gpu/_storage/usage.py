"""When, and how much, each row of a key-value table was used. It is part of the row's record."""

import time
from typing import Any

import numpy as np

from fbgemm_gpu._storage.cached_store import CachedStore, Placement
from fbgemm_gpu._storage.records import RecordLayout, tables_of
from fbgemm_gpu._storage.stores import Ids, Mask, Records

FIELD = "usage"
# A Unix time, which is 0 for a row that does not exist, and a count of batches or a score.
_USAGE = np.dtype([("time", "<u4"), ("uses", "<f4")])
_PRESENT = 1 << 31


def seconds_now() -> int:
    return int(time.time())


class Usage:
    """A row exists once it is trained or written. One that is only read never reaches the store."""

    def __init__(self, cache: CachedStore, layout: RecordLayout, is_scored: bool) -> None:
        self._cache, self._first_ids, self.is_scored = cache, layout.first_ids, is_scored
        self._start = layout.fields[FIELD].start
        self._plane = list(layout.fields).index(FIELD)
        self._counts: Ids | None = None
        cache.is_kept, cache.on_edit = self._exists, self.stamp

    def of(self, records: Records) -> Any:
        """A view, with the fields `time` and `uses`."""
        return records[:, self._start : self._start + _USAGE.itemsize].view(_USAGE)[:, 0]

    def _exists(self, records: Records) -> Mask:
        return self.of(records)["time"] > 0

    def counts(self) -> Ids:
        """The rows that each table has."""
        if self._counts is None:
            ids = self._cache.ids_between(0, self._first_ids[-1])
            self._counts = np.diff(np.searchsorted(ids, self._first_ids))
        return self._counts

    def forget_counts(self) -> None:
        self._counts = None

    def _count_new(self, ids: Ids) -> None:
        if self._counts is not None and len(ids):
            np.add.at(self._counts, tables_of(self._first_ids, np.unique(ids)), 1)

    def stamp(self, ids: Ids, records: Records) -> None:
        """For records that are about to be written."""
        self._count_new(ids[~self._exists(records)])
        self.of(records)["time"] = seconds_now()

    def touch(self, placement: Placement, is_counted: bool, scores: Any = None) -> None:
        """Stamps a resident batch's rows. Counting adds its scores, or else 1 to each row."""
        usage = self._cache.arrays[self._plane].numpy().view(_USAGE)[:, 0]
        used = placement.lines.numpy() >= 0
        lines = placement.lines.numpy()[used]
        self._cache.is_modified = True
        self._count_new(placement.ids.numpy()[used][usage["time"][lines] == 0])
        usage["time"][lines] = seconds_now()
        if is_counted and self.is_scored:
            amounts = np.ones(len(lines), np.float32) if scores is None else scores[used]
            np.add.at(usage["uses"], lines, amounts)
        elif is_counted:
            usage["uses"][lines] += 1

    def words_of(self, records: Records) -> Ids:
        """FBGEMM's form: the time in the low half, then 31 bits of count or score, then a 1."""
        usage = self.of(records)
        uses = usage["uses"].clip(0, None)
        bits = uses.view(np.uint32) if self.is_scored else uses.astype(np.uint32)
        return ((bits | np.uint32(_PRESENT)).astype(np.int64) << 32) | usage["time"]

    def restore(self, records: Records, words: Ids) -> None:
        """Undoes `words_of`, for records that are stamped. A word with no time changes nothing."""
        usage, times = self.of(records), words.astype(np.uint32)
        bits = (words >> 32 & _PRESENT - 1).astype(np.uint32)
        uses = np.nan_to_num(bits.view(np.float32)) if self.is_scored else bits
        usage["time"][times > 0], usage["uses"][times > 0] = times[times > 0], uses[times > 0]
