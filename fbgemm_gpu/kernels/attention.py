"""Attention within jagged sequences, tile by tile, so that no score is ever stored."""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from fbgemm_gpu.kernels import _tiles
from fbgemm_gpu.kernels._indexing import count_up_to, program, span
from fbgemm_gpu.kernels._launch import divide_up, kernel, launch
from fbgemm_gpu.kernels._numbers import load, store
from fbgemm_gpu.kernels._rows import are_indices
from fbgemm_gpu.kernels._target import target_of
from fbgemm_gpu.ops._checks import FLOAT_DTYPES
from fbgemm_gpu.ops.attention import Attention, Mask

_CAUSAL, _LATER_ONLY = tl.constexpr(int(Mask.CAUSAL)), tl.constexpr(int(Mask.LATER_ONLY))


class _Batch(NamedTuple):
    """An operand is a tensor, and the strides of its rows, heads and columns."""

    q: Any
    k: Any
    v: Any
    offsets: Tensor
    rows: int
    heads: int
    limit: int
    tiles: int  # the programs that share one head of one sequence
    scale: float
    factor: float
    queries: Any  # those of each sequence, where attention pools


@triton.jit
def _sequence(batch: tl.tuple) -> tuple[tl.tensor, ...]:
    """This program's keys and queries, each as a head, a first row and a length, and its tile.

    The queries of pooling have the sequence's number for their head.
    """
    number, head = program() // batch.tiles // batch.heads, program() // batch.tiles % batch.heads
    begin = tl.minimum(tl.maximum(tl.load(batch.offsets + number).to(tl.int64), 0), batch.rows)
    end = tl.minimum(tl.maximum(tl.load(batch.offsets + number + 1), begin), batch.rows)
    length = tl.minimum(end - begin, batch.limit)
    if batch.queries is None:
        asking = head, begin, length
    else:
        asking = number, begin * 0, tl.where(length > 0, batch.queries, length)
    return (head, begin, length), asking, program() % batch.tiles


@triton.constexpr_function
def _padded(dim: int) -> int:
    """The least width that holds `dim` columns and that the matrix units take."""
    return max(1 << (dim - 1).bit_length(), 16)


@triton.jit
def _places(x: tl.tuple, sequence: tl.tuple, at: tl.tensor, DIM: tl.constexpr) -> tl.tuple:
    head, first, length = sequence
    columns = tl.arange(0, _padded(DIM))[None, :]
    pointers = x[0] + (first + at)[:, None] * x[1] + head * x[2] + columns.to(tl.int64) * x[3]
    return pointers, (at < length)[:, None] & (columns < DIM)


@triton.jit
def _rows(x: tl.tuple, sequence: tl.tuple, at: tl.tensor, DIM: tl.constexpr) -> tl.tensor:
    pointers, mask = _places(x, sequence, at, DIM)
    return load(pointers, mask)


@triton.jit
def _set_rows(
    x: tl.tuple, sequence: tl.tuple, at: tl.tensor, y: tl.tensor, DIM: tl.constexpr
) -> None:
    pointers, mask = _places(x, sequence, at, DIM)
    store(pointers, y, mask)


