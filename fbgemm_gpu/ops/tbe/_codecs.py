"""Row formats in plain PyTorch: stored bytes to FP32 values, and back."""

import torch
from torch import Tensor

from fbgemm_gpu.ops._hashes import split_mix
from fbgemm_gpu.ops._minifloat import Minifloat
from fbgemm_gpu.ops._rowwise_codec import reinterpret
from fbgemm_gpu.ops.tbe._layout import CODE_BITS, DTYPES, Feature, RowFormat

# The significand's stored bits, and the least exponent of a normal number.
_PRECISIONS: dict[int, tuple[int, int]] = {
    RowFormat.FP16: (10, -14),
    RowFormat.E4M3FN: (3, -6),
    RowFormat.E4M3FNUZ: (3, -7),
}
_NOISE_BITS = 13


def split_scaled(feature: Feature, stored: Tensor) -> tuple[Tensor, Tensor]:
    """Views of the code bytes, and of the scale and bias bytes, of rows of integer codes."""
    end, extra = feature.row_bytes, feature.scale_bias_bytes
    if feature.scale_bias_last:
        return stored[:, : end - extra], stored[:, end - extra : end]
    return stored[:, extra:end], stored[:, :extra]


def decode(feature: Feature, stored: Tensor) -> Tensor:
    """[rows, stride] bytes to [rows, dim] FP32."""
    if feature.format in DTYPES:
        return reinterpret(stored[:, : feature.row_bytes], DTYPES[feature.format]).float()
    if feature.format == RowFormat.FP8:
        format = Minifloat(feature.exponent_bits, 7 - feature.exponent_bits, feature.exponent_bias)
        return format.decode(stored[:, : feature.dim])
    bits = CODE_BITS[feature.format]
    packed, pair = split_scaled(feature, stored)
    shifts = torch.arange(0, 8, bits, dtype=torch.uint8, device=stored.device)
    codes = (packed[..., None] >> shifts & 2**bits - 1).flatten(1)[:, : feature.dim]
    pair_dtype = torch.float16 if feature.scale_bias_bytes == 4 else torch.float32
    scale, bias = reinterpret(pair, pair_dtype).float().split(1, 1)
    return codes * scale + bias


def rounding_noise(rounding: Tensor, stacked_rows: Tensor, dim: int) -> Tensor:
    """32 random bits for each value, keyed by seed, update, row and column."""
    key = int(split_mix(split_mix(rounding[0]) + rounding[1]))
    bits = split_mix(stacked_rows + key)[:, None]
    return bits + (bits >> 32) * torch.arange(dim, device=bits.device) & 2**32 - 1


def _rounded_at_random(format: int, values: Tensor, noise: Tensor) -> Tensor:
    if format == RowFormat.BF16:
        bits = (values.view(torch.int32) + (noise >> 16) & -(2**16)).int()
        return torch.where(values.isnan(), values, bits.view(torch.float32))
    precision, least = _PRECISIONS[format]
    size, share = values.abs().double(), (noise >> 32 - _NOISE_BITS) / 2**_NOISE_BITS
    exponent = (size.clamp(min=2.0**least).frexp().exponent - 1).clamp(max=15)
    gap = torch.ldexp(torch.ones_like(size), exponent - precision)
    if format == RowFormat.FP16:
        # Rounding toward zero never reaches infinity.
        gaps = (size / gap + share).float().floor()
        return torch.where(size.isinf(), size, (gaps * gap).clamp(max=65504)).copysign(values)
    gaps = (size / gap + share - (0.5 - 0.5 / 2**_NOISE_BITS)).float().round()
    return (gaps * gap).copysign(values)


def encode(format: int, values: Tensor, noise: Tensor | None = None) -> Tensor:
    """FP32 values as a trainable format: rounded to nearest, or at random by `noise`."""
    dtype = DTYPES[format]
    if dtype.itemsize == 1:
        values = values.clamp(-torch.finfo(dtype).max, torch.finfo(dtype).max)
    if noise is not None and format != RowFormat.FP32:
        values = _rounded_at_random(format, values, noise).float()
    return values.to(dtype)


def assign_rounded(target: Tensor, values: Tensor) -> None:
    """As `copy_`, but an 8-bit float saturates where PyTorch would give NaN."""
    limit = torch.finfo(target.dtype).max
    target.copy_(values.clamp(-limit, limit) if target.element_size() == 1 else values)


def row_chunks(table: Tensor) -> tuple[Tensor, ...]:
    """Views of a few megabytes each, for work that would otherwise copy a whole table."""
    return table.split(max(1, 2**19 // table.shape[1]))
