"""The row source of every table that is keyed by ids."""

import enum
from collections.abc import Callable
from itertools import accumulate, pairwise
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from fbgemm_gpu._core.rows import Batch, Result, Rows
from fbgemm_gpu._storage.mapped import MappedRows, Placed
from fbgemm_gpu._storage.stores import Ids
from fbgemm_gpu.ops.tbe._bounds import UNCHECKED
from fbgemm_gpu.ops.tbe._layout import Feature


class Use(enum.Enum):
    LOOK = "leaves no trace"
    TRAIN = "is a training step's lookup, which makes rows and counts their uses"
    UPDATE = "is about to change the rows"


class Span(NamedTuple):
    """A table has the ids from `first` to `last`, and its users know them plus `shift`.

    Where ids are pairs it may have any others too, since its number `table` tells them apart.
    """

    first: int
    last: int
    shift: int
    dim: int
    table: int = 0

    def share_of(self, ids: Ids) -> Ids:
        """Its own among ascending ids."""
        column, low, high = (
            (ids, *self[:2]) if ids.ndim == 1 else (ids[:, 0], self.table, self.table)
        )
        return ids[np.searchsorted(column, low) : np.searchsorted(column, high, "right")]


def stacked_spans(heights: list[int], dims: list[int], bases: list[int]) -> list[Span]:
    bounds = enumerate(zip(pairwise(accumulate(heights, initial=0)), bases, dims, strict=True))
    return [Span(first, end - 1, base - first, dim, t) for t, ((first, end), base, dim) in bounds]


class Located(NamedTuple):
    ids: Tensor
    offsets: Tensor
    placed: Placed


class KeyedSource:
    """A subclass says what a batch's ids are, and which of them get rows."""

    def __init__(self, rows: MappedRows, features: list[Feature], spans: list[Span]) -> None:
        self.rows, self.features, self.spans = rows, features, spans
        # The last training lookup, which spares its backward pass the search.
        self._last: tuple[Batch, object, Located] | None = None

    def _locate(self, batch: Batch, use: Use) -> Located:
        raise NotImplementedError

    def _begin(self, batch: Batch) -> bool:
        """Is called before each forward pass. Returns whether it is one that makes rows."""
        return batch.is_training

    def _recall(self, batch: Batch, use: Use) -> Located:
        if self._last is not None and batch.warning is None:
            seen, version, located = self._last
            is_same = seen.indices is batch.indices and seen.offsets is batch.offsets
            if is_same and seen.blocks is batch.blocks and version == self.rows.version:
                return located
        return self._locate(batch, use)

    def _run(
        self, kernel: Callable[[Rows, Batch], Result], batch: Batch, slots: Tensor, offsets: Tensor
    ) -> Result:
        located = Batch(slots, offsets, batch[2], batch.pooling, UNCHECKED, *batch[5:])
        return kernel(self.rows.rows(self.features), located)

    def read(self, batch: Batch, kernel: Callable[[Rows, Batch], Result]) -> Result:
        # Activation checkpointing repeats a forward pass within the backward one.
        is_first = batch.warning is not None and torch._C._current_graph_task_id() == -1
        with self.rows.lock:
            if is_first and self._begin(batch):
                located = self._locate(batch, Use.TRAIN)
                self._last = batch._replace(per_sample_weights=None), self.rows.version, located
            else:
                located = self._recall(batch, Use.LOOK)
            return self._run(kernel, batch, located.placed.slots, located.offsets)

    def write(self, batch: Batch, kernel: Callable[[Rows, Batch], None]) -> None:
        rows = self.rows
        with rows.lock:
            ids, offsets, (slots, _, absent) = self._recall(batch, Use.UPDATE)
            if rows.watchers:
                rows.announce(ids[slots != 0] if absent.numel() else ids)
            if absent.numel():  # their gradients go to a slot that nobody reads
                slots = slots.index_fill(0, absent, rows.spare(1))
            self._run(kernel, batch, slots, offsets)
