"""Copies of an optimizer's CPU tensors, which CUDA graphs read anew at every replay.

Only a captured update makes one. Until then the functions here do nothing.
"""

from collections.abc import Callable, Hashable

import torch
from torch import Tensor

from fbgemm_gpu.kernels._memory import is_capturing, keep_for_graphs, shared, upload


class Mirror:
    """`view` has `values()` for the kernels, and `host` is the same memory."""

    def __init__(self, values: Callable[[], Tensor], device: torch.device) -> None:
        self._values, self.known = values, values().clone()
        self.host, self.view = shared(self.known, device)
        keep_for_graphs(self)

    def refresh(self) -> None:
        """The change goes through the stream, so replays that are under way do not see it."""
        values, device = self._values().clone(), self.view.device
        if not torch.equal(values, self.known):
            if is_capturing(device):
                raise RuntimeError(
                    "an optimizer's numbers cannot change while a CUDA graph is captured: set "
                    "them before it, or between its replays"
                )
            torch.mul(upload(values, device, values.dtype), 1, out=self.view)
            self.known = values


def mirrors_of(tensor: Tensor) -> dict[Hashable, Mirror]:
    is_real = type(tensor) is Tensor and not torch.compiler.is_compiling()
    return getattr(tensor.untyped_storage(), "_mirrors", {}) if is_real else {}


def mirror(
    tensor: Tensor, key: Hashable, values: Callable[[], Tensor], device: torch.device
) -> Mirror:
    """One that `refresh(tensor)` keeps equal to `values()`."""
    own = tensor.untyped_storage()._mirrors = mirrors_of(tensor)  # type: ignore[attr-defined]
    if key not in own:
        own[key] = Mirror(values, device)
    own[key].refresh()
    return own[key]


def refresh(tensor: Tensor) -> None:
    """To be called when a learning rate, its settings, or the state of rounding have changed."""
    for own in mirrors_of(tensor).values():
        own.refresh()


def settle(rounding: Tensor) -> None:
    """Waits for the replays, which advance the count of rounding in its mirror, and takes that."""
    for own in mirrors_of(rounding).values():
        own.refresh()
        if not is_capturing(own.view.device):
            if own.view.is_cuda:
                torch.cuda.synchronize(own.view.device)
            own.known = rounding.copy_(own.host).clone()
