"""Ctrl-C, forks and other threads leave every table at a whole step, and usable."""

import copy
import linecache
import multiprocessing
import os
import sys
import threading
import warnings
from concurrent.futures import ThreadPoolExecutor
from itertools import count

import pytest
import torch

import fbgemm_gpu
from fbgemm_gpu.split_embedding_configs import SparseType
from fbgemm_gpu.split_table_batched_embeddings_ops_training import (
    EmbeddingLocation,
    SplitTableBatchedEmbeddingBagsCodegen,
)
from tests.tbe.configurations import CONFIGURATIONS
from tests.tbe.support import CPU, WARNING, contents, request, step, trainer
from tests.test_extremes import in_own_process, own_malloc

T = torch.tensor
SHAPES = [(9, 4), (4, 6)]
linux = pytest.mark.skipif(sys.platform != "linux", reason="it forks")


def is_interrupted(call, line):
    """Raises KeyboardInterrupt in `call`, as it comes to that many lines of the library."""
    lines, folder = count(), fbgemm_gpu.__path__[0]

    def trace(frame, event, _):
        # A tracer can come between a block's end and its `__exit__`, but no signal can.
        text = linecache.getline(frame.f_code.co_filename, frame.f_lineno).lstrip()
        if event == "line" and not text.startswith(("with ", "try:")) and next(lines) == line:
            raise KeyboardInterrupt
        return trace if frame.f_code.co_filename.startswith(folder) else None

    before = sys.gettrace()
    sys.settrace(trace)
    try:
        call()
    except KeyboardInterrupt:
        return True
    finally:
        sys.settrace(before)
    return False


def cached():
    specs = [(*shape, EmbeddingLocation.MANAGED_CACHING, CPU) for shape in SHAPES]
    return SplitTableBatchedEmbeddingBagsCodegen(specs, **CONFIGURATIONS["adam"])


def as_on_a_gpu(module):
    module._cache.serves_lines = True
    return module


def with_options(name, **options):
    return lambda: trainer(
        SHAPES, weights_precision=SparseType.FP16, **CONFIGURATIONS[name], **options
    )


@pytest.mark.parametrize(
    ("build", "form"),
    [
        (with_options("adam"), lambda module: torch.jit.script(module)),
        (with_options("counter_l2_increase"), lambda module: module),
        (with_options("adam", gradient_accumulation_steps=2), lambda module: module),
        (with_options("ensemble"), lambda module: module),
        (cached, as_on_a_gpu),
    ],
    ids=["scripted", "counter", "accumulating", "ensemble", "cached"],
)
def test_ctrl_c_at_any_line_leaves_a_whole_step(build, form):
    module = build()
    program, batch = form(module), request(module)
    states = []
    for _ in range(6):
        states.append(copy.deepcopy(module.state_dict()))
        step(program, batch)
    wholes = []
    for state in states[3:]:
        module.load_state_dict(state)
        wholes.append(contents(module))
    for line in count():
        module.load_state_dict(states[3])
        batch(program)  # fills a cache
        try:
            if not is_interrupted(lambda: step(program, batch), line):
                break
        except RuntimeError as error:  # as TorchScript passes it on
            assert "KeyboardInterrupt" in str(error)
        torch.set_grad_enabled(True)
        done = wholes.index(contents(module))
        step(program, batch)
        assert contents(module) == wholes[done + 1]
    assert line > 30


def test_ctrl_c_at_any_line_loads_all_or_nothing():
    module = with_options("adam", gradient_accumulation_steps=2)()
    sides = []
    for _ in range(2):
        for _ in range(3):
            step(module, request(module))
        sides.append((copy.deepcopy(module.state_dict()), contents(module)))
    for line in count(step=7):
        module.load_state_dict(sides[0][0])
        if not is_interrupted(lambda: module.load_state_dict(sides[1][0]), line):
            break
        assert contents(module) in (sides[0][1], sides[1][1])
    assert line > 30


def test_a_warning_does_not_swallow_an_interrupt(monkeypatch):
    def interrupt(*_):
        raise KeyboardInterrupt

    module = trainer(SHAPES, bounds_check_mode=WARNING)
    with warnings.catch_warnings(), pytest.raises(KeyboardInterrupt):
        warnings.simplefilter("always")
        monkeypatch.setattr(warnings, "showwarning", interrupt)
        module(T([0, 99]), T([0, 1, 2]))
        module(T([0, 1]), T([0, 1, 2]))


def counting_tables():
    """Each step adds 1 to every weight."""
    module = trainer(
        [(20_000, 32)],
        **CONFIGURATIONS["adam"] | {"weight_decay": 0, "eps": 0, "learning_rate": -1},
    )
    module.weights_host.zero_()
    return module, lambda: module(torch.arange(20_000), T([0, 20_000])).sum().backward()


def is_at_a_whole_step(module):
    return bool((module.weights_host.round() == module.iter).all())


def test_threads_that_train_one_module_take_turns():
    module, take_step = counting_tables()
    with ThreadPoolExecutor(3) as threads:
        list(threads.map(lambda _: take_step(), range(30)))
    assert module.iter == 30 and is_at_a_whole_step(module)


def fork_while_training():
    (module, take_step), stop = counting_tables(), threading.Event()

    def keep_training():
        while not stop.is_set():
            take_step()

    def in_child():
        assert is_at_a_whole_step(module)
        threads = len(os.listdir("/proc/self/task"))
        take_step()
        assert is_at_a_whole_step(module) and len(os.listdir("/proc/self/task")) >= max(threads, 2)

    take_step()
    other = threading.Thread(target=keep_training)
    other.start()
    try:
        for _ in range(10):
            child = multiprocessing.get_context("fork").Process(target=in_child)
            child.start(), child.join(60), child.kill()
            assert child.exitcode == 0
    finally:
        stop.set()
        other.join()


@linux
@own_malloc
def test_a_fork_during_an_update_gets_whole_tables_and_threads_and_small_stacks_do():
    in_own_process(fork_while_training, OMP_NUM_THREADS="2", OMP_STACKSIZE="32K")
