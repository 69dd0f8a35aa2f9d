"""FBGEMM's helpers for filling, feeding and testing tables."""
