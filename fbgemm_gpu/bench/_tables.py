"""Embedding workloads that run unchanged on any ``fbgemm_gpu``, through its public interface.

The modules are imported where they are built, so that the memory benchmark can first measure
PyTorch alone.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from itertools import cycle
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fbgemm_gpu.bench._measure import BATCHES, Workload
from fbgemm_gpu.bench._traffic import Sweep, Traffic, rows_of, through

# Bag sizes and table heights of the 26 features of MLPerf's DLRMv2, heights capped at 500k.
DLRM_BAGS = [3, 2, 1, 2, 6, 1, 1, 1, 1, 7, 3, 8, 1, 6, 9, 5, 1, 1, 1, 12, 100, 27, 10, 3, 1, 1]
DLRM_ROWS = [
    500000, 39060, 17295, 7424, 20265, 3, 7122, 1543, 63, 500000, 500000, 405282, 10,
    2209, 11938, 155, 4, 976, 14, 500000, 500000, 500000, 500000, 12973, 108, 36,
]  # fmt: skip
LEARNING_RATE, EPS = 0.05, 1e-3

Request = tuple[Tensor, Tensor]  # indices and offsets


@dataclass(frozen=True)
class Tables:
    rows: list[int]
    dims: list[int]
    bags: list[int]  # mean lengths
    batch: int
    skewed: bool = True
    hot_share: float = 0.0  # of the lookups, which go to just four rows of each table

    def _request(self, rng: np.random.Generator) -> Request:
        indices, lengths = [], []
        for rows, bag in zip(self.rows, self.bags, strict=True):
            sizes = rng.integers(bag - bag // 2, bag + bag // 2 + 1, self.batch)
            draws = rng.random(int(sizes.sum()))
            # rows**u is a power law of exponent 1; the multiplier scatters the hot rows.
            ranks = (rows**draws - 1 if self.skewed else rows * draws).astype(np.int64)
            if self.hot_share:
                ranks = np.where(rng.random(len(ranks)) < self.hot_share, ranks % 4, ranks)
            indices.append(ranks * 2654435761 % rows)
            lengths.append(sizes)
        offsets = np.concatenate([[0], np.cumsum(np.concatenate(lengths))])
        return torch.from_numpy(np.concatenate(indices)), torch.from_numpy(offsets)

    def requests(self, dtype: torch.dtype = torch.int64, count: int = BATCHES) -> list[Request]:
        rng = np.random.default_rng(0)
        drawn = (self._request(rng) for _ in range(count))
        return [(indices.to(dtype), offsets.to(dtype)) for indices, offsets in drawn]

    def indices_by_table(self, request: Request) -> tuple[Tensor, ...]:
        indices, offsets = request
        return indices.split(offsets[:: self.batch].diff().tolist())

    def bags_by_table(self, request: Request) -> list[Request]:
        """As `torch.nn.EmbeddingBag` takes them."""
        starts = request[1][:-1].view(-1, self.batch)
        return list(zip(self.indices_by_table(request), starts - starts[:, :1], strict=True))


def dlrm(dim: int, batch: int) -> Tables:
    return Tables(DLRM_ROWS, [dim] * 26, DLRM_BAGS, batch)


UNIFORM = Tables([1_000_000] * 8, [64] * 8, [20] * 8, 2048, skewed=False)
HISTORY = Tables([500_000] * 2, [64] * 2, [100] * 2, 256)


def fill(table: Tensor, scale: float = 1.0) -> None:
    """Writes values that depend only on the table's shape, without a second copy of it."""
    generator = torch.Generator().manual_seed(sum(table.shape))
    tile = (torch.rand(1021, table.shape[1], generator=generator) - 0.5) * scale
    for part in table.detach().split(len(tile)):
        part.copy_(tile[: len(part)])


def training_module(
    tables: Tables, optimizer: str, precision: str = "FP32", pooling: str = "SUM", **options: Any
) -> Any:
    from fbgemm_gpu import split_table_batched_embeddings_ops_training as api
    from fbgemm_gpu.split_embedding_configs import EmbOptimType, SparseType

    place = (api.EmbeddingLocation.HOST, api.ComputeDevice.CPU)
    module = api.SplitTableBatchedEmbeddingBagsCodegen(
        [(rows, dim, *place) for rows, dim in zip(tables.rows, tables.dims, strict=True)],
        optimizer=EmbOptimType[optimizer],
        weights_precision=SparseType[precision],
        pooling_mode=api.PoolingMode[pooling],
        learning_rate=LEARNING_RATE,
        **(options if optimizer.endswith("SGD") else {"eps": EPS, **options}),
    )
    for weights in module.split_embedding_weights():
        fill(weights)
    return module


