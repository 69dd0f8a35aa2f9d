"""Turns a model's trained tables into quantized ones for serving."""

import math
import warnings
from typing import Any

import torch
from torch import Tensor, nn

from fbgemm_gpu._compat.inference.module import IntNBitTableBatchedEmbeddingBagsCodegen
from fbgemm_gpu._compat.key_value.inference import KVEmbeddingInference
from fbgemm_gpu._compat.options.embedding import BoundsCheckMode, EmbeddingLocation
from fbgemm_gpu._compat.options.formats import FP8QuantizationConfig, QuantizationConfig, SparseType
from fbgemm_gpu._compat.ssd.training import SSDTableBatchedEmbeddingBags
from fbgemm_gpu._compat.training.module import SplitTableBatchedEmbeddingBagsCodegen
from fbgemm_gpu._compat.utils.quantize import quantize_embs
from fbgemm_gpu._core.errors import ensure, member_of
from fbgemm_gpu._pickling import published_in
from fbgemm_gpu._storage.rowmap import chunks
from fbgemm_gpu._storage.saving import KeyedModule
from fbgemm_gpu.ops.tbe._codecs import assign_rounded, row_chunks


def _values_of(rows: Tensor) -> Tensor:
    if rows.dtype == torch.uint8:
        return torch.ops.fbgemm.Fused8BitRowwiseQuantizedToFloat(rows)
    return rows.float()


def _is_trained(module: nn.Module) -> bool:
    kinds = SplitTableBatchedEmbeddingBagsCodegen, SSDTableBatchedEmbeddingBags
    return isinstance(module, kinds) or (
        isinstance(module, KeyedModule) and hasattr(module, "quantized")
    )


