"""FBGEMM's import path for the quantizers that Unsloth calls once ``f8f8bf16_blockwise`` works."""

from fbgemm_gpu._compat.quantize.fp8 import quantize_fp8_row, triton_quantize_fp8_block
