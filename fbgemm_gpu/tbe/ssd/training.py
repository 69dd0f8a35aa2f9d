"""FBGEMM's import path for training tables on SSDs."""

from fbgemm_gpu._compat.monitors import AsyncSeriesTimer, TBEStatsReporter, TBEStatsReporterConfig
from fbgemm_gpu._compat.options.cache import CacheAlgorithm, UVMCacheStatsIndex
from fbgemm_gpu._compat.options.embedding import (
    BoundsCheckMode,
    EmbeddingLocation,
    PoolingMode,
    SplitState,
    get_bounds_check_version_for_platform,
)
from fbgemm_gpu._compat.options.formats import SparseType
from fbgemm_gpu._compat.options.optimizer import (
    CounterBasedRegularizationDefinition,
    CowClipDefinition,
    WeightDecayMode,
)
from fbgemm_gpu._compat.options.optimizer_types import EmbOptimType as OptimType
from fbgemm_gpu._compat.options.optimizer_types import pad4
from fbgemm_gpu._compat.options.storage import BackendType, EvictionPolicy, KVZCHParams
from fbgemm_gpu._compat.ssd.counters import DramKvPerfStat, DramSsdPerfStat
from fbgemm_gpu._compat.ssd.materialized import PartiallyMaterializedTensor
from fbgemm_gpu._compat.ssd.pipeline import ASSOC
from fbgemm_gpu._compat.ssd.training import SSDTableBatchedEmbeddingBags
from fbgemm_gpu._compat.training.buffers import apply_split_helper
from fbgemm_gpu._compat.training.module import RESParams
from fbgemm_gpu._compat.utils.unique import get_unique_indices_v2
from fbgemm_gpu._compat.variable_batch import check_allocated_vbe_output, generate_vbe_metadata
