"""Inputs for tests and benchmarks of embedding modules."""

from fbgemm_gpu._compat.utils.devices import get_device
from fbgemm_gpu._compat.utils.offsets import get_table_batched_offsets_from_dense
from fbgemm_gpu._compat.utils.requests import (
    TBERequest,
    generate_requests,
    generate_requests_for_grouped_tables,
)
