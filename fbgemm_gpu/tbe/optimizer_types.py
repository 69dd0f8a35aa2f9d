"""The optimizers' names, and the layout of their state where it is stored beside the row."""

from fbgemm_gpu._compat.options.optimizer_types import EmbOptimType, OptimType, pad4, pad16
