"""The lookup that FBGEMM's inference module calls, which its scripted and traced models hold."""

from functools import lru_cache
from typing import Any

import torch
from torch import Tensor

from fbgemm_gpu.ops._checks import output_dtype_of, require, require_dtype
from fbgemm_gpu.ops._features import feature_bounds, feature_ids
from fbgemm_gpu.ops._registry import operator, shape_of, without_derivative
from fbgemm_gpu.ops.tbe._bounds import UNCHECKED
from fbgemm_gpu.ops.tbe._layout import CODE_BITS, Feature, RowFormat, as_layout, row_bytes
from fbgemm_gpu.ops.tbe._plan import UNPOOLED
from fbgemm_gpu.ops.tbe.reset import _MANAGED, _MANAGED_CACHING, dims_of, tables_in

_SCALE_BIAS_BYTES, _POOLED_SCALE_BIAS_BYTES = 4, 8


@lru_cache(maxsize=256)
def _layout_of(
    shapes: tuple[torch.Size, torch.Size],
    descriptions: tuple[tuple[int, ...], ...],
    alignment: int,
    fp8: tuple[int, int],
) -> tuple[Tensor, list[int], list[bool]]:
    """The layout, and each feature's dimension and whether it is in the unified buffer.

    It is remembered, since working it out takes far longer than a small lookup.
    """
    dev, uvm = (torch.empty(shape, device="meta") for shape in shapes)
    placements, offsets, types, columns = (torch.tensor(x, device="cpu") for x in descriptions)
    tables = tables_in(dev, uvm, placements, offsets, "weights")
    dims = dims_of(columns, len(tables))
    require(types.numel() == len(dims), f"weights_tys has {types.numel()} entries, not {len(dims)}")
    features = []
    fields = zip(tables, offsets.tolist(), types.tolist(), dims, strict=True)
    for number, (table, offset, format, dim) in enumerate(fields):
        stride = -(-row_bytes(format, dim, _SCALE_BIAS_BYTES) // alignment) * alignment
        features.append(Feature(number, offset, len(table) // stride, dim, stride, format, *fp8))
    return as_layout(features), dims, [at in (_MANAGED, _MANAGED_CACHING) for at in descriptions[0]]


@without_derivative
@operator(
    "int_nbit_split_embedding_codegen_lookup_function(Tensor dev_weights, Tensor uvm_weights, "
    "Tensor weights_placements, Tensor weights_offsets, Tensor weights_tys, Tensor D_offsets, "
    "SymInt total_D, int max_int2_D, int max_int4_D, int max_int8_D, int max_float16_D, "
    "int max_float32_D, Tensor indices, Tensor offsets, int pooling_mode, Tensor? indice_weights, "
    "int output_dtype=1, Tensor? lxu_cache_weights=None, Tensor? lxu_cache_locations=None, "
    "int? row_alignment=None, int? max_float8_D=0, int? fp8_exponent_bits=-1, "
    "int? fp8_exponent_bias=-1) -> Tensor",
    "int_nbit_split_embedding_uvm_caching_codegen_lookup_function(Tensor dev_weights, "
    "Tensor uvm_weights, Tensor weights_placements, Tensor weights_offsets, Tensor weights_tys, "
    "Tensor D_offsets, SymInt total_D, int max_int2_D, int max_int4_D, int max_int8_D, "
    "int max_float16_D, int max_float32_D, Tensor indices, Tensor offsets, int pooling_mode, "
    "Tensor? indice_weights=None, int output_dtype=1, Tensor? lxu_cache_weights=None, "
    "Tensor? lxu_cache_locations=None, int? row_alignment=-1, int? max_float8_D=0, "
    "int? fp8_exponent_bits=-1, int? fp8_exponent_bias=-1, Tensor? cache_hash_size_cumsum=None, "
    "int? total_cache_hash_size=-1, Tensor? cache_index_table_map=None, "
    "Tensor? lxu_cache_state=None, Tensor? lxu_state=None) -> Tensor",
)
def int_nbit_lookup(
    dev_weights: Tensor,
    uvm_weights: Tensor,
    weights_placements: Tensor,
    weights_offsets: Tensor,
    weights_tys: Tensor,
    D_offsets: Tensor,
    total_D: int,
    max_int2_D: int,
    max_int4_D: int,
    max_int8_D: int,
    max_float16_D: int,
    max_float32_D: int,
    indices: Tensor,
    offsets: Tensor,
    pooling_mode: int,
    indice_weights: Tensor | None = None,
    output_dtype: int = 1,
    lxu_cache_weights: Tensor | None = None,
    lxu_cache_locations: Tensor | None = None,
    row_alignment: int | None = None,
    max_float8_D: int | None = 0,
    fp8_exponent_bits: int | None = -1,
    fp8_exponent_bias: int | None = -1,
    *cache: object,
) -> Tensor:
    """Pools B bags of each of F features from quantized tables, given the module's buffers.

    dev_weights: bytes; weights_placements, weights_offsets, weights_tys: [F]; D_offsets: [F + 1];
    indices, indice_weights: [N]; offsets: [F·B + 1]. Returns [B, total_D], or [N, D] without
    pooling, where the largest ``max_*_D`` must be D. An index past its table raises. A cache only
    holds copies of rows, so it is neither read nor filled.

    >>> weights, zero = torch.tensor([1.0, 2, 3, 4]).view(torch.uint8), torch.tensor([0])
    >>> tables = weights, weights[:0], zero.int() + 3, zero, zero.byte(), torch.tensor([0, 2])
    >>> batch = torch.tensor([0, 1]), torch.tensor([0, 2]), 0, None
    >>> ops.int_nbit_split_embedding_codegen_lookup_function(*tables, 2, 0, 0, 0, 0, 2, *batch, 0)
    tensor([[4., 6.]])
    """
    require_dtype(dev_weights, "dev_weights", torch.uint8)
    if uvm_weights.numel():
        require_dtype(uvm_weights, "uvm_weights", torch.uint8)
    if row_alignment is None or row_alignment == -1:
        row_alignment = 1 if dev_weights.is_cpu else 16
    require(row_alignment >= 1, f"row_alignment must be 1 or more, not {row_alignment}")
    is_default = fp8_exponent_bits is None or fp8_exponent_bias is None or fp8_exponent_bits == -1
    fp8 = (4, 7) if is_default else (fp8_exponent_bits or 0, fp8_exponent_bias or 0)
    described = weights_placements, weights_offsets, weights_tys, D_offsets
    descriptions = tuple([tuple(tensor.flatten().tolist()) for tensor in described])
    shapes = dev_weights.shape, uvm_weights.shape
    layout, dims, managed = _layout_of(shapes, descriptions, row_alignment, fp8)
    widest = max(
        max_int2_D, max_int4_D, max_int8_D, max_float16_D, max_float32_D, max_float8_D or 0
    )
    is_pooled = pooling_mode != UNPOOLED
    width = total_D if is_pooled else _unpooled_width(widest, output_dtype)
    is_requantized = is_pooled and output_dtype == RowFormat.INT8
    code = RowFormat.FP32 if is_requantized else output_dtype
    others = offsets, indice_weights, pooling_mode, UNCHECKED, indices.new_empty(0), True, width
    lookup = torch.ops.fbgemm._tbe_lookup.default
    if len(set(managed)) == 1:
        output = lookup(uvm_weights if managed[0] else dev_weights, layout, indices, *others, code)
    else:
        # Each buffer is read in a call of its own, in which the other's indices count as pruned.
        features = feature_ids(feature_bounds(offsets, len(dims), len(indices)), len(indices))
        output = 0
        for weights, is_managed in ((dev_weights, False), (uvm_weights, True)):
            skipped, own = torch.tensor(managed, device="cpu") != is_managed, layout.clone()
            own[skipped, 1:3] = 0  # offset and rows
            kept = indices.masked_fill(skipped.to(indices.device)[features], -1)
            output = output + lookup(weights, own, kept, *others, code)
    if is_requantized:
        return torch.ops.fbgemm._tbe_quantize_pooled(output, dims)
    return torch.ops.fbgemm._as_nibbles(output) if output_dtype == RowFormat.INT4 else output


def _unpooled_width(dim: int, output_dtype: int) -> int:
    return row_bytes(output_dtype, dim, _SCALE_BIAS_BYTES) if output_dtype in CODE_BITS else dim


@shape_of(int_nbit_lookup)
def _(*arguments: Any) -> Tensor:
    weights, _, _, _, types, _, total_D, *widths, indices, offsets, pooling_mode = arguments[:15]
    output_dtype = arguments[16] if len(arguments) > 16 else RowFormat.FP16
    dtype = torch.uint8 if output_dtype in CODE_BITS else output_dtype_of(output_dtype)
    if pooling_mode == UNPOOLED:
        width = _unpooled_width(max(*widths, *filter(None, arguments[20:21])), output_dtype)
        return weights.new_empty(indices.shape[0], width, dtype=dtype)
    features = types.numel()
    extra = _POOLED_SCALE_BIAS_BYTES * features if output_dtype in CODE_BITS else 0
    return weights.new_empty((offsets.shape[0] - 1) // features, total_D + extra, dtype=dtype)
