"""The area under the ROC curve."""

import torch
from torch import Tensor

from fbgemm_gpu.ops._checks import require
from fbgemm_gpu.ops._registry import operator, shape_of, without_derivative
from fbgemm_gpu.ops._segments import check_indices


# The misspelling is part of FBGEMM's schema.
@without_derivative
@operator("batch_auc(int num_tasks, Tensor indices, Tensor laebls, Tensor weights) -> Tensor")
def batch_auc(num_tasks: int, indices: Tensor, labels: Tensor, weights: Tensor) -> Tensor:
    """The weighted area under each task's ROC curve, or 0.5 for a task with one class.

    indices, labels, weights: [num_tasks, N], where ``indices`` orders each task's samples by
    falling prediction. Returns [num_tasks], in the weights' dtype but at least FP32.

    >>> order, labels = torch.tensor([[3, 1, 2, 0]]), torch.tensor([[0.0, 0.0, 1.0, 1.0]])
    >>> ops.batch_auc(1, order, labels, torch.ones(1, 4))
    tensor([0.7500])
    """
    output = _empty_areas(num_tasks, indices, labels, weights)
    order = check_indices(indices, "indices", indices.shape[1]).view(indices.shape)
    # FP32 sums would stop counting at 2^24 samples.
    weight, label = (x.detach().gather(1, order).double() for x in (weights, labels))
    positives, negatives = weight * label, weight * (1 - label)
    heights = positives.cumsum(1) - positives / 2
    area = (negatives * heights)[:, 1:].sum(1)
    whole = positives.sum(1) * negatives.sum(1)
    return output.copy_(torch.where(whole == 0, 0.5, area / whole))


@shape_of(batch_auc)
def _empty_areas(num_tasks: int, indices: Tensor, labels: Tensor, weights: Tensor) -> Tensor:
    shapes = [list(x.shape) for x in (indices, labels, weights)]
    require(
        indices.dim() == 2 and len(indices) == num_tasks and shapes[0] == shapes[1] == shapes[2],
        f"indices, labels and weights must share a shape [{num_tasks}, N], but have {shapes}",
    )
    return weights.new_empty(num_tasks, dtype=torch.promote_types(weights.dtype, torch.float32))
