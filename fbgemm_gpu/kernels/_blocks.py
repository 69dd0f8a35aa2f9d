"""What the quantizers share: blocks of a row's values, and the bytes that they pack."""

import math
from typing import Any

import triton
import triton.language as tl
from torch import Tensor

from fbgemm_gpu.kernels import _tiles
from fbgemm_gpu.kernels._indexing import multiple, span
from fbgemm_gpu.kernels._launch import divide_up, launch
from fbgemm_gpu.kernels._numbers import bits_of, load
from fbgemm_gpu.kernels._strides import places, steps_of


@triton.jit
def block_values(
    input: tl.tensor,
    shape: tl.tuple,
    blocks: tl.tensor,
    tile: tl.tensor,
    ALIGN: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """A tile of the blocks numbered [rows, 1], with zeros past a row's end, and where it is not."""
    count, per_row, size, width, steps = shape
    first, columns = blocks % per_row * size, span(tile, COLUMNS)[None, :]
    mask = (blocks < count) & (columns < multiple(tl.minimum(width - first, size), ALIGN))
    dense = input + multiple(blocks // per_row * width + first, ALIGN) + columns
    return load(places(input, steps, blocks // per_row, first + columns, dense), mask), mask


@triton.jit
def largest_bits(
    input: tl.tensor, shape: tl.tuple, blocks: tl.tensor, ALIGN: tl.constexpr, COLUMNS: tl.constexpr
) -> tl.tensor:
    """The bits of each block's largest size. They order as the sizes do, with NaN on top."""
    largest = tl.zeros(blocks.shape, tl.int32)
    tile = tl.full([], 0, tl.int64)
    while tile * COLUMNS < shape[2]:
        x, _ = block_values(input, shape, blocks, tile, ALIGN, COLUMNS)
        largest = tl.maximum(largest, tl.max(bits_of(x) & 0x7FFFFFFF, 1, keep_dims=True))
        tile += 1
    return largest


@triton.jit
def store_codes(
    starts: tl.tensor,
    codes: tl.tensor,
    live: tl.tensor,
    size: tl.tensor,
    tile: tl.tensor,
    BITS: tl.constexpr,
    ALIGN: tl.constexpr,
) -> None:
    """Packs a tile of blocks of `size` codes from the low bits up. ALIGN divides their bytes."""
    PER_BYTE: tl.constexpr = 8 // BITS
    BYTES: tl.constexpr = codes.shape[1] // PER_BYTE
    if PER_BYTE > 1:
        groups = tl.reshape(codes, [codes.shape[0], BYTES, PER_BYTE])
        codes = tl.sum(groups << (tl.arange(0, PER_BYTE) * BITS)[None, None, :], 2)
    at = span(tile, BYTES)[None, :]
    tl.store(starts + at, codes.to(tl.uint8), live & (at < multiple(size // PER_BYTE, ALIGN)))


@triton.jit
def store_bytes(starts: tl.tensor, bits: tl.tensor, live: tl.tensor, SIZE: tl.constexpr) -> None:
    """Stores a number whatever its alignment."""
    for i in tl.static_range(SIZE):
        tl.store(starts + i, (bits >> (8 * i)).to(tl.uint8), live)


def launch_encoder(
    function: Any, input: Tensor, output: Tensor, per_row: int, size: int, *rest: Any, **fixed: Any
) -> None:
    """Launches a kernel over the `per_row` blocks of `size` values in each row of `input`."""
    count, width = math.prod(input.shape[:-1]) * per_row, input.shape[-1]
    tile = _tiles.QUANTIZE.tile(size)
    launch(
        *(function, divide_up(count, tile.rows), tile, input.detach(), output),
        *((count, per_row, size, width, steps_of(input, -1)), *rest),
        ALIGN=math.gcd(size, width, 16),
        # Each rounding shows in the bytes, so none may be fused away.
        enable_fp_fusion=False,
        **fixed,
    )
