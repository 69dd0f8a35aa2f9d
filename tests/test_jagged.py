"""The jagged operators against oracles on Python lists, and on awkward input."""

import math
import re
from itertools import accumulate, chain, pairwise

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import fbgemm_gpu.sll  # noqa: F401  (programs written for FBGEMM import it)
from fbgemm_gpu.ops._registry import OPERATORS
from tests.cases import cases_of
from tests.support import op, threads

ops = torch.ops.fbgemm

segment = st.lists(st.integers(1, 99), max_size=7)
segments = st.lists(segment, min_size=1, max_size=7)


def flat(lists):
    return list(chain.from_iterable(lists))


def values_of(lists):
    return tensor(flat(lists), dtype=torch.int64)


def lengths_of(lists):
    return tensor([len(items) for items in lists], dtype=torch.int64)


def offsets_of(lists):
    return tensor([0, *accumulate(map(len, lists))])


def padded(items, length, padding):
    return [*items, *[padding] * length][:length]


@given(st.lists(st.lists(segment, max_size=4), min_size=1), st.integers(1, 5), st.integers(1, 8))
def test_nested_padding_and_back(batch, outer, inner):
    offsets = [offsets_of(batch), offsets_of(flat(batch))]
    dense = ops.jagged_to_padded_dense(values_of(flat(batch)), offsets, [outer, inner], -1)
    assert dense.tolist() == [[padded(s, inner, -1) for s in padded(b, outer, [])] for b in batch]
    kept = [
        value if i < outer and j < inner else 0
        for sample in batch
        for i, items in enumerate(sample)
        for j, value in enumerate(items)
    ]
    assert ops.dense_to_jagged(dense, offsets)[0].tolist() == kept


@pytest.mark.parametrize(("dtype", "width"), [(torch.int32, 16), (torch.int16, 21)])
def test_outputs_large_enough_to_stream(isa, dtype, width):
    lengths, limit = torch.randint(2000, 4000, (80,)), 3500
    values = torch.randint(99, (int(lengths.sum()), width), dtype=dtype)
    expected = torch.full((80, limit, width), -2, dtype=dtype)
    for row, part in zip(expected, values.split(lengths.tolist()), strict=True):
        row[: len(part)] = part[:limit]
    offsets = [torch.cat([tensor([0]), lengths.cumsum(0)])]
    # Only recycled memory is streamed to, and the allocator needs a few calls to recycle.
    for _ in range(4):
        assert torch.equal(ops.jagged_to_padded_dense(values, offsets, [limit], -2), expected)


@given(segments, st.data())
def test_index_select(batch, data):
    indices = data.draw(st.lists(st.integers(0, len(batch) - 1)))
    chosen, index = [batch[i] for i in indices], tensor(indices, dtype=torch.int32)
    values, lengths = ops.jagged_index_select(values_of(batch), lengths_of(batch), index)
    assert (values.tolist(), lengths.tolist()) == (flat(chosen), lengths_of(chosen).tolist())
    ends = (offsets_of(batch)[1:], offsets_of(chosen)[1:])
    assert ops.jagged_index_select_2d_forward_v2(values_of(batch), index, *ends).equal(values)
    sums = ops.jagged_index_add_2d_forward(
        values, index, *ends[::-1], len(values), len(flat(batch))
    )
    assert sums.tolist() == [v * indices.count(i) for i, items in enumerate(batch) for v in items]


@given(st.integers(1, 3), st.integers(1, 4), st.data())
def test_keyed_select_and_its_gradient(keys, batch_size, data):
    bags = data.draw(st.lists(segment, min_size=keys * batch_size, max_size=keys * batch_size))
    indices = data.draw(st.lists(st.integers(0, batch_size - 1), max_size=6))
    chosen = [bags[key * batch_size + i] for key in range(keys) for i in indices]
    values, index = values_of(bags).float().requires_grad_(), tensor(indices, dtype=torch.int64)
    selected, lengths, weights, ends, saved = ops.keyed_jagged_index_select_dim1_forward(
        values, lengths_of(bags), offsets_of(bags), index, batch_size, -values, None
    )
    assert selected.tolist() == (-weights).tolist() == flat(chosen)
    assert not weights.requires_grad
    assert lengths.equal(lengths_of(chosen)) and ends.equal(offsets_of(chosen)[1:])
    assert saved.tolist() == [len(selected), len(values), batch_size, keys]
    expected = [v * indices.count(b % batch_size) for b, bag in enumerate(bags) for v in bag]
    grad = selected.detach()
    assert torch.autograd.grad(selected, values, grad)[0].tolist() == expected
    backward = ops.keyed_jagged_index_select_dim1_backward
    assert backward(grad, index, ends, offsets_of(bags), saved).tolist() == expected


