"""Serves quantized tables that hold only the rows that were written."""

from itertools import accumulate
from typing import Any

import torch
from torch import Tensor

from fbgemm_gpu._compat import placement
from fbgemm_gpu._compat.inference.module import IntNBitTableBatchedEmbeddingBagsCodegen
from fbgemm_gpu._compat.key_value.rows import LARGEST_TABLES, KeyValueRows
from fbgemm_gpu._compat.options.cache import CacheAlgorithm
from fbgemm_gpu._compat.options.embedding import (
    DEFAULT_SCALE_BIAS_SIZE_IN_BYTES,
    BoundsCheckMode,
    EmbeddingLocation,
    PoolingMode,
    RecordCacheMetrics,
)
from fbgemm_gpu._compat.options.formats import SparseType
from fbgemm_gpu._core.errors import ensure, member_of
from fbgemm_gpu._core.tables import Tables
from fbgemm_gpu._storage.delta import Delta
from fbgemm_gpu._storage.rowmap import direct_map_lookup

_FILLED_AT_ONCE = 1 << 16


def _is_traced() -> bool:
    return (
        False
        if torch.jit.is_scripting()
        else torch.jit.is_tracing() or torch.compiler.is_compiling()
    )


class KVEmbeddingInference(KeyValueRows):
    """Quantized tables in a row map, which cost only the rows written. Any other row is zero.

    The arguments are those of `IntNBitTableBatchedEmbeddingBagsCodegen`, but any int64 is an id.
    Threads may update and evict while others look up, and a lookup sees all of an update or none.
    """

    def __init__(
        self,
        embedding_specs: list[tuple[str, int, int, SparseType, EmbeddingLocation]],
        feature_table_map: list[int] | None = None,
        index_remapping: list[Tensor | None] | None = None,
        pooling_mode: PoolingMode = PoolingMode.SUM,
        device: str | int | torch.device | None = None,
        bounds_check_mode: BoundsCheckMode = BoundsCheckMode.FATAL,
        weight_lists: list[tuple[Tensor, Tensor | None]] | None = None,
        pruning_hash_load_factor: float = 0.5,
        use_array_for_index_remapping: bool = True,
        output_dtype: SparseType = SparseType.FP16,
        cache_algorithm: CacheAlgorithm = CacheAlgorithm.LRU,
        cache_load_factor: float = 0.2,
        cache_sets: int = 0,
        cache_reserved_memory: float = 0.0,
        enforce_hbm: bool = False,
        record_cache_metrics: RecordCacheMetrics | None = None,
        gather_uvm_cache_stats: bool | None = False,
        row_alignment: int | None = None,
        fp8_exponent_bits: int | None = None,
        fp8_exponent_bias: int | None = None,
        cache_assoc: int = 32,
        scale_bias_size_in_bytes: int = DEFAULT_SCALE_BIAS_SIZE_IN_BYTES,
        cacheline_alignment: bool = True,
        uvm_host_mapped: bool = False,
        reverse_qparam: bool = False,
        feature_names_per_table: list[list[str]] | None = None,
        indices_dtype: torch.dtype = torch.int32,
        embedding_cache_mode: bool = False,
    ) -> None:
        placement.check_fields(embedding_specs, "name", "rows", "dimension", "format", "location")
        pooling = member_of(PoolingMode, pooling_mode, "pooling_mode")
        shapes = [spec[1:3] for spec in embedding_specs]
        tables = Tables.checked(shapes, feature_table_map, pooling, is_allocated=False)
        is_on_host = embedding_specs[0][4] == EmbeddingLocation.HOST
        device = placement.device_of(device, is_on_host)
        is_on_host = is_on_host if device.type == "meta" else device.type == "cpu"
        location = EmbeddingLocation.HOST if is_on_host else EmbeddingLocation.DEVICE
        # The base knows the formats. Its own tables have no rows.
        super().__init__(
            [(name, 0, dim, kind, location) for name, _, dim, kind, _ in embedding_specs],
            *(feature_table_map, index_remapping, pooling, device, bounds_check_mode),
            output_dtype=output_dtype,
            record_cache_metrics=record_cache_metrics,
            gather_uvm_cache_stats=gather_uvm_cache_stats,
            row_alignment=row_alignment,
            fp8_exponent_bits=fp8_exponent_bits,
            fp8_exponent_bias=fp8_exponent_bias,
            scale_bias_size_in_bytes=scale_bias_size_in_bytes,
            reverse_qparam=reverse_qparam,
            feature_names_per_table=feature_names_per_table,
            indices_dtype=indices_dtype,
        )
        self.initialize_weights()
        self.embedding_specs, self.embedding_cache_mode = embedding_specs, embedding_cache_mode
        self.table_sharding_offset = [0] * len(tables.rows)
        self._first_ids = list(accumulate(tables.rows, initial=0))
        self._stride = max(feature.stride for feature in self._features())
        self._position = [0, 0]
        self._start()
        if weight_lists:
            self.assign_embedding_weights(weight_lists)

    def _forward_impl(
        self, indices: Tensor, offsets: Tensor, per_sample_weights: Tensor | None = None
    ) -> Tensor:
        factors, device = per_sample_weights, indices.device
        if not torch.jit.is_scripting():
            self._adopt_edits()
        if indices.is_meta:
            rows = torch.empty([0], dtype=torch.uint8, device=device)
            return self._lookup(rows, self._layout, indices, offsets, factors, 3)
        if self.bounds_check_mode_int not in [0, 3, 6]:  # FATAL and NONE leave it to the lookup
            offsets = self._repaired(offsets, indices)
        if self.output_dtype in [2, 3]:
            return self._as_integers(indices, offsets, factors)
        batch = indices, offsets, factors, self.pooling_mode, self._width, self.output_dtype
        if not torch.jit.is_scripting():  # noqa: SIM102  # TorchScript must not see the rest
            if not _is_traced():
                return direct_map_lookup(self._map, self._layout, *batch)
        return torch.ops.fbgemm._rowmap_lookup(self._map, self._layout, *batch)

    def _repaired(self, offsets: Tensor, indices: Tensor) -> Tensor:
        """A copy. Any index is an id, so none needs a repair."""
        offsets, heights = (
            offsets.clone(),
            indices.new_ones([self._layout.size(0)], dtype=torch.int64),
        )
        mode, warning = self.bounds_check_mode_int, self.bounds_check_warning
        torch.ops.fbgemm.bounds_check_indices(
            heights, torch.zeros_like(indices), offsets, mode, warning
        )
        return offsets

    def _as_integers(self, indices: Tensor, offsets: Tensor, factors: Tensor | None) -> Tensor:
        """The base makes integer outputs, from a copy of the rows."""
        layout, count = self._layout.clone(), indices.size(0)
        features = torch.nn.functional.pad(layout[:, :1], [3, 0])
        features[:, 0], features[:, 2] = (offsets.numel() - 1) // layout.size(0), -1
        ids = torch.ops.fbgemm._stacked_keys(features, indices, offsets)[0]
        rows = torch.ops.fbgemm._rowmap_read(self._map, ids, self._stride)[1]
        layout[:, 2], layout[:, 4] = count, self._stride  # rows and stride
        places = torch.arange(count, device=indices.device)
        return self._lookup(rows.view(-1), layout, places, offsets, factors, 0)

    @torch.jit.export
    def init_tbe_config(self, table_sharding_offset: list[int]) -> None:
        """Sets each table's first row in the whole table, by whose numbers updates name rows."""
        if len(table_sharding_offset) != len(self._extents):
            raise ValueError(
                f"table_sharding_offset has {len(table_sharding_offset)} entries, but there are "
                f"{len(self._extents)} tables"
            )
        self.table_sharding_offset = list(table_sharding_offset)

    def _checked_update(self, table: int, numbers: Tensor, new: Tensor) -> tuple[Tensor, Tensor]:
        """The ids, and the rows padded to the longest."""
        if table < 0 or table >= len(self._extents):
            raise ValueError(f"the table is {table}, outside [0, {len(self._extents)})")
        if numbers.numel() > 0 and numbers.dtype not in [torch.int32, torch.int64]:
            raise ValueError("update_row_indices must be int32 or int64")
        rows = numbers.flatten().long().cpu() - self.table_sharding_offset[table]
        stride, size, count = self._extents[table][2], self._extents[table][3], rows.size(0)
        if count == 0:
            new = torch.empty([0, size], dtype=torch.uint8)
        if not (new.dtype == torch.uint8 and new.dim() == 2 and new.size(0) == count):
            raise ValueError(
                f"the new rows of table {table} must be uint8 of shape {[count, stride]}, not of "
                f"shape {list(new.shape)} with {new.element_size()} bytes an element"
            )
        # Rows that were padded for a GPU are welcome, unless that could be an FP32 bias of 0.
        width = new.size(1)
        is_fused = width == size + 4 and self._extents[table][4] == 4
        is_padded = width in [(size + 7) // 8 * 8, (size + 15) // 16 * 16] and not is_fused
        if width != size and width != stride and not (is_padded and not bool(new[:, size:].any())):
            guess = ", as with an FP32 scale and bias at their end" if is_fused else ""
            raise ValueError(
                f"the new rows have {width} bytes{guess}, but those of table {table} have "
                f"{self._layouts[table]}"
            )
        padded = torch.nn.functional.pad(new[:, :size].cpu(), [0, self._stride - size])
        return torch.stack([torch.full_like(rows, table), rows], 1), padded

    @torch.jit.export
    def embedding_inplace_update_per_table(
        self,
        table_id: int,
        update_row_indices: Tensor,
        update_weights: Tensor,
        inplace_update_ts_sec: int | None = None,
    ) -> None:
        """Writes [rows, bytes] new rows, as of a Unix time that is by default the present."""
        ids, rows = self._checked_update(table_id, update_row_indices, update_weights)
        self._put(ids, rows, inplace_update_ts_sec)

    @torch.jit.export
    def embedding_inplace_update(
        self,
        update_table_indices: list[int],
        update_row_indices: list[list[int]],
        update_weights: list[Tensor],
    ) -> None:
        """The same for several tables: all of them, or on error none."""
        counts = [len(update_table_indices), len(update_row_indices), len(update_weights)]
        if min(counts) != max(counts):
            raise ValueError(f"the lists of tables, rows and weights have lengths {counts}")
        ids = [torch.empty([0, 2], dtype=torch.int64, device=torch.device("cpu"))]
        rows = [ids[0].new_empty([0, self._stride], dtype=torch.uint8)]
        for i, table in enumerate(update_table_indices):
            numbers = torch.tensor(update_row_indices[i], dtype=torch.int64)
            update = self._checked_update(table, numbers, update_weights[i])
            ids.append(update[0])
            rows.append(update[1])
        self._put(torch.cat(ids), torch.cat(rows), None)

    def embedding_inplace_update_internal(
        self, update_table_indices: list[int], update_row_indices: list[int], update_weights: Tensor
    ) -> None:
        """The same from one table and index for each row, with the padded rows end to end."""
        tables, rows = (
            torch.as_tensor(own, dtype=torch.int64).cpu()
            for own in (update_table_indices, update_row_indices)
        )
        known, data = len(self._extents), update_weights.flatten().cpu()
        ensure(tables.shape == rows.shape, f"there are {len(tables)} tables for {len(rows)} rows")
        ensure(((tables >= 0) & (tables < known)).all(), f"a table is outside [0, {known})")
        sizes = self._table_layout[tables, 4]
        ensure(
            sizes.sum() == len(data),
            f"the rows of those tables have {int(sizes.sum())} bytes, not {len(data)}",
        )
        (tables, order), starts = tables.sort(stable=True), sizes.cumsum(0) - sizes
        named, counts = (own.tolist() for own in tables.unique_consecutive(return_counts=True))
        updates = [
            self._checked_update(
                table, rows[own], data.unfold(0, self._extents[table][2], 1)[starts[own]]
            )
            for table, own in zip(named, order.split(counts), strict=False)
        ]
        if updates:
            ids, new = map(torch.cat, zip(*updates, strict=True))
            self._put(ids, new, None)

    def apply_delta(self, data: bytes) -> None:
        """Applies what `nn.DeltaStream.export` gave: all of it, or on error none."""
        delta = Delta.from_bytes(data)
        with self._writing:
            delta.require_fits(self._features(), self._position)
            parts = []
            for number, table in enumerate(delta.tables):
                blanks = table.rows.new_zeros(1, table.layout.stride).expand(len(table.removed), -1)
                removed = self._checked_update(number, table.removed, blanks)[0]
                parts.append((*self._checked_update(number, table.ids, table.rows), removed))
            ids, rows, removed = map(torch.cat, zip(*parts, strict=True))
            now = ids.new_tensor([torch.ops.fbgemm._seconds_now()])
            self._change(ids, now, rows, removed, delta.since == 0)
            self._position = [delta.stream, delta.until]

    @torch.jit.export
    def embedding_wait_evict_completion(self) -> None:
        """Returns at once: an eviction is over when its trigger returns."""

    @torch.jit.export
    def initialize_kv_embedding_cache(self) -> None:
        """Does nothing: the map is ready from the start."""

    def _put_all(self, dense: IntNBitTableBatchedEmbeddingBagsCodegen, first_row: int) -> None:
        if self.current_device.type != "meta":
            for table, (rows, _) in enumerate(dense.split_embedding_weights(False)):
                numbers = torch.arange(len(rows)) + first_row + self.table_sharding_offset[table]
                self.embedding_inplace_update_per_table(table, numbers, rows)

    def assign_embedding_weights(self, q_weight_list: list[tuple[Tensor, Tensor | None]]) -> None:
        """Writes each table's leading rows, as many as its (values, scale and bias) have."""
        heights = self._heights()
        ensure(
            len(q_weight_list) == len(heights),
            f"there are weights for {len(q_weight_list)} tables, not {len(heights)}",
        )
        given = (len(values) for values, _ in q_weight_list)
        dense = self._dense(list(map(min, heights, given)))
        dense.assign_embedding_weights(q_weight_list)
        self._put_all(dense, 0)

    def fill_random_weights(self) -> None:
        """Writes random finite values to every row of every table."""
        size = self._first_ids[-1] * self._stride
        ensure(
            size < LARGEST_TABLES, f"all rows would take {size} bytes: write those that are used"
        )
        heights = self._heights()
        for first in range(0, max(heights), _FILLED_AT_ONCE):
            dense = self._dense([min(max(rows - first, 0), _FILLED_AT_ONCE) for rows in heights])
            dense.fill_random_weights()
            self._put_all(dense, first)

    def set_index_remappings(self, index_remapping: Any, *args: Any, **kwargs: Any) -> None:
        """Refuses any map: a key-value table is pruned by leaving rows unwritten."""
        ensure(
            all(own is None for own in index_remapping or ()),
            "index_remapping does not apply to a key-value table, which holds only written rows",
        )
        super().set_index_remappings(None)

    def reset_weights_placements_and_offsets(self, device: torch.device, location: int) -> None:
        """Moves the rows to a device. They have no cache, whatever the location."""
        specs, is_cpu = self.embedding_specs, torch.device(device).type == "cpu"
        own = EmbeddingLocation.HOST if is_cpu else EmbeddingLocation.DEVICE
        super().reset_weights_placements_and_offsets(device, own)
        self.embedding_specs = [(*spec[:4], own) for spec in specs]


KVEmbeddingInference.__module__ = "fbgemm_gpu.tbe.cache.kv_embedding_ops_inference"
