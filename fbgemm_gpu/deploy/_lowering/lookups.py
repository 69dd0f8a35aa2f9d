"""Lookups in tables, by dense ids or by bags that a request brings."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from fbgemm_gpu.deploy._lowering.cells import INTEGERS, Cells, Groups, Tracer, ensure, rule
from fbgemm_gpu.deploy._plan.steps import Combine, Kind, Lookup, Step, float_codes
from fbgemm_gpu.deploy._plan.weights import Table
from fbgemm_gpu.ops.tbe._layout import FORMATS, Feature


def shared(tracer: Tracer, table: Table) -> Table:
    """Features that share their rows share a table."""
    return tracer.tables.setdefault((table.rows.data_ptr(), table.feature[2:]), table)


def plain_table(tracer: Tracer, weight: Tensor) -> Table:
    ensure(not isinstance(weight, Cells), "its table depends on the request")
    ensure(weight.dtype in FORMATS and weight.numel(), f"its table is empty, or {weight.dtype}")
    rows = weight.flatten().view(torch.uint8).view(len(weight), -1)
    feature = Feature(0, 0, len(weight), weight.shape[1], rows.shape[1], FORMATS[weight.dtype])
    return shared(tracer, Table(tracer.name, None, rows, feature))


def from_cells(
    tracer: Tracer, lookup: Lookup, ids: Tensor, weights: Tensor | None, dtype: torch.dtype
) -> Tensor:
    """ids, weights: [..., L]. Returns [..., dim]."""
    operands = [tracer.elements(ids, torch.int64)]
    operands += [] if weights is None else [tracer.elements(weights, torch.float32)]
    groups = Groups(tracer, *(operand.reshape(-1, ids.shape[-1]) for operand in operands))
    lookup, dim = replace(lookup, is_weighted=weights is not None), lookup.table.feature.dim
    step = tracer.steps.add(Kind.lookup, lookup, groups.codes, len(groups.codes[0]) * dim)
    return groups.result(step, (*ids.shape[:-1], dim), dtype)


def from_bags(
    tracer: Tracer, lookup: Lookup, dtype: torch.dtype, count: int = 1, by_position: Any = None
) -> Tensor:
    """Returns [items, count · dim]. by_position: the weights of a bag's first ids."""
    operands = [] if by_position is None else [float_codes([]), float_codes(by_position.float())]
    step = tracer.steps.add(Kind.lookup, lookup, operands, count * lookup.table.feature.dim)
    return for_each_item(tracer, step, dtype)


def for_each_item(tracer: Tracer, step: Step, dtype: torch.dtype) -> Tensor:
    items = torch.arange(1, tracer.items + 1)[:, None]
    return Cells(torch.from_numpy(step.cells) * 4 + items, dtype, tracer)


@rule("embedding")
def _embedding(tracer: Tracer, weight: Tensor, ids: Tensor, *training: Any, **more: Any) -> Tensor:
    lookup = Lookup(plain_table(tracer, weight), Combine.sum)
    return from_cells(tracer, lookup, ids.unsqueeze(-1), None, weight.dtype)


def indexed_rows(tracer: Tracer, name: str, table: Tensor, args: Sequence[Any]) -> Tensor | None:
    """``table[ids]`` and ``table.index_select(0, ids)``, if that is what an operator is."""
    if name == "index" and len(args[0]) == 1 and args[0][0].dtype in INTEGERS:
        ids = torch.where(args[0][0] < 0, args[0][0] + len(table), args[0][0])
    elif name == "index_select" and args[0] == 0:
        ids = args[1]
    else:
        return None
    rows = _embedding(tracer, table.reshape(len(table), -1), ids)
    return rows.view(*ids.shape, *table.shape[1:])
