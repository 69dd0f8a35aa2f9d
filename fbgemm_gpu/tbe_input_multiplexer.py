"""FBGEMM's import path for input observers."""

from fbgemm_gpu._compat.multiplexers import (
    TBEInfo,
    TBEInputInfo,
    TBEInputMultiplexer,
    TBEInputMultiplexerConfig,
)
