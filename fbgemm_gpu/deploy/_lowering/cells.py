"""Runs operators on a batch of two items whose elements are cells, not numbers.

PyTorch itself then reshapes, indexes and broadcasts them, and breaks composite operators down, so
the same work gives the same steps however it is spelt. An element is ``code * 4 + item``. Items
count from 1, and 0 marks a constant that any item may use.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, ClassVar

import numpy as np
import torch
from torch import Tensor
from torch._decomp import decomposition_table
from torch.utils._pytree import tree_leaves, tree_map

from fbgemm_gpu.deploy._plan.steps import (
    Codes,
    Kind,
    Step,
    Steps,
    Unsupported,
    float_codes,
    float_values,
)
from fbgemm_gpu.deploy._plan.weights import Table
from fbgemm_gpu.ops._checks import FLOAT_DTYPES, INDEX_DTYPES

FLOATS, INTEGERS = FLOAT_DTYPES, INDEX_DTYPES
# A request may bring these, if the model only converts them. They are read as FP32.
CONVERTED = (torch.float64, torch.uint8, torch.int8, torch.int16)
# Beyond this, lists of cells cost more than PyTorch's own kernels.
MOST_CELLS = 1 << 24

RULES: dict[str, Callable[..., Any]] = {}


def rule(*names: str) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    """Lowers the operators of these names: ``function(tracer, *arguments)``."""

    def register(function: Callable[..., Any]) -> Callable[..., Any]:
        RULES.update(dict.fromkeys(names, function))
        return function

    return register


def ensure(condition: object, reason: str) -> None:
    if not condition:
        raise Unsupported(reason)


def ensure_within_items(elements: Tensor, dims: Any) -> None:
    items = elements & 3
    ensure(torch.equal(items.amin(dims), items.amax(dims)), "it mixes the items of a batch")


class Cells(Tensor):
    """A tensor whose bools are held as floats, and whose floats are FP32 whatever its dtype."""

    elements: Tensor
    tracer: Tracer

    def __new__(cls, elements: Tensor, dtype: torch.dtype, tracer: Tracer) -> Cells:
        ensure(dtype in (*FLOATS, *INTEGERS, *CONVERTED, torch.bool), f"it works in {dtype}")
        ensure(elements.numel() <= MOST_CELLS, "one item has too many values")
        cells: Any = Tensor._make_wrapper_subclass(cls, elements.shape, dtype=dtype)
        cells.elements, cells.tracer = elements.contiguous(), tracer
        return cells

    def __repr__(self) -> str:  # type: ignore[override]
        return f"Cells({list(self.shape)}, {self.dtype})"

    __torch_function__: Any = torch._C._disabled_torch_function_impl

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        cells = next(leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, Cells))
        return cells.tracer.call(func, args, kwargs or {})


def is_constant(x: Any) -> bool:
    return not isinstance(x, Cells) or bool((x.elements < 4).all())


class Tracer:
    """Collects the steps of one plan."""

    keeping_values: ClassVar[set[str]] = {"to", "_to_copy"}  # the operators that compute nothing

    def __init__(self, items: int) -> None:
        self.items, self.steps = items, Steps()
        self.tables: dict[Any, Table] = {}
        self.name = ""  # of the weights of the operator that is being lowered
        self.operator: Any = None
        self._decomposing: list[Any] = []

    def call(self, func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        name = func.overloadpacket.__name__
        for leaf in tree_leaves(args) if name not in self.keeping_values else ():
            if isinstance(leaf, Cells):
                ensure(leaf.dtype not in CONVERTED, f"it works in {leaf.dtype}")
        is_elementwise = torch.Tag.pointwise in func.tags or name == "_to_copy"
        if is_elementwise and all(map(is_constant, tree_leaves((args, kwargs)))):
            args, kwargs = tree_map(self.numbers, (args, kwargs))
            return func(*args, **kwargs)
        if func.namespace in ("aten", "fbgemm") and name in RULES:
            self.operator = func
            if (result := RULES[name](self, *args, **kwargs)) is not NotImplemented:
                return result
        # A decomposition may lead back to its own operator.
        ensure(self._decomposing.count(func) < 3, f"there is no native {name}")
        if func.namespace == "aten" and name.endswith("_") and hasattr(torch.ops.aten, name[:-1]):
            # The graph is functional, so this is a composite operator's own temporary.
            result = getattr(torch.ops.aten, name[:-1])(*args, **kwargs)
            ensure(isinstance(args[0], Cells) and result.shape == args[0].shape, f"it calls {name}")
            args[0].elements = self.elements(result, args[0].dtype)
            return args[0]
        self._decomposing.append(func)
        try:
            if (result := func.decompose(*args, **kwargs)) is not NotImplemented:
                return result
            ensure(torch.Tag.nondeterministic_seeded not in func.tags, "it is random")
            simpler = decomposition_table.get(func) or getattr(func, "impl_aten", None)
            if simpler is None:
                raise Unsupported(f"there is no native {name}")
            return simpler(*args, **kwargs)
        finally:
            self._decomposing.pop()

    def elements(self, value: Any, dtype: torch.dtype) -> Tensor:
        """Cells, a tensor or a number, converted to `dtype`."""
        to_integers = dtype in INTEGERS
        ensure(
            dtype not in CONVERTED or dtype == getattr(value, "dtype", 0), f"it works in {dtype}"
        )
        if not isinstance(value, Cells):
            numbers = torch.as_tensor(value, dtype=torch.float32 if dtype in FLOATS else dtype)
            if to_integers:
                return torch.as_tensor(self.steps.integer_codes(numbers.numpy())) * 4
            return torch.as_tensor(float_codes(numbers.float().detach().numpy())) * 4
        if dtype == torch.bool != value.dtype:
            value = (
                Cells(value.elements, torch.float32, self) if value.dtype in CONVERTED else value
            )
            value = value != 0
        if (value.dtype in INTEGERS) == to_integers:
            return value.elements
        kind = Kind.to_integers if to_integers else Kind.to_floats
        return self.each(kind, 0, [value.elements], dtype).elements

    def numbers(self, value: Any) -> Any:
        """What an index or a weight stands for, which must be the same for every request."""
        if not isinstance(value, Cells):
            return value
        codes = (value.elements >> 2).numpy()
        ensure(codes.max() <= 0, "it picks by values that depend on the request")
        if value.dtype in INTEGERS:
            return torch.tensor(list(self.steps.integers), dtype=value.dtype)[-codes]
        return torch.from_numpy(float_values(codes)).to(value.dtype)

    def each(self, kind: int, op: int, operands: Sequence[Tensor], dtype: torch.dtype) -> Cells:
        """A step with one result for each element of its operands, which are broadcast."""
        operands = torch.broadcast_tensors(*operands)
        groups = Groups(self, *(operand.reshape(-1, 1) for operand in operands))
        # The results may lie in any order, so a transposed operand keeps its own.
        main = max(groups.codes, key=lambda codes: len(np.unique(codes[codes > 0])))[:, 0]
        if 2 * (np.diff(main) == 1).sum() < len(main) == len(np.unique(main)):
            groups.reorder(main.argsort())
        codes = [codes[:, 0] for codes in groups.codes]
        step = self.steps.add(kind, op, codes, len(main), dtype in INTEGERS)
        return groups.result(step, operands[0].shape, dtype)


class Groups:
    """Operands [G, any], whose rows each give some results. A row may hold only one item's cells.

    `codes` has the rows of one item, and every other item must have the same.
    """

    def __init__(self, tracer: Tracer, *operands: Tensor) -> None:
        ensure(0 < operands[0].numel() <= MOST_CELLS, "it is empty, or too large for one item")
        arrays = [operand.numpy() for operand in operands]
        items = np.max([(array & 3).max(1) for array in arrays], 0)
        mixed = any((((a & 3) != items[:, None]) & ((a & 3) != 0)).any() for a in arrays)
        self._rows = [np.flatnonzero(items == item + 1) for item in range(tracer.items)]
        ensure(not mixed and items.min() > 0, "it mixes the items of a batch")
        self.codes: list[Codes] = [array[self._rows[0]] >> 2 for array in arrays]
        for array, codes in zip(arrays, self.codes, strict=True):
            is_alike = all(np.array_equal(array[rows] >> 2, codes) for rows in self._rows[1:])
            ensure(is_alike, "it treats the items of a batch differently")
        self._tracer = tracer

    def reorder(self, order: Codes) -> None:
        self._rows = [rows[order] for rows in self._rows]
        self.codes = [codes[order] for codes in self.codes]

    def result(self, step: Step, shape: Sequence[int], dtype: torch.dtype) -> Cells:
        """The step's cells, which are each row's results in turn."""
        cells = step.cells.reshape(len(self._rows[0]), -1)
        elements = np.empty((len(cells) * len(self._rows), cells.shape[1]), np.int64)
        for item, rows in enumerate(self._rows):
            elements[rows] = cells * 4 + item + 1
        return Cells(torch.from_numpy(elements).view(tuple(shape)), dtype, self._tracer)
