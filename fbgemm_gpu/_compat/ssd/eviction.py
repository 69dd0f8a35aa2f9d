"""When a key-value table drops rows, and which."""

import re
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
from torch import Tensor

from fbgemm_gpu._compat.options.storage import EvictionPolicy
from fbgemm_gpu._compat.ssd import usage as _usage
from fbgemm_gpu._core.errors import ensure, finite_number
from fbgemm_gpu._storage.mapped import MappedRows
from fbgemm_gpu._storage.stored import StoredRows
from fbgemm_gpu._storage.stores import Ids, Mask, Records

NEVER, STEPS, MEMORY, MANUAL, ROWS, FREE_MEMORY = range(6)
AGE, COUNT, AGE_AND_COUNT, NORM, OLDER, SCORE = range(6)
_GIB = 1 << 30
# The records that a step looks at take some milliseconds to read.
_BYTES_IN_A_STEP, _ROWS_IN_A_STEP_ON_DISK = 4 << 20, 2048
_BY_TABLE = (
    *("counter_thresholds", "ttls_in_mins", "counter_decay_rates", "l2_weight_thresholds"),
    *("feature_score_counter_decay_rates", "enable_eviction_for_feature_score_eviction_policy"),
    *("training_id_eviction_trigger_count", "training_id_keep_count"),
)


def check_policy(policy: EvictionPolicy, tables: int) -> None:
    policy.validate()
    for name in _BY_TABLE:
        if (values := getattr(policy, name)) is not None:
            ensure(
                len(values) == tables,
                f"{name} has {len(values)} entries, but there are {tables} tables",
            )
            for value in values:
                finite_number(value, f"an entry of {name}", 0)
    if policy.eviction_trigger_mode == FREE_MEMORY:
        name = "eviction_free_mem_check_interval_batch"
        finite_number(getattr(policy, name), name, 1)
        ensure(sys.platform == "linux", "eviction_trigger_mode 5 reads Linux's /proc/meminfo")


def free_memory() -> int:
    found = re.search(r"MemAvailable:\s*(\d+) kB", Path("/proc/meminfo").read_text())
    assert found
    return int(found[1]) << 10


