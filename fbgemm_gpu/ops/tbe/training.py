"""The backward pass of a lookup: the fused update, and the gradients that are handed back."""

import warnings
from collections.abc import Iterator
from functools import partial

import torch
from torch import Tensor

from fbgemm_gpu import _native
from fbgemm_gpu.ops._atomic import at_once
from fbgemm_gpu.ops._checks import require, require_dims
from fbgemm_gpu.ops._registry import operator, shape_of, without_gradient
from fbgemm_gpu.ops._rowwise_codec import reinterpret
from fbgemm_gpu.ops._segments import size_or_unbacked
from fbgemm_gpu.ops.tbe._codecs import decode, encode, rounding_noise
from fbgemm_gpu.ops.tbe._layout import StackedTable, bytes_of, stacked_tables
from fbgemm_gpu.ops.tbe._optimizers import RULES, STATE_NAMES, Settings, Step
from fbgemm_gpu.ops.tbe._plan import SUM, Plan

_BATCH = "Tensor layout, Tensor indices, Tensor offsets"
_MODES = "int pooling_mode, int bounds_check_mode, Tensor? blocks"


def _summed_gradients(
    plan: Plan, gradient: Tensor
) -> Iterator[tuple[StackedTable, Tensor, Tensor]]:
    """Each table, the distinct rows that the batch looks up in it, and their gradients."""
    flat = gradient.detach().reshape(-1)
    for table in stacked_tables(plan.features).values():
        if runs := [run for run in plan.runs if run.feature == table.feature]:
            rows, ranks = torch.cat([run.rows for run in runs]).unique(return_inverse=True)
            terms = torch.cat([run.gradients(flat) for run in runs])
            yield (
                table,
                rows,
                terms.new_zeros(len(rows), terms.shape[1]).index_add_(0, ranks, terms),
            )


def _step_of(
    settings: Tensor, learning_rate: Tensor, step: Tensor | None, max_counter: Tensor | None = None
) -> Step:
    return Step(
        Settings(*settings.flatten().tolist()),
        float(learning_rate),
        1 if step is None else int(step),
        1 if max_counter is None else float(max_counter),
    )


def _state_of(table: StackedTable, state: Tensor, is_rowwise: bool) -> Tensor:
    first, dim = (table.first_row, 1) if is_rowwise else (table.first_value, table.feature.dim)
    return state.view(-1)[first : first + table.feature.rows * dim].view(-1, dim)


