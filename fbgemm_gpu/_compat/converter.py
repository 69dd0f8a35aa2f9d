"""Turns a model's trained tables into quantized ones for serving."""

import math
import warnings

import torch
from torch import Tensor, nn

from fbgemm_gpu._compat.inference.module import IntNBitTableBatchedEmbeddingBagsCodegen
from fbgemm_gpu._compat.options.embedding import BoundsCheckMode, EmbeddingLocation
from fbgemm_gpu._compat.options.formats import FP8QuantizationConfig, QuantizationConfig, SparseType
from fbgemm_gpu._compat.training.module import SplitTableBatchedEmbeddingBagsCodegen
from fbgemm_gpu._compat.utils.quantize import quantize_embs
from fbgemm_gpu._core.errors import ensure, member_of
from fbgemm_gpu._pickling import published_in
from fbgemm_gpu.ops.tbe._codecs import assign_rounded, row_chunks


def _values_of(rows: Tensor) -> Tensor:
    if rows.dtype == torch.uint8:
        return torch.ops.fbgemm.Fused8BitRowwiseQuantizedToFloat(rows)
    return rows.float()


class SplitEmbInferenceConverter:
    """Replaces each `SplitTableBatchedEmbeddingBagsCodegen` by an inference module.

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
        if isinstance(model, SplitTableBatchedEmbeddingBagsCodegen):
            return self._converted(model)
        # All are converted before any is replaced, so that an error leaves the model whole.
        successors = {
            module: self._converted(module)
            for module in model.modules()
            if isinstance(module, SplitTableBatchedEmbeddingBagsCodegen)
        }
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

    def _remapping_for(self, table: Tensor) -> Tensor | None:
        kept = math.ceil(len(table) * (1 - (self.pruning_ratio or 0)))
        if kept == len(table):
            return None
        norms = torch.cat([_values_of(rows).norm(dim=1) for rows in row_chunks(table)])
        # Which of several equal rows went would be arbitrary, so those that tie all stay.
        is_kept = norms.new_zeros(len(norms), dtype=torch.bool)
        if kept:
            is_kept = ~(norms < norms.nan_to_num(math.inf).topk(kept).values[-1])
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

    def _converted(self, trained: SplitTableBatchedEmbeddingBagsCodegen) -> nn.Module:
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
