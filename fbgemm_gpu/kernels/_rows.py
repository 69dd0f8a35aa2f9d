"""Copies rows of any dtype into place. A row that has no source is filled, and never read."""

import math
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from fbgemm_gpu.kernels import _tiles
from fbgemm_gpu.kernels._indexing import count_up_to, multiple, program, span
from fbgemm_gpu.kernels._launch import divide_up, kernel, launch
from fbgemm_gpu.kernels._strides import places, steps_of
from fbgemm_gpu.ops._checks import INDEX_DTYPES
from fbgemm_gpu.ops.cache._spans import WORDS


def are_indices(*tensors: Tensor | None) -> bool:
    return all(x is None or x.dtype in INDEX_DTYPES for x in tensors)


def are_rows(*tensors: Tensor | None) -> bool:
    return all(x is None or (x.dim() > 0 and x.element_size() in WORDS) for x in tensors)


@kernel
def _copy_rows(
    values: tl.tensor,
    steps: tl.tuple,
    output: tl.tensor,
    arguments: tl.tuple,
    height: tl.int64,
    size: tl.int64,
    width: tl.int64,
    fill: tl.int64,
    SOURCE: tl.constexpr,
    ALIGN: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    column_tiles = tl.cdiv(width, COLUMNS)
    rows = span(program() // column_tiles, ROWS)[:, None]
    columns = span(program() % column_tiles, COLUMNS)[None, :]
    mask = (rows < size) & (columns < multiple(width, ALIGN))
    sources, exists = SOURCE(rows, rows < size, arguments)
    if values is None:
        tl.store(output + rows + columns, tl.where(exists, sources, 0), mask)
    else:
        exists &= (sources >= 0) & (sources < height)
        dense = values + multiple(sources * width, ALIGN) + columns
        pointers = places(values, steps, sources, columns, dense)
        words = tl.load(pointers, mask & exists, other=fill.to(values.dtype.element_ty))
        tl.store(output + multiple(rows * width, ALIGN) + columns, words, mask)


def copied_rows(
    values: Tensor, size: int, source: Any, arguments: tuple[Any, ...], fill: int = 0, dims: int = 1
) -> Tensor:
    """`size` rows of `values`. source(rows, live, arguments) gives each one's, if it has one.

    Rows count through the first `dims` dimensions.
    """
    height, shape = math.prod(values.shape[:dims]), values.shape[dims:]
    output, width = values.new_empty(size, *shape), math.prod(shape)
    word, tile = WORDS[values.element_size()], _tiles.ELEMENTS.tile(width)
    words = (values, output) if values.dtype == word else (values.view(word), output.view(word))
    launch(
        *(_copy_rows, divide_up(size, tile.rows) * divide_up(width, tile.columns), tile),
        *(words[0], steps_of(values, dims), words[1], arguments, height, size, width, fill),
        SOURCE=source,
        ALIGN=math.gcd(width, 16),
    )
    return output


@triton.jit
def _in_ranges(rows: tl.tensor, live: tl.tensor, arguments: tl.tuple) -> tuple[tl.tensor, ...]:
    starts, ends, count = arguments
    segment = count_up_to(ends, count, rows)
    live &= segment < count
    place = rows - tl.load(ends + segment - 1, live & (segment > 0), other=0)
    return tl.load(starts + segment, live, other=0) + place, live


@triton.jit
def _listed(rows: tl.tensor, live: tl.tensor, arguments: tl.tuple) -> tuple[tl.tensor, ...]:
    return tl.load(arguments[0] + rows, live, other=0), live


def selected(values: Tensor, numbers: Tensor) -> Tensor:
    """As `index_select`, but a bad number reads zeros, and does not end the GPU's context."""
    return copied_rows(values, numbers.numel(), _listed, (numbers,))


def _ranges(starts: Tensor, ends: Tensor) -> tuple[Any, ...]:
    return starts.long().contiguous(), ends.long().contiguous(), starts.numel()


def gathered(values: Tensor, starts: Tensor, ends: Tensor, size: int) -> Tensor:
    """Ranges of rows end to end: range i is from row starts[i], and ends at ends[i] of `size`."""
    return copied_rows(values, size, _in_ranges, _ranges(starts, ends))


def ranges(starts: Tensor, ends: Tensor, size: int, dtype: torch.dtype) -> Tensor:
    """The numbers of the rows that `gathered` would read."""
    output, tile = ends.new_empty(size, dtype=dtype), _tiles.ELEMENTS.tile()
    arguments = None, None, output, _ranges(starts, ends), 0, size, 1, 0
    launch(_copy_rows, divide_up(size, tile.rows), tile, *arguments, SOURCE=_in_ranges, ALIGN=1)
    return output
