"""The benchmarks' machinery. How fast anything is, is for the benchmarks themselves."""

import os
import sys
from functools import partial

import pytest
import torch

from fbgemm_gpu.bench import __main__ as bench
from fbgemm_gpu.bench._compare import check_agreement
from fbgemm_gpu.bench._groups.threads import _on_all_threads
from fbgemm_gpu.bench._measure import Failure, Remote, Workload
from fbgemm_gpu.bench._tables import Tables, infer, train
from tests.support import threads


def test_compares_with_another_interpreter(capsys, tmp_path):
    # Our own build stands in for the peer, without the -I that would hide a checkout.
    peer = tmp_path / "python"
    peer.write_text('#!/bin/sh\nshift\nexec "$STAND_IN" "$@"\n')
    peer.chmod(0o755)
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("STAND_IN", sys.executable)
        assert bench.main(["ops/cumsum", "--peer", str(peer), "--rounds", "1"]) == 0
    name, ours, theirs, speedup = capsys.readouterr().out.splitlines()[-1].split()
    assert name == "cumsum_small"
    assert float(speedup) == pytest.approx(float(theirs) / float(ours), rel=0.2)


@pytest.mark.parametrize("sample", [[3.0, 4.1], [3.0, float("nan")]])
def test_a_differing_result_fails(sample):
    peer = {"size": 2, "sample": [3.0, 4.0], "tolerance": 1e-3}
    check_agreement({"size": 2, "sample": [3.0, 4.001]}, peer)
    with pytest.raises(Failure, match="differs"):
        check_agreement({"size": 2, "sample": sample}, peer)
    with pytest.raises(Failure, match="has 3 values"):
        check_agreement({**peer, "size": 3}, peer)


def test_a_failing_process_gives_its_reason():
    remote = Remote(None, os.listdir, "/no/such/folder", environment={})
    with remote, pytest.raises(Failure, match="FileNotFoundError"):
        remote.next()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["trian"], "there is no group 'trian'"),
        (["ops/nothing"], "ops has no 'nothing'"),
        (["--rounds", "0"], "1 or more"),
        (["--peer", "/no/such/python"], "--peer must be a Python"),
    ],
)
def test_bad_arguments_are_named(arguments, message, capsys):
    with pytest.raises(SystemExit):
        bench.main(arguments)
    assert message in capsys.readouterr().err


def test_every_group_loads_and_lists_its_rows(capsys):
    assert bench.main(["--list"]) == 0
    rows = capsys.readouterr().out.split()
    assert {"train/sequence", "optimizers/adam", "memory/infer_int4", "import/operators"} < {*rows}


def test_all_threads_together_make_the_calls_that_a_step_counts():
    made = []
    workload = _on_all_threads(lambda: Workload(lambda: made.append(None), list))
    made.clear()
    with threads(torch.get_num_threads()):
        workload.step()
    assert len(made) == workload.calls


@pytest.mark.parametrize("precision", ["INT8", "INT2", "FP16"])
def test_table_workloads_give_the_same_result_each_time(precision):
    tables = Tables([50, 7], [8, 20], [3, 1], 6, hot_share=0.5)
    for build in (partial(train, weighted=True), partial(infer, precision=precision)):
        first, second = (build(tables).result() for _ in range(2))
        assert first.shape == (6, 28) and first.any() and first.equal(second)
