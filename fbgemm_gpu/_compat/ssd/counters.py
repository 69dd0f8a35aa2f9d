"""The names of the counters of FBGEMM's stores, which its reporters' keys are made from."""

from enum import Enum

from fbgemm_gpu._pickling import published_in

_PHASES = ["allocate", "cache_copy", "lookup_cache", "acquire_lock"]
_READS = ["sharding", "cache_hit_copy", "fill_row_storage", "lookup_cache", "acquire_lock"]


def _writes(name: str) -> list[str]:
    phases = [f"{name}_write_{phase}_duration" for phase in _PHASES]
    return [f"{name}_write_duration", *phases, f"{name}_write_missing_load"]


# In the order of FBGEMM's list of values.
_MEMORY = [
    *("read_duration", *(f"read_{phase}_duration" for phase in _READS), "read_missing_load"),
    *("write_sharing_duration", *_writes("fwd_l1_eviction"), *_writes("bwd_l1_cnflct_miss")),
    *("kv_allocated_bytes", "kv_actual_used_chunk_bytes", "kv_num_rows", "kv_read_counts"),
    *("metadata_write_sharding_total_duration", "metadata_write_total_duration"),
    *(f"metadata_write_{p}_avg_duration" for p in ("allocate", "lookup_cache", "acquire_lock")),
    *("metadata_write_cache_miss_avg_count", "read_metadata_total_duration"),
    "read_metadata_sharding_total_duration",
    *(
        f"read_metadata_{phase}_avg_duration"
        for phase in ("cache_hit_copy", "lookup_cache_total", "acquire_lock")
    ),
    *("read_metadata_load_size", "read_hit_count", "read_miss_count"),
]
_ENRICHMENT = ["enrichment_query_count", "enrichment_empty_count"]
_DISK = ["num_lookups", "num_hits", "num_writes", "num_ids", "total_rows_written"]

DramKvPerfStat = Enum(  # type: ignore[misc]
    "DramKvPerfStat",
    {name.upper(): f"dram_{name}" for name in _MEMORY} | {n.upper(): n for n in _ENRICHMENT},
    type=str,
)
DramSsdPerfStat = Enum(  # type: ignore[misc]
    "DramSsdPerfStat", {f"ssd_{name}".upper(): f"ssd_{name}" for name in _DISK}, type=str
)


def parse_dram_kv_perf_stats(raw_stats: list[float]) -> dict[Enum, float]:
    """Names a list of values. A short one leaves the last names out."""
    return dict(zip(DramKvPerfStat, raw_stats, strict=False))


published_in("fbgemm_gpu.tbe.ssd.training", DramKvPerfStat, DramSsdPerfStat)
