"""Deltas bring a served table to the bits that converting the trained one would give."""

import copy
import io
import struct
import zlib
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from fbgemm_gpu import nn, optim
from fbgemm_gpu._storage.delta import Delta
from fbgemm_gpu.nn import (
    DeltaStream,
    DynamicEmbedding,
    DynamicEmbeddingBag,
    QuantizedDynamicEmbedding,
)
from fbgemm_gpu.split_embedding_configs import SparseType
from fbgemm_gpu.split_embedding_inference_converter import SplitEmbInferenceConverter
from fbgemm_gpu.tbe.ssd import EvictionPolicy, KVZCHParams
from tests.storage.support import assert_equal, in_memory, stored, train
from tests.storage.test_dynamic import IDS, step
from tests.tbe.support import request, trainer

SHAPES, FIXTURE = [(90, 16), (40, 32)], Path(__file__).parent / "stored"


def converted(module, format="INT8", ratio=None):
    return SplitEmbInferenceConverter(SparseType[format], ratio).convert_model(module)


def rows_of(served):
    return [rows for rows, _ in served.split_embedding_weights(False)]


def changes_in(data):
    return [(table.ids.tolist(), table.removed.tolist()) for table in Delta.from_bytes(data).tables]


@pytest.mark.parametrize("format", ["FP32", "FP16", "BF16", "INT8", "INT4", "INT2"])
def test_fixed_tables(format):
    module = trainer(SHAPES, [0, 1, 0])
    stream, served = (
        DeltaStream(module, format.lower()),
        converted(trainer(SHAPES, [0, 1, 0]), format),
    )
    for number in range(5):
        served.apply_delta(data := stream.export())
        assert_equal(rows_of(served), rows_of(converted(module, format)))
        assert (len(changes_in(data)[0][0]) == 90) == (number in (0, 3))
        batch = request(module, 2)
        batch(module).sum().backward()
        if number == 2:
            module.split_embedding_weights()[1][3] = 1
    stream.export()
    with pytest.raises(RuntimeError, match="from mark 6 to 7, but the table is at 5"):
        served.apply_delta(stream.export())
    served.apply_delta(stream.export(5))
    served.fill_random_weights()
    with pytest.raises(RuntimeError, match="needs a whole one first"):
        served.apply_delta(stream.export())


@pytest.mark.parametrize(
    ("make", "names_rows"),
    [
        (optim.AdamW, True),
        (partial(optim.RMSprop, momentum=0.5), True),
        (partial(optim.RowwiseAdagrad, in_backward=True), True),
        (torch.optim.SparseAdam, True),
        (torch.optim.Adagrad, True),
        (torch.optim.SGD, True),
        (partial(torch.optim.SGD, momentum=0.5), False),
    ],
)
@pytest.mark.parametrize("kind", [nn.Embedding, nn.EmbeddingBag, torch.nn.Embedding])
def test_tables_that_are_parameters(kind, make, names_rows):
    is_ours = kind is not torch.nn.Embedding
    table, served = kind(50, 8, sparse=True, max_norm=2 if is_ours else None), served_in_fp32()
    optimizer, stream = make(table.parameters(), 0.5), DeltaStream(table, "fp32")
    served.apply_delta(stream.export())
    for number in range(4):
        ids = torch.randint(50, (2, 3))
        optimizer.zero_grad()
        table(ids).square().sum().backward()
        optimizer.step()
        if number == 2:
            table.load_state_dict({"weight": torch.randn(50, 8)})
        served.apply_delta(data := stream.export())
        assert_equal(served(torch.arange(50)), table.weight.detach())
        changed = ids.unique() if names_rows and number != 2 else torch.arange(50)
        assert changes_in(data) == [(changed.tolist(), [])]


def served_in_fp32():
    return QuantizedDynamicEmbedding(8, "fp32")


