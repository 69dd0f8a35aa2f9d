"""The optimizers inside the backward kernel, line for line with `ops/tbe/_optimizers.py`.

A rule maps a tile of whole rows `w` and their summed gradients `g` to new rows. Both are zero past
a row's end. `s` has the `States`, and `o` the `Numbers`.
"""

import math
from typing import Any, NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from fbgemm_gpu.kernels._numbers import load, store
from fbgemm_gpu.ops.tbe import _optimizers as plain
from fbgemm_gpu.ops.tbe._optimizers import Rule, Settings

_ADAGRADW, _INCREASE, _DECREASE, _COUNTER_SGD = map(
    tl.constexpr, (plain.ADAGRADW, plain.INCREASE, plain.DECREASE, plain.COUNTER_SGD)
)


class States(NamedTuple):
    momentum1: Tensor | None
    momentum2: Tensor | None
    prev_iter: Tensor | None
    row_counter: Tensor | None
    step: Tensor | None
    max_counter: Tensor | None


class Rows(NamedTuple):
    """Where a tile's states are: those with a number for each row, and for each value."""

    numbers: Any
    live: Any
    elements: Any
    mask: Any
    dim: Any


class Numbers(NamedTuple):
    """The FP32 arguments of the rules. Differences and logarithms are taken in FP64 beforehand."""

    rate: float
    eps: float
    weight_decay: float
    l2: float  # the weight decay under L2, or else 0
    decoupled: float  # the share that a step takes under DECOUPLE, or else 0
    kept: float
    log_kept: float
    max_norm: float
    beta1: float
    beta2: float
    rest1: float  # 1 - beta1
    rest2: float
    log_beta1: float
    log_beta2: float
    eta: float
    momentum: float
    decay: float
    rate_mode: float
    halflife: float
    adjustment_iter: float
    adjustment_ub: float
    threshold: float
    threshold_is_ratio: float
    norm_coefficient: float
    lower_bound: float
    start_iter: float  # infinite without weight decay
    initial_sum: float
    nesterov: float
    ema_beta: float
    ema_rest: float
    ar_alpha: float
    min_shrinkage: float
    ftrl_power: float  # of the sums, so 0.5 by default
    ftrl_beta: float
    ftrl_l1: float
    ftrl_l2: float


def _log(x: float) -> float:
    return math.log(abs(x)) if x else -math.inf


def numbers_of(o: Settings, rate: float) -> Numbers:
    kept, decay = 1 - rate * o.weight_decay, o.weight_decay
    return Numbers(
        *(rate, o.eps, decay, decay * (o.decay == plain.L2)),
        *(rate * decay * (o.decay == plain.DECOUPLE), kept, _log(kept), o.max_norm),
        *(o.beta1, o.beta2, 1 - o.beta1, 1 - o.beta2, _log(o.beta1), _log(o.beta2)),
        *(o.eta, o.momentum, o.decay, o.learning_rate_mode, o.counter_halflife),
        *(o.adjustment_iter, o.adjustment_ub, o.tail_id_threshold, o.threshold_is_ratio),
        *(o.weight_norm_coefficient, o.lower_bound, o.start_iter if decay > 0 else math.inf),
        *(o.initial_accumulator_value, o.nesterov, o.ema_beta, 1 - o.ema_beta, o.ar_alpha),
        *(max(o.min_shrinkage, 0.0), -o.ftrl_learning_rate_power),
        *(o.ftrl_beta, o.ftrl_l1_reg, o.ftrl_l2_reg),
    )


@triton.jit
def _scalar(pointer: tl.tensor) -> tl.tensor:
    if pointer is None:
        return tl.full([], 1, tl.float32)
    else:
        return tl.load(pointer).to(tl.float32)


@triton.jit
def _of_rows(state: tl.tensor, rows: tl.tuple) -> tl.tensor:
    return load(state + rows.numbers, rows.live)


@triton.jit
def _set_rows(state: tl.tensor, rows: tl.tuple, x: tl.tensor) -> None:
    # Many threads read a row's number, and all must have it before one overwrites it.
    tl.debug_barrier()
    store(state + rows.numbers, x, rows.live)


@triton.jit
def _blend_rows(state: tl.tensor, rows: tl.tuple, kept: tl.tensor, added: tl.tensor) -> tl.tensor:
    x = kept * _of_rows(state, rows) + added
    _set_rows(state, rows, x)
    return x


