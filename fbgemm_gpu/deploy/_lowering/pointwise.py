"""Operators with one result for each element. PyTorch breaks the rarer ones down into these."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from fbgemm_gpu.deploy._lowering.cells import INTEGERS, RULES, Cells, Tracer, ensure, rule
from fbgemm_gpu.deploy._plan.steps import Arithmetic, Kind, Map

_COMPARISONS = ("less", "less_equal", "equal")


def apply(tracer: Tracer, name: str, dtype: torch.dtype, *operands: Any) -> Cells:
    """One `Map` or `Arithmetic` on operands that are first converted to `dtype`."""
    elements = [tracer.elements(operand, dtype) for operand in operands]
    if dtype not in INTEGERS:
        ensure(name in Map.__members__, f"there is no native {name} of floats")
        return tracer.each(Kind.map, Map[name], elements, dtype)
    ensure(name in Arithmetic.__members__, f"there is no native {name} of integers")
    result = tracer.each(Kind.integer, Arithmetic[name], (elements * 3)[:3], dtype)
    if dtype == torch.int32 and name in ("add", "subtract", "multiply"):
        return apply(tracer, "to_int32", dtype, result)
    return result


def _common_dtype(a: Any, b: Any) -> torch.dtype:
    plain = [
        torch.empty([0] * x.dim(), dtype=x.dtype) if isinstance(x, Cells) else x for x in (a, b)
    ]
    return torch.result_type(*plain)


def _floating(dtype: torch.dtype) -> torch.dtype:
    return dtype if dtype.is_floating_point else torch.float32


def _binary(name: str, tracer: Tracer, a: Any, b: Any, alpha: Any = 1) -> Cells:
    dtype = _common_dtype(a, b)
    name = "maximum" if (name, dtype) == ("add", torch.bool) else name
    result = apply(tracer, name, dtype, a, b if alpha == 1 else b * alpha)
    if name in _COMPARISONS:
        return Cells(tracer.elements(result, torch.float32), torch.bool, tracer)
    return result


def _unary(name: str, tracer: Tracer, x: Cells) -> Cells:
    return apply(tracer, name, _floating(x.dtype), x)


def _formula(function: Callable[..., Any], tracer: Tracer, *args: Any, **kwargs: Any) -> Any:
    return function(*args, **kwargs)


_BINARY = {"add": "add", "sub": "subtract", "mul": "multiply", "lt": "less", "le": "less_equal"}
_BINARY |= {"eq": "equal", "minimum": "minimum", "maximum": "maximum"}
_BINARY |= {"clamp_min": "maximum", "clamp_max": "minimum"}
_UNARY = ("sigmoid", "tanh", "erf", "exp", "expm1", "log", "log1p", "sqrt", "sin", "cos")
_FORMULAS: dict[str, Callable[..., Any]] = {
    "neg": lambda x: x * -1,
    "ne": lambda a, b: ~torch.eq(a, b),
    "rsqrt": lambda x: 1 / x.sqrt(),
    "log2": lambda x: x.log() * (1 / math.log(2)),
    "log10": lambda x: x.log() * (1 / math.log(10)),
    "exp2": lambda x: (x * math.log(2)).exp(),
    "trunc": lambda x: torch.where(x < 0, x.ceil(), x.floor()),
    "__rshift__": lambda x, bits: x // 2**bits,
    "__lshift__": lambda x, bits: x * 2**bits,
    "ceil": lambda x: -(-x).floor(),
    "silu": lambda x: x * x.sigmoid(),
    "isnan": lambda x: x != x,
    "isinf": lambda x: x.abs() == math.inf,
    "sign": lambda x: (x > 0).to(x.dtype) - (x < 0).to(x.dtype),
    "logical_not": lambda x: x.eq(False),
    "logical_and": lambda a, b: torch.minimum(a.bool(), b.bool()),
    "logical_or": lambda a, b: torch.maximum(a.bool(), b.bool()),
    "bitwise_not": lambda x: x.eq(False) if x.dtype == torch.bool else -1 - x,
    "hardtanh": lambda x, min_val=-1, max_val=1: x.clamp(min_val, max_val),
    "masked_fill": lambda x, mask, value: torch.where(mask, value, x).to(x.dtype),
}
RULES.update({name: partial(_binary, own) for name, own in _BINARY.items()})
RULES.update({name: partial(_unary, name) for name in _UNARY})
RULES.update({name: partial(_formula, function) for name, function in _FORMULAS.items()})
RULES["gt"] = lambda tracer, a, b: _binary("less", tracer, b, a)
RULES["ge"] = lambda tracer, a, b: _binary("less_equal", tracer, b, a)
RULES["rsub"] = lambda tracer, a, b, alpha=1: _binary("subtract", tracer, b, a, alpha)
RULES["reciprocal"] = lambda tracer, x: apply(tracer, "divide", _floating(x.dtype), 1, x)


@rule("relu", "abs", "floor", "round")
def _keeping_integers(tracer: Tracer, x: Cells, decimals: int = 0) -> Tensor:
    name = tracer.operator.overloadpacket.__name__
    ensure(not decimals, "it rounds to decimals")
    if x.dtype in INTEGERS:
        return x.clamp_min(0) if name == "relu" else x.maximum(-x) if name == "abs" else x
    return apply(tracer, name, x.dtype, x)


@rule("div")
def _divide(tracer: Tracer, a: Any, b: Any, rounding_mode: str | None = None) -> Cells:
    if rounding_mode is None:
        return apply(tracer, "divide", _floating(_common_dtype(a, b)), a, b)
    if rounding_mode == "floor":
        return _binary("quotient", tracer, a, b)
    below = _binary("quotient", tracer, a, b)
    return below + ((below < 0) & (below * b != a))


RULES["floor_divide"] = partial(_binary, "quotient")
RULES["fmod"] = partial(_binary, "fmod")


@rule("remainder")
def _remainder(tracer: Tracer, a: Any, b: Any) -> Tensor:
    if _common_dtype(a, b) in INTEGERS:
        return _binary("remainder", tracer, a, b)
    rest = _binary("fmod", tracer, a, b)
    return torch.where((rest != 0) & ((rest < 0) != (b < 0)), rest + b, rest)


@rule("bitwise_and", "bitwise_or", "bitwise_xor")
def _bitwise(tracer: Tracer, a: Any, b: Any) -> Tensor:
    name = tracer.operator.overloadpacket.__name__
    if _common_dtype(a, b) == torch.bool:
        if name == "bitwise_xor":
            return a != b
        return _binary("minimum" if name == "bitwise_and" else "maximum", tracer, a, b)
    return (a ^ b) ^ (a & b) if name == "bitwise_or" else _binary(name, tracer, a, b)


@rule("pow")
def _power(tracer: Tracer, x: Any, exponent: Any) -> Tensor:
    if not isinstance(exponent, Tensor) and _common_dtype(x, exponent) == x.dtype:
        if exponent in (1, 2, 3):
            return x if exponent == 1 else x * x if exponent == 2 else x * x * x
        if exponent in (0.5, -0.5):
            return x.sqrt() if exponent > 0 else x.rsqrt()
    return _binary("power", tracer, x, exponent)


@rule("where")
def _where(tracer: Tracer, condition: Tensor, *choices: Any) -> Cells:
    ensure(choices, "its size depends on the request's values")
    return apply(tracer, "select", _common_dtype(*choices), condition, *choices)


@rule("clamp")
def _clamp(tracer: Tracer, x: Tensor, min: Any = None, max: Any = None) -> Tensor:
    if min is not None:
        is_relu = not isinstance(min, Tensor) and min == 0 and x.is_floating_point()
        x = x.relu() if is_relu else x.clamp_min(min)
    return x if max is None else x.clamp_max(max)


@rule("gelu")
def _gelu(tracer: Tracer, x: Cells, approximate: str = "none") -> Tensor:
    if approximate == "none":
        return _unary("gelu", tracer, x)
    scale = math.sqrt(8 / math.pi)
    return x * (x * (x * x * (0.044715 * scale) + scale)).sigmoid()


@rule("batch_norm")
def _batch_norm(
    tracer: Tracer, x: Cells, weight: Any, bias: Any, mean: Any, variance: Any, *settings: Any
) -> Tensor:
    """As one scale and one shift, which a layer before it can absorb."""
    is_training, _, epsilon, _ = settings
    ensure(not is_training, "it mixes the items of a batch")
    scale = (variance + epsilon).rsqrt() * (1 if weight is None else weight)
    shift = (0 if bias is None else bias) - mean * scale
    shape = [-1] + [1] * (x.dim() - 2)
    return (x * scale.view(shape) + shift.view(shape)).to(x.dtype)
