"""A batch whose shapes are checked, and the lookups in it."""

from math import gcd
from typing import NamedTuple

import numpy as np
import torch
import triton
import triton.language as tl
from torch import Tensor

from fbgemm_gpu.kernels import _tiles
from fbgemm_gpu.kernels._indexing import count_up_to, program, span
from fbgemm_gpu.kernels._launch import divide_up, kernel, launch
from fbgemm_gpu.kernels._memory import upload
from fbgemm_gpu.kernels.tbe._bounds import NOWHERE, checked_bags, checked_rows, repaired_offsets
from fbgemm_gpu.kernels.tbe._tables import COLUMN, FIRST_ROW, HEIGHT, Tables, field
from fbgemm_gpu.ops._checks import FLOAT_DTYPES, InputError, require, require_dims, require_dtype
from fbgemm_gpu.ops.tbe._bounds import FATAL, UNCHECKED, Reporter
from fbgemm_gpu.ops.tbe._plan import (
    MEAN,
    UNPOOLED,
    bags_per_feature,
    check_arguments,
    given_blocks,
)


@triton.jit
def block_of(
    number: tl.tensor, records: tl.tensor, blocks: tl.tensor, bags: tl.tensor, stride: tl.tensor
) -> tuple[tl.tensor, ...]:
    """A block's feature, first bag and bags, and the start and stride of their output.

    Without `blocks`, each feature is a block of `bags` bags in a matrix of the given `stride`.
    """
    if blocks is None:
        return number, number * bags, bags, field(records, number, COLUMN), stride
    else:
        own = blocks + number * 5
        return tl.load(own), tl.load(own + 4), tl.load(own + 1), tl.load(own + 2), tl.load(own + 3)


class Lookups(NamedTuple):
    """For each index. One that reads no row has the number of all rows as its key."""

    keys: Tensor  # its row of the stacked tables
    features: Tensor
    places: Tensor  # where its vector starts in the output; then verdicts on the offsets
    factors: Tensor | None

    @property
    def varying(self) -> tuple[Tensor | None, ...]:
        return self.keys, self.factors