@triton.jit
def _blend_values(state: tl.tensor, rows: tl.tuple, kept: tl.tensor, added: tl.tensor) -> tl.tensor:
    x = kept * load(state + rows.elements, rows.mask) + added
    store(state + rows.elements, x, rows.mask)
    return x


@triton.jit
def _squares(x: tl.tensor) -> tl.tensor:
    return tl.sum(x * x, 1, keep_dims=True)


@triton.jit
def _norm(x: tl.tensor) -> tl.tensor:
    return tl.sqrt_rn(_squares(x))


@triton.jit
def _clamp(x: tl.tensor, low: tl.tensor, high: tl.tensor) -> tl.tensor:
    return tl.minimum(tl.maximum(x, low), high)


@triton.jit
def _kept_over(steps: tl.tensor, o: tl.tuple) -> tl.tensor:
    sign = tl.where(steps.to(tl.int64) % 2 != 0, tl.where(o.kept < 0, -1.0, 1.0), 1.0)
    return tl.where(steps == 0, 1.0, sign * tl.exp(steps * o.log_kept))


@triton.jit
def pending_factor(previous: tl.tensor, step: tl.tensor, o: tl.tuple) -> tl.tensor:
    factor = tl.maximum(_kept_over(tl.maximum(step - previous - 1, 0.0), o), o.lower_bound)
    return tl.where(step < o.start_iter, 1.0, tl.where(previous == 0, 1.0, factor))


@triton.jit
def _sums(rows: tl.tuple, s: tl.tuple, o: tl.tuple) -> tl.tensor:
    return tl.maximum(load(s.momentum1 + rows.elements, rows.mask), o.initial_sum)


@triton.jit
def _sgd(w: tl.tensor, g: tl.tensor, rows: tl.tuple, s: tl.tuple, o: tl.tuple) -> tl.tensor:
    return w - o.rate * (g + o.l2 * w)


@triton.jit
def _adagrad(w: tl.tensor, g: tl.tensor, rows: tl.tuple, s: tl.tuple, o: tl.tuple) -> tl.tensor:
    g += o.l2 * w
    sums = _sums(rows, s, o) + g * g
    store(s.momentum1 + rows.elements, sums, rows.mask)
    return w - o.rate * g / (tl.sqrt(sums) + o.eps)


@triton.jit
def _divisor(w: tl.tensor, g: tl.tensor, rows: tl.tuple, s: tl.tuple, o: tl.tuple) -> tl.tensor:
    sums = tl.maximum(_of_rows(s.momentum1, rows), o.initial_sum)
    sums += _squares(g + o.l2 * w) / rows.dim
    _set_rows(s.momentum1, rows, sums)
    return tl.sqrt_rn(sums) + o.eps


@triton.jit
def _rowwise_adagrad(
    w: tl.tensor, g: tl.tensor, rows: tl.tuple, s: tl.tuple, o: tl.tuple
) -> tl.tensor:
    rate = o.rate / _divisor(w, g, rows, s, o)
    kept = 1 - rate * o.l2 - o.decoupled
    if s.prev_iter is not None:
        step, previous = _scalar(s.step), _of_rows(s.prev_iter, rows)
        kept *= pending_factor(previous, step, o)
        _set_rows(s.prev_iter, rows, tl.where(step < o.start_iter, previous, step))
    w = kept * w - rate * g
    if o.max_norm > 0:
        w *= o.max_norm / tl.maximum(_norm(w), o.max_norm)
    return w


@triton.jit
def _gap(rows: tl.tuple, s: tl.tuple) -> tl.tensor:
    step, previous = _scalar(s.step), _of_rows(s.prev_iter, rows)
    _set_rows(s.prev_iter, rows, tl.zeros_like(previous) + step)
    return tl.where(previous == 0, 1.0, step - previous)


@triton.jit
def _count_visit(rows: tl.tuple, s: tl.tuple, o: tl.tuple) -> tuple[tl.tensor, tl.tensor]:
    gap = _gap(rows, s)
    carried = tl.where(
        o.halflife > 0, tl.exp2(-gap / o.halflife), tl.where(o.halflife < 0, 1.0, 0.0)
    )
    return gap, _blend_rows(s.row_counter, rows, carried, 1.0)


