"""Tables that are ordinary parameters: their step, their sparse gradient, and who takes it."""

from collections.abc import Callable
from functools import lru_cache, partial
from typing import Any, Protocol, TypeVar

import torch
from torch import Tensor, nn

from fbgemm_gpu._core import passes, scaling
from fbgemm_gpu._core.derivatives import is_transformed
from fbgemm_gpu._core.rows import Batch, InPlace, Rows
from fbgemm_gpu._core.saved import is_being_saved
from fbgemm_gpu._core.step import Step, sparse_gradient
from fbgemm_gpu._core.tables import Tables, state_of
from fbgemm_gpu._script_classes import eager_call
from fbgemm_gpu._storage.stacking import Stacking
from fbgemm_gpu._weak import WeakValues
from fbgemm_gpu.kernels._memory import once_per_stream
from fbgemm_gpu.ops._atomic import outside_inference_mode
from fbgemm_gpu.ops._checks import FLOAT_DTYPES
from fbgemm_gpu.ops.tbe._bounds import FATAL
from fbgemm_gpu.ops.tbe._layout import FORMATS, features_of
from fbgemm_gpu.ops.tbe._plan import UNPOOLED

Result = TypeVar("Result")
Lookup = tuple[Tensor, Rows, Batch]  # with its output's gradient first
Mask = Callable[[Batch, Tensor], tuple[Batch, Tensor]]


class Learner(Protocol):
    def _update_in_backward(self, weight: Tensor, lookups: list[Lookup]) -> None: ...


modules: WeakValues[Any] = WeakValues()
# By the id of a weight, which its optimizer keeps alive.
learners: "WeakValues[Learner]" = WeakValues()
followers: WeakValues[Any] = WeakValues()  # each stream of deltas has one


def change_rows(weight: Tensor, change: Callable[[], object], rows: Callable[[], Tensor]) -> None:
    """Makes a change outside an optimizer's step, and tells the followers which rows it touched."""
    before = state_of(weight) if followers else None
    change()
    for follower in followers if before else ():
        follower.moved(weight, before, rows)


def table_ids() -> set[int]:
    """Those of all weights that get a sparse gradient."""
    return {id(module._parameters.get("weight")) for module in modules if module.sparse}


def has_kernels(weight: Tensor) -> bool:
    is_here = weight.is_cpu or weight.is_cuda
    return (
        is_here and weight.dtype in FLOAT_DTYPES and weight.is_contiguous() and weight.numel() > 0
    )


def summed(gradient: Tensor) -> Tensor:
    """As a sparse tensor that has each row once."""
    if not gradient.is_sparse:
        return gradient.to_sparse(1)
    if gradient.is_cpu and not gradient.is_coalesced() and gradient.sparse_dim() == 1:
        # Autograd forgets that a gradient is coalesced when it stores it.
        rows = gradient._indices().numpy()[0]
        if (rows[1:] > rows[:-1]).all():
            return gradient._coalesced_(True)
    return gradient.coalesce()


def _keep_summed(weight: Tensor) -> None:
    """Other uses of a table may add any kind of gradient."""
    gradient = weight.grad
    if gradient is not None and (gradient.is_cpu or gradient.is_cuda):
        weight.grad = summed(gradient)


_hook = eager_call("keep_summed") or _keep_summed


def watch(weight: Tensor | None) -> None:
    """Has a table's `grad` be sparse and summed. No copy of a parameter keeps its hooks."""
    if type(weight) is nn.Parameter and weight.requires_grad:
        hooks = weight._post_accumulate_grad_hooks
        if not hooks or _hook not in hooks.values():
            weight.register_post_accumulate_grad_hook(_hook)


def _graph_breaks() -> tuple[bool, bool]:
    """Whether the compiler allows one, and whether its graph would be this table alone."""
    from torch._dynamo.symbolic_convert import InstructionTranslator
    from torch._dynamo.utils import _get_error_on_graph_break

    root = InstructionTranslator.current_tx()
    is_allowed = not (root.one_graph or _get_error_on_graph_break())
    return is_allowed, root.f_globals.get("__package__") == __package__


# What `torch.compiler.assume_constant_result` does, without the second that its import takes.
_graph_breaks._dynamo_marked_constant = True  # type: ignore[attr-defined]


@torch._disable_dynamo
def outside_graph(call: Callable[..., Result], *arguments: Any) -> Result:
    return call(*arguments)


def leaves_graph(module: Any) -> bool:
    """Inductor cannot add a sparse gradient to another, so a table that trains stays outside."""
    if not torch.compiler.is_dynamo_compiling() or is_being_saved():
        return False
    is_allowed, is_alone = _graph_breaks()
    if is_allowed and is_alone:  # a look at the weight would compile it again for every table
        return True
    return is_allowed and module.sparse and module.weight.requires_grad and torch.is_grad_enabled()


