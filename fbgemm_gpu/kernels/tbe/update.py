"""The fused update: one kernel, to which the optimizer is an argument."""

from functools import partial

import torch
import triton.language as tl
from torch import Tensor

from fbgemm_gpu.kernels import _tiles, faults
from fbgemm_gpu.kernels._indexing import multiple, program, span
from fbgemm_gpu.kernels._launch import divide_up, kernel, launch
from fbgemm_gpu.kernels._memory import constant, is_capturing
from fbgemm_gpu.kernels._numbers import load
from fbgemm_gpu.kernels.tbe._batch import Batch
from fbgemm_gpu.kernels.tbe._codecs import load_rows, rounding_noise, store_rows
from fbgemm_gpu.kernels.tbe._dials import load_numbers, numbers_on, rounding_mirror, settings_of
from fbgemm_gpu.kernels.tbe._lines import Lines, line_of, load_through
from fbgemm_gpu.kernels.tbe._optimizers import RULES, Rows, States, pending_factor
from fbgemm_gpu.kernels.tbe._sums import (
    COUNT,
    IS_DONE,
    LAST,
    SEED,
    STEP,
    runs_of,
    sorted_runs,
    sum_runs,
)
from fbgemm_gpu.kernels.tbe._tables import (
    DIM,
    FIRST_ROW,
    FIRST_VALUE,
    OFFSET,
    STRIDE,
    TABLE,
    Tables,
    field,
    tables_of,
)
from fbgemm_gpu.ops._atomic import EXCLUSIVE, at_once
from fbgemm_gpu.ops._checks import FLOAT_DTYPES, InputError, require, require_dims, require_dtype
from fbgemm_gpu.ops.tbe._layout import DTYPES
from fbgemm_gpu.ops.tbe._optimizers import STATE_NAMES, STATES
from fbgemm_gpu.ops.tbe._plan import SUM

_INFINITY, _HAS_SKIPPED = tl.constexpr(float("inf")), tl.constexpr(faults.HAS_SKIPPED)


