"""The matrix products of FBGEMM's generative models."""
