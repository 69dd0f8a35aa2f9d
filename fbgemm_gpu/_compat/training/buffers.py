"""The flat buffers of the fused module: each is `<name>_host`, `<name>_dev` or `<name>_uvm`."""

import sys
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor, nn

from fbgemm_gpu._compat.optimizers import Optimizer
from fbgemm_gpu._compat.options import EmbeddingLocation, SplitState
from fbgemm_gpu._compat.placement import buffer_name
from fbgemm_gpu._core.errors import ensure
from fbgemm_gpu._core.tables import Tables, row_extra
from fbgemm_gpu._storage import unified

MEMORIES = ("dev", "host", "uvm")
_PUBLIC_MODULE = "fbgemm_gpu.split_table_batched_embeddings_ops_training"


def apply_split_helper(
    persistent_state_fn: Callable[[str, Tensor], None],
    set_attr_fn: Callable[[str, Any], None],
    current_device: torch.device,
    use_cpu: bool,
    feature_table_map: list[int],
    split: SplitState,
    prefix: str,
    dtype: torch.dtype,
    enforce_hbm: bool = False,
    make_dev_param: bool = False,
    dev_reshape: tuple[int, ...] | None = None,
    uvm_tensors_log: list[str] | None = None,
    uvm_host_mapped: bool = False,
    make_persistent: bool = False,
    preallocated_host_buffer: Tensor | None = None,
) -> None:
    """Makes the zeroed buffers of the state `prefix`, and the lists of where its tables lie.

    Buffers go to `persistent_state_fn`, and parameters and lists to `set_attr_fn`. The training
    module allocates through this name, so a program may replace it to choose the first values.
    """
    for field, kind in (("placements", torch.int32), ("offsets", torch.int64)):
        set_attr_fn(f"{prefix}_physical_{field}", by_table := getattr(split, field))
        by_feature = [by_table[table] for table in feature_table_map]
        described = torch.tensor(by_feature, dtype=kind, device=current_device)
        persistent_state_fn(f"{prefix}_{field}", described)
    for memory in MEMORIES:
        key, size = f"{prefix}_{memory}", getattr(split, f"{memory}_size")
        flat, is_parameter = None, make_dev_param and memory == "dev"
        if memory == "host" and size:
            flat, is_parameter = preallocated_host_buffer, dtype != torch.uint8
            is_parameter &= not make_persistent
            ensure(
                flat is None
                or (
                    (flat.shape, flat.dtype, flat.device) == ((size,), dtype, current_device)
                    and flat.is_contiguous()
                ),
                f"preallocated_host_buffer must be [{size}] contiguous {dtype} on {current_device}",
            )
        is_unified = memory == "uvm" and size > 0 and not enforce_hbm
        if flat is None:
            options = {"on_device": [False], "is_host_mapped": uvm_host_mapped}
            flat = unified.unified_zeros(
                [size], dtype, current_device, options if is_unified else None
            )
        if memory == "dev" and size and dev_reshape:
            flat = flat.view(dev_reshape)
        if is_parameter:
            set_attr_fn(key, nn.Parameter(flat))
        else:
            persistent_state_fn(key, flat)
        if uvm_tensors_log is not None and (is_unified or (memory == "host" and size)):
            uvm_tensors_log.append(key)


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
        self, module: Any, name: str, dtype: torch.dtype, device: torch.device, given: Any
    ) -> str:
        """Registers a buffer, in the memory `given` if any. Returns its attribute."""
        sizes, (location, options) = self.sizes(name, dtype), self.home(name)
        *offsets, size = accumulate(sizes, initial=0)
        memory, is_fused = buffer_name(location), self.optimizer.rule is not None
        totals = [size * (own == memory) for own in MEMORIES]
        split = SplitState(totals[0], totals[1], totals[2], [location] * len(offsets), offsets)
        own, lent = f"{name}_{memory}", {}
        if given is not None:
            ensure(
                (self.location, given.device) == (EmbeddingLocation.HOST, device)
                and (given.numel(), given.dtype, given.is_contiguous()) == (size, dtype, True),
                f"preallocated_host_buffers[{name!r}] must be {size} contiguous {dtype} for HOST "
                f"tables, but is {given.numel()} {given.dtype} on {given.device}",
            )
            if memory == "host":
                lent["preallocated_host_buffer"] = given.detach().view(-1)

        def keep(register: Callable[[str, Any], None], key: str, value: Any) -> None:
            if key != own:
                return register(key, value)
            flat = (value if lent or given is None else given).detach().view(-1)
            if not is_fused:
                module.register_parameter(key, nn.Parameter(flat.view(-1, self.tables.dims[0])))
            elif memory == "host":
                # Autograd never sees it, and the compiler lets a backward pass write to it.
                module.register_parameter(key, nn.Parameter(flat, requires_grad=False))
            else:
                unified.prefer_gpu(flat, sizes, options)
                module.register_buffer(key, flat)

        # Programs replace FBGEMM's public function to choose what a state starts as.
        public = sys.modules.get(_PUBLIC_MODULE)
        helper: Any = getattr(public, "apply_split_helper", apply_split_helper)
        helper(
            *(partial(keep, module.register_buffer), partial(keep, partial(setattr, module))),
            *(device, module.use_cpu, self.tables.feature_table_map, split, name, dtype, False),
            *(not is_fused, None if is_fused else (-1, self.tables.dims[0]), []),
            uvm_host_mapped=bool(options and options["is_host_mapped"]),
            **lent,
        )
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
