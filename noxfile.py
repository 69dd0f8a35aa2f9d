"""The project's checks. `nox --list` names them, and `.ci/run` runs most of them.

Sessions share the `.venv` that `scripts/setup` makes, so that PyTorch is installed and the native
library is built once. The peer, TorchRec and the checks of packages get their own environments.
scripts/install-torch says how to choose the channel and version of PyTorch.
"""

import platform
import sys
from pathlib import Path

import nox

ROOT = Path(__file__).resolve().parent
TOOLS = ROOT / ".venv" / "bin"
PYTHON = TOOLS / "python"
TORCH = "torch==2.13.0"
PEER = "fbgemm-gpu-cpu==1.8.0"
# The release that matches FBGEMM 1.8, and the newest one.
TORCHREC_RELEASES = ("1.8.0", "1.9.2")
# CI runs the first, which is the one that this PyTorch asks for.
TRITON_RELEASES = ["3.7.1", "3.6.0"]
WHEEL_TOOLS = ("auditwheel>=6.2", "build", "patchelf")
# A caller's PYTHONPATH could put the checkout in front of the copy that is meant.
NO_CHECKOUT = {"PYTHONPATH": None}

nox.options.default_venv_backend = "none"

_is_set_up = False


def set_up(session: nox.Session) -> None:
    global _is_set_up
    if not _is_set_up:
        session.run_install(ROOT / "scripts" / "setup", "dev")
        _is_set_up = True


def pip(session: nox.Session, python: Path, *args: str | Path, **env: str) -> None:
    command = (python, "-m", "pip", "--quiet", "--disable-pip-version-check", *args)
    session.run(*command, env={**NO_CHECKOUT, **env})


def environment(session: nox.Session, folder: Path, *packages: str) -> Path:
    """Makes or updates an environment that holds PyTorch and `packages`. Returns its Python."""
    python = folder / "bin" / "python"
    if not python.exists():
        session.run(PYTHON, "-m", "venv", "--clear", "--upgrade-deps", folder)
    pip(session, python, "install", TORCH, "numpy", *packages)
    return python


def overlay(session: nox.Session, name: str, *packages: str) -> Path:
    """Makes or updates an environment that adds `packages` to .venv's. Returns its Python."""
    folder = session.cache_dir.resolve() / name
    python = folder / "bin" / "python"
    if not python.exists():
        session.run(PYTHON, "-m", "venv", "--clear", "--upgrade-deps", folder)
    # Laid over .venv, this finds PyTorch and us installed, so pip fetches neither those nor FBGEMM.
    (shared,), (own,) = (env.glob("lib/*/site-packages") for env in (TOOLS.parent, folder))
    (own / "shared.pth").write_text(f"import site; site.addsitedir({str(shared)!a})\n")
    pip(session, python, "install", *packages)
    return python


def peer_python(session: nox.Session) -> Path:
    """FBGEMM's own CPU build has our import name, so it lives apart."""
    return environment(session, session.cache_dir.resolve() / "peer", PEER)


def release_step(session: nox.Session, *arguments: str) -> None:
    """Runs a step that needs only the standard library, and so no .venv."""
    session.run(sys.executable, "-m", "scripts.release", *arguments)


@nox.session
def tests(session: nox.Session) -> None:
    """Run the tests. Arguments go to pytest."""
    session.run(ROOT / "scripts" / "test", *session.posargs)


@nox.session
def lint(session: nox.Session) -> None:
    """Check the style of all Python and C++, and which layer imports which."""
    set_up(session)
    session.run(TOOLS / "ruff", "check")
    session.run(TOOLS / "ruff", "format", "--check")
    session.run(TOOLS / "lint-imports", "--no-cache")
    sources = [
        path
        for folder in ("fbgemm_cpu", "fbgemm_gpu", "tests", "docs")
        for path in sorted(Path(folder).rglob("*"))
        if path.suffix in (".h", ".cpp")
    ]
    session.log(f"clang-format on {len(sources)} files")
    session.run(TOOLS / "clang-format", "--dry-run", "--Werror", *sources, log=False)


@nox.session
def types(session: nox.Session) -> None:
    """Check the type annotations of the source."""
    set_up(session)
    session.run(TOOLS / "mypy")


@nox.session
def docs(session: nox.Session) -> None:
    """Build the manual into build/docs/html, strictly, and run its examples. Needs Doxygen."""
    set_up(session)
    options = ("--fail-on-warning", "--fresh-env", "--quiet")
    session.run(PYTHON, "-m", "sphinx", "-M", "html", "docs", "build/docs", *options)
    session.run(PYTHON, "-m", "pytest", "-q", "tests/test_manual.py")


@nox.session
def parity(session: nox.Session) -> None:
    """Compare operators and modules with FBGEMM's CPU build. Arguments go to pytest."""
    set_up(session)
    peer = f"--peer={peer_python(session)}"
    session.run(PYTHON, "-m", "pytest", "-q", "tests/parity", peer, *session.posargs)


