"""Unsigned hash arithmetic on int64 tensors, whose products wrap around as unsigned ones do.

The mixing steps are those of MurmurHash3 (Austin Appleby, public domain).
"""

import torch
from torch import Tensor

_LOW_32 = 2**32 - 1


def _signed(constant: int) -> int:
    return constant - 2**64 if constant >= 2**63 else constant


def _shift_right(x: Tensor, bits: int) -> Tensor:
    return (x >> bits) & (2 ** (64 - bits) - 1)


def avalanche_32(x: Tensor) -> Tensor:
    x = x & _LOW_32
    x = (x ^ (x >> 16)) * 0x85EBCA6B & _LOW_32
    x = (x ^ (x >> 13)) * 0xC2B2AE35 & _LOW_32
    return x ^ (x >> 16)


def avalanche_64(x: Tensor) -> Tensor:
    x = (x ^ _shift_right(x, 33)) * _signed(0xFF51AFD7ED558CCD)
    x = (x ^ _shift_right(x, 33)) * _signed(0xC4CEB9FE1A85EC53)
    return x ^ _shift_right(x, 33)


def split_mix(x: Tensor) -> Tensor:
    """The finalizer of SplitMix64, which differs only in its constants."""
    x = (x ^ _shift_right(x, 30)) * _signed(0xBF58476D1CE4E5B9)
    x = (x ^ _shift_right(x, 27)) * _signed(0x94D049BB133111EB)
    return x ^ _shift_right(x, 31)


def _rotate_left(x: Tensor, bits: int) -> Tensor:
    return (x << bits) | _shift_right(x, 64 - bits)


def murmur(x: Tensor, y: int = 0, seed: int = 0) -> Tensor:
    """The two halves of MurmurHash3_x64_128 of the 16 bytes (x, y), xored."""
    first, second, length = _signed(0x87C37B91114253D5), 0x4CF5AD432745937F, 16
    low = seed ^ _rotate_left(x * first, 31) * second
    high = seed ^ _rotate_left(x.new_tensor(y) * second, 33) * first
    low = (_rotate_left(low, 27) + seed) * 5 + 0x52DCE729
    high = (_rotate_left(high, 31) + low) * 5 + 0x38495AB5
    low = (low ^ length) + (high ^ length)
    high = avalanche_64((high ^ length) + low)
    low = avalanche_64(low) + high
    return low ^ (low + high)


def unsigned_remainder(x: Tensor, divisor: Tensor | int) -> Tensor:
    """x, read as unsigned, modulo a divisor in [1, 2⁶²)."""
    return torch.remainder(_shift_right(x, 1) % divisor * 2 + (x & 1), divisor)
