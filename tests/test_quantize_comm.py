"""The codec that TorchRec puts around its collectives."""

import pytest
import torch

from fbgemm_gpu.quantize_comm import QuantizedCommCodec, RoundingMode, SparseType
from fbgemm_gpu.quantize_utils import (
    fp32_to_bf16_with_clamp,
    fp32_to_fp16_with_clamp,
    fp32_to_mx4,
    mx4_to_fp32,
)

# Options, the elements that stand for 192 values, and the largest error for sizes up to 0.9.
CODECS = [
    (SparseType.FP32, {}, 192, 0),
    (SparseType.FP16, {}, 192, 2**-12),
    (SparseType.FP16, {"loss_scale": 128.0}, 192, 2**-12),
    (SparseType.BF16, {"loss_scale": 4.0}, 192, 2**-9),
    (SparseType.INT8, {}, 240, 1.8 / 255 / 2),
    (SparseType.FP8, {}, 192, 2**-5),
    (SparseType.FP8, {"row_dim": 32}, 240, 2**-5),
    (SparseType.FP8, {"row_dim": 6, "is_fwd": False}, 512, 0.9 / 14),
    (SparseType.MX4, {}, 102, 0.25),
    (SparseType.MX4, {"row_dim": 16, "rounding_mode": RoundingMode.stochastic}, 108, 0.25),
]


@pytest.mark.parametrize(("precision", "options", "size", "error"), CODECS)
def test_pieces_decode_wherever_they_arrive(precision, options, size, error):
    codec = QuantizedCommCodec(precision, **options)
    x, context = torch.rand(192) * 1.8 - 0.9, codec.create_context()
    packed = codec.encode(x, context)
    assert (len(packed), packed.dtype) == (size, codec.quantized_dtype)

    pieces = packed.split([codec.calc_quantized_size(n, context) for n in (96, 0, 96)])
    arrived = codec.decode(torch.cat(pieces[::-1]), codec.create_context())
    torch.testing.assert_close(arrived, x.roll(96), rtol=0, atol=error)
    assert codec.decode(codec.encode(x[:0], context), context).shape == (0,)


@pytest.mark.parametrize(("precision", "options"), [CODECS[i][:2] for i in (2, 4, 5, 6, 8)])
def test_codec_is_traceable(precision, options):
    codec, x = QuantizedCommCodec(precision, **options), torch.rand(64)

    def exchange(x):
        context = codec.create_context()
        return codec.decode(codec.encode(x, context), context)

    torch.compiler.reset()
    assert torch.compile(exchange, backend="eager", fullgraph=True)(x).equal(exchange(x))


@pytest.mark.parametrize(
    "convert",
    [fp32_to_fp16_with_clamp, fp32_to_bf16_with_clamp, lambda x: mx4_to_fp32(fp32_to_mx4(x))],
    ids=["fp16", "bf16", "mx4"],
)
def test_conversions_are_traceable_without_a_codec(convert):
    x = torch.rand(64)
    torch.compiler.reset()
    assert torch.compile(convert, backend="eager", fullgraph=True)(x).equal(convert(x))


@pytest.mark.parametrize("setting, expected", [("1", (16, 6)), ("0", (10, 0)), ("", (10, 0))])
def test_scaled_fp8_pads_when_torchrec_does(setting, expected, monkeypatch):
    monkeypatch.setenv("TORCHREC_ENABLE_FP8_ROWWISE_PADDING", setting)
    codec, rows = QuantizedCommCodec(SparseType.FP8, row_dim=8), torch.ones(3, 10)
    assert codec.padded_size(rows, [10, 8], 0, context := codec.create_context()) == expected
    assert context.padded_dim_sum_per_rank == ([16, 8] if setting == "1" else None)
    assert QuantizedCommCodec(SparseType.FP8).padded_size(rows, [10, 8], 0, None) == (10, 0)


def test_mx4_pads_each_rank_to_whole_groups():
    codec = QuantizedCommCodec(SparseType.MX4, output_dtype=SparseType.BF16)
    context, x = codec.create_context(), torch.ones(3, 40)
    assert codec.padded_size(x, [8, 40, 64], 1, context) == (64, 24)
    assert context.padded_dim_sum_per_rank == [32, 64, 64]
    decoded = codec.decode(codec.encode(x, context), context).view(3, 64)
    assert decoded.dtype == torch.bfloat16
    assert decoded.float().equal(torch.nn.functional.pad(x, (0, 24)))


@pytest.mark.parametrize("precision", [SparseType.FP16, SparseType.BF16])
def test_half_precision_saturates_and_leaves_its_input_alone(precision):
    dtype = precision.as_dtype()
    for given in (torch.float32, dtype):
        x = torch.tensor([torch.inf, -torch.inf], dtype=given)
        assert QuantizedCommCodec(precision).encode(x).abs().eq(torch.finfo(dtype).max).all()
        assert x.isinf().all()


def test_loss_scale_keeps_small_gradients():
    codec, x = QuantizedCommCodec(SparseType.FP16, loss_scale=1024.0), torch.tensor([2.0**-30])
    assert codec.decode(codec.encode(x)).equal(x)


def test_bad_use_is_named(caplog):
    with pytest.raises(ValueError, match="not int4"):
        QuantizedCommCodec(SparseType.INT4)
    codec = QuantizedCommCodec(SparseType.INT8, loss_scale=2.0)
    assert "loss_scale=2.0 has no effect on int8" in caplog.text
    with pytest.raises(AssertionError, match="need a context"):
        codec.encode(torch.ones(32))
    with pytest.raises(RuntimeError, match="40 is not a multiple of 32"):
        codec.calc_quantized_size(40, codec.create_context())
