"""Hooks through which embedding modules report their timings and memory use."""

import abc
import logging
import time
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch

from fbgemm_gpu._pickling import published_in

_logger = logging.getLogger(__name__)


class TBEStatsReporter(abc.ABC):
    """Receives a module's measurements. It runs inside the step, so it should be quick."""

    @abc.abstractmethod
    def should_report(self, iteration_step: int) -> bool:
        """Whether this step is to be measured."""

    @abc.abstractmethod
    def register_stats(self, stats_name: str, amplifier: int = 1) -> None:
        """Announces a measurement, and a factor for back ends that store only integers."""

    @abc.abstractmethod
    def report_duration(
        self,
        iteration_step: int,
        event_name: str,
        duration_ms: float,
        embedding_id: str = "",
        tbe_id: str = "",
        time_unit: str = "ms",
        enable_tb_metrics: bool = False,
    ) -> None:
        """Takes the time that an event took, in ``time_unit``."""

    @abc.abstractmethod
    def report_data_amount(
        self,
        iteration_step: int,
        event_name: str,
        data_bytes: int,
        embedding_id: str = "",
        tbe_id: str = "",
        enable_tb_metrics: bool = False,
    ) -> None:
        """Takes the bytes that an event used."""


class StdLogStatsReporter(TBEStatsReporter):
    """Logs the measurements of every ``report_interval``-th step, at level INFO."""

    def __init__(self, report_interval: int) -> None:
        if report_interval <= 0:
            raise AssertionError(f"report_interval must be positive, not {report_interval}")
        self.report_interval = report_interval

    def __repr__(self) -> str:
        return f"StdLogStatsReporter{{ report_interval={self.report_interval} }}"

    def should_report(self, iteration_step: int) -> bool:
        return iteration_step % self.report_interval == 0

    def register_stats(self, stats_name: str, amplifier: int = 1) -> None:
        """A log needs no announcement."""

    def report_duration(
        self,
        iteration_step: int,
        event_name: str,
        duration_ms: float,
        embedding_id: str = "",
        tbe_id: str = "",
        time_unit: str = "ms",
        enable_tb_metrics: bool = False,
    ) -> None:
        _log(iteration_step, tbe_id, embedding_id, f"{event_name} took {duration_ms} {time_unit}")

    def report_data_amount(
        self,
        iteration_step: int,
        event_name: str,
        data_bytes: int,
        embedding_id: str = "",
        tbe_id: str = "",
        enable_tb_metrics: bool = False,
    ) -> None:
        _log(iteration_step, tbe_id, embedding_id, f"{event_name} used {data_bytes} bytes")


def _log(step: int, module: str, table: str, event: str) -> None:
    _logger.info("[Batch #%s][TBE:%s][Table:%s] The event %s", step, module, table, event)


@dataclass(frozen=True)
class TBEStatsReporterConfig:
    """A picklable recipe for a reporter. Subclasses override :meth:`create_reporter`."""

    interval: int = -1
    """Steps between reports. 0 or less turns reporting off."""

    def create_reporter(self) -> TBEStatsReporter | None:
        if self.interval > 0:
            raise AssertionError(
                f"interval is {self.interval}, but {type(self).__name__} creates no reporter: "
                "use StdLogStatsReporterConfig, or override create_reporter"
            )
        return None


@dataclass(frozen=True)
class StdLogStatsReporterConfig(TBEStatsReporterConfig):
    """The recipe for a :class:`StdLogStatsReporter`."""

    def create_reporter(self) -> TBEStatsReporter | None:
        return StdLogStatsReporter(self.interval) if self.interval > 0 else None


class _HostEvent:
    """The host's clock, behind the interface of a CUDA event."""

    def __init__(self) -> None:
        self.seconds = time.perf_counter()

    def query(self) -> bool:
        return True

    def elapsed_time(self, end: "_HostEvent") -> float:
        return (end.seconds - self.seconds) * 1000


def _record_event(stream: torch.cuda.Stream | None) -> Any:
    if not torch.cuda.is_available():
        return _HostEvent()
    event = torch.cuda.Event(enable_timing=True)
    event.record(stream)
    return event


class AsyncSeriesTimer:
    """Times one span after another, and calls ``report_functor(context, milliseconds)`` for each.

    It never waits for a GPU: a span that is still running there is reported by a later
    :meth:`start` or :meth:`stop`. Without a GPU, :meth:`stop` reports at once.
    """

    def __init__(self, report_functor: Callable[[Any, float], None]) -> None:
        self._report = report_functor
        self._start: Any = None
        self._pending: deque[tuple[Any, Any, Any]] = deque()

    def start(self, stream: torch.cuda.Stream | None = None) -> None:
        if self._start is not None:
            raise AssertionError("the timer is already running: call stop() first")
        self._report_finished()
        self._start = _record_event(stream)

    def stop(self, context: Any, stream: torch.cuda.Stream | None = None) -> None:
        if self._start is None:
            raise AssertionError("the timer is not running: call start() first")
        self._pending.append((self._start, _record_event(stream), context))
        self._start = None
        self._report_finished()

    @contextmanager
    def recording(self, context: Any, stream: torch.cuda.Stream | None = None) -> Iterator[None]:
        """Times the body of a ``with`` statement."""
        self.start(stream)
        try:
            yield
        finally:
            self.stop(context, stream)

    def _report_finished(self) -> None:
        while self._pending and self._pending[0][1].query():
            start, end, context = self._pending.popleft()
            self._report(context, start.elapsed_time(end))


published_in(
    "fbgemm_gpu.tbe.monitoring.runtime_monitor",
    TBEStatsReporter,
    StdLogStatsReporter,
    TBEStatsReporterConfig,
    StdLogStatsReporterConfig,
    AsyncSeriesTimer,
)