@given(segments, st.integers(0, 8), st.data())
def test_slices_and_masks(batch, limit, data):
    values, lengths = values_of(batch), lengths_of(batch)
    starts = [data.draw(st.integers(0, len(items))) for items in batch]
    sliced = [items[start:][:limit] for items, start in zip(batch, starts, strict=True)]
    odd = [[value for value in items if value % 2] for items in batch]
    for (kept, kept_lengths), expected in [
        (ops.jagged_slice(values, lengths, tensor(starts), limit), sliced),
        (ops.masked_select_jagged_1d(values, lengths, values % 2 == 1), odd),
    ]:
        assert kept.equal(values_of(expected)) and kept_lengths.equal(lengths_of(expected))
    truncated = ops.jagged_1d_to_truncated_values(values, lengths, limit)
    assert truncated.tolist() == flat(items[:limit] for items in batch)


def test_stacked_forward_and_backward():
    values, lengths = torch.arange(1.0, 8.0)[:, None], tensor([[1, 2], [3, 1]], dtype=torch.int32)
    dense, offsets = ops.stacked_jagged_2d_to_dense_forward(values, lengths, [0, 3, 7], [2, 2])
    assert [d.squeeze(2).tolist() for d in dense] == [[[1, 0], [2, 3]], [[4, 5], [7, 0]]]
    assert [o.tolist() for o in offsets] == [[0, 1, 3], [0, 3, 4]]
    grad = ops.stacked_jagged_2d_to_dense_backward(2, 1, 7, dense, offsets, [0, 3, 7])
    assert grad.flatten().tolist() == [1, 2, 3, 4, 5, 0, 7]


def test_elementwise_operators_broadcast_and_promote():
    x, offsets = tensor([[1, 2], [3, 4]]), [tensor([0, 2])]
    y = tensor([[[0.5], [2.0], [9.0]]])
    assert ops.jagged_dense_elementwise_mul(x, offsets, y)[0].tolist() == [[0.5, 1], [6, 8]]
    assert ops.jagged_dense_elementwise_add(x, offsets, y).tolist() == [
        [[1.5, 2.5], [5, 6], [9, 9]]
    ]


def test_half_precision_gradients_are_summed_in_fp32():
    values = torch.ones(1, 3, dtype=torch.bfloat16, requires_grad=True)
    ops.jagged_index_select(values, tensor([1]), torch.zeros(1024).long())[0].sum().backward()
    assert values.grad.tolist() == [[1024] * 3]


@pytest.mark.parametrize("width", [1, 4, 7, 80])
def test_softmax_of_special_values(isa, width):
    inf, nan = math.inf, math.nan
    batch = [[-inf, 1, 2], [-inf, -inf], [inf, 0], [0, nan, 1], [nan], [3e38, -3e38], [-200, 0]]
    values = torch.randn(len(flat(batch)), width)
    values[:, -1] = tensor(flat(batch))
    expected = torch.cat([part.softmax(0) for part in values.split(lengths_of(batch).tolist())])
    actual = ops.jagged_softmax(values, offsets_of(batch), 3)[0]
    torch.testing.assert_close(actual, expected, equal_nan=True)


def test_softmax_is_accurate_for_small_weights_and_long_segments(isa):
    eps = torch.finfo(torch.float32).eps
    pairs = torch.stack([torch.zeros(4096), torch.linspace(-80, 0, 4096)])
    long = -torch.rand(300_000, 3)
    long[0] = 0
    # Three roundings after the exponential, and then the square root of the 1,400 in a sum.
    for values, error in [(pairs, 4 * eps), (long, 40 * eps)]:
        actual = ops.jagged_softmax(values, tensor([0, len(values)]), len(values))[0]
        torch.testing.assert_close(actual.double(), values.double().softmax(0), rtol=error, atol=0)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("width", [1, 13, 70])
