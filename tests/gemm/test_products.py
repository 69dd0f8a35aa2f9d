import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from fbgemm_cpu import linear, pack, pack_codes, quantized_linear
from tests.cases.packed_gemm import codes
from tests.support import threads

FORMATS = ["int8", "int4", "fp16", "bf16"]
shapes = st.tuples(st.integers(1, 40), st.integers(1, 150), st.integers(1, 300))


def exact(x, zero_point, w, w_zero_point):
    return (x.long() - zero_point) @ (w.long() - torch.as_tensor(w_zero_point).view(-1, 1)).T


def sums(x, zero_point, weights, bias=None, **options):
    return quantized_linear(x, 1.0, zero_point, weights, bias, dtype=torch.int32, **options)


@given(shapes, st.integers(0, 255), st.booleans(), st.booleans())
def test_integer_sums_are_exact(kernels, shape, zero_point, asymmetric, relu):
    rows, outputs, inputs = shape
    x, w = codes(rows, inputs, dtype=torch.uint8), codes(outputs, inputs)
    w_zero_point, bias = codes(outputs).int() * asymmetric, codes(outputs).int() * 1000
    expected = exact(x, zero_point, w, w_zero_point) + bias
    actual = sums(x, zero_point, pack_codes(w, 1.0, w_zero_point), bias, relu=relu)
    assert torch.equal(actual.long(), expected.relu() if relu else expected)


@pytest.mark.parametrize("inputs, w_zero_points", [(65793, [0]), (33025, [-128, 127])])
def test_extreme_codes_are_exact_at_the_largest_size(kernels, inputs, w_zero_points):
    x = torch.tensor([[255], [0]], dtype=torch.uint8).expand(-1, inputs)
    w = torch.tensor([[-128], [127]], dtype=torch.int8).expand(-1, inputs)
    for w_zero_point in w_zero_points:
        for zero_point in (0, 255):
            actual = sums(x, zero_point, pack_codes(w, 1.0, w_zero_point))
            assert torch.equal(actual.long(), exact(x, zero_point, w, w_zero_point))


@pytest.mark.parametrize("shape", [(601, 17, 40), (300, 333, 130), (1, 2100, 515), (80, 70, 4100)])
def test_blocks_and_threads_cover_the_product(kernels, shape):
    rows, outputs, inputs = shape
    x, w = codes(rows, inputs, dtype=torch.uint8), codes(outputs, inputs)
    for count in (1, 5):
        with threads(count):
            assert torch.equal(sums(x, 3, pack_codes(w, 1.0, 9)).long(), exact(x, 3, w, 9))


def test_requantization_rounds_to_the_nearest_code(kernels):
    x, w = codes(9, 50, dtype=torch.uint8), codes(35, 50)
    scale, bias = torch.rand(35) / 50 + 0.001, torch.randn(35)
    real = (exact(x, 130, w, 0) * 0.05 * scale.double() + bias).relu()
    output = {"dtype": torch.uint8, "output_scale": 0.2, "output_zero_point": 7}
    actual = quantized_linear(x, 0.05, 130, pack_codes(w, scale), bias, relu=True, **output)
    assert (actual - (real / 0.2 + 7).clamp(max=255)).abs().max() <= 0.5 + 256 * 4 * 2**-24
    assert (actual.min(), actual.max()) == (7, 255)


def assert_is_fp32_product(x, weights, bias):
    w = weights.unpack().double()
    expected = x.double() @ w.T + bias
    # An int4 weight is the difference of two terms, each up to twice its row's largest in size.
    sizes = 3 * w.abs().amax(1, keepdim=True).expand_as(w) if weights.format == "int4" else w.abs()
    bound = (x.shape[1] + 3) * 2**-24 * (x.double().abs() @ sizes.T + bias.abs())
    if x.dtype != torch.float32:
        limits = torch.finfo(x.dtype)
        bound += limits.eps / 2 * (expected.abs() + bound).clamp(min=limits.tiny)
    assert ((linear(x, weights, bias) - expected).abs() <= bound).all()


@pytest.mark.parametrize("format", FORMATS)
@given(shapes, st.sampled_from([torch.float32, torch.float16, torch.bfloat16]), st.integers(1, 40))
def test_weight_only_products_sum_in_fp32(kernels, format, shape, dtype, eighth_of_group):
    rows, outputs, inputs = shape
    group_size = 8 * eighth_of_group if format == "int4" else None
    weights = pack(torch.randn(outputs, inputs), format, group_size=group_size)
    assert_is_fp32_product(torch.randn(rows, inputs).to(dtype), weights, torch.randn(outputs))


@given(shapes, st.sampled_from([torch.float32, torch.float16, torch.bfloat16]))
def test_bf16_arithmetic_rounds_the_input_and_sums_in_fp32(kernels, shape, dtype):
    rows, outputs, inputs = shape
    weights, x = pack(torch.randn(outputs, inputs), "bf16"), torch.randn(rows, inputs).to(dtype)
    rounded, w = x.bfloat16().double(), weights.unpack().double()
    expected, actual = rounded @ w.T, linear(x, weights, dynamic=True)
    bound, limits = (inputs + 3) * 2**-24 * (rounded.abs() @ w.abs().T), torch.finfo(dtype)
    bound += limits.eps / 2 * (expected.abs() + bound).clamp(min=limits.tiny)
    assert ((actual - expected).abs() <= bound).all()
    assert torch.equal(actual[-1], linear(x[-1], weights, dynamic=True))


@pytest.mark.parametrize("rows", [2, 301])
def test_weight_only_products_apply_zero_points(kernels, rows):
    weights = pack_codes(codes(70, 601), torch.rand(70) + 0.1, codes(70))
    assert_is_fp32_product(torch.randn(rows, 601), weights, torch.zeros(70))


