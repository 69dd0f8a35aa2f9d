"""FBGEMM's methods that change a fused optimizer's numbers."""

from typing import Any

import torch
from torch import Tensor

from fbgemm_gpu._compat.optimizers import Optimizer, OptimizerArgs, settings_of
from fbgemm_gpu._compat.options.optimizer_types import EmbOptimType
from fbgemm_gpu._core.errors import finite_number, whole_number
from fbgemm_gpu.kernels import mirrors
from fbgemm_gpu.ops.tbe._layout import of_fixed_shape

_HYPER_PARAMETERS = ("lr", "eps", "beta1", "beta2", "weight_decay", "lower_bound")


class OptimizerControls:
    optimizer: EmbOptimType
    iter: Tensor
    _optimizer: Optimizer
    _start_iter = 0

    def _choose_numbers(self, args: OptimizerArgs, learning_rate: float) -> None:
        self._settings = of_fixed_shape(self._settings_of(args))
        self._optimizer_args = args
        rate = finite_number(learning_rate, "learning_rate")
        self.learning_rate_tensor = torch.tensor(rate, dtype=torch.float32, device="cpu")

    def _settings_of(self, args: OptimizerArgs) -> Tensor:
        return settings_of(self._optimizer, args, self._start_iter).as_tensor()

    def _assemble(self) -> None:
        """Makes the module's step from its options."""
        raise NotImplementedError

    @property
    def optimizer_args(self) -> OptimizerArgs:
        """The optimizer's settings. Assign `optimizer_args._replace(...)` to change them."""
        return self._optimizer_args

    @optimizer_args.setter
    def optimizer_args(self, args: OptimizerArgs) -> None:
        # In place, so that a backward pass that is still to come sees them too.
        self._settings.copy_(self._settings_of(args))
        mirrors.refresh(self.learning_rate_tensor)
        old, self._optimizer_args = self._optimizer_args, args
        if old.gradient_limit != args.gradient_limit:
            self._assemble()

    def _require_optimizer(self, what: str) -> None:
        if self._optimizer.rule is None:
            raise NotImplementedError(f"optimizer NONE has no {what}")

    def get_learning_rate(self) -> float:
        return self.learning_rate_tensor.item()

    def set_learning_rate(self, lr: float) -> None:
        self._require_optimizer("learning rate to set")
        self.learning_rate_tensor.fill_(finite_number(lr, "the learning rate"))
        mirrors.refresh(self.learning_rate_tensor)

    def update_hyper_parameters(self, params_dict: dict[str, float]) -> None:
        """Sets any of lr, eps, beta1, beta2, weight_decay and lower_bound, or on error none."""
        for name in params_dict:
            if name not in _HYPER_PARAMETERS or self._optimizer.rule is None:
                raise NotImplementedError(
                    f"{name} cannot be set under optimizer {self.optimizer.name}; a fused "
                    f"optimizer takes {', '.join(_HYPER_PARAMETERS)}"
                )
        values: dict[str, Any] = {
            name: finite_number(value, name) for name, value in params_dict.items()
        }
        rate = values.pop("lr", self.get_learning_rate())
        self.optimizer_args = self.optimizer_args._replace(**values)
        self.learning_rate_tensor.fill_(rate)
        mirrors.refresh(self.learning_rate_tensor)

    def set_optimizer_step(self, step: int) -> None:
        """Sets the count of steps taken, so that the next one is ``step + 1``."""
        self._require_optimizer("step to set")
        self.iter.fill_(whole_number(step, "step", 0))
