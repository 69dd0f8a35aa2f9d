"""Scales and zero points for whole tensors, for channels and for groups."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from fbgemm_cpu._packed import parameter_tensors
from fbgemm_gpu.ops._checks import InputError, require

_ops = torch.ops.fbgemm


def _as_one_row(tensor: Tensor) -> Tensor:
    """Long rows are the fastest, but not worth a copy."""
    return tensor.view(-1) if tensor.is_contiguous() else tensor


@dataclass(frozen=True)
class _Tiling:
    """A tensor as the operators take it, and the shape of its parameters."""

    rows: Tensor
    group_size: int
    shape: tuple[int, ...]

    @staticmethod
    def of(tensor: Tensor, axis: int | None, group_size: int | None) -> "_Tiling":
        dims, shape = tensor.dim(), tensor.shape
        if group_size is not None:
            require(axis is None, "give axis or group_size, not both")
            require(group_size > 0, f"group_size must be positive, not {group_size}")
            require(dims > 0, "groups need a tensor that is at least 1-D")
            groups = (shape[-1] + group_size - 1) // group_size
            return _Tiling(tensor, group_size, (*shape[:-1], groups))
        if axis is None:
            return _Tiling(_as_one_row(tensor), 0, ())
        require(-dims <= axis < dims, f"axis must be in [{-dims}, {dims}), not {axis}")
        if axis % dims == dims - 1:
            return _Tiling(tensor, 1, (shape[-1],))
        return _Tiling(tensor.flatten(axis % dims + 1), 0, (shape[axis],))

    def grids(
        self, scale: Tensor | float, zero_point: Tensor | int, prefix: str = ""
    ) -> tuple[Tensor, ...]:
        """Both parameters in full. One number stands for a whole grid of it."""
        given = parameter_tensors(scale, zero_point, self.rows.device)
        for name, tensor in zip(("scale", "zero_point"), given, strict=True):
            if tensor.numel() != 1 and tensor.shape != self.shape:
                shapes = f"{list(self.shape)}, not {list(tensor.shape)}"
                raise InputError(f"{prefix}{name} must be one number or have shape {shapes}")
        return tuple(x.reshape(()).expand(self.shape) if x.numel() == 1 else x for x in given)


def choose_quantization(
    values: Tensor,
    dtype: torch.dtype = torch.uint8,
    *,
    symmetric: bool = False,
    bits: int = 8,
    axis: int | None = None,
    group_size: int | None = None,
) -> tuple[Tensor, Tensor]:
    """The FP32 scales and int32 zero points whose codes span `values` and 0.

    Args:
        dtype: of the codes: uint8, int8, float8_e4m3fn or float8_e5m2.
        symmetric: puts 0 at the middle code, as FP8 always does.
        bits: 2 to 8: how much of an integer type is used.
        axis: gives each index of this dimension its own parameters, of shape [size].
        group_size: gives them to each run of this many elements of the last dimension. Their shape
            is [..., ⌈size / group_size⌉]. With neither this nor `axis`, they are 0-D.

    >>> choose_quantization(torch.tensor([-55.0, 455.0]))
    (tensor(2.), tensor(28, dtype=torch.int32))
    """
    tiling = _Tiling.of(values.detach(), axis, group_size)
    grid = (math.prod(tiling.shape), tiling.group_size)
    scale, zero_point = _ops._choose_quantization(tiling.rows, *grid, dtype, symmetric, bits)
    return scale.view(tiling.shape), zero_point.view(tiling.shape)


def quantize(
    values: Tensor,
    scale: Tensor | float,
    zero_point: Tensor | int = 0,
    dtype: torch.dtype = torch.uint8,
    *,
    bits: int = 8,
    axis: int | None = None,
    group_size: int | None = None,
) -> Tensor:
    """Rounds to the nearest code, ties to even, saturating. Codes take a byte each.

    The options are those of `choose_quantization`. A NaN gets the lowest integer code.

    >>> quantize(torch.tensor([-1.0, 0.26, 99.0]), 0.25, 10)
    tensor([  6,  11, 255], dtype=torch.uint8)
    """
    tiling = _Tiling.of(values.detach(), axis, group_size)
    grids = tiling.grids(scale, zero_point)
    return _ops._quantize_affine(tiling.rows, *grids, tiling.group_size, dtype, bits).view(
        values.shape
    )


def dequantize(
    codes: Tensor,
    scale: Tensor | float,
    zero_point: Tensor | int = 0,
    dtype: torch.dtype = torch.float32,
    *,
    axis: int | None = None,
    group_size: int | None = None,
) -> Tensor:
    """(codes - zero_point) · scale. The codes may also be int32, with a zero point of 0.

    >>> dequantize(torch.tensor([[6, 11]], dtype=torch.uint8), torch.tensor([0.5, 2.0]), 10, axis=1)
    tensor([[-2.,  2.]])
    """
    tiling = _Tiling.of(codes, axis, group_size)
    grids = tiling.grids(scale, zero_point)
    return _ops._dequantize_affine(tiling.rows, *grids, tiling.group_size, dtype).view(codes.shape)


def requantize(
    codes: Tensor,
    scale: Tensor | float,
    zero_point: Tensor | int,
    output_scale: Tensor | float,
    output_zero_point: Tensor | int = 0,
    dtype: torch.dtype = torch.uint8,
    *,
    axis: int | None = None,
    group_size: int | None = None,
) -> Tensor:
    """`dequantize` and then `quantize`, in one pass. `axis` or `group_size` applies to both.

    >>> requantize(torch.tensor([-1000, 3000], dtype=torch.int32), 0.01, 0, 0.5, 100)
    tensor([ 80, 160], dtype=torch.uint8)
    """
    tiling = _Tiling.of(codes, axis, group_size)
    given = (*tiling.grids(scale, zero_point), tiling.group_size)
    wanted = tiling.grids(output_scale, output_zero_point, "output_")
    return _ops._requantize_affine(tiling.rows, *given, *wanted, dtype).view(codes.shape)


def cast(values: Tensor, dtype: torch.dtype) -> Tensor:
    """Converts between FP32, FP16, BF16 and FP8, rounding to nearest even. FP8 results saturate.

    >>> cast(torch.tensor([1.1, 1e9]), torch.float8_e4m3fn).float()
    tensor([  1.1250, 448.0000])
    """
    return _ops._convert_floats(_as_one_row(values.detach()), dtype).view(values.shape)
