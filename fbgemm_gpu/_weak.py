"""Weak references whose callbacks run no Python.

Python drops an exception that leaves such a callback, and so a Ctrl-C that lands in one. Those of
the module `weakref` are Python, and run within whichever step happens to collect their object.
"""

import weakref
from collections.abc import Callable, Hashable, Iterator
from functools import partial
from itertools import starmap
from typing import Any, Generic, TypeVar

Value = TypeVar("Value")
_watching: dict[object, object] = {}


class WeakValues(Generic[Value]):
    """A dictionary that forgets a value which nothing else holds. Iterating gives the values."""

    def __init__(self) -> None:
        self._references: dict[Hashable, Callable[[], Value | None]] = {}

    def __setitem__(self, key: Hashable, value: Value) -> None:
        self._references[key] = weakref.ref(value, partial(self._references.pop, key))

    def add(self, value: Value) -> None:
        self[id(value)] = value

    def get(self, key: Hashable) -> Value | None:
        reference = self._references.get(key)
        return None if reference is None else reference()

    def __contains__(self, key: Hashable) -> bool:
        return self.get(key) is not None

    def __getitem__(self, key: Hashable) -> Value:
        if (value := self.get(key)) is None:
            raise KeyError(key)
        return value

    def discard(self, key: Hashable) -> None:
        self._references.pop(key, None)

    def __iter__(self) -> Iterator[Value]:
        return (value for value in map(self.get, list(self._references)) if value is not None)

    def __len__(self) -> int:
        return len(self._references)


def when_collected(owner: object, call: Callable[..., object], *arguments: Any) -> None:
    """`call` must itself run no Python: a method of a list, say, or a function of ctypes."""
    key = object()
    calls = zip(starmap(call, [arguments]), starmap(_watching.pop, [(key,)]), strict=False)
    _watching[key] = weakref.ref(owner, partial(next, calls))
