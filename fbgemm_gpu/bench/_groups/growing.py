"""Tables keyed by raw ids against our fixed ones: their speed, their memory and their pauses.

Both get the same requests: the fixed table as row numbers, and the other as those numbers hashed.
"""

import time
from collections.abc import Callable, Iterator
from dataclasses import replace
from itertools import cycle
from typing import Any

import torch
from torch import Tensor

from fbgemm_gpu.bench._measure import (
    STEADY_MALLOC,
    Options,
    Remote,
    seconds_each,
    thread_settings,
)
from fbgemm_gpu.bench._resident import STATUS, peak_bytes, reset_peak, resident_bytes
from fbgemm_gpu.bench._tables import Tables, inference_module, training_module, training_steps

DIM, MILLION, ID_RANGE = 64, 1_000_000, 2**58
SHAPES = {
    "skewed": Tables([MILLION] * 8, [DIM] * 8, [20] * 8, 2048),
    "uniform": Tables([500_000] * 4, [DIM] * 4, [10] * 4, 2048, skewed=False),
    "one_hot": Tables([100_000] * 26, [16] * 26, [1] * 26, 256),
    "one_table": Tables([MILLION], [DIM], [20], 4096),
}
# Otherwise glibc keeps some tens of MiB of a step's freed temporaries, whatever the table's size.
_LEAN_MALLOC = {"MALLOC_MMAP_THRESHOLD_": str(128 << 10)}
Steps = tuple[Callable[[], object], ...]
_ROWS_IN_A_BUCKET = 7  # on average


def _hashed(rows: Tensor) -> Tensor:
    return rows * 0x2545F4914F6CDD1D % ID_RANGE


def _training(tables: Tables) -> Steps:
    from fbgemm_gpu import nn
    from fbgemm_gpu.tbe.ssd import BackendType, SSDTableBatchedEmbeddingBags

    specs, requests = [(ID_RANGE, dim) for dim in tables.dims], tables.requests()
    keyed = (
        SSDTableBatchedEmbeddingBags(specs, None, 1, "", backend_type=BackendType.DRAM)
        if len(specs) > 1
        else nn.DynamicEmbeddingBag(DIM, mode="sum", include_last_offset=True)
    )
    fixed = training_steps(training_module(tables, "EXACT_ROWWISE_ADAGRAD"), requests)
    return fixed.step, training_steps(keyed, [(_hashed(i), o) for i, o in requests]).step


