"""Slices, transposes and expanded tensors give the results of their copies, and are not copied."""

import re

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import fbgemm_cpu
from fbgemm_gpu import _script_classes
from fbgemm_gpu.nn import functional
from tests.cases import cases_of
from tests.support import NAMES, op, threads
from tests.tbe.support import NONE, trainer
from tests.views import VIEWS, allocations, copied_inputs

ops = torch.ops.fbgemm

# Matrices that are packed first, as "operator argument view". Reading a transpose's rows 20 times
# each at random took five times as long as packing it. A lookup's ids and offsets are packed too,
# as are the other 1-D arrays that say where to read: kernels go over those more than once.
PACKED = {
    r"(_tbe_\w+ gradient|_gather\w*dot\w* queries) (transposed|stepped)": "is read at random",
    r"_gather\w*dot\w* rows|batched_unary_embeddings weight|_attend\w* \w+_bias": "likewise",
    r"\w*index_select_dim0 \w+ transposed": "likewise, if over a quarter of its rows are read",
    r"_packed_quantized_conv2d input|sll_\w+_mul_jagged_out y": "is read for each tap or sequence",
    r"(_gather\w*dot\w*|_batched_unary\w+) grad|block_bucketize\w+ weights": "is by id",
    r"permute\w+_out weights": "must be shown not to overlap the outputs",
    r"f8f8bf16\w* (\w_scale|bias)|\w+ rowwise_min_max": "has a number or two for each row",
    r"_skipping_product": "may go to PyTorch's product, which decides",
    r"recat_embedding_grad_output \w+ (cut|transposed)": "has two dimensions joined by PyTorch",
    r"_rowmap\w+ (map|records)": "is made by this library",
}
if _script_classes.WHY_MISSING:
    PACKED[r"FloatToMSFPQuantized|permute102\w+"] = "has its kernel in the library that is missing"


@pytest.mark.parametrize("name", NAMES)
def test_views_change_nothing_and_cost_no_copy(name):
    trials = [
        (case, view)
        for number, case in enumerate(cases_of(name)[:6])
        for view in (VIEWS if number < 2 else list(VIEWS)[number % 2 :: 2])
    ]
    copied = copied_inputs(op(name), op(name), trials)
    assert not [x for x in copied if not re.match("|".join(PACKED), f"{name} {x}")]


@st.composite
def any_views(draw, shapes):
    """A view of small integers, cut in steps from a larger tensor in any order of dimensions."""
    shape = draw(st.sampled_from(shapes))
    order = draw(st.permutations(range(len(shape))))
    strides, reach = [0] * len(shape), 1
    for dim in order:
        strides[dim] = draw(st.sampled_from([reach, reach, reach, reach + 3, 2 * reach, 0]))
        reach = strides[dim] * shape[dim] or reach
    dtype = draw(st.sampled_from([torch.float32, torch.float16]))
    return torch.randint(-4, 5, (reach + 1,)).to(dtype).as_strided(shape, strides, 1)


def interactions(x):
    x = x if x.dim() == 3 else x[:, None]
    dense, pairs = x[:, 0], torch.arange(x.shape[1] + 1)
    crossed = ops._cross(dense, dense, dense[0], dense), ops._cross_backward(*[dense] * 3, None)
    return ops._dot_interaction(dense, x, pairs, x.dtype), crossed


