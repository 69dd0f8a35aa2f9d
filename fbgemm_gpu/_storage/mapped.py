"""Rows in memory: one row map holds their weights, their states and their usage."""

from collections.abc import Callable, Iterator
from typing import NamedTuple, Protocol

import numpy as np
import torch
from torch import Tensor

from fbgemm_gpu._core.locks import ForkSafeLock
from fbgemm_gpu._core.rows import Rows
from fbgemm_gpu._storage.records import USAGE, FirstValues, RecordLayout
from fbgemm_gpu._storage.rowmap import FREE, NO_IDS, RowMap, chunks, empty_map
from fbgemm_gpu._storage.stores import Ids, Mask, Records, distinct, without_tables
from fbgemm_gpu._weak import WeakValues
from fbgemm_gpu.ops._atomic import outside_inference_mode
from fbgemm_gpu.ops.tbe._layout import Feature, as_layout


class Watcher(Protocol):
    def note(self, ids: Tensor | None) -> None:
        """Is told of the rows that are about to change, come or go. None stands for all."""


class Placed(NamedTuple):
    slots: Tensor
    made: Tensor = NO_IDS  # the ids that got a row just now
    absent: Tensor = NO_IDS  # the positions of those that have none


class MappedRows:
    """Every change is one native call, so an interrupt or a fork finds each row whole.

    A caller that works on slots holds `lock`. The methods on records take it themselves. With a
    number of `tables`, ids are pairs.
    """

    def __init__(
        self,
        layout: RecordLayout,
        create: FirstValues,
        tables: int = 0,
        keeps_usage_apart: bool = False,
    ) -> None:
        self.layout, self.size, self.create, self.tables = layout, layout.size, create, tables
        self.lock = ForkSafeLock()
        self.watchers: WeakValues[Watcher] = WeakValues()
        self.on_edit: Callable[[Ids, Records], None] | None = None  # before part of one is set
        self.planes = [name for name in layout.fields if name != USAGE or keeps_usage_apart]
        self.map = self.new_map()
        self._plane_bytes = sum(plane.shape[1] for plane in self.map.planes)
        self._viewed: tuple[object, Rows] | None = None

    def new_map(self) -> RowMap:
        fields = self.layout.fields
        sizes = [fields[name].size(self.layout.dim) for name in self.planes]
        return RowMap(empty_map(sizes, self.tables))

    @property
    def version(self) -> object:
        """While it stays equal, rows that were placed for training can be updated in place."""
        return self.map, self.map.removals, len(self.map)

    @property
    def usage(self) -> Tensor:
        """A view, by slot."""
        return self.map.usage

    def estimated_rows(self) -> int:
        return len(self.map)

    def announce(self, ids: Tensor | None) -> None:
        for watcher in self.watchers:
            watcher.note(ids if ids is None else ids.cpu())

    def rows(self, features: list[Feature]) -> Rows:
        """The planes as the kernels take them: all features read one pool of slots."""
        map, heights = self.map, [tensor.shape[0] for tensor in self.map.tensors[2:]]
        if self._viewed is None or self._viewed[0] != (map, heights, features):
            slots, stride, fields = min(heights), map.planes[0].shape[1], self.layout.fields
            with outside_inference_mode():
                flat = {
                    name: plane[:slots].view(fields[name].dtype).view(-1)
                    for name, plane in zip(self.planes, map.planes, strict=True)
                }
                layout = as_layout([own._replace(rows=slots, stride=stride) for own in features])
                rows = Rows(flat["weights"], layout, flat, map.tensors[2][:slots])
            self._viewed = (map, heights, features), rows
        return self._viewed[1]

    def place(self, ids: Tensor, time: int, counts: int, admit: Callable[[Ids], Ids]) -> Placed:
        """Finds rows to train. `admit` picks which of the other ids get a row, once each."""
        slots, absent = self.map.find(ids, time, counts)
        if not absent.numel():
            return Placed(slots)
        missing = ids[absent].long()
        made = torch.from_numpy(admit(missing.cpu().numpy()))
        self.announce(made)
        # A GPU would rather have one call than small temporaries.
        for part in chunks(len(made), self.size) if ids.is_cpu else [slice(None)] * bool(len(made)):
            new = made[part].to(ids.device)
            self.map.write(new, max(time, 0), self.create.weights(new))
        slots[absent], left = self.map.find(missing, time, counts)
        return Placed(slots, made, absent[left])

    def spare(self, count: int) -> int:
        """The first of that many slots that hold no row, and may be used until the next write."""
        if self.map.end + count > min(tensor.shape[0] for tensor in self.map.tensors[2:]):
            self.map.write(NO_IDS, spare_slots=count)
        return self.map.end

    def peek(self, ids: Tensor) -> Tensor:
        """The slots of rows to read. An id that has none gets its first values, but no row."""
        slots, absent = self.map.find(ids)
        if absent.numel() and (self.create.lower or self.create.upper):
            missing = without_tables(ids[absent].numpy())  # first values are drawn by the id
            lent = distinct(missing)
            first, plane = self.spare(len(lent)), self.map.planes[0]
            plane[first : first + len(lent)] = self.create.weights(torch.from_numpy(lent))
            slots[absent] = torch.from_numpy(np.searchsorted(lent, missing) + first).int()
        return slots

    def cached(self, ids: Ids) -> tuple[Records, Mask]:
        """The records that the map has, zero for the others, and which those are."""
        with self.lock:
            usage, records = self.map.read(torch.from_numpy(ids), self._plane_bytes)
        found = usage != FREE
        if self._plane_bytes < self.size:
            records = torch.cat([records, (usage * found).view(-1, 1).view(torch.uint8)], 1)
        return records.numpy(), found.numpy()

    def read(self, ids: Ids) -> tuple[Records, Mask]:
        """The records, zero for the ids that have none, and which have one."""
        return self.cached(ids)

    def whole(self, ids: Ids) -> Records:
        """The records, with first values for the ids that have none."""
        records, found = self.read(ids)
        records[~found] = self.create(ids[~found])
        return records

    def field_of(self, ids: Ids, name: str) -> Records:
        """One field of the records. It is quick for rows that were just used."""
        field = self.layout.fields[name]
        with self.lock:
            slots, absent = self.map.find(torch.from_numpy(ids))
            values = self.map.planes[self.planes.index(name)].index_select(0, slots).numpy()
            others = self.read(ids[absent.numpy()])[0]
        values[absent.numpy()] = others[:, field.start : field.start + values.shape[1]]
        return values

    def _usage_in(self, records: Records) -> Tensor:
        return torch.from_numpy(records[:, self._plane_bytes :].copy().view(np.int64)[:, 0])

    def write(self, ids: Ids, records: Records) -> None:
        """Of equal ids the last one counts."""
        usage = self._usage_in(records) if self._plane_bytes < self.size else 0
        with self.lock:
            self.announce(own := torch.from_numpy(ids))
            self.map.write(own, usage, torch.from_numpy(records[:, : self._plane_bytes]))

    def write_usage(self, ids: Ids, records: Records) -> None:
        """For the records of rows that exist, in which nothing else has changed."""
        with self.lock:
            slots = self.map.find(torch.from_numpy(ids))[0].numpy()
            self.usage.numpy()[slots] = self._usage_in(records).numpy()

    def edit(self, ids: Ids, values: Records, start: int = 0) -> None:
        """Sets some bytes of records, which it makes where there are none."""
        for part in chunks(len(ids), self.size):
            with self.lock:
                records = self.whole(ids[part])
                if self.on_edit:
                    self.on_edit(ids[part], records)
                records[:, start : start + values.shape[1]] = values[part]
                self.write(ids[part], records)

    def commit(self) -> None:
        """Nothing to do: memory lasts as long as the module."""

    def delete(self, ids: Ids) -> None:
        with self.lock:
            self.announce(own := torch.from_numpy(ids))
            self.map.remove(own)

    def all_ids(self, count: int) -> Iterator[Ids]:
        """About `count` at a time. Rows may come and go meanwhile, and then be left out."""
        for first in range(0, self.map.end, count):
            with self.lock:
                ids = self.map.listed(slice(first, first + count))[0].numpy()
            yield ids

    def ids_of(self, table: int) -> Ids:
        """Those of one table, without that table, in any order."""
        with self.lock:
            return self.map.ids_of(table)
