"""FBGEMM's training module."""
