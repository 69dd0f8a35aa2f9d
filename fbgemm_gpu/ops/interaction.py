"""Dot interaction, cross and linear layers, as `fbgemm_gpu.nn.fuse` puts them into a model."""

from functools import reduce
from typing import Any

import torch
from torch import Tensor

from fbgemm_gpu.ops._registry import differentiated_plainly, gradient_of, operator, shape_of
from fbgemm_gpu.ops._segments import check_indices
from fbgemm_gpu.ops.jagged._common import save_inputs, widened

ops = torch.ops.fbgemm


def _vectors(dense: Tensor, features: Tensor, pairs: Tensor) -> tuple[Tensor, Tensor]:
    """All of a sample's vectors, [B, V, D], and the checked pairs."""
    vectors = widened(features)
    if dense.shape[1]:
        vectors = torch.cat([widened(dense)[:, None], vectors], 1)
    return vectors, check_indices(pairs, "pairs", vectors.shape[1] ** 2)


@operator(
    "_dot_interaction(Tensor dense, Tensor features, Tensor pairs, ScalarType dtype) -> Tensor"
)
def dot_interaction(dense: Tensor, features: Tensor, pairs: Tensor, dtype: torch.dtype) -> Tensor:
    """Each sample's dense vector, followed by dot products among it and the features.

    dense: [B, D], or [B, 0] for none; features: [B, F, D]; pairs: [P], each i·V + j for vectors i
    and j of V. Returns [B, D + P] or [B, P].
    """
    vectors, pairs = _vectors(dense, features, pairs)
    with torch.autocast(vectors.device.type, enabled=False):
        products = (vectors @ vectors.mT).flatten(1).index_select(1, pairs)
        return torch.cat([widened(dense), products], 1).to(dtype)


@shape_of(dot_interaction)
def _(dense: Tensor, features: Tensor, pairs: Tensor, dtype: torch.dtype) -> Tensor:
    return dense.new_empty(dense.shape[0], dense.shape[1] + pairs.numel(), dtype=dtype)


@gradient_of(dot_interaction, save_inputs)
def _(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    return *ops._dot_interaction_backward.default(grad, *ctx.saved_tensors), None, None


@differentiated_plainly
@operator(
    "_dot_interaction_backward(Tensor grad, Tensor dense, Tensor features, Tensor pairs) "
    "-> (Tensor, Tensor)"
)
def dot_interaction_backward(
    grad: Tensor, dense: Tensor, features: Tensor, pairs: Tensor
) -> tuple[Tensor, Tensor]:
    vectors, pairs = _vectors(dense, features, pairs)
    (samples, count, _), kept = vectors.shape, dense.shape[1]
    factors = vectors.new_zeros(samples, count * count).index_add(1, pairs, widened(grad[:, kept:]))
    factors = factors.view(samples, count, count)
    with torch.autocast(vectors.device.type, enabled=False):
        sums = ((factors + factors.mT) @ vectors).flatten(1)
    to_features = sums[:, kept:].reshape(features.shape).to(features.dtype).contiguous()
    return (sums[:, :kept] + grad[:, :kept]).to(dense.dtype), to_features


@shape_of(dot_interaction_backward)
def _(grad: Tensor, dense: Tensor, features: Tensor, pairs: Tensor) -> tuple[Tensor, Tensor]:
    return dense.new_empty(dense.shape), features.new_empty(features.shape)


@operator("_skipping_product(Tensor a, Tensor b, Tensor? bias, bool relu) -> Tensor")
def skipping_product(a: Tensor, b: Tensor, bias: Tensor | None, relu: bool) -> Tensor:
    """``a @ b + bias``, and perhaps a ReLU. It is faster where `a` has many zeros."""
    with torch.autocast(a.device.type, enabled=False):
        result = a @ b if bias is None else torch.addmm(bias, a, b)
    return result.relu() if relu else result


@shape_of(skipping_product)
def _(a: Tensor, b: Tensor, bias: Tensor | None, relu: bool) -> Tensor:
    return a.new_empty(a.shape[0], b.shape[1])


def _save_operands(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.save_for_backward(*inputs[:2], output if inputs[3] else None)


@gradient_of(skipping_product, _save_operands)
def _(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    (a, b, rectified), needs = ctx.saved_tensors, ctx.needs_input_grad
    if rectified is not None:
        grad = torch.ops.aten.threshold_backward.default(grad, rectified, 0)
    product = ops._skipping_product.default
    return (
        product(grad, b.T, None, False) if needs[0] else None,
        product(grad.T, a, None, False).T if needs[1] else None,
        grad.sum(0) if needs[2] else None,
        None,
    )


def _shifted(mixed: Tensor, bias: Tensor | None) -> Tensor:
    return widened(mixed) + (0 if bias is None else widened(bias))


def _widest(*tensors: Tensor | None) -> torch.dtype:
    return reduce(torch.promote_types, (x.dtype for x in tensors if x is not None))


@operator("_cross(Tensor first, Tensor mixed, Tensor? bias, Tensor? previous) -> Tensor")
def cross(first: Tensor, mixed: Tensor, bias: Tensor | None, previous: Tensor | None) -> Tensor:
    """``first * (mixed + bias) + previous``, rounded once. bias: [N]; the others: [B, N]."""
    result = widened(first) * _shifted(mixed, bias) + (0 if previous is None else widened(previous))
    return result.to(_widest(first, mixed, bias, previous)).contiguous()


@shape_of(cross)
def _(*tensors: Any) -> Tensor:
    return tensors[0].new_empty(tensors[0].shape, dtype=_widest(*tensors))


def _save_factors(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.save_for_backward(*inputs[:3])


@gradient_of(cross, _save_factors)
def _(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    grads = *ops._cross_backward.default(grad, *ctx.saved_tensors), grad
    return tuple(x if needs else None for x, needs in zip(grads, ctx.needs_input_grad, strict=True))


@differentiated_plainly
@operator(
    "_cross_backward(Tensor grad, Tensor first, Tensor mixed, Tensor? bias) "
    "-> (Tensor, Tensor, Tensor)"
)
def cross_backward(
    grad: Tensor, first: Tensor, mixed: Tensor, bias: Tensor | None
) -> tuple[Tensor, Tensor, Tensor]:
    """The gradients of `first`, `mixed` and `bias`. Without a bias, the last is empty."""
    to_first, to_mixed = widened(grad) * _shifted(mixed, bias), widened(grad) * widened(first)
    to_bias = first.new_zeros(0) if bias is None else to_mixed.sum(0).to(bias.dtype)
    return to_first.to(first.dtype).contiguous(), to_mixed.to(mixed.dtype).contiguous(), to_bias


@shape_of(cross_backward)
def _(grad: Tensor, first: Tensor, mixed: Tensor, bias: Tensor | None) -> tuple[Tensor, ...]:
    to_bias = first.new_empty(0) if bias is None else bias.new_empty(bias.shape)
    return first.new_empty(first.shape), mixed.new_empty(mixed.shape), to_bias
