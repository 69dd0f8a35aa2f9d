"""Installs a package in a clean environment, away from the checkout, and tests it there."""

import os
import shutil
import sys
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from urllib.parse import quote
from urllib.request import urlretrieve
from xml.etree import ElementTree

from .common import DIST, NAME, ROOT, VARIANTS, ReleaseError, conda_environment, pip, run

# After tests/smoke.py has run every native kernel, these add C++ exceptions and stored formats.
QUICK_TESTS = (
    "tests/test_installation.py",
    "tests/tbe/test_bad_input.py",
    "tests/tbe/test_saving.py",
    "tests/gemm/test_stored_weights.py",
)
INFERENCE_TESTS = (
    "tests/test_installation.py",
    "tests/tbe/test_inference.py",
    "tests/gemm/test_modules.py",
    "tests/serving/test_requests.py",
)
KERNEL_TESTS = (
    "tests/test_operators.py",
    "tests/tbe/test_optimizers.py",
    "tests/gemm/test_products.py",
    "tests/serving/test_file.py",
)
INTERPRETED_TRITON = "triton==3.7.1"


@dataclass(frozen=True)
class Check:
    target: str
    source: str = str(DIST)
    is_conda: bool = False
    python: str | None = None
    packages: Sequence[str] = ()
    is_quick: bool = False
    runs_example: bool = False
    runs_interpreter: bool = False
    pytest_arguments: Sequence[str] = ()

    @property
    def is_published(self) -> bool:
        return "://" in self.source

    def url_of(self, path: str) -> str:
        if self.is_published:
            return f"{self.source.rstrip('/')}/{path}"
        if not (folder := Path(self.source).resolve() / path).is_dir():
            session = "conda" if self.is_conda else "wheel"
            raise ReleaseError(f"{folder} does not exist. `nox -s {session}` makes it")
        return folder.as_uri()

    @property
    def label(self) -> str:
        return {"inference": "cpu.inference", "pure": "cpu"}.get(self.target, self.target)

    @property
    def tests(self) -> Sequence[str]:
        if self.target == "inference":
            return INFERENCE_TESTS
        return QUICK_TESTS if self.is_quick else ()


@contextmanager
def _scratch_folder() -> Iterator[Path]:
    with tempfile.TemporaryDirectory(prefix="fbgemm-") as name:
        yield Path(name).resolve()


def _copy_tests(source: Path, scratch: Path) -> None:
    """Copies the tests and what they read, but neither of our packages."""
    skipped = shutil.ignore_patterns("__pycache__", "generated", "release")
    for folder in ("tests", "docs", "fbgemm_cpu/tests/stored", "fbgemm_gpu/csrc/libtorch"):
        shutil.copytree(source / folder, scratch / folder, ignore=skipped, dirs_exist_ok=True)
    for file in ("pyproject.toml", "README.md"):
        shutil.copy(source / file, scratch)


def _published_source(check: Check, version: str, scratch: Path) -> Path:
    """Unpacks the sdist of a published version, whose tests the checkout may have outgrown."""
    name = f"fbgemm_gpu-{version.partition('+')[0]}+cpu"
    url = check.url_of(quote(f"{name}.tar.gz"))
    try:
        urlretrieve(url, scratch / "sdist.tar.gz")
    except OSError as error:
        raise ReleaseError(f"{url} could not be fetched: {error}") from error
    run("tar", "-xf", "sdist.tar.gz", cwd=scratch)
    return scratch / name


def _installed_version(python: Path, scratch: Path) -> str:
    script = f"import importlib.metadata as m; print(m.version({NAME!r}))"
    return run(python, "-c", script, cwd=scratch, quiet=True).strip()


def _environment(prefix: Path, version: str | None, *ours: str, channel: str | None = None) -> Path:
    """Makes an environment with the chosen PyTorch, and returns its interpreter."""
    python = prefix / "bin" / "python"
    if channel or os.environ.get("FBGEMM_TORCH_CHANNEL") == "conda-forge":
        torch = f"pytorch={os.environ.get('FBGEMM_TORCH_VERSION') or '2.13.0'}"
        version = version or "{}.{}".format(*sys.version_info)
        conda_environment(prefix, f"python={version}", "pip", torch, *ours, first_channel=channel)
        return python
    base = shutil.which(f"python{version}") if version else sys.executable
    if base is None:
        raise ReleaseError(f"python{version} is not on PATH")
    run(base, "-m", "venv", prefix)
    # Compiling all of PyTorch's modules takes longer than the quick tests.
    run(ROOT / "scripts" / "install-torch", python, "--no-compile")
    return python


