"""Takes a request's tensors out of its arguments, and refuses one that the plan does not fit."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from fbgemm_gpu.deploy._serving.trees import Tree, torchrec_type
from fbgemm_gpu.ops._checks import INDEX_DTYPES, InputError

# Puts what it finds in a value at its places in a list of tensors.
_Reader = Callable[[Any, list[Any]], None]


class Signature:
    """`tree` has the arguments by name. The first `positional` may also come in order."""

    def __init__(
        self,
        tree: Tree,
        positional: int,
        expected: Sequence[Any],
        ordered: Sequence[int],
        defaults: Mapping[str, Any],
    ) -> None:
        """expected: for each tensor that is read, its dtype and its shape, with -1 for any size.

        ordered: the numbers of the KeyedJaggedTensors that the model reads by position.
        defaults: of the arguments that the example left out.
        """
        self.tree, self._expected, self._ordered = tree, expected, ordered
        self._names = [key for key, _ in tree.children]
        self._positional, self._defaults = positional, defaults
        self._readers = [self._reader(child) for _, child in tree.children]

    def as_json(self) -> list[Any]:
        return [
            self.tree.as_json(),
            self._positional,
            self._expected,
            self._ordered,
            self._defaults,
        ]

    def tensors(self, args: Sequence[Any], kwargs: dict[str, Any]) -> list[Any]:
        if kwargs or not len(args) == self._positional == len(self._names):
            args = self._bound(args, kwargs)
        tensors: list[Any] = [None] * len(self._expected)
        for read, value in zip(self._readers, args, strict=False):
            if read:
                read(value, tensors)
        return tensors

    def _bound(self, args: Sequence[Any], kwargs: dict[str, Any]) -> list[Any]:
        given = dict(zip(self._names[: self._positional], args, strict=False))
        bound = {**self._defaults, **given, **kwargs}
        if len(given) < len(args) or given.keys() & kwargs.keys() or set(bound) != set(self._names):
            raise TypeError(
                f"the model was optimized for the arguments ({', '.join(self._names)}), but got "
                f"{len(args)} by position and {list(kwargs)} by name"
            )
        return [bound[name] for name in self._names]

    def _reader(self, tree: Tree) -> _Reader | None:
        """None for what the model does not read, which a request may leave out."""
        if tree.kind == "constant":
            return lambda value, _: _require_same(tree.name, value, tree.data)
        if tree.kind in ("list", "tuple", "dict", "record"):
            return self._container_reader(tree)
        names = tree.names()
        checks = [self._check(tree.first + i, name) for i, name in enumerate(names)]
        if not any(checks):
            return None
        if tree.kind == "tensor":
            return checks[0]
        return self._jagged_reader(tree, checks)

    def _container_reader(self, tree: Tree) -> _Reader:
        readers = [(key, read) for key, child in tree.children if (read := self._reader(child))]
        fetch: Any = getattr if tree.kind == "record" else lambda value, key: value[key]

        def read_all(value: Any, tensors: list[Any]) -> None:
            try:
                parts = [fetch(value, key) for key, _ in readers]
            except (AttributeError, LookupError, TypeError) as error:
                keys = [key for key, _ in readers]
                raise InputError(f"{tree.name} must be a {tree.kind} with {keys}") from error
            if tree.kind in ("list", "tuple"):
                _require_same(f"the length of {tree.name}", len(value), len(tree.children))
            for (_, read), part in zip(readers, parts, strict=False):
                read(part, tensors)

        return read_all

    def _check(self, number: int, name: str) -> _Reader | None:
        if self._expected[number] is None:
            return None
        dtype, sizes = getattr(torch, self._expected[number][0]), self._expected[number][1]
        dtypes, rank = INDEX_DTYPES if dtype in INDEX_DTYPES else (dtype,), len(sizes)
        fixed = [(dim, size) for dim, size in enumerate(sizes) if size >= 0]

        def check(tensor: Any, tensors: list[Any]) -> None:
            if not isinstance(tensor, Tensor):
                raise InputError(f"{name} must be a tensor, not a {type(tensor).__name__}")
            if tensor.dtype not in dtypes:
                raise InputError(f"{name} is {tensor.dtype}, but the model takes {dtype}")
            shape = tensor.shape
            fits = len(shape) == rank
            for dim, size in fixed:
                fits = fits and shape[dim] == size
            if not fits:
                wanted = ", ".join("any" if size < 0 else str(size) for size in sizes)
                raise InputError(
                    f"{name} has shape {list(shape)}, but the model was optimized for [{wanted}]"
                )
            tensors[number] = tensor

        return check

    def _jagged_reader(self, tree: Tree, checks: list[_Reader | None]) -> _Reader:
        wanted = {"keyed": "KeyedJaggedTensor", "jagged": "JaggedTensor", "pooled": "KeyedTensor"}
        kind, is_keyed = torchrec_type(wanted[tree.kind]), tree.kind == "keyed"
        values, lengths, weights = (*checks, None, None)[:3]

        def read(value: Any, tensors: list[Any]) -> None:
            if not isinstance(value, kind):
                raise InputError(f"{tree.name} must be a {kind.__name__}, not {type(value)}")
            if tree.kind == "pooled":
                _require_same(tree.name, [value.keys(), value.length_per_key()], tree.data)
            elif (
                (value._weights is None)
                if weights
                else (value._weights is not None and not tree.is_weighted)
            ):
                raise InputError(f"{tree.name} must have {'' if weights else 'no '}weights")
            if is_keyed and (
                value._keys != tree.data or value._stride_per_key_per_rank is not None
            ):
                value = self._in_order(tree, value)
            if values:
                values(value._values, tensors)
            if lengths:
                lengths(value.lengths() if value._lengths is None else value._lengths, tensors)
            if weights:
                weights(value._weights, tensors)

        return read

    def _in_order(self, tree: Tree, features: Any) -> Any:
        if features.variable_stride_per_key() or features.inverse_indices_or_none():
            raise InputError(f"{tree.name} must have one batch size for all of its features")
        keys = list(features.keys())
        if keys == tree.data:
            return features
        positions = {key: position for position, key in enumerate(keys)}
        if missing := [key for key in tree.data if key not in positions]:
            raise InputError(f"{tree.name} lacks the features {missing}")
        if tree.first in self._ordered:
            raise InputError(
                f"{tree.name} has the features {keys}, but the model reads them by position, and "
                f"was optimized for {tree.data}"
            )
        return features.permute([positions[key] for key in tree.data])


def _require_same(name: str, value: Any, wanted: Any) -> None:
    if isinstance(value, Tensor) or value != wanted:
        shown = "a tensor" if isinstance(value, Tensor) else repr(value)
        raise InputError(f"{name} is {shown}, but the model was optimized for {wanted!r}")