def is_eager(module: Any, weight: Tensor, indices: Tensor) -> bool:
    """If not, PyTorch's own operator runs, which tracers, transforms and subclasses all know."""
    if torch.compiler.is_compiling() or type(indices) is not Tensor or indices.is_nested:
        return False
    if type(weight) not in (nn.Parameter, Tensor) or torch.jit.is_tracing() or is_transformed():
        return False
    if weight.requires_grad and torch.is_grad_enabled():
        if not (module.sparse and weight.is_leaf):
            return False
        watch(weight)
    return weight.is_cpu or weight.is_cuda


@lru_cache(maxsize=4096)
def layout_of(
    rows: tuple[int, ...], dim: int, tables: tuple[int, ...], dtype: torch.dtype
) -> Tensor:
    with outside_inference_mode():
        return Tables(list(rows), [dim] * len(rows), list(tables)).layout(dtype)


@once_per_stream
def _even_offsets(device: torch.device, bags: int, length: int) -> Tensor:
    with outside_inference_mode():
        return torch.arange(bags + 1, device=device) * length


def even_offsets(bags: int, length: int, device: torch.device) -> Tensor:
    return _even_offsets(device, bags, length)


_native_lookup = eager_call("look_up")
_flat_lookup: Any = eager_call("look_up_flat")
_all_offsets: Any = eager_call("all_offsets")


def look_up_natively(
    weight: Tensor, indices: Tensor, starts: Tensor | None, pooling: int
) -> Tensor | None:
    """The step of one table, where it needs no Python. `starts` lacks the last offset."""
    is_on_cpu = weight.is_cpu and indices.is_cpu and (starts is None or starts.is_cpu)
    if _native_lookup is None or not is_on_cpu:
        return None
    rows, dim = weight.shape
    layout = layout_of((rows,), dim, (0,), weight.dtype)
    if id(weight) not in learners:
        return _native_lookup(weight, layout, indices, starts, pooling)
    batch = Batch(indices.flatten(), _all_offsets(indices, starts, pooling), None, pooling, FATAL)
    found = _flat_lookup(weight, layout, batch.indices, batch.offsets, pooling)
    if (node := found.grad_fn) is not None:
        own = passes.enclosing(), node.next_functions[0][0], Rows(weight, layout), batch
        node.register_prehook(partial(_take_gradient, *own))
    return found.view(*indices.shape, dim) if pooling == UNPOOLED else found


def step_of(
    weight: Tensor, layout: Tensor, pooling: int, bounds: int = FATAL, mask: Mask | None = None
) -> Step:
    """Made for each call, since PyTorch has many ways to give a module another weight."""
    tensors = {"trigger": weight, "weights": weight, "warning": even_offsets(0, 0, weight.device)}
    dims, source = [weight.shape[1]] * layout.shape[0], InPlace(tensors, layout)
    modes = pooling, bounds, int(FORMATS[weight.dtype])
    learner = partial(_gradient, passes.enclosing())
    return Step(dims, *modes, tensors, source, learner, mask=mask)


def _rows_in(lookups: list[Lookup]) -> Tensor:
    found = []
    for _, rows, batch in lookups:
        features = features_of(rows.layout)
        spans = [own.offset // own.stride for own in features], [own.rows for own in features]
        ids = Stacking(*spans, -1, False).ids_of(*batch[:2], None, batch.bounds)[0]
        found.append(ids[ids >= 0])
    return torch.cat(found)


def _is_accumulated(accumulator: Any) -> bool:
    """False under `torch.autograd.grad`, and where `backward` is told of other inputs."""
    try:
        return torch._C._will_engine_execute_node(accumulator)
    except RuntimeError:  # its answer for a leaf whose gradient is handed back
        return False


def _update(weight: Tensor, lookups: list[Lookup]) -> None:
    update = partial(learners[id(weight)]._update_in_backward, weight, lookups)
    change_rows(weight, update, partial(_rows_in, lookups))


def _is_taken(task: int, accumulator: Any, lookup: Lookup) -> bool:
    """Keeps the lookup for an optimizer that updates its table in this backward pass."""
    weight = lookup[1].weights
    if id(weight) not in learners or scaling.current() is not None:
        return False
    if not _is_accumulated(accumulator or torch.autograd.graph.get_gradient_edge(weight).node):
        return False
    passes.gather(task, id(weight), partial(_update, weight), lookup)
    return True


def _take_gradient(
    task: int, accumulator: Any, rows: Rows, batch: Batch, gradients: tuple[Tensor | None]
) -> tuple[None] | None:
    if (gradient := gradients[0]) is None or torch.is_grad_enabled():
        return None
    return (None,) if _is_taken(task, accumulator, (gradient, rows, batch)) else None


def _gradient(task: int, gradient: Tensor, rows: Rows, batch: Batch) -> Tensor | None:
    lookup = gradient, rows, batch
    return None if _is_taken(task, None, lookup) else sparse_gradient(*lookup)