def products(x):
    weight = x[:, 0] if x.dim() == 3 else x
    base = x if x._base is None else x._base
    codes = base.to(torch.float8_e5m2).as_strided(x.shape, x.stride(), x.storage_offset())
    scales = torch.ones(x.numel() // x.shape[-1]), torch.ones(len(weight[:40]))
    fp8 = codes, (codes[:, 0] if x.dim() == 3 else codes)[:40]
    packed = [ops._pack_weights(weight[:40], format, True, 0) for format in (0, 2)]
    linear = [ops._packed_linear(x, w, len(scales[1]), None, w is packed[0], False) for w in packed]
    return linear, ops.f8f8bf16_rowwise(*fp8, *scales)


def affine(x):
    grids = [{}, {"axis": 0}, {"axis": -1}, {"group_size": 24}]
    chosen = [fbgemm_cpu.choose_quantization(x, **grid) for grid in grids]
    codes = [fbgemm_cpu.quantize(x, *own, **grid) for own, grid in zip(chosen, grids, strict=True)]
    return chosen, codes, ops.quantize_fp8_per_tensor(x)[1], fbgemm_cpu.cast(x, torch.bfloat16)


def selections(x):
    ids, halves = torch.arange(2 * len(x)) * 7 % len(x), torch.tensor([0, len(x) // 3, len(x)])
    return (
        ops.index_select_dim0(x, ids),
        ops._group_index_add_dim0([x], [ids[: len(x)] // 2], [len(x)]),
        [ops.merge_pooled_embeddings([x, x], x.shape[1 - d], x.device, d) for d in (0, 1)],
        ops.pack_segments(x, halves.diff(), len(x)),
        ops.dense_to_jagged(x, [torch.arange(len(x) + 1) * (x.shape[1] - 1)])[0],
        ops.jagged_softmax(x, halves, len(x))[0],
    )


def searches(x):
    x = x[:, 0] if x.dim() == 3 else x
    ids = torch.arange(5 * len(x)).view(-1, 5) % len(x)
    found = [functional.top_k(x[:count], x, 3) for count in (1, 20)]
    return found, functional.gather_dot(x, x, ids), functional.gather_dot(x[:2], x, ids[:2, :1])


@pytest.mark.parametrize("run", [interactions, products, affine, selections, searches])
@given(any_views([(700, 36), (5, 9000), (3, 20000), (1500, 1), (90, 7, 50), (4, 3, 2100)]))
def test_large_views_are_read_as_their_copies_are(run, x):
    with threads(3):
        torch.testing.assert_close(run(x), run(x.contiguous()), rtol=0, atol=0)


@pytest.mark.parametrize("step", [0, 2, 26])
@pytest.mark.parametrize("bags", [3, 2000])
def test_a_column_is_moved_from_where_it_lies(step, bags):
    lengths = torch.randint(10, 40, (4, bags))
    offsets, order = ops.asynchronous_complete_cumsum(lengths.view(-1)), torch.tensor([2, 0, 3, 2])
    size, picked, ends = int(offsets[-1]), torch.randperm(bags), torch.tensor([0, 2, 5])
    views = [x.as_strided([size], [step]) for x in (torch.arange(size * 26), torch.rand(size * 26))]
    spread = ops.reorder_batched_ad_lengths(lengths.view(-1), ends, 5, True)
    spread = ops.asynchronous_complete_cumsum(spread)
    for move in (
        lambda x, w: ops.permute_2D_sparse_data(order, lengths, x, w),
        lambda x, w: ops.permute_1D_sparse_data(picked, lengths.view(-1), x, w),
        lambda x, w: ops.keyed_jagged_index_select_dim1(
            x, lengths.view(-1), offsets, picked, bags, w
        ),
        lambda x, _: ops.reorder_batched_ad_indices(
            offsets, x, spread, ends, 5, True, int(spread[-1])
        ),
    ):
        with threads(3):
            found, sizes = allocations(move, [views, [x.contiguous() for x in views]])
        torch.testing.assert_close(found[0][0], found[1][0], rtol=0, atol=0)
        assert sizes[0] == sizes[1]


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
    st.sampled_from([VIEWS[name] for name in ("cut", "shortened", "transposed")]),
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
@pytest.mark.parametrize("view", ["cut", "expanded"])
def test_an_unpooled_lookup_reads_its_gradient_where_it_lies(lengths, view):
    module = trainer([(6, 64)] * 2, pooling_mode=NONE, learning_rate=1.0)
    expected, ids = torch.cat(module.split_embedding_weights()), torch.randint(6, (9,))
    gradient = VIEWS[view](torch.randn(9, 64))
    expected.index_add_(0, ids + 6 * (torch.arange(9) >= sum(lengths[:2])), gradient, alpha=-1)
    output = module(ids, torch.tensor([0, *lengths]).cumsum(0))
    assert allocations(output.backward, [[gradient]])[1][0] < gradient.nbytes
    torch.testing.assert_close(torch.cat(module.split_embedding_weights()), expected)
