"""Convolutions, pooling and recurrent layers, as linear layers and reductions on each window."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import linear

from fbgemm_gpu.deploy._lowering.cells import Cells, Tracer, ensure, rule


def _windows(x: Tensor, size: Sequence[int], *settings: Sequence[int], fill: float = 0) -> Tensor:
    """[..., *spatial] as [..., *windows, values]. settings: stride, padding and dilation."""
    stride, padding, dilation = ([*own] * (len(size) // len(own)) for own in settings)
    x = torch.constant_pad_nd(x, [own for own in padding[::-1] for _ in range(2)], fill)
    first = x.dim() - len(size)
    for dim, (length, step, gap) in enumerate(zip(size, stride, dilation, strict=True), first):
        x = x.unfold(dim, (length - 1) * gap + 1, step)[..., ::gap]
    return x.flatten(-len(size))


@rule("convolution")
def _convolution(tracer: Tracer, x: Cells, weight: Tensor, bias: Any, *settings: Any) -> Tensor:
    *geometry, is_transposed, _, groups = settings
    ensure(not is_transposed and groups == 1, "there is no native convolution of this kind")
    windows = _windows(x, weight.shape[2:], *geometry).movedim(1, -2).flatten(-2)
    return linear(windows, weight.flatten(1), bias).movedim(-1, 1)


@rule("max_pool1d", "max_pool2d", "avg_pool2d")
def _pool(tracer: Tracer, x: Cells, size: list[int], *given: Any) -> Tensor:
    name = tracer.operator.overloadpacket.__name__
    size = size * (int(name[-2]) // len(size))
    defaults: tuple[Any, ...] = (
        ([], [0], [1], False) if "max" in name else ([], [0], False, True, None)
    )
    stride, padding, *others = (*given, *defaults[len(given) :])
    is_plain = not others[1] if "max" in name else others == [False, True, None]
    ensure(is_plain, "there is no native pooling of this kind")
    if "max" in name:
        return _windows(x, size, stride or size, padding, others[0], fill=-math.inf).amax(-1)
    return _windows(x, size, stride or size, padding, [1]).mean(-1)


@rule("mkldnn_rnn_layer")
def _lstm_layer(tracer: Tracer, x: Tensor, *given: Any) -> Any:
    """What `nn.LSTM` comes down to on the CPU. x: [time, batch, inputs]."""
    weight, hidden_weight, bias, hidden_bias, hidden, cell, is_reversed = given[:7]
    shape, hidden, cell = hidden.shape, hidden.flatten(0, -2), cell.flatten(0, -2)
    biases = bias + hidden_bias if given[11] else None
    inputs, outputs = linear(x, weight, biases).unbind(), []
    for own in inputs[::-1] if is_reversed else inputs:
        admit, keep, new, show = (own + linear(hidden, hidden_weight)).chunk(4, -1)
        cell = keep.sigmoid() * cell + admit.sigmoid() * new.tanh()
        outputs.append(hidden := show.sigmoid() * cell.tanh())
    return (
        torch.stack(outputs[::-1] if is_reversed else outputs),
        hidden.view(shape),
        cell.view(shape),
        None,
    )
