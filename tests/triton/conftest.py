from functools import partial

import pytest
import torch

from tests.devices import call_on
from tests.support import op
from tests.triton.simulated import Simulator


@pytest.fixture
def on_device():
    """These tests choose for themselves which calls take the GPU path."""


@pytest.fixture
def device(request):
    return request.config.getoption("device")


@pytest.fixture
def simulator(device):
    if device == "cuda":
        pytest.skip("only a simulated GPU counts its launches and its memory")
    with Simulator().running() as running:
        yield running


@pytest.fixture
def gpu(device, request):
    """A real GPU, or else a simulated one."""
    if device != "cuda":
        request.getfixturevalue("simulator")
    return torch.device("cuda", 0)


@pytest.fixture
def gpu_op(device):
    return lambda name: partial(call_on, device, op(name))
