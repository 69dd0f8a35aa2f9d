"""The whole-table work that some optimizers do on certain steps.

These are operators so that a saved program need not branch on the step.
"""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fbgemm_gpu.ops._atomic import Call, to_the_end
from fbgemm_gpu.ops._checks import require
from fbgemm_gpu.ops._registry import operator, shape_of, without_gradient
from fbgemm_gpu.ops.tbe._codecs import assign_rounded, row_chunks
from fbgemm_gpu.ops.tbe._layout import StackedTable, features_of, stacked_tables
from fbgemm_gpu.ops.tbe._plan import SUM, Plan


class Schedule(NamedTuple):
    """The `schedule` tensor, in FP64. A `step_mode` of 0 restarts the average after each use."""

    step_ema: float
    step_swap: float
    step_start: float
    step_ema_coef: float
    step_mode: float = 0

    def is_due(self, step: int) -> bool:
        return step % int(self.step_ema) == 0 or step % int(self.step_swap) == 0


def _average(rows: Tensor, means: Tensor | None, step: int, schedule: Schedule) -> None:
    if means is None:
        if schedule.is_due(step) and step >= schedule.step_start:
            require(rows.shape[1] % 2 == 0, f"rows of {rows.shape[1]} values have no halves")
            first, second = rows.chunk(2, dim=1)
            assign_rounded(second, second.float().lerp(first.float(), schedule.step_ema_coef))
        return
    is_averaged = step % int(schedule.step_ema) == 0
    if is_averaged:
        kept = schedule.step_ema_coef if step > schedule.step_start else 0
        means.copy_(rows.float().lerp(means.float(), kept))
    if step % int(schedule.step_swap) == 0:
        assign_rounded(rows, means)
    if is_averaged and not schedule.step_mode:
        means.zero_()


def _values_of(table: StackedTable, *flats: Tensor | None) -> list[Tensor]:
    first, shape = table.first_value, (table.feature.rows, table.feature.dim)
    span = slice(first, first + shape[0] * shape[1])
    return [flat.detach()[span].view(shape) for flat in flats if flat is not None]


def averaging_parts(
    weights: Tensor, averages: Tensor | None, layout: Tensor, step: int, schedule: Schedule
) -> Iterator[Callable[[], list[Call]]]:
    """`average` for `to_the_end`, a few megabytes at a time."""

    def part(chunks: tuple[Tensor, ...]) -> list[Call]:
        rows, *means = copies = [chunk.clone() for chunk in chunks]
        _average(rows, means[0] if means else None, step, schedule)
        return [partial(chunk.copy_, new) for chunk, new in zip(chunks, copies, strict=True)]

    for table in stacked_tables(features_of(layout)).values() if schedule.is_due(step) else ():
        for chunks in zip(*map(row_chunks, _values_of(table, weights, averages)), strict=True):
            yield partial(part, chunks)


@without_gradient
@operator(
    "_tbe_average(Tensor(a!) weights, Tensor(b!)? averages, Tensor layout, Tensor step, "
    "Tensor schedule) -> ()"
)
def average(
    weights: Tensor, averages: Tensor | None, layout: Tensor, step: Tensor, schedule: Tensor
) -> None:
    """Moves `averages` toward the flat weights, and copies them back, as far as `step` is due.

    Without `averages`, the second half of each row moves toward the first.
    """
    to_the_end(averaging_parts(weights, averages, layout, int(step), Schedule(*schedule.tolist())))


@without_gradient
@operator(
    "_tbe_averaged_rows(Tensor weights, Tensor? averages, Tensor layout, Tensor indices, "
    "Tensor offsets, int bounds_check_mode, Tensor? blocks, Tensor step, Tensor schedule, "
    "int width) -> (Tensor, Tensor)"
)
def averaged_rows(
    weights: Tensor,
    averages: Tensor | None,
    layout: Tensor,
    indices: Tensor,
    offsets: Tensor,
    bounds_check_mode: int,
    blocks: Tensor | None,
    step: Tensor,
    schedule: Tensor,
    width: int,
) -> tuple[Tensor, Tensor]:
    """Each index's row as `average` would leave it, [N, width], and the layout of that copy."""
    plan = Plan(layout, indices, offsets, None, SUM, bounds_check_mode, blocks)
    tables, copy = stacked_tables(plan.features), weights.new_zeros(len(indices), width)
    for run in plan.runs:
        rows, *means = (
            x[run.rows] for x in _values_of(tables[run.feature.table], weights, averages)
        )
        _average(rows, means[0] if means else None, int(step), Schedule(*schedule.tolist()))
        copy[run.positions, : run.feature.dim] = rows
    layout = layout.clone(memory_format=torch.contiguous_format)
    layout[:, 1], layout[:, 2], layout[:, 4] = 0, len(indices), width * weights.itemsize
    return copy, layout


@shape_of(averaged_rows)
def _(
    weights: Tensor, _: object, layout: Tensor, indices: Tensor, *others: Any
) -> tuple[Tensor, Tensor]:
    return weights.new_empty(indices.shape[0], others[-1]), layout.new_empty(layout.shape)


@without_gradient
@operator("_tbe_next_step(Tensor steps) -> Tensor")
def next_step(steps: Tensor) -> Tensor:
    """``steps + 1``, which a compiler cannot work out again later, when the count has moved on."""
    return (steps.detach() + 1).contiguous()


@shape_of(next_step)
def _(steps: Tensor) -> Tensor:
    return steps.new_empty(steps.shape)


@without_gradient
@operator(
    "_tbe_refresh_max_counter(Tensor(a!) max_counter, Tensor row_counter, Tensor step, "
    "SymInt period) -> ()"
)
def refresh_max_counter(
    max_counter: Tensor, row_counter: Tensor, step: Tensor, period: int
) -> None:
    """Sets `max_counter` to one more than the highest count, if `period` divides the step."""
    if int(step) % period == 0 and row_counter.numel():
        max_counter.copy_(torch.amax(row_counter) + 1)


@shape_of(average, refresh_max_counter)
def _(*arguments: object) -> None:
    return None
