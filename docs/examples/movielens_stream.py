"""Streams MovieLens in time order through a table that grows, and serves it from a second process.

The model is a factorization machine over hashed ids, so one table is all of it. While the trainer
learns from a window of ratings, the server scores that window with what the deltas have brought it
so far. The AUC is the server's, on ratings that its table has not seen. Each run has a capacity,
and admits an id at its first sighting or at a later one.
The data is the work of GroupLens Research at the University of Minnesota.
"""

import argparse
import multiprocessing
import sys
from multiprocessing.connection import Connection
from pathlib import Path
from typing import NamedTuple

import torch
from matplotlib.figure import Figure
from movielens import auc
from movielens_data import DataError, Samples, load
from torch import Tensor, nn

from fbgemm_gpu.nn import DeltaStream, DynamicEmbedding, QuantizedDynamicEmbedding

DIMENSION, BATCH_SIZE, WINDOW = 16, 100, 200


class Result(NamedTuple):
    rows: int
    auc: float
    delta_bytes: int  # the mean


def hashed(*columns: Tensor) -> Tensor:
    """An id for each combination of values. The products wrap, and so half of them are negative."""
    ids = torch.zeros_like(columns[0])
    for column in columns:
        ids = (ids ^ ids >> 29 ^ column) * 0x2545F4914F6CDD1D + 1
    return ids


def ids_of(samples: Samples) -> Tensor:
    """[ratings, features]. The crosses have a long tail: most of their ids come once."""
    user, item, occupation, genre, before = (bag[:, 0] for bag in samples.bags)
    features = [(user,), (item,), (user, genre), (item, occupation), (item, before)]
    return torch.stack([hashed(torch.tensor(n + 1), *own) for n, own in enumerate(features)], 1)


def logits(table: nn.Module, ids: Tensor) -> Tensor:
    """Column 0 of a row is its id's bias. The others meet those of each other feature."""
    rows = table(ids)
    biases, vectors = rows[..., 0], rows[..., 1:]
    return biases.sum(1) + (vectors.sum(1).square() - vectors.square().sum(1)).sum(1) / 2


def serve(trainer: Connection) -> None:
    """Applies each delta, and scores each array of ids, until it gets None."""
    torch.set_num_threads(1)
    table = QuantizedDynamicEmbedding(DIMENSION, "int8")
    while (message := trainer.recv()) is not None:
        if isinstance(message, bytes):
            table.apply_delta(message)
        else:
            trainer.send(logits(table, torch.from_numpy(message)).numpy())


def stream(server: Connection, ids: Tensor, labels: Tensor, capacity: int, admit: int) -> Result:
    table = DynamicEmbedding(DIMENSION, "adagrad", 0.1, max_rows=capacity, admit_after=admit)
    deltas, scores, sizes = DeltaStream(table, "int8"), [], []
    for window in torch.arange(len(ids)).split(WINDOW):
        # The first delta of a stream is the whole table, and replaces that of the run before.
        server.send(delta := deltas.export())
        server.send(ids[window].numpy())
        for batch in window.split(BATCH_SIZE):
            loss = nn.functional.binary_cross_entropy_with_logits
            loss(logits(table, ids[batch]), labels[batch]).backward()  # this updates the rows
        scores.append(torch.from_numpy(server.recv()))
        sizes.append(len(delta))
    return Result(table.num_embeddings, auc(torch.cat(scores), labels), sum(sizes) // len(sizes))


def plot(results: dict[int, list[Result]], path: Path) -> None:
    figure = Figure(figsize=(6, 3.6), layout="constrained")
    axes = figure.add_subplot(xscale="log", xlabel="Rows in the table", ylabel="AUC of the server")
    for admit, runs in results.items():
        rows, scores, _ = zip(*runs, strict=True)
        axes.plot(rows, scores, "o-", label=f"admit_after={admit}")
    axes.legend(loc="lower right")
    figure.savefig(path)


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--data", metavar="PATH", help="GroupLens's ml-100k folder or zip (default: fetch it)")
    add("--capacities", type=int, nargs="+", default=[1000, 3000, 10_000, 30_000, 200_000])
    add("--admit-after", type=int, default=3, help="sightings, in the runs with admission")
    add("--plot", type=Path, default="movielens_stream.png", metavar="FILE")
    args = parser.parse_args()
    if min(args.capacities) < 1 or not 2 <= args.admit_after <= 255:
        parser.error("a capacity must be at least 1, and --admit-after from 2 to 255")
    if not args.plot.parent.is_dir():
        parser.error(f"there is no folder {args.plot.parent} for the plot")
    return args


def main() -> None:
    args = parse_arguments()
    try:
        samples = load(args.data)  # in the order of their times
    except DataError as error:
        sys.exit(f"error: {error}")
    if len(samples.labels.unique()) < 2:
        sys.exit("error: an AUC needs both good and bad ratings")
    print(f"MovieLens (GroupLens Research): {len(samples):,} ratings\n")
    torch.set_num_threads(1)  # the batches are small, and the server needs a core
    server, trainer = multiprocessing.Pipe()
    process = multiprocessing.get_context("spawn").Process(
        target=serve, args=[trainer], daemon=True
    )
    process.start()
    trainer.close()

    ids, results = ids_of(samples), {1: [], args.admit_after: []}
    print(f"{'admit_after':>11}{'capacity':>10}{'rows':>10}{'AUC':>8}{'delta (KiB)':>13}")
    for admit, runs in results.items():
        for capacity in sorted(args.capacities):
            torch.manual_seed(0)
            runs.append(run := stream(server, ids, samples.labels, capacity, admit))
            size = run.delta_bytes / 1024
            print(f"{admit:11}{capacity:10,}{run.rows:10,}{run.auc:8.4f}{size:13.1f}", flush=True)
    server.send(None)
    process.join()
    plot(results, args.plot)
    print(f"\nThe plot is in {args.plot}")


if __name__ == "__main__":
    main()
