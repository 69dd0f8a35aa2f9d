"""Embedding modules for models written in plain PyTorch."""

from fbgemm_gpu.nn._fuse import fuse

__all__ = ["fuse"]
