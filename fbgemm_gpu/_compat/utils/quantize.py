"""Converts tables to and from the rows that the inference module stores."""

import torch
from torch import Tensor

from fbgemm_gpu._compat.options.formats import FP8QuantizationConfig, SparseType
from fbgemm_gpu._compat.placement import FLOAT_OUTPUTS
from fbgemm_gpu._compat.utils.devices import to_device
from fbgemm_gpu._storage.delta import quantized

_INTEGERS = (SparseType.INT8, SparseType.INT4, SparseType.INT2)


def _require_row_format(weight_ty: SparseType) -> None:
    if weight_ty not in (allowed := (*FLOAT_OUTPUTS, SparseType.FP8, *_INTEGERS)):
        raise RuntimeError(
            f"weight_ty must be one of {', '.join(map(str, allowed))}, not {weight_ty}"
        )


def _fp8_format(config: FP8QuantizationConfig | None) -> tuple[int, int, float]:
    given = config or SparseType.FP8.default_config()
    return (
        int(given.get("exponent_bits")),
        int(given.get("exponent_bias")),
        given.get("max_position"),
    )


def quantize_embs(
    weight: Tensor, weight_ty: SparseType, fp8_config: FP8QuantizationConfig | None = None
) -> tuple[Tensor, Tensor | None]:
    """Quantizes a table [E, D], as ``assign_embedding_weights`` takes it.

    Returns the rows' bytes, and for integer formats each row's FP16 scale and bias as uint8 [E, 4].
    """
    _require_row_format(weight_ty)
    weight = weight.detach()
    if weight_ty in FLOAT_OUTPUTS:
        rows = weight.to(weight_ty.as_dtype(), copy=True, memory_format=torch.contiguous_format)
        return rows.view(torch.uint8), None
    if weight_ty == SparseType.FP8:
        return torch.ops.fbgemm.FloatToHFP8Quantized(weight, *_fp8_format(fp8_config)), None
    rows = quantized(weight, weight_ty.as_int())
    return rows[:, 4:], rows[:, :4]


def dequantize_embs(
    weights: Tensor,
    scale_shift: Tensor | None,
    weight_ty: SparseType,
    use_cpu: bool,
    fp8_config: FP8QuantizationConfig | None = None,
) -> Tensor:
    """The inverse of :func:`quantize_embs`. FP16 and BF16 keep their dtype; the rest give FP32."""
    _require_row_format(weight_ty)
    if weight_ty in FLOAT_OUTPUTS:
        table = weights.clone(memory_format=torch.contiguous_format).view(weight_ty.as_dtype())
    elif weight_ty == SparseType.FP8:
        table = torch.ops.fbgemm.HFP8QuantizedToFloat(weights, *_fp8_format(fp8_config)[:2])
    elif scale_shift is None or scale_shift.shape != (len(weights), 4):
        raise AssertionError(f"{weight_ty} rows need a scale_shift of shape [{len(weights)}, 4]")
    else:
        packed = torch.cat([weights, scale_shift], 1)
        table = torch.ops.fbgemm.FusedNBitRowwiseQuantizedSBHalfToFloat(
            packed, weight_ty.bit_rate()
        )
    return to_device(table, use_cpu)


@torch.no_grad()
def fake_quantize_embs(
    weights: Tensor,
    scale_shift: Tensor | None,
    dequant_weights: Tensor,
    weight_ty: SparseType,
    use_cpu: bool,
    fp8_config: FP8QuantizationConfig | None = None,
) -> None:
    """Makes a quantized table and a float reference for it agree, in place.

    With a float format, ``weights`` is set from ``dequant_weights``. With an integer format or FP8,
    ``dequant_weights`` is then set to what ``weights`` decodes to.
    """
    if weight_ty not in _INTEGERS:
        weights.copy_(quantize_embs(dequant_weights, weight_ty, fp8_config)[0])
    if weight_ty not in FLOAT_OUTPUTS:
        dequant_weights.copy_(dequantize_embs(weights, scale_shift, weight_ty, use_cpu, fp8_config))