def _fetch_wheel(python: Path, index: str, is_pure: bool, folder: Path) -> Path:
    folder.mkdir()
    options = [
        "--no-deps",
        "--pre",
        "--only-binary=:all:",
        "--index-url",
        index,
        f"--dest={folder}",
    ]
    options += ["--platform=any"] if is_pure else []
    # Any other source that pip is set up for could offer Meta's package of this name.
    only_ours = {"PIP_EXTRA_INDEX_URL": index, "PIP_FIND_LINKS": str(folder)}
    pip(python, "download", *options, NAME, env=only_ours)
    (wheel,) = folder.iterdir()
    if wheel.name.endswith("-any.whl") != is_pure:
        raise ReleaseError(f"{index} has no native wheel for this machine, only {wheel.name}")
    return wheel


def _install(check: Check, scratch: Path) -> Path:
    packages = [*check.packages, *[INTERPRETED_TRITON] * check.runs_interpreter]
    if check.is_conda:
        if check.target not in VARIANTS:
            raise ReleaseError(f"there are conda packages for {', '.join(VARIANTS)} only")
        ours, channel = f"{NAME}=*={check.target}_*", check.url_of("conda")
        python = _environment(scratch / "env", check.python, ours, channel=channel)
        requirement = f"{NAME}[test]=={_installed_version(python, scratch)}"
    else:
        index = check.url_of(f"whl/{check.label}")
        python = _environment(scratch / "env", check.python)
        wheel = _fetch_wheel(python, index, check.target == "pure", scratch / "wheel")
        requirement = f"{wheel}[test]"
    pip(python, "install", "--no-compile", requirement, *packages)
    return python


def run_tests(python: str | Path, folder: Path, *arguments: str) -> int:
    """Runs pytest in `folder`, and returns how many tests passed. None is a failure."""
    report = folder / "report.xml"
    report.unlink(missing_ok=True)
    run(python, "-m", "pytest", "-q", f"--junitxml={report}", *arguments, cwd=folder)
    cases = ElementTree.parse(report).iter("testcase") if report.exists() else ()
    if not (passed := sum(case.find("skipped") is None for case in cases)):
        raise ReleaseError("no test ran: all were skipped, or only listed")
    return passed


def _smoke(python: Path, scratch: Path, trains: bool = True) -> None:
    run(python, "-m", "tests.smoke", "--installed", cwd=scratch)
    if trains:
        run_tests(python, scratch, "tests/test_manual.py", "-k", "README")


def check_package(check: Check) -> None:
    with _scratch_folder() as scratch:
        python = _install(check, scratch)
        source = ROOT
        if check.is_published:
            source = _published_source(check, _installed_version(python, scratch), scratch)
        _copy_tests(source, scratch)
        run(python, "-m", "pip", "check", cwd=scratch)
        run(python, "-m", "fbgemm_gpu", cwd=scratch)
        _smoke(python, scratch, trains=check.target != "inference")
        passed = run_tests(python, scratch, *check.tests, *check.pytest_arguments)
        if check.runs_interpreter:
            passed += run_tests(python, scratch, "tests/triton", "--device=interpreter")
        if check.runs_example:
            run(python, "docs/examples/movielens.py", cwd=scratch)
    print(f"The installed {check.target} package passed {passed} tests.")


def check_source_installs() -> None:
    """Installs from the folder and from Git's HEAD. Wheels cover the third way, the sdist."""
    with _scratch_folder() as scratch:
        _copy_tests(ROOT, scratch)
        python = _environment(scratch / "env", None)
        pip(python, "install", "--no-compile", "numpy", "pytest", "hypothesis")
        for source in (str(ROOT), f"git+{ROOT.as_uri()}"):
            pip(python, "install", "--no-compile", source)
            _smoke(python, scratch)
            pip(python, "uninstall", "--yes", NAME)


def check_clang_build(is_quick: bool) -> None:
    """Builds with the compiler that macOS has, against this environment's PyTorch."""
    python = Path(sys.executable)
    options = "-DCMAKE_CXX_FLAGS=-Werror" + " -DCMAKE_CXX_FLAGS_RELEASE=-O0" * is_quick
    with _scratch_folder() as scratch:
        env = {"CXX": os.environ.get("CLANGXX", "clang++"), "CMAKE_ARGS": options}
        pip(python, "install", "--no-build-isolation", "--no-deps", "-t", scratch, ROOT, env=env)
        _copy_tests(ROOT, scratch)
        passed = run_tests(python, scratch, *QUICK_TESTS, *KERNEL_TESTS)
    print(f"Built with Clang, the library passed {passed} tests.")
