"""Times candidate tile sizes on a GPU, and prints the best as lines for ``kernels/_tiles.py``.

Run it as ``python -m fbgemm_gpu.bench.tiles``. A candidate must give the present one's results.
"""

import sys
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from itertools import cycle
from statistics import geometric_mean
from typing import Any

import torch
from torch import Tensor

from fbgemm_gpu.bench.gpu import SHAPES, Shape, draw, options_of, seconds_of, served, trained
from fbgemm_gpu.kernels import _tiles
from fbgemm_gpu.nn import functional
from fbgemm_gpu.split_embedding_configs import SparseType

# What is timed, and what gives a result that the tiles must not change.
Work = tuple[Callable[[], object], Callable[[], Any]]
_LEAST_GAIN = 1.02  # a smaller one may be noise


def _budgets(name: str, *shapes: tuple[int, int]) -> list[Any]:
    present = getattr(_tiles, name)
    return [present._replace(threads=threads, values=values) for threads, values in shapes]


def _use(name: str, value: object) -> None:
    setattr(_tiles, name, value)
    if tables := sys.modules.get("fbgemm_gpu.kernels.tbe._tables"):
        tables.checked_tables.cache_clear()  # it has chosen tiles already


def _same(call: Callable[[], Any]) -> Work:
    return call, call


def _lookups(module: Any, shape: Shape, device: torch.device) -> Work:
    own, offsets = draw(shape, device)
    batches = cycle(own.flatten(1))
    return lambda: module(next(batches), offsets), partial(module, own[0].flatten(), offsets)


def _updates(module: Any, shape: Shape, device: torch.device) -> Work:
    own, offsets = draw(shape, device)
    batches = own.flatten(1)
    outputs, gradient = cycle([module(x, offsets) for x in batches]), module(batches[0], offsets)
    gradient = torch.randn_like(gradient)

    def state_after_one() -> Tensor:
        state = module.split_optimizer_states()[0][0].zero_()
        module(batches[0], offsets).backward(gradient)
        return state.clone()

    return lambda: next(outputs).backward(gradient, retain_graph=True), state_after_one


def trials(shrink: int, device: torch.device) -> Iterator[tuple[str, list[Any], list[Work]]]:
    """Yields a name in `_tiles`, its candidates, and the work that it is judged by."""
    pooled, one_hot = (SHAPES[name].shrunk(shrink) for name in ("pooled", "one-hot"))
    tables = [(trained(pooled, SparseType.FP32, device), pooled)]
    tables.append((trained(one_hot, SparseType.FP16, device), one_hot))
    quantized = served(pooled, SparseType.INT8, device), pooled
    quantized[0].fill_random_weights()
    lookups = [_lookups(*own, device) for own in (*tables, quantized)]
    shapes: Any = (32, 256), (32, 512), (64, 512), (128, 1024), (128, 2048), (256, 2048)
    yield "LOOKUP", _budgets("LOOKUP", *shapes), lookups
    yield "LOOKUP_DEPTH", [1, 2, 4, 8], lookups
    shapes = (32, 256), (64, 256), (64, 512), (128, 512), (128, 2048), (256, 2048)
    yield "UPDATE", _budgets("UPDATE", *shapes), [_updates(*own, device) for own in tables]
    del tables, quantized, lookups

    rows, count = torch.randn(2**20 // shrink, 64, device=device), 8192 // shrink
    quantize = partial(torch.ops.fbgemm.FloatToFused8BitRowwiseQuantized, rows)
    shapes = (64, 1024), (128, 1024), (256, 4096)
    yield "QUANTIZE", _budgets("QUANTIZE", *shapes), [_same(quantize)]
    ids = torch.randint(len(rows), (count, 128), device=device)
    chosen = partial(functional.gather_dot, rows[:count], rows, ids)
    yield "CHOSEN", _budgets("CHOSEN", *shapes), [_same(chosen)]
    tiles = [_tiles.Tile(*own) for own in ((32, 32, 64), (64, 64, 128), (128, 32, 256))]
    yield "SEARCH_TILE", tiles, [_same(lambda: functional.top_k(rows[:32], rows, 100)[0])]
    heads = rows[: count * 8].view(-1, 2, 32)
    offsets = torch.arange(0, len(heads) + 1, min(128, len(heads)), device=device)
    attend = partial(functional.jagged_attention, heads, heads, heads, offsets, True)
    tiles = [_tiles.Tile(*own) for own in ((16, 16, 64), (64, 64, 128), (64, 64, 256))]
    yield "ATTENTION_TILE", tiles, [_same(attend)]


def tune(name: str, candidates: Sequence[Any], work: list[Work], device: torch.device) -> bool:
    """Prints the best, and goes on with it. Returns whether any candidate has failed."""
    present = best = getattr(_tiles, name)
    expected, times, has_failed = [check() for _, check in work], {}, False
    for candidate in dict.fromkeys([present, *candidates]):
        try:
            _use(name, candidate)
            for (_, check), own in zip(work, expected, strict=True):
                torch.testing.assert_close(check(), own, rtol=1e-3, atol=1e-3)
            times[candidate] = geometric_mean(seconds_of(call, device) for call, _ in work)
            print(f"# {times[candidate] * 1e6:8.0f} µs: {candidate}")
        except Exception as error:
            has_failed = True
            print(f"#   failed: {candidate}: {error!r}")
    if times and min(times.values()) * _LEAST_GAIN < times.get(present, float("inf")):
        best = min(times, key=times.__getitem__)
    _use(name, best)
    print(f"{name} = {best!r}".replace(", never_spills=False", ""), end="\n\n", flush=True)
    return has_failed


def main() -> bool:
    options, has_failed = options_of("tiles", __doc__), False
    for name, candidates, work in trials(options.shrink, options.device):
        try:
            has_failed |= tune(name, candidates, work, options.device)
        except Exception as error:
            has_failed = True
            print(f"# {name} failed as it is: {error!r}\n", flush=True)
    return has_failed


if __name__ == "__main__":
    sys.exit(main())
