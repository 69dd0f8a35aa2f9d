"""Slices and transposes give the results of their copies, and most are read where they lie."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.utils._pytree import tree_leaves, tree_map_only

from tests.cases import cases_of
from tests.support import NATIVE, op, threads
from tests.tbe.support import NONE, trainer

ops = torch.ops.fbgemm


def sliced(x, dim):
    """The same values, cut from a tensor that is longer in that dimension."""
    if x.dim() < 2:
        return x.clone()
    return torch.cat([x, x], dim).narrow(dim, x.shape[dim], x.shape[dim])


VIEWS = [
    lambda x: sliced(x, 1),
    lambda x: sliced(x, -1),
    lambda x: x.mT.clone(memory_format=torch.contiguous_format).mT if x.dim() > 1 else x.clone(),
]


@pytest.mark.parametrize("name", NATIVE)
def test_views_change_nothing(name):
    for number, case in enumerate(cases_of(name)[:5]):
        if any(isinstance(x, torch.Tensor) and x.dim() > 1 for x in tree_leaves(case.args)):
            expected = case.run(op(name))
            for view in VIEWS if number == 0 else [VIEWS[number % 3]]:
                args = tree_map_only(torch.Tensor, view, case.args)
                case.assert_same((op(name)(*args), args), expected)


CODECS = [
    (ops.FloatToFused8BitRowwiseQuantized, ops.Fused8BitRowwiseQuantizedToFloat),
    (lambda x: ops.FloatToHFP8Quantized(x, 4, 7, 9), lambda x: ops.HFP8QuantizedToFloat(x, 4, 7)),
    (
        lambda x: ops.FloatToPaddedFP8RowwiseQuantized(x, True, 8),
        lambda x: ops.PaddedFP8RowwiseQuantizedToFloat(x, True, 8),
    ),
    (lambda x: ops._quantize_mx4(x, 4, 2, 2, None), lambda x: ops._dequantize_mx4(x, 4, 2, 0)),
    (lambda x: ops.quantize_fp8_per_row(x)[1], ops.FloatToBfloat16Quantized),
]


@given(
    st.sampled_from(CODECS),
    st.sampled_from(VIEWS),
    st.sampled_from([(5, 5000), (2, 1, 6), (1501, 20), (7, 333, 36), (3, 5, 9, 100)]),
    st.sampled_from([torch.float32, torch.float16]),
)
def test_a_view_is_quantized_in_blocks_as_its_copy_is(codec, view, shape, dtype):
    x = torch.randn(shape).to(dtype)
    with threads(3):
        for step in codec:
            actual, x = step(view(x)), step(x)
            assert actual.equal(x)


@pytest.mark.parametrize("lengths", [[3, 0, 4, 2], [0, 0, 5, 4]])
def test_an_unpooled_lookup_reads_its_part_of_a_joined_gradient(lengths):
    module = trainer([(6, 8)] * 2, pooling_mode=NONE, learning_rate=1.0)
    expected, ids = torch.cat(module.split_embedding_weights()), torch.randint(6, (9,))
    gradient = torch.randn(9, 20)[:, 4:12]
    expected.index_add_(0, ids + 6 * (torch.arange(9) >= sum(lengths[:2])), gradient, alpha=-1)
    output = module(ids, torch.tensor([0, *lengths]).cumsum(0))
    with torch.profiler.profile(record_shapes=True) as profile:
        output.backward(gradient)
    assert all(x.input_shapes[0] != [9, 8] for x in profile.events() if x.name == "aten::clone")
    torch.testing.assert_close(torch.cat(module.split_embedding_weights()), expected)


def test_slices_are_not_copied():
    dense, values = torch.randn(3, 6, 8)[:, :-1], torch.randn(9, 20)[:, 4:12]
    lengths, offsets = torch.tensor([4, 0, 5]), torch.tensor([0, 4, 4, 9])
    with torch.profiler.profile() as profile:
        ops.dense_to_jagged(dense, [offsets])
        ops.jagged_to_padded_dense(values, [offsets], [5])
        ops.jagged_dense_elementwise_mul(values, [offsets], dense)
        ops.jagged_dense_bmm(values, offsets, dense.mT, 5)
        ops.jagged_jagged_bmm(values, values, offsets, 5)
        ops.jagged_softmax(values, offsets, 5)
        ops.jagged_index_select(values, lengths, lengths % 3)
        ops.index_select_dim0(dense, lengths % 3)
        ops.pack_segments(values, lengths, 5)
        ops.pack_segments_backward(dense, lengths, 9, 5)
        ops.FloatToFusedNBitRowwiseQuantizedSBHalf(dense.mT[..., :4], 4)
        values.contiguous()
    assert [event.name for event in profile.events()].count("aten::clone") == 1
