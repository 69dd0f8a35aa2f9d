"""The derivatives that the kernels lack: second ones, tangents, and those of `torch.func`."""

from typing import Any, NoReturn

import torch
from torch import Tensor
from torch.autograd import forward_ad

from fbgemm_gpu._core.rows import Batch, Rows
from fbgemm_gpu.ops.tbe._plan import Plan


def is_transformed() -> bool:
    """Whether forward mode or `torch.func` is at work."""
    return forward_ad._current_level >= 0 or torch._C._are_functorch_transforms_active()


def followed_lookup(size: int, wanted: Tensor | None, rows: Rows, batch: Batch) -> Tensor:
    """The flat FP32 output, from operators that autograd can follow to any order.

    Its gradients are dense, since autograd cannot follow a sum of sparse and dense.
    """
    weights, factors = rows.weights, batch.per_sample_weights
    plan = Plan(rows.layout, batch.indices, batch.offsets, None, *batch[3:6])
    sources, targets, scales = [], [], []
    numbers = range(len(plan.runs)) if batch.blocks is None else batch.blocks[:, 0].tolist()
    for number, run in zip(numbers, plan.runs, strict=True):
        dim, first = run.feature.dim, run.feature.offset // weights.element_size()
        columns, scale = torch.arange(dim, device=weights.device), run.factors
        if factors is not None:
            own = factors[run.positions, None]
            scale = scale * (own if wanted is None or wanted[number] else own.detach())
        sources.append(first + dim * run.rows[:, None] + columns)
        targets.append(run.start + run.stride * run.vector_of[:, None] + columns)
        scales.append(scale.float().expand(-1, dim))
    source, target, scale = (
        torch.cat([x.flatten() for x in xs]) for xs in (sources, targets, scales)
    )
    output = torch.zeros(size, dtype=torch.float32, device=weights.device)
    return output.index_add(0, target, weights.flatten()[source] * scale)


class Undifferentiated(torch.autograd.Function):
    """A gradient that depends on the other arguments, and raises if asked how."""

    @staticmethod
    def forward(ctx: Any, gradient: Tensor, *inputs: Tensor | None) -> Tensor:
        return gradient.clone()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> NoReturn:
        raise NotImplementedError("tables with a fused optimizer have no second derivative")
