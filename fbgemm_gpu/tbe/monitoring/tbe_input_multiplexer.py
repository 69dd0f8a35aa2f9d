"""A hook that shows an embedding module's inputs to an observer, for logging or analysis."""

from fbgemm_gpu._compat.multiplexers import (
    TBEInfo,
    TBEInputInfo,
    TBEInputMultiplexer,
    TBEInputMultiplexerConfig,
)
