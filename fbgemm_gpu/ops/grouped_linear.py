"""A linear layer for each feature, applied to samples that hold their features side by side."""

import torch
from torch import Tensor

from fbgemm_gpu._script_classes import add_composite_shortcut
from fbgemm_gpu.ops._checks import InputError
from fbgemm_gpu.ops._registry import composite, differentiated_plainly, operator, shape_of
from fbgemm_gpu.ops.jagged._common import require_reals


@composite("permute102_baddbmm_permute102(Tensor bias, Tensor A, Tensor B) -> Tensor")
def permute102_baddbmm_permute102(bias: Tensor, A: Tensor, B: Tensor) -> Tensor:
    """``A[:, t] @ B[t] + bias[t]`` for each t.

    bias: [T, N]; A: [M, T, K]; B: [T, K, N]. Returns [M, T, N].

    >>> bias, A, B = torch.ones(2, 1), torch.ones(1, 2, 3), torch.ones(2, 3, 1)
    >>> ops.permute102_baddbmm_permute102(bias, A, B)
    tensor([[[4.],
             [4.]]])
    """
    if A.dim() != 3 or B.dim() != 3 or A.shape[1:] != B.shape[:2] or bias.shape != B.shape[::2]:
        raise InputError(
            "bias, A and B must have shapes [T, N], [M, T, K] and [T, K, N], not "
            f"{list(bias.shape)}, {list(A.shape)} and {list(B.shape)}"
        )
    return torch.baddbmm(bias.unsqueeze(1), A.transpose(0, 1), B).transpose(0, 1).contiguous()


@differentiated_plainly
@operator("_grouped_linear(Tensor bias, Tensor A, Tensor B) -> Tensor")
def _grouped_linear(bias: Tensor, A: Tensor, B: Tensor) -> Tensor:
    """The kernel of eager calls that need no gradient. It writes each result in its place."""
    require_reals(bias=bias, A=A, B=B)
    return permute102_baddbmm_permute102(bias, A, B)


@shape_of(_grouped_linear)
def _(bias: Tensor, A: Tensor, B: Tensor) -> Tensor:
    return A.new_empty(A.shape[0], *bias.shape)


add_composite_shortcut("permute102_baddbmm_permute102")
