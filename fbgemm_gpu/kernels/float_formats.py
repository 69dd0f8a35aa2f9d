"""8-bit floats without a scale, with the bytes of the CPU."""

import torch
import triton.language as tl
from torch import Tensor

from fbgemm_gpu.kernels import _tiles
from fbgemm_gpu.kernels._indexing import program, span
from fbgemm_gpu.kernels._launch import divide_up, kernel, launch
from fbgemm_gpu.kernels._numbers import fp8_code, fp8_value, load
from fbgemm_gpu.kernels._strides import places, steps_of
from fbgemm_gpu.ops import float_formats as plain
from fbgemm_gpu.ops._minifloat import Minifloat, hfp8


@kernel
def _convert(
    input: tl.tensor,
    steps: tl.tuple,
    output: tl.tensor,
    size: tl.tensor,
    largest: tl.tensor,
    MANTISSA: tl.constexpr,
    BIAS: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:
    at = span(program(), ROWS)
    pointers = places(input, steps, at, at * 0, input + at)
    if largest is None:
        x = fp8_value(tl.load(pointers, at < size, other=0).to(tl.int32), MANTISSA, BIAS)
    else:
        x = fp8_code(load(pointers, at < size), 0.0, largest, MANTISSA, BIAS).to(tl.uint8)
    tl.store(output + at, x, at < size)


def _converted(input: Tensor, output: Tensor, format: Minifloat, largest: float | None) -> Tensor:
    size, tile = input.numel(), _tiles.ELEMENTS.tile()
    arguments = input.detach(), steps_of(input, input.dim()), output, size, largest
    fixed = {"MANTISSA": format.mbits, "BIAS": format.bias}
    launch(_convert, divide_up(size, tile.rows), tile, *arguments, **fixed)
    return output


def quantize_hfp8(input: Tensor, ebits: int, exponent_bias: int, max_pos: float) -> Tensor:
    output, format = (
        plain._empty_hfp8(input, ebits, exponent_bias, max_pos),
        hfp8(ebits, exponent_bias),
    )
    largest = min(max_pos, format.largest)
    # Triton would pass a smaller number in FP64.
    return _converted(input, output, format, largest) if largest >= 2**-126 else NotImplemented


def dequantize_hfp8(input: Tensor, ebits: int, exponent_bias: int) -> Tensor:
    if input.dtype != torch.uint8:
        return NotImplemented
    return _converted(input, plain._empty_floats(input), hfp8(ebits, exponent_bias), None)
