"""FP8 quantization with scales, and products of FP8 matrices."""

import math
from typing import Any

import torch
from torch import Tensor

from fbgemm_gpu.ops import _affine
from fbgemm_gpu.ops._affine import FP8_DTYPES
from fbgemm_gpu.ops._checks import (
    FLOAT_DTYPES,
    INDEX_DTYPES,
    InputError,
    require,
    require_dims,
    require_dtype,
)
from fbgemm_gpu.ops._registry import operator, shape_of, without_derivative


def _rows(matrix: Tensor) -> int:
    return math.prod(matrix.shape[:-1])


@without_derivative
@operator(
    "_quantize_scaled_fp8(Tensor input, int? measured_rows, float limit, ScalarType dtype) "
    "-> (Tensor, Tensor)"
)
def quantize_scaled(
    input: Tensor, measured_rows: int | None, limit: float, dtype: torch.dtype
) -> tuple[Tensor, Tensor]:
    """A scale for each row or, given `measured_rows`, one from that many first rows."""
    require_dtype(input, "input", *FLOAT_DTYPES)
    require(limit > 0, f"scale_ub must be positive, not {limit:g}")
    rows, largest = input.float().reshape(_rows(input), input.shape[-1]), torch.finfo(dtype).max
    measured = rows
    if measured_rows is not None:
        allowed = 0 <= measured_rows <= len(rows)
        require(allowed, f"bs must be in [0, {len(rows)}], not {measured_rows}")
        measured = rows[:measured_rows].flatten()
    size = _affine.range_with_zero(measured.abs())[1].clamp(max=limit)
    scale = (size / largest).clamp(min=1 / (512 * largest)).where(size.isfinite(), math.nan)
    codes = _affine.saturated(rows / scale, dtype).contiguous().view(input.shape)
    return codes, scale.nan_to_num(1).squeeze(-1)


@shape_of(quantize_scaled)
def _(
    input: Tensor, measured_rows: int | None, limit: float, dtype: torch.dtype
) -> tuple[Tensor, Tensor]:
    scales = [_rows(input)] if measured_rows is None else []
    return input.new_empty(input.shape, dtype=dtype), input.new_empty(scales, dtype=torch.float32)


def _number(tensor: Tensor, name: str, *dtypes: torch.dtype) -> Any:
    require_dtype(tensor, name, *dtypes)
    require(tensor.numel() == 1, f"{name} must have one element, not shape {list(tensor.shape)}")
    return tensor.item()


def _quantize(
    input: Tensor, rows: int | None, scale_ub: Tensor | None, dtype: torch.dtype, stochastic: bool
) -> list[Tensor]:
    require(input.dim() >= 2, f"input must be at least 2-D, but has shape {list(input.shape)}")
    require_dtype(input, "input", *FLOAT_DTYPES)
    _affine.require_type(dtype, "output_dtype", *FP8_DTYPES)
    limit = math.inf if scale_ub is None else _number(scale_ub, "scale_ub", *FLOAT_DTYPES)
    require(limit > 0, f"scale_ub must be positive, not {limit:g}")
    codes, scale = torch.ops.fbgemm._quantize_scaled_fp8(input, rows, limit, dtype)
    if stochastic:
        exact = input.float() / (scale.view(*input.shape[:-1], 1) if rows is None else scale)
        limits = torch.finfo(dtype)
        step = limits.eps * 2.0 ** (exact.abs().clamp(limits.tiny, limits.max).frexp()[1] - 1)
        steps = (exact / step).floor()
        chosen = (steps + (torch.rand_like(exact) < exact / step - steps)) * step
        codes.copy_(_affine.saturated(chosen.where(~codes.isnan(), math.nan), dtype))
    return [codes, scale]


@without_derivative
@operator(
    "quantize_fp8_per_row(Tensor input, Tensor? bs=None, Tensor? scale_ub=None, "
    "ScalarType? output_dtype=None, bool stochastic_rounding=False) -> Tensor[]"
)
def quantize_fp8_per_row(
    input: Tensor,
    bs: Tensor | None = None,
    scale_ub: Tensor | None = None,
    output_dtype: torch.dtype | None = None,
    stochastic_rounding: bool = False,
) -> list[Tensor]:
    """Quantizes each row to FP8 with a scale of its own.

    input: [..., K] floats. Returns codes [..., K], in ``float8_e4m3fn`` or ``float8_e5m2``, and a
    flat FP32 scale for each row: ``max(min(max|x|, scale_ub) / F, 1 / (512 F))``, F being the
    largest code. Rows do not affect each other, so `bs`, the number in use, changes nothing.

    >>> codes, scales = ops.quantize_fp8_per_row(torch.tensor([[896.0, -3.0]]))
    >>> codes.float(), scales
    (tensor([[448.0000,  -1.5000]]), tensor([2.]))
    """
    dtype = output_dtype or torch.float8_e4m3fn
    return _quantize(input, None, scale_ub, dtype, stochastic_rounding)


