"""Gives a model's interaction, cross and linear layers fused kernels."""

from copy import deepcopy
from functools import cache, wraps
from typing import Any, SupportsIndex, TypeVar, cast

import torch
from torch import fx, nn

from fbgemm_gpu._core.saved import is_being_saved
from fbgemm_gpu.nn._substitution import run_with_substitutes
from fbgemm_gpu.nn._torchrec_layers import FORWARDS

Model = TypeVar("Model", bound=nn.Module)

# Their modules hold no interaction, beyond those that `FORWARDS` lists.
_LIBRARIES = ("torch", "torchrec", "fbgemm_gpu", "fbgemm_cpu")


def fuse(model: Model) -> Model:
    """Gives the interaction, cross and linear layers of `model` fused kernels, and returns it.

    The model changes in place. Its modules, parameters, hooks and ``state_dict`` stay as they
    were, and so does what it computes, up to rounding. The manual's page on fusing says what is
    found.

    >>> class Interaction(torch.nn.Module):
    ...     def forward(self, x):
    ...         return (x @ x.mT)[:, [1, 2, 2], [0, 0, 1]]
    >>> fuse(Interaction())(torch.ones(1, 3, 4))
    tensor([[4., 4., 4.]])
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"fuse takes a torch.nn.Module, not {type(model).__name__}")
    for module in model.modules():
        if not isinstance(module, _Fused | fx.GraphModule | torch.jit.ScriptModule):
            module.__class__ = _fused_class(module.__class__)  # type: ignore[arg-type]
    return model


class _Fused:
    """Marks a subclass whose `forward` alone differs. Whatever is saved gets the class above it."""

    _unfused_class: type[nn.Module]

    def __prepare_scriptable__(self) -> nn.Module:
        plain = object.__new__(self._unfused_class)
        vars(plain).update(vars(self))
        return plain

    def __reduce_ex__(self, protocol: SupportsIndex) -> Any:
        # Protocol 1 names the class as a plain argument, which pickle lets differ from the type.
        maker, arguments, *state = cast(tuple, super().__reduce_ex__(1))
        return (
            maker,
            tuple(self._unfused_class if x is type(self) else x for x in arguments),
            *state,
        )

    def __deepcopy__(self: Any, memo: dict[int, Any]) -> Any:
        memo[id(self)] = clone = object.__new__(type(self))
        clone.__setstate__(deepcopy(self.__getstate__(), memo))
        return clone


@cache
def _fused_class(unfused: Any) -> Any:
    original = unfused.forward
    home = getattr(original, "__module__", None) or "torch"
    replacement = FORWARDS.get(f"{home}.{getattr(original, '__qualname__', '')}")
    if replacement is None and home.partition(".")[0] in _LIBRARIES:
        return unfused

    @wraps(original)
    def forward(self: nn.Module, *args: Any, **kwargs: Any) -> Any:
        # Saved programs get the layers as they were written, which other tools know.
        if not is_being_saved(*args, *kwargs.values()):
            if replacement is None:
                return run_with_substitutes(self, original, args, kwargs)
            if (result := replacement(self, *args, **kwargs)) is not None:
                return result
        return original(self, *args, **kwargs)

    members = {name: getattr(unfused, name) for name in ("__module__", "__qualname__", "__doc__")}
    members |= {"forward": forward, "_unfused_class": unfused}
    return type(unfused)(unfused.__name__, (unfused, _Fused), members)
