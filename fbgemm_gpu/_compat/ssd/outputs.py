"""Puts what tables on the host have looked up into a `vbe_output` on another device."""

from typing import Any

import torch
from torch import Tensor


class _Scatter(torch.autograd.Function):
    """Other modules fill the rest of `output`, before or after, and get the same gradient."""

    @staticmethod
    def forward(ctx: Any, packed: Tensor, output: Tensor, places: Tensor) -> Tensor:
        ctx.save_for_backward(places)
        output.data.index_copy_(0, places, packed)
        return output

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        return gradient[ctx.saved_tensors[0]], gradient if ctx.needs_input_grad[1] else None, None


def scattered(packed: Tensor, output: Tensor, blocks: Any, features: int) -> Tensor:
    """`blocks` go by feature and then rank, and `packed` by rank and then feature."""
    _, bags, starts, dims = blocks.view(features, -1, 4).permute(2, 1, 0).flatten(1)
    size, device, lengths = packed.shape[0], output.device, bags * dims
    shifts, lengths = torch.stack([starts - lengths.cumsum(0) + lengths, lengths]).to(device)
    places = shifts.repeat_interleave(lengths, output_size=size) + torch.arange(size, device=device)
    return _Scatter.apply(packed.to(device), output, places)
