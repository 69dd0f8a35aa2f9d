"""FBGEMM's import path for unary embeddings."""

from fbgemm_gpu._compat.unary_embeddings import BatchedUnaryEmbeddingBag
from fbgemm_gpu._compat.utils.loader import load_torch_module
