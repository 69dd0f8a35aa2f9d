"""Shrinks the tensors that ranks exchange."""

import logging
import os
from dataclasses import dataclass
from typing import TypeVar

import torch
from torch import Tensor

from fbgemm_gpu._compat.options.formats import SparseType
from fbgemm_gpu._compat.quantize import casts as _casts
from fbgemm_gpu._compat.quantize.mx4 import fp32_to_mx4, mx4_to_float
from fbgemm_gpu._core.errors import UsageError
from fbgemm_gpu._pickling import published_in
from fbgemm_gpu.ops._mx4_codec import Mx4Format, RoundingMode
from fbgemm_gpu.ops.fp8_rowwise import rowwise_bytes

ROW_DIM_DEFAULT = 32
MX_GROUP_SIZE_DEFAULT = 32

_logger = logging.getLogger(__name__)
_T = TypeVar("_T")
_PADS_FP8 = "TORCHREC_ENABLE_FP8_ROWWISE_PADDING"

# The options that each precision has a use for.
_OPTIONS = {
    SparseType.FP32: (),
    SparseType.FP16: ("loss_scale",),
    SparseType.BF16: ("loss_scale",),
    SparseType.INT8: (),
    SparseType.FP8: ("row_dim", "output_dtype"),
    SparseType.MX4: ("row_dim", "output_dtype", "rounding_mode"),
}


def none_throws(optional: _T | None, message: str = "Unexpected `None`") -> _T:
    """Returns ``optional``, or raises an AssertionError if it is None."""
    if optional is None:
        raise AssertionError(message)
    return optional


@dataclass
class QuantizationContext:
    """The state that one exchange's encoding, sizes and decoding share."""

    row_dim: int = ROW_DIM_DEFAULT
    """How many values share a scale, for INT8 and FP8. FP8 has no scale at -1."""

    row_dim_quant: int = -1
    """The bytes of such a row, once one has been encoded."""

    mx_group_size: int = MX_GROUP_SIZE_DEFAULT
    rounding_mode: RoundingMode | None = RoundingMode.even

    padded_dim_sum_per_rank: list[int] | None = None
    """Each rank's padded width, as ``padded_size`` leaves it."""


