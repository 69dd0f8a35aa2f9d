"""The training module's lookups, gradients and modes of use."""

import copy
from dataclasses import replace

import pytest
import torch

from fbgemm_gpu.split_embedding_configs import SparseType
from fbgemm_gpu.split_embedding_optimizer_ops import (
    SplitEmbeddingArgs,
    SplitEmbeddingOptimizerParams,
    SplitEmbeddingRowwiseAdagrad,
)
from fbgemm_gpu.split_table_batched_embeddings_ops_training import (
    DenseTableBatchedEmbeddingBagsCodegen,
    OptimType,
    UserEnabledConfigDefinition,
)
from fbgemm_gpu.utils import writeback_util
from tests.support import strided
from tests.tbe.configurations import CONFIGURATIONS, rowwise
from tests.tbe.support import (
    MEAN,
    NONE,
    SUM,
    WARNING,
    Request,
    assert_near,
    contents,
    pooled,
    request,
    step,
    trainer,
)

SIZES = [[2, 0, 1], [1, 3, 2], [0, 0, 4]]
KINDS = [(SUM, 3), (MEAN, 3), (NONE, 3), (MEAN, SIZES)]


def leaves(module):
    return [table.double().requires_grad_() for table in module.split_embedding_weights()]


@pytest.mark.parametrize("precision", ["FP32", "FP16", "BF16", "NFP8"])
@pytest.mark.parametrize("output", ["FP32", "FP16", "BF16"])
def test_every_width_is_pooled(precision, output, isa):
    dims = [*range(1, 20), 31, 32, 33, 64, 100, 127, 128, 129, 256, 1030]
    formats = {"weights_precision": SparseType[precision], "output_dtype": SparseType[output]}
    module = trainer([(5, dim) for dim in dims], pooling_mode=MEAN, **formats)
    batch = request(module, 2, 3, weighted=True)
    result, dtype = batch(module), SparseType[output].as_dtype()
    assert result.dtype == dtype
    assert_near(result, pooled(leaves(module), module.feature_table_map, batch, MEAN), 8, dtype)


def test_a_large_output_is_whole(isa):
    module = trainer([(50, 128), (9, 16)] * 15)
    batch = request(module, 2048, 1)
    tables, bounds = module.split_embedding_weights(), batch.offsets.unfold(0, 2049, 2048)
    bag = torch.nn.functional.embedding_bag
    parts = [
        bag(batch.indices[b[0] : b[-1]], t, b[:-1] - b[0], mode="sum")
        for t, b in zip(tables, bounds, strict=True)
    ]
    assert torch.equal(batch(module), torch.cat(parts, 1))


def test_int8_tables_can_be_read_but_not_trained():
    module = trainer([(5, 6), (3, 20)], weights_precision=SparseType.INT8)
    tables = [
        torch.ops.fbgemm.Fused8BitRowwiseQuantizedToFloat(t)
        for t in module.split_embedding_weights()
    ]
    batch = request(module)
    assert_near(batch(module), pooled(tables, [0, 1], batch), 8)
    with pytest.raises(NotImplementedError, match="INT8"):
        step(module, batch)


@pytest.mark.parametrize("form", [torch.Tensor.int, torch.Tensor.short, strided])
def test_the_form_of_the_inputs_changes_nothing(form):
    first, second = (trainer([(9, 5), (4, 8)], **rowwise()) for _ in "ab")
    batch = request(first, weighted=True)
    other = replace(batch, indices=form(batch.indices), weights=strided(batch.weights.double()))
    assert torch.equal(
        step(first, batch), step(second, replace(other, offsets=form(batch.offsets)))
    )
    assert contents(first) == contents(second)


