"""Times the kernels and, given FBGEMM's own build, compares with it and checks that both agree.

Run it with nothing else on the machine. It exits with 1 if a benchmark fails or a result differs.
"""

import argparse
import subprocess
import sys
from collections import defaultdict

import torch

import fbgemm_gpu
from fbgemm_gpu import _native
from fbgemm_gpu.bench._compare import compare
from fbgemm_gpu.bench._groups import group, group_names
from fbgemm_gpu.bench._measure import Failure, Options, python_command

DEFAULT_GROUPS = ["train", "infer", "threads", "ops"]


def _count(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"must be a whole number of 1 or more, not {text!r}")
    return int(text)


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser("python -m fbgemm_gpu.bench", description=__doc__)
    add = parser.add_argument
    add(
        "benchmarks",
        nargs="*",
        metavar="GROUP[/PREFIX]",
        help=f"all, or any of {', '.join(group_names())} (default: {' '.join(DEFAULT_GROUPS)})",
    )
    add("--peer", metavar="PYTHON", help="the interpreter of an environment with fbgemm-gpu-cpu")
    add("--threads", type=_count, default=torch.get_num_threads())
    add("--rounds", type=_count, default=5, help="timings to take the median of")
    add("--list", action="store_true", help="name the benchmarks and run none")
    return parser


def _summary(name: str) -> str:
    return f"{name}: {(group(name).__doc__ or '').splitlines()[0]}"


def _rows(name: str) -> list[str]:
    module = group(name)
    return list(getattr(module, "WORKLOADS", None) or getattr(module, "ROWS", []))


def _select(benchmarks: list[str]) -> dict[str, list[str]]:
    """The prefixes that were asked for in each group."""
    prefixes = defaultdict(list)
    for benchmark in group_names() if "all" in benchmarks else benchmarks:
        name, _, prefix = benchmark.partition("/")
        if name not in group_names():
            raise ValueError(f"there is no group {name!r}, only {', '.join(group_names())}")
        if prefix and _rows(name) and not any(row.startswith(prefix) for row in _rows(name)):
            raise ValueError(f"{name} has no {prefix!r}, only {', '.join(_rows(name))}")
        prefixes[name].append(prefix)
    return prefixes


def _peer_version(peer: str) -> str:
    script = (
        "import fbgemm_gpu, torch; print(fbgemm_gpu.__version__, 'on torch', torch.__version__)"
    )
    try:
        done = subprocess.run([*python_command(peer), "-c", script], capture_output=True, text=True)
    except OSError as error:
        raise ValueError(f"--peer must be a Python, such as ENV/bin/python: {error}") from error
    if done.returncode:
        reason = done.stderr.strip().rpartition("\n")[2]
        raise ValueError(f"--peer {peer} cannot import fbgemm_gpu: {reason}")
    return done.stdout.strip().rpartition("\n")[2]


def main(arguments: list[str] | None = None) -> int:
    parser = _parser()
    args = parser.parse_args(arguments)
    try:
        selected = _select(args.benchmarks or (["all"] if args.list else DEFAULT_GROUPS))
        peer = f"; the peer is {_peer_version(args.peer)}" if args.peer else ""
    except ValueError as error:
        parser.error(str(error))
    if args.list:
        for name in selected:
            print(_summary(name), *(f"  {name}/{row}" for row in _rows(name)), sep="\n")
        return 0

    torch.set_num_threads(args.threads)
    machine = f"{_native.instruction_set()}, {args.threads} thread{'s' * (args.threads > 1)}"
    print(f"fbgemm_gpu {fbgemm_gpu.__version__} on torch {torch.__version__}, {machine}{peer}")
    succeeded = True
    for name, prefixes in selected.items():
        print(f"\n{_summary(name)}", flush=True)
        options = Options(args.threads, args.rounds, args.peer, tuple(prefixes))
        run = getattr(group(name), "run", None)
        try:
            succeeded &= run(options) if run else compare(name, options)
        except Failure as error:
            print(f"FAILED: {error}", flush=True)
            succeeded = False
    return 0 if succeeded else 1


if __name__ == "__main__":
    sys.exit(main())
