"""The inference module, against tables decoded by hand."""

import threading
import warnings

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from fbgemm_gpu.split_embedding_configs import FP8QuantizationConfig, SparseType
from fbgemm_gpu.split_embedding_inference_converter import SplitEmbInferenceConverter
from fbgemm_gpu.split_table_batched_embeddings_ops_inference import (
    BoundsCheckMode,
    IntNBitTableBatchedEmbeddingBagsCodegen,
)
from tests.support import strided
from tests.tbe.support import MEAN, NONE, SUM, assert_near, pooled, request, server, trainer

T = torch.tensor
FORMATS = ["INT8", "INT4", "INT2", "FP32", "FP16", "BF16", "FP8", "NFP8"]


def randomized(module):
    """Gives each row a scale and bias of its own."""
    dtype = torch.float16 if module.scale_bias_size_in_bytes == 4 else torch.float32
    for _, pair in module.split_embedding_weights():
        if pair is not None:
            pair.copy_((torch.rand(len(pair), 2) - 0.5).to(dtype).view(torch.uint8))
    return module


def decoded(module):
    tables = []
    views = module.split_embedding_weights_with_scale_bias(2)
    for (_, _, dim, format, _), (data, scale, bias) in zip(
        module.embedding_specs, views, strict=True
    ):
        data = data.clone(memory_format=torch.contiguous_format)
        if format == SparseType.FP8:
            bits = module.fp8_exponent_bits, module.fp8_exponent_bias
            tables.append(torch.ops.fbgemm.HFP8QuantizedToFloat(data, *bits).double())
        elif format.is_float():
            tables.append(data.flatten().view(format.as_dtype()).view(-1, dim).double())
        else:
            bits = np.unpackbits(data.numpy(), axis=1, bitorder="little")
            digits = T(bits).unflatten(1, (-1, format.bit_rate())).double()
            codes = digits @ 2.0 ** torch.arange(format.bit_rate()).double()
            tables.append(codes[:, :dim] * scale + bias)
    return tables


def assert_serves(module, batch, dtype=torch.float32):
    expected = pooled(decoded(module), module.feature_table_map, batch, module.pooling_mode)
    assert_near(batch(module), expected, 16, dtype)


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize("output", ["FP32", "FP16", "BF16"])
def test_every_width_is_served(format, output, isa):
    dims = [*range(1, 20), 31, 32, 33, 64, 100, 127, 128, 129, 256, 1030]
    module = server([(5, dim, format) for dim in dims], output_dtype=SparseType[output])
    assert_serves(randomized(module), request(module, 2, 3, True), SparseType[output].as_dtype())


@given(
    st.lists(
        st.tuples(st.integers(1, 9), st.integers(1, 200), st.sampled_from(FORMATS)),
        min_size=1,
        max_size=4,
    ),
    st.sampled_from([SUM, MEAN, NONE]),
    st.fixed_dictionaries(
        {
            "row_alignment": st.sampled_from([1, 3, 16]),
            "scale_bias_size_in_bytes": st.sampled_from([4, 8]),
            "reverse_qparam": st.booleans(),
            "cacheline_alignment": st.booleans(),
            "fp8_exponent_bits": st.integers(2, 5),
            "fp8_exponent_bias": st.integers(8, 31),
        }
    ),
)
def test_any_mix_and_layout_is_served_and_skips_pruned_rows(shapes, pooling, options):
    if pooling == NONE:
        shapes = [(rows, shapes[0][1], format) for rows, _, format in shapes]
    module = randomized(server(shapes, [*range(len(shapes)), 0], pooling_mode=pooling, **options))
    batch = request(module, 3, 4, pooling != NONE)
    batch.indices[::3] = -1
    assert_serves(module, batch)
    batch.indices, batch.offsets = strided(batch.indices.int()), strided(batch.offsets)
    assert_serves(module, batch)


def test_the_layout_is_fbgemms():
    module = server([(2, 8, "INT4"), (1, 2, "FP16")], is_filled=False)
    pair, codes = T([[0.5, -1]] * 2).half().view(torch.uint8), T([[0x10, 0x32, 0, 0]] * 2).byte()
    module.assign_embedding_weights([(codes, pair), (T([[3.0, 4]]).half(), None)])
    assert module.weights_offsets.tolist() == [0, 128]
    assert module.weights_host[:8].tolist() == [0, 0x38, 0, 0xBC, 0x10, 0x32, 0, 0]
    assert module(T([1, 0]), T([0, 1, 2])).tolist() == [[-1, -0.5, 0, 0.5, -1, -1, -1, -1, 3, 4]]
    (whole, _), _ = module.split_embedding_weights(split_scale_shifts=False)
    (_, scale, bias), (_, *no_pair) = module.split_embedding_weights_with_scale_bias(2)
    scale.fill_(2)
    assert (
        whole[1, :4].view(torch.float16).tolist() == [2, bias[1].item()] and no_pair == [None] * 2
    )


