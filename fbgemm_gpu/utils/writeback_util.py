"""FBGEMM's import path for the helpers of write-back mode."""

from fbgemm_gpu._compat.writeback import (
    compute_writeback_indices,
    compute_writeback_indices_dispatch,
    compute_writeback_indices_first_feature_only,
    compute_writeback_indices_nobag,
    writeback_apply_mask,
    writeback_gradient,
    writeback_update_gradient,
    writeback_update_gradient_first_feature_only,
    writeback_update_gradient_nobag,
)
