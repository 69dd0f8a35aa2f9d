"""The flat buffers of the fused module: each is `<name>_host`, `<name>_dev` or `<name>_uvm`."""

from collections.abc import Callable
from dataclasses import dataclass
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor, nn

from fbgemm_gpu._compat.optimizers import Optimizer
from fbgemm_gpu._compat.options import EmbeddingLocation
from fbgemm_gpu._compat.placement import buffer_name
from fbgemm_gpu._core.errors import ensure
from fbgemm_gpu._core.tables import Tables, row_extra
from fbgemm_gpu._storage import unified

MEMORIES = ("dev", "host", "uvm")


@dataclass
class FlatBuffers:
    """The options are those of unified memory: for all tables, and for states without theirs."""

    tables: Tables
    optimizer: Optimizer
    location: EmbeddingLocation
    options: dict[str, Any] | None
    state_options: dict[str, Any] | None

    def home(self, name: str) -> tuple[EmbeddingLocation, Any]:
        """A buffer's location, and its options if that is unified memory."""
        state, options = self.optimizer.states.get(name), self.options
        if state is not None and state.is_rowwise:
            return EmbeddingLocation.DEVICE if options else self.location, None
        options = options if state is None else self.state_options or options
        return EmbeddingLocation.MANAGED if options else self.location, options

    def sizes(self, name: str, dtype: torch.dtype) -> list[int]:
        is_rowwise = name != "weights" and self.optimizer.states[name].is_rowwise
        return self.tables.sizes(is_rowwise, row_extra(dtype))

    def allocate(
        self, module: nn.Module, name: str, dtype: torch.dtype, device: torch.device, given: Any
    ) -> str:
        """Registers a buffer, in the memory `given` if any. Returns its attribute."""
        sizes, (location, options) = self.sizes(name, dtype), self.home(name)
        *offsets, size = accumulate(sizes, initial=0)
        setattr(module, f"{name}_physical_offsets", offsets)
        setattr(module, f"{name}_physical_placements", [location] * len(offsets))
        if given is None:
            flat = unified.unified_zeros(sizes, dtype, device, options)
        else:
            ensure(
                (self.location, given.device) == (EmbeddingLocation.HOST, device)
                and (given.numel(), given.dtype, given.is_contiguous()) == (size, dtype, True),
                f"preallocated_host_buffers[{name!r}] must be {size} contiguous {dtype} for HOST "
                f"tables, but is {given.numel()} {given.dtype} on {given.device}",
            )
            flat = given.detach().view(-1)
        own = f"{name}_{buffer_name(location)}"
        for key in (f"{name}_{memory}" for memory in MEMORIES):
            if key != own:
                module.register_buffer(key, flat.new_empty(0))
            elif self.optimizer.rule is None:
                module.register_parameter(key, nn.Parameter(flat.view(-1, self.tables.dims[0])))
            elif key.endswith("host"):
                # Autograd never sees it, and the compiler lets a backward pass write to it.
                module.register_parameter(key, nn.Parameter(flat, requires_grad=False))
            else:
                module.register_buffer(key, flat)
        return own

    def converted(self, name: str, flat: Tensor, convert: Callable[[Tensor], Tensor]) -> Tensor:
        """``convert(flat)``, in the buffer's own kind of memory."""
        if options := self.home(name)[1]:
            return unified.converted(flat, convert, self.sizes(name, flat.dtype), options)
        return convert(flat)


def keeping_type(tensor: Tensor, convert: Callable[[Tensor], Tensor]) -> Callable[..., Tensor]:
    """`half()` and its kin convert the weights, but the optimizer's state keeps its type."""
    model = convert(tensor.detach()[:0])
    return convert if model.dtype == tensor.dtype else lambda part: part.to(model.device)