@shape_of(quantize_fp8_per_row)
def _(
    input: Tensor,
    bs: Tensor | None = None,
    scale_ub: Tensor | None = None,
    output_dtype: torch.dtype | None = None,
    stochastic_rounding: bool = False,
) -> list[Tensor]:
    return _quantize(input, None, None, output_dtype or torch.float8_e4m3fn, False)


@without_derivative
@operator(
    "quantize_fp8_per_tensor(Tensor input, Tensor? bs=None, Tensor? scale_ub=None, "
    "bool stochastic_rounding=False) -> Tensor[]"
)
def quantize_fp8_per_tensor(
    input: Tensor,
    bs: Tensor | None = None,
    scale_ub: Tensor | None = None,
    stochastic_rounding: bool = False,
) -> list[Tensor]:
    """As ``quantize_fp8_per_row``, with one 0-D scale, taken from the first `bs` rows.

    >>> ops.quantize_fp8_per_tensor(torch.tensor([[224.0], [896.0]]), torch.tensor([1]))[1]
    tensor(0.5000)
    """
    rows = _rows(input) if bs is None else _number(bs, "bs", *INDEX_DTYPES)
    require(0 <= rows <= _rows(input), f"bs must be in [0, {_rows(input)}], not {rows}")
    return _quantize(input, rows, scale_ub, torch.float8_e4m3fn, stochastic_rounding)


@shape_of(quantize_fp8_per_tensor)
def _(input: Tensor, *options: object) -> list[Tensor]:
    return _quantize(input, 0, None, torch.float8_e4m3fn, False)


def _empty_product(XQ: Tensor, WQ: Tensor, batched: bool = False) -> Tensor:
    if batched:
        require_dims(XQ, "XQ", 3)
    require(XQ.dim() >= 2, f"XQ must be at least 2-D, but has shape {list(XQ.shape)}")
    require_dims(WQ, "WQ", 3 if batched else 2)
    require_dtype(XQ, "XQ", *FP8_DTYPES)
    require_dtype(WQ, "WQ", *FP8_DTYPES)
    if batched and XQ.shape[0] != WQ.shape[0]:
        raise InputError(f"XQ has a batch of {XQ.shape[0]}, but WQ has {WQ.shape[0]}")
    if XQ.shape[-1] != WQ.shape[-1]:
        raise InputError(f"XQ has {XQ.shape[-1]} columns, but WQ has {WQ.shape[-1]}")
    return XQ.new_empty(*XQ.shape[:-1], WQ.shape[-2], dtype=torch.bfloat16)


def _flat(tensor: Tensor, name: str, *shape: int) -> Tensor:
    """The entries, in order, as FP32 of the given shape."""
    require_dtype(tensor, name, *FLOAT_DTYPES)
    count = math.prod(shape)
    require(tensor.numel() == count, f"{name} must have {count} entries, not {tensor.numel()}")
    values = tensor.float().reshape(shape)
    if name != "bias":
        _affine.check_scale(values, name.removesuffix("scale"))
    return values


def _rowwise(
    XQ: Tensor, WQ: Tensor, x_scale: Tensor, w_scale: Tensor, bias: Tensor | None, batched: bool
) -> Tensor:
    result, columns = _empty_product(XQ, WQ, batched), (*WQ.shape[:-2], 1, WQ.shape[-2])
    scales = _flat(x_scale, "x_scale", *XQ.shape[:-1], 1) * _flat(w_scale, "w_scale", *columns)
    added = 0.0 if bias is None else _flat(bias, "bias", *columns)
    return result.copy_(XQ.float() @ WQ.float().mT * scales + added)


@without_derivative
@operator(
    "f8f8bf16_rowwise(Tensor XQ, Tensor WQ, Tensor x_scale, Tensor w_scale, Tensor? bias=None, "
    "bool use_fast_accum=True) -> Tensor"
)
def f8f8bf16_rowwise(
    XQ: Tensor,
    WQ: Tensor,
    x_scale: Tensor,
    w_scale: Tensor,
    bias: Tensor | None = None,
    use_fast_accum: bool = True,
) -> Tensor:
    """``(XQ @ WQ.T) * x_scale[m] * w_scale[n] + bias[n]``, summed in FP32.

    XQ: FP8 [..., M, K]; WQ: FP8 [N, K]. Scales and bias are read flat. Returns BF16 [..., M, N].

    >>> x, x_scale = ops.quantize_fp8_per_row(torch.tensor([[1.0, 2.0]]))
    >>> w, w_scale = ops.quantize_fp8_per_row(torch.tensor([[8.0, 4.0]]))
    >>> ops.f8f8bf16_rowwise(x, w, x_scale, w_scale)
    tensor([[16.]], dtype=torch.bfloat16)
    """
    return _rowwise(XQ, WQ, x_scale, w_scale, bias, False)


