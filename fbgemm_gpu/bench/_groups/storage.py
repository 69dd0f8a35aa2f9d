"""Training on an SSD against training in memory, as the hit rate falls, and under a memory cap.

Eight tables of dimension 64 under rowwise Adagrad; batches of 2048 bags of 20. The hit rate is the
share of lookups whose row was cached. "RocksDB" is a step's reads and writes with nothing else.
The store is made in the temporary directory (TMPDIR).
"""

import os
import tempfile
import time
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import suppress
from functools import partial
from importlib.util import find_spec
from itertools import cycle
from pathlib import Path
from typing import Any
from unittest import mock

import torch
from torch import Tensor

from fbgemm_gpu.bench._measure import (
    BATCHES,
    STEADY_MALLOC,
    Failure,
    Options,
    Remote,
    seconds_each,
    thread_settings,
)
from fbgemm_gpu.bench._resident import MIB, STATUS, status_bytes
from fbgemm_gpu.bench._tables import Tables, training_module

TABLES, DIM, BAG, BATCH = 8, 64, 20, 2048
WARM = Tables([100_000] * TABLES, [DIM] * TABLES, [BAG] * TABLES, BATCH)
# Each row's share of lookups that go to cold rows, few of which are in the cache.
MISSES = {"all_hit": 0, "cold_0.1%": 0.001, "cold_1%": 0.01, "cold_10%": 0.1, "cold_50%": 0.5}
ROWS = [*MISSES, "capped", "disk"]
# A build of PyTorch that is large by itself raises the cap, and with it the rows.
LEAST_CAP, LEAST_ROOM, TIMES_THE_CAP = 512 * MIB, 256 * MIB, 4
COLD_ROWS = 1_000_000


def _stored(directory: str, tables: int, rows: int, sets: int) -> Any:
    from fbgemm_gpu.tbe.ssd import SSDTableBatchedEmbeddingBags

    return SSDTableBatchedEmbeddingBags([(rows, DIM)] * tables, None, sets, directory)


def _pipelined(module: Any, batches: Iterator[tuple[Tensor, Tensor]]) -> Callable[[], None]:
    """A step that prefetches the next batch before its backward pass."""
    gradient, batch = torch.randn(BATCH, module.total_D), next(batches)
    module.prefetch(*batch)

    def step() -> None:
        nonlocal batch
        output, batch = module(*batch), next(batches)
        module.prefetch(*batch)
        output.backward(gradient)

    return step


