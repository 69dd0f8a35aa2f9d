"""The parts of a model that are left in PyTorch."""

import operator
import time
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, fx, nn

from fbgemm_gpu.deploy._serving.model import PYTORCH, OptimizedModel, Step


def is_step(node: fx.Node) -> bool:
    """Arithmetic on sizes, and picking from a tuple, are not worth a line."""
    is_size = isinstance(node.meta.get("val"), int | torch.SymInt | torch.SymBool)
    return node.op == "call_function" and node.target is not operator.getitem and not is_size


class Operators:
    """Some nodes of an exported graph, with copies of their constants."""

    def __init__(
        self,
        nodes: Sequence[fx.Node],
        inputs: Sequence[fx.Node],
        outputs: Sequence[fx.Node],
        constant: Callable[[fx.Node], Any],
        features: dict[fx.Node, int],
    ) -> None:
        """features: for the lengths of each KeyedJaggedTensor, which come flat, their number."""
        graph, held = fx.Graph(), {}
        made = {node: graph.placeholder(node.name) for node in inputs}
        for node in (own for own in inputs if own in features):
            made[node] = graph.call_method("unflatten", (made[node], 0, (features[node], -1)))

        def copy_of(node: fx.Node) -> Any:
            if node not in made and isinstance(value := constant(node), int):
                return value
            if node not in made:
                held[node.name], made[node] = value, graph.get_attr(node.name)
            return made[node]

        self._timed: dict[str, int] = {}
        for node in nodes:
            made[node] = graph.node_copy(node, copy_of)
            if is_step(node):
                self._timed[made[node].name] = len(self._timed)
            made[node].meta = {}
        # A caller may write to what it is given.
        results = [made.get(x) or graph.call_method("clone", (copy_of(x),)) for x in outputs]
        graph.output(results)
        self._module = fx.GraphModule(held, graph)

    def __call__(self, *values: Any, seconds: Tensor | None = None) -> list[Any]:
        with torch.no_grad():
            if seconds is None:
                return self._module.forward(*values)
            interpreter: Any = fx.Interpreter(self._module)
            run_node = interpreter.run_node

            def timed(node: fx.Node) -> Any:
                start, value = time.perf_counter(), run_node(node)
                if node.name in self._timed:
                    seconds[self._timed[node.name]] += time.perf_counter() - start
                return value

            interpreter.run_node = timed
            return interpreter.run(*values)


class EagerModel(OptimizedModel):
    """A copy of a model that could not be exported whole, whose parts may be optimized."""

    def __init__(self, model: nn.Module, reason: str, parts: dict[str, OptimizedModel]) -> None:
        self._model, self._parts, self.error = model, list(parts.values()), 0.0
        size = sum(own.nbytes for own in model.parameters())
        self._step = Step("forward", type(model).__name__, PYTORCH, size, reason)
        for path, part in parts.items():
            module = model.get_submodule(path)
            module.forward = _trying_first(part, module.forward)

    @property
    def steps(self) -> list[Step]:
        return [self._step, *(step for part in self._parts for step in part.steps)]

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        with torch.no_grad():
            return self._model(*args, **kwargs)

    def apply_delta(self, module: str, delta: bytes) -> None:
        self._require_native(f"{module} cannot take a delta", lambda _: True)

    def _step_seconds(self, calls: int, args: Any, kwargs: Any) -> list[tuple[Step, float]]:
        start = time.perf_counter()
        for _ in range(calls):
            self(*args, **kwargs)
        return [(self._step, (time.perf_counter() - start) / calls)]


def _trying_first(part: OptimizedModel, original: Callable[..., Any]) -> Callable[..., Any]:
    def forward(*args: Any, **kwargs: Any) -> Any:
        try:
            return part(*args, **kwargs)
        except (RuntimeError, TypeError):  # code that was not traced may call it in any way
            return original(*args, **kwargs)

    return forward
