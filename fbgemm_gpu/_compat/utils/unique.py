"""Finds the distinct rows of a batch."""

import torch
from torch import Tensor


def get_unique_indices_v2(
    linear_indices: Tensor,
    max_indices: int,
    compute_count: bool = False,
    compute_inverse_indices: bool = False,
) -> tuple[Tensor, ...]:
    """The distinct indices and their number; then their counts and the sort order, if asked for."""
    unique, length, counts, order = torch.ops.fbgemm.get_unique_indices_with_inverse(
        linear_indices, max_indices, compute_count, compute_inverse_indices
    )
    return (unique, length, *[counts] * compute_count, *[order] * compute_inverse_indices)
