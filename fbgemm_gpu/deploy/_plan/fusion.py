"""Rewrites a plan's steps as fewer and cheaper ones."""

from collections import Counter, defaultdict
from dataclasses import replace

import numpy as np
import torch

from fbgemm_gpu.deploy._plan.steps import Codes, Kind, Map, Step, Steps, float_values


def fused(steps: Steps, stores: list[Step]) -> list[Step]:
    """The steps that `stores` need, in the order in which they run."""
    needed = steps.needed_by(stores)
    readers = Counter(source for step in needed for source in steps.sources(*step.operands))
    for step in needed:
        if step.kind == Kind.map:
            _absorb(steps, step, readers)
    order = _with_used_dots(steps, steps.needed_by(stores))
    return _lookups_first(steps, order)


def _absorb(steps: Steps, step: Step, readers: Counter[Step]) -> None:
    for position, codes in enumerate(step.operands):
        sources = steps.sources(codes)
        if len(sources) != 1 or readers[source := sources[0]] != 1 or source.size != step.size:
            continue
        others = step.operands[:position] + step.operands[position + 1 :]
        if codes.min() <= 0 or source in steps.sources(*others):
            continue
        if source.kind == Kind.map and (source.op, step.op) == (Map.multiply, Map.add):
            factors = [factor[codes - source.first] for factor in source.operands]
            step.op, step.operands = Map.multiply_add, factors + others
            return
        is_whole = source.kind == Kind.linear and np.array_equal(codes, source.cells)
        if is_whole and _end_layer(source, step, position, others):
            return


def _end_layer(linear: Step, step: Step, position: int, others: list[Codes]) -> bool:
    """Folds a bias, a scale or a ReLU into the layer before it."""
    layer = linear.op
    if layer.relu:
        return False
    if step.op == Map.relu:
        layer = replace(layer, relu=True)
    elif len(others) == 1 and others[0].max() <= 0:
        repeats = others[0].reshape(-1, len(layer.bias))
        values = torch.from_numpy(float_values(repeats[0]))
        if (repeats != repeats[0]).any():
            return False
        if step.op in (Map.subtract, Map.divide) and position == 0:
            values = -values if step.op == Map.subtract else 1 / values
        elif step.op not in (Map.add, Map.multiply):
            return False
        if step.op in (Map.add, Map.subtract):
            layer = replace(layer, bias=layer.bias + values)
        elif layer.packed or not values.isfinite().all():
            return False
        else:
            layer = replace(layer, weight=layer.weight * values[:, None], bias=layer.bias * values)
    else:
        return False
    step.kind, step.op, step.operands = Kind.linear, layer, linear.operands
    return True


def _with_used_dots(steps: Steps, needed: list[Step]) -> list[Step]:
    """Computes only the dot products that are read, in the order in which they are first read.

    That takes the triangle from a square, and joins products that were written one by one.
    """
    is_dot, moved = np.zeros(steps.end, bool), np.arange(steps.end)
    for step in needed:
        is_dot[step.first : step.first + step.size] = step.kind == Kind.dots
    order: list[Step] = []

    def supply(codes: Codes) -> Codes:
        cells = codes.clip(0)
        distinct, seen_at = np.unique(cells[is_dot[cells]], return_index=True)
        wanted = distinct[seen_at.argsort()]
        by_length = defaultdict(list)
        for cell, owner in zip(wanted, steps.owners(wanted), strict=True):
            source = steps.all[owner]
            pair = [vectors[cell - source.first] for vectors in source.operands]
            by_length[len(pair[0])].append((cell, *pair))
        for products in by_length.values():
            old, left, right = map(np.array, zip(*products, strict=True))
            # The kernel keeps its first operand in registers while it repeats.
            sides = sorted((left, right), key=lambda own: np.count_nonzero(np.diff(own[:, 0])))
            order.append(steps.add(Kind.dots, 0, [*map(supply, sides)], len(old)))
            moved[old], is_dot[old] = order[-1].cells, False
        return np.where(codes > 0, moved[cells], codes)

    for step in needed:
        if step.kind != Kind.dots:
            step.operands = [supply(codes) for codes in step.operands]
            order.append(step)
    return order


def _lookups_first(steps: Steps, order: list[Step]) -> list[Step]:
    """Lookups that follow each other share one pass, in which their cache misses overlap."""
    lookups = [step for step in order if step.kind == Kind.lookup]
    before = set(steps.needed_by(steps.sources(*(x for s in lookups for x in s.operands))))
    return sorted(order, key=lambda s: 0 if s in before else 1 if s.kind == Kind.lookup else 2)
