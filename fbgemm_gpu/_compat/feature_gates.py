"""FBGEMM's feature gates, for clients that read them. No kernel here depends on one."""

import enum

import torch

from fbgemm_gpu._pickling import published_in


class FeatureGateName(enum.Enum):
    """A gate is on when the environment variable ``FBGEMM_<name>`` is 1."""

    TBE_V2 = 1
    TBE_ENSEMBLE_ROWWISE_ADAGRAD = 2
    TBE_ROCM_INFERENCE_PACKED_BAGS = 3
    TBE_ROCM_HIP_BACKWARD_KERNEL = 4
    BOUNDS_CHECK_INDICES_V2 = 5
    TBE_REPORT_INPUT_PARAMS = 6
    TBE_USE_TUNED_SEGMENT_LENGTHS_CTA_B200 = 7
    BUCKETIZED_PERMUTE_WARP_KERNEL = 8
    DISABLE_OFFSETS_ADJUSTMENT = 9
    RES_HBM_STREAMING = 10

    def is_enabled(self) -> bool:
        return FeatureGate.is_enabled(self)


class FeatureGate:
    """Reads feature gates."""

    @classmethod
    def is_enabled(cls, feature: FeatureGateName) -> bool:
        return torch.ops.fbgemm.check_feature_gate_key(feature.name)


published_in("fbgemm_gpu.config.feature_list", FeatureGateName, FeatureGate)
