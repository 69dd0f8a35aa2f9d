"""Products with packed weights. They are for inference, and have no gradient."""

import torch
from torch import Tensor

from fbgemm_cpu._packed import PackedWeights
from fbgemm_gpu._script_classes import direct_call
from fbgemm_gpu.ops._checks import require_dims

packed_linear = torch.ops.fbgemm._packed_linear.default
direct_linear = direct_call(packed_linear)
_quantized_linear = torch.ops.fbgemm._packed_quantized_linear.default
_quantized_conv2d = torch.ops.fbgemm._packed_quantized_conv2d.default


def linear(
    input: Tensor,
    weights: PackedWeights,
    bias: Tensor | None = None,
    *,
    dynamic: bool = False,
    relu: bool = False,
) -> Tensor:
    """``input @ weights.T + bias``, summed in FP32.

    Args:
        input: [..., in_features] in FP32, FP16 or BF16. The result has the same dtype.
        bias: [out_features] floats. FP32 ones are used without a copy.
        dynamic: narrows the input too, which is several times as fast. For int8 weights each row
            is quantized to 8 bits and multiplied in integers; for bf16 ones it is rounded to BF16.

    >>> linear(torch.tensor([2.0, 1.0]), pack(torch.tensor([[3.0, 4.0]]), "fp16"))
    tensor([10.])
    """
    call = packed_linear if torch.compiler.is_compiling() else direct_linear
    return call(input, weights.data, weights.out_features, bias, dynamic, relu)


def quantized_linear(
    input: Tensor,
    scale: float,
    zero_point: int,
    weights: PackedWeights,
    bias: Tensor | None = None,
    *,
    relu: bool = False,
    dtype: torch.dtype = torch.float32,
    output_scale: float = 1.0,
    output_zero_point: int = 0,
) -> Tensor:
    """Multiplies uint8 codes by int8 weights, exactly.

    Args:
        input: uint8 [..., in_features], standing for (code - zero_point) · scale.
        bias: [out_features]. An int32 bias is added to the sums, a float one after scaling.
        dtype: a float type; uint8, to requantize by `output_scale` and `output_zero_point`; or
            int32, for the sums without any scale.

    >>> weights = pack_codes(torch.tensor([[3, -4]], dtype=torch.int8), 1.0)
    >>> quantized_linear(torch.tensor([12, 11], dtype=torch.uint8), 0.5, 10, weights)
    tensor([1.])
    """
    return _quantized_linear(
        input, scale, zero_point, weights.data, weights.out_features, bias, relu,
        dtype, output_scale, output_zero_point,
    )  # fmt: skip


def quantized_conv2d(
    input: Tensor,
    scale: float,
    zero_point: int,
    weights: PackedWeights,
    bias: Tensor | None = None,
    *,
    kernel_size: int | tuple[int, int],
    stride: int | tuple[int, int] = 1,
    padding: int | tuple[int, int] = 0,
    dilation: int | tuple[int, int] = 1,
    groups: int = 1,
    relu: bool = False,
    dtype: torch.dtype = torch.float32,
    output_scale: float = 1.0,
    output_zero_point: int = 0,
) -> Tensor:
    """Convolves uint8 [batch, channels, height, width] codes with int8 filters, exactly.

    The geometry is that of `torch.nn.Conv2d`, and the other options are `quantized_linear`'s. The
    result is in the channels-last memory format, and an input in that format is not copied.

    >>> images = torch.ones(1, 2, 2, 2, dtype=torch.uint8)
    >>> filters = pack_codes(torch.ones(1, 2, 3, 3, dtype=torch.int8), 1.0)
    >>> quantized_conv2d(images, 0.5, 0, filters, kernel_size=3, padding=1).flatten()
    tensor([4., 4., 4., 4.])
    """
    require_dims(input, "input", 4)
    pairs = ((x, x) if isinstance(x, int) else x for x in (kernel_size, stride, padding, dilation))
    return _quantized_conv2d(
        input.permute(0, 2, 3, 1), scale, zero_point, weights.data, weights.out_features, bias,
        relu, dtype, output_scale, output_zero_point, *pairs, groups,
    ).permute(0, 3, 1, 2)  # fmt: skip
