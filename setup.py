"""Drives CMake to build the native library. The rest of the metadata is in pyproject.toml.

docs/install.md lists the environment variables that choose what is built.
"""

import importlib.util
import os
import re
import runpy
import shlex
import shutil
import subprocess
import sys
import sysconfig
from importlib import metadata
from pathlib import Path

from setuptools import Extension, setup
from setuptools.command.bdist_wheel import bdist_wheel
from setuptools.command.build_ext import build_ext
from setuptools.command.build_py import build_py
from setuptools.command.sdist import sdist

ROOT = Path(__file__).resolve().parent
LIBRARIES = "libfbgemm_*.so"
VERSION_FILE = "fbgemm_gpu/_version.py"
CHECKOUT = runpy.run_path(str(ROOT / VERSION_FILE))
# The releases whose headers are known to compile, and the one that is fetched for lack of those.
KNOWN_TORCH = r"2\.1[0-6]\."
FETCHED_TORCH = "torch==2.13.0" if sys.version_info < (3, 15) else "torch>=2.15"
# ROCm's Triton is on PyTorch's own index alone, and PyTorch's ROCm builds require it themselves.
VARIANT_REQUIREMENTS = {"cpu": [], "cuda": ["triton>=3.6; sys_platform == 'linux'"], "rocm": []}


def choice(name: str, *allowed: str, default: str) -> str:
    value = os.environ.get(name) or default
    if value not in allowed:
        raise SystemExit(f"{name} must be one of {', '.join(allowed)}, not {value!r}")
    return value


VERSION = os.environ.get("FBGEMM_VERSION") or CHECKOUT["VERSION"]
VARIANT = choice("FBGEMM_VARIANT", *VARIANT_REQUIREMENTS, default=CHECKOUT["VARIANT"])
IS_INFERENCE_ONLY = choice("FBGEMM_INFERENCE_ONLY", "0", "1", default="0") == "1"
CAN_COMPILE = sys.platform in ("linux", "darwin")
IS_PURE_PYTHON = choice("FBGEMM_PURE_PYTHON", "0", "1", default="0" if CAN_COMPILE else "1") == "1"
STAMP = {
    "VERSION": VERSION,
    "VARIANT": VARIANT,
    "IS_INFERENCE_ONLY": IS_INFERENCE_ONLY,
    "IS_PURE_PYTHON": IS_PURE_PYTHON,
}


def write_stamp(folder: str, *names: str) -> None:
    text = (ROOT / VERSION_FILE).read_text()
    for name in names:
        text = re.sub(rf"(?m)^{name} = .*$", f"{name} = {STAMP[name]!r}", text)
    target = Path(folder) / VERSION_FILE
    # An sdist's files are hard links to the checkout's.
    target.unlink(missing_ok=True)
    target.write_text(text)


def torch_folder() -> Path | None:
    """The build's own PyTorch, or else that of the environment from which pip has isolated it.

    The result runs on any release, but its second library only on the one it was built with.
    """
    if (spec := importlib.util.find_spec("torch")) and spec.origin:
        folder = Path(spec.origin).parent
    else:
        folder = Path(sysconfig.get_path("platlib")) / "torch"
        found = next(metadata.distributions(name="torch", path=[str(folder.parent)]), None)
        if not (found and re.match(KNOWN_TORCH, found.version)):
            return None
    return folder if (folder / "include/torch/csrc/stable/tensor_struct.h").exists() else None


def find_tool(name: str) -> str | None:
    # An environment that was never activated keeps its tools beside its interpreter.
    return shutil.which(name) or shutil.which(name, path=str(Path(sys.executable).parent))


def copy_libraries(source: Path, target: Path) -> None:
    target.mkdir(parents=True, exist_ok=True)
    # Writing over a library would crash the processes that have it loaded.
    for old in target.glob(LIBRARIES):
        old.unlink()
    for library in source.glob(LIBRARIES):
        shutil.copy2(library, target)


