"""FBGEMM's older import path for tables on SSDs."""

from fbgemm_gpu.tbe.ssd import (
    ASSOC,
    SSDIntNBitTableBatchedEmbeddingBags,
    SSDTableBatchedEmbeddingBags,
)