@pytest.mark.parametrize(
    "form", [strided, lambda g: torch.cat([g, g], 1)[:, :13], lambda g: g.T.contiguous().T]
)
def test_the_strides_of_the_gradient_change_nothing(form):
    first, second = (trainer([(9, 5), (4, 8)], **rowwise()) for _ in "ab")
    batches, gradient = [request(first, weighted=True).with_gradient()], torch.randn(4, 13)
    batches.append(batches[0].with_gradient())
    batches[0](first).backward(gradient)
    batches[1](second).backward(form(gradient))
    assert contents(first) == contents(second)
    assert torch.equal(batches[0].weights.grad, batches[1].weights.grad)


@pytest.mark.parametrize("output", ["FP16", "BF16"])
def test_a_narrow_gradient_is_summed_in_fp32(output, isa):
    narrow, wide = trainer([(3, 150)], output_dtype=SparseType[output]), trainer([(3, 150)])
    batch, gradient = request(wide, 50), torch.randn(50, 150).to(SparseType[output].as_dtype())
    batch(narrow).backward(gradient)
    batch(wide).backward(gradient.float())
    assert torch.equal(narrow.weights_host, wide.weights_host)


@pytest.mark.parametrize("sizes", [3, SIZES])
def test_feature_requires_grad_masks_only_the_sample_weights(sizes):
    plain, masked = (trainer([(9, 5), (4, 8)], [0, 1, 0]) for _ in "ab")
    first = request(plain, sizes, weighted=True).with_gradient()
    second = first.with_gradient()
    first(plain).sum().backward()
    second(
        masked, feature_requires_grad=torch.tensor([1, 0, 1], dtype=torch.int32)
    ).sum().backward()
    before, own = map(sum, first.sizes[:2])
    first.weights.grad[first.offsets[before] : first.offsets[before + own]] = 0
    assert torch.equal(first.weights.grad, second.weights.grad)
    assert contents(plain) == contents(masked)


def test_modules_chain_through_one_vbe_output():
    modules = [trainer([(9, 2), (4, 3)]) for _ in range(4)]
    batches = [request(modules[0], [[1, 2], [2, 0]]) for _ in "ab"]
    places = torch.tensor([[1, 3], [26, 40]]), torch.tensor([[10, 20], [13, 0]])
    output = torch.full((40,), 7.0)
    for module, batch, starts in zip(modules, batches, places, strict=False):
        output = batch(module, vbe_output=output, vbe_output_offsets=starts)
    gradient, expected = torch.randn(40), torch.full((40,), 7.0)
    output.backward(gradient)
    for module, batch, starts in zip(modules[2:], batches, places, strict=True):
        spans = zip(starts.flatten(), (2, 6, 4, 0), strict=True)
        elements = torch.cat([torch.arange(start, start + size) for start, size in spans])
        alone = batch(module)
        expected[elements] = alone.detach()
        alone.backward(gradient[elements])
    assert torch.equal(output, expected)
    assert [contents(m) for m in modules[:2]] == [contents(m) for m in modules[2:]]


@pytest.mark.parametrize(("pooling", "sizes"), KINDS)
def test_dense_and_sparse_gradients_are_autograds(pooling, sizes):
    shapes, table_of = [(9, 6), (40, 6)], [1, 0, 1]
    sparse = trainer(shapes, table_of, pooling_mode=pooling, optimizer=OptimType.NONE)
    dense = DenseTableBatchedEmbeddingBagsCodegen(shapes, table_of, pooling_mode=pooling)
    dense.weights.data.copy_(sparse.weights_dev.detach().flatten())
    batch, tables = request(sparse, sizes, weighted=pooling != NONE), leaves(sparse)
    expected = pooled(tables, table_of, batch, pooling)
    gradient = torch.randn(expected.shape)
    expected.backward(gradient.double())
    expected_gradient = torch.cat([table.grad for table in tables])
    for module in (dense, sparse):
        output = batch(module)
        assert_near(output, expected, 8)
        output.backward(gradient)
    assert_near(dense.weights.grad.view(-1, 6), expected_gradient, 8)
    assert_near(sparse.weights_dev.grad.to_dense(), expected_gradient, 8)
    assert (
        sparse.weights_dev.grad._indices().tolist() == expected_gradient.any(1).nonzero().T.tolist()
    )


