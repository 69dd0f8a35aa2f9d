"""Embedding tables of dimension 1, with a copy for each task."""

from itertools import accumulate

import torch
from torch import Tensor

from fbgemm_gpu._pickling import PickledModule, published_in


class BatchedUnaryEmbeddingBag(PickledModule):
    """Sum-pools one weight for each index, as the wide half of a multi-task model does.

    Args:
        num_tasks: N, the number of independent sets of weights.
        hash_sizes: the rows of each of T tables.
        long_index: stores the tables' offsets as int64. Inputs may be int32 or int64 regardless.

    >>> module = BatchedUnaryEmbeddingBag(num_tasks=3, hash_sizes=[10, 20])
    >>> module(torch.tensor([0, 2, 3]), torch.tensor([4, 9, 19])).shape
    torch.Size([3, 1, 2])
    """

    table_offsets_tensor: Tensor

    def __init__(self, num_tasks: int, hash_sizes: list[int], long_index: bool = False) -> None:
        super().__init__()
        if min(hash_sizes, default=0) <= 0:
            raise ValueError(f"hash_sizes must hold one or more positive sizes, not {hash_sizes}")
        self.num_tasks = num_tasks
        self.hash_sizes = list(hash_sizes)
        starts = [0, *accumulate(hash_sizes)]
        self.weight = torch.nn.Parameter(torch.empty(num_tasks, starts[-1], 1))
        dtype = torch.int64 if long_index or starts[-1] >= 2**31 else torch.int32
        self.register_buffer("table_offsets_tensor", torch.tensor(starts, dtype=dtype))
        self.init_parameters()

    def forward(self, offsets: Tensor, input: Tensor) -> Tensor:
        """Pools the bags that ``offsets`` ([T·B + 1]) cuts from ``input``. Returns [N, B, T]."""
        return torch.ops.fbgemm.batched_unary_embeddings(
            self.weight, self.table_offsets_tensor, offsets, input
        )

    @torch.jit.export
    def split_embedding_weights(self) -> list[Tensor]:
        """N·T views of shape [rows, 1], task by task."""
        views: list[Tensor] = []
        for task in self.weight.detach().unbind():
            views.extend(task.split(self.hash_sizes))
        return views

    @torch.jit.export
    def init_parameters(self) -> None:
        """Draws each table's weights uniformly within ±1/√rows."""
        for table in self.split_embedding_weights():
            bound = table.shape[0] ** -0.5
            table.uniform_(-bound, bound)


published_in("fbgemm_gpu.batched_unary_embeddings_ops", BatchedUnaryEmbeddingBag)
