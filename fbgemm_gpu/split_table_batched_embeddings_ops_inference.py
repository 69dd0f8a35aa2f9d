"""FBGEMM's import path for the inference module."""

from fbgemm_gpu._compat.feature_gates import FeatureGate, FeatureGateName
from fbgemm_gpu._compat.inference.module import IntNBitTableBatchedEmbeddingBagsCodegen
from fbgemm_gpu._compat.inference.rows import (
    align_to_cacheline,
    inputs_to_device,
    nbit_construct_split_state,
    random_quant_scaled_tensor,
    rounded_row_size_in_bytes,
    unpadded_row_size_in_bytes,
)
from fbgemm_gpu._compat.options.cache import CacheAlgorithm, CacheState, construct_cache_state
from fbgemm_gpu._compat.options.embedding import (
    DEFAULT_SCALE_BIAS_SIZE_IN_BYTES,
    MAX_PREFETCH_DEPTH,
    BoundsCheckMode,
    EmbeddingLocation,
    EmbeddingSpecInfo,
    PoolingMode,
    RecordCacheMetrics,
    SplitState,
    get_bounds_check_version_for_platform,
    get_new_embedding_location,
    round_up,
    tensor_to_device,
)
from fbgemm_gpu._compat.options.formats import SparseType, sparse_type_to_int
from fbgemm_gpu._compat.utils.loader import load_torch_module