@triton.jit
def _adjusted_rate(rate: tl.tensor, count: tl.tensor, s: tl.tuple, o: tl.tuple) -> tl.tensor:
    most, adjusted = _scalar(s.max_counter), rate
    if o.rate_mode == _INCREASE:
        adjusted = rate * _clamp(tl.exp2(tl.log2(most / (count + 1)) * o.adjustment_ub), 1.0, 10.0)
    elif o.rate_mode == _DECREASE:
        adjusted = rate * _clamp(tl.exp2(tl.log2((count + 1) / most) * o.adjustment_ub), 0.1, 1.0)
    elif o.rate_mode == _COUNTER_SGD:
        adjusted = o.rate / (tl.sqrt_rn(o.adjustment_ub * count) + o.eps)
    threshold = tl.where(o.threshold_is_ratio != 0, tl.floor(o.threshold * most), o.threshold)
    return tl.where(count > threshold, adjusted, rate)


@triton.jit
def _counter(w: tl.tensor, g: tl.tensor, rows: tl.tuple, s: tl.tuple, o: tl.tuple) -> tl.tensor:
    step = _scalar(s.step)
    gap, count = _count_visit(rows, s, o)
    divisor = _divisor(w, g, rows, s, o)
    plain_rate = o.rate / divisor
    rate = _adjusted_rate(plain_rate, count, s, o)
    kept = 1 - o.halflife / count * (o.l2 * plain_rate + o.decoupled)
    if o.decay == _ADAGRADW:
        if o.halflife == -1:
            rate = plain_rate * tl.sqrt_rn(count)
        elif o.halflife == -2:
            rate = tl.minimum(o.rate * count, o.adjustment_ub) / divisor
        missed = _kept_over(tl.minimum(gap, step - o.adjustment_iter) - 1, o)
        kept, rate = missed * o.kept, missed * rate
    is_early = tl.maximum(step, 1.0) <= o.adjustment_iter
    return tl.where(is_early, 1.0, kept) * w - tl.where(is_early, plain_rate, rate) * g


@triton.jit
def _cowclip(w: tl.tensor, g: tl.tensor, rows: tl.tuple, s: tl.tuple, o: tl.tuple) -> tl.tensor:
    _, count = _count_visit(rows, s, o)
    limit = count * tl.maximum(o.norm_coefficient * _norm(w), o.lower_bound)
    norm = _norm(g + o.l2 * w)
    rate = tl.where(norm > limit, limit / norm, 1.0) * o.rate / _divisor(w, g, rows, s, o)
    return (1 - rate * o.l2 - o.decoupled) * w - rate * g


@triton.jit
def _one_minus_exp(x: tl.tensor) -> tl.tensor:
    """For x ≤ 0. Near 0 a subtraction would lose most digits, so a series takes over."""
    series = 1 + x / 2 * (1 + x / 3 * (1 + x / 4 * (1 + x / 5 * (1 + x / 6 * (1 + x / 7)))))
    return tl.where(x > -0.5, -x * series, 1 - tl.exp(x))


@triton.jit
def _adam_change(
    w: tl.tensor, g: tl.tensor, rows: tl.tuple, s: tl.tuple, o: tl.tuple, IS_PARTIAL: tl.constexpr
) -> tl.tensor:
    g += o.l2 * w
    first = _blend_values(s.momentum1, rows, o.beta1, o.rest1 * g)
    if IS_PARTIAL:
        second = _blend_rows(s.momentum2, rows, o.beta2, o.rest2 * (_squares(g) / rows.dim))
    else:
        second = _blend_values(s.momentum2, rows, o.beta2, o.rest2 * (g * g))
    count = _scalar(s.step) if s.row_counter is None else _blend_rows(s.row_counter, rows, 1.0, 1.0)
    first *= 1 / _one_minus_exp(count * o.log_beta1)
    second *= 1 / _one_minus_exp(count * o.log_beta2)
    change = first / (tl.sqrt(second) + o.eps) + (o.weight_decay - o.l2) * w
    return tl.where(rows.mask, change, 0.0)


@triton.jit
def _trusted(w: tl.tensor, change: tl.tensor) -> tl.tensor:
    size, norm = _norm(w), _norm(change)
    return change * tl.where((size > 0) & (norm > 0), size / norm, 1.0)


@triton.jit
def _adam(w: tl.tensor, g: tl.tensor, rows: tl.tuple, s: tl.tuple, o: tl.tuple) -> tl.tensor:
    return w - o.rate * _adam_change(w, g, rows, s, o, False)


