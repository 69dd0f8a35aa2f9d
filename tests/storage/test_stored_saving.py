"""State dicts, copies and interrupts of the stored modules lose no row."""

import copy
import io
import pickle
import shutil
from concurrent.futures import ThreadPoolExecutor
from itertools import count
from pathlib import Path

import pytest
import torch

from fbgemm_gpu.nn import DeltaStream, DynamicEmbedding, QuantizedDynamicEmbedding
from fbgemm_gpu.split_embedding_configs import EmbOptimType, SparseType
from fbgemm_gpu.tbe.ssd import KVZCHParams, load_key_value_tables, save_key_value_tables
from tests.storage.support import (
    assert_equal,
    backward,
    forward,
    in_memory,
    rows_and_states,
    stored,
    train,
)
from tests.storage.test_dynamic import reloaded
from tests.storage.test_key_value import SHAPES, clock, contents, key_value  # noqa: F401
from tests.tbe.support import request
from tests.tbe.test_interruptions import is_interrupted

ADAM = {"optimizer": EmbOptimType.ADAM, "weights_precision": SparseType.FP16}


@pytest.mark.filterwarnings("ignore:torch.distributed is")
@pytest.mark.parametrize(
    ("way", "is_on_disk"),
    [
        *((way, disk) for way in ("state_dict", "distributed") for disk in (0, 1)),
        ("pickle", 0),
        ("copy", 0),
    ],
)
def test_rows_states_and_usage_come_back(tmp_path, way, is_on_disk):
    module = key_value(is_on_disk and tmp_path / "first", **ADAM)
    batches = [request(module, 4) for _ in range(6)]
    train(module, batches[:3])
    torch.manual_seed(1)
    other = key_value(is_on_disk and tmp_path / "second", **ADAM)
    train(other, batches[5:])
    if way in ("pickle", "copy"):
        other = copy.deepcopy(module) if way == "copy" else pickle.loads(pickle.dumps(module))
    else:
        reloaded(module, other, way, tmp_path / "checkpoint")
    assert_equal(contents(other), contents(module))
    assert_equal(train(other, batches[3:]), train(module, batches[3:]))
    assert_equal(contents(other), contents(module))


def test_pickle_names_no_private_class():
    assert b"fbgemm_gpu._" not in pickle.dumps([key_value(), DynamicEmbedding(2)])


@pytest.mark.parametrize("is_temporary", [False, True])
def test_a_dict_restores_its_commit_or_raises(tmp_path, is_temporary):
    def opened(directory=tmp_path / "store"):
        return stored(SHAPES, directory, use_passed_in_path=not is_temporary, **ADAM)

    module = opened()
    train(module, [request(module)])
    saved, expected, held = (
        module.state_dict(),
        rows_and_states(module),
        module.split_optimizer_states(),
    )
    for _ in range(3):
        train(module, [request(module)])
        module.flush()
    module.load_state_dict(saved)
    assert module.step == 1
    assert_equal([*module.debug_split_embedding_weights(), *held[0], *held[1]], expected)
    module.close()
    module = opened()
    assert module.step == (not is_temporary)
    module.load_state_dict(saved)
    assert_equal(rows_and_states(module), expected)

    with pytest.raises(RuntimeError, match="has optimizer ADAM"):
        stored(SHAPES, tmp_path / "other").load_state_dict(saved)
    shutil.rmtree(*tmp_path.rglob("snapshot-*"))
    with pytest.raises(RuntimeError, match="is gone"):
        module.load_state_dict(saved)
    with pytest.raises(TypeError, match="save its state_dict"):
        torch.save(module, io.BytesIO())
    assert_equal(rows_and_states(module), expected)


def test_a_dict_without_rows_is_refused_unless_the_store_has_them(tmp_path):
    old = {"placeholder_autograd_tensor": torch.zeros(0)}
    for module in stored(SHAPES), stored(SHAPES, tmp_path):
        with pytest.raises(RuntimeError, match="Missing key"):
            module.load_state_dict(old)
    train(module, [request(module)])
    module.load_state_dict(old)
    with pytest.raises(RuntimeError, match=r"has rows \[91, 40\]"):
        stored(SHAPES).load_state_dict(stored([(91, 8), (40, 4)]).state_dict())


