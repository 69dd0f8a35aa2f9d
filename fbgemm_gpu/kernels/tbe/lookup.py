"""The forward pass, for training and inference: one loop over every row format."""

import numpy as np
import torch
import triton
import triton.language as tl
from torch import Tensor

from fbgemm_gpu.kernels import _tiles, faults
from fbgemm_gpu.kernels._indexing import multiple, program, span
from fbgemm_gpu.kernels._launch import divide_up, kernel, launch
from fbgemm_gpu.kernels._memory import upload
from fbgemm_gpu.kernels._numbers import store
from fbgemm_gpu.kernels.tbe._batch import Batch, block_of
from fbgemm_gpu.kernels.tbe._bounds import (
    NOWHERE,
    checked_bags,
    checked_rows,
    count_repairs,
    report,
)
from fbgemm_gpu.kernels.tbe._codecs import load_rows
from fbgemm_gpu.kernels.tbe._lines import Lines, load_through
from fbgemm_gpu.kernels.tbe._tables import DIM, HEIGHT, OFFSET, STRIDE, TABLE, field, tables_of
from fbgemm_gpu.ops._checks import FLOAT_DTYPES, InputError, output_dtype_of, require_dtype
from fbgemm_gpu.ops.tbe._bounds import WARNING
from fbgemm_gpu.ops.tbe._layout import CODE_BITS
from fbgemm_gpu.ops.tbe._plan import UNPOOLED


