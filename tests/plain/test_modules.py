"""The embedding modules against PyTorch's."""

import copy
import io
import warnings

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

from fbgemm_gpu import nn as ours
from tests.plain.support import Model, assert_same_gradients, assert_summed, batch, loss, pair

T = torch.tensor
OPTIONS = {
    "padding_idx": st.sampled_from([None, 0, 3, -1]),
    "max_norm": st.sampled_from([None, None, 0.7]),
    "scale_grad_by_freq": st.sampled_from([False, False, True]),
}
TABLES = st.tuples(
    st.integers(1, 20), st.sampled_from([torch.float32] * 3 + [torch.float64]), st.booleans()
)


def compare(kind, table, options, *inputs, factors=None):
    dim, dtype, is_transposed = table
    values = torch.randn(dim, 7, dtype=dtype).t()
    results = []
    for library in (ours, nn):
        weight = values.clone() if is_transposed else values.clone().contiguous()
        module = getattr(library, kind).from_pretrained(weight, freeze=False, **options)
        weights = [] if factors is None else [factors.to(dtype, copy=True).requires_grad_()]
        output = module(*inputs, *weights)
        output.backward(torch.arange(output.numel(), dtype=dtype).view_as(output).cos())
        results.append(
            (output, module.weight, module.weight.grad.to_dense(), [w.grad for w in weights])
        )
        if library is ours:
            assert_summed(module.weight.grad)
            assert module.padding_idx not in module.weight.grad.indices()[0].tolist()
    torch.testing.assert_close(*results)


@pytest.mark.usefixtures("route")
@settings(max_examples=60)
@given(
    TABLES, st.fixed_dictionaries(OPTIONS), st.lists(st.integers(0, 4), max_size=3), st.booleans()
)
def test_embedding_is_pytorchs(table, options, shape, is_narrow):
    compare(
        "Embedding",
        table,
        options,
        torch.randint(7, shape, dtype=torch.int32 if is_narrow else torch.int64),
    )


@pytest.mark.usefixtures("route")
@settings(max_examples=150)
@given(
    TABLES,
    st.fixed_dictionaries(OPTIONS | {"include_last_offset": st.booleans()}),
    st.sampled_from(["sum", "weighted", "mean", "max"]),
    st.lists(st.integers(0, 5), min_size=1, max_size=4),
    st.booleans(),
)
def test_embedding_bag_is_pytorchs(table, options, mode, lengths, is_matrix):
    options = options | {"mode": mode.replace("weighted", "sum")}
    options["scale_grad_by_freq"] &= mode != "max"
    offsets = T([0, *lengths]).cumsum(0)[: len(lengths) + options["include_last_offset"]]
    indices = torch.randint(7, (len(lengths), lengths[0] + 1) if is_matrix else (sum(lengths),))
    factors = torch.randn(indices.shape) if mode == "weighted" else None
    compare(
        "EmbeddingBag", table, options, indices, None if is_matrix else offsets, factors=factors
    )


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_a_narrow_table_sums_in_fp32(dtype):
    module = ours.EmbeddingBag(4, 3, mode="sum", dtype=dtype)
    output = module(torch.zeros(1, 4096, dtype=torch.int64))
    output.sum().backward()
    assert torch.equal(output[0], module.weight[0] * 4096)
    assert module.weight.grad.values().tolist() == [[4096] * 3]


@pytest.mark.parametrize(
    ("kind", "inputs"),
    [
        ("Embedding", [T([5])]),
        ("Embedding", [T([[-1]])]),
        ("Embedding", [T([1.0])]),
        ("EmbeddingBag", [T([[5]])]),
        ("EmbeddingBag", [T([1, 2])]),
        ("EmbeddingBag", [T([[1, 2]]), T([0])]),
        ("EmbeddingBag", [T([1, 2]), T([1])]),
        ("EmbeddingBag", [T([1, 2]), T([0, 3])]),
        ("EmbeddingBag", [T([1, 2]), T([0]), T([1.0, 1.0])]),
    ],
)
@pytest.mark.usefixtures("route")
def test_what_pytorch_refuses_is_refused_as_the_same_error(kind, inputs):
    with pytest.raises(Exception) as refusal:
        getattr(nn, kind)(5, 2)(*inputs)
    with pytest.raises(refusal.type):
        getattr(ours, kind)(5, 2)(*inputs)


