from collections.abc import Mapping
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor, fx, nn
from torch.export import ExportedProgram

from fbgemm_gpu._core.errors import UsageError, ensure
from fbgemm_gpu.deploy import _tables
from fbgemm_gpu.ops.sparse_nodes import NAMESPACE, POOLED, TABLES, Call, dims_of

_ROOT = "tables"  # where a module goes that was the whole model


def _run_module(module: nn.Module, dims: list[int], *arguments: Any) -> list[Tensor]:
    call = Call(*arguments)
    if call.kind == TABLES:
        outputs = _tables.run(module, list(dims), call)
    else:
        from fbgemm_gpu.deploy import _collections

        outputs = _collections.run(module, list(dims), call)
    if call.kind in (TABLES, POOLED) and list(outputs[0].shape) != list(call.shape):
        found, needed = list(outputs[0].shape), list(call.shape)
        raise UsageError(f"{call.module} gives shape {found}, but the program needs {needed}")
    return outputs


def _module_at(path: str, modules: nn.Module | Mapping[str, nn.Module]) -> nn.Module:
    try:
        return modules.get_submodule(path) if isinstance(modules, nn.Module) else modules[path]
    except (AttributeError, KeyError):
        raise UsageError(f"the program needs a module at {path!r}, but modules has none") from None


def _fill_meta_tensor(restored: nn.Module, name: str, model: Any) -> None:
    own = attrgetter(name)(restored)
    if not (isinstance(own, Tensor) and own.is_meta):
        return
    try:
        given = attrgetter(name)(model)
    except AttributeError:
        raise UsageError(
            f"{name} was exported on the meta device: modules must be a model that has it"
        ) from None
    ensure(
        (given.shape, given.dtype) == (own.shape, own.dtype),
        f"{name} is {given.dtype} {list(given.shape)}, but the program needs "
        f"{own.dtype} {list(own.shape)}",
    )
    owner, _, attribute = name.rpartition(".")
    setattr(restored.get_submodule(owner), attribute, given)


def restore_sparse_modules(
    program: ExportedProgram,
    modules: nn.Module | Mapping[str, nn.Module],
    device: torch.device | str = "cpu",
) -> fx.GraphModule:
    """The program as a module that calls real embedding modules where it had their nodes.

    Each is a submodule under its old path, so it can be sharded, quantized or loaded afterwards.
    Any module with the same features and dimensions will do: a trained, quantized or sharded one.
    `train()` and `eval()` reach only those: the rest stays in the mode in which it was exported.

    Args:
        program: exported from the result of `replace_sparse_modules`.
        modules: by path, or a model that holds them at their paths. A model also supplies the
            other tensors that were exported on the meta device.
        device: where the program now computes what it was exported to compute on the meta device.
    """
    restored: Any = program.module()
    for name in ("train", "eval"):  # PyTorch refuses both, but the embedding modules need them
        vars(restored).pop(name, None)

    def moved(argument: Any) -> Any:
        is_meta = isinstance(argument, torch.device) and argument.type == "meta"
        return torch.device(device) if is_meta else argument

    # Blocks such as `torch.no_grad()` are graphs of their own, which see only their arguments.
    for owner in [part for part in restored.modules() if isinstance(part, fx.GraphModule)]:
        for node in list(owner.graph.nodes):
            node.args, node.kwargs = fx.node.map_aggregate((node.args, node.kwargs), moved)
            if node.op == "get_attr" and owner is restored:
                _fill_meta_tensor(restored, node.target, modules)
            elif getattr(node.target, "namespace", None) == NAMESPACE:
                path, dims = node.args[0], dims_of(node.target._opname)
                module = _module_at(path, modules)
                own = getattr(module, "_feature_dims", dims)
                ensure(own == dims, f"{path} has dimensions {own}, but the program needs {dims}")
                path = path or _ROOT
                restored.add_submodule(path, module)
                owner.add_submodule(path, module)
                with owner.graph.inserting_before(node):
                    node.args = (owner.graph.get_attr(path), dims, path, *node.args[1:])
                node.target = _run_module
        owner.recompile()
    return restored
