"""Every fused optimizer against a float64 reference, and its bits on any number of threads."""

from dataclasses import replace

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from fbgemm_gpu.split_embedding_configs import SparseType
from tests.support import threads
from tests.tbe.configurations import CONFIGURATIONS, adam, using
from tests.tbe.reference import Reference
from tests.tbe.support import MEAN, NONE, SUM, assert_near, contents, request, step, trainer

STEPS = 10
every_optimizer = pytest.mark.parametrize("name", CONFIGURATIONS)


def shapes_for(name, *dims):
    even = name == "ema_in_place"
    return [(rows, dim + dim % 2 * even) for rows, dim in zip((9, 4, 6), dims, strict=False)]


def assert_follows_reference(module, options, next_batch, steps=STEPS):
    """Narrow weights are compared step by step, as each step rounds them once."""
    reference, dtype = Reference(module, options), module.weights_precision.as_dtype()
    for number in range(1, steps + 1):
        batch = next_batch()
        ours, theirs = [batch.with_gradient() if batch.weights is not None else batch for _ in "ab"]
        output = ours(module)
        gradient = torch.randn(output.shape)
        output.backward(gradient)
        terms = 16 * number
        assert_near(output, reference.step(theirs, gradient), terms)
        if batch.weights is not None and len(batch.weights):
            assert_near(ours.weights.grad, theirs.weights.grad, terms * 4)
        for table, expected in zip(module.split_embedding_weights(), reference.tables, strict=True):
            if dtype != torch.float32:
                # Near zero the gap between stored numbers stops shrinking.
                gap = torch.finfo(dtype).smallest_normal * torch.finfo(dtype).eps
                is_tiny = (table.double() - expected).abs() <= gap / 2
                expected.copy_(torch.where(is_tiny, table.double(), expected))
            assert_near(table, expected, terms, dtype)
            if dtype != torch.float32:
                expected.copy_(table)
    for t, state in enumerate(module.get_optimizer_state()):
        for key, values in state.items():
            if key == "sparse_ema":
                assert_near(values, reference.averages[t], terms)
            elif key in ("iter", "max_counter"):
                assert_near(
                    values,
                    torch.tensor([reference.t if key == "iter" else reference.max_counter]),
                    terms,
                )
            elif not key.startswith("rounding"):
                rows = [
                    torch.zeros_like(v).double() + reference.states[t, r][key]
                    for r, v in enumerate(values)
                ]
                assert_near(values, torch.stack(rows), terms)


@every_optimizer
def test_follows_the_reference(name, isa):
    module = trainer(shapes_for(name, 1, 21, 144), [0, 1, 2, 1], **CONFIGURATIONS[name])
    assert_follows_reference(module, CONFIGURATIONS[name], lambda: request(module, 3, 3))


@pytest.mark.parametrize("precision", ["FP32", "FP16"])
def test_wide_rows_follow_the_reference(precision, isa):
    """Their widths cut the tiles and the groups of rows in every way."""
    options = using("EXACT_ROWWISE_ADAGRAD", eps=0.01)
    shapes = [(7, dim) for dim in (128, 192, 259, 640, 1030, 2050)]
    stored = {"weights_precision": SparseType[precision], "stochastic_rounding": False}
    module = trainer(shapes, **options, **stored)
    assert_follows_reference(module, options, lambda: request(module, 4, 3), 2)


@every_optimizer
@pytest.mark.parametrize("kind", ["weighted_mean", "sequence", "variable"])
def test_follows_the_reference_in_every_kind_of_batch(name, kind):
    pooling = {"weighted_mean": MEAN, "sequence": NONE, "variable": SUM}[kind]
    options = CONFIGURATIONS[name] | {"pooling_mode": pooling}
    module = trainer(shapes_for(name, 6, 6 if pooling == NONE else 16), [1, 0, 1], **options)
    sizes = [[2, 0], [1, 3], [0, 1]] if kind == "variable" else 2
    assert_follows_reference(module, options, lambda: request(module, sizes, 3, pooling != NONE), 6)


