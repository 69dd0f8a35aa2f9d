"""Tables whose gradient is an ordinary dense tensor, for any PyTorch optimizer."""

from fbgemm_gpu._compat.dense import DenseTableBatchedEmbeddingBagsCodegen
