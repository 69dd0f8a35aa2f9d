"""Embedding modules for models written in plain PyTorch."""
