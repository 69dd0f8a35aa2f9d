"""Calls operators on corrupt input, in a process of its own that announces each call first.

It reads lines of "NAME ROUNDS". To repeat a failure, in a debugger say:

    echo invert_permute 2 | python -m tests.corrupt.worker
"""

import ctypes
import json
import mmap
import os
import resource
import signal
import sys
import warnings
from collections import defaultdict
from pathlib import Path
from random import Random

import torch
from torch.utils._pytree import tree_leaves, tree_map_only

from fbgemm_gpu import _native
from fbgemm_gpu.ops._registry import OPERATORS
from tests.cases import cases_of
from tests.corrupt.mutations import mutations
from tests.support import NATIVE, op

CPU_SECONDS_PER_CALL = 20
SPARE_BYTES = 1 << 30
OUT_OF_MEMORY = ("can't allocate memory", "Storage size calculation overflowed", "bad_alloc")

_mprotect = ctypes.CDLL(None).mprotect
_mprotect.argtypes = (ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int)


def copied(tensor, guard=None):
    """A copy with the same strides. With a guard, the page "before" or "after" it is unmapped."""
    if not tensor.numel():
        return tensor.clone()
    span = 1 + sum((n - 1) * step for n, step in zip(tensor.shape, tensor.stride(), strict=True))
    flat = tensor.as_strided([span], [1])
    if guard is None:
        return flat.clone().as_strided(tensor.shape, tensor.stride())
    page = mmap.PAGESIZE
    room = -(-flat.nbytes // page) * page
    memory = mmap.mmap(-1, room + 2 * page, flags=mmap.MAP_PRIVATE)
    start = page if guard == "before" else page + room - flat.nbytes
    copy = torch.frombuffer(memory, dtype=flat.dtype, count=span, offset=start).copy_(flat)
    for fence in (0, page + room):
        assert _mprotect(copy.data_ptr() - start + fence, page, 0) == 0
    return copy.as_strided(tensor.shape, tensor.stride())


def outcome(function, args, guard=None):
    args = tree_map_only(torch.Tensor, lambda tensor: copied(tensor, guard), args)
    torch.manual_seed(0)
    signal.setitimer(signal.ITIMER_PROF, CPU_SECONDS_PER_CALL)
    try:
        return function(*args), args
    except Exception as error:
        return error
    finally:
        signal.setitimer(signal.ITIMER_PROF, 0)


def corrupt_calls(name, rounds, random):
    """Each case as it is, then each mutation of each argument on `rounds` of the cases."""
    arguments = [argument for argument in op(name)._schema.arguments if not argument.kwarg_only]
    suited, costs = defaultdict(list), []
    for number, case in enumerate(cases_of(name)):
        args = [*case.args, *(argument.default_value for argument in arguments[len(case.args) :])]
        args = tree_map_only(torch.Tensor, torch.detach, args)
        costs.append(1000 + sum(x.numel() for x in tree_leaves(args) if torch.is_tensor(x)))
        yield f"case {number}", case, args, None
        for i, (value, argument) in enumerate(zip(args, arguments, strict=True)):
            for mutation in mutations(value, argument, random):
                suited[i, mutation.label].append((number, case, args, mutation))
    for (i, label), choices in suited.items():
        # A case's chance falls with its size, so that large ones do not take all the time.
        choices.sort(key=lambda choice: random.expovariate(1 / costs[choice[0]]))
        for number, case, args, mutation in choices[:rounds]:
            spoilt = [*args[:i], mutation.make(), *args[i + 1 :]]
            yield f"case {number}, {arguments[i].name} {label}", case, spoilt, mutation


def fault_in(name, case, args, actual):
    """Why a result that the kernel returned is wrong, if it is."""
    expected = outcome(OPERATORS[name].plain, args)
    if isinstance(expected, Exception):
        # The twin may need far more memory than the kernel, as when it pads.
        if isinstance(expected, MemoryError) or any(x in str(expected) for x in OUT_OF_MEMORY):
            return None
        return f"it returned, but its twin raised {expected!r}"
    try:
        case.assert_same(actual, expected)
    except AssertionError as error:
        return f"it differs from its twin: {error}"
    return None


def check(name, rounds, say):
    # Two streams, so that every machine makes the same calls.
    random, machine = Random(name), Random(name)
    for label, case, args, mutation in corrupt_calls(name, rounds, random):
        isa = machine.choice(_native.instruction_sets())
        # Guarded memory cannot be resized, which some operators do to their outputs.
        guard = random.choice(["after", "after", "before", None])
        call = f"{name}: {label} ({isa}, guard page {guard})"
        say("call", call)
        with _native.forced_instruction_set(isa):
            actual = outcome(op(name), args, guard)
        if isinstance(actual, Exception):
            if mutation is None and "not resizable" not in str(actual):
                say("fault", f"{call}: a valid call raised {actual!r}")
        elif (
            name in NATIVE and (mutation is None or mutation.comparable) and case.is_defined(*args)
        ):
            say("call", f"the plain twin of {call}")
            if fault := fault_in(name, case, args, actual):
                say("fault", f"{call}: {' '.join(fault.split())[:300]}")


def limit_memory():
    """Makes an absurd size fail to allocate, rather than fill the machine."""
    statm = Path("/proc/self/statm")
    # AddressSanitizer never hands memory back, and has a limit of its own.
    if statm.exists() and "ASAN_OPTIONS" not in os.environ:
        torch.ones(1 << 20).sum()  # starts the threads, whose stacks count as data
        limit = int(statm.read_text().split()[5]) * mmap.PAGESIZE + SPARE_BYTES
        resource.setrlimit(resource.RLIMIT_DATA, (limit, limit))


def main():
    messages = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)
    warnings.simplefilter("ignore")
    torch.set_num_threads(2)
    limit_memory()

    def say(kind, text):
        print(json.dumps([kind, text]), file=messages, flush=True)

    for line in sys.stdin:
        name, rounds = line.split()
        check(name, int(rounds), say)
        say("done", name)


if __name__ == "__main__":
    main()