def _serving(tables: Tables) -> Steps:
    """Both have every row, in INT8. The third step reads what the map must, but knows where."""
    from fbgemm_gpu import nn
    from fbgemm_gpu.split_embedding_configs import EmbeddingLocation, SparseType
    from fbgemm_gpu.tbe.cache.kv_embedding_ops_inference import KVEmbeddingInference

    keyed: Any
    fixed = inference_module(tables, "INT8")
    if len(tables.dims) > 1:
        specs = [("", ID_RANGE, d, SparseType.INT8, EmbeddingLocation.HOST) for d in tables.dims]
        keyed = KVEmbeddingInference(specs, output_dtype=SparseType.FP32)
        for table, (rows, _) in enumerate(fixed.split_embedding_weights(False)):
            keyed.embedding_inplace_update_per_table(table, _hashed(torch.arange(len(rows))), rows)
    else:
        trained = nn.DynamicEmbeddingBag(DIM, mode="sum", include_last_offset=True)
        trained(_hashed(torch.arange(tables.rows[0]))[None])
        keyed = trained.quantized()
    plain, raw = cycle(tables.requests()), cycle([(_hashed(i), o) for i, o in tables.requests()])
    heights = [rows // _ROWS_IN_A_BUCKET for rows in tables.rows]
    buckets = inference_module(replace(tables, rows=heights, dims=[16] * len(heights)), "FP32")
    headers = inference_module(replace(tables, dims=[4] * len(heights)), "FP32")
    known = cycle([(_hashed(i) % heights[0], i, o) for i, o in tables.requests()])

    def reads() -> object:
        homes, rows, offsets = next(known)
        return buckets(homes, offsets), headers(rows, offsets), fixed(rows, offsets)

    return lambda: fixed(*next(plain)), lambda: keyed(*next(raw)), reads


def _speed(name: str, rounds: str) -> Iterator[str]:
    work, shape = name.split("_", 1)
    steps = (_training if work == "train" else _serving)(SHAPES[shape])
    fixed, *others = seconds_each(*steps, rounds=int(rounds))
    speeds = "".join(f"{fixed / own:9.2f}x" for own in others)
    yield f"{others[0] * 1e6:12.0f}{fixed * 1e6:12.0f}{speeds}"


def _memory(*_: str) -> Iterator[str]:
    from fbgemm_gpu import nn

    table, batch = nn.DynamicEmbeddingBag(DIM), torch.arange(20_000).view(-1, 20)
    table(_hashed(batch)).sum().backward()  # PyTorch starts its threads
    size, before, beside, peak = 4 * DIM + 4, resident_bytes(), 0.0, 0.0
    first = table.num_embeddings
    for step in range(1, 200):
        reset_peak()
        table(_hashed(batch + step * batch.numel())).sum().backward()
        if (rows := table.num_embeddings - first) >= MILLION:
            beside = max(beside, (resident_bytes() - before) / rows - size)
            peak = max(peak, (peak_bytes() - before) / (rows * size))
    yield f"  from 1 to 4 million rows: {beside:.1f} bytes beside a row, a peak of {peak:.2f}x"


def _longest(step: Callable[[], object], count: int) -> float:
    times = [time.perf_counter()]
    for _ in range(count):
        step()
        times.append(time.perf_counter())
    return float(torch.tensor(times, dtype=torch.float64).diff().max()) * 1e3


def _filled(**options: Any) -> tuple[Any, Callable[[], object]]:
    """A table of a million rows, and a step on 2,000 of them."""
    from fbgemm_gpu import nn

    table, batch = nn.DynamicEmbeddingBag(DIM, **options), _hashed(torch.arange(2000))[:, None]
    table(_hashed(torch.arange(MILLION))[None])
    (step := lambda: table(batch).sum().backward())()
    return table, step


def _eviction(*_: str) -> Iterator[str]:
    table, step = _filled(max_age=100)
    longest = _longest(step, 200)
    yield f"  {MILLION - table.num_embeddings:,} rows left, and no step took over {longest:.1f} ms"


def _delta(*_: str) -> Iterator[str]:
    from fbgemm_gpu import nn

    table, step = _filled()
    stream, served = nn.DeltaStream(table), nn.QuantizedDynamicEmbeddingBag(DIM)
    whole = _longest(lambda: served.apply_delta(stream.export()), 1)
    step()
    part = _longest(lambda: served.apply_delta(stream.export()), 1)
    yield f"  export and apply: {whole:.0f} ms for a million rows, {part:.1f} ms for 2,000 of them"


ROWS: dict[str, Callable[..., Iterator[str]]] = {
    **{f"{work}_{shape}": _speed for work in ("train", "serve") for shape in SHAPES},
    "memory": _memory,
    "eviction": _eviction,
    "delta": _delta,
}


def run(options: Options) -> bool:
    print(f"{'':32}{'keyed (us)':>12}{'fixed (us)':>12}{'speed':>10}{'limit':>10}")
    for name in filter(options.selects, ROWS):
        if name == "memory" and not STATUS.exists():
            continue
        environment = thread_settings(options) | (
            _LEAN_MALLOC if name == "memory" else STEADY_MALLOC
        )
        with Remote(None, ROWS[name], name, str(options.rounds), environment=environment) as remote:
            print(f"{name:32}{remote.next()}", flush=True)
    return True
