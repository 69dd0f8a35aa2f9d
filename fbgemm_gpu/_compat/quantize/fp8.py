"""The FP8 quantizer of FBGEMM's generative models, as a function and as an operator."""

from typing import NoReturn

import torch
from torch import Tensor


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
