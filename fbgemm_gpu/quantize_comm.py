"""FBGEMM's import path for quantized communication."""

from fbgemm_gpu._compat.options.formats import SparseType
from fbgemm_gpu._compat.quantize.casts import (
    bf16_to_fp32,
    fp16_to_fp32,
    fp32_to_bf16_with_clamp,
    fp32_to_fp16_with_clamp,
    fp32_to_hfp8_with_clamp,
    hfp8_to_fp32,
)
from fbgemm_gpu._compat.quantize.comm import (
    MX_GROUP_SIZE_DEFAULT,
    ROW_DIM_DEFAULT,
    QuantizationContext,
    QuantizedCommCodec,
    none_throws,
)
from fbgemm_gpu._compat.quantize.mx4 import fp32_to_mx4, mx4_to_float
from fbgemm_gpu.ops._mx4_codec import RoundingMode
