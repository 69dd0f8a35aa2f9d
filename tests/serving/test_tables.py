"""This library's table modules, and the deltas that keep a served model's tables up to date."""

import threading
import warnings

import pytest
import torch
from torch import nn

import fbgemm_cpu
from fbgemm_gpu import deploy
from fbgemm_gpu import split_table_batched_embeddings_ops_training as training
from fbgemm_gpu.nn import (
    DeltaStream,
    DynamicEmbedding,
    DynamicEmbeddingBag,
    Embedding,
    EmbeddingBagCollection,
    QuantizedDynamicEmbedding,
    QuantizedDynamicEmbeddingBag,
)
from fbgemm_gpu.optim import SGD
from fbgemm_gpu.split_embedding_configs import SparseType
from fbgemm_gpu.split_embedding_inference_converter import SplitEmbInferenceConverter
from fbgemm_gpu.split_table_batched_embeddings_ops_common import BoundsCheckMode, PoolingMode
from tests.serving.models import DIM, ROWS, Batched, bags
from tests.serving.support import Function, assert_same, error, exact, left_in_pytorch


def fused(**options):
    specs = [(ROWS, DIM, training.EmbeddingLocation.HOST, training.ComputeDevice.CPU)] * 2
    tables = training.SplitTableBatchedEmbeddingBagsCodegen(specs, [0, 1, 0], **options)
    tables.init_embedding_weights_uniform(-1, 1)
    return Batched(tables)


def dense():
    return Batched(training.DenseTableBatchedEmbeddingBagsCodegen([(ROWS, DIM)] * 3))


def quantized():
    model = fbgemm_cpu.convert(fused())
    return SplitEmbInferenceConverter(SparseType.INT4, pruning_ratio=None).convert_model(model)


def means():
    return fused(weights_precision=SparseType.FP16, pooling_mode=PoolingMode.MEAN)


@pytest.mark.parametrize("make", [fused, dense, means])
def test_training_modules(make):
    model = make()
    served = exact(model, model.request(1))
    assert left_in_pytorch(served) == []
    assert_same(served, model, model.request(33))


def test_a_quantized_model_keeps_its_bytes_and_skips_pruned_rows():
    model = quantized()
    served = deploy.optimize(model, model.request(4))
    assert [step.precision for step in served.steps if step.size] == ["int4", "int8", "int8"]
    request = model.request(33)
    request[1][::3] = -1
    # The module rounds its output to FP16, which can move an input of the next layer by one code.
    assert error(served, model, request) < 0.02


@pytest.mark.parametrize("mode", ["FATAL", "WARNING", "IGNORE"])
def test_an_id_out_of_range_gets_what_the_module_gave(mode):
    model = fused(bounds_check_mode=BoundsCheckMode[mode])
    served, request = exact(model, model.request(4)), model.request(9)
    request[1][2] = ROWS
    if mode == "FATAL":
        with pytest.raises(RuntimeError, match="is 50, out of range for tables"):
            served(*request)
        return
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        assert_same(served, model, request)
    assert sum("out of range for" in str(own.message) for own in caught) == (mode == "WARNING")


def test_lengths_must_cover_the_ids():
    model = dense()
    served, (features, ids, lengths) = exact(model, model.request(4)), model.request(9)
    for spoilt in lengths + 1, lengths * 0, lengths - 9:
        with pytest.raises(RuntimeError, match="lengths"):
            served(features, ids, spoilt)


class Growing(nn.Module):
    def __init__(self):
        super().__init__()
        self.users, self.tags = DynamicEmbedding(DIM, lr=1.0), DynamicEmbeddingBag(DIM, lr=1.0)
        self.top = nn.Linear(2 * DIM, 1)

    def forward(self, users, tags, starts):
        return self.top(torch.cat([self.users(users), self.tags(tags, starts)], 1))

    def request(self, items, known=30):
        tags, offsets = bags(items, known)
        return torch.randint(-known, known, (items,)) << 40, -tags, offsets[:-1]


def train(model, request):
    model.train()
    model(*request).sum().backward()
    return model.eval()