class BuildWithCMake(build_ext):
    def get_ext_filename(self, fullname: str) -> str:
        return os.path.join(*fullname.split(".")) + ".so"

    def build_extension(self, ext: Extension) -> None:
        cmake, ninja = find_tool("cmake"), find_tool("ninja")
        if cmake is None or ninja is None:
            raise SystemExit("The build needs CMake and Ninja: pip install cmake ninja")
        # pip gives each editable build a new folder, in which nothing could be reused.
        folder = ROOT / "build/editable" if self.editable_mode else Path(self.build_temp).resolve()
        folder.mkdir(parents=True, exist_ok=True)
        # The cache would remember the tools of an isolated build environment that is gone.
        (folder / "CMakeCache.txt").unlink(missing_ok=True)
        options = [
            f"-DCMAKE_MAKE_PROGRAM={ninja}",
            f"-DTORCH_FOLDER={self.steady_torch_folder(folder)}",
            f"-DFBGEMM_INFERENCE_ONLY={int(IS_INFERENCE_ONLY)}",
            *shlex.split(os.environ.get("CMAKE_ARGS", "")),
        ]
        # With relative paths, ccache can serve a copy of the source in any other folder.
        env = os.environ | {"CCACHE_BASEDIR": str(ROOT)}
        for arguments in (["-S", ROOT, "-B", folder, "-G", "Ninja", *options], ["--build", folder]):
            if subprocess.run([cmake, *arguments], check=False, env=env).returncode:
                raise SystemExit(
                    "The C++ did not build: see above. It needs GCC 12, Clang 14 or Xcode 16.3. "
                    "With FBGEMM_PURE_PYTHON=1 nothing is compiled, and operators run slowly."
                )
        copy_libraries(folder, Path(self.get_ext_fullpath(ext.name)).parent)

    def steady_torch_folder(self, folder: Path) -> Path:
        """pip puts torch somewhere new for each build. Through a link, ccache sees one path."""
        if (found := torch_folder()) is None:
            raise SystemExit(
                "The build needs the headers of torch 2.10 or later. Install it, or leave out "
                "--no-build-isolation, and pip fetches them."
            )
        link = folder / "torch"
        link.unlink(missing_ok=True)
        link.symlink_to(found)
        return link

    def copy_extensions_to_source(self) -> None:
        copy_libraries(Path(self.build_lib) / "fbgemm_gpu", ROOT / "fbgemm_gpu")


class StampedModules(build_py):
    def run(self) -> None:
        super().run()
        if not self.editable_mode:
            write_stamp(self.build_lib, *STAMP)
        elif changed := [name for name, value in STAMP.items() if value != CHECKOUT[name]]:
            raise SystemExit(
                f"An editable install runs {VERSION_FILE} as it is, and cannot change "
                f"{', '.join(changed)}. Install without -e."
            )


class StampedSource(sdist):
    def make_release_tree(self, base_dir: str, files: list[str]) -> None:
        super().make_release_tree(base_dir, files)
        write_stamp(base_dir, "VERSION", "VARIANT")


class WheelForAnyPython(bdist_wheel):
    """The library uses no Python C API, so one wheel serves every interpreter."""

    def get_tag(self) -> tuple[str, str, str]:
        return "py3", "none", super().get_tag()[2]


setup(
    version=f"{VERSION}+{VARIANT}{'.inference' * IS_INFERENCE_ONLY}",
    setup_requires=[] if IS_PURE_PYTHON or torch_folder() else [FETCHED_TORCH],
    install_requires=["torch>=2.10", "numpy", *VARIANT_REQUIREMENTS[VARIANT]],
    ext_modules=[] if IS_PURE_PYTHON else [Extension("fbgemm_gpu.libfbgemm_ops", sources=[])],
    cmdclass={
        "bdist_wheel": WheelForAnyPython,
        "build_ext": BuildWithCMake,
        "build_py": StampedModules,
        "sdist": StampedSource,
    },
)
