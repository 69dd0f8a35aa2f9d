"""Loads libraries of operators."""

from fbgemm_gpu._compat.utils.loader import load_torch_module, load_torch_module_bc
