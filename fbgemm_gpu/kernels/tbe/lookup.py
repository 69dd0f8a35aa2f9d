"""The forward pass, for training and inference: one loop over every row format."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from fbgemm_gpu.kernels import _tiles
from fbgemm_gpu.kernels._indexing import multiple, program, span
from fbgemm_gpu.kernels._launch import divide_up, kernel, launch, upload
from fbgemm_gpu.kernels._numbers import store
from fbgemm_gpu.kernels.tbe._batch import Batch, block_of
from fbgemm_gpu.kernels.tbe._bounds import count_faults, repaired_rows
from fbgemm_gpu.kernels.tbe._codecs import load_rows
from fbgemm_gpu.kernels.tbe._tables import DIM, HEIGHT, OFFSET, STRIDE, field, tables_of
from fbgemm_gpu.ops._checks import FLOAT_DTYPES, output_dtype_of, require
from fbgemm_gpu.ops.tbe._layout import CODE_BITS
from fbgemm_gpu.ops.tbe._plan import UNPOOLED


@triton.jit
def _sum_bags(
    weights: tl.tensor,
    records: tl.tensor,
    feature: tl.tensor,
    indices: tl.tensor,
    sample_weights: tl.tensor,
    faults: tl.tensor,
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
    bad = tl.zeros(begins.shape, tl.int32)
    longest = tl.max(ends - begins)
    done = longest * 0
    while done < longest:
        for i in tl.static_range(DEPTH):
            at = begins + done + i
            row, live, is_bad = repaired_rows(indices + at, at < ends, height, SKIP_PRUNED)
            bad += is_bad.to(tl.int32)
            places = offset + row * stride
            values = load_rows(weights, places, live, dim, column_tile, CODEC, COLUMNS)
            if sample_weights is not None:
                values *= tl.load(sample_weights + at, live, other=0.0)
            sums = sums + values if IS_POOLED else values  # adding to zero would change some bits
        done += DEPTH
    count_faults(faults, tl.where(column_tile == 0, bad, 0))
    return sums


@kernel
def _look_up(
    weights: tl.tensor,
    records: tl.tensor,
    members: tl.tensor,
    blocks: tl.tensor,
    indices: tl.tensor,
    offsets: tl.tensor,
    sample_weights: tl.tensor,
    faults: tl.tensor,
    output: tl.tensor,
    size: tl.int64,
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
            begins = tl.load(offsets + first_bag + vector, live, other=0)
            ends = tl.load(offsets + first_bag + vector + 1, live, other=0)
        else:
            begins = first + vector
            ends = begins + ((begins >= low) & (begins < high)).to(tl.int64)
        sums = _sum_bags(
            weights, records, feature, indices, sample_weights, faults, begins, ends, column_tile,
            IS_POOLED, SKIP_PRUNED, CODEC, DEPTH, COLUMNS,
        )  # fmt: skip
        if IS_MEAN:
            sums *= 1.0 / tl.maximum(ends - begins, 1).to(tl.float32)
        store(output + multiple(start + vector * stride, ALIGN) + columns, sums, live & in_row)
        tile += row_tiles


def _fill(output: Tensor, weights: Tensor, batch: Batch) -> None:
    tables, size = batch.tables, len(batch.indices)
    stored = tables.bytes_in(weights)
    for group in tables.groups:
        members = group.members
        vectors = batch.bags if batch.is_pooled else divide_up(size, len(tables.features))
        if batch.block_list:
            wanted = set(group.features)
            own = {i: bags for i, (f, bags, _, _) in enumerate(batch.block_list) if f in wanted}
            members, vectors = upload(list(own), tables.device), max(own.values(), default=0)
        tile = _tiles.LOOKUP.tile(group.widest)
        tiles = divide_up(vectors, tile.rows), divide_up(group.widest, tile.columns)
        launch(
            *(_look_up, len(members) * tiles[0] * tiles[1], tile, stored, tables.records, members),
            *(batch.blocks, batch.indices, batch.offsets, batch.sample_weights, batch.faults),
            *(output, size, batch.all_bags, batch.bags, batch.output_shape[1], *tiles),
            IS_POOLED=batch.is_pooled,
            IS_MEAN=batch.is_mean,
            SKIP_PRUNED=batch.skip_pruned,
            CODEC=group.codec.within(stored),
            ALIGN=batch.align,
            DEPTH=_tiles.LOOKUP_DEPTH if batch.is_pooled else 1,
        )
    batch.raise_faults()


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
    if as_bytes := output_dtype in CODE_BITS:
        formats = {feature.format for feature in tables_of(layout, indices.device).features}
        if pooling_mode != UNPOOLED or formats != {output_dtype}:
            return NotImplemented
    modes = pooling_mode, bounds_check_mode, None, skip_pruned
    batch = Batch(layout, indices, offsets, per_sample_weights, *modes, warning, as_bytes)
    expected = batch.output_shape[1]
    require(width == expected, f"width is {width}, but the tables give {expected}")
    dtype = torch.uint8 if as_bytes else output_dtype_of(output_dtype)
    output = weights.new_empty(batch.output_shape, dtype=dtype)
    _fill(output, weights, batch)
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
) -> object:
    if pooling_mode == UNPOOLED or output.dtype not in FLOAT_DTYPES or not output.is_contiguous():
        return NotImplemented
    modes = pooling_mode, bounds_check_mode, blocks
    batch = Batch(layout, indices, offsets, per_sample_weights, *modes, warning=warning)
    batch.check_flat(output, "output")
    _fill(output, weights, batch)
    return None
