from contextlib import nullcontext
from types import SimpleNamespace

import pytest
import torch
from hypothesis import HealthCheck, settings

from fbgemm_gpu import _native
from fbgemm_gpu.ops._registry import OPERATORS
from tests.devices import OnDevice
from tests.triton import interpreter

settings.register_profile(
    "quick",
    max_examples=40,
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("quick")


def pytest_addoption(parser):
    parser.addoption("--peer", metavar="PYTHON", help="an interpreter that has FBGEMM's own build")
    parser.addoption(
        "--device",
        choices=("cpu", "cuda", "interpreter"),
        default="cpu",
        help="where operators with Triton kernels run: ROCm is cuda, and the interpreter Triton's",
    )
    parser.addoption(
        "--opcheck-cases", type=int, default=0, help="cases to trace for each operator, beyond one"
    )
    parser.addoption(
        "--inductor",
        action="store_true",
        help="compile with Inductor throughout, and run the costly tests",
    )
    parser.addoption(
        "--corrupt-rounds", type=int, default=2, help="how often to try each kind of corrupt input"
    )


def skip_without_torchscript(*arguments, **options):
    pytest.skip("this PyTorch has no TorchScript")


def pytest_configure(config):
    for name in "script", "trace", "freeze", "save", "load":  # PyTorch 2.16 has none of them
        vars(torch.jit).setdefault(name, skip_without_torchscript)
    if config.getoption("device") == "interpreter":
        interpreter.install()
    elif config.getoption("device") == "cuda" and not torch.cuda.is_available():
        raise pytest.UsageError("--device cuda needs a GPU that this build of PyTorch can use")


@pytest.fixture(autouse=True)
def on_device(request):
    device = request.config.getoption("device")
    with nullcontext() if device == "cpu" else OnDevice(device):
        yield


def pytest_runtest_setup(item):
    if item.get_closest_marker("costly") and not item.config.getoption("inductor"):
        pytest.skip("costly: pass --inductor")


def pytest_ignore_collect(collection_path, config):
    if collection_path.name == "triton" and config.getoption("device") == "cpu":
        return True
    if collection_path.name == "libtorch":  # `nox -s libtorch` names its file
        return True
    return (collection_path.name == "parity" and not config.getoption("peer")) or None


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture(params=_native.instruction_sets())
def isa(request):
    """Runs a test once on each instruction set that this machine has."""
    with _native.forced_instruction_set(request.param):
        yield request.param


@pytest.fixture(params=["kernel", "twin"])
def ops(request):
    """Runs a test once on `torch.ops.fbgemm` and once on the plain implementations."""
    if request.param == "kernel":
        return torch.ops.fbgemm
    return SimpleNamespace(**{name: operator.plain for name, operator in OPERATORS.items()})
