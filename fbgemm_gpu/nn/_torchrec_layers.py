"""Fused `forward` methods for TorchRec's layers. Each returns None for a call that it leaves."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import linear

from fbgemm_gpu.nn._substitution import ops, product_dtype, skipping_linear, suit_kernels


def _pooled_features(self: Any, features: Any) -> Tensor:
    pooled, names = self.embedding_bag_collection(features), self.sparse_feature_names
    # Where they lie in order already, cutting them apart and joining them is a copy each way.
    if pooled.keys() == names:
        return pooled.values().reshape(-1, self.F, self.D)
    by_name = pooled.to_dict()
    return torch.cat([by_name[name] for name in names], 1).reshape(-1, self.F, self.D)


def _dot_interaction(self: Any, dense_features: Tensor, sparse_features: Tensor) -> Tensor | None:
    dense, sparse = dense_features, sparse_features
    if self.F <= 0 or not suit_kernels(dense, sparse) or dense.dim() != 2 or dense.shape[1] == 0:
        return None
    if sparse.shape != (dense.shape[0], self.F, dense.shape[1]):
        return None
    dtype = torch.promote_types(dense.dtype, product_dtype(dense, sparse))
    pairs = torch.add(self.triu_indices[1], self.triu_indices[0], alpha=self.F + 1)
    return ops._dot_interaction.default(dense, sparse, pairs, dtype)


def _crossed(first: Tensor, layers: list[tuple[list[Tensor], Tensor]]) -> Tensor | None:
    """Each layer is its weights, in the order in which they apply, and its bias."""
    if first.dim() != 2 or not suit_kernels(first, *(bias for _, bias in layers)):
        return None
    latest = first
    for weights, bias in layers:
        mixed = latest
        for weight in weights:
            mixed = linear(mixed, weight)
        latest = ops._cross.default(first, mixed, bias.flatten(), latest)
    return latest


def _full_cross(self: Any, input: Tensor) -> Tensor | None:
    return _crossed(input, [([self.kernels[i]], self.bias[i]) for i in range(self._num_layers)])


def _low_rank_cross(self: Any, input: Tensor) -> Tensor | None:
    layers = range(self._num_layers)
    return _crossed(input, [([self.V_kernels[i], self.W_kernels[i]], self.bias[i]) for i in layers])


def _perceptron(self: Any, input: Tensor) -> Tensor | None:
    layer = self._linear
    if self._activation_fn is not torch.relu or type(layer) is not torch.nn.Linear:
        return None
    # Whoever watches or replaces the layer's own call must get it.
    is_watched = "forward" in vars(layer) or any(
        getattr(layer, f"_{kind}_hooks")
        or getattr(torch.nn.modules.module, f"_global_{kind}_hooks")
        for kind in ("forward", "forward_pre", "backward", "backward_pre")
    )
    is_free = torch.is_grad_enabled() and not is_watched
    return skipping_linear(input, layer.weight, layer.bias, True) if is_free else None


FORWARDS: dict[str, Callable[..., Tensor | None]] = {
    "torchrec.models.dlrm.SparseArch.forward": _pooled_features,
    "torchrec.models.dlrm.InteractionArch.forward": _dot_interaction,
    "torchrec.modules.mlp.Perceptron.forward": _perceptron,
    "torchrec.modules.crossnet.CrossNet.forward": _full_cross,
    "torchrec.modules.crossnet.LowRankCrossNet.forward": _low_rank_cross,
}
