"""FBGEMM's import path for the view of a table on an SSD."""

from fbgemm_gpu._compat.ssd.materialized import PartiallyMaterializedTensor
