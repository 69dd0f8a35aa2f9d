"""Gathers segments of a batch, with their lengths, values and weights.

A ``permute`` may repeat segments and leave some out. Values of any dtype are read flat; weights
hold a number or a row for each value. ``permuted_lengths_sum``, if given, must be their new count.
"""

import math
from itertools import zip_longest
from typing import Any

import torch
from torch import Tensor

from fbgemm_gpu.ops._checks import require, require_dims, require_dtype
from fbgemm_gpu.ops._registry import (
    composite,
    gradient_of,
    operator,
    shape_of,
    traced_as,
    without_derivative,
)
from fbgemm_gpu.ops._segments import (
    check_indices,
    check_lengths,
    check_size_hint,
    check_weights,
    offsets_of,
    ranges,
    size_or_unbacked,
)

Permuted = tuple[Tensor, Tensor, Tensor | None]

_ARGUMENTS = "Tensor permute, Tensor lengths, Tensor values"
_OPTIONS = "Tensor? weights=None, SymInt? permuted_lengths_sum=None"
_RESULTS = "(Tensor, Tensor, Tensor?)"


@operator(
    f"permute_2D_sparse_data({_ARGUMENTS}, {_OPTIONS}) -> {_RESULTS}",
    f"permute_sparse_data({_ARGUMENTS}, {_OPTIONS}) -> {_RESULTS}",
    "permute_sparse_features(Tensor permute, Tensor lengths, Tensor indices, "
    f"Tensor? weights=None) -> {_RESULTS}",
)
def permute_2d(
    permute: Tensor,
    lengths: Tensor,
    values: Tensor,
    weights: Tensor | None = None,
    permuted_lengths_sum: int | None = None,
) -> Permuted:
    """Gathers features: row i of the result is row ``permute[i]`` of ``lengths``, with its values.

    permute: [P]; lengths: [T, B]; values: [N]; weights: [N] or [N, D].
    Returns lengths [P, B], values [M] and weights [M] or [M, D].

    >>> lengths = torch.tensor([[1, 0], [2, 1]])
    >>> ops.permute_2D_sparse_data(torch.tensor([1, 0]), lengths, torch.tensor([5, 6, 7, 8]))
    (tensor([[2, 1], [1, 0]]), tensor([6, 7, 8, 5]), None)
    """
    require_dims(lengths, "lengths", 2)
    check_weights(weights, values.numel())
    check_lengths(lengths, "lengths", values.numel())
    order = check_indices(permute, "permute", len(lengths))
    sizes = lengths.sum(1)
    check_size_hint(permuted_lengths_sum, "permuted_lengths_sum", int(sizes[order].sum()))
    sources = ranges(offsets_of(sizes)[order], sizes[order])
    return (
        lengths.index_select(0, order),
        values.flatten()[sources],
        None if weights is None else weights.index_select(0, sources),
    )


