"""Finds the interaction of a hand-written model as it runs, by what its calls compute.

Each substitute gives what the call would have given, with the same place in autograd's graph. So
nothing is traced, and control flow, hooks and writes in place act as they did.
"""

import math
import re
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.graph import get_gradient_edge
from torch.overrides import TorchFunctionMode

from fbgemm_gpu import _native
from fbgemm_gpu.ops._checks import FLOAT_DTYPES

ops = torch.ops.fbgemm

# Watching costs about a microsecond for each call into PyTorch, so a module that shows nothing to
# replace in this many training steps is left alone.
_STEPS_OF_PATIENCE = 3
# Below this many elements, a kernel's call takes longer than the copies that it saves.
_FEWEST_MULTIPLIED = 1 << 17
# With a shorter side than this, listing the terms of a product takes what skipping zeros saves.
_FEWEST_SKIPPING = 128
_ROW_PRODUCTS = re.compile(r"(\w|\.\.\.)(\w)(\w),\1(\w)\3->\1\2\4")


def suit_kernels(*tensors: Any) -> bool:
    return not torch._C._are_functorch_transforms_active() and all(
        type(x) in (Tensor, nn.Parameter)
        and (x.device.type, x.layout, x.is_nested) == ("cpu", torch.strided, False)
        and x.dtype in FLOAT_DTYPES
        for x in tensors
    )


def product_dtype(first: Tensor, second: Tensor) -> torch.dtype:
    if torch.is_autocast_enabled("cpu"):
        return torch.get_autocast_dtype("cpu")
    return torch.promote_types(first.dtype, second.dtype)


def skipping_linear(x: Any, weight: Any, bias: Any = None, relu: bool = False) -> Tensor | None:
    """A ReLU leaves zeros in the next layer's input, and in the last one's gradient."""
    # With wider vectors, loading a weight for each multiplication may cost what skipping saves.
    if torch.compiler.is_compiling() or _native.instruction_set() != "avx2":
        return None
    given = (x, weight) if bias is None else (x, weight, bias)
    if not suit_kernels(*given) or torch.is_autocast_enabled("cpu") or not weight.requires_grad:
        return None
    if x.dim() != 2 or weight.dim() != 2 or any(own.dtype != torch.float32 for own in given):
        return None
    (rows, inputs), (outputs, width) = x.shape, weight.shape
    is_worth = min(rows, inputs, outputs) >= _FEWEST_SKIPPING
    fits = inputs == width and (bias is None or bias.shape == (outputs,))
    return ops._skipping_product.default(x, weight.T, bias, relu) if is_worth and fits else None


def _is_transpose(view: Tensor, of: Tensor) -> bool:
    """Whether it is so to autograd as well, and nobody waits for its gradient."""
    node = view.grad_fn
    if node is None or node.name() not in ("TransposeBackward0", "PermuteBackward0"):
        return False
    if not of.requires_grad or view.retains_grad or view._backward_hooks:
        return False
    edge, mirror = get_gradient_edge(of), of.detach().mT
    is_source = node.next_functions[0] == (edge.node, edge.output_nr)
    return is_source and view.is_set_to(mirror)


