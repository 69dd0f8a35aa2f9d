"""FBGEMM's key-value inference module."""