def _batches(share: float) -> Iterator[tuple[Tensor, Tensor]]:
    """Skewed requests, in which `share` of the lookups walk through rows that are long evicted."""
    requests, walked = WARM.requests(), 0
    for indices, offsets in cycle(requests):
        if share:
            cold = indices[:: round(1 / share)]
            cold.copy_(torch.arange(walked, walked + len(cold)) * 7919 % (COLD_ROWS // TABLES))
            cold += WARM.rows[0]
            walked += len(cold)
        yield indices, offsets


def _store_alone(store: Any, step: Callable[[], None]) -> float:
    """Makes the calls to RocksDB that some steps made again, with their keys at hand."""
    from fbgemm_gpu._storage.rocksdb import _READERS

    rows = store._database.rows
    with (
        mock.patch.object(store._database, "rows", wraps=rows) as watched,
        mock.patch.object(store, "_apply", wraps=store._apply) as applied,
    ):
        for _ in range(BATCHES):
            step()
        reads = [call.args[0] for call in watched.get.call_args_list]
        writes = [call.args[1:] for call in applied.call_args_list]
    with ThreadPoolExecutor(_READERS) as pool:
        start = time.perf_counter()
        for columns in writes:
            store._apply("put", *columns)
        deque(pool.map(rows.get, reads), maxlen=0)
        return (time.perf_counter() - start) / BATCHES


def _point(name: str, rounds: str) -> Iterator[list[float]]:
    from fbgemm_gpu._compat.ssd.training import _count_search

    rows = WARM.rows[0] + COLD_ROWS // TABLES
    plain = training_module(
        Tables([rows] * TABLES, WARM.dims, WARM.bags, BATCH), "EXACT_ROWWISE_ADAGRAD"
    )
    with tempfile.TemporaryDirectory() as directory:
        module = _stored(directory, TABLES, rows, sets=32_768)
        if MISSES[name]:  # a miss is to cost a real read
            cold = (
                torch.arange(TABLES)[:, None] * rows + torch.arange(WARM.rows[0], rows)
            ).flatten()
            for ids in cold.split(100_000):
                module.ssd_db.set(ids, torch.zeros(len(ids), DIM), torch.tensor([len(ids)]))
            module.flush()
        steps = [_pipelined(each, _batches(MISSES[name])) for each in (plain, module)]
        in_memory, on_disk = seconds_each(*steps, rounds=int(rounds))
        stats = module.ssd_cache_stats
        module._rows.on_search = partial(_count_search, stats)  # it costs time, so it is apart
        alone = _store_alone(module._rows.store, steps[1])
        module.close()
    yield [1 - int(stats[3]) / int(stats[1]), alone, on_disk, in_memory]


def _curve(name: str, options: Options) -> str:
    environment = {**STEADY_MALLOC, **thread_settings(options)}
    with Remote(None, _point, name, str(options.rounds), environment=environment) as remote:
        hits, *seconds = remote.next()
    times = "".join(f"{own * 1e3:13.1f}" for own in seconds)
    return f"{hits:10.1%}{times}{seconds[2] / seconds[1]:9.2f}x"


def _capped() -> Iterator[dict[str, float]]:
    """Trains distinct rows of a table of 10¹², and then revisits some, which were evicted."""
    size, cap = BATCH * BAG, max(LEAST_CAP, status_bytes("VmHWM") + LEAST_ROOM)
    steps = -(-TIMES_THE_CAP * cap // (size * DIM * 4))
    numbers = [*range(steps), *range(0, steps, 10), 0]
    offsets = torch.arange(BATCH + 1) * BAG
    batches = ((torch.arange(n * size, (n + 1) * size) * 104_729, offsets) for n in numbers)
    with tempfile.TemporaryDirectory() as directory:
        module, start = _stored(directory, 1, 10**12, sets=4096), time.perf_counter()
        step = _pipelined(module, batches)
        for _ in numbers[1:]:
            step()
        module.flush()
        seconds = time.perf_counter() - start
        module.close()
    rate = size * (len(numbers) - 1) / seconds
    yield {
        "touched": steps * size * DIM * 4,
        "peak": status_bytes("VmHWM"),
        "cap": cap,
        "rate": rate,
    }


def _cap(options: Options) -> str:
    with Remote(None, _capped, environment=thread_settings(options)) as remote:
        result = remote.next()
    text = (
        f"{result['touched'] / MIB:.0f} MiB of rows with a peak of {result['peak'] / MIB:.0f} MiB "
        f"(cap {result['cap'] // MIB}), {result['rate']:,.0f} rows/s, all missing"
    )
    if result["peak"] > result["cap"]:
        raise Failure(text)
    return f"  {text}"


def _bytes_in(directory: str) -> int:
    """Hard links count once."""
    sizes = {}
    for folder, _, names in os.walk(directory):
        for name in names:
            with suppress(FileNotFoundError):
                status = os.stat(Path(folder, name))
                sizes[status.st_ino] = status.st_blocks * 512
    return sum(sizes.values())


def _disk(options: Options) -> str:
    """Rewrites every row in a random order, three times, with a flush after each."""
    rows, size, offsets = 2 * COLD_ROWS, BATCH * BAG, torch.arange(BATCH + 1) * BAG
    with tempfile.TemporaryDirectory() as directory, ThreadPoolExecutor(1) as pool:
        module, peak = _stored(directory, 1, rows, sets=4096), 0

        def train() -> None:
            for _ in range(4):
                for ids in torch.randperm(rows).split(size):
                    module(ids, offsets.clamp(max=len(ids))).sum().backward()
                module.flush()
            module.close()

        training = pool.submit(train)
        while not wait([training], 0.02).done:
            peak = max(peak, _bytes_in(directory))
        training.result()
        held = rows * module._rows.size
        times = f"{peak / held:.1f}x at the peak, {_bytes_in(directory) / held:.1f}x when closed"
    return f"  {held / MIB:.0f} MiB of rows, all rewritten between flushes: {times}"


def run(options: Options) -> bool:
    if not find_spec("rocksdict") or not STATUS.exists():
        print("skipped: this group needs Linux and the package rocksdict")
        return True
    times = "".join(f"{name:>13}" for name in ("RocksDB (ms)", "SSD (ms)", "memory (ms)"))
    print(f"{'':32}{'hit rate':>10}{times}{'speed':>10}")
    for name in filter(options.selects, ROWS):
        measure = {"capped": _cap, "disk": _disk}.get(name, partial(_curve, name))
        print(f"{name:32}{measure(options)}", flush=True)
    return True
