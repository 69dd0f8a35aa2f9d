"""Hints about unified memory."""

import enum

import torch
from torch import Tensor

from fbgemm_gpu._pickling import published_in

cudaMemoryAdvise = enum.Enum(  # type: ignore[misc]
    "cudaMemoryAdvise", torch.ops.fbgemm.fbgemm_gpu_uvm_enum_query()[0][1]
)


def cudaMemAdvise(t: Tensor, advice: enum.Enum) -> None:
    """``torch.ops.fbgemm.cuda_mem_advise`` with a member of `cudaMemoryAdvise`."""
    torch.ops.fbgemm.cuda_mem_advise(t, advice.value)


def cudaMemPrefetchAsync(t: Tensor, device_t: Tensor | None = None) -> None:
    """``torch.ops.fbgemm.cuda_mem_prefetch_async``."""
    torch.ops.fbgemm.cuda_mem_prefetch_async(t, device_t)


published_in("fbgemm_gpu.uvm", cudaMemoryAdvise)
