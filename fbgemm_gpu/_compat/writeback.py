"""Write-back mode: of a feature's lookups of one row, only the first passes its gradient on."""

from collections.abc import Sequence

import torch
from torch import Tensor

from fbgemm_gpu._core.accumulation import repaired_offsets
from fbgemm_gpu._core.errors import ensure
from fbgemm_gpu._core.rows import Batch
from fbgemm_gpu.ops._segments import check_offsets, segment_ids
from fbgemm_gpu.ops.tbe._plan import UNPOOLED

Gradient = Tensor | Sequence[Tensor]


def _first_lookups(
    indices: Tensor, offsets: Tensor, feature_of_bag: Tensor
) -> tuple[Tensor, Tensor]:
    """The position and the bag of each feature's first lookup of each row, by feature and row."""
    bags = segment_ids(offsets.diff())
    features, rows = feature_of_bag[bags], indices[int(offsets[0]) : int(offsets[-1])]
    order = rows.argsort(stable=True)
    order = order[features[order].argsort(stable=True)]
    is_first = torch.ones_like(order, dtype=torch.bool)
    is_first[1:] = (rows[order].diff() != 0) | (features[order].diff() != 0)
    return order[is_first] + offsets[0], bags[order[is_first]]


def _even_features(offsets: Tensor, features: int) -> Tensor:
    bags = len(offsets) - 1
    ensure(bags % features == 0, f"offsets has {bags} bags, which {features} features cannot share")
    return torch.arange(features, device=offsets.device).repeat_interleave(bags // features)


def _only_rows(tensor: Tensor, rows: Tensor) -> Tensor:
    return torch.zeros_like(tensor).index_copy_(0, rows.long(), tensor[rows])


def only_first_gradients(
    heights: list[int], first_only: bool, batch: Batch, gradient: Tensor
) -> tuple[Batch, Tensor]:
    """The same backward pass with the later lookups masked. `heights` are the features' rows.

    With `first_only`, the first feature alone says which samples count, for all features.
    """
    offsets, is_pooled = repaired_offsets(batch), batch.pooling != UNPOOLED
    if batch.blocks is None:
        features = _even_features(offsets, len(heights))
    else:
        ensure(not first_only, "writeback_first_feature_only needs one batch size for all features")
        features = batch.blocks[:, 0].repeat_interleave(batch.blocks[:, 1]).to(offsets.device)
    # Indices that were repaired all read row 0.
    rows, used = batch.indices.long().clone(), slice(int(offsets[0]), int(offsets[-1]))
    limits = rows.new_tensor(heights)[features[segment_ids(offsets.diff())]]
    rows[used].masked_fill_((rows[used] < 0) | (rows[used] >= limits), 0)
    positions, bags = _first_lookups(rows, offsets, features)
    if first_only:
        kept = features[bags] == 0
        return batch, writeback_apply_mask(gradient, bags[kept] if is_pooled else positions[kept])
    if not is_pooled:
        return batch, _only_rows(gradient, positions)
    factors = batch.per_sample_weights
    factors = torch.ones_like(rows, dtype=torch.float32) if factors is None else factors.detach()
    return batch._replace(per_sample_weights=_only_rows(factors, positions)), gradient


def _checked_first_lookups(
    indices: Tensor, offsets: Tensor, features: int
) -> tuple[Tensor, Tensor]:
    if not indices.numel():
        return indices.long().flatten(), indices.long().flatten()
    check_offsets(offsets, "offsets", indices.numel(), "indices")
    return _first_lookups(indices, offsets.long(), _even_features(offsets, features))


def compute_writeback_indices(
    indices: Tensor, offsets: Tensor, feature_table_map: list[int]
) -> Tensor:
    """The bag of each feature's first lookup of each row."""
    return _checked_first_lookups(indices, offsets, len(feature_table_map))[1]


def compute_writeback_indices_nobag(
    indices: Tensor, offsets: Tensor, feature_table_map: list[int]
) -> Tensor:
    """The position of each feature's first lookup of each row."""
    return _checked_first_lookups(indices, offsets, len(feature_table_map))[0]


def compute_writeback_indices_first_feature_only(
    indices: Tensor, offsets: Tensor, feature_table_map: list[int]
) -> Tensor:
    """The bag of the first feature's first lookup of each row."""
    bags = compute_writeback_indices(indices, offsets, feature_table_map)
    return bags[bags < (len(offsets) - 1) // len(feature_table_map)]


def compute_writeback_indices_dispatch(
    indices: Tensor,
    offsets: Tensor,
    feature_table_map: list[int],
    writeback_first_feature_only: bool = False,
    nobag: bool = False,
) -> Tensor:
    """The one of the three functions above that the flags choose."""
    if writeback_first_feature_only:
        return compute_writeback_indices_first_feature_only(indices, offsets, feature_table_map)
    compute = compute_writeback_indices_nobag if nobag else compute_writeback_indices
    return compute(indices, offsets, feature_table_map)


def _tensor_of(grad: Gradient) -> Tensor:
    return grad if isinstance(grad, Tensor) else grad[0]


def writeback_apply_mask(grad: Gradient, keep_indices: Tensor) -> Tensor:
    """A copy of the gradient, or of the first in a hook's tuple, with all other rows zeroed.

    With no rows to keep, nothing was looked up, and the gradient passes as it is.
    """
    gradient = _tensor_of(grad)
    return _only_rows(gradient, keep_indices) if keep_indices.numel() else gradient


def writeback_gradient(
    grad: Gradient,
    indices: Tensor,
    offsets: Tensor,
    feature_table_map: list[int],
    writeback_first_feature_only: bool = False,
    nobag: bool = False,
    precomputed_indices: Tensor | None = None,
) -> tuple[Tensor]:
    """The masked gradient, as a backward pre-hook returns it.

    It has a row for each bag or index, or is [B, F·D] from features of one dimension.
    """
    kept, gradient, features = precomputed_indices, _tensor_of(grad), len(feature_table_map)
    if kept is None:
        flags = writeback_first_feature_only, nobag
        kept = compute_writeback_indices_dispatch(indices, offsets, feature_table_map, *flags)
    samples = len(gradient)
    if nobag or writeback_first_feature_only or samples * features != len(offsets) - 1:
        return (writeback_apply_mask(gradient, kept),)
    by_bag = gradient.unflatten(1, (features, -1)).transpose(0, 1).flatten(0, 1)
    return (
        writeback_apply_mask(by_bag, kept)
        .unflatten(0, (features, samples))
        .transpose(0, 1)
        .flatten(1),
    )


def writeback_update_gradient(
    indices: Tensor,
    offsets: Tensor,
    grad: Gradient,
    feature_table_map: list[int],
    original_index: Tensor | None = None,
) -> Tensor:
    return writeback_gradient(
        grad, indices, offsets, feature_table_map, False, False, original_index
    )[0]


def writeback_update_gradient_first_feature_only(
    indices: Tensor,
    offsets: Tensor,
    grad: Gradient,
    feature_table_map: list[int],
    first_indices: Tensor | None = None,
) -> Tensor:
    return writeback_gradient(
        grad, indices, offsets, feature_table_map, True, False, first_indices
    )[0]


def writeback_update_gradient_nobag(
    indices: Tensor,
    offsets: Tensor,
    grad: Gradient,
    feature_table_map: list[int],
    first_indices: Tensor | None = None,
) -> Tensor:
    return writeback_gradient(
        grad, indices, offsets, feature_table_map, False, True, first_indices
    )[0]
