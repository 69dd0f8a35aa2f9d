"""Serves a whole model in one native call, or exports it with each embedding module as one node."""

from fbgemm_gpu.deploy._optimize import optimize
from fbgemm_gpu.deploy._replace import replace_sparse_modules
from fbgemm_gpu.deploy._restore import restore_sparse_modules
from fbgemm_gpu.deploy._serving.model import OptimizedModel, Profile, Step, load

__all__ = [
    "OptimizedModel",
    "Profile",
    "Step",
    "load",
    "optimize",
    "replace_sparse_modules",
    "restore_sparse_modules",
]
