"""Loads libraries of operators."""

import torch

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