@pytest.mark.parametrize("format, steps", [("int8", 254), ("int4", 15)])
@pytest.mark.parametrize("size", [1e-30, 1.0, 1e30])
def test_packing_errs_by_half_a_step(format, steps, size):
    weight = torch.randn(20, 100) * size
    span = 2 * weight.abs().amax(1, keepdim=True)
    rounding_of_step = span * 2**-11
    assert (
        (pack(weight, format).unpack() - weight).abs() <= span / steps / 2 + rounding_of_step
    ).all()


def test_dynamic_quantization_errs_by_half_a_step_of_each_row(kernels):
    x = torch.randn(9, 203) * 10.0 ** torch.arange(-4, 5)[:, None]
    weights = pack(torch.randn(40, 203))
    w = weights.unpack()
    step = (x.amax(1, keepdim=True) - x.amin(1, keepdim=True)) / 255
    actual = linear(x, weights, dynamic=True)
    assert ((actual - x @ w.T).abs() <= step / 2 * w.abs().sum(1)).all()
    assert torch.equal(actual[4], linear(x[4], weights, dynamic=True))


@pytest.mark.parametrize("format, dynamic", [*((name, False) for name in FORMATS), ("int8", True)])
@pytest.mark.parametrize("bad", [math.nan, -math.nan, math.inf])
def test_a_row_that_is_not_finite_spoils_only_itself(kernels, format, dynamic, bad):
    weights, x = pack(torch.randn(20, 13), format), torch.randn(3, 13)
    clean = linear(x, weights, dynamic=dynamic)
    x[1, 0] = bad
    actual = linear(x, weights, dynamic=dynamic)
    assert torch.equal(actual[::2], clean[::2]) and not actual[1].isfinite().any()
    if math.isnan(bad):
        assert linear(x, weights, dynamic=dynamic, relu=True)[1].isnan().all()


X = torch.ones(2, 8)
W = torch.ones(3, 8, dtype=torch.int8)


def call_linear(ops, x=X, format=0, outputs=3, bias=None, dynamic=False):
    packed = ops._pack_weights(torch.ones(3, 8), format, True, 0)
    return ops._packed_linear(x, packed, outputs, bias, dynamic, False)


def call_quantized(ops, w=W, w_zero_point=0, scale=1.0, zero_point=0, bias=None, output=None):
    packed = ops._pack_weight_codes(w, torch.ones(1), torch.tensor([w_zero_point]).int())
    x = torch.ones(1, w.shape[1], dtype=torch.uint8)
    output = output or (torch.int32, 1.0, 0)
    return ops._packed_quantized_linear(x, scale, zero_point, packed, len(w), bias, False, *output)


def wide(inputs):
    return torch.ones(1, inputs, dtype=torch.int8)


@pytest.mark.parametrize(
    "call, arguments, message",
    [
        (call_linear, {"x": X[:, :7]}, "input has 7 columns, but the weights take 8"),
        (call_linear, {"x": X.double()}, "input must be .* not torch.float64"),
        (call_linear, {"x": X[0, 0]}, "input must be at least 1-D"),
        (call_linear, {"outputs": 4}, "out_features is 4, but the packed weights have 3"),
        (call_linear, {"bias": torch.ones(2)}, r"bias must have shape \[3\], not \[2\]"),
        (call_linear, {"bias": torch.ones(3).int()}, "an int32 bias needs a uint8 input"),
        (call_linear, {"format": 2, "dynamic": True}, "dynamic quantization needs int8 or bf16"),
        (call_quantized, {"w": wide(65794)}, "65794 inputs, but more than 65793 could overflow"),
        (call_quantized, {"w": wide(33026), "w_zero_point": 1}, "more than 33025 could overflow"),
        (call_quantized, {"bias": torch.full([3], 2**31 - 9).int()}, "bias reaches .* overflow"),
        (call_quantized, {"bias": torch.ones(3)}, "int32 output takes only an int32 bias"),
        (call_quantized, {"zero_point": 256}, r"input zero_point must be in \[0, 255\], not 256"),
        (call_quantized, {"w_zero_point": 128}, r"zero_point must be in \[-128, 127\], not 128"),
        (call_quantized, {"output": (torch.float32, 2.0, 0)}, "output scale is only for uint8"),
        (call_quantized, {"output": (torch.int8, 1.0, 0)}, "output must be a float type"),
        *[
            (call_quantized, arguments, "put scale must be finite and positive")
            for bad in (0.0, -1.0, math.inf, math.nan, 1e-40, 1e300)
            for arguments in ({"scale": bad}, {"output": (torch.uint8, bad, 0)})
        ],
    ],
)
def test_bad_arguments_are_refused(ops, call, arguments, message):
    with pytest.raises(RuntimeError, match=message):
        call(ops, **arguments)


@pytest.mark.parametrize(
    "value, options, message",
    [
        (math.nan, (0, True, 0), "weight must be finite, but row 1 reaches nan"),
        (65520.0, (2, True, 0), "below 65520 in size, but row 1 reaches 65520"),
        (1.0, (1, True, 12), "multiple of 8 up to 1024, not 12"),
        (1.0, (0, True, 32), "group_size is only for int4"),
        (1.0, (2, False, 0), "per_channel=false is only for int8"),
        (1.0, (4, True, 0), "format must be 0 to 3, not 4"),
    ],
)
def test_what_cannot_be_packed_is_refused(ops, value, options, message):
    with pytest.raises(RuntimeError, match=message):
        ops._pack_weights(torch.tensor([[0.0, 1.0], [2.0, value]]), *options)
