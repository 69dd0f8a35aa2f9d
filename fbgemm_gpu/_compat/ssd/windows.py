"""Reads and writes a stored table by the ids that its users know."""

from collections.abc import Iterator
from dataclasses import astuple, dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fbgemm_gpu._core.errors import ensure
from fbgemm_gpu._storage.mapped import MappedRows
from fbgemm_gpu._storage.records import Field, FirstValues, RecordLayout, as_bytes
from fbgemm_gpu._storage.rowmap import chunks
from fbgemm_gpu._storage.stacking import PairedStacking
from fbgemm_gpu._storage.stores import Ids, Records, distinct, paired
from fbgemm_gpu.ops._features import flat_integers, require_within
from fbgemm_gpu.ops.cache.directory import leading_count

_PICKLE_VERSION = 2


def checked_ids(ids: Tensor, name: str, limit: int, first: int = 0) -> Ids:
    """`limit` ids from `first` on are valid. Returns them counted from there."""
    flat = flat_integers(ids.detach().cpu(), name)
    require_within(flat, name, first, first + limit)
    return (flat - first).numpy()


def checked_rows(rows: Tensor, name: str, count: int, width: int, dtype: torch.dtype) -> Records:
    ensure(
        rows.shape == (count, width) and rows.is_floating_point() == dtype.is_floating_point,
        f"{name} must be {dtype} of shape {[count, width]}, not {rows.dtype} of shape "
        f"{list(rows.shape)}",
    )
    return as_bytes(rows.to(dtype))


@dataclass
class StoredTable:
    """One field of one table. `listed` has the rows that it shows, if not all.

    Users know row r by the id `base` + r, and the store by `first_id` + r in its table `number`.
    """

    source: Any  # the module's rows, or a snapshot of them
    target: MappedRows | None
    field: Field
    first_id: int
    rows: int
    dim: int
    listed: Ids | None = None
    is_readable: bool = True
    base: int = 0
    first_values: FirstValues | None = None  # a snapshot's
    was_written: bool = False
    number: int = 0
    takes_any_id: bool = False
    notes: dict[str, Any] | None = None  # of listed rows: their kind of record, and the step
    saved_rest: Records | None = None  # of a pickle's listed rows

    @property
    def create(self) -> FirstValues:
        return self.first_values or self.source.create

    @property
    def shape(self) -> list[int]:
        return [self.rows if self.listed is None else len(self.listed), self.dim]

    def rows_of(self, ids: Tensor, name: str) -> Ids:
        if self.takes_any_id:
            return flat_integers(ids.detach().cpu(), name).numpy() - self.base
        return checked_ids(ids, name, self.rows, self.base)

    def pairs_of(self, rows: Ids) -> Ids:
        return paired(self.number, rows + self.first_id)

    def records_of(self, rows: Ids) -> Iterator[tuple[slice, Records]]:
        ensure(
            self.is_readable,
            "reading a table on an SSD needs a snapshot: ask for it with no_snapshot=False",
        )
        for part in chunks(len(rows), self.source.size):
            ids = self.pairs_of(rows[part])
            records, found = self.source.read(ids)
            records[~found] = self.create(ids[~found])
            yield part, records

    def read(self, rows: Ids) -> Tensor:
        shape = (len(rows),) if self.field.is_rowwise else (len(rows), self.dim)
        values = torch.empty(shape, dtype=self.field.dtype, device="cpu")
        for part, records in self.records_of(rows):
            values[part] = self.field.of(records, self.dim)
        return values

    def write(self, rows: Ids, values: Tensor) -> None:
        ensure(self.target, "a table that was unpickled can only be read")
        assert self.target
        if self.field.is_rowwise:
            values = values.reshape(-1, 1)
        width = 1 if self.field.is_rowwise else self.dim
        new = checked_rows(values, "weights", len(rows), width, self.field.dtype)
        self.was_written = True
        self.target.edit(self.pairs_of(rows), new, self.field.start)

    def get_weights_by_ids(self, ids: Tensor) -> Tensor:
        return self.read(self.rows_of(ids, "ids"))

    def set_weights_and_ids(self, weights: Tensor, ids: Tensor) -> None:
        self.write(self.rows_of(ids, "ids"), weights)

    def existing(self) -> Ids:
        """In the order of the ids that users know."""
        return np.sort(self.source.ids_of(self.number) + (self.base - self.first_id)) - self.base

    def rest(self, part: slice) -> Records | None:
        """What follows the weights in the records of those listed rows: their states and usage."""
        if self.saved_rest is not None:
            return self.saved_rest[part]
        if not (self.notes and self.target) or self.listed is None:
            return None
        records = self.source.read(self.pairs_of(self.listed[part]))[0]
        return records[:, self.field.size(self.target.layout.dim) :]

    def copy_from(self, other: "StoredTable") -> bool:
        """Returns whether there was anything to copy."""
        # A loader that has written through the other has put its rows here already.
        if other.target is self.target and (other.was_written or other.source is self.source):
            return False
        extents = [(own.base, own.rows, own.dim, own.listed is None) for own in (other, self)]
        ensure(
            extents[0] == extents[1], f"a table of {other.shape} cannot fill one of {self.shape}"
        )
        other = replace(other, is_readable=True)
        if other.listed is not None:
            assert self.target
            self.target.delete(self.pairs_of(np.setdiff1d(self.existing(), other.listed)))
            rows = other.listed
        elif (other.first_id, astuple(other.create)[:4]) == (
            self.first_id,
            astuple(self.create)[:4],
        ):
            rows = distinct(np.concatenate([self.existing(), other.existing()]))
        else:  # even the rows that were never written differ
            ensure(
                self.rows < 2**31,
                f"{self.rows} rows with other first values are too many to copy: load the "
                "module's own state dict",
            )
            rows = np.arange(self.rows)
        is_alike = self.notes and other.notes and self.notes["kind"] == other.notes["kind"]
        for part in chunks(len(rows), self.source.size):
            self.write(rows[part], other.read(rows[part]))
            if self.target and is_alike and (rest := other.rest(part)) is not None:
                self.target.edit(self.pairs_of(rows[part]), rest, self.target.size - rest.shape[1])
        return True

    def _range(self, dim: int, start: int, length: int) -> Ids:
        height = self.shape[0]
        ensure(dim == 0, f"a stored table is cut along dimension 0, not {dim}")
        ensure(
            0 <= start <= start + length <= height,
            f"start and length are {start} and {length}, but the table has {height} rows",
        )
        if self.listed is None:
            return np.arange(start, start + length)
        return self.listed[start : start + length]

    def narrow(self, dim: int, start: int, length: int) -> Tensor:
        return self.read(self._range(dim, start, length))

    def set_range(self, dim: int, start: int, length: int, weights: Tensor) -> None:
        """`start` is an id, even where `narrow` counts only the rows that exist."""
        self.write(replace(self, listed=None)._range(dim, start - self.base, length), weights)

    def frozen(self) -> "StoredTable":
        """In memory, one that shows the rows as they are now. Writes still go to the module."""
        if type(self.source) is not MappedRows or self.source is not self.target:
            return self
        with self.source.lock:
            copy = MappedRows(self.source.layout, self.create, self.source.tables)
            ids = self.pairs_of(self.existing() if self.listed is None else self.listed)
            for part in chunks(len(ids), copy.size):
                copy.write(ids[part], self.source.whole(ids[part]))
        return replace(self, source=copy, was_written=False)

    def packed(self) -> dict[str, Any]:
        """The rows that were ever written, and what makes the others."""
        ids = self.existing() + self.first_id
        readable = replace(self, is_readable=True)
        parts = chunks(self.shape[0] if self.notes else 0, self.source.size)
        rests = [torch.from_numpy(own) for own in map(self.rest, parts) if own is not None]
        return {
            "format": _PICKLE_VERSION,
            "extent": (self.first_id, self.rows, self.dim),
            "first_values": astuple(self.create)[:4],
            "ids": torch.from_numpy(ids),
            "weights": readable.read(ids - self.first_id),
            "listed": None if self.listed is None else torch.from_numpy(self.listed),
            "base": self.base,
            "takes_any_id": self.takes_any_id,
            "notes": self.notes,
            "rest": torch.cat(rests) if rests else None,
        }

    @classmethod
    def unpacked(cls, state: dict[str, Any]) -> "StoredTable":
        ensure(
            state["format"] <= _PICKLE_VERSION,
            f"the table was saved in format {state['format']}, but this release of fbgemm_gpu "
            f"reads up to {_PICKLE_VERSION}: install a newer one",
        )
        seed, lower, upper, dtype = state["first_values"]
        (first, rows, dim), field = state["extent"], Field(0, dtype, False)
        create = FirstValues(seed, lower, upper, dtype, dim, field.size(dim))
        store = MappedRows(RecordLayout(dim, {"weights": (dtype, False)}), create, tables=1)
        store.write(paired(0, state["ids"].cpu().numpy()), as_bytes(state["weights"]))
        listed = None if state["listed"] is None else state["listed"].cpu().numpy()
        options: Any = {
            name: state[name] for name in ("base", "takes_any_id", "notes") if name in state
        }
        if state.get("rest") is not None:
            options["saved_rest"] = state["rest"].cpu().numpy()
        return cls(store, None, field, first, rows, dim, listed, **options)


