"""Training through a cache and a store gives the bits of training in memory."""

import copy
import pickle
import threading
from dataclasses import replace
from unittest import mock

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from fbgemm_gpu.split_embedding_configs import EmbOptimType, SparseType
from fbgemm_gpu.tbe.config import BoundsCheckMode
from fbgemm_gpu.tbe.ssd import BackendType, SSDTableBatchedEmbeddingBags
from tests.storage.support import (
    assert_equal,
    backward,
    forward,
    in_memory,
    rows_and_states,
    stored,
    train,
)
from tests.tbe.configurations import CONFIGURATIONS
from tests.tbe.support import MEAN, NONE, SUM, request

OFFERED = [
    *("sgd", "sgd_clipped", "adagrad", "rowwise", "rowwise_l2", "rowwise_decouple_max_norm"),
    *("cowclip_l2", "cowclip_decouple", "adam", "partial_adam", "lamb", "partial_lamb", "lars"),
]
COUNTED = CONFIGURATIONS["counter_l2_increase"]
RULE = replace(COUNTED["counter_based_regularization"], max_counter_update_freq=0)
OPTIONS = {name: CONFIGURATIONS[name] for name in OFFERED} | {
    "counter": COUNTED | {"counter_based_regularization": RULE},
    "adam_own_steps": CONFIGURATIONS["adam_own_steps"],
    "bf16_state": CONFIGURATIONS["partial_adam"]
    | {"optimizer_state_dtypes": {"momentum1": SparseType.BF16}},
}
SHAPES = [(90, 8), (40, 4), (70, 8)]


@pytest.mark.parametrize("name", OPTIONS)
@settings(max_examples=5)
@given(
    st.integers(1, 4),
    st.integers(0, 3),
    st.sampled_from([SUM, MEAN, NONE]),
    st.sampled_from([SparseType.FP32, SparseType.FP16, SparseType.BF16]),
    st.integers(0, 999),
)
def test_equals_training_in_memory(tmp_path, name, sets, depth, pooling, precision, seed):
    torch.manual_seed(seed)
    options = {"pooling_mode": pooling, "weights_precision": precision, **OPTIONS[name]}
    shapes = [(rows, 8) for rows, _ in SHAPES] if pooling == NONE else SHAPES
    place = tmp_path if sets < 3 else None
    module = stored(shapes, place, [0, 1, 2, 0], sets, use_passed_in_path=False, **options)
    plain, is_pooled = in_memory(module, **options), pooling != NONE
    sizes = [[1, 5], [0, 3], [4, 4], [2, 0]] if is_pooled and seed % 2 else 1 + seed % 9
    batches = [request(plain, sizes, weighted=is_pooled and i % 2) for i in range(6)]
    assert_equal(train(module, batches, depth), train(plain, batches))
    assert_equal(rows_and_states(module), rows_and_states(plain))


@settings(max_examples=30)
@given(st.lists(st.integers(0, 6), max_size=25), st.integers(1, 3))
def test_any_order_of_calls_is_safe(tmp_path, calls, sets):
    options = {"optimizer": EmbOptimType.ADAM, "use_passed_in_path": False}
    module = stored(SHAPES, tmp_path if sets < 3 else None, sets=sets, **options)
    plain, waiting = in_memory(module), []
    for call in calls:
        batch = request(plain, 5)
        if call == 0:
            module.prefetch(batch.indices, batch.offsets)
        elif call in (1, 2):
            waiting.append((forward(module, batch), forward(plain, batch)))
            assert_equal(*waiting[-1])
        elif call in (3, 4) and waiting:
            for output in waiting.pop(3 - call):
                backward(output)
        else:
            (module.flush if call == 5 else module.clear_cache)()
    module.clear_cache()
    assert_equal(rows_and_states(module), rows_and_states(plain))


@pytest.mark.parametrize("sizes", [7, [[1, 5], [0, 3], [4, 4], [2, 0]]])
def test_tables_of_several_dimensions_share_the_lines(sizes):
    module = stored(SHAPES, None, [0, 1, 2, 0], 3, optimizer=EmbOptimType.ADAM)
    plain = in_memory(module)
    batches = [request(plain, sizes, weighted=i % 2) for i in range(4)]
    assert_equal(train(module, batches, 1), train(plain, batches))
    assert_equal(rows_and_states(module), rows_and_states(plain))


