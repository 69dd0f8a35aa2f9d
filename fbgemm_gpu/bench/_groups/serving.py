"""Whole models through `deploy.optimize`, beside FBGEMM, ONNX Runtime, OpenVINO and AOTInductor.

Each runtime tries all of its recipes, and is timed on the fastest whose scores are within 0.12 of
their spread from FP32's. FBGEMM also counts where it is less exact. It needs TorchRec in both
environments, and ``pip install onnx onnx-ir onnxruntime openvino``.
"""

import importlib.util
import tempfile
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from itertools import cycle
from pathlib import Path
from typing import Any

import numpy as np
import torch

from fbgemm_gpu.bench import _runtimes
from fbgemm_gpu.bench._measure import (
    STEADY_MALLOC,
    Failure,
    Options,
    Remote,
    latencies,
    thread_settings,
)
from fbgemm_gpu.bench._runtimes import RUNTIMES, keyed_server, request_of

BATCHES = {"dlrm": [1, 64, 512], "dlrm_v2": [1, 128]}
ROWS = [f"{model}/{items}" for model, sizes in BATCHES.items() for items in sizes]
ERROR_LIMIT, PEER_ERROR_LIMIT = 0.12, 0.5
SCORED_ITEMS, REQUESTS = 128, 64
TRIAL_SECONDS, TURN_SECONDS = 0.1, 0.4


def _scores(calls: list[Callable[[], Any]]) -> torch.Tensor:
    results = (call() for call in calls)
    outputs = (own if isinstance(own, torch.Tensor) else own[0] for own in results)
    return torch.cat([torch.as_tensor(own).float().flatten().clone() for own in outputs])


def _measurements(runtime: str, name: str, folder: str, rounds: str, *sizes: str) -> Iterator[Any]:
    """Yields once it is ready. Then, for each size, its best recipe and each round's times."""
    torch.set_grad_enabled(False)
    model, scored = _runtimes.dlrm(name, _runtimes.ROWS).eval(), request_of(SCORED_ITEMS, 0)
    exact = _scores([keyed_server(model)(scored)])
    spread = (exact - exact.mean()).norm()
    servers = dict(RUNTIMES[runtime][0](model, Path(folder)))
    yield None
    limit = PEER_ERROR_LIMIT if runtime == "FBGEMM" else ERROR_LIMIT
    for items in map(int, sizes):
        parts = list(zip(*(own.split(items) for own in scored), strict=True))
        errors = {
            recipe: float((_scores([*map(server, parts)]) - exact).norm() / spread)
            for recipe, server in servers.items()
        }
        requests = [request_of(items, seed) for seed in range(REQUESTS)]
        calls = {
            recipe: cycle([*map(server, requests)])
            for recipe, server in servers.items()
            if errors[recipe] < limit
        }
        if not calls:
            raise Failure(f"no recipe is exact enough: {errors}")
        steps = {recipe: lambda turns=turns: next(turns)() for recipe, turns in calls.items()}
        best = min(steps, key=lambda recipe: np.median(latencies(steps[recipe], TRIAL_SECONDS)))
        yield best, errors[best]
        for _ in range(int(rounds)):
            yield latencies(steps[best], TURN_SECONDS)


def _table(name: str, sizes: list[int], runtimes: list[str], options: Options) -> None:
    environment, sides = {**STEADY_MALLOC, **thread_settings(options)}, {}
    with ExitStack() as stack:
        folder = stack.enter_context(tempfile.TemporaryDirectory())
        for runtime in runtimes:
            arguments = (runtime, name, folder, *map(str, [options.rounds, *sizes]))
            peer = options.peer if runtime == "FBGEMM" else None
            remote = Remote(peer, _measurements, *arguments, environment=environment)
            sides[runtime] = stack.enter_context(remote)
            remote.next()
        for items in sizes:
            recipes = [side.next() for side in sides.values()]
            rounds = [[side.next() for side in sides.values()] for _ in range(options.rounds)]
            times = [
                np.percentile(np.concatenate(own), [50, 99]) for own in zip(*rounds, strict=True)
            ]
            for runtime, (recipe, error), (median, slowest) in zip(
                sides, recipes, times, strict=True
            ):
                cells = f"{error:6.3f}{median * 1e6:13,.0f}{slowest * 1e6:10,.0f}"
                cells += f"{items / median / options.threads:16,.0f}{median / times[0][0]:9.2f}"
                print(f"{f'{name}/{items}':13}{runtime:13}{recipe:10}{cells}", flush=True)


def run(options: Options) -> bool:
    if not importlib.util.find_spec("torchrec"):
        print("skipped: TorchRec is not installed")
        return True
    found = [
        name for name, (_, needs) in RUNTIMES.items() if all(map(importlib.util.find_spec, needs))
    ]
    runtimes = [name for name in found if name != "FBGEMM" or options.peer]
    if missing := [name for name in RUNTIMES if name not in runtimes]:
        print(f"Not found, and left out: {', '.join(missing)}")
    print(f"{'':26}{'recipe':10} error  median (us)  p99 (us)  items/s a core  speedup")
    for name, sizes in BATCHES.items():
        if chosen := [items for items in sizes if options.selects(f"{name}/{items}")]:
            _table(name, chosen, runtimes, options)
    return True
