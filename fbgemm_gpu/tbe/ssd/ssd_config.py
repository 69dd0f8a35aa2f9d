"""FBGEMM's import path for the storage tiers' configuration, which its pickles name."""

from fbgemm_gpu._compat.options.storage import (
    BackendType,
    EnrichmentPolicy,
    EnrichmentResponseFormat,
    EnrichmentType,
    EvictionPolicy,
    KVZCHParams,
    KVZCHTBEConfig,
)
