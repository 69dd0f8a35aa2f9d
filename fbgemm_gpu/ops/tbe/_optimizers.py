"""The optimizers in plain PyTorch. Each maps weights and summed gradients to new weights.

`docs/training.md` has the formulas, and `fbgemm_cpu/src/embedding/optimizers.h` the tuned twins.
"""

import enum
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor


class Rule(enum.IntEnum):
    SGD = 0
    ADAGRAD = 1
    ROWWISE_ADAGRAD = 2
    COUNTER = 3
    COWCLIP = 4
    ADAM = 5
    PARTIAL_ROWWISE_ADAM = 6
    LAMB = 7
    PARTIAL_ROWWISE_LAMB = 8
    LARS = 9
    SGD_MOMENTUM = 10
    RMSPROP = 11
    FTRL = 12
    ROWWISE_RMSPROP_AR = 13


L2, DECOUPLE, ADAGRADW = 1, 2, 3
EQUAL, INCREASE, DECREASE, COUNTER_SGD = -1, 0, 1, 2


class Settings(NamedTuple):
    """The `settings` tensor, in FP64. Exported programs hold it, so fields may only be appended."""

    rule: float = Rule.SGD
    decay: float = 0
    learning_rate_mode: float = EQUAL
    stochastic_rounding: float = False
    threshold_is_ratio: float = False
    eps: float = 1e-8
    weight_decay: float = 0
    max_norm: float = 0
    beta1: float = 0.9
    beta2: float = 0.999
    eta: float = 0.001
    momentum: float = 0.9
    counter_halflife: float = -1
    adjustment_iter: float = -1
    adjustment_ub: float = 1
    tail_id_threshold: float = 0
    weight_norm_coefficient: float = 0
    lower_bound: float = 0
    start_iter: float = 0
    initial_accumulator_value: float = 0
    nesterov: float = False
    ema_beta: float = 0.99
    ar_alpha: float = 0
    min_shrinkage: float = 0.1
    ftrl_learning_rate_power: float = -0.5
    ftrl_beta: float = 0
    ftrl_l1_reg: float = 0
    ftrl_l2_reg: float = 0

    def as_tensor(self) -> Tensor:
        return torch.tensor([*map(float, self)], dtype=torch.float64, device="cpu")


SETTINGS_OF_FORMAT_1 = 19


@dataclass(frozen=True)
class Step:
    settings: Settings
    learning_rate: float
    number: int = 1
    max_counter: float = 1

    @property
    def kept(self) -> float:
        """The share of a row that one step of decoupled decay leaves."""
        return 1 - self.learning_rate * self.settings.weight_decay

    @property
    def decays_globally(self) -> bool:
        return self.number >= self.settings.start_iter and self.settings.weight_decay > 0

    def pending_factor(self, previous: Tensor) -> Tensor:
        """What a row that was last updated at step `previous` has yet to lose."""
        factor = self.kept ** (self.number - previous.double() - 1).clamp(min=0)
        return torch.where(previous == 0, 1, factor.clamp(min=self.settings.lower_bound).float())


# The updated rows' states, by name: FP32 [rows, dim] or [rows, 1]. A rule changes them in place.
State = dict[str, Tensor]
STATE_NAMES = ("momentum1", "momentum2", "prev_iter", "row_counter")


# The states that each rule needs: True for a number per row, False for one per value.
_COUNTED = {"momentum1": True, "prev_iter": True, "row_counter": True}
STATES: dict[float, dict[str, bool]] = {
    Rule.SGD: {},
    Rule.ADAGRAD: {"momentum1": False},
    Rule.ROWWISE_ADAGRAD: {"momentum1": True},
    Rule.COUNTER: _COUNTED,
    Rule.COWCLIP: _COUNTED,
    Rule.ADAM: {"momentum1": False, "momentum2": False},
    Rule.PARTIAL_ROWWISE_ADAM: {"momentum1": False, "momentum2": True},
    Rule.LAMB: {"momentum1": False, "momentum2": False},
    Rule.PARTIAL_ROWWISE_LAMB: {"momentum1": False, "momentum2": True},
    Rule.LARS: {"momentum1": False},
    Rule.SGD_MOMENTUM: {"momentum1": False},
    Rule.RMSPROP: {"momentum1": False},
    Rule.FTRL: {"momentum1": False, "momentum2": False},
    Rule.ROWWISE_RMSPROP_AR: {"momentum1": True, "prev_iter": True},
}


def _norm(x: Tensor) -> Tensor:
    return x.norm(dim=1, keepdim=True)


