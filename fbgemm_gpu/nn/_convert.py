"""Puts a model's tables on our kernels."""

import warnings
from collections import defaultdict
from typing import Any, TypeVar

from torch import nn

from fbgemm_gpu.nn._embedding import Embedding, EmbeddingBag, Table

Model = TypeVar("Model", bound=nn.Module)
_OURS: dict[type, type[Table]] = {nn.Embedding: Embedding, nn.EmbeddingBag: EmbeddingBag}


def _obstacle(module: Any, owners: dict[int, dict[str, nn.Module]]) -> str:
    weight = module._parameters.get("weight")
    if weight is None:
        return "its weight is computed, as by a parametrization or by pruning"
    if type(module) not in _OURS or "forward" in vars(module):
        return f"it is a {type(module).__name__} with behaviour of its own"
    if type(weight) is not nn.Parameter:
        return f"its weight is a {type(weight).__name__}"
    for name, owner in owners[id(weight)].items():
        if type(owner) not in _OURS and not isinstance(owner, Table):
            return f"its weight is tied to {name}, whose gradient is dense"
    return ""


def convert(model: Model) -> Model:
    """Turns each `torch.nn.Embedding` and `EmbeddingBag` of a model into ours, in place.

    Parameters, hooks and `state_dict` keys stay as they are. A warning names each module that is
    left alone, and says why.
    """
    owners: dict[int, dict[str, nn.Module]] = defaultdict(dict)
    for path, module in model.named_modules():
        for name, parameter in module.named_parameters(path, recurse=False):
            owners[id(parameter)][name] = module
    for path, module in model.named_modules():
        if not isinstance(module, tuple(_OURS)) or isinstance(module, Table):
            continue
        if reason := _obstacle(module, owners):
            warnings.warn(f"{path or 'the model'} was not converted: {reason}", stacklevel=2)
            continue
        table: Any = module
        table.__class__, table.sparse = _OURS[type(module)], True
        table._adopt()
    return model
