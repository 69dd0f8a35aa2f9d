"""State dicts and pickles of the modules whose rows lie in a map."""

import json
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fbgemm_gpu._core.errors import UsageError, ensure
from fbgemm_gpu._core.saving import (
    FORMAT_VERSION,
    STAMP,
    resizable,
    stamped,
    unstamped,
    version_problem,
)
from fbgemm_gpu._pickling import PickledModule
from fbgemm_gpu._storage.mapped import MappedRows
from fbgemm_gpu._storage.records import as_bytes
from fbgemm_gpu._storage.rowmap import RowMap, chunks, moved_map
from fbgemm_gpu._storage.stores import distinct, without_tables
from fbgemm_gpu.kernels import faults
from fbgemm_gpu.ops._atomic import at_once

Entries = dict[str, Tensor]
Calls = list[Callable[[], object]]


def plain_entries(entries: Entries) -> Entries:
    return {name: own.as_subclass(Tensor).detach().cpu() for name, own in entries.items()}


def as_text(value: object) -> Tensor:
    return torch.frombuffer(bytearray(json.dumps(value).encode()), dtype=torch.uint8).clone()


def from_text(entries: Entries, name: str) -> Any:
    try:
        return json.loads(entries[name].numpy().tobytes())
    except ValueError:
        raise UsageError(f"{name} in the checkpoint is damaged, or of another module") from None


def row_keys(rows: MappedRows) -> list[str]:
    return ["kv_ids", "kv_usage", *(f"kv_{name}" for name in rows.planes), "kv_holes"]


def saved_rows(rows: MappedRows) -> Entries:
    """Copies, in the order of their slots. With the holes between them, a run resumes exactly."""
    map, layout = rows.map, rows.layout
    ids, usage = map.listed()
    slots, parts = map.find(ids)[0], []
    for name, plane in zip(rows.planes, map.planes, strict=True):
        # A GPU may have no room for a second copy.
        values = plane[: map.end].cpu().index_select(0, slots).view(layout.fields[name].dtype)
        parts.append(values[:, 0] if layout.fields[name].is_rowwise else values)
    return dict(zip(row_keys(rows), (ids, usage, *parts, map.holes()), strict=True))


def require_like(entries: Entries, name: str, dtype: torch.dtype, *shape: int) -> Tensor:
    found = entries[name]
    ensure(
        found.dtype == dtype and found.shape == shape,
        f"{name} is {found.dtype} of shape {list(found.shape)} in the checkpoint, but must be "
        f"{dtype} of shape {list(shape)}",
    )
    return found


def ids_problem(ids: Tensor, tables: int) -> str:
    if tables and not ((ids[:, 0] >= 0) & (ids[:, 0] < tables)).all():
        return f"kv_ids in the checkpoint names a table outside [0, {tables})"
    return "kv_ids in the checkpoint has ids that repeat" * (len(distinct(ids.numpy())) < len(ids))


def restored_rows(rows: MappedRows, entries: Entries) -> Calls:
    """Builds a map beside the present one, and returns the call that swaps them."""
    count, layout = entries["kv_usage"].numel(), rows.layout
    ids = require_like(entries, "kv_ids", torch.int64, count, *[2] * bool(rows.tables))
    usage = require_like(entries, "kv_usage", torch.int64, count)
    parts = [
        require_like(entries, f"kv_{name}", own.dtype, count, *[layout.dim] * (not own.is_rowwise))
        for name, own in ((name, layout.fields[name]) for name in rows.planes)
    ]
    holes = require_like(entries, "kv_holes", torch.int64, entries["kv_holes"].numel()).numpy()
    is_row = ~np.isin(np.arange(1, count + len(holes) + 1), holes)
    ensure(not (problem := ids_problem(ids, rows.tables)), problem)
    ensure(is_row.sum() == count, "kv_holes in the checkpoint does not fit kv_ids")
    ensure((usage >= 0).all(), "kv_usage in the checkpoint has a negative count")

    # Stand-ins take the holes' slots, and are then removed in the order in which those were freed.
    by_slot = np.zeros((len(is_row), *ids.shape[1:]), np.int64)
    if len(holes):
        unused = np.setdiff1d(np.arange(len(is_row)), without_tables(ids.numpy()))
        without_tables(by_slot)[~is_row] = unused[: len(holes)]
    by_slot[is_row] = ids.numpy()
    map: RowMap = rows.new_map()
    map.write(torch.from_numpy(by_slot))
    for part in chunks(count, layout.size):
        records = [as_bytes(own[part].reshape(part.stop - part.start, -1)) for own in parts]
        map.write(ids[part], usage[part], torch.from_numpy(np.concatenate(records, 1)))
    map.remove(torch.from_numpy(by_slot[holes[::-1] - 1]))
    return [partial(setattr, rows, "map", RowMap(moved_map(map.tensors, rows.map.device)))]


