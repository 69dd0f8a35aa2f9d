"""Second derivatives, tangents and `torch.func` through every table module."""

import pytest
import torch
import torch.nn.functional as F
from torch.autograd import forward_ad
from torch.testing import assert_close

from fbgemm_gpu import nn
from fbgemm_gpu import split_table_batched_embeddings_ops_training as tbe
from tests.tbe.support import trainer

T = torch.tensor
IDS, OFFSETS = T([1, 4, 1, 0, 2, 2]), T([0, 2, 3, 3, 6])
BAGS = T([0, 0, 1, 3, 3, 3])


def pooled(table, factors, ids=IDS):
    return torch.zeros(4, 3).index_add(0, BAGS, table[ids] * factors[:, None])


def two_tables(weights, factors):
    return (
        pooled(weights.view(10, 3), factors, IDS + 5 * (BAGS > 1))
        .view(2, 2, 3)
        .transpose(0, 1)
        .flatten(1)
    )


def cases():
    """Each is a module, its parameter, its further inputs, and what it computes."""
    dense = tbe.DenseTableBatchedEmbeddingBagsCodegen([(5, 3)] * 2, use_cpu=True)
    sizes = None, [[2], [2]]
    yield dense, "weights", lambda f: (IDS, OFFSETS, f), two_tables
    yield (
        dense,
        "weights",
        lambda f: (IDS, OFFSETS, f, *sizes),
        lambda w, f: torch.cat(two_tables(w, f).chunk(2, 1)).flatten(),
    )
    yield (
        trainer([(5, 3)] * 2, optimizer=tbe.OptimType.NONE),
        "weights_dev",
        lambda f: (IDS, OFFSETS, f),
        two_tables,
    )
    yield nn.EmbeddingBag(5, 3, mode="sum"), "weight", lambda f: (IDS, OFFSETS[:-1], f), pooled
    yield (
        nn.Embedding(5, 3, padding_idx=2),
        "weight",
        lambda f: (IDS,),
        lambda w, f: F.embedding(IDS, w, 2),
    )


def both(case):
    module, name, inputs, plain = list(cases())[case]

    def ours(weights, factors):
        return torch.func.functional_call(module, {name: weights}, inputs(factors))

    return ours, plain, torch.randn_like(module.get_parameter(name)), torch.randn(6)


@pytest.mark.parametrize("case", range(5))
def test_a_gradient_penalty_keeps_its_second_order_term(case):
    *functions, weights, factors = both(case)
    results = []
    for function in functions:
        w, f = weights.clone().requires_grad_(), factors.clone().requires_grad_()
        loss = function(w, f * w.square().mean()).sin().sum() + f.sum()
        slopes = torch.autograd.grad(loss, (w, f), create_graph=True)
        (loss + sum(slope.to_dense().square().sum() for slope in slopes)).backward()
        results.append((w.grad.to_dense(), f.grad))
    assert_close(*results)


@pytest.mark.parametrize("case", range(5))
def test_transforms_are_right_or_raise(case):
    ours, plain, *point = both(case)
    tangents = tuple(map(torch.randn_like, point))
    slopes = [
        torch.func.grad(lambda *x, f=f: f(*x).sin().sum(), (0, 1))(*point) for f in (ours, plain)
    ]
    assert_close(*slopes)
    if case == 3:  # PyTorch's own bags have no tangent
        with pytest.raises(NotImplementedError):
            torch.func.jvp(ours, tuple(point), tangents)
        return
    expected = torch.func.jvp(plain, tuple(point), tangents)
    assert_close(torch.func.jvp(ours, tuple(point), tangents), expected)
    with forward_ad.dual_level():
        assert_close(
            tuple(forward_ad.unpack_dual(ours(*map(forward_ad.make_dual, point, tangents)))),
            expected,
        )


def test_a_fused_table_refuses_all_but_a_first_derivative():
    module, factors = trainer([(5, 3)] * 2), torch.randn(6, requires_grad=True)
    (slope,) = torch.autograd.grad(
        module(IDS, OFFSETS, factors).square().sum(), factors, create_graph=True
    )
    with pytest.raises(NotImplementedError, match="second derivative"):
        slope.sum().backward()
    with pytest.raises(NotImplementedError, match="plain backward"):
        torch.func.jvp(lambda f: module(IDS, OFFSETS, f), (factors,), (factors,))


def test_sample_weights_refuse_a_table_that_has_changed():
    table = nn.EmbeddingBag(5, 3, mode="sum")
    output = table(IDS, OFFSETS[:-1], torch.ones(6, requires_grad=True))
    table.weight.detach().add_(1)
    with pytest.raises(RuntimeError, match="modified by an inplace"):
        output.sum().backward()
