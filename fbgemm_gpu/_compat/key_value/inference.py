"""Serves quantized tables that hold only the rows that were written."""

from itertools import accumulate
from typing import Any

import torch
from torch import Tensor

from fbgemm_gpu._compat import placement
from fbgemm_gpu._compat.inference.module import IntNBitTableBatchedEmbeddingBagsCodegen
from fbgemm_gpu._compat.key_value.rows import LARGEST_TABLES, KeyValueRows, places_of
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
from fbgemm_gpu.ops.tbe._layout import Feature, RowFormat, as_layout

_FILLED_AT_ONCE = 1 << 16


class KVEmbeddingInference(KeyValueRows):
    """Quantized tables in a hash map, which cost only the rows written. Any other row is zero.

    The arguments are those of `IntNBitTableBatchedEmbeddingBagsCodegen`. One thread may update or
    evict while others look up.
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
        spans = zip(tables.row_offsets, tables.by_feature(tables.rows), strict=False)
        self._stacked = [[0, first, rows] for first, rows in spans]
        self._stride = stride = max(feature.stride for feature in self._features())
        self._as_bytes = as_layout([Feature(0, 0, 0, stride, stride, RowFormat.FP8)])
        self._start()
        if weight_lists:
            self.assign_embedding_weights(weight_lists)

    def _forward_impl(
        self, indices: Tensor, offsets: Tensor, per_sample_weights: Tensor | None = None
    ) -> Tensor:
        if not torch.jit.is_scripting():
            self._adopt_edits()
        held, places, layout = self._held, indices, self._layout.clone()
        rows = held[3].view(-1)
        if self.weights_offsets.is_meta:
            rows = rows.to(indices.device)
        else:
            ids, offsets = self._ids_of(indices, offsets)
            places = places_of(ids, held[0])
        layout[:, 2], layout[:, 4] = held[3].size(0), self._stride  # rows and stride
        return self._lookup(rows, layout, places, offsets, per_sample_weights, 3)  # checked

    def _ids_of(self, indices: Tensor, offsets: Tensor) -> tuple[Tensor, Tensor]:
        features = torch.tensor(self._stacked, device=torch.device("cpu"))
        heights, mode = features[:, 2].to(indices.device), self.bounds_check_mode_int
        # The check repairs in place, and the caller's tensors are not ours to change.
        indices, offsets = indices.clone(), offsets.clone()
        torch.ops.fbgemm.bounds_check_indices(
            heights, indices, offsets, 0 if mode == 3 else mode, self.bounds_check_warning
        )  # NONE raises, as FATAL does
        features[:, 0] = (offsets.numel() - 1) // features.size(0)
        return torch.ops.fbgemm._stacked_ids(features, indices, offsets, -1)[0], offsets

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
        rows, first = numbers.flatten().long(), self.table_sharding_offset[table]
        end = first + self._first_ids[table + 1] - self._first_ids[table]
        strays = rows[(rows < first) | (rows >= end)]
        if strays.numel() > 0:
            raise ValueError(
                f"update_row_indices has {int(strays[0])}, outside table {table}'s [{first}, {end})"
            )
        stride, size, count = self._extents[table][2], self._extents[table][3], rows.size(0)
        if count == 0:
            new = torch.empty([0, size], dtype=torch.uint8)
        # Rows that were padded for a GPU are welcome on any device.
        widths = [size, stride, (size + 7) // 8 * 8, (size + 15) // 16 * 16]
        is_matrix = new.dtype == torch.uint8 and new.dim() == 2
        if not (is_matrix and new.size(0) == count and new.size(1) in widths):
            raise ValueError(
                f"the new rows of table {table} must be uint8 of shape {[count, stride]}, not of "
                f"shape {list(new.shape)} with {new.element_size()} bytes an element"
            )
        padded = self._held[3].new_zeros([count, self._stride])
        padded[:, :size] = new[:, :size]
        return (rows - first + self._first_ids[table]).to(padded.device), padded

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
        ids, rows = [self._held[1][:0]], [self._held[3][:0]]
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
        strides = {table: extent[2] for table, extent in enumerate(self._extents)}
        tables = [int(table) for table in update_table_indices]
        sizes = [strides.get(table, 0) for table in tables]
        ensure(
            sum(sizes) == update_weights.numel(),
            f"the rows of those tables have {sum(sizes)} bytes, not {update_weights.numel()}",
        )
        rows = [row[None] for row in update_weights.flatten().split(sizes)]
        self.embedding_inplace_update(tables, [[int(row)] for row in update_row_indices], rows)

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
