"""The storage of the inference module: its flat buffer of bytes, and the ways to fill it."""

from itertools import pairwise
from typing import Any

import torch
from torch import Tensor

from fbgemm_gpu._compat.cache_views import CacheViews
from fbgemm_gpu._compat.inference import remapping as _remapping
from fbgemm_gpu._compat.inference.rows import (
    align_to_cacheline,
    format_code,
    rounded_row_size_in_bytes,
)
from fbgemm_gpu._compat.options.embedding import EmbeddingLocation
from fbgemm_gpu._compat.options.formats import SparseType
from fbgemm_gpu._compat.placement import buffer_name
from fbgemm_gpu._core.errors import ensure
from fbgemm_gpu._core.module import StateDict, TableModule
from fbgemm_gpu._core.tables import zeros
from fbgemm_gpu._storage import unified as _unified
from fbgemm_gpu.ops._rowwise_codec import reinterpret
from fbgemm_gpu.ops.tbe._codecs import row_chunks
from fbgemm_gpu.ops.tbe._layout import CODE_BITS, DTYPES, Feature, as_layout

_WEIGHTS = ("weights_host", "weights_dev")
_WIDEST = {
    "max_int2_D": SparseType.INT2,
    "max_int4_D": SparseType.INT4,
    "max_int8_D": SparseType.INT8,
    "max_float8_D": SparseType.FP8,
    "max_float16_D": SparseType.FP16,
    "max_float32_D": SparseType.FP32,
}


def _bytes_like(source: Tensor, target: Tensor, name: str, is_shared: bool) -> Tensor:
    """`source` as the bytes that are to fill `target`. Floats are taken bit for bit.

    If `is_shared`, one row serves for all rows, and one byte for all bytes.
    """
    if source.dtype != torch.uint8 and source.dim() > 0:
        source = (
            source.detach().contiguous().view(torch.uint8)
            if source.numel()
            else reinterpret(source, torch.uint8)
        )
    sizes = zip(source.shape[::-1], target.shape[::-1], strict=False)
    spreads = source.dim() <= 2 and all(size in (1, wanted) for size, wanted in sizes)
    ensure(
        source.shape == target.shape or (is_shared and spreads),
        f"{name} has {list(source.shape)} bytes, but must have {list(target.shape)}",
    )
    return source


