"""What every benchmark needs: its options, a clock, and a process in either interpreter."""

import importlib
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path
from typing import Any

from torch import Tensor

from fbgemm_gpu.bench._traffic import Traffic

BATCHES = 8  # distinct batches that a workload cycles through, so that no cache holds them all

# Without these, glibc hands outputs back to the kernel in some processes and not in others,
# and page faults alone change a time twofold.
STEADY_MALLOC = {"MALLOC_MMAP_THRESHOLD_": str(32 << 20), "MALLOC_TRIM_THRESHOLD_": str(1 << 30)}

# Grafts this package onto whichever fbgemm_gpu the interpreter has, without importing that one.
_BOOTSTRAP = """
import sys, types
package = sys.modules["fbgemm_gpu.bench"] = types.ModuleType("fbgemm_gpu.bench")
package.__path__ = [sys.argv[1]]
import importlib
importlib.import_module("fbgemm_gpu.bench._measure")._serve(*sys.argv[2:])
"""


@dataclass(frozen=True)
class Options:
    threads: int
    rounds: int
    peer: str | None = None  # the interpreter that has FBGEMM's own build
    prefixes: tuple[str, ...] = ("",)  # of the rows to measure, within one group

    def selects(self, name: str) -> bool:
        return name.startswith(self.prefixes)


@dataclass(frozen=True)
class Workload:
    step: Callable[[], object]
    result: Callable[[], Tensor]  # what both sides must agree on
    tolerance: float = 1e-4
    traffic: Callable[[], Traffic] = lambda: Traffic([])
    calls: int = 1  # in one step. Times and traffic are those of one call


class Failure(RuntimeError):
    """A benchmark could not run, or gave a wrong result."""


def seconds_per_step(
    step: Callable[[], object], duration: float = 0.15, batches: int = BATCHES
) -> float:
    start, steps = time.perf_counter(), 0
    while (elapsed := time.perf_counter() - start) < duration:
        for _ in range(batches):
            step()
        steps += batches
    return elapsed / steps


def seconds_each(*steps: Callable[[], object], rounds: int, batches: int = BATCHES) -> list[float]:
    """The median time of each step. They take turns, so that a noisy machine slows all alike."""
    times = [[seconds_per_step(step, batches=batches) for step in steps] for _ in range(rounds + 1)]
    return [statistics.median(column) for column in zip(*times[1:], strict=True)]


def latencies(step: Callable[[], object], duration: float) -> list[float]:
    """The time of each call. It first lets other processes' threads stop spinning."""
    time.sleep(0.06)
    step()  # wakes this one's
    marks = [time.perf_counter()]
    while marks[-1] - marks[0] < duration:
        step()
        marks.append(time.perf_counter())
    return [after - before for before, after in pairwise(marks)]


def python_command(peer: str | None) -> list[str]:
    # -I keeps PYTHONPATH and the current folder, and so our fbgemm_gpu, out of the peer's sight.
    return [peer, "-I"] if peer else [sys.executable]


class Remote(ExitStack):
    """Runs a generator of JSON values in a new process: the peer's interpreter, or else ours."""

    def __init__(
        self,
        peer: str | None,
        generator: Callable[..., Iterator[Any]],
        *args: str,
        environment: dict[str, str],
    ) -> None:
        super().__init__()
        self._errors = self.enter_context(tempfile.TemporaryFile("w+", errors="replace"))  # noqa: SIM115
        target = [str(Path(__file__).parent), generator.__module__, generator.__name__, *args]
        process = subprocess.Popen(
            [*python_command(peer), "-c", _BOOTSTRAP, *target],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=self._errors,
            bufsize=0,
            env={**os.environ, **environment},
        )
        self._process = self.enter_context(process)
        self.callback(process.kill)

    def next(self) -> Any:
        assert self._process.stdin and self._process.stdout
        with suppress(BrokenPipeError):
            self._process.stdin.write(b"\n")
        if line := self._process.stdout.readline():
            return json.loads(line)
        if (status := self._process.wait()) < 0:
            raise Failure(f"it was ended by signal {-status}")
        self._errors.seek(0)
        raise Failure(self._errors.read().strip().rpartition("\n")[2])


def huge_pages_for(peer: str | None) -> dict[str, str]:
    """Has PyTorch give the peer's tables the huge pages that ours ask for themselves."""
    return {"THP_MEM_ALLOC_ENABLE": "1"} if peer else {}


def thread_settings(options: Options) -> dict[str, str]:
    """Also asks FBGEMM 1.9 to serve on these threads, and lets it find the vector units.

    Some builds of PyTorch hold two copies of cpuinfo, and FBGEMM would read the empty one.
    """
    counts = "OMP_NUM_THREADS", "MKL_NUM_THREADS", "FBGEMM_TBE_MAX_NUM_THREADS"
    switches = "FBGEMM_TBE_MIN_TABLES_PER_THREAD", "TORCH_USE_RTLD_GLOBAL"
    return dict.fromkeys(counts, str(options.threads)) | dict.fromkeys(switches, "1")


def _serve(module: str, generator: str, *args: str) -> None:
    replies = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)  # nothing that a library prints may be taken for a reply
    values = getattr(importlib.import_module(module), generator)(*args)
    for _ in sys.stdin:
        print(json.dumps(next(values)), file=replies, flush=True)
