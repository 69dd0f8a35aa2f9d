"""The hashes of `ops/_hashes.py` inside kernels, as uint64."""

import triton
import triton.language as tl


@triton.jit
def avalanche_32(keys: tl.tensor) -> tl.tensor:
    x = keys.to(tl.uint32)
    x = (x ^ (x >> 16)) * 0x85EBCA6B
    x = (x ^ (x >> 13)) * 0xC2B2AE35
    return (x ^ (x >> 16)).to(tl.uint64)


@triton.jit
def avalanche_64(keys: tl.tensor) -> tl.tensor:
    x = keys.to(tl.uint64)
    x = (x ^ (x >> 33)) * 0xFF51AFD7ED558CCD
    x = (x ^ (x >> 33)) * 0xC4CEB9FE1A85EC53
    return x ^ (x >> 33)


@triton.jit
def _rotate_left(x: tl.tensor, BITS: tl.constexpr) -> tl.tensor:
    return (x << BITS) | (x >> (64 - BITS))


@triton.jit
def murmur(keys: tl.tensor, Y: tl.constexpr) -> tl.tensor:
    """With a seed of 0."""
    x, y = keys.to(tl.uint64), tl.full(keys.shape, Y, tl.uint64)
    low = _rotate_left(x * 0x87C37B91114253D5, 31) * 0x4CF5AD432745937F
    high = _rotate_left(y * 0x4CF5AD432745937F, 33) * 0x87C37B91114253D5
    low = _rotate_left(low, 27) * 5 + 0x52DCE729
    high = (_rotate_left(high, 31) + low) * 5 + 0x38495AB5
    low = (low ^ 16) + (high ^ 16)
    high = avalanche_64((high ^ 16) + low)
    low = avalanche_64(low) + high
    return low ^ (low + high)


@triton.jit
def remainder(hashes: tl.tensor, divisor: tl.tensor) -> tl.tensor:
    return (hashes % tl.cast(divisor, tl.uint64)).to(tl.int64)
