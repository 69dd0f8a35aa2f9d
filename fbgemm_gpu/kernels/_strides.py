"""Lets a kernel read a tensor of any strides as a matrix."""

from typing import Any

import triton
import triton.language as tl
from torch import Tensor


def _joined(sizes: tuple[int, ...], strides: tuple[int, ...]) -> tuple[int, ...]:
    """(stride, size, …, stride) from the innermost dimension on, joined where the strides allow."""
    steps = [0, 1]
    for size, stride in zip(sizes[::-1], strides[::-1], strict=True):
        if steps[-1] == 1:
            steps[-2:] = stride, size
        elif size == 1 or stride == steps[-2] * steps[-1]:
            steps[-1] *= size
        else:
            steps += stride, size
    return tuple(steps[:-1])


def steps_of(x: Tensor, first: int) -> Any:
    """For `places`, where a row is made of the dimensions from `first` on."""
    if x.is_contiguous():
        return None
    sizes, strides = tuple(x.shape), x.stride()
    return _joined(sizes[:first], strides[:first]), _joined(sizes[first:], strides[first:])


@triton.jit
def _along(index: tl.tensor, steps: tl.tuple) -> tl.tensor:
    index = index.to(tl.int64)
    offset = tl.zeros(index.shape, tl.int64)
    for i in tl.static_range(len(steps) // 2):
        offset += index % steps[2 * i + 1] * steps[2 * i]
        index //= steps[2 * i + 1]
    return offset + index * steps[len(steps) - 1]


@triton.jit
def places(
    x: tl.tensor, steps: tl.tuple, rows: tl.tensor, columns: tl.tensor, dense: tl.tensor
) -> tl.tensor:
    """Pointers to elements of x. `dense` has them for a contiguous one, with hints of its own."""
    if steps is None:
        return dense
    else:
        return x + _along(rows, steps[0]) + _along(columns, steps[1])