def test_bad_weights_are_refused_whole():
    module = server([(2, 4, "INT8"), (2, 4, "INT8")])
    good, before = (
        [t.clone() + 1 for t in module.split_embedding_weights()[0]],
        module.weights_host.clone(),
    )
    for weights, message in [
        ([good], "weights for 1 tables, not 2"),
        (
            [good, (good[0][:1], good[1])],
            r"values for table 1 has \[1, 4\] bytes, but must have \[2, 4\]",
        ),
        ([good, (good[0], None)], "scale and bias for table 1 must not be None"),
    ]:
        with pytest.raises(AssertionError, match=message):
            module.assign_embedding_weights(weights)
    assert torch.equal(module.weights_host, before)
    with pytest.raises(AssertionError, match="initialize_weights"):
        server([(2, 4, "INT8")], is_filled=False)(T([0]), T([0, 1]))


@pytest.mark.parametrize("dims", [(8, 8), (4, 13)])
def test_pooled_int8_output_is_the_quantized_result(dims):
    shapes = [(5, dim, "FP16") for dim in dims]
    exact = server(shapes)
    module = server(
        shapes,
        output_dtype=SparseType.INT8,
        weight_lists=exact.split_embedding_weights(),
        is_filled=False,
    )
    batch = request(exact)
    parts = map(torch.ops.fbgemm.FloatToFused8BitRowwiseQuantized, batch(exact).split(dims, 1))
    assert torch.equal(batch(module), torch.cat(list(parts), 1))


@pytest.mark.filterwarnings("ignore:torch.quantize_per_tensor")
@pytest.mark.parametrize("format", ["INT8", "INT4"])
def test_unpooled_quantized_output_is_the_stored_rows(format):
    options = {"pooling_mode": NONE, "output_dtype": SparseType[format], "row_alignment": 16}
    module = server([(5, 8, format)], **options)
    output, (codes, pair) = module(T([3, 1]), T([0, 2])), module.split_embedding_weights()[0]
    assert output.dtype == SparseType[format].as_dtype()
    assert list(output.untyped_storage()) == torch.cat([pair, codes], 1)[[3, 1]].flatten().tolist()
    with pytest.raises(RuntimeError, match="needs tables of that format"):
        server([(5, 8, "FP16")], **options)(T([3]), T([0, 1]))


def pruned(by_array, **options):
    remapping = [None, T([1, -1, -1, 0, 2, -1]), T([-1, -1])]
    shapes = [(4, 5, "INT8"), (3, 6, "INT4"), (0, 2, "FP32")]
    options |= {"index_remapping": remapping, "use_array_for_index_remapping": by_array}
    return randomized(server(shapes, [1, 0, 1, 2], **options))


@pytest.mark.parametrize("by_array", [True, False])
@pytest.mark.parametrize("dtype", [torch.int32, torch.int64])
def test_pruned_indices_are_mapped(by_array, dtype):
    module, offsets = (
        pruned(by_array, indices_dtype=dtype, bounds_check_mode=BoundsCheckMode.WARNING),
        T([0, 3, 4, 7, 8]),
    )
    indices = T([3, 1, 4, 3, 6, -1, 0, 1])
    with pytest.warns(UserWarning, match=r"indices\[4\] is 6"):
        output = module(indices, offsets)
    module.set_index_remappings(None)
    assert torch.equal(output, module(T([0, -1, 2, 3, 1, -1, 1, -1]), offsets)) and indices[4] == 6
    with pytest.raises(RuntimeError, match="is 6"):
        pruned(by_array)(indices, offsets)
    with pytest.raises(ValueError, match=r"index_remapping\[1\] spans 0 to 3"):
        module.set_index_remappings_array([None, T([0, 3]), None])


@pytest.mark.parametrize("by_array", [True, False])
def test_rows_are_replaced_by_row_or_by_index(by_array):
    module = pruned(by_array)
    (first, _), (second, _), _ = module.split_embedding_weights(split_scale_shifts=False)
    expected = first.clone(), second.clone()
    expected[0][3], expected[1][0], expected[1][2] = 7, 8, 9
    module.embedding_inplace_update([0, 1], [[3], []], [expected[0][3:], expected[1][:0]])
    new_rows = torch.cat([expected[1][0], expected[1][1] + 1, expected[1][2]])
    module.embedding_inplace_update_internal([1, 1, 1], [3, 1, 4], new_rows)
    for rows, message in [([0, 4], "row 4, but table 0 has 4 rows"), ([0], r"shape \[1, 9\]")]:
        with pytest.raises(RuntimeError, match=message):
            module.embedding_inplace_update([0], [rows], [torch.zeros(2, 9, dtype=torch.uint8)])
    assert torch.equal(first, expected[0]) and torch.equal(second, expected[1])


