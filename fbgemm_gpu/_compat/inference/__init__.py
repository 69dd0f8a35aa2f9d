"""FBGEMM's inference module."""
