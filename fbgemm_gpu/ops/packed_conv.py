"""int8 convolution with packed weights. `fbgemm_cpu.quantized_conv2d` is its public face."""

from typing import Any

import torch
from torch import Tensor

from fbgemm_gpu.ops._checks import require, require_dims
from fbgemm_gpu.ops._registry import operator, shape_of, without_derivative
from fbgemm_gpu.ops.packed_gemm import checked_layout, integer_product


def _output_image(
    input: Tensor, kernel: list[int], stride: list[int], padding: list[int], dilation: list[int]
) -> list[int]:
    require_dims(input, "input", 4)
    pairs = {"kernel_size": kernel, "stride": stride, "padding": padding, "dilation": dilation}
    for name, pair in pairs.items():
        require(len(pair) == 2, f"{name} must have 2 entries, not {len(pair)}")
        least = int(name != "padding")
        for value in pair:
            require(least <= value < 2**31, f"{name} must be in [{least}, 2^31), not {value}")
    sizes = []
    for i in range(2):
        padded, reach = input.shape[1 + i] + 2 * padding[i], (kernel[i] - 1) * dilation[i] + 1
        require(
            reach <= padded, f"the kernel spans {reach} pixels, but the padded image only {padded}"
        )
        sizes.append((padded - reach) // stride[i] + 1)
    return sizes


@without_derivative
@operator(
    "_packed_quantized_conv2d(Tensor input, float scale, int zero_point, Tensor packed, "
    "int out_features, Tensor? bias, bool relu, ScalarType output_dtype, float output_scale, "
    "int output_zero_point, int[] kernel_size, int[] stride, int[] padding, int[] dilation, "
    "int groups) -> Tensor"
)
def packed_quantized_conv2d(
    input: Tensor,
    scale: float,
    zero_point: int,
    packed: Tensor,
    out_features: int,
    bias: Tensor | None,
    relu: bool,
    output_dtype: torch.dtype,
    output_scale: float,
    output_zero_point: int,
    kernel_size: list[int],
    stride: list[int],
    padding: list[int],
    dilation: list[int],
    groups: int,
) -> Tensor:
    """uint8 [B, H, W, C] to [B, H', W', N]. A row of weights is a filter, laid out [H, W, C]."""
    layout = checked_layout(packed, out_features, bias, "codes")
    _output_image(input, kernel_size, stride, padding, dilation)
    channels, undivided = input.shape[3], f"which {groups} groups do not divide"
    require(groups >= 1, f"groups must be in [1, 2^31), not {groups}")
    require(channels % groups == 0, f"input has {channels} channels, {undivided}")
    read = kernel_size[0] * kernel_size[1] * channels // groups
    taken = layout.inputs
    require(read == taken, f"each filter reads {read} values, but the weights take {taken}")
    require(out_features % groups == 0, f"the weights have {out_features} outputs, {undivided}")

    def convolve(images: Tensor, weights: Tensor) -> Tensor:
        sides = (0, 0, padding[1], padding[1], padding[0], padding[0])
        windows = torch.nn.functional.pad(images, sides)
        for i in range(2):
            reach = (kernel_size[i] - 1) * dilation[i] + 1
            windows = windows.unfold(1 + i, reach, stride[i])[..., :: dilation[i]]
        filters = weights.view(groups, out_features // groups, *kernel_size, channels // groups)
        windows = windows.unflatten(3, (groups, -1))
        return torch.einsum("byxgcij,gnijc->byxgn", windows, filters).flatten(3).contiguous()

    output = (output_dtype, output_scale, output_zero_point)
    return integer_product(convolve, input, scale, zero_point, packed, layout, bias, relu, *output)


@shape_of(packed_quantized_conv2d)
def _(input: Tensor, *arguments: Any) -> Tensor:
    _, _, _, out_features, _, _, dtype, _, _, *geometry, _ = arguments
    return input.new_empty(
        input.shape[0], *_output_image(input, *geometry), out_features, dtype=dtype
    )
