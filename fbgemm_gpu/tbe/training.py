"""Embedding tables that are trained by an optimizer fused into the backward pass."""

from fbgemm_gpu._compat.training.module import RESParams, SplitTableBatchedEmbeddingBagsCodegen
