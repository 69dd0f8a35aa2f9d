"""The lines of a row cache, as the table kernels see them."""

from dataclasses import replace
from math import gcd
from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from fbgemm_gpu.kernels._hashes import avalanche_64, remainder
from fbgemm_gpu.kernels.tbe._codecs import Codec, load_rows


class Lines(NamedTuple):
    rows: Tensor  # [lines, stride] bytes
    state: Tensor  # [sets, ways]: the id in each line
    first_ids: Tensor  # [features]: -1 where a table is not cached
    hints: Tensor  # [indices]: the line that each had when it was prefetched
    stride: int
    sets: int

    def narrow(self, codec: Codec) -> Codec:
        """A codec that also reads these lines."""
        align = gcd(codec.align, self.stride, codec.header_bytes)
        return codec if align == codec.align else replace(codec, align=align)


@triton.jit
def set_of(ids: tl.tensor, sets: tl.tensor) -> tl.tensor:
    return remainder(avalanche_64(ids), sets)


@triton.jit
def line_of(
    ids: tl.tensor, live: tl.tensor, state: tl.tensor, sets: tl.tensor, WAYS: tl.constexpr
) -> tl.tensor:
    """The line of each id, [rows, 1], or -1."""
    ways, first = tl.arange(0, triton.next_power_of_2(WAYS))[None, :], set_of(ids, sets) * WAYS
    live = live & (ways < WAYS)
    is_held = live & (tl.load(state + first + ways, live, other=-1) == ids)
    way = tl.min(tl.where(is_held, ways, WAYS), 1, keep_dims=True)
    return tl.where(way < WAYS, first + way, -1)


@triton.jit
def load_through(
    lines: tl.tuple,
    line: tl.tensor,
    weights: tl.tensor,
    places: tl.tensor,
    live: tl.tensor,
    dim: tl.tensor,
    tile: tl.tensor,
    CODEC: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> tl.tensor:
    """As `load_rows`, but from its line where a row has one."""
    near = load_rows(lines.rows, line * lines.stride, live & (line >= 0), dim, tile, CODEC, COLUMNS)
    far = load_rows(weights, places, live & (line < 0), dim, tile, CODEC, COLUMNS)
    return tl.where(line >= 0, near, far)
