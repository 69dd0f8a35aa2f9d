"""Converts tables to and from the rows that the inference module stores."""

from fbgemm_gpu._compat.options.formats import FP8QuantizationConfig, SparseType
from fbgemm_gpu._compat.utils.quantize import dequantize_embs, fake_quantize_embs, quantize_embs
