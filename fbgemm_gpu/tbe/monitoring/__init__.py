"""Hooks for watching embedding modules at work."""

from fbgemm_gpu._compat.monitors import (
    AsyncSeriesTimer,
    StdLogStatsReporter,
    StdLogStatsReporterConfig,
    TBEStatsReporter,
    TBEStatsReporterConfig,
)
from fbgemm_gpu._compat.multiplexers import (
    TBEInfo,
    TBEInputInfo,
    TBEInputMultiplexer,
    TBEInputMultiplexerConfig,
)
