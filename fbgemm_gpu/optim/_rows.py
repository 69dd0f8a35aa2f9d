"""What all optimizers share: a table's rows go through the kernels, and the rest to PyTorch."""

from collections.abc import Callable
from functools import reduce
from itertools import chain, starmap
from operator import add
from typing import Any, ClassVar

import torch
from torch import Tensor
from torch.optim import Optimizer

from fbgemm_gpu._core.errors import ensure
from fbgemm_gpu._core.saving import stamped, unstamped
from fbgemm_gpu._core.step import sparse_gradient
from fbgemm_gpu._core.tables import zeros
from fbgemm_gpu.nn import _parameters as parameters
from fbgemm_gpu.ops.tbe._optimizers import STATES, Settings
from fbgemm_gpu.optim._kernel import Kernel

Group = dict[str, Any]
State = dict[str, Any]
NARROW = (torch.float16, torch.bfloat16)


def filled(parameter: Tensor, value: float = 0, is_rowwise: bool = False) -> Tensor:
    """A table's state, which is never narrower than FP32."""
    shape = parameter.shape[:1] if is_rowwise else parameter.shape
    dtype = torch.promote_types(parameter.dtype, torch.float32)
    state = zeros(shape.numel(), dtype, parameter.device).view(shape)
    return state.fill_(value) if value else state


