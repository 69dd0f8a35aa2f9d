"""Moves rows of any lengths between two flat buffers."""

import torch
from torch import Tensor

from fbgemm_gpu.ops._checks import InputError, require, require_dtype
from fbgemm_gpu.ops._registry import operator, shape_of, without_gradient
from fbgemm_gpu.ops.tbe._codecs import encode
from fbgemm_gpu.ops.tbe._layout import FORMATS

WORDS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
# Rows that change their type pass through a copy, of this many at most.
_CONVERTED_AT_ONCE = 1 << 16


def check_shapes(target: Tensor, source: Tensor, spans: Tensor) -> None:
    require_dtype(source, "source", target.dtype)
    require_dtype(spans, "spans", torch.int64)
    require(target.itemsize in WORDS, f"target has elements of {target.itemsize} bytes, past 8")
    require(spans.shape[1:] == (3,), f"spans must be [N, 3], not {list(spans.shape)}")


@without_gradient
@operator("_cache_copy(Tensor(a!) target, Tensor source, Tensor spans) -> ()")
def copy_spans(target: Tensor, source: Tensor, spans: Tensor) -> None:
    """spans: [N, 3], each its first element in `target` and in `source`, and its length.

    Where spans overlap in `target`, any of them may win.
    """
    check_shapes(target, source, spans)
    to, starts, sizes = spans.unbind(1)
    is_bad = (spans < 0).any(1) | (sizes > target.numel() - to) | (sizes > source.numel() - starts)
    if is_bad.any():
        i = int(is_bad.nonzero()[0])
        raise InputError(
            f"spans[{i}] is {spans[i].tolist()}, but target and source have {target.numel()} and "
            f"{source.numel()} elements"
        )
    own, word = torch.repeat_interleave(sizes.contiguous()), WORDS[target.itemsize]
    steps = torch.arange(len(own), device=own.device) - (sizes.cumsum(0) - sizes)[own]
    words = source.detach().view(word).take(starts[own] + steps)
    target.detach().view(word).put_(to[own] + steps, words)


@shape_of(copy_spans)
def _(*tensors: Tensor) -> None:
    return None


def _converted(values: Tensor, dtype: torch.dtype, is_stochastic: bool) -> Tensor:
    if dtype.itemsize > values.itemsize or dtype not in FORMATS:
        return values.to(dtype)
    noise = torch.randint(2**32, values.shape, device=values.device) if is_stochastic else None
    return encode(FORMATS[dtype], values.float(), noise)


def move_rows(
    target: Tensor,
    to: Tensor,
    source: Tensor,
    starts: Tensor,
    sizes: Tensor,
    is_stochastic: bool = False,
) -> None:
    """`_cache_copy` between any two dtypes. `is_stochastic` says how a narrower one is rounded."""
    copy = torch.ops.fbgemm._cache_copy.default
    if target.dtype == source.dtype:
        return copy(target, source, torch.stack([to, starts, sizes], 1))
    for part in torch.stack([to, starts, sizes]).split(_CONVERTED_AT_ONCE, 1):
        to, starts, sizes = part
        packed, values = sizes.cumsum(0) - sizes, source.new_empty(int(sizes.sum()))
        copy(values, source, torch.stack([packed, starts, sizes], 1))
        values = _converted(values, target.dtype, is_stochastic)
        copy(target, values, torch.stack([to, packed, sizes], 1))
