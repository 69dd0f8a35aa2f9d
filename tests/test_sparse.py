"""The sparse operators against loops over Python lists, and their refusals."""

from itertools import accumulate, chain

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from fbgemm_gpu.ops._registry import OPERATORS
from tests.support import op, threads

ops = torch.ops.fbgemm
bag_lists = st.lists(st.lists(st.integers(-99, 99), max_size=40), max_size=12)


def ints(values, dtype=torch.int64):
    return torch.tensor(list(values), dtype=dtype)


def flat(bags):
    return list(chain.from_iterable(bags))


def lengths_of(bags):
    return ints(map(len, bags), torch.int32)


@given(bag_lists)
def test_sums_and_ranges_match_loops(bags):
    offsets = ops.asynchronous_complete_cumsum(lengths_of(bags))
    assert offsets.tolist() == [0, *accumulate(map(len, bags))]
    assert ops.segment_sum_csr(1, offsets, ints(flat(bags))).tolist() == list(map(sum, bags))
    places = flat(range(len(bag)) for bag in bags)
    assert ops.offsets_range(offsets, len(places)).tolist() == places
    assert ops.lengths_range(lengths_of(bags)).tolist() == places


@given(bag_lists.filter(len), st.data())
def test_permute_matches_a_loop(bags, data):
    order = data.draw(st.lists(st.integers(0, len(bags) - 1), max_size=20))
    values = ints(flat(bags))
    results = ops.permute_1D_sparse_data(ints(order), lengths_of(bags), values, values.float())
    chosen = [bags[i] for i in order]
    assert [r.tolist() for r in results] == [list(map(len, chosen)), flat(chosen), flat(chosen)]


@given(bag_lists, st.integers(0, 27), st.sampled_from([torch.int8, torch.int64]))
def test_pack_matches_a_loop(isa, bags, width, dtype):
    packed = ops.pack_segments(ints(flat(bags), dtype), lengths_of(bags), width)
    assert packed.tolist() == [(bag + [0] * width)[:width] for bag in bags]


def locate(x, size, buckets, blocks, boundaries, bits):
    """The manual's table, on Python's integers."""
    x, size, share = x % 2**bits, size % 2**bits, blocks // buckets
    if boundaries is None:
        if x < size * blocks % 2**bits:
            return divmod(x, size * share % 2**bits)
        return x % blocks // share, x // blocks
    key = x if size else x % blocks * boundaries[-1] // blocks
    for bucket in range(buckets):
        if boundaries[bucket] <= key < boundaries[bucket + 1]:
            return bucket, x - boundaries[bucket] if size else x // blocks
    return x % buckets, x // buckets


def numbers(bits, signed=True):
    """Small, at any size, and beside powers of two, where division by multiplying would fail."""
    top = 2 ** (bits - 1)
    edges = st.builds(lambda n, d: min(2**n + d, top - 1), st.integers(1, bits), st.integers(-2, 2))
    return st.integers(0, 50) | edges | st.integers(-top * signed, top - 1)


@pytest.mark.parametrize("dtype", [torch.int32, torch.int64])
@given(st.data())
def test_bucketize_matches_a_loop(isa, dtype, data):
    bits = torch.iinfo(dtype).bits
    bags = data.draw(st.lists(st.lists(numbers(bits), max_size=9), max_size=4))
    size, buckets = data.draw(st.just(0) | numbers(bits)), data.draw(st.integers(1, 20))
    blocks = buckets * data.draw(st.sampled_from([1, 1, 3, 2**20 + 1]))
    rising = st.lists(numbers(bits, False), min_size=buckets + 1, max_size=buckets + 1).map(sorted)
    boundaries = data.draw(st.none() | rising)
    blocks += bool(boundaries) * data.draw(st.integers(0, 3))
    split = [[[] for _ in bags] for _ in range(buckets)]
    for number, bag in enumerate(bags):
        for x in bag:
            bucket, local = locate(x, size, buckets, blocks, boundaries, bits)
            split[bucket][number].append(local)
    args = lengths_of(bags), ints(flat(bags), dtype), False, False, ints([size], dtype), buckets
    options = None, None, -1, boundaries and [ints(boundaries, dtype)], False, ints([blocks])
    name = "block_bucketize_sparse_features"
    for function in (op(name), OPERATORS[name].plain):
        lengths, indices, *_ = function(*args, *options)
        assert lengths.tolist() == list(map(len, flat(split)))
        assert [x % 2**bits for x in indices.tolist()] == flat(flat(split))


@pytest.mark.parametrize("count", [1, 3])
def test_a_prefix_sum_may_reach_the_limit_but_not_pass_it(isa, count):
    lengths = torch.ones(300_000, dtype=torch.int32)
    lengths[0] = 2**31 - len(lengths)
    with threads(count):
        assert ops.asynchronous_complete_cumsum(lengths)[-1] == 2**31 - 1
        lengths[0] += 1
        assert ops.asynchronous_exclusive_cumsum(lengths)[-1] == 2**31 - 1
        with pytest.raises(RuntimeError, match="overflows int32"):
            ops.asynchronous_inclusive_cumsum(lengths)


def test_spare_indices_of_a_table_with_empty_bags_stay_out_of_other_bags():
    indices, offsets = [ints([1, 2]), ints([3, 4])], [ints([0, 0]), ints([0, 1])]
    last = torch.ones(2, dtype=torch.bool)
    combined = ops.tbe_input_combine(indices, offsets, [torch.empty(0)] * 2, last)
    assert [r.tolist() for r in combined] == [[3, 1, 2, 4], [0, 0, 1], []]


