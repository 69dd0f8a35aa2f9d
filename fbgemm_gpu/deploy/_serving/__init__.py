"""Runs an optimized model."""
