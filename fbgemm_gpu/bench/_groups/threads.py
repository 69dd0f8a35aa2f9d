"""A request to quantized tables, when a Python thread on each core serves its own.

This is how FBGEMM's wheel serves the most, since a lookup of its own keeps to one thread. A time is
that between two answers.
"""

from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial

import torch

from fbgemm_gpu.bench._groups.infer import WORKLOADS as SINGLY
from fbgemm_gpu.bench._measure import Workload, seconds_per_step

STEP_SECONDS = 0.02  # long beside the time that it takes to wake the threads
LEAST_CALLS = 8  # of each thread, so that little of a step is spent waiting for the last
WARM_STEPS = 24  # until the heap of each thread has stopped growing


def _on_all_threads(build: Callable[[], Workload]) -> Workload:
    workload, count = build(), torch.get_num_threads()
    pool = ThreadPoolExecutor(count, initializer=torch.set_num_threads, initargs=(1,))
    calls = count * max(LEAST_CALLS, int(STEP_SECONDS / seconds_per_step(workload.step, 0.02)))

    def serve(turns: Iterator[int]) -> None:
        for _ in turns:
            workload.step()

    def step() -> object:
        return list(pool.map(serve, [iter(range(calls))] * count))

    for _ in range(WARM_STEPS):
        step()
    return replace(workload, step=step, calls=calls)


WORKLOADS = {name: partial(_on_all_threads, build) for name, build in SINGLY.items()}
