"""The module that clients import to get the operators' shape functions and gradients.

Importing `fbgemm_gpu` has registered those already, so it holds no names.
"""
