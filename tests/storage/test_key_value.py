"""Key-value tables train like any other, list the rows that exist, and evict by their policy."""

import pickle
import shutil
import struct
from pathlib import Path

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from fbgemm_gpu._compat.ssd import eviction as _eviction
from fbgemm_gpu._compat.ssd import usage as _usage
from fbgemm_gpu.split_embedding_configs import EmbOptimType, SparseType
from fbgemm_gpu.tbe.ssd import (
    BackendType,
    EnrichmentPolicy,
    EvictionPolicy,
    KVZCHParams,
    SSDTableBatchedEmbeddingBags,
)
from tests.storage.support import assert_equal, in_memory, stored, train
from tests.tbe.support import request

SHAPES, BASES = [(90, 8), (40, 4)], [60, 0]
BUCKETS = {"bucket_offsets": [(2, 5), (0, 4)], "bucket_sizes": [30, 10]}
WHOLE = {"enable_optimizer_offloading": True, "backend_return_whole_row": True}
OPTIMIZERS = ["EXACT_ROWWISE_ADAGRAD", "PARTIAL_ROWWISE_ADAM", "ADAM", "LAMB", "EXACT_SGD"]
START, FIXTURE = 1_700_000_000, Path(__file__).parent / "stored"


@pytest.fixture(autouse=True)
def clock(monkeypatch):
    now = [START]
    monkeypatch.setattr(_usage, "seconds_now", lambda: now[0])
    return now


def key_value(directory=None, params=None, **options):
    params = KVZCHParams(**BUCKETS, **params or {})
    return stored(SHAPES, directory, kv_zch_params=params, **options)


def evicting(trigger, strategy, directory=None, **fields):
    policy = EvictionPolicy(trigger, strategy, **fields)
    return key_value(directory, {"eviction_policy": policy})


def step(module, first, second=(), scores=None):
    indices = torch.tensor([*first, *second], dtype=torch.int64)
    output = module(indices, torch.tensor([0, len(first), len(indices)]), scores)
    output.sum().backward()
    return output.detach()


def rows_of(module):
    ids = module.split_embedding_weights()[1]
    return [(own[:, 0] - base).tolist() for own, base in zip(ids, BASES, strict=True)]


def contents(module):
    weights, *others = module.split_embedding_weights(no_snapshot=False)
    return [table.full_tensor() for table in weights], others, module.split_optimizer_states()


