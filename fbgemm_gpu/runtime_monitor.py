"""FBGEMM's import path for stats reporters."""

from fbgemm_gpu._compat.monitors import (
    AsyncSeriesTimer,
    StdLogStatsReporter,
    StdLogStatsReporterConfig,
    TBEStatsReporter,
    TBEStatsReporterConfig,
)
