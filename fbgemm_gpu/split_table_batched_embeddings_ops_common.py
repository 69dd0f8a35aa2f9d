"""FBGEMM's import path for the options that all table modules share."""

from fbgemm_gpu._compat.options.cache import (
    CacheAlgorithm,
    CacheState,
    MultiPassPrefetchConfig,
    construct_cache_state,
)
from fbgemm_gpu._compat.options.embedding import (
    DEFAULT_SCALE_BIAS_SIZE_IN_BYTES,
    MAX_PREFETCH_DEPTH,
    BoundsCheckMode,
    ComputeDevice,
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
from fbgemm_gpu._compat.options.storage import (
    BackendType,
    EnrichmentPolicy,
    EnrichmentResponseFormat,
    EnrichmentType,
    EvictionPolicy,
    KVZCHParams,
    KVZCHTBEConfig,
)
