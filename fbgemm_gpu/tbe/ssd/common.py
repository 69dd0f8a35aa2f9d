"""FBGEMM's import path for the constants of tables on SSDs."""

from fbgemm_gpu._compat.options.optimizer_types import pad4
from fbgemm_gpu._compat.ssd.pipeline import ASSOC
from fbgemm_gpu._compat.utils.loader import load_torch_module

tensor_pad4 = pad4
