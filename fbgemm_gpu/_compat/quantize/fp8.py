"""The FP8 quantizers of FBGEMM's generative models, which other packages call."""

from typing import NoReturn

import torch
from torch import Tensor

from fbgemm_gpu._core.errors import ensure


def quantize_fp8_row(
    a: Tensor,
    scale_ub: Tensor | None = None,
    zero_start_index_M: Tensor | None = None,
    use_triton: bool = True,
    output_device: torch.device | None = None,
    align_rows_to: int | None = None,
) -> tuple[Tensor, Tensor]:
    """Quantizes [..., K] to FP8 with a scale for each row. Returns [..., K] and [...].

    Rows from `zero_start_index_M` on in each matrix count as zeros. `align_rows_to` pads K with
    zeros to a multiple.
    """
    if zero_start_index_M is not None:
        rows = torch.arange(a.shape[-2], device=a.device)
        a = a.masked_fill((rows >= zero_start_index_M.view(*a.shape[:-2], 1))[..., None], 0)
    if align_rows_to:
        a = torch.nn.functional.pad(a, (0, -a.shape[-1] % align_rows_to))
    codes, scales = torch.ops.fbgemm.quantize_fp8_per_row(torch.atleast_2d(a), None, scale_ub)
    return codes.view(a.shape).to(output_device), scales.view(a.shape[:-1]).to(output_device)


def triton_quantize_fp8_block(
    x: Tensor,
    block_m: int = 256,
    block_k: int = 256,
    scale_ub: Tensor | None = None,
    k_major: bool = True,
) -> tuple[Tensor, Tensor]:
    """Quantizes [..., K], taken as [M, K], to FP8 with a scale for each block.

    Returns [..., K] and [⌈M/block_m⌉, ⌈K/block_k⌉], which is transposed unless `k_major`.
    """
    ensure(min(block_m, block_k) > 0, f"a block cannot be {block_m} by {block_k}")
    matrix = torch.atleast_2d(x).flatten(0, -2)
    rows, columns = matrix.shape
    padded = torch.nn.functional.pad(matrix, (0, -columns % block_k, 0, -rows % block_m))
    down, across = padded.shape[0] // block_m, padded.shape[1] // block_k
    blocks = padded.reshape(down, block_m, across, block_k).transpose(1, 2)
    codes, scales = quantize_fp8_row(blocks.flatten(2), scale_ub)
    codes = codes.view(blocks.shape).transpose(1, 2).reshape(padded.shape)[:rows, :columns]
    return codes.contiguous().view(x.shape), scales if k_major else scales.T.contiguous()


def quantize_int4_preshuffle(*arguments: object, **options: object) -> NoReturn:
    """Refused: its layout serves only kernels for Hopper GPUs that this library does not have."""
    raise NotImplementedError(
        "preshuffled int4 weights need FBGEMM's own kernels for Hopper GPUs. In torchao choose "
        "another int4_packing_format; on the CPU, fbgemm_cpu.Linear has int4 weights"
    )


# torchao calls it by this name on GPUs, once it has found the package.
if not hasattr(torch.ops.triton, "quantize_fp8_row"):
    _operator = torch.library.custom_op(
        "triton::quantize_fp8_row", quantize_fp8_row, mutates_args=()
    )
    _operator.register_fake(quantize_fp8_row)
