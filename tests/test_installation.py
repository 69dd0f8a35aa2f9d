"""What holds for any installed build, and what a user sees when its library will not load."""

import ctypes
import importlib.metadata
import os
import platform
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import fbgemm_cpu
import fbgemm_gpu
from fbgemm_gpu import _native, _script_classes, _version, deploy
from fbgemm_gpu import split_table_batched_embeddings_ops_training as training
from fbgemm_gpu.split_table_batched_embeddings_ops_inference import (
    IntNBitTableBatchedEmbeddingBagsCodegen,
)
from tests.support import threads

LIBRARY = Path(fbgemm_gpu.__file__).with_name("libfbgemm_ops.so")
needs_library = pytest.mark.skipif(_version.IS_PURE_PYTHON, reason="this build has no library")
reads_elf = pytest.mark.skipif(sys.platform != "linux", reason="the loader finds these faults")
is_installed = pytest.mark.skipif(not LIBRARY.is_relative_to(sys.prefix), reason="a checkout")


def python(*arguments, **settings):
    command, env = (sys.executable, *arguments), os.environ | settings
    return subprocess.run(command, env=env, text=True, capture_output=True, check=False)


@is_installed
def test_the_package_is_what_its_metadata_says():
    package = importlib.metadata.distribution("fbgemm-gpu")
    label = fbgemm_gpu.__variant__ + ".inference" * _version.IS_INFERENCE_ONLY
    assert package.version == f"{fbgemm_gpu.__version__}+{label}"
    assert ("py3-none-any" in package.read_text("WHEEL")) == _version.IS_PURE_PYTHON
    assert LIBRARY.exists() == _native.IS_LOADED != _version.IS_PURE_PYTHON
    needs_triton = any(line.startswith("triton") for line in package.requires)
    assert needs_triton == (fbgemm_gpu.__variant__ == "cuda")


@is_installed
@needs_library
def test_a_cpp_program_serves_a_model_with_what_the_package_holds(tmp_path):
    model, x = torch.nn.Sequential(torch.nn.Linear(4, 2)), torch.randn(3, 4)
    deploy.optimize(model, x).save(tmp_path / "model")
    headers, libraries = Path(fbgemm_cpu.__file__).parent, LIBRARY.parent
    source, program = headers / "example/serve.cpp", tmp_path / "serve"
    paths = f"-I{headers / 'include'}", f"-Wl,-rpath,{libraries}"
    linked = LIBRARY.with_name("libfbgemm_serve.so")
    subprocess.run(["c++", "-std=c++20", source, *paths, linked, "-o", program], check=True)

    def serve(request):
        (tmp_path / "request").write_text(f"input {' '.join(map(str, request.tolist()))}")
        command = program, tmp_path / "model", tmp_path / "request"
        return subprocess.run(command, text=True, capture_output=True, check=False)

    scores = serve(x.flatten()).stdout.partition("3 items:")[2].split()
    torch.testing.assert_close(torch.tensor([*map(float, scores)]), model(x).flatten()[:5])
    refused = serve(x.flatten()[1:])
    assert refused.returncode == 1 and "error: " in refused.stderr


@needs_library
def test_only_another_release_of_pytorch_keeps_the_script_classes_out():
    why = _script_classes.WHY_MISSING
    assert why is None or "was built for torch 2." in why


@reads_elf
@pytest.mark.skipif(_script_classes.WHY_MISSING is not None, reason="no classes")
def test_a_damaged_library_of_classes_is_passed_over(tmp_path):
    data = _script_classes._PATH.read_bytes()
    (path := tmp_path / "cut.so").write_bytes(data[: _script_classes._STAMP.search(data).end()])
    assert "damaged or cut short" in _script_classes._load(path)


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_a_served_module_is_scripted_without_the_script_classes(monkeypatch):
    monkeypatch.setattr(_script_classes, "WHY_MISSING", "not built")
    monkeypatch.setattr(torch.classes, "fbgemm", None, raising=False)
    spec = ("", 10, 4, training.SparseType.INT8, training.EmbeddingLocation.HOST)
    tables = IntNBitTableBatchedEmbeddingBagsCodegen([spec], device="cpu")
    tables.fill_random_weights()
    request = torch.tensor([3]), torch.tensor([0, 1])
    assert torch.equal(torch.jit.script(tables)(*request), tables(*request))


def test_only_an_inference_build_refuses_to_train():
    spec = (10, 4, training.EmbeddingLocation.HOST, training.ComputeDevice.CPU)
    tables = training.SplitTableBatchedEmbeddingBagsCodegen([spec])
    before = tables.split_embedding_weights()[0].clone()
    loss = tables(torch.tensor([3]), torch.tensor([0, 1])).sum()
    if _version.IS_INFERENCE_ONLY:
        with pytest.raises(NotImplementedError, match="inference-only build"):
            loss.backward()
    else:
        loss.backward()
    assert torch.equal(tables.split_embedding_weights()[0], before) == _version.IS_INFERENCE_ONLY


def test_tables_work_without_the_library():
    done = python("-m", "tests.smoke", "--expect-isa", "plain", FBGEMM_CPU_KERNELS="plain")
    assert done.returncode == 0, done.stderr


def test_an_unknown_choice_of_kernels_is_refused(monkeypatch):
    monkeypatch.setenv("FBGEMM_CPU_KERNELS", "fast")
    with pytest.raises(ImportError, match="must be native or plain, not 'fast'"):
        _native._load()


def for_another_processor(data):
    machine = 183 if platform.machine() == "x86_64" else 62
    return data[:18] + machine.to_bytes(2, "little") + data[20:]


@needs_library
@reads_elf
@pytest.mark.parametrize(
    "spoil, cause",
    [
        (None, "it is missing"),
        (lambda data: b"", "damaged or cut short"),
        (lambda data: data[: len(data) // 2], "damaged or cut short"),
        (for_another_processor, f"and this machine is {platform.machine()}"),
        (lambda data: data.replace(b"GLIBC_2.", b"GLIBC_9."), "runtime is too old.*GLIBC_9"),
        (lambda data: data.replace(b"aoti_torch_", b"aoti_later_"), "lacks a function.*aoti_later"),
        (lambda data: data.replace(b"libgomp.so", b"libgone.so"), "libgone.so"),
    ],
)
def test_a_library_that_will_not_load_gives_one_message(spoil, cause, tmp_path):
    path = tmp_path / LIBRARY.name
    if spoil:
        path.write_bytes(spoil(LIBRARY.read_bytes()))
    with pytest.raises(ImportError, match=f"{cause}.*FBGEMM_CPU_KERNELS=plain") as caught:
        _native._open(path)
    assert caught.value.__context__ is None


@needs_library
def test_an_old_pytorch_is_named(monkeypatch):
    monkeypatch.setattr(torch, "__version__", type(torch.__version__)("2.9.1+cpu"))
    with pytest.raises(ImportError, match=r"needs torch 2\.10 or later, not 2\.9\.1"):
        _native._open(LIBRARY)


@needs_library
def test_the_kernels_share_the_threads_of_pytorch():
    """A second OpenMP runtime would bring a second pool, deaf to torch.set_num_threads."""
    runtime = _native._library if sys.platform == "linux" else ctypes.CDLL(None)
    for count in (3, 1):
        with threads(count):
            assert runtime.omp_get_max_threads() == count
