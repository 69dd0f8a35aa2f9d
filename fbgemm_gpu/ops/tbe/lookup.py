"""Lookups in the tables that a `layout` describes, for training and for inference."""

import torch
from torch import Tensor

from fbgemm_gpu.ops._checks import output_dtype_of, require, require_dims
from fbgemm_gpu.ops._features import last_occurrences
from fbgemm_gpu.ops._registry import operator, shape_of, without_gradient
from fbgemm_gpu.ops._rowwise_codec import reinterpret
from fbgemm_gpu.ops._segments import check_indices
from fbgemm_gpu.ops.tbe._bounds import PRUNED
from fbgemm_gpu.ops.tbe._codecs import decode
from fbgemm_gpu.ops.tbe._layout import CODE_BITS, DTYPES, bytes_of, features_of
from fbgemm_gpu.ops.tbe._plan import UNPOOLED, Plan

_BATCH = (
    "Tensor weights, Tensor layout, Tensor indices, Tensor offsets, Tensor? per_sample_weights, "
    "int pooling_mode, int bounds_check_mode, Tensor(a!) warning"
)


def _pool(weights: Tensor, plan: Plan, output: Tensor, is_pooled: bool = True) -> None:
    for run in plan.runs:
        kept = run.rows != PRUNED
        stored, vectors = run.feature.padded_rows(weights)[run.rows[kept]], run.within(output)
        if not is_pooled and DTYPES.get(run.feature.format) == output.dtype:
            # Unlike a sum, a copy keeps every bit.
            vectors[kept] = reinterpret(stored[:, : run.feature.row_bytes], output.dtype)
            continue
        values = decode(run.feature, stored)
        sums = torch.zeros_like(vectors, dtype=torch.float32)
        vectors.copy_(sums.index_add_(0, run.vector_of[kept], values * run.factors[kept]))


def _copy_stored(weights: Tensor, plan: Plan, output: Tensor) -> None:
    for run in plan.runs:
        kept = run.rows != PRUNED
        stored = run.feature.padded_rows(weights)[run.rows[kept]]
        output[run.positions][kept] = stored[:, : run.feature.row_bytes]


@without_gradient
@operator(f"_tbe_lookup({_BATCH}, bool skip_pruned, int width, int output_dtype) -> Tensor")
def lookup(
    weights: Tensor,
    layout: Tensor,
    indices: Tensor,
    offsets: Tensor,
    per_sample_weights: Tensor | None,
    pooling_mode: int,
    bounds_check_mode: int,
    warning: Tensor,
    skip_pruned: bool,
    width: int,
    output_dtype: int,
) -> Tensor:
    """Pools B bags of each of F features.

    layout: [F, 10]; indices, per_sample_weights: [N]; offsets: [F·B + 1]. Returns [B, width], or
    [N, width] without pooling. An integer `output_dtype` copies the rows as they are stored.
    """
    batch = indices, offsets, per_sample_weights, pooling_mode, bounds_check_mode
    plan = Plan(layout, *batch, skip_pruned=skip_pruned)
    first = plan.features[0]
    if output_dtype in CODE_BITS:
        require(
            pooling_mode == UNPOOLED and all(f.format == output_dtype for f in plan.features),
            f"an output_dtype of {output_dtype} copies rows as they are stored, so it needs "
            "tables of that format and no pooling",
        )
        expected = first.row_bytes
    else:
        expected = first.dim if pooling_mode == UNPOOLED else sum(f.dim for f in plan.features)
    require(width == expected, f"width is {width}, but the tables give {expected}")
    stored = bytes_of(weights, plan.features)
    for feature in plan.features:
        feature.padded_rows(stored)
    output = _empty_output(weights, layout, *batch, warning, False, width, output_dtype).zero_()
    if output_dtype in CODE_BITS:
        _copy_stored(stored, plan, output)
    else:
        _pool(stored, plan, output.view(-1), pooling_mode != UNPOOLED)
    plan.reporter.announce(warning)
    return output


@shape_of(lookup)
def _empty_output(
    weights: Tensor,
    layout: Tensor,
    indices: Tensor,
    offsets: Tensor,
    per_sample_weights: Tensor | None,
    pooling_mode: int,
    bounds_check_mode: int,
    warning: Tensor,
    skip_pruned: bool,
    width: int,
    output_dtype: int,
) -> Tensor:
    is_pooled = pooling_mode != UNPOOLED
    height = (offsets.shape[0] - 1) // layout.shape[0] if is_pooled else indices.shape[0]
    dtype = torch.uint8 if output_dtype in CODE_BITS else output_dtype_of(output_dtype)
    return weights.new_empty(height, width, dtype=dtype)


@without_gradient
@operator(f"_tbe_lookup_into({_BATCH}, Tensor blocks, Tensor(b!) output) -> ()")
def lookup_into(
    weights: Tensor,
    layout: Tensor,
    indices: Tensor,
    offsets: Tensor,
    per_sample_weights: Tensor | None,
    pooling_mode: int,
    bounds_check_mode: int,
    warning: Tensor,
    blocks: Tensor,
    output: Tensor,
) -> None:
    """Pools bags into a flat output, where batch sizes vary.

    blocks: [K, 4], each a feature, its next bags' count, their first element and their stride.
    """
    require(pooling_mode != UNPOOLED, "blocks need a pooling_mode, not NONE")
    require_dims(output, "output", 1)
    plan = Plan(
        layout, indices, offsets, per_sample_weights, pooling_mode, bounds_check_mode, blocks
    )
    _pool(bytes_of(weights, plan.features), plan, output)
    plan.reporter.announce(warning)


@without_gradient
@operator(
    "_tbe_write_rows(Tensor(a!) weights, Tensor layout, Tensor features, Tensor rows, "
    "Tensor new_rows) -> ()"
)
def write_rows(
    weights: Tensor, layout: Tensor, features: Tensor, rows: Tensor, new_rows: Tensor
) -> None:
    """Overwrites row rows[i] of the table of features[i]. `new_rows` has them, padded."""
    tables = features_of(layout)
    stored = bytes_of(weights, tables)
    features, rows = check_indices(features, "features", len(tables)), rows.flatten().long()
    require(
        len(features) == len(rows),
        f"there are {len(features)} table numbers, but {len(rows)} row numbers",
    )
    strides = rows.new_tensor([table.stride for table in tables])[features]
    require(
        strides.sum() == new_rows.numel(),
        f"the {len(rows)} new rows need {int(strides.sum())} bytes, but have {new_rows.numel()}",
    )
    starts = strides.cumsum(0) - strides
    writes = []
    for table in sorted(set(tables)):
        own = torch.isin(features, rows.new_tensor([i for i, t in enumerate(tables) if t == table]))
        if own.any():
            targets = check_indices(rows[own], f"the rows of table {table.table}", table.rows)
            last = last_occurrences(targets)
            sources = new_rows.flatten().unfold(0, table.stride, 1)[starts[own][last]]
            writes.append((table.padded_rows(stored), targets[last], sources))
    for table_rows, targets, sources in writes:
        table_rows[targets] = sources
    if not weights.is_contiguous():
        weights.copy_(stored.view(weights.shape))


@shape_of(lookup_into, write_rows)
def _(*arguments: object) -> None:
    return None
