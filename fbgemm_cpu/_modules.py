"""A linear layer with packed weights, and the conversion of a whole model."""

from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from fbgemm_cpu._functions import direct_linear, packed_linear
from fbgemm_cpu._packed import PackedWeights, pack
from fbgemm_gpu._pickling import PickledModule
from fbgemm_gpu.ops._checks import InputError, require

PRECISIONS = ("int8_dynamic", "int8", "int4", "fp16", "bf16", "bf16_dynamic")

Model = TypeVar("Model", bound=nn.Module)


class _LazyWeight(Tensor):
    """Unpacks only when it is computed with: models often read just `weight.dtype` on each call.

    Being a subclass, it also keeps `nn.TransformerEncoder` off the path that bypasses its layers.
    """

    packed: Tensor

    @staticmethod
    def __new__(cls, packed: Tensor, shape: tuple[int, int], dtype: torch.dtype) -> "_LazyWeight":
        weight = Tensor._make_wrapper_subclass(cls, shape, dtype=dtype, device=packed.device)
        weight.packed = packed
        return weight

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        with torch._C.DisableTorchFunctionSubclass():
            return func(*args, **(kwargs or {}))

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        if func is torch.ops.aten.detach.default:
            return cls(args[0].packed, args[0].shape, args[0].dtype)
        is_written = func._schema.is_mutable and isinstance(args[0], cls)
        require(not is_written, "packed weights are read-only: use load_state_dict")
        args, kwargs = tree_map_only(
            cls, lambda lazy: PackedWeights(lazy.packed).unpack().to(lazy.dtype), (args, kwargs)
        )
        return func(*args, **(kwargs or {}))


