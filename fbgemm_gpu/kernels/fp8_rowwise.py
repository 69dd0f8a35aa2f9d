"""8-bit floats with a scale for each row or block, with the bytes of the CPU."""

import math

import torch
import triton.language as tl
from torch import Tensor

from fbgemm_gpu.kernels import _tiles
from fbgemm_gpu.kernels._blocks import (
    block_values,
    largest_bits,
    launch_encoder,
    store_bytes,
    store_codes,
)
from fbgemm_gpu.kernels._indexing import multiple, program, span
from fbgemm_gpu.kernels._launch import divide_up, kernel, launch
from fbgemm_gpu.kernels._numbers import bits_of, float_of, fp8_code, fp8_value, nan_where, store
from fbgemm_gpu.kernels.tbe._codecs import load_bits
from fbgemm_gpu.ops import fp8_rowwise as plain
from fbgemm_gpu.ops._blocks import encoded_blocks, require_block_size, with_columns
from fbgemm_gpu.ops._checks import output_dtype_of
from fbgemm_gpu.ops._rowwise_codec import reinterpret

_TRAILER = tl.constexpr(plain._TRAILER_BYTES)


@kernel
def _encode_fp8(
    input: tl.tensor,
    output: tl.tensor,
    shape: tl.tuple,
    last: tl.int64,
    padding: tl.int64,
    TOP: tl.constexpr,
    MANTISSA: tl.constexpr,
    BIAS: tl.constexpr,
    ALIGN: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """A row's last block is marked with `padding`, and the others with their distance to `last`."""
    count, per_row, size = shape[0], shape[1], shape[2]
    blocks = span(program(), ROWS)[:, None]
    largest = float_of(largest_bits(input, shape, blocks, ALIGN, COLUMNS))
    scale = tl.div_rn(tl.full(blocks.shape, TOP, tl.float32), largest + 1e-20)
    marker = tl.where(blocks % per_row == per_row - 1, padding, blocks % per_row - last)
    starts, live = output + multiple(blocks * (size + _TRAILER), 4), blocks < count
    store_bytes(starts + size, bits_of(nan_where(largest != largest, scale)), live, 4)
    store_bytes(starts + size + 4, marker, live, 4)
    scale = tl.where(largest == largest, scale, 0.0)
    tile = program() * 0
    while tile * COLUMNS < size:
        x, _mask = block_values(input, shape, blocks, tile, ALIGN, COLUMNS)
        codes = fp8_code(x * scale, 0.0, TOP, MANTISSA, BIAS) & 0x7F | (bits_of(x) >> 24 & 0x80)
        store_codes(starts, codes, live, size, tile, 8, 4)
        tile += 1


def _encode(t: Tensor, output: Tensor, forward: bool, *layout: int) -> Tensor:
    format, top = plain._FORMATS[forward]
    launch_encoder(
        _encode_fp8, t, output, *layout, TOP=top, MANTISSA=format.mbits, BIAS=format.bias
    )
    return output


def quantize_rowwise(t: Tensor, forward: bool) -> Tensor:
    output = plain._empty_rowwise(t, forward)
    return _encode(t, output, forward, 1, output.shape[-1] - _TRAILER.value, 0, 0)


def quantize_padded(t: Tensor, forward: bool, row_dim: int) -> Tensor:
    output, columns = plain._empty_padded(t, forward, row_dim), t.shape[-1]
    blocks = divide_up(columns, row_dim)
    last = blocks - 1 if math.prod(t.shape[:-1]) == 1 else columns // row_dim
    return _encode(t, output, forward, blocks, row_dim, last, blocks * row_dim - columns)


@kernel
def _decode_fp8(
    input: tl.tensor,
    ends: tl.tensor,
    output: tl.tensor,
    count: tl.int64,
    size: tl.int64,
    total: tl.int64,
    MANTISSA: tl.constexpr,
    BIAS: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """`ends`, if given, has where each block's values end once padding is dropped."""
    blocks = span(program() // tl.cdiv(size, COLUMNS), ROWS)[:, None]
    columns = span(program() % tl.cdiv(size, COLUMNS), COLUMNS)[None, :]
    starts, live = input + multiple(blocks * (size + _TRAILER), 4), blocks < count
    mask = live & (columns < multiple(size, 4))
    values = fp8_value(load_bits(starts, columns, mask, 1, 1), MANTISSA, BIAS)
    scale = float_of(load_bits(starts + size, 0, live, 4, 1))
    if ends is None:
        at = multiple(blocks * size, 4) + columns
    else:
        at = tl.load(ends + blocks - 1, live & (blocks > 0), other=0) + columns
        mask &= at < tl.minimum(tl.load(ends + blocks, live, other=0), total)
    store(output + at, tl.div_rn(values, tl.broadcast_to(scale, values.shape)), mask)


def _decode(input: Tensor, ends: Tensor | None, output: Tensor, forward: bool, size: int) -> Tensor:
    format, tile = plain._FORMATS[forward][0], _tiles.QUANTIZE.tile(size)
    count = input.numel() // (size + _TRAILER.value)
    launch(
        *(_decode_fp8, divide_up(count, tile.rows) * divide_up(size, tile.columns), tile),
        *(input.contiguous(), ends, output, count, size, output.numel()),
        MANTISSA=format.mbits,
        BIAS=format.bias,
    )
    return output


def dequantize_rowwise(input: Tensor, forward: bool, output_dtype: int = 0) -> Tensor:
    output = plain._empty_decoded(input, forward, output_dtype)
    return _decode(input, None, output, forward, output.shape[-1])


def dequantize_padded(
    input: Tensor, forward: bool, row_dim: int, output_last_dim: int = -1, output_dtype: int = 0
) -> Tensor:
    require_block_size(row_dim, "row_dim", 4)
    stride = row_dim + _TRAILER.value
    if not 0 < output_last_dim <= encoded_blocks(input, stride) * row_dim:
        return NotImplemented
    markers = reinterpret(input.reshape(-1, stride)[:, -4:], torch.int32).flatten()
    output = with_columns(input, output_last_dim, output_dtype_of(output_dtype)).zero_()
    return _decode(input, (row_dim - markers.clamp(0, row_dim)).cumsum(0), output, forward, row_dim)
