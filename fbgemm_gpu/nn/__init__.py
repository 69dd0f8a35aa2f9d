"""Embedding modules for models written in plain PyTorch."""

from fbgemm_gpu.nn import functional as functional
from fbgemm_gpu.nn._clipping import clip_grad_norm_
from fbgemm_gpu.nn._collection import EmbeddingBagCollection
from fbgemm_gpu.nn._convert import convert
from fbgemm_gpu.nn._dynamic import DynamicEmbedding, DynamicEmbeddingBag
from fbgemm_gpu.nn._dynamic_serving import (
    DeltaStream,
    QuantizedDynamicEmbedding,
    QuantizedDynamicEmbeddingBag,
)
from fbgemm_gpu.nn._embedding import Embedding, EmbeddingBag
from fbgemm_gpu.nn._fuse import fuse

__all__ = [
    "DeltaStream",
    "DynamicEmbedding",
    "DynamicEmbeddingBag",
    "Embedding",
    "EmbeddingBag",
    "EmbeddingBagCollection",
    "QuantizedDynamicEmbedding",
    "QuantizedDynamicEmbeddingBag",
    "clip_grad_norm_",
    "convert",
    "fuse",
]
