"""The optimizers: each says which of the kernels' formulas its options mean."""

from functools import lru_cache
from typing import Any, ClassVar

import torch
from torch import Tensor

from fbgemm_gpu._core.errors import ensure, finite_number
from fbgemm_gpu._pickling import published_in
from fbgemm_gpu.nn._parameters import table_ids
from fbgemm_gpu.ops.tbe._optimizers import DECOUPLE, L2, RULES, STATE_NAMES, Rule, Settings, Step
from fbgemm_gpu.optim._rows import NARROW, Group, RowsOptimizer, State, filled, run_stock

# Each table asks for its settings at every step.
_settings_of = lru_cache(maxsize=64)(Settings)


def _l2(rule: Rule, group: Group, **options: float) -> Settings:
    decay = float(group["weight_decay"])
    return _settings_of(rule, L2 * (decay != 0), weight_decay=decay, **options)


@torch.no_grad()
def _step_plainly(optimizer: RowsOptimizer, parameter: Any, group: Group, state: State) -> None:
    """For a formula that PyTorch lacks."""
    step = int(state["step"]) + 1
    settings = optimizer._settings(group, step)
    assert settings is not None
    shape = len(parameter) if parameter.dim() else 1, -1
    moments = {
        name: state[key].view(shape)
        for name, key in zip(STATE_NAMES, optimizer._keys(group), strict=False)
    }
    values, gradient = (
        x.reshape(shape).to(moments["momentum1"].dtype) for x in (parameter, parameter.grad)
    )
    gradient = -gradient if group["maximize"] else gradient
    values = RULES[settings.rule](
        values, gradient, moments, Step(settings, optimizer._rate(group, step))
    )
    parameter.copy_(values.view_as(parameter))
    state["step"] += 1


class SGD(RowsOptimizer, torch.optim.SGD):
    """`torch.optim.SGD`. A row's momentum and decay act only when a batch looks it up."""

    _stock = torch.optim.SGD

    def _keys(self, group: Group) -> tuple[str, ...]:
        return ("momentum_buffer",) * bool(group["momentum"])

    def _state_of(self, table: Tensor, group: Group) -> State:
        if not group["momentum"] and table.dtype not in NARROW and not self.state:
            return {}
        if self.state[table].get("momentum_buffer") is not None:  # PyTorch counts no steps
            self.state[table].setdefault("step", torch.ones((), device="cpu"))
        return super()._state_of(table, group)

    def _settings(self, group: Group, step: int) -> Settings | None:
        if not group["momentum"]:
            return _l2(Rule.SGD, group)
        if group["dampening"] and step > 1:  # PyTorch does not dampen the first step
            return None
        return _l2(Rule.SGD_MOMENTUM, group, momentum=group["momentum"], nesterov=group["nesterov"])

    def _step_dense(self, groups: list[Group], state: dict[Tensor, State]) -> None:
        super()._step_dense(groups, state)
        # Narrow tables count their steps. A distributed checkpoint wants state for all or none.
        for group in groups if state else ():
            for parameter in () if group["momentum"] else group["params"]:
                state[parameter].setdefault("step", torch.zeros((), device="cpu"))

    def _for_rows(self, group: Group, steps: float) -> Group:
        return super()._for_rows(group, steps) | {"dampening": group["dampening"] * bool(steps)}


class Adagrad(RowsOptimizer, torch.optim.Adagrad):
    """`torch.optim.Adagrad`. A row's decay acts only when a batch looks it up."""

    _stock, _rule = torch.optim.Adagrad, Rule.ADAGRAD

    def add_param_group(self, param_group: Group) -> None:
        """As in PyTorch, the state is there before the first step."""
        super().add_param_group(param_group)
        group, tables = self.param_groups[-1], table_ids()
        for parameter in group["params"]:
            if id(parameter) in tables:
                self._state_of(parameter, group)
                continue
            start = self.defaults["initial_accumulator_value"]
            stock = torch.optim.Adagrad(
                [parameter], initial_accumulator_value=start, fused=group["fused"]
            )
            self.state[parameter] = stock.state[parameter]

    def _keys(self, group: Group) -> tuple[str, ...]:
        return ("sum",)

    def _new_state(self, key: str, table: Tensor, group: Group) -> Tensor:
        return filled(table, group["initial_accumulator_value"], self._rule != Rule.ADAGRAD)

    def _settings(self, group: Group, step: int) -> Settings | None:
        return _l2(self._rule, group, eps=group["eps"])

    def _rate(self, group: Group, step: int) -> float:
        return float(group["lr"]) / (1 + (step - 1) * group["lr_decay"])


class RowwiseAdagrad(Adagrad):
    """Adagrad with one sum for each row of a table, fed by the mean of its squared gradient.

    Other parameters get `torch.optim.Adagrad`, whose arguments this takes.
    """

    _rule = Rule.ROWWISE_ADAGRAD

    def _needs_rows(self, table: Tensor) -> bool:
        return True

    def _state_of(self, table: Tensor, group: Group) -> State:
        state = super()._state_of(table, group)
        if state["sum"].dim() > 1:  # it was not known to be a table
            state["sum"] = state["sum"].flatten(1).mean(1)
        return state

    def _step_dense(self, groups: list[Group], state: dict[Tensor, State]) -> None:
        if state is self.state:
            return super()._step_dense(groups, state)
        for rows, own in state.items():
            _step_plainly(self, rows, groups[0], own)