def test_an_optimizer_that_writes_through_data_changes_all_rows():
    class Decaying(torch.optim.Optimizer):
        def step(self):
            table.weight.data.mul_(0.5)

    table, served = nn.Embedding(9, 8), served_in_fp32()
    stream = DeltaStream(table, "fp32")
    for _ in range(2):
        table(torch.tensor([3])).sum().backward()
        Decaying(table.parameters(), {}).step()
        served.apply_delta(stream.export())
        assert_equal(served(torch.arange(9)), table.weight.detach())


@pytest.mark.parametrize("in_backward", [False, True])
def test_collection(in_backward):
    shapes = {"c": (7, 16), "a": (9, 16), "b": (8, 32)}
    tables = nn.EmbeddingBagCollection(shapes)
    optimizer = optim.SGD(tables.parameters(), 1.0, in_backward=in_backward)
    stream, served = (
        DeltaStream(tables, "fp32"),
        converted(trainer([(9, 16), (8, 32), (7, 16)]), "FP32"),
    )
    served.apply_delta(stream.export())
    tables({name: torch.tensor([row]) for row, name in enumerate("abc", 1)}).sum().backward()
    optimizer.step()
    served.apply_delta(data := stream.export())
    assert changes_in(data) == [([1], []), ([2], []), ([3], [])]
    assert_equal(rows_of(served), [tables.table(name).detach().view(torch.uint8) for name in "abc"])


def test_compiled_fixed_tables():
    module = trainer(SHAPES)
    compiled, stream = (
        torch.compile(module, backend="aot_eager", fullgraph=True),
        DeltaStream(module),
    )
    for row in 5, 6:
        compiled(torch.tensor([row]), torch.tensor([0, 1, 1])).sum().backward()
        data = stream.export()
    assert changes_in(data) == [([6], []), ([], [])]


@pytest.mark.parametrize("is_on_disk", [False, True])
def test_key_value_tables(tmp_path, is_on_disk):
    policy = EvictionPolicy(3, 1, counter_thresholds=[2, 0], counter_decay_rates=[1, 0.5])
    params = KVZCHParams([(2, 5), (0, 4)], [30, 10], eviction_policy=policy)
    module = stored(SHAPES, tmp_path if is_on_disk else None, kv_zch_params=params)
    stream, served = DeltaStream(module), converted(module)
    for _ in range(3):
        train(module, [request(module, 6) for _ in range(2)])
        served.apply_delta(stream.export())
        before = module.split_embedding_weights()[1][0]
        module.trigger_evict_in_all_tbes()
        served.apply_delta(data := stream.export())
        gone = before[~torch.isin(before, module.split_embedding_weights()[1][0])].tolist()
        assert gone and changes_in(data) == [([], gone), ([], [])]
        assert_equal(rows_of(served), rows_of(converted(module)))


def test_a_change_may_be_larger_than_the_cache(tmp_path):
    module, ids = stored([(10**6, 4)], tmp_path), torch.arange(80_000)
    module.ssd_db.set(ids + len(ids), torch.ones(len(ids), 4), torch.tensor([len(ids)]))
    (stream := DeltaStream(module)).export()
    for part in ids.split(5000):
        module(part, torch.tensor([0, len(part)])).sum().backward()
    assert changes_in(stream.export()) == [(ids.tolist(), [])]


@pytest.mark.parametrize("format", ["INT8", "INT4", "FP8", "BF16"])
def test_converter_takes_stored_tables(format):
    module = stored(SHAPES, None, [0, 1, 0])
    train(module, [batch := request(module, 9)])
    served = converted(torch.nn.Sequential(module), format)[0]
    assert_equal(batch(served), batch(converted(in_memory(module), format)))
    kept = converted(module, format, 0.5).state_dict()["kv_ids"]
    assert len(served.state_dict()["kv_ids"]) // 2 <= len(kept) < len(served.state_dict()["kv_ids"])


