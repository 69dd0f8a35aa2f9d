"""FBGEMM's import path for metrics."""

from fbgemm_gpu._compat.auc import Auc, BatchAuc, auc
