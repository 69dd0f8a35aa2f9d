"""Checks the options of the fused module, and puts them in the form that it keeps."""

from collections.abc import Iterable
from dataclasses import asdict, dataclass, field
from typing import Any

import torch
from torch import Tensor

from fbgemm_gpu._compat import options as c
from fbgemm_gpu._compat.cache_views import cache_options
from fbgemm_gpu._compat.options.cache import DEFAULT_ASSOC, MultiPassPrefetchConfig
from fbgemm_gpu._compat.options.formats import SparseType
from fbgemm_gpu._compat.options.optimizer_types import EmbOptimType
from fbgemm_gpu._compat.placement import FLOAT_OUTPUTS, common_location, device_of
from fbgemm_gpu._core.errors import (
    UsageError,
    ensure,
    finite_number,
    member_of,
    warn_of_no_effect,
    whole_number,
)
from fbgemm_gpu._pickling import published_in
from fbgemm_gpu.ops.tbe._layout import of_fixed_shape
from fbgemm_gpu.ops.tbe.averaging import Schedule


class _UnsupportedError(UsageError, NotImplementedError):
    """Where FBGEMM raises the second."""


@dataclass
class RESParams:
    """The options of raw embedding streaming, which needs a service that only Meta has."""

    res_server_port: int = 0
    res_store_shards: int = 1
    table_names: list[str] = field(default_factory=list)
    table_offsets: list[int] = field(default_factory=list)
    table_sizes: list[int] = field(default_factory=list)
    res_chunk_size: int = 500_000
    res_num_consumers: int = 8
    res_num_uvm_hit_copy_threads: int = 4
    res_num_hbm_copy_threads: int = 4
    res_enabled_tables: list[str] = field(default_factory=list)
    enable_hbm_streaming: bool = False
    res_hbm_drain_interval: int = 1
    res_use_copy_done_token: bool = False


def placement(
    specs: list[Any], device: Any, optimizer: EmbOptimType
) -> tuple[c.EmbeddingLocation, torch.device]:
    kinds = {member_of(c.ComputeDevice, spec[3], "a table's compute device") for spec in specs}
    ensure(len(kinds) == 1, "all tables of a module need the same ComputeDevice")
    if c.ComputeDevice.MTIA in kinds:
        raise NotImplementedError("ComputeDevice.MTIA is not available: use CPU or CUDA")
    on_cpu, locations = c.ComputeDevice.CPU in kinds, [spec[2] for spec in specs]
    device = device_of(device, on_cpu)
    ensure(
        device.type == "meta" or (device.type == "cpu") == on_cpu,
        f"device is {device}, but the tables ask for ComputeDevice.{min(kinds).name}",
    )
    if optimizer != EmbOptimType.NONE:
        return common_location(locations, on_cpu), device
    # The parameter that takes a sparse gradient is `weights_dev` on every device.
    locations = [
        c.EmbeddingLocation.DEVICE if at == c.EmbeddingLocation.HOST else at for at in locations
    ]
    location = common_location(locations, on_cpu=False)
    ensure(location == c.EmbeddingLocation.DEVICE, "optimizer NONE needs HOST or DEVICE tables")
    return location, device


def schedule_of(definition: Any, name: str) -> Tensor:
    """The `schedule` tensor for a definition of an average, or for a dict of its fields."""
    given = definition if isinstance(definition, dict) else asdict(definition)
    fields = {
        key: finite_number(value, f"{name}.{key}", 1 if key in ("step_ema", "step_swap") else 0)
        for key, value in given.items()
    }
    schedule = Schedule(**{"step_swap": fields["step_ema"], **fields})
    return of_fixed_shape(torch.tensor(schedule, dtype=torch.float64, device="cpu"))


