"""FBGEMM's older import path for all table modules."""

from fbgemm_gpu._compat.dense import DenseTableBatchedEmbeddingBagsCodegen
from fbgemm_gpu._compat.inference.module import IntNBitTableBatchedEmbeddingBagsCodegen
from fbgemm_gpu._compat.inference.rows import (
    align_to_cacheline,
    rounded_row_size_in_bytes,
    unpadded_row_size_in_bytes,
)
from fbgemm_gpu._compat.options.cache import DEFAULT_ASSOC, CacheAlgorithm, CacheState
from fbgemm_gpu._compat.options.embedding import (
    DEFAULT_SCALE_BIAS_SIZE_IN_BYTES,
    INT8_EMB_ROW_DIM_OFFSET,
    BoundsCheckMode,
    ComputeDevice,
    EmbeddingLocation,
    PoolingMode,
    RecordCacheMetrics,
    SplitState,
    round_up,
)
from fbgemm_gpu._compat.options.formats import SparseType
from fbgemm_gpu._compat.options.optimizer import (
    CounterBasedRegularizationDefinition,
    CounterWeightDecayMode,
    GradSumDecay,
    LearningRateMode,
    TailIdThreshold,
    WeightDecayMode,
)
from fbgemm_gpu._compat.options.optimizer_types import OptimType
from fbgemm_gpu._compat.training.module import SplitTableBatchedEmbeddingBagsCodegen