def test_frozen_and_dense_tables():
    frozen = ours.Embedding.from_pretrained(torch.randn(4, 2))
    assert not frozen(T([1])).requires_grad
    frozen.requires_grad_()(T([1, 1])).sum().backward()
    assert_summed(frozen.weight.grad)
    dense = ours.Embedding(4, 2, sparse=False)
    dense(T([1])).sum().backward()
    assert not dense.weight.grad.is_sparse


def test_convert_keeps_parameters_keys_and_hooks():
    model, calls = Model(), []
    model.items.register_forward_hook(lambda *_: calls.append(1))
    before, expected = dict(model.named_parameters()), model(*batch(0))
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        assert ours.convert(ours.convert(model)) is model
    assert (type(model.items), type(model.tags)) == (ours.Embedding, ours.EmbeddingBag)
    assert all(model.get_parameter(key) is before[key] for key in model.state_dict())
    torch.testing.assert_close(model(*batch(0)), expected)
    assert len(calls) == 4


def test_convert_says_what_it_leaves_alone():
    class Scaled(nn.Embedding):
        def forward(self, ids):
            return 2 * super().forward(ids)

    model = nn.ModuleDict({name: nn.Embedding(4, 3) for name in ("tied", "normed", "a", "b")})
    model.update({"head": nn.Linear(3, 4), "scaled": Scaled(4, 3)})
    model.head.weight, model.b.weight = model.tied.weight, model.a.weight
    nn.utils.parametrizations.weight_norm(model.normed)
    with pytest.warns(UserWarning) as caught:
        ours.convert(model)
    for warning, words in zip(
        caught, ("tied to head.weight", "parametrization", "Scaled"), strict=True
    ):
        assert words in str(warning.message)
    assert [name for name in model if isinstance(model[name], ours.Embedding)] == ["a", "b"]
    (model.a(T([1, 2])) + model.b(T([2, 3]))).sum().backward()
    assert model.a.weight.grad.values()[:, 0].tolist() == [1, 2, 1]