@triton.jit
def _partial_adam(
    w: tl.tensor, g: tl.tensor, rows: tl.tuple, s: tl.tuple, o: tl.tuple
) -> tl.tensor:
    return w - o.rate * _adam_change(w, g, rows, s, o, True)


@triton.jit
def _lamb(w: tl.tensor, g: tl.tensor, rows: tl.tuple, s: tl.tuple, o: tl.tuple) -> tl.tensor:
    return w - o.rate * _trusted(w, _adam_change(w, g, rows, s, o, False))


@triton.jit
def _partial_lamb(
    w: tl.tensor, g: tl.tensor, rows: tl.tuple, s: tl.tuple, o: tl.tuple
) -> tl.tensor:
    return w - o.rate * _trusted(w, _adam_change(w, g, rows, s, o, True))


@triton.jit
def _lars(w: tl.tensor, g: tl.tensor, rows: tl.tuple, s: tl.tuple, o: tl.tuple) -> tl.tensor:
    size, norm = _norm(w), _norm(g)
    trust = tl.where((size > 0) & (norm > 0), o.eta * size / (norm + o.weight_decay * size), 1.0)
    rate = o.rate * trust
    return w - _blend_values(s.momentum1, rows, o.momentum, rate * (g + o.weight_decay * w))


@triton.jit
def _sgd_momentum(
    w: tl.tensor, g: tl.tensor, rows: tl.tuple, s: tl.tuple, o: tl.tuple
) -> tl.tensor:
    g += o.weight_decay * w
    velocity = _blend_values(s.momentum1, rows, o.momentum, g)
    return w - o.rate * tl.where(o.nesterov != 0, g + o.momentum * velocity, velocity)


@triton.jit
def _rmsprop(w: tl.tensor, g: tl.tensor, rows: tl.tuple, s: tl.tuple, o: tl.tuple) -> tl.tensor:
    g += o.weight_decay * w
    mean = _blend_values(s.momentum1, rows, o.ema_beta, o.ema_rest * (g * g))
    return w - o.rate * g / (tl.sqrt(mean) + o.eps)


@triton.jit
def _powered(x: tl.tensor, o: tl.tuple) -> tl.tensor:
    other = tl.where(o.ftrl_power == 0, 1.0, tl.exp2(tl.log2(x) * o.ftrl_power))
    return tl.where(o.ftrl_power == 0.5, tl.sqrt_rn(x), other)


@triton.jit
def _ftrl(w: tl.tensor, g: tl.tensor, rows: tl.tuple, s: tl.tuple, o: tl.tuple) -> tl.tensor:
    if o.rate != 0:
        sums = _sums(rows, s, o)
        before, after = _powered(sums, o), _powered(sums + g * g, o)
        store(s.momentum1 + rows.elements, sums + g * g, rows.mask)
        linear = _blend_values(s.momentum2, rows, 1.0, g - (after - before) / o.rate * w)
        divisor = (o.ftrl_beta + after) / o.rate + o.ftrl_l2
        w = tl.where(divisor > 0, (_clamp(linear, -o.ftrl_l1, o.ftrl_l1) - linear) / divisor, w)
    return w


@triton.jit
def _rowwise_rmsprop_ar(
    w: tl.tensor, g: tl.tensor, rows: tl.tuple, s: tl.tuple, o: tl.tuple
) -> tl.tensor:
    mean = _blend_rows(s.momentum1, rows, o.ema_beta, o.ema_rest * (_squares(g) / rows.dim))
    kept = tl.maximum(1 - o.rate * o.ar_alpha * _gap(rows, s), o.min_shrinkage)
    return kept * w - o.rate / (tl.sqrt_rn(mean) + o.eps) * g


RULES: dict[float, Any] = {
    Rule.SGD: _sgd,
    Rule.ADAGRAD: _adagrad,
    Rule.ROWWISE_ADAGRAD: _rowwise_adagrad,
    Rule.COUNTER: _counter,
    Rule.COWCLIP: _cowclip,
    Rule.ADAM: _adam,
    Rule.PARTIAL_ROWWISE_ADAM: _partial_adam,
    Rule.LAMB: _lamb,
    Rule.PARTIAL_ROWWISE_LAMB: _partial_lamb,
    Rule.LARS: _lars,
    Rule.SGD_MOMENTUM: _sgd_momentum,
    Rule.RMSPROP: _rmsprop,
    Rule.FTRL: _ftrl,
    Rule.ROWWISE_RMSPROP_AR: _rowwise_rmsprop_ar,
}
