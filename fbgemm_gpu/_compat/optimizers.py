"""The fused optimizers: what state each keeps, what options it reads, and which rule it runs."""

from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import torch

from fbgemm_gpu._compat.options.formats import SparseType
from fbgemm_gpu._compat.options.optimizer import (
    CounterBasedRegularizationDefinition,
    CounterWeightDecayMode,
    CowClipDefinition,
    GlobalWeightDecayDefinition,
    LearningRateMode,
    WeightDecayMode,
)
from fbgemm_gpu._compat.options.optimizer_types import EmbOptimType
from fbgemm_gpu._core.errors import ensure, finite_number, member_of, warn_of_no_effect
from fbgemm_gpu.ops.tbe._optimizers import DECOUPLE, Rule, Settings


class State(NamedTuple):
    key: str  # its name in `get_optimizer_state()`
    is_rowwise: bool
    dtypes: tuple[SparseType, ...] = (SparseType.FP32,)


@dataclass(frozen=True)
class Optimizer:
    """A rule of None hands the gradient back. `iter` is saved only where FBGEMM saves it."""

    rule: Rule | None
    states: dict[str, State] = field(default_factory=dict)
    options: tuple[str, ...] = ()
    saves_steps: bool = False

    @property
    def reads_steps(self) -> bool:
        return self.saves_steps or "prev_iter" in self.states

    @property
    def counts_steps(self) -> bool:
        return self.reads_steps or self.rule == Rule.ROWWISE_ADAGRAD


_NARROW = (SparseType.FP32, SparseType.BF16)
_ANY_FLOAT = (*_NARROW, SparseType.FP16)
_SUM = {"momentum1": State("sum", True)}
_PREVIOUS, _COUNT = (
    {"prev_iter": State("prev_iter", True)},
    {"row_counter": State("row_counter", True)},
)
_ROWWISE = ("eps", "initial_accumulator_value", "weight_decay", "weight_decay_mode", "max_norm")
_FTRL = ("ftrl_learning_rate_power", "ftrl_beta", "ftrl_l1_reg", "ftrl_l2_reg")
_ADAM = ("eps", "weight_decay", "beta1", "beta2")


def _adam(rule: Rule, is_rowwise: bool, dtypes: tuple[SparseType, ...] = _NARROW[:1]) -> Optimizer:
    first, second = State("exp_avg", False, dtypes), State("exp_avg_sq", is_rowwise, dtypes)
    return Optimizer(rule, {"momentum1": first, "momentum2": second}, _ADAM, True)


OPTIMIZERS = {
    EmbOptimType.EXACT_SGD: Optimizer(Rule.SGD),
    EmbOptimType.EXACT_ADAGRAD: Optimizer(
        Rule.ADAGRAD, {"momentum1": State("sum", False)}, _ROWWISE[:2]
    ),
    EmbOptimType.EXACT_ROWWISE_ADAGRAD: Optimizer(Rule.ROWWISE_ADAGRAD, _SUM, _ROWWISE),
    EmbOptimType.EMAINPLACE_ROWWISE_ADAGRAD: Optimizer(Rule.ROWWISE_ADAGRAD, _SUM, _ROWWISE, True),
    EmbOptimType.ENSEMBLE_ROWWISE_ADAGRAD: Optimizer(
        Rule.ROWWISE_ADAGRAD,
        _SUM | {"momentum2": State("sparse_ema", False, _ANY_FLOAT)},
        _ROWWISE,
        True,
    ),
    EmbOptimType.ADAM: _adam(Rule.ADAM, False),
    EmbOptimType.PARTIAL_ROWWISE_ADAM: _adam(Rule.PARTIAL_ROWWISE_ADAM, True, _NARROW),
    EmbOptimType.LAMB: _adam(Rule.LAMB, False),
    EmbOptimType.PARTIAL_ROWWISE_LAMB: _adam(Rule.PARTIAL_ROWWISE_LAMB, True),
    EmbOptimType.LARS_SGD: Optimizer(
        Rule.LARS, {"momentum1": State("momentum", False)}, ("weight_decay", "eta", "momentum")
    ),
    EmbOptimType.SGD_MOMENTUM: Optimizer(
        Rule.SGD_MOMENTUM,
        {"momentum1": State("momentum_buffer", False)},
        ("weight_decay", "momentum", "nesterov"),
    ),
    EmbOptimType.RMSPROP: Optimizer(
        Rule.RMSPROP, {"momentum1": State("square_avg", False)}, ("eps", "weight_decay", "ema_beta")
    ),
    EmbOptimType.ROWWISE_RMSPROP_AR: Optimizer(
        Rule.ROWWISE_RMSPROP_AR,
        _SUM | _PREVIOUS,
        ("eps", "ema_beta", "ar_alpha", "min_shrinkage"),
        True,
    ),
    EmbOptimType.FTRL: Optimizer(
        Rule.FTRL,
        {"momentum1": State("accum", False), "momentum2": State("linear", False)},
        ("initial_accumulator_value", *_FTRL),
    ),
    EmbOptimType.NONE: Optimizer(None),
}
_OPTIONS = {name for optimizer in OPTIMIZERS.values() for name in optimizer.options}


