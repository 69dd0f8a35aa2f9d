"""FBGEMM's import path for the converter from training to inference."""

from fbgemm_gpu._compat.converter import SplitEmbInferenceConverter
from fbgemm_gpu._compat.inference.module import IntNBitTableBatchedEmbeddingBagsCodegen
from fbgemm_gpu._compat.options.embedding import ComputeDevice, EmbeddingLocation
from fbgemm_gpu._compat.options.formats import FP8QuantizationConfig, QuantizationConfig, SparseType
from fbgemm_gpu._compat.training.module import SplitTableBatchedEmbeddingBagsCodegen
from fbgemm_gpu._compat.utils.quantize import quantize_embs
