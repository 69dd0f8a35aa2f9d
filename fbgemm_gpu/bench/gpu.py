"""The tables' bandwidth on a GPU, as a share of a device copy's, beside ``nn.EmbeddingBag``.

Run it as ``python -m fbgemm_gpu.bench.gpu``. Only the bytes that any implementation must move
count: the forward pass reads a row for each index and writes the output, and the backward pass
reads the gradient and reads and writes each distinct row.
"""

import argparse
import statistics
import sys
import time
from collections.abc import Callable, Iterator
from itertools import cycle
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fbgemm_gpu.split_table_batched_embeddings_ops_inference import (
    IntNBitTableBatchedEmbeddingBagsCodegen,
)
from fbgemm_gpu.split_table_batched_embeddings_ops_training import (
    ComputeDevice,
    EmbeddingLocation,
    OptimType,
    SparseType,
    SplitTableBatchedEmbeddingBagsCodegen,
)

_BATCHES = 4  # so that no cache holds a batch's rows when it comes round again
_ROUNDS = 5


class Shape(NamedTuple):
    tables: int
    rows: int
    dim: int
    bags: int
    length: int
    skew: float = 1  # rows are drawn as rows·u^skew, for uniform u

    def shrunk(self, factor: int) -> "Shape":
        return self._replace(rows=self.rows // factor, bags=self.bags // factor)


SHAPES = {
    "pooled": Shape(16, 500_000, 128, 4096, 32),
    "wide": Shape(8, 250_000, 512, 2048, 16),
    "one-hot": Shape(32, 500_000, 64, 16384, 1),
    "hot rows": Shape(16, 500_000, 128, 4096, 32, skew=8),
}


def seconds_of(step: Callable[[], object], device: torch.device) -> float:
    times = []
    for _ in range(1 + _ROUNDS):  # the first round compiles
        start = time.perf_counter()
        for _ in range(2 * _BATCHES):
            step()
        torch.get_device_module(device).synchronize(device)
        times.append((time.perf_counter() - start) / (2 * _BATCHES))
    return statistics.median(times[1:])


def _copy_rate(size: int, device: torch.device) -> float:
    source = torch.ones(size // 4, device=device)
    target = torch.empty_like(source)
    return 2 * size / seconds_of(lambda: target.copy_(source), device)


def _passes(
    forward: Callable[[Tensor], Tensor],
    after: Callable[[], object],
    batches: list[Tensor],
    gradient: Tensor,
) -> tuple[float, float]:
    """The seconds of a forward pass, and those that the rest of a step adds."""
    indices = cycle(batches)

    def step() -> None:
        forward(next(indices)).backward(gradient)
        after()

    first = seconds_of(lambda: forward(next(indices)), gradient.device)
    return first, seconds_of(step, gradient.device) - first


def draw(s: Shape, device: torch.device) -> tuple[Tensor, Tensor]:
    """The indices, [batches, tables, lookups], and the offsets of a batch."""
    draws = torch.rand(_BATCHES, s.tables, s.bags * s.length, device=device) ** s.skew
    offsets = torch.arange(0, draws[0].numel() + 1, s.length, device=device)
    return (draws * s.rows).long().clamp(max=s.rows - 1), offsets


def trained(s: Shape, precision: SparseType, device: torch.device) -> Any:
    place = EmbeddingLocation.DEVICE, ComputeDevice.CUDA
    place = (EmbeddingLocation.HOST, ComputeDevice.CPU) if device.type == "cpu" else place
    return SplitTableBatchedEmbeddingBagsCodegen(
        [(s.rows, s.dim, *place)] * s.tables,
        optimizer=OptimType.EXACT_ROWWISE_ADAGRAD,
        weights_precision=precision,
        device=device,
    )


def served(s: Shape, precision: SparseType, device: torch.device) -> Any:
    location = EmbeddingLocation.HOST if device.type == "cpu" else EmbeddingLocation.DEVICE
    tables = [("", s.rows, s.dim, precision, location)] * s.tables
    module = IntNBitTableBatchedEmbeddingBagsCodegen(tables, device=device)
    module.initialize_weights()
    return module


def _measure(s: Shape, device: torch.device) -> Iterator[tuple[str, float, float, float | None]]:
    """Yields a pass, its bytes, our seconds and PyTorch's."""
    own, offsets = draw(s, device)
    stacked = own + torch.arange(s.tables, device=device)[:, None] * s.rows
    batches, size = list(own.flatten(1)), own[0].numel()
    distinct, vectors = len(stacked[0].unique()), 4 * s.tables * s.bags * s.dim
    gradient = torch.randn(s.bags, s.tables * s.dim, device=device)

    # One bag over all tables stacked, with sparse SGD, is PyTorch's fastest equivalent.
    bag = torch.nn.EmbeddingBag(s.tables * s.rows, s.dim, mode="sum", sparse=True, device=device)
    optimizer = torch.optim.SGD(bag.parameters(), lr=0.01)
    theirs = _passes(
        lambda indices: bag(indices, offsets[:-1]),
        lambda: (optimizer.step(), optimizer.zero_grad()),
        list(stacked.flatten(1)),
        gradient.view(-1, s.dim),
    )
    for precision in (SparseType.FP32, SparseType.FP16):
        module = trained(s, precision, device)
        ours = _passes(lambda x, m=module: m(x, offsets), lambda: None, batches, gradient)  # type: ignore[misc]
        row = s.dim * precision.as_dtype().itemsize
        sizes = size * row + vectors, 2 * distinct * row + vectors
        for i, name in enumerate(("forward", "backward")):
            peer = theirs[i] if precision == SparseType.FP32 else None
            yield f"{precision.name} {name}", sizes[i], ours[i], peer
    for precision in (SparseType.INT8, SparseType.INT4):
        module = served(s, precision, device)
        indices = cycle(batches)
        seconds = seconds_of(lambda m=module, x=indices: m(next(x), offsets), device)  # type: ignore[misc]
        row = s.dim * precision.bit_rate() // 8 + 4
        yield f"{precision.name} inference", size * row + vectors // 2, seconds, None


def options_of(name: str, description: str | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(f"python -m fbgemm_gpu.bench.{name}", description=description)
    parser.add_argument("--device", type=torch.device, default="cuda")
    parser.add_argument(
        "--shrink", type=int, default=1, help="divides rows and bags (needs 16 GB at 1)"
    )
    options = parser.parse_args()
    if options.device.type == "cuda" and not torch.cuda.is_available():
        parser.error("this build of PyTorch finds no GPU")
    if not 1 <= options.shrink <= 2048:
        parser.error(f"--shrink must be 1 to 2048, not {options.shrink}")
    torch.manual_seed(0)
    return options


def main() -> bool:
    """Returns whether anything has failed."""
    options, has_failed = options_of("gpu", __doc__), False
    rate = _copy_rate(2**30 // options.shrink, options.device)
    print(f"A device copy moves {rate / 1e9:.0f} GB/s, reads and writes together.\n")
    print("| Shape | Pass | µs | GB/s | Share of copy | nn.EmbeddingBag, µs |")
    print("|---|---|--:|--:|--:|--:|")
    for label, shape in SHAPES.items():
        try:
            for name, size, ours, theirs in _measure(shape.shrunk(options.shrink), options.device):
                figures = f"{ours * 1e6:.0f} | {size / ours / 1e9:.0f} | {size / ours / rate:.0%}"
                peer = "" if theirs is None else f"{theirs * 1e6:.0f}"
                print(f"| {label} | {name} | {figures} | {peer} |", flush=True)
        except Exception as error:
            has_failed = True
            print(f"| {label} | failed: {error!r} | | | | |", flush=True)
    return has_failed


if __name__ == "__main__":
    sys.exit(main())
