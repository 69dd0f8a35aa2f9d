"""Trains a small DLRM on MovieLens-100k, quantizes it to INT8 and INT4, and serves it.

The model predicts whether a user rates a film 4 stars or more. The quantized versions run their
dense layers in int8 too. At the end, `deploy.optimize` makes the whole model one native call.
The data is the work of GroupLens Research at the University of Minnesota.
"""

import argparse
import copy
import sys
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch
from movielens_data import DENSE_FEATURES, FEATURES, Batch, DataError, Samples, load
from torch import Tensor, nn
from tqdm import tqdm

import fbgemm_cpu
from fbgemm_gpu import deploy
from fbgemm_gpu.split_embedding_configs import EmbOptimType, SparseType
from fbgemm_gpu.split_embedding_inference_converter import SplitEmbInferenceConverter
from fbgemm_gpu.split_table_batched_embeddings_ops_training import (
    ComputeDevice,
    EmbeddingLocation,
    SplitTableBatchedEmbeddingBagsCodegen,
)
from fbgemm_gpu.tbe.ssd import SSDTableBatchedEmbeddingBags

DIMENSION = 16
BATCH_SIZE = 512
SECONDS_PER_TIMING = 0.3
REQUESTS = (1, 64)  # the ratings in each request that is timed
PRECISIONS = ("fp32", "fp16", "bf16", "nfp8")
# The tables' optimizers, each with a learning rate that suits it.
OPTIMIZERS = {
    "sgd": (EmbOptimType.EXACT_SGD, 10.0),
    "adagrad": (EmbOptimType.EXACT_ADAGRAD, 0.05),
    "rowwise_adagrad": (EmbOptimType.EXACT_ROWWISE_ADAGRAD, 0.05),
    "adam": (EmbOptimType.ADAM, 0.01),
    "partial_rowwise_adam": (EmbOptimType.PARTIAL_ROWWISE_ADAM, 0.01),
    "lamb": (EmbOptimType.LAMB, 0.02),
    "partial_rowwise_lamb": (EmbOptimType.PARTIAL_ROWWISE_LAMB, 0.02),
    "lars_sgd": (EmbOptimType.LARS_SGD, 2.0),
}


class DLRM(nn.Module):
    """One vector per feature, their pairwise dot products, and a small network on top."""

    tables: Any  # quantizing swaps in the inference module

    def __init__(self, table_rows: list[int], optimizer: str, precision: str) -> None:
        super().__init__()
        optimizer_type, learning_rate = OPTIMIZERS[optimizer]
        self.tables = SplitTableBatchedEmbeddingBagsCodegen(
            [(rows, DIMENSION, EmbeddingLocation.HOST, ComputeDevice.CPU) for rows in table_rows],
            weights_precision=SparseType[precision.upper()],
            optimizer=optimizer_type,
            learning_rate=learning_rate,
        )
        self.tables.init_embedding_weights_uniform(-0.05, 0.05)
        self.bottom = nn.Sequential(nn.Linear(len(DENSE_FEATURES), DIMENSION), nn.ReLU())
        vectors = len(table_rows) + 1
        self.pairs = torch.triu_indices(vectors, vectors, offset=1)
        width = vectors * DIMENSION + self.pairs.shape[1]
        self.top = nn.Sequential(nn.Linear(width, 64), nn.ReLU(), nn.Linear(64, 1))

    def forward(self, batch: Batch) -> Tensor:
        pooled = self.tables(batch.indices, batch.offsets).float()  # [B, tables * DIMENSION]
        flat = torch.cat([self.bottom(batch.dense), pooled], 1)
        vectors = flat.unflatten(1, (-1, DIMENSION))
        products = (vectors @ vectors.mT)[:, self.pairs[0], self.pairs[1]]
        return self.top(torch.cat([flat, products], 1)).squeeze(1)


