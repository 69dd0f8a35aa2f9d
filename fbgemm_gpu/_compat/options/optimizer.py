"""The options of the fused optimizers. `docs/training.md` has their formulas."""

import enum
from dataclasses import dataclass, field

from fbgemm_gpu._pickling import published_in


class DoesNotHavePrefix(Exception):
    """A module was asked for a state that its optimizer does not keep."""


class WeightDecayMode(enum.IntEnum):
    """How rowwise Adagrad applies ``weight_decay``."""

    NONE = 0
    L2 = 1
    DECOUPLE = 2
    COUNTER = 3
    COWCLIP = 4
    DECOUPLE_GLOBAL = 5


class CounterWeightDecayMode(enum.IntEnum):
    NONE = 0
    L2 = 1
    DECOUPLE = 2
    ADAGRADW = 3


class LearningRateMode(enum.IntEnum):
    EQUAL = -1
    TAIL_ID_LR_INCREASE = 0
    TAIL_ID_LR_DECREASE = 1
    COUNTER_SGD = 2


class GradSumDecay(enum.IntEnum):
    NO_DECAY = -1
    CTR_DECAY = 0


class StepMode(enum.IntEnum):
    NONE = 0
    USE_COUNTER = 1
    USE_ITER = 2


@dataclass(frozen=True)
class TailIdThreshold:
    """The count up to which a row keeps the plain learning rate, or its share of the highest."""

    val: float = 0
    is_ratio: bool = False


@dataclass(frozen=True)
class CounterBasedRegularizationDefinition:
    """Scales each row's decay and learning rate by how often it has been updated."""

    counter_weight_decay_mode: CounterWeightDecayMode = CounterWeightDecayMode.NONE
    counter_halflife: int = -1
    adjustment_iter: int = -1
    adjustment_ub: float = 1.0
    learning_rate_mode: LearningRateMode = LearningRateMode.EQUAL
    grad_sum_decay: GradSumDecay = GradSumDecay.NO_DECAY
    tail_id_threshold: TailIdThreshold = field(default_factory=TailIdThreshold)
    max_counter_update_freq: int = 1000


@dataclass(frozen=True)
class CowClipDefinition:
    """Clips each row's gradient by its norm and update count (arXiv 2204.06240)."""

    counter_weight_decay_mode: CounterWeightDecayMode = CounterWeightDecayMode.NONE
    counter_halflife: int = -1
    weight_norm_coefficient: float = 0.0
    lower_bound: float = 0.0


@dataclass(frozen=True)
class GlobalWeightDecayDefinition:
    """Decays a row for the steps in which it was not looked up, when it next is."""

    start_iter: int = 0
    lower_bound: float = 0.0


@dataclass(frozen=True)
class UserEnabledConfigDefinition:
    """Adam's per-row step count, and write-back, where only a row's first gradient counts."""

    use_rowwise_bias_correction: bool = False
    use_writeback_bwd_prehook: bool = False
    writeback_first_feature_only: bool = False
    precompute_writeback: bool = False


@dataclass(frozen=True)
class EnsembleModeDefinition:
    """Keeps a moving average of the tables, and swaps it in from time to time."""

    step_ema: float = 10000
    step_swap: float = 10000
    step_start: float = 0
    step_ema_coef: float = 0.6
    step_mode: StepMode = StepMode.USE_ITER


@dataclass(frozen=True)
class EmainplaceModeDefinition:
    """Keeps a moving average of each row's first half in its second half."""

    step_ema: float = 10
    step_start: float = 0
    step_ema_coef: float = 0.6


published_in(
    "fbgemm_gpu.tbe.config.optimizer_config",
    DoesNotHavePrefix,
    WeightDecayMode,
    CounterWeightDecayMode,
    LearningRateMode,
    GradSumDecay,
    StepMode,
    TailIdThreshold,
    CounterBasedRegularizationDefinition,
    CowClipDefinition,
    GlobalWeightDecayDefinition,
    UserEnabledConfigDefinition,
    EnsembleModeDefinition,
    EmainplaceModeDefinition,
)
