"""Configuration of the storage tiers below memory: back ends, eviction and enrichment."""

import enum
from typing import NamedTuple

from fbgemm_gpu._compat.options.embedding import member_named
from fbgemm_gpu._core.errors import ensure
from fbgemm_gpu._pickling import published_in


class BackendType(enum.IntEnum):
    """Where a key-value table keeps its rows. PS is a parameter server."""

    SSD = 0
    DRAM = 1
    PS = 2
    DRAM_SSD = 3

    @classmethod
    def from_str(cls, key: str) -> "BackendType":
        """The member whose name in lower case is `key`."""
        return member_named(cls, key)


# The fields that each value of an option needs. Those of a strategy hold one entry per table.
_TRIGGER_NEEDS: dict[int, tuple[str, ...]] = {
    0: (),
    1: ("eviction_step_intervals",),
    2: ("eviction_mem_threshold_gb",),
    3: (),
    4: ("training_id_eviction_trigger_count",),
    5: ("eviction_free_mem_threshold_gb", "eviction_free_mem_check_interval_batch"),
}
_STRATEGY_NEEDS: dict[int, tuple[str, ...]] = {
    0: ("ttls_in_mins",),
    1: ("counter_thresholds", "counter_decay_rates"),
    2: ("counter_thresholds", "counter_decay_rates", "ttls_in_mins"),
    3: ("l2_weight_thresholds",),
    4: ("ttls_in_mins",),
    5: (
        "feature_score_counter_decay_rates",
        "training_id_eviction_trigger_count",
        "training_id_keep_count",
        "enable_eviction_for_feature_score_eviction_policy",
        "threshold_calculation_bucket_stride",
        "threshold_calculation_bucket_num",
    ),
}


def _check_needs(policy: "EvictionPolicy", option: str, needs: dict[int, tuple[str, ...]]) -> None:
    choice = getattr(policy, option)
    ensure(choice in needs, f"{option} must be 0 to {max(needs)}, not {choice}")
    values = {name: getattr(policy, name) for name in needs[choice]}
    missing = [name for name, value in values.items() if value is None]
    ensure(not missing, f"{option}={choice} needs {' and '.join(missing)}")
    sizes = {name: len(v) for name, v in values.items() if isinstance(v, list | tuple)}
    ensure(len(set(sizes.values())) <= 1, f"these need one entry per table each: {sizes}")


class EvictionPolicy(NamedTuple):
    """When a key-value table drops rows, and which. Lists hold one entry per table.

    ``eviction_trigger_mode``: 0 never, 1 every few steps, 2 by memory used, 3 on request, 4 by the
    number of ids, 5 by free memory.

    ``eviction_strategy``: 0 by age, 1 by count, 2 by both, 3 by L2 norm, 4 by a timestamp
    threshold, 5 by feature score.
    """

    eviction_trigger_mode: int = 0
    eviction_strategy: int = 0
    eviction_step_intervals: int | None = None
    eviction_mem_threshold_gb: int | None = None
    counter_thresholds: list[int] | None = None
    ttls_in_mins: list[int] | None = None
    counter_decay_rates: list[float] | None = None
    feature_score_counter_decay_rates: list[float] | None = None
    training_id_eviction_trigger_count: list[int] | None = None
    training_id_keep_count: list[int] | None = None
    l2_weight_thresholds: list[float] | None = None
    threshold_calculation_bucket_stride: float | None = 0.2
    threshold_calculation_bucket_num: int | None = 1_000_000
    interval_for_insufficient_eviction_s: int = 600
    interval_for_sufficient_eviction_s: int = 60
    interval_for_feature_statistics_decay_s: int = 24 * 3600
    meta_header_lens: list[int] | None = None
    eviction_free_mem_threshold_gb: int | None = None
    eviction_free_mem_check_interval_batch: int | None = None
    enable_eviction_for_feature_score_eviction_policy: list[bool] | None = None
    enable_ssd_writeback: bool = False

    def validate(self) -> None:
        """Raises AssertionError unless the trigger and the strategy have the fields they need."""
        _check_needs(self, "eviction_trigger_mode", _TRIGGER_NEEDS)
        if self.eviction_trigger_mode == 1:
            steps = self.eviction_step_intervals
            ensure(steps and steps > 0, f"eviction_step_intervals must be positive, not {steps}")
        if self.eviction_trigger_mode != 0:
            _check_needs(self, "eviction_strategy", _STRATEGY_NEEDS)


