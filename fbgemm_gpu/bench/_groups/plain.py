"""A training step of plain PyTorch models, converted, against PyTorch with sparse gradients.

Each feature is a module of its own. The `tables` rows have no other layer, and the `model` rows
add an MLP. Both sides start from the same weights, and have been seen to move them alike.
"""

from copy import deepcopy
from typing import Any

import torch
from torch import Tensor, nn

from fbgemm_gpu import optim
from fbgemm_gpu.bench._compare import check_agreement, summary_of
from fbgemm_gpu.bench._measure import Options, Workload, seconds_each
from fbgemm_gpu.bench._tables import DLRM_BAGS, DLRM_ROWS, EPS, Tables, fill, training_steps
from fbgemm_gpu.nn import convert

HIDDEN, RATE = 64, 0.01


def _criteo(batch: int) -> Tables:
    return Tables([min(rows, 200_000) for rows in DLRM_ROWS], [64] * 26, DLRM_BAGS, batch)


SETTINGS = {
    "tables/adagrad_128": (_criteo(128), "Adagrad"),
    "tables/adagrad_2048": (_criteo(2048), "Adagrad"),
    "tables/sgd_2048": (_criteo(2048), "SGD"),
    "tables/two_towers_adam": (Tables([500_000] * 2, [64] * 2, [1, 1], 4096), "SparseAdam"),
    "model/adagrad_128": (_criteo(128), "Adagrad"),
    "model/adagrad_2048": (_criteo(2048), "Adagrad"),
}
ROWS = list(SETTINGS)


class Model(nn.Module):
    def __init__(self, tables: Tables, has_layers: bool) -> None:
        super().__init__()
        self.bags = nn.ModuleList()
        for shape in zip(tables.rows, tables.dims, strict=True):
            fill(weight := torch.empty(shape), 0.1)
            self.bags.append(
                nn.EmbeddingBag.from_pretrained(weight, False, mode="sum", sparse=True)
            )
        layers = nn.Linear(sum(tables.dims), HIDDEN), nn.Tanh(), nn.Linear(HIDDEN, 1)
        self.top = nn.Sequential(*layers) if has_layers else nn.Identity()

    def forward(self, *features: tuple[Tensor, Tensor]) -> Tensor:
        pooled = [bag(*feature) for bag, feature in zip(self.bags, features, strict=True)]
        return self.top(torch.cat(pooled, 1))


def _training(model: nn.Module, kind: Any, batches: list[Any], **options: Any) -> Workload:
    limits = {} if kind.__name__ == "SGD" else {"eps": EPS}
    optimizer = kind(model.parameters(), RATE, **limits, **options)

    def finish() -> None:
        with torch.sparse.check_sparse_tensor_invariants(False):
            optimizer.step()
        optimizer.zero_grad()

    return training_steps(model, batches, then=finish)


def run(options: Options) -> bool:
    print(f"{'':32}{'torch (us)':>12}{'ours (us)':>12}{'speedup':>9}{'in_backward':>13}")
    for row in filter(options.selects, ROWS):
        tables, name = SETTINGS[row]
        model, ours = Model(tables, row.startswith("model")), getattr(optim, name)
        batches = [tables.bags_by_table(request) for request in tables.requests()]
        sides = [
            _training(deepcopy(model), getattr(torch.optim, name), batches),
            _training(convert(deepcopy(model)), ours, batches),
            _training(convert(model), ours, batches, in_backward=True),
        ]
        expected, *results = map(summary_of, sides)
        for result in results:
            check_agreement(result, expected)
        stock, late, early = seconds_each(*(side.step for side in sides), rounds=options.rounds)
        times = f"{stock * 1e6:12.0f}{late * 1e6:12.0f}"
        print(f"{row:32}{times}{stock / late:9.2f}{stock / early:13.2f}", flush=True)
    return True
