"""Requests a second from one INT8 module, as more Python threads call it at once.

Each call runs on its caller's thread alone. Rows are named by the samples in a request.
"""

import importlib
import statistics
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from itertools import cycle

import torch

from fbgemm_gpu.bench._measure import (
    STEADY_MALLOC,
    Options,
    Remote,
    huge_pages_for,
    thread_settings,
)
from fbgemm_gpu.bench._tables import dlrm, inference_module

ROWS = ["batch_1", "batch_32", "batch_512"]
SECONDS = 0.3


def _rates(batch: str, threads: str, rounds: str) -> Iterator[list[float]]:
    importlib.import_module("fbgemm_gpu")
    tables = dlrm(128, int(batch))
    module, requests = inference_module(tables, "INT8"), tables.requests(torch.int32, 64)

    def serve(first: int) -> float:
        turns, start, count = cycle(requests[first:] + requests[:first]), time.perf_counter(), 0
        while (elapsed := time.perf_counter() - start) < SECONDS:
            module(*next(turns))
            count += 1
        return count / elapsed

    most = int(threads)
    with ThreadPoolExecutor(most) as pool:
        firsts = [[i * len(requests) // count for i in range(count)] for count in (1, most)]
        rates = [[sum(pool.map(serve, each)) for each in firsts] for _ in range(int(rounds) + 1)]
    yield [statistics.median(column) for column in zip(*rates[1:], strict=True)]


def run(options: Options) -> bool:
    print(f"{'':32}{'1 thread':>12}{f'{options.threads} threads':>12}{'gain':>9}")
    environment = {**STEADY_MALLOC, **thread_settings(replace(options, threads=1))}
    for name in filter(options.selects, ROWS):
        arguments = (name.removeprefix("batch_"), str(options.threads), str(options.rounds))
        for peer in [None, options.peer] if options.peer else [None]:
            own = environment | huge_pages_for(peer)
            with Remote(peer, _rates, *arguments, environment=own) as remote:
                one, all_ = remote.next()
            label = "  the peer" if peer else name
            print(f"{label:32}{one:12.0f}{all_:12.0f}{all_ / one:9.2f}", flush=True)
    return True
