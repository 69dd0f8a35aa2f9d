"""Serving from a row map gives the bits of serving from plain tables with the same rows."""

import copy
import io
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from fbgemm_gpu.split_embedding_configs import SparseType
from fbgemm_gpu.tbe.cache.kv_embedding_ops_inference import BoundsCheckMode, KVEmbeddingInference
from tests.storage.support import assert_equal
from tests.tbe.support import HOST, MEAN, NONE, SUM, request, server

SHAPES, FEATURES = [(30, 8, "INT4"), (20, 8, "FP16"), (25, 8, "INT8")], [0, 1, 2, 0]
FIXTURE = Path(__file__).parent / "stored" / "format-1-key-value-inference.pt"


def key_value(shapes=SHAPES, table_of=FEATURES, **options):
    specs = [("", rows, dim, SparseType[kind], HOST) for rows, dim, kind in shapes]
    return KVEmbeddingInference(specs, table_of, output_dtype=SparseType.FP32, **options)


def stored_rows(module):
    return [rows for rows, _ in module.split_embedding_weights(False)]


@given(
    st.lists(st.tuples(st.integers(0, 3), st.lists(st.integers(0, 19), max_size=9)), max_size=8),
    st.sampled_from([SUM, MEAN, NONE]),
)
def test_any_updates_and_evictions(calls, pooling):
    module, plain = key_value(pooling_mode=pooling), server(SHAPES, FEATURES, pooling_mode=pooling)
    module.init_tbe_config([0, 100, 2**40])
    source, times = [rows.clone() for rows in stored_rows(plain)], torch.zeros(3, 30)
    plain.weights_host.zero_()
    shown = stored_rows(module)
    for now, (table, rows) in enumerate(calls, 1):
        if table == 3:
            module.embedding_trigger_evict(now - 2)
            module.embedding_wait_evict_completion()
            for own, written in zip(stored_rows(plain), times, strict=True):
                own[written[: len(own)] < now - 2] = 0
        else:
            new, rows = source[table][torch.randint(20, (len(rows),))], torch.tensor(rows).long()
            numbers = rows + module.table_sharding_offset[table]
            module.embedding_inplace_update_per_table(table, numbers, new, now)
            plain.embedding_inplace_update([table], [rows], [new])
            times[table, rows] = now
        batch = request(plain, 5, weighted=pooling == SUM)
        batch.indices[:1] = -1
        assert_equal((batch(module), shown), (batch(plain), stored_rows(plain)))


@pytest.mark.parametrize(("pooling", "output"), [(SUM, "INT8"), (NONE, "INT8"), (MEAN, "BF16")])
def test_other_outputs_and_flat_updates(pooling, output):
    shapes, options = [(30, 8, "INT8"), (20, 8, "INT8")], {"pooling_mode": pooling}
    specs = [("", rows, dim, SparseType[kind], HOST) for rows, dim, kind in shapes]
    module = KVEmbeddingInference(specs, output_dtype=SparseType[output], **options)
    plain = server(shapes, output_dtype=SparseType[output], **options)
    pairs = [(table, row) for row in range(30) for table in (1, 0) if row < shapes[table][0]]
    rows = torch.cat([stored_rows(plain)[table][row] for table, row in pairs])
    module.embedding_inplace_update_internal(*map(list, zip(*pairs, strict=True)), rows)
    batch = request(plain, 5)
    assert_equal(batch(module), batch(plain))


def test_what_is_written_to_whole_tables_is_served():
    plain, modules = server(SHAPES, FEATURES), [key_value() for _ in range(3)]
    for module in modules:
        module.fill_random_weights()
        module.embedding_inplace_update_per_table(
            1, torch.tensor([2]), stored_rows(plain)[1][:1], 5
        )
        module.embedding_trigger_evict(6)
        for table, rows in zip(stored_rows(module), stored_rows(plain), strict=True):
            table.copy_(rows)
    batch = request(plain, 20)
    for module in modules[0], copy.deepcopy(modules[1]), torch.jit.script(modules[2]):
        assert_equal(batch(module), batch(plain))


def reloaded(save, load, value):
    save(value, file := io.BytesIO())
    file.seek(0)
    return load(file)


