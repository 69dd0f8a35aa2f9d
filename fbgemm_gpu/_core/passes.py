"""Puts updates off until the backward pass ends, so that all of it sees the same rows."""

from collections.abc import Callable, Hashable
from typing import Any

import torch

from fbgemm_gpu._weak import WeakValues

NO_PASS = -1


class _Pass(dict[Hashable, tuple[Callable[[list[Any]], None], list[Any]]]):
    """Autograd keeps this for as long as the pass lasts."""

    task: int

    def __call__(self) -> None:
        _passes.discard(self.task)
        for finish, items in self.values():
            finish(items)


_passes: WeakValues[_Pass] = WeakValues()


def _running() -> _Pass:
    if (own := _passes.get(task := torch._C._current_graph_task_id())) is None:
        own = _passes[task] = _Pass()
        own.task = task
        torch.autograd.Variable._execution_engine.queue_callback(own)
    return own


def may_be_recomputed() -> bool:
    """Whether a forward pass may be under activation checkpointing, of either kind."""
    if not torch._C._is_fwd_grad_enabled():  # as within an autograd function, unlike `no_grad`
        return not torch.is_inference_mode_enabled()
    return torch._C._autograd._top_saved_tensors_default_hooks(True) is not None


def enclosing() -> int:
    """The backward pass that recomputes this forward pass, and may differentiate it in another."""
    return NO_PASS if torch._C._current_graph_task_id() == NO_PASS else _running().task


def gather(task: int, key: Hashable, finish: Callable[[list[Any]], None], item: Any) -> None:
    """At the end of `task`, or else of this pass, `finish` gets all items of its key."""
    own = _passes.get(task)
    (_running() if own is None else own).setdefault(key, (finish, []))[1].append(item)
