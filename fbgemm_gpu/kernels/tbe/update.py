"""The fused update: one kernel, to which the optimizer is an argument."""

import torch
import triton.language as tl
from torch import Tensor

from fbgemm_gpu.kernels import _tiles
from fbgemm_gpu.kernels._indexing import multiple, program, span
from fbgemm_gpu.kernels._launch import divide_up, kernel, launch
from fbgemm_gpu.kernels._numbers import load
from fbgemm_gpu.kernels.tbe._batch import Batch
from fbgemm_gpu.kernels.tbe._bounds import count_faults
from fbgemm_gpu.kernels.tbe._codecs import load_rows, rounding_noise, store_rows
from fbgemm_gpu.kernels.tbe._optimizers import RULES, Rows, States, numbers_of, pending_factor
from fbgemm_gpu.kernels.tbe._sums import runs_of, sorted_runs, sum_runs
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
from fbgemm_gpu.ops._checks import FLOAT_DTYPES, require, require_dtype
from fbgemm_gpu.ops.tbe._layout import DTYPES
from fbgemm_gpu.ops.tbe._optimizers import SETTINGS_OF_FORMAT_1, STATE_NAMES, STATES, Settings
from fbgemm_gpu.ops.tbe._plan import SUM

_INFINITY = tl.constexpr(float("inf"))