def test_threads_that_share_one_long_segment_change_no_bit(dtype, width):
    offsets = tensor([0, 2, 2, 5000, 5003])
    x, y = torch.randn(5003, 67).to(dtype), torch.randn(4, 67, width).to(dtype)

    def results():
        z = ops.jagged_dense_bmm(x, offsets, y, 9999)[0]
        pooled = ops.jagged_jagged_bmm(x, z, offsets, 9999)
        return z, pooled, ops.jagged_softmax(x, offsets, 9999)[0]

    with threads(1):
        expected = results()
    with threads(3):
        assert all(map(torch.equal, results(), expected))
    assert ops.jagged_dense_bmm(x, offsets, y.mT.contiguous().mT, 9999)[0].equal(expected[0])


class LargestTensor(TorchDispatchMode):
    elements = 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **(kwargs or {}))
        sizes = (leaf.numel() for leaf in tree_leaves(result) if isinstance(leaf, torch.Tensor))
        self.elements = max(self.elements, max(sizes, default=0))
        return result


def test_one_long_segment_makes_no_plain_implementation_pad_the_others():
    offsets = offsets_of([[0] * length for length in [2000, *[1] * 2000]])
    x, options = torch.randn(4000, 2), (None, None, None, 2000, 0, False, 1.0, 1.0, False)
    for name, args, most in [
        ("jagged_softmax_forward", (x, offsets, 2000), 2 * x.numel()),
        ("jagged_softmax_backward", (x, x, offsets, 2000), 2 * x.numel()),
        ("jagged_dense_bmm_forward", (x, offsets, torch.randn(2001, 2, 2), 2000), 2 * x.numel()),
        ("jagged_jagged_bmm", (x, x, offsets, 2000), 2 * x.numel()),
        ("_attend", (*[x[:, None]] * 3, None, None, offsets, *options), 128 * 2000),
    ]:
        with LargestTensor() as largest:
            OPERATORS[name].plain(*args)
        assert largest.elements <= most, name


def with_gradient(name):
    return next(case for case in cases_of(name) if case.args[0].requires_grad).args


@pytest.mark.parametrize(
    "name",
    [
        "jagged_to_padded_dense",
        "dense_to_jagged_forward",
        "jagged_index_select",
        "jagged_index_select_2d_forward_v2",
        "keyed_jagged_index_select_dim1",
        "jagged_dense_bmm_forward",
    ],
)
def test_forward_and_backward_trace_with_symbolic_sizes(name):
    torch.library.opcheck(op(name), with_gradient(name), test_utils="test_aot_dispatch_dynamic")


def test_padding_compiles_with_a_length_that_depends_on_data():
    def pad(values, offsets):
        return ops.jagged_to_padded_dense(values, [offsets], [offsets.diff().max().item()])

    compiled = torch.compile(pad, backend="eager", fullgraph=True)
    with torch._dynamo.config.patch(capture_scalar_outputs=True):
        assert compiled(tensor([1, 2, 3]), tensor([0, 1, 3])).tolist() == [[1, 0], [2, 3]]


ROWS, ONE, TWO = torch.ones(4, 2), tensor([1]), tensor([0, 1, 4])
DENSE = torch.ones(2, 2, 2)
PAST, FALLING = tensor([0, 2, 9]), tensor([0, 3, 1])


