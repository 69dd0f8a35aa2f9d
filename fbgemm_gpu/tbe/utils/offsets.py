"""Turns dense indices into the flat indices and offsets that lookups take."""

from fbgemm_gpu._compat.utils.devices import to_device
from fbgemm_gpu._compat.utils.offsets import (
    b_indices,
    get_offsets_from_dense,
    get_table_batched_offsets_from_dense,
)