@nox.session
@nox.parametrize("release", TORCHREC_RELEASES, ids=TORCHREC_RELEASES)
def torchrec(session: nox.Session, release: str) -> None:
    """Train and serve with real TorchRec on two ranks. Arguments go to pytest."""
    set_up(session)
    python = overlay(session, f"torchrec-{release}", f"torchrec=={release}")
    # Without TorchRec nothing would be collected, for which pytest fails too.
    session.run(python, "-m", "pytest", "-q", "tests/torchrec", *session.posargs)


@nox.session
@nox.parametrize("release", TRITON_RELEASES, ids=TRITON_RELEASES)
def triton(session: nox.Session, release: str) -> None:
    """Interpret the GPU kernels, and compile them for five GPUs. Arguments go to pytest."""
    set_up(session)
    # Apart from .venv, where the other checks show that nothing needs Triton.
    folder = session.cache_dir.resolve() / f"triton-{release}"
    if not (folder / "triton").exists():
        pip(session, PYTHON, "install", "--no-deps", "--target", folder, f"triton=={release}")
    env = {"PYTHONPATH": str(folder), "TRITON_CACHE_DIR": str(folder / "compiled")}
    session.run(PYTHON, "-m", "tests.triton", "--device=interpreter", *session.posargs, env=env)
    # CI has no time for every form of a kernel on every GPU.
    named = [] if release == TRITON_RELEASES[0] else ["all"]
    session.run(PYTHON, "-m", "tests.triton.compiler", *named, env=env)


@nox.session
def wheel(session: nox.Session) -> None:
    """Build the sdist, wheels and indexes into dist/. Arguments: targets, --nightly."""
    session.run_install(ROOT / "scripts" / "setup", "--tools")
    pip(session, PYTHON, "install", *WHEEL_TOOLS)
    session.run(PYTHON, "-m", "scripts.release", "wheel", *session.posargs)


@nox.session
def conda(session: nox.Session) -> None:
    """Package the wheels of dist/ as a conda channel in dist/conda. Needs micromamba."""
    release_step(session, "conda")


@nox.session
def installed(session: nox.Session) -> None:
    """Install a built package in a clean environment and test it there. Try `-- --help`."""
    release_step(session, "installed", *session.posargs)


@nox.session
def packaging(session: nox.Session) -> None:
    """Install from the folder and from Git's HEAD, and use each outside the checkout."""
    release_step(session, "packaging")


@nox.session
def clang(session: nox.Session) -> None:
    """Build all native code with Clang, and test it. `-- --quick` leaves it unoptimized."""
    set_up(session)
    session.run(PYTHON, "-m", "scripts.release", "clang", *session.posargs)


@nox.session
def workflows(session: nox.Session) -> None:
    """Check the workflows with actionlint, and the scripts with ShellCheck. Needs micromamba."""
    release_step(session, "workflows")


@nox.session
def emulated(session: nox.Session) -> None:
    """Run the kernels on an emulated Haswell, which has AVX2 but no AVX-512. Needs qemu-user."""
    if platform.machine() != "x86_64":
        session.skip("this build is not for x86-64")
    set_up(session)
    smoke = (PYTHON, "-m", "tests.smoke", "--expect-isa", "avx2")
    session.run("qemu-x86_64", "-cpu", "Haswell", *smoke, env={"FBGEMM_ISA": None})


@nox.session
def sanitize(session: nox.Session) -> None:
    """Run the kernels under the sanitizers. Arguments go to scripts/sanitize."""
    session.run(ROOT / "scripts" / "sanitize", *session.posargs)


def build_and_ctest(session: nox.Session, folder: str, *options: str) -> None:
    set_up(session)
    ninja = f"-DCMAKE_MAKE_PROGRAM={TOOLS / 'ninja'}"
    session.run(TOOLS / "cmake", "-S", "fbgemm_cpu", "-B", folder, "-G", "Ninja", ninja, *options)
    session.run(TOOLS / "cmake", "--build", folder, silent=True)
    session.run(TOOLS / "ctest", "--test-dir", folder, "--output-on-failure", "--parallel", "2")


@nox.session
def cpp(session: nox.Session) -> None:
    """Build the C++ library alone, test it, and build the example on its installed copy."""
    # Unoptimized, it builds far sooner. The Python tests cover the optimized kernels.
    unoptimized = ("-DCMAKE_BUILD_TYPE=Debug", "-DCMAKE_CXX_FLAGS_DEBUG=")
    build_and_ctest(session, "build/ctest", *unoptimized, *session.posargs)


@nox.session
def libtorch(session: nox.Session) -> None:
    """Run scripted and AOTInductor programs in a C++ program. Arguments go to pytest."""
    set_up(session)
    session.run(PYTHON, "-m", "pytest", "-q", "tests/libtorch/test_programs.py", *session.posargs)


@nox.session
def arm(session: nox.Session) -> None:
    """Run the C++ tests on emulated NEON. Needs g++-aarch64-linux-gnu and qemu-user."""
    toolchain = ROOT / "fbgemm_cpu" / "cmake" / "aarch64-qemu.cmake"
    build_and_ctest(session, "build/arm", f"--toolchain={toolchain}")


@nox.session
def minilm(session: nox.Session) -> None:
    """Check that a real sentence encoder keeps its accuracy in int8. It fetches the model."""
    set_up(session)
    session.run(overlay(session, "minilm", "transformers"), "docs/examples/minilm.py")
