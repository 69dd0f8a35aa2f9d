import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import tensor

fbgemm = torch.ops.fbgemm
SHAPES = st.lists(st.tuples(st.integers(1, 9), st.integers(0, 70)), min_size=1, max_size=4)


@given(SHAPES, st.integers(0, 40))
def test_selections_and_gradients_match_indexing(isa, shapes, count):
    inputs = [torch.randn(shape, requires_grad=True) for shape in shapes]
    indices = [torch.randint(rows, (count,)) for rows, _ in shapes]
    expected = torch.cat([x[i] for x, i in zip(inputs, indices, strict=True)], 1)
    grad = torch.randint_like(expected, -9, 9)  # integers sum exactly in any order
    flat, sizes = torch.cat([x.flatten() for x in inputs]), zip(*shapes, strict=True)
    batched = fbgemm.batch_index_select_dim0(
        flat, torch.cat(indices), [count] * len(shapes), *sizes, True
    )
    wanted = expected, torch.autograd.grad(expected, inputs, grad)
    for actual in [
        torch.cat(list(map(fbgemm.index_select_dim0, inputs, indices)), 1),
        torch.cat(fbgemm.group_index_select_dim0(inputs, indices), 1),
        batched.view(expected.shape),
    ]:
        results = actual, torch.autograd.grad(actual, inputs, grad)
        torch.testing.assert_close(results, wanted, rtol=0, atol=0)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_half_gradients_are_summed_in_fp32(dtype):
    row = torch.ones(1, 3, dtype=dtype, requires_grad=True)
    fbgemm.index_select_dim0(row, torch.zeros(4096, dtype=torch.int64)).sum().backward()
    assert row.grad.tolist() == [[4096] * 3]


def test_group_members_may_be_unused_or_constant():
    used, unused = (torch.ones(2, requires_grad=True) for _ in range(2))
    inputs = [tensor([1, 2]), unused, used, torch.ones(2)]
    fbgemm.group_index_select_dim0(inputs, [tensor([1, 1, 1])] * 4)[2].sum().backward()
    assert used.grad.tolist() == [0, 3]
    assert unused.grad is None or not unused.grad.any()


def test_second_derivatives():
    def select(x):
        batched = fbgemm.batch_index_select_dim0(x, tensor([1, 1]), [2], [3], [2])
        return batched, *fbgemm.group_index_select_dim0([x], [tensor([2, 0, 2])])

    torch.autograd.gradgradcheck(select, torch.randn(3, 2, dtype=torch.float64, requires_grad=True))


def test_compiles_with_gradients():
    def loss(x, indices):
        (selected,) = fbgemm.group_index_select_dim0([x], [indices])
        sizes = tensor([2]), tensor([2]), tensor([3])
        return fbgemm.batch_index_select_dim0_tensor(selected, indices - 1, *sizes).sum()

    x = torch.ones(3, 3, requires_grad=True)
    with torch._dynamo.config.patch(
        capture_scalar_outputs=True, capture_dynamic_output_shape_ops=True
    ):
        torch.compile(loss, backend="aot_eager", fullgraph=True)(x, tensor([2, 1])).backward()
    assert x.grad[:, 0].tolist() == [0, 1, 1]


def test_a_large_selection_of_long_rows_is_whole(isa):
    x, indices = torch.randn(9, 1100)[:, 3:1028], torch.randint(9, (2100,))
    for _ in range(3):  # only memory that has been used before is written past the cache
        assert torch.equal(fbgemm.index_select_dim0(x, indices), x[indices])


@pytest.mark.parametrize("index", [3, -1, 2**40])
@pytest.mark.parametrize("width", [2, 512])
def test_bad_indices_are_named(ops, index, width):
    x, bad = torch.ones(3, width), tensor([0, index])
    with pytest.raises(RuntimeError, match=rf"indices\[1\] is {index}, outside \[0, 3\)"):
        ops.index_select_dim0(x, bad)
    with pytest.raises(RuntimeError, match=rf"indices_group\[1\]\[1\] is {index}"):
        ops.group_index_select_dim0([x, x], [tensor([0]), bad])
    with pytest.raises(RuntimeError, match=rf"indices of input\[0\]\[1\] is {index}"):
        ops.batch_index_select_dim0(x, bad, [2], [3], [width])


@pytest.mark.parametrize(
    ("sizes", "message"),
    [
        (([1, 1], [2, 2], [2, 2], False), "inputs has 6 elements, but the sizes give 8"),
        (([1, 2], [2, 1], [2, 2], False), "indices has 2 elements, but the sizes give 3"),
        (([2, 0], [2, 1], [2, 2], True), "needs equal input_num_indices, not 2 and 0"),
        (([1, 1], [4, -1], [2, 2], False), "input 1 has 1 indices, -1 rows"),
        (([2], [2, 1], [2, 2], False), "input_num_indices has 1 elements, but input_rows has 2"),
    ],
)
def test_batch_sizes_must_agree(ops, sizes, message):
    with pytest.raises(RuntimeError, match=message):
        ops.batch_index_select_dim0(torch.ones(6), tensor([0, 0]), *sizes)