@kernel
def _update(
    weights: tl.tensor,
    records: tl.tensor,
    runs: tl.tuple,
    states: tl.tuple,
    numbers: tl.tuple,
    skipped: tl.tensor,
    frozen: tl.tensor,
    all_rows: tl.int64,
    widest: tl.int64,
    seed: tl.int64,
    updates: tl.int64,
    RULE: tl.constexpr,
    CODEC: tl.constexpr,
    IS_STOCHASTIC: tl.constexpr,
    ALIGN: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    # Only the device knows how many rows are distinct, so the last programs may have none.
    if program() * ROWS <= tl.load(runs.last):
        key, feature, begins, ends, live = runs_of(runs, span(program(), ROWS)[:, None], all_rows)
        if frozen is not None:
            live &= tl.load(frozen + field(records, feature, TABLE)) == 0
        row, dim = key - field(records, feature, FIRST_ROW), field(records, feature, DIM)
        places = field(records, feature, OFFSET) + row * field(records, feature, STRIDE)
        w = load_rows(weights, places, live, dim, 0, CODEC, COLUMNS)
        columns = tl.arange(0, COLUMNS)[None, :]
        mask = live & (columns < multiple(dim, CODEC.units_align))
        g = sum_runs(runs, begins, ends, columns, mask, widest, ALIGN)
        if skipped is not None:
            is_finite = tl.sum(g * g, 1, keep_dims=True) < _INFINITY
            count_faults(skipped, live & ~is_finite)
            live, mask = live & is_finite, mask & is_finite
        first_value = multiple(field(records, feature, FIRST_VALUE) + row * dim, CODEC.units_align)
        rows = Rows(key, live, first_value + columns, mask, dim.to(tl.float32))
        w = RULE(w, g, rows, states, numbers)
        noise = rounding_noise(seed, updates, key, columns) if IS_STOCHASTIC else None
        store_rows(weights, places, columns, mask, w, noise, CODEC)


def _settings_of(settings: Tensor) -> Settings:
    require_dtype(settings, "settings", torch.float64)
    size, expected = settings.numel(), len(Settings._fields)
    require(
        size in (expected, SETTINGS_OF_FORMAT_1),
        f"settings must have {expected} elements, not {size}",
    )
    return Settings(*settings.flatten().tolist())


def _number(tensor: Tensor | None, name: str, tables: Tables) -> Tensor | None:
    """A number that the kernel reads for itself, so that the host need not wait for it."""
    if tensor is None:
        return None
    require(tensor.numel() == 1, f"{name} must have 1 element, not {tensor.numel()}")
    return tensor.to(tables.device)


def _state(state: Tensor | None, name: str, is_rowwise: bool, tables: Tables) -> Tensor:
    size, expected = 0 if state is None else state.numel(), tables.values
    expected = tables.rows if is_rowwise else expected
    require(size == expected, f"{name} has {size} elements, but the optimizer needs {expected}")
    if state is None:
        return tables.records.new_empty(0, dtype=torch.float32)
    require_dtype(state, name, *FLOAT_DTYPES)
    return state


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
) -> object:
    given_states, (steps, skipped, frozen, row_ids) = others[:4], (*others, *[None] * 4)[4:8]
    tables, options = tables_of(layout, indices.device), _settings_of(settings)
    codec, stored = tables.codec and tables.codec.within(weights), tables.bytes_in(weights)
    if (
        codec is None
        or row_ids is not None
        or codec.format not in DTYPES
        or codec.align < codec.unit_bytes
        or options.rule not in RULES
        or tables.widest > _tiles.UPDATE.widest
        or not all(x is None or x.is_contiguous() for x in (weights, *given_states))
    ):
        return NotImplemented
    require(rounding.shape == (2,), "rounding must hold a seed and a count")
    rule, needed = RULES[options.rule], STATES[options.rule]
    states: list[Tensor | None] = []
    for name, state in zip(STATE_NAMES, given_states, strict=True):
        is_extra = name in ("prev_iter", "row_counter") and state is not None and state.numel()
        is_used = name in needed or is_extra
        states.append(_state(state, name, needed.get(name, True), tables) if is_used else None)
    frozen = frozen if frozen is not None and frozen.numel() else None
    if frozen is not None:
        require(frozen.shape == (tables.count,), f"frozen must have shape [{tables.count}]")
        frozen = frozen.to(tables.device, non_blocking=True).contiguous()
    step = step if steps is None else steps + 1
    states += [_number(step, "step", tables), _number(max_counter, "max_counter", tables)]

    modes = pooling_mode, bounds_check_mode, blocks
    batch = Batch(layout, indices, offsets, per_sample_weights, *modes)
    lookups, gradient, align = batch.lookups_into(gradient)
    if most_rows := min(len(indices), tables.rows):
        runs = sorted_runs(batch, lookups, gradient, align)
        tile = (_tiles.UPDATE_8BIT if codec.unit_bytes == 1 else _tiles.UPDATE).tile(tables.widest)
        launch(
            *(_update, divide_up(most_rows, tile.rows), tile, stored, tables.records, runs),
            *(States(*states), numbers_of(options, float(learning_rate))),
            *(_number(skipped, "skipped", tables), frozen),
            *(tables.rows, tables.widest, *rounding.tolist()),
            RULE=rule,
            CODEC=codec,
            IS_STOCHASTIC=bool(options.stochastic_rounding) and codec.unit_bytes < 4,
            ALIGN=align,
        )
    rounding[1] += 1
    if steps is not None:
        steps += 1
    return None


@kernel
def _find_pending(
    keys: tl.tensor,
    prev_iter: tl.tensor,
    step: tl.tensor,
    numbers: tl.tuple,
    output: tl.tensor,
    size: tl.int64,
    all_rows: tl.int64,
    ROWS: tl.constexpr,
) -> None:
    at = span(program(), ROWS)
    key = tl.load(keys + at, at < size, other=0)
    previous = load(prev_iter + key, key < all_rows)
    factor = pending_factor(previous, tl.load(step).to(tl.float32), numbers)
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
    batch = Batch(layout, indices, offsets, None, SUM, bounds_check_mode, blocks)
    tables, tile = batch.tables, _tiles.ELEMENTS.tile()
    previous = _state(prev_iter, "prev_iter", True, tables).contiguous()
    numbers = numbers_of(_settings_of(settings), float(learning_rate))
    output = torch.empty_like(batch.indices, dtype=torch.float32)
    launch(
        *(_find_pending, divide_up(len(output), tile.rows), tile, batch.lookups().keys, previous),
        *(_number(step, "step", tables), numbers, output, len(output), tables.rows),
    )
    return output
