"""Feature gates."""

from fbgemm_gpu._compat.feature_gates import FeatureGate, FeatureGateName
