"""All that the kernels know of the GPU: its wave size, and what its matrix units multiply."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from typing import NamedTuple

import torch
import triton

from fbgemm_gpu import kernels


class Target(NamedTuple):
    wave: int  # the threads that run in lockstep
    fp8: torch.dtype | None  # the E4M3 type that its matrix units multiply, if any
    has_tf32: bool
    is_nvidia: bool


def _fp8_of(backend: str, arch: int | str) -> torch.dtype | None:
    if backend == "cuda":
        return torch.float8_e4m3fn if int(arch) >= 89 else None
    if arch == "gfx942":
        return torch.float8_e4m3fnuz
    return torch.float8_e4m3fn if str(arch).startswith(("gfx95", "gfx12")) else None


@contextmanager
def building_for(device: torch.device) -> Iterator[None]:
    """Tools are asked for only once Triton has failed: it needs none for what it keeps on disk."""
    try:
        with torch.cuda.device(index_of(device)):
            yield
    except Exception as error:
        if triton.knobs.runtime.interpret or not (missing := kernels.missing_tools()):
            raise
        raise RuntimeError(
            f"fbgemm: {missing} to start GPU kernels. FBGEMM_GPU_KERNELS=plain runs without "
            "them, slowly"
        ) from error


@cache
def target_of(device: torch.device) -> Target:
    if triton.knobs.runtime.interpret:
        return Target(32, None, False, False)
    with building_for(device):
        found = triton.runtime.driver.active.get_current_target()
    is_nvidia = found.backend == "cuda"
    has_tf32 = is_nvidia or found.arch == "gfx942"
    return Target(found.warp_size, _fp8_of(found.backend, found.arch), has_tf32, is_nvidia)


def index_of(device: torch.device) -> int:
    """A GPU's number, or else -1, for which `torch.cuda.device` does nothing."""
    return device.index if device.type == "cuda" else -1
