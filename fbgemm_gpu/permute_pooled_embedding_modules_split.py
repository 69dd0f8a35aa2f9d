"""FBGEMM's import path for the module that reorders pooled embeddings."""

from fbgemm_gpu._compat.pooled_permute import PermutePooledEmbeddingsSplit
