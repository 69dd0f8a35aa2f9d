import platform
import runpy
import subprocess
import sys
from pathlib import Path

import pytest

from scripts.release import index, installed, wheels
from scripts.release.common import ROOT, ReleaseError

NATIVE = f"manylinux_2_17_{platform.machine()}"


@pytest.mark.skipif(sys.platform != "linux", reason="the native wheels are for Linux")
def test_pip_takes_the_native_wheel_of_the_label_from_the_index(make_wheel, tmp_path):
    wanted = make_wheel("1.8.0+cpu", NATIVE)
    make_wheel("1.8.0+cpu")
    make_wheel("1.8.0+rocm", NATIVE)
    make_wheel("1.8.0+cpu.inference", NATIVE)
    index.write_index(wanted.parent)
    url = installed.Check("cpu", str(wanted.parent)).url_of("whl/cpu")
    fetched = installed._fetch_wheel(Path(sys.executable), url, False, tmp_path / "fetched")
    assert fetched.name == wanted.name


def test_a_wheel_that_is_cut_short_is_not_indexed(make_wheel):
    wheel = make_wheel("1.8.0+cpu")
    wheel.write_bytes(wheel.read_bytes()[:-30])
    with pytest.raises(ReleaseError, match="not a whole wheel"):
        index.write_index(wheel.parent)


def test_a_missing_index_names_the_session_that_makes_it(tmp_path):
    with pytest.raises(ReleaseError, match="nox -s wheel"):
        installed.Check("cpu", str(tmp_path)).url_of("whl/cpu")


@pytest.mark.parametrize(
    "version, is_pure, fetches",
    [
        ("2.10.0+cu128", "0", False),
        ("2.16.0", "0", False),
        ("2.9.1", "0", True),
        ("2.40.0", "0", True),
        (None, "0", True),
        (None, "1", False),
    ],
)
def test_an_isolated_build_fetches_pytorch_only_if_it_must(
    version, is_pure, fetches, tmp_path, monkeypatch
):
    if version:
        (headers := tmp_path / "torch/include/torch/csrc/stable").mkdir(parents=True)
        (headers / "tensor_struct.h").touch()
        (record := tmp_path / f"torch-{version}.dist-info").mkdir()
        (record / "METADATA").write_text(f"Name: torch\nVersion: {version}\n")
    arguments = {}
    monkeypatch.setenv("FBGEMM_PURE_PYTHON", is_pure)
    monkeypatch.setattr("setuptools.setup", arguments.update)
    monkeypatch.setattr("sysconfig.get_path", lambda name: str(tmp_path))
    monkeypatch.setitem(sys.modules, "torch", None)
    runpy.run_path(str(ROOT / "setup.py"))
    assert bool(arguments["setup_requires"]) == fetches


def test_the_size_budget(tmp_path):
    with (package := tmp_path / "large.whl").open("wb") as file:
        file.truncate(10_000_000)
        wheels.check_size(package)
        file.truncate(10_000_001)
    with pytest.raises(ReleaseError, match="10,000,001 bytes"):
        wheels.check_size(package)


@pytest.mark.parametrize(
    "body, cause",
    [("pass", None), ("pytest.skip()", "no test ran"), ("assert False", "status 1")],
)
def test_a_check_passes_only_if_a_test_did(body, cause, tmp_path, monkeypatch):
    monkeypatch.setenv("PYTEST_DISABLE_PLUGIN_AUTOLOAD", "1")
    (tmp_path / "test_one.py").write_text(f"import pytest\ndef test_one(): {body}\n")
    if cause is None:
        assert installed.run_tests(sys.executable, tmp_path) == 1
    else:
        with pytest.raises(ReleaseError, match=cause):
            installed.run_tests(sys.executable, tmp_path)


def install_torch(monkeypatch, **settings):
    for name in ("CHANNEL", "VERSION", "PLATFORM"):
        monkeypatch.setenv(f"FBGEMM_TORCH_{name}", settings.get(name.lower(), ""))
    monkeypatch.setenv("FBGEMM_TORCH_INDEX", "mirror")
    command = (ROOT / "scripts/install-torch", "stand-in")
    return subprocess.run(command, text=True, capture_output=True, check=False)


@pytest.mark.parametrize(
    "settings, arguments",
    [
        ({}, "torch==2.13.0;python_version<'3.15' torch;python_version>='3.15'"),
        ({"channel": "release", "version": "2.10"}, "--index-url mirror/cpu torch==2.10.*"),
        ({"channel": "nightly"}, "--index-url mirror/nightly/cpu --pre --upgrade torch"),
        (
            {"channel": "test", "version": "2.14.0", "platform": "cu130"},
            "--index-url mirror/test/cu130 --pre --upgrade torch==2.14.0",
        ),
    ],
)
def test_the_chosen_pytorch_is_asked_for(settings, arguments, stand_in, monkeypatch):
    calls = stand_in("stand-in")
    assert install_torch(monkeypatch, **settings).returncode == 0
    assert [call[5:] for call in calls()] == [["pip>=25"], arguments.split()]


def test_an_unknown_channel_installs_nothing(stand_in, monkeypatch):
    calls = stand_in("stand-in")
    done = install_torch(monkeypatch, channel="stable")
    assert done.returncode and "not 'stable'" in done.stderr and not calls()
