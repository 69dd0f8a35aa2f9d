"""What the first run on a GPU relies on."""

import torch

from fbgemm_gpu.bench import tiles
from fbgemm_gpu.kernels import _tiles
from tests.triton import __main__ as runner

CRASHING = """
import os
def test_first(): os._exit(1)
def test_second(): assert False
def test_third(): pass
"""


def test_a_run_goes_on_after_a_crash(tmp_path, capfd):
    (tmp_path / "test_crashing.py").write_text(CRASHING)
    assert runner.main([str(tmp_path), "-p", "no:cacheprovider", "-p", "no:hypothesispytest"], 1)
    *_, crashed, failed, total = capfd.readouterr().out.splitlines()
    assert crashed.startswith("crashed") and crashed.endswith("test_first")
    assert failed.startswith("failed") and failed.endswith("test_second")
    assert total == "In all: 1 crashed, 1 failed, 1 passed"


def test_the_fastest_sound_tile_is_printed_as_source(monkeypatch, capsys):
    present = _tiles.UPDATE
    monkeypatch.setattr(_tiles, "UPDATE", present)
    wrong, fastest, slowest = (present._replace(threads=threads) for threads in (16, 32, 512))
    monkeypatch.setattr(tiles, "seconds_of", lambda *_: _tiles.UPDATE.threads)
    work = None, lambda: torch.tensor(float(wrong == _tiles.UPDATE))
    assert tiles.tune("UPDATE", [wrong, fastest, slowest], [work], torch.device("cpu"))
    exec(capsys.readouterr().out, names := {"Budget": _tiles.Budget})
    assert names["UPDATE"] == fastest
