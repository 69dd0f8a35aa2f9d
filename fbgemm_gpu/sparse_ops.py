"""FBGEMM's import path for the operators' shape functions, which `fbgemm_gpu` has registered."""

from fbgemm_gpu._compat.options.embedding import PoolingMode
from fbgemm_gpu._compat.options.formats import SparseType
from fbgemm_gpu._compat.utils.offsets import get_source_mask, repeat_arange
