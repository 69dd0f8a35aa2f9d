"""Starts kernels in few microseconds of the host's time."""

import inspect
from collections.abc import Callable, Iterable
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from fbgemm_gpu.kernels._target import building_for, index_of, target_of
from fbgemm_gpu.kernels._tiles import Tile
from fbgemm_gpu.ops._checks import InputError

_REGISTERS, _MOST_THREAD_REGISTERS = 65536, 255
_IS_AMD = torch.version.hip is not None


def kernel(function: Callable[..., None]) -> Any:
    """As `triton.jit`, but the value of a `tl.int64` argument never causes another compilation.

    The `tl.constexpr` parameters come last, and are passed by name.
    """
    kinds = {name: own.annotation for name, own in inspect.signature(function).parameters.items()}
    sizes = [name for name, kind in kinds.items() if kind is tl.int64]
    jitted = triton.jit(function, do_not_specialize=sizes)
    jitted.inspected = [
        i for i, kind in enumerate(kinds.values()) if kind not in (tl.int64, tl.constexpr)
    ]
    jitted.forms = {}
    return jitted


def divide_up(size: int, unit: int) -> int:
    return -(-size // unit)


def traits(arguments: Iterable[Any]) -> tuple[Any, ...]:
    """All that Triton compiles a kernel for, and the tensors' devices.

    A tuple of scratch tensors may name the few that can differ from call to call, as `varying`.
    """
    found: list[Any] = []
    for x in arguments:
        if x is None:
            found.append(None)
        elif isinstance(x, Tensor):
            found += x.dtype, x.data_ptr() & 15 == 0, x.get_device()
            if _IS_AMD:
                found.append(x.untyped_storage().nbytes() < 2**31)
        elif isinstance(x, tuple):
            found.append(traits(x if _IS_AMD else getattr(x, "varying", x)))
        elif type(x) is int:
            found += x == 1, x & 15 == 0, -(2**31) <= x < 2**31
        else:
            found.append(type(x))
    return tuple(found)


def _device_of(arguments: tuple[Any, ...]) -> torch.device:
    flat = (x for item in arguments for x in (item if isinstance(item, tuple) else (item,)))
    devices = {x.device for x in flat if isinstance(x, Tensor)}
    if len(devices) > 1:
        names = " and ".join(sorted(map(str, devices)))
        raise InputError(f"the tensors must be on one device, but are on {names}")
    return devices.pop()


def _is_profiled() -> bool:
    hook = triton.knobs.runtime.launch_enter_hook
    return bool(getattr(hook, "calls", hook))


def launch(function: Any, programs: int, tile: Tile, *arguments: Any, **constants: Any) -> None:
    """Runs a kernel on its tensors' device, in that device's current stream.

    The kernel gets the tile as ROWS and COLUMNS, if it takes them. Grids have one dimension, as
    the others end at 65,535.
    """
    if programs == 0:
        return
    key = traits([arguments[i] for i in function.inspected]), tile, *constants.items()
    if form := function.forms.get(key):
        # Triton's own search for the compiled form takes several times as long as the launch.
        run, handles, last, index, stream_of = form
        if (index < 0 or index == torch.cuda.current_device()) and not _is_profiled():
            return run(programs, 1, 1, stream_of(index), *handles, *arguments, *last)
    device = _device_of(arguments)
    for name, size in (("ROWS", tile.rows), ("COLUMNS", tile.columns)):
        if name in function.arg_names:
            constants[name] = size
    target = target_of(device)
    options = {"num_warps": max(tile.threads // target.wave, 1), "enable_fp_fusion": True}
    if tile.never_spills and target.is_nvidia:
        # Left to choose, the assembler spills a few values to fit one more program.
        options["maxnreg"] = min(_REGISTERS // tile.threads, _MOST_THREAD_REGISTERS)
    with building_for(device):
        binary = function[(programs,)](*arguments, **options | constants)
    if binary is not None:  # the interpreter has none
        last = [constants[name] for name in function.arg_names[len(arguments) :]]
        handles = binary.function, binary.packed_metadata, None, None, None  # and no hooks
        stream_of = triton.runtime.driver.active.get_current_stream
        function.forms[key] = binary.run, handles, last, index_of(device), stream_of