def test_buffers_must_not_overlap_the_input():
    values = torch.arange(3)
    with pytest.raises(RuntimeError, match="permuted_indices_out must not share memory"):
        ops.permute_2D_sparse_preallocated_out(
            ints([1, 0]), ints([[1], [2]]), values, permuted_indices_out=values
        )
    assert values.tolist() == [0, 1, 2]


SWAP, LENGTHS, EIGHT, NONE = ints([1, 0]), ints([[1, 2], [5, 0]]), torch.arange(8), torch.empty(0)
BUCKETIZE = LENGTHS, EIGHT, False, False, ints([4, 4])
REFUSALS = [
    ("permute_2D_sparse_data", (SWAP, LENGTHS, EIGHT, torch.ones(5)), "weights holds 5.*holds 8"),
    ("permute_2D_sparse_data", (SWAP, LENGTHS, EIGHT, None, 7), "sum is 7, but the true size is 8"),
    ("permute_2D_sparse_data", (SWAP, LENGTHS, EIGHT[:6]), "is 8, but values holds only 6"),
    ("permute_2D_sparse_data", (SWAP, -LENGTHS, EIGHT), r"lengths\[0\] is -1"),
    ("permute_2D_sparse_data", (SWAP + 1, LENGTHS, EIGHT), r"permute\[0\] is 2, outside \[0, 2\)"),
    ("permute_2D_sparse_data_input1D", (SWAP, LENGTHS, EIGHT, 3), "rows of stride 3"),
    ("permute_1D_sparse_data", (SWAP, ints([2**62] * 4), EIGHT), "sum of lengths exceeds"),
    ("invert_permute", (ints([0, 7, 1]),), r"permute\[1\] is 7, outside \[0, 3\)"),
    ("invert_permute", (ints([0, 0, 1]),), "holds 0 more than once"),
    ("expand_into_jagged_permute", (SWAP, ints([0, 1, 4]), ints([0, 1, 4]), 4), "source holds 3"),
    ("offsets_range", (ints([0, 3, 1]), 4), r"offsets\[2\] is 1 after 3"),
    ("offsets_range", (ints([0, 2, 9]), 4), "ends at 9, but range_size holds only 4"),
    ("lengths_range", (ints([1, 2]), [2, 2]), "is 4, but the true size is 3"),
    ("get_source_mask", (SWAP, SWAP, 1), "output_size is 1, but the sequences hold 2"),
    ("segment_sum_csr", (3, ints([0, 3]), EIGHT), "values holds only 8"),
    ("asynchronous_complete_cumsum", (ints([2**30] * 2, torch.int32),), "overflows int32"),
    ("block_bucketize_sparse_features", (*BUCKETIZE, 0), r"my_size is 0, outside \[1, 16777216\]"),
    ("block_bucketize_sparse_features", (*BUCKETIZE, 2, torch.ones(5)), "weights holds 5"),
    ("block_bucketize_sparse_features", (*BUCKETIZE[:4], ints([4] * 3), 2), "3 of block_sizes"),
    ("bucketize_sparse_features", (LENGTHS, EIGHT, False, 0), "my_size is 0"),
    ("populate_bucketized_permute", (ints([2]), ints([1, 1]), ints([1, 1])), "sends 0 there"),
    ("reorder_batched_ad_lengths", (EIGHT, ints([0, 1, 3]), 3), "no multiple of the 3"),
    ("reorder_batched_ad_indices", (ints([0, 8]), EIGHT, ints([0, 7]), SWAP.flip(0), 1), "hold 8"),
    ("pack_segments", (EIGHT, ints([9]), 2), "is 9, but t_in holds only 8"),
    ("pack_segments_v2", (EIGHT, ints([8]), 2, True), "not torch.int64"),
    ("tbe_input_combine_with_length", ([ints([2**31])], [SWAP], [NONE]), "holds 2147483648"),
    ("padding_fused_tbe_input_combine_with_length", ([EIGHT], [SWAP], [NONE], 1), "has 2 bags"),
]


@pytest.mark.parametrize(("name", "args", "message"), REFUSALS)
def test_bad_input_is_named(name, args, message):
    for function in (op(name), OPERATORS[name].plain):
        with pytest.raises(RuntimeError, match=f"fbgemm::{name}: .*{message}"):
            function(*args)


def test_a_compiled_permute_has_dynamic_sizes_and_a_gradient():
    def weighted_sum(order, lengths, values, weights):
        lengths, values, weights = ops.permute_2D_sparse_data(order, lengths, values, weights)
        offsets = ops.asynchronous_complete_cumsum(lengths.flatten())
        return ops.segment_sum_csr(1, offsets, weights * values)

    compiled = torch.compile(weighted_sum, backend="aot_eager", fullgraph=True, dynamic=True)
    weights = torch.ones(8, requires_grad=True)
    with torch._dynamo.config.patch(capture_dynamic_output_shape_ops=True):
        sums = compiled(ints([1, 1]), LENGTHS, EIGHT, weights)
    sums.sum().backward()
    assert sums.tolist() == [25, 0, 25, 0]
    assert weights.grad.tolist() == [0, 0, 0, 6, 8, 10, 12, 14]


def test_lengths_whose_storage_is_gone_are_refused():
    lengths = torch.ones(9, dtype=torch.int32)
    lengths.untyped_storage().resize_(8)
    with pytest.raises(RuntimeError, match="only 8 bytes of storage"):
        ops.asynchronous_complete_cumsum(lengths)
