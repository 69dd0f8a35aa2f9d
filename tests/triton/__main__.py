"""Runs these tests in a process for each core, since Triton compiles and interprets on one.

A process that crashes, hangs or spoils its GPU is replaced, so one run lists every fault. Arguments
go to pytest.
"""

import os
import subprocess
import sys
import tempfile
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

# Each process keeps a context on the GPU.
PROCESSES = min(len(os.sched_getaffinity(0)), 12)


def work(arguments, folder):
    options = "-q", "-p", "tests.triton.claims", "--continue-on-collection-errors"
    command = sys.executable, "-m", "pytest", *options, *arguments
    settings = os.environ | {"FBGEMM_TEST_CLAIMS": folder, "OMP_NUM_THREADS": "1"}
    while True:
        with subprocess.Popen(command, env=settings) as process:
            status = process.wait()
        if not Path(folder, f"{process.pid}.unfinished").exists():
            return status


def main(arguments, processes=PROCESSES):
    with tempfile.TemporaryDirectory() as folder, ThreadPoolExecutor(processes) as pool:
        statuses = list(pool.map(work, [arguments] * processes, [folder] * processes))
        claims = sorted(path.read_text() for path in Path(folder).glob("*.test"))
    faults = [claim for claim in claims if not claim.startswith(("passed", "skipped"))]
    counts = Counter(claim.partition(" ")[0] for claim in claims)
    print(
        "", *faults, "In all: " + ", ".join(f"{n} {kind}" for kind, n in counts.items()), sep="\n"
    )
    return bool(faults) or any(statuses)


if __name__ == "__main__":
    sys.exit(main([str(Path(__file__).parent), *sys.argv[1:]]))