@settings(max_examples=20)
@given(st.sampled_from(OPTIMIZERS), st.integers(1, 4), st.integers(0, 2), st.integers(0, 9))
def test_trains_as_in_memory_and_lists_what_it_trained(name, sets, depth, size):
    module = key_value(sets=sets, optimizer=EmbOptimType[name])
    plain = in_memory(module)
    batches, unused = [request(plain, size) for _ in range(4)], request(plain, 20)
    assert_equal(train(module, batches, depth), train(plain, batches))
    module.prefetch(unused.indices, unused.offsets)
    module.eval()(unused.indices, unused.offsets)
    weights, (ids, buckets, words), states = contents(module)
    for table, base in enumerate(BASES):
        spans = [b.offsets[[table * size, table * size + size]] for b in batches]
        used = [b.indices[slice(*span)].unique() for b, span in zip(batches, spans, strict=True)]
        rows, counts = torch.cat(used).unique(return_counts=True)
        assert_equal(ids[table], rows[:, None] + base)
        assert_equal(weights[table], plain.split_embedding_weights()[table][rows])
        expected = (plain.split_optimizer_states() or [[], []])[table]
        assert_equal(states[table], [state[rows] for state in expected])
        in_buckets = (rows // BUCKETS["bucket_sizes"][table]).bincount(minlength=3 + table)
        assert_equal(buckets[table][:, 0], in_buckets)
        assert_equal(words[table][:, 0], START + (counts << 32) - 2**62 - 2**62)


def test_tables_of_fifty_bits():
    params = KVZCHParams([(8, 16)] * 8, [2**46] * 8)
    module = stored([(2**50, 256)] * 8, kv_zch_params=params)
    module(torch.full((8,), 2**49 - 1), torch.arange(9)).sum().backward()
    weights, ids, buckets, _ = module.split_embedding_weights()
    assert weights[7].shape == (1, 256) and weights[7].is_virtual
    assert ids[7].tolist() == [[2**50 - 1]] and buckets[7][:, 0].tolist() == [0] * 7 + [1]
    assert_equal(weights[7].get_weights_by_ids(ids[7]), weights[7].full_tensor())


@pytest.mark.parametrize("is_on_disk", [False, True])
def test_evicted_row_starts_afresh(tmp_path, clock, is_on_disk):
    module = evicting(3, 0, tmp_path if is_on_disk else None, ttls_in_mins=[2, 0])
    first = step(module, [5], [1])
    clock[0] += 100
    step(module, range(40, 90))
    clock[0] += 21
    module.prefetch(torch.tensor([5, 1]), torch.arange(3))
    SSDTableBatchedEmbeddingBags.trigger_evict_in_all_tbes()
    assert rows_of(module) == [list(range(40, 90)), [1]] and not module.tbe_has_ongoing_eviction()
    if is_on_disk:
        module.flush()
        module.close()
        module = evicting(3, 0, tmp_path, ttls_in_mins=[2, 0])
        assert rows_of(module) == [list(range(40, 90)), [1]]
    assert module.split_optimizer_states([torch.tensor([65]), torch.tensor([1])])[0][0] == 0
    again = step(module, [5], [1])
    assert torch.equal(again[0, :8], first[0, :8]) and not torch.equal(again, first)


def test_counts_decay_at_each_round():
    options = {"counter_thresholds": [2, 0], "counter_decay_rates": [0.5, 0.5]}
    module = evicting(1, 1, eviction_step_intervals=4, **options)
    for rows in [1, 2], [1, 2, 2, 2], [1, 2], [1]:
        step(module, rows, [7])
    assert rows_of(module) == [[1, 2], [7]]
    module.may_trigger_eviction()
    for _ in range(4):
        step(module, [3])
        assert rows_of(module) == [[1, 3], [7]]
    step(module, [])
    assert rows_of(module) == [[3], [7]]


def test_age_and_count_must_both_fail(clock):
    options = {"counter_thresholds": [2, 2], "counter_decay_rates": [1, 1], "ttls_in_mins": [1, 1]}
    module = evicting(3, 2, **options)
    step(module, [1, 2]), step(module, [1])
    clock[0] += 61
    step(module, [3])
    module.trigger_evict_in_all_tbes()
    assert rows_of(module) == [[1, 3], []]


def test_small_norms_go():
    module = evicting(3, 3, l2_weight_thresholds=[0, 1.5])
    rows = torch.tensor([[0.5] * 4, [-1.0] * 4])
    module.split_embedding_weights()[0][1].set_weights_and_ids(rows, torch.tensor([3, 4]))
    module.trigger_evict_in_all_tbes()
    assert rows_of(module) == [[], [4]]


def test_best_scores_stay_once_there_are_too_many_rows(clock):
    module = evicting(
        *(4, 5),
        feature_score_counter_decay_rates=[0.5, 0.5],
        training_id_eviction_trigger_count=[3, 0],
        training_id_keep_count=[2, 1],
        enable_eviction_for_feature_score_eviction_policy=[True, False],
    )
    step(module, [1, 2, 2, 3], [5, 6], torch.tensor([9, 2, 2, 3.0, 1, 1]))
    module.prefetch(torch.tensor([4]), torch.tensor([0, 1, 1]), torch.tensor([3.5]))
    step(module, [4])
    assert rows_of(module) == [[1, 2, 3, 4], [5, 6]]
    step(module, [])
    assert rows_of(module) == [[1, 2], [5, 6]]
    step(module, [7, 8], scores=torch.tensor([3, 0.0])), step(module, [])
    assert rows_of(module)[0] == [1, 2, 7, 8]  # it rests between rounds
    clock[0] += 24 * 3600
    step(module, [])
    scores = module.split_embedding_weights()[3][0][:, 0] >> 32 & 2**31 - 1
    assert scores.int().view(torch.float32).tolist() == [4.5, 2]
    with pytest.raises(RuntimeError, match="weights has 2 scores, but there are 1 indices"):
        step(module, [1], scores=torch.ones(2))


def test_memory_triggers(monkeypatch):
    options = {"counter_thresholds": [9, 9], "counter_decay_rates": [1, 1]}
    record = 8 * 4 + 4 + 8
    module = evicting(2, 1, eviction_mem_threshold_gb=2.5 * record / 2**30, **options)
    step(module, [1, 2]), step(module, [3])
    assert rows_of(module)[0] == [1, 2, 3]
    step(module, [4])
    assert rows_of(module)[0] == [4]

    assert _eviction.free_memory() > 2**20
    module = evicting(3, 1, **options)
    trigger = {"eviction_free_mem_threshold_gb": 2, "eviction_free_mem_check_interval_batch": 2}
    module.set_free_mem_eviction_trigger_config(EvictionPolicy(5, **trigger))
    for row, free in enumerate([1, 1, 3, 1, 1]):
        assert rows_of(module)[0] == list(range(row))
        monkeypatch.setattr(_eviction, "free_memory", lambda free=free: free * 2**30)
        step(module, [row])
    assert rows_of(module)[0] == [4]


def trained(directory=None, params=None, **options):
    module = key_value(directory, params, **options)
    train(module, [request(module, 6) for _ in range(3)])
    return module


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_checkpoint_through_staged_tensors(tmp_path, clock, name):
    source = trained(tmp_path, optimizer=EmbOptimType[name])
    target, saved = key_value(optimizer=EmbOptimType[name]), contents(source)
    clock[0] += 5
    for table, weights in enumerate(saved[0]):
        target.set_local_weight_counts_for_table(table, len(weights))
    target.enable_load_state_dict_mode()
    with pytest.raises(RuntimeError, match="has not filled in all ids of table 0"):
        target.apply_state_dict()
    staged = target.split_embedding_weights(), target.split_optimizer_states()
    leaves = map(torch.utils._pytree.tree_leaves, (staged, saved))
    for destination, values in zip(*leaves, strict=True):
        destination.copy_(values)
    target.apply_state_dict()
    assert_equal(contents(target), saved)


@pytest.mark.parametrize("precision", [SparseType.FP32, SparseType.FP16])
@pytest.mark.parametrize("name", OPTIMIZERS)
def test_checkpoint_through_whole_rows(clock, name, precision):
    options = {"optimizer": EmbOptimType[name], "weights_precision": precision}
    source, target = trained(None, WHOLE, **options), key_value(None, WHOLE, **options)
    clock[0] += 5
    for table, saved in enumerate(pickle.loads(pickle.dumps(source.split_embedding_weights()[0]))):
        target.set_local_weight_counts_for_table(table, saved.shape[0])
        window = target.split_embedding_weights()[0][table]
        assert window.shape == saved.shape
        window.wrapped.set_range(0, 0, saved.shape[0], saved.full_tensor().flip(0))
    as_bytes = [[rows.view(torch.uint8) for rows in contents(m)[0]] for m in (source, target)]
    assert_equal(*as_bytes)
    assert_equal(contents(target)[1:], contents(source)[1:])


def test_whole_row_has_the_bytes_of_fbgemm():
    module = key_value(None, WHOLE, optimizer=EmbOptimType.PARTIAL_ROWWISE_ADAM)
    step(module, [7])
    (first, second), _ = module.split_optimizer_states()
    weights = module.debug_split_embedding_weights()[0][7]
    values = *weights, *second, *first[0], 0, 0, 0
    expected = struct.pack("<qII20f", 67, START, 1 + 2**31, *values)
    row = module.split_embedding_weights()[0][0].full_tensor()
    assert row.numpy().tobytes() == expected

    saved_with = {"load_ckpt_without_opt": True, "optimizer_type_for_st": "partial_row_wise_adam"}
    lean = key_value(None, WHOLE | saved_with)
    lean.set_global_id_per_rank_for_table(0, torch.tensor([[67]]))
    window = lean.split_embedding_weights()[0][0]
    assert window.shape == row.shape
    window.wrapped.set_range(0, 0, 1, row)
    assert lean.split_embedding_weights()[0][0].full_tensor().numpy().tobytes() == expected[:48]


def test_streaming_takes_ids_of_the_whole_table():
    module, rows, state = key_value(), torch.randn(2, 8), torch.tensor([3.0, 4])
    module.streaming_write_weight_and_id_per_table(rows, [state], torch.tensor([[61], [149]]), -60)
    weights, _, states = contents(module)
    assert rows_of(module) == [[1, 89], []]
    assert_equal((weights[0], states[0]), (rows, [state]))


@pytest.mark.parametrize("backend", [BackendType.DRAM, BackendType.DRAM_SSD])
def test_cache_of_other_embeddings(tmp_path, backend):
    params = KVZCHParams(**BUCKETS, embedding_cache_mode=True)
    module = SSDTableBatchedEmbeddingBags(
        SHAPES, None, 1, str(tmp_path), backend_type=backend, kv_zch_params=params
    )
    batch, rows = (torch.tensor([3, 9]), torch.arange(3)), torch.randn(2, 8)
    assert not module(*batch).any() and rows_of(module) == [[], []]
    module.prefetch(*batch)
    module.direct_write_embedding(*batch, rows)
    assert_equal(module(*batch)[0], rows.flatten()[:12])
    assert_equal(contents(module)[0], [rows[:1], rows[1:, :4]])
    with pytest.raises(RuntimeError, match=r"offsets\[2\] is 3"):
        module.direct_write_embedding(torch.tensor([4, 40]), torch.tensor([0, 1, 3]), rows)
    assert rows_of(module) == [[3], [9]]


def test_hook_sees_the_updated_rows_in_the_cache():
    module, seen, ids = key_value(), [], torch.tensor([3, 4])
    module.register_backward_hook_before_eviction(
        lambda _: seen.extend(module.fetch_from_l1_sp_w_row_ids(ids, only) for only in (0, 1))
    )
    step(module, [3])
    ((weights,), held), ((state,), _) = seen
    assert held.tolist() == [True, False] and state.tolist() == [[1], [0]]
    assert_equal(weights[0], module.debug_split_embedding_weights()[0][3])


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"enrichment_policy": EnrichmentPolicy()}, "enrichment_policy needs a service"),
        ({"bucket_offsets": [(0, 1)], "bucket_sizes": [9]}, "1 entries, but there are 2 tables"),
        ({"bucket_offsets": [(3, 1), (0, 1)]}, "the end of table 0's buckets"),
        ({"bucket_sizes": [0, 1]}, r"bucket_sizes\[0\]"),
        ({"eviction_policy": EvictionPolicy(3, ttls_in_mins=[1])}, "ttls_in_mins has 1 entries"),
        ({"eviction_policy": EvictionPolicy(3, ttls_in_mins=[1, -1])}, "entry of ttls_in_mins"),
        ({"eviction_policy": EvictionPolicy(enable_ssd_writeback=True)}, "needs BackendType.DRAM_"),
    ],
)
def test_refused_by_name(tmp_path, fields, message):
    with pytest.raises(RuntimeError, match=message):
        stored(SHAPES, tmp_path, kv_zch_params=KVZCHParams(**BUCKETS | fields))
    assert not list(tmp_path.iterdir())


