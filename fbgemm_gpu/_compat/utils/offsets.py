"""Makes the flat indices, offsets and masks that lookups and jagged operators take."""

from collections.abc import Callable

import torch
from torch import Tensor

from fbgemm_gpu._compat.utils.devices import to_device


def get_table_batched_offsets_from_dense(
    merged_indices: Tensor, L: int | None = None, total_B: int | None = None, use_cpu: bool = False
) -> tuple[Tensor, Tensor]:
    """Flattens [T, B, L] indices, or ``total_B`` bags of ``L`` in any shape.

    Returns the indices, and int64 offsets [T·B + 1].
    """
    if L is None and total_B is None and merged_indices.dim() == 3:
        tables, batch, L = merged_indices.shape
        total_B = tables * batch
    if L is None or total_B is None or total_B * L != merged_indices.numel():
        raise ValueError(
            f"merged_indices has shape {list(merged_indices.shape)}, but must be [T, B, L], "
            f"or hold total_B={total_B} bags of L={L}"
        )
    offsets = torch.arange(total_B + 1) * L
    return to_device(merged_indices.contiguous().view(-1), use_cpu), to_device(offsets, use_cpu)


def get_offsets_from_dense(indices: Tensor) -> tuple[Tensor, Tensor]:
    """Flattens [B, L] indices. Returns them, and the [B] offsets that `nn.EmbeddingBag` takes."""
    bags, length = indices.shape
    return indices.contiguous().view(-1), torch.arange(bags) * length


def get_source_mask(
    num_sources: Tensor, num_targets: Tensor, output_size: int | None = None
) -> Tensor:
    """``torch.ops.fbgemm.get_source_mask``. Without `output_size` it waits for the device."""
    size = int((num_sources + num_targets).sum()) if output_size is None else output_size
    return torch.ops.fbgemm.get_source_mask(num_sources, num_targets, size)


def repeat_arange(lengths: Tensor) -> Tensor:
    """``torch.ops.fbgemm.repeat_arange``."""
    return torch.ops.fbgemm.repeat_arange(lengths)


def b_indices(
    b: Callable[..., Tensor],
    x: Tensor,
    per_sample_weights: Tensor | None = None,
    use_cpu: bool = False,
    do_pooling: bool = True,
) -> Tensor:
    """Looks up [B, L] indices in ``b``: an ``EmbeddingBag``, or if not pooling an ``Embedding``."""
    indices, offsets = get_table_batched_offsets_from_dense(x.unsqueeze(0), use_cpu=use_cpu)
    if not do_pooling:
        return b(indices)
    return b(indices, offsets[:-1], per_sample_weights=per_sample_weights)
