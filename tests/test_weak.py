"""Collecting a table runs no Python, in which a Ctrl-C would be dropped."""

import gc
import sys

import pytest
import torch

from fbgemm_gpu import nn, optim
from fbgemm_gpu._weak import WeakValues, when_collected
from fbgemm_gpu.tbe.ssd import KVZCHParams
from tests.storage.support import stored
from tests.tbe.support import trainer

BATCH = torch.tensor([1, 2]), torch.tensor([0, 2])


@pytest.fixture(autouse=True)
def without_the_garbage_of_other_tests():
    gc.freeze()
    yield
    gc.unfreeze()


def python_run_by_dropping(held):
    """Of this library, or for it."""
    gc.collect()
    called, before = [], sys.getprofile()
    sys.setprofile(lambda frame, event, _: event == "call" and called.append(frame.f_code))
    try:
        held.clear()
        gc.collect()
    finally:
        sys.setprofile(before)
    return [code for code in called if "weak" in code.co_filename or "fbgemm" in code.co_filename]


def test_values_are_forgotten_and_calls_are_made():
    values, calls, held = WeakValues(), [], [kept := set(), set()]
    values["kept"] = held[1]
    values["kept"] = kept
    values.add(held[1])
    when_collected(held[1], calls.append, "gone")
    assert len(values) == 2 and not calls
    assert not python_run_by_dropping(held)
    assert len(values) == 1 and "kept" in values and values["kept"] is kept and calls == ["gone"]
    values.discard("kept")
    assert values.get("kept") is None and not list(values)


def closed_store(directory):
    (module := stored([(9, 4)], directory, kv_zch_params=KVZCHParams()))(*BATCH).sum().backward()
    module.close()
    return [module]


def followed(build):
    (module := build())(*BATCH).sum().backward()
    return [module, nn.DeltaStream(module)]


@pytest.mark.parametrize(
    "build",
    [
        closed_store,
        lambda _: followed(lambda: trainer([(9, 4)])),
        lambda _: followed(lambda: nn.DynamicEmbeddingBag(4)),
        lambda _: followed(lambda: nn.EmbeddingBag(9, 4)),
        lambda _: [table := nn.Embedding(9, 4), optim.SGD(table.parameters(), 1)],
    ],
)
def test_dropping_a_module(tmp_path, build):
    assert not python_run_by_dropping(build(tmp_path))