class RowsOptimizer(Optimizer):
    """Comes before `_stock` among a class's bases, and has its arguments and state."""

    _stock: ClassVar[type[Optimizer]]

    def __init__(self, params: Any, *args: Any, in_backward: bool = False, **kwargs: Any) -> None:
        defaults = self._stock([torch.empty(0, device="cpu")], *args, **kwargs).defaults
        ensure(not defaults.get("differentiable"), "the update of a table is not differentiable")
        self._in_backward = in_backward
        self._start()
        Optimizer.__init__(self, params, defaults)

    def _start(self) -> None:
        self._kernels: dict[Tensor, Kernel] = {}
        self._places: dict[Tensor, tuple[int, int]] = {}  # a parameter's group, and its own number
        self._has_updated_early = False

    def _settings(self, group: Group, step: int) -> Settings | None:
        """The kernels' formula for a group's options, if they have one."""
        raise NotImplementedError

    def _rate(self, group: Group, step: int) -> float:
        return float(group["lr"])

    def _keys(self, group: Group) -> tuple[str, ...]:
        """Of a table's states. Those that the kernels know come first, in their order."""
        raise NotImplementedError

    def _new_state(self, key: str, table: Tensor, group: Group) -> Tensor:
        return filled(table)

    def _needs_rows(self, table: Tensor) -> bool:
        """Whether a table's state differs from what `_stock` would keep for it."""
        return table.dtype in NARROW

    @property
    def skipped_rows(self) -> int:
        """How many rows were left as they were, because their gradient had overflowed."""
        return sum(int(kernel.optimizer.counts["skipped"]) for kernel in self._kernels.values())

    def _unscales_by_itself(self) -> bool:
        if self._has_updated_early:
            raise RuntimeError(
                "tables were updated from a scaled gradient: with in_backward=True, use "
                "fbgemm_gpu.optim.GradScaler"
            )
        return False

    # Every `GradScaler` asks this before it steps.
    _step_supports_amp_scaling: Any = property(_unscales_by_itself)

    def add_param_group(self, param_group: Group) -> None:
        super().add_param_group(param_group)
        self._claim(len(self.param_groups) - 1)

    def _claim(self, number: int) -> None:
        for parameter in self.param_groups[number]["params"]:
            self._places[parameter] = number, len(self._places)
            # A parameter answers to the optimizer that took it last.
            parameters.learners.discard(id(parameter))
            if self._in_backward:
                parameters.learners[id(parameter)] = self

    def __getstate__(self) -> dict[str, Any]:
        return stamped(super().__getstate__() | {"_in_backward": self._in_backward})

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(unstamped(state))
        self._start()
        for number in range(len(self.param_groups)):
            self._claim(number)

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        super().load_state_dict(state_dict)
        # PyTorch casts each state to its parameter's type.
        groups = state_dict["param_groups"], self.param_groups
        numbers, own = (chain.from_iterable(group["params"] for group in side) for side in groups)
        for number, parameter in zip(numbers, own, strict=True):
            saved = state_dict["state"].get(number, {}) if parameter.dtype in NARROW else {}
            for key, value in saved.items():
                if key != "step" and isinstance(value, Tensor) and value.dtype == torch.float32:
                    self.state[parameter][key] = value.to(parameter.device, copy=True)

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Updates every dense parameter, and the rows of each table that have a gradient."""
        loss = None
        if closure is not None:
            with torch.enable_grad():
                loss = closure()
        is_compiling = torch.compiler.is_compiling()
        groups = (
            parameters.outside_graph(self._step_tables) if is_compiling else self._step_tables()
        )
        if groups:
            self._step_dense(groups, self.state)
        return loss

    def _step_tables(self) -> list[Group]:
        """Returns the groups of the parameters that are left."""
        self._has_updated_early, left, tables = False, [], None
        with torch.no_grad():
            for group in self.param_groups:
                dense = []
                for parameter in group["params"]:
                    if (gradient := parameter.grad) is None:
                        continue
                    if (
                        not gradient.is_sparse
                        and gradient.dim() == 2
                        and self._needs_rows(parameter)
                    ):
                        tables = parameters.table_ids() if tables is None else tables
                        if id(parameter) in tables or parameter in self._kernels:
                            gradient = gradient.to_sparse(1)
                    if gradient.is_sparse:
                        self._step_rows(parameter, gradient, group)
                    else:
                        dense.append(parameter)
                if dense:
                    left.append(group | {"params": dense})
        return left

    def _step_dense(self, groups: list[Group], state: dict[Tensor, State]) -> None:
        run_stock(self._stock, self, groups, state)

    def _state_of(self, table: Tensor, group: Group) -> State:
        state = self.state[table]
        if "step" not in state:
            state["step"] = torch.zeros((), dtype=torch.float32, device="cpu")
        for key in self._keys(group):
            if (own := state.get(key)) is None:
                state[key] = self._new_state(key, table, group)
            elif own.is_sparse or own.dtype in NARROW:  # as PyTorch's checkpoints have them
                state[key] = own.to_dense().to(torch.promote_types(own.dtype, torch.float32))
        return state

    def _kernel_for(self, table: Tensor, group: Group, state: State) -> Kernel | None:
        """Ready for the table's next step, if the kernels have its formula."""
        steps = int(state.get("step", 0))
        if (settings := self._settings(group, steps + 1)) is None:
            return None
        if table.dtype in NARROW:
            settings = settings._replace(stochastic_rounding=True)
        kernel, form = self._kernels.get(table), (table.shape, table.dtype, table.device)
        if kernel is None or kernel.form != form:
            kernel = self._kernels[table] = Kernel(form, self._places.get(table, (0, 0))[1])
        keys = self._keys(group)[: len(STATES[settings.rule])]
        kernel.prepare(settings, self._rate(group, steps + 1), steps, state, keys)
        return kernel

    def _step_rows(self, table: Tensor, gradient: Tensor, group: Group) -> None:
        state = self._state_of(table, group)
        is_table = table.dim() == 2 and gradient.sparse_dim() == 1 and parameters.has_kernels(table)
        if is_table and (kernel := self._kernel_for(table, group, state)):
            kernel.update_from_sparse(table, -gradient if group.get("maximize") else gradient)
        else:
            self._step_gathered(table, gradient.coalesce(), group, state)

    def _update_in_backward(self, weight: Tensor, lookups: list[parameters.Lookup]) -> None:
        group, (gradient, rows, batch) = self.param_groups[self._places[weight][0]], lookups[0]
        with torch.no_grad():
            if weight.grad is not None:  # from another use: `step` takes the sum
                weight.grad = parameters.summed(sum(starmap(sparse_gradient, lookups), weight.grad))
                return
            state = self._state_of(weight, group)
            if len(lookups) == 1 and (kernel := self._kernel_for(weight, group, state)):
                kernel.update(rows, batch, -gradient if group.get("maximize") else gradient)
            else:
                self._step_rows(weight, reduce(add, starmap(sparse_gradient, lookups)), group)
            self._has_updated_early = True

    def _step_gathered(self, table: Tensor, gradient: Tensor, group: Group, state: State) -> None:
        """Any option and any type, by a dense step on a copy of the rows."""
        at, steps = tuple(gradient.indices()), float(state.get("step", 0))
        dtype = torch.promote_types(table.dtype, torch.float32)
        rows = table[at].to(dtype)
        rows.grad = gradient.values().to(dtype)
        own = {
            key: value[at] for key, value in state.items() if key != "step" and value is not None
        }
        self._step_dense(
            [self._for_rows(group, steps) | {"params": [rows]}],
            {rows: own | {"step": torch.tensor(steps, device="cpu")}},
        )
        table[at] = rows.to(table.dtype)
        for key, value in own.items():
            state[key][at] = value
        if state:
            state["step"] += 1

    def _for_rows(self, group: Group, steps: float) -> Group:
        """The options of `_step_gathered`."""
        return group | {"fused": False, "capturable": False}


def run_stock(
    kind: type[Optimizer], like: Optimizer, groups: list[Group], state: dict[Tensor, State]
) -> None:
    """A step of PyTorch's, without the hooks, which have run already."""
    stock = object.__new__(kind)
    stock.defaults, stock.param_groups, stock.state = like.defaults, groups, state  # type: ignore[assignment]
    step: Any = kind.step
    while getattr(step, "hooked", False):
        step = step.__wrapped__
    step(stock)
