"""Chooses a device."""

from typing import TypeVar

import torch

_Movable = TypeVar("_Movable", bound=torch.Tensor | torch.nn.Module)


def get_device() -> torch.device:
    """The current GPU, or the CPU if there is none."""
    if torch.cuda.is_available():
        return torch.device("cuda", torch.cuda.current_device())
    return torch.device("cpu")


def to_device(t: _Movable, use_cpu: bool) -> _Movable:
    """Moves a tensor or module to the CPU, or else to :func:`get_device`."""
    return t.to("cpu" if use_cpu else get_device())  # type: ignore[return-value]
