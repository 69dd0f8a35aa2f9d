"""MX4 quantization. A group that holds a NaN or an infinity decodes as NaN."""

import torch
from torch import Tensor

from fbgemm_gpu.ops._blocks import encoded_blocks
from fbgemm_gpu.ops._checks import output_dtype_of, require
from fbgemm_gpu.ops._mx4_codec import Mx4Format, RoundingMode
from fbgemm_gpu.ops._registry import composite, operator, shape_of


@operator(
    "_quantize_mx4(Tensor input, int group_size, int ebits, int mode, Tensor? noise) -> Tensor"
)
def _quantize(
    input: Tensor, group_size: int, ebits: int, mode: int, noise: Tensor | None
) -> Tensor:
    return Mx4Format(group_size, ebits).encode(input, mode, noise)


@shape_of(_quantize)
def _(input: Tensor, group_size: int, ebits: int, mode: int, noise: Tensor | None) -> Tensor:
    return Mx4Format(group_size, ebits).empty_encoded(input)


@operator("_dequantize_mx4(Tensor input, int group_size, int ebits, int output_dtype) -> Tensor")
def _dequantize(input: Tensor, group_size: int, ebits: int, output_dtype: int) -> Tensor:
    return Mx4Format(group_size, ebits).decode(input, output_dtype_of(output_dtype))


@shape_of(_dequantize)
def _(input: Tensor, group_size: int, ebits: int, output_dtype: int) -> Tensor:
    return Mx4Format(group_size, ebits).empty_decoded(input, output_dtype_of(output_dtype))


def quantize(input: Tensor, format: Mx4Format, rounding_mode: int | None) -> Tensor:
    """Encodes with the device's best kernel."""
    mode = RoundingMode.even if rounding_mode is None else rounding_mode
    noise = format.noise(input, mode)
    return torch.ops.fbgemm._quantize_mx4(input, format.group_size, format.ebits, int(mode), noise)


def _require_e2m1(scale_bits: int, ebits: int, mbits: int, max_norm: float) -> None:
    # The specification's reference code counts the sign and the implicit bit in the mantissa.
    require(
        (scale_bits, ebits, max_norm) == (8, 2, 6) and mbits in (1, 3),
        "scale_bits, elem_ebits, elem_mbits and elem_max_norm must be 8, 2, 3 and 6.0, "
        f"not {scale_bits}, {ebits}, {mbits} and {max_norm}",
    )


@composite(
    "quantize_mx(Tensor input, int scale_bits, int elem_ebits, int elem_mbits, "
    "float elem_max_norm, int mx_group_size, int? rounding_mode=None) -> Tensor"
)
def quantize_mx(
    input: Tensor,
    scale_bits: int,
    elem_ebits: int,
    elem_mbits: int,
    elem_max_norm: float,
    mx_group_size: int,
    rounding_mode: int | None = None,
) -> Tensor:
    """Quantizes groups of G = ``mx_group_size`` values to E2M1 codes and a shared exponent.

    Elements round to nearest, ties away from zero. ``rounding_mode`` is a ``RoundingMode`` for the
    exponent, ``even`` by default. The other arguments must be 8, 2, 3 and 6.0.

    input: [..., D], padded with zeros to whole groups. Returns uint8 [..., ⌈D/G⌉·(G/2 + 1)].

    >>> ops.quantize_mx(torch.tensor([0.5, 6.0, -1.0, 0.0]), 8, 2, 3, 6.0, 4)
    tensor([113,  10, 127], dtype=torch.uint8)
    """
    _require_e2m1(scale_bits, elem_ebits, elem_mbits, elem_max_norm)
    return quantize(input, Mx4Format(mx_group_size), rounding_mode)


@composite("dequantize_mx(Tensor input, int mx_group_size) -> Tensor")
def dequantize_mx(input: Tensor, mx_group_size: int) -> Tensor:
    """Decodes uint8 [..., N·(G/2 + 1)] to FP32 [..., N·G], where G is ``mx_group_size``.

    >>> ops.dequantize_mx(torch.tensor([113, 10, 127], dtype=torch.uint8), 4)
    tensor([ 0.5000,  6.0000, -1.0000,  0.0000])
    """
    encoded_blocks(input, Mx4Format(mx_group_size).group_bytes)  # so that errors name this operator
    return torch.ops.fbgemm._dequantize_mx4(input, mx_group_size, 2, 0)


def _swap_halves(packed: Tensor, format: Mx4Format) -> Tensor:
    groups = packed.reshape(encoded_blocks(packed, format.group_bytes), format.group_bytes)
    codes = groups[:, :-1]
    return torch.cat([(codes << 4) | (codes >> 4), groups[:, -1:]], 1).flatten()


@composite(
    "quantize_mx_cuda(Tensor input, int scale_bits, int elem_ebits, int elem_mbits, "
    "float elem_max_norm, int mx_group_size, bool flush_fp32_subnorms=False, "
    "int rounding_mode=0) -> Tensor"
)
def quantize_mx_cuda(
    input: Tensor,
    scale_bits: int,
    elem_ebits: int,
    elem_mbits: int,
    elem_max_norm: float,
    mx_group_size: int,
    flush_fp32_subnorms: bool = False,
    rounding_mode: int = 0,
) -> Tensor:
    """As ``quantize_mx``, in the layout of FBGEMM's CUDA kernel, on any device.

    The even-numbered element takes a byte's high half, and the format fixes the exponent's
    rounding as ``floor``, whatever ``rounding_mode`` is.

    input: N·G values in any shape. Returns uint8 [N·(G/2 + 1)].

    >>> ops.quantize_mx_cuda(torch.tensor([0.5, 6.0, -1.0, 0.0]), 8, 2, 3, 6.0, 4)
    tensor([ 23, 160, 127], dtype=torch.uint8)
    """
    _require_e2m1(scale_bits, elem_ebits, elem_mbits, elem_max_norm)
    require(not flush_fp32_subnorms, "flush_fp32_subnorms must be False")
    format = Mx4Format(mx_group_size)
    require(
        input.numel() % mx_group_size == 0,
        f"input has {input.numel()} values, which is not a multiple of the group size "
        f"{mx_group_size}",
    )
    rows = input if input.dim() and input.shape[-1] % mx_group_size == 0 else input.flatten()
    return _swap_halves(quantize(rows, format, RoundingMode.floor).flatten(), format)


@composite("dequantize_mx_cuda(Tensor input, int mx_group_size, int output_dtype=0) -> Tensor")
def dequantize_mx_cuda(input: Tensor, mx_group_size: int, output_dtype: int = 0) -> Tensor:
    """Decodes the N·(G/2 + 1) bytes of ``quantize_mx_cuda`` to [N·G].

    >>> ops.dequantize_mx_cuda(torch.tensor([23, 160, 127], dtype=torch.uint8), 4)
    tensor([ 0.5000,  6.0000, -1.0000,  0.0000])
    """
    packed = _swap_halves(input.flatten(), Mx4Format(mx_group_size))
    return torch.ops.fbgemm._dequantize_mx4(packed, mx_group_size, 2, output_dtype)
