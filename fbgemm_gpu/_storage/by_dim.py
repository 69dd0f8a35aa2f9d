"""A cache's lines as one table, which each feature reads at its own dimension."""

from collections import defaultdict
from itertools import accumulate

import torch
from torch import Tensor

from fbgemm_gpu._compat.trainable import Batch
from fbgemm_gpu._core.tables import Tables
from fbgemm_gpu.ops.tbe._layout import Feature, as_layout

# An update takes lines in order, and so the gradient at random. This much stays in the L3 cache.
_GRADIENT_VALUES = 1 << 20


def _joined(parts: list[Tensor]) -> Tensor:
    return parts[0] if len(parts) == 1 else torch.cat(parts)


def _runs(numbers: list[int]) -> list[list[int]]:
    """The first and the end of each stretch of consecutive numbers."""
    runs: list[list[int]] = []
    for number in numbers:
        if not runs or runs[-1][1] != number:
            runs.append([number, number])
        runs[-1][1] += 1
    return runs


class ByDim:
    """The backward kernels take tables that do not overlap, so each dimension gets its calls."""

    def __init__(
        self, tables: Tables, lines: int, stride: int, format: int, is_pooled: bool
    ) -> None:
        self._is_pooled = is_pooled
        self._tables, dims = tables, tables.by_feature(tables.dims)
        own = {dim: Feature(0, 0, lines, dim, stride, format) for dim in dims}
        numbered = {dim: table._replace(table=i) for i, (dim, table) in enumerate(own.items())}
        self.lookup_layout = as_layout([numbered[dim] for dim in dims])
        self._layouts = {dim: as_layout([table] * len(dims)) for dim, table in own.items()}

    def _calls(self, records: list[list[int]], most_values: int) -> list[tuple[int, list[int]]]:
        """Each call's dimension, and the numbers of its records. A table is never cut."""
        by_table, dims = defaultdict(list), self._tables.dims
        for number, (feature, *_) in enumerate(records):
            by_table[self._tables.feature_table_map[feature]].append(number)
        calls: list[tuple[int, list[int]]] = []
        room = 0
        for table in sorted(by_table, key=dims.__getitem__):
            size = dims[table] * sum(records[number][1] for number in by_table[table])
            if not calls or calls[-1][0] != dims[table] or size > room:
                calls.append((dims[table], []))
                room = most_values
            calls[-1][1].extend(by_table[table])
            room -= size
        return calls

    def __call__(self, batch: Batch, gradient: Tensor) -> list[tuple[int, Tensor, Batch, Tensor]]:
        """Each call's dimension, its layout, its part of the batch, and the gradient.

        They are made together: after an update, this code would no longer be in the core's cache.
        """
        indices, offsets, factors, blocks = batch
        most = _GRADIENT_VALUES if self._is_pooled and gradient.is_cpu else gradient.numel()
        if len(self._layouts) == 1 and gradient.numel() <= most:
            return [(self._tables.dims[0], self.lookup_layout, batch, gradient)]
        if blocks is None:
            *starts, width = self._tables.column_offsets
            records = [[f, len(gradient), start, width] for f, start in enumerate(starts)]
        else:
            records = blocks.tolist()
        firsts = list(accumulate((record[1] for record in records), initial=0))
        bounds, flat, calls = offsets[firsts].tolist(), gradient.contiguous().view(-1), []
        for dim, kept in self._calls(records, most):
            runs = _runs(kept)
            spans = [slice(bounds[first], bounds[end]) for first, end in runs]
            ends: list[Tensor] = []
            size = 0
            for first, end in runs:
                own = offsets[firsts[first] + bool(ends) : firsts[end] + 1]
                ends.append(own + (size - bounds[first]))
                size += bounds[end] - bounds[first]
            part = Batch(
                _joined([indices[span] for span in spans]),
                _joined(ends),
                None if factors is None else _joined([factors[span] for span in spans]),
                torch.tensor([records[i] for i in kept], device="cpu"),
            )
            calls.append((dim, self._layouts[dim], part, flat))
        return calls
