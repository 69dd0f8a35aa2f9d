"""Loads and declares libraries of operators."""

from collections.abc import Callable
from typing import Any

import torch

from fbgemm_gpu._pickling import published_in

_OWN_BUILD_TARGETS = "//deeplearning/fbgemm/"


def load_torch_module(
    unified_path: str, cuda_path: str | None = None, hip_path: str | None = None
) -> None:
    """Loads ``unified_path``, or else the library for this PyTorch's kind of GPU.

    That one defaults to ``unified_path`` with ``_cuda`` or ``_hip`` appended. The names of
    FBGEMM's own build targets need no loading: importing this package registered its operators.
    """
    if unified_path.startswith(_OWN_BUILD_TARGETS):
        return
    try:
        torch.ops.load_library(unified_path)
    except OSError:
        path, suffix = (hip_path, "_hip") if torch.version.hip else (cuda_path, "_cuda")
        torch.ops.load_library(path or unified_path + suffix)


def load_torch_module_bc(new_path: str, old_path: str) -> None:
    """Loads ``new_path``, or else ``old_path``."""
    load_torch_module(new_path, old_path, old_path)


class TorchLibraryFragment:
    """A `torch.library.Library` that passes over what is defined or registered already."""

    def __init__(self, namespace: str) -> None:
        self.namespace, self.lib = namespace, torch.library.Library(namespace, "FRAGMENT")

    def define(self, schema: str) -> None:
        name, _, overload = schema.partition("(")[0].strip().partition(".")
        packet = getattr(getattr(torch.ops, self.namespace), name, None)
        if not hasattr(packet, overload or "default"):
            self.lib.define(schema)

    def register_dispatch(self, op_name: str, dispatch_key: str, fn: Callable[..., Any]) -> None:
        name = f"{self.namespace}::{op_name}"
        if not torch._C._dispatch_has_kernel_for_dispatch_key(name, dispatch_key):
            self.lib.impl(op_name, fn, dispatch_key)

    def register(self, op_name: str, functors: dict[str, Callable[..., Any]]) -> None:
        """Registers a function for each dispatch key."""
        for key, function in functors.items():
            self.register_dispatch(op_name, key, function)


published_in("fbgemm_gpu.utils.torch_library", TorchLibraryFragment)