@without_derivative
@operator(
    "f8f8bf16_rowwise_batched(Tensor XQ, Tensor WQ, Tensor x_scale, Tensor w_scale, "
    "Tensor? bias=None, bool use_fast_accum=True, Tensor(a!)? output=None) -> Tensor"
)
def f8f8bf16_rowwise_batched(
    XQ: Tensor,
    WQ: Tensor,
    x_scale: Tensor,
    w_scale: Tensor,
    bias: Tensor | None = None,
    use_fast_accum: bool = True,
    output: Tensor | None = None,
) -> Tensor:
    """``f8f8bf16_rowwise`` for each of a batch. The result is also written to `output`.

    XQ: [B, M, K]; WQ: [B, N, K]; x_scale: [B, M]; w_scale and bias: [B, N]. Returns [B, M, N].

    >>> ones, scales = torch.ones(2, 1, 3).to(torch.float8_e4m3fn), torch.tensor([[1.0], [2.0]])
    >>> ops.f8f8bf16_rowwise_batched(ones, ones, scales, scales).flatten()
    tensor([ 3., 12.], dtype=torch.bfloat16)
    """
    result = _rowwise(XQ, WQ, x_scale, w_scale, bias, True)
    if output is not None:
        require_dtype(output, "output", torch.bfloat16)
        wanted, given = list(result.shape), list(output.shape)
        require(given == wanted, f"output must have shape {wanted}, not {given}")
        output.copy_(result)
    return result


@shape_of(f8f8bf16_rowwise_batched)
def _(XQ: Tensor, WQ: Tensor, *options: object) -> Tensor:
    return _empty_product(XQ, WQ, True)


@without_derivative
@operator(
    "f8f8bf16_tensorwise(Tensor XQ, Tensor WQ, float scale, bool use_fast_accum=True) -> Tensor"
)
def f8f8bf16_tensorwise(
    XQ: Tensor, WQ: Tensor, scale: float, use_fast_accum: bool = True
) -> Tensor:
    """``(XQ @ WQ.T) * scale`` in BF16, for FP8 XQ [..., M, K] and WQ [N, K].

    >>> ones = torch.ones(1, 3).to(torch.float8_e4m3fn)
    >>> ops.f8f8bf16_tensorwise(ones, ones, 0.5)
    tensor([[1.5000]], dtype=torch.bfloat16)
    """
    _affine.check_scale(torch.tensor([scale], dtype=torch.float64).float())
    return _empty_product(XQ, WQ).copy_(XQ.float() @ WQ.float().T * scale)


@without_derivative
@operator("f8f8bf16(Tensor XQ, Tensor WQ, Tensor scale, bool use_fast_accum=True) -> Tensor")
def f8f8bf16(XQ: Tensor, WQ: Tensor, scale: Tensor, use_fast_accum: bool = True) -> Tensor:
    """``f8f8bf16_tensorwise`` with the scale in an FP32 tensor of one element.

    >>> ones = torch.ones(1, 3).to(torch.float8_e4m3fn)
    >>> ops.f8f8bf16(ones, ones, torch.tensor(0.5))
    tensor([[1.5000]], dtype=torch.bfloat16)
    """
    return f8f8bf16_tensorwise(XQ, WQ, _number(scale, "scale", torch.float32))


def _block_scaled(codes: Tensor, scale: Tensor, name: str, height: int, width: int) -> Tensor:
    rows, columns = _rows(codes), codes.shape[-1]
    grid, given = [-(-rows // height), -(-columns // width)], list(scale.shape)
    require(scale.dim() == 1 or given == grid, f"{name} must have shape {grid}, not {given}")
    row, column = (torch.arange(size, device=codes.device) for size in (rows, columns))
    scales = _flat(scale, name, *grid)[row[:, None] // height, column // width]
    return codes.float() * scales.view(codes.shape)


@without_derivative
@operator(
    "f8f8bf16_blockwise(Tensor XQ, Tensor WQ, Tensor x_scale, Tensor w_scale, int block_m=128, "
    "int block_n=128, int block_k=128) -> Tensor"
)
def f8f8bf16_blockwise(
    XQ: Tensor,
    WQ: Tensor,
    x_scale: Tensor,
    w_scale: Tensor,
    block_m: int = 128,
    block_n: int = 128,
    block_k: int = 128,
) -> Tensor:
    """The product of FP8 XQ [..., M, K] and WQ [N, K], each block of which has a scale.

    x_scale: [⌈M/block_m⌉, ⌈K/block_k⌉], M counting all of XQ's rows; w_scale: [⌈N/block_n⌉,
    ⌈K/block_k⌉]. Returns BF16 [..., M, N].

    >>> ones, scales = torch.ones(1, 3).to(torch.float8_e4m3fn), torch.tensor([[1.0, 3.0]])
    >>> ops.f8f8bf16_blockwise(ones, ones, scales, scales, 1, 1, 2)
    tensor([[11.]], dtype=torch.bfloat16)
    """
    require(
        min(block_m, block_n, block_k) > 0,
        f"block_m, block_n and block_k must be positive, not {block_m}, {block_n} and {block_k}",
    )
    result = _empty_product(XQ, WQ)
    x = _block_scaled(XQ, x_scale, "x_scale", block_m, block_k)
    return result.copy_(x @ _block_scaled(WQ, w_scale, "w_scale", block_n, block_k).T)


@shape_of(f8f8bf16, f8f8bf16_rowwise, f8f8bf16_tensorwise, f8f8bf16_blockwise)
def _(XQ: Tensor, WQ: Tensor, *options: object) -> Tensor:
    return _empty_product(XQ, WQ)