@operator(f"permute_2D_sparse_data_input1D({_ARGUMENTS}, SymInt stride, {_OPTIONS}) -> {_RESULTS}")
def permute_2d_flat(
    permute: Tensor,
    lengths: Tensor,
    values: Tensor,
    stride: int,
    weights: Tensor | None = None,
    permuted_lengths_sum: int | None = None,
) -> Permuted:
    """As ``permute_2D_sparse_data``, with flat lengths: [T·stride] in, [P·stride] out.

    >>> lengths = torch.tensor([1, 0, 2, 1])
    >>> ops.permute_2D_sparse_data_input1D(torch.tensor([1, 0]), lengths, torch.arange(4), 2)
    (tensor([2, 1, 1, 0]), tensor([1, 2, 3, 0]), None)
    """
    count = lengths.numel()
    require(
        count % stride == 0 if stride > 0 else stride == count == 0,
        f"lengths holds {count} entries, which do not make rows of stride {stride}",
    )
    # Empty rows cannot be counted, so any permutation will do.
    order = permute if stride else permute.flatten()[:0]
    rows = lengths.reshape(count // max(stride, 1), stride)
    rows, values, weights = permute_2d(order, rows, values, weights, permuted_lengths_sum)
    return rows.flatten(), values, weights


@operator(f"permute_1D_sparse_data({_ARGUMENTS}, {_OPTIONS}) -> {_RESULTS}")
def permute_1d(
    permute: Tensor,
    lengths: Tensor,
    values: Tensor,
    weights: Tensor | None = None,
    permuted_lengths_sum: int | None = None,
) -> Permuted:
    """Gathers single segments: segment i of the result is segment ``permute[i]``.

    permute: [P]; lengths: [S]; values: [N]; weights: [N] or [N, D].
    Returns lengths [P], values [M] and weights [M] or [M, D].

    >>> ops.permute_1D_sparse_data(torch.tensor([1, 1, 0]), torch.tensor([1, 2]), torch.arange(3))
    (tensor([2, 2, 1]), tensor([1, 2, 1, 2, 0]), None)
    """
    return permute_2d_flat(permute, lengths, values, 1, weights, permuted_lengths_sum)


def _empty(lengths: Tensor, values: Tensor, weights: Tensor | None, hint: int | None) -> Permuted:
    size = size_or_unbacked(hint)
    new_weights = None if weights is None else weights.new_empty(size, *weights.shape[1:])
    return lengths, values.new_empty(size), new_weights


@shape_of(permute_2d)
def _shape_2d(
    permute: Tensor,
    lengths: Tensor,
    values: Tensor,
    weights: Tensor | None = None,
    hint: int | None = None,
) -> Permuted:
    require_dims(lengths, "lengths", 2)
    return _empty(lengths.new_empty(permute.numel(), lengths.shape[1]), values, weights, hint)


@shape_of(permute_2d_flat)
def _shape_flat(
    permute: Tensor,
    lengths: Tensor,
    values: Tensor,
    stride: int,
    weights: Tensor | None = None,
    hint: int | None = None,
) -> Permuted:
    return _empty(lengths.new_empty(permute.numel() * stride), values, weights, hint)


@shape_of(permute_1d)
def _(permute: Tensor, lengths: Tensor, values: Tensor, *options: Any) -> Permuted:
    return _shape_flat(permute, lengths, values, 1, *options)


def _differentiate(plain: Any, name: str, weights_at: int) -> None:
    """Gradients return to their sources, which the operator finds by permuting 0, 1, 2, …"""

    def save(ctx: Any, inputs: tuple[Any, ...], output: Permuted) -> None:
        ctx.save_for_backward(*inputs[:2])
        ctx.shape, ctx.stride = inputs[2].shape, inputs[3:weights_at]
        ctx.size = output[1].shape[0]

    def backward(ctx: Any, _: Tensor, *grads: Tensor) -> tuple[Tensor | None, ...]:
        count = math.prod(ctx.shape)
        places = torch.arange(count, device=grads[0].device)
        permute = getattr(torch.ops.fbgemm, name)
        sources = permute(*ctx.saved_tensors, places, *ctx.stride, None, ctx.size)[1]
        results: list[Tensor | None] = [None] * len(ctx.needs_input_grad)
        for at, grad in zip((2, weights_at), grads, strict=True):
            if at < len(results) and ctx.needs_input_grad[at]:
                summed = grad.new_zeros(count, *grad.shape[1:]).index_add(0, sources, grad)
                results[at] = summed.view(ctx.shape) if at == 2 else summed
        return tuple(results)

    gradient_of(plain, save)(backward)


_differentiate(permute_2d, "permute_2D_sparse_data", weights_at=3)
_differentiate(permute_2d_flat, "permute_2D_sparse_data_input1D", weights_at=4)
_differentiate(permute_1d, "permute_1D_sparse_data", weights_at=3)


@without_derivative
@operator(
    f"permute_2D_sparse_preallocated_out({_ARGUMENTS}, {_OPTIONS}, "
    "Tensor(a!)? permuted_lengths_out=None, Tensor(b!)? permuted_indices_out=None, "
    "Tensor(c!)? permuted_weights_out=None) -> (Tensor(a!), Tensor(b!), Tensor(c!)?)"
)
def permute_2d_into(*args: Any) -> tuple[Tensor | None, ...]:
    """As ``permute_2D_sparse_data``, writing to the start of any buffers that are given.

    A buffer may be larger than its result, and is returned whole. There is no gradient.

    >>> order, lengths, out = torch.tensor([1, 0]), torch.tensor([[1], [2]]), torch.full((4,), 9)
    >>> ops.permute_2D_sparse_preallocated_out(
    ...     order, lengths, torch.arange(3), permuted_indices_out=out)[1]
    tensor([1, 2, 0, 9])
    """
    results = permute_2d(*args[:5])
    names = ("permuted_lengths_out", "permuted_indices_out", "permuted_weights_out")
    used = [
        (result, buffer, name)
        for result, buffer, name in zip(results, args[5:], names, strict=False)
        if result is not None and buffer is not None
    ]
    for result, buffer, name in used:
        require_dtype(buffer, name, result.dtype)
        room, size = buffer.numel(), result.numel()
        require(room >= size, f"{name} holds {room} elements, but needs {size}")
    for result, buffer, _ in used:
        flat = torch.cat([result.flatten(), buffer.flatten()[result.numel() :]])
        buffer.copy_(flat.view(buffer.shape))
    return _buffers_or(results, args[5:])


def _buffers_or(results: Permuted, buffers: tuple[Tensor | None, ...]) -> tuple[Tensor | None, ...]:
    pairs = zip_longest(results, buffers)
    return tuple(new if new is None or given is None else given for new, given in pairs)


@shape_of(permute_2d_into)
def _(*args: Any) -> tuple[Tensor | None, ...]:
    permute, lengths, values, weights, hint, *buffers = list(args) + [None] * (8 - len(args))
    # A size that depends on the data must not be made unless a result has it.
    if hint is None and buffers[1] is not None and (weights is None or buffers[2] is not None):
        hint = 0
    return _buffers_or(_shape_2d(permute, lengths, values, weights, hint), tuple(buffers))


@traced_as(permute_2d_into)
def _(*args: Any, **named: Any) -> tuple[Tensor | None, ...]:
    schema = torch.ops.fbgemm.permute_2D_sparse_preallocated_out.default._schema
    args += tuple(named.get(argument.name) for argument in schema.arguments[len(args) :])
    with torch.no_grad():
        results = torch.ops.fbgemm.permute_2D_sparse_data(*args[:5])
        for result, buffer in zip(results, args[5:], strict=True):
            if result is not None and buffer is not None:
                torch._check(result.numel() <= buffer.numel())
                places = torch.arange(result.numel(), device=buffer.device)
                flat = buffer.flatten().index_copy(0, places, result.flatten())
                buffer.copy_(flat.view(buffer.shape))
    return _buffers_or(results, args[5:])


@composite(
    "permute_sequence_embeddings(Tensor permute, Tensor lengths, Tensor embeddings) "
    "-> (Tensor, Tensor)"
)
def permute_sequence_embeddings(
    permute: Tensor, lengths: Tensor, embeddings: Tensor
) -> tuple[Tensor, Tensor]:
    """As ``permute_2D_sparse_data`` without weights.

    permute: [P]; lengths: [T, B], counting numbers, not rows; embeddings: read flat.
    Returns lengths [P, B] and embeddings [M].

    >>> lengths = torch.tensor([[1], [2]])
    >>> ops.permute_sequence_embeddings(torch.tensor([1, 0]), lengths, torch.arange(3.0))[1]
    tensor([1., 2., 0.])
    """
    return torch.ops.fbgemm.permute_2D_sparse_data(permute, lengths, embeddings)[:2]