@triton.jit
def _sum_bags(
    weights: tl.tensor,
    lines: tl.tuple,
    records: tl.tensor,
    feature: tl.tensor,
    indices: tl.tensor,
    sample_weights: tl.tensor,
    repairs: tl.tensor,
    record: tl.tensor,
    begins: tl.tensor,
    ends: tl.tensor,
    column_tile: tl.tensor,
    IS_POOLED: tl.constexpr,
    SKIP_PRUNED: tl.constexpr,
    CODEC: tl.constexpr,
    DEPTH: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> tl.tensor:
    """Adds the rows of each bag in order. begins, ends: [bags, 1]."""
    offset, stride = field(records, feature, OFFSET), field(records, feature, STRIDE)
    dim, height = field(records, feature, DIM), field(records, feature, HEIGHT)
    sums = tl.zeros([begins.shape[0], COLUMNS], tl.float32)
    bad, first_bad = tl.zeros(begins.shape, tl.int32), tl.full(begins.shape, NOWHERE, tl.int64)
    longest = tl.max(ends - begins)
    done = longest * 0
    while done < longest:
        for i in tl.static_range(DEPTH):
            at = begins + done + i
            row, live, is_bad = checked_rows(
                indices + at, at < ends, height, SKIP_PRUNED, record is not None
            )
            bad += is_bad.to(tl.int32)
            first_bad = tl.where(is_bad, tl.minimum(first_bad, at), first_bad)
            places = offset + row * stride
            if lines is None:
                values = load_rows(weights, places, live, dim, column_tile, CODEC, COLUMNS)
            else:
                # A later prefetch may have given the line to another row.
                first_id = tl.load(lines.first_ids + feature)
                line = tl.load(lines.hints + at, live & (first_id >= 0), other=-1).to(tl.int64)
                held = tl.load(lines.state + line, line >= 0, other=-1)
                line = tl.where(held == first_id + row, line, -1)
                values = load_through(
                    lines, line, weights, places, live, dim, column_tile, CODEC, COLUMNS
                )
            if sample_weights is not None:
                values *= tl.load(sample_weights + at, live, other=0.0)
            sums = sums + values if IS_POOLED else values  # adding to zero would change some bits
        done += DEPTH
    count_repairs(repairs, tl.where(column_tile == 0, bad, 0))
    report(record, indices, tl.min(first_bad), field(records, feature, TABLE), height)
    return sums


@kernel
def _look_up(
    weights: tl.tensor,
    lines: tl.tuple,
    records: tl.tensor,
    members: tl.tensor,
    blocks: tl.tensor,
    indices: tl.tensor,
    offsets: tl.tensor,
    sample_weights: tl.tensor,
    repairs: tl.tensor,
    record: tl.tensor,
    output: tl.tensor,
    size: tl.int64,
    least_end: tl.int64,
    all_bags: tl.int64,
    bags: tl.int64,
    width: tl.int64,
    row_tiles: tl.int64,
    column_tiles: tl.int64,
    IS_POOLED: tl.constexpr,
    IS_MEAN: tl.constexpr,
    SKIP_PRUNED: tl.constexpr,
    CODEC: tl.constexpr,
    ALIGN: tl.constexpr,
    DEPTH: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    column_tile, tile = program() % column_tiles, program() // column_tiles % row_tiles
    block = tl.load(members + program() // column_tiles // row_tiles)
    feature, first_bag, own_bags, start, stride = block_of(block, records, blocks, bags, width)
    if IS_POOLED:
        vectors = own_bags
    else:
        # Each index is a bag. Those outside all offsets are empty ones of the outer features.
        low, high = tl.load(offsets + first_bag), tl.load(offsets + first_bag + own_bags)
        first = tl.where(first_bag == 0, 0, low)
        vectors = tl.where(first_bag + own_bags == all_bags, size, high) - first
        start = first * width
    columns = span(column_tile, COLUMNS)[None, :]
    in_row = columns < multiple(field(records, feature, DIM), ALIGN)
    # Only the device knows how many indices a feature has, so a program may take several tiles.
    while tile * ROWS < vectors:
        vector = span(tile, ROWS)[:, None]
        live = vector < vectors
        if IS_POOLED:
            begins, ends, bad = checked_bags(
                offsets, first_bag + vector, live, all_bags, size, least_end
            )
            report(record, offsets, bad, -1, size)
        else:
            begins = first + vector
            ends = begins + ((begins >= low) & (begins < high)).to(tl.int64)
        sums = _sum_bags(
            weights, lines, records, feature, indices, sample_weights, repairs, record,
            begins, ends, column_tile, IS_POOLED, SKIP_PRUNED, CODEC, DEPTH, COLUMNS,
        )  # fmt: skip
        if IS_MEAN:
            sums *= 1.0 / tl.maximum(ends - begins, 1).to(tl.float32)
        store(output + multiple(start + vector * stride, ALIGN) + columns, sums, live & in_row)
        tile += row_tiles


def _fill(
    output: Tensor,
    weights: Tensor,
    batch: Batch,
    warning: Tensor,
    skip_pruned: bool,
    lines: Lines | None,
) -> None:
    tables, size, listener = batch.tables, batch.size, faults.of(weights)
    stored, width = tables.bytes_in(weights), batch.output_shape[1]
    if not listener.was_asked:
        listener.report()
    listener.was_asked = False
    record, repairs = listener.record if batch.is_strict else None, None
    if batch.mode == WARNING and warning.numel():
        require_dtype(warning, "warning", torch.int64)
        repairs = warning.zero_()
    if skip_pruned:  # a served module may check its indices before it maps them
        faults.attach(listener, warning)
    if not (batch.is_strict and batch.is_pooled and batch.all_bags):
        batch.repair_offsets(repairs, record)
    for group in tables.groups:
        members, tile, codec = group.members, group.tile, group.codec.within(stored)
        count = len(group.features)
        vectors = batch.bags if batch.is_pooled else divide_up(size, len(tables.features))
        if batch.blocks is not None:
            features, bags = batch.block_list[:, 0], batch.block_list[:, 1]
            own = np.flatnonzero(np.isin(features, group.features, kind="table") & (bags > 0))
            members, count = upload(own, tables.device), len(own)
            vectors = int(bags[own].max(initial=0))
        tiles = divide_up(vectors, tile.rows), group.column_tiles
        launch(
            *(_look_up, count * tiles[0] * tiles[1], tile, stored, lines, tables.records, members),
            *(batch.blocks, batch.indices, batch.offsets, batch.sample_weights, repairs, record),
            *(output, size, batch.least_end, batch.all_bags, batch.bags, width, *tiles),
            IS_POOLED=batch.is_pooled,
            IS_MEAN=batch.is_mean,
            SKIP_PRUNED=skip_pruned,
            CODEC=codec if lines is None else lines.narrow(codec),
            ALIGN=batch.align,
            DEPTH=_tiles.LOOKUP_DEPTH if batch.is_pooled else 1,
        )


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
    *,
    lines: Lines | None = None,
) -> Tensor:
    if as_bytes := output_dtype in CODE_BITS:
        formats = {feature.format for feature in tables_of(layout, indices.device).features}
        if pooling_mode != UNPOOLED or formats != {output_dtype}:
            return NotImplemented
    tables = tables_of(layout, indices.device, as_bytes)
    batch = Batch(tables, indices, offsets, per_sample_weights, pooling_mode, bounds_check_mode)
    shape = batch.output_shape
    if width != shape[1]:
        raise InputError(f"width is {width}, but the tables give {shape[1]}")
    dtype = torch.uint8 if as_bytes else output_dtype_of(output_dtype)
    output = weights.new_empty(shape, dtype=dtype)
    _fill(output, weights, batch, warning, skip_pruned, lines)
    return output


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
    *,
    lines: Lines | None = None,
) -> object:
    if pooling_mode == UNPOOLED or output.dtype not in FLOAT_DTYPES or not output.is_contiguous():
        return NotImplemented
    modes = pooling_mode, bounds_check_mode, blocks
    batch = Batch(tables_of(layout, indices.device), indices, offsets, per_sample_weights, *modes)
    batch.check_flat(output, "output")
    _fill(output, weights, batch, warning, False, lines)
    return None