class QuantizedCommCodec:
    """Encodes a tensor before a collective, and decodes what arrives.

    Args:
        comm_precision: FP32, FP16, BF16, INT8, FP8 or MX4.
        loss_scale: for FP16 and BF16, a factor that applies in transit.
        row_dim: how many values share a scale, for FP8 and MX4. Without it FP8 has no scale,
            and saturates at ±0.9375.
        is_fwd: whether scaled FP8 is E4M3, or else E5M2, for gradients.
        rounding_mode: for MX4's shared exponents.
        output_dtype: what scaled FP8 and MX4 decode to, instead of FP32.

    TorchRec passes its options to every precision, so one that does not apply is logged as a
    warning rather than refused.

    >>> codec = QuantizedCommCodec(SparseType.MX4)
    >>> context = codec.create_context()
    >>> packed = codec.encode(torch.ones(64), context)
    >>> len(packed), codec.decode(packed, context).sum()
    (34, tensor(64.))
    """

    def __init__(
        self,
        comm_precision: SparseType,
        loss_scale: float | None = None,
        row_dim: int | None = None,
        is_fwd: bool = True,
        rounding_mode: RoundingMode | None = None,
        output_dtype: SparseType | None = None,
    ) -> None:
        if comm_precision not in _OPTIONS:
            allowed = ", ".join(map(str, _OPTIONS))
            raise ValueError(f"comm_precision must be one of {allowed}, not {comm_precision}")
        row_dim = row_dim if row_dim is not None and row_dim > 0 else None
        usable = (
            () if comm_precision == SparseType.FP8 and not row_dim else _OPTIONS[comm_precision]
        )
        given = {
            "loss_scale": loss_scale,
            "row_dim": row_dim,
            "rounding_mode": rounding_mode,
            "output_dtype": output_dtype,
        }
        for name, value in given.items():
            if value is not None and name not in usable:
                _logger.warning("%s=%s has no effect on %s comms", name, value, comm_precision)

        self._comm_precision = comm_precision  # TorchRec reads this.
        self._loss_scale = loss_scale if "loss_scale" in usable else None
        self._row_dim = row_dim or (
            MX_GROUP_SIZE_DEFAULT if comm_precision == SparseType.MX4 else -1
        )
        self._is_fwd = is_fwd
        self._rounding_mode = RoundingMode.even if rounding_mode is None else rounding_mode
        self._output_dtype = output_dtype or SparseType.FP32

    @property
    def quantized_dtype(self) -> torch.dtype:
        """The dtype in transit."""
        return self._comm_precision.as_dtype()

    def create_context(self) -> QuantizationContext | None:
        """A fresh context, for one exchange."""
        if self._comm_precision == SparseType.FP8:
            return QuantizationContext(self._row_dim)
        if self._comm_precision == SparseType.MX4:
            return QuantizationContext(self._row_dim, -1, self._row_dim, self._rounding_mode)
        return QuantizationContext()

    def encode(self, input_tensor: Tensor, ctx: QuantizationContext | None = None) -> Tensor:
        """The tensor to send. Formats with scales flatten it, and the others keep its shape."""
        precision = self._comm_precision
        if self._loss_scale is not None:
            input_tensor = input_tensor * self._loss_scale
        if precision == SparseType.FP32:
            return input_tensor
        if precision == SparseType.FP16:
            return _casts.fp32_to_fp16_with_clamp(input_tensor)
        if precision == SparseType.BF16:
            return _casts.fp32_to_bf16_with_clamp(input_tensor)
        if precision == SparseType.MX4:
            ctx = self._mx4_context(ctx)
            packed = fp32_to_mx4(input_tensor, ctx.mx_group_size, rounding_mode=ctx.rounding_mode)
            return packed.view(-1)
        if (ctx := self._row_context(ctx)) is None:
            return _casts.fp32_to_hfp8_with_clamp(input_tensor)
        rows = input_tensor.reshape(_count(input_tensor.numel(), ctx.row_dim), ctx.row_dim)
        ctx.row_dim_quant = self._row_bytes(ctx)
        if precision == SparseType.INT8:
            return torch.ops.fbgemm.FloatToFused8BitRowwiseQuantized(rows).view(-1)
        return torch.ops.fbgemm.FloatToFP8RowwiseQuantized(rows, self._is_fwd).view(-1)

    def decode(self, input_tensor: Tensor, ctx: QuantizationContext | None = None) -> Tensor:
        """The values that a received tensor stands for."""
        precision = self._comm_precision
        if precision == SparseType.FP32:
            return input_tensor
        if precision in (SparseType.FP16, SparseType.BF16):
            widen = _casts.fp16_to_fp32 if precision == SparseType.FP16 else _casts.bf16_to_fp32
            values = widen(input_tensor)
            return values if self._loss_scale is None else values / self._loss_scale
        if precision == SparseType.MX4:
            group_size = self._mx4_context(ctx).mx_group_size
            return mx4_to_float(input_tensor, group_size, output_dtype=self._output_dtype)
        if (ctx := self._row_context(ctx)) is None:
            return _casts.hfp8_to_fp32(input_tensor)
        row_bytes = self._row_bytes(ctx)
        rows = input_tensor.reshape(_count(input_tensor.numel(), row_bytes), row_bytes)
        if precision == SparseType.INT8:
            return torch.ops.fbgemm.Fused8BitRowwiseQuantizedToFloat(rows).view(-1)
        code = self._output_dtype.as_int()
        values = torch.ops.fbgemm.FP8RowwiseQuantizedToFloat(rows, self._is_fwd, code)
        return values[:, : ctx.row_dim].reshape(-1)

    def calc_quantized_size(self, input_len: int, ctx: QuantizationContext | None = None) -> int:
        """How many elements of ``quantized_dtype`` stand for ``input_len`` values."""
        if self._comm_precision == SparseType.MX4:
            format = Mx4Format(self._mx4_context(ctx).mx_group_size)
            return _count(input_len, format.group_size) * format.group_bytes
        if (ctx := self._row_context(ctx)) is None:
            return input_len
        return _count(input_len, ctx.row_dim) * self._row_bytes(ctx)

    def padded_size(
        self,
        input_tensor: Tensor,
        dim_per_rank: list[int],
        my_rank: int,
        qcomm_ctx: QuantizationContext | None,
    ) -> tuple[int, int]:
        """This rank's width after padding a matrix to whole runs of one scale, and the padding.

        MX4 pads. Scaled FP8 does if ``TORCHREC_ENABLE_FP8_ROWWISE_PADDING`` is 1.
        """
        if input_tensor.dim() == 1:
            return input_tensor.shape[0], 0
        is_mx4 = self._comm_precision == SparseType.MX4
        is_scaled = self._comm_precision == SparseType.FP8 and self._row_dim > 0
        if not (is_mx4 or (is_scaled and int(os.environ.get(_PADS_FP8) or 0))):
            return input_tensor.shape[1], 0
        ctx = none_throws(qcomm_ctx, "padding needs the result of create_context()")
        run = ctx.mx_group_size if is_mx4 else ctx.row_dim
        padded = [dim + -dim % run for dim in dim_per_rank]
        ctx.padded_dim_sum_per_rank = padded
        return padded[my_rank], padded[my_rank] - dim_per_rank[my_rank]

    def _mx4_context(self, ctx: QuantizationContext | None) -> QuantizationContext:
        return ctx or none_throws(self.create_context())

    def _row_context(self, ctx: QuantizationContext | None) -> QuantizationContext | None:
        """`ctx` if values travel in rows with a scale each, else None."""
        if self._comm_precision == SparseType.INT8:
            # Reductions pass no context, and adding up such bytes would give nonsense.
            return none_throws(ctx, "INT8 comms need a context, and cannot serve a reduction")
        scaled = self._comm_precision == SparseType.FP8 and ctx is not None and ctx.row_dim > 0
        return ctx if scaled else None

    def _row_bytes(self, ctx: QuantizationContext) -> int:
        is_int8 = self._comm_precision == SparseType.INT8
        return ctx.row_dim + 8 if is_int8 else rowwise_bytes(ctx.row_dim)


def _count(length: int, size: int) -> int:
    """How many runs of `size` make up `length`."""
    if torch.compiler.is_compiling():
        torch._check(length % size == 0)
    elif length % size != 0:
        raise UsageError(
            f"a length of {length} is not a multiple of {size}, the run that shares a scale"
        )
    return length // size


published_in("fbgemm_gpu.quantize_comm", QuantizationContext, QuantizedCommCodec)
