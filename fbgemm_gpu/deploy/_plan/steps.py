"""Steps, as fbgemm_cpu/src/serve/step.h has them, before their values have places.

Each number that a plan computes for an item is a *cell*. An operand is an array of codes: a
positive one is a cell, and any other stands for a constant. Reshaping, slicing and concatenating
only rearrange codes, so they are no steps.
"""

from __future__ import annotations

import enum
from collections.abc import Hashable, Iterable
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fbgemm_gpu.deploy._plan.weights import Layer, Table

Codes = NDArray[np.int64]


def _numbered(name: str, members: str) -> Any:
    return enum.IntEnum(name, members, start=0)


Kind = _numbered(
    "Kind",
    "load store copy map reduce fold mix dots softmax normalize linear lookup integer to_floats "
    "to_integers ids order pick",
)
Map = _numbered(
    "Map",
    "add multiply minimum maximum subtract divide power fmod less less_equal equal multiply_add "
    "select relu sigmoid tanh gelu erf exp expm1 log log1p sqrt abs floor round sin cos",
)
Arithmetic = _numbered(
    "Arithmetic",
    "add subtract multiply quotient remainder minimum maximum less less_equal equal bitwise_and "
    "bitwise_xor select to_int32",
)
Form = _numbered("Form", "lengths offsets starts")
Combine = _numbered("Combine", "sum mean max none")
OnStray = _numbered("OnStray", "refuse report ignore")


class Unsupported(Exception):
    """Says why some work must stay in PyTorch."""


def float_codes(values: Any) -> Codes:
    return -np.asarray(values, np.float32).view(np.uint32).astype(np.int64)


def float_values(codes: Codes) -> NDArray[np.float32]:
    return (-codes).astype(np.uint32).view(np.float32)


@dataclass(frozen=True)
class Port:
    """A tensor that a plan reads: [outer, items, width / outer], or any number of ids."""

    source: Hashable
    is_integer: bool
    width: int = 0
    extra: int = 0
    outer: int = field(default=1, compare=False)


@dataclass(frozen=True)
class Bags:
    ids: Port
    bounds: Port
    weights: Port | None
    form: int
    first: int
    features: int


@dataclass(frozen=True)
class Lookup:
    table: Table
    combine: int
    bags: Bags | None = None  # else the ids are the step's first operand
    feature: int = 0
    is_weighted: bool = False
    on_stray: int = OnStray.refuse
    skips_pruned: bool = False
    padding: int = -1
    changes: tuple[int, ...] = ()  # to the ids of `bags`: an Arithmetic, its operand, and so on


@dataclass(frozen=True)
class Ids:
    """A feature of which every item has equally many."""

    bags: Bags
    feature: int


@dataclass(eq=False)
class Step:
    kind: int
    op: Any  # a Map or Arithmetic, or a Port, Layer, Lookup or Ids, or an output's number
    operands: list[Codes]
    first: int
    size: int
    is_integer: bool = False

    @property
    def cells(self) -> Codes:
        return np.arange(self.first, self.first + self.size)


class Steps:
    """All that was ever added, each after those that it reads."""

    def __init__(self) -> None:
        self.all: list[Step] = []
        self.end = 1
        self.integers = {0: 0}  # each integer constant's number
        self._firsts: list[int] = []

    def add(
        self, kind: int, op: Any, operands: list[Codes], size: int, is_integer: bool = False
    ) -> Step:
        step = Step(kind, op, operands, self.end, size, is_integer)
        self.all.append(step)
        self._firsts.append(self.end)
        self.end += size + 1  # so that consecutive cells always belong to one step
        return step

    def integer_codes(self, values: Any) -> Codes:
        distinct, ranks = np.unique(values, return_inverse=True)
        numbers = [self.integers.setdefault(int(value), len(self.integers)) for value in distinct]
        return -np.array(numbers, np.int64)[ranks].reshape(np.shape(values))

    def owners(self, cells: Codes) -> Codes:
        """The position in `all` of the step that gives each cell."""
        return np.searchsorted(self._firsts, cells, "right") - 1

    def sources(self, *operands: Codes) -> list[Step]:
        cells = np.concatenate([np.empty(0, np.int64), *(codes[codes > 0] for codes in operands)])
        return [self.all[number] for number in np.unique(self.owners(cells))]

    def needed_by(self, ends: Iterable[Step]) -> list[Step]:
        found, waiting = set(ends), list(ends)
        while waiting:
            new = set(self.sources(*waiting.pop().operands)) - found
            found |= new
            waiting += new
        return [step for step in self.all if step in found]


def weights_of(steps: Iterable[Step]) -> list[Layer | Table]:
    found = [s.op.table if s.kind == Kind.lookup else s.op for s in steps]
    return list(dict.fromkeys(op for op in found if isinstance(op, Layer | Table)))


def common_run(continues: NDArray[np.bool_]) -> int:
    """The longest equal pieces into which a list can be cut, with a cut at every break.

    continues: [N - 1], whether each entry may share a piece with the one before it.
    """
    return int(np.gcd.reduce(np.append(np.flatnonzero(~continues) + 1, len(continues) + 1)))