def test_first_format_still_opens_but_only_for_its_buckets(tmp_path):
    shutil.copytree(FIXTURE / "format-1-key-value", tmp_path, dirs_exist_ok=True)
    with pytest.raises(
        RuntimeError, match=r"has first ids \[60, 0\], but this module has \[0, 0\]"
    ):
        stored(SHAPES, tmp_path, kv_zch_params=KVZCHParams())
    expected, table = torch.load(FIXTURE / "format-1-key-value.pt", weights_only=False)
    assert_equal(contents(key_value(tmp_path)), expected)
    assert_equal(table.get_weights_by_ids(expected[1][0][0]), expected[0][0])


@pytest.mark.parametrize("is_on_disk", [False, True])
def test_a_round_is_spread_over_the_steps(tmp_path, clock, monkeypatch, is_on_disk):
    monkeypatch.setattr(_eviction, "_BYTES_IN_A_STEP", 20 * 128)
    monkeypatch.setattr(_eviction, "_ROWS_IN_A_STEP_ON_DISK", 20)
    directory = tmp_path if is_on_disk else None
    module = evicting(1, 0, directory, eviction_step_intervals=2, ttls_in_mins=[1, 1])
    step(module, range(90))
    clock[0] += 61
    step(module, [])
    module.eval()(torch.tensor([1]), torch.tensor([0, 1, 1]))
    counts = [len(rows_of(module)[0]) for _ in range(2) if step(module.train(), [89]) is not None]
    assert 90 > counts[0] > counts[1] >= 90 - 2 * 40
    while module.tbe_has_ongoing_eviction():
        pass
    assert rows_of(module) == [[89], []]


def test_windows_count_ids_when_they_write():
    module, rows = key_value(), torch.randn(3, 8)
    table = module.split_embedding_weights()[0][0].wrapped
    table.set_range(0, 70, 2, rows[:2])
    table.set_weights_and_ids(rows[2:], torch.tensor([149]))
    assert rows_of(module)[0] == [10, 11, 89]
    assert_equal(contents(module)[0][0], rows)
