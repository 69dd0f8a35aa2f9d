"""Inputs for tests and benchmarks of embedding modules."""

from fbgemm_gpu._compat.utils.requests import (
    TBERequest,
    generate_requests,
    generate_requests_for_grouped_tables,
)