class OptimizerArgs(NamedTuple):
    """A module's `optimizer_args`, with FBGEMM's fields.

    `regularization_mode` is the `WeightDecayMode`. So is `weight_decay_mode`, except under COUNTER
    and COWCLIP, where it is the definition's `counter_weight_decay_mode`.
    """

    stochastic_rounding: bool = True
    gradient_clipping: bool = False
    max_gradient: float = 1.0
    max_norm: float = 0.0
    eps: float = 1e-8
    beta1: float = 0.9
    beta2: float = 0.999
    weight_decay: float = 0.0
    weight_decay_mode: int = 0
    eta: float = 0.001
    momentum: float = 0.9
    counter_halflife: int = -1
    adjustment_iter: int = -1
    adjustment_ub: float = 1.0
    learning_rate_mode: int = -1
    grad_sum_decay: int = -1
    tail_id_threshold: float = 0
    is_tail_id_thresh_ratio: int = 0
    total_hash_size: int = 0
    weight_norm_coefficient: float = 0.0
    lower_bound: float = 0.0
    regularization_mode: int = 0
    use_rowwise_bias_correction: bool = False
    ar_alpha: float = 0.0
    ema_beta: float = 0.99
    min_shrinkage: float = 0.1
    initial_accumulator_value: float = 0.0
    nesterov: bool = False
    ftrl_learning_rate_power: float = -0.5
    ftrl_beta: float = 0.0
    ftrl_l1_reg: float = 0.0
    ftrl_l2_reg: float = 0.0

    @property
    def gradient_limit(self) -> float | None:
        return float(self.max_gradient) if self.gradient_clipping else None


def settings_of(optimizer: Optimizer, args: OptimizerArgs, start_iter: int) -> Settings:
    """Checks the numbers, and puts them in the operators' form."""
    shared = {
        name: finite_number(value, name)
        for name, value in args._asdict().items()
        if name in Settings._fields
    }
    for name in ("eps", "max_gradient", "initial_accumulator_value", "ar_alpha", *_FTRL[1:]):
        ensure(getattr(args, name) >= 0, f"{name} must be 0 or more, not {getattr(args, name)}")
    power, floor = args.ftrl_learning_rate_power, args.min_shrinkage
    ensure(power <= 0, f"ftrl_learning_rate_power must be 0 or less, not {power}")
    ensure(0 <= floor <= 1, f"min_shrinkage must be in [0, 1], not {floor}")
    for name in {"beta1", "beta2", "ema_beta"}.intersection(optimizer.options):
        ensure(0 <= shared[name] < 1, f"{name} must be in [0, 1), not {shared[name]}")
    decay = args.weight_decay_mode
    if args.regularization_mode == WeightDecayMode.DECOUPLE_GLOBAL:
        decay = DECOUPLE
    elif "weight_decay_mode" not in optimizer.options:
        decay = 0
    rule = optimizer.rule or Rule.SGD
    is_ratio = args.is_tail_id_thresh_ratio
    return Settings(rule, decay, threshold_is_ratio=is_ratio, start_iter=start_iter, **shared)


@dataclass(frozen=True)
class Regularization:
    """The constructor's `weight_decay_mode`, and the definitions that some modes need."""

    mode: WeightDecayMode
    counter: CounterBasedRegularizationDefinition | None = None
    cowclip: CowClipDefinition | None = None
    global_decay: GlobalWeightDecayDefinition | None = None

    def __post_init__(self) -> None:
        for mode, name, definition in (
            (WeightDecayMode.COUNTER, "counter_based_regularization", self.counter),
            (WeightDecayMode.COWCLIP, "cowclip_regularization", self.cowclip),
            (WeightDecayMode.DECOUPLE_GLOBAL, "global_weight_decay", self.global_decay),
        ):
            if self.mode != mode and definition and definition is self.global_decay:
                warn_of_no_effect(name, f"without weight_decay_mode {mode.name}")
                continue
            ensure(
                (self.mode == mode) == (definition is not None),
                f"weight_decay_mode {mode.name} and {name} come together, but the mode is "
                f"{self.mode.name} and {name} is {definition}",
            )

    def fields(self) -> dict[str, Any]:
        """Its part of `OptimizerArgs`."""
        fields: dict[str, Any] = dict.fromkeys(
            ("weight_decay_mode", "regularization_mode"), int(self.mode)
        )
        if counted := self.counter or self.cowclip:
            mode = counted.counter_weight_decay_mode
            fields["weight_decay_mode"] = int(
                member_of(CounterWeightDecayMode, mode, "counter_weight_decay_mode")
            )
            fields["counter_halflife"] = counted.counter_halflife
        if counter := self.counter:
            rate_mode = member_of(
                LearningRateMode, counter.learning_rate_mode, "learning_rate_mode"
            )
            fields |= {
                "adjustment_iter": counter.adjustment_iter,
                "adjustment_ub": counter.adjustment_ub,
                "learning_rate_mode": int(rate_mode),
                "grad_sum_decay": int(counter.grad_sum_decay),
                "tail_id_threshold": counter.tail_id_threshold.val,
                "is_tail_id_thresh_ratio": int(counter.tail_id_threshold.is_ratio),
            }
        elif self.cowclip:
            fields["weight_norm_coefficient"] = self.cowclip.weight_norm_coefficient
            fields["lower_bound"] = self.cowclip.lower_bound
        elif self.global_decay and self.mode == WeightDecayMode.DECOUPLE_GLOBAL:
            fields["lower_bound"] = self.global_decay.lower_bound
        return fields