@without_gradient
@operator(
    f"_tbe_update(Tensor(a!) weights, {_BATCH}, Tensor? per_sample_weights, {_MODES}, "
    "Tensor gradient, Tensor settings, Tensor learning_rate, Tensor(b!) rounding, Tensor? step, "
    "Tensor? max_counter, Tensor(c!)? momentum1, Tensor(d!)? momentum2, Tensor(e!)? prev_iter, "
    "Tensor(f!)? row_counter, Tensor(g!)? steps=None, Tensor(h!)? skipped=None, "
    "Tensor? frozen=None, Tensor? row_ids=None) -> ()"
)
def update(
    weights: Tensor,
    layout: Tensor,
    indices: Tensor,
    offsets: Tensor,
    per_sample_weights: Tensor | None,
    pooling_mode: int,
    bounds_check_mode: int,
    blocks: Tensor | None,
    gradient: Tensor,
    settings: Tensor,
    learning_rate: Tensor,
    rounding: Tensor,
    step: Tensor | None,
    max_counter: Tensor | None,
    momentum1: Tensor | None,
    momentum2: Tensor | None,
    prev_iter: Tensor | None,
    row_counter: Tensor | None,
    steps: Tensor | None = None,
    skipped: Tensor | None = None,
    frozen: Tensor | None = None,
    row_ids: Tensor | None = None,
) -> None:
    """Updates each row that the batch looks up, once, from the sum of its gradients.

    gradient: shaped as the lookup's output; rounding: a seed, and a count that each call advances.
    A state has an element for each row, or for each value, of the stacked tables.
    steps: [1], the steps so far, which is advanced first and replaces `step`.
    skipped: [1]; given that, rows whose gradient overflows are left alone, and added to it.
    frozen: [tables], those that are left alone.
    row_ids: [slots, K]; given that, the tables are not stacked but share one pool of slots, whose
    states have room for the widest. No slot may serve two tables. Column 0 keys the rounding noise.
    """
    plan = Plan(
        layout, indices, offsets, per_sample_weights, pooling_mode, bounds_check_mode, blocks
    )
    this_step = _step_of(settings, learning_rate, step if steps is None else steps + 1, max_counter)
    rule = this_step.settings.rule
    require(rule in RULES, f"an optimizer's code is 0 to {len(RULES) - 1}, not {rule}")
    given = zip(STATE_NAMES, (momentum1, momentum2, prev_iter, row_counter), strict=True)
    states = {name: state for name, state in given if state is not None and state.numel()}
    all_rows = sum(table.feature.rows for table in stacked_tables(plan.features).values())
    stored = bytes_of(weights, plan.features)
    writes, left = [], 0
    for table, rows, sums in _summed_gradients(plan, gradient):
        if frozen is not None and frozen.numel() and frozen.flatten()[table.feature.table]:
            continue
        if skipped is not None:
            is_finite = sums.square().sum(1).isfinite()
            rows, sums, left = rows[is_finite], sums[is_finite], left + int((~is_finite).sum())
        if not len(rows):
            continue
        feature, table_rows = table.feature, table.feature.padded_rows(stored)
        if row_ids is None or not row_ids.numel():
            views = {n: _state_of(table, s, s.numel() == all_rows) for n, s in states.items()}
            ids = table.first_row + rows
        else:
            views = {n: s.view(feature.rows, -1)[:, : feature.dim] for n, s in states.items()}
            ids = row_ids[rows, 0]
        state = {name: view[rows].float() for name, view in views.items()}
        values = RULES[rule](decode(feature, table_rows[rows]), sums, state, this_step)
        noise = None
        if this_step.settings.stochastic_rounding:
            noise = rounding_noise(rounding, ids, feature.dim)
        new_rows = reinterpret(encode(feature.format, values, noise), torch.uint8)
        writes.append((table_rows[:, : feature.row_bytes], rows, new_rows))
        writes += [(view, rows, state[name].to(view.dtype)) for name, view in views.items()]
    calls = [partial(target.index_put_, (rows,), new_rows) for target, rows, new_rows in writes]
    if not weights.is_contiguous():
        calls.append(partial(weights.copy_, stored.view(weights.dtype).view(weights.shape)))
    counts = (rounding[1], 1), (steps, 1), (skipped, left)
    at_once(*calls, *(partial(count.add_, n) for count, n in counts if count is not None))
    if left and skipped is not None and int(skipped) == left:
        warnings.warn(
            f"fbgemm: the gradient of {left} rows overflowed, so they were left as they are. "
            "`skipped_rows` counts later ones.",
            stacklevel=2,
        )


@shape_of(update)
def _(*arguments: object) -> None:
    return None


@without_gradient
@operator(
    f"_tbe_dense_gradient(Tensor weights, {_BATCH}, Tensor? per_sample_weights, {_MODES}, "
    "Tensor gradient) -> Tensor"
)
def dense_gradient(weights: Tensor, layout: Tensor, *batch: object) -> Tensor:
    """The gradient of flat `weights`, which are not read. `layout` describes them as FP32."""
    require_dims(weights, "weights", 1)
    sums = torch.empty_like(weights, dtype=torch.float32, memory_format=torch.contiguous_format)
    _native.advise_huge_pages(sums)
    # One step of SGD from zero, at a rate of -1, leaves the gradient itself.
    rate = torch.full((), -1, dtype=torch.float32, device="cpu")
    rounding = torch.zeros(2, dtype=torch.int64, device="cpu")
    scalars = Settings().as_tensor(), rate, rounding
    torch.ops.fbgemm._tbe_update.default(sums.zero_(), layout, *batch, *scalars, *[None] * 6)
    return sums.to(weights.dtype)


