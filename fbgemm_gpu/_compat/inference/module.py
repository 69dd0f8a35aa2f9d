"""Quantized embedding tables for serving."""

import logging
import uuid
from functools import partial
from typing import Any

import torch
from torch import Tensor

from fbgemm_gpu._compat import placement
from fbgemm_gpu._compat.inference import deltas
from fbgemm_gpu._compat.inference import remapping as _remapping
from fbgemm_gpu._compat.inference.cached import CachedServing
from fbgemm_gpu._compat.inference.rows import unpadded_row_size_in_bytes
from fbgemm_gpu._compat.options.cache import CacheAlgorithm
from fbgemm_gpu._compat.options.embedding import (
    DEFAULT_SCALE_BIAS_SIZE_IN_BYTES,
    BoundsCheckMode,
    EmbeddingLocation,
    PoolingMode,
    RecordCacheMetrics,
    tensor_to_device,
)
from fbgemm_gpu._compat.options.formats import SparseType
from fbgemm_gpu._core.errors import UsageError, ensure, member_of, whole_number
from fbgemm_gpu._core.step import direct_lookup
from fbgemm_gpu._core.tables import Tables
from fbgemm_gpu._pickling import published_in

_OUTPUTS = (*placement.FLOAT_OUTPUTS, SparseType.INT8, SparseType.INT4)
_GPU_ROW_ALIGNMENT = 16


def _location_on(device: torch.device, locations: list[Any]) -> EmbeddingLocation:
    on_cpu = (
        locations[0] == EmbeddingLocation.HOST if device.type == "meta" else device.type == "cpu"
    )
    location = placement.common_location(locations, on_cpu)
    return EmbeddingLocation.HOST if device.type == "cpu" else location


