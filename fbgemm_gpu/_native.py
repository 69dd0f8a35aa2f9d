"""Loads the native library, whose CPU kernels register themselves, and holds its settings."""

import ctypes
import os
import platform
import struct
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import count, takewhile
from pathlib import Path
from typing import Any

import torch

from fbgemm_gpu import _version

# Of a 64-bit header: the magic number, the processor, and the place and size of the last table.
_ELF_HEADER = struct.Struct("=4s14xH20xQ10xHH")
_ELF_MACHINES = {62: "x86_64", 183: "aarch64"}


class _NoLibrary:
    """Answers for the library where the plain implementations serve the CPU."""

    def fbgemm_isa_name(self, isa: int) -> bytes | None:
        return None if isa else b"plain"

    def _nothing(self, *arguments: object) -> int:
        return 0

    fbgemm_active_isa = fbgemm_limit_isa = fbgemm_advise_huge_pages = _nothing
    fbgemm_uses_extension = fbgemm_allow_extensions = _nothing


def fault_in(path: Path) -> str | None:
    """What the system's loader would crash on, or would report as a missing file."""
    if not path.exists():
        return (
            "it is missing. Inside a checkout, build it with `pip install -e .`, "
            "or leave the folder to use an installed copy"
        )
    if torch.__version__ < "2.10.0.dev":
        return f"it needs torch 2.10 or later, not {torch.__version__}"
    if sys.platform != "linux":  # macOS's loader names the rest itself
        return None
    with path.open("rb") as file:
        header = file.read(_ELF_HEADER.size).ljust(_ELF_HEADER.size)
    magic, machine, sections_at, section_size, sections = _ELF_HEADER.unpack(header)
    if magic != b"\x7fELF" or path.stat().st_size < sections_at + section_size * sections:
        return "the file is damaged or cut short. Install the package again"
    here = platform.machine()
    if _ELF_MACHINES.get(machine, here) != here:
        return f"it was built for {_ELF_MACHINES[machine]}, and this machine is {here}"
    return None


def _explain(error: OSError) -> str:
    text = str(error)
    if "GLIBC" in text or "CXXABI" in text:
        return f"this system's C or C++ runtime is too old for it. Build from source here ({text})"
    if "undefined symbol" in text or "Symbol not found" in text:
        return f"torch {torch.__version__} lacks a function that it needs ({text})"
    return text


def _open(path: Path) -> ctypes.CDLL:
    try:
        if (fault := fault_in(path)) is None:
            return ctypes.CDLL(str(path))
    except OSError as error:
        fault = _explain(error)
    raise ImportError(
        f"{path} would not load: {fault}. FBGEMM_CPU_KERNELS=plain runs without it, slowly."
    )


def _load() -> Any:
    choice = os.environ.get("FBGEMM_CPU_KERNELS") or "native"
    if choice not in ("native", "plain"):
        raise ImportError(f"FBGEMM_CPU_KERNELS must be native or plain, not {choice!r}")
    if choice == "plain" or _version.IS_PURE_PYTHON:
        return _NoLibrary()
    library = _open(Path(__file__).with_name("libfbgemm_ops.so"))
    library.fbgemm_initialize.restype = library.fbgemm_isa_name.restype = ctypes.c_char_p
    library.fbgemm_advise_huge_pages.argtypes = (ctypes.c_void_p, ctypes.c_size_t)
    if reason := library.fbgemm_initialize():
        raise ImportError(reason.decode(errors="replace"))
    return library


if hasattr(torch.ops.fbgemm, "bounds_check_indices"):
    raise ImportError(
        "another library has registered torch.ops.fbgemm. Load neither libfbgemm_libtorch.so "
        "nor FBGEMM's own libraries before this import."
    )
_library = _load()
IS_LOADED = not isinstance(_library, _NoLibrary)


def instruction_sets() -> list[str]:
    """The instruction sets that this machine runs, from the lowest up.

    Without the native library there is one, "plain".
    """
    return [name.decode() for name in takewhile(bool, map(_library.fbgemm_isa_name, count()))]


def instruction_set() -> str:
    """The instruction set in use: the best, unless ``FBGEMM_ISA`` names a lower one."""
    return instruction_sets()[_library.fbgemm_active_isa()]


@contextmanager
def forced_instruction_set(name: str) -> Iterator[None]:
    """Runs every thread's kernels on one of `instruction_sets()`."""
    before = _library.fbgemm_active_isa()
    _library.fbgemm_limit_isa(instruction_sets().index(name))
    try:
        yield
    finally:
        _library.fbgemm_limit_isa(before)


def advise_huge_pages(tensor: torch.Tensor) -> None:
    """Asks for huge pages behind a contiguous tensor, best before it is first written."""
    if tensor.is_cpu and type(tensor) in (torch.Tensor, torch.nn.Parameter):
        _library.fbgemm_advise_huge_pages(tensor.data_ptr(), tensor.nbytes)
