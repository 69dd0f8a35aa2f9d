"""Two operators that exist only in the graphs that `optimize` works on. Neither writes anything."""

from typing import Any

import torch
from torch import Tensor

_library = torch.library.Library("fbgemm_deploy", "DEF")
_library.define(
    "features(Tensor values, Tensor? weights, Tensor lengths, int[] chosen, bool is_picked) "
    "-> (Tensor, Tensor, Tensor, Tensor)"
)
_library.define(
    "lookup(Tensor weights, Tensor layout, Tensor indices, Tensor offsets, "
    "Tensor? per_sample_weights, int pooling_mode, int bounds_check_mode, bool skip_pruned, "
    "int width, int output_dtype) -> Tensor"
)


def _features(values: Tensor, weights: Any, lengths: Tensor, chosen: list[int], _: bool) -> Any:
    """The values, weights, lengths and offsets of some of the features. lengths: [F, B].

    `is_picked` is false for the request as it came, in which the features may have any order.
    """
    order = torch.tensor(chosen, dtype=torch.int32)
    lengths, values, weights = torch.ops.fbgemm.permute_2D_sparse_data(
        order, lengths, values, weights
    )
    offsets = torch.ops.fbgemm.asynchronous_complete_cumsum(lengths.flatten())
    return values, torch.empty(0) if weights is None else weights, lengths.flatten(), offsets


def _feature_shapes(
    values: Tensor, weights: Any, lengths: Tensor, chosen: list[int], _: bool
) -> Any:
    is_all = sorted(chosen) == list(range(lengths.shape[0]))
    count = values.shape[0] if is_all else torch.library.get_ctx().new_dynamic_size()
    bags = len(chosen) * lengths.shape[1]
    weights = values.new_empty(0).float() if weights is None else weights.new_empty(count)
    return values.new_empty(count), weights, lengths.new_empty(bags), lengths.new_empty(bags + 1)


def _lookup(weights: Tensor, *others: Any) -> Tensor:
    repairs = weights.new_zeros(1, dtype=torch.int64)
    return torch.ops.fbgemm._tbe_lookup(weights, *others[:6], repairs, *others[6:])


_library.impl("features", _features, "CompositeExplicitAutograd")
_library.impl("lookup", _lookup, "CompositeExplicitAutograd")
torch.library.register_fake("fbgemm_deploy::features", _feature_shapes, lib=_library)
torch.library.register_fake("fbgemm_deploy::lookup", _lookup, lib=_library)
