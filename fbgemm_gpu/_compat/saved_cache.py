"""FBGEMM's state dict of cached tables holds the cache, which may be newer than the tables."""

from typing import Any

import torch

from fbgemm_gpu._core.tables import Tables

_BOOKKEEPING = (
    *("cache_hash_size_cumsum", "cache_index_table_map", "total_cache_hash_size"),
    *("lxu_cache_state", "lxu_state", "lxu_cache_locking_counter", "lxu_cache_miss_timestamp"),
    *("cache_miss_counter", "uvm_cache_stats", "local_uvm_cache_stats"),
)


def drop_saved_cache(stored: dict[str, Any]) -> None:
    for name in _BOOKKEEPING:
        stored.pop(name, None)


def absorb_saved_cache(stored: dict[str, Any], tables: Tables) -> list[str]:
    """Writes the saved lines to a copy of the saved tables. Returns why it cannot, if so."""
    names = "lxu_cache_state", "lxu_cache_weights", "cache_hash_size_cumsum", "weights_offsets"
    if all(name in stored for name in (*names, "weights_uvm")):
        state, lines, firsts, starts = (stored[name] for name in names)
        if lines.numel() and not lines.is_meta:
            features, ids = len(tables.feature_table_map), state.flatten().cpu()
            if (len(ids), firsts.numel(), starts.numel()) != (len(lines), features + 1, features):
                return ["the cache in the checkpoint does not fit these tables"]
            weights = stored["weights_uvm"] = stored["weights_uvm"].to("cpu", copy=True)
            places = zip(firsts.tolist(), starts.tolist(), strict=False)
            for table, (first, start) in dict(zip(tables.feature_table_map, places)).items():  # noqa: B905
                rows, dim = tables.rows[table], tables.dims[table]
                if first < 0:
                    continue
                if not 0 <= start <= len(weights) - rows * dim or lines.shape[1] < dim:
                    return [f"the cache in the checkpoint does not fit table {table}"]
                own = (ids >= first) & (ids < first + rows)
                target = weights[start : start + rows * dim].view(rows, dim)
                values = lines.cpu()[own, :dim].to(weights.dtype)
                target.view(torch.uint8)[ids[own] - first] = values.view(torch.uint8)
    drop_saved_cache(stored)
    return []
