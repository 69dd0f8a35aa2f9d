"""Hooks through which embedding modules report their timings and memory use."""

from fbgemm_gpu._compat.monitors import (
    AsyncSeriesTimer,
    StdLogStatsReporter,
    StdLogStatsReporterConfig,
    TBEStatsReporter,
    TBEStatsReporterConfig,
)
