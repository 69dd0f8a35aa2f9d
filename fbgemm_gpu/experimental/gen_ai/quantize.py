"""FBGEMM's import path for the quantizers that torchao imports when it finds this package."""

from fbgemm_gpu._compat.quantize.fp8 import quantize_fp8_row, quantize_int4_preshuffle