@kernel
def _locate(
    records: tl.tensor,
    blocks: tl.tensor,
    indices: tl.tensor,
    offsets: tl.tensor,
    sample_weights: tl.tensor,
    lookups: tl.tuple,
    size: tl.int64,
    least_end: tl.int64,
    block_count: tl.int64,
    all_bags: tl.int64,
    stride: tl.int64,
    all_rows: tl.int64,
    IS_POOLED: tl.constexpr,
    IS_MEAN: tl.constexpr,
    IS_STRICT: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:
    at = span(program(), ROWS)
    bag = count_up_to(offsets, all_bags + 1, at) - 1
    live = (bag >= 0) & (bag < all_bags) & (at < size)
    bag, bags = tl.where(live, bag, 0), tl.maximum(all_bags // block_count, 1)
    block = bag // bags if blocks is None else count_up_to(blocks + 9, block_count - 1, bag, 5)
    feature, first_bag, _, start, step = block_of(block, records, blocks, bags, stride)
    height = field(records, feature, HEIGHT)
    row, has_row, _ = checked_rows(indices + at, live, height, False, IS_STRICT)
    key = tl.where(has_row, field(records, feature, FIRST_ROW) + row, all_rows)
    tl.store(lookups.keys + at, key, at < size)
    tl.store(lookups.features + at, feature, at < size)
    place = start + (bag - first_bag) * step if IS_POOLED else at * stride
    tl.store(lookups.places + at, place, at < size)
    if lookups.factors is not None:
        factor = tl.full([ROWS], 1, tl.float32)
        if sample_weights is not None:
            factor = tl.load(sample_weights + at, live, other=0.0)
        if IS_MEAN:
            length = tl.load(offsets + bag + 1, live, other=1) - tl.load(offsets + bag, live, 0)
            factor /= length.to(tl.float32)
        tl.store(lookups.factors + at, factor, at < size)
    unsound, tile = program() * 0, program()
    if IS_STRICT:
        while tile * ROWS < all_bags:
            own = span(tile, ROWS)
            bad = checked_bags(offsets, own, own < all_bags, all_bags, size, least_end)[2]
            unsound |= (bad != NOWHERE).to(tl.int64)
            tile += tl.num_programs(0)
    tl.store(lookups.places + size + program(), unsound)


class Batch:
    """Takes `Plan`'s arguments, with the layout's tables in its place. It never waits."""

    def __init__(
        self,
        tables: Tables,
        indices: Tensor,
        offsets: Tensor,
        per_sample_weights: Tensor | None,
        pooling_mode: int,
        bounds_check_mode: int,
        blocks: Tensor | None = None,
    ) -> None:
        check_arguments(indices, offsets, per_sample_weights, pooling_mode)
        self.tables, self.size, self.all_bags = tables, indices.numel(), offsets.numel() - 1
        require(
            self.all_bags >= 0, "offsets is empty, but must have one entry more than there are bags"
        )
        self.mode = Reporter(bounds_check_mode).mode
        self.is_strict = self.mode in (FATAL, UNCHECKED)
        self.least_end = 0 if self.mode == UNCHECKED else self.size
        self.is_pooled, self.is_mean = pooling_mode != UNPOOLED, pooling_mode == MEAN
        require(
            self.is_pooled or tables.has_one_dim, "without pooling all tables need one dimension"
        )
        self.bags, self.align = 0, tables.dim_align
        self.blocks: Tensor | None = None
        if blocks is None:
            self.bags = bags_per_feature(len(tables.features), self.all_bags)
        else:
            self._take_blocks(blocks)
        self.indices, self.offsets = indices.contiguous(), offsets.contiguous()
        self.sample_weights = None
        if per_sample_weights is not None:
            self.sample_weights = per_sample_weights.float().contiguous()

    def _take_blocks(self, blocks: Tensor) -> None:
        count, is_sound = len(self.tables.features), False
        if blocks.dtype == torch.int64 and blocks.shape[1:] == (4,) and blocks.numel():
            self.block_list = records = blocks.cpu().numpy()
            features, bags = records[:, 0], records[:, 1]
            ends = bags.cumsum()
            is_sound = features.max() < count and min(features.min(), bags.min(), ends.min()) >= 0
        if not (is_sound and ends[-1] == self.all_bags):
            given_blocks(blocks, count, self.all_bags)  # raises
        self.blocks = upload(np.column_stack([records, ends - bags]), self.tables.device)
        places = int(np.bitwise_or.reduce(records[:, 2] | records[:, 3]))
        self.align = gcd(self.align, places & -places)

    def repair_offsets(self, repairs: Tensor | None = None, record: Tensor | None = None) -> None:
        self.offsets = repaired_offsets(self.offsets, self.size, self.least_end, repairs, record)

    @property
    def output_shape(self) -> tuple[int, int]:
        if self.is_pooled:
            return self.bags, self.tables.total_dim
        return self.size, self.tables.widest

    def check_flat(self, vectors: Tensor, name: str) -> None:
        """Requires the blocks to lie within a flat output or gradient."""
        require_dims(vectors, name, 1)
        features, bags, starts, strides = self.block_list.T
        size, dims = vectors.numel(), self.tables.dims[features]
        # FP64 cannot overflow, and is exact for any size that memory holds.
        is_outside = (starts < 0) | (starts + (bags - 1.0) * strides + dims > size)
        for i in np.flatnonzero((bags > 0) & (is_outside | (strides < dims)))[:1]:
            raise InputError(
                f"a feature has {bags[i]} vectors of {dims[i]}, {strides[i]} apart from element "
                f"{starts[i]}, but {name} has {size} elements"
            )

    def lookups_into(self, gradient: Tensor) -> tuple[Lookups, Tensor, int]:
        """The lookups, the gradient that their places refer to, and what divides those places."""
        require_dtype(gradient, "gradient", *FLOAT_DTYPES)
        if self.blocks is not None and self.is_pooled:
            self.check_flat(gradient, "gradient")
            return self.lookups(), gradient.contiguous(), self.align
        if gradient.shape != self.output_shape:
            raise InputError(
                f"gradient has shape {list(gradient.shape)}, but the output has shape "
                f"{list(self.output_shape)}"
            )
        # Rows that lie apart, or repeat one, are read where they are.
        stride, step = gradient.stride()
        if step != 1 and stride == 0:
            gradient = gradient[:1].contiguous()
        elif step != 1:
            gradient, stride = gradient.contiguous(), gradient.shape[1]
        return self.lookups(stride), gradient, gcd(self.align, stride)

    def lookups(self, stride: int = 0) -> Lookups:
        """`stride` is that of the rows of the output, unless it is flat."""
        tables, size, tile = self.tables, self.size, _tiles.LOCATE_TILE
        programs, new = divide_up(size, tile.rows), self.indices.new_empty
        if not self.is_strict:
            self.repair_offsets()
        has_factors = self.is_mean or self.sample_weights is not None
        lookups = Lookups(
            # Narrow keys halve the passes of a sort.
            new(size, dtype=torch.int32 if tables.rows < 2**31 else torch.int64),
            new(size, dtype=torch.int32),
            new(size + programs, dtype=torch.int64),
            new(size, dtype=torch.float32) if has_factors else None,
        )
        block_count = len(tables.features if self.blocks is None else self.block_list)
        launch(
            *(_locate, programs, tile, tables.records, self.blocks),
            *(self.indices, self.offsets, self.sample_weights, lookups),
            *(size, self.least_end, block_count, self.all_bags, stride, tables.rows),
            IS_POOLED=self.is_pooled,
            IS_MEAN=self.is_mean,
            IS_STRICT=self.is_strict,
        )
        return lookups
