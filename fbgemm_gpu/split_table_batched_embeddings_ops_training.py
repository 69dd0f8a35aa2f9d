"""FBGEMM's import path for the training modules."""

from fbgemm_gpu._compat.dense import DenseTableBatchedEmbeddingBagsCodegen
from fbgemm_gpu._compat.feature_gates import FeatureGate, FeatureGateName
from fbgemm_gpu._compat.monitors import AsyncSeriesTimer, TBEStatsReporter, TBEStatsReporterConfig
from fbgemm_gpu._compat.multiplexers import (
    TBEInfo,
    TBEInputInfo,
    TBEInputMultiplexer,
    TBEInputMultiplexerConfig,
)
from fbgemm_gpu._compat.options.cache import (
    DEFAULT_ASSOC,
    CacheAlgorithm,
    CacheState,
    MultiPassPrefetchConfig,
    UVMCacheStatsIndex,
    construct_cache_state,
)
from fbgemm_gpu._compat.options.embedding import (
    INT8_EMB_ROW_DIM_OFFSET,
    MAX_PREFETCH_DEPTH,
    BoundsCheckMode,
    ComputeDevice,
    EmbeddingLocation,
    PoolingMode,
    RecordCacheMetrics,
    SplitState,
    get_available_compute_device,
    get_bounds_check_version_for_platform,
)
from fbgemm_gpu._compat.options.formats import SparseType
from fbgemm_gpu._compat.options.optimizer import (
    CounterBasedRegularizationDefinition,
    CounterWeightDecayMode,
    CowClipDefinition,
    DoesNotHavePrefix,
    EmainplaceModeDefinition,
    EnsembleModeDefinition,
    GlobalWeightDecayDefinition,
    GradSumDecay,
    LearningRateMode,
    StepMode,
    TailIdThreshold,
    UserEnabledConfigDefinition,
    WeightDecayMode,
)
from fbgemm_gpu._compat.options.optimizer_types import OptimType
from fbgemm_gpu._compat.placement import construct_split_state
from fbgemm_gpu._compat.training.buffers import apply_split_helper
from fbgemm_gpu._compat.training.module import RESParams, SplitTableBatchedEmbeddingBagsCodegen
from fbgemm_gpu._compat.utils.loader import load_torch_module
from fbgemm_gpu._compat.variable_batch import check_allocated_vbe_output, generate_vbe_metadata
from fbgemm_gpu._compat.writeback import compute_writeback_indices_dispatch, writeback_gradient
