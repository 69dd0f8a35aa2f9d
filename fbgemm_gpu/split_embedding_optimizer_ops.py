"""FBGEMM's import path for the optimizer of sparse gradients."""

from fbgemm_gpu._compat.sparse_optimizer import (
    SplitEmbeddingArgs,
    SplitEmbeddingOptimizerParams,
    SplitEmbeddingRowwiseAdagrad,
)
