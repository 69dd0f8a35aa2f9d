"""The structure of a model's arguments and results, apart from their tensors."""

from __future__ import annotations

import copy
import dataclasses
import sys
from collections import namedtuple
from collections.abc import Callable, Iterator, Sequence
from functools import cache
from typing import Any

from torch import Tensor

from fbgemm_gpu.deploy._plan.steps import Unsupported

_JAGGED = {"KeyedJaggedTensor": "keyed", "JaggedTensor": "jagged", "KeyedTensor": "pooled"}


def torchrec_type(name: str) -> Any:
    import torchrec

    return getattr(torchrec, name)


@cache
def _record_type(fields: tuple[str, ...]) -> Any:
    return namedtuple("Record", fields, rename=True)


@dataclasses.dataclass
class Tree:
    kind: str
    name: str
    first: int  # the number of its first tensor
    children: list[tuple[Any, Tree]] = dataclasses.field(default_factory=list)
    data: Any = None  # a constant, or the keys of features
    is_weighted: bool = False
    blank: Any = None  # a record like the one that it was made from, without its fields

    def as_json(self) -> list[Any]:
        children = [[key, child.as_json()] for key, child in self.children]
        return [self.kind, self.name, self.first, children, self.data, self.is_weighted]

    @staticmethod
    def from_json(stored: list[Any]) -> Tree:
        children = [(key, Tree.from_json(child)) for key, child in stored[3]]
        return Tree(stored[0], stored[1], stored[2], children, *stored[4:])

    def walk(self) -> Iterator[Tree]:
        yield self
        for _, child in self.children:
            yield from child.walk()

    def names(self) -> list[str]:
        """Of its tensors, in order."""
        if self.kind in ("keyed", "jagged"):
            parts = ("values", "lengths", "weights")[: 2 + self.is_weighted]
            return [f"{self.name}.{part}" for part in parts]
        own = [self.name] * (self.kind in ("tensor", "pooled"))
        return own + [name for _, child in self.children for name in child.names()]

    def batch_dims(self, number: int, tensor: Tensor, batch: int) -> list[int]:
        """The dimensions of one of its tensors that may vary from request to request."""
        if any(own.kind == "keyed" and own.first + 1 == number for own in self.walk()):
            return [1]
        is_transposed = tensor.dim() > 1 and tensor.shape[0] != batch == tensor.shape[1]
        if is_transposed and not tensor.is_floating_point():
            return [1]
        return [0, 1][: min(tensor.dim(), 1 + is_transposed)]

    def rebuilt(
        self, tensors: Sequence[Tensor], make_keyed: Callable[..., Any] | None = None
    ) -> Any:
        kind = self.kind
        if kind == "tensor":
            return tensors[self.first]
        if kind == "constant":
            return self.data
        if kind == "pooled":
            return torchrec_type("KeyedTensor")(*self.data, tensors[self.first])
        if kind in ("keyed", "jagged"):
            values, lengths = tensors[self.first : self.first + 2]
            weights = tensors[self.first + 2] if self.is_weighted else None
            if kind == "jagged":
                return torchrec_type("JaggedTensor")(values, weights, lengths)
            if make_keyed:
                return make_keyed(self, values, lengths, weights)
            return torchrec_type("KeyedJaggedTensor")(self.data, values, weights, lengths.flatten())
        parts = {key: child.rebuilt(tensors, make_keyed) for key, child in self.children}
        if kind != "record":
            return parts if kind == "dict" else (list if kind == "list" else tuple)(parts.values())
        if self.blank is None or isinstance(self.blank, tuple):
            record = _record_type(tuple(parts)) if self.blank is None else type(self.blank)
            return record(*parts.values())
        return _with_fields(self.blank, parts)


def _with_fields(record: Any, fields: dict[str, Any]) -> Any:
    record = copy.copy(record)
    for name, value in fields.items():
        object.__setattr__(record, name, value)
    return record


def tree_of(value: Any, name: str, tensors: list[Tensor]) -> Tree:
    """Describes `value`, and appends its tensors to `tensors`."""
    tree = Tree("constant", name, len(tensors))
    known = _JAGGED if "torchrec" in sys.modules else {}
    parts: dict[Any, Any] = {}
    if value is None or isinstance(value, bool | int | float | str):
        tree.data = value
    elif isinstance(value, Tensor):
        tree.kind = "tensor"
        tensors.append(value)
    elif kinds := [kind for own, kind in known.items() if isinstance(value, torchrec_type(own))]:
        tree.kind = kinds[0]
        _describe_jagged(tree, value, tensors)
    elif dataclasses.is_dataclass(value):
        parts = {own.name: getattr(value, own.name) for own in dataclasses.fields(value)}
        tree.kind, tree.blank = "record", _with_fields(value, dict.fromkeys(parts))
    elif isinstance(value, tuple) and hasattr(value, "_fields"):
        parts = dict(zip(value._fields, value, strict=True))
        tree.kind, tree.blank = "record", tuple.__new__(type(value), [None] * len(value))
    elif type(value) in (list, tuple):
        tree.kind, parts = type(value).__name__, dict(enumerate(value))
    elif isinstance(value, dict) and all(isinstance(key, str | int) for key in value):
        tree.kind, parts = "dict", value
    else:
        raise Unsupported(f"{name} is a {type(value).__name__}")
    for key, part in parts.items():
        tree.children.append((key, tree_of(part, f"{name}.{key}".lstrip("."), tensors)))
    return tree


def _describe_jagged(tree: Tree, value: Any, tensors: list[Tensor]) -> None:
    tensors.append(value.values())
    if tree.kind == "pooled":
        tree.data = [list(value.keys()), list(value.length_per_key())]
        return
    lengths, tree.is_weighted = value.lengths(), value.weights_or_none() is not None
    if tree.kind == "keyed":
        if value.variable_stride_per_key() or not value.keys():
            raise Unsupported(f"{tree.name} has no features, or a batch size for each")
        tree.data = list(value.keys())
        lengths = lengths.reshape(len(tree.data), -1)
    tensors += [lengths, value.weights()] if tree.is_weighted else [lengths]
