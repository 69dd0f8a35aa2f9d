"""What the plain implementations and gradients of the jagged operators share."""

import re
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from fbgemm_gpu.ops._checks import FLOAT_DTYPES, InputError, require, require_dtype

REAL_DTYPES = (*FLOAT_DTYPES, torch.float64)


def require_rows(tensor: Tensor, name: str) -> None:
    require(tensor.dim() > 0, f"{name} must be at least 1-D, but has shape []")


def _holds(condition: bool) -> bool:
    """False for a condition on symbolic sizes, which may depend on data: the kernel checks it."""
    return condition is True


def require_not_negative(value: int, name: str) -> None:
    if _holds(value < 0):
        raise InputError(f"{name} is {value}, but must not be negative")


def require_size(actual: int, what: str, expected: int, of: str) -> None:
    if _holds(actual != expected):
        raise InputError(f"{what} is {actual}, but must equal {of}, {expected}")


def require_shape(tensor: Tensor, name: str, *shape: int) -> None:
    if tensor.shape != shape:
        raise InputError(f"{name} must have shape {list(shape)}, not {list(tensor.shape)}")


def require_reals(**tensors: Tensor) -> None:
    """Requires one floating-point dtype of all the named tensors."""
    allowed: tuple[torch.dtype, ...] = REAL_DTYPES
    for name, tensor in tensors.items():
        require_dtype(tensor, name, *allowed)
        allowed = (tensor.dtype,)


def segment_count(offsets: Tensor) -> int:
    return torch.sym_max(offsets.numel() - 1, 0)


def widened(tensor: Tensor) -> Tensor:
    """The tensor in the precision that its arithmetic is done in."""
    return tensor.float() if tensor.dtype in FLOAT_DTYPES else tensor


def product(a: Tensor, b: Tensor) -> Tensor:
    """The matrix product, rounded once."""
    return (widened(a) @ widened(b)).to(a.dtype)


def by_size(*sizes: Tensor) -> Iterator[tuple[Tensor, list[int]]]:
    """Yields each distinct combination of `sizes` without a 0, after the segments that have it.

    Segments of one size form a dense batch, so nothing is padded. N rows have fewer than √(2N)
    distinct lengths.
    """
    distinct, group, counts = torch.stack(sizes, 1).unique(
        dim=0, return_inverse=True, return_counts=True
    )
    groups = group.argsort(stable=True).split(counts.tolist())
    for segments, size in zip(groups, distinct.tolist(), strict=False):
        if all(size):
            yield segments, size


def spans(starts: Tensor, length: int) -> Tensor:
    """[S, length]: the indices that count up from each start."""
    return starts[:, None] + torch.arange(length, device=starts.device)


def by_length(offsets: Tensor, limit: int) -> Iterator[tuple[Tensor, Tensor]]:
    """Yields segments [S] that have one length L once cut to `limit`, and their rows [S, L]."""
    for segments, (length,) in by_size(offsets.diff().clamp(max=limit)):
        yield segments, spans(offsets[segments], length)


def delegate(op: Any, *args: Any, **names: str) -> Any:
    """Calls an operator's overload for another operator, which errors then name.

    `names` gives what that one calls the arguments.
    """
    try:
        return op(*args)
    except RuntimeError as error:
        name, _, message = str(error).partition(": ")
        if name != op.name():
            raise
        raise InputError(
            re.sub(r"\w+", lambda word: names.get(word[0], word[0]), message)
        ) from None


def save_inputs(ctx: Any, inputs: tuple[Any, ...], output: object) -> None:
    """Saves the tensors as `ctx.saved_tensors`, and the other inputs as `ctx.numbers`."""
    ctx.numbers = [x for x in inputs if not isinstance(x, Tensor)]
    ctx.save_for_backward(*(x for x in inputs if isinstance(x, Tensor)))


def save_layout(ctx: Any, inputs: tuple[Any, ...], output: object) -> None:
    """As `save_inputs`, but keeps of the first input only its length, as `ctx.rows`."""
    ctx.rows = inputs[0].shape[0]
    save_inputs(ctx, inputs[1:], output)


def gradients(ctx: Any, *leading: Tensor | None) -> tuple[Any, ...]:
    """The gradients of the first inputs, then None for the rest, nested as autograd expects."""
    rest = ctx.needs_input_grad[len(leading) :]
    return *leading, *([None] * len(needs) if isinstance(needs, list) else None for needs in rest)
