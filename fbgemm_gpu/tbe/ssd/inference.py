"""FBGEMM's import path for serving tables from SSDs."""

from fbgemm_gpu._compat.inference.rows import (
    align_to_cacheline,
    rounded_row_size_in_bytes,
    unpadded_row_size_in_bytes,
)
from fbgemm_gpu._compat.options.cache import CacheAlgorithm
from fbgemm_gpu._compat.options.embedding import (
    DEFAULT_SCALE_BIAS_SIZE_IN_BYTES,
    EmbeddingLocation,
    PoolingMode,
)
from fbgemm_gpu._compat.options.formats import SparseType
from fbgemm_gpu._compat.ssd.inference import SSDIntNBitTableBatchedEmbeddingBags
from fbgemm_gpu._compat.ssd.pipeline import ASSOC
