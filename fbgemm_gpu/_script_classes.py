"""Loads the library of ``torch.classes.fbgemm``, if it was built for this release of PyTorch.

Only FBGEMM's archives and TorchRec's ``register_fake_classes`` need the classes. The library also
keeps CPU calls out of Python: it has the kernels of `csrc/aten`, and short cuts around autograd.
"""

import ctypes
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from fbgemm_gpu import _native, _version

_STAMP = re.compile(rb"fbgemm classes for torch ([\w.]+)\0")


def _load(path: Path) -> str | None:
    """Returns why the classes are not available, if they are not."""
    if not path.exists():
        return f"{path.name} was not built"
    stamp = _STAMP.search(path.read_bytes())
    built_for = stamp[1].decode() if stamp else "of an unknown release"
    # The builds of one release, such as +cpu and +cu128, share their ABI.
    if built_for != (release := torch.__version__.partition("+")[0]):
        return f"{path.name} was built for torch {built_for}, not {release}"
    if fault := _native.fault_in(path):
        return f"{path.name} would not load: {fault}"
    try:
        register = ctypes.CDLL(str(path)).fbgemm_register_classes
    except OSError as error:
        return f"{path.name} would not load: {error}"
    register.restype = ctypes.c_char_p
    return failure.decode(errors="replace") if (failure := register()) else None


_PATH = Path(__file__).with_name("libfbgemm_classes.so")
WHY_MISSING = _load(_PATH) if _native.IS_LOADED else "no native library is in use"
_library = None if WHY_MISSING else ctypes.CDLL(str(_PATH))
if _library:
    _library.fbgemm_register_kernels()
    _library.fbgemm_register_eager_calls()


def add_autograd_shortcut(operator: str) -> None:
    """Lets calls that need no gradient go around the operator's autograd kernel."""
    if _library:
        _library.fbgemm_add_autograd_shortcut(operator.encode())


def add_composite_shortcut(operator: str) -> None:
    """Lets eager calls take the C++ kernel of a composite that writes to no argument."""
    if _library:
        _library.fbgemm_add_composite_shortcut(operator.encode())


def add_list_copier(operator: str) -> bool:
    """Returns whether it could give the operator's kernels their own copies of its lists."""
    if _library:
        _library.fbgemm_add_list_copier(operator.encode())
    return _library is not None


def direct_call(operator: Any) -> Callable[..., Any]:
    """The operator, for eager calls with all of its arguments, a few microseconds sooner."""
    if not _library or _version.IS_INFERENCE_ONLY:
        return operator._op
    torch_python = ctypes.CDLL(torch._C.__file__)
    # THPVariable_Wrap(const at::TensorBase&)
    if (wrap := getattr(torch_python, "_Z16THPVariable_WrapRKN2at10TensorBaseE", None)) is None:
        return operator._op
    make = ctypes.PyDLL(str(_PATH)).fbgemm_direct_call
    make.restype = ctypes.py_object
    objects = operator._op, torch.Tensor, torch.nn.Parameter, None, True, False, int, "_cdata"
    return make(operator._schema.name.encode(), ctypes.py_object(objects), wrap)


def eager_call(name: str) -> Callable[..., Any] | None:
    """One of `csrc/aten/table_parameters.cpp`, if the library is there."""
    return direct_call(getattr(torch.ops.fbgemm_eager, name).default) if _library else None