@kernel
def _update(
    weights: tl.tensor,
    lines: tl.tuple,
    records: tl.tensor,
    runs: tl.tuple,
    states: tl.tuple,
    numbers: tl.tensor,
    steps: tl.tensor,
    rounding: tl.tensor,
    skipped: tl.tensor,
    record: tl.tensor,
    frozen: tl.tensor,
    row_ids: tl.tensor,
    id_stride: tl.int64,
    all_rows: tl.int64,
    widest: tl.int64,
    seed: tl.int64,
    updates: tl.int64,
    advances: tl.int64,
    RULE: tl.constexpr,
    IS_STOCHASTIC: tl.constexpr,
    CODEC: tl.constexpr,
    ALIGN: tl.constexpr,
    WAYS: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """`rounding` is added to `seed` and `updates`. It `advances` if the device keeps the count."""
    if program() == 0:
        tl.store(runs.ticket + IS_DONE, 1)
        if steps is not None:
            tl.store(steps, tl.load(runs.ticket + STEP))
        tl.store(rounding + 1, tl.load(runs.ticket + COUNT) + 1, advances != 0)
    # Only the device knows how many rows are distinct, so the last programs may have none.
    if program() * ROWS <= tl.load(runs.ticket + LAST):
        key, feature, begins, ends, live = runs_of(runs, span(program(), ROWS)[:, None], all_rows)
        if frozen is not None:
            live &= tl.load(frozen + field(records, feature, TABLE)) == 0
        row, dim = key - field(records, feature, FIRST_ROW), field(records, feature, DIM)
        places = field(records, feature, OFFSET) + row * field(records, feature, STRIDE)
        if lines is None:
            w = load_rows(weights, places, live, dim, 0, CODEC, COLUMNS)
        else:
            first_id = tl.load(lines.first_ids + feature)
            line = line_of(first_id + row, live & (first_id >= 0), lines.state, lines.sets, WAYS)
            w = load_through(lines, line, weights, places, live, dim, 0, CODEC, COLUMNS)
        columns = tl.arange(0, COLUMNS)[None, :]
        mask = live & (columns < multiple(dim, CODEC.units_align))
        g = sum_runs(runs, begins, ends, columns, mask, widest, ALIGN)
        if skipped is not None:
            is_finite = tl.sum(g * g, 1, keep_dims=True) < _INFINITY
            left = tl.sum((live & ~is_finite).to(tl.int64))
            if left > 0:
                tl.store(record + _HAS_SKIPPED, 1, tl.atomic_add(skipped, left) == 0)
            live, mask = live & is_finite, mask & is_finite
        if row_ids is None:
            number, first_value = key, field(records, feature, FIRST_VALUE) + row * dim
        else:
            number, first_value = row, row * widest
            key = tl.load(row_ids + row * id_stride, live, other=0)
        elements = multiple(first_value, CODEC.units_align) + columns
        w = RULE(w, g, Rows(number, live, elements, mask, dim.to(tl.float32)), states,
                 load_numbers(numbers))  # fmt: skip
        noise = None
        if IS_STOCHASTIC:
            count = updates + tl.load(runs.ticket + COUNT)
            noise = rounding_noise(seed + tl.load(runs.ticket + SEED), count, key, columns)
        store_rows(weights, places, columns, mask, w, noise, CODEC)
        if lines is not None:
            in_line = mask & (line >= 0)
            store_rows(lines.rows, line * lines.stride, columns, in_line, w, noise, CODEC)


def _number(tensor: Tensor | None, name: str) -> Tensor | None:
    """A number that the kernel reads for itself, so that the host need not wait for it."""
    if tensor is not None and tensor.numel() != 1:
        raise InputError(f"{name} must have 1 element, not {tensor.numel()}")
    return tensor


def _state(state: Tensor | None, name: str, expected: int, tables: Tables) -> Tensor:
    size = 0 if state is None else state.numel()
    if size != expected:
        raise InputError(f"{name} has {size} elements, but the optimizer needs {expected}")
    if state is None:
        return tables.records.new_empty(0, dtype=torch.float32)
    require_dtype(state, name, *FLOAT_DTYPES)
    return state


def _states(
    given: tuple[Tensor | None, ...], rule: float, tables: Tables, row_ids: Tensor | None
) -> list[Tensor | None]:
    """Those that the rule reads, and None for the others."""
    rows, values, needed = tables.rows, tables.values, STATES[rule]
    if row_ids is not None:
        require_dtype(row_ids, "row_ids", torch.int64)
        require_dims(row_ids, "row_ids", 2)
        rows, values = row_ids.shape[0], row_ids.shape[0] * tables.widest
        require(tables.tallest <= rows, f"row_ids has {rows} slots, not {tables.tallest}")
    states: list[Tensor | None] = []
    for name, state in zip(STATE_NAMES, given, strict=True):
        is_extra = state is not None and name in ("prev_iter", "row_counter") and state.numel()
        if name in needed or is_extra:
            states.append(_state(state, name, rows if needed.get(name, True) else values, tables))
        else:
            states.append(None)
    return states


def _frozen(frozen: Tensor | None, tables: Tables) -> Tensor | None:
    if frozen is None or not frozen.numel():
        return None
    require(frozen.shape == (tables.count,), f"frozen must have shape [{tables.count}]")
    return constant(tables.device, tuple(frozen.tolist())) if frozen.is_cpu else frozen.contiguous()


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
    *others: Tensor | None,
    lines: Lines | None = None,
) -> object:
    """The strict modes leave bad input out in silence: the forward pass has reported it."""
    given_states, (steps, skipped, frozen, row_ids) = others[:4], (*others, *[None] * 4)[4:8]
    device, options = indices.device, settings_of(settings)
    tables = tables_of(layout, device)
    stored = tables.bytes_in(weights)
    codec = tables.codec and tables.codec.within(stored)
    if (
        codec is None
        or codec.format not in DTYPES
        or codec.align < codec.unit_bytes
        or options.rule not in RULES
        or tables.widest > _tiles.UPDATE.widest
        or not all(x is None or x.is_contiguous() for x in (weights, *given_states))
    ):
        return NotImplemented
    require_dtype(rounding, "rounding", torch.int64)
    require(
        rounding.shape == (2,) and rounding.is_cpu,
        "rounding must hold a seed and a count, on the CPU",
    )
    row_ids = row_ids.contiguous() if row_ids is not None and row_ids.numel() else None
    states = _states(given_states, options.rule, tables, row_ids)
    steps, skipped = _number(steps, "steps"), _number(skipped, "skipped")
    step, max_counter = _number(step, "step"), _number(max_counter, "max_counter")
    modes = pooling_mode, bounds_check_mode, blocks
    batch = Batch(tables, indices, offsets, per_sample_weights, *modes)
    lookups, gradient, align = batch.lookups_into(gradient)
    is_stochastic = bool(options.stochastic_rounding) and codec.unit_bytes < 4
    tile = (_tiles.UPDATE_8BIT if codec.unit_bytes == 1 else _tiles.UPDATE).tile(tables.widest)

    with EXCLUSIVE:
        mirror = rounding_mirror(device, rounding)
        counts = [] if is_capturing(device) else [rounding, *([mirror.known] if mirror else [])]
        seed, updates = rounding.tolist()
        after = (updates + 1 + 2**63) % 2**64 - 2**63
        advance = [partial(own.numpy().__setitem__, 1, after) for own in counts]
        if not (batch.size and tables.rows):
            on_device = steps, mirror.view[1:] if mirror else None
            at_once(*advance, *(partial(x.add_, 1) for x in on_device if x is not None))
            return None
        base = mirror.view if mirror else constant(device, (0, 0))
        runs = sorted_runs(batch, lookups, gradient, align, steps, base)
        try:
            launch(
                *(_update, divide_up(min(batch.size, tables.rows), tile.rows), tile),
                *(stored, lines, tables.records, runs),
                States._make([*states, step if steps is None else runs.ticket, max_counter]),
                *(numbers_on(device, options, settings, learning_rate), steps, base, skipped),
                None if skipped is None else faults.of(weights).record,
                *(_frozen(frozen, tables), row_ids, 0 if row_ids is None else row_ids.shape[1]),
                *(tables.rows, tables.widest, *((0, 0, 1) if mirror else (seed, updates, 0))),
                RULE=RULES[options.rule],
                IS_STOCHASTIC=is_stochastic,
                CODEC=codec if lines is None else lines.narrow(codec),
                ALIGN=align,
                WAYS=0 if lines is None else lines.state.shape[1],
            )
            at_once(*advance)
        except BaseException:
            # One launch makes the whole step, but for the count that the host keeps.
            if advance and runs.ticket[IS_DONE.value]:
                at_once(*advance)
            raise
    return None


@kernel
def _find_pending(
    keys: tl.tensor,
    prev_iter: tl.tensor,
    step: tl.tensor,
    numbers: tl.tensor,
    output: tl.tensor,
    size: tl.int64,
    all_rows: tl.int64,
    ROWS: tl.constexpr,
) -> None:
    at = span(program(), ROWS)
    key = tl.load(keys + at, at < size, other=0)
    previous = load(prev_iter + key, key < all_rows)
    factor = pending_factor(previous, tl.load(step).to(tl.float32), load_numbers(numbers))
    tl.store(output + at, factor, at < size)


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
    tables, tile = tables_of(layout, indices.device), _tiles.ELEMENTS.tile()
    batch = Batch(tables, indices, offsets, None, SUM, bounds_check_mode, blocks)
    previous = _state(prev_iter, "prev_iter", tables.rows, tables).contiguous()
    numbers = numbers_on(tables.device, settings_of(settings), settings, learning_rate)
    output = torch.empty_like(batch.indices, dtype=torch.float32)
    launch(
        *(_find_pending, divide_up(len(output), tile.rows), tile, batch.lookups().keys, previous),
        *(_number(step, "step"), numbers, output, len(output), tables.rows),
    )
    return output
