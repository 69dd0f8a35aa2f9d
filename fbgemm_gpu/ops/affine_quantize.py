"""Quantization by scales and zero points. The `fbgemm_cpu` package is its public face.

An input is rows along its last dimension. Scales and zero points are a flat grid with an entry for
every `group_size` columns (0 means all), whose rows repeat down the input's.
"""

import math
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from fbgemm_gpu.ops import _affine
from fbgemm_gpu.ops._affine import BYTE_DTYPES, FP8_DTYPES
from fbgemm_gpu.ops._checks import FLOAT_DTYPES, require, require_dtype
from fbgemm_gpu.ops._registry import operator, shape_of, without_derivative

_CODE_DTYPES = (*BYTE_DTYPES, *FP8_DTYPES)


def _tiling(input: Tensor, entries: int, group_size: int) -> tuple[int, int, int]:
    """The grid's rows and columns, and the input's columns to an entry."""
    require(input.dim() > 0, "input must be at least 1-D, but has shape []")
    require(group_size >= 0, f"group_size must not be negative, but is {group_size}")
    rows, columns = math.prod(input.shape[:-1]), input.shape[-1]
    groups = -(-columns // group_size) if group_size else 1
    grid_rows = entries // groups if groups else 0
    fits = grid_rows > 0 and entries % groups == 0 and rows % grid_rows == 0
    require(
        fits if entries else not input.numel(),
        f"scale has {entries} entries, which do not tile {rows} rows of {groups} groups",
    )
    return grid_rows, groups, max(min(group_size or columns, columns), 1)


def _per_element(
    input: Tensor, scale: Tensor, zero_point: Tensor, group_size: int, codes: tuple[int, int]
) -> tuple[Tensor, ...]:
    require_dtype(scale, "scale", torch.float32)
    require_dtype(zero_point, "zero_point", torch.int32)
    grid_rows, groups, size = _tiling(input, scale.numel(), group_size)
    zero_point = zero_point if zero_point.numel() else torch.zeros_like(scale, dtype=torch.int32)
    require(
        zero_point.numel() == scale.numel(),
        f"zero_point has {zero_point.numel()} entries, but scale has {scale.numel()}",
    )
    _affine.check_quantization(scale, zero_point, codes)
    rows = torch.arange(math.prod(input.shape[:-1]), device=input.device) % max(grid_rows, 1)
    entry = rows[:, None] * groups + torch.arange(input.shape[-1], device=input.device) // size
    return tuple(grid.flatten()[entry].view(input.shape) for grid in (scale, zero_point))


def _like(input: Tensor, dtype: torch.dtype) -> Tensor:
    return input.new_empty(input.shape, dtype=dtype)


@without_derivative
@operator(
    "_choose_quantization(Tensor input, SymInt entries, SymInt group_size, ScalarType dtype, "
    "bool symmetric, int bits) -> (Tensor, Tensor)"
)
def choose_quantization(
    input: Tensor, entries: int, group_size: int, dtype: torch.dtype, symmetric: bool, bits: int
) -> tuple[Tensor, Tensor]:
    """A grid of FP32 scales and one of int32 zero points, whose codes span the values and 0."""
    require_dtype(input, "input", *FLOAT_DTYPES)
    _affine.require_type(dtype, "codes", *_CODE_DTYPES)
    codes = _affine.code_range(dtype, bits)
    grid_rows, groups, size = _tiling(input, entries, group_size)
    require(input.isfinite().all(), "values must span a finite range")
    if input.numel():
        tiles = pad(input, (0, groups * size - input.shape[-1])).reshape(
            -1, grid_rows * groups, size
        )
        low, high = _affine.range_with_zero(tiles.transpose(0, 1).flatten(1))
    else:
        low = high = input.new_zeros(entries, 1, dtype=torch.float32)
    low, high = low[:, 0], high[:, 0]
    if dtype in BYTE_DTYPES and not symmetric:
        return _affine.asymmetric_quantization(low, high, codes)
    half = (codes[1] - codes[0]) // 2
    scale = _affine.scale_for(torch.maximum(-low, high), half or torch.finfo(dtype).max)
    return scale, torch.full_like(scale, codes[1] - half, dtype=torch.int32)


@shape_of(choose_quantization)
def _(input: Tensor, entries: int, *options: object) -> tuple[Tensor, Tensor]:
    scale = input.new_empty(entries, dtype=torch.float32)
    return scale, _like(scale, torch.int32)


@without_derivative
@operator(
    "_quantize_affine(Tensor input, Tensor scale, Tensor zero_point, SymInt group_size, "
    "ScalarType dtype, int bits) -> Tensor"
)
def quantize(
    input: Tensor, scale: Tensor, zero_point: Tensor, group_size: int, dtype: torch.dtype, bits: int
) -> Tensor:
    require_dtype(input, "input", *FLOAT_DTYPES)
    _affine.require_type(dtype, "codes", *_CODE_DTYPES)
    codes = _affine.code_range(dtype, bits)
    scale, zero_point = _per_element(input, scale, zero_point, group_size, codes)
    if dtype in FP8_DTYPES:
        return _affine.saturated(input.float() / scale, dtype).contiguous()
    return _affine.rounded(input, scale, zero_point, codes).to(dtype).contiguous()


@without_derivative
@operator(
    "_dequantize_affine(Tensor input, Tensor scale, Tensor zero_point, SymInt group_size, "
    "ScalarType dtype) -> Tensor"
)
def dequantize(
    input: Tensor, scale: Tensor, zero_point: Tensor, group_size: int, dtype: torch.dtype
) -> Tensor:
    require_dtype(input, "codes", *_CODE_DTYPES, torch.int32)
    _affine.require_type(dtype, "values", *FLOAT_DTYPES)
    codes = _affine.code_range(input.dtype)
    scale, zero_point = _per_element(input, scale, zero_point, group_size, codes)
    return ((input.float() - zero_point) * scale).to(dtype).contiguous()


@shape_of(quantize, dequantize)
def _(
    input: Tensor, scale: Tensor, zero_point: Tensor, size: int, dtype: torch.dtype, bits: int = 8
) -> Tensor:
    return _like(input, dtype)


@without_derivative
@operator(
    "_requantize_affine(Tensor input, Tensor scale, Tensor zero_point, SymInt group_size, "
    "Tensor output_scale, Tensor output_zero_point, ScalarType dtype) -> Tensor"
)
def requantize(
    input: Tensor,
    scale: Tensor,
    zero_point: Tensor,
    group_size: int,
    output_scale: Tensor,
    output_zero_point: Tensor,
    dtype: torch.dtype,
) -> Tensor:
    """The output has one scale, or a grid with the input's `group_size`."""
    values = dequantize(input, scale, zero_point, group_size, torch.float32)
    group_size = 0 if output_scale.numel() == 1 else group_size
    return quantize(values, output_scale, output_zero_point, group_size, dtype, 8)


@without_derivative
@operator("_convert_floats(Tensor input, ScalarType dtype) -> Tensor")
def convert_floats(input: Tensor, dtype: torch.dtype) -> Tensor:
    require(input.dim() > 0, "input must be at least 1-D, but has shape []")
    require_dtype(input, "input", *FLOAT_DTYPES, *FP8_DTYPES)
    _affine.require_type(dtype, "output", *FLOAT_DTYPES, *FP8_DTYPES)
    values = input.float()
    return _like(input, dtype).copy_(
        _affine.saturated(values, dtype) if dtype in FP8_DTYPES else values
    )


@shape_of(requantize, convert_floats)
def _(input: Tensor, *arguments: Any) -> Tensor:
    return _like(input, arguments[-1])