def test_an_update_does_not_wait_for_a_prefetch(tmp_path, monkeypatch):
    module, offsets, release = (
        stored([(999, 4)], tmp_path, sets=2),
        torch.tensor([0, 20]),
        threading.Event(),
    )
    plain, store = in_memory(module), module._rows.store
    read = store.read
    for first in range(0, 120, 20):
        output = module(ids := torch.arange(first, first + 20), offsets)
        if first == 100:  # by now each prefetch sends rows away
            monkeypatch.setattr(store, "read", lambda ids: release.wait(60) and read(ids))
        module.prefetch(ids + 20, offsets)
        backward(output)
        backward(plain(ids, offsets))
    assert not module._rows._reading._is_done
    release.set()
    assert_equal(rows_and_states(module), rows_and_states(plain))


def test_many_rows_are_read_by_several_threads(tmp_path, monkeypatch):
    module, ids = stored([(9000, 4)], tmp_path), torch.randperm(9000)[:3000]
    (table,) = module.split_embedding_weights(no_snapshot=False)[0]
    expected = table.full_tensor().index_copy(0, ids, rows := torch.randn(3000, 4))
    table.set_weights_and_ids(rows, ids)
    assert_equal(module.debug_split_embedding_weights(), [expected])
    monkeypatch.setattr(threading.Thread, "start", mock.Mock(side_effect=RuntimeError))
    assert_equal(module.debug_split_embedding_weights(), [expected])


def test_batch_that_changes_after_its_prefetch(tmp_path):
    module = stored(SHAPES, tmp_path)
    plain = in_memory(module)
    batch = request(plain)
    module.prefetch(batch.indices, batch.offsets)
    batch.indices.data.floor_divide_(2)
    assert_equal(forward(module, batch), forward(plain, batch))


def test_reopened_store_trains_on_as_if_never_closed(tmp_path):
    module = stored(SHAPES, tmp_path, sets=2, optimizer=EmbOptimType.ADAM)
    plain = in_memory(module)
    batches = [request(plain, 6) for _ in range(6)]
    train(module, batches[:3], depth=1)
    del module
    torch.manual_seed(5)
    module = stored(SHAPES, tmp_path, sets=3, optimizer=EmbOptimType.ADAM)
    assert module.step == 3
    assert_equal(train(module, batches[3:6]), train(plain, batches[:6])[3:])
    assert_equal(rows_and_states(module), rows_and_states(plain))


def test_huge_table_costs_only_what_is_touched(tmp_path):
    module = stored([(10**12, 4)], tmp_path, optimizer=EmbOptimType.EXACT_SGD, learning_rate=1)
    ids = torch.tensor([10**12 - 1, 7])
    before = module(ids, torch.arange(3))
    before.sum().backward()
    table = module.split_embedding_weights(no_snapshot=False)[0][0]
    assert_equal(table.get_weights_by_ids(ids), before.detach() - 1)
    saved = pickle.dumps(table)
    assert len(saved) < 3000 and b"ssd._" not in saved
    assert_equal(pickle.loads(saved).narrow(0, 5, 4), table.narrow(0, 5, 4))


def test_snapshot_keeps_its_step(tmp_path):
    module = stored(SHAPES, tmp_path)
    batches = [request(module, 8) for _ in range(4)]
    with pytest.raises(RuntimeError, match="needs a snapshot"):
        module.split_embedding_weights()[0][0].full_tensor()
    train(module, batches[:2])
    tables, *others = module.split_embedding_weights(no_snapshot=False)
    expected, kept = rows_and_states(module), module.create_rocksdb_hard_link_snapshot()
    train(module, batches[2:])
    module.flush()
    module.close()
    assert others == [None] * 3
    assert_equal([table.full_tensor() for table in tables], expected[:3])
    assert_equal(rows_and_states(stored(SHAPES, kept)), expected)