@pytest.mark.parametrize(("format", "levels"), [("int8", 255), ("int4", 15), ("int2", 3)])
def test_quantized_copy_in_every_form(format, levels):
    table, ids = DynamicEmbeddingBag(7, mode="sum", init_scale=1), IDS.view(-1, 1)
    expected = table(ids).detach()
    served = converted(table, format.upper())
    # Half a step between codes, and the FP16 rounding of the scale and the bias.
    assert (served(ids) - expected).abs().max() <= 1 / levels + 3 * 2**-11
    torch.jit.save(torch.jit.script(served), file := io.BytesIO())
    fresh = DynamicEmbeddingBag(7, mode="sum").quantized(format)
    fresh.load_state_dict(served.state_dict())
    exported = torch.export.export(served, (ids,)).module()
    for other in (
        torch.jit.load(io.BytesIO(file.getvalue())),
        copy.deepcopy(served),
        fresh,
        exported,
    ):
        assert_equal(other(ids - 1), served(ids - 1))


def test_a_delta_holds_only_the_change_and_comes_in_order():
    table, served = DynamicEmbedding(64), QuantizedDynamicEmbedding(64)
    table(torch.arange(1000))
    stream = DeltaStream(table)
    deltas = [stream.export()]
    for id in 3, -4:
        step(table, id)
        table.delete(torch.tensor([id + 9]))
        deltas.append(stream.export())
    assert changes_in(deltas[2]) == [([-4], [5])] and len(deltas[2]) < 200
    for number, problem in (1, "has had none"), (0, ""), (2, "is at 1"), (1, ""), (0, "is at 2"):
        if problem:
            with pytest.raises(RuntimeError, match=f"out of order.*{problem}"):
                served.apply_delta(deltas[number])
        else:
            served.apply_delta(deltas[number])
    other = DeltaStream(table)
    with pytest.raises(RuntimeError, match="follows another trainer"):
        served.apply_delta([other.export() for _ in range(3)][-1])
    with pytest.raises(RuntimeError, match=r"64 FP16 values in 128 bytes, .* 64 INT8 values in 68"):
        served.apply_delta(DeltaStream(table, "fp16").export())
    assert Delta.from_bytes(stream.export(0)).since == Delta.from_bytes(stream.export(1)).since == 0
    assert served.mark == 2


def test_lookups_see_one_version_while_the_table_grows():
    table, served = (
        DynamicEmbedding(16, "sgd", 1, init_scale=0),
        QuantizedDynamicEmbedding(16, "fp32"),
    )
    stream, ids = DeltaStream(table, "fp32"), torch.arange(3000)

    def update():
        for number in range(1, 40):
            table(torch.cat([ids, ids + 3000 * number])).sum().backward()
            served.apply_delta(stream.export())

    with ThreadPoolExecutor(1) as pool:
        updating = pool.submit(update)
        while not updating.done():
            assert len(served(ids).unique()) == 1
        updating.result()
    assert served(ids)[0, 0] == -39


def test_first_format_still_opens():
    served, expected = QuantizedDynamicEmbedding(3, "int4"), torch.load(FIXTURE / "growing-2.pt")
    served.apply_delta((FIXTURE / "delta-1.bin").read_bytes())
    table = DynamicEmbedding(3, admit_after=2, sketch_bytes=64)
    table.load_state_dict(expected["state"])
    assert expected["served"].any()
    assert_equal([served(IDS), table.quantized("int4")(IDS)], [expected["served"]] * 2)


@given(st.integers(0, 20), st.integers(-(2**63), 2**63 - 1) | st.integers(-1, 9), st.booleans())
def test_any_bytes_are_applied_or_refused(word, value, has_checksum):
    data = bytearray((FIXTURE / "delta-1.bin").read_bytes())
    struct.pack_into("<q", data, 8 * word, value)
    data = (
        data[:-4] + struct.pack("<I", zlib.crc32(data[:-4])) if has_checksum else data[: 9 * word]
    )
    served = QuantizedDynamicEmbedding(3, "int4")
    try:
        served.apply_delta(data)
    except RuntimeError as error:
        assert "delta" in str(error) or "format" in str(error)
        assert served.num_embeddings == served.mark == 0
    else:
        assert has_checksum and served.mark > 0
