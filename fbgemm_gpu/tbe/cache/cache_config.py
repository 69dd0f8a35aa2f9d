"""The options of the row cache."""

from fbgemm_gpu._compat.options.cache import (
    DEFAULT_ASSOC,
    CacheAlgorithm,
    CacheState,
    MultiPassPrefetchConfig,
    UVMCacheStatsIndex,
    construct_cache_state,
)
from fbgemm_gpu._compat.options.embedding import EmbeddingLocation
