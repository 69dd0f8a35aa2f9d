"""Operators on strided, narrow or small inputs, and small calls with their backward pass."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from fbgemm_gpu.bench._groups.ops import call, jagged, keyed_jagged
from fbgemm_gpu.bench._measure import Workload

ops = torch.ops.fbgemm


def with_backward(op: Callable[..., Any], x: Tensor, *args: object) -> Workload:
    def forward() -> Tensor:
        result = op(x, *args)
        return result if isinstance(result, Tensor) else result[0]

    x.requires_grad_()
    grad = torch.randn_like(forward())
    return call(lambda: torch.autograd.grad(forward(), x, grad))


def _offsets(batch: int, longest: int) -> Tensor:
    return jagged(batch, longest, 1)[1]


def _columns(batch: int, longest: int, dim: int) -> tuple[Tensor, Tensor]:
    """Jagged values that are a third of a wider matrix, as `split` gives them."""
    values, offsets = jagged(batch, longest, 3 * dim)
    return values[:, :dim], offsets


def _from_padded(dense: Tensor) -> Workload:
    return call(ops.dense_to_jagged, dense, [_offsets(len(dense), dense.shape[1] // 2)])


def _add_padded() -> Workload:
    values, offsets = jagged(128, 100, 64)
    dense = torch.randn(128, 201, 64)[:, 1:]
    return call(ops.jagged_dense_elementwise_add_jagged_output, values, [offsets], dense)


def _select(values: Tensor, offsets: Tensor, count: int) -> tuple[Tensor, Tensor, Tensor]:
    return values, offsets.diff(), torch.randint(len(offsets) - 1, (count,))


def _bucketize_tiny() -> Workload:
    lengths, values = keyed_jagged(2000, 2, 1)
    blocks = torch.randint(125_000, 200_000, (2000,))
    return call(
        ops.block_bucketize_sparse_features, lengths.flatten(), values, False, False, blocks, 8
    )


def _hash(count: int) -> Workload:
    identities = torch.randint(2**40, (100_000, 1))
    identities[torch.rand(100_000) < 0.5] = -1
    ids = torch.randint(2**40, (count,))
    return call(lambda: ops.zero_collision_hash(ids, identities, 128, True, -1, True)[0])


def _narrow_product(op: Callable[..., object], other: Callable[[Tensor], Tensor]) -> Workload:
    values, offsets = jagged(4096, 20, 1)
    first = (offsets, other(values)) if op is ops.jagged_dense_bmm else (other(values), offsets)
    return call(op, values, *first, 20)


def _small_permute() -> Workload:
    starts, order = torch.arange(9) * 16, torch.randperm(8)
    arguments = starts, order, starts, order.argsort()
    return with_backward(ops.permute_pooled_embs_auto_grad, torch.randn(8, 128), *arguments)


def _small(op: Callable[..., Any], rest: Callable[[Tensor], tuple[object, ...]]) -> Workload:
    values, offsets = jagged(8, 10, 16)
    return with_backward(op, values, *rest(offsets))


WORKLOADS: dict[str, Callable[[], Workload]] = {
    "strided_dense_to_jagged": lambda: _from_padded(torch.randn(128, 201, 64)[:, :-1]),
    "strided_heads_to_jagged": lambda: _from_padded(torch.randn(128, 64, 200).mT),
    "strided_add_padded": _add_padded,
    "strided_to_padded": lambda: call(ops.jagged_2d_to_dense, *_columns(128, 200, 64), 200),
    "strided_jagged_select": lambda: call(
        ops.jagged_index_select, *_select(*_columns(1024, 50, 64), 128)
    ),
    "strided_softmax": lambda: call(ops.jagged_softmax, *_columns(256, 100, 64), 100),
    "strided_pack": lambda: call(ops.pack_segments, *_select(*_columns(512, 100, 64), 0)[:2], 100),
    "pack_segments": lambda: call(ops.pack_segments, *_select(*jagged(4096, 8, 4), 0)[:2], 8),
    "narrow_softmax": lambda: call(ops.jagged_softmax, *jagged(4096, 20, 1), 20),
    "narrow_dense_bmm": lambda: _narrow_product(
        ops.jagged_dense_bmm, lambda _: torch.randn(4096, 1, 1)
    ),
    "narrow_jagged_bmm": lambda: _narrow_product(ops.jagged_jagged_bmm, torch.randn_like),
    "bucketize_tiny_features": _bucketize_tiny,
    "hash_100_ids": lambda: _hash(100),
    "hash_1000_ids": lambda: _hash(1000),
    "bottom_k": lambda: call(
        ops.bottom_k_per_row, torch.randint(9999, (26, 128, 60)), torch.tensor([0, 20]), True
    ),
    "grouped_linear_small": lambda: call(
        ops.permute102_baddbmm_permute102, *map(torch.randn, [(4, 16), (8, 4, 16), (4, 16, 16)])
    ),
    "grouped_linear": lambda: call(
        ops.permute102_baddbmm_permute102,
        *map(torch.randn, [(20, 64), (512, 20, 64), (20, 64, 64)]),
        multiply_adds=512 * 20 * 64 * 64,
    ),
    "index_select_small": lambda: call(
        ops.index_select_dim0, torch.randn(100, 16), torch.randint(100, (32,))
    ),
    "index_select": lambda: call(
        ops.index_select_dim0,
        torch.randn(100_000, 64),
        torch.randint(100_000, (20_000,)),
        selects=True,
    ),
    "index_select_wide": lambda: call(
        ops.index_select_dim0, torch.randn(2048, 2048), torch.randint(2048, (2048,)), selects=True
    ),
    # PyTorch's own cheapest operator: what a call and its backward pass cost at the least.
    "backward_floor": lambda: with_backward(torch.neg, torch.randn(40, 16)),
    "backward_to_padded": lambda: _small(ops.jagged_to_padded_dense, lambda o: ([o], [10], 0.0)),
    "backward_to_jagged": lambda: with_backward(
        ops.dense_to_jagged, torch.randn(8, 10, 16), [_offsets(8, 10)]
    ),
    "backward_softmax": lambda: _small(ops.jagged_softmax, lambda o: (o, 10)),
    "backward_bmm": lambda: _small(ops.jagged_dense_bmm, lambda o: (o, torch.randn(8, 16, 16), 10)),
    "backward_jagged_select": lambda: with_backward(
        ops.jagged_index_select, *_select(*jagged(8, 10, 16), 8)
    ),
    "backward_index_select": lambda: with_backward(
        ops.index_select_dim0, torch.randn(100, 16), torch.randint(100, (32,))
    ),
    "backward_permute_pooled": _small_permute,
}
