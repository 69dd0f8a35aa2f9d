"""Times a group's workloads here and in the peer's interpreter, and checks that they agree."""

import importlib
import math
import statistics
import time
from collections.abc import Iterator
from contextlib import ExitStack
from typing import Any

import torch

from fbgemm_gpu.bench._groups import group
from fbgemm_gpu.bench._measure import (
    STEADY_MALLOC,
    Failure,
    Options,
    Remote,
    Workload,
    huge_pages_for,
    seconds_per_step,
    thread_settings,
)

SETTLE_SECONDS = 0.05  # lets the other side's threads stop spinning
SAMPLE_SIZE = 4001


def summary_of(workload: Workload) -> dict[str, Any]:
    result = workload.result().flatten()
    sample = result[torch.linspace(0, len(result) - 1, SAMPLE_SIZE, dtype=torch.float64).long()]
    return {"size": len(result), "sample": sample.tolist(), "tolerance": workload.tolerance}


def _result_then_times(group_name: str, name: str) -> Iterator[Any]:
    importlib.import_module("fbgemm_gpu")
    torch.manual_seed(0)
    workload = group(group_name).WORKLOADS[name]()
    yield summary_of(workload)
    while True:
        time.sleep(SETTLE_SECONDS)
        yield seconds_per_step(workload.step) / workload.calls


def check_agreement(ours: dict[str, Any], peer: dict[str, Any]) -> None:
    if ours["size"] != peer["size"]:
        raise Failure(f"the result has {ours['size']} values, the peer's {peer['size']}")
    distance, norm = math.dist(ours["sample"], peer["sample"]), math.hypot(*peer["sample"])
    if not distance <= peer["tolerance"] * norm:
        raise Failure(f"the result differs from the peer's by {distance:.1e} in {norm:.1e}")


def _measure(group_name: str, name: str, options: Options) -> tuple[str, float | None]:
    """One row of the table, and the peer's time over ours if the peer ran."""
    environment = {**STEADY_MALLOC, **thread_settings(options)}
    with ExitStack() as stack:

        def start(peer: str | None) -> Remote:
            own = environment | huge_pages_for(peer)
            remote = Remote(peer, _result_then_times, group_name, name, environment=own)
            return stack.enter_context(remote)

        sides = [start(None), start(options.peer)] if options.peer else [start(None)]
        result, note = sides[0].next(), ""
        if options.peer:
            try:
                expected = sides[1].next()
            except Failure as error:
                note = f"  the peer fails: {str(error)[:80]}"
                sides.pop()
            else:
                check_agreement(result, expected)
        rounds = [[side.next() for side in sides] for _ in range(options.rounds)]
    row = "".join(f"{statistics.median(x) * 1e6:12.1f}" for x in zip(*rounds, strict=True))
    if len(sides) == 1:
        return row + note, None
    ratio = statistics.median(peer / ours for ours, peer in rounds)
    return f"{row}{ratio:9.2f}", ratio


def compare(group_name: str, options: Options) -> bool:
    """Prints a row for each workload. Returns whether all ran here and agreed with the peer."""
    peer_columns = f"{'peer (us)':>12}{'speedup':>9}" if options.peer else ""
    print(f"{'':32}{'ours (us)':>12}{peer_columns}")
    ratios, succeeded = [], True
    for name in filter(options.selects, group(group_name).WORKLOADS):
        try:
            row, ratio = _measure(group_name, name, options)
        except Failure as error:
            row, ratio, succeeded = f"  FAILED: {error}", None, False
        print(f"{name:32}{row}", flush=True)
        ratios += [ratio] if ratio else []
    if len(ratios) > 1:
        mean, median = statistics.geometric_mean(ratios), statistics.median(ratios)
        print(
            f"{len(ratios)} agree with the peer: geometric mean {mean:.2f}, median {median:.2f}, "
            f"least {min(ratios):.2f}"
        )
    return succeeded
