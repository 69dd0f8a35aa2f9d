"""Compiles, for a GPU that need not be here, the kernels that `workloads` launch.

Run as `python -m tests.triton.compiler [all | TARGET...]`. By default one GPU of each maker gets
every form of each kernel, and the others its first. The launchers run on meta tensors, so any wait
for a value on the device fails here too.
"""

import os
import re
import subprocess
import sys
import tempfile
from concurrent.futures import ProcessPoolExecutor

import triton
from triton.backends.compiler import GPUTarget

from fbgemm_gpu.kernels import _target
from tests.triton import workloads

TARGETS = {
    "sm_80": GPUTarget("cuda", 80, 32),
    "sm_90": GPUTarget("cuda", 90, 32),
    "sm_100": GPUTarget("cuda", 100, 32),
    "gfx90a": GPUTarget("hip", "gfx90a", 64),
    "gfx942": GPUTarget("hip", "gfx942", 64),
}
WIDE_LOAD = re.compile(r"ld\.global\S*\.(v4\.b32|v2\.b64)|(global|buffer)_load_dwordx4")


class Driver:
    """As much of a driver as Triton asks for before it loads a kernel."""

    def __init__(self, name):
        self.name = name

    def get_current_device(self):
        return self.name

    def get_current_stream(self, device):
        return 0

    def get_current_target(self):
        return TARGETS[self.name]


def spilled_bytes(binary):
    if "amdgcn" in binary.asm:
        return 4 * int(re.search(r"\.vgpr_spill_count:\s+(\d+)", binary.asm["amdgcn"])[1])
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(binary.asm["cubin"])
        file.flush()
        command = triton.knobs.nvidia.cuobjdump.path, "-res-usage", file.name
        usage = subprocess.check_output(command, text=True)
    return sum(map(int, re.search(r"STACK:(\d+).*LOCAL:(\d+)", usage).groups()))


def row_loads(binary):
    """The instructions that load the units of rows, found by their source file.

    Their lines would not do: Triton 3.9 numbers those otherwise.
    """
    text = binary.asm.get("ptx") or binary.asm["amdgcn"]
    files = re.findall(r'\.file\s+(\d+)\s.*tbe(?:/|" ")_codecs\.py', text)
    loads, is_ours = [], False
    for line in text.splitlines():
        if place := re.match(r"\s*\.loc\s+(\d+)", line):
            is_ours = place[1] in files
        elif is_ours and (load := re.search(r"ld\.global\S*|(global|buffer)_load\S*", line)):
            loads.append(load[0])
    return loads


def faults_of(function, binary, constants):
    if ".tbe." not in function.__module__:
        return
    if spilled := spilled_bytes(binary):
        yield f"spills {spilled} bytes"
    codec = constants.get("CODEC")
    # Codes that follow a scale and bias are not aligned, whatever their row is.
    if codec and not codec.scale_bytes and min(codec.align, codec.units_align) == 16:
        loads = row_loads(binary)
        if not loads or not all(map(WIDE_LOAD.match, loads)):
            yield f"reads aligned rows with {sorted(set(loads))}"


def check(target, every_form=True):
    """Returns the faults found."""
    triton.runtime.driver.set_active(Driver(target))
    _target.target_of.cache_clear()
    faults, seen, compiled, started = [], set(), set(), sum(os.times()[:4])

    def compile_only(function, grid):
        def call(*args, **constants):
            if function in compiled and not every_form:
                return
            binary = function.warmup(*args, grid=grid, **constants)
            if binary.hash not in seen:
                seen.add(binary.hash)
                compiled.add(function)
                for fault in faults_of(function, binary, constants):
                    faults.append(f"{target}: {function.__name__} {constants} {fault}")

        return call

    triton.JITFunction.__getitem__ = compile_only
    workloads.run()
    missed = set(workloads.kernels()) - compiled
    faults += [f"{target}: no workload launches {function.__name__}" for function in missed]
    seconds = sum(os.times()[:4]) - started
    print(
        f"{target}: {len(seen)} forms of {len(compiled)} kernels, {seconds:.0f} s of CPU",
        flush=True,
    )
    return faults


if __name__ == "__main__":
    assert not os.environ.get("TRITON_INTERPRET"), "the interpreter compiles nothing"
    named, everyone = sys.argv[1:], list(TARGETS)[::-1]  # AMD's take longest
    targets = dict.fromkeys(everyone if named == ["all"] else named or ["gfx942", "sm_90"], True)
    targets |= {} if named else {name: False for name in everyone if name not in targets}
    with ProcessPoolExecutor(min(len(os.sched_getaffinity(0)), len(targets))) as pool:
        faults = [fault for found in pool.map(check, targets, targets.values()) for fault in found]
    sys.exit("\n".join(faults) or None)
