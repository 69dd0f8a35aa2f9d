"""Optimizers, and loss scaling, for models with embedding tables."""

from fbgemm_gpu.optim._grad_scaler import GradScaler

__all__ = ["GradScaler"]
