"""Number formats of rows and outputs."""

from fbgemm_gpu._compat.options.formats import (
    FP8QuantizationConfig,
    QuantizationConfig,
    SparseType,
    sparse_type_int_to_dtype,
    sparse_type_to_int,
)
