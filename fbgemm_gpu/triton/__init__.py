"""FBGEMM's import path for MX4 quantization on GPUs."""

from fbgemm_gpu._compat.quantize.mx4 import triton_dequantize_mx4, triton_quantize_mx4
from fbgemm_gpu.ops._mx4_codec import RoundingMode

quantize_mx4, dequantize_mx4 = triton_quantize_mx4, triton_dequantize_mx4