class KeyedModule(PickledModule):
    """Its entries hold all of its state. A load takes all of them or none."""

    _rows: MappedRows
    _PARTS: tuple[str, ...] = ()  # attributes that `_build` makes, which no pickle holds
    # torch.distributed.checkpoint looks up each key of a state dict as an attribute.
    kv_ids = kv_usage = kv_holes = kv_weights = kv_momentum1 = kv_momentum2 = None
    kv_prev_iter = kv_row_counter = kv_progress = kv_numbers = kv_sketch = kv_commit = None

    def _build(self) -> None:
        """Makes the parts of a module that has no rows."""
        raise NotImplementedError

    def _keys(self) -> list[str]:
        raise NotImplementedError

    def _entries(self) -> Entries:
        raise NotImplementedError

    def _prepared(self, entries: Entries) -> Calls:
        """Checks the entries, and returns the calls that put them in place, for `at_once`."""
        raise NotImplementedError

    def _has_reopened_rows(self) -> bool:
        """If so it takes a dict of format 1, which names no commit and goes with its store."""
        return False

    def _restore(self, entries: Entries) -> None:
        with self._rows.lock:
            calls = self._prepared(plain_entries(entries))
            self._rows.announce(None)
            at_once(*calls)

    def _move(self, device: torch.device) -> None:
        """Takes the rows to that device, as far as they can go there."""
        rows = self._rows
        with rows.lock:
            if (moved := moved_map(rows.map.tensors, device)) is not rows.map.tensors:
                faults.settle(rows.map.planes[0])
                rows.map = RowMap(moved)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Any:
        self._move(fn(self._rows.map.planes[0][:0]).device)
        return super()._apply(fn, recurse)

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        faults.settle(self._rows.map.planes[0])
        super()._save_to_state_dict(destination, prefix, keep_vars)
        with self._rows.lock:
            destination.update({prefix + k: resizable(v) for k, v in self._entries().items()})
        if hasattr(destination, "_metadata"):
            destination._metadata.setdefault(prefix[:-1], {})[STAMP] = FORMAT_VERSION

    def _load_from_state_dict(
        self,
        state_dict: dict[str, Any],
        prefix: str,
        local_metadata: dict[str, Any],
        strict: bool,
        missing_keys: list[str],
        unexpected_keys: list[str],
        error_msgs: list[str],
    ) -> None:
        keys = {prefix + name: name for name in self._keys()}
        others = {key: value for key, value in state_dict.items() if key not in keys}
        super()._load_from_state_dict(
            others, prefix, local_metadata, strict, missing_keys, unexpected_keys, error_msgs
        )
        entries = {name: state_dict[key] for key, name in keys.items() if key in state_dict}
        if STAMP in local_metadata or not self._has_reopened_rows():
            missing_keys += [key for key in keys if key not in state_dict]
        try:
            ensure(not (problem := version_problem(local_metadata)), str(problem))
            if entries:
                lacking = [name for name in keys.values() if not torch.is_tensor(entries.get(name))]
                ensure(not lacking, f"the checkpoint has no tensor {', '.join(lacking)}")
                self._restore(entries)
        except UsageError as error:
            error_msgs.append(f"{prefix[:-1] or type(self).__name__}: {error}")

    def __getstate__(self) -> dict[str, Any]:
        state = {k: v for k, v in super().__getstate__().items() if k not in self._PARTS}
        with self._rows.lock:
            if not (plane := self._rows.map.planes[0]).is_cpu:
                faults.settle(plane)
                state["_place"] = plane.new_empty(0)  # a tensor follows `map_location`
            return stamped(state | {"_saved": self._entries()})

    def __setstate__(self, state: dict[str, Any]) -> None:
        saved = (state := unstamped(state)).pop("_saved")
        super().__setstate__(state)
        self._build()
        if (place := vars(self).pop("_place", None)) is not None:
            self._move(place.device)
        self._restore(saved)