@pytest.mark.parametrize(
    ("name", "args", "message"),
    [
        (
            "jagged_to_padded_dense",
            (ROWS, [PAST], [3]),
            "offsets ends at 9, but values holds only 4",
        ),
        ("jagged_to_padded_dense", (ROWS, [FALLING], [3]), "offsets[2] is 1 after 3"),
        ("jagged_to_padded_dense", (ROWS, [TWO, TWO], [3, 3]), "but offsets[1] holds only 2"),
        ("jagged_to_padded_dense", (ROWS, [TWO], [3, 3]), "len(max_lengths) is 2"),
        ("jagged_2d_to_dense", (ROWS, TWO, -1), "is -1, but must not be negative"),
        ("dense_to_jagged", (DENSE, [TWO], 3), "x_offsets ends at 4, but total_L holds only 3"),
        ("dense_to_jagged", (ROWS, [TWO]), "dense.size(0) is 4"),
        ("jagged_dense_elementwise_mul", (ROWS, [PAST], DENSE), "but x_values holds only 4"),
        ("jagged_dense_elementwise_add", (ROWS, [TWO], ROWS), "y has shape [4, 2]"),
        (
            "stacked_jagged_1d_to_dense",
            (PAST, ONE[None], [0, 7], [2], 0),
            "[1] is 7, outside [0, 3]",
        ),
        ("jagged_index_select", (ROWS, TWO.diff(), tensor([2])), "indices[0] is 2, outside [0, 2)"),
        ("jagged_index_select", (ROWS, TWO.diff(), ONE, 5), "is 5, but the true size is 3"),
        ("jagged_index_select", (ROWS, tensor([-1, 2]), ONE), "lengths[0] is -1"),
        ("jagged_index_select_2d_forward_v2", (ROWS, ONE, PAST, 3 * ONE), "give it only 2"),
        ("keyed_jagged_index_select_dim1", (ROWS, TWO.diff(), TWO, ONE, 3), "batch_size is 3"),
        ("keyed_jagged_index_select_dim1", (ROWS, TWO[:2], TWO, ONE, 2), "offsets give it 1 to 4"),
        (
            "keyed_jagged_index_select_dim1",
            (ROWS, TWO.diff(), TWO, ONE, 2, PAST),
            "weights holds 3",
        ),
        ("jagged_slice", (ROWS, 4 * ONE, 5 * ONE, 2), "start[0] is 5, outside [0, 4]"),
        ("masked_select_jagged_1d", (PAST, 3 * ONE, ONE.bool()), "is 3, but mask holds"),
        ("jagged_softmax", (ROWS, PAST, 3), "x_offsets ends at 9"),
        ("jagged_dense_bmm", (ROWS, TWO, DENSE[:1], 3), "y.size(0) is 1"),
        ("jagged_dense_bmm", (ROWS, TWO, DENSE.half(), 3), "y must be torch.float32"),
        ("batched_dense_vec_jagged_2d_mul", (ROWS[:3], ROWS, TWO), "v has 3 rows"),
        ("sll_jagged_softmax", (ROWS, PAST, 3), "but x holds only 4"),
        ("sll_jagged2_to_padded_dense", (ROWS[:, 0], TWO, 2, 0), "3 elements, which is no square"),
        ("sll_jagged2_softmax", (ROWS[:, 0], TWO, TWO, 3, False), "offsets_total[2] is 4"),
    ],
)
def test_errors_name_the_operator_and_the_fault(name, args, message):
    for function in (op(name), OPERATORS[name].plain):
        with pytest.raises(RuntimeError, match=f"fbgemm::{name}: .*{re.escape(message)}"):
            function(*args)


@pytest.mark.parametrize(("heads", "use_mask"), [((), False), ((), True), ((2,), False)])
def test_attention_and_its_gradients_match_dense_attention(isa, heads, use_mask):
    offsets, limit = [0, 3, 3, 150, 215], 140
    inputs = [torch.randn(*heads, 215, width, requires_grad=True) for width in (5, 5, 18)]
    q, k, v = (x.double() for x in inputs)
    expected = torch.zeros_like(v)
    for start, end in pairwise(offsets):
        rows = slice(start, min(end, start + limit))
        weights = (q[..., rows, :] @ k[..., rows, :].mT).softmax(-1) / limit
        weights = weights.triu() if use_mask else weights
        expected[..., rows, :] = weights @ v[..., rows, :]
    if heads:
        actual = ops.sll_multi_head_jagged_flash_attention(*inputs, tensor(offsets), limit)
    else:
        actual = ops.sll_jagged_flash_attention_basic(*inputs, tensor(offsets), limit, use_mask)
    # Scaled up, so that the division by the limit does not loosen the tolerance.
    grad = torch.randn_like(actual) * limit
    torch.testing.assert_close(actual * limit, expected.float() * limit)
    ours, theirs = (torch.autograd.grad(y, inputs, grad) for y in (actual, expected))
    torch.testing.assert_close(ours, theirs)
