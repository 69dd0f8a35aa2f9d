"""The area under the ROC curve, as a function and as modules."""

import torch
from torch import Tensor

from fbgemm_gpu._pickling import PickledModule, published_in


def auc(n_tasks: int, predictions: Tensor, labels: Tensor, weights: Tensor) -> Tensor:
    """The weighted area under each task's ROC curve, or 0.5 for a task with one class.

    Equal predictions count in the order given.

    predictions, labels, weights: [n_tasks, N]. Returns [n_tasks].

    >>> predictions, labels = torch.tensor([[0.1, 0.5, 0.4, 0.8]]), torch.tensor([[0, 0, 1, 1]])
    >>> auc(1, predictions, labels, torch.ones(1, 4))
    tensor([0.7500])
    """
    order = predictions.argsort(dim=-1, descending=True, stable=True)
    return torch.ops.fbgemm.batch_auc(n_tasks, order, labels, weights)


class Auc(PickledModule):
    """:func:`auc` as a module."""

    def __init__(self) -> None:
        super().__init__()

    def forward(self, n_tasks: int, predictions: Tensor, labels: Tensor, weights: Tensor) -> Tensor:
        return auc(n_tasks, predictions, labels, weights)


class BatchAuc(Auc):
    """Another name for :class:`Auc`."""


published_in("fbgemm_gpu.metrics", Auc, BatchAuc)
