"""Products with packed weights. The `fbgemm_cpu` package is their public face."""

import math
from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn.functional import pad

from fbgemm_gpu.ops import _affine
from fbgemm_gpu.ops._checks import FLOAT_DTYPES, require, require_dims, require_dtype
from fbgemm_gpu.ops._packed_layout import FORMATS, Layout
from fbgemm_gpu.ops._registry import operator, shape_of, without_derivative

_INT8, _UINT8 = (-128, 127), (0, 255)
_DEFAULT_GROUP_SIZE = 32
# The least sizes that round to infinity.
_LIMITS = {"fp16": 65520.0, "bf16": float.fromhex("0x1.ffp127")}


def _layout_for(weight: Tensor, format: int, per_channel: bool, group_size: int) -> Layout:
    require_dims(weight, "weight", 2)
    require_dtype(weight, "weight", *FLOAT_DTYPES)
    require(0 <= format < len(FORMATS), f"format must be 0 to 3, not {format}")
    name = FORMATS[format]
    require(per_channel or name == "int8", "per_channel=false is only for int8")
    group_size = group_size or (_DEFAULT_GROUP_SIZE if name == "int4" else 0)
    layout = Layout(name, weight.shape[0], weight.shape[1], group_size)
    require(
        layout.has_valid_groups,
        f"group_size is only for int4, and must be a multiple of 8 up to 1024, not {group_size}",
    )
    return layout


@operator("_pack_weights(Tensor weight, int format, bool per_channel, int group_size) -> Tensor")
def pack_weights(weight: Tensor, format: int, per_channel: bool, group_size: int) -> Tensor:
    """Rounds [N, K] floats to one of `FORMATS`, and packs them into a uint8 vector."""
    layout = _layout_for(weight, format, per_channel, group_size)
    weight = weight.float()
    size = _affine.range_with_zero(weight.abs())[1]
    limit = _LIMITS.get(layout.format, math.inf)
    for row in (~(size[:, 0] < limit)).nonzero()[:1, 0].tolist():
        wanted = f"below {limit:g} in size" if size[row].isfinite() else "finite"
        require(False, f"weight must be {wanted}, but row {row} reaches {size[row].item():g}")
    if layout.format == "int8":
        size = size if per_channel else _affine.range_with_zero(size.T)[1].expand_as(size)
        scale, zero_point = _affine.scale_for(size, 127), torch.zeros_like(size, dtype=torch.int32)
        codes = _affine.rounded(weight, scale, zero_point, _INT8).to(torch.int8)
        return pack_weight_codes(codes, scale[:, 0], zero_point[:, 0])
    if layout.format == "int4":
        scale = _affine.scale_for(size, 1)
        return layout.write([scale[:, 0]], *_int4_groups(weight / scale, layout.group_size))
    dtype = torch.float16 if layout.format == "fp16" else torch.bfloat16
    return layout.write([torch.ones_like(size[:, 0])], weight.to(dtype))


