"""Very large tensors, no memory left, forked processes and long runs."""

import ctypes
import gc
import mmap
import os
import resource
import subprocess
import sys
import threading
from contextlib import contextmanager
from pathlib import Path

import pytest
import torch
from torch.utils.data import DataLoader

from fbgemm_gpu.split_embedding_configs import EmbOptimType, SparseType
from fbgemm_gpu.split_table_batched_embeddings_ops_training import (
    SplitTableBatchedEmbeddingBagsCodegen,
)
from tests.tbe.support import CPU, HOST, NONE, contents, request, server, step, trainer

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="these read Linux's counters")
ops, T = torch.ops.fbgemm, torch.tensor
DIM = 1024
ROWS = 2**31 // DIM + 3
ROWWISE = {"optimizer": EmbOptimType.EXACT_ROWWISE_ADAGRAD}


def free_bytes():
    lines = Path("/proc/meminfo").read_text().splitlines() if sys.platform == "linux" else []
    return sum(int(line.split()[1]) << 10 for line in lines if line.startswith("MemAvailable"))


large = pytest.mark.skipif(free_bytes() < 10 << 30, reason="it needs 10 GiB of free memory")
own_malloc = pytest.mark.skipif(
    "ASAN_OPTIONS" in os.environ, reason="the sanitizer replaces malloc"
)


def untouched(count, dtype):
    """Zeros, of which only the pages that are written take memory."""
    return torch.frombuffer(mmap.mmap(-1, count * dtype.itemsize, mmap.MAP_PRIVATE), dtype=dtype)


@large
def test_a_table_beyond_32_bits_trains_as_a_small_one():
    buffers = {
        name: untouched((ROWS + 5) * DIM, torch.float32) for name in ("weights", "momentum1")
    }
    options = {"optimizer": EmbOptimType.EXACT_ADAGRAD}
    huge = SplitTableBatchedEmbeddingBagsCodegen(
        [(ROWS, DIM, HOST, CPU), (5, DIM, HOST, CPU)], preallocated_host_buffers=buffers, **options
    )
    small = trainer([(3, DIM), (5, DIM)], **options)
    rows = T([1, ROWS - 2, ROWS - 1])
    (first, second), (few, last) = huge.split_embedding_weights(), small.split_embedding_weights()
    first[rows], second[:] = few, last

    offsets, gradient = T([0, 3, 4, 5, 6]), torch.randn(2, 2 * DIM)
    ranks, tail = T([2, 0, 1, 2]), T([4, 0])
    for _ in range(2):
        actual = huge(torch.cat([rows[ranks], tail]), offsets)
        expected = small(torch.cat([ranks, tail]), offsets)
        assert torch.equal(actual, expected)
        actual.backward(gradient), expected.backward(gradient)
    assert torch.equal(first[rows], few) and torch.equal(second, last)
    assert not first[:1].any() and not first[2:8].any()


@large
def test_a_served_table_beyond_32_bits_gives_its_last_rows():
    huge, small = server([(ROWS, DIM, "INT8")], is_filled=False), server([(2, DIM, "INT8")])
    huge.initialize_weights()
    for to, part in zip(*(m.split_embedding_weights()[0] for m in (huge, small)), strict=True):
        to[-2:] = part
    indices, offsets = T([1, 0, 1], dtype=torch.int32), T([0, 1, 3], dtype=torch.int32)
    assert torch.equal(huge(indices + ROWS - 2, offsets), small(indices, offsets))


@large
@pytest.mark.parametrize("pooled", [True, False])
def test_an_output_and_its_gradient_beyond_32_bits(pooled):
    options = {} if pooled else {"pooling_mode": NONE}
    module = trainer([(3, DIM)], output_dtype=SparseType.FP16, learning_rate=1, **options)
    (table,) = module.split_embedding_weights()
    before, indices = table.clone(), torch.arange(ROWS) % 2
    indices[-1] = 2
    output = module(indices, torch.arange(ROWS + 1))
    probes = torch.cat([torch.arange(0, ROWS, 9973), torch.arange(ROWS - 8, ROWS)])
    assert output.numel() > 2**31 and torch.equal(output[probes], before[indices[probes]].half())

    gradient = untouched(output.numel(), torch.float16).view_as(output)
    gradient[-1] = 1
    output.backward(gradient)
    assert torch.equal(table, before - T([[0.0], [0], [1]]))


