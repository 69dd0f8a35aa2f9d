"""Serves tables by raw id, and keeps them up to date from training while they serve."""

import os
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from fbgemm_gpu._core.errors import ensure, whole_number
from fbgemm_gpu._pickling import published_in
from fbgemm_gpu._storage import saving
from fbgemm_gpu._storage.changes import FixedTables, KeyedTables
from fbgemm_gpu._storage.delta import (
    Delta,
    TableDelta,
    format_named,
    quantized,
    require_same_layout,
    unpadded,
)
from fbgemm_gpu._storage.keyed import KeyedSource
from fbgemm_gpu._storage.mapped import MappedRows
from fbgemm_gpu._storage.records import FirstValues, RecordLayout
from fbgemm_gpu._storage.rowmap import chunks, direct_map_lookup
from fbgemm_gpu._storage.stores import Ids, without_tables
from fbgemm_gpu.nn import _followed
from fbgemm_gpu.nn._dynamic_bags import bags_of, flat_ids, one_bag, pooling_named
from fbgemm_gpu.ops._atomic import at_once
from fbgemm_gpu.ops.tbe._layout import as_layout
from fbgemm_gpu.ops.tbe._plan import UNPOOLED


class DeltaStream:
    """Exports what training changes in a module's tables, as bytes for `apply_delta`.

    Args:
        module: a table of `fbgemm_gpu.nn` or `torch.nn`, or one of FBGEMM's training modules.
            The tables of an `EmbeddingBagCollection` come in the order of their names.
        format: of the served rows: int8, int4, int2, fp16, bf16 or fp32.
    """

    def __init__(self, module: nn.Module, format: str = "int8") -> None:
        self._format = format_named(format)
        source = getattr(getattr(module, "_step", None), "source", None)
        self._tables: KeyedTables | FixedTables | _followed.ParameterTables
        if isinstance(module, _followed.KINDS):
            self._tables = _followed.ParameterTables(module)
        elif isinstance(source, KeyedSource):
            self._tables = KeyedTables(source)
        else:
            ensure(source is not None, f"{type(module).__name__} is no module of trained tables")
            self._tables = FixedTables(module)
        # Marks start again in each run, so a served table must be able to tell two runs apart.
        self._name = int.from_bytes(os.urandom(7), "little") + 1

    @property
    def mark(self) -> int:
        """The deltas exported so far. A table that has applied the last one is at this mark."""
        return self._tables.changes.mark

    def export(self, since: int | None = None) -> bytes:
        """The rows changed and the ids removed since a mark, by default the last. It sets the next.

        From mark 0, as at first, that is the whole tables. So it is from a mark before the last
        `since`, and after a load. Training may go on in another thread, and waits meanwhile.
        """
        tables, changes = self._tables, self._tables.changes
        with tables.lock:
            since = self.mark if since is None else whole_number(since, "since", 0)
            ensure(since <= self.mark, f"since is {since}, but the last mark is {self.mark}")
            tables.catch_up()
            since = since if since >= changes.known_since else 0
            ids = changes.since(since) if since else tables.all_ids()
            parts = [self._part(table, ids) for table in range(len(tables.spans))]
            data = Delta(self._name, since, self.mark + 1, parts).as_bytes()
            changes.mark += 1
        return data

    def _part(self, table: int, ids: Ids) -> TableDelta:
        span = self._tables.spans[table]
        ids, dim = span.share_of(ids), span.dim
        layout, found, count = unpadded(self._format, dim), np.zeros(len(ids), bool), 0
        rows = torch.empty(len(ids), layout.stride, dtype=torch.uint8, device="cpu")
        for part in chunks(len(ids), 4 * dim):
            weights, found[part] = self._tables.weights(table, ids[part])
            if len(weights):
                rows[count : count + len(weights)] = quantized(weights, self._format)
            count += len(weights)
        named = torch.from_numpy(without_tables(ids) + span.shift)
        return TableDelta(layout, named[found], named[~found], rows[:count])