@shape_of(dense_gradient)
def _(weights: Tensor, *others: object) -> Tensor:
    return weights.new_empty(weights.shape)


@without_gradient
@operator(
    f"_tbe_row_gradients({_BATCH}, Tensor? per_sample_weights, {_MODES}, Tensor gradient, int dim)"
    " -> (Tensor, Tensor)"
)
def row_gradients(
    layout: Tensor,
    indices: Tensor,
    offsets: Tensor,
    per_sample_weights: Tensor | None,
    pooling_mode: int,
    bounds_check_mode: int,
    blocks: Tensor | None,
    gradient: Tensor,
    dim: int,
) -> tuple[Tensor, Tensor]:
    """The U distinct rows of the stacked tables, ascending, and their FP32 gradients, [U, dim]."""
    plan = Plan(
        layout, indices, offsets, per_sample_weights, pooling_mode, bounds_check_mode, blocks
    )
    require(
        all(feature.dim == dim for feature in plan.features),
        f"a sparse gradient needs tables of one dimension, {dim}",
    )
    tables = list(_summed_gradients(plan, gradient))
    stacked_rows = torch.cat([table.first_row + rows for table, rows, _ in tables])
    return stacked_rows, torch.cat([sums for _, _, sums in tables])


@shape_of(row_gradients)
def _(layout: Tensor, indices: Tensor, *others: object) -> tuple[Tensor, Tensor]:
    count = size_or_unbacked()
    sums = indices.new_empty((count, others[-1]), dtype=torch.float32)  # type: ignore[arg-type]
    return indices.new_empty(count, dtype=torch.int64), sums


@without_gradient
@operator(
    f"_tbe_sample_weight_gradient(Tensor weights, {_BATCH}, {_MODES}, Tensor gradient) -> Tensor"
)
def sample_weight_gradient(
    weights: Tensor,
    layout: Tensor,
    indices: Tensor,
    offsets: Tensor,
    pooling_mode: int,
    bounds_check_mode: int,
    blocks: Tensor | None,
    gradient: Tensor,
) -> Tensor:
    """The FP32 gradient of each index's sample weight, [N]."""
    plan = Plan(layout, indices, offsets, None, pooling_mode, bounds_check_mode, blocks)
    output, flat = indices.new_zeros(len(indices), dtype=torch.float32), gradient.reshape(-1)
    stored = bytes_of(weights, plan.features)
    for run in plan.runs:
        values = decode(run.feature, run.feature.padded_rows(stored)[run.rows])
        output[run.positions] = (values * run.gradients(flat)).sum(1)
    return output


@shape_of(sample_weight_gradient)
def _(weights: Tensor, layout: Tensor, indices: Tensor, *others: object) -> Tensor:
    return indices.new_empty(indices.shape, dtype=torch.float32)


@without_gradient
@operator(
    f"_tbe_pending_decay({_BATCH}, int bounds_check_mode, Tensor? blocks, Tensor settings, "
    "Tensor learning_rate, Tensor step, Tensor prev_iter) -> Tensor"
)
def pending_decay(
    layout: Tensor,
    indices: Tensor,
    offsets: Tensor,
    bounds_check_mode: int,
    blocks: Tensor | None,
    settings: Tensor,
    learning_rate: Tensor,
    step: Tensor,
    prev_iter: Tensor,
) -> Tensor:
    """The factor that global weight decay still owes each index's row, [N]."""
    plan = Plan(layout, indices, offsets, None, SUM, bounds_check_mode, blocks)
    this_step, tables = _step_of(settings, learning_rate, step), stacked_tables(plan.features)
    output = indices.new_ones(len(indices), dtype=torch.float32)
    for run in plan.runs if this_step.decays_globally else ():
        previous = prev_iter.flatten()[tables[run.feature.table].first_row + run.rows]
        output[run.positions] = this_step.pending_factor(previous)
    return output


@shape_of(pending_decay)
def _(layout: Tensor, indices: Tensor, *others: object) -> Tensor:
    return indices.new_empty(indices.shape, dtype=torch.float32)