def reloaded(model):
    torch.save(model, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


def from_meta(model):
    with torch.device("meta"):
        other = ours.convert(Model())
    other.to_empty(device="cpu").load_state_dict(model.state_dict())
    return other


WAYS = {
    "eager": lambda model: model,
    "copied": copy.deepcopy,
    "pickled": reloaded,
    "from_meta": from_meta,
    "scripted": torch.jit.script,
    "traced": lambda model: torch.jit.trace(model, batch(9)),
    "fx": torch.fx.symbolic_trace,
    "exported": lambda model: torch.export.export(model, tuple(batch(9))).module(),
    "compiled": lambda model: torch.compile(model, backend="aot_eager"),
    "whole_graph": lambda model: torch.compile(model, backend="aot_eager", fullgraph=True),
    "inductor": pytest.param(torch.compile, marks=pytest.mark.costly),
    "inductor_whole": pytest.param(
        lambda m: torch.compile(m, fullgraph=True), marks=pytest.mark.costly
    ),
}


@pytest.mark.parametrize("way", WAYS.values(), ids=WAYS)
def test_gradients_accumulate_sparse_and_summed(way):
    torch.compiler.reset()
    stock, model = pair()
    model = way(model)
    for seed in range(2):
        loss(stock, seed).backward()
        loss(model, seed).backward()
    found = {key.removeprefix("_orig_mod."): p for key, p in model.named_parameters()}
    for key, parameter in stock.named_parameters():
        torch.testing.assert_close(found[key].grad.to_dense(), parameter.grad)
    assert_summed(found["items.weight"].grad)


@pytest.mark.usefixtures("route")
def test_hooks_see_the_summed_gradient():
    table, seen = ours.Embedding(5, 2), []
    table.weight.register_hook(lambda gradient: gradient * 2)
    table.weight.register_post_accumulate_grad_hook(lambda p: seen.append(p.grad.values().tolist()))
    table(T([3, 1, 3])).sum().backward()
    assert seen == [[[2, 2], [4, 4]]]


def test_a_loop_over_tables_does_not_compile_each_of_them():
    torch.compiler.reset()
    tables = [ours.EmbeddingBag(rows, 2) for rows in range(2, 12)]

    @torch.compile(backend="eager")
    def total(ids):
        found = 0
        for table in tables:
            found = found + table(ids)
        return found

    with torch._dynamo.config.patch(error_on_recompile=True):
        total(T([[0, 1]])).sum().backward()
    assert all(table.weight.grad.indices().tolist() == [[0, 1]] for table in tables)


def test_a_table_may_also_be_used_as_a_matrix():
    stock, model = pair()
    for own in (stock, model):
        (loss(own, 0) + (own.items(T([1, 2])) @ own.items.weight.T).logsumexp(1).sum()).backward()
    assert_same_gradients(model, stock)
    assert_summed(model.items.weight.grad)


def test_a_lookup_in_inference_mode_does_not_spoil_later_ones():
    table, ids = ours.EmbeddingBag(41, 3), torch.zeros(13, 11, dtype=torch.int64)
    with torch.inference_mode():
        table(ids)
    table(ids).sum().backward()
    torch.testing.assert_close(table.weight.grad.values(), torch.full((1, 3), 13.0))


@pytest.mark.parametrize("norm", [2, 1, float("inf")])
@pytest.mark.parametrize("limit", [0.01, 100])
def test_clipping_is_pytorchs(norm, limit):
    stock, model = pair()
    for own in (stock, model):
        loss(own, 0).backward()
    expected = nn.utils.clip_grad_norm_(stock.parameters(), limit, norm)
    torch.testing.assert_close(ours.clip_grad_norm_(model.parameters(), limit, norm), expected)
    assert_same_gradients(model, stock)


TABLE_SHAPES = {"users": (5, 4), "items": (9, 4), "tags": (6, 3)}
FEATURES = {"item": "items", "tags": "tags", "user": "users", "history": "items"}


def features(mode="sum"):
    weights = [torch.tensor([0.5, 2, 3]).requires_grad_()] * (mode == "sum")
    return {
        "user": T([4, 0]),
        "item": T([[8], [1]], dtype=torch.int32),
        "tags": (T([5, 5, 1]), T([0, 0])),
        "history": (T([8, 2, 2]), T([0, 1]), *weights),
    }


@pytest.mark.parametrize("mode", ["sum", "mean"])
@pytest.mark.parametrize("way", ["eager", "pickled", "compiled", "whole_graph"])
def test_named_features_are_looked_up_together(mode, way):
    torch.compiler.reset()
    module = WAYS[way](ours.EmbeddingBagCollection(TABLE_SHAPES, FEATURES, mode))
    tables = {name: module.table(name).detach().clone().requires_grad_() for name in TABLE_SHAPES}
    output, given, twin = module(own := features(mode)), features(mode), {}
    given["user"] = given["user"][:, None]
    for name, table in FEATURES.items():
        ids, offsets, weights = (
            (*given[name], None)[:3]
            if isinstance(given[name], tuple)
            else (given[name], None, None)
        )
        twin[name] = nn.functional.embedding_bag(
            ids, tables[table], offsets, mode=mode, per_sample_weights=weights
        )
        torch.testing.assert_close(output[:, module.columns[name]], twin[name])
    output.square().sum().backward()
    torch.cat([*twin.values()], 1).square().sum().backward()
    assert_summed(gradient := module.stacks["4"].weight.grad)
    torch.testing.assert_close(
        gradient.to_dense(), torch.cat([tables["items"].grad, tables["users"].grad])
    )
    torch.testing.assert_close(*([x.grad for x in side["history"][2:]] for side in (own, given)))


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"user": T([5, 0])}, "has 5 rows"),
        ({"user": T([1])}, "batch sizes differ"),
        ({"user": [1, 2]}, "user must be a tensor"),
        ({"user": T([1, 2]).numpy()}, "user must be a tensor"),
        ({"history": (T([1, 2]), T([1, 2]))}, "start at 0"),
        ({"history": (T([1, 2]), T([0, 3]))}, "offsets"),
        ({"history": (T([1, 2]), T([0, 1]), T([1.0]))}, "history has ids"),
    ],
)
def test_a_bad_feature_is_refused(change, words):
    with pytest.raises(RuntimeError, match=words):
        ours.EmbeddingBagCollection(TABLE_SHAPES, FEATURES)(features() | change)


def test_a_collection_loads_only_its_own_tables():
    saved = ours.EmbeddingBagCollection({"a": (2, 4), "b": (3, 4)})
    other = ours.EmbeddingBagCollection({"b": (3, 4), "a": (2, 4)})
    other.load_state_dict(saved.state_dict())
    assert torch.equal(other.table("b"), saved.table("b"))
    with pytest.raises(RuntimeError, match="other names or shapes"):
        ours.EmbeddingBagCollection({"a": (3, 4), "b": (2, 4)}).load_state_dict(saved.state_dict())
