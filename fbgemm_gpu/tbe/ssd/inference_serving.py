"""FBGEMM's import path for its wrapper of stored inference tables."""

from fbgemm_gpu._compat.ssd.inference import SSDIntNBitTableBatchedEmbeddingBags
from fbgemm_gpu._compat.ssd.serving import TurboSSDInferenceModule
