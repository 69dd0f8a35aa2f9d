"""FBGEMM's casts and its codec for communication."""
