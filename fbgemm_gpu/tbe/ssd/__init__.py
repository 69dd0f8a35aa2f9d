"""FBGEMM's import path for tables on SSDs and their configuration."""

from fbgemm_gpu._compat.options.storage import (
    BackendType,
    EnrichmentPolicy,
    EnrichmentResponseFormat,
    EnrichmentType,
    EvictionPolicy,
    KVZCHParams,
    KVZCHTBEConfig,
)
from fbgemm_gpu._compat.ssd.counters import DramKvPerfStat
from fbgemm_gpu._compat.ssd.inference import SSDIntNBitTableBatchedEmbeddingBags
from fbgemm_gpu._compat.ssd.pipeline import ASSOC
from fbgemm_gpu._compat.ssd.resharding import load_key_value_tables, save_key_value_tables
from fbgemm_gpu._compat.ssd.serving import TurboSSDInferenceModule
from fbgemm_gpu._compat.ssd.training import SSDTableBatchedEmbeddingBags
