"""The row optimizer of one table that is a parameter."""

from typing import Any

import torch
from torch import Tensor

from fbgemm_gpu._core.optimizer import RowOptimizer
from fbgemm_gpu._core.rows import Batch, Rows
from fbgemm_gpu._script_classes import eager_call
from fbgemm_gpu.nn._parameters import even_offsets, layout_of
from fbgemm_gpu.ops.tbe._bounds import FATAL
from fbgemm_gpu.ops.tbe._optimizers import STATE_NAMES, Settings
from fbgemm_gpu.ops.tbe._plan import UNPOOLED

_native_update = eager_call("update")


class Kernel:
    """Holds no state of its own. Its tensors are rewritten only when their numbers change.

    form: the table's shape, dtype and device.
    number: keys the rounding noise, which must be the same on all replicas and after a resume.
    """

    def __init__(self, form: tuple[torch.Size, torch.dtype, torch.device], number: int) -> None:
        (rows, dim), dtype, device = self.form = form
        self._is_on_gpu = device.type == "cuda"
        self._layout = layout_of((rows,), dim, (0,), dtype)
        self._settings, self._rate, self._steps = Settings(), 0.0, 0
        self.optimizer = RowOptimizer.new(self._settings, self._rate, device)
        self.optimizer.rounding[0] = number + 1

    def prepare(
        self,
        settings: Settings,
        rate: float,
        steps: int,
        state: dict[str, Any],
        keys: tuple[str, ...],
    ) -> None:
        optimizer = self.optimizer
        if self._is_on_gpu and torch.cuda.is_current_stream_capturing():
            raise RuntimeError(
                "a CUDA graph would not see this optimizer's step count and learning rate change: "
                "to capture a step, use SplitTableBatchedEmbeddingBagsCodegen"
            )
        if settings != self._settings:
            optimizer.settings.copy_(settings.as_tensor())
        if rate != self._rate:
            optimizer.learning_rate.fill_(rate)
        if state and steps != self._steps:
            optimizer.counts["steps"].fill_(steps)
            optimizer.rounding[1] = steps
        self._settings, self._rate, self._steps = settings, rate, -1  # until the update is made
        self._next = steps + 1 if state else -1
        self._state, self._moments = state, [state[key] for key in keys]

    def update(self, rows: Rows, batch: Batch, gradient: Tensor) -> None:
        is_usual = batch.per_sample_weights is None and batch.bounds == FATAL
        if is_usual and self._updates_natively(rows, gradient, *batch[:2], batch.pooling):
            return
        states = dict(zip(STATE_NAMES, self._moments, strict=False))
        self.optimizer.update(gradient, rows._replace(states=states), batch)
        torch.autograd.graph.increment_version(rows.weights)
        if self._state:
            self._state["step"] += 1
        self._steps = self._next

    def update_from_sparse(self, table: Tensor, gradient: Tensor) -> None:
        rows = Rows(table, self._layout)
        if not self._updates_natively(rows, gradient, None, None, UNPOOLED):
            numbers = gradient._indices()[0]
            offsets = even_offsets(1, len(numbers), table.device)
            self.update(rows, Batch(numbers, offsets, None, UNPOOLED, FATAL), gradient._values())

    def _updates_natively(self, rows: Rows, *lookup: Any) -> bool:
        count, own = self._state.get("step"), self.optimizer
        if _native_update is None or not rows.weights.is_cpu or isinstance(count, int):
            return False
        _native_update(
            *(rows.weights, rows.layout, *lookup, own.settings, own.learning_rate, own.rounding),
            *(own.counts["steps"], own.counts["skipped"], count, *(*self._moments, None, None)[:2]),
        )
        self._steps = self._next
        return True