class Eviction:
    """A round is one pass over the rows. Each training step takes it a little further."""

    def __init__(
        self,
        policy: EvictionPolicy,
        rows: MappedRows,
        usage: _usage.Usage,
        dims: list[int],
        steps: Tensor,
    ) -> None:
        self.policy: Any = policy
        self._rows, self._usage, self._dims, self._steps = rows, usage, np.array(dims), steps
        self.rows_made = 0  # by the last step, which a round must outrun
        self._share = max(_BYTES_IN_A_STEP // max(rows.size, 128), 1)
        self._share = _ROWS_IN_A_STEP_ON_DISK if isinstance(rows, StoredRows) else self._share
        self._scores_decayed_at = _usage.seconds_now()
        self.restart()

    def restart(self) -> None:
        """For rows and steps that have just been loaded."""
        self._round: Iterator[int] | None = None
        self._checked_step, self._rests_until = max(int(self._steps) - 1, 0), 0
        self._usage.forget_counts()

    def _is_pressed(self) -> bool:
        policy, mode = self.policy, self.policy.eviction_trigger_mode
        if mode == MEMORY:
            size = int(self._usage.counts().sum()) * self._rows.size
            return size > policy.eviction_mem_threshold_gb * _GIB
        if mode == ROWS:
            limits = np.array(policy.training_id_eviction_trigger_count)
            return bool(((self._usage.counts() > limits) & (limits > 0)).any())
        return mode == FREE_MEMORY and free_memory() < policy.eviction_free_mem_threshold_gb * _GIB

    def _is_due(self) -> bool:
        policy, mode = self.policy, self.policy.eviction_trigger_mode
        if mode in (STEPS, FREE_MEMORY):
            period = policy.eviction_step_intervals
            period = period if mode == STEPS else policy.eviction_free_mem_check_interval_batch
            checked, self._checked_step = self._checked_step, int(self._steps)
            if self._checked_step // period == checked // period:
                return False
        return mode == STEPS or (_usage.seconds_now() >= self._rests_until and self._is_pressed())

    def advance(self) -> None:
        """Starts a round if one is due, and does one step's share of it."""
        with self._rows.lock:
            if self._round is None and self._is_due():
                self._round = self._pass()
            self.go_on()

    def go_on(self, count: float = 0) -> bool:
        """Takes the round that many rows further, or one step's share. True if it is not over."""
        count = count or max(self._share, 2 * self.rows_made)
        with self._rows.lock:
            while self._round is not None and count > 0:
                if (done := next(self._round, None)) is None:
                    self._round = None
                count -= done or 0
        return self._round is not None

    def run(self) -> None:
        """Makes a whole round, or the rest of one."""
        with self._rows.lock:
            self._round = self._round or self._pass()
            self.go_on(np.inf)

    def _by_table(self, name: str) -> Any:
        return np.array(getattr(self.policy, name) or [0] * len(self._dims), float)

    def _drop(self, ids: Ids) -> None:
        self._rows.delete(ids)
        self._usage.count(ids, -1)

    def _pass(self) -> Iterator[int]:
        """Yields how many rows it has looked at since it last did."""
        policy, now = self.policy, _usage.seconds_now()
        if policy.eviction_trigger_mode == NEVER or policy.enable_ssd_writeback:
            return
        decays = now - self._scores_decayed_at >= policy.interval_for_feature_statistics_decay_s
        self._scores_decayed_at = now if decays else self._scores_decayed_at
        strategy, rates = policy.eviction_strategy, np.ones(len(self._dims))
        is_on = self._by_table("enable_eviction_for_feature_score_eviction_policy") > 0
        is_ranked = is_on & (self._by_table("ttls_in_mins") == 0) & (strategy == SCORE)
        if strategy in (COUNT, AGE_AND_COUNT):
            rates = self._by_table("counter_decay_rates")
        elif decays:
            rates = np.where(is_ranked, self._by_table("feature_score_counter_decay_rates"), 1)
        ranked = []
        for ids in self._rows.all_ids(self._share):
            records, found = self._rows.read(ids)
            ids, records = (ids, records) if found.all() else (ids[found], records[found])
            tables, uses = ids[:, 0], self._usage.of(records)["uses"]
            decayed = uses * rates[tables]
            uses[:] = decayed if strategy == SCORE else np.floor(decayed)
            fails = self._fails(tables, records, now) & (is_on[tables] | (strategy != SCORE))
            self._drop(ids[fails])
            if (kept := ~fails & (rates[tables] != 1)).any():
                self._rows.write_usage(ids[kept], records[kept])
            ranked.append((ids[is_ranked[tables]], uses[is_ranked[tables]]))
            yield len(found)
        if is_ranked.any() and ranked:
            yield from self._drop_least(*map(np.concatenate, zip(*ranked, strict=True)))
        rest = policy.interval_for_sufficient_eviction_s
        if self._is_pressed():
            rest = policy.interval_for_insufficient_eviction_s
        self._rests_until = _usage.seconds_now() + rest

    def _drop_least(self, ids: Ids, scores: Any) -> Iterator[int]:
        tables = ids[:, 0]
        order = tables.astype(np.min_scalar_type(len(self._dims))).argsort(kind="stable")
        parts = np.split(order, np.cumsum(np.bincount(tables, minlength=len(self._dims))))
        for own, kept in zip(parts, self.policy.training_id_keep_count, strict=False):
            if 0 < (kept := int(kept)) < len(own):
                doomed = ids[own[scores[own].argpartition(-kept)[:-kept]]]
                for part in np.split(doomed, range(self._share, len(doomed), self._share)):
                    self._drop(part[self._rows.read(part)[1]])
                    yield len(part)

    def _fails(self, tables: Ids, records: Records, now: int) -> Mask:
        """A limit of 0 dooms no row."""
        strategy, usage = self.policy.eviction_strategy, self._usage.of(records)
        if strategy == NORM:
            layout = self._rows.layout
            weights = layout.fields["weights"].of(records, layout.dim).float()
            if self._dims.min() < layout.dim:
                weights.numpy()[np.arange(layout.dim) >= self._dims[tables, None]] = 0
            return weights.norm(dim=1).numpy() < self._by_table("l2_weight_thresholds")[tables]
        fails = np.ones(len(records), bool)
        if strategy != COUNT:
            limits = self._by_table("ttls_in_mins")[tables] * 60
            fails &= (now - usage["time"].astype(np.int64) > limits) & (limits > 0)
        if strategy in (COUNT, AGE_AND_COUNT):
            fails &= usage["uses"] < self._by_table("counter_thresholds")[tables]
        return fails
