"""Attention within jagged sequences. Scores are not divided by √D."""

import torch
from torch import Tensor

from fbgemm_gpu.ops._checks import require_dims
from fbgemm_gpu.ops._registry import autocast_as, composite
from fbgemm_gpu.ops.attention import Mask
from fbgemm_gpu.ops.jagged._common import delegate, require_shape

ops = torch.ops.fbgemm


def _attend(
    q: Tensor, k: Tensor, v: Tensor, offsets: Tensor, limit: int, mask: bool, tf32: bool, dims: int
) -> Tensor:
    """The operands have their heads first, if they have any."""
    require_dims(q, "q_weights", dims)
    require_shape(k, "k_weights", *q.shape)
    require_shape(v, "v_weights", *q.shape[:-1], v.shape[-1] if v.dim() else 0)
    operands = (x[:, None] if dims == 2 else x.transpose(0, 1) for x in (q, k, v))
    kind = int(Mask.LATER_ONLY if mask else Mask.NONE)
    options = limit, kind, False, 1.0, 1 / max(limit, 1), tf32
    arguments = *operands, None, None, offsets, None, None, None, *options
    output = delegate(ops._attend.default, *arguments, q="q_weights", k="k_weights", v="v_weights")
    return output.squeeze(1) if dims == 2 else output.transpose(0, 1).contiguous()


@autocast_as("bmm")
@composite(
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
    return _attend(q_weights, k_weights, v_weights, offsets, max_seq_len, use_mask, allow_tf32, 2)


@autocast_as("bmm")
@composite(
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
    return _attend(q_weights, k_weights, v_weights, offsets, max_seq_len, False, allow_tf32, 3)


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
    require_dims(q_weights, "q_weights", 2)
    require_dims(k_weights, "k_weights", 3)
    require_dims(v_weights, "v_weights", 2)
    require_dims(attn_bias, "attn_bias", 3)
    # The softmax runs along q_weights, so those are the keys.
    operands = k_weights.mT, q_weights[:, None], v_weights[:, None], attn_bias, None
    options = max_seq_len, int(Mask.NONE), False, 1.0, 1.0, allow_tf32
    names = {"q": "k_weights.mT", "k": "q_weights", "v": "v_weights", "position_bias": "attn_bias"}
    return delegate(ops._attend.default, *operands, offsets, None, None, None, *options, **names)
