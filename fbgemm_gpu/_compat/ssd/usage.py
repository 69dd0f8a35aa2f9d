"""When, and how much, each row of a key-value table was used. It is part of the row's record."""

import time
from typing import Any

import numpy as np
from torch import Tensor

from fbgemm_gpu._storage.mapped import MappedRows
from fbgemm_gpu._storage.records import USAGE
from fbgemm_gpu._storage.rowmap import uses_of
from fbgemm_gpu._storage.stores import Ids, Records, distinct

# A Unix time, which is 0 for a row that does not exist, and a count of batches or a score.
_HALVES = np.dtype([("time", "<u4"), ("uses", "<f4")])
_PRESENT = 1 << 31


def seconds_now() -> int:
    return int(time.time())


class Usage:
    def __init__(self, rows: MappedRows, is_scored: bool) -> None:
        self._rows, self.is_scored = rows, is_scored
        self._start = rows.layout.fields[USAGE].start
        self._counts: Ids | None = None
        rows.on_edit = self.stamp

    def of(self, records: Records) -> Any:
        """A view, with the fields `time` and `uses`."""
        return records[:, self._start : self._start + _HALVES.itemsize].view(_HALVES)[:, 0]

    def counts(self) -> Ids:
        """The rows that each table has."""
        if self._counts is None:
            tables = [ids[:, 0].astype(np.int16) for ids in self._rows.all_ids(1 << 20)]
            self._counts = np.bincount(np.concatenate(tables), minlength=self._rows.tables)
        return self._counts

    def forget_counts(self) -> None:
        self._counts = None

    def count(self, ids: Ids, sign: int) -> None:
        """For distinct rows that come or go."""
        if self._counts is not None and len(ids):
            self._counts += sign * np.bincount(ids[:, 0], minlength=len(self._counts))

    def stamp(self, ids: Ids, records: Records) -> None:
        """For records that are about to be written."""
        self.count(distinct(ids[self.of(records)["time"] == 0]), 1)
        self.of(records)["time"] = seconds_now()

    def add_scores(self, slots: Tensor, scores: Tensor | None) -> None:
        """Each lookup adds its score, or 1. Slot 0 stands for an index that is in no bag."""
        used = slots.numpy() != 0
        amounts = np.float32(1) if scores is None else scores.numpy()[used]
        np.add.at(uses_of(self._rows.usage).numpy(), slots.numpy()[used], amounts)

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
