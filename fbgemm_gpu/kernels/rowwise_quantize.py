"""Rowwise 8-, 4- and 2-bit quantization, with the bytes of the CPU."""

import math

import torch
import triton
import triton.language as tl
from torch import Tensor

from fbgemm_gpu.kernels import _tiles
from fbgemm_gpu.kernels._blocks import block_values, launch_encoder, store_bytes, store_codes
from fbgemm_gpu.kernels._indexing import multiple, program, span
from fbgemm_gpu.kernels._launch import divide_up, kernel, launch
from fbgemm_gpu.kernels._numbers import bits_of, nearest_integer, store, with_sign
from fbgemm_gpu.kernels._strides import steps_of
from fbgemm_gpu.kernels.tbe._codecs import Codec, load_rows
from fbgemm_gpu.ops._checks import output_dtype_of
from fbgemm_gpu.ops._rowwise_codec import RowwiseFormat
from fbgemm_gpu.ops.rowwise_quantize import FUSED_8BIT, format_8bit
from fbgemm_gpu.ops.tbe._layout import CODE_BITS, Feature

_FORMATS = {bits: format for format, bits in CODE_BITS.items()}


@triton.jit
def _range_of(
    input: tl.tensor, shape: tl.tuple, rows: tl.tensor, ALIGN: tl.constexpr, COLUMNS: tl.constexpr
) -> tuple[tl.tensor, ...]:
    """Each row's least and greatest value, and whether it has a NaN."""
    low = tl.full(rows.shape, float("inf"), tl.float32)
    high = -low
    # The first zero settles the sign of a zero bias: this is twice its column, plus its sign.
    # A NaN sets it to -1.
    zero = tl.full(rows.shape, 1 << 62, tl.int64)
    tile = tl.full([], 0, tl.int64)
    while tile * COLUMNS < shape[2]:
        x, mask = block_values(input, shape, rows, tile, ALIGN, COLUMNS)
        low = tl.minimum(low, tl.min(tl.where(mask, x, float("inf")), 1, keep_dims=True))
        high = tl.maximum(high, tl.max(tl.where(mask, x, float("-inf")), 1, keep_dims=True))
        marks = 2 * span(tile, COLUMNS)[None, :] + (bits_of(x) < 0).to(tl.int64)
        marks = tl.where(x != x, -1, tl.where(mask & (x == 0), marks, 1 << 62))
        zero = tl.minimum(zero, tl.min(marks, 1, keep_dims=True))
        tile += 1
    return tl.where(low == 0, with_sign(tl.abs(low), zero & 1), low), high, zero < 0


