"""An optimizer's numbers on the device, where a CUDA graph sees them change."""

from functools import partial

import torch
import triton
import triton.language as tl
from torch import Tensor

from fbgemm_gpu.kernels import mirrors
from fbgemm_gpu.kernels._memory import is_capturing, once_per_stream, upload
from fbgemm_gpu.kernels.tbe._optimizers import Numbers, numbers_of
from fbgemm_gpu.ops._checks import InputError, require_dtype
from fbgemm_gpu.ops.tbe._optimizers import SETTINGS_OF_FORMAT_1, Settings

_COUNT = tl.constexpr(len(Numbers._fields))


@triton.jit
def load_numbers(numbers: tl.tensor) -> tl.tuple:
    """Only those that are used are really loaded."""
    values = ()
    for i in tl.static_range(_COUNT):
        values = values + (tl.load(numbers + i),)  # type: ignore[assignment]  # noqa: RUF005
    return Numbers(*values)  # type: ignore[call-arg]


def settings_of(settings: Tensor) -> Settings:
    require_dtype(settings, "settings", torch.float64)
    size, expected = settings.numel(), len(Settings._fields)
    if size not in (expected, SETTINGS_OF_FORMAT_1):
        raise InputError(f"settings must have {expected} elements, not {size}")
    return Settings(*(settings if settings.dim() == 1 else settings.flatten()).tolist())


def _on_host(settings: Tensor, rate: Tensor) -> Tensor:
    numbers = numbers_of(settings_of(settings), float(rate))
    return torch.tensor(numbers, dtype=torch.float32, device="cpu")


@once_per_stream
def _uploaded(device: torch.device, options: Settings, rate: float) -> Tensor:
    return upload(numbers_of(options, rate), device, torch.float32)


def numbers_on(device: torch.device, options: Settings, settings: Tensor, rate: Tensor) -> Tensor:
    """For `load_numbers`. `options` are the values of `settings`."""
    if not is_capturing(device):
        return _uploaded(device, options, float(rate))
    values = partial(_on_host, settings, rate)
    # Each program would read the mirror over the bus, so the graph first copies it.
    return mirrors.mirror(rate, (settings.data_ptr(), device), values, device).view * 1


def rounding_mirror(device: torch.device, rounding: Tensor) -> mirrors.Mirror | None:
    """Once an update has been captured, the count of rounding is advanced on the device."""
    if is_capturing(device) or device in mirrors.mirrors_of(rounding):
        return mirrors.mirror(rounding, device, rounding.detach, device)
    return None
