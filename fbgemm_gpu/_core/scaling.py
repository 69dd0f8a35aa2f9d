"""Tells the steps of a backward pass that its loss was scaled, and by whom."""

import weakref
from collections.abc import Callable
from typing import Protocol

import torch
from torch import Tensor


class Scaler(Protocol):
    def _unscaled(self, gradient: Tensor) -> Tensor:
        """An FP32 copy. The scaler notes whether it is finite."""

    def _rescaled(self, gradient: Tensor) -> Tensor: ...

    def _postpone(self, update: Callable[[], None]) -> None:
        """Keeps an update until it knows that no gradient of the step has overflowed."""


class _Pass:
    """Autograd keeps this for as long as the pass lasts, also if the pass fails."""

    def __init__(self, scaler: Scaler) -> None:
        self.scaler: Scaler | None = scaler

    def __call__(self) -> None:
        self.scaler = None


# Compiled steps read this, and leave the backward pass to Python while there are any.
scalers = 0
_pass: Callable[[], _Pass | None] = lambda: None  # noqa: E731


def _count(change: int) -> None:
    global scalers
    scalers += change


def register(scaler: Scaler) -> None:
    _count(1)
    weakref.finalize(scaler, _count, -1)


def begin_pass(scaler: Scaler) -> None:
    """For a hook on the scaled loss."""
    global _pass
    torch.autograd.Variable._execution_engine.queue_callback(mark := _Pass(scaler))
    _pass = weakref.ref(mark)


def current() -> Scaler | None:
    """The scaler of the backward pass that is running."""
    mark = _pass()
    return None if mark is None else mark.scaler
