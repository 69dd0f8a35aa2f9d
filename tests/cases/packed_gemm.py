import torch

from fbgemm_gpu.ops.packed_gemm import pack_weight_codes, pack_weights
from tests.cases import Case, cases

OURS = "FBGEMM has no such operator"
INT8, INT4, FP16, BF16 = range(4)
# (M, N, K): ragged tiles and lines, and one that is large enough for threads.
SHAPES = [(3, 20, 37), (1, 70, 64), (25, 81, 270), (0, 5, 8), (2, 0, 8), (2, 3, 0), (50, 200, 96)]


def codes(*shape, dtype=torch.int8):
    return torch.randint(256, shape).to(dtype)


def packed_codes(outputs, inputs, zero_points=True):
    zero_point = codes(outputs).int() * zero_points
    return pack_weight_codes(codes(outputs, inputs), torch.rand(outputs) / 100 + 1e-3, zero_point)


@cases("_pack_weights")
def _():
    for _, outputs, inputs in SHAPES[:-1]:
        weight = torch.randn(outputs, inputs) * torch.rand(outputs, 1) ** 8
        weight[1:2], weight[2:3] = 0.3, 0
        for format in range(4):
            yield Case(weight, format, True, 0, peer=OURS)
        yield Case(weight.half(), INT8, False, 0, peer=OURS)
        yield Case(weight.bfloat16(), INT4, True, 8, peer=OURS)


@cases("_pack_weight_codes")
def _():
    for _, outputs, inputs in SHAPES:
        for count in (1, outputs):
            parameters = (torch.rand(count) + 0.1, codes(count).int())
            yield Case(codes(outputs, inputs), *parameters, peer=OURS)


@cases("_packed_linear")
def _():
    for rows, outputs, inputs in SHAPES:
        x, bias = torch.randn(rows, inputs), torch.randn(outputs)
        weight = torch.randn(outputs, inputs) / max(inputs, 1) ** 0.5
        for format, dtype in enumerate([torch.float32, torch.float32, torch.half, torch.bfloat16]):
            packed = pack_weights(weight, format, True, 0)
            terms = inputs + 1
            yield Case(x.to(dtype), packed, outputs, bias, False, rows == 3, terms=terms, peer=OURS)
        yield Case(x, packed, outputs, bias, True, False, terms=terms, peer=OURS)
        # Only integer sums have one right result to the last bit.
        arguments = x[None], packed_codes(outputs, inputs), outputs, None, True, False
        yield Case(*arguments, peer=OURS, is_defined=lambda *spoilt: spoilt[4])


@cases("_packed_quantized_linear")
def _():
    for rows, outputs, inputs in SHAPES:
        x = codes(rows, inputs, dtype=torch.uint8)
        for bias, *output in [
            (torch.randn(outputs), torch.uint8, 0.3, 100),
            (codes(outputs).int() * 99, torch.int32, 1.0, 0),
            (None, torch.float32, 1.0, 0),
        ]:
            packed = packed_codes(outputs, inputs, zero_points=bias is not None)
            yield Case(x, 0.02, 120, packed, outputs, bias, rows == 25, *output, peer=OURS)


@cases("_packed_quantized_conv2d")
def _():
    for channels, outputs, groups in [(3, 20, 1), (70, 70, 70), (24, 12, 6), (4, 38, 2), (2, 0, 1)]:
        for batch, kernel, *geometry in [
            (2, [3, 3], [1, 1], [1, 1], [1, 1]),
            (1, [2, 3], [2, 1], [0, 3], [2, 2]),
            (0, [1, 1], [1, 1], [0, 0], [1, 1]),
        ]:
            x = codes(batch, 5, 7, channels, dtype=torch.uint8)
            packed = packed_codes(outputs, kernel[0] * kernel[1] * channels // groups)
            layer = (packed, outputs, torch.randn(outputs), batch == 1, torch.uint8, 0.1, 99)
            yield Case(x, 0.02, 120, *layer, kernel, *geometry, groups, peer=OURS)