def _int4_groups(weight: Tensor, group_size: int) -> tuple[Tensor, Tensor]:
    def grouped(filler: float) -> Tensor:
        padded = pad(weight, (0, -weight.shape[1] % group_size), value=filler)
        return padded.unflatten(1, (padded.shape[1] // group_size, group_size))

    offset = (grouped(math.inf).amin(-1, keepdim=True) + 0.0).half()
    step = (((grouped(-math.inf).amax(-1, keepdim=True) - offset).clamp(min=0) + 0.0) / 15).half()
    codes = ((grouped(-math.inf) - offset) / step).clamp(0, 15).round()
    return torch.where(step > 0, codes, 0).to(torch.uint8), torch.cat([step, offset], -1)


@shape_of(pack_weights)
def _(weight: Tensor, format: int, per_channel: bool, group_size: int) -> Tensor:
    layout = _layout_for(weight, format, per_channel, group_size)
    return weight.new_empty(layout.nbytes, dtype=torch.uint8)


@operator("_pack_weight_codes(Tensor codes, Tensor scale, Tensor zero_point) -> Tensor")
def pack_weight_codes(codes: Tensor, scale: Tensor, zero_point: Tensor) -> Tensor:
    """Packs int8 [N, K] codes, with 1 or N FP32 scales and 0, 1 or N int32 zero points."""
    require_dims(codes, "codes", 2)
    require_dtype(codes, "codes", torch.int8)
    require_dtype(scale, "scale", torch.float32)
    require_dtype(zero_point, "zero_point", torch.int32)
    outputs, inputs = codes.shape
    zero_point = zero_point if zero_point.numel() else zero_point.new_zeros(1)
    for name, count in (("scale", scale.numel()), ("zero_point", zero_point.numel())):
        require(count in (1, outputs), f"{name} must have 1 or {outputs} entries, not {count}")
    scale, zero_point = scale.flatten().expand(outputs), zero_point.flatten().expand(outputs)
    _affine.check_quantization(scale, zero_point, _INT8)
    layout = Layout("int8", outputs, inputs, 0, bool(zero_point.any()))
    return layout.write([scale, zero_point, codes.sum(1, dtype=torch.int32)], codes)


@shape_of(pack_weight_codes)
def _(codes: Tensor, scale: Tensor, zero_point: Tensor) -> Tensor:
    return codes.new_empty(Layout("int8", len(codes), codes.shape[1]).nbytes, dtype=torch.uint8)


def checked_layout(packed: Tensor, outputs: int, bias: Tensor | None, arithmetic: str) -> Layout:
    """`arithmetic` is "float", "dynamic" or "codes"."""
    layout = Layout.of(packed)
    require(
        outputs == layout.outputs,
        f"out_features is {outputs}, but the packed weights have {layout.outputs}",
    )
    if bias is not None:
        shape = list(bias.shape)
        require(shape == [outputs], f"bias must have shape [{outputs}], not {shape}")
        if bias.dtype != torch.int32:
            require_dtype(bias, "bias", *FLOAT_DTYPES)
        elif outputs:
            require(arithmetic == "codes", "an int32 bias needs a uint8 input")
    if arithmetic == "float" or (arithmetic, layout.format) == ("dynamic", "bf16"):
        return layout
    if arithmetic == "codes":
        require(layout.format == "int8", "a uint8 input needs int8 weights")
    require(layout.format == "int8", "dynamic quantization needs int8 or bf16 weights")
    product, overflow = 255 * (255 if layout.has_zero_points else 128), "could overflow int32 sums"
    room, most = 2**31 - 1 - layout.inputs * product, (2**31 - 1) // product
    require(room >= 0, f"the weights have {layout.inputs} inputs, but more than {most} {overflow}")
    if bias is not None and bias.dtype == torch.int32:
        size = max(bias.long().abs().tolist(), default=0)
        require(size <= room, f"bias reaches {size} in size, but more than {room} {overflow}")
    return layout


def _check_columns(input: Tensor, layout: Layout) -> None:
    require(input.dim() > 0, "input must be at least 1-D, but has shape []")
    require(
        input.shape[-1] == layout.inputs,
        f"input has {input.shape[-1]} columns, but the weights take {layout.inputs}",
    )


def _scaled(sums: Tensor, scales: Tensor, bias: Tensor | None, relu: bool) -> Tensor:
    result = sums.float() * scales + (0.0 if bias is None else bias.float())
    return result.relu() if relu else result


@without_derivative
@operator(
    "_packed_linear(Tensor input, Tensor packed, int out_features, Tensor? bias, bool dynamic, "
    "bool relu) -> Tensor"
)
def packed_linear(
    input: Tensor, packed: Tensor, out_features: int, bias: Tensor | None, dynamic: bool, relu: bool
) -> Tensor:
    """Floats [..., K] times packed weights: [..., N] of the same dtype."""
    require_dtype(input, "input", *FLOAT_DTYPES)
    layout = checked_layout(packed, out_features, bias, "dynamic" if dynamic else "float")
    _check_columns(input, layout)
    values, scales = input, layout.scales(packed)
    if dynamic and layout.format == "bf16":
        values = input.bfloat16()
    elif dynamic:
        low, high = _affine.range_with_zero(input)
        scale, zero_point = _affine.asymmetric_quantization(low, high, _UINT8)
        values = _affine.rounded(input, scale, zero_point, _UINT8) - zero_point
        scales = scales * torch.where(scale.isfinite(), scale, math.nan)
    sums = values.double() @ layout.values(packed).double().T
    return _scaled(sums, scales, bias, relu).to(input.dtype)


@shape_of(packed_linear)
def _(input: Tensor, packed: Tensor, out_features: int, *options: object) -> Tensor:
    return input.new_empty(*input.shape[:-1], out_features)


def integer_product(
    multiply: Callable[[Tensor, Tensor], Tensor],
    input: Tensor,
    scale: float,
    zero_point: int,
    packed: Tensor,
    layout: Layout,
    bias: Tensor | None,
    relu: bool,
    output_dtype: torch.dtype,
    output_scale: float,
    output_zero_point: int,
) -> Tensor:
    """All but the summing, which `multiply(input, weights)` does in FP64 to give [..., N]."""
    require_dtype(input, "input", torch.uint8)
    allowed = output_dtype in (*FLOAT_DTYPES, torch.uint8, torch.int32)
    require(allowed, f"output must be a float type, uint8 or int32, not {output_dtype}")
    scales = torch.tensor([scale, output_scale], dtype=torch.float64, device=input.device).float()
    zero_points = torch.tensor([zero_point, output_zero_point], device=input.device)
    _affine.check_quantization(scales[:1], zero_points[:1], _UINT8, "input ")
    codes = _affine.code_range(output_dtype)
    _affine.check_quantization(scales[1:], zero_points[1:], codes, "output ")
    require(
        output_dtype == torch.uint8 or scales[1] == 1,
        f"output scale is only for uint8, not {output_dtype}",
    )
    sums = multiply(input.double() - zero_point, layout.values(packed).double())
    if bias is not None and (bias.dtype == torch.int32 or not len(bias)):
        sums, bias = sums + bias, None
    if output_dtype == torch.int32:
        require(bias is None, "an int32 output takes only an int32 bias")
        return (sums.relu() if relu else sums).int()
    result = _scaled(sums, layout.scales(packed) * scales[0], bias, relu)
    if output_dtype == torch.uint8:
        result = _affine.rounded(result, scales[1], zero_points[1], codes)
    return result.to(output_dtype)


@without_derivative
@operator(
    "_packed_quantized_linear(Tensor input, float scale, int zero_point, Tensor packed, "
    "int out_features, Tensor? bias, bool relu, ScalarType output_dtype, float output_scale, "
    "int output_zero_point) -> Tensor"
)
def packed_quantized_linear(
    input: Tensor,
    scale: float,
    zero_point: int,
    packed: Tensor,
    out_features: int,
    bias: Tensor | None,
    relu: bool,
    output_dtype: torch.dtype,
    output_scale: float,
    output_zero_point: int,
) -> Tensor:
    """uint8 [..., K] times packed int8 weights: [..., N]."""
    layout = checked_layout(packed, out_features, bias, "codes")
    _check_columns(input, layout)
    output = (output_dtype, output_scale, output_zero_point)
    multiply = torch.nn.functional.linear
    return integer_product(multiply, input, scale, zero_point, packed, layout, bias, relu, *output)


@shape_of(packed_quantized_linear)
def _(
    input: Tensor,
    scale: float,
    zero_point: int,
    packed: Tensor,
    out_features: int,
    bias: Tensor | None,
    relu: bool,
    output_dtype: torch.dtype,
    *output: object,
) -> Tensor:
    return input.new_empty(*input.shape[:-1], out_features, dtype=output_dtype)
