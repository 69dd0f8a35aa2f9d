"""The flat buffers of MANAGED and MANAGED_CACHING tables.

A module keeps all of its tables in one buffer. Those that asked for DEVICE beside managed ones get
pages of it that prefer the GPU.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from fbgemm_gpu._core.tables import zeros
from fbgemm_gpu.ops import _gpu_runtime as gpu


def unified_zeros(
    sizes: list[int], dtype: torch.dtype, device: torch.device, options: dict[str, Any] | None
) -> Tensor:
    """`sizes` has each table's elements."""
    if options is None or not gpu.is_gpu(device):
        return zeros(sum(sizes), dtype, device)
    flat = gpu.shared_empty(sum(sizes), dtype, device, options["is_host_mapped"], True)
    prefer_gpu(flat, sizes, options)
    return flat.zero_()


def prefer_gpu(flat: Tensor, sizes: list[int], options: dict[str, Any] | None) -> None:
    """Advises the pages of the tables that asked for DEVICE."""
    if options and gpu.is_gpu(flat.device):
        for table, is_on_device in zip(flat.split(sizes), options["on_device"], strict=True):
            if is_on_device:
                gpu.prefer(table, gpu.number_of(flat.device))


def converted(
    flat: Tensor, convert: Callable[[Tensor], Tensor], sizes: list[int], options: dict[str, Any]
) -> Tensor:
    """``convert(flat)`` for a function of `nn.Module._apply`, but never in the GPU's own memory."""
    model = convert(flat.detach()[:0])
    if not gpu.is_gpu(model.device) or len(flat) != sum(sizes):
        return convert(flat)
    if (model.device, model.dtype) == (flat.device, flat.dtype) and gpu.allocation_of(flat):
        return flat
    moved = unified_zeros(sizes, model.dtype, model.device, options)
    if not flat.is_meta:
        # A copy that converts goes through a temporary tensor of its own size.
        for target, source in zip(moved.split(1 << 26), flat.detach().split(1 << 26), strict=True):
            target.copy_(source)
    return moved


def is_misplaced(flat: Tensor) -> bool:
    """Unpickling, or assigning a state dict, leaves a buffer in the GPU's own memory."""
    is_real = type(flat) is Tensor and flat.numel() > 0
    return is_real and gpu.is_gpu(flat.device) and not gpu.allocation_of(flat)
