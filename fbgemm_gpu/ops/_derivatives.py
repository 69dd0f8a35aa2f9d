"""The kernels that stand above an operator's own: those of autograd and of autocast."""

from collections.abc import Callable
from functools import cache
from typing import Any, NoReturn

import torch
from torch import Tensor
from torch._library.autograd import Info, make_autograd_impl
from torch._ops import OpOverload
from torch.autograd import forward_ad
from torch.utils._pytree import tree_leaves, tree_map_only

from fbgemm_gpu.ops._checks import FLOAT_DTYPES


def _has_tangent(args: tuple[Any, ...]) -> bool:
    return forward_ad._current_level >= 0 and any(
        isinstance(leaf, Tensor) and forward_ad.unpack_dual(leaf).tangent is not None
        for leaf in tree_leaves(args)
    )


def autograd_kernel(
    op: OpOverload, formula: Info | None, otherwise: Callable[..., Any]
) -> Callable[..., Any]:
    """Records `formula` for a backward pass. For other derivatives, autograd follows `otherwise`.

    PyTorch's own wrapper drops tangents and fails under `torch.func`. On small inputs it costs as
    much as a whole native operator, and building it for every operator would slow the import.
    """
    recording = formula and cache(lambda: make_autograd_impl(op, formula))
    redispatch = op._handle.redispatch_boxed
    any_requires_grad, below = torch._C._any_requires_grad, torch._C._after_autograd_keyset

    def kernel(keys: torch.DispatchKeySet, *args: Any, **kwargs: Any) -> Any:
        if _has_tangent(args):
            return otherwise(*args, **kwargs)
        if not (any_requires_grad(*args) and torch.is_grad_enabled()):
            return redispatch(keys & below, *args, **kwargs)
        if not recording or torch._C._are_functorch_transforms_active():
            return otherwise(*args, **kwargs)
        return recording()(keys, *args, **kwargs)

    return kernel


def refuse(name: str, *args: object) -> NoReturn:
    raise NotImplementedError(f"fbgemm::{name} has no derivative. Detach its inputs.")


def refusing_formula(name: str) -> Info:
    """Lets the forward pass run, since most results of such an operator never reach a loss."""

    def save_shapes(ctx: Any, inputs: tuple[Any, ...], output: object) -> None:
        ctx.shapes = tree_map_only(Tensor, Tensor.size, inputs)

    def backward(ctx: Any, *gradients: Any) -> tuple[Any, ...]:
        given = next(x for x in tree_leaves(gradients) if x is not None and x.is_floating_point())
        refusal = torch.ops.fbgemm._refuse_gradient(given, name)

        def gradient(needs: Any, shape: Any) -> Any:
            if isinstance(needs, list):
                return list(map(gradient, needs, shape))
            return refusal.expand(shape) if needs else None

        return tuple(map(gradient, ctx.needs_input_grad, ctx.shapes))

    return Info(backward, save_shapes)


def autocast_kernel(op: OpOverload, device: str, is_product: bool) -> Callable[..., Any]:
    autocast = torch.DispatchKeySet(getattr(torch.DispatchKey, f"Autocast{device.upper()}"))

    def is_eligible(x: object) -> bool:
        return isinstance(x, Tensor) and x.dtype in FLOAT_DTYPES and x.device.type == device

    def kernel(*args: Any) -> Any:
        with torch._C._ExcludeDispatchKeyGuard(autocast):
            if is_product or len({x.dtype for x in tree_leaves(args) if is_eligible(x)}) > 1:
                dtype = torch.get_autocast_dtype(device) if is_product else torch.float32
                args = tree_map_only(is_eligible, lambda x: x.to(dtype), args)
            return op(*args)

    return kernel
