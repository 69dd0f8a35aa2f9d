"""Index arithmetic inside kernels. Positions are 64-bit."""

import triton
import triton.language as tl


@triton.jit
def program() -> tl.tensor:
    return tl.program_id(0).to(tl.int64)


@triton.jit
def span(tile: tl.tensor, SIZE: tl.constexpr) -> tl.tensor:
    """The positions in one of consecutive tiles."""
    return tile * SIZE + tl.arange(0, SIZE)


@triton.jit
def multiple(x: tl.tensor, UNIT: tl.constexpr) -> tl.tensor:
    """Shows the compiler that `x` is a multiple of UNIT, which lets it widen loads and stores.

    Unlike with `tl.multiple_of`, a false claim changes results in the interpreter too.
    """
    return x // UNIT * UNIT


@triton.jit
def count_up_to(
    bounds: tl.tensor, size: tl.tensor, x: tl.tensor, stride: tl.tensor = 1
) -> tl.tensor:
    """How many of `size` ascending bounds are at most x. In [0, size] whatever the bounds."""
    found = tl.zeros(x.shape, tl.int64)
    left = tl.cast(size, tl.int64)
    while left > 0:
        step = (left + 1) // 2
        found += tl.where(tl.load(bounds + (found + step - 1) * stride) <= x, step, 0)
        left -= step
    return found
