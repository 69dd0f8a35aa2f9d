"""FBGEMM's import path for what its training modules share."""

from fbgemm_gpu._compat.options.embedding import PoolingMode
from fbgemm_gpu._compat.options.formats import sparse_type_int_to_dtype
from fbgemm_gpu._compat.variable_batch import check_allocated_vbe_output, generate_vbe_metadata
