"""Each workload beside probes that only touch the same memory, or only multiply.

The memory probe reads one byte of each cache line of the rows that are looked up, and writes the
output. For training it then reads the gradient once, and rewrites each distinct row and its state
in ascending order. It neither sorts nor adds, and each of its passes uses the way to prefetch or
kind of store that is fastest here. The share is the slower probe's time over the step's.
"""

import ctypes
from collections.abc import Callable, Iterator
from functools import partial
from itertools import cycle

from fbgemm_gpu import _native
from fbgemm_gpu.bench._dense_layers import LIBRARIES, input_of, weights_of
from fbgemm_gpu.bench._groups import group
from fbgemm_gpu.bench._measure import (
    STEADY_MALLOC,
    Options,
    Remote,
    Workload,
    seconds_each,
    seconds_per_step,
    thread_settings,
)
from fbgemm_gpu.bench._traffic import Sweep, Traffic


def _int8_product(rows: int, size: int) -> Workload:
    call = LIBRARIES["ours"]("int8_static", weights_of(size, size))(input_of(rows, size))
    return Workload(call, call, traffic=lambda: Traffic([], rows * size * size, of_integers=True))


_WORKLOADS = {
    f"{name}_{row}": build
    for name in ("train", "infer", "threads", "ops", "shapes", "edges")
    for row, build in group(name).WORKLOADS.items()
} | {"gemm_int8": partial(_int8_product, 256, 1024)}
ROWS = list(_WORKLOADS)

# How far ahead a region is prefetched, how far again, and how many are asked for in one burst.
_AHEAD = [(distance, 0, 0) for distance in (0, 2, 8, 16, 32, 64)] + [(32, 10, 0), (32, 10, 32)]
# The native probe's kinds of touch, each with a way to prefetch.
_WAYS = {
    "read": [(0, *ahead) for ahead in _AHEAD],
    "rewrite": [(1, *ahead) for ahead in _AHEAD],
    "write": [(2, 0, 0, 0), (3, 0, 0, 0)],
}


def _probe(sweep: Sweep, *way: int) -> Callable[[], object]:
    lists = cycle([(ctypes.c_void_p(r.data_ptr()), ctypes.c_int64(len(r))) for r in sweep.regions])
    return lambda: _native._library.fbgemm_touch_regions(*next(lists), *way)


def _fastest_probe(sweep: Sweep) -> Callable[[], object]:
    probes = [_probe(sweep, *way) for way in _WAYS[sweep.kind]]
    return min(probes, key=lambda probe: min(seconds_per_step(probe, 0.02) for _ in range(2)))


def _measure(name: str, rounds: str) -> Iterator[list[float]]:
    workload = _WORKLOADS[name]()
    traffic = workload.traffic()
    probes = [_fastest_probe(sweep) for sweep in traffic.sweeps]
    count = ctypes.c_int64(traffic.multiply_adds)
    multiply = partial(_native._library.fbgemm_multiply_in_registers, count, traffic.of_integers)
    step, *limits = seconds_each(
        workload.step, lambda: [probe() for probe in probes], multiply, rounds=int(rounds)
    )
    yield [step / workload.calls, *limits]


def run(options: Options) -> bool:
    print(f"{'':32}{'step (us)':>12}{'memory (us)':>13}{'arithmetic (us)':>17}{'share':>8}")
    environment = {**STEADY_MALLOC, **thread_settings(options)}
    for name in filter(options.selects, ROWS):
        with Remote(None, _measure, name, str(options.rounds), environment=environment) as remote:
            step, memory, arithmetic = (seconds * 1e6 for seconds in remote.next())
        share = max(memory, arithmetic) / step
        print(f"{name:32}{step:12.1f}{memory:13.1f}{arithmetic:17.1f}{share:8.0%}", flush=True)
    return True
