"""Quantized embedding tables for serving."""

from fbgemm_gpu._compat.inference.module import IntNBitTableBatchedEmbeddingBagsCodegen
