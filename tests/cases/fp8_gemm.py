import math

import torch

from tests.cases import Case, cases

GPU_ONLY = "FBGEMM runs it only on GPUs"
E4M3, E5M2 = torch.float8_e4m3fn, torch.float8_e5m2
# (M, N, K)
SHAPES = [(3, 20, 37), (1, 70, 64), (0, 5, 8), (2, 0, 8), (2, 3, 0), (15, 130, 601)]


def inputs():
    for dtype in (torch.bfloat16, torch.float32, torch.float16):
        for shape in [(3, 20), (2, 3, 33), (0, 4), (2, 0), (70, 600)]:
            yield (torch.randn(shape) * torch.rand(*shape[:-1], 1) ** 8 * 100).to(dtype)


def codes(*shape, dtype=E4M3):
    return torch.randn(shape).to(dtype)


def scales(*shape):
    return torch.rand(shape) / 8 + 0.01


@cases("_quantize_scaled_fp8")
def _():
    for x in inputs():
        yield Case(x, None, math.inf, E4M3, peer=GPU_ONLY)
        yield Case(x, len(x) // 2, 9.0, E5M2, peer=GPU_ONLY)


@cases("quantize_fp8_per_row")
def _():
    for x in inputs():
        yield Case(x, peer=GPU_ONLY)
        yield Case(x, torch.tensor([1]), torch.tensor([9.0]), E5M2, peer=GPU_ONLY)


@cases("quantize_fp8_per_tensor")
def _():
    for x in inputs():
        yield Case(x, peer=GPU_ONLY)
        yield Case(x, torch.tensor([len(x) // 2]), torch.tensor([9.0]), peer=GPU_ONLY)


# The error of FP32 sums is far below BF16's, so it can change only the last rounding.
@cases("f8f8bf16_rowwise")
def _():
    for m, n, k in SHAPES:
        yield Case(codes(m, k), codes(n, k), scales(m), scales(n), terms=1, peer=GPU_ONLY)
        operands = (codes(2, m, k, dtype=E5M2), codes(n, k, dtype=E5M2), scales(2, m), scales(n, 1))
        yield Case(*operands, torch.randn(n).bfloat16(), False, terms=1, peer=GPU_ONLY)


@cases("f8f8bf16_rowwise_batched")
def _():
    for m, n, k in SHAPES:
        operands = (codes(3, m, k), codes(3, n, k), scales(3, m), scales(3, n))
        output = torch.zeros(3, m, n, dtype=torch.bfloat16)
        yield Case(*operands, terms=1, peer=GPU_ONLY)
        yield Case(*operands, torch.randn(3, n), True, output, terms=1, peer=GPU_ONLY)


@cases("f8f8bf16_tensorwise")
def _():
    for m, n, k in SHAPES:
        yield Case(codes(m, k, dtype=E5M2), codes(n, k), 0.3, terms=1, peer=GPU_ONLY)


@cases("f8f8bf16")
def _():
    for m, n, k in SHAPES:
        yield Case(codes(m, k), codes(n, k), scales(1, 1), terms=1, peer=GPU_ONLY)


@cases("f8f8bf16_blockwise")
def _():
    for m, n, k in SHAPES:
        for blocks in [(128, 128, 128), (2, 7, 30)]:
            rows, columns, groups = (-(-a // b) for a, b in zip((m, n, k), blocks, strict=True))
            grids = (scales(rows, groups), scales(columns, groups))
            yield Case(codes(m, k), codes(n, k), *grids, *blocks, terms=1, peer=GPU_ONLY)
