"""The sizes of an inference module's rows."""

import torch
from torch import Tensor

from fbgemm_gpu._compat.options.embedding import DEFAULT_SCALE_BIAS_SIZE_IN_BYTES, round_up
from fbgemm_gpu._compat.options.formats import SparseType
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
