import copy
from typing import Any

from torch import Tensor, nn

from fbgemm_gpu._core.errors import ensure
from fbgemm_gpu.deploy import _tables
from fbgemm_gpu.deploy._node import Node


def _node_for(module: nn.Module, path: str) -> Node | None:
    if node := _tables.node_for(module, path):
        return node
    if any(kind.__module__.startswith("torchrec.") for kind in type(module).__mro__):
        from fbgemm_gpu.deploy import _collections

        return _collections.node_for(module, path)
    return None


def replace_sparse_modules(model: nn.Module) -> nn.Module:
    """A copy of `model` for ``torch.export``, in which each embedding module is one operator.

    Those are this library's table modules and TorchRec's unsharded collections, which may be on
    the meta device. Their tensors stay out of the program. The copy shares all other tensors with
    `model`, which is left as it is.
    """
    copies: dict[int, Any] = {}
    replaced: list[str] = []
    for path, module in model.named_modules():
        if any(not outer or path.startswith(f"{outer}.") for outer in replaced):
            continue
        if node := _node_for(module, path):
            copies[id(module)] = node
            replaced.append(path)
            continue
        own = (*module._parameters.values(), *module._buffers.values(), *vars(module).values())
        copies |= {id(tensor): tensor for tensor in own if isinstance(tensor, Tensor)}
    ensure(replaced, f"{type(model).__name__} holds no embedding module that can be a graph node")
    return copy.deepcopy(model, copies)