def test_growing_tables_are_served_and_follow_their_deltas(tmp_path):
    model = Growing()
    train(model, model.request(20))
    exact(model, model.request(4)).save(tmp_path / "first.fbg")
    served, rows = deploy.load(tmp_path / "first.fbg"), model.users.num_embeddings
    assert_same(served, model, model.request(50, known=99))
    assert model.users.num_embeddings == rows
    streams = {name: DeltaStream(getattr(model, name), "fp32") for name in ("users", "tags")}
    for known in 40, 3000, 50:
        train(model, model.request(known, known))
        model.users.delete(model.users.ids()[::4])
        for name, stream in streams.items():
            served.apply_delta(name, stream.export())
        assert_same(served, model, model.request(200, known))
        # The file keeps the rows, and the place in each stream.
        served.save(tmp_path / "later.fbg")
        served = deploy.load(tmp_path / "later.fbg")


@pytest.mark.parametrize(
    ("served_as", "sent_as", "limit"),
    [("int8", "int8", 0.02), ("int8", "fp32", 0.02), ("fp16", "int8", 0.02), ("int4", "bf16", 0.3)],
)
def test_fixed_tables_take_deltas_of_any_format(served_as, sent_as, limit):
    model = fused(learning_rate=5.0)
    served = deploy.optimize(model, model.request(4), precision={"": "fp32", "tables": served_as})
    stream, request = DeltaStream(model.tables, sent_as), model.request(99)
    for _ in range(2):
        assert error(served, train(model, request), request) > limit
        served.apply_delta("tables", stream.export())
        assert error(served, model, request) < limit


def test_a_quantized_growing_table_keeps_its_bytes_and_takes_deltas():
    model, trained = Growing(), Growing()
    train(trained, trained.request(20))
    streams = {name: DeltaStream(getattr(trained, name)) for name in ("users", "tags")}
    model.users, model.tags = QuantizedDynamicEmbedding(DIM), QuantizedDynamicEmbeddingBag(DIM)
    for name, stream in streams.items():
        getattr(model, name).apply_delta(stream.export())
    served = deploy.optimize(model, model.request(4), precision={"top": "fp32"})
    train(trained, trained.request(50, 60))
    for name, stream in streams.items():
        delta = stream.export(0)
        getattr(model, name).apply_delta(delta)
        served.apply_delta(name, delta)
    assert_same(served, model, model.request(99, 70))


def test_a_wrong_delta_changes_nothing():
    model = fused(learning_rate=5.0)
    served, request = deploy.optimize(model, model.request(4)), model.request(9)
    stream, scores = DeltaStream(model.tables), served(*request)
    whole, later = stream.export(), train(model, request) and stream.export()
    for module, delta, message in [
        ("tables", later, "out of order"),
        ("tables", whole[:-1], "damaged"),
        ("top", whole, "no tables of a module named 'top'"),
        ("tables", DeltaStream(DynamicEmbedding(DIM)).export(), "another table"),
        ("tables", DeltaStream(DynamicEmbedding(8)).export(), "8 INT8 values"),
    ]:
        with pytest.raises(RuntimeError, match=message):
            served.apply_delta(module, delta)
    assert torch.equal(served(*request), scores)


def test_a_request_sees_all_of_a_delta_or_none():
    table = DynamicEmbedding(DIM, "sgd", lr=1.0)
    ids, stream = torch.arange(3000), DeltaStream(table, "fp32")
    first = table(ids).detach()
    served, stop = (
        exact(Function(lambda ids, table: table(ids), table=table), ids),
        threading.Event(),
    )
    spreads = []

    def serve():
        while not stop.is_set():
            steps = first - served(ids)
            spreads.append(float(steps.max() - steps.min()))

    (thread := threading.Thread(target=serve)).start()
    try:
        for _ in range(20):
            table(ids).sum().backward()
            served.apply_delta("parts.table", stream.export())
    finally:
        stop.set()
        thread.join()
    assert max(spreads) < 0.01
    torch.testing.assert_close(served(ids), first - 20)


def test_tables_that_are_parameters_take_deltas():
    def forward(ids, many, one):
        return torch.cat([many(dict.fromkeys("abc", ids)), one(ids).flatten(1)], 1)

    many = EmbeddingBagCollection({"c": (9, 16), "a": (9, 16), "b": (7, 8)})
    model, ids = Function(forward, many=many, one=Embedding(9, 4)), torch.randint(7, (4, 3))
    served, optimizer = exact(model, ids), SGD(model.parameters(), 0.1)
    streams = {name: DeltaStream(own, "fp32") for name, own in model.parts.items()}
    for _ in range(2):
        model(ids).square().sum().backward()
        optimizer.step()
        for name, stream in streams.items():
            served.apply_delta(f"parts.{name}", stream.export())
        torch.testing.assert_close(served(ids), model(ids))
