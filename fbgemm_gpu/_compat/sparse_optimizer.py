"""Rowwise Adagrad as a PyTorch optimizer, for the sparse gradient of `OptimType.NONE`."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fbgemm_gpu._compat.options.embedding import BoundsCheckMode, PoolingMode
from fbgemm_gpu._compat.options.optimizer import WeightDecayMode
from fbgemm_gpu._core.errors import ensure, finite_number, member_of, warn_of_no_effect
from fbgemm_gpu._core.optimizer import RowOptimizer, new_rounding
from fbgemm_gpu._core.rows import Batch, Rows
from fbgemm_gpu._core.tables import Tables, zeros
from fbgemm_gpu._pickling import published_in
from fbgemm_gpu.ops.tbe._optimizers import Rule, Settings


class SplitEmbeddingOptimizerParams(NamedTuple):
    weights_dev: torch.nn.Parameter


class SplitEmbeddingArgs(NamedTuple):
    weights_placements: Tensor
    weights_offsets: Tensor
    max_D: int


class SplitEmbeddingRowwiseAdagrad(torch.optim.Optimizer):
    """Makes the same update as the fused EXACT_ROWWISE_ADAGRAD, when `step` is called.

    `params` holds the `weights_dev` of a module built with ``optimizer=OptimType.NONE``, and the
    next three arguments repeat that module's.
    """

    def __init__(
        self,
        params: SplitEmbeddingOptimizerParams,
        embedding_args: SplitEmbeddingArgs,
        embedding_specs: list[tuple[int, int, Any, Any]],
        feature_table_map: list[int] | None = None,
        stochastic_rounding: bool = True,
        learning_rate: float = 0.01,
        eps: float = 1.0e-8,
        weight_decay: float = 0.0,
        weight_decay_mode: WeightDecayMode = WeightDecayMode.NONE,
    ) -> None:
        weights, mode = (
            params.weights_dev,
            member_of(WeightDecayMode, weight_decay_mode, "weight_decay_mode"),
        )
        tables = Tables.checked(embedding_specs, feature_table_map, PoolingMode.NONE)
        shape = [sum(tables.rows), tables.dims[0]]
        ensure(
            list(weights.shape) == shape and embedding_args.max_D == shape[1],
            f"embedding_specs describe weights of shape {shape}, but weights_dev has shape "
            f"{list(weights.shape)} and max_D is {embedding_args.max_D}",
        )
        ensure(
            mode <= WeightDecayMode.DECOUPLE,
            f"weight_decay_mode must be NONE, L2 or DECOUPLE, not {mode.name}",
        )
        if weight_decay and not mode:
            warn_of_no_effect("weight_decay", "with weight_decay_mode NONE")
        defaults = {
            "lr": finite_number(learning_rate, "learning_rate"),
            "eps": finite_number(eps, "eps", 0),
            "weight_decay": finite_number(weight_decay, "weight_decay"),
            "weight_decay_mode": int(mode),
            "stochastic_rounding": stochastic_rounding,
            "rounding": new_rounding().tolist(),
        }
        super().__init__([weights], defaults)
        self.state[weights]["sum"] = zeros(len(weights), torch.float32, weights.device)

    @property
    def momentum1_dev(self) -> Tensor:
        """The sum of each row's mean squared gradients."""
        return self.state[self.param_groups[0]["params"][0]]["sum"]

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        (weights,), (state,) = self.param_groups[0]["params"], state_dict["state"].values()
        ensure(
            state["sum"].shape == (len(weights),),
            f"the state has {len(state['sum'])} rows, not {len(weights)}",
        )
        super().load_state_dict(state_dict)
        # PyTorch has just rounded the state to the weights' type.
        self.state[weights]["sum"] = state["sum"].to(weights.device, torch.float32, copy=True)

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        with torch.enable_grad():
            loss = closure() if closure else None
        group = self.param_groups[0]
        (weights,) = group["params"]
        if weights.grad is None:
            return loss
        ensure(weights.grad.is_sparse, "the gradient of weights_dev must be sparse")
        rows, values = weights.grad._indices()[0], weights.grad._values()
        settings = Settings(
            Rule.ROWWISE_ADAGRAD,
            group["weight_decay_mode"],
            **{name: group[name] for name in ("stochastic_rounding", "eps", "weight_decay")},
        )
        optimizer = RowOptimizer.new(settings, float(group["lr"]), weights.device)
        optimizer.rounding.copy_(torch.tensor(group["rounding"], device="cpu"))
        layout = Tables([weights.shape[0]], [weights.shape[1]], [0]).layout(weights.dtype)
        table = Rows(weights.detach(), layout, {"momentum1": self.momentum1_dev})
        modes = PoolingMode.NONE, BoundsCheckMode.FATAL
        batch = Batch(rows, rows.new_tensor([0, len(rows)]), None, *modes)
        optimizer.update(values.detach(), table, batch)
        group["rounding"] = optimizer.rounding.tolist()
        return loss


published_in(
    "fbgemm_gpu.split_embedding_optimizer_ops",
    SplitEmbeddingArgs,
    SplitEmbeddingOptimizerParams,
    SplitEmbeddingRowwiseAdagrad,
)
