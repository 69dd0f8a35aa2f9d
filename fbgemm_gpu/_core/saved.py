"""A trainable module's whole step as one operator, with its backward pass.

Exported, scripted and traced programs hold these, so that they go on training without the module.
"""

from functools import partial
from typing import Any

import torch
from torch import Tensor

from fbgemm_gpu._core.optimizer import RowOptimizer
from fbgemm_gpu._core.rows import InPlace
from fbgemm_gpu._core.step import Step, dense_gradient, sparse_gradient
from fbgemm_gpu.ops._registry import script_helper
from fbgemm_gpu.ops.tbe._optimizers import STATE_NAMES
from fbgemm_gpu.ops.tbe.blocks import nested_sizes

# What follows the weights in both operators.
_CALL = (
    "Tensor layout, int[] dims, int pooling_mode, int bounds_check_mode, Tensor(b!) warning, "
    "int output_dtype, Tensor indices, Tensor offsets, Tensor? per_sample_weights, "
    "Tensor? feature_requires_grad, SymInt[]? batch_sizes"
)
_CALL_ARGUMENTS = 12


def is_exporting() -> bool:
    """Older compilers take PyTorch's own function to be true whenever they trace."""
    return torch.compiler.is_exporting() and getattr(torch.compiler, "_is_exporting_flag", True)


def is_being_saved(*arguments: object) -> bool:
    """Whether the call is recorded for a program that must run without its module's Python."""
    for argument in arguments:
        if isinstance(argument, torch.fx.Proxy):
            return True
    return is_exporting() or torch.jit.is_tracing()


def _run(call: tuple[Any, ...], trigger: Tensor, states: dict[str, Any], learner: Any) -> Tensor:
    weights, layout, dims, pooling, bounds, warning, output_dtype = call[:7]
    indices, offsets, factors, wanted, sizes = call[7:]
    source = InPlace({"weights": weights, **states}, layout)
    tensors = {"trigger": trigger, "warning": warning}
    step = Step(dims, pooling, bounds, output_dtype, tensors, source, learner)
    return step(indices, offsets, factors, wanted, sizes and nested_sizes(sizes, len(dims)))


@script_helper(
    f"_tbe_differentiable_lookup(Tensor weights, {_CALL}, Tensor? gradient_layout) -> Tensor"
)
def differentiable_lookup(*arguments: Any) -> Tensor:
    """The weights get a dense gradient, or without `gradient_layout` a sparse one."""
    layout = arguments[-1]
    sums = sparse_gradient if layout is None else partial(dense_gradient, layout)
    return _run(arguments[:-1], arguments[0], {}, sums)


@script_helper(
    f"_tbe_fused_lookup(Tensor(a!) weights, {_CALL}, Tensor trigger, Tensor settings, "
    "Tensor learning_rate, Tensor(c!) rounding, Tensor(d!)? steps, Tensor(e!)? max_counter, "
    "Tensor(f!)? momentum1, Tensor(g!)? momentum2, Tensor(h!)? prev_iter, Tensor(i!)? row_counter, "
    "Tensor(j!)? averages, Tensor? schedule, int max_counter_period, float? max_gradient, "
    "bool decays_globally, str refusal, Tensor(k!)? skipped=None, Tensor? frozen=None) -> Tensor"
)
def fused_lookup(*arguments: Any) -> Tensor:
    """One step of the fused module. All of the writes happen in the backward pass."""
    call = arguments[:_CALL_ARGUMENTS]
    others: Any = (*arguments[_CALL_ARGUMENTS:], None, None)  # the dispatcher drops defaults
    trigger, settings, rate, rounding, steps, max_counter, *states = others[:11]
    schedule, period, max_gradient, decays_globally, refusal, skipped, frozen = others[11:18]
    if skipped is None:
        skipped = trigger.new_zeros(1, dtype=torch.int64)
    optimizer = RowOptimizer(
        *(settings, rate, rounding),
        {"steps": steps, "skipped": skipped, "max_counter": max_counter},
        *(frozen, max_gradient, decays_globally, schedule, period),
        refusal and f"a saved program cannot train tables with {refusal}",
    )
    named = dict(zip((*STATE_NAMES, "averages"), states, strict=True))
    return _run(call, trigger, named, optimizer)