class _ServedTable(saving.KeyedModule):
    __jit_ignored_attributes__ = ("_rows", "num_embeddings", "mark")
    __jit_unused_properties__ = ("num_embeddings", "mark")
    _PARTS = ("_rows", "_map", "_layout")

    def __init__(self, embedding_dim: int, format: str = "int8") -> None:
        super().__init__()
        self.embedding_dim, self.format = whole_number(embedding_dim, "embedding_dim", 1), format
        self._position, self._pooling = [0, 0], UNPOOLED
        self._build()

    def _build(self) -> None:
        feature = unpadded(format_named(self.format), self.embedding_dim)
        layout = RecordLayout(feature.stride, {"weights": (torch.uint8, False)})
        self._rows = MappedRows(layout, FirstValues(0, 0, 0, torch.uint8, layout.dim, layout.size))
        self._map, self._layout = self._rows.map.tensors, as_layout([feature])

    def _move(self, device: torch.device) -> None:
        with self._rows.lock:
            super()._move(device)
            self._map = self._rows.map.tensors

    def _look_up(self, ids: Tensor, offsets: Tensor, factors: Tensor | None) -> Tensor:
        batch = ids, offsets, factors, self._pooling, self.embedding_dim, 0
        if not torch.jit.is_scripting():  # noqa: SIM102  # TorchScript must not see the rest
            if not torch.compiler.is_compiling():
                return direct_map_lookup(self._map, self._layout, *batch)
        return torch.ops.fbgemm._rowmap_lookup(self._map, self._layout, *batch)

    @property
    def num_embeddings(self) -> int:
        """The ids that have a row."""
        return len(self._rows.map)

    @property
    def mark(self) -> int:
        """Where the last delta has brought it. The next must start there, or before."""
        return self._position[1]

    def apply_delta(self, data: bytes) -> None:
        """Applies what `DeltaStream.export` gave. A lookup on another thread sees all or none.

        One that is damaged, out of order or of another layout raises, and changes nothing.
        """
        delta = Delta.from_bytes(data)
        with self._rows.lock:
            layout = unpadded(format_named(self.format), self.embedding_dim)
            delta.require_fits([layout], self._position)
            _, ids, removed, rows = delta.tables[0]
            change = ids, ids.new_zeros(1), rows, removed, delta.since == 0, 0
            self._write(change, [delta.stream, delta.until])

    def _write(self, change: tuple[Any, ...], position: list[int]) -> None:
        write = partial(torch.ops.fbgemm._rowmap_write.default._op, self._map, *change)
        at_once(write, partial(vars(self).update, _position=position))

    def extra_repr(self) -> str:
        return f"{self.embedding_dim}, {self.format!r}, rows={self.num_embeddings}"

    def _keys(self) -> list[str]:
        return ["kv_ids", "kv_weights", "kv_progress"]

    def _entries(self) -> saving.Entries:
        ids = self._rows.map.listed()[0]
        notes = [format_named(self.format), self.embedding_dim, *self._position]
        rows = self._rows.map.read(ids, self._rows.size)[1]
        return {"kv_ids": ids, "kv_weights": rows, "kv_progress": ids.new_tensor(notes)}

    def _restore(self, entries: saving.Entries) -> None:
        entries = saving.plain_entries(entries)
        format, dim, *position = saving.require_like(
            entries, "kv_progress", torch.int64, 4
        ).tolist()
        own, count = (format_named(self.format), self.embedding_dim), entries["kv_ids"].numel()
        require_same_layout(unpadded(format, dim), unpadded(*own), "the checkpoint's", 0)
        ids = saving.require_like(entries, "kv_ids", torch.int64, count)
        rows = saving.require_like(entries, "kv_weights", torch.uint8, count, self._rows.size)
        with self._rows.lock:  # in place, so that scripted and exported copies follow
            self._write((ids, ids.new_zeros(1), rows, ids[:0], True, 0), position)


class QuantizedDynamicEmbedding(_ServedTable):
    """Serves the rows of a `DynamicEmbedding`, which deltas bring. An unknown id reads as zeros.

    Args:
        embedding_dim: the values in a row.
        format: that of the `DeltaStream`.
    """

    def forward(self, input: Tensor) -> Tensor:
        """input: ids of any shape. Returns that shape, and then `embedding_dim`, in FP32."""
        ids = flat_ids(input, self._map[2].device)
        rows = self._look_up(ids, one_bag(ids), None)
        return rows.view(list(input.shape) + [self.embedding_dim]).to(input.device)  # noqa: RUF005


class QuantizedDynamicEmbeddingBag(_ServedTable):
    """The same for a `DynamicEmbeddingBag`, whose `mode` and `include_last_offset` it takes."""

    def __init__(
        self,
        embedding_dim: int,
        format: str = "int8",
        *,
        mode: str = "mean",
        include_last_offset: bool = False,
    ) -> None:
        super().__init__(embedding_dim, format)
        self.mode, self.include_last_offset = mode, include_last_offset
        self._pooling = pooling_named(mode)

    def forward(
        self, input: Tensor, offsets: Tensor | None = None, per_sample_weights: Tensor | None = None
    ) -> Tensor:
        """input: [bags, length], or [N] with offsets: [bags]. Returns [bags, embedding_dim]."""
        has_end, device = self.include_last_offset, self._map[2].device
        ids, ends, factors = bags_of(input, offsets, per_sample_weights, has_end, device)
        return self._look_up(ids, ends, factors).to(input.device)


published_in("fbgemm_gpu.nn", DeltaStream, QuantizedDynamicEmbedding, QuantizedDynamicEmbeddingBag)