@kernel
def _encode_rows(
    input: tl.tensor,
    output: tl.tensor,
    shape: tl.tuple,
    BITS: tl.constexpr,
    SCALE_BYTES: tl.constexpr,
    BYTE_ALIGN: tl.constexpr,
    ALIGN: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    count, size = shape[0], shape[2]
    rows = span(program(), ROWS)[:, None]
    low, high, has_nan = _range_of(input, shape, rows, ALIGN, COLUMNS)
    top = tl.full(rows.shape, 2**BITS - 1, tl.float32)
    bias = low if SCALE_BYTES == 4 else low.to(tl.float16).to(tl.float32)
    extent = high - bias
    extent = tl.where(extent == 0, 0.0, extent)
    scale = tl.div_rn(extent, top)
    if SCALE_BYTES == 4:
        inverse = tl.div_rn(top, extent + 1e-8)
        scale_bits = tl.where(has_nan, 0x7FC00000, bits_of(scale))
        bias_bits = tl.where(has_nan, 0x7FC00000, bits_of(bias))
    else:
        scale = scale.to(tl.float16).to(tl.float32)
        scale = tl.where(scale == 0, 1.0, scale)
        inverse = tl.div_rn(tl.full(rows.shape, 1, tl.float32), scale)
        scale_bits = tl.where(has_nan, 0x7E00, scale.to(tl.float16).to(tl.int16, bitcast=True))
        bias_bits = tl.where(has_nan, 0x7E00, bias.to(tl.float16).to(tl.int16, bitcast=True))
    code_bytes = tl.cast(size, tl.int64) * BITS // 8
    starts = output + multiple(rows * (code_bytes + 2 * SCALE_BYTES), BYTE_ALIGN)
    store_bytes(starts + code_bytes, scale_bits, rows < count, SCALE_BYTES)
    store_bytes(starts + code_bytes + SCALE_BYTES, bias_bits, rows < count, SCALE_BYTES)
    tile = program() * 0
    while tile * COLUMNS < size:
        x, _mask = block_values(input, shape, rows, tile, ALIGN, COLUMNS)
        steps = (x - bias) * inverse
        codes = nearest_integer(tl.where((steps > 0) & ~has_nan, tl.minimum(steps, top), 0.0))
        store_codes(starts, codes, rows < count, size, tile, BITS, BYTE_ALIGN)
        tile += 1


def _encode(input: Tensor, format: RowwiseFormat) -> Tensor:
    output, size = format.empty_encoded(input), input.shape[-1]
    if size == 0:
        return NotImplemented
    launch_encoder(
        *(_encode_rows, input, output, 1, size),
        BITS=format.bits,
        SCALE_BYTES=format.scale_bias_bytes // 2,
        BYTE_ALIGN=math.gcd(output.shape[-1], format.scale_bias_bytes),
    )
    return output


def quantize_8bit(input: Tensor) -> Tensor:
    return _encode(input, FUSED_8BIT)


def quantize_nbit(input: Tensor, bit_rate: int) -> Tensor:
    return _encode(input, RowwiseFormat(bit_rate))


@kernel
def _decode_rows(
    input: tl.tensor,
    output: tl.tensor,
    count: tl.int64,
    stride: tl.int64,
    dim: tl.int64,
    CODEC: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    tile = program() % tl.cdiv(dim, COLUMNS)
    rows = span(program() // tl.cdiv(dim, COLUMNS), ROWS)[:, None]
    values = load_rows(input, rows * stride, rows < count, dim, tile, CODEC, COLUMNS)
    columns = span(tile, COLUMNS)[None, :]
    mask = (rows < count) & (columns < multiple(dim, CODEC.units_align))
    store(output + multiple(rows * dim, CODEC.units_align) + columns, values, mask)


def _decode(input: Tensor, format: RowwiseFormat, dtype: torch.dtype) -> Tensor:
    output, stride = format.empty_decoded(input, dtype), input.shape[-1]
    count, dim, steps = math.prod(input.shape[:-1]), output.shape[-1], steps_of(input, -1)
    if steps and len(steps[0]) == 1 and steps[1] == (1,):
        stride = steps[0][0]
    else:
        input = input.contiguous()
    pair = 0, 0, format.scale_bias_bytes, format.scale_bias_last
    codec = Codec.of([Feature(0, 0, count, dim, stride, _FORMATS[format.bits], *pair)])
    assert codec is not None
    tile = _tiles.QUANTIZE.tile(dim)
    programs = divide_up(count, tile.rows) * divide_up(dim, tile.columns)
    launch(
        _decode_rows, programs, tile, input, output, count, stride, dim, CODEC=codec.within(input)
    )
    return output


def dequantize_8bit(input: Tensor, dtype: int = 0, last: bool = True, fp32: bool = True) -> Tensor:
    return _decode(input, format_8bit(last, fp32), output_dtype_of(dtype))


def dequantize_8bit_to_half(input: Tensor) -> Tensor:
    return _decode(input, FUSED_8BIT, torch.float16)


def dequantize_8bit_to_bfloat16(input: Tensor) -> Tensor:
    return _decode(input, FUSED_8BIT, torch.bfloat16)


def dequantize_nbit(input: Tensor, bit_rate: int, dtype: int = 0, last: bool = True) -> Tensor:
    return _decode(input, RowwiseFormat(bit_rate, scale_bias_last=last), output_dtype_of(dtype))


def dequantize_nbit_to_half(input: Tensor, bit_rate: int) -> Tensor:
    return _decode(input, RowwiseFormat(bit_rate), torch.float16)
