"""Reads the specs and options that FBGEMM's table modules share."""

import os
from collections.abc import Sequence
from typing import Any

import torch

from fbgemm_gpu._compat.options import BoundsCheckMode, ComputeDevice, EmbeddingLocation, SplitState
from fbgemm_gpu._compat.options.formats import SparseType
from fbgemm_gpu._core.errors import ensure, member_of

FLOAT_OUTPUTS = (SparseType.FP32, SparseType.FP16, SparseType.BF16)
_MANAGED = EmbeddingLocation.MANAGED, EmbeddingLocation.MANAGED_CACHING


def float_type(given: SparseType, name: str) -> SparseType:
    kind = member_of(SparseType, given, name)
    ensure(kind in FLOAT_OUTPUTS, f"{name} must be FP32, FP16 or BF16, not {kind.name}")
    return kind


def bounds_mode(given: BoundsCheckMode) -> BoundsCheckMode:
    """The argument, unless the environment overrides it."""
    name = "FBGEMM_TBE_BOUNDS_CHECK_MODE"
    if text := os.environ.get(name, "").strip():
        return member_of(BoundsCheckMode, int(text) if text.isdigit() else text, name)
    return member_of(BoundsCheckMode, given, "bounds_check_mode")


def check_fields(embedding_specs: Sequence[Any], *fields: str) -> None:
    for table, spec in enumerate(embedding_specs):
        ensure(
            isinstance(spec, Sequence) and len(spec) == len(fields),
            f"embedding_specs[{table}] must be ({', '.join(fields)}), not {spec!r}",
        )


def device_of(device: str | int | torch.device | None, on_cpu: bool) -> torch.device:
    if device is not None:
        return torch.device(device)
    if on_cpu:
        return torch.device("cpu")
    ensure(
        torch.cuda.is_available(), "the tables ask for a GPU, but there is none: use HOST and CPU"
    )
    return torch.device("cuda", torch.cuda.current_device())


def common_location(locations: Sequence[Any], on_cpu: bool) -> EmbeddingLocation:
    """The one location of a module's tables."""
    members = [member_of(EmbeddingLocation, where, "a table's location") for where in locations]
    is_managed = bool(set(members) & set(_MANAGED))
    if on_cpu and is_managed:
        # On the CPU unified memory is ordinary memory, as is the device's own.
        return EmbeddingLocation.MANAGED
    for table, location in enumerate(members):
        ensure(
            (location == EmbeddingLocation.HOST) == on_cpu,
            f"table {table} is in EmbeddingLocation.{location.name}, but tables are in HOST "
            "exactly when they are computed on the CPU",
        )
        if location == EmbeddingLocation.MTIA:
            raise NotImplementedError(
                f"EmbeddingLocation.MTIA, asked for by table {table}, is not available"
            )
    return EmbeddingLocation.MANAGED if is_managed else members[0]


def unified_options(locations: Sequence[Any], is_host_mapped: bool) -> dict[str, Any] | None:
    """In plain types, for pickles. None if no table is managed."""
    if not any(location in _MANAGED for location in locations):
        return None
    on_device = [bool(location == EmbeddingLocation.DEVICE) for location in locations]
    # Pinned pages could never move to the GPU.
    return {"on_device": on_device, "is_host_mapped": bool(is_host_mapped) and not any(on_device)}


def relocated(specs: list[Any], field: int) -> list[Any]:
    """The specs with the locations that the tables have: TorchRec finds their buffer by those."""
    if len({spec[field] in _MANAGED for spec in specs}) == 1:
        return specs
    return [
        s if s[field] in _MANAGED else (*s[:field], EmbeddingLocation.MANAGED, *s[field + 1 :])
        for s in specs
    ]


def construct_split_state(
    embedding_specs: list[tuple[int, int, EmbeddingLocation, ComputeDevice]],
    rowwise: bool,
    cacheable: bool,
    precision: SparseType = SparseType.FP32,
    int8_emb_row_dim_offset: int = 8,
    placement: EmbeddingLocation | None = None,
) -> SplitState:
    """Lays one state of each table out in the device, host and unified-memory buffers."""
    ends = {"dev": 0, "host": 0, "uvm": 0}
    placements, offsets = [], []
    for rows, dim, own, _ in embedding_specs:
        location = own if placement is None else placement
        if rowwise and location != EmbeddingLocation.HOST:
            location = EmbeddingLocation.DEVICE
        elif location == EmbeddingLocation.MANAGED_CACHING and not cacheable:
            location = EmbeddingLocation.MANAGED
        buffer = buffer_name(location)
        placements.append(location)
        offsets.append(ends[buffer])
        width = dim + int8_emb_row_dim_offset * (precision == SparseType.INT8)
        ends[buffer] += rows if rowwise else rows * width
    return SplitState(ends["dev"], ends["host"], ends["uvm"], placements, offsets)


def buffer_name(location: int) -> str:
    """The ending of the flat buffer that holds the tables of a location."""
    if location in (EmbeddingLocation.HOST, EmbeddingLocation.MTIA):
        return "host"
    return "dev" if location == EmbeddingLocation.DEVICE else "uvm"