@pytest.mark.parametrize("name", [n for n in CONFIGURATIONS if not n.startswith(("ens", "ema"))])
@pytest.mark.parametrize("precision", ["FP16", "BF16", "NFP8"])
def test_narrow_weights_follow_the_reference(name, precision):
    narrow = {"weights_precision": SparseType[precision], "stochastic_rounding": False}
    module = trainer([(9, 5), (4, 40)], **CONFIGURATIONS[name], **narrow)
    assert_follows_reference(module, CONFIGURATIONS[name], lambda: request(module, 3, 3), 5)


@given(
    st.lists(st.tuples(st.integers(1, 40), st.integers(1, 300)), min_size=1, max_size=3),
    st.sampled_from(sorted(set(CONFIGURATIONS) - {"ema_in_place"})),
    st.sampled_from([SUM, MEAN]),
    st.integers(0, 5),
    st.booleans(),
)
def test_any_shapes_follow_the_reference(shapes, name, pooling, size, weighted):
    options = CONFIGURATIONS[name] | {"pooling_mode": pooling}
    module = trainer(shapes, **options)
    assert_follows_reference(module, options, lambda: request(module, size, 6, weighted), 2)


def test_bf16_state_is_rounded_only_when_stored(isa):
    dtypes = dict.fromkeys(("momentum1", "momentum2"), SparseType.BF16)
    exact = trainer([(9, 21)], **adam("PARTIAL_ROWWISE_ADAM"))
    narrow = trainer([(9, 21)], **adam("PARTIAL_ROWWISE_ADAM"), optimizer_state_dtypes=dtypes)
    for seed in range(4):
        batch = request(exact)
        step(exact, batch, seed), step(narrow, batch, seed)
        assert torch.equal(exact.weights_host, narrow.weights_host)
        for wide, own in zip(
            *exact.split_optimizer_states(), *narrow.split_optimizer_states(), strict=True
        ):
            assert torch.equal(wide.bfloat16(), own)
            wide.copy_(own)


@pytest.mark.parametrize("name", ["LAMB", "PARTIAL_ROWWISE_LAMB", "LARS_SGD"])
@pytest.mark.parametrize(("weight", "gradient"), [(0, 0), (0, 1), (1, 0)])
def test_the_trust_ratio_is_1_where_a_norm_is_0(name, weight, gradient, isa):
    module = trainer([(2, 5)], **using(name))
    module.weights_host.fill_(weight)
    module(torch.tensor([1]), torch.tensor([0, 1])).backward(torch.full((1, 5), float(gradient)))
    assert_near(module.weights_host, torch.tensor([weight] * 5 + [weight - gradient / 8] * 5), 2)
    assert all(state.isfinite().all() for state in module.split_optimizer_states()[0])


def skewed(batch):
    """The batch with a third of its lookups on row 0."""
    return replace(batch, indices=batch.indices * (torch.rand(len(batch.indices)) > 1 / 3))


@every_optimizer
def test_bits_are_the_same_on_any_number_of_threads(name):
    def train(count):
        torch.manual_seed(3)
        options = CONFIGURATIONS[name] | {"weights_precision": SparseType.FP16}
        module = trainer([(2, 4), (5000, 18), (70, 6)], [0, 1, 1, 2, 1], **options)
        with threads(count):
            batches = [skewed(request(module, 900, 9, weighted=i == 1)) for i in range(4)]
            outputs = [step(module, batch) for batch in batches]
        return contents(module), outputs[-1].numpy().tobytes()

    assert train(1) == train(2) == train(5)


@pytest.mark.parametrize("count", [1, 3])
@pytest.mark.parametrize("shapes", [[(300_000, 1)], [(1, 3)], [(7, 2)] * 300, [(3, 2), (2**21, 1)]])
def test_every_lookup_of_a_large_batch_counts_once(shapes, count):
    module = trainer(shapes, learning_rate=-1)
    module.weights_host.zero_()
    batch = skewed(request(module, 140_000 // len(shapes), 4))
    with threads(count):
        batch(module).sum().backward()
    bounds = batch.offsets[:: batch.sizes[0][0]]
    for t, table in enumerate(module.split_embedding_weights()):
        counts = batch.indices[bounds[t] : bounds[t + 1]].bincount(minlength=len(table))
        assert torch.equal(table, counts[:, None].float().expand_as(table))