class SplitEmbInferenceConverter:
    """Replaces each `SplitTableBatchedEmbeddingBagsCodegen` by an inference module.

    An `SSDTableBatchedEmbeddingBags` becomes a `KVEmbeddingInference` of the rows that it has, and
    a table of `fbgemm_gpu.nn` that grows becomes its `quantized()`.

    Args:
        quantize_type: the format of the new tables.
        pruning_ratio: the share of each table's rows to drop, those of least norm; or None.
            Rows that tie with the last one kept are kept too.
        use_array_for_index_remapping: False maps pruned indices by a hash table.
        quantization_config: the exponent's width and bias, for FP8.
    """

    def __init__(
        self,
        quantize_type: SparseType,
        pruning_ratio: float | None,
        use_array_for_index_remapping: bool = True,
        quantization_config: QuantizationConfig | None = None,
    ) -> None:
        self.quantize_type = member_of(SparseType, quantize_type, "quantize_type")
        ensure(self.quantize_type != SparseType.MX4, "quantize_type cannot be MX4")
        ensure(
            pruning_ratio is None or 0 <= pruning_ratio <= 1,
            f"pruning_ratio must be None or in [0, 1], not {pruning_ratio}",
        )
        self.pruning_ratio = pruning_ratio
        self.use_array_for_index_remapping = use_array_for_index_remapping
        self.quantization_config = quantization_config

    def convert_model(self, model: nn.Module) -> nn.Module:
        """Converts the model in place and returns it. A bare table module gives a new one."""
        if _is_trained(model):
            return self._converted(model)
        # All are converted before any is replaced, so that an error leaves the model whole.
        successors = {own: self._converted(own) for own in model.modules() if _is_trained(own)}
        for name, module in list(model.named_modules(remove_duplicate=False)):
            if module in successors:
                parent, _, own = name.rpartition(".")
                setattr(model.get_submodule(parent), own, successors[module])
        return model

    def _format_for(self, dim: int) -> SparseType:
        wanted = self.quantize_type
        if wanted.bit_rate() >= 8 or dim % wanted.align_size() == 0:
            return wanted
        warnings.warn(
            f"A table of dimension {dim} is converted to FP16, as by FBGEMM: {wanted.name} is used "
            f"for multiples of {wanted.align_size()}.",
            stacklevel=2,
        )
        return SparseType.FP16

    def _kept(self, rows: int) -> int:
        return math.ceil(rows * (1 - (self.pruning_ratio or 0)))

    def _is_kept(self, norms: Tensor) -> Tensor:
        """Which of several equal rows went would be arbitrary, so those that tie all stay."""
        if not (kept := self._kept(len(norms))):
            return torch.zeros_like(norms, dtype=torch.bool)
        return ~(norms < norms.nan_to_num(math.inf).topk(kept).values[-1])

    def _remapping_for(self, table: Tensor) -> Tensor | None:
        if self._kept(len(table)) == len(table):
            return None
        is_kept = self._is_kept(
            torch.cat([_values_of(own).norm(dim=1) for own in row_chunks(table)])
        )
        return torch.where(is_kept, is_kept.cumsum(0) - 1, -1)

    def _fp8_config(self) -> FP8QuantizationConfig:
        config = self.quantization_config
        return config if isinstance(config, FP8QuantizationConfig) else FP8QuantizationConfig(4, 7)

    def _quantized(self, values: Tensor, format: SparseType) -> tuple[Tensor, Tensor | None]:
        if format not in (SparseType.BF16, SparseType.NFP8):
            return quantize_embs(values, format, self._fp8_config())
        stored = torch.empty_like(values, dtype=format.as_dtype())
        assign_rounded(stored, values)
        return stored.view(torch.uint8), None

    def _converted(self, trained: Any) -> nn.Module:
        if isinstance(trained, SplitTableBatchedEmbeddingBagsCodegen):
            return self._fixed(trained)
        if isinstance(trained, SSDTableBatchedEmbeddingBags):
            with trained._rows.lock:
                return self._keyed(trained)
        ensure(not self.pruning_ratio, "a table that grows takes eviction, not pruning_ratio")
        return trained.quantized(self.quantize_type.name.lower())

    def _keyed(self, trained: SSDTableBatchedEmbeddingBags) -> nn.Module:
        tables = trained._all()
        names = trained.table_names or [""] * len(tables)
        formats = [self._format_for(table.dim) for table in tables]
        specs = zip(names, tables, formats, strict=True)
        served = KVEmbeddingInference(
            [(name, own.rows, own.dim, kind, EmbeddingLocation.HOST) for name, own, kind in specs],
            trained.feature_table_map,
            pooling_mode=trained.pooling_mode,
            bounds_check_mode=BoundsCheckMode(trained.bounds_check_mode_int),
            fp8_exponent_bits=int(self._fp8_config().get("exponent_bits")),
            fp8_exponent_bias=int(self._fp8_config().get("exponent_bias")),
        )
        served.init_tbe_config([table.base for table in tables])
        for number, (table, format) in enumerate(zip(tables, formats, strict=True)):
            rows = table.existing()
            if self.pruning_ratio and len(rows):
                parts = chunks(len(rows), 4 * table.dim)
                norms = torch.cat([table.read(rows[part]).float().norm(dim=1) for part in parts])
                rows = rows[self._is_kept(norms).numpy()]
            for part in chunks(len(rows), 4 * table.dim):
                values, pair = self._quantized(table.read(rows[part]).float(), format)
                new = values if pair is None else torch.cat([pair, values], 1)
                served.embedding_inplace_update_per_table(
                    number, torch.from_numpy(rows[part] + table.base), new
                )
        return served

    def _fixed(self, trained: SplitTableBatchedEmbeddingBagsCodegen) -> nn.Module:
        tables, device = trained.split_embedding_weights(), trained.current_device
        ensure(device.type != "meta", "tables on the meta device have no values to convert")
        remappings = [self._remapping_for(table) for table in tables]
        heights = [
            len(t) if r is None else int(r.max()) + 1
            for t, r in zip(tables, remappings, strict=True)
        ]
        formats = [self._format_for(dim) for dim in trained.dims]
        location = EmbeddingLocation.HOST if device.type == "cpu" else EmbeddingLocation.DEVICE
        names = trained.table_names or [""] * len(tables)
        served = IntNBitTableBatchedEmbeddingBagsCodegen(
            [(*spec, location) for spec in zip(names, heights, trained.dims, formats, strict=True)],
            trained.feature_table_map,
            remappings,
            trained.pooling_mode,
            device,
            BoundsCheckMode(trained.bounds_check_mode_int),
            use_array_for_index_remapping=self.use_array_for_index_remapping,
            fp8_exponent_bits=int(self._fp8_config().get("exponent_bits")),
            fp8_exponent_bias=int(self._fp8_config().get("exponent_bias")),
            indices_dtype=torch.int32 if max(map(len, tables)) < 2**31 else torch.int64,
        )
        served.initialize_weights()
        for parts in zip(
            tables, remappings, formats, served.split_embedding_weights(), strict=True
        ):
            self._fill(*parts)
        return served

    def _fill(
        self,
        table: Tensor,
        remapping: Tensor | None,
        format: SparseType,
        targets: tuple[Tensor, Tensor | None],
    ) -> None:
        read = written = 0
        for rows in row_chunks(table):
            values = _values_of(rows)
            if remapping is not None:
                values = values[remapping[read : read + len(rows)] >= 0]
            if len(values):
                for target, part in zip(targets, self._quantized(values, format), strict=True):
                    if target is not None and part is not None:
                        target[written : written + len(values)] = part
            read, written = read + len(rows), written + len(values)


published_in("fbgemm_gpu.split_embedding_inference_converter", SplitEmbInferenceConverter)