@pytest.mark.parametrize("precision", ["FP32", "FP16"])
@pytest.mark.parametrize("mode", ["NONE", "L2", "DECOUPLE"])
def test_the_separate_optimizer_equals_the_fused_one(precision, mode):
    shapes, options = [(9, 8), (4, 8)], rowwise(mode)
    fused = trainer(shapes, weights_precision=SparseType[precision], **options)
    bare = trainer(shapes, weights_precision=SparseType[precision], optimizer=OptimType.NONE)
    del options["optimizer"]

    def new_optimizer():
        arguments = SplitEmbeddingArgs(bare.weights_placements, bare.weights_offsets, bare.max_D)
        params = SplitEmbeddingOptimizerParams(bare.weights_dev)
        return SplitEmbeddingRowwiseAdagrad(params, arguments, bare.embedding_specs, **options)

    optimizer = new_optimizer()
    for _ in range(4):
        batch, gradient = request(fused), torch.randint(-4, 5, (4, 16)) / 4
        batch(fused).backward(gradient)
        batch(bare, total_unique_indices=1).backward(gradient)
        optimizer.step()
        optimizer.zero_grad()
        saved, optimizer = copy.deepcopy(optimizer.state_dict()), new_optimizer()
        optimizer.load_state_dict(saved)
    assert torch.equal(bare.weights_dev.flatten(), fused.weights_host)
    assert torch.equal(optimizer.momentum1_dev, fused.momentum1_host)


def as_one_batch(batches):
    """Variable batches with each pass as a rank."""
    lengths = [b.offsets.diff().split([sum(own) for own in b.sizes]) for b in batches]
    counts = [[int(own.sum()) for own in split] for split in lengths]

    def by_feature(splits):
        return torch.cat([part for feature in zip(*splits, strict=True) for part in feature])

    indices, weights = (
        by_feature([getattr(b, field).split(n) for b, n in zip(batches, counts, strict=True)])
        for field in ("indices", "weights")
    )
    offsets = torch.ops.fbgemm.asynchronous_complete_cumsum(by_feature(lengths))
    sizes = [[size for b in batches for size in b.sizes[f]] for f in range(len(counts[0]))]
    return Request(indices, offsets, weights, sizes, True)


@pytest.mark.parametrize("name", CONFIGURATIONS)
def test_accumulated_passes_make_the_update_of_one_batch(name):
    options = CONFIGURATIONS[name] | {"pooling_mode": MEAN}
    whole = trainer([(9, 4), (4, 8)], [0, 1, 0], **options)
    parts = trainer([(9, 4), (4, 8)], [0, 1, 0], gradient_accumulation_steps=3, **options)
    for count in (3, 3, 2, 3):
        batches = [request(whole, [[2], [0], [3]], weighted=True), request(whole, 2, weighted=True)]
        batches = [*batches, request(whole, 1)][:count]
        gradients = []
        for batch in batches:
            output = batch(parts)
            output.backward(gradient := torch.randn(output.shape))
            by_feature = [gradient] if batch.is_variable else gradient.split([4, 8, 4], 1)
            gradients += [part.flatten() for part in by_feature]
            batch.weights = (
                torch.ones(len(batch.indices)) if batch.weights is None else batch.weights
            )
        parts.apply_accumulated_gradients()
        as_one_batch(batches)(whole).backward(torch.cat(gradients))
        assert parts.iter == whole.iter
        assert_near(parts.weights_host, whole.weights_host, 64)


def test_accumulation_keeps_its_own_copy_of_a_repaired_sequence():
    options = {"learning_rate": -1, "gradient_accumulation_steps": 2, "bounds_check_mode": WARNING}
    module = trainer([(4, 2)], pooling_mode=NONE, **options)
    module.weights_host.zero_()
    indices, gradient = torch.tensor([3, 9, 1]), torch.ones(3, 2)
    with pytest.warns(UserWarning, match="Repairs"):
        module(indices, torch.tensor([1, 7])).backward(gradient)
    assert not module.weights_host.any()
    module(indices.fill_(1), torch.tensor([0, 3])).backward(gradient.fill_(10))
    assert module.weights_host.tolist() == [1, 1, 31, 31, 0, 0, 0, 0]


