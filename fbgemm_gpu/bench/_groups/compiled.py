"""A step under torch.compile with Inductor, against the same step in eager mode.

The `tables` rows are the `train` group's: both sides run the same kernels, so they show what
calling a compiled graph costs. `floor` shows how much of that is PyTorch's: it is a layer of one
weight, with nothing of ours. The `model` rows put the tables into a small DLRM.
"""

from collections.abc import Callable
from itertools import cycle
from typing import Any

import torch
from torch import Tensor, nn

from fbgemm_gpu.bench._measure import BATCHES, Options, seconds_each
from fbgemm_gpu.bench._tables import DLRM_ROWS, Tables, dlrm, training_module, training_steps

ROWWISE = "EXACT_ROWWISE_ADAGRAD"
SETTINGS: dict[str, tuple[Tables, str, str]] = {
    "dlrm_rowwise_adagrad": (dlrm(128, 2048), ROWWISE, "FP32"),
    "dlrm_adagrad": (dlrm(64, 2048), "EXACT_ADAGRAD", "FP32"),
    "dlrm_fp16": (dlrm(128, 2048), ROWWISE, "FP16"),
    "one_hot_small": (Tables(DLRM_ROWS, [16] * 26, [1] * 26, 256), ROWWISE, "FP32"),
}
ROWS = ["floor", *(f"{part}/{name}" for part in ("tables", "model") for name in SETTINGS)]
DENSE_FEATURES, HIDDEN = 13, 64

Step = Callable[[], object]


class Loss(nn.Module):
    """The loss of a DLRM whose dense layers are small, so that the tables still count."""

    def __init__(self, tables: nn.Module, shapes: Tables) -> None:
        super().__init__()
        self.tables, self.dim, vectors = tables, shapes.dims[0], len(shapes.dims) + 1
        self.bottom = nn.Sequential(nn.Linear(DENSE_FEATURES, self.dim), nn.ReLU())
        self.pairs = torch.triu_indices(vectors, vectors, offset=1)
        width = self.dim + self.pairs.shape[1]
        self.top = nn.Sequential(nn.Linear(width, HIDDEN), nn.ReLU(), nn.Linear(HIDDEN, 1))

    def forward(self, dense: Tensor, labels: Tensor, indices: Tensor, offsets: Tensor) -> Tensor:
        bottom = self.bottom(dense)
        vectors = torch.cat([bottom, self.tables(indices, offsets)], 1).unflatten(1, (-1, self.dim))
        products = (vectors @ vectors.mT)[:, self.pairs[0], self.pairs[1]]
        scores = self.top(torch.cat([bottom, products], 1)).squeeze(1)
        return nn.functional.binary_cross_entropy_with_logits(scores, labels)


def _model_step(loss: Any, batches: list[Any]) -> Step:
    optimizer, requests = torch.optim.SGD(loss.parameters(), 1e-3), cycle(batches)

    def step() -> None:
        optimizer.zero_grad()
        loss(*next(requests)).backward()
        optimizer.step()

    return step


def steps_of(
    part: str, shapes: Tables, optimizer: str, precision: str, backend: str = "inductor"
) -> list[Step]:
    """The eager and the compiled step. They share their tables, and have been seen to agree."""
    torch.compiler.reset()
    module = training_module(shapes, optimizer, precision)
    batches: list[Any] = shapes.requests()
    if part == "model":
        samples = torch.rand(shapes.batch, DENSE_FEATURES), torch.rand(shapes.batch).round()
        module, batches = Loss(module, shapes), [(*samples, *batch) for batch in batches]
    for *_, indices, _ in batches:
        torch._dynamo.maybe_mark_dynamic(indices, 0)  # which saves the first, static compilation
    compiled = torch.compile(module, fullgraph=True, backend=backend)
    torch.testing.assert_close(compiled(*batches[0]), module(*batches[0]))
    build = _model_step if part == "model" else lambda *own: training_steps(*own).step
    steps = [build(each, batches) for each in (module, compiled)]
    for _ in range(BATCHES):
        steps[1]()
    return steps


def _empty_steps() -> list[Step]:
    layer = nn.Linear(1, 1, bias=False)
    sides: list[Any] = [layer, torch.compile(layer, fullgraph=True)]
    return [training_steps(side, [(torch.ones(1, 1),)]).step for side in sides]


def run(options: Options) -> bool:
    print(f"{'':32}{'eager (us)':>12}{'compiled (us)':>15}{'speedup':>9}")
    for row in filter(options.selects, ROWS):
        part, _, name = row.partition("/")
        steps = steps_of(part, *SETTINGS[name]) if name else _empty_steps()
        eager, compiled = seconds_each(*steps, rounds=options.rounds)
        print(
            f"{row:32}{eager * 1e6:12.0f}{compiled * 1e6:15.0f}{eager / compiled:9.2f}", flush=True
        )
    return True
