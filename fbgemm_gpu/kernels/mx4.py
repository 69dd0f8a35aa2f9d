"""MX4 quantization, with the bytes of the CPU."""

import math

import torch
import triton.language as tl
from torch import Tensor

from fbgemm_gpu.kernels import _tiles
from fbgemm_gpu.kernels._blocks import block_values, largest_bits, launch_encoder, store_codes
from fbgemm_gpu.kernels._indexing import multiple, program, span
from fbgemm_gpu.kernels._launch import divide_up, kernel, launch
from fbgemm_gpu.kernels._numbers import bits_of, float_of, nan_where, store, with_sign
from fbgemm_gpu.kernels.tbe._codecs import unpacked
from fbgemm_gpu.ops._checks import output_dtype_of
from fbgemm_gpu.ops._mx4_codec import _FIRST_MANTISSA_ABOVE_ROOT_2, _STARTS, Mx4Format, RoundingMode


@kernel
def _encode_mx4(
    input: tl.tensor,
    output: tl.tensor,
    shape: tl.tuple,
    noise: tl.tensor,
    starts: tl.tuple,
    carry: tl.int64,
    IS_EVEN: tl.constexpr,
    EBITS: tl.constexpr,
    ALIGN: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """`carry`, or that mask of `noise`, is added to the largest size to round its exponent."""
    count, size = shape[0], shape[2]
    groups = span(program(), ROWS)[:, None]
    live, largest = groups < count, largest_bits(input, shape, groups, ALIGN, COLUMNS)
    is_finite = largest < 0x7F800000
    added = carry if noise is None else tl.load(noise + groups, live, other=0) & carry
    if IS_EVEN:
        added = added - ((float_of(largest) >= 0.25) & (float_of(largest) < 4)).to(tl.int32)
    exponent = tl.maximum(tl.minimum((largest + added) >> 23, 254) - EBITS, 0).to(tl.int32)
    places = output + groups * (size // 2 + 1)
    tl.store(places + size // 2, tl.where(is_finite, exponent, 255).to(tl.uint8), live)
    tile = program() * 0
    while tile * COLUMNS < size:
        x, _mask = block_values(input, shape, groups, tile, ALIGN, COLUMNS)
        scaled = tl.abs(x) * float_of((254 - exponent) << 23)
        codes = bits_of(x) >> 28 & 8
        for i in tl.static_range(len(starts)):
            codes += (scaled >= starts[i]).to(tl.int32)
        store_codes(places, tl.where(is_finite, codes, 0), live, size, tile, 4, 1)
        tile += 1


def _quantize(input: Tensor, size: int, ebits: int, mode: int, noise: Tensor | None) -> Tensor:
    format = Mx4Format(size, ebits)
    output, per_row, last_place = format.empty_encoded(input), format.groups(input), 1 << 20 + ebits
    carries: dict[int, int] = {
        RoundingMode.nearest: (1 << 23) - _FIRST_MANTISSA_ABOVE_ROOT_2,
        RoundingMode.floor: 0,
        RoundingMode.even: last_place // 2,
        RoundingMode.ceil: (1 << 23) - 1,
    }
    groups = output.numel() // format.group_bytes
    if mode != RoundingMode.stochastic:
        noise = None
    elif noise is not None and noise.dtype == torch.int32 and noise.numel() == groups:
        noise, carries[mode] = noise.contiguous(), last_place - 1
    if mode not in carries:
        return NotImplemented
    arguments = per_row, size, noise, tuple(map(float, _STARTS[ebits])), carries[mode]
    is_even = mode == RoundingMode.even
    launch_encoder(_encode_mx4, input, output, *arguments, IS_EVEN=is_even, EBITS=ebits)
    return output


@kernel
def _decode_mx4(
    input: tl.tensor,
    output: tl.tensor,
    count: tl.int64,
    size: tl.int64,
    EBITS: tl.constexpr,
    ALIGN: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    tile = program() % tl.cdiv(size, COLUMNS)
    groups = span(program() // tl.cdiv(size, COLUMNS), ROWS)[:, None]
    starts, live, at = input + groups * (size // 2 + 1), groups < count, span(tile, COLUMNS // 2)
    packed = tl.load(starts + at[None, :], live & (at[None, :] < size // 2), other=0)
    codes = unpacked(packed.to(tl.int32), 2)
    steps = codes & 7
    if EBITS == 2:
        sizes = tl.where(steps < 2, steps * 0.5, float_of((steps + 252) << 22))
    else:
        sizes = tl.where(steps == 0, 0.0, float_of((steps + 124) << 23))
    exponent = tl.load(starts + size // 2, live, other=0).to(tl.int32)
    scale = nan_where(exponent == 255, float_of(tl.maximum(exponent << 23, 1 << 22)))
    columns = span(tile, COLUMNS)[None, :]
    mask = live & (columns < multiple(size, ALIGN))
    store(
        output + multiple(groups * size, ALIGN) + columns, with_sign(sizes, codes > 7) * scale, mask
    )


def _dequantize(input: Tensor, size: int, ebits: int, output_dtype: int) -> Tensor:
    output = Mx4Format(size, ebits).empty_decoded(input, output_dtype_of(output_dtype))
    count, tile = output.numel() // size, _tiles.QUANTIZE.tile(size)
    launch(
        *(_decode_mx4, divide_up(count, tile.rows) * divide_up(size, tile.columns), tile),
        *(input.contiguous(), output, count, size),
        EBITS=ebits,
        ALIGN=math.gcd(size, 16),
    )
    return output