def _with_l2(w: Tensor, g: Tensor, o: Settings) -> Tensor:
    return g + o.weight_decay * w if o.decay == L2 else g


def _sums(state: State, o: Settings) -> Tensor:
    """A sum only grows, so one below its initial value is that of a row that is new or reset."""
    return state["momentum1"].clamp_(min=o.initial_accumulator_value)


def _sgd(w: Tensor, g: Tensor, state: State, step: Step) -> Tensor:
    return w - step.learning_rate * _with_l2(w, g, step.settings)


def _adagrad(w: Tensor, g: Tensor, state: State, step: Step) -> Tensor:
    o = step.settings
    g = _with_l2(w, g, o)
    return w - step.learning_rate * g / (_sums(state, o).addcmul_(g, g).sqrt() + o.eps)


def _rowwise_divisor(w: Tensor, g: Tensor, state: State, o: Settings) -> Tensor:
    return _sums(state, o).add_(_with_l2(w, g, o).square().mean(1, keepdim=True)).sqrt() + o.eps


def _kept(rate: Tensor, step: Step) -> Tensor | float:
    o = step.settings
    return 1 - rate * o.weight_decay if o.decay == L2 else step.kept if o.decay == DECOUPLE else 1


def _rowwise_adagrad(w: Tensor, g: Tensor, state: State, step: Step) -> Tensor:
    o = step.settings
    rate = step.learning_rate / _rowwise_divisor(w, g, state, o)
    kept = _kept(rate, step)
    if "prev_iter" in state and step.decays_globally:
        kept = kept * step.pending_factor(state["prev_iter"])
        state["prev_iter"].fill_(step.number)
    w = kept * w - rate * g
    return w * (o.max_norm / _norm(w).clamp(min=o.max_norm)) if o.max_norm > 0 else w


def _gap(state: State, step: Step) -> Tensor:
    """The steps since each row's last update, which is now this one."""
    previous = state["prev_iter"]
    gap = torch.where(previous == 0, 1, step.number - previous)
    previous.fill_(step.number)
    return gap


def _count_visit(state: State, step: Step) -> tuple[Tensor, Tensor]:
    """The gap, and each row's count of updates."""
    gap, halflife = _gap(state, step), step.settings.counter_halflife
    carried = 2 ** (-gap / halflife) if halflife > 0 else float(halflife < 0)
    return gap, state["row_counter"].mul_(carried).add_(1)


def _adjusted_rate(rate: Tensor, count: Tensor, step: Step) -> Tensor:
    o = step.settings
    if o.learning_rate_mode == INCREASE:
        adjusted = rate * ((step.max_counter / (count + 1)) ** o.adjustment_ub).clamp(1, 10)
    elif o.learning_rate_mode == DECREASE:
        adjusted = rate * (((count + 1) / step.max_counter) ** o.adjustment_ub).clamp(0.1, 1)
    elif o.learning_rate_mode == COUNTER_SGD:
        adjusted = step.learning_rate / ((o.adjustment_ub * count).sqrt() + o.eps)
    else:
        return rate
    threshold = o.tail_id_threshold
    if o.threshold_is_ratio:
        threshold = threshold * step.max_counter // 1
    return torch.where(count > threshold, adjusted, rate)


def _counter(w: Tensor, g: Tensor, state: State, step: Step) -> Tensor:
    o = step.settings
    gap, count = _count_visit(state, step)
    divisor = _rowwise_divisor(w, g, state, o)
    plain_rate = step.learning_rate / divisor
    if o.adjustment_iter > 0 and step.number <= o.adjustment_iter:
        return w - plain_rate * g
    rate = _adjusted_rate(plain_rate, count, step)
    if o.decay == ADAGRADW:
        if o.counter_halflife == -1:
            rate = plain_rate * count.sqrt()
        elif o.counter_halflife == -2:
            rate = (step.learning_rate * count).clamp(max=o.adjustment_ub) / divisor
        missed = step.kept ** (gap.double().clamp(max=step.number - o.adjustment_iter) - 1)
        return missed.float() * (step.kept * w - rate * g)
    decay_rate = plain_rate if o.decay == L2 else step.learning_rate * (o.decay == DECOUPLE)
    return (1 - o.counter_halflife / count * o.weight_decay * decay_rate) * w - rate * g