def inference_module(tables: Tables, precision: str, pooling: str = "SUM") -> Any:
    from fbgemm_gpu import split_table_batched_embeddings_ops_common as common
    from fbgemm_gpu import split_table_batched_embeddings_ops_inference as api
    from fbgemm_gpu.split_embedding_configs import SparseType

    kind = (SparseType[precision], common.EmbeddingLocation.HOST)
    module = api.IntNBitTableBatchedEmbeddingBagsCodegen(
        [("", rows, dim, *kind) for rows, dim in zip(tables.rows, tables.dims, strict=True)],
        device="cpu",
        output_dtype=SparseType.FP32,
        pooling_mode=common.PoolingMode[pooling],
    )
    module.initialize_weights()
    for codes, scale_bias in module.split_embedding_weights():
        if scale_bias is None:
            fill(codes.view(SparseType[precision].as_dtype()))
        else:
            codes.random_(256, generator=torch.Generator().manual_seed(0))
            halves = torch.empty(len(codes), 2, dtype=torch.float16)
            fill(halves, 0.1)
            scale_bias.copy_(halves.view(torch.uint8))
    return module


def _with_weights(requests: list[Request]) -> list[tuple[Tensor, ...]]:
    generator = torch.Generator().manual_seed(0)
    return [(*request, torch.rand(len(request[0]), generator=generator)) for request in requests]


def training_steps(
    module: Any, batches: list[Any], tolerance: float = 1e-3, then: Callable[[], object] = tuple
) -> Workload:
    """A step is a forward, a backward and `then`. The result is what a pass of them changes."""
    size = max(module(*batch).numel() for batch in batches)
    noise = torch.randn(size, generator=torch.Generator().manual_seed(0)) * 0.01
    requests = cycle(batches)

    def step() -> None:
        out = module(*next(requests))
        out.backward(noise[: out.numel()].view_as(out))
        then()

    def result() -> Tensor:
        before = module(*batches[0]).detach()
        for _ in batches:
            step()
        return module(*batches[0]).detach() - before

    return Workload(step, result, tolerance)


def _lookup_traffic(
    tables: Tables, weights: list[Tensor], sizes: list[int], batches: list[Any], output_bytes: int
) -> Traffic:
    lookups = [tables.indices_by_table(batch[:2]) for batch in batches]
    rows = [torch.cat(list(map(rows_of, weights, indices, sizes))) for indices in lookups]
    values = sum(len(rows) * dim for rows, dim in zip(lookups[0], tables.dims, strict=True))
    return Traffic([Sweep("read", rows), through("write", output_bytes)], values)


def _inference_traffic(module: Any, tables: Tables, batches: list[Any]) -> Traffic:
    weights = [rows for rows, _ in module.split_embedding_weights(split_scale_shifts=False)]
    parts = module.split_embedding_weights()
    sizes = [sum(part.shape[1] for part in pair if part is not None) for pair in parts]
    return _lookup_traffic(tables, weights, sizes, batches, module(*batches[0]).nbytes)


def _training_traffic(module: Any, tables: Tables, batches: list[Any]) -> Traffic:
    weights, output_bytes = module.split_embedding_weights(), module(*batches[0]).nbytes
    forward = _lookup_traffic(
        tables, weights, [w[0].nbytes for w in weights], batches, output_bytes
    )
    states = module.split_optimizer_states() or [[]] * len(weights)
    arrays = [[w, *own] for w, own in zip(weights, states, strict=True)]

    def updated(table: list[Tensor], indices: Tensor) -> Tensor:
        rows = indices.unique()
        return torch.stack([rows_of(array, rows) for array in table], 1).view(-1, 2)

    rows = [torch.cat(list(map(updated, arrays, tables.indices_by_table(b[:2])))) for b in batches]
    backward = [through("read", output_bytes), Sweep("rewrite", rows)]
    return Traffic(forward.sweeps + backward, 2 * forward.multiply_adds)


def train(
    tables: Tables,
    optimizer: str = "EXACT_ROWWISE_ADAGRAD",
    precision: str = "FP32",
    pooling: str = "SUM",
    weighted: bool = False,
) -> Workload:
    batches = _with_weights(tables.requests()) if weighted else tables.requests()
    # We round FP16 weights stochastically, and the peer to nearest.
    tolerance = 1e-3 if precision == "FP32" else 0.2
    module = training_module(tables, optimizer, precision, pooling)
    workload = training_steps(module, batches, tolerance)
    return replace(workload, traffic=partial(_training_traffic, module, tables, batches))


def infer(
    tables: Tables,
    precision: str = "INT8",
    pooling: str = "SUM",
    weighted: bool = False,
    count: int = BATCHES,
) -> Workload:
    module = inference_module(tables, precision, pooling)
    plain = tables.requests(torch.int32, count)
    batches = _with_weights(plain) if weighted else plain
    requests = cycle(batches)
    traffic = partial(_inference_traffic, module, tables, batches)
    return Workload(lambda: module(*next(requests)), lambda: module(*batches[0]), traffic=traffic)
