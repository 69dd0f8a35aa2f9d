"""The row optimizer: one formula and its options, for rows wherever they lie."""

from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from fbgemm_gpu._core.rows import Batch, Rows, Tensors
from fbgemm_gpu._script_classes import direct_call
from fbgemm_gpu.ops._atomic import EXCLUSIVE, to_the_end
from fbgemm_gpu.ops.tbe._layout import of_fixed_shape
from fbgemm_gpu.ops.tbe._optimizers import Settings
from fbgemm_gpu.ops.tbe.averaging import Schedule, averaging_parts

ops = torch.ops.fbgemm
_update = ops._tbe_update.default
_direct_update = direct_call(_update)


def new_rounding() -> Tensor:
    """The seed of stochastic rounding, and the count of updates."""
    # Drawing a seed would shift the numbers that the rest of a seeded program gets.
    return of_fixed_shape(torch.tensor([torch.initial_seed() % 2**63, 0], device="cpu"))


def has_values(tensor: Tensor) -> bool:
    """False while a compiler traces it."""
    return not torch.compiler.is_compiling() and type(tensor) is Tensor and not tensor.is_meta


@dataclass
class RowOptimizer:
    """Its numbers are tensors, so that compiled and saved programs see them change.

    counts: on the rows' device, `skipped`; and if they are kept, `steps` and `max_counter`.
    frozen: for each table, whether it stays as it is.
    schedule: of the averages. The ensemble keeps its own in the state `averages`.
    refusal: why no update can be made.
    """

    settings: Tensor
    learning_rate: Tensor
    rounding: Tensor
    counts: Tensors
    frozen: Tensor | None = None
    max_gradient: float | None = None
    decays_globally: bool = False
    schedule: Tensor | None = None
    max_counter_period: int = 0
    refusal: str = ""

    @classmethod
    def new(cls, settings: Settings, rate: float, device: torch.device) -> "RowOptimizer":
        """One that owns all of its tensors."""
        counts = {name: torch.tensor([0], device=device) for name in ("steps", "skipped")}
        counts["max_counter"] = torch.ones(1, dtype=torch.float32, device=device)
        learning_rate = torch.tensor(rate, dtype=torch.float32, device="cpu")
        return cls(of_fixed_shape(settings.as_tensor()), learning_rate, new_rounding(), counts)

    def count_updates(self) -> int:
        """A number that each update changes, and that never takes a wait for the GPU."""
        return int(self.rounding[1])

    def accept(self, gradient: Tensor) -> Tensor:
        """The output's gradient as the formula is to see it."""
        if self.refusal:
            raise NotImplementedError(self.refusal)
        limit = self.max_gradient
        return gradient if limit is None else gradient.float().clamp(-limit, limit)

    def as_of_next_step(
        self, rows: Rows, batch: Batch, width: int
    ) -> tuple[Rows, Batch, Tensor | None]:
        """The rows as the next update will find them, and a factor for each index. It writes none.

        Decay and averages are owed to a step, so a lookup that makes no step must leave no trace.
        """
        if not batch.is_training or not (self.decays_globally or self.schedule is not None):
            return rows, batch, None
        step = ops._tbe_next_step(self.counts["steps"])
        lookups = rows.layout, batch.indices, batch.offsets, batch.bounds, batch.blocks
        if self.schedule is None:
            numbers = self.settings, self.learning_rate, step, rows.states["prev_iter"]
            return rows, batch, ops._tbe_pending_decay(*lookups, *numbers)
        if has_values(step) and not Schedule(*self.schedule.tolist()).is_due(int(step)):
            return rows, batch, None
        flats = rows.weights, rows.states.get("averages")
        copy = Rows(*ops._tbe_averaged_rows(*flats, *lookups, step, self.schedule, width))
        places = torch.arange(batch.indices.shape[0], device=batch.indices.device)
        return copy, batch._replace(indices=places), None

    def update(self, gradient: Tensor, rows: Rows, batch: Batch) -> None:
        """Makes one step, which is one call unless there is work on whole tables."""
        counts, state = self.counts, rows.states.get
        steps, max_counter = counts.get("steps"), counts.get("max_counter")
        previous = None if self.decays_globally and not batch.is_training else state("prev_iter")
        arguments = (
            rows.weights, rows.layout, *batch[:6], gradient,
            self.settings, self.learning_rate, self.rounding, None, max_counter,
            state("momentum1"), state("momentum2"), previous, state("row_counter"),
            steps, counts["skipped"], self.frozen, rows.row_ids,
        )  # fmt: skip
        if self.max_counter_period > 0:
            period = self.max_counter_period
            ops._tbe_refresh_max_counter(
                max_counter, state("row_counter"), counts["steps"] + 1, period
            )
        if self.schedule is None or not batch.is_training:
            if rows.through:
                return rows.through("_tbe_update", *arguments)
            return (_update if torch.compiler.is_compiling() else _direct_update)(*arguments)
        tables = rows.weights, state("averages"), rows.layout
        if not has_values(gradient):
            ops._tbe_average(*tables, counts["steps"] + 1, self.schedule)
            return _update(*arguments)
        with EXCLUSIVE:
            parts = averaging_parts(
                *tables, int(counts["steps"]) + 1, Schedule(*self.schedule.tolist())
            )
            to_the_end([*parts, lambda: [partial(_direct_update, *arguments)]])
