"""FBGEMM's import path for number formats and optimizer names."""

from fbgemm_gpu._compat.options.embedding import EmbeddingLocation, SplitState
from fbgemm_gpu._compat.options.formats import (
    ELEMENT_SIZE,
    FP8QuantizationConfig,
    QuantizationConfig,
    SparseType,
    sparse_type_int_to_dtype,
    sparse_type_to_int,
)
from fbgemm_gpu._compat.options.optimizer_types import EmbOptimType, pad4, pad16
