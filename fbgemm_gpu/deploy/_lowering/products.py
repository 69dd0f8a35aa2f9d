"""Reductions and matrix products: linear layers, interactions, gates and attention."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fbgemm_gpu.deploy._lowering.cells import (
    FLOATS,
    INTEGERS,
    MOST_CELLS,
    Cells,
    Groups,
    Tracer,
    ensure,
    ensure_within_items,
    is_constant,
    rule,
)
from fbgemm_gpu.deploy._lowering.picking import position_of_extreme
from fbgemm_gpu.deploy._plan.steps import (
    Codes,
    Kind,
    Map,
    Step,
    common_run,
    float_codes,
    float_values,
)
from fbgemm_gpu.deploy._plan.weights import Layer, packed_layer
from fbgemm_gpu.ops._packed_layout import Layout

_REDUCTIONS = {"sum": Map.add, "prod": Map.multiply, "amin": Map.minimum, "amax": Map.maximum}
_PAIRWISE: dict[str, Any] = {
    "sum": torch.add,
    "prod": torch.mul,
    "amin": torch.minimum,
    "amax": torch.maximum,
}
_EXACT_INTEGERS = 1 << 24


def _rows(tracer: Tracer, x: Tensor) -> Tensor:
    ensure(x.dtype in FLOATS, f"it works in {x.dtype}")
    return tracer.elements(x, x.dtype).reshape(-1, x.shape[-1])


def _linear(tracer: Tracer, x: Tensor, weight: Tensor, **settings: Any) -> Tensor:
    """x: [..., K]; weight: [N, K]."""
    groups = Groups(tracer, _rows(tracer, x))
    layer = Layer(tracer.name, weight.float(), torch.zeros(len(weight)), **settings)
    layer.repeats = len(groups.codes[0])
    step = tracer.steps.add(Kind.linear, layer, groups.codes, len(groups.codes[0]) * len(weight))
    return groups.result(step, (*x.shape[:-1], len(weight)), x.dtype)


@rule("mm", "bmm")
def _product(tracer: Tracer, a: Tensor, b: Tensor) -> Tensor:
    if is_constant(a) and not is_constant(b):
        return _product(tracer, b.mT, a.mT).mT
    if a.shape[-1] == 1:
        return a * b
    if is_constant(b):
        b = tracer.numbers(b)
        if b.dim() == 2:
            return _linear(tracer, a, b.T)
        return _linear_for_each(tracer, a, b)
    ensure(a.numel() * b.shape[-1] <= MOST_CELLS, "one item has too many values")
    left, right = torch.broadcast_tensors(a.unsqueeze(-2), b.mT.unsqueeze(-3))
    groups = Groups(tracer, _rows(tracer, left), _rows(tracer, right))
    return groups.result(_sum_of_products(tracer, groups), left.shape[:-1], a.dtype)


def _linear_for_each(tracer: Tracer, inputs: Tensor, weights: Tensor) -> Tensor:
    """inputs: [G, M, K]; weights: [G, K, N], which repeat if G runs over the items."""
    firsts: dict[bytes, list[int]] = {}
    for number, weight in enumerate(weights):
        firsts.setdefault(weight.float().numpy().tobytes(), []).append(number)
    results = [_linear(tracer, inputs[same], weights[same[0]].T) for same in firsts.values()]
    order = torch.tensor([number for same in firsts.values() for number in same])
    return torch.cat(results)[order.argsort()]


@rule("addmm", "baddbmm")
def _add_product(tracer: Tracer, x: Tensor, a: Any, b: Any, beta: Any = 1, alpha: Any = 1) -> Any:
    product = a @ b if alpha == 1 else (a @ b) * alpha
    return product if beta == 0 else product + (x if beta == 1 else x * beta)


@rule("mv")
def _matrix_vector(tracer: Tracer, a: Tensor, vector: Tensor) -> Tensor:
    return (a @ vector[:, None])[:, 0]


@rule("_packed_linear")
def _packed_linear(
    tracer: Tracer, x: Cells, packed: Tensor, _: int, bias: Any, is_dynamic: bool, relu: bool
) -> Tensor:
    layout = Layout.of(packed)
    weight = layout.values(packed) * layout.scales(packed)[:, None]
    result = _linear(tracer, x, weight, packed=packed_layer(packed.clone(), is_dynamic))
    biased = result if bias is None else (result + bias).to(x.dtype)
    return biased.relu() if relu else biased


@rule("bilinear")
def _bilinear(tracer: Tracer, a: Tensor, b: Tensor, weight: Tensor, bias: Any = None) -> Tensor:
    return torch.nn.functional.linear(
        (a[..., None] * b[..., None, :]).flatten(-2), weight.flatten(1), bias
    )


@rule("_gather_dot")
def _gather_dot(tracer: Tracer, queries: Tensor, rows: Tensor, layout: Any, ids: Tensor) -> Tensor:
    ensure(layout is None, "its rows are those of a table module")
    return (torch.embedding(rows, ids).float() * queries[:, None]).sum(2)


@rule("cdist")
def _distances(tracer: Tracer, a: Tensor, b: Tensor, p: float = 2, *_: Any) -> Tensor:
    return torch.linalg.vector_norm(a.unsqueeze(-2) - b.unsqueeze(-3), p, -1)


def _is_contiguous(vectors: Codes) -> bool:
    """Whether a few pieces make up each vector, or it is constant."""
    return vectors.max() <= 0 or bool(4 * (np.diff(vectors) != 1).sum() <= vectors.size)


def _across(vectors: Codes, scalars: Codes | None = None) -> tuple[int, Codes]:
    """How many results can be summed side by side, and the order that allows it."""
    keys = (vectors[:, 0],) if scalars is None else (vectors[:, 0], scalars[:, 0])
    order = np.lexsort(keys)
    continues = (np.diff(vectors[order], axis=0) == 1).all(1)
    if scalars is not None:
        continues &= (np.diff(scalars[order], axis=0) == 0).all(1)
    return common_run(continues), order


def _side_by_side(codes: Codes, length: int) -> Codes:
    return codes.reshape(-1, length, codes.shape[1]).transpose(0, 2, 1)


def _sum_of_products(tracer: Tracer, groups: Groups) -> Step:
    count = len(groups.codes[0])
    for x, weight in (groups.codes, groups.codes[::-1]):
        if count > 1 and weight.max() <= 0 and (x == x[0]).all():
            layer = Layer(tracer.name, torch.from_numpy(float_values(weight)), torch.zeros(count))
            return tracer.steps.add(Kind.linear, layer, [x[:1]], count)
    if not all(map(_is_contiguous, groups.codes)):
        choices = [(*_across(groups.codes[i], groups.codes[1 - i]), i) for i in (0, 1)]
        length, order, side = max(choices, key=lambda choice: choice[0])
        if length >= 4:
            groups.reorder(order)
            vectors, scalars = (_side_by_side(groups.codes[i], length) for i in (side, 1 - side))
            return tracer.steps.add(Kind.mix, 0, [vectors, scalars[..., 0]], count)
    return tracer.steps.add(Kind.dots, 0, groups.codes, count)


def _as_factors(tracer: Tracer, terms: Codes) -> list[Codes] | None:
    """The two factors of each term, if all are products."""
    sources = tracer.steps.sources(terms)
    if terms.min() <= 0 or any((s.kind, s.op) != (Kind.map, Map.multiply) for s in sources):
        return None
    factors = [np.empty_like(terms), np.empty_like(terms)]
    for source in sources:
        own = (terms >= source.first) & (terms < source.first + source.size)
        for factor, operand in zip(factors, source.operands, strict=True):
            factor[own] = operand[terms[own] - source.first]
    return factors


def _reduced(tracer: Tracer, op: int, groups: Groups) -> Step:
    (terms,) = groups.codes
    if op == Map.add and (factors := _as_factors(tracer, terms)):
        is_direct = all(map(_is_contiguous, factors))
        if is_direct or max(_across(*factors)[0], _across(*factors[::-1])[0]) >= 4:
            groups.codes = factors
            return _sum_of_products(tracer, groups)
    length, order = _across(terms)
    if _is_contiguous(terms) or length < 4:
        return tracer.steps.add(Kind.reduce, op, [terms], len(terms))
    groups.reorder(order)
    return tracer.steps.add(Kind.fold, op, [_side_by_side(groups.codes[0], length)], len(terms))


def _dims(x: Tensor, dim: Any) -> list[int]:
    dims = [dim] if isinstance(dim, int) else dim or range(x.dim())
    return sorted(own % x.dim() for own in dims)


def _last(x: Tensor, dims: Sequence[int]) -> Tensor:
    """`dims` as one, at the end."""
    return x.permute([d for d in range(x.dim()) if d not in dims] + list(dims)).flatten(-len(dims))


@rule(*_REDUCTIONS)
def _reduce(
    tracer: Tracer, x: Tensor, dim: Any = None, keepdim: bool = False, dtype: Any = None
) -> Tensor:
    name = tracer.operator.overloadpacket.__name__
    dims = _dims(x, dim)
    if x.dtype == torch.bool:
        ensure(math.prod(x.shape[d] for d in dims) < _EXACT_INTEGERS, "it counts too far")
        dtype = dtype or (torch.int64 if name in ("sum", "prod") else torch.bool)
        return getattr(x.float(), name)(dim, keepdim).to(dtype)
    terms = _last(x.to(dtype or x.dtype), dims)
    shape = [1 if d in dims else n for d, n in enumerate(x.shape)] if keepdim else terms.shape[:-1]
    if terms.dtype in INTEGERS:
        terms = terms.long() if name in ("sum", "prod") and not dtype else terms
        while (half := terms.shape[-1] // 2) > 0:
            pairs = _PAIRWISE[name](terms[..., :half], terms[..., half : 2 * half])
            terms = torch.cat([pairs, terms[..., 2 * half :]], -1)
    if terms.shape[-1] == 1:
        return terms.view(shape)
    groups = Groups(tracer, _rows(tracer, terms))
    return groups.result(_reduced(tracer, _REDUCTIONS[name], groups), shape, terms.dtype)


@rule("cumsum")
def _running_sum(tracer: Tracer, x: Tensor, dim: int, dtype: Any = None) -> Tensor:
    x = x.to(dtype or (x.dtype if x.is_floating_point() else torch.int64)).movedim(dim, -1)
    ensure_within_items(tracer.elements(x, x.dtype), -1)
    for gap in (1 << power for power in range((x.shape[-1] - 1).bit_length())):
        x = torch.cat([x[..., :gap], x[..., gap:] + x[..., :-gap]], -1)
    return x.movedim(-1, dim)


@rule("mean")
def _mean(
    tracer: Tracer, x: Tensor, dim: Any = None, keepdim: bool = False, dtype: Any = None
) -> Any:
    return x.sum(dim, keepdim, dtype=dtype) / math.prod(x.shape[d] for d in _dims(x, dim))


@rule("max", "min", "any", "all")
def _extreme(tracer: Tracer, x: Tensor, dim: Any = None, keepdim: bool = False) -> Any:
    name = tracer.operator.overloadpacket.__name__
    if isinstance(dim, Tensor):
        return NotImplemented
    reduce = torch.amax if name in ("max", "any") else torch.amin
    if name in ("any", "all"):
        return reduce(x.bool(), _dims(x, dim), keepdim)
    values = reduce(x, _dims(x, dim), keepdim)
    if dim is None or x.dtype in INTEGERS:
        return values if dim is None else (values, None)
    return values, position_of_extreme(name == "max", tracer, x, dim, keepdim)


@rule("var", "var_mean")
def _variance(tracer: Tracer, x: Tensor, dim: Any = None, *args: Any, **settings: Any) -> Any:
    operator = tracer.operator
    if operator._overloadname != "correction":
        return NotImplemented
    dims, keepdim = _dims(x, dim), settings.get("keepdim", False)
    correction = 1 if settings.get("correction") is None else settings["correction"]
    mean = x.mean(dims, True)
    squares = (x - mean).square().sum(dims, keepdim)
    variance = squares / max(math.prod(x.shape[d] for d in dims) - correction, 0)
    is_alone = operator.overloadpacket.__name__ == "var"
    return variance if is_alone else (variance, mean.view(variance.shape))


def _along_vectors(tracer: Tracer, kind: int, x: Tensor, *others: Codes) -> Cells:
    groups = Groups(tracer, _rows(tracer, x))
    step = tracer.steps.add(kind, 0, [*groups.codes, *others], groups.codes[0].size)
    return groups.result(step, x.shape, x.dtype)


@rule("_softmax")
def _softmax(tracer: Tracer, x: Tensor, dim: int, widens: bool) -> Tensor:
    return _along_vectors(tracer, Kind.softmax, x.movedim(dim, -1)).movedim(-1, dim)


@rule("layer_norm")
def _layer_norm(
    tracer: Tracer, x: Any, shape: Any, weight: Any = None, bias: Any = None, *settings: Any
) -> Tensor:
    epsilon = float_codes([settings[0] if settings else 1e-5])
    result = _along_vectors(tracer, Kind.normalize, x.flatten(-len(shape)), epsilon).view(x.shape)
    result = result if weight is None else result * weight
    return (result if bias is None else result + bias).to(x.dtype)


@rule("group_norm")
def _group_norm(
    tracer: Tracer, x: Tensor, groups: int, weight: Any = None, bias: Any = None, *settings: Any
) -> Tensor:
    grouped = x.reshape(len(x), groups, -1)
    channels = _layer_norm(tracer, grouped, grouped.shape[2:], None, None, *settings)
    channels = channels.view(x.shape).movedim(1, -1) * (1 if weight is None else weight)
    return (channels + (0 if bias is None else bias)).movedim(-1, 1).to(x.dtype)


@rule("scaled_dot_product_attention")
def _attention(
    tracer: Tracer,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Any = None,
    dropout_p: float = 0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    ensure(dropout_p == 0 and not enable_gqa, "it has dropout, or grouped queries")
    scores = query @ key.mT * (query.shape[-1] ** -0.5 if scale is None else scale)
    if is_causal:
        attn_mask = torch.ones(scores.shape[-2:], dtype=torch.bool).tril()
    if attn_mask is None:
        return scores.softmax(-1) @ value
    is_flags = attn_mask.dtype == torch.bool
    scores = torch.where(attn_mask, scores, -math.inf) if is_flags else scores + attn_mask
    # A query that may see no key gives zeros.
    return torch.where(scores.amax(-1, True) == -math.inf, 0, scores.softmax(-1)) @ value
