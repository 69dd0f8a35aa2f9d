"""A process may fork while another thread is halfway through a lookup."""

import gc
import multiprocessing
import threading

import pytest
import torch

from fbgemm_gpu.nn import DynamicEmbedding
from fbgemm_gpu.split_embedding_configs import SparseType
from fbgemm_gpu.tbe.config import EmbeddingLocation
from fbgemm_gpu.tbe.inference import IntNBitTableBatchedEmbeddingBagsCodegen
from tests.storage.support import assert_equal
from tests.storage.test_stored_inference import fill, opened
from tests.tbe.support import request
from tests.test_extremes import in_own_process

pytestmark = pytest.mark.filterwarnings("ignore:.*fork")


def fork_during(call, owner, method, in_child):
    """Stops a thread's `call` as it reaches `owner.method`, and runs `in_child` in a fork."""
    arrived, released, original = threading.Event(), threading.Event(), getattr(owner, method)

    def paused(*arguments):
        setattr(owner, method, original)
        arrived.set()
        released.wait()
        return original(*arguments)

    setattr(owner, method, paused)
    thread = threading.Thread(target=call)
    child = multiprocessing.get_context("fork").Process(target=in_child)
    thread.start()
    try:
        assert arrived.wait(60)
        child.start()
        child.join(60)
        child.kill()
    finally:
        released.set()
        thread.join()
    assert child.exitcode == 0


def test_the_child_serves_from_a_cache_of_its_own():
    spec = "", 90, 8, SparseType.INT8, EmbeddingLocation.MANAGED_CACHING
    module = IntNBitTableBatchedEmbeddingBagsCodegen([spec], device="cpu", cache_sets=4)
    module.fill_random_weights()
    batch = request(module, 5)
    expected = batch(module)

    module._cache.serves_lines = True

    def in_child():
        module._cache.lines.zero_()  # the other thread might have left anything here
        assert torch.equal(batch(module), expected)

    fork_during(lambda: batch(module), module._cache, "_fill", in_child)
    assert_equal(batch(module), expected)


def test_the_child_is_refused_a_store(tmp_path):
    modules = [opened(tmp_path)]
    plain = fill(modules[0])
    batch = request(plain, 5)

    def in_child():
        for call in lambda: batch(modules[0]), lambda: opened(tmp_path / "own"):
            with pytest.raises(RuntimeError, match="forked process"):
                call()
        modules.pop().close()
        gc.collect()

    fork_during(lambda: batch(modules[0]), modules[0]._rows, "peek", in_child)
    assert_equal(batch(modules[0]), batch(plain))


def train_in_a_child():
    table, ids = DynamicEmbedding(2, "sgd", 1, init_scale=0), torch.arange(5)

    def in_child():
        table(ids).sum().backward()
        assert table.get_rows(ids).eq(-1).all()

    fork_during(lambda: table(ids), table._rows, "rows", in_child)
    assert not table.get_rows(ids).any()


def test_the_child_trains_its_copy_of_a_table_in_memory():
    # In a GPU build, earlier tests start autograd's threads, and it then refuses to run in a fork.
    in_own_process(train_in_a_child)
