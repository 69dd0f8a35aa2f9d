"""The row source of the stored training module.

An id is a pair: a table, and an index plus the rows of the tables before it. So a row starts and
rounds as it would in a fixed table.
"""

from collections import deque

import torch
from torch import Tensor

from fbgemm_gpu._compat.options.embedding import MAX_PREFETCH_DEPTH
from fbgemm_gpu._compat.ssd import usage as _usage
from fbgemm_gpu._compat.ssd.dense_states import DenseStates
from fbgemm_gpu._compat.ssd.eviction import Eviction
from fbgemm_gpu._core.rows import Batch
from fbgemm_gpu._core.tables import FORMATS, Tables
from fbgemm_gpu._storage.keyed import KeyedSource, Located, Use, stacked_spans
from fbgemm_gpu._storage.mapped import MappedRows, Placed
from fbgemm_gpu._storage.stacking import PairedStacking
from fbgemm_gpu._storage.stores import Ids, distinct
from fbgemm_gpu.ops.rowmap._index import EACH_CALL, NEVER
from fbgemm_gpu.ops.tbe._layout import Feature


def _in_bags(ids: Ids) -> Ids:
    return distinct(ids[ids[:, 0] >= 0])


class StackedSource(KeyedSource):
    """A key-value table also has `usage` and `eviction`. `scores` are those of the next lookup."""

    def __init__(
        self, rows: MappedRows, tables: Tables, bases: list[int], takes_any_id: bool
    ) -> None:
        format = FORMATS[rows.layout.fields["weights"].dtype]
        features = [Feature(table, 0, 0, dim, 0, format) for table, dim in enumerate(tables.dims)]
        spans = stacked_spans(tables.rows, tables.dims, bases)
        super().__init__(rows, tables.by_feature(features), spans)
        self.stacking = PairedStacking(tables, takes_any_id, skip_pruned=False)
        self.dense_states = DenseStates(rows, spans, self.stacking)
        self.usage: _usage.Usage | None = None
        self.eviction: Eviction | None = None
        self.lookups_make_rows = True
        self.scores: Tensor | None = None
        # The batches that were prefetched, and not yet looked up: their ids and scores, if scored.
        self.prefetched: deque[tuple[Tensor, Tensor] | None] = deque(maxlen=MAX_PREFETCH_DEPTH)
        self._last_prefetched: tuple[Tensor, Tensor] | None = None

    def _begin(self, batch: Batch) -> bool:
        self.dense_states.adopt_edits()
        self._last_prefetched = self.prefetched.popleft() if self.prefetched else None
        if self.eviction and batch.is_training:
            self.eviction.advance()
        return batch.is_training and self.lookups_make_rows

    def _locate(self, batch: Batch, use: Use) -> Located:
        lookups = batch.indices, batch.offsets, batch.blocks, batch.bounds, batch.warning
        ids, offsets = self.stacking.ids_of(*lookups)
        rows, usage = self.rows, self.usage
        if use is Use.LOOK:
            return Located(ids, offsets, Placed(rows.peek(ids)))
        if usage is None:
            return Located(ids, offsets, rows.place(ids, -1, NEVER, _in_bags))
        counts = use is Use.TRAIN
        counting = EACH_CALL if counts and not usage.is_scored else NEVER
        placed = rows.place(ids, _usage.seconds_now(), counting, _in_bags)
        usage.count(placed.made.numpy(), 1)
        if self.eviction:
            self.eviction.rows_made = len(placed.made)
        if counts and usage.is_scored:
            usage.add_scores(placed.slots, self._scores_of(ids))
        return Located(ids, offsets, placed)

    def _scores_of(self, ids: Tensor) -> Tensor | None:
        early = self._last_prefetched
        if self.scores is None and early is not None and torch.equal(early[0], ids):
            return early[1]
        return self.scores
