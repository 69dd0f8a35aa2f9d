"""What lets every module go through `pickle` and `torch.package`."""

import enum
import operator
from functools import partial
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor, nn

_PACKAGES = ("fbgemm_gpu", "fbgemm_cpu")
_FLOAT8 = (torch.float8_e4m3fn, torch.float8_e4m3fnuz)


def published_in(module: str, *classes: type) -> None:
    """Makes pickles name classes by a public module, which later releases will have too."""
    for kind in classes:
        kind.__module__ = module
        if issubclass(kind, enum.Enum):
            # TorchScript would look there for the source, of which it needs nothing.
            name = partial(torch._jit_internal._qualified_name, kind)
            torch.jit._state._add_script_class(kind, SimpleNamespace(qualified_name=name))


def _refuse_copy(exporter: Any, module: str) -> None:
    if module.partition(".")[0] in _PACKAGES:
        raise RuntimeError(
            f"{module} must not be interned, since it would run beside another release's kernels: "
            'call exporter.extern(["fbgemm_gpu.**", "fbgemm_cpu.**"]) first'
        )


class _Extern:
    """In a module's state, keeps this library's Python out of a package. It unpickles as False."""

    def __reduce__(self) -> tuple[Any, ...]:
        return bool, ()

    def __reduce_package__(self, exporter: Any) -> tuple[Any, ...]:
        for package in _PACKAGES:
            rules = exporter.patterns
            rule = next((own for glob, own in rules.items() if glob.matches(f"{package}.x")), None)
            if rule is None or rule.action.name == "INTERN":
                exporter.extern(f"{package}.**")
                exporter.patterns = dict([rules.popitem(), *rules.items()])  # the first rule wins
        exporter.register_intern_hook(_refuse_copy)
        return operator.not_, ()  # of the importer


_EXTERN = _Extern()


def _retyped(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    view = tensor.detach().view(dtype)
    return nn.Parameter(view, requires_grad=False) if isinstance(tensor, nn.Parameter) else view


def _for_pickle(state: dict[str, Any]) -> dict[str, Any]:
    """PyTorch pickles and packages FP8 tensors, but cannot load them, so they go as bytes."""
    state, dtypes = {**state, "_is_interned": _EXTERN}, {}
    for group in ("_parameters", "_buffers"):
        state[group] = tensors = state[group].copy()
        for name, tensor in tensors.items():
            if tensor is not None and tensor.dtype in _FLOAT8:
                tensors[name], dtypes[name] = _retyped(tensor, torch.uint8), tensor.dtype
    return state | {"_float8": dtypes} if dtypes else state


def _from_pickle(state: dict[str, Any]) -> dict[str, Any]:
    state = dict(state)
    state.pop("_is_interned", None)
    for name, dtype in state.pop("_float8", {}).items():
        tensors = state["_parameters" if name in state["_parameters"] else "_buffers"]
        tensors[name] = _retyped(tensors[name], dtype)
    return state


class PickledModule(nn.Module):
    def __getstate__(self) -> dict[str, Any]:
        return _for_pickle(super().__getstate__())

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(_from_pickle(state))
