"""Lets a model read, while it is exported, the tensors that no request can change.

The exporter's tensors hold no values, so it would refuse ``if self.flag:``, a loop over a buffer
of pairs, or the check that `nn.TransformerEncoder` makes of its mask.
"""

from collections.abc import Callable, Iterable
from functools import cache
from typing import Any

import torch
from torch import Tensor
from torch._subclasses.fake_tensor import is_fake
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import _disable_current_modes
from torch.utils._pytree import tree_flatten, tree_leaves

# What gives Python values, or a tensor whose shape follows from values.
_READERS = {"__bool__", "__int__", "__index__", "__float__", "item", "tolist", "numpy", "equal"}
_READERS |= {"nonzero", "argwhere", "combinations", "unique"}
_RANDOM = ("rand", "normal", "uniform", "bernoulli", "dropout", "multinomial", "exponential")


class KnownValues(TorchFunctionMode):
    """Notes how each such tensor was made, and makes it for real once it is read."""

    def __init__(self, known: Iterable[tuple[Tensor, Tensor]]) -> None:
        """known: the model's tensors as the exporter shows them, each with the real one."""
        super().__init__()
        self._makers: dict[int, tuple[Tensor, int, Callable[[], Any]]] = {}
        for shown, real in known:
            self._note(shown, real.detach)

    def _note(self, shown: Tensor, make: Callable[[], Any]) -> None:
        self._makers[id(shown)] = shown, shown._version, make

    def _maker(self, value: Any) -> Callable[[], Any] | None:
        if isinstance(value, Tensor) and is_fake(value):
            _, version, make = self._makers.get(id(value), (None, None, None))
            return make if version == value._version else None  # views share their version
        is_symbol = isinstance(value, torch.SymInt | torch.SymFloat | torch.SymBool)
        return None if is_symbol else lambda: value

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = getattr(func, "__name__", ""), kwargs or {}
        leaves, structure = tree_flatten((args, kwargs))
        makers: list[Any] = [self._maker(leaf) for leaf in leaves]
        has_slices = any(isinstance(leaf, slice) and not _is_plain(leaf) for leaf in leaves)
        if not all(makers) or has_slices or "out" in kwargs or any(x in name for x in _RANDOM):
            return func(*args, **kwargs)
        writes = name.endswith("_") and not name.endswith("__")
        writes |= name in ("__setitem__", "__iadd__", "__isub__", "__imul__", "__ior__", "__iand__")

        @cache
        def real() -> Any:
            values = [make() for make in makers]
            if writes:
                values[0] = values[0].clone()
            given, named = structure.unflatten(values)
            result = func(*given, **named)
            return values[0] if writes else result

        if name in _READERS:
            with _disable_current_modes(), torch._C.DisableTorchFunction():
                return real()
        versions = [leaf._version for leaf in leaves[writes:] if isinstance(leaf, Tensor)]
        result = func(*args, **kwargs)
        if versions == [leaf._version for leaf in leaves[writes:] if isinstance(leaf, Tensor)]:
            for number, own in enumerate(leaves[:1] if writes else tree_leaves(result)):
                if isinstance(own, Tensor):
                    self._note(own, lambda number=number: tree_leaves(real())[number])  # type: ignore[misc]
        return result


def _is_plain(part: slice) -> bool:
    return all(own is None or type(own) is int for own in (part.start, part.stop, part.step))