@pytest.mark.parametrize(
    ("pooling", "first_only", "expected"),
    [
        (NONE, False, [0, 1, 3, 6, 4, 5]),
        (NONE, True, [0, 1, 3, 0, 0, 0]),
        (SUM, False, [0, 1, 5, 6, 2, 4]),
        (SUM, True, [0, 1, 5, 6, 2, 0]),
    ],
)
def test_writeback_keeps_a_rows_first_gradient(pooling, first_only, expected):
    extra = UserEnabledConfigDefinition(False, True, first_only)
    module = trainer(
        [(3, 1)] * 2, pooling_mode=pooling, learning_rate=-1, extra_optimizer_config=extra
    )
    module.weights_host.zero_()
    output = module(torch.tensor([1, 1, 2, 1, 2, 0]), torch.arange(7))
    output.backward(torch.arange(1.0, 7).view_as(output))
    assert module.weights_host.tolist() == expected


def test_writeback_helpers():
    batch, gradient = (torch.tensor([1, 1, 2, 1, 2, 0]), torch.arange(7)), torch.arange(1.0, 7)
    assert writeback_util.compute_writeback_indices(*batch, [0, 1]).tolist() == [0, 2, 5, 3, 4]
    assert writeback_util.compute_writeback_indices_dispatch(*batch, [0, 1], True).tolist() == [
        0,
        2,
    ]
    by_row = writeback_util.writeback_update_gradient_nobag(*batch, (gradient[:, None],), [0, 1])
    assert by_row.flatten().tolist() == [1, 0, 3, 4, 5, 6]
    (by_sample,) = writeback_util.writeback_gradient((gradient.view(3, 2),), *batch, [0, 1])
    assert by_sample.tolist() == [[1, 2], [0, 4], [5, 6]]


def test_global_decay_rests_in_eval_mode():
    module = trainer([(2, 3)], **CONFIGURATIONS["global_decay"])
    row = torch.tensor([1]), torch.tensor([0, 1])
    module.set_optimizer_step(4)
    module(*row).sum().backward()
    module.set_optimizer_step(7)
    stored = module.split_embedding_weights()[0][1:]
    assert_near(module(*row), stored * (1 - 0.125 * 0.25) ** 2, 2)
    assert torch.equal(module.eval()(*row), stored)


def test_pruned_rows_are_reset_with_their_state():
    module = trainer([(4, 2), (3, 2)], [1, 0], **rowwise())
    module.momentum1_host.fill_(1)
    tensors = ([2, 0, 3], [0, 1, 3], [0, 1], [1, 0])
    module.reset_embedding_weight_momentum(*map(torch.tensor, tensors))
    assert module.momentum1_host.tolist() == [0, 1, 1, 0, 1, 1, 0]
    assert torch.equal(module.weights_host.view(7, 2).any(1), module.momentum1_host.bool())


def test_the_operator_resets_a_cached_row_in_the_cache():
    weights, cache, momentum, none = torch.ones(6), torch.ones(2, 2), torch.ones(3), torch.ones(0)
    zero, rows = torch.tensor([0]), (torch.tensor([0, 2]), torch.tensor([0, 2]))
    tables = none, weights, cache, zero + 2, zero, momentum, none, zero, zero, torch.tensor([0, 2])
    torch.ops.fbgemm.reset_weight_momentum(
        *tables, *rows, zero, zero, zero, torch.tensor([[1, 2]]), 3
    )
    assert (weights.tolist(), momentum.tolist()) == ([0, 0, 1, 1, 1, 1], [0, 1, 0])
    assert cache.tolist() == [[1, 1], [0, 0]]
