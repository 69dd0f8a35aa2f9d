"""Calls and exports a model on its example, and leaves the model as it was."""

import copy
import inspect
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode

from fbgemm_gpu.deploy._lowering.export import Graph, export
from fbgemm_gpu.deploy._plan.steps import Unsupported
from fbgemm_gpu.deploy._serving.trees import Tree, torchrec_type, tree_of
from fbgemm_gpu.ops._checks import require

Call = tuple[tuple[Any, ...], dict[str, Any]]


@contextmanager
def in_eval_mode(model: nn.Module) -> Iterator[None]:
    modes = {module: module.training for module in model.modules()}
    try:
        for module in modes:
            module.training = False
        yield
    finally:
        for module, mode in modes.items():
            module.training = mode


@contextmanager
def attributes_kept(model: nn.Module) -> Iterator[None]:
    """Undoes what calls assign, such as the order of features that TorchRec remembers."""
    # This library's modules keep theirs in step with native state, and a lazy one changes class.
    foreign = [own for own in model.modules() if not type(own).__module__.startswith("fbgemm_")]
    saved = [(own, type(own), dict(vars(own)), dict(own._buffers)) for own in foreign]
    try:
        yield
    finally:
        for module, kind, *before in saved:
            if type(module) is kind and isinstance(module._buffers, dict):
                for held, old in zip((vars(module), module._buffers), before, strict=True):
                    held.update(old)
                    for name in held.keys() - old.keys():
                        del held[name]


class WritesUndone(TorchDispatchMode):
    """Gives a model's tensors back the values that a call overwrites."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        held = [value for module in model.modules() for value in vars(module).values()]
        tensors = [*model.parameters(), *model.buffers(), *held]
        self._own = {x.untyped_storage()._cdata for x in tensors if _is_dense(x)}
        self._saved: list[tuple[Tensor, Tensor]] = []

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        for declared, value in zip(func._schema.arguments, args, strict=False):
            if (
                declared.is_write
                and _is_dense(value)
                and value.untyped_storage()._cdata in self._own
            ):
                self._saved.append((value, value.clone()))
        return func(*args, **(kwargs or {}))

    def __exit__(self, *failure: Any) -> None:
        super().__exit__(*failure)
        for tensor, before in reversed(self._saved):
            if not torch.equal(tensor, before):
                tensor.copy_(before)


def _is_dense(value: Any) -> bool:
    return type(value) in (Tensor, nn.Parameter) and value.layout == torch.strided


def _signature_of(model: nn.Module) -> inspect.Signature:
    is_script = isinstance(model, torch.jit.ScriptModule)
    return inspect.signature((lambda *args, **kwargs: None) if is_script else model.forward)


def call_of(model: nn.Module, example: Any) -> Call:
    if isinstance(example, list | dict):
        call: Any = (tuple(example), {}) if isinstance(example, list) else ((), example)
        with suppress(TypeError):
            _signature_of(model).bind(*call[0], **call[1])
            return call
    return (example if type(example) is tuple else (example,)), {}


class Arguments(nn.Module):
    """Lets a model be called with a dict of the arguments that the example has."""

    def __init__(self, model: nn.Module, call: Call) -> None:
        super().__init__()
        parameters = _signature_of(model).parameters.values()
        ordered = [own.name for own in parameters if own.kind <= own.POSITIONAL_OR_KEYWORD]
        ordered += [f"args.{number}" for number in range(len(ordered), len(call[0]))]
        simple = type(None), bool, int, float, str
        self.defaults = {own.name: own.default for own in parameters if type(own.default) in simple}
        given = self.defaults | dict(zip(ordered, call[0], strict=False)) | call[1]
        # Up to the first argument that is not known, they may come by position.
        self.positional = next((i for i, x in enumerate(ordered) if x not in given), len(ordered))
        self.given = {name: given[name] for name in ordered[: self.positional]} | given
        self.model, self._by_position = model, len(call[0])

    def forward(self, given: dict[str, Any]) -> Any:
        pairs = list(given.items())
        args = [value for _, value in pairs[: self._by_position]]
        return self.model(*args, **dict(pairs[self._by_position :]))


def ignores_order(
    arguments: nn.Module, tree: Tree, tensors: Sequence[Tensor], first: int, exact: Sequence[Tensor]
) -> bool:
    """Whether a model gives its results with the features that begin at `first` in another order.

    One that looks at their names, and finds them in the order that it wants, shows no picking.
    """

    def turned(own: Tree, values: Tensor, lengths: Tensor, weights: Any) -> Any:
        features = torchrec_type("KeyedJaggedTensor")(own.data, values, weights, lengths.flatten())
        return features.permute([*range(1, len(own.data)), 0]) if own.first == first else features

    values, lengths = tensors[first : first + 2]
    if (lengths == lengths[0]).all() and (
        values.view(len(lengths), len(values) // len(lengths)).diff(dim=0) == 0
    ).all():
        return False  # the example's features are all alike
    found: list[Tensor] = []
    with suppress(Exception), attributes_kept(arguments), WritesUndone(arguments):
        tree_of(arguments(tree.rebuilt([own.clone() for own in tensors], turned)), "", found)
    return len(found) == len(exact) and all(map(torch.equal, found, exact))


def exported(
    arguments: nn.Module, tree: Tree, tensors: Sequence[Tensor], exact: Sequence[Tensor]
) -> Graph:
    """The exporter takes a size of 0 or 1 for a fixed one, so it is shown larger ones first."""
    jagged = [own for own in tree.walk() if own.kind in ("keyed", "jagged")]
    free = {own.first + part for own in jagged for part in (0, 2)[: 1 + own.is_weighted]}
    keyed = {own.first + 1 for own in jagged if own.kind == "keyed"}
    shapes = [
        [max(len(x), 2), *x.shape[1:]] if i in free else [*x.shape] for i, x in enumerate(tensors)
    ]
    batch_dims = {i: int(i in keyed) for i, shape in enumerate(shapes) if shape and i not in free}
    sizes = [shapes[number][dim] for number, dim in batch_dims.items()]
    scores = len(exact[0]) if exact and exact[0].dim() else 1
    batch = shapes[min(keyed)][1] if keyed else 1 if set(sizes) == {1} else scores
    require(batch > 0, "the example must have at least one item")
    attempts = [(shapes, batch, False)]
    if batch == 1 or any(own.dim() == 1 and len(own) < 2 for own in tensors):
        attempts.insert(0, (shapes, batch, True))
    if set(sizes) == {1}:
        doubled = copy.deepcopy(shapes)
        for number, dim in batch_dims.items():
            doubled[number][dim] = 2
        attempts.insert(0, (doubled, 2, False))
    reasons = []
    for own, items, may_be_one in attempts:
        blanks = [torch.empty(shape, dtype=x.dtype) for shape, x in zip(own, tensors, strict=True)]
        try:
            return export(arguments, tree, blanks, items, may_be_one)
        except Unsupported as reason:
            reasons.append(str(reason))
        except Exception as error:
            reasons.append(f"torch.export refused it: {error!s:.200}".partition("\n")[0])
    raise Unsupported(reasons[0])
