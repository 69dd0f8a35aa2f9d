"""`fbgemm_gpu.nn.functional`, against each function's formula in FP64."""

import copy
import threading
from itertools import pairwise

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.testing import assert_close

import fbgemm_gpu.nn as tables
from fbgemm_gpu import optim
from fbgemm_gpu.nn.functional import gather_dot, jagged_attention, sampled_softmax_loss, top_k
from fbgemm_gpu.ops._segments import offsets_of
from fbgemm_gpu.split_embedding_configs import SparseType
from fbgemm_gpu.split_table_batched_embeddings_ops_common import EmbeddingLocation, PoolingMode
from fbgemm_gpu.split_table_batched_embeddings_ops_training import (
    ComputeDevice,
    SplitTableBatchedEmbeddingBagsCodegen,
)
from fbgemm_gpu.tbe.inference import IntNBitTableBatchedEmbeddingBagsCodegen as Server
from tests.support import threads

ops = torch.ops.fbgemm
FORMATS = {
    "fp32": lambda x: (x, x),
    "fp16": lambda x: (x.half(), x.half()),
    "strided": lambda x: (torch.cat([x, x], 1)[:, x.shape[1] :], x),
    "int8": lambda x: (
        rows := ops.FloatToFused8BitRowwiseQuantized(x),
        ops.Fused8BitRowwiseQuantizedToFloat(rows),
    ),
    "int4": lambda x: (
        rows := ops.FloatToFusedNBitRowwiseQuantizedSBHalf(x, 4),
        ops.FusedNBitRowwiseQuantizedSBHalfToFloat(rows, 4),
    ),
}


def server(kind, *heights, dim=12, **options):
    specs = [("", height, dim, kind, EmbeddingLocation.HOST) for height in heights]
    module = Server(specs, pooling_mode=PoolingMode.NONE, output_dtype=SparseType.FP32, **options)
    module.fill_random_weights()
    return module


