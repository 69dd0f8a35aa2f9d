"""Joins several backward passes into one batch, so that they make one exact update."""

import io
from collections.abc import Callable
from itertools import accumulate
from typing import NamedTuple

import torch
from torch import Tensor

from fbgemm_gpu._core.locks import ForkSafeLock
from fbgemm_gpu._core.rows import Batch
from fbgemm_gpu.ops.tbe._bounds import IGNORE, WARNING, Reporter
from fbgemm_gpu.ops.tbe._plan import UNPOOLED

Update = Callable[[Batch, Tensor], None]


class Passes(NamedTuple):
    """Copies of one or more passes, with blocks, and with only the indices that are in a bag."""

    number: int
    indices: Tensor
    offsets: Tensor
    factors: Tensor | None
    blocks: Tensor
    gradient: Tensor


def repaired_offsets(batch: Batch) -> Tensor:
    """The offsets as the lookup took them, in int64."""
    offsets = batch.offsets.to(torch.int64, copy=True)
    if Reporter(batch.bounds).mode in (WARNING, IGNORE):
        any_height, unused = offsets.new_tensor([2**63 - 1]), offsets.new_zeros(1)
        check = torch.ops.fbgemm.bounds_check_indices
        check(any_height, batch.indices.clone(), offsets, IGNORE, unused)
    return offsets


def _kept(batch: Batch, gradient: Tensor, dims: list[int]) -> Passes:
    offsets, blocks, factors = repaired_offsets(batch), batch.blocks, batch.per_sample_weights
    used = slice(int(offsets[0]), int(offsets[-1]))
    if blocks is None:
        *starts, width = accumulate(dims, initial=0)
        bags = (len(offsets) - 1) // len(dims)
        blocks = torch.tensor([(i, bags, at, width) for i, at in enumerate(starts)], device="cpu")
    if factors is not None:
        factors = factors.detach()[used].to(torch.float32, copy=True)
    gradient = gradient.detach()[used] if batch.pooling == UNPOOLED else gradient.detach().flatten()
    indices = batch.indices[used].to(torch.int64, copy=True)
    return Passes(1, indices, offsets - used.start, factors, blocks, gradient.clone())


def _joined(passes: tuple[Passes, ...]) -> Passes:
    offsets, blocks, indices, elements = [passes[0].offsets[:1]], [], 0, 0
    for own in passes:
        offsets.append(own.offsets[1:] + indices)
        blocks.append(own.blocks + own.blocks.new_tensor([0, 0, elements, 0]))
        indices, elements = indices + len(own.indices), elements + own.gradient.numel()
    factors = None
    if any(own.factors is not None for own in passes):
        ones = [torch.ones_like(own.indices, dtype=torch.float32) for own in passes]
        pairs = zip(passes, ones, strict=True)
        factors = torch.cat([one if own.factors is None else own.factors for own, one in pairs])
    return Passes(
        sum(own.number for own in passes),
        *(torch.cat([own.indices for own in passes]), torch.cat(offsets), factors),
        *(torch.cat(blocks), torch.cat([own.gradient for own in passes])),
    )


class Accumulator:
    """Makes an update of each `steps` passes.

    The passes are stamped with `count_updates()`, so the call that applies them also drops them.
    """

    def __init__(self, steps: int, count_updates: Callable[[], int]) -> None:
        self.steps, self._count_updates, self._lock = steps, count_updates, ForkSafeLock()
        self.pending = ()

    @property
    def pending(self) -> tuple[Passes, ...]:
        stamp, passes = self._pending
        return passes if stamp == self._count_updates() else ()

    @pending.setter
    def pending(self, passes: tuple[Passes, ...]) -> None:
        self._pending = self._count_updates(), passes

    def add(self, batch: Batch, gradient: Tensor, dims: list[int], update: Update) -> None:
        with self._lock:
            passes = (*self.pending, _kept(batch, gradient, dims))
            if sum(own.number for own in passes) < self.steps:
                self.pending = passes
            else:
                self._apply(passes, batch, update)

    def apply(self, model: Batch, update: Update) -> None:
        """Makes the update now, if there are passes. `model` gives the modes and the device."""
        with self._lock:
            if passes := self.pending:
                self._apply(passes, model, update)

    def _apply(self, passes: tuple[Passes, ...], model: Batch, update: Update) -> None:
        # The module may have moved since a pass was kept.
        device = model.indices.device
        moved = (
            Passes(
                n,
                i.to(device),
                o.to(device),
                f if f is None else f.to(device),
                b.cpu(),
                g.to(device),
            )
            for n, i, o, f, b, g in passes
        )
        _, indices, offsets, factors, blocks, gradient = _joined(tuple(moved))
        update(Batch(indices, offsets, factors, *model[3:5], blocks, *model[6:]), gradient)
        self.pending = ()


def packed(passes: tuple[Passes, ...]) -> Tensor:
    """As bytes, for a state dict."""
    if not passes:
        return torch.empty(0, dtype=torch.uint8, device="cpu")
    torch.save([tuple(own) for own in passes], file := io.BytesIO())
    return torch.frombuffer(file.getbuffer(), dtype=torch.uint8).clone()


def unpacked(data: Tensor) -> tuple[Passes, ...]:
    if not data.numel():
        return ()
    file = io.BytesIO(data.cpu().numpy().tobytes())
    return tuple(map(Passes._make, torch.load(file, map_location="cpu", weights_only=True)))