class QuantizedTables(CacheViews, TableModule):
    """The tables lie in `weights_host` on the CPU and in `weights_dev` on a GPU.

    In unified memory, `weights_uvm` is another name for that buffer.
    """

    weights_host: Tensor
    weights_dev: Tensor
    bounds_check_warning: Tensor
    row_alignment: int
    scale_bias_size_in_bytes: int
    reverse_qparam: bool
    fp8_exponent_bits: int
    fp8_exponent_bias: int
    _types: list[SparseType]
    _unified_options: Any
    _location: EmbeddingLocation

    def _lay_out(self, cacheline_alignment: bool) -> None:
        tables, extra, end = self._tables, self.scale_bias_size_in_bytes, 0
        parameters = self.fp8_exponent_bits, self.fp8_exponent_bias, extra, int(self.reverse_qparam)
        features = []
        for table, (rows, dim, kind) in enumerate(
            zip(tables.rows, tables.dims, self._types, strict=True)
        ):
            stride = rounded_row_size_in_bytes(dim, kind, self.row_alignment, extra)
            features.append(Feature(table, end, rows, dim, stride, format_code(kind), *parameters))
            end += align_to_cacheline(rows * stride) if cacheline_alignment else rows * stride
        self._size = end
        self._use_features(features)
        self.weight_initialized = False
        for name in _WEIGHTS:
            self.register_buffer(
                name, torch.empty(0, dtype=torch.uint8, device=self.current_device)
            )
        self._place()

    def _use_features(self, features: list[Feature]) -> None:
        self._table_layout = as_layout(features)
        self._layout = as_layout(self._tables.by_feature(features))
        # Plain lists, for TorchScript.
        self._extents = [
            [f.offset, f.rows, f.stride, f.row_bytes, f.scale_bias_bytes * (f.format in CODE_BITS)]
            for f in features
        ]

    def _features(self) -> list[Feature]:
        return [Feature(*row) for row in self._table_layout.tolist()]

    def _place(self) -> None:
        """Sets all that follows from the location and the device, except for the weights."""
        device, by_feature = self.current_device, self._tables.by_feature
        self._is_on_host = buffer_name(self._location) == "host"
        self.use_cpu = self._is_on_host
        self.host_size, self.dev_size = (self._size, 0) if self._is_on_host else (0, self._size)
        self.uvm_size, self.weights_uvm = 0, torch.empty(0, dtype=torch.uint8, device=device)
        self.weights_physical_offsets = [extent[0] for extent in self._extents]
        self.weights_physical_placements = [self._location] * len(self._extents)
        self.weights_offsets = torch.tensor(
            by_feature(self.weights_physical_offsets), device=device
        )
        placements = by_feature(self.weights_physical_placements)
        self.weights_placements = torch.tensor(placements, dtype=torch.int32, device=device)
        self._register_descriptions()
        self.register_buffer("bounds_check_warning", zeros(1, torch.int64, device))

    def _own_weights(self) -> Tensor:
        return self.weights_host if self._is_on_host else self.weights_dev

    def _set_weights(self, weights: Tensor) -> None:
        pair = weights, weights.new_empty(0)
        self.weights_host, self.weights_dev = pair if self._is_on_host else pair[::-1]
        self.weight_initialized = len(weights) == self._size
        is_managed = self._location == EmbeddingLocation.MANAGED
        self.weights_uvm = weights if is_managed else pair[1]
        self.uvm_size = self._size if is_managed else 0

    def _table_sizes(self) -> list[int]:
        starts = [*self.weights_physical_offsets, self._size]
        return [end - start for start, end in pairwise(starts)]

    def _moved(self, weights: Tensor, device: torch.device) -> Tensor:
        """The tables in the memory of their location. Those from meta become zeros."""
        sizes, options = self._table_sizes(), self._unified_options
        if not len(weights):
            return torch.empty_like(weights, device=device)
        if weights.is_meta:
            return _unified.unified_zeros(sizes, torch.uint8, device, options)
        if options:
            return _unified.converted(weights, lambda part: part.to(device), sizes, options)
        return weights.to(device, copy=torch.ops.fbgemm.uvm_storage(weights))

    def _apply(self, fn: Any, recurse: bool = True) -> Any:
        weights, options = self._own_weights(), self._unified_options

        def move(tensor: Tensor) -> Tensor:
            if options and tensor is weights:
                return _unified.converted(tensor, fn, self._table_sizes(), options)
            return fn(tensor)

        return super()._apply(move, recurse)

    def _descriptions(self) -> dict[str, Tensor]:
        tables = self._tables
        types = [kind.as_int() for kind in tables.by_feature(self._types)]
        return {
            "D_offsets": torch.tensor(tables.column_offsets, dtype=torch.int32, device="cpu"),
            "rows_per_table": torch.tensor(tables.by_feature(tables.rows), device="cpu"),
            "weights_tys": torch.tensor(types, dtype=torch.uint8, device="cpu"),
        } | self._cache_descriptions(torch.uint8)

    def _restore_derived(self, was_meta: bool) -> None:
        super()._restore_derived(was_meta)
        if self.weights_offsets.device != self.current_device:
            self._place()
        if self._unified_options:
            weights = self._own_weights()
            is_astray = _unified.is_misplaced(weights)
            self._set_weights(self._moved(weights, weights.device) if is_astray else weights)
        for name, kind in _WIDEST.items():
            dims = [d for d, own in zip(self._tables.dims, self._types, strict=True) if own == kind]
            setattr(self, name, max(dims, default=0))
        self._is_remapped_by_array = self.get_buffer("index_remappings_array").numel() > 0
        is_hashed = self.get_buffer("index_remapping_hash_table").numel() > 0
        self._is_remapped = self._is_remapped_by_array or is_hashed

    def _set_remapping(self, buffers: dict[str, Tensor]) -> None:
        for name, tensor in buffers.items():
            self.register_buffer(name, tensor)
        self._restore_derived(was_meta=False)

    def _notes(self) -> dict[str, Any]:
        return {"layout": self._table_layout.tolist()}

    def _layout_problems(self, stored: list[Feature]) -> list[str]:
        def essence(f: Feature) -> Feature:
            """Without the parameters of other formats, and without the flavour of NFP8."""
            if f.format in CODE_BITS:
                return f._replace(exponent_bits=0, exponent_bias=0)
            if f.format in DTYPES:
                return Feature(*f[:5], format=SparseType.from_dtype(DTYPES[f.format]).as_int())
            return Feature(*f[:8])

        return [
            f"table {own.table} has {field} {theirs} in the checkpoint, but {ours} here"
            for other, own in zip(stored, self._features(), strict=False)
            for field, theirs, ours in zip(
                Feature._fields, essence(other), essence(own), strict=True
            )
            if theirs != ours
        ]

    def _prepare_to_load(self, stored: StateDict, notes: dict[str, Any]) -> list[str]:
        resized = ("lxu_cache_weights", "table_wise_cache_miss", *_WEIGHTS, *_remapping.BUFFERS)
        features = [Feature(*row) for row in notes.get("layout", [])]
        problems = self._shape_mismatches(stored, *resized)
        problems = problems or self._mismatches(
            stored, "D_offsets", "rows_per_table", "weights_tys"
        )
        problems = problems or self._layout_problems(features)
        weights = max(
            (stored[name] for name in _WEIGHTS if name in stored), key=torch.numel, default=None
        )
        has_weights = weights is not None and weights.numel() > 0
        if (
            weights is not None
            and has_weights
            and (weights.shape, weights.dtype) != ((self._size,), torch.uint8)
        ):
            problems.append(
                f"the weights are {weights.numel()} {weights.dtype}, not {self._size} bytes"
            )
        if problems or not stored:
            return problems
        if weights is not None and has_weights:
            self._load_weights(weights, features, notes.get("assign_to_params_buffers", False))
        self._load_remapping(stored, has_weights)
        # Without weights, as from FBGEMM, their keys count as missing.
        is_whole = has_weights or not self._size or not (weights is None or self.weight_initialized)
        stored |= {name: getattr(self, name) for name in resized if name in stored}
        for name in _WEIGHTS:
            stored.update({name: getattr(self, name)}) if is_whole else stored.pop(name, None)
        return []

    def _load_weights(self, weights: Tensor, features: list[Feature], assign: bool) -> None:
        if assign:
            self._set_weights(weights)
        else:
            self.initialize_weights()
            self._own_weights().copy_(weights)
        if len(features) == len(self._extents):
            # The checkpoint's flavour of NFP8 is kept: each has values that the other lacks.
            pairs = zip(self._features(), features, strict=True)
            self._use_features([own._replace(format=other.format) for own, other in pairs])

    def _load_remapping(self, stored: StateDict, has_weights: bool) -> None:
        if not all(name in stored for name in _remapping.BUFFERS):
            return
        # FBGEMM's CPU build leaves its hash table out, so the one that is here must stay.
        if (
            has_weights
            or stored["index_remappings_array"].numel()
            or stored["index_remapping_hash_table"].numel()
        ):
            device = self._own_weights().device
            self._set_remapping(
                {name: stored[name].to(device, copy=True) for name in _remapping.BUFFERS}
            )

    def initialize_weights(self) -> None:
        """Allocates the tables, as zeros, unless that is done already."""
        if not self.weight_initialized:
            place = torch.uint8, self.current_device, self._unified_options
            self._set_weights(_unified.unified_zeros(self._table_sizes(), *place))

    @torch.jit.export
    def split_embedding_weights_with_scale_bias(
        self, split_scale_bias_mode: int = 1
    ) -> list[tuple[Tensor, Tensor | None, Tensor | None]]:
        """Views of each table's bytes. Tables of floats have no scale or bias.

        Mode 0 gives (padded rows, None, None), mode 1 gives (values, scale and bias as bytes, None)
        and mode 2 gives (values, scale, bias), the last two as [rows, 1] floats.
        """
        if not self.weight_initialized:
            raise AssertionError("the tables are not allocated: call initialize_weights() first")
        if split_scale_bias_mode not in [0, 1, 2]:
            raise ValueError(
                f"split_scale_bias_mode must be 0, 1 or 2, not {split_scale_bias_mode}"
            )
        weights = self.weights_host if self._is_on_host else self.weights_dev
        views: list[tuple[Tensor, Tensor | None, Tensor | None]] = []
        for extent in self._extents:
            offset, rows, stride, size, extra = extent
            table = weights[offset : offset + rows * stride].view(rows, stride)
            if split_scale_bias_mode == 0 or extra == 0:
                views.append((table if split_scale_bias_mode == 0 else table[:, :size], None, None))
                continue
            start = size - extra if self.reverse_qparam else 0
            codes = table[:, :start] if self.reverse_qparam else table[:, extra:size]
            pair = table[:, start : start + extra]
            if split_scale_bias_mode == 1:
                views.append((codes, pair, None))
                continue
            # Floats at odd addresses cannot be viewed, so those are copied.
            if (offset + start) % (extra // 2) != 0 or stride % (extra // 2) != 0:
                pair = torch.empty(pair.shape, dtype=pair.dtype, device=pair.device).copy_(pair)
            pair = torch.ops.fbgemm._as_floats(pair, extra // 2)
            views.append((codes, pair[:, :1], pair[:, 1:]))
        return views

    @torch.jit.export
    def split_embedding_weights(
        self, split_scale_shifts: bool = True
    ) -> list[tuple[Tensor, Tensor | None]]:
        """Views of each table's (values, scale and bias), as bytes, or else (padded rows, None)."""
        views = self.split_embedding_weights_with_scale_bias(1 if split_scale_shifts else 0)
        return [(view[0], view[1]) for view in views]

    def assign_embedding_weights(self, q_weight_list: list[tuple[Tensor, Tensor | None]]) -> None:
        """Copies in what `split_embedding_weights()` gives: all tables, or on error none."""
        count = len(self._extents)
        ensure(
            len(q_weight_list) == count,
            f"there are weights for {len(q_weight_list)} tables, not {count}",
        )
        self.initialize_weights()
        copies = []
        for table, (targets, sources) in enumerate(
            zip(self.split_embedding_weights(), q_weight_list, strict=True)
        ):
            for part, target, source in zip(
                ("values", "scale and bias"), targets, sources, strict=True
            ):
                name = f"the tensor of {part} for table {table}"
                ensure(
                    (source is None) == (target is None),
                    f"{name} must {'' if target is None else 'not '}be None",
                )
                if source is not None and target is not None:
                    copies.append((target, _bytes_like(source, target, name, part != "values")))
        for target, source in copies:
            target.copy_(source)

    def fill_random_weights(self) -> None:
        """Allocates the tables, and fills them with random finite values."""
        self.initialize_weights()
        if self.current_device.type == "meta":
            return
        for feature, (values, pair) in zip(
            self._features(), self.split_embedding_weights(), strict=True
        ):
            if feature.format not in DTYPES:
                values.random_(0, 256)
            else:
                for rows in row_chunks(values):
                    floats = torch.rand(len(rows), feature.dim, device=rows.device) * 2 - 1
                    rows.copy_(reinterpret(floats.to(DTYPES[feature.format]), torch.uint8))
            if pair is not None:
                dtype = torch.float16 if feature.scale_bias_bytes == 4 else torch.float32
                spread = torch.tensor([2 / (2 ** CODE_BITS[feature.format] - 1), -1], dtype=dtype)
                pair.copy_(spread.view(torch.uint8))
