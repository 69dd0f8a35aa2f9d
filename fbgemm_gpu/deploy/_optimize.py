"""`optimize`: exports a model, plans it, checks the plan against the model, and quantizes it."""

import copy
import inspect
import math
import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from fbgemm_gpu import _native
from fbgemm_gpu.deploy._lowering.assembly import Assembly
from fbgemm_gpu.deploy._lowering.cells import ensure
from fbgemm_gpu.deploy._lowering.export import Graph, export
from fbgemm_gpu.deploy._plan.precision import error_of
from fbgemm_gpu.deploy._plan.steps import Unsupported
from fbgemm_gpu.deploy._plan.weights import PRECISIONS
from fbgemm_gpu.deploy._serving.model import OptimizedModel, description_of
from fbgemm_gpu.deploy._serving.pytorch import EagerModel
from fbgemm_gpu.deploy._serving.signature import Signature
from fbgemm_gpu.deploy._serving.trees import Tree, tree_of
from fbgemm_gpu.ops._checks import require

_Call = tuple[tuple[Any, ...], dict[str, Any]]


@dataclass(frozen=True)
class _Settings:
    precision: Mapping[str, str]
    tolerance: float
    prefix: str = ""  # the path of the module that is being optimized, and a dot


def optimize(
    model: nn.Module,
    example_inputs: Any,
    *,
    precision: str | Mapping[str, str] | None = None,
    tolerance: float = 0.09,
) -> OptimizedModel:
    """A fast, quantized copy of `model` in eval mode, for the CPU. `model` is left as it is.

    The copy is called as the model is, at any batch size. Its other sizes are the example's. Work
    that has no native kernel runs in PyTorch.

    Args:
        example_inputs: a real request: a tuple of arguments, a dict of them by name, or the only
            one. Tensors and TorchRec's jagged types may lie in lists, dicts and dataclasses.
        precision: "int4", "int8", "bf16_dynamic", "bf16", "fp16" or "fp32", for the whole model or
            by the names of modules. A layer that it leaves open is int8, unless it is too small to
            gain from that, or would spoil the scores.
        tolerance: how far those open layers may move the scores, as a share of their spread.

    >>> model = nn.Sequential(nn.EmbeddingBag(100, 32), nn.Linear(32, 64), nn.ReLU())
    >>> served = optimize(model, torch.randint(100, (64, 3)))
    >>> served(torch.tensor([[1, 2, 3]])).shape
    torch.Size([1, 64])
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be a torch.nn.Module, not {type(model).__name__}")
    asked = {"": precision} if isinstance(precision, str) else dict(precision or {})
    for value in asked.values():
        require(value in PRECISIONS, f"precision must be one of {PRECISIONS}, not {value!r}")
    require(tolerance >= 0, f"tolerance must be 0 or more, not {tolerance}")
    named = [*model.named_parameters(), *model.named_buffers()]
    for name, tensor in named:
        require(tensor.is_cpu or not tensor.numel(), f"{name} is on {tensor.device}, not the CPU")
    known = {name for name, _ in (*named, *model.named_modules(remove_duplicate=False))}
    for key in asked:
        is_known = key in known or (key[-1:].isdigit() and key.rpartition(".")[0] in known)
        require(is_known, f"precision names {key!r}, but the model has no such module or weight")
    asked = {key.removesuffix(".weight"): value for key, value in asked.items()}
    with _in_eval_mode(model), torch.inference_mode(False), torch.no_grad():
        return _optimized(model, _call_of(model, example_inputs), _Settings(asked, tolerance))


@contextmanager
def _in_eval_mode(model: nn.Module) -> Iterator[None]:
    modes = {module: module.training for module in model.modules()}
    try:
        for module in modes:
            module.training = False
        yield
    finally:
        for module, mode in modes.items():
            module.training = mode


def _call_of(model: nn.Module, example: Any) -> _Call:
    if isinstance(example, list | dict):
        call: Any = (tuple(example), {}) if isinstance(example, list) else ((), example)
        with suppress(TypeError):
            inspect.signature(model.forward).bind(*call[0], **call[1])
            return call
    return (example if type(example) is tuple else (example,)), {}


def _optimized(model: nn.Module, call: _Call, settings: _Settings) -> OptimizedModel:
    try:
        ensure(_native.IS_LOADED, "the native library is not loaded")
        return _planned(model, call, settings)
    except Unsupported as reason:
        return _in_parts(model, call, settings, str(reason))


class _Arguments(nn.Module):
    """Lets a model be called with a dict of the arguments that the example has."""

    def __init__(self, model: nn.Module, call: _Call) -> None:
        super().__init__()
        parameters = inspect.signature(model.forward).parameters.values()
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


def _planned(model: nn.Module, call: _Call, settings: _Settings) -> OptimizedModel:
    arguments, tensors, exact = _Arguments(model, call), list[Tensor](), list[Tensor]()
    tree = tree_of(arguments.given, "", tensors)
    ensure(tensors, "it takes no tensor")
    # On copies, as a model may write to its inputs.
    tree_of(arguments(tree.rebuilt([own.clone() for own in tensors])), "output", exact)
    graph = _exported(arguments, tree, tensors, exact)
    assembly = Assembly(graph, tree, settings.prefix)
    ordered, defaults = sorted(graph.positional), arguments.defaults
    signature = Signature(tree, arguments.positional, assembly.expected(), ordered, defaults)

    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # the model has just warned of the same ids
        values = signature.tensors(*call)
        for function, inputs, _ in assembly.stages:
            values += function(*[values[number] for number in inputs])
        _require_faithful([values[number] for number in assembly.outputs], exact, graph)
        errors = []
        for number, own in assembly.planned.items():
            request = [values[index] for index in assembly.stages[number].inputs]
            # What follows a plan may magnify its error.
            share = (0.5 if assembly.stages[number + 1 :] else 1) / len(assembly.planned) ** 0.5
            errors.append(own.tune(request, settings.precision, settings.tolerance * share))
            stage = assembly.stages[number]
            assembly.stages[number] = stage._replace(function=own.runner(), steps=own.steps())
    stages = assembly.stages
    served = OptimizedModel(signature, stages, assembly.outputs, graph.result, math.hypot(*errors))
    if len(stages) == len(assembly.planned) == 1:
        stages[0] = stages[0]._replace(function=assembly.planned[0].runner(description_of(served)))
    return served


def _exported(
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


def _require_faithful(found: Sequence[Tensor], exact: Sequence[Tensor], graph: Graph) -> None:
    """Unquantized, the plans must give what the model gave."""
    dtypes = {getattr(node.meta.get("val"), "dtype", None) for node in graph.nodes}
    limit = 0.1 if dtypes & {torch.float16, torch.bfloat16} else 0.01
    for ours, theirs in zip(found, exact, strict=True):
        ensure(ours.shape == theirs.shape, "its exported graph gives other shapes")
        error = error_of([ours.reshape(1, -1)], [theirs.reshape(1, -1)])
        ensure(error <= limit, "its exported graph gives other scores, or it is random")


def _in_parts(model: nn.Module, call: _Call, settings: _Settings, reason: str) -> OptimizedModel:
    """Keeps the model's own `forward`, and optimizes the modules that it calls."""
    copied = copy.deepcopy(model)
    calls: dict[str, _Call] = {}
    running: list[str] = []

    def enter(path: str, args: Any, kwargs: Any) -> None:
        if not running:
            calls.setdefault(path, (args, kwargs))
        running.append(path)

    hooks = []
    for path, module in list(copied.named_modules())[1:] if _native.IS_LOADED else []:
        before = module.register_forward_pre_hook
        hooks.append(before(lambda _, *given, path=path: enter(path, *given), with_kwargs=True))
        hooks.append(module.register_forward_hook(lambda *_: running.pop() and None))
    copied(*call[0], **call[1])
    for hook in hooks:
        hook.remove()
    parts, limit = {}, settings.tolerance / 2 / max(len(calls), 1) ** 0.5
    for path, own in calls.items():
        module = copied.get_submodule(path)
        if module.state_dict() and not (module._forward_hooks or module._forward_pre_hooks):
            inner = _Settings(settings.precision, limit, f"{settings.prefix}{path}.")
            parts[path] = _optimized(module, own, inner)
    served = EagerModel(copied, reason, parts)
    served.error = math.hypot(*(part.error for part in parts.values()))
    return served
