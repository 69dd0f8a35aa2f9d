"""Where tables live, and how their rows are pooled and checked."""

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
    get_available_compute_device,
    get_bounds_check_version_for_platform,
    get_new_embedding_location,
    round_up,
    tensor_to_device,
)
