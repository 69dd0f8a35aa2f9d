"""Loss scaling for models whose tables are updated in the backward pass."""

from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.utils._pytree import tree_leaves

from fbgemm_gpu._core import scaling
from fbgemm_gpu._pickling import published_in


class GradScaler(torch.amp.GradScaler):
    """`torch.amp.GradScaler`, which also serves fused tables.

    After ``scale(loss).backward()`` their gradients are unscaled, and their updates wait for the
    first `step`. If any gradient has overflowed, on any rank, tables and optimizer all skip it.

    Args:
        process_group: the ranks that step together; by default all.
    """

    def __init__(self, *args: Any, process_group: Any = None, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._group = process_group
        self._updates: list[Callable[[], None]] = []
        self._overflows: list[Tensor] = []
        if self.is_enabled():
            scaling.register(self)

    def scale(self, outputs: Any) -> Any:
        if not isinstance(outputs, Tensor | list | tuple) and self.is_enabled():
            return map(self.scale, outputs)
        scaled = super().scale(outputs)
        for loss in tree_leaves(scaled) if self.is_enabled() else ():
            if loss.requires_grad:
                loss.register_hook(lambda _: scaling.begin_pass(self))
        return scaled

    def _factor_for(self, gradient: Tensor) -> Tensor:
        assert self._scale is not None
        return self._scale.to(gradient.device, non_blocking=True)

    def _unscaled(self, gradient: Tensor) -> Tensor:
        gradient = gradient.detach().float() / self._factor_for(gradient)
        self._overflows.append(~gradient.sum().isfinite())
        return gradient

    def _rescaled(self, gradient: Tensor) -> Tensor:
        return gradient * self._factor_for(gradient)

    def _postpone(self, update: Callable[[], None]) -> None:
        self._updates.append(update)

    def _unscale_grads_(
        self, optimizer: Any, inv_scale: Tensor, found_inf: Tensor, allow_fp16: bool
    ) -> dict[torch.device, Tensor]:
        found = super()._unscale_grads_(optimizer, inv_scale, found_inf, allow_fp16)
        device = found_inf.device
        flags = (flag.to(device) for flag in (*found.values(), *self._overflows))
        total = sum(flags, found_inf)
        if dist.is_available() and dist.is_initialized():
            # A sharded table's overflow shows on one rank alone.
            dist.all_reduce(total := total.clone(), group=self._group)
        return {device: total.clamp(max=1)}

    def step(self, optimizer: torch.optim.Optimizer, *args: Any, **kwargs: Any) -> float | None:
        result = super().step(optimizer, *args, **kwargs)
        updates, self._updates = self._updates, []
        if updates:
            found = self._found_inf_per_device(optimizer)
            for update in () if any(found.values()) else updates:
                update()
        return result

    def update(self, new_scale: float | Tensor | None = None) -> None:
        self._updates, self._overflows = [], []
        super().update(new_scale)

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        if self.is_enabled():
            scaling.register(self)


published_in("fbgemm_gpu.optim", GradScaler)
