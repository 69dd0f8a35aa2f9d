"""MX4: 4-bit floats in groups that share an exponent."""

import torch
from torch import Tensor

from fbgemm_gpu._compat.options.formats import SparseType
from fbgemm_gpu.ops import mx4
from fbgemm_gpu.ops._mx4_codec import Mx4Format, RoundingMode


def _format(group_size: int, ebits: int, mbits: int) -> Mx4Format:
    if (ebits, mbits) not in ((2, 1), (3, 0)):
        raise NotImplementedError(
            f"ebits and mbits must be 2 and 1, or 3 and 0, not {ebits} and {mbits}"
        )
    return Mx4Format(group_size, ebits)


def quantize_mx(
    input: Tensor,
    scale_bits: int = 8,
    elem_ebits: int = 2,
    elem_mbits: int = 3,
    elem_max_norm: float = 6.0,
    mx_group_size: int = 32,
    rounding_mode: RoundingMode | int = RoundingMode.even,
) -> Tensor:
    """``torch.ops.fbgemm.quantize_mx``, with defaults."""
    return torch.ops.fbgemm.quantize_mx(
        input, scale_bits, elem_ebits, elem_mbits, elem_max_norm, mx_group_size, rounding_mode
    )


def dequantize_mx(input: Tensor, mx_group_size: int = 32) -> Tensor:
    """``torch.ops.fbgemm.dequantize_mx``, with a default."""
    return torch.ops.fbgemm.dequantize_mx(input, mx_group_size)


def fp32_to_mx4(
    tensor: Tensor,
    group_size: int = 32,
    ebits: int = 2,
    mbits: int = 1,
    rounding_mode: RoundingMode | int | None = RoundingMode.even,
    stochastic_casting: bool = False,
    use_triton: bool = True,
) -> Tensor:
    """Quantizes [..., D] to uint8 [..., ⌈D/G⌉·(G/2 + 1)], where G is ``group_size``.

    Elements are E2M1 or E3M0. ``rounding_mode`` rounds the shared exponent. ``stochastic_casting``
    rounds each element up or down at random, without bias. On a GPU, ``use_triton=False`` selects
    the layout of ``quantize_mx_cuda``.
    """
    format = _format(group_size, ebits, mbits)
    if tensor.is_cuda and not use_triton:
        if stochastic_casting:
            raise NotImplementedError("on a GPU, stochastic_casting needs use_triton=True")
        return torch.ops.fbgemm.quantize_mx_cuda(tensor, 8, ebits, mbits, 6.0, group_size)
    if stochastic_casting:
        return py_quantize_mx4(tensor, group_size, ebits, mbits, rounding_mode, True)
    return mx4.quantize(tensor, format, rounding_mode)


def mx4_to_float(
    tensor: Tensor,
    group_size: int = 32,
    use_triton: bool = True,
    ebits: int = 2,
    mbits: int = 1,
    output_dtype: SparseType | None = None,
) -> Tensor:
    """Decodes the result of :func:`fp32_to_mx4` to FP32, or BF16. FP16 lacks the range."""
    if output_dtype not in (None, SparseType.FP32, SparseType.BF16):
        raise ValueError(f"output_dtype must be FP32 or BF16, not {output_dtype}")
    format = _format(group_size, ebits, mbits)
    code = SparseType.as_int(output_dtype or SparseType.FP32)  # a form that PyTorch 2.10 can trace
    if tensor.is_cuda and not use_triton:
        if format.ebits != 2:
            raise NotImplementedError("on a GPU, E3M0 needs use_triton=True")
        return torch.ops.fbgemm.dequantize_mx_cuda(tensor, group_size, code)
    return torch.ops.fbgemm._dequantize_mx4(tensor, group_size, ebits, code)


def mx4_to_fp32(
    tensor: Tensor, group_size: int = 32, use_triton: bool = True, ebits: int = 2, mbits: int = 1
) -> Tensor:
    """Decodes the result of :func:`fp32_to_mx4` to FP32."""
    return mx4_to_float(tensor, group_size, use_triton, ebits, mbits)


def triton_quantize_mx4(
    a: Tensor,
    group_size: int = 32,
    ebits: int = 2,
    mbits: int = 1,
    rounding_mode: RoundingMode | int | None = RoundingMode.ceil,
    stochastic_casting: bool = False,
) -> Tensor:
    """:func:`fp32_to_mx4`, with another default rounding."""
    return fp32_to_mx4(a, group_size, ebits, mbits, rounding_mode, stochastic_casting)


def triton_dequantize_mx4(
    a: Tensor,
    group_size: int = 32,
    ebits: int = 2,
    mbits: int = 1,
    output_dtype: torch.dtype = torch.float32,
) -> Tensor:
    """:func:`mx4_to_float`, to a dtype of PyTorch's."""
    return mx4_to_float(a, group_size, True, ebits, mbits, SparseType.from_dtype(output_dtype))


def py_quantize_mx4(
    a: Tensor,
    group_size: int = 32,
    ebits: int = 2,
    mbits: int = 1,
    rounding_mode: RoundingMode | int | None = RoundingMode.ceil,
    stochastic_casting: bool = False,
) -> Tensor:
    """:func:`fp32_to_mx4` in plain PyTorch, as a reference. Note its default rounding."""
    format = _format(group_size, ebits, mbits)
    mode = RoundingMode.even if rounding_mode is None else rounding_mode
    return format.encode(a, mode, format.noise(a, mode), stochastic_casting)


def py_dequantize_mx4(a: Tensor, group_size: int = 32, ebits: int = 2, mbits: int = 1) -> Tensor:
    """:func:`mx4_to_fp32` in plain PyTorch, as a reference."""
    return _format(group_size, ebits, mbits).decode(a, torch.float32)
