"""FBGEMM's import path for serving tables from a key-value store."""

from fbgemm_gpu._compat.inference.module import IntNBitTableBatchedEmbeddingBagsCodegen
from fbgemm_gpu._compat.inference.rows import random_quant_scaled_tensor, rounded_row_size_in_bytes
from fbgemm_gpu._compat.key_value.inference import KVEmbeddingInference
from fbgemm_gpu._compat.options.cache import CacheAlgorithm
from fbgemm_gpu._compat.options.embedding import (
    DEFAULT_SCALE_BIAS_SIZE_IN_BYTES,
    BoundsCheckMode,
    EmbeddingLocation,
    PoolingMode,
    RecordCacheMetrics,
)
from fbgemm_gpu._compat.options.formats import SparseType
from fbgemm_gpu._compat.utils.loader import load_torch_module
