"""The options of the table modules."""

from fbgemm_gpu._compat.options.embedding import (
    DEFAULT_SCALE_BIAS_SIZE_IN_BYTES,
    INT8_EMB_ROW_DIM_OFFSET,
    MAX_PREFETCH_DEPTH,
    BoundsCheckMode,
    ComputeDevice,
    EmbeddingLocation,
    EmbeddingSpecInfo,
    PoolingMode,
    RecordCacheMetrics,
    SplitState,
    get_bounds_check_version_for_platform,
    round_up,
    tensor_to_device,
)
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
