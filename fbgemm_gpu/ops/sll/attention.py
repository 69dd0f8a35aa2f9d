"""Attention within jagged sequences. Scores are not divided by √D."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from fbgemm_gpu.ops._checks import require_dims
from fbgemm_gpu.ops._registry import (
    autocast_as,
    composite,
    differentiated_plainly,
    gradient_of,
    operator,
    shape_of,
)
from fbgemm_gpu.ops._segments import check_offsets
from fbgemm_gpu.ops.jagged._common import (
    by_length,
    delegate,
    gradients,
    require_not_negative,
    require_reals,
    require_shape,
    require_size,
    save_inputs,
    segment_count,
    widened,
)
from fbgemm_gpu.ops.jagged.softmax import softmax_gradient

ops = torch.ops.fbgemm

# Scores exist for this many queries of a sequence at a time, so memory is linear in its length.
_BLOCK_QUERIES = 128


def _blocks(
    q: Tensor, k: Tensor, v: Tensor, offsets: Tensor, limit: int, use_mask: bool
) -> Iterator[tuple[Tensor, Tensor, Tensor, Tensor]]:
    """Yields the rows of some queries and of their keys, their softmax, and what multiplies it."""
    require_reals(q_weights=q, k_weights=k, v_weights=v)
    require_shape(k, "k_weights", *q.shape)
    require_shape(v, "v_weights", *q.shape[:-1], v.shape[-1] if v.dim() else 0)
    require_not_negative(limit, "max_seq_len")
    for _, keys in by_length(check_offsets(offsets, "offsets", q.shape[-2], "q_weights"), limit):
        for first in range(0, keys.shape[1], _BLOCK_QUERIES):
            queries = keys[:, first : first + _BLOCK_QUERIES]
            weights = (widened(q[..., queries, :]) @ widened(k[..., keys, :]).mT).softmax(-1)
            factors = weights.new_full(weights.shape[-2:], 1 / limit)
            yield queries, keys, weights, factors.triu(first) if use_mask else factors


def _attend(q: Tensor, k: Tensor, v: Tensor, offsets: Tensor, limit: int, use_mask: bool) -> Tensor:
    output = v.new_zeros(v.shape)
    for queries, keys, weights, factors in _blocks(q, k, v, offsets, limit, use_mask):
        output[..., queries, :] = (weights * factors @ widened(v[..., keys, :])).to(v.dtype)
    return output


@autocast_as("bmm")
@operator(
    "sll_jagged_flash_attention_basic(Tensor q_weights, Tensor k_weights, Tensor v_weights, "
    "Tensor offsets, int max_seq_len, bool use_mask=False, bool allow_tf32=True) -> Tensor"
)
def attention(
    q_weights: Tensor,
    k_weights: Tensor,
    v_weights: Tensor,
    offsets: Tensor,
    max_seq_len: int,
    use_mask: bool = False,
    allow_tf32: bool = True,
) -> Tensor:
    """Computes softmax(q·kᵀ)·v / max_seq_len in each sequence, cut to max_seq_len rows.

    q_weights, k_weights: [ΣL, D]; v_weights: [ΣL, E]; offsets: [B + 1]. Returns [ΣL, E].
    use_mask zeroes, after the softmax, the weights of the keys before each query.

    >>> zeros, v = torch.zeros(2, 1), torch.tensor([[4.0], [8.0]])
    >>> ops.sll_jagged_flash_attention_basic(zeros, zeros, v, torch.tensor([0, 2]), 2, True).T
    tensor([[3., 2.]])
    """
    require_dims(q_weights, "q_weights", 2)
    return _attend(q_weights, k_weights, v_weights, offsets, max_seq_len, use_mask)


@autocast_as("bmm")
@operator(
    "sll_multi_head_jagged_flash_attention(Tensor q_weights, Tensor k_weights, Tensor v_weights, "
    "Tensor offsets, int max_seq_len, bool allow_tf32=True) -> Tensor"
)
def multi_head_attention(
    q_weights: Tensor,
    k_weights: Tensor,
    v_weights: Tensor,
    offsets: Tensor,
    max_seq_len: int,
    allow_tf32: bool = True,
) -> Tensor:
    """Computes softmax(q·kᵀ)·v / max_seq_len in each head and sequence, cut to max_seq_len rows.

    q_weights, k_weights: [H, ΣL, D]; v_weights: [H, ΣL, E]; offsets: [B + 1]. Returns [H, ΣL, E].

    >>> zeros, v = torch.zeros(1, 2, 1), torch.tensor([[[4.0], [8.0]]])
    >>> ops.sll_multi_head_jagged_flash_attention(zeros, zeros, v, torch.tensor([0, 2]), 2).mT
    tensor([[[3., 3.]]])
    """
    require_dims(q_weights, "q_weights", 3)
    return _attend(q_weights, k_weights, v_weights, offsets, max_seq_len, False)


@shape_of(attention, multi_head_attention)
def _(q: Tensor, k: Tensor, v: Tensor, *rest: Any) -> Tensor:
    return v.new_empty(v.shape)


@differentiated_plainly
@operator(
    "_jagged_attention_backward(Tensor grad_output, Tensor q, Tensor k, Tensor v, Tensor offsets, "
    "int max_seq_len, bool use_mask) -> (Tensor, Tensor, Tensor)"
)
def attention_backward(
    grad_output: Tensor, q: Tensor, k: Tensor, v: Tensor, offsets: Tensor, limit: int, mask: bool
) -> tuple[Tensor, Tensor, Tensor]:
    """The gradients of attention, with or without heads, for q, k and v."""
    require_reals(v_weights=v, grad_output=grad_output)
    require_shape(grad_output, "grad_output", *v.shape)
    grad_q, grad_k, grad_v = (widened(x.new_zeros(x.shape)) for x in (q, k, v))
    for queries, keys, weights, factors in _blocks(q, k, v, offsets, limit, mask):
        grad = widened(grad_output[..., queries, :])
        grad_scores = softmax_gradient(grad @ widened(v[..., keys, :]).mT * factors, weights, -1)
        grad_q[..., queries, :] = grad_scores @ widened(k[..., keys, :])
        grad_k[..., keys, :] += grad_scores.mT @ widened(q[..., queries, :])
        grad_v[..., keys, :] += (weights * factors).mT @ grad
    return grad_q.to(q.dtype), grad_k.to(q.dtype), grad_v.to(q.dtype)


@shape_of(attention_backward)
def _(grad: Tensor, q: Tensor, k: Tensor, v: Tensor, *rest: Any) -> tuple[Tensor, Tensor, Tensor]:
    return q.new_empty(q.shape), k.new_empty(k.shape), v.new_empty(v.shape)


@gradient_of(attention, save_inputs)
def _(ctx: Any, grad: Tensor) -> tuple[Any, ...]:
    grads = ops._jagged_attention_backward(grad, *ctx.saved_tensors, *ctx.numbers[:2])
    return gradients(ctx, *grads)


@gradient_of(multi_head_attention, save_inputs)
def _(ctx: Any, grad: Tensor) -> tuple[Any, ...]:
    grads = ops._jagged_attention_backward(grad, *ctx.saved_tensors, ctx.numbers[0], False)
    return gradients(ctx, *grads)


@autocast_as("bmm")
@composite(
    "sll_jagged_dense_flash_attention(Tensor q_weights, Tensor k_weights, Tensor v_weights, "
    "Tensor attn_bias, Tensor offsets, int max_seq_len, bool allow_tf32=True) -> Tensor"
)
def dense_attention(
    q_weights: Tensor,
    k_weights: Tensor,
    v_weights: Tensor,
    attn_bias: Tensor,
    offsets: Tensor,
    max_seq_len: int,
    allow_tf32: bool = True,
) -> Tensor:
    """Pools each sequence T times: softmax(q·k + attn_bias)ᵀ·v, the softmax running along it.

    q_weights: [ΣL, D]; k_weights: [B, D, T]; v_weights: [ΣL, E]; attn_bias: [B, N, T];
    offsets: [B + 1]. Sequences are cut to max_seq_len rows. Returns [B, T, E].

    >>> q, k, bias = torch.zeros(2, 1), torch.zeros(1, 1, 1), torch.zeros(1, 2, 1)
    >>> v = torch.tensor([[4.0], [8.0]])
    >>> ops.sll_jagged_dense_flash_attention(q, k, v, bias, torch.tensor([0, 2]), 2)
    tensor([[[6.]]])
    """
    require_reals(q_weights=q_weights, k_weights=k_weights, v_weights=v_weights)
    require_dims(q_weights, "q_weights", 2)
    require_dims(k_weights, "k_weights", 3)
    require_dims(v_weights, "v_weights", 2)
    require_dims(attn_bias, "attn_bias", 3)
    segments, (rows, columns) = segment_count(offsets), q_weights.shape
    require_shape(k_weights, "k_weights", segments, columns, k_weights.shape[2])
    require_shape(attn_bias, "attn_bias", segments, attn_bias.shape[1], k_weights.shape[2])
    require_size(v_weights.shape[0], "v_weights.size(0)", rows, "q_weights.size(0)")
    require_not_negative(max_seq_len, "max_seq_len")
    q, k, v = map(widened, (q_weights, k_weights, v_weights))
    names = {"x_values": "q_weights", "x_offsets": "offsets"}
    scores = delegate(ops.jagged_dense_bmm_forward.default, q, offsets, k, max_seq_len, **names)
    scores += ops.dense_to_jagged_forward(attn_bias, [offsets], rows)
    weights = ops.jagged_softmax_forward(scores, offsets, max_seq_len)
    return ops.jagged_jagged_bmm(weights, v, offsets, max_seq_len).to(v_weights.dtype)
