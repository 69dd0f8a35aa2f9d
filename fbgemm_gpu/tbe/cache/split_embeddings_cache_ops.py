"""Finds the distinct rows of a batch."""

from fbgemm_gpu._compat.utils.unique import get_unique_indices_v2
