"""Declares operators."""

from fbgemm_gpu._compat.utils.loader import TorchLibraryFragment
