"""An independent implementation of FBGEMM_GPU. Importing it registers ``torch.ops.fbgemm``."""

import importlib as _importlib
from types import ModuleType as _ModuleType

from fbgemm_gpu import _native, _script_classes, _version, kernels, ops  # noqa: F401
from fbgemm_gpu._core import compiled as _compiled  # noqa: F401  # these two declare operators
from fbgemm_gpu._core import saved as _saved  # noqa: F401

if _version.IS_INFERENCE_ONLY:
    from fbgemm_gpu import _inference_only  # noqa: F401

__version__ = _version.VERSION
__variant__ = _version.VARIANT

# Clients test this to tell a public build from Meta's internal one.
open_source = True


def __getattr__(name: str) -> _ModuleType:
    """The front door loads on first use, so that programs for FBGEMM do not wait for it."""
    if name in ("nn", "optim", "deploy"):
        return _importlib.import_module(f"{__name__}.{name}")
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
