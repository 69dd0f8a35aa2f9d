"""Moves ranges of columns between pooled embeddings. Ranges that meet are added in order."""

from typing import Any

import torch
import triton.language as tl
from torch import Tensor

from fbgemm_gpu.kernels import _tiles
from fbgemm_gpu.kernels._indexing import program, span
from fbgemm_gpu.kernels._launch import divide_up, kernel, launch
from fbgemm_gpu.kernels._memory import upload
from fbgemm_gpu.kernels._numbers import load, store
from fbgemm_gpu.kernels._rows import are_indices
from fbgemm_gpu.ops._checks import FLOAT_DTYPES
from fbgemm_gpu.ops.pooled_regroup import plan_of

_FIELDS = tl.constexpr(6)


@kernel
def _move_columns(
    inputs: tl.tuple,
    widths: tl.tuple,
    strides: tl.tuple,
    moves: tl.tensor,
    output: tl.tensor,
    count: tl.int64,
    target: tl.int64,
    height: tl.int64,
    width: tl.int64,
    REVERSE: tl.constexpr,
    MOVES: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """A tile of one output finds the moves that reach it, so that no two programs meet."""
    column_tile = program() % tl.cdiv(width, COLUMNS)
    rows = span(program() // tl.cdiv(width, COLUMNS), ROWS)[:, None]
    columns, low = span(column_tile, COLUMNS)[None, :], column_tile * COLUMNS
    sums = tl.zeros([ROWS, COLUMNS], tl.float32)
    first = program() * 0
    while first < count:
        numbers = first + tl.arange(0, MOVES)
        records, live = moves + numbers * _FIELDS, numbers < count
        begins = tl.load(records + 3 - REVERSE, live, other=0)
        ends = begins + tl.load(records + 4, live, other=0)
        live &= tl.load(records + 1 - REVERSE, live, other=0) == target
        found = tl.min(tl.where(live & (begins < low + COLUMNS) & (ends > low), numbers, count))
        if found < count:
            move = moves + found * _FIELDS
            place = columns - tl.load(move + 3 - REVERSE)
            read = tl.load(move + 2 + REVERSE) + place
            mask = (rows < height) & (place >= 0) & (place < tl.load(move + 4)) & (read >= 0)
            for i in tl.static_range(len(inputs)):
                if tl.load(move + REVERSE) == i:
                    pointers = inputs[i] + rows * strides[i][0] + read * strides[i][1]
                    sums += load(pointers, mask & (read < widths[i]))
        first = tl.minimum(found + 1, first + MOVES)
    store(output + rows * width + columns, sums, (rows < height) & (columns < width))


def _are_matrices(inputs: list[Tensor]) -> bool:
    kinds = {(x.shape[:-1], x.dtype) for x in inputs}
    return len(kinds) == 1 and inputs[0].dim() == 2 and inputs[0].dtype in FLOAT_DTYPES


def _moved(inputs: list[Tensor], moves: Tensor, widths: list[int], reverse: bool) -> list[Tensor]:
    tile, height, device = _tiles.MOVE_TILE, inputs[0].shape[0], inputs[0].device
    moves = upload(moves, device) if moves.is_cpu and device.type != "cpu" else moves.to(device)
    shapes = tuple([x.shape[1] for x in inputs]), tuple([x.stride() for x in inputs])
    arguments = tuple(inputs), *shapes, moves.contiguous()
    outputs = [inputs[0].new_empty(height, width) for width in widths]
    for target, (output, width) in enumerate(zip(outputs, widths, strict=True)):
        launch(
            *(_move_columns, divide_up(height, tile.rows) * divide_up(width, tile.columns), tile),
            *(*arguments, output, moves.shape[0], target, height, width),
            REVERSE=int(reverse),
            MOVES=tile.threads,
        )
    return outputs


def move_features(
    pooled_embs: list[Tensor],
    permutes: Tensor,
    in_shapes: Tensor,
    out_shapes: Tensor,
    out_lengths: list[int],
    reverse: bool = False,
) -> list[Tensor]:
    is_valid = permutes.shape[1:] == (_FIELDS.value,) and min(out_lengths, default=0) >= 0
    if not (is_valid and are_indices(permutes) and _are_matrices(pooled_embs)):
        return NotImplemented
    return _moved(pooled_embs, permutes, out_lengths, reverse)


@kernel
def _list_moves(
    offsets: tl.tensor,
    permute: tl.tensor,
    moves: tl.tensor,
    count: tl.int64,
    features: tl.int64,
    ROWS: tl.constexpr,
) -> None:
    tile, column = program(), program()
    while tile * ROWS < count:
        at = span(tile, ROWS)
        chosen = tl.minimum(tl.maximum(tl.load(permute + at, at < count, other=0), 0), features - 1)
        start = tl.load(offsets + chosen).to(tl.int64)
        width = tl.where(at < count, tl.load(offsets + chosen + 1) - start, 0)
        fields = 0, 0, start, column + tl.cumsum(width, 0) - width, width
        for i in tl.static_range(5):
            tl.store(moves + at * _FIELDS + i, fields[i], at < count)
        column += tl.sum(width)
        tile += 1


def _permuted(pooled: Tensor, offsets: Tensor, permute: Tensor, width: int, back: bool) -> Tensor:
    features, count = offsets.numel() - 1, permute.numel()
    if not (_are_matrices([pooled]) and are_indices(offsets, permute) and min(features, width) > 0):
        return NotImplemented
    moves = offsets.new_empty(count, _FIELDS.value, dtype=torch.int64)
    lists = offsets.contiguous(), permute.contiguous()
    launch(_list_moves, 1, _tiles.PROBE_TILE, *lists, moves, count, features)
    return _moved([pooled], moves, [width], back)[0]


def permute_features(pooled: Tensor, offsets: Tensor, permute: Tensor, *inverse: Tensor) -> Tensor:
    if pooled.dim() != 2 or permute.numel() != offsets.numel() - 1:
        return NotImplemented
    return _permuted(pooled, offsets, permute, pooled.shape[1], False)


def restore_features(grad: Tensor, offsets: Tensor, permute: Tensor, columns: int) -> Tensor:
    return _permuted(grad, offsets, permute, columns, True)


def regroup_arguments(embs: Tensor, *lists: Any) -> tuple[Any, ...]:
    plan = plan_of(*lists)
    return *(upload(part.copy(), embs.device, torch.int32) for part in plan), plan[2].tolist()
