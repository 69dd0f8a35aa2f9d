"""The fused module's state dicts and pickles: ours of every format, and FBGEMM's.

A state dict has FBGEMM's keys, and another only where a resume cannot do without it.
"""

import pickle
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from fbgemm_gpu._compat.placement import buffer_name
from fbgemm_gpu._compat.saved_cache import absorb_saved_cache
from fbgemm_gpu._compat.training.buffers import MEMORIES
from fbgemm_gpu._core import accumulation
from fbgemm_gpu._core.module import StateDict, differs
from fbgemm_gpu._core.saving import STAMP, resizable
from fbgemm_gpu.kernels import mirrors

if TYPE_CHECKING:
    from fbgemm_gpu._compat.training.module import SplitTableBatchedEmbeddingBagsCodegen as Module

_NFP8 = (torch.float8_e4m3fn, torch.float8_e4m3fnuz)
_OF_FORMAT_1 = (
    *(
        "_weights_type",
        "_output_type",
        "_width",
        "_reads_step",
        "_has_schedule",
        "_is_accumulating",
    ),
    *("_rounding", "timesteps_prefetched", "lxu_cache_locations", "lxu_cache_locations_list"),
    *("lxu_cache_locking_counter", "total_cache_hash_size"),
)


def _latest_update(module: "Module") -> int | None:
    """FBGEMM's counting optimizers do not save their step, but their rows show it."""
    if module._optimizer.saves_steps or "prev_iter" not in module._flat_names:
        return None
    previous = module._flat("prev_iter")
    return None if previous.is_meta or not previous.numel() else int(previous.max())


def further_entries(module: "Module") -> dict[str, Tensor]:
    entries = {}
    if module._rounds_at_random():
        entries["rounding"] = module.rounding
    if module.gradient_accumulation_steps > 1 or module._accumulator.pending:
        entries["accumulated_gradients"] = resizable(module.accumulated_gradients)
    if (latest := _latest_update(module)) is not None and latest != int(module.iter):
        entries["iter"] = module.iter
    return entries


def prepare_to_load(module: "Module", stored: StateDict, notes: dict[str, Any]) -> list[str]:
    """As `TableModule._prepare_to_load`. It also loads what is not a parameter or saved buffer."""
    own = module._descriptions()
    moved = [
        name
        for name in module._flat_names
        if (key := f"{name}_placements") in stored and differs(stored[key], own[key])
    ]
    exempt = ("lxu_cache_weights", "table_wise_cache_miss", *(f"{name}_" for name in moved))
    problems = (
        absorb_saved_cache(stored, module._tables)
        or module._shape_mismatches(stored, *exempt)
        or module._mismatches(stored, "D_offsets", "hash_size_cumsum", "rows_per_table")
    )
    pieces = {name: _tables_in(stored, name, module, problems) for name in moved if not problems}
    rounding = stored.pop("rounding", None)
    if rounding is not None and (rounding.shape, rounding.dtype) != ((2,), torch.int64):
        problems.append("rounding must be two int64: a seed and a count")
    try:
        data = stored.pop("accumulated_gradients", torch.empty(0))
        passes = accumulation.unpacked(data.as_subclass(Tensor))
    except (RuntimeError, TypeError, ValueError, OSError, pickle.UnpicklingError) as error:
        problems.append(f"accumulated_gradients cannot be read: {error}")
    if problems or not stored:
        return problems

    _adopt_nfp8_flavour(module, stored)
    for name, tables in pieces.items():
        flat = module._flat(name).detach().view(-1)
        for target, table in zip(flat.split([len(t) for t in tables]), tables, strict=True):
            target.copy_(table)
    tensors = module._parameters | module._buffers
    stored |= {key: tensors[key] for key in stored if key.startswith(exempt) and key in tensors}
    if rounding is None and "rounding" in notes:  # format 1 had it there
        rounding = torch.tensor(notes["rounding"], device="cpu")
    if rounding is not None and not rounding.is_meta:
        mirrors.settle(module.rounding)
        mirrors.refresh(module.rounding.copy_(rounding))
    if not module._optimizer.saves_steps:
        _load_steps(module, stored, notes)
    module._accumulator.pending = passes
    return []


def _load_steps(module: "Module", stored: StateDict, notes: dict[str, Any]) -> None:
    """Metadata may be that of the module which a loader filled, so tensors come first."""
    steps = stored.pop("iter", None)
    previous = [stored[key] for key in stored if key.rpartition("_")[0] == "prev_iter"]
    previous = [flat for flat in previous if flat.is_floating_point() and flat.numel()]
    if steps is None and previous and notes.get(STAMP) != 1:
        steps = previous[0].max()
    if steps is None or steps.is_meta:
        steps = notes.get("iter")
    if steps is not None:
        if module.iter.is_meta and notes.get("assign_to_params_buffers"):
            module.iter = torch.empty_like(module.iter, device="cpu")
        module.iter.fill_(int(steps))


def _tables_in(stored: StateDict, name: str, module: "Module", problems: list[str]) -> list[Tensor]:
    """Finds each table in a checkpoint that kept it in other memory, as a GPU's does."""
    placements, offsets = (
        stored.get(f"{name}_{key}", torch.empty(0)).flatten().tolist()
        for key in ("placements", "offsets")
    )
    by_feature = zip(placements, offsets, strict=False)
    places, tables = dict(zip(module.feature_table_map, by_feature, strict=False)), []
    for table, size in enumerate(module._flats().sizes(name, module._flat(name).dtype)):
        location, offset = places.get(table, (module._location, -1))
        source = stored.get(key := f"{name}_{buffer_name(location)}", torch.empty(0)).flatten()
        if not 0 <= offset <= len(source) - size:
            problems.append(f"{key} in the checkpoint lacks the {size} elements of table {table}")
        tables.append(source[offset : offset + size])
    return tables


def _adopt_nfp8_flavour(module: "Module", stored: StateDict) -> None:
    """Each flavour has values that the other lacks, so the module takes the checkpoint's."""
    keys = [f"weights_{memory}" for memory in MEMORIES]
    for dtype in {stored[key].dtype for key in keys if key in stored and stored[key].numel()}:
        if dtype in _NFP8 and module._own_weights().dtype in _NFP8:
            for tensor in (getattr(module, key) for key in keys):
                tensor.data = tensor.data.view(dtype)


def upgraded_pickle(state: dict[str, Any]) -> dict[str, Any]:
    if state[STAMP] > 1:
        return state
    buffers = dict(state["_buffers"])
    if state["_is_accumulating"]:  # a step was counted at its first lookup
        buffers["iter"] = buffers["iter"] - 1
    buffers["skipped_rows"] = torch.zeros_like(buffers["iter"])
    has_averages = state["_has_schedule"] and not state["_max_counter_period"]
    return {name: value for name, value in state.items() if name not in _OF_FORMAT_1} | {
        "_buffers": buffers,
        "_non_persistent_buffers_set": state["_non_persistent_buffers_set"] | {"skipped_rows"},
        "_passes": [(1, *batch, gradient) for batch, gradient in state["_passes"]],
        "_schedule": state["_schedule"] if has_averages else None,
        "_cache_options": state.get("_cache_options"),
        "_state_options": state.get("_state_options"),
        "_frozen": None,
        "rounding": state["_rounding"],
    }
