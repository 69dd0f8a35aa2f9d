"""Builds the stages of an optimized model from a partitioned graph."""

from collections.abc import Mapping, Sequence
from functools import cache
from itertools import groupby
from typing import Any

import torch
from torch import Tensor, fx

from fbgemm_gpu.deploy._lowering.export import Graph, is_fixed
from fbgemm_gpu.deploy._lowering.partition import Partition, Region
from fbgemm_gpu.deploy._plan.encode import Choice, Plan
from fbgemm_gpu.deploy._plan.precision import choose, mixed_request
from fbgemm_gpu.deploy._plan.summary import summary
from fbgemm_gpu.deploy._plan.weights import Layer
from fbgemm_gpu.deploy._serving.model import PYTORCH, Stage, Step
from fbgemm_gpu.deploy._serving.pytorch import Operators, is_step
from fbgemm_gpu.deploy._serving.runner import NativeModel, Result, Runner
from fbgemm_gpu.deploy._serving.trees import Tree
from fbgemm_gpu.ops._checks import InputError


class PlannedRegion:
    def __init__(self, region: Region, names: Mapping[fx.Node, str]) -> None:
        self.plan = Plan(region.tracer.steps, list(region.stores.values()))
        self.sources: list[Any] = [port.source for port in self.plan.ports]
        self._names = [names.get(node, node.name) for node in (*self.sources, *region.stores)]
        self._results = [region.results[node][1] for node in region.stores]
        self._ports = [(port.is_integer, port.width, port.extra) for port in self.plan.ports]
        self._widths = [len(store.operands[0]) for store in region.stores.values()]
        self.choice: Choice = {own: own.exact() for own in self.plan.weights}
        self._raised: set[Any] = set()

    def runner(self, description: str = "") -> Runner:
        parts = self.plan.parts(self.choice, self._names, description)
        return Runner(NativeModel(parts), self._ports, self._results)

    def steps(self) -> list[Step]:
        return [Step(*own) for own in summary(self.plan, self.choice, self._raised, self._names)]

    def tune(self, tensors: Sequence[Tensor], precision: Mapping[str, str], limit: float) -> float:
        """Chooses precisions for a request of these tensors, and returns their error."""
        pairs = zip(self._widths, self._results, strict=True)
        results = [Result([-1, width], 1, own.dtype) for width, own in pairs]

        def run(choice: Choice, request: Sequence[Tensor]) -> list[Tensor]:
            model = NativeModel(self.plan.parts(choice, self._names))
            return Runner(model, self._ports, results)(*request)

        items = len(run(self.choice, tensors)[0])

        def mixed(is_new: bool) -> Sequence[Tensor] | None:
            try:
                request = mixed_request(self.plan, tensors, items, is_new)
                return request if request and run(self.choice, request) else None
            except InputError:  # ids that the model computes, which only real ones keep in range
                return None

        fitted_to = mixed(False) or tensors
        request = mixed(True) or fitted_to

        def inputs_of(layer: Layer, choice: Choice) -> Tensor:
            parts, width = self.plan.parts_up_to(layer, choice)
            runner = Runner(NativeModel(parts), self._ports, [Result([-1, width], 1, "float32")])
            return runner(*fitted_to)[0].view(-1, layer.weight.shape[1])

        self.choice, self._raised, error = choose(
            self.plan, lambda choice: run(choice, request), inputs_of, precision, limit
        )
        return error


class Assembly:
    """Numbers the values that pass between stages: the inputs first, then each stage's results."""

    def __init__(self, graph: Graph, signature: Tree, prefix: str) -> None:
        graph.prefix = prefix
        graph.names = {node: prefix + name for node, name in graph.names.items()}
        self._graph, self._partition = graph, Partition(graph)
        self._numbers = {node: number for number, node in enumerate(graph.inputs)}
        keyed = [own for own in signature.walk() if own.kind == "keyed"]
        self._features = {graph.inputs[own.first + 1]: len(own.data) for own in keyed}
        self._constant = cache(self._copied)
        names = dict(zip(graph.outputs, graph.result.names(), strict=True))
        names |= dict(zip(graph.inputs, signature.names(), strict=True))
        self.planned: dict[int, PlannedRegion] = {}  # by the number of its stage
        self.stages: list[Stage] = []
        order = self._partition.order
        planned = {own: PlannedRegion(own, names) for own in order if isinstance(own, Region)}
        self._wanted = {*graph.outputs, *(x for own in planned.values() for x in own.sources)}
        for region, run in groupby(order, lambda own: own if isinstance(own, Region) else None):
            if isinstance(region, Region):
                self.planned[len(self.stages)] = own = planned[region]
                self._append(own.runner(), own.sources, list(region.stores), [])
            else:
                self._append_operators(list(run))
        if constants := [node for node in graph.outputs if node in graph.constants]:
            self._append(Operators([], [], constants, self._constant, {}), [], constants, [])
        self.outputs = [self._numbers[node] for node in graph.outputs]

    def expected(self) -> list[Any]:
        """For each input that is read, its dtype and its shape, with -1 for any size."""
        read = {*self.outputs, *(number for stage in self.stages for number in stage.inputs)}

        def described(node: fx.Node) -> list[Any]:
            example = node.meta["val"]
            sizes = [int(size) if is_fixed(size) else -1 for size in example.shape]
            return [str(example.dtype).removeprefix("torch."), sizes[node in self._features :]]

        return [described(x) if i in read else None for i, x in enumerate(self._graph.inputs)]

    def _copied(self, node: fx.Node) -> Any:
        value = self._graph.constants[node]
        return value.clone() if isinstance(value, Tensor) else value

    def _append(self, function: Any, inputs: Any, outputs: list[fx.Node], steps: Any) -> None:
        self.stages.append(Stage(function, [self._numbers[node] for node in inputs], steps))
        first = max(self._numbers.values()) + 1
        self._numbers |= {node: first + offset for offset, node in enumerate(outputs)}

    def _append_operators(self, nodes: list[Any]) -> None:
        inside, graph = set(nodes), self._graph
        others = {own for own in self._partition.order if isinstance(own, fx.Node)} - inside
        read = dict.fromkeys(own for node in nodes for own in node.all_input_nodes)
        inputs = [own for own in read if own not in inside and own not in graph.constants]
        outputs = [node for node in nodes if node in self._wanted or others & node.users.keys()]
        steps = []
        for node in filter(is_step, nodes):
            held = [graph.constants.get(own) for own in node.all_input_nodes]
            size = sum(own.nbytes for own in held if isinstance(own, torch.Tensor))
            kind = getattr(node.target, "__name__", str(node.target)).partition(".")[0]
            name = graph.layer_name(node) if size else ""
            steps.append(Step(kind, name, PYTORCH, size, self._partition.reasons[node]))
        operators = Operators(nodes, inputs, outputs, self._constant, self._features)
        self._append(operators, inputs, outputs, steps)
