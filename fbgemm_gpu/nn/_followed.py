"""Follows which rows change in tables that are ordinary parameters, and reads them."""

from collections.abc import Callable
from functools import cache, partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.optim.optimizer import (
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)

from fbgemm_gpu._core.errors import ensure
from fbgemm_gpu._core.locks import ForkSafeLock
from fbgemm_gpu._core.tables import state_of
from fbgemm_gpu._storage.changes import Changes
from fbgemm_gpu._storage.keyed import stacked_spans
from fbgemm_gpu._storage.stores import Ids, Mask
from fbgemm_gpu.nn._collection import EmbeddingBagCollection
from fbgemm_gpu.nn._parameters import followers

KINDS = nn.Embedding, nn.EmbeddingBag, EmbeddingBagCollection


def _moves_only_rows(optimizer: Any, group: dict[str, Any]) -> bool:
    """Whether a sparse gradient names all the rows that a step changes."""
    if optimizer._optimizer_step_pre_hooks or optimizer._optimizer_step_post_hooks:
        return False
    kind = type(optimizer)
    if kind is torch.optim.SGD:
        return not group["momentum"]
    is_ours = kind.__module__ == "fbgemm_gpu.optim"
    return is_ours or kind in (torch.optim.Adagrad, torch.optim.SparseAdam)


@torch._disable_dynamo
def _tell(method: str, optimizer: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
    for follower in followers:
        getattr(follower, method)(optimizer, any((*args[1:], *kwargs.values())))


@cache
def _watch_optimizers() -> None:
    register_optimizer_step_pre_hook(partial(_tell, "before_step"))
    register_optimizer_step_post_hook(partial(_tell, "after_step"))


class ParameterTables:
    """A change that does not name its rows, such as a load, counts as changing all of them."""

    def __init__(self, module: Any) -> None:
        is_one = not isinstance(module, EmbeddingBagCollection)
        self._holders = [module] if is_one else list(module.stacks.values())
        weights = [holder.weight for holder in self._holders]
        ensure(
            all(type(own) is nn.Parameter and not own.is_meta for own in weights),
            "deltas are made from plain parameters that have values",
        )
        stacks = [{"": len(weights[0])}] if is_one else module._stacked.values()
        tables = [(name, at, rows) for at, own in enumerate(stacks) for name, rows in own.items()]
        names, holders, heights = map(list, zip(*tables, strict=True))
        spans = stacked_spans(heights, [weights[at].shape[1] for at in holders], [0] * len(names))
        self._firsts = [spans[holders.index(at)].first for at in range(len(weights))]
        self._count, self._shapes = spans[-1].last + 1, [own.shape for own in weights]
        by_name = sorted(zip(names, holders, spans, strict=True))
        _, self._holder_of, self.spans = zip(*by_name, strict=True)
        self.lock, self.changes = ForkSafeLock(), Changes(lambda: self._count)
        self._seen: list[object] = [None] * len(weights)
        self._before: list[object] = list(self._seen)
        _watch_optimizers()
        followers.add(self)

    def moved(self, weight: Tensor, before: object, rows: Callable[[], Tensor]) -> None:
        """Only those rows have changed since the weight's state was `before`."""
        for at, holder in enumerate(self._holders):
            if holder.weight is weight:
                with self.lock:
                    self.changes.note(rows().cpu().long() + self._firsts[at])
                    if self._seen[at] == before:
                        self._seen[at] = state_of(weight)

    def before_step(self, optimizer: Any, has_closure: bool) -> None:
        self._before = [state_of(holder.weight) for holder in self._holders]

    def after_step(self, optimizer: Any, has_closure: bool) -> None:
        for holder, before in zip(self._holders, self._before, strict=True):
            weight, gradient = holder.weight, holder.weight.grad
            for group in optimizer.param_groups if gradient is not None else ():
                if not any(own is weight for own in group["params"]):
                    continue
                if gradient.is_sparse and not has_closure and _moves_only_rows(optimizer, group):
                    self.moved(weight, before, partial(torch.select, gradient._indices(), 0, 0))
                else:  # it may have written through `.data`, which leaves no trace
                    with self.lock:
                        self.changes.note(None)

    def catch_up(self) -> None:
        weights = [holder.weight for holder in self._holders]
        ensure(
            [own.shape for own in weights] == self._shapes,
            "the tables have changed their shapes: make a new DeltaStream",
        )
        if self._seen != (states := list(map(state_of, weights))):
            self.changes.note(None)
            self._seen = states

    def all_ids(self) -> Ids:
        return np.arange(self._count)

    def weights(self, table: int, ids: Ids) -> tuple[Tensor, Mask]:
        at = self._holder_of[table]
        rows = self._holders[at].weight.detach()
        numbers = torch.from_numpy(ids - self._firsts[at]).to(rows.device)
        return rows[numbers].cpu(), np.ones(len(ids), bool)
