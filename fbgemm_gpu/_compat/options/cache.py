"""The options of the row cache."""

import enum
from itertools import accumulate
from typing import NamedTuple

import torch

from fbgemm_gpu._compat.options.embedding import EmbeddingLocation
from fbgemm_gpu._pickling import published_in

# The ways of a set, which are the threads of a GPU's wave.
DEFAULT_ASSOC = 64 if torch.version.hip else 32


class CacheAlgorithm(enum.Enum):
    LRU = 0
    LFU = 1


class UVMCacheStatsIndex(enum.IntEnum):
    num_calls = 0
    num_requested_indices = 1
    num_unique_indices = 2
    num_unique_misses = 3
    num_conflict_unique_misses = 4
    num_conflict_misses = 5


class MultiPassPrefetchConfig(NamedTuple):
    num_passes: int = 12
    min_splitable_pass_size: int = 6 * 1024 * 1024


class CacheState(NamedTuple):
    """How the rows of the cached tables are stacked.

    `cache_hash_size_cumsum` has each feature's first row, or -1 if it is not cached, and then the
    total. `cache_index_table_map` has the last feature that reads each row.
    """

    cache_hash_size_cumsum: list[int]
    cache_index_table_map: list[int]
    total_cache_hash_size: int

    @classmethod
    def construct(
        cls,
        row_list: list[int],
        location_list: list[EmbeddingLocation],
        feature_table_map: list[int],
    ) -> "CacheState":
        cached = [location == EmbeddingLocation.MANAGED_CACHING for location in location_list]
        sizes = [rows * is_cached for rows, is_cached in zip(row_list, cached, strict=True)]
        *starts, total = accumulate(sizes, initial=0)
        last_feature = {table: feature for feature, table in enumerate(feature_table_map)}
        features: list[int] = []
        for table, size in enumerate(sizes):
            features += [last_feature.get(table, -1)] * size
        firsts = [starts[table] if cached[table] else -1 for table in feature_table_map]
        return cls([*firsts, total], features, total)


def construct_cache_state(
    row_list: list[int], location_list: list[EmbeddingLocation], feature_table_map: list[int]
) -> CacheState:
    return CacheState.construct(row_list, location_list, feature_table_map)


published_in(
    "fbgemm_gpu.tbe.cache.cache_config",
    CacheAlgorithm,
    UVMCacheStatsIndex,
    MultiPassPrefetchConfig,
    CacheState,
)
