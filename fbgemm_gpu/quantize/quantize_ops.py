"""MX4 quantization."""

from fbgemm_gpu._compat.quantize.mx4 import dequantize_mx, quantize_mx
