"""The sizes of an inference module's rows, and FBGEMM's helpers for it."""

from typing import Any

import torch
from torch import Tensor

from fbgemm_gpu._compat.options.embedding import (
    DEFAULT_SCALE_BIAS_SIZE_IN_BYTES,
    EmbeddingLocation,
    SplitState,
    round_up,
)
from fbgemm_gpu._compat.options.formats import SparseType
from fbgemm_gpu._compat.placement import construct_split_state
from fbgemm_gpu._core.errors import ensure
from fbgemm_gpu.ops.tbe._layout import DTYPES, row_bytes

# FBGEMM lays tables out for the cache line of a GPU.
_CACHE_LINE = 128


def format_code(weight_ty: SparseType) -> int:
    """The `RowFormat` of a table of this type."""
    ensure(weight_ty != SparseType.MX4, "a table's rows cannot be MX4")
    if weight_ty == SparseType.NFP8:
        return next(int(code) for code, dtype in DTYPES.items() if dtype == weight_ty.as_dtype())
    return weight_ty.as_int()


def unpadded_row_size_in_bytes(
    dim: int,
    weight_ty: SparseType,
    scale_bias_size_in_bytes: int = DEFAULT_SCALE_BIAS_SIZE_IN_BYTES,
) -> int:
    """The bytes of a row's values, and of its scale and bias if it has them."""
    return row_bytes(format_code(weight_ty), dim, scale_bias_size_in_bytes)


def rounded_row_size_in_bytes(
    dim: int,
    weight_ty: SparseType,
    row_alignment: int,
    scale_bias_size_in_bytes: int = DEFAULT_SCALE_BIAS_SIZE_IN_BYTES,
) -> int:
    """The bytes from one row to the next."""
    return round_up(
        unpadded_row_size_in_bytes(dim, weight_ty, scale_bias_size_in_bytes), row_alignment
    )


def align_to_cacheline(a: int) -> int:
    return round_up(a, _CACHE_LINE)


def random_quant_scaled_tensor(
    shape: torch.Size, device: torch.device, output_tensor: Tensor | None = None
) -> Tensor:
    """Random bytes: in `output_tensor`, if it is given."""
    if output_tensor is None:
        output_tensor = torch.empty(shape, dtype=torch.uint8, device=device)
    return output_tensor.random_(0, 256)


def nbit_construct_split_state(
    embedding_specs: list[tuple[str, int, int, SparseType, EmbeddingLocation]],
    cacheable: bool,
    row_alignment: int,
    scale_bias_size_in_bytes: int = DEFAULT_SCALE_BIAS_SIZE_IN_BYTES,
    cacheline_alignment: bool = True,
) -> SplitState:
    """Lays the tables' bytes out in the device, host and unified-memory buffers."""
    flat: list[Any] = []
    for _, rows, dim, kind, location in embedding_specs:
        size = rows * rounded_row_size_in_bytes(dim, kind, row_alignment, scale_bias_size_in_bytes)
        flat.append((align_to_cacheline(size) if cacheline_alignment else size, 1, location, None))
    return construct_split_state(flat, False, cacheable)


def inputs_to_device(
    indices: Tensor,
    offsets: Tensor,
    per_sample_weights: Tensor | None,
    bounds_check_warning: Tensor,
) -> tuple[Tensor, Tensor, Tensor | None]:
    """The inputs, on the device of `bounds_check_warning` unless that is meta."""
    if bounds_check_warning.is_meta:
        return indices, offsets, per_sample_weights
    device = bounds_check_warning.device
    factors = None if per_sample_weights is None else per_sample_weights.to(device)
    return indices.to(device), offsets.to(device), factors
