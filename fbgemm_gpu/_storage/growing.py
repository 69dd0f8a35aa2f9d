"""Which ids get a row in a table that grows, and which rows leave it."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from fbgemm_gpu._core.errors import ensure, finite_number, whole_number
from fbgemm_gpu._core.rows import Batch
from fbgemm_gpu._storage.keyed import KeyedSource, Located, Span, Use
from fbgemm_gpu._storage.mapped import MappedRows, Placed
from fbgemm_gpu._storage.rowmap import chunks, times_of, uses_of
from fbgemm_gpu._storage.stores import Ids, distinct
from fbgemm_gpu.ops._atomic import outside_inference_mode
from fbgemm_gpu.ops.rowmap._index import EACH_CALL, EACH_TIME
from fbgemm_gpu.ops.tbe._layout import Feature

# To make room, the least valuable of this many rows leaves. A small table is searched whole.
_SAMPLED_PER_VICTIM, _LEAST_SAMPLE = 16, 4096
_LEAST_SWEPT = 8192  # slots in one step: fewer would cost as much
_SKETCH_LINE = 64


@dataclass(frozen=True)
class Policy:
    """The fields are options of `nn.DynamicEmbedding`."""

    admit_after: int
    sketch_bytes: int
    max_rows: int | None
    evict_by: str
    max_age: int | None
    min_count: float
    min_norm: float
    count_decay: float
    evict_every: int

    def __post_init__(self) -> None:
        sightings = whole_number(self.admit_after, "admit_after", 1)
        ensure(sightings <= 255, f"admit_after is {sightings}, but may be at most 255")
        whole_number(self.sketch_bytes, "sketch_bytes", _SKETCH_LINE)
        whole_number(self.evict_every, "evict_every", 1)
        for name in "max_rows", "max_age":
            if getattr(self, name) is not None:
                whole_number(getattr(self, name), name, 1)
        for name in "min_count", "min_norm", "count_decay":
            finite_number(getattr(self, name), name, 0)
        ensure(self.count_decay <= 1, f"count_decay is {self.count_decay}, but may be at most 1")
        ensure(
            self.evict_by in ("age", "count", "norm"),
            f"evict_by must be 'age', 'count' or 'norm', not {self.evict_by!r}",
        )


def _check_offsets(offsets: Tensor, count: int) -> None:
    """The kernel would refuse them too, but only after rows had been made."""
    ends = offsets.cpu().numpy()
    ensure(
        ends[0] == 0 and ends[-1] == count and (ends[1:] >= ends[:-1]).all(),
        f"offsets must rise from 0, and end within the {count} ids",
    )


class GrowingSource(KeyedSource):
    """One table, whose indices are its ids. `clock` counts its training lookups."""

    def __init__(self, rows: MappedRows, feature: Feature, policy: Policy) -> None:
        super().__init__(rows, [feature], [Span(-(2**63), 2**63 - 1, 0, feature.dim)])
        self.policy, self.clock = policy, 0
        lines = policy.sketch_bytes // _SKETCH_LINE if policy.admit_after > 1 else 0
        with outside_inference_mode():
            self.sketch = torch.zeros(lines, _SKETCH_LINE, dtype=torch.uint8, device="cpu")
        self._sweeps = (
            policy.max_age or policy.min_count or policy.min_norm or policy.count_decay < 1
        )

    @property
    def now(self) -> int:
        return self.clock % 2**32

    def _locate(self, batch: Batch, use: Use) -> Located:
        ids = batch.indices
        _check_offsets(batch.offsets, ids.shape[0])
        if use is not Use.TRAIN:
            slots, absent = self.rows.map.find(ids)
            return Located(ids, batch.offsets, Placed(slots, absent=absent))
        self.clock += 1
        # Each lookup has a time of its own, so both count alike. On a GPU the second is cheaper.
        counting = EACH_TIME if ids.is_cpu else EACH_CALL
        placed = self.rows.place(ids, self.now, counting, self._admitted)
        if self._sweeps:
            period = min(self.policy.evict_every, self.policy.max_age or 2**62)
            size = max(-(-self.rows.map.end // period), _LEAST_SWEPT)
            if (first := self.clock % period * size) < self.rows.map.end:
                self.sweep(slice(first, first + size), spares_newest=True)
        return Located(ids, batch.offsets, placed)

    def _admitted(self, ids: Ids) -> Ids:
        if len(self.sketch):
            sightings = torch.ops.fbgemm._count_sightings(self.sketch, torch.from_numpy(ids))
            ids = ids[sightings.numpy() >= self.policy.admit_after]
        ids = distinct(ids)
        return ids[: self.make_room(len(ids))]

    def write_rows(self, ids: Tensor, records: Tensor) -> None:
        """As a training lookup that admits every id, and then an update."""
        count, most = len(distinct(ids.numpy())), self.policy.max_rows
        ensure(count <= (most or count), f"there are {count} rows to write, but room for {most}")
        with self.rows.lock:
            self.clock += 1
            absent = self.rows.map.find(ids, self.now)[1]
            self.make_room(len(distinct(ids[absent].numpy())))
            usage = self.rows.map.read(ids, 0)[0].clamp(min=0) | self.now
            uses_of(usage).add_(1)
            self.rows.announce(ids)
            self.rows.map.write(ids, usage, records)

    def _norms(self, ids: Tensor) -> Tensor:
        layout, ids = self.rows.layout, ids.to(self.rows.map.device)
        norms = ids.new_empty(len(ids), dtype=torch.float32)
        field = layout.fields["weights"]
        for part in chunks(len(ids), layout.size):
            rows = self.rows.map.read(ids[part], field.size(layout.dim))[1]
            norms[part] = rows.view(field.dtype).float().norm(dim=1)
        return norms.cpu()

    def make_room(self, count: int) -> int:
        """Evicts for that many new rows, but none that was just used. Returns how many fit."""
        map, policy = self.rows.map, self.policy
        if policy.max_rows is None:
            return count
        sample = _LEAST_SAMPLE
        while (excess := len(map) + count - policy.max_rows) > 0:
            sample = max(sample, _SAMPLED_PER_VICTIM * excess)
            stride = max(map.end // sample, 1)
            ids, usage = map.listed(slice(self.clock % stride, None, stride))
            ages = times_of(self.now - usage)
            ids, usage, ages = ids[ages > 0], usage[ages > 0], ages[ages > 0]
            # A usage has the count in its high half, so among equal counts the oldest goes.
            worth = {"age": -ages, "count": usage}.get(policy.evict_by)
            worth = self._norms(ids) if worth is None else worth
            if len(ids) > excess:
                ids = ids[np.argpartition(worth.numpy(), excess)[:excess]]
            self.rows.delete(ids.numpy())
            if stride == 1:
                break
            sample *= 4
        return min(count, max(policy.max_rows - len(map), 0))

    def sweep(self, slots: slice, spares_newest: bool) -> None:
        """Drops the rows in those slots that fall short of any limit, and decays the counts."""
        map, policy = self.rows.map, self.policy
        ids, usage = map.listed(slots)
        ages = times_of(self.now - usage)
        fails = (ages >= (policy.max_age or 2**32)) | (uses_of(usage) < policy.min_count)
        if policy.min_norm:
            fails |= self._norms(ids) < policy.min_norm
        self.rows.delete(ids[fails & (ages >= spares_newest)].numpy())
        if policy.count_decay < 1:
            uses_of(map.usage[slots]).mul_(policy.count_decay)  # a free slot's stays -0
