"""MX4 quantization by the tuned kernels."""

from fbgemm_gpu._compat.quantize.mx4 import triton_dequantize_mx4, triton_quantize_mx4