@large
def test_operators_reach_beyond_32_bits():
    values = untouched(ROWS * DIM, torch.float16).view(ROWS, DIM)
    values[-2:] = torch.randn(2, DIM)
    quantized = ops.HalfToFused8BitRowwiseQuantized(values)
    assert torch.equal(quantized[-3:], ops.HalfToFused8BitRowwiseQuantized(values[-3:]))
    del quantized

    padded = ops.jagged_to_padded_dense(values[-2:], [T([0, 1, 2])], [ROWS // 2 + 1], 7)
    assert padded.numel() > 2**31 and torch.equal(padded[:, 0], values[-2:])
    assert (padded[:, [1, -1]] == 7).all()
    del padded

    flat, lengths = values.view(-1), T([[values.numel() - 5], [5]])
    _, permuted, _ = ops.permute_2D_sparse_data(T([1, 0], dtype=torch.int32), lengths, flat)
    assert torch.equal(permuted[:5], flat[-5:]) and torch.equal(permuted[-99:], flat[-104:-5])


@contextmanager
def spare_memory(size):
    held = int(Path("/proc/self/statm").read_text().split()[0]) * mmap.PAGESIZE
    before = resource.getrlimit(resource.RLIMIT_AS)
    resource.setrlimit(resource.RLIMIT_AS, (held + size, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_AS, before)


def run_out_of_memory():
    """Gives each pass more memory until it succeeds, so that each of its allocations fails."""
    starved, fed = (trainer([(2**16, 8), (9, 8)], **ROWWISE) for _ in range(2))
    batch = request(starved, 2**20, 8)
    expected = step(fed, batch)
    gradient = torch.randn(expected.shape, generator=torch.Generator().manual_seed(0))

    def refusals(call):
        for count in range(100):
            try:
                with spare_memory((count * 16 + 1) << 20):
                    return count, call()
            except RuntimeError as error:
                assert "out of memory" in str(error), error
                assert torch.equal(starved.weights_host, before)
        raise AssertionError("it never had enough memory")

    before = starved.weights_host.clone()
    forwards, output = refusals(lambda: batch(starved))
    backwards, _ = refusals(lambda: output.backward(gradient, retain_graph=True))
    assert forwards > 0 and backwards > 0 and torch.equal(output, expected)
    assert contents(starved)["weights_host"] == contents(fed)["weights_host"]
    assert torch.equal(starved.momentum1_host, fed.momentum1_host)


def in_own_process(function, **environment):
    name = function.__name__
    command = [sys.executable, "-c", f"from {function.__module__} import {name}; {name}()"]
    subprocess.run(command, cwd=Path(__file__).parents[1], env=os.environ | environment, check=True)


@own_malloc
def test_a_failed_allocation_raises_and_leaves_the_module_usable():
    # Large blocks then come from the system each time, and so meet the limit.
    in_own_process(run_out_of_memory, MALLOC_MMAP_THRESHOLD_="65536", MALLOC_ARENA_MAX="1")


def fork_while_serving():
    shapes = [(5000, 64)] * 2
    trained, served = trainer(shapes, **ROWWISE), server([(*shape, "INT8") for shape in shapes])
    batch = request(trained, 2048, 16)  # large enough to have started the parent's threads
    step(trained, batch)
    stop = threading.Event()

    def keep_serving():
        while not stop.is_set():
            batch(served)

    def work(_):
        step(trained, batch)
        return batch(trained).detach(), batch(served)

    other = threading.Thread(target=keep_serving)
    other.start()
    try:
        options = {"num_workers": 2, "multiprocessing_context": "fork", "timeout": 120}
        results = list(DataLoader([0, 1], collate_fn=work, **options))
    finally:
        stop.set()
        other.join()
    torch.testing.assert_close(results, [work(None)] * 2, rtol=0, atol=0)


@own_malloc  # GCC's sanitizer hands its allocator's locks to the child held
def test_modules_work_in_forked_workers_while_another_thread_serves():
    # In a GPU build, fake tensors start autograd's threads, and it then refuses to run in a fork.
    in_own_process(fork_while_serving)


class MallocInfo(ctypes.Structure):
    _fields_ = [("counts", ctypes.c_size_t * 10)]


def allocated():
    """The bytes that malloc has handed out, and the blocks that Python has."""
    gc.collect()
    mallinfo2 = ctypes.CDLL(None).mallinfo2
    mallinfo2.restype = MallocInfo
    counts = mallinfo2().counts
    return counts[4] + counts[7], sys.getallocatedblocks()  # hblkhd and uordblks


@own_malloc
@pytest.mark.skipif(not hasattr(ctypes.CDLL(None), "mallinfo2"), reason="it needs glibc 2.33")
def test_a_hundred_thousand_steps_leak_nothing():
    trained, served = trainer([(50, 8), (7, 12)], **ROWWISE), server([(50, 8, "INT4")])
    batch, query, lengths = request(trained, weighted=True), request(served), T([1, 0, 2])
    gradient = torch.randn(4, 20)

    def run(steps):
        for _ in range(steps):
            batch(trained).backward(gradient)
            query(served)
            ops.asynchronous_complete_cumsum(lengths)
        return allocated()

    steps = 100_000
    (bytes_before, blocks_before), (bytes_after, blocks_after) = run(1000), run(steps)
    # The smallest leak would be 32 bytes, or one block, in each step.
    assert bytes_after - bytes_before < steps and blocks_after - blocks_before < steps / 100
