"""The FP8 operators. As in FBGEMM, they are in ``torch.ops.fbgemm`` once this is imported."""

import torch

import fbgemm_gpu
from fbgemm_gpu.experimental.gen_ai import quantize

open_source = fbgemm_gpu.open_source

quantize_fp8_per_row = torch.ops.fbgemm.quantize_fp8_per_row
quantize_fp8_per_tensor = torch.ops.fbgemm.quantize_fp8_per_tensor
f8f8bf16 = torch.ops.fbgemm.f8f8bf16
f8f8bf16_rowwise = torch.ops.fbgemm.f8f8bf16_rowwise
f8f8bf16_rowwise_batched = torch.ops.fbgemm.f8f8bf16_rowwise_batched
f8f8bf16_tensorwise = torch.ops.fbgemm.f8f8bf16_tensorwise
f8f8bf16_blockwise = torch.ops.fbgemm.f8f8bf16_blockwise
