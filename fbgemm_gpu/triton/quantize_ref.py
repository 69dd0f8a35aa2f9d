"""MX4 quantization in plain PyTorch."""

from fbgemm_gpu._compat.quantize.mx4 import py_dequantize_mx4, py_quantize_mx4
