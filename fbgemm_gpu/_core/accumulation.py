"""Joins several backward passes into one batch, so that they make one exact update."""

import torch
from torch import Tensor

from fbgemm_gpu._compat.options.embedding import BoundsCheckMode
from fbgemm_gpu._compat.trainable import Batch, ops


def repaired_offsets(indices: Tensor, offsets: Tensor, bounds_check_mode: int) -> Tensor:
    """The offsets as the lookup took them, in int64."""
    offsets = offsets.to(torch.int64, copy=True)
    if bounds_check_mode != BoundsCheckMode.NONE:
        any_height = offsets.new_tensor([torch.iinfo(torch.int64).max])
        unused = offsets.new_zeros(1)
        ops.bounds_check_indices(
            any_height, indices.clone(), offsets, BoundsCheckMode.IGNORE, unused
        )
    return offsets


def kept_pass(
    batch: Batch, gradient: Tensor, columns: list[int], is_pooled: bool, bounds_check_mode: int
) -> tuple[Batch, Tensor]:
    """A copy of one pass that has blocks, and only the indices that are in a bag."""
    offsets = repaired_offsets(batch.indices, batch.offsets, bounds_check_mode)
    used = slice(int(offsets[0]), int(offsets[-1]))
    blocks, factors = batch.blocks, batch.per_sample_weights
    if blocks is None:
        *starts, width = columns
        bags = (len(offsets) - 1) // len(starts)
        blocks = torch.tensor(
            [(i, bags, start, width) for i, start in enumerate(starts)], device="cpu"
        )
    if factors is not None:
        factors = factors.detach()[used].to(torch.float32, copy=True)
    kept = Batch(
        batch.indices[used].to(torch.int64, copy=True), offsets - used.start, factors, blocks
    )
    gradient = gradient.detach() if is_pooled else gradient.detach()[used]
    gradient = gradient.clone(memory_format=torch.contiguous_format)
    return kept, gradient.view(-1) if is_pooled else gradient


def joined(passes: list[tuple[Batch, Tensor]]) -> tuple[Batch, Tensor]:
    """One batch, and its gradient, from the results of `kept_pass`."""
    batches, gradients = zip(*passes, strict=True)
    offsets, blocks, indices, elements = [batches[0].offsets[:1]], [], 0, 0
    for batch, gradient in passes:
        assert batch.blocks is not None
        offsets.append(batch.offsets[1:] + indices)
        blocks.append(batch.blocks + batch.blocks.new_tensor([0, 0, elements, 0]))
        indices += len(batch.indices)
        elements += gradient.numel()
    factors = None
    if any(batch.per_sample_weights is not None for batch in batches):
        factors = torch.cat(
            [
                torch.ones_like(b.indices, dtype=torch.float32)
                if b.per_sample_weights is None
                else b.per_sample_weights
                for b in batches
            ]
        )
    all_indices = torch.cat([batch.indices for batch in batches])
    return Batch(all_indices, torch.cat(offsets), factors, torch.cat(blocks)), torch.cat(gradients)
