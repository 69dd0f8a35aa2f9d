"""Gathers rows from many matrices in one launch, and sums their gradients in order.

An index outside its matrix reads zeros, and its gradient is dropped.
"""

import math
from collections import defaultdict
from typing import Any

import numpy as np
import torch
import triton
import triton.language as tl
from torch import Tensor

from fbgemm_gpu.kernels import _tiles
from fbgemm_gpu.kernels._indexing import count_up_to, multiple, program, span
from fbgemm_gpu.kernels._launch import divide_up, kernel, launch
from fbgemm_gpu.kernels._memory import upload
from fbgemm_gpu.kernels._numbers import load, narrowed
from fbgemm_gpu.kernels._rows import WORDS, are_indices, are_rows
from fbgemm_gpu.ops.jagged._common import REAL_DTYPES

# The record of a matrix and of its selection. Each has a stride for its rows, and the one that is
# read a step for its columns. The last three fields are running totals.
_MATRIX, _HEIGHT, _WIDTH, _DOWN, _SELECTION, _COUNT, _STRIDE, _STEP, _ROWS, _INDICES, _TILES = map(
    tl.constexpr, range(11)
)
_FIELDS = tl.constexpr(11)


@triton.jit
def _tile_of(
    records: tl.tensor,
    count: tl.tensor,
    like: tl.tensor,
    LENGTH: tl.constexpr,
    ALIGN: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> tuple[tl.tensor, ...]:
    """This program's record, its two addresses, its rows and columns, and which of those exist."""
    own = records + _FIELDS * count_up_to(records + _TILES, count, program(), _FIELDS)
    tile = tl.load(own + _TILES) - 1 - program()
    width, unit = tl.load(own + _WIDTH), ALIGN * like.dtype.element_ty.primitive_bitwidth // 8
    rows = span(tile // tl.cdiv(width, COLUMNS), ROWS)[:, None]
    columns = span(tile % tl.cdiv(width, COLUMNS), COLUMNS)[None, :]
    matrix = multiple(tl.load(own + _MATRIX), unit).to(like.dtype)
    selection = multiple(tl.load(own + _SELECTION), unit).to(like.dtype)
    live = rows < tl.load(own + LENGTH)
    return own, matrix, selection, rows, columns, live, columns < multiple(width, ALIGN)


@kernel
def _select(
    records: tl.tensor,
    indices: tl.tensor,
    like: tl.tensor,
    count: tl.int64,
    ALIGN: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    own, matrix, selection, rows, columns, live, in_row = _tile_of(
        records, count, like, _COUNT, ALIGN, ROWS, COLUMNS
    )
    first = tl.load(own + _INDICES) - tl.load(own + _COUNT)
    index = tl.load(indices + first + rows, live, other=-1)
    mask = (index >= 0) & (index < tl.load(own + _HEIGHT)) & in_row
    places = columns if ALIGN > 1 else columns * tl.load(own + _STEP)
    words = tl.load(matrix + multiple(index * tl.load(own + _DOWN), ALIGN) + places, mask, 0)
    targets = selection + multiple(rows * tl.load(own + _STRIDE), ALIGN) + columns
    tl.store(targets, words, live & in_row)


@kernel
def _stack_rows(
    records: tl.tensor,
    indices: tl.tensor,
    keys: tl.tensor,
    count: tl.int64,
    size: tl.int64,
    ROWS: tl.constexpr,
) -> None:
    at = span(program(), ROWS)
    own = records + _FIELDS * count_up_to(records + _INDICES, count - 1, at, _FIELDS)
    index, height = tl.load(indices + at, at < size, other=-1), tl.load(own + _HEIGHT)
    key = tl.where((index >= 0) & (index < height), tl.load(own + _ROWS) - height + index, -1)
    tl.store(keys + at, key, at < size)


@kernel
def _add(
    records: tl.tensor,
    keys: tl.tensor,
    order: tl.tensor,
    like: tl.tensor,
    count: tl.int64,
    ALIGN: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """Each row finds its run among the sorted keys, so that no two programs meet."""
    own, matrix, selection, rows, columns, live, in_row = _tile_of(
        records, count, like, _HEIGHT, ALIGN, ROWS, COLUMNS
    )
    size = tl.load(records + (count - 1) * _FIELDS + _INDICES)
    first = tl.load(own + _INDICES) - tl.load(own + _COUNT)
    key = tl.load(own + _ROWS) - tl.load(own + _HEIGHT) + rows
    at = count_up_to(keys, size, key - 1)
    left = tl.where(live, count_up_to(keys, size, key) - at, 0)
    places = columns if ALIGN > 1 else columns * tl.load(own + _STEP)
    WIDE: tl.constexpr = tl.float64 if like.dtype.element_ty == tl.float64 else tl.float32
    sums, most = tl.zeros([ROWS, COLUMNS], WIDE), tl.max(left)
    done = most * 0
    while done < most:
        source = tl.load(order + at + done, done < left, other=0) - first
        start = selection + multiple(source * tl.load(own + _STRIDE), ALIGN)
        sums += load(start + places, (done < left) & in_row)
        done += 1
    targets = matrix + multiple(rows * tl.load(own + _WIDTH), ALIGN) + columns
    tl.store(targets, narrowed(sums, like.dtype.element_ty), live & in_row)


def _run(fields: Any, indices: Tensor, like: Tensor, adds: bool) -> None:
    """fields: [matrices, 8], those of each record that are no totals."""
    matrices, heights, widths, downs, selections, counts, strides, steps = np.asarray(
        fields, np.int64
    ).T
    lengths, itemsize = heights if adds else counts, like.element_size()
    if not (lengths * widths).any():
        return
    # The width of the average row, so that a few wide ones do not leave most threads idle.
    tile = _tiles.ELEMENTS.tile(int(lengths @ widths // lengths.sum()))
    tiles = -(-lengths // tile.rows) * -(-widths // tile.columns)
    totals = np.cumsum([heights, counts, tiles], 1)
    records = upload(np.column_stack([fields, *totals]), like.device)
    places = np.bitwise_or.reduce((matrices | selections) // itemsize | widths | downs | strides)
    align = math.gcd(16 // itemsize, int(places)) if (steps == 1).all() else 1
    count, size, programs = len(widths), indices.numel(), int(totals[2, -1])
    if not adds:
        like = like.new_empty(0, dtype=WORDS[itemsize])
        return launch(_select, programs, tile, records, indices, like, count, ALIGN=align)
    keys = torch.empty_like(indices, dtype=torch.int32 if totals[0, -1] < 2**31 else torch.int64)
    flat = _tiles.ELEMENTS.tile()
    launch(_stack_rows, divide_up(size, flat.rows), flat, records, indices, keys, count, size)
    launch(_add, programs, tile, records, *keys.sort(stable=True), like, count, ALIGN=align)


def _run_groups(
    matrices: list[Tensor], selections: list[Tensor], lists: list[Tensor], adds: bool
) -> None:
    by_type = defaultdict(list)
    for matrix, selection, own in zip(matrices, selections, lists, strict=True):
        read, width = selection if adds else matrix, math.prod(matrix.shape[1:])
        read = read if read.dim() == 2 else read.reshape(read.shape[0], width)
        stride, step = read.stride()
        whole = (
            (matrix if adds else read).data_ptr(),
            matrix.shape[0],
            width,
            width if adds else stride,
        )
        part = (read if adds else selection).data_ptr(), own.numel(), stride if adds else width
        by_type[matrix.dtype].append(((*whole, *part, step), own, read))
    for members in by_type.values():
        fields, indices, kept = zip(*members, strict=True)
        joined = indices[0].contiguous() if len(indices) == 1 else torch.cat(indices)
        _run(fields, joined, kept[0], adds)


def _are_pairs(tensors: list[Tensor], lists: list[Tensor]) -> bool:
    is_valid = len(tensors) == len(lists) and are_rows(*tensors) and are_indices(*lists)
    # The kernels get addresses, whose devices nothing else would check.
    devices = {x.device for x in (*tensors, *lists)}
    return is_valid and len(devices) == 1 and all(x.dim() == 1 for x in lists)


def group_index_select_dim0(inputs: list[Tensor], lists: list[Tensor]) -> list[Tensor]:
    if not _are_pairs(inputs, lists):
        return NotImplemented
    outputs = [x.new_empty(i.numel(), *x.shape[1:]) for x, i in zip(inputs, lists, strict=True)]
    _run_groups(inputs, outputs, lists, adds=False)
    return outputs


def index_select_dim0(input: Tensor, indices: Tensor, *hints: object) -> Tensor:
    outputs = group_index_select_dim0([input], [indices])
    return NotImplemented if outputs is NotImplemented else outputs[0]


def _group_add(grads: list[Tensor], lists: list[Tensor], rows: list[int]) -> list[Tensor]:
    if not (_are_pairs(grads, lists) and len(rows) == len(grads) and min(rows) >= 0):
        return NotImplemented
    pairs = zip(grads, lists, strict=True)
    if any(x.dtype not in REAL_DTYPES or x.shape[0] != i.numel() for x, i in pairs):
        return NotImplemented
    sums = [x.new_empty(height, *x.shape[1:]) for x, height in zip(grads, rows, strict=True)]
    _run_groups(sums, grads, lists, adds=True)
    return sums


def _run_batch(
    given: Tensor, indices: Tensor, lists: tuple[list[int], ...], permute: bool, adds: bool
) -> Tensor:
    counts, heights, widths = lists
    if not (len(counts) == len(heights) == len(widths) > 0 and min(map(min, lists)) >= 0):
        return NotImplemented
    sizes = [sum(map(int.__mul__, lengths, widths)) for lengths in (heights, counts)]
    if (
        (given.numel(), indices.numel()) != (sizes[adds], sum(counts))
        or (permute and min(counts) != max(counts))
        or not (are_indices(indices) and given.element_size() in WORDS)
        or (adds and given.dtype not in REAL_DTYPES)
    ):
        return NotImplemented
    given, made = given.contiguous(), given.new_empty(sizes[not adds])
    count, height, width = np.array(lists)
    spans = np.stack([height * width, width if permute else count * width]) * given.element_size()
    flats = (made, given) if adds else (given, made)
    matrix, selection = spans.cumsum(1) - spans + [[flat.data_ptr()] for flat in flats]
    stride = np.full_like(width, width.sum()) if permute else width
    fields = np.column_stack(
        [matrix, height, width, width, selection, count, stride, np.ones_like(width)]
    )
    _run(fields, indices.contiguous().view(-1), made, adds)
    return made


def batch_index_select_dim0(
    inputs: Tensor,
    indices: Tensor,
    counts: list[int],
    rows: list[int],
    columns: list[int],
    permute: bool = False,
) -> Tensor:
    return _run_batch(inputs, indices, (counts, rows, columns), permute, adds=False)


def _batch_add(grad: Tensor, indices: Tensor, *others: Any) -> Tensor:
    return _run_batch(grad, indices, others[:3], others[3], adds=True)
