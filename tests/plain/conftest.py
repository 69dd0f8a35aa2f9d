import pytest

from fbgemm_gpu.nn import _parameters
from fbgemm_gpu.optim import _kernel


@pytest.fixture(params=["native", "python"])
def route(request, monkeypatch):
    """A wheel takes the second under any PyTorch but the one that it was built for."""
    if request.param == "python":
        monkeypatch.setattr(_parameters, "_native_lookup", None)
        monkeypatch.setattr(_parameters, "_hook", _parameters._keep_summed)
        monkeypatch.setattr(_kernel, "_native_update", None)
