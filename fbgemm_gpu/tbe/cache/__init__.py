"""The options and helpers of the row cache."""

from fbgemm_gpu._compat.options.cache import (
    DEFAULT_ASSOC,
    CacheAlgorithm,
    CacheState,
    MultiPassPrefetchConfig,
    UVMCacheStatsIndex,
)
from fbgemm_gpu._compat.utils.unique import get_unique_indices_v2