class IntNBitTableBatchedEmbeddingBagsCodegen(CachedServing):
    """Many quantized tables, of any mix of formats, looked up in one call.

    Unless `weight_lists` is given, the tables take no memory until `initialize_weights()`. The
    manual's page on inference describes every option.

    Args:
        embedding_specs: each table's (name, rows, dimension, format, location).
        feature_table_map: each feature's table; by default one feature for each.
        index_remapping: for each pruned table, the row of each index, or -1.
        weight_lists: the tables, as `assign_embedding_weights` takes them.
        output_dtype: FP32, FP16, BF16 or INT8; without pooling also INT4.
        row_alignment: rows are padded to a multiple of this many bytes.
        scale_bias_size_in_bytes: 4 for an FP16 scale and bias, 8 for FP32.
        reverse_qparam: whether scale and bias follow a row's codes rather than lead them.
        indices_dtype: the type in which `index_remapping` is kept.
    """

    index_remappings_array: Tensor
    index_remappings_array_offsets: Tensor
    index_remapping_hash_table: Tensor
    index_remapping_hash_table_offsets: Tensor
    original_rows_per_table: Tensor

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
    ) -> None:
        super().__init__()
        placement.check_fields(embedding_specs, "name", "rows", "dimension", "format", "location")
        pooling_mode = member_of(PoolingMode, pooling_mode, "pooling_mode")
        self._tables = Tables.checked(
            [spec[1:3] for spec in embedding_specs], feature_table_map, pooling_mode
        )
        self._types = [
            member_of(SparseType, spec[3], "a table's format") for spec in embedding_specs
        ]
        locations = [spec[4] for spec in embedding_specs]
        self.current_device = placement.device_of(device, locations[0] == EmbeddingLocation.HOST)
        self._location = _location_on(self.current_device, locations)
        self.embedding_specs, self.uuid = embedding_specs, str(uuid.uuid4())
        self.feature_names = [spec[0] for spec in embedding_specs]
        self.feature_table_map = self._tables.feature_table_map
        self.feature_names_per_table = feature_names_per_table
        self.pooling_mode = int(pooling_mode)
        self.bounds_check_mode_int = int(placement.bounds_mode(bounds_check_mode))
        ensure(
            indices_dtype in (torch.int32, torch.int64),
            f"indices_dtype must be torch.int32 or torch.int64, not {indices_dtype}",
        )
        self.indices_dtype = indices_dtype
        self.cache_load_factor = cache_load_factor

        if row_alignment is None:
            row_alignment = 1 if self.current_device.type in ("cpu", "meta") else _GPU_ROW_ALIGNMENT
        self.row_alignment = whole_number(row_alignment, "row_alignment", 1)
        ensure(
            scale_bias_size_in_bytes in (4, 8),
            f"scale_bias_size_in_bytes must be 4 or 8, not {scale_bias_size_in_bytes}",
        )
        self.scale_bias_size_in_bytes, self.reverse_qparam = (
            scale_bias_size_in_bytes,
            bool(reverse_qparam),
        )
        self._choose_fp8(fp8_exponent_bits, fp8_exponent_bias)
        self._choose_output(member_of(SparseType, output_dtype, "output_dtype"))
        self._choose_counts(record_cache_metrics, gather_uvm_cache_stats)
        self.cache_algorithm, self.cache_assoc = cache_algorithm, cache_assoc
        self.cache_sets, self.cache_reserved_memory = cache_sets, cache_reserved_memory
        self.enforce_hbm, self.uvm_host_mapped = enforce_hbm, uvm_host_mapped
        self._use_locations(locations)
        self._lay_out(cacheline_alignment)
        self.set_index_remappings(
            index_remapping, pruning_hash_load_factor, use_array_for_index_remapping
        )
        if weight_lists:
            self.assign_embedding_weights(weight_lists)

    def _choose_fp8(self, bits: int | None, bias: int | None) -> None:
        default = SparseType.FP8.default_config()
        self.fp8_exponent_bits = bits = int(default.get("exponent_bits")) if bits is None else bits
        self.fp8_exponent_bias = bias = int(default.get("exponent_bias")) if bias is None else bias
        if SparseType.FP8 in self._types:
            ensure(1 <= bits <= 7, f"fp8_exponent_bits must be 1 to 7, not {bits}")
            ensure(
                2**bits - 128 <= bias <= 120,
                f"fp8_exponent_bias must be {2**bits - 128} to 120, not {bias}",
            )

    def _choose_output(self, output: SparseType) -> None:
        tables, is_pooled = self._tables, self.pooling_mode != PoolingMode.NONE
        ensure(
            output in _OUTPUTS,
            f"output_dtype must be FP32, FP16, BF16, INT8 or INT4, not {output.name}",
        )
        ensure(
            output != SparseType.INT4 or not is_pooled,
            "an output_dtype of INT4 needs pooling_mode NONE",
        )
        self.output_dtype, self.total_D = output.as_int(), tables.total_dim
        self._width = self.total_D if is_pooled else tables.dims[0]
        self._feature_dims = tables.by_feature(tables.dims)
        self._is_requantized = is_pooled and output == SparseType.INT8
        self._is_nibbles = output == SparseType.INT4
        self._lookup_dtype = SparseType.FP32.as_int() if self._is_requantized else self.output_dtype
        if not is_pooled and output not in placement.FLOAT_OUTPUTS:
            self._width = unpadded_row_size_in_bytes(
                self._width, output, self.scale_bias_size_in_bytes
            )

    def forward(
        self, indices: Tensor, offsets: Tensor, per_sample_weights: Tensor | None = None
    ) -> Tensor:
        """Looks up B bags for each of F features. An index of -1 is skipped.

        indices, per_sample_weights: [N]; offsets: [F·B + 1]. Returns [B, sum of the features'
        dimensions], or [N, dimension] without pooling.
        """
        return self._forward_impl(indices, offsets, per_sample_weights)

    def _forward_impl(
        self, indices: Tensor, offsets: Tensor, per_sample_weights: Tensor | None = None
    ) -> Tensor:
        if not self.weight_initialized:
            raise AssertionError("the tables are not allocated: call initialize_weights() first")
        bounds = self.bounds_check_mode_int
        if not torch.jit.is_scripting():  # noqa: SIM102  # TorchScript must not see the rest
            # One request takes a few microseconds, so this goes around all that it can.
            if self._is_plain and not torch.compiler.is_compiling():
                own = self._buffers
                return direct_lookup(
                    own["weights_host"], self._layout, indices, offsets, per_sample_weights,
                    self.pooling_mode, bounds, own["bounds_check_warning"], True,
                    self._width, self._lookup_dtype,
                )  # fmt: skip
        if self._is_remapped:
            indices, offsets = self._remapped(indices, offsets)
            bounds = 3  # NONE: all that is left to find is a damaged map, which must raise
        if self._is_cached and not torch.jit.is_scripting():
            return self._cached_lookup(indices, offsets, per_sample_weights, bounds)
        weights = self.weights_host if self._is_on_host else self.weights_dev
        return self._lookup(weights, self._layout, indices, offsets, per_sample_weights, bounds)

    def _restore_derived(self, was_meta: bool) -> None:
        super()._restore_derived(was_meta)
        is_converted = self._is_requantized or self._is_nibbles
        self._is_plain = self._is_on_host and not (
            self._is_remapped or is_converted or self._is_cached
        )

    def _has_a_row_for_each_id(self) -> bool:
        return self.weight_initialized and not self._is_remapped

    def _lookup(
        self,
        weights: Tensor,
        layout: Tensor,
        indices: Tensor,
        offsets: Tensor,
        per_sample_weights: Tensor | None,
        bounds: int,
    ) -> Tensor:
        output = torch.ops.fbgemm._tbe_lookup(
            weights,
            layout,
            indices,
            offsets,
            per_sample_weights,
            self.pooling_mode,
            bounds,
            self.bounds_check_warning,
            True,
            self._width,
            self._lookup_dtype,
        )
        return self._converted(output)

    def _converted(self, output: Tensor) -> Tensor:
        if self._is_requantized:
            return torch.ops.fbgemm._tbe_quantize_pooled(output, self._feature_dims)
        return torch.ops.fbgemm._as_nibbles(output) if self._is_nibbles else output

    def _remapped(self, indices: Tensor, offsets: Tensor) -> tuple[Tensor, Tensor]:
        # The check repairs in place, and the caller's tensors are not ours to change.
        indices, offsets = indices.clone(), offsets.clone()
        torch.ops.fbgemm.bounds_check_indices(
            self.original_rows_per_table,
            indices,
            offsets,
            self.bounds_check_mode_int,
            self.bounds_check_warning,
        )
        if self._is_remapped_by_array:
            array, starts = self.index_remappings_array, self.index_remappings_array_offsets
            return torch.ops.fbgemm.pruned_array_lookup(indices, offsets, array, starts), offsets
        table, slots = self.index_remapping_hash_table, self.index_remapping_hash_table_offsets
        return torch.ops.fbgemm.pruned_hashmap_lookup(indices, offsets, table, slots), offsets

    def set_index_remappings(
        self,
        index_remapping: list[Tensor | None] | None,
        pruning_hash_load_factor: float = 0.5,
        use_array_for_index_remapping: bool = True,
    ) -> None:
        """Gives each pruned table the row of each index, or -1. Other tables get None."""
        load_factor = None if use_array_for_index_remapping else pruning_hash_load_factor
        self._set_remapping(
            _remapping.remapping_buffers(
                self._tables, index_remapping, self.indices_dtype, self.current_device, load_factor
            )
        )

    def set_index_remappings_array(self, index_remapping: list[Tensor | None]) -> None:
        self.set_index_remappings(index_remapping)

    def embedding_inplace_update(
        self,
        update_table_indices: list[int],
        update_row_indices: list[list[int]],
        update_weights: list[Tensor],
    ) -> None:
        """Replaces stored rows: for each table named, their numbers and [rows, bytes] new rows.

        Other threads may look up meanwhile. A lookup sees all of one call's rows or none.
        """
        counts = [len(update_table_indices), len(update_row_indices), len(update_weights)]
        ensure(
            len(set(counts)) == 1, f"the lists of tables, rows and weights have lengths {counts}"
        )
        tables, rows, data = [], [], []
        for table, numbers, new in zip(
            update_table_indices, update_row_indices, update_weights, strict=True
        ):
            ensure(
                0 <= table < len(self._extents),
                f"update_table_indices has {table}, outside [0, {len(self._extents)})",
            )
            if len(numbers) == 0:
                continue
            _, _, stride, size, _ = self._extents[table]
            ensure(
                new.dtype == torch.uint8
                and new.shape in ((len(numbers), stride), (len(numbers), size)),
                f"the new rows of table {table} must be uint8 of shape {[len(numbers), stride]}, "
                f"not {new.dtype} of shape {list(new.shape)}",
            )
            rows.append(torch.as_tensor(numbers, device="cpu"))
            tables.append(torch.full_like(rows[-1], table))
            data.append(torch.nn.functional.pad(new, (0, stride - new.shape[1])).flatten())
        if rows:
            self._write_rows(torch.cat(tables), torch.cat(rows), torch.cat(data))

    def embedding_inplace_update_internal(
        self, update_table_indices: list[int], update_row_indices: list[int], update_weights: Tensor
    ) -> None:
        """The same from one table and index for each row, with the padded rows end to end.

        The indices are those of a lookup: a pruned table maps them, and skips its pruned ones.
        """
        tables, rows = (
            torch.as_tensor(x, dtype=torch.int64, device=self.current_device)
            for x in (update_table_indices, update_row_indices)
        )
        data = update_weights.to(self.current_device).flatten()
        if self._is_remapped:
            strides = self._table_layout[:, 4].to(rows.device)
            tables, rows, data = _remapping.remapped_updates(
                tables, rows, data, strides, self._rows_of
            )
        self._write_rows(tables, rows, data)

    def apply_delta(self, data: bytes) -> None:
        """Applies what `nn.DeltaStream.export` gave. A lookup on another thread sees all or none.

        One that is damaged, out of order or of another layout raises, and changes nothing.
        """
        deltas.apply_delta(self, data)

    def _rows_of(self, tables: Tensor, indices: Tensor) -> Tensor:
        """The stored row of each index of a table, or -1."""
        last = {table: feature for feature, table in enumerate(self.feature_table_map)}
        features = tables.new_tensor([last[table] for table in range(len(last))])[tables]
        heights = self.original_rows_per_table[features]
        for at in ((indices < 0) | (indices >= heights)).nonzero()[:1, 0].tolist():
            raise UsageError(
                f"update_row_indices has {int(indices[at])}, but table {int(tables[at])} has "
                f"{int(heights[at])} rows"
            )
        features, order = features.sort(stable=True)
        bags = torch.arange(len(self.feature_table_map) + 1, device=indices.device)
        rows = self._remapped(indices[order], torch.searchsorted(features, bags))[0]
        return torch.empty_like(rows).index_copy_(0, order, rows)

    def _write_rows(self, tables: Tensor, rows: Tensor, data: Tensor) -> None:
        ensure(
            self.weight_initialized, "the tables are not allocated: call initialize_weights() first"
        )
        update = (tensor.to(self.current_device) for tensor in (tables, rows, data))
        write = torch.ops.fbgemm._tbe_write_rows
        self._past_cache(partial(write, self._own_weights(), self._table_layout, *update))

    def reset_weights_placements_and_offsets(self, device: torch.device, location: int) -> None:
        """Moves the tables to a device and a location there. Those from meta become zeros."""
        device, weights = torch.device(device), self._own_weights()
        ensure(
            not weights.is_meta or device.type == "meta" or not self._is_remapped_by_array,
            "a remapping on the meta device has no values to move: set it after the move",
        )
        self._location = _location_on(device, [location])
        own = self._location if device.type == "cpu" else EmbeddingLocation(location)
        self.embedding_specs = [(*spec[:4], own) for spec in self.embedding_specs]
        self._use_locations([own] * len(self.embedding_specs))
        moved = self._moved(weights, device)
        self.current_device = device
        self._place()
        self._set_weights(moved)
        self._set_remapping(
            {name: tensor_to_device(self.get_buffer(name), device) for name in _remapping.BUFFERS}
        )

    def recompute_module_buffers(self) -> None:
        """Rebuilds the buffers that describe the tables, on `current_device`."""
        self._place()

    def move_to_device_with_cache(self, device: torch.device, cache_load_factor: float) -> None:
        """Moves the tables to `device`, where a load factor between 0 and 1 asks for a cache."""
        location = EmbeddingLocation.from_device_and_clf(torch.device(device), cache_load_factor)
        self.cache_load_factor = cache_load_factor
        self.reset_weights_placements_and_offsets(device, location)

    def update_cache_load_factor(self, cache_load_factor: float = 0.2) -> None:
        """Sets the share of rows that a cache holds. HOST and DEVICE tables have none."""
        self._resize_cache(cache_load_factor)
        self.cache_load_factor = cache_load_factor

    def get_feature_num_per_table(self) -> list[int]:
        """The length of each entry of `feature_names_per_table`."""
        return [len(names) for names in self.feature_names_per_table or []]

    @torch.jit.export
    def prefetch(self, indices: Tensor, offsets: Tensor) -> None:
        """Fills the cache, if there is one, for a coming batch."""
        if self._is_cached and not torch.jit.is_scripting():
            self._cached_prefetch(indices, offsets)

    def reset_cache_miss_counter(self) -> None:
        """Zeroes the counts of `get_cache_miss_counter`."""
        self.cache_miss_counter.zero_()

    def print_cache_miss_counter(self) -> None:
        logging.getLogger("fbgemm_gpu").info(
            "cache misses: %s", self.get_cache_miss_counter().tolist()
        )


published_in("fbgemm_gpu.tbe.inference", IntNBitTableBatchedEmbeddingBagsCodegen)