class RowDatabase:
    """A module's `ssd_db`: whole rows of the largest dimension, by stacked row number."""

    def __init__(self, rows: MappedRows, stacking: PairedStacking, count: int) -> None:
        self._rows, self._stacking, self._count = rows, stacking, count
        self._field, self._dim = rows.layout.fields["weights"], rows.layout.dim

    def _leading(self, indices: Tensor, rows: Tensor, count: Tensor) -> tuple[Ids, Tensor]:
        size = leading_count(count, "count", min(indices.numel(), len(rows)))
        ids = indices.flatten()[:size].cpu()
        used = (ids >= 0).nonzero().flatten()
        return self._stacking.of_rows(checked_ids(ids[used], "indices", self._count)), used

    def set(self, indices: Tensor, weights: Tensor, count: Tensor) -> None:
        """Writes the first ``count[0]`` rows, skipping negative ids. Their states stay."""
        ids, used = self._leading(indices, weights, count)
        new = checked_rows(weights[used], "weights", len(ids), self._dim, self._field.dtype)
        self._rows.edit(ids, new)

    def set_cuda(
        self, indices: Tensor, weights: Tensor, count: Tensor, timestep: int, is_bwd: bool = False
    ) -> None:
        self.set(indices, weights, count)

    def get(self, indices: Tensor, weights: Tensor, count: Tensor) -> None:
        """Reads the first ``count[0]`` rows into `weights`."""
        ids, used = self._leading(indices, weights, count)
        ensure(
            weights.shape[1:] == (self._dim,),
            f"weights must have rows of {self._dim}, but has shape {list(weights.shape)}",
        )
        weights[used] = self._field.of(self._rows.whole(ids), self._dim).to(weights)

    get_cuda = get

    def flush(self) -> None:
        """Commits the rows."""
        self._rows.commit()
