"""FBGEMM's import path for serving tables from SSDs."""

from fbgemm_gpu._compat.ssd.inference import SSDIntNBitTableBatchedEmbeddingBags
from fbgemm_gpu._compat.ssd.pipeline import ASSOC
