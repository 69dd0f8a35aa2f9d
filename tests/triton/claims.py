"""A pytest plugin with which processes share tests. Each takes one by making a file for it."""

import faulthandler
import hashlib
import os
import sys
from pathlib import Path

import pytest

FOLDER = Path(os.environ["FBGEMM_TEST_CLAIMS"])
# A kernel that never ends holds the interpreter, so only the end of the process helps.
GPU_SECONDS = 150
_outcomes = []


def pytest_runtest_logreport(report):
    _outcomes.append(report.outcome)
    if report.failed:  # now, as the process may never come to its summary
        print(f"\nFAILED {report.nodeid}\n{report.longreprtext}", flush=True)


def _is_gpu_spoilt():
    """After a stray access, every later call of the process fails."""
    try:
        if (torch := sys.modules.get("torch")) and torch.cuda.is_initialized():
            torch.cuda.synchronize()
    except RuntimeError:
        return True
    return False


@pytest.hookimpl(tryfirst=True)
def pytest_runtestloop(session):
    for item in session.items:
        claim = FOLDER / f"{hashlib.sha256(item.nodeid.encode()).hexdigest()}.test"
        try:
            claim.touch(exist_ok=False)
        except FileExistsError:
            continue
        claim.write_text(f"crashed {item.nodeid}")
        (FOLDER / f"{os.getpid()}.unfinished").touch()
        if session.config.getoption("device", None) == "cuda":
            faulthandler.dump_traceback_later(GPU_SECONDS, exit=True)
        _outcomes.clear()
        item.ihook.pytest_runtest_protocol(item=item, nextitem=None)
        is_spoilt = _is_gpu_spoilt()
        faulthandler.cancel_dump_traceback_later()
        outcome = min(_outcomes, key=["failed", "skipped", "passed"].index)
        claim.write_text(f"{'failed' if is_spoilt else outcome} {item.nodeid}")
        if is_spoilt:
            return True
    (FOLDER / f"{os.getpid()}.unfinished").unlink(missing_ok=True)
    return True
