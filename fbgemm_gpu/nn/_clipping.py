"""Gradient clipping for models with both sparse and dense gradients."""

from collections.abc import Iterable

import torch
from torch import Tensor

from fbgemm_gpu.nn._parameters import summed


@torch.no_grad()
def clip_grad_norm_(
    parameters: Tensor | Iterable[Tensor],
    max_norm: float,
    norm_type: float = 2.0,
    error_if_nonfinite: bool = False,
    foreach: bool | None = None,
) -> Tensor:
    """`torch.nn.utils.clip_grad_norm_`, which also takes sparse gradients. Returns the norm."""
    values = []
    for parameter in [parameters] if isinstance(parameters, Tensor) else parameters:
        if (gradient := parameter.grad) is not None and gradient.is_sparse:
            parameter.grad = summed(gradient)
            gradient = parameter.grad.values()
        if gradient is not None and gradient.numel():
            values.append(gradient)
    norm = torch.nn.utils.get_total_norm(values, norm_type, error_if_nonfinite, foreach)
    factor = (max_norm / (norm + 1e-6)).clamp(max=1)
    for gradient in values:
        gradient.mul_(factor.to(gradient.device))
    return norm
