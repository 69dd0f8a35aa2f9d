"""Optimizers, and loss scaling, for models with embedding tables.

Each optimizer takes a whole model, and the arguments of its namesake in `torch.optim`. Rows that a
batch does not touch do not move. With ``in_backward=True``, the backward pass updates tables.
"""

from fbgemm_gpu.optim._formulas import (
    FTRL,
    SGD,
    Adagrad,
    Adam,
    AdamW,
    RMSprop,
    RowwiseAdagrad,
    SparseAdam,
)
from fbgemm_gpu.optim._grad_scaler import GradScaler

__all__ = [
    "FTRL",
    "SGD",
    "Adagrad",
    "Adam",
    "AdamW",
    "GradScaler",
    "RMSprop",
    "RowwiseAdagrad",
    "SparseAdam",
]