class Linear(PickledModule):
    """`torch.nn.Linear` for inference, with packed low-precision weights.

    A new layer holds zeros. Fill it with ``load_state_dict``, which takes its own state or that of
    a `torch.nn.Linear`, or make it with `from_float`.

    Args:
        precision: "int8_dynamic" quantizes the weights, and each row of the input as it comes.
            "bf16_dynamic" rounds both to BF16. "int8", "int4", "fp16" and "bf16" round only the
            weights.
        group_size: for "int4", as in `pack`.
        relu: applies ReLU in the same pass.

    >>> layer = Linear.from_float(torch.nn.Linear(8, 3), "int4")
    >>> layer(torch.ones(5, 8)).shape
    torch.Size([5, 3])
    """

    packed_weight: Tensor
    bias: Tensor | None

    def __init__(
        self,
        in_features: int,
        out_features: int,
        bias: bool = True,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
        *,
        precision: str = "int8_dynamic",
        group_size: int | None = None,
        relu: bool = False,
    ) -> None:
        super().__init__()
        self.in_features, self.out_features = in_features, out_features
        self.precision, self.group_size, self.relu = precision, group_size, relu
        self._weight_dtype = dtype or torch.float32
        zeros = torch.zeros(1, in_features, device="cpu").expand(out_features, -1)
        self.register_buffer("packed_weight", self._pack(zeros).to(device))
        self.register_buffer("bias", torch.zeros(out_features, device=device) if bias else None)

    @classmethod
    def from_float(
        cls,
        layer: nn.Linear,
        precision: str = "int8_dynamic",
        *,
        group_size: int | None = None,
        relu: bool = False,
    ) -> "Linear":
        """A packed copy of `layer`."""
        weight = layer.weight
        packed = cls(0, 0, False, precision=precision, group_size=group_size, relu=relu)
        packed.out_features, packed.in_features = weight.shape
        packed.packed_weight, packed._weight_dtype = packed._pack(weight), weight.dtype
        if layer.bias is not None:
            packed.bias = layer.bias.detach().to(torch.float32, copy=True)
        return packed.train(layer.training)

    def _pack(self, weight: Tensor) -> Tensor:
        precision = self.precision
        known = ", ".join(PRECISIONS)
        require(precision in PRECISIONS, f"precision must be one of {known}, not {precision!r}")
        packed = pack(weight, precision.removesuffix("_dynamic"), group_size=self.group_size)
        self.group_size = packed.group_size
        # An empty product refuses a layer that is too wide now, rather than on its first call.
        no_rows = weight.detach()[:0]
        packed_linear(no_rows, packed.data, len(weight), None, "dynamic" in precision, False)
        return packed.data

    @property
    def weight(self) -> Tensor:
        """The rounded weights, read-only. Each use of their values unpacks them."""
        shape = (self.out_features, self.in_features)
        return _LazyWeight(self.packed_weight, shape, self._weight_dtype)

    def forward(self, input: Tensor) -> Tensor:
        dynamic = "dynamic" in self.precision
        packed, outputs, bias = self.packed_weight, self.out_features, self.bias
        if not torch.jit.is_scripting() and not torch.compiler.is_compiling():
            return direct_linear(input, packed, outputs, bias, dynamic, self.relu)
        return packed_linear(input, packed, outputs, bias, dynamic, self.relu)

    def extra_repr(self) -> str:
        return (
            f"in_features={self.in_features}, out_features={self.out_features}, "
            f"bias={self.bias is not None}, precision={self.precision}"
            + (", relu=True" if self.relu else "")
        )

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> "Linear":
        self._weight_dtype = fn(torch.empty(0, dtype=self._weight_dtype)).dtype
        return super()._apply(fn, recurse)

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        if type(self.packed_weight) is Tensor and not self.packed_weight.is_meta:
            PackedWeights(self.packed_weight)

    def _load_from_state_dict(self, state: dict[str, Any], prefix: str, *rest: Any) -> None:
        key, errors = f"{prefix}packed_weight", rest[-1]
        try:
            if key not in state and f"{prefix}weight" in state:
                state[key] = self._pack(state.pop(f"{prefix}weight"))
            if key in state:
                self._check_fit(PackedWeights(state[key]))
        except RuntimeError as error:
            errors.append(f"{key}: {error}")
        else:
            super()._load_from_state_dict(state, prefix, *rest)

    def _check_fit(self, packed: PackedWeights) -> None:
        format = self.precision.removesuffix("_dynamic")
        wanted = (format, self.out_features, self.in_features, self.group_size)
        given = (packed.format, packed.out_features, packed.in_features, packed.group_size)
        names = "(format, out_features, in_features, group_size)"
        require(given == wanted, f"the layer's {names} is {wanted}, but the weights' is {given}")


def convert(
    model: Model,
    precision: str = "int8_dynamic",
    *,
    group_size: int | None = None,
    skip: Callable[[str, nn.Linear], bool] | None = None,
) -> Model:
    """Replaces each `torch.nn.Linear` of `model` with a `Linear`, in place, and returns the model.

    Subclasses and layers with forward hooks stay as they are, since they may compute something
    else, and so do those for which ``skip(name, layer)`` is true. If a layer cannot be converted,
    none is. A model that is itself a linear layer is left alone, and its replacement is returned.

    >>> convert(torch.nn.Sequential(torch.nn.Linear(4, 2)))[0]
    Linear(in_features=4, out_features=2, bias=True, precision=int8_dynamic)
    """
    converted: dict[nn.Module, Linear] = {}
    places = {}
    for name, layer in model.named_modules(remove_duplicate=False):
        if type(layer) is not nn.Linear or layer._forward_hooks or layer._forward_pre_hooks:
            continue
        if skip is not None and skip(name, layer):
            continue
        if layer not in converted:
            try:
                converted[layer] = Linear.from_float(layer, precision, group_size=group_size)
            except RuntimeError as error:
                raise InputError(f"layer {name!r} cannot be converted: {error}") from error
        places[name] = converted[layer]
    if "" in places:
        return places[""]  # type: ignore[return-value]
    for name, replacement in places.items():
        model.set_submodule(name, replacement)
    return model
