"""What keeps calls out of Python. tests/libtorch has the C++ program itself."""

import subprocess
import sys

import pytest
import torch

from fbgemm_gpu import _script_classes
from tests.support import NAMES, NATIVE

pytestmark = pytest.mark.skipif(_script_classes.WHY_MISSING is not None, reason="no classes")
LIBRARY = _script_classes._PATH.with_name("libfbgemm_libtorch.so")


def test_every_public_operator_has_a_native_kernel_or_is_decomposed_on_export():
    has_kernel, key = torch._C._dispatch_has_kernel_for_dispatch_key, "CompositeImplicitAutograd"
    others = [name for name in NAMES if name not in NATIVE and not name.startswith("_")]
    assert [name for name in others if not has_kernel(f"fbgemm::{name}", key)] == []


def test_the_library_alone_registers_the_operators():
    script = """if True:
        import sys, torch
        torch.ops.load_library(sys.argv[1])
        print(torch.ops.fbgemm.dense_to_jagged(torch.ones(1, 3), [torch.tensor([0, 2])])[0])
        print(torch.classes.fbgemm.AtomicCounter().get())
        import fbgemm_gpu
    """
    process = subprocess.run(
        [sys.executable, "-c", script, LIBRARY], capture_output=True, text=True
    )
    assert process.stdout == "tensor([1., 1.])\n0\n", process.stderr
    assert "ImportError: another library has registered" in process.stderr


def test_loading_the_library_after_the_import_changes_nothing(capfd):
    before = torch._C._dispatch_dump("fbgemm::dense_to_jagged")
    torch.ops.load_library(LIBRARY)
    assert torch._C._dispatch_dump("fbgemm::dense_to_jagged") == before
    assert capfd.readouterr().err == ""


def test_torchscript_keeps_a_call_whose_schema_hides_its_writes():
    @torch.jit.script
    def initialized(addresses):
        torch.ops.fbgemm.init_address_lookup(addresses, torch.tensor([0, 3]), torch.tensor([2]))
        return addresses

    assert initialized(torch.full((3,), 7)).tolist() == [0, 1, 0]
