"""FBGEMM's feature gates, for clients that read them. No kernel here depends on one."""

from fbgemm_gpu._compat.feature_gates import FeatureGate, FeatureGateName
