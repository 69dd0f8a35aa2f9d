"""FBGEMM's import path for the callable that reorders pooled embeddings."""

from fbgemm_gpu._compat.pooled_permute import PermutePooledEmbeddings
from fbgemm_gpu._compat.utils.loader import load_torch_module
