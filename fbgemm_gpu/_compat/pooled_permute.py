"""Modules that reorder the features of pooled embeddings."""

from itertools import accumulate

import torch
from torch import Tensor

from fbgemm_gpu._pickling import PickledModule, published_in


def _lists(embs_dims: list[int], permute: list[int], device: torch.device | None) -> list[Tensor]:
    """The offsets, the permutation, its inverse, and the offsets after permuting."""
    if min(embs_dims, default=0) < 0:
        raise ValueError(f"embs_dims {embs_dims} must not be negative")
    inverse = [0] * len(embs_dims)
    for place, feature in enumerate(permute):
        if not 0 <= feature < len(embs_dims):
            raise IndexError(f"permute[{place}] is {feature}, outside [0, {len(embs_dims)})")
        inverse[feature] = place
    offsets = list(accumulate(embs_dims, initial=0))
    permuted_offsets = list(accumulate((embs_dims[feature] for feature in permute), initial=0))
    return [
        torch.tensor(values, dtype=torch.int64, device=device)
        for values in (offsets, permute, inverse, permuted_offsets)
    ]


def _is_permutation(permute: list[int], features: int) -> bool:
    return sorted(permute) == list(range(features))


class PermutePooledEmbeddings:
    """Puts feature ``permute[i]`` in place i of every row, with autograd.

    Features may repeat or be left out. This is a plain callable, so it adds nothing to the
    ``state_dict`` of a module that holds it.

    >>> PermutePooledEmbeddings([1, 2], [1, 0])(torch.tensor([[1.0, 2.0, 3.0]]))
    tensor([[2., 3., 1.]])

    Args:
        embs_dims: The width of each feature.
        permute: The features of the result, in order.
        device: Where the inputs will be.
    """

    def __init__(
        self, embs_dims: list[int], permute: list[int], device: torch.device | None = None
    ) -> None:
        self._offset_dim_list, self._permute, self._inv_permute, self._inv_offset_dim_list = _lists(
            embs_dims, permute, device
        )
        self._each_once = _is_permutation(permute, len(embs_dims))

    def __call__(self, pooled_embs: Tensor) -> Tensor:
        """pooled_embs: [B, sum(embs_dims)]. Returns [B, the sum of the chosen widths]."""
        return _permute(
            pooled_embs,
            self._offset_dim_list,
            self._permute,
            self._inv_offset_dim_list,
            self._inv_permute,
            self._each_once,
        )


class PermutePooledEmbeddingsSplit(PickledModule):
    """`PermutePooledEmbeddings` as a module that can be scripted. Its four lists are buffers."""

    _offset_dim_list: Tensor
    _permute: Tensor
    _inv_permute: Tensor
    _inv_offset_dim_list: Tensor

    def __init__(
        self, embs_dims: list[int], permute: list[int], device: torch.device | None = None
    ) -> None:
        super().__init__()
        names = ("_offset_dim_list", "_permute", "_inv_permute", "_inv_offset_dim_list")
        for name, values in zip(names, _lists(embs_dims, permute, device), strict=True):
            self.register_buffer(name, values)
        self._each_once = _is_permutation(permute, len(embs_dims))

    def forward(self, pooled_embs: Tensor) -> Tensor:
        """pooled_embs: [B, sum(embs_dims)]. Returns [B, the sum of the chosen widths]."""
        return _permute(
            pooled_embs,
            self._offset_dim_list,
            self._permute,
            self._inv_offset_dim_list,
            self._inv_permute,
            self._each_once,
        )


def _permute(
    pooled: Tensor,
    offsets: Tensor,
    permute: Tensor,
    inv_offsets: Tensor,
    inv_permute: Tensor,
    each_once: bool,
) -> Tensor:
    # The lists stay behind when a model that holds the plain callable moves to another device.
    offsets, permute = offsets.to(pooled.device), permute.to(pooled.device)
    inv_offsets, inv_permute = inv_offsets.to(pooled.device), inv_permute.to(pooled.device)
    if each_once:  # only then does a compiler know the result's shape
        return torch.ops.fbgemm.permute_pooled_embs_auto_grad(
            pooled, offsets, permute, inv_offsets, inv_permute
        )
    return torch.ops.fbgemm.permute_duplicate_pooled_embs_auto_grad(
        pooled, offsets, permute, inv_offsets, inv_permute
    )


published_in("fbgemm_gpu.permute_pooled_embedding_modules", PermutePooledEmbeddings)
published_in("fbgemm_gpu.permute_pooled_embedding_modules_split", PermutePooledEmbeddingsSplit)