def optimizer_for(kind: EmbOptimType, args: OptimizerArgs) -> Optimizer:
    """The entry of `OPTIMIZERS`, with the states and the rule that the options add."""
    names = ", ".join(known.name for known in OPTIMIZERS)
    ensure(kind in OPTIMIZERS, f"optimizer must be one of {names}, not {kind.name}")
    optimizer, mode = OPTIMIZERS[kind], WeightDecayMode(args.regularization_mode)
    if args.use_rowwise_bias_correction:
        ensure(
            kind == EmbOptimType.ADAM, f"use_rowwise_bias_correction needs ADAM, not {kind.name}"
        )
        optimizer = replace(optimizer, states=optimizer.states | _COUNT)
    is_plain_rowwise = kind == EmbOptimType.EXACT_ROWWISE_ADAGRAD
    if mode == WeightDecayMode.DECOUPLE_GLOBAL:
        ensure(
            is_plain_rowwise,
            f"weight_decay_mode {mode.name} needs EXACT_ROWWISE_ADAGRAD, not {kind.name}",
        )
        return replace(optimizer, states=_SUM | _PREVIOUS, saves_steps=True)
    if mode in (WeightDecayMode.COUNTER, WeightDecayMode.COWCLIP):
        if not is_plain_rowwise:
            return replace(optimizer, options=tuple(set(optimizer.options) - {"weight_decay_mode"}))
        rule = Rule.COUNTER if mode == WeightDecayMode.COUNTER else Rule.COWCLIP
        return Optimizer(rule, _SUM | _PREVIOUS | _COUNT, _ROWWISE[:4])
    return optimizer


def warn_of_unread_options(kind: EmbOptimType, optimizer: Optimizer, args: OptimizerArgs) -> None:
    defaults, mode = OptimizerArgs(), WeightDecayMode(args.regularization_mode)
    given = args._replace(weight_decay_mode=mode)
    reason = f"with optimizer {kind.name} and weight_decay_mode {mode.name}"
    unread = _OPTIONS - set(optimizer.options)
    if optimizer.rule is None:
        unread.add("gradient_clipping")
    is_rowwise = optimizer.rule in (Rule.ROWWISE_ADAGRAD, Rule.COUNTER, Rule.COWCLIP)
    lacks_mode = (
        optimizer.rule == Rule.COWCLIP and args.weight_decay_mode == CounterWeightDecayMode.ADAGRADW
    )
    if is_rowwise and (not args.weight_decay_mode or lacks_mode or "weight_decay_mode" in unread):
        unread.add("weight_decay")
    for name in sorted(unread):
        if getattr(given, name) != getattr(defaults, name):
            warn_of_no_effect(name, reason)


def state_dtypes(
    kind: EmbOptimType, optimizer: Optimizer, asked: dict[str, SparseType] | None
) -> dict[str, torch.dtype]:
    dtypes = dict.fromkeys(optimizer.states, torch.float32)
    for name, given in (asked or {}).items():
        precision = member_of(SparseType, given, f"optimizer_state_dtypes[{name!r}]")
        ensure(
            name in dtypes,
            f"optimizer_state_dtypes names {name!r}, which {kind.name} does not keep",
        )
        allowed = optimizer.states[name].dtypes
        if (
            precision not in allowed
            and kind == EmbOptimType.ENSEMBLE_ROWWISE_ADAGRAD
            and name == "momentum1"
        ):
            warn_of_no_effect("optimizer_state_dtypes['momentum1']", f"with optimizer {kind.name}")
            continue
        ensure(
            precision in allowed,
            f"optimizer_state_dtypes[{name!r}] must be {' or '.join(a.name for a in allowed)} with "
            f"{kind.name}, not {precision.name}",
        )
        dtypes[name] = precision.as_dtype()
    return dtypes
