"""Operators that rank values, or that pick by indices from the request, as sparse gates do."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from fbgemm_gpu.deploy._lowering.cells import (
    FLOATS,
    INTEGERS,
    RULES,
    Cells,
    Groups,
    Tracer,
    ensure,
    ensure_within_items,
    is_constant,
    rule,
)
from fbgemm_gpu.deploy._plan.steps import Kind, Unsupported

# Beyond this, PyTorch's bisection is cheaper than comparing with every boundary.
_FEW_BOUNDARIES = 128


def _picked(tracer: Tracer, choices: Tensor, index: Tensor, dtype: torch.dtype) -> Cells:
    """Elements [..., N] and [...]. An index out of range fails the request."""
    groups = Groups(tracer, choices.reshape(-1, choices.shape[-1]), index.reshape(-1, 1))
    is_integer = dtype in INTEGERS
    step = tracer.steps.add(Kind.pick, is_integer, groups.codes, len(groups.codes[0]), is_integer)
    return groups.result(step, index.shape, dtype)


def _moved(
    tracer: Tracer, move: Callable[[Tensor, Tensor], Tensor], data: Tensor, dim: int, index: Tensor
) -> Cells:
    """``move(data, index)``, where `index` counts along `dim`."""
    ensure(index.dtype in INTEGERS, "it picks by a mask that depends on the request")
    elements, named = tracer.elements(data, data.dtype), tracer.elements(index, torch.int64)
    ensure_within_items(elements, dim)
    choices = [move(elements, torch.full(index.shape, i)) for i in range(data.shape[dim])]
    # Moving the indices themselves shows which of them each result obeys.
    sizes = [*data.movedim(dim, -1).shape[:-1], -1]
    spread = named.flatten().expand(sizes).movedim(-1, dim)
    obeyed = move(spread, torch.arange(index.numel()).view(index.shape))
    return _picked(tracer, torch.stack(choices, -1), obeyed, data.dtype)


def picked_by_request(tracer: Tracer, name: str, data: Tensor, args: Any) -> Cells | None:
    """A `gather` or an `index`, if one of its indices depends on the request."""
    if name == "gather" and not is_constant(args[1]):
        return _moved(tracer, lambda x, i: x.gather(args[0], i), data, args[0], args[1])
    dims = (
        [dim for dim, own in enumerate(args[0]) if not is_constant(own)] if name == "index" else []
    )
    if len(dims) != 1:
        return None
    (dim,), index = dims, args[0][dims[0]]
    before, after = ([*map(tracer.numbers, own)] for own in (args[0][:dim], args[0][dim + 1 :]))
    ensure(all(own is None or own.dtype in INTEGERS for own in args[0]), "it picks by a mask")
    index = torch.where(index < 0, index + data.shape[dim], index)
    return _moved(
        tracer, lambda x, i: torch.ops.aten.index(x, [*before, i, *after]), data, dim, index
    )


def _is_at(tracer: Tracer, index: Tensor, count: int) -> Tensor:
    """[..., count], true where `index` says."""
    numbers = torch.arange(count)
    choices = tracer.elements(numbers, torch.int64).expand(*index.shape, -1)
    checked = _picked(tracer, choices, tracer.elements(index, torch.int64), torch.int64)
    return checked.unsqueeze(-1) == numbers


@rule("one_hot")
def _one_hot(tracer: Tracer, index: Tensor, num_classes: int = -1) -> Tensor:
    ensure(num_classes > 0, "its size depends on the request's values")
    return _is_at(tracer, index, num_classes).long()


@rule("scatter", "scatter_add")
def _scatter(
    tracer: Tracer, data: Tensor, dim: int, index: Tensor, new: Any, **more: Any
) -> Tensor:
    adds = tracer.operator.overloadpacket.__name__ == "scatter_add"
    data, index = data.movedim(dim, -1), index.movedim(dim, -1)
    ensure(not more and data.shape[:-1] == index.shape[:-1], "there is no native scatter like it")
    ensure(not is_constant(index), "it scatters by constants")
    ensure_within_items(tracer.elements(index, torch.int64), -1)
    for i, is_hit in enumerate(_is_at(tracer, index, data.shape[-1]).unbind(-2)):
        value = new.movedim(dim, -1)[..., i : i + 1] if isinstance(new, Tensor) else new
        data = torch.where(is_hit, data + value if adds else value, data).to(data.dtype)
    return data.movedim(-1, dim)


@rule("topk")
def top(
    tracer: Tracer, x: Tensor, k: int, dim: int = -1, largest: bool = True, *_: Any
) -> tuple[Tensor, Tensor]:
    ensure(x.dtype in (*FLOATS, torch.bool) and k > 0, f"it ranks {x.dtype}, or nothing")
    if not largest:  # NaN, which is the largest, must still come last
        values, positions = top(tracer, x.flip(dim), x.shape[dim], dim)
        values, positions = (own.flip(dim).narrow(dim, 0, k) for own in (values, positions))
        return values, x.shape[dim] - 1 - positions
    rows = tracer.elements(x, x.dtype).movedim(dim, -1)
    groups = Groups(tracer, rows.reshape(-1, rows.shape[-1]))
    step = tracer.steps.add(Kind.order, 0, groups.codes, len(groups.codes[0]) * 2 * k)
    values, positions = groups.result(step, (*rows.shape[:-1], 2, k), torch.float32).unbind(-2)
    return values.movedim(-1, dim).to(x.dtype), positions.movedim(-1, dim).long()


@rule("sort")
def _sort(tracer: Tracer, x: Tensor, dim: int = -1, descending: bool = False, **_: Any) -> Any:
    return top(tracer, x, x.shape[dim], dim, descending)


def position_of_extreme(
    is_largest: bool, tracer: Tracer, x: Tensor, dim: int | None = None, keepdim: bool = False
) -> Tensor:
    if dim is None:
        raise Unsupported("it mixes the items of a batch")
    ensure(x.dtype not in INTEGERS, "it ranks integers")
    positions = top(tracer, x if is_largest else x * -1.0, 1, dim)[1]
    return positions if keepdim else positions.squeeze(dim)


RULES["argmax"] = partial(position_of_extreme, True)
RULES["argmin"] = partial(position_of_extreme, False)


@rule("bucketize")
def _bucketize(
    tracer: Tracer, x: Tensor, boundaries: Tensor, out_int32: bool = False, right: bool = False
) -> Any:
    if len(boundaries) > _FEW_BOUNDARIES:
        return NotImplemented
    is_below = x.unsqueeze(-1) < boundaries if right else x.unsqueeze(-1) <= boundaries
    return (len(boundaries) - is_below.sum(-1)).to(torch.int32 if out_int32 else torch.int64)


@rule("searchsorted")
def _search(tracer: Tracer, boundaries: Tensor, x: Tensor, **settings: Any) -> Any:
    if boundaries.dim() != 1 or not is_constant(boundaries) or settings.get("sorter") is not None:
        return NotImplemented
    right = settings.get("right") or settings.get("side") == "right"
    return _bucketize(tracer, x, boundaries, settings.get("out_int32", False), right)
