"""Conversions to and from 16- and 8-bit floats that saturate instead of overflowing."""

import torch
from torch import Tensor

from fbgemm_gpu._compat.options.formats import SparseType

TORCH_HALF_MIN: float = torch.finfo(torch.float16).min
TORCH_HALF_MAX: float = torch.finfo(torch.float16).max
TORCH_BFLOAT16_MIN: float = torch.finfo(torch.bfloat16).min
TORCH_BFLOAT16_MAX: float = torch.finfo(torch.bfloat16).max


def _saturate(tensor: Tensor, format: SparseType) -> Tensor:
    # Methods are called through the class, as PyTorch 2.10 cannot trace those of a literal member.
    needs_gradient = tensor.requires_grad and torch.is_grad_enabled()
    if tensor.dtype == torch.float32 and not needs_gradient:
        return torch.ops.fbgemm._saturating_cast(tensor, SparseType.as_int(format))
    dtype = SparseType.as_dtype(format)
    limit = torch.finfo(dtype).max
    return tensor.to(dtype).clamp(-limit, limit)


def fp32_to_fp16_with_clamp(tensor: Tensor) -> Tensor:
    """Rounds to FP16. Larger sizes, infinity included, become the largest finite one."""
    return _saturate(tensor, SparseType.FP16)


def fp32_to_bf16_with_clamp(tensor: Tensor) -> Tensor:
    """Rounds to BF16. Larger sizes, infinity included, become the largest finite one."""
    return _saturate(tensor, SparseType.BF16)


def fp32_to_hfp8_with_clamp(
    tensor: Tensor, ebits: int = 4, mbits: int = 3, bias: int = 15
) -> Tensor:
    """Rounds to 8-bit floats, as uint8. Sizes are capped below the top exponent."""
    largest = 2.0 ** (2**ebits - 2 - bias) * (2 - 2.0**-mbits)
    return torch.ops.fbgemm.FloatToHFP8Quantized(tensor, ebits, bias, largest)


def fp16_to_fp32(tensor: Tensor) -> Tensor:
    """Widens FP16."""
    return tensor.float()


def bf16_to_fp32(tensor: Tensor) -> Tensor:
    """Widens BF16, or the bits of BF16 that travelled as another dtype."""
    return (tensor if tensor.dtype == torch.bfloat16 else tensor.view(torch.bfloat16)).float()


def hfp8_to_fp32(tensor: Tensor, ebits: int = 4, bias: int = 15) -> Tensor:
    """Decodes the result of :func:`fp32_to_hfp8_with_clamp`."""
    return torch.ops.fbgemm.HFP8QuantizedToFloat(tensor, ebits, bias)
