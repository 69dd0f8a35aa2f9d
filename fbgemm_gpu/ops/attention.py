"""Attention within the sequences of a jagged batch. `fbgemm_gpu.nn.functional` describes it."""

import enum
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from fbgemm_gpu.ops._checks import INDEX_DTYPES, InputError, require, require_dims, require_dtype
from fbgemm_gpu.ops._registry import (
    autocast_as,
    differentiated_plainly,
    gradient_of,
    operator,
    shape_of,
)
from fbgemm_gpu.ops._segments import check_offsets
from fbgemm_gpu.ops.jagged._common import (
    by_length,
    gradients,
    require_not_negative,
    require_reals,
    require_shape,
    segment_count,
    spans,
    widened,
)
from fbgemm_gpu.ops.jagged.softmax import softmax_gradient

# Scores exist for this many queries of a sequence at a time, so memory is linear in its length.
_BLOCK_QUERIES = 128

_ARGUMENTS = (
    "Tensor q, Tensor k, Tensor v, Tensor? position_bias, Tensor? time_bias, Tensor offsets, "
    "Tensor? time_boundaries, Tensor? query_timestamps, Tensor? timestamps, int max_seq_len, "
    "int mask, bool is_silu, float scale, float factor, bool allow_tf32"
)


class Mask(enum.IntEnum):
    NONE = 0
    CAUSAL = 1
    LATER_ONLY = 2  # a query sees its own key and the later ones, but the softmax runs over all


class Attention(NamedTuple):
    """factor · activation(scale · q·kᵀ + bias)·v in each head and sequence, cut to `limit` rows.

    A `position_bias` of [B, N, T] makes it pool: q is [B, T, D], T queries for each sequence, and
    k and v have one head. Key j and query t get entry [b, j, t], or from j = N on none.
    """

    q: Tensor
    k: Tensor
    v: Tensor
    position_bias: Tensor | None
    time_bias: Tensor | None
    offsets: Tensor
    time_boundaries: Any
    query_timestamps: Any
    timestamps: Any
    limit: int
    mask: int
    is_silu: bool
    scale: float
    factor: float
    allow_tf32: bool

    @property
    def pools(self) -> bool:
        return self.position_bias is not None and self.position_bias.dim() == 3

    @property
    def output_shape(self) -> tuple[int, ...]:
        return *self.q.shape[:2], self.v.shape[2]

    def check_shapes(self) -> None:
        for name, x in zip("qkv", self[:3], strict=True):
            require_dims(x, name, 3)
        require_reals(q=self.q, k=self.k, v=self.v)
        rows, heads = (self.k.shape[0], 1) if self.pools else self.q.shape[:2]
        require_shape(self.k, "k", rows, heads, self.q.shape[2])
        require_shape(self.v, "v", rows, heads, self.v.shape[2])
        require_not_negative(self.limit, "max_seq_len")
        require(0 <= self.mask <= 2, f"mask must be 0, 1 or 2, not {self.mask}")
        if self.position_bias is not None and self.pools:
            require(
                self.time_bias is None and not self.mask, "pooling takes no time_bias and no mask"
            )
            require_reals(position_bias=self.position_bias)
            count, size = segment_count(self.offsets), self.position_bias.shape[1]
            require_shape(self.q, "q", count, *self.q.shape[1:])
            return require_shape(self.position_bias, "position_bias", count, size, self.q.shape[1])
        for name, bias in ("position_bias", self.position_bias), ("time_bias", self.time_bias):
            if bias is not None:
                require_reals(**{name: bias})
                require_dims(bias, name, 2)
                require_shape(bias, name, heads, bias.shape[1])
        if self.position_bias is not None and (size := self.position_bias.shape[1]) % 2 == 0:
            raise InputError(f"position_bias needs an odd number of entries, not {size}")
        if self.time_bias is None:
            return
        sizes = self.time_bias.shape[1] - 1, rows, rows
        for name, times, size in zip(self._fields[6:9], self[6:9], sizes, strict=True):
            require(times is not None, f"time_bias needs {name}")
            require_dtype(times, name, *INDEX_DTYPES)
            require_shape(times, name, size)

    def bias_gradients(self) -> list[Tensor]:
        """Zeros for each bias. One that is absent has no columns."""
        dtype = torch.promote_types(self.q.dtype, torch.float32)
        shapes = ((self.k.shape[1], 0) if x is None else x.shape for x in self[3:5])
        return [self.q.new_zeros(shape, dtype=dtype) for shape in shapes]


class _Block(NamedTuple):
    """Some queries of S sequences of one length."""

    queries: Tensor  # [S, Q] rows
    keys: Tensor  # [S, K] rows
    entries: list[Tensor | None]  # for each bias, its entry for each pair: [S, Q, K]
    scores: Tensor  # [H, S, Q, K]
    factors: Tensor  # [Q, K], which multiply the activations


def _as_rows(a: Attention, x: Tensor) -> Tensor:
    """Of a tensor that has a row for each query, [rows, H, columns]."""
    return x.flatten(0, 1)[:, None] if a.pools else x


def _by_head(x: Tensor, rows: Tensor) -> Tensor:
    return widened(x[rows]).permute(2, 0, 1, 3)


def _by_row(x: Tensor) -> Tensor:
    return x.permute(1, 2, 0, 3)


