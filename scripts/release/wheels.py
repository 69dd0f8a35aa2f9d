"""Builds the sdist, and every wheel from one unpacked copy of it, so the C++ is compiled once."""

import os
import platform
import re
import shutil
import sys
import zipfile
from collections.abc import Sequence
from pathlib import Path

from .common import DIST, ROOT, VARIANTS, ReleaseError, empty_folder, run, tools_beside
from .index import write_index

SIZE_BUDGET = 10_000_000
# What setup.py is told, for each wheel of a target.
TARGETS: dict[str, list[dict[str, str]]] = {
    **{variant: [{"FBGEMM_VARIANT": variant}] for variant in VARIANTS},
    "inference": [{"FBGEMM_INFERENCE_ONLY": "1"}],
    "pure": [{"FBGEMM_VARIANT": variant, "FBGEMM_PURE_PYTHON": "1"} for variant in VARIANTS],
}

_WORK = ROOT / "build" / "release"
_DEFAULTS = {"FBGEMM_VARIANT": "cpu", "FBGEMM_INFERENCE_ONLY": "0", "FBGEMM_PURE_PYTHON": "0"}
if sys.platform == "darwin":
    # As PyTorch's own wheels. Python's default would claim Intel's processors too.
    _DEFAULTS |= {"MACOSX_DEPLOYMENT_TARGET": "14.0", "_PYTHON_HOST_PLATFORM": "macosx-14.0-arm64"}
_OUR_TOOLS = tools_beside(Path(sys.executable))
# `import torch` loads these. A second OpenMP runtime would bring a second pool of threads.
_FROM_TORCH = ("libtorch.so", "libtorch_cpu.so", "libc10.so", "libgomp.so.1")


def check_size(package: Path) -> None:
    if (size := package.stat().st_size) > SIZE_BUDGET:
        raise ReleaseError(f"{package.name} has {size:,} bytes, and the budget is {SIZE_BUDGET:,}")


def _build(kind: str, source: Path, **settings: str) -> Path:
    output = empty_folder(_WORK / "built")
    # This environment's torch supplies the headers, whichever release it is.
    options = ("--no-isolation", "--skip-dependency-check", "--outdir", output)
    command = (sys.executable, "-m", "build", f"--{kind}", *options, source)
    run(*command, cwd=_WORK, quiet=True, env=_OUR_TOOLS | _DEFAULTS | settings)
    (package,) = output.iterdir()
    return package


def _repair(wheel: Path) -> Path:
    """Has auditwheel prove that the wheel runs on glibc 2.28, and tag it so."""
    output = empty_folder(_WORK / "repaired")
    options = [f"--exclude={name}" for name in _FROM_TORCH]
    options += [f"--plat=manylinux_2_28_{platform.machine()}", f"--wheel-dir={output}"]
    run(sys.executable, "-m", "auditwheel", "repair", *options, wheel, quiet=True, env=_OUR_TOOLS)
    (repaired,) = output.iterdir()
    with zipfile.ZipFile(repaired) as archive:
        if copies := [name for name in archive.namelist() if re.search(r"\.libs/.", name)]:
            raise ReleaseError(f"{wheel.name} needs libraries that torch does not bring: {copies}")
    return repaired


def _keep(package: Path) -> None:
    check_size(package)
    shutil.copy2(package, DIST)
    print(f"dist/{package.name}: {package.stat().st_size / 1e6:.2f} MB", flush=True)


def build_wheels(targets: Sequence[str]) -> None:
    """Replaces dist/ with the sdist, the wheels of `targets`, and their indexes."""
    is_linux = sys.platform == "linux"
    needs_gcc = is_linux and set(targets) != {"pure"}
    toolchain = run(ROOT / "scripts" / "toolchain", quiet=True) if needs_gcc else ""
    cmake_arguments = f"{toolchain.strip()} {os.environ.get('CMAKE_ARGS', '')}"
    empty_folder(DIST)
    empty_folder(_WORK)
    sdist = _build("sdist", ROOT)
    _keep(sdist)
    run("tar", "--extract", "--file", sdist, cwd=empty_folder(_WORK / "source"))
    (source,) = (_WORK / "source").iterdir()
    for target in targets:
        for settings in TARGETS[target]:
            wheel = _build("wheel", source, CMAKE_ARGS=cmake_arguments, **settings)
            _keep(_repair(wheel) if is_linux and target != "pure" else wheel)
    write_index(DIST)
