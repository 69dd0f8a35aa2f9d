"""How MX4 rounds a shared exponent."""

from fbgemm_gpu.ops._mx4_codec import RoundingMode