def train(model: DLRM, samples: Samples, epochs: int) -> None:
    dense_optimizer = torch.optim.Adam([*model.bottom.parameters(), *model.top.parameters()], 3e-3)
    batches = (batch for epoch in range(epochs) for batch in samples.batches(BATCH_SIZE, epoch))
    steps = epochs * -(-len(samples) // BATCH_SIZE)
    for batch in (progress := tqdm(batches, "training", total=steps, unit="step")):
        loss = nn.functional.binary_cross_entropy_with_logits(model(batch), batch.labels)
        dense_optimizer.zero_grad()
        loss.backward()  # the tables update themselves here
        dense_optimizer.step()
        progress.set_postfix(loss=f"{loss.item():.3f}", refresh=False)


def train_on_ssd(model: DLRM, samples: Samples, epochs: int) -> None:
    """Moves the tables to disk, trains them through a small cache, and moves them back."""
    in_memory, tables = model.tables, model.tables.split_embedding_weights()
    with tempfile.TemporaryDirectory() as directory:
        model.tables = on_ssd = SSDTableBatchedEmbeddingBags(
            [tuple(table.shape) for table in tables],
            feature_table_map=None,
            cache_sets=48,
            ssd_storage_directory=directory,
            weights_precision=in_memory.weights_precision,
            optimizer=in_memory.optimizer,
            learning_rate=in_memory.get_learning_rate(),
        )
        for stored, table in zip(on_ssd.split_embedding_weights()[0], tables, strict=True):
            stored.set_weights_and_ids(table, torch.arange(len(table)))
        train(model, samples, epochs)
        snapshots = on_ssd.split_embedding_weights(no_snapshot=False)[0]
        for stored, table in zip(snapshots, tables, strict=True):
            table.copy_(stored.full_tensor())
        on_ssd.close()
    model.tables = in_memory


def quantized(model: DLRM, precision: SparseType) -> DLRM:
    """A copy with tables of `precision` and int8 dense layers."""
    served = fbgemm_cpu.convert(copy.deepcopy(model))
    SplitEmbInferenceConverter(precision, pruning_ratio=None).convert_model(served)
    return served


def auc(scores: Tensor, labels: Tensor) -> float:
    """The chance that a positive sample scores above a negative one. A tie counts half."""
    positives, negatives = scores[labels == 1], scores[labels == 0].sort().values
    below, through = (torch.searchsorted(negatives, positives, right=r) for r in (False, True))
    return float((below + through).double().mean() / (2 * len(negatives)))


def calls_per_second(function: Callable[[], object]) -> float:
    function()
    start, calls = time.perf_counter(), 0
    while (elapsed := time.perf_counter() - start) < SECONDS_PER_TIMING:
        function()
        calls += 1
    return calls / elapsed


@torch.no_grad()
def report(name: str, model: DLRM, batch: Batch) -> None:
    indices, offsets = batch.indices, batch.offsets
    score = auc(model(batch), batch.labels)
    size = model.tables.weights_host.nbytes / 1024
    samples = calls_per_second(lambda: model(batch)) * len(batch.labels)
    lookups = calls_per_second(lambda: model.tables(indices, offsets)) * len(indices)
    dense = "INT8" if isinstance(model.top[0], fbgemm_cpu.Linear) else "FP32"
    print(f"{name:8}{score:8.4f}{size:12.1f}{samples:16,.0f}{lookups:18,.0f}{dense:>7}")


@torch.no_grad()
def report_serving(name: str, model: Callable[[Batch], Tensor], test: Samples) -> None:
    batch, requests = test.as_batch(), [next(iter(test.batches(size, 0))) for size in REQUESTS]
    micros = [1e6 / calls_per_second(partial(model, request)) for request in requests]
    print(f"{name:10}{auc(model(batch), batch.labels):8.4f}", *(f"{x:15,.1f}" for x in micros))


def save_for_cpp(served: deploy.OptimizedModel, batch: Batch, folder: Path) -> None:
    """The model, and a request with Python's scores, as fbgemm_cpu/example/serve.cpp reads them."""
    folder.mkdir(parents=True, exist_ok=True)
    served.save(folder / "model.fbg")
    arrays = {f"batch.{name}": getattr(batch, name) for name in ("dense", "indices", "lengths")}
    with open(folder / "request.txt", "w") as file:
        for name, values in (arrays | {"output": served(batch)}).items():
            print(name, *values.flatten().tolist(), file=file)


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--data", metavar="PATH", help="GroupLens's ml-100k folder or zip (default: fetch it)")
    add("--optimizer", type=str.lower, choices=OPTIMIZERS, default="rowwise_adagrad")
    add("--precision", type=str.lower, choices=PRECISIONS, default="fp32", help="while training")
    add("--storage", choices=("memory", "ssd"), default="memory", help="of tables in training")
    add("--save", type=Path, metavar="FOLDER", help="the served model and a request, for C++")
    add("--epochs", type=int, default=2)
    add("--seed", type=int, default=0)
    args = parser.parse_args()
    if args.epochs < 1:
        parser.error(f"--epochs must be at least 1, not {args.epochs}")
    if (args.storage, args.precision) == ("ssd", "nfp8"):
        parser.error("--storage ssd needs a --precision of fp32, fp16 or bf16")
    return args


def main() -> None:
    args = parse_arguments()
    try:
        samples = load(args.data)
    except DataError as error:
        sys.exit(f"error: {error}")
    training, test = samples.split(seed=args.seed)
    if len(test.labels.unique()) < 2:
        sys.exit(f"error: {len(samples)} ratings give no test set with both good and bad ones")
    print(
        f"MovieLens (GroupLens Research): {len(training):,} ratings to train, {len(test):,} to test"
    )

    torch.manual_seed(args.seed)
    model = DLRM([samples.table_rows[name] for name in FEATURES], args.optimizer, args.precision)
    (train_on_ssd if args.storage == "ssd" else train)(model, training, args.epochs)

    batch = test.as_batch()
    print(f"\ntables  {'AUC':>8}{'size (KiB)':>12}{'samples/s':>16}{'table rows/s':>18}  dense")
    report(args.precision.upper(), model, batch)
    for precision in (SparseType.INT8, SparseType.INT4):
        report(precision.name, quantized(model, precision), batch)

    served = deploy.optimize(model.eval(), next(iter(training.batches(BATCH_SIZE, 0))))
    print(f"\n{served}\n\nserved by {'AUC':>8}", *(f"{f'µs for {n}':>15}" for n in REQUESTS))
    report_serving("eager", model, test)
    report_serving("optimize", served, test)
    if args.save:
        save_for_cpp(served, batch, args.save)


if __name__ == "__main__":
    main()
