"""Chooses a device."""

from fbgemm_gpu._compat.options.embedding import round_up
from fbgemm_gpu._compat.utils.devices import get_device, to_device