class Adam(RowsOptimizer, torch.optim.Adam):
    """`torch.optim.Adam`. A row, its moments and its decay move only when a batch looks it up."""

    _stock: ClassVar[Any] = torch.optim.Adam

    def _keys(self, group: Group) -> tuple[str, ...]:
        return ("exp_avg", "exp_avg_sq", "max_exp_avg_sq")[: 2 + group["amsgrad"]]

    def _settings(self, group: Group, step: int) -> Settings | None:
        beta1, beta2 = map(float, group["betas"])
        settings = _l2(Rule.ADAM, group, eps=group["eps"], beta1=beta1, beta2=beta2)
        if group["decoupled_weight_decay"]:
            settings = settings._replace(decay=DECOUPLE)
        return None if group["amsgrad"] else settings


class AdamW(Adam, torch.optim.AdamW):
    """`torch.optim.AdamW`. A row, its moments and its decay move only when a batch looks it up."""

    _stock = torch.optim.AdamW


class SparseAdam(RowsOptimizer, torch.optim.SparseAdam):
    """`torch.optim.SparseAdam`, which gives parameters with a dense gradient to Adam."""

    _stock = torch.optim.SparseAdam

    def _keys(self, group: Group) -> tuple[str, ...]:
        return "exp_avg", "exp_avg_sq"

    def _settings(self, group: Group, step: int) -> Settings | None:
        beta1, beta2 = map(float, group["betas"])
        # It adds eps before the bias is corrected, and Adam after.
        return _settings_of(
            Rule.ADAM, eps=group["eps"] / (1 - beta2**step) ** 0.5, beta1=beta1, beta2=beta2
        )

    def _for_rows(self, group: Group, steps: float) -> Group:
        settings = self._settings(group, int(steps) + 1)
        assert settings is not None
        return group | {"eps": settings.eps}

    def _step_dense(self, groups: list[Group], state: dict[Tensor, State]) -> None:
        adam = torch.optim.Adam([torch.empty(0, device="cpu")])
        run_stock(torch.optim.Adam, adam, [adam.defaults | group for group in groups], state)


class RMSprop(RowsOptimizer, torch.optim.RMSprop):
    """`torch.optim.RMSprop`. A row and its state move only when a batch looks it up."""

    _stock = torch.optim.RMSprop

    def _keys(self, group: Group) -> tuple[str, ...]:
        return (
            "square_avg",
            *["momentum_buffer"] * bool(group["momentum"]),
            *["grad_avg"] * group["centered"],
        )

    def _settings(self, group: Group, step: int) -> Settings | None:
        if group["momentum"] or group["centered"]:
            return None
        return _l2(Rule.RMSPROP, group, eps=group["eps"], ema_beta=group["alpha"])


class _FtrlOptions(torch.optim.Optimizer):
    def __init__(
        self,
        params: Any,
        lr: float = 0.01,
        ftrl_learning_rate_power: float = -0.5,
        ftrl_beta: float = 0.0,
        ftrl_l1_reg: float = 0.0,
        ftrl_l2_reg: float = 0.0,
        initial_accumulator_value: float = 0.0,
        *,
        maximize: bool = False,
    ) -> None:
        options = {
            "lr": lr,
            "ftrl_beta": ftrl_beta,
            "ftrl_l1_reg": ftrl_l1_reg,
            "ftrl_l2_reg": ftrl_l2_reg,
            "initial_accumulator_value": initial_accumulator_value,
        }
        for name, value in options.items():
            finite_number(value, name, 0)
        power = ftrl_learning_rate_power
        ensure(power <= 0, f"ftrl_learning_rate_power must be 0 or less, not {power}")
        super().__init__(
            params, options | {"ftrl_learning_rate_power": power, "maximize": maximize}
        )


class FTRL(RowsOptimizer):
    """FTRL-Proximal (McMahan et al., 2013), whose L1 term sets weights to exactly zero.

    After `params` it takes `lr` (0.01), `ftrl_learning_rate_power` (-0.5), `ftrl_beta`,
    `ftrl_l1_reg`, `ftrl_l2_reg` and `initial_accumulator_value` (all 0), and `maximize`.
    """

    _stock = _FtrlOptions

    def _keys(self, group: Group) -> tuple[str, ...]:
        return "accum", "linear"

    def _new_state(self, key: str, table: Tensor, group: Group) -> Tensor:
        return filled(table, group["initial_accumulator_value"] * (key == "accum"))

    def _settings(self, group: Group, step: int) -> Settings | None:
        return Settings(Rule.FTRL, **{key: group[key] for key in group if key.startswith("ftrl_")})

    def _step_dense(self, groups: list[Group], state: dict[Tensor, State]) -> None:
        for group in groups:
            for parameter in filter(Tensor.numel, group["params"]):
                own = self._state_of(parameter, group) if state is self.state else state[parameter]
                _step_plainly(self, parameter, group, own)


published_in(
    "fbgemm_gpu.optim", SGD, Adagrad, RowwiseAdagrad, Adam, AdamW, SparseAdam, RMSprop, FTRL
)