@given(
    st.sampled_from(sorted(FORMATS)),
    st.sampled_from([1, 3, 4, 33, 70]),
    st.sampled_from([1, 50, 9000]),
    st.sampled_from([2, 26, 64]),
    st.floats(0, 1),
)
def test_top_k_is_exact_and_breaks_ties_by_id(isa, format, count, height, dim, share):
    """Each row has copies, so every score ties."""
    k, originals = int(share**4 * height), torch.randint(height // 3 + 1, (height,))
    rows, values = FORMATS[format](torch.randn(height, dim)[originals])
    queries = torch.randn(count, dim)
    exact = queries.double() @ values.double().T
    exclude = nn.functional.pad(exact.topk(height // 9).indices[:, ::2], (1, 0), value=-1)
    exact.scatter_(1, exclude[:, 1:], -torch.inf)
    with threads(3):
        scores, ids = top_k(queries, rows, k, exclude=exclude)
    error = dim * 2**-23 * float(queries.norm(dim=1).max() * values.float().norm(dim=1).max())
    for expected in exact.topk(k).values, exact.gather(1, ids % height).where(ids >= 0, -torch.inf):
        assert_close(scores.double(), expected, rtol=0, atol=error)
    assert ((scores.diff() < 0) | (ids.diff() > 0) | (ids[:, 1:] < 0)).all()
    # No copy of a chosen row has a lower id, unless it was chosen too or left out.
    is_left = exact.isfinite()
    is_left[torch.arange(count)[:, None].expand_as(ids)[ids >= 0], ids[ids >= 0]] = False
    numbers = torch.arange(height).where(is_left, height)
    lowest = torch.full_like(numbers, height).scatter_reduce(
        1, originals.expand(count, -1), numbers, "amin"
    )
    assert (lowest.gather(1, originals[ids]) > ids).all()


@pytest.mark.parametrize("count", [1, 5])
def test_top_k_ranks_nan_first_and_tells_the_worst_rows_from_none(ops, count):
    rows = torch.tensor([-torch.inf, 0.0, torch.nan, -0.0, torch.inf, 7, -torch.nan] * 9)[:, None]
    offsets, exclude = torch.arange(count + 1) * 57, torch.arange(6, 63).repeat(count)
    scores, ids = ops._top_k(torch.ones(count, 1), rows, None, 7, exclude, offsets)
    assert ids.tolist() == [[2, 4, 5, 1, 3, 0, -1]] * count
    assert_close(scores[0], rows[[2, 4, 5, 1, 3, 0, 0], 0], equal_nan=True)
    assert ops._top_k(torch.ones(count, 1), rows, None, 3, None, None)[1][0].tolist() == [2, 6, 9]


@pytest.mark.parametrize("kind", [SparseType.FP16, SparseType.INT8, SparseType.INT4])
def test_a_serving_table_is_read_where_it_lies(kind):
    module, queries = server(kind, 30, 200), torch.randn(2, 3, 12)
    scores = queries @ module(torch.arange(200), torch.tensor([0, 0, 200])).T
    assert_close(top_k(queries, module, 5, table=1), tuple(scores.topk(5)))
    ids = torch.randint(200, (3, 9))
    assert_close(gather_dot(queries[0], module, ids, table=1), scores[0].gather(1, ids))


def test_a_search_sees_all_of_an_update_or_none():
    module, done = server(SparseType.FP32, 20_000, dim=8), threading.Event()

    def write(value):
        rows = torch.full((20_000, 8), value).view(torch.uint8)
        module.embedding_inplace_update([0], [torch.arange(20_000)], [rows])

    def keep_writing():
        while not done.is_set():
            write(1.0), write(2.0)

    write(1.0)
    writer = threading.Thread(target=keep_writing)
    writer.start()
    try:
        for _ in range(60):
            scores, ids = top_k(torch.tensor([[1.0], [-1.0]]).expand(2, 8), module, 2)
            assert scores[0, 0] == -scores[1, 0]
            assert ids.tolist() == [[0, 1]] * 2
    finally:
        done.set()
        writer.join()


@given(st.lists(st.tuples(st.booleans(), st.lists(st.integers(-40, 40), unique=True)), max_size=4))
def test_a_growing_table_is_searched_by_raw_id(changes):
    """Rows of a few whole numbers tie, and lie in no order of their ids."""
    module, model = tables.DynamicEmbedding(4), {}
    stream, served = tables.DeltaStream(module, "fp16"), tables.QuantizedDynamicEmbedding(4, "fp16")
    served.apply_delta(stream.export())
    for deletes, keys in changes:
        ids, rows = torch.tensor(keys).long() << 50, torch.randint(-1, 2, (len(keys), 4)).float()
        module.delete(ids) if deletes else module.set_rows(ids, rows)
        model |= zip(ids.tolist(), rows, strict=True)
        model = {id: row for id, row in model.items() if not (deletes and id in ids)}
        served.apply_delta(stream.export(served.mark))
        queries, exclude = torch.randint(-1, 2, (5, 4)).float(), ids[:3].expand(5, -1)
        left = [(id, row) for id, row in model.items() if id not in exclude]
        best = [sorted((-float(q @ row), id) for id, row in left) for q in queries]
        best = [[(-x, id) for x, id in own + [(torch.inf, -1)] * 4][:4] for own in best]
        for table in module, served:
            scores, found = (x.tolist() for x in top_k(queries, table, 4, exclude=exclude))
            assert [[*zip(*pair, strict=True)] for pair in zip(scores, found, strict=True)] == best


def test_a_search_sees_all_of_a_delta_or_none():
    module, ids = tables.DynamicEmbedding(8), torch.arange(5000) * 7919
    stream, deltas = tables.DeltaStream(module, "fp32"), []
    for value in range(1, 13):
        mark = stream.mark
        module.set_rows(ids[: 400 * value], torch.full((400 * value, 8), float(value)))
        deltas.append(stream.export(mark))
    served = tables.QuantizedDynamicEmbedding(8, "fp32")
    served.apply_delta(deltas[0])
    writer = threading.Thread(target=lambda: [served.apply_delta(x) for x in deltas[1:]])
    writer.start()
    while True:
        is_last = not writer.is_alive()
        scores, found = top_k(torch.ones(8) / 8, served, 5000)
        assert scores[found >= 0].tolist() == [scores[0]] * 400 * int(scores[0])
        if is_last:
            break
    assert scores[0] == 12


@pytest.mark.parametrize("negatives", [(6, 11), (11,)])
@pytest.mark.parametrize("kind", ["step", "backward", "collection", "dynamic"])
def test_our_tables_train_as_a_dense_one_does(kind, negatives):
    plain = nn.Embedding(40, 8)
    module, options = tables.Embedding.from_pretrained(plain.weight.clone(), freeze=False), {}
    weight = module.weight
    if kind == "collection":
        module = tables.EmbeddingBagCollection({"ads": (5, 8), "items": (40, 8), "z": (3, 8)})
        weight, options = module.table("items").detach().copy_(plain.weight), {"table": "items"}
    elif kind == "dynamic":
        module = tables.DynamicEmbedding(8, "adagrad", 0.1, eps=0.5)
        module.set_rows(torch.arange(40), plain.weight.detach())
    optimizers = (
        torch.optim.Adagrad(plain.parameters(), 0.1, eps=0.5),
        optim.Adagrad(module.parameters(), 0.1, eps=0.5, in_backward=kind == "backward"),
    )
    for _ in range(3):
        queries, ids = torch.randn(6, 8), (torch.randint(40, (6,)), torch.randint(40, negatives))
        for table, named, optimizer in zip((plain, module), ({}, options), optimizers, strict=True):
            optimizer.zero_grad()
            sampled_softmax_loss(queries, table, *ids, normalize=True, **named).backward()
            optimizer.step()
    assert_close(module.get_rows(torch.arange(40)) if kind == "dynamic" else weight, plain.weight)
    assert_close(top_k(queries, module, 3, **options), top_k(queries, plain, 3))


def fused(pooling):
    specs = [(rows, 8, EmbeddingLocation.HOST, ComputeDevice.CPU) for rows in (5, 40)]
    module = SplitTableBatchedEmbeddingBagsCodegen(specs, pooling_mode=pooling, learning_rate=1)
    return module, 1, module.split_embedding_weights()[1].normal_()


@pytest.mark.parametrize(
    "make",
    [
        lambda: fused(PoolingMode.MEAN),
        lambda: fused(PoolingMode.NONE),
        lambda: (module := nn.Embedding(40, 8, sparse=True), None, module.weight),
        lambda: (module := nn.EmbeddingBag(40, 8), None, module.weight),
        lambda: (module := nn.Embedding(40, 8), None, module.weight),
        lambda: (module := tables.Embedding(40, 8), None, module.weight),
    ],
)
def test_a_module_is_trained_as_by_its_own_lookup(make):
    module, table, weight = make()
    before = weight.detach().clone().requires_grad_()
    queries, ids = torch.randn(6, 8, requires_grad=True), torch.randint(40, (6, 11))
    assert_close(top_k(queries, module, 3, table=table), tuple((queries @ before.T).topk(3)))
    expected = (before[ids] * queries[:, None]).sum(2)
    to_queries, to_weight = torch.autograd.grad(expected.sin().sum(), (queries, before))
    actual = gather_dot(queries, module, ids, table=table)
    actual.sin().sum().backward()
    change = before - weight if weight.grad is None else weight.grad.to_dense()
    assert_close((actual, queries.grad, change), (expected, to_queries, to_weight))
    assert getattr(module, "sparse", False) == (weight.grad is not None and weight.grad.is_sparse)


@pytest.mark.parametrize("kind", [nn.Embedding, tables.Embedding])
def test_gradients_are_scaled_by_frequency_as_by_the_lookup(kind):
    module, queries, ids = (
        kind(9, 8, scale_grad_by_freq=True),
        torch.randn(6, 8),
        torch.randint(9, (6, 5)),
    )
    results = gather_dot(queries, module, ids), (module(ids) * queries[:, None]).sum(2)
    assert_close(*((y, torch.autograd.grad(y.sin().sum(), module.weight)) for y in results))


@pytest.mark.parametrize("dim", [5, 36])
def test_threads_share_the_gradient_of_the_rows(isa, dim):
    queries, factors = (torch.randint(-3, 4, (300, size)).float() for size in (dim, 70))
    ids = (torch.rand(300, 70) ** 4 * 500).long()
    terms = (factors[..., None] * queries[:, None]).flatten(0, 1)
    with threads(3):
        sums = torch.ops.fbgemm._gather_dot_to_rows(factors, queries, ids, 500, torch.float32)
    assert sums.equal(torch.zeros(500, dim).index_add_(0, ids.flatten(), terms))


@given(
    st.booleans(), st.booleans(), st.booleans(), st.sampled_from([6, 40, 500]), st.integers(0, 2)
)
def test_sampled_softmax_loss_is_its_formula(shares, normalize, masks, height, log_q_dims):
    inputs = [torch.randn(n, 5).requires_grad_() for n in (9, height)]
    inputs.append(torch.tensor(0.7, requires_grad=True))
    targets, negatives = torch.randint(6, (9,)), torch.randint(height, (4,) if shares else (9, 4))
    ids, by_id = torch.cat([targets[:, None], negatives.expand(9, 4)], 1), torch.randn(height)
    queries, weight, temperature = (x.double() for x in inputs)
    rows = nn.functional.normalize(weight) if normalize else weight
    logits = (rows[ids] * queries[:, None]).sum(2) / temperature - by_id[ids] * (log_q_dims > 0)
    counts = (ids != targets[:, None]) | (torch.arange(5) == 0) | (not masks)
    expected = (logits.exp() * counts).sum(1).log() - logits[:, 0]
    options = {"normalize": normalize, "remove_accidental_hits": masks, "reduction": "none"}
    options |= {"temperature": inputs[2], "log_q": [None, by_id, by_id[ids]][log_q_dims]}
    actual = sampled_softmax_loss(*inputs[:2], targets, negatives, **options)
    assert_close(actual, expected.float())
    assert_close(*(torch.autograd.grad(loss.mean(), inputs) for loss in (actual, expected)))


def test_a_quantized_table_gives_the_loss_of_its_values():
    rows, values = FORMATS["int8"](torch.randn(20, 6))
    queries, targets = torch.randn(4, 6), torch.randint(20, (4,))
    for negatives in torch.randint(20, (4, 9)), torch.randint(20, (9,)):
        losses = (
            sampled_softmax_loss(queries, x, targets, negatives, normalize=True)
            for x in (rows, values)
        )
        assert_close(*losses)


@given(st.lists(st.sampled_from([0, 1, 7, 32, 65, 290]), max_size=3), st.booleans(), st.booleans())
def test_attention_is_that_of_each_sequence_alone(isa, lengths, causal, is_hstu):
    offsets, total = offsets_of(torch.tensor(lengths, dtype=torch.int64)), sum(lengths)
    inputs = [torch.randn(shape, requires_grad=True) for shape in ((total, 3, 2, 10), 41, (2, 60))]
    times = (2 ** (torch.rand(total + 1, dtype=torch.float64) * 40)).long().sort().values
    qkv, by_position, by_time = (x.double() for x in inputs)
    expected = [qkv[:0, 0] * (by_position.sum() + by_time.sum())]
    for start, end in pairwise(offsets.tolist()):
        q, k, v = qkv[start:end].permute(1, 2, 0, 3)
        if is_hstu:
            i = torch.arange(start, end)
            apart = (times[i + 1, None] - times[i]).abs().clamp(min=1).double()
            scores = q @ k.mT + by_position[(i - i[:, None]).clamp(-20, 20) + 20]
            scores += by_time[:, (apart.log() / 0.301).long().clamp(max=59)]
            weights = nn.functional.silu(scores) / 290
            result = (weights.tril() if causal else weights) @ v
        else:
            result = nn.functional.scaled_dot_product_attention(q, k, v, is_causal=causal)
        expected.append(result.transpose(0, 1))
    options = {"activation": "silu", "scale": 1, "weight_scale": 1 / 290} | {
        "position_bias": inputs[1],
        "time_bias": inputs[2],
        "timestamps": times[:-1],
        "query_timestamps": times[1:],
    }
    actual = jagged_attention(*inputs[0].unbind(1), offsets, causal, **(options if is_hstu else {}))
    results, grad = (actual, torch.cat(expected).float()), torch.randn_like(actual)
    assert_close(*results)
    assert_close(*(torch.autograd.grad(y, inputs, grad, materialize_grads=True) for y in results))


def test_a_compiled_model_gives_the_same_loss_and_gradients():
    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.items, self.bias = nn.Embedding(30, 8), nn.Parameter(torch.randn(9))

        def forward(self, ids, offsets, negatives):
            x = self.items(ids).view(-1, 2, 4)
            x = jagged_attention(x, x, x, offsets, True, time_bias=self.bias, timestamps=ids)
            loss = sampled_softmax_loss(x.flatten(1), self.items.weight, ids, negatives)
            return loss, top_k(x.flatten(1).detach(), self.items, 2, exclude=negatives)[1]

    models = [model := Model(), copy.deepcopy(model)]
    batch = torch.randint(30, (12,)), torch.tensor([0, 5, 12]), torch.randint(30, (12, 3))
    results = model(*batch), torch.compile(models[1], fullgraph=True, backend="aot_eager")(*batch)
    assert_close(*results)
    assert_close(
        *(
            torch.autograd.grad(y[0], [*m.parameters()])
            for y, m in zip(results, models, strict=True)
        )
    )


def test_a_loss_compiles_for_any_sizes_and_a_table_larger_than_its_batch():
    def loss(queries, weight, ids, temperature):
        options = {"normalize": True, "temperature": temperature}
        return sampled_softmax_loss(queries, weight, ids[:, 0], ids[:, 1:], **options)

    inputs = torch.randn(5, 7, requires_grad=True), torch.randn(90, 7, requires_grad=True)
    compiled = torch.compile(loss, fullgraph=True, dynamic=True, backend="aot_eager")
    ids = torch.randint(90, (5, 4))
    results = (function(*inputs, ids, 0.5) for function in (compiled, loss))
    assert_close(*((y, torch.autograd.grad(y, inputs)) for y in results))


def collection():
    return tables.EmbeddingBagCollection({"a": (3, 12), "b": (4, 12)})


def attend(**options):
    return jagged_attention(*torch.ones(3, 4, 2, 5), torch.tensor([0, 4]), **options)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda q: top_k(q, torch.ones(3, 12), 4), r"k is 4, outside \[0, 3\]"),
        (lambda q: top_k(q, torch.ones(3, 5), 1), "width of the rows is 5"),
        (lambda q: top_k(q, torch.ones(3, 12).byte(), 1), "no quantized rows of 12 values"),
        (lambda q: top_k(q, q, 1, exclude=torch.arange(3)), "a row for each of the queries"),
        (lambda q: top_k(q, server(SparseType.INT8, 3, 4), 1), "2 tables: say which"),
        (lambda q: top_k(q, server(SparseType.INT8, 3), 1, table=1), "table is 1, outside"),
        (
            lambda q: top_k(q, server(SparseType.INT4, 3).split_embedding_weights(False)[0][0], 1),
            "pass the module",
        ),
        (
            lambda q: top_k(
                q, server(SparseType.INT8, 3, index_remapping=[torch.tensor([2, -1, 0, 1])]), 1
            ),
            "pruned",
        ),
        (lambda q: top_k(q.requires_grad_(), q, 1)[0].sum().backward(), "no derivative"),
        (lambda q: gather_dot(q, q, torch.tensor([[0], [2]])), r"ids\[1\] is 2, outside \[0, 2\)"),
        (lambda q: sampled_softmax_loss(q, q, q[0].long(), q.long()), "targets must be"),
        (
            lambda q: sampled_softmax_loss(q, q, q[:, 0].long(), q.long(), temperature=0),
            "temperature",
        ),
        (lambda q: sampled_softmax_loss(q, q, q[:, 0].long(), q.long(), log_q=q), "targets first"),
        (lambda q: attend(position_bias=q[None]), "1-D or 2-D"),
        (lambda q: top_k(q, collection(), 1), r"must be one of \['a', 'b'\]"),
        (
            lambda q: gather_dot(q, collection(), q.long() * 3, table="a"),
            r"\[3\], outside \[0, 3\)",
        ),
        (lambda q: attend(activation="relu"), "softmax or silu"),
        (lambda q: attend(position_bias=q[0]), "odd number of entries, not 12"),
        (lambda q: attend(time_bias=q[0]), "time_bias needs .*timestamps"),
        (lambda q: attend(timestamps=torch.arange(4)), "need a time_bias"),
    ],
)
def test_bad_input_is_named(call, message):
    with pytest.raises(RuntimeError, match=message):
        call(torch.ones(2, 12))
