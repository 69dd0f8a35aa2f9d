"""Declares an operator once, beside its implementation in plain PyTorch.

The plain implementation is the specification, the oracle of the tests, and the kernel on every
device that has no tuned one. `csrc/` registers the CPU kernels over it.
"""

import re
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial, wraps
from itertools import product
from typing import Any, Literal, NoReturn, TypeVar

import torch
from torch._library.autograd import Info

from fbgemm_gpu._script_classes import add_autograd_shortcut, add_list_copier
from fbgemm_gpu.ops._checks import InputError
from fbgemm_gpu.ops._derivatives import autocast_kernel, autograd_kernel, refuse, refusing_formula

Function = TypeVar("Function", bound=Callable[..., Any])

_library = torch.library.Library("fbgemm", "FRAGMENT")


@dataclass(frozen=True)
class Operator:
    name: str
    plain: Callable[..., Any]


OPERATORS: dict[str, Operator] = {}
HELPERS: list[str] = []


def _naming_errors(name: str, function: Callable[..., Any]) -> Callable[..., Any]:
    @wraps(function)
    def call(*args: Any, **kwargs: Any) -> Any:
        try:
            return function(*args, **kwargs)
        except InputError as error:
            error.name_operator(name)
            raise

    return call


def _copying_lists(name: str) -> Callable[..., Any]:
    """PyTorch empties a list of tensors as it passes it through the stable ABI. A caller in
    TorchScript or C++ may still need that list, and a trip through Python makes a copy of it.
    """
    redispatch = getattr(torch.ops.fbgemm, name).default._handle.redispatch_boxed
    below = torch._C._dispatch_keyset_full_after(torch.DispatchKey.BackendSelect)
    return lambda keys, *args, **kwargs: redispatch(keys & below, *args, **kwargs)


def _protect_lists(name: str, schema: str) -> None:
    takes_list = re.search(r"Tensor[^ ,]*\[\]", schema.rpartition(") -> ")[0])
    is_native = torch._C._dispatch_has_kernel_for_dispatch_key(f"fbgemm::{name}", "CPU")
    if takes_list and is_native and not add_list_copier(name):
        _library.impl(name, _copying_lists(name), "BackendSelect", with_keyset=True)


def _declare(schemas: tuple[str, ...], key: str) -> Callable[[Function], Function]:
    def decorate(function: Function) -> Function:
        for schema in schemas:
            # Some of FBGEMM's schemas hide their writes, and TorchScript would drop such a call.
            hides = schema.endswith("-> ()") and "!" not in schema
            analysis, tags = "CONSERVATIVE" if hides else "", (torch.Tag.pt2_compliant_tag,)
            name = _library.define(schema, analysis, tags=tags)
            plain = _naming_errors(name, function)
            _library.impl(name, plain, key)
            _protect_lists(name, schema)
            OPERATORS[name] = Operator(name, plain)
        return function

    return decorate


def _operators_of(function: Callable[..., Any]) -> list[str]:
    return [n for n, op in OPERATORS.items() if op.plain.__dict__["__wrapped__"] is function]


def operator(*schemas: str) -> Callable[[Function], Function]:
    """Declares operators that the decorated function implements. Follow with `shape_of`.

    The dispatcher drops trailing arguments that equal the schema's defaults, so the function must
    repeat those defaults.
    """
    return _declare(schemas, "CompositeExplicitAutograd")


def composite(*schemas: str) -> Callable[[Function], Function]:
    """Declares operators made of other ones, which supply the shapes and the gradient."""
    return _declare(schemas, "CompositeImplicitAutograd")


def script_helper(
    schema: str, shapes: Callable[..., Any] | None = None
) -> Callable[[Function], Function]:
    """Lets a program call Python that it could not hold. Users get no such operator.

    Compilers trace through the function, unless `shapes` is there to stand in for it.
    """

    def decorate(function: Function) -> Function:
        HELPERS.append(name := _library.define(schema, tags=(torch.Tag.pt2_compliant_tag,)))
        if shapes is None:
            _library.impl(name, function, "CompositeImplicitAutograd")
        else:
            _library.impl(name, function, "CompositeExplicitAutograd")
            torch.library.register_fake(f"fbgemm::{name}", shapes, lib=_library)
            _skip_autograd(name)
        return function

    return decorate


def shape_of(*plains: Callable[..., Any]) -> Callable[[Function], Function]:
    """Makes the decorated function the shape function of the operators that `plains` implement."""

    def decorate(function: Function) -> Function:
        for plain in plains:
            for name in _operators_of(plain):
                fake = _naming_errors(name, function)
                torch.library.register_fake(f"fbgemm::{name}", fake, lib=_library)
        return function

    return decorate


def traced_as(plain: Callable[..., Any]) -> Callable[[Function], Function]:
    """Makes the compilers see the decorated function instead of the operator.

    They cannot take a result that aliases an argument, nor a change of size in place.
    """

    def decorate(function: Function) -> Function:
        for name in _operators_of(plain):
            op = getattr(torch.ops.fbgemm, name).default
            op.py_impl(torch.DispatchKey.CompositeImplicitAutograd)(_naming_errors(name, function))
        return function

    return decorate


def _register_autograd(name: str, formula: Info | None, otherwise: Callable[..., Any]) -> None:
    kernel = autograd_kernel(getattr(torch.ops.fbgemm, name).default, formula, otherwise)
    _library.impl(name, kernel, "Autograd", with_keyset=True)
    add_autograd_shortcut(name)


def _skip_autograd(name: str) -> None:
    for key in ("AutogradCPU", "AutogradCUDA", "AutogradMeta"):
        _library.impl(name, torch.library.fallthrough_kernel, key)


def without_gradient(plain: Function) -> Function:
    """Lets calls skip autograd, which saves a microsecond. For operators that a module wraps."""
    for name in _operators_of(plain):
        _skip_autograd(name)
    return plain


def gradient_of(
    plain: Callable[..., Any], setup_context: Callable[..., None] | None = None
) -> Callable[[Function], Function]:
    """Makes the decorated function the backward, as in `torch.library.register_autograd`.

    Forward mode and `torch.func` go through `plain` instead, so autograd must be able to follow it.
    """

    def decorate(backward: Function) -> Function:
        for name in _operators_of(plain):
            _register_autograd(name, Info(backward, setup_context), OPERATORS[name].plain)
        return backward

    return decorate


def differentiated_plainly(plain: Function) -> Function:
    """Takes every derivative from the plain implementation. For those that are seldom wanted."""
    for name in _operators_of(plain):
        _register_autograd(name, None, OPERATORS[name].plain)
    return plain


@script_helper(
    "_refuse_gradient(Tensor gradient, str name) -> Tensor", lambda x, _: x.new_empty(())
)
def _refuse_gradient(_: object, name: str) -> NoReturn:
    """An operator, so that a compiled program raises only if it runs its backward pass."""
    refuse(name)


def without_derivative(plain: Function) -> Function:
    """Makes a derivative raise, where PyTorch would warn and take it for zero."""
    for name in _operators_of(plain):
        _register_autograd(name, refusing_formula(name), partial(refuse, name))
    return plain


def autocast_as(like: Literal["bmm", "cat"]) -> Callable[[Function], Function]:
    """Under autocast, floats take its low precision as in `bmm`, or their widest as in `cat`."""

    def decorate(plain: Function) -> Function:
        for name, device in product(_operators_of(plain), ("cpu", "cuda")):
            kernel = autocast_kernel(getattr(torch.ops.fbgemm, name).default, device, like == "bmm")
            _library.impl(name, kernel, f"Autocast{device.upper()}")
        return plain

    return decorate