class EnrichmentType(enum.IntEnum):
    """The outside service that supplies rows which a table lacks."""

    IGR_LASER_EMBEDDING = 0
    IGR_LASER_SID = 1
    ONEFLOW_OPENTAB_SID = 2
    ONEFLOW_FEATURE_STORE_SID = 3
    IN_MEMORY_TEST_ONLY = 4


class EnrichmentResponseFormat(enum.IntEnum):
    """How that service encodes its answers."""

    JSON = 0
    THRIFT_FLOAT = 1
    THRIFT_INT64 = 2


class EnrichmentPolicy(NamedTuple):
    """How to reach the service that supplies missing rows."""

    enrichment_type: EnrichmentType = EnrichmentType.IGR_LASER_EMBEDDING
    provider_name: str = ""
    client_id: str = ""
    enrichment_dim: int = 0
    response_format: EnrichmentResponseFormat = EnrichmentResponseFormat.JSON
    opentab_tier_name: str = ""
    opentab_payload_ids: str = ""
    opentab_payload_types: str = ""
    opentab_column_group_ids: str = ""
    opentab_vec_payload_indexes: str = ""
    opentab_timeout_ms: int = 5000
    opentab_batch_size: int = 100
    fs_tier: str = ""
    fs_caller_id: str = ""
    fs_timeout_ms: int = 5000
    fs_batch_size: int = 500
    fs_feature_group_id: int = 0
    fs_feature_group_name: str = ""
    fs_feature_name: str = ""
    laser_batch_size: int = 0


class KVZCHParams(NamedTuple):
    """One rank's part of collision-free key-value tables.

    Table t holds the buckets in the half-open range ``bucket_offsets[t]``, each of
    ``bucket_sizes[t]`` ids.
    """

    bucket_offsets: list[tuple[int, int]] | None = None
    bucket_sizes: list[int] | None = None
    enable_optimizer_offloading: bool = False
    backend_return_whole_row: bool = False
    eviction_policy: EvictionPolicy = EvictionPolicy()
    embedding_cache_mode: bool = False
    load_ckpt_without_opt: bool = False
    optimizer_type_for_st: str | None = None
    optimizer_state_dtypes_for_st: frozenset[tuple[str, int]] | None = None
    enrichment_policy: EnrichmentPolicy | None = None
    feature_score_collection_enabled: bool = False

    def validate(self) -> None:
        """Raises AssertionError if the fields contradict each other."""
        ranges, sizes = len(self.bucket_offsets or ()), len(self.bucket_sizes or ())
        ensure(ranges == sizes, f"bucket_offsets has {ranges} entries, but bucket_sizes {sizes}")
        ensure(
            self.enable_optimizer_offloading or not self.backend_return_whole_row,
            "backend_return_whole_row needs enable_optimizer_offloading",
        )
        self.eviction_policy.validate()


class KVZCHTBEConfig(NamedTuple):
    """The settings that all key-value tables of one module share. See `EvictionPolicy`."""

    kvzch_eviction_trigger_mode: int = 2
    eviction_free_mem_threshold_gb: int = 200
    eviction_free_mem_check_interval_batch: int = 1000
    threshold_calculation_bucket_stride: float = 0.2
    threshold_calculation_bucket_num: int | None = 1_000_000
    load_ckpt_without_opt: bool = False
    optimizer_type_for_st: str | None = None
    optimizer_state_dtypes_for_st: frozenset[tuple[str, int]] | None = None
    enrichment_policy: EnrichmentPolicy | None = None


published_in(
    "fbgemm_gpu.tbe.ssd.ssd_config",
    *(BackendType, EvictionPolicy, KVZCHParams, KVZCHTBEConfig),
    *(EnrichmentPolicy, EnrichmentResponseFormat, EnrichmentType),
)