class _Substitutes(TorchFunctionMode):
    def __init__(self) -> None:
        super().__init__()
        self.count = 0
        self.products_shape: torch.Size | None = None

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        rule = None if kwargs or torch.compiler.is_compiling() else _RULES.get(func)
        # A checkpoint repeats its calls outside this mode, and must save the same tensors again.
        is_free = rule and not torch._C._autograd._top_saved_tensors_default_hooks(True)
        if rule and is_free and (result := rule(self, *args)) is not None:
            self.count += 1
            return result
        return func(*args, **(kwargs or {}))

    def all_products(self, vectors: Tensor) -> Tensor:
        """``vectors @ vectors.mT``, whose gradient takes one product in place of two."""
        samples, count, _ = vectors.shape
        none, pairs = vectors.new_empty(samples, 0), torch.arange(count * count, device="cpu")
        flat = ops._dot_interaction.default(none, vectors, pairs, product_dtype(vectors, vectors))
        self.products_shape = torch.Size((samples, count, count))
        # A view of a custom operator's result could not be written in place.
        return torch.ops.aten._unsafe_view(flat, self.products_shape)

    def product(self, *args: Any) -> Tensor | None:
        if len(args) == 2 and suit_kernels(*args) and args[0].dim() == args[1].dim() == 3:
            return self.all_products(args[0]) if _is_transpose(args[1], args[0]) else None
        return None

    def einsum(self, equation: object, *operands: Any) -> Tensor | None:
        if len(operands) != 2 or operands[0] is not operands[1] or not suit_kernels(operands[0]):
            return None
        letters = _ROW_PRODUCTS.fullmatch(str(equation).replace(" ", ""))
        is_products = letters and len(set(letters.groups())) == 4 and operands[0].dim() == 3
        # Along one column, `einsum` makes no product, and so does not follow autocast.
        return self.all_products(operands[0]) if is_products and operands[0].shape[2] > 1 else None

    def selection(self, products: Tensor, index: object) -> Tensor | None:
        """``products[:, i, j]`` or ``products[:, mask]``, whose gradient PyTorch is slow at."""
        if not isinstance(index, tuple) or len(index) < 2 or not suit_kernels(products):
            return None
        if products.shape != self.products_shape or not _is_whole(index[0]):
            return None
        if not all(isinstance(x, list) or (type(x) is Tensor and x.dim()) for x in index[1:]):
            return None
        if sum(x.dim() if _is_mask(x) else 1 for x in index[1:]) != 2:
            return None
        samples, count, _ = products.shape
        places = torch.arange(count * count, device="cpu").view(1, count, count)[index]
        chosen = products.flatten(1).gather(1, places.flatten(1).expand(samples, -1))
        return chosen.view(samples, *places.shape[1:])

    def multiplication(self, *args: Any) -> Tensor | None:
        """A cross layer's, under autocast: PyTorch would copy the narrower side, each way."""
        if len(args) != 2 or not suit_kernels(*args):
            return None
        first, mixed = args
        if first.dtype == mixed.dtype or first.dim() != 2 or first.shape != mixed.shape:
            return None
        is_worth = first.numel() >= _FEWEST_MULTIPLIED
        is_dense = first.is_contiguous() and mixed.is_contiguous()
        return ops._cross.default(first, mixed, None, None) if is_worth and is_dense else None


def _is_whole(index: object) -> bool:
    return index is ... or (isinstance(index, slice) and index == slice(None))


def _is_mask(index: object) -> bool:
    return isinstance(index, Tensor) and index.dtype == torch.bool


_RULES: dict[object, Any] = {
    torch.bmm: _Substitutes.product,
    torch.matmul: _Substitutes.product,
    Tensor.bmm: _Substitutes.product,
    Tensor.matmul: _Substitutes.product,
    Tensor.__matmul__: _Substitutes.product,
    torch.einsum: _Substitutes.einsum,
    Tensor.__getitem__: _Substitutes.selection,
    nn.functional.linear: lambda _, *args: skipping_linear(*args),
    torch.mul: _Substitutes.multiplication,
    Tensor.mul: _Substitutes.multiplication,
    Tensor.__mul__: _Substitutes.multiplication,
}


def run_with_substitutes(
    module: nn.Module, forward: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]
) -> Any:
    if torch.compiler.is_compiling() or not torch.is_grad_enabled():
        return forward(module, *args, **kwargs)
    patience = vars(module).get("_fusion_patience", _STEPS_OF_PATIENCE)
    if patience == 0:
        return forward(module, *args, **kwargs)
    with _Substitutes() as substitutes:
        result = forward(module, *args, **kwargs)
    vars(module)["_fusion_patience"] = math.inf if substitutes.count else patience - 1
    return result
