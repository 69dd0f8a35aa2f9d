"""Number formats that need no scale: HFP8, BF16 and MSFP."""

import torch
from torch import Tensor

from fbgemm_gpu.ops._checks import (
    FLOAT_DTYPES,
    output_dtype_of,
    require,
    require_dims,
    require_dtype,
)
from fbgemm_gpu.ops._minifloat import hfp8, power_of_two
from fbgemm_gpu.ops._registry import operator, shape_of, without_derivative


@operator(
    "FloatToHFP8Quantized(Tensor input, int ebits, int exponent_bias, float max_pos) -> Tensor"
)
def quantize_hfp8(input: Tensor, ebits: int, exponent_bias: int, max_pos: float) -> Tensor:
    """Rounds to 8-bit floats with ``ebits`` exponent bits: to nearest, ties to even.

    The format has no infinity or NaN: these, and all sizes above ``max_pos``, become ``max_pos``.

    input: any shape, in FP32, FP16 or BF16. Returns uint8 of that shape.

    >>> ops.FloatToHFP8Quantized(torch.tensor([[1.0, -1.0, 999.0]]), 4, 7, 480.0)
    tensor([[ 56, 184, 127]], dtype=torch.uint8)
    """
    output = _empty_hfp8(input, ebits, exponent_bias, max_pos)
    return output.copy_(hfp8(ebits, exponent_bias).encode(input.detach().float(), max_pos))


@shape_of(quantize_hfp8)
def _empty_hfp8(input: Tensor, ebits: int, exponent_bias: int, max_pos: float) -> Tensor:
    require_dtype(input, "input", *FLOAT_DTYPES)
    require(max_pos > 0, f"max_pos must be positive, not {max_pos}")
    return input.new_empty(input.shape, dtype=torch.uint8)


@operator("HFP8QuantizedToFloat(Tensor input, int ebits, int exponent_bias) -> Tensor")
def dequantize_hfp8(input: Tensor, ebits: int, exponent_bias: int) -> Tensor:
    """Decodes 8-bit floats.

    input: uint8 of any shape. Returns FP32 of that shape.

    >>> ops.HFP8QuantizedToFloat(torch.tensor([[56, 184, 127]], dtype=torch.uint8), 4, 7)
    tensor([[  1.,  -1., 480.]])
    """
    require_dtype(input, "input", torch.uint8)
    return hfp8(ebits, exponent_bias).decode(input.contiguous())


@without_derivative
@operator("FloatToBfloat16Quantized(Tensor input) -> Tensor")
def quantize_bfloat16(input: Tensor) -> Tensor:
    """Rounds to BF16 with ties away from zero, where ``Tensor.bfloat16`` takes the even one.

    input: any shape, in FP32, FP16 or BF16. Returns BF16 of that shape.

    >>> ops.FloatToBfloat16Quantized(torch.tensor([257.0]))
    tensor([258.], dtype=torch.bfloat16)
    """
    output = _empty_bfloat16(input)
    x = input.detach().float()
    output.view(torch.int16).copy_((x.view(torch.int32) + 0x8000) >> 16)
    return output.masked_fill_(x.isnan(), torch.nan)


@shape_of(quantize_bfloat16)
def _empty_bfloat16(input: Tensor) -> Tensor:
    require_dtype(input, "input", *FLOAT_DTYPES)
    return input.new_empty(input.shape, dtype=torch.bfloat16)


@without_derivative
@operator("_saturating_cast(Tensor input, int output_dtype) -> Tensor")
def _saturating_cast(input: Tensor, output_dtype: int) -> Tensor:
    output = _empty_cast(input, output_dtype)
    limit = torch.finfo(output.dtype).max
    return output.copy_(input.detach()).clamp_(-limit, limit)


@shape_of(_saturating_cast)
def _empty_cast(input: Tensor, output_dtype: int) -> Tensor:
    require_dtype(input, "input", *FLOAT_DTYPES)
    return input.new_empty(input.shape, dtype=output_dtype_of(output_dtype))


@without_derivative
@operator("Bfloat16QuantizedToFloat(Tensor input) -> Tensor")
def dequantize_bfloat16(input: Tensor) -> Tensor:
    """Widens BF16 of any shape to FP32.

    >>> ops.Bfloat16QuantizedToFloat(torch.tensor([258.0], dtype=torch.bfloat16))
    tensor([258.])
    """
    require_dtype(input, "input", torch.bfloat16)
    return _empty_floats(input).copy_(input.detach())


@without_derivative
@operator(
    "FloatToMSFPQuantized(Tensor input, int bounding_box_size, int ebits, int mbits, int bias, "
    "float min_pos, float max_pos) -> Tensor"
)
def quantize_msfp(
    input: Tensor,
    bounding_box_size: int,
    ebits: int,
    mbits: int,
    bias: int,
    min_pos: float,
    max_pos: float,
) -> Tensor:
    """Simulates a format in which each run of ``bounding_box_size`` columns shares an exponent.

    Values keep ``mbits`` bits below the leading bit of their run's largest, or fewer if they are
    subnormal under ``bias``. Ties go to even, and sizes are capped at ``max_pos``.

    input: FP32 [R, D]. Returns FP32 [R, D].

    >>> x = torch.tensor([[8.0, 1.4, 1.4, 0.3]])
    >>> ops.FloatToMSFPQuantized(x, 2, 8, 3, 127, 1e-30, 1e30)
    tensor([[8.0000, 1.0000, 1.3750, 0.2500]])
    """
    require_dtype(input, "input", torch.float32)
    require_dims(input, "input", 2)
    require(bounding_box_size > 0, f"bounding_box_size must be positive, not {bounding_box_size}")
    require(1 <= ebits <= 8, f"ebits must be 1 to 8, not {ebits}")
    require(1 <= mbits <= 23, f"mbits must be 1 to 23, not {mbits}")
    require(-255 <= bias <= 255, f"bias must be -255 to 255, not {bias}")
    require(0 < min_pos < max_pos, f"min_pos is {min_pos}, outside (0, max_pos={max_pos})")
    x = input.detach().contiguous()
    rows, columns = x.shape
    exponent = ((x.view(torch.int32) >> 23) & 0xFF) - 127
    box = (torch.arange(columns, device=x.device) // bounding_box_size).expand(rows, columns)
    shared = exponent.scatter_reduce(1, box, exponent, "amax", include_self=False).gather(1, box)
    step = power_of_two(shared - mbits + (1 - bias - exponent).clamp(min=0))
    return ((x.abs() / step).round() * step).clamp(max=max_pos).float().copysign(x)


@without_derivative
@operator("MSFPQuantizedToFloat(Tensor input, int ebits, int mbits, int bias) -> Tensor")
def dequantize_msfp(input: Tensor, ebits: int, mbits: int, bias: int) -> Tensor:
    """Copies the result of ``FloatToMSFPQuantized``, which is FP32 already.

    >>> ops.MSFPQuantizedToFloat(torch.tensor([[8.0, 1.0]]), 8, 3, 127)
    tensor([[8., 1.]])
    """
    require_dtype(input, "input", torch.float32)
    return _empty_floats(input).copy_(input.detach())


@shape_of(dequantize_hfp8, dequantize_bfloat16, quantize_msfp, dequantize_msfp)
def _empty_floats(input: Tensor, *format: float) -> Tensor:
    return input.new_empty(input.shape, dtype=torch.float32)