def _entries(a: Attention, queries: Tensor, keys: Tensor) -> list[Tensor | None]:
    by_position = by_time = None
    if a.position_bias is not None and a.pools:
        # Entries count through the flat bias, after which stands a zero.
        (count, size, each), places = a.position_bias.shape, (keys - keys[:, :1])[:, None]
        flat = (queries[..., None] // each * size + places) * each + queries[..., None] % each
        by_position = flat.where(places < size, count * size * each)
    elif a.position_bias is not None:
        reach = a.position_bias.shape[1] // 2
        by_position = (keys[:, None] - queries[..., None]).clamp(-reach, reach) + reach
    if a.time_bias is not None:
        ahead = a.query_timestamps[queries].long()[..., None] - a.timestamps[keys][:, None]
        boundaries = a.time_boundaries.long().contiguous()
        by_time = torch.bucketize(ahead.abs() & 2**63 - 1, boundaries, right=True)
    return [by_position, by_time]


def _blocks(a: Attention) -> Iterator[_Block]:
    if a.time_bias is not None:
        check_offsets(a.time_boundaries, "time_boundaries")
    q, biases, each = _as_rows(a, a.q), a[3:5], a.q.shape[1]
    if a.position_bias is not None and a.pools:
        biases = pad(a.position_bias.reshape(1, -1), (0, 1)), None
    for numbers, rows in by_length(check_offsets(a.offsets, "offsets", len(a.k), "k"), a.limit):
        own = spans(numbers * each, each) if a.pools else rows
        for first in range(0, own.shape[1], _BLOCK_QUERIES):
            queries = own[:, first : first + _BLOCK_QUERIES]
            keys = rows[:, : first + _BLOCK_QUERIES] if a.mask == Mask.CAUSAL else rows
            scores = _by_head(q, queries) * a.scale @ _by_head(a.k, keys).mT
            entries = _entries(a, queries, keys)
            for bias, entry in zip(biases, entries, strict=True):
                scores = scores if bias is None else scores + bias.to(scores.dtype)[:, entry]
            factors = scores.new_ones(scores.shape[-2:])
            if a.mask != Mask.NONE:
                factors = factors.tril(first) if a.mask == Mask.CAUSAL else factors.triu(first)
            if a.mask == Mask.CAUSAL:
                scores = scores.masked_fill(factors == 0, 0 if a.is_silu else -torch.inf)
            yield _Block(queries, keys, entries, scores, factors * a.factor)


def _activations(a: Attention, scores: Tensor) -> Tensor:
    return scores * scores.sigmoid() if a.is_silu else scores.softmax(-1)


@autocast_as("bmm")
@operator(f"_attend({_ARGUMENTS}) -> Tensor")
def attend(*arguments: Any) -> Tensor:
    """q, k: [ΣL, H, D]; v: [ΣL, H, E]; each bias: [H, entries]. Returns [ΣL, H, E].

    Pooling, as `Attention` describes it, returns [B, T, E].
    """
    a = Attention(*arguments)
    a.check_shapes()
    output = _as_rows(a, a.v.new_zeros(a.output_shape))
    for queries, keys, _, scores, factors in _blocks(a):
        sums = _activations(a, scores) * factors @ _by_head(a.v, keys)
        output[queries] = _by_row(sums).to(output.dtype)
    return output.view(a.output_shape)


@shape_of(attend)
def _(q: Tensor, k: Tensor, v: Tensor, *rest: Any) -> Tensor:
    return v.new_empty((*q.shape[:2], v.shape[2]))


@differentiated_plainly
@operator(
    f"_attend_backward(Tensor grad_output, {_ARGUMENTS}) "
    "-> (Tensor, Tensor, Tensor, Tensor, Tensor)"
)
def attend_backward(grad_output: Tensor, *arguments: Any) -> tuple[Tensor, ...]:
    """The gradients of q, k, v and the two biases."""
    a = Attention(*arguments)
    a.check_shapes()
    require_reals(v=a.v, grad_output=grad_output)
    require_shape(grad_output, "grad_output", *a.output_shape)
    q, grad_output = _as_rows(a, a.q), _as_rows(a, grad_output)
    to_q, to_k, to_v = (widened(x.new_zeros(x.shape)) for x in (q, a.k, a.v))
    to_biases = a.bias_gradients()
    if a.pools:
        shape, to_biases[0] = to_biases[0].shape, pad(to_biases[0].view(1, -1), (0, 1))
    for queries, keys, entries, scores, factors in _blocks(a):
        grad, weights = _by_head(grad_output, queries), _activations(a, scores)
        pulls = grad @ _by_head(a.v, keys).mT * factors
        if a.is_silu:
            changes = pulls * (weights + scores.sigmoid() * (1 - weights))
        else:
            changes = softmax_gradient(pulls, weights, -1)
        to_q[queries] = _by_row(changes @ _by_head(a.k, keys)) * a.scale
        to_k[keys] += _by_row(changes.mT @ _by_head(q, queries)) * a.scale
        to_v[keys] += _by_row((weights * factors).mT @ grad)
        for sums, entry in zip(to_biases, entries, strict=True):
            if entry is not None:
                sums.index_add_(1, entry.flatten(), changes.flatten(1))
    if a.pools:
        to_biases[0] = to_biases[0][0, :-1].view(shape)
    return *(x.to(a.q.dtype) for x in (to_q.view(a.q.shape), to_k, to_v)), *to_biases


@shape_of(attend_backward)
def _(grad_output: Tensor, *arguments: Any) -> tuple[Tensor, ...]:
    return *(x.new_empty(x.shape) for x in arguments[:3]), *Attention(*arguments).bias_gradients()


def _save(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.save_for_backward(*inputs[:9])
    ctx.options = inputs[9:]


@gradient_of(attend, _save)
def _(ctx: Any, grad: Tensor) -> tuple[Any, ...]:
    grads = torch.ops.fbgemm._attend_backward.default(grad, *ctx.saved_tensors, *ctx.options)
    wanted = zip(grads, ctx.needs_input_grad, strict=False)
    return gradients(ctx, *(x if needs else None for x, needs in wanted))
