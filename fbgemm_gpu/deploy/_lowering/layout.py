"""Operators that only move values about, or make constants. They add no step."""

from functools import reduce
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_flatten, tree_map, tree_map_only

from fbgemm_gpu.deploy._lowering.cells import (
    FLOATS,
    INTEGERS,
    MOST_CELLS,
    Cells,
    Tracer,
    ensure,
    ensure_within_items,
    rule,
)
from fbgemm_gpu.deploy._lowering.lookups import indexed_rows
from fbgemm_gpu.deploy._lowering.picking import picked_by_request
from fbgemm_gpu.deploy._plan.steps import Arithmetic, Kind

MOVES = (
    *("alias", "clone", "contiguous", "detach", "diagonal", "expand", "flatten", "flip", "gather"),
    *("index", "index_select", "masked_select", "narrow", "permute", "repeat", "reshape", "select"),
    *("slice", "split", "split_with_sizes", "squeeze", "t", "transpose", "unbind", "unflatten"),
    *("unfold", "unsqueeze", "view", "_unsafe_view", "broadcast_to", "tile"),
)
Tracer.keeping_values.update(MOVES)
_FILLS = ("zeros", "ones", "full", "empty")
FACTORIES = (*_FILLS, *(f"new_{x}" for x in _FILLS), *(f"{x}_like" for x in _FILLS))


def _wrapped(tracer: Tracer, elements: Any, dtype: torch.dtype) -> Any:
    return tree_map_only(Tensor, lambda own: Cells(own, dtype, tracer), elements)


@rule(*MOVES)
def _move(tracer: Tracer, data: Tensor, *args: Any, **kwargs: Any) -> Any:
    operator = tracer.operator
    name = operator.overloadpacket.__name__
    if not isinstance(data, Cells) and (rows := indexed_rows(tracer, name, data, args)) is not None:
        return rows
    if (picked := picked_by_request(tracer, name, data, args)) is not None:
        return picked
    ensure(operator != torch.ops.aten.view.dtype, "it reads bits as another type")
    args, kwargs = tree_map(tracer.numbers, (args, kwargs))
    kwargs.pop("memory_format", None)
    return _wrapped(
        tracer, operator(tracer.elements(data, data.dtype), *args, **kwargs), data.dtype
    )


@rule("triu", "tril", "roll")
def _move_within_items(tracer: Tracer, data: Cells, *args: Any, **kwargs: Any) -> Cells:
    """Two items would not show what these do along the batch."""
    dims = [-2, -1]
    if tracer.operator.overloadpacket.__name__ == "roll":
        dims = (args[1] if len(args) > 1 else kwargs.get("dims")) or list(range(data.dim()))
    ensure_within_items(data.elements, dims)
    return _move(tracer, data, *args, **kwargs)


@rule(
    *("permute_multi_embedding", "permute_multi_embedding_function", "regroup_keyed_tensor"),
    *(f"permute_pooled_embs{end}" for end in ("", "_split", "_auto_grad", "_auto_grad_split")),
)
def _regroup(tracer: Tracer, pooled: Any, *args: Any, **kwargs: Any) -> Any:
    """These move only floats, so they are given the cells' positions."""
    operator, (parts, structure) = tracer.operator, tree_flatten(pooled)
    elements = torch.cat([tracer.elements(part, parts[0].dtype).flatten() for part in parts])
    ensure(len(elements) <= MOST_CELLS, "one item has too many values")
    numbers = torch.arange(len(elements)).float().split([part.numel() for part in parts])
    positions = [own.view(part.shape) for own, part in zip(numbers, parts, strict=True)]
    moved = operator(structure.unflatten(positions), *args, **kwargs)
    return _wrapped(tracer, tree_map(lambda own: elements[own.long()], moved), parts[0].dtype)


@rule("cat", "stack")
def _join(tracer: Tracer, parts: list[Tensor], *args: Any, **kwargs: Any) -> Cells:
    operator, dtype = tracer.operator, reduce(torch.promote_types, [part.dtype for part in parts])
    elements = [tracer.elements(part, dtype) for part in parts]
    return Cells(operator(elements, *args, **kwargs), dtype, tracer)


@rule("slice_scatter", "select_scatter", "copy")
def _overwrite(tracer: Tracer, data: Tensor, new: Tensor, *args: Any, **kwargs: Any) -> Cells:
    operator = tracer.operator
    both = [tracer.elements(own, data.dtype) for own in (data, new)]
    return Cells(operator(*both, *args, **kwargs), data.dtype, tracer)


@rule("index_put")
def _put(tracer: Tracer, data: Tensor, indices: Any, new: Tensor, adds: bool = False) -> Cells:
    ensure(not adds, "it adds by index")
    old, values = (tracer.elements(own, data.dtype) for own in (data, new))
    result = torch.ops.aten.index_put(old, tree_map(tracer.numbers, indices), values)
    return Cells(result, data.dtype, tracer)


@rule("constant_pad_nd")
def _pad(tracer: Tracer, data: Cells, sizes: list[int], value: float = 0) -> Cells:
    fill = int(tracer.elements(value, data.dtype))
    return Cells(torch.constant_pad_nd(data.elements, sizes, fill), data.dtype, tracer)


@rule("_to_copy")
def _convert(tracer: Tracer, data: Cells, dtype: Any = None, **where: Any) -> Cells:
    ensure((where.get("device") or data.device).type == "cpu", "it leaves the CPU")
    dtype = dtype or data.dtype
    # A plan keeps the digits that a 16-bit float would have lost, and loses those of a double.
    ensure(dtype not in INTEGERS or data.dtype not in FLOATS[1:], "it rounds a 16-bit float")
    ensure(data.dtype != torch.float64 or dtype in (*FLOATS, data.dtype), "it works in FP64")
    if (data.dtype, dtype) == (torch.float32, torch.float64):
        return Cells(data.elements, dtype, tracer)
    result = Cells(tracer.elements(data, dtype), dtype, tracer)
    if dtype == torch.int32 and data.dtype not in (dtype, torch.bool):
        return tracer.each(Kind.integer, Arithmetic.to_int32, [result.elements] * 3, dtype)
    return result


@rule(*FACTORIES)
def _fill(tracer: Tracer, *args: Any, **kwargs: Any) -> Tensor:
    args = tree_map_only(Cells, lambda own: torch.empty(own.shape, dtype=own.dtype), args)
    made = tracer.operator(*args, **kwargs)
    return made.zero_() if "empty" in tracer.operator.__name__ else made


@rule("fill")
def _fill_with(tracer: Tracer, data: Tensor, value: Any) -> Cells:
    return Cells(tracer.elements(value, data.dtype).expand(data.shape), data.dtype, tracer)