def _cowclip(w: Tensor, g: Tensor, state: State, step: Step) -> Tensor:
    o = step.settings
    count = _count_visit(state, step)[1]
    limit = count * (o.weight_norm_coefficient * _norm(w)).clamp(min=o.lower_bound)
    norm = _norm(_with_l2(w, g, o))
    clip = torch.where(norm > limit, limit / norm, 1)
    rate = clip * step.learning_rate / _rowwise_divisor(w, g, state, o)
    return _kept(rate, step) * w - rate * g


def _adam(w: Tensor, g: Tensor, state: State, step: Step, is_lamb: bool = False) -> Tensor:
    o = step.settings
    g, first, second = _with_l2(w, g, o), state["momentum1"], state["momentum2"]
    squares = g.square().mean(1, keepdim=True) if second.shape[1] == 1 else g.square()
    first.mul_(o.beta1).add_(g, alpha=1 - o.beta1)
    second.mul_(o.beta2).add_(squares, alpha=1 - o.beta2)
    count = state["row_counter"].add_(1) if "row_counter" in state else w.new_tensor(step.number)
    first_share, second_share = (
        (1 - beta ** count.double()).float() for beta in (o.beta1, o.beta2)
    )
    change = first / first_share / ((second / second_share).sqrt() + o.eps)
    change += o.weight_decay * (o.decay != L2) * w
    if is_lamb:
        change *= torch.where((_norm(w) > 0) & (_norm(change) > 0), _norm(w) / _norm(change), 1)
    return w - step.learning_rate * change


def _lars(w: Tensor, g: Tensor, state: State, step: Step) -> Tensor:
    o = step.settings
    size, norm = _norm(w), _norm(g)
    trust = torch.where((size > 0) & (norm > 0), o.eta * size / (norm + o.weight_decay * size), 1)
    rate = step.learning_rate * trust
    return w - state["momentum1"].mul_(o.momentum).add_(rate * (g + o.weight_decay * w))


def _sgd_momentum(w: Tensor, g: Tensor, state: State, step: Step) -> Tensor:
    o = step.settings
    g = g + o.weight_decay * w
    velocity = state["momentum1"].mul_(o.momentum).add_(g)
    return w - step.learning_rate * (g + o.momentum * velocity if o.nesterov else velocity)


def _rmsprop(w: Tensor, g: Tensor, state: State, step: Step) -> Tensor:
    o = step.settings
    g = g + o.weight_decay * w
    mean = state["momentum1"].mul_(o.ema_beta).addcmul_(g, g, value=1 - o.ema_beta)
    return w - step.learning_rate * g / (mean.sqrt() + o.eps)


def _ftrl(w: Tensor, g: Tensor, state: State, step: Step) -> Tensor:
    o, rate = step.settings, step.learning_rate
    if rate == 0:  # as a warm-up may start
        return w
    before = _sums(state, o) ** -o.ftrl_learning_rate_power
    after = state["momentum1"].addcmul_(g, g) ** -o.ftrl_learning_rate_power
    linear = state["momentum2"].add_(g - (after - before) / rate * w)
    excess = linear.clamp(-o.ftrl_l1_reg, o.ftrl_l1_reg) - linear
    divisor = (o.ftrl_beta + after) / rate + o.ftrl_l2_reg
    return torch.where(divisor > 0, excess / divisor, w)


def _rowwise_rmsprop_ar(w: Tensor, g: Tensor, state: State, step: Step) -> Tensor:
    o, rate = step.settings, step.learning_rate
    squares = g.square().mean(1, keepdim=True)
    mean = state["momentum1"].mul_(o.ema_beta).add_(squares, alpha=1 - o.ema_beta)
    kept = (1 - rate * o.ar_alpha * _gap(state, step)).clamp(min=max(o.min_shrinkage, 0))
    return kept * w - rate / (mean.sqrt() + o.eps) * g


RULES: dict[float, Callable[[Tensor, Tensor, State, Step], Tensor]] = {
    Rule.SGD: _sgd,
    Rule.ADAGRAD: _adagrad,
    Rule.ROWWISE_ADAGRAD: _rowwise_adagrad,
    Rule.COUNTER: _counter,
    Rule.COWCLIP: _cowclip,
    Rule.ADAM: _adam,
    Rule.PARTIAL_ROWWISE_ADAM: _adam,
    Rule.LAMB: partial(_adam, is_lamb=True),
    Rule.PARTIAL_ROWWISE_LAMB: partial(_adam, is_lamb=True),
    Rule.LARS: _lars,
    Rule.SGD_MOMENTUM: _sgd_momentum,
    Rule.RMSPROP: _rmsprop,
    Rule.FTRL: _ftrl,
    Rule.ROWWISE_RMSPROP_AR: _rowwise_rmsprop_ar,
}
