"""FBGEMM's whole row of a key-value table: a header, the weights, then the optimizer's state."""

import dataclasses
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fbgemm_gpu._compat.options.formats import SparseType
from fbgemm_gpu._compat.options.optimizer_types import EmbOptimType, pad4
from fbgemm_gpu._compat.ssd.windows import StoredTable
from fbgemm_gpu._core.errors import ensure
from fbgemm_gpu._storage.records import Field, as_bytes
from fbgemm_gpu._storage.rowmap import chunks
from fbgemm_gpu._storage.stores import Ids

HEADER_BYTES = 16  # the id, and the word of usage


def state_places(
    optimizer: EmbOptimType, weights: Field, states: dict[str, Field], dim: int
) -> dict[int, Field]:
    """Each state by its first byte after the header. Those that FBGEMM lacks come last."""
    types = {name: SparseType.from_dtype(state.dtype) for name, state in states.items()}
    spans = optimizer.byte_offsets_along_row(dim, SparseType.from_dtype(weights.dtype), types)
    end = max((end for _, end in spans.values()), default=weights.size(pad4(dim)))
    places = {}
    for name, state in states.items():
        if name in spans:
            places[spans[name][0]] = state
        else:
            places[pad4(end)], end = state, pad4(end) + state.size(dim)
    return places


@dataclasses.dataclass
class WholeRows(StoredTable):
    """`dim` is a whole row's. `parts` has the fields after the header, of dimension `table_dim`."""

    usage: Any = None
    table_dim: int = 0
    parts: dict[int, Field] = dataclasses.field(default_factory=dict)

    def _spans(self) -> list[tuple[slice, slice]]:
        """Each part's bytes in a whole row, and in a record."""
        return [
            (slice(HEADER_BYTES + at, HEADER_BYTES + at + n), slice(part.start, part.start + n))
            for at, part in self.parts.items()
            for n in [part.size(self.table_dim)]
        ]

    def read(self, rows: Ids) -> Tensor:
        values = torch.zeros(len(rows), self.dim, dtype=self.field.dtype, device="cpu")
        whole = values.view(torch.uint8).numpy()
        for part, records in self.records_of(rows):
            header = np.stack([rows[part] + self.base, self.usage.words_of(records)], 1)
            whole[part, :HEADER_BYTES] = header.view(np.uint8)
            for there, here in self._spans():
                whole[part, there] = records[:, here]
        return values

    def rest(self, part: slice) -> None:
        """Whole rows hold it."""

    def _bytes(self, values: Tensor, count: int) -> Any:
        # Converting would spoil the header. Longer rows end in states that are not wanted.
        least = HEADER_BYTES // self.field.dtype.itemsize + self.table_dim
        width = values.shape[1] if values.dim() == 2 and len(values) == count else 0
        fits = width == self.dim or (len(self.parts) == 1 and width >= least)
        ensure(
            fits and values.dtype == self.field.dtype,
            f"whole rows must be {self.field.dtype} of shape {[count, self.dim]}, not "
            f"{values.dtype} of shape {list(values.shape)}",
        )
        return as_bytes(values)

    def write(self, rows: Ids, values: Tensor) -> None:
        assert self.target
        whole = self._bytes(values, len(rows))
        self.was_written = True
        for part in chunks(len(rows), whole.shape[1]):
            with self.target.lock:
                records = self.target.whole(ids := self.pairs_of(rows[part]))
                self.usage.stamp(ids, records)
                self.usage.restore(records, whole[part, 8:HEADER_BYTES].copy().view(np.int64)[:, 0])
                for there, here in self._spans():
                    records[:, here] = whole[part, there]
                self.target.write(ids, records)

    def set_range(self, dim: int, start: int, length: int, weights: Tensor) -> None:
        """Each row goes to the id in its header."""
        self._range(dim, start, length)
        ids = torch.from_numpy(self._bytes(weights, length)[:, :8].copy().view(np.int64))
        self.write(self.rows_of(ids, "the headers' ids"), weights)
