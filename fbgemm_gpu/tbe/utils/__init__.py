"""Helpers for filling, feeding and testing embedding modules."""

from fbgemm_gpu._compat.options.embedding import round_up
from fbgemm_gpu._compat.utils.devices import get_device, to_device
from fbgemm_gpu._compat.utils.offsets import b_indices, get_table_batched_offsets_from_dense
from fbgemm_gpu._compat.utils.quantize import dequantize_embs, fake_quantize_embs, quantize_embs
from fbgemm_gpu._compat.utils.requests import (
    TBERequest,
    generate_requests,
    generate_requests_for_grouped_tables,
)
