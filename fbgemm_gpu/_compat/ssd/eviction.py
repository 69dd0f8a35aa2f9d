"""When a key-value table drops rows, and which."""

import re
from pathlib import Path
from typing import Any

import numpy as np

from fbgemm_gpu._compat.options.storage import EvictionPolicy
from fbgemm_gpu._core.errors import ensure, finite_number
from fbgemm_gpu._storage import usage as _usage
from fbgemm_gpu._storage.cached_store import CachedStore, chunks
from fbgemm_gpu._storage.records import RecordLayout
from fbgemm_gpu._storage.stores import Ids, Mask, Records

NEVER, STEPS, MEMORY, MANUAL, ROWS, FREE_MEMORY = range(6)
AGE, COUNT, AGE_AND_COUNT, NORM, OLDER, SCORE = range(6)
_GIB = 1 << 30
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


def free_memory() -> int:
    found = re.search(r"MemAvailable:\s*(\d+) kB", Path("/proc/meminfo").read_text())
    assert found
    return int(found[1]) << 10


class Eviction:
    """A round is one pass over the stored rows, between two steps."""

    def __init__(
        self,
        policy: EvictionPolicy,
        cache: CachedStore,
        usage: _usage.Usage,
        layout: RecordLayout,
        dims: list[int],
    ) -> None:
        self.policy: Any = policy
        self._cache, self._usage, self._layout, self._dims = cache, usage, layout, dims
        self._checked_step, self._rests_until = 0, 0
        self._scores_decayed_at = _usage.seconds_now()

    def _is_pressed(self) -> bool:
        policy, mode = self.policy, self.policy.eviction_trigger_mode
        if mode == MEMORY:
            size = int(self._usage.counts().sum()) * self._layout.size
            return size > policy.eviction_mem_threshold_gb * _GIB
        if mode == ROWS:
            limits = np.array(policy.training_id_eviction_trigger_count)
            return bool(((self._usage.counts() > limits) & (limits > 0)).any())
        return mode == FREE_MEMORY and free_memory() < policy.eviction_free_mem_threshold_gb * _GIB

    def run_if_due(self, step: int) -> None:
        policy, mode = self.policy, self.policy.eviction_trigger_mode
        if mode in (STEPS, FREE_MEMORY):
            period = policy.eviction_step_intervals
            period = period if mode == STEPS else policy.eviction_free_mem_check_interval_batch
            if step % period or step == self._checked_step:
                return
            self._checked_step = step
        if mode == STEPS or (_usage.seconds_now() >= self._rests_until and self._is_pressed()):
            self.run()

    def run(self) -> None:
        policy, now = self.policy, _usage.seconds_now()
        if policy.eviction_trigger_mode == NEVER or policy.enable_ssd_writeback:
            return
        decays = now - self._scores_decayed_at >= policy.interval_for_feature_statistics_decay_s
        self._scores_decayed_at = now if decays else self._scores_decayed_at
        self._usage.forget_counts()
        for table in range(len(self._dims)):
            ids = self._cache.ids_between(*self._layout.first_ids[table : table + 2])
            self._cache.delete(ids[self._doomed(table, ids, now, decays)])
        rest = policy.interval_for_sufficient_eviction_s
        if self._is_pressed():
            rest = policy.interval_for_insufficient_eviction_s
        self._rests_until = _usage.seconds_now() + rest

    def _doomed(self, table: int, ids: Ids, now: int, decays_scores: bool) -> Mask:
        policy, strategy = self.policy, self.policy.eviction_strategy
        doomed, scores = np.zeros(len(ids), bool), np.zeros(len(ids), np.float32)
        if strategy == SCORE:
            if not policy.enable_eviction_for_feature_score_eviction_policy[table]:
                return doomed
            strategy = AGE if policy.ttls_in_mins and policy.ttls_in_mins[table] else SCORE
        rate = 1
        if strategy in (COUNT, AGE_AND_COUNT):
            rate = policy.counter_decay_rates[table]
        elif strategy == SCORE and decays_scores:
            rate = policy.feature_score_counter_decay_rates[table]
        for part in chunks(len(ids), self._layout.size):
            records = self._cache.read(ids[part])[0]
            uses = self._usage.of(records)["uses"]
            uses[:] = uses * rate if strategy == SCORE else np.floor(uses.astype(float) * rate)
            doomed[part], scores[part] = self._fails(strategy, table, records, now), uses
            if rate != 1:
                self._cache.write(ids[part][~doomed[part]], records[~doomed[part]])
        if strategy == SCORE and (kept := int(policy.training_id_keep_count[table])):
            doomed[scores.argsort(kind="stable")[:-kept]] = True
        return doomed

    def _fails(self, strategy: int, table: int, records: Records, now: int) -> Mask:
        """A limit of 0 dooms no row."""
        policy, usage = self.policy, self._usage.of(records)
        if strategy == NORM:
            weights = self._layout.fields["weights"].of(records, self._dims[table])
            return weights.float().norm(dim=1).numpy() < policy.l2_weight_thresholds[table]
        fails = np.full(len(records), strategy != SCORE)
        if strategy in (AGE, AGE_AND_COUNT, OLDER):
            limit = policy.ttls_in_mins[table] * 60
            fails &= (now - usage["time"].astype(np.int64) > limit) & (limit > 0)
        if strategy in (COUNT, AGE_AND_COUNT):
            fails &= usage["uses"] < policy.counter_thresholds[table]
        return fails
