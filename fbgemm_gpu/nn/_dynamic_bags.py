"""Takes the arguments of `torch.nn.Embedding` and `EmbeddingBag`. TorchScript can compile it."""

import torch
from torch import Tensor

from fbgemm_gpu._core.errors import ensure

_POOLING = {"sum": 0, "mean": 1}


def pooling_named(mode: str) -> int:
    ensure(mode in _POOLING, f"mode must be 'sum' or 'mean', not {mode!r}")
    return _POOLING[mode]


def flat_ids(ids: Tensor, device: torch.device) -> Tensor:
    if ids.dtype not in [torch.int64, torch.int32]:
        raise ValueError(f"ids must be torch.int64 or torch.int32, not {ids.dtype}")
    return (ids if ids.dim() == 1 else ids.reshape(-1)).to(device)


def one_bag(ids: Tensor) -> Tensor:
    """The offsets of an unpooled lookup."""
    return torch.arange(2, device=ids.device) * ids.size(0)


def bags_of(
    ids: Tensor,
    offsets: Tensor | None,
    factors: Tensor | None,
    include_last_offset: bool,
    device: torch.device,
) -> tuple[Tensor, Tensor, Tensor | None]:
    """Flat ids, the offsets with their end, and flat sample weights, on the device."""
    flat = flat_ids(ids, device)
    if factors is not None:
        if factors.shape != ids.shape or not factors.is_floating_point():
            raise ValueError(
                f"per_sample_weights must be floats of the ids' shape {list(ids.shape)}, but has "
                f"shape {list(factors.shape)}"
            )
        factors = factors.reshape(-1).to(device)
    if offsets is None:
        if ids.dim() != 2:
            raise ValueError(f"without offsets the ids must be 2-D, not {list(ids.shape)}")
        return flat, torch.arange(ids.size(0) + 1, device=flat.device) * ids.size(1), factors
    if ids.dim() != 1 or offsets.dim() != 1 or offsets.dtype not in [torch.int64, torch.int32]:
        raise ValueError("with offsets, they and the ids must be 1-D integers")
    if not include_last_offset:
        offsets = torch.cat([offsets.to(device).long(), flat.new_full([1], flat.size(0))])
    return flat, offsets.to(device), factors
