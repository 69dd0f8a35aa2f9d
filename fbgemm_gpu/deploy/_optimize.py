"""`optimize`: exports a model, plans it, checks the plan against the model, and quantizes it."""

import copy
import math
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from fbgemm_gpu import _native
from fbgemm_gpu.deploy._lowering.assembly import Assembly
from fbgemm_gpu.deploy._lowering.cells import ensure
from fbgemm_gpu.deploy._lowering.example import (
    Arguments,
    Call,
    WritesUndone,
    attributes_kept,
    call_of,
    exported,
    ignores_order,
    in_eval_mode,
)
from fbgemm_gpu.deploy._lowering.export import Graph
from fbgemm_gpu.deploy._plan.precision import error_of
from fbgemm_gpu.deploy._plan.steps import Unsupported
from fbgemm_gpu.deploy._plan.weights import PRECISIONS
from fbgemm_gpu.deploy._serving.model import OptimizedModel, description_of
from fbgemm_gpu.deploy._serving.pytorch import EagerModel
from fbgemm_gpu.deploy._serving.signature import Signature
from fbgemm_gpu.deploy._serving.trees import tree_of
from fbgemm_gpu.ops._atomic import outside_inference_mode
from fbgemm_gpu.ops._checks import InputError, require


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
    with in_eval_mode(model), outside_inference_mode(), torch.no_grad():
        return _optimized(model, call_of(model, example_inputs), _Settings(asked, tolerance))


def _optimized(model: nn.Module, call: Call, settings: _Settings) -> OptimizedModel:
    try:
        ensure(_native.IS_LOADED, "the native library is not loaded")
        return _planned(model, call, settings)
    except Unsupported as reason:
        return _in_parts(model, call, settings, str(reason))


def _planned(model: nn.Module, call: Call, settings: _Settings) -> OptimizedModel:
    arguments, tensors, exact = Arguments(model, call), list[Tensor](), list[Tensor]()
    tree = tree_of(arguments.given, "", tensors)
    ensure(tensors, "it takes no tensor")
    with attributes_kept(model):
        # On copies, as a model may write to its inputs.
        with WritesUndone(model):
            tree_of(arguments(tree.rebuilt([own.clone() for own in tensors])), "output", exact)
        graph = exported(arguments, tree, tensors, exact)
    assembly = Assembly(graph, tree, settings.prefix)
    ordered = [x for x in graph.positional if not ignores_order(arguments, tree, tensors, x, exact)]
    signature = Signature(
        tree, arguments.positional, assembly.expected(), ordered, arguments.defaults
    )

    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # the model has just warned of the same ids
        values = signature.tensors(*call)
        try:
            for function, inputs, _ in assembly.stages:
                values += function(*[values[number] for number in inputs])
        except RuntimeError as error:
            raise Unsupported(f"its plan refuses the example: {error}") from error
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


def _require_faithful(found: Sequence[Tensor], exact: Sequence[Tensor], graph: Graph) -> None:
    """Unquantized, the plans must give what the model gave."""
    dtypes = {getattr(node.meta.get("val"), "dtype", None) for node in graph.nodes}
    limit = 0.1 if dtypes & {torch.float16, torch.bfloat16} else 0.01
    for ours, theirs in zip(found, exact, strict=True):
        ensure(ours.shape == theirs.shape, "its exported graph gives other shapes")
        error = error_of([ours.reshape(1, -1)], [theirs.reshape(1, -1)])
        ensure(error <= limit, "its exported graph gives other scores, or it is random")


def _in_parts(model: nn.Module, call: Call, settings: _Settings, reason: str) -> OptimizedModel:
    """Keeps the model's own `forward`, and optimizes the modules that it calls."""
    try:
        copied = copy.deepcopy(model)
    except Exception as error:
        raise InputError(
            f"{type(model).__name__} can be neither planned ({reason}) nor copied ({error}). For a "
            "sharded model, load its state_dict into an unsharded one, and optimize that"
        ) from error
    calls: dict[str, Call] = {}
    running: list[str] = []

    def enter(path: str, args: Any, kwargs: Any) -> None:
        if not running:
            calls.setdefault(path, (args, kwargs))
        running.append(path)

    hooks = []
    for path, module in list(copied.named_modules())[1:] if _native.IS_LOADED else []:
        if isinstance(module, torch.jit.ScriptModule):  # which takes no hooks
            continue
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
