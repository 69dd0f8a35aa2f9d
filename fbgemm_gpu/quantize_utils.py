"""FBGEMM's import path for conversions between number formats."""

from fbgemm_gpu._compat.options.formats import SparseType
from fbgemm_gpu._compat.quantize.casts import (
    TORCH_BFLOAT16_MAX,
    TORCH_BFLOAT16_MIN,
    TORCH_HALF_MAX,
    TORCH_HALF_MIN,
    bf16_to_fp32,
    fp16_to_fp32,
    fp32_to_bf16_with_clamp,
    fp32_to_fp16_with_clamp,
    fp32_to_hfp8_with_clamp,
    hfp8_to_fp32,
)
from fbgemm_gpu._compat.quantize.mx4 import (
    fp32_to_mx4,
    mx4_to_float,
    mx4_to_fp32,
    py_dequantize_mx4,
    py_quantize_mx4,
)
from fbgemm_gpu.ops._mx4_codec import RoundingMode