def test_checkpoint_loads_at_another_world_size(tmp_path):
    def ranks(world):
        size = 6 // world
        return [
            stored(
                [(10 * size, 4)], kv_zch_params=KVZCHParams([(first, first + size)], [10]), **ADAM
            )
            for first in range(0, 6, size)
        ]

    def joined(modules):
        parts = [
            (own[0][0], own[1][0][0], own[1][2][0], *own[2][0]) for own in map(contents, modules)
        ]
        return [torch.cat(column) for column in zip(*parts, strict=True)]

    first, second = ranks(2), ranks(3)
    for module in *first, *second:
        train(module, [request(module, 3)] * (1 + (module in first)))
    save_key_value_tables(first[0], tmp_path)
    with pytest.raises(RuntimeError, match="no whole shard with the id 30"):
        load_key_value_tables(second[1], tmp_path)
    save_key_value_tables(first[1], tmp_path)
    for module in second:
        load_key_value_tables(module, tmp_path)
    assert_equal(joined(second), joined(first))
    assert second[2].step == 2
    with pytest.raises(RuntimeError, match="exists already"):
        save_key_value_tables(first[1], tmp_path)
    with pytest.raises(RuntimeError, match="has optimizer ADAM"):
        load_key_value_tables(stored([(60, 4)], kv_zch_params=KVZCHParams()), tmp_path)


def test_first_format_of_shards_still_opens():
    module = stored([(20, 2)], kv_zch_params=KVZCHParams([(1, 2)], [10]))
    load_key_value_tables(module, Path(__file__).parent / "stored" / "shards-1")
    (weights,), (ids,), *_ = module.split_embedding_weights()
    assert (ids.tolist(), weights.full_tensor().tolist()) == ([[15]], [[3, 4]])


def test_rows_past_the_buckets_come_back_or_are_refused(tmp_path):
    saved, same, other = (
        stored([(60, 4)], kv_zch_params=KVZCHParams([(0, end)], [10])) for end in (3, 3, 2)
    )
    saved(torch.tensor([1, 45]), torch.tensor([0, 2])).sum().backward()
    save_key_value_tables(saved, tmp_path)
    load_key_value_tables(same, tmp_path)
    assert same.split_embedding_weights()[1][0].tolist() == [[1], [45]]
    with pytest.raises(RuntimeError, match="ids outside its buckets"):
        load_key_value_tables(other, tmp_path)


@pytest.mark.parametrize("is_on_disk", [False, True])
def test_ctrl_c_at_any_line_leaves_a_whole_step(tmp_path, is_on_disk):
    module = key_value(is_on_disk and tmp_path, optimizer=EmbOptimType.ADAM)
    plain, coming = in_memory(module), request(module, 4)

    def step():
        output = forward(module, batch)
        module.prefetch(coming.indices, coming.offsets)
        backward(output)

    for line in count():
        batch, coming = coming, request(module, 4)
        was_interrupted = is_interrupted(step, line)
        if module.step > plain.iter:
            backward(forward(plain, batch))
        if line % 50 == 0 or not was_interrupted:
            assert_equal(module.debug_split_embedding_weights(), plain.split_embedding_weights())
        if not was_interrupted and line > 400:
            break
        assert line < 2000


def test_ctrl_c_at_any_line_of_a_flush_or_a_load(tmp_path):
    module = stored([(9, 2)], tmp_path)
    batch, saved = request(module), module.state_dict()
    first = rows_and_states(module)
    for call, step in (module.flush, 5), (lambda: module.load_state_dict(saved), 7):
        for line in count(0, step):
            backward(forward(module, batch))
            expected, steps = rows_and_states(module), module.step
            was_interrupted = is_interrupted(call, line)
            assert_equal(rows_and_states(module), expected if module.step == steps else first)
            if not was_interrupted:
                break
    module.close()
    assert_equal(rows_and_states(stored([(9, 2)], tmp_path)), first)


def test_ctrl_c_at_any_line_loses_no_change_of_a_delta():
    table, served = DynamicEmbedding(2, "sgd", 1, max_rows=6), QuantizedDynamicEmbedding(2, "fp32")
    stream, everyone = DeltaStream(table, "fp32"), torch.arange(12)

    def step():
        table(torch.randint(12, (4,))).sum().backward()
        served.apply_delta(stream.export(served.mark))

    for line in range(700):
        is_interrupted(step, line)
        served.apply_delta(stream.export(served.mark))
        assert_equal(served(everyone), table.get_rows(everyone))


@pytest.mark.parametrize("is_on_disk", [False, True])
def test_threads_train_and_read_at_once(tmp_path, is_on_disk):
    zeros = {"ssd_uniform_init_lower": 0, "ssd_uniform_init_upper": 0, "learning_rate": 1}
    module = stored([(500, 4)], is_on_disk and tmp_path, optimizer=EmbOptimType.EXACT_SGD, **zeros)
    batches, offsets = torch.randint(500, (2, 30, 64)), torch.arange(65)

    def work(own):
        for ids in own:
            module.prefetch(ids, offsets)
            module(ids, offsets).sum().backward()
            rows = module.debug_split_embedding_weights()[0]
            assert (rows == rows[:, :1]).all()

    with ThreadPoolExecutor(2) as pool:
        list(pool.map(work, batches))
    counts = batches.view(-1).bincount(minlength=500)
    assert_equal(module.debug_split_embedding_weights()[0][:, 0], -counts.float())