def schedule_for(
    kind: EmbOptimType, ensemble: Any, in_place: Any, dims: list[int]
) -> Tensor | None:
    """That of the optimizer's averages, if it has any."""
    schedule = None
    for own, name, given, default in (
        (
            EmbOptimType.ENSEMBLE_ROWWISE_ADAGRAD,
            "ensemble_mode",
            ensemble,
            c.EnsembleModeDefinition,
        ),
        (
            EmbOptimType.EMAINPLACE_ROWWISE_ADAGRAD,
            "emainplace_mode",
            in_place,
            c.EmainplaceModeDefinition,
        ),
    ):
        checked = schedule_of(given or default(), name)
        if kind == own:
            schedule = checked
        elif given:
            warn_of_no_effect(name, f"with optimizer {kind.name}")
    ensure(
        kind != EmbOptimType.EMAINPLACE_ROWWISE_ADAGRAD or all(dim % 2 == 0 for dim in dims),
        f"{kind.name} needs even dimensions, not {dims}",
    )
    return schedule


def checked_precision(given: SparseType, kind: EmbOptimType) -> SparseType:
    precision = member_of(SparseType, given, "weights_precision")
    if precision not in (*FLOAT_OUTPUTS, SparseType.NFP8, SparseType.INT8):
        raise _UnsupportedError(
            f"weights_precision must be FP32, FP16, BF16, NFP8 or INT8, not {precision.name}"
        )
    ensure(
        kind != EmbOptimType.NONE or precision in FLOAT_OUTPUTS,
        f"optimizer NONE needs a weights_precision of FP32, FP16 or BF16, not {precision.name}",
    )
    return precision


def checked_extra(given: Any, kind: EmbOptimType) -> c.UserEnabledConfigDefinition:
    extra = given or c.UserEnabledConfigDefinition()
    if extra.use_writeback_bwd_prehook:
        ensure(
            kind == EmbOptimType.EXACT_SGD,
            f"use_writeback_bwd_prehook needs EXACT_SGD, not {kind.name}",
        )
    elif extra.writeback_first_feature_only:
        warn_of_no_effect("writeback_first_feature_only", "without use_writeback_bwd_prehook")
    return extra


def checked_cache(
    locations: list[Any], sizing: tuple[Any, float, int], multipass: MultiPassPrefetchConfig | None
) -> dict[str, Any] | None:
    """`sizing` is the algorithm, the load factor and the sets."""
    options = cache_options(locations, *sizing, DEFAULT_ASSOC)
    if options and multipass:
        options["passes"] = [
            whole_number(value, f"multipass_prefetch_config.{name}", 1)
            for name, value in multipass._asdict().items()
        ]
    return options


def prefetch_passes(
    multipass_prefetch_config: MultiPassPrefetchConfig | None,
    input_tensor: Tensor,
    output_tensor: Tensor,
) -> list[tuple[Tensor, Tensor, int]]:
    """For each pass of a prefetch: its part of both tensors, and where that starts."""
    passes, least = multipass_prefetch_config or (1, 0)
    if not 1 < passes < (count := len(input_tensor)):
        return [(input_tensor, output_tensor, 0)]
    size = max(-(-count // passes), least)
    starts = range(0, count, size)
    return [(input_tensor[at : at + size], output_tensor[at : at + size], at) for at in starts]


def name_for_logging(table_names: list[str] | None) -> str:
    """One name for a module's tables."""
    if table_names is None:
        return "<Unknown>"
    names = sorted(set(table_names))
    return names[0] if len(names) == 1 else f"<{len(names)} tables>: {names}"


def frozen_flags(given: Iterable[int | str], count: int, names: list[str] | None) -> Tensor | None:
    """TorchRec hands one list to all of its modules, so names of other tables are passed over."""
    flags = torch.zeros(count, dtype=torch.bool, device="cpu")
    for table in [given] if isinstance(given, str) else given:
        if isinstance(table, str):
            ensure(names, f"frozen_tables names {table!r}, but the module has no table_names")
            flags |= torch.tensor([name == table for name in names or ()], device="cpu")
        else:
            number = whole_number(table, "an entry of frozen_tables", 0)
            ensure(number < count, f"frozen_tables has table {number}, but there are {count}")
            flags[number] = True
    return of_fixed_shape(flags) if flags.any() else None


published_in("fbgemm_gpu.tbe.training", RESParams)
