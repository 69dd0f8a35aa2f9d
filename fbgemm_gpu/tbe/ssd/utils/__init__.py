"""FBGEMM's import path for helpers of tables on SSDs."""

from fbgemm_gpu._compat.ssd.pipeline import ASSOC