@triton.jit
def _by_position(
    bias: tl.tuple, sequence: tl.tuple, queries: tl.tensor, keys: tl.tensor
) -> tl.tensor:
    """Each pair's place in a bias, which is given as a tensor and its number of columns."""
    size = bias[1]
    entries = tl.minimum(tl.maximum(size // 2 + keys[None, :] - queries[:, None], 0), size - 1)
    return sequence[0] * size + entries


@triton.jit
def _by_pair(
    bias: tl.tuple, sequence: tl.tuple, asking: tl.tuple, queries: tl.tensor, keys: tl.tensor
) -> tl.tuple:
    """Pointers into the bias of pooling, and which of them exist."""
    x, size = bias, bias[4]
    pointers = x[0] + keys[None, :] * x[1] + asking[0] * x[2] + queries[:, None] * x[3]
    return pointers, (keys[None, :] < tl.minimum(size, sequence[2])) & (
        queries[:, None] < asking[2]
    )


@triton.jit
def _by_time(bias: tl.tuple, sequence: tl.tuple, queries: tl.tensor, keys: tl.tensor) -> tl.tensor:
    head, first, length = sequence
    _, size, boundaries, query_times, key_times = bias
    later = tl.load(query_times + first + queries, queries < length, other=0).to(tl.int64)
    ahead = later[:, None] - tl.load(key_times + first + keys, keys < length, other=0)[None, :]
    return head * size + count_up_to(boundaries, size - 1, tl.abs(ahead) & 0x7FFFFFFFFFFFFFFF)


@triton.jit
def _seen(sequence: tl.tuple, queries: tl.tensor, keys: tl.tensor, MASK: tl.constexpr) -> tl.tensor:
    """The pairs that take part in the activation."""
    last = queries if MASK == _CAUSAL else queries * 0 + sequence[2]
    return (keys[None, :] < sequence[2]) & (keys[None, :] <= last[:, None])


@triton.jit
def _masked(x: tl.tensor, queries: tl.tensor, keys: tl.tensor, MASK: tl.constexpr) -> tl.tensor:
    return tl.where(keys[None, :] >= queries[:, None], x, 0.0) if MASK == _LATER_ONLY else x


@kernel
def _attend(
    batch: tl.tuple,
    position_bias: tl.tuple,
    time_bias: tl.tuple,
    pair_bias: tl.tuple,
    output: tl.tuple,
    gradient: tl.tuple,
    notes: tl.tuple,
    D: tl.constexpr,
    E: tl.constexpr,
    MASK: tl.constexpr,
    IS_SILU: tl.constexpr,
    PRECISION: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:
    """With a `gradient`, notes each query's log-sum-exp and gradient·output in place of output."""
    sequence, asking, tile = _sequence(batch)
    length = sequence[2]
    while tile * ROWS < asking[2]:
        queries = span(tile, ROWS)
        own = _rows(batch.q, asking, queries, D)
        peak = tl.full([ROWS], -3e38, tl.float32)  # finite, since a bias may hide a whole tile
        total = tl.zeros([ROWS], tl.float32)
        sums = tl.zeros([ROWS, _padded(E)], tl.float32)
        other = tile * 0
        while other * ROWS < (tile * ROWS + 1 if MASK == _CAUSAL else length):
            keys = span(other, ROWS)
            scores = tl.dot(own, _rows(batch.k, sequence, keys, D).T, input_precision=PRECISION)
            scores *= batch.scale
            if position_bias is not None:
                scores += tl.load(
                    position_bias[0] + _by_position(position_bias, sequence, queries, keys)
                )
            if time_bias is not None:
                scores += tl.load(time_bias[0] + _by_time(time_bias, sequence, queries, keys))
            if pair_bias is not None:
                pairs, exist = _by_pair(pair_bias, sequence, asking, queries, keys)
                scores += load(pairs, exist)
            seen = _seen(sequence, queries, keys, MASK)
            if IS_SILU:
                weights = tl.where(seen, scores / (1 + tl.exp(-scores)), 0.0)
            else:
                scores = tl.where(seen, scores, float("-inf"))
                new_peak = tl.maximum(peak, tl.max(scores, 1))
                shrink, weights = tl.exp(peak - new_peak), tl.exp(scores - new_peak[:, None])
                total, peak = total * shrink + tl.sum(weights, 1), new_peak
                sums *= shrink[:, None]
            values = _rows(batch.v, sequence, keys, E)
            sums = tl.dot(
                _masked(weights, queries, keys, MASK), values, sums, input_precision=PRECISION
            )
            other += 1
        sums *= batch.factor if IS_SILU else (batch.factor / total)[:, None]
        if gradient is None:
            _set_rows(output, asking, queries, sums, E)
        else:
            own_notes = notes[0] + (asking[1] + queries) * notes[1] + asking[0] * notes[2]
            along = tl.sum(sums * _rows(gradient, asking, queries, E), 1)
            tl.store(own_notes, peak + tl.log(total), queries < asking[2])
            tl.store(own_notes + 1, along, queries < asking[2])
        tile += batch.tiles


@kernel
def _differentiate(
    batch: tl.tuple,
    position_bias: tl.tuple,
    time_bias: tl.tuple,
    pair_bias: tl.tuple,
    gradient: tl.tuple,
    notes: tl.tuple,
    result: tl.tuple,
    v_result: tl.tuple,
    bias_sums: tl.tuple,
    D: tl.constexpr,
    E: tl.constexpr,
    MASK: tl.constexpr,
    IS_SILU: tl.constexpr,
    PRECISION: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:
    """Gradients of a tile of queries and the biases or, given `v_result`, of keys and values."""
    sequence, asking, tile = _sequence(batch)
    own, others = (asking, sequence) if v_result is None else (sequence, asking)
    while tile * ROWS < own[2]:
        sums = tl.zeros([ROWS, _padded(D)], tl.float32)
        v_sums = tl.zeros([ROWS, _padded(E)], tl.float32)
        other, end = tile * 0, others[2]
        if MASK == _CAUSAL and v_result is None:
            end = tile * ROWS + 1
        elif MASK == _CAUSAL:
            other = tile
        while other * ROWS < end:
            queries = span(tile if v_result is None else other, ROWS)
            keys = span(other if v_result is None else tile, ROWS)
            q_rows, k_rows = _rows(batch.q, asking, queries, D), _rows(batch.k, sequence, keys, D)
            grad, v_rows = _rows(gradient, asking, queries, E), _rows(batch.v, sequence, keys, E)
            scores = tl.dot(q_rows, k_rows.T, input_precision=PRECISION) * batch.scale
            if position_bias is not None:
                positions = _by_position(position_bias, sequence, queries, keys)
                scores += tl.load(position_bias[0] + positions)
            if time_bias is not None:
                times = _by_time(time_bias, sequence, queries, keys)
                scores += tl.load(time_bias[0] + times)
            if pair_bias is not None:
                pairs, exist = _by_pair(pair_bias, sequence, asking, queries, keys)
                scores += load(pairs, exist)
            live = queries[:, None] < asking[2]
            seen = live & _seen(sequence, queries, keys, MASK)
            pulls = tl.dot(grad, v_rows.T, input_precision=PRECISION) * batch.factor
            pulls = _masked(pulls, queries, keys, MASK)
            if IS_SILU:
                gates = tl.where(seen, 1 / (1 + tl.exp(-scores)), 0.0)
                weights = scores * gates
                changes = pulls * (gates + weights * (1 - gates))
            else:
                own_notes = (
                    notes[0] + (asking[1] + queries)[:, None] * notes[1] + asking[0] * notes[2]
                )
                weights = tl.where(seen, tl.exp(scores - load(own_notes, live)), 0.0)
                changes = weights * (pulls - load(own_notes + 1, live))
            if v_result is None:
                sums = tl.dot(changes, k_rows, sums, input_precision=PRECISION)
                # In FP64, the order of the additions seldom reaches the bits of an FP32 result.
                copy, terms = program() % bias_sums[2] * batch.heads, changes.to(tl.float64)
                if position_bias is not None:
                    own_sums = bias_sums[0] + copy * position_bias[1]
                    tl.atomic_add(own_sums + positions, terms, seen, sem="relaxed")
                if time_bias is not None:
                    own_sums = bias_sums[1] + copy * time_bias[1]
                    tl.atomic_add(own_sums + times, terms, seen, sem="relaxed")
                if pair_bias is not None:
                    pairs, exist = _by_pair(bias_sums[0], sequence, asking, queries, keys)
                    tl.store(pairs, changes, exist)
            else:
                sums = tl.dot(changes.T, q_rows, sums, input_precision=PRECISION)
                weights = _masked(weights, queries, keys, MASK) * batch.factor
                v_sums = tl.dot(weights.T, grad, v_sums, input_precision=PRECISION)
            other += 1
        _set_rows(result, own, span(tile, ROWS), sums * batch.scale, D)
        if v_result is not None:
            _set_rows(v_result, sequence, span(tile, ROWS), v_sums, E)
        tile += batch.tiles


def _operand(x: Tensor, by_sequence: bool = False) -> tuple[Any, ...]:
    return x.detach(), x.stride(int(by_sequence)), x.stride(1 - by_sequence), x.stride(2)


def _pair_bias(x: Tensor) -> tuple[Any, ...]:
    """An operand and its number of keys. Triton 3.6 cannot compare a nested tuple with None."""
    return *_operand(x, True), x.shape[1]


def _is_served(a: Attention) -> bool:
    a.check_shapes()
    return (
        a.q.dtype in FLOAT_DTYPES
        and are_indices(a.offsets)
        and min(a.q.numel(), a.v.numel(), a.offsets.numel() - 1, a.limit) > 0
        and max(a.q.shape[2], a.v.shape[2]) <= _tiles.ATTENTION_WIDEST
    )


def _run(function: Any, a: Attention, *arguments: Any) -> None:
    (rows, heads, _), sequences, tile = a.k.shape, a.offsets.numel() - 1, _tiles.ATTENTION_TILE
    # The longest length is not known here, so programs go on to further tiles.
    tiles = divide_up(min(a.limit, rows, 2 * divide_up(rows, sequences)), tile.rows)
    q, k, v = _operand(a.q, a.pools), _operand(a.k), _operand(a.v)
    shape = rows, heads, min(a.limit, rows), tiles
    batch = _Batch(
        q,
        k,
        v,
        a.offsets.contiguous(),
        *shape,
        a.scale,
        a.factor,
        a.q.shape[1] if a.pools else None,
    )
    biases: list[Any] = [None] * 3
    for i, x in enumerate(a[3:5]):
        if x is not None and a.pools:
            biases[2] = _pair_bias(x.float() if x.dtype == torch.float64 else x)
        elif x is not None:
            biases[i] = x.detach().float().contiguous(), x.shape[1]
    if a.time_bias is not None:
        biases[1] += tuple(x.contiguous() for x in a[6:9])
    # TF32 holds FP16 and BF16 exactly. For FP32, PyTorch's own setting must allow it too.
    may_round = a.allow_tf32 and torch.backends.cuda.matmul.fp32_precision == "tf32"
    is_tf32 = target_of(a.q.device).has_tf32 and (a.q.dtype != torch.float32 or may_round)
    launch(
        *(function, sequences * heads * tiles, tile),
        *(batch, *biases, *arguments),
        D=a.q.shape[2],
        E=a.v.shape[2],
        MASK=a.mask,
        IS_SILU=a.is_silu,
        PRECISION="tf32" if is_tf32 else "ieee",
    )


def attend(*arguments: Any) -> Tensor:
    if not _is_served(a := Attention(*arguments)):
        return NotImplemented
    output = a.v.new_zeros(a.output_shape)
    _run(_attend, a, _operand(output, a.pools), None, None)
    return output


def attend_backward(grad_output: Tensor, *arguments: Any) -> tuple[Tensor, ...]:
    a = Attention(*arguments)
    if (grad_output.shape, grad_output.dtype) != (a.output_shape, a.v.dtype) or not _is_served(a):
        return NotImplemented
    gradient, notes, copies = _operand(grad_output, a.pools), None, _tiles.ATTENTION_BIAS_COPIES
    if not a.is_silu:
        notes = _operand(a.q.new_empty((*a.q.shape[:2], 2), dtype=torch.float32), a.pools)
        _run(_attend, a, None, gradient, notes)
    grads, to_biases = [x.new_zeros(x.shape) for x in a[:3]], a.bias_gradients()
    if a.pools:
        sums: list[Any] = [_pair_bias(to_biases[0]), None]
    else:
        sums = [x.new_zeros((copies, *x.shape), dtype=torch.float64) for x in to_biases]
    _run(_differentiate, a, gradient, notes, _operand(grads[0], a.pools), None, (*sums, copies))
    _run(_differentiate, a, gradient, notes, *map(_operand, grads[1:]), None)
    return *grads, *(to_biases if a.pools else (x.sum(0).float() for x in sums))
