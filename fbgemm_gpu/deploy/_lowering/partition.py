"""Splits a graph into regions, each of which becomes a plan, and the nodes that stay in PyTorch.

A region holds the nodes of one stage whose tensors have one number of items. A value that leaves
a region can be used from the next stage on, so no region ever waits for itself.
"""

import math
import operator
from collections import ChainMap
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, fx

from fbgemm_gpu.deploy._lowering.cells import INTEGERS, Cells, Tracer, ensure
from fbgemm_gpu.deploy._lowering.export import Graph, example_size, is_fixed, is_same_size, name_of
from fbgemm_gpu.deploy._lowering.recipes import Recipe, recipe_for
from fbgemm_gpu.deploy._plan.encode import ports_of
from fbgemm_gpu.deploy._plan.steps import Codes, Kind, Port, Step, Unsupported
from fbgemm_gpu.deploy._serving.runner import Result

# A plan without one of these is not worth a call of its own.
_WORTHWHILE = (Kind.linear, Kind.lookup, Kind.dots, Kind.mix)
_RESHAPES = ("view", "reshape", "flatten", "unsqueeze", "expand", "_unsafe_view")


@dataclass(eq=False)
class Region:
    items: Any  # a symbolic size, or 1 for tensors of fixed shapes
    stage: int
    tracer: Tracer
    values: dict[fx.Node, Any] = field(default_factory=dict)
    results: dict[fx.Node, tuple[Codes, Result]] = field(default_factory=dict)
    stores: dict[fx.Node, Step] = field(default_factory=dict)

    def per_item(self, size: Any) -> int | None:
        """How many times the number of items `size` is."""
        own, items = example_size(size), example_size(self.items)
        times = own // items if own and items else 1
        return times if times and is_same_size(size, times * self.items) else None

    def small(self, size: Any) -> int:
        """A size in the batch that is traced."""
        times = None if is_fixed(size) else self.per_item(size)
        ensure(times or is_fixed(size), "its size does not follow the batch's")
        return times * self.tracer.items if times else int(size)

    def batch_dim(self, tensor: Tensor) -> int | None:
        varying = [dim for dim, size in enumerate(tensor.shape) if not is_fixed(size)]
        ensure(len(varying) == self.tracer.items - 1, "its shape does not follow the batch's")
        return varying[0] if varying else None

    def value_of(self, node: fx.Node) -> Any:
        example = node.meta["val"]
        if isinstance(example, torch.SymInt):
            return self.small(example)
        if node not in self.values:
            ensure(isinstance(example, Tensor), "it computes with a number from the request")
            shape, is_integer = list(map(self.small, example.shape)), example.dtype in INTEGERS
            outer = math.prod(shape[: self.batch_dim(example) or 0])
            width = math.prod(shape) // self.tracer.items
            ensure(width, "it is empty")
            port = Port(node, is_integer, width, 0, outer)
            cells = self.tracer.steps.add(Kind.load, port, [], width, is_integer).cells
            elements = torch.from_numpy(cells).view(outer, 1, -1) * 4 + self._item_numbers()
            self.values[node] = Cells(elements.view(shape), example.dtype, self.tracer)
        return self.values[node]

    def _item_numbers(self) -> Tensor:
        return torch.arange(1, self.tracer.items + 1)[:, None]

    def checked(self, value: Any, example: Tensor) -> tuple[Cells, Codes, Result]:
        """A node's value must be [outer, items, inner], with the same codes for each item."""
        ensure(value is not None, "there is no native kernel for one of its results")
        # The exporter does not count what a constant mask keeps.
        is_masked = example.dim() == 1 and example_size(example.shape[0]) is None
        is_counted = is_masked and example_size(self.items) and value.dim() == 1
        shape = [*value.shape] if is_counted else list(map(self.small, example.shape))
        dim = self.batch_dim(example)
        ensure(list(value.shape) == shape and value.numel(), "it is empty, or mixes the items")
        elements, count = self.tracer.elements(value, example.dtype), self.tracer.items
        before = math.prod(shape[: dim or 0])
        for outer in (before,) if dim is None else (before, before * shape[dim] // count):
            grid = elements.reshape(outer, count, -1)
            stamped = (grid[:, :1] & -4) + self._item_numbers()
            if bool(((grid == stamped) | ((grid == stamped & -4) & (grid <= 0))).all()):
                sizes = [-size // count if own == dim else size for own, size in enumerate(shape)]
                result = Result(sizes, outer, str(example.dtype).removeprefix("torch."))
                cells = Cells(stamped.view(shape), example.dtype, self.tracer)
                if is_counted:  # from which the sizes of later tensors follow
                    torch._check(example.shape[0] == self.items * (shape[0] // count))
                return cells, (grid[:, 0] >> 2).flatten().numpy(), result
        raise Unsupported("it mixes the items of a batch, or treats them differently")

    def store(self, node: fx.Node) -> None:
        is_integer = node.meta["val"].dtype in INTEGERS
        operands = [self.results[node][0]]
        step = self.tracer.steps.add(Kind.store, len(self.stores), operands, 0, is_integer)
        self.stores[node] = step

    def needed(self) -> list[Step]:
        return self.tracer.steps.needed_by(self.stores.values())


class Partition:
    def __init__(self, graph: Graph) -> None:
        self.graph = graph
        self.reasons: dict[fx.Node, str] = {}  # why each node that is left in PyTorch is
        self.homes: dict[fx.Node, Region] = {}
        self._regions: list[Region] = []
        self._ready = dict.fromkeys([*graph.inputs, *graph.constants], 0)
        self._squeezed: set[fx.Node] = set()
        for node in graph.nodes:
            if node not in self._ready:
                self._place(node)
        #: Regions and nodes, in the order in which they run.
        self.order = self._needed()

    def _place(self, node: fx.Node) -> None:
        try:
            with torch._C._InferenceMode(True):
                self._lower(node, recipe_for(node, self.graph))
        except Unsupported as reason:
            self.reasons[node] = str(reason)
        except Exception as error:  # PyTorch's own decompositions assume real tensors at times
            self.reasons[node] = f"it could not be lowered ({str(error).splitlines()[:1]})"
        if node in self.reasons:
            self._ready[node] = max((self._ready[own] for own in node.all_input_nodes), default=0)

    def _lower(self, node: fx.Node, recipe: Recipe) -> None:
        example = node.meta.get("val")
        picks = {node: None} if isinstance(example, Tensor) else {u: u.args[1] for u in node.users}
        is_list = isinstance(example, list | tuple)
        ensure(
            isinstance(example, Tensor)
            or (is_list and picks and all(user.target is operator.getitem for user in picks)),
            "it gives no tensor",
        )
        region = self._region_for(recipe, next(iter(picks)).meta["val"])
        values = {own: region.value_of(own) for own in recipe.cells}
        region.tracer.name = self.graph.layer_name(node)
        value = recipe.lower(region.tracer, ChainMap(values, self.graph.constants))
        checked = {
            own: region.checked(value if index is None else value[index], own.meta["val"])
            for own, index in picks.items()
        }
        for own, (cells, codes, result) in checked.items():
            if self._drops_single_item(node, result):
                self._squeezed.add(own)
                result = result._replace(drops_single=True)
            region.values[own], region.results[own] = cells, (codes, result)
        for own in (node, *picks):
            self.homes[own], self._ready[own] = region, region.stage + 1

    def _drops_single_item(self, node: Any, result: Result) -> bool:
        """Whether a `squeeze` has taken the batch's dimension away if it has one item."""
        if -1 not in result.shape or name_of(node) in _RESHAPES:
            return False
        if name_of(node) == "squeeze":
            given = node.args[0].meta["val"]
            dims = torch.tensor(node.args[1] if node.args[1:] else range(given.dim())).flatten()
            if any(not is_fixed(given.shape[dim]) for dim in dims.tolist()):
                return True
        varying = [own for own in node.all_input_nodes if own not in self.graph.constants]
        return bool(varying) and all(own in self._squeezed for own in varying)

    def _region_for(self, recipe: Recipe, example: Tensor) -> Region:
        sizes = [own for own in recipe.cells if not isinstance(own.meta["val"], Tensor)]
        tensors = [own for own in recipe.cells if own not in sizes]
        homes = [self.homes[own].items for own in tensors if own in self.homes]
        shapes = [own.meta["val"].shape for own in tensors] + [example.shape]
        varying = [size for shape in shapes for size in shape if not is_fixed(size)]
        varying.sort(key=lambda size: example_size(size) or math.inf)
        items = next((size for size in homes + varying if not is_fixed(size)), 1)

        def first_stage(node: fx.Node) -> int:
            if isinstance(node.meta.get("val"), torch.SymInt):
                return max(map(first_stage, node.all_input_nodes), default=0)
            home = self.homes.get(node)
            return home.stage if home and is_same_size(home.items, items) else self._ready[node]

        stage = max([0, *map(first_stage, recipe.cells), *(self._ready[x] for x in recipe.ports)])
        for region in self._regions:
            if region.stage == stage and is_same_size(region.items, items):
                return region
        self._regions.append(Region(items, stage, Tracer(1 if is_fixed(items) else 2)))
        return self._regions[-1]

    def _needed(self) -> list[Region | fx.Node]:
        kept: set[fx.Node] = set()

        def need(nodes: list[Any]) -> None:
            while nodes:
                node = nodes.pop()
                if region := self.homes.get(node):
                    if node not in region.stores:
                        region.store(node)
                elif node in self.reasons and node not in kept:
                    kept.add(node)
                    nodes += node.all_input_nodes

        effects = [node for node in self.reasons if node.is_impure() and not node.users]
        need([*effects, *self.graph.outputs[::-1]])
        regions: list[Region] = []
        for region in sorted(self._regions, key=lambda own: -own.stage):
            steps = region.needed()
            ports = ports_of(steps)
            is_alone = not kept and not regions and region.stage == 0
            if ports and (is_alone or any(step.kind in _WORTHWHILE for step in steps)):
                regions.append(region)
                need([port.source for port in ports])
                continue
            for node in [node for node, home in self.homes.items() if home is region]:
                del self.homes[node]
                self.reasons[node] = "it lies between other steps in PyTorch"
            need(list(region.stores))
        nodes = [(self._ready[node], 0, node) for node in self.graph.nodes if node in kept]
        plans = [(region.stage, 1, region) for region in regions]
        entries: list[Any] = [*nodes, *plans]
        return [entry[2] for entry in sorted(entries, key=lambda entry: entry[:2])]
