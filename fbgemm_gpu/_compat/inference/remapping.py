"""The maps from an index to the row that pruning has left of it."""

import math
from collections.abc import Callable
from itertools import accumulate

import torch
from torch import Tensor

from fbgemm_gpu._core.errors import ensure
from fbgemm_gpu._core.tables import Tables
from fbgemm_gpu.ops._segments import check_indices

Remappings = list[Tensor | None]

BUFFERS = (
    "index_remappings_array",
    "index_remappings_array_offsets",
    "index_remapping_hash_table",
    "index_remapping_hash_table_offsets",
    "original_rows_per_table",
)


def _checked(tables: Tables, remappings: Remappings, dtype: torch.dtype) -> list[Tensor]:
    """Each feature's map, which is empty where its table is not pruned."""
    count = len(tables.rows)
    ensure(
        len(remappings) == count,
        f"index_remapping has {len(remappings)} entries, but there are {count} tables",
    )
    maps = []
    for table, (given, rows) in enumerate(zip(remappings, tables.rows, strict=True)):
        name = f"index_remapping[{table}]"
        own = torch.empty(0, dtype=dtype, device="cpu") if given is None else given
        ensure(
            own.dim() == 1 and own.dtype in (torch.int32, torch.int64),
            f"{name} must be 1-D int32 or int64, not {own.dtype} of shape {list(own.shape)}",
        )
        if len(own) and not own.is_meta:
            low, high = map(int, own.aminmax())
            ensure(
                low >= -1 and high < rows,
                f"{name} spans {low} to {high}, outside -1 and the table's {rows} rows",
            )
            ensure(
                max(high, len(own) - 1) <= torch.iinfo(dtype).max,
                f"{name} needs an indices_dtype of torch.int64",
            )
        maps.append(own.to(dtype))
    return tables.by_feature(maps)


def _hash_table(maps: list[Tensor], load_factor: float) -> tuple[Tensor, Tensor]:
    ensure(0 < load_factor <= 1, f"pruning_hash_load_factor must be in (0, 1], not {load_factor}")
    keys = [(own >= 0).nonzero().flatten() for own in maps]
    # A pruned table with no row left still needs a slot, or it would count as not pruned.
    sizes = [
        math.ceil(len(k) / load_factor) + 1 if len(m) else 0
        for k, m in zip(keys, maps, strict=True)
    ]
    slots, bounds = (
        keys[0].new_tensor(list(accumulate(n, initial=0))) for n in (sizes, map(len, keys))
    )
    table = maps[0].new_full((sum(sizes), 2), -1)
    rows = torch.cat([own[kept] for own, kept in zip(maps, keys, strict=True)])
    torch.ops.fbgemm.pruned_hashmap_insert(
        torch.cat(keys).to(table.dtype), rows, bounds, table, slots
    )
    return table, slots


def remapping_buffers(
    tables: Tables,
    remappings: Remappings | None,
    dtype: torch.dtype,
    device: torch.device,
    load_factor: float | None = None,
) -> dict[str, Tensor]:
    """The module's `BUFFERS`: an array, or given a load factor a hash table, or neither."""
    dtypes = (dtype, torch.int64, dtype, torch.int64, torch.int64)
    buffers = {
        name: torch.empty(0, dtype=t, device=device)
        for name, t in zip(BUFFERS, dtypes, strict=True)
    }
    maps = [own.to(device) for own in _checked(tables, remappings, dtype)] if remappings else []
    if not any(map(len, maps)):
        return buffers
    heights = [
        len(own) or rows for own, rows in zip(maps, tables.by_feature(tables.rows), strict=True)
    ]
    buffers["original_rows_per_table"] = torch.tensor(heights, device=device)
    if load_factor is None or device.type == "meta":
        starts = torch.tensor(list(accumulate(map(len, maps), initial=0)), device=device)
        return buffers | dict(zip(BUFFERS[:2], (torch.cat(maps), starts), strict=True))
    return buffers | dict(zip(BUFFERS[2:4], _hash_table(maps, load_factor), strict=True))


def remapped_updates(
    tables: Tensor,
    indices: Tensor,
    data: Tensor,
    strides: Tensor,
    rows_of: Callable[[Tensor, Tensor], Tensor],
) -> tuple[Tensor, Tensor, Tensor]:
    """Updates by index as updates by stored row, without those of pruned indices."""
    sizes = strides[check_indices(tables, "update_table_indices", len(strides))]
    ensure(
        len(tables) == len(indices) and sizes.sum() == len(data),
        f"{len(tables)} table numbers need as many rows and {int(sizes.sum())} bytes, not "
        f"{len(indices)} and {len(data)}",
    )
    rows = rows_of(tables, indices)
    kept = rows >= 0
    return tables[kept], rows[kept], data[kept.repeat_interleave(sizes)]