def test_saved_in_every_way():
    plain = server(SHAPES, FEATURES)
    module, loaded = key_value(weight_lists=plain.split_embedding_weights()), key_value()
    assert_equal(module.split_embedding_weights(), plain.split_embedding_weights())
    loaded.load_state_dict(reloaded(torch.save, torch.load, module.state_dict()))
    pickled = reloaded(torch.save, lambda file: torch.load(file, weights_only=False), module)
    scripted = reloaded(torch.jit.save, torch.jit.load, torch.jit.script(module))
    batch = request(plain, 9)
    for other in module, loaded, copy.deepcopy(module), pickled, scripted:
        assert_equal(batch(other), batch(plain))
    scripted.embedding_trigger_evict(2**40)
    assert not batch(scripted).any()
    scripted.embedding_inplace_update(
        [0, 1, 2], [list(range(rows)) for rows, *_ in SHAPES], stored_rows(plain)
    )
    assert_equal(batch(scripted), batch(plain))


def test_first_format_still_opens():
    pickled, saved, batch, expected = torch.load(FIXTURE, weights_only=False)
    module = key_value()
    module.load_state_dict(saved)
    assert expected.any()
    assert_equal([pickled(*batch), module(*batch)], [expected] * 2)


def test_huge_table_made_on_meta_costs_only_what_is_written():
    module = key_value([(2**50, 4, "FP32")], None, device="meta")
    batch, row = (torch.tensor([2**50 - 1, 5]), torch.arange(3)), torch.randn(1, 4)
    assert module(*(part.to("meta") for part in batch)).shape == (2, 4)
    module.move_to_device_with_cache(torch.device("cpu"), 0.5)
    assert stored_rows(module)[0].shape == (2**50, 16)
    module.embedding_inplace_update_internal([0], [2**50 - 1], row.view(torch.uint8))
    assert_equal(module(*batch), torch.cat([row, 0 * row]))
    with pytest.raises(RuntimeError, match="write those that are used"):
        module.fill_random_weights()


@pytest.mark.parametrize("form", [lambda module: module, torch.jit.script])
def test_lookups_see_one_version_while_a_thread_updates(form):
    module, batch = (
        form(key_value([(900, 64, "FP32")], None)),
        (torch.arange(900), torch.arange(901)),
    )

    def update():
        for now in range(1, 150):
            rows = torch.cat([torch.randint(900, (30,)), torch.tensor([0, 899])])
            new = (rows[:, None] + 1000.0 * now).repeat(1, 64).view(torch.uint8)
            module.embedding_inplace_update_per_table(0, rows, new, now)
            if now % 10 == 0:
                module.embedding_trigger_evict(now - 3)

    with ThreadPoolExecutor(1) as pool:
        updating = pool.submit(update)
        while not updating.done():
            found = module(*batch)
            assert (found == found[:, :1]).all()
            assert found[0, 0] // 1000 == found[899, 0] // 1000
            assert ((found[:, 0] == 0) | (found[:, 0] % 1000 == batch[0])).all()
        updating.result()


def test_bad_input_changes_nothing():
    module = key_value(bounds_check_mode=BoundsCheckMode.NONE)
    module.fill_random_weights()
    before, good = copy.deepcopy(stored_rows(module)), torch.zeros(1, 8).byte()
    for table, row, new, message in [
        (3, 0, good, "the table is 3"),
        (1, 0, good.float(), r"must be uint8 of shape \[1, 16\]"),
        (1, 0, good, "have 8 bytes, but those of table 1 have 8 FP16 values in 16 bytes"),
        (2, 0, torch.zeros(1, 16).byte(), "16 bytes, as with an FP32 .* 8 INT8 values in 12 bytes"),
    ]:
        with pytest.raises(ValueError, match=message):
            module.embedding_inplace_update([0, table], [[1], [row]], [good, new])
    with pytest.raises(RuntimeError, match=r"offsets\[1\]"):
        module(torch.tensor([30]), torch.tensor([0, 2, 1, 1, 1]))
    saved = module.state_dict()
    for name in "kv_first_ids", "kv_ids", "kv_rows":
        with pytest.raises(RuntimeError, match=name):
            module.load_state_dict(saved | {name: saved[name].long() * 0})
    with pytest.raises(RuntimeError, match="index_remapping does not apply"):
        key_value(index_remapping=[torch.arange(30), None, None])
    assert [len(rows) for rows in before] == [30, 20, 25]
    assert_equal(stored_rows(module), before)
