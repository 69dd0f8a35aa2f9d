"""Lets a compiled graph run a step's eager forward and backward pass, each as one operator.

That is for steps with state in Python, such as a cache or accumulated gradients. The operators
write to a token, so a compiler neither drops, repeats nor reorders them. They name their step by a
number of this process, and so are never saved.
"""

from itertools import count
from typing import Any

import torch
from torch import Tensor

from fbgemm_gpu._core import scaling
from fbgemm_gpu._core.rows import Tensors
from fbgemm_gpu._core.step import Step
from fbgemm_gpu._weak import WeakValues, when_collected
from fbgemm_gpu.ops._atomic import outside_inference_mode
from fbgemm_gpu.ops._checks import output_dtype_of
from fbgemm_gpu.ops._registry import script_helper
from fbgemm_gpu.ops.tbe._plan import UNPOOLED
from fbgemm_gpu.ops.tbe.blocks import BatchSizes, check_ranks, flat_sizes, nested_sizes, packed_size

ops = torch.ops.fbgemm
_WRITES_TO_LEAVES = torch.__version__ >= "2.13"  # in a compiled backward pass
_numbers = count()
_steps: WeakValues[Step] = WeakValues()
# By ticket: where a forward pass's autograd graph ends, and the sample weights that it reaches.
_graphs: dict[int, tuple[Any, Tensor | None]] = {}


def _forward_shapes(token: Tensor, indices: Tensor, *others: Any) -> tuple[Tensor, Tensor]:
    shape, output_dtype = others[8:10]
    return indices.new_empty(shape, dtype=output_dtype_of(output_dtype)), torch.empty_like(token)


@script_helper(
    "_tbe_opaque_forward(Tensor(a!) token, Tensor indices, Tensor offsets, "
    "Tensor? per_sample_weights, Tensor? feature_requires_grad, SymInt[]? batch_sizes, "
    "Tensor(b!)? output, Tensor? starts, bool records, bool weighs, SymInt[] shape, "
    "int output_dtype, bool is_training=True) -> (Tensor, Tensor)",
    _forward_shapes,
)
def _forward(
    token: Tensor,
    indices: Tensor,
    offsets: Tensor,
    factors: Tensor | None,
    wanted: Tensor | None,
    sizes: list[int] | None,
    output: Tensor | None,
    starts: Tensor | None,
    records: bool,
    weighs: bool,
    shape: list[int],
    output_dtype: int,
    is_training: bool = True,
) -> tuple[Tensor, Tensor]:
    """Returns the output, unless it is given, and a ticket for the backward pass."""
    step = _steps[int(token)]
    # The compiler reuses the memory of inputs, but the autograd graph keeps them.
    indices, offsets, factors, wanted = (  # type: ignore[assignment]
        None if x is None else x.detach().clone() for x in (indices, offsets, factors, wanted)
    )
    with torch.set_grad_enabled(records):
        found = step(
            *(
                indices,
                offsets,
                None if factors is None else factors.requires_grad_(weighs),
                wanted,
            ),
            None if sizes is None else nested_sizes(sizes, len(step.dims)),
            *(None if output is None else output.detach(), starts, is_training),
        )
    ticket = token.new_tensor([number := next(_numbers)])
    if found.grad_fn is not None:
        _graphs[number] = torch.autograd.graph.get_gradient_edge(found), factors
        when_collected(ticket.untyped_storage(), _graphs.pop, number)
    return found.detach() if output is None else found.new_empty(0), ticket


@script_helper(
    "_tbe_opaque_backward(Tensor(a!) token, Tensor ticket, Tensor gradient, Tensor like) -> Tensor",
    lambda token, ticket, gradient, like: like.new_empty(like.shape),
)
def _backward(token: Tensor, ticket: Tensor, gradient: Tensor, like: Tensor) -> Tensor:
    """Returns the gradient of the sample weights, which is shaped as `like`."""
    edge, factors = _graphs.get(int(ticket), (None, None))
    if edge is not None:
        torch.autograd.backward([edge], [gradient], retain_graph=True)
    if factors is None or factors.grad is None:
        return like.new_zeros(like.shape)
    found, factors.grad = factors.grad, None
    return found


class _Step(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        trigger: Tensor,
        factors: Tensor | None,
        output: Tensor | None,
        tokens: tuple[Tensor, Tensor],
        batch: tuple[Any, ...],
        others: tuple[Any, ...],
    ) -> Tensor:
        indices, offsets, wanted, sizes = batch
        found, ticket = ops._tbe_opaque_forward(
            tokens[0], indices, offsets, factors, wanted, sizes, output, *others
        )
        ctx.save_for_backward(ticket, factors)
        ctx.token = tokens[1]
        return found if output is None else output

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        ticket, factors = ctx.saved_tensors
        _, for_factors, for_output = ctx.needs_input_grad[:3]
        like = factors if for_factors else gradient.new_empty(0)
        found = ops._tbe_opaque_backward(ctx.token, ticket, gradient, like)
        return None, found if for_factors else None, gradient if for_output else None, *[None] * 3


class Compiled:
    """What a module calls in place of its step while `torch.compile` traces it.

    tensors: `anchor` is a parameter of no size that requires a gradient while the tables train.
        `weights` is needed only if the step is traceable.
    """

    def __init__(self, step: Step, tensors: Tensors, is_traceable: bool) -> None:
        self._step, self._tensors, self._is_traceable = step, tensors, is_traceable
        _steps[number := next(_numbers)] = step
        with outside_inference_mode():
            self._tokens = (
                torch.tensor([number], device="cpu"),
                torch.tensor([number], device="cpu"),
            )

    def __call__(
        self,
        indices: Tensor,
        offsets: Tensor,
        factors: Tensor | None = None,
        wanted: Tensor | None = None,
        sizes: BatchSizes | None = None,
        output: Tensor | None = None,
        starts: Tensor | None = None,
        is_training: bool = True,
    ) -> Tensor:
        step = self._step
        is_traceable = self._is_traceable and not scaling.scalers
        # A model's `requires_grad_()` reaches the weights too.
        if is_traceable and (_WRITES_TO_LEAVES or not self._tensors["weights"].requires_grad):
            return step(indices, offsets, factors, wanted, sizes, output, starts, is_training)
        dims = step.dims
        if sizes is not None:
            check_ranks(sizes, len(dims), step.pooling)
            shape = [packed_size(sizes, dims) if output is None else 0]
        elif step.pooling == UNPOOLED:
            shape = [indices.shape[0], dims[0]]
        else:
            shape = [(offsets.shape[0] - 1) // len(dims), sum(dims)]
        records = torch.is_grad_enabled()
        weighs = records and factors is not None and factors.requires_grad
        batch = indices, offsets, wanted, flat_sizes(sizes, len(dims))
        others = starts, records, weighs, shape, step.output_dtype, is_training
        return _Step.apply(self._tensors["anchor"], factors, output, self._tokens, batch, others)
