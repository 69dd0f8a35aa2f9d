"""Writes a plan as the words that fbgemm_cpu/src/serve/plan.cpp reads."""

from collections.abc import Iterable, Mapping, Sequence
from itertools import accumulate, groupby
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fbgemm_gpu.deploy._plan.fusion import fused
from fbgemm_gpu.deploy._plan.placement import Placed, Placement
from fbgemm_gpu.deploy._plan.steps import (
    Bags,
    Kind,
    Port,
    Step,
    Steps,
    float_values,
    weights_of,
)
from fbgemm_gpu.deploy._plan.weights import Layer, Stored, Table

Choice = Mapping[Layer | Table, Stored]


def _listed(entries: Any) -> list[int]:
    return [len(entries), *(entries.tolist() if isinstance(entries, np.ndarray) else entries)]


def _each(records: Iterable[Sequence[int]]) -> list[int]:
    records = list(records)
    return [len(records), *(int(word) for record in records for word in record)]


def _text(text: str) -> list[int]:
    return _listed(text.encode())


def bags_of(steps: Iterable[Step]) -> list[Bags]:
    readers = (step.op for step in steps if step.kind in (Kind.lookup, Kind.ids))
    return list(dict.fromkeys(own.bags for own in readers if own.bags))


def ports_of(steps: Sequence[Step]) -> list[Port]:
    dense = [step.op for step in steps if step.kind == Kind.load]
    sparse = [port for b in bags_of(steps) for port in (b.ids, b.bounds, b.weights) if port]
    return list(dict.fromkeys(dense + sparse))


class Plan:
    """Steps that have their places. Any choice of precisions completes it."""

    def __init__(self, steps: Steps, stores: list[Step]) -> None:
        order = fused(steps, stores)
        self.bags, self.ports, self.weights = bags_of(order), ports_of(order), weights_of(order)
        self._stores, self._integers = stores, list(steps.integers)
        self._tables = [own for own in self.weights if isinstance(own, Table)]
        self._other_parts = {table: table.other_parts() for table in self._tables}
        self._layers = [own for own in self.weights if isinstance(own, Layer)]
        self._placement = placement = Placement(steps, order)
        constants = np.concatenate([np.zeros(0, np.int64), *placement.constants])
        self._constants = torch.from_numpy(float_values(constants))
        # The steps as the runner counts them: lookups that follow each other are one.
        self.passes: list[list[Placed]] = []
        for is_lookup, run in groupby(placement.placed, lambda p: p.step.kind == Kind.lookup):
            members = list(run)
            self.passes += [members] if is_lookup else [[placed] for placed in members]
        lookups: list[list[int]] = []
        self._steps = [self._step(members, lookups) for members in self.passes]
        self._lookup_words = _each(lookups)

    def parts(self, choice: Choice, names: Sequence[str], description: str = "") -> list[Tensor]:
        """`names` are those of the ports and then of the outputs."""
        outputs = [(store.is_integer, len(store.operands[0]), 0) for store in self._stores]
        return self._parts(choice, names, outputs, self._steps, description)

    def parts_up_to(self, layer: Layer, choice: Choice) -> tuple[list[Tensor], int]:
        """A plan whose one output is a layer's input, and the width of that output."""
        number = next(i for i, members in enumerate(self.passes) if members[0].step.op is layer)
        placed, width = self.passes[number][0], layer.weight.shape[1]
        starts = self._placement.places(placed.lists[0]) + placed.depth * np.arange(placed.length)
        store = [Kind.store, 0, 0, 0, 0, *_listed(starts), *_listed([width] * len(starts)), 0]
        names, outputs = [""] * (len(self.ports) + 1), [(False, width * len(starts), 0)]
        steps = [*self._steps[:number], store]
        return self._parts(choice, names, outputs, steps, ""), width * len(starts)

    def _parts(
        self, choice: Choice, names: Sequence[str], outputs: Any, steps: Any, description: str
    ) -> list[Tensor]:
        ports = [(port.is_integer, port.width, port.extra) for port in self.ports] + outputs
        named = [[*_text(name), *port] for name, port in zip(names, ports, strict=True)]
        words = [*self._placement.widths, *_listed(self._integers)]
        words += _each(named[: len(self.ports)]) + _each(named[len(self.ports) :])
        words += _each(map(self._bags, self.bags))
        words += _each(
            [bool(t.map), *_text(t.module), t.number or 0, *choice[t].words] for t in self._tables
        )
        words += self._lookup_words
        biases = [x.bias if choice[x].bias is None else choice[x].bias for x in self._layers]
        constants: list[Any] = [self._constants, *biases]
        words += _each(
            [*layer.weight.shape[::-1], *choice[layer].words, layer.relu, ~start]
            for layer, start in zip(self._layers, accumulate(map(len, constants)), strict=False)
        )
        text = torch.tensor(list(description.encode()), dtype=torch.uint8)
        fixed = [torch.tensor(words + _each(steps)), text, torch.cat(constants)]
        tables = [part for t in self._tables for part in (choice[t].data, *self._other_parts[t])]
        return fixed + tables + [choice[layer].data for layer in self._layers]

    def _bags(self, bags: Bags) -> list[int]:
        ports = [self.ports.index(p) if p else -1 for p in (bags.ids, bags.bounds, bags.weights)]
        return [*ports, bags.form, bags.first, bags.features]

    def _lists(self, placed: Placed, count: int) -> list[int]:
        lists = [self._placement.places(starts) for starts in placed.lists[:1]]
        has_lengths = placed.step.kind in (Kind.copy, Kind.store)
        lists += placed.lists[1:] if has_lengths else map(self._placement.places, placed.lists[1:])
        return [word for own in lists for word in _listed(own)] + [0] * (count - len(lists))

    def _lookup(self, placed: Placed) -> list[int]:
        step, own = placed.step, placed.step.op
        where = [self._tables.index(own.table), self._placement.place_of(step)]
        ids = [self.bags.index(own.bags) if own.bags else -1, own.feature]
        rules = [own.combine, own.on_stray, own.skips_pruned, own.is_weighted, own.padding]
        lists = [*self._lists(placed, 2), *_listed(own.changes)]
        return [*where, *ids, step.size // own.table.feature.dim, *rules, *lists]

    def _step(self, members: list[Placed], lookups: list[list[int]]) -> list[int]:
        placed, step = members[0], members[0].step
        if step.kind == Kind.lookup:
            lookups += map(self._lookup, members)
            return [step.kind, len(lookups) - len(members), 0, len(members), 0, 0, 0, 0]
        listed: Any = {Kind.load: self.ports, Kind.linear: self._layers}.get(step.kind)
        op = listed.index(step.op) if listed else step.op
        op = self.bags.index(op.bags) if step.kind == Kind.ids else op
        out = self._placement.place_of(step)
        return [step.kind, op, out, placed.length, placed.depth, *self._lists(placed, 3)]