def test_lookups_never_see_half_an_update():
    module, rows = server([(64, 2048, "FP32")], pooling_mode=NONE), list(range(64))
    versions = [torch.full((64, 2048), float(i)).view(torch.uint8) for i in range(2)]
    module.embedding_inplace_update([0], [rows], versions[:1])
    seen, is_done = [], threading.Event()

    def read():
        while not is_done.is_set():
            low, high = module(T(rows), T([0, 64])).aminmax()
            seen.append(bool(low == high))

    readers = [threading.Thread(target=read) for _ in range(2)]
    for reader in readers:
        reader.start()
    updates = 0
    while updates < 100 or len(seen) < 100:
        module.embedding_inplace_update([0], [rows], [versions[(updates := updates + 1) % 2]])
    is_done.set()
    for reader in readers:
        reader.join()
    assert all(seen)


def test_a_module_from_the_meta_device_can_be_filled():
    real = server([(5, 8, "INT4")])
    batch = request(real)
    for move in (
        lambda m: m.to_empty(device="cpu"),
        lambda m: m.move_to_device_with_cache("cpu", 1),
    ):
        module = server([(5, 8, "INT4")], device="meta")
        assert module(batch.indices.to("meta"), batch.offsets.to("meta")).shape == (4, 8)
        move(module)
        module.assign_embedding_weights(real.split_embedding_weights())
        assert torch.equal(batch(module), batch(real)) and module.D_offsets.tolist() == [0, 8]


@pytest.mark.parametrize(
    ("format", "error"),
    [
        ("FP32", 0),
        ("FP16", 2**-11),
        ("BF16", 2**-8),
        ("FP8", 2**-4),
        ("NFP8", 2**-4),
        ("INT8", 1 / 255),
        ("INT4", 1 / 15),
        ("INT2", 1 / 3),
    ],
)
def test_the_converter_keeps_the_tables_within_their_formats_error(format, error):
    trained = trainer([(9, 16), (5, 32)], [1, 0, 1], pooling_mode=MEAN)
    model = torch.nn.ModuleDict({"inner": torch.nn.Sequential(trained), "again": trained})
    converter = SplitEmbInferenceConverter(
        SparseType[format], None, True, FP8QuantizationConfig(4, 9)
    )
    assert converter.convert_model(model) is model and model["inner"][0] is model["again"]
    served = model["again"]
    assert [spec[3].name for spec in served.embedding_specs] == [format] * 2
    for ours, original in zip(decoded(served), trained.split_embedding_weights(), strict=True):
        # Scale and bias are FP16, which costs up to a rounding of each across the range of 2.
        assert (ours - original).abs().max() <= error + 3 * 2**-11 * format.startswith("INT")
    assert_serves(served, request(trained), torch.float16)


@pytest.mark.parametrize("by_array", [True, False])
@pytest.mark.parametrize(("ratio", "kept"), [(0, 6), (0.4, 4), (0.5, 3), (0.99, 1), (1, 0)])
def test_the_converter_prunes_the_rows_of_least_norm(by_array, ratio, kept):
    trained, sizes = trainer([(6, 4)], pooling_mode=NONE), T([3.0, -6, 1, 5, -2, 4])
    trained.split_embedding_weights()[0].copy_(sizes[:, None])
    served = SplitEmbInferenceConverter(SparseType.FP16, ratio, by_array).convert_model(trained)
    assert isinstance(served, IntNBitTableBatchedEmbeddingBagsCodegen)
    assert served.rows_per_table == kept
    assert (
        served(torch.arange(6), T([0, 6]))[:, 0].tolist()
        == (sizes * (sizes.abs() > 6 - kept)).tolist()
    )


def test_the_converter_says_when_it_falls_back_to_fp16():
    with pytest.warns(UserWarning, match="dimension 12 is converted to FP16"):
        served = SplitEmbInferenceConverter(SparseType.INT4, None).convert_model(
            trainer([(3, 12), (3, 8)])
        )
    assert [spec[3].name for spec in served.embedding_specs] == ["FP16", "INT4"]
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        SplitEmbInferenceConverter(SparseType.INT8, None).convert_model(trainer([(3, 1), (0, 5)]))