def test_stored_table_passes_for_a_parameter_and_can_be_written():
    module = stored(SHAPES)
    train(module, [request(module)])
    table, new = module.split_embedding_weights()[0][1], torch.randn(40, 4)
    assert isinstance(table, torch.nn.Parameter) and torch.nn.Parameter(table) is table
    assert (table.shape, table.dtype, table.numel()) == ((40, 4), torch.float32, 160)
    copy.deepcopy(table).wrapped.set_range(0, 0, 38, new[:38])
    table.set_weights_and_ids(new[[0, 39, 38]], torch.tensor([38, 39, 38]))
    assert torch.equal(table, new)
    assert_equal(module(torch.tensor([3]), torch.tensor([0, 0, 1, 1]))[0, 8:12], new[3])
    torch.manual_seed(1)
    other = stored(SHAPES).split_embedding_weights()[0][1]
    assert torch.equal(other.copy_(table), new) and torch.equal(table.copy_(-new), -new)
    with pytest.raises(RuntimeError, match=r"ids\[0\] is 40"):
        table.get_weights_by_ids(torch.tensor([40]))


def test_rows_by_stacked_number():
    module, rows, read = stored(SHAPES), torch.randn(3, 8), torch.zeros(3, 8)
    ids, count = torch.tensor([91, 0, 5]), torch.tensor([2])
    module.ssd_db.set_cuda(ids, rows, count, 0)
    module.ssd_db.get_cuda(ids, read, count)
    assert_equal(read, rows * torch.tensor([[1], [1], [0]]))
    assert_equal(module.debug_split_embedding_weights()[1][1], rows[0, :4])


@pytest.mark.parametrize("is_on_disk", [False, True])
def test_whole_states_follow_updates_and_take_writes(tmp_path, is_on_disk):
    module = stored(
        SHAPES, tmp_path if is_on_disk else None, optimizer=EmbOptimType.PARTIAL_ROWWISE_ADAM
    )
    plain, held = in_memory(module), module.split_optimizer_states()
    batches = [request(plain, 8) for _ in range(4)]
    for each in module, plain:
        train(each, batches[:2])
    assert_equal(held, plain.split_optimizer_states())
    for first, second in held[0], plain.split_optimizer_states()[0]:
        first.detach().zero_(), second[:9].fill_(3)
    assert_equal(train(module, batches[2:]), train(plain, batches[2:]))
    named = module.get_optimizer_state([torch.tensor([2, 9])] * 3)[0]
    assert_equal(named["momentum2"], plain.split_optimizer_states()[0][1][[2, 9]])


def test_bad_indices_are_treated_as_in_memory():
    repairing = {"bounds_check_mode": BoundsCheckMode.WARNING}
    module, indices, offsets = (
        stored([(9, 4)], **repairing),
        torch.tensor([1, 9, -5]),
        torch.tensor([0, 2, 7]),
    )
    with pytest.warns(UserWarning, match="Repairs in this batch"):
        assert_equal(module(indices, offsets), in_memory(module, **repairing)(indices, offsets))
    assert indices.tolist() == [1, 9, -5] and offsets.tolist() == [0, 2, 7]
    with pytest.raises(RuntimeError, match=r"indices\[0\] is -1"):
        module(torch.tensor([-1]), torch.tensor([0, 1]))
    for mode in BoundsCheckMode.FATAL, BoundsCheckMode.NONE:
        with pytest.raises(RuntimeError, match=r"indices\[1\] is 9"):
            stored([(9, 4)], bounds_check_mode=mode)(indices[:2], offsets[:2])


@pytest.mark.parametrize(
    ("option", "value", "message"),
    [
        ("ps_hosts", (("host", 1),), "ps_hosts"),
        ("backend_type", BackendType.PS, "BackendType.PS"),
        ("enable_raw_embedding_streaming", True, "enable_raw_embedding_streaming"),
        ("optimizer", EmbOptimType.NONE, "NONE needs whole tables"),
        ("cache_sets", 0, "cache_sets"),
    ],
)
def test_refused_by_name(option, value, message, tmp_path):
    options = {"cache_sets": 1, "ssd_storage_directory": str(tmp_path), option: value}
    with pytest.raises(RuntimeError, match=message):
        SSDTableBatchedEmbeddingBags(SHAPES, None, **options)
    assert not list(tmp_path.iterdir())
