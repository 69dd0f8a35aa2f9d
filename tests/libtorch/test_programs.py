"""A C++ program, linked to libfbgemm_libtorch.so, runs what Python saved. `nox -s libtorch`."""

import copy
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves

import fbgemm_gpu
from fbgemm_gpu.split_embedding_configs import SparseType
from tests.cases import cases_of
from tests.deploy.support import DYNAMIC, PRUNED, SERVED, SHAPES, TABLE_OF, arguments, dense
from tests.support import NAMES, op
from tests.tbe.support import request, server, trainer

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore:fbgemm")

# These ask about a GPU's memory or cache, or about Python's environment.
NEEDS_PYTHON = ("uvm", "cuda_mem", "new_", "is_uvm", "lxu_cache_slot", "check_feature_gate")


@pytest.fixture(scope="module")
def serve(tmp_path_factory):
    folder = tmp_path_factory.mktemp("libtorch")
    ours, theirs = Path(fbgemm_gpu.__file__).parent, Path(torch.__file__).parent
    command = [os.environ.get("CXX", "c++"), "-std=c++20", Path(__file__).with_name("serve.cpp")]
    command += [f"-I{theirs}/include", f"-L{theirs}/lib", f"-Wl,-rpath,{theirs}/lib"]
    command += ["-Wl,--no-as-needed", "-ltorch_cpu", "-lc10"]
    command += [f"-L{ours}", f"-Wl,-rpath,{ours}", "-lfbgemm_libtorch", "-o", folder / "serve"]
    subprocess.run(command, check=True)

    def run(script, *package):
        torch.jit.save(script, folder / "script.pt")
        files = folder / "results.pt", folder / "script.pt"
        subprocess.run([folder / "serve", *files, *package], check=True, timeout=120)
        return torch.jit.load(files[0])._c.getattr

    return run


def scripted(source, tensors, model=None):
    class Holder(torch.nn.Module):  # a new class, since its methods stay with it
        pass

    holder = Holder()
    holder.tensors, holder.model = list(tensors), model
    module = torch.jit.script(holder)
    names = {"torch": torch, "annotate": torch.jit.annotate}
    module._c._define(module._concrete_type, source, names.get)
    return module


def literal(value, kind, tensors):
    """`value` in TorchScript. Tensors join the list `tensors`."""
    if isinstance(kind, torch.OptionalType) and value is not None:
        kind = kind.getElementType()
    if isinstance(value, Tensor):
        tensors.append(value)
        return f"t[{len(tensors) - 1}]"
    if isinstance(value, list | tuple):
        items = ", ".join(literal(item, kind.getElementType(), tensors) for item in value)
        return f"annotate({kind.annotation_str}, [{items}])"
    if isinstance(value, torch.device):
        return f"torch.device('{value}')"
    if isinstance(kind, torch.FloatType):
        return f"float('{value}')"
    return repr(int(value) if isinstance(kind, torch.IntType) and isinstance(value, int) else value)


def method_for(method, name, case, tensors):
    """Source that returns the operator's result, and its tensor arguments after the call."""
    own, schema = [], op(name)._schema
    given = zip(copy.deepcopy(case.args), schema.arguments, strict=False)
    call = f"torch.ops.fbgemm.{name}({', '.join(literal(x, a.type, own) for x, a in given)})"
    tensors += own
    # What comes from an archive cannot be resized.
    return f"""def {method}(self):
    t = self.tensors[{len(tensors) - len(own)}:{len(tensors)}]
    t = [(x if x.is_quantized else x.clone()) for x in t]
    result = {call}
    return {"result" if schema.returns else None}, t
"""


def test_every_public_operator_gives_what_it_gives_in_python(serve):
    names = [name for name in NAMES if not name.startswith(("_", *NEEDS_PYTHON))]
    calls = {f"{n}_{i}": (n, case) for n in names for i, case in enumerate(cases_of(n)[:12])}
    tensors, faults = [], []
    source = "".join(method_for(method, *call, tensors) for method, call in calls.items())
    result_of = serve(scripted(source, tensors))
    for method, (name, case) in calls.items():
        torch.manual_seed(0)
        expected, after = case.run(op(name))
        after = [x for x in tree_leaves(after) if isinstance(x, Tensor)]
        try:
            case.assert_same(result_of(method), (expected, after))
        except AssertionError as error:
            faults.append(f"{method}: {error}, {str(result_of(method))[-150:]}")
    assert faults == []


TABLES = {
    "served": lambda: server(SERVED),
    "pruned": lambda: server(SERVED, index_remapping=PRUNED),
    "requantized": lambda: server(SERVED, output_dtype=SparseType.INT8),
    "fused": lambda: trainer(SHAPES, TABLE_OF).eval(),
    "dense": dense,
}


@pytest.mark.parametrize("kind", TABLES)
def test_scripted_tables_serve(serve, kind):
    tables = TABLES[kind]()
    batch = arguments(request(tables, weighted=True))
    source = "def call(self):\n    t = self.tensors\n    return self.model(t[0], t[1], t[2])\n"
    assert torch.equal(serve(scripted(source, batch, tables))("call"), tables(*batch))


def test_what_needs_python_says_so(serve):
    source = (
        "def unified(self):\n    return torch.ops.fbgemm.uvm_storage(self.tensors[0])\n"
        "def trained(self):\n"
        "    padded = torch.ops.fbgemm.jagged_1d_to_dense(self.tensors[0], self.tensors[1], 2, 0)\n"
        "    return torch.autograd.grad([padded.sum()], [self.tensors[0]])\n"
    )
    result_of = serve(scripted(source, [torch.ones(2, requires_grad=True), torch.tensor([0, 2])]))
    assert "fbgemm::uvm_storage runs only in Python" in result_of("unified")
    assert "derivative for fbgemm::jagged_1d_to_dense is not implemented" in result_of("trained")


class Model(torch.nn.Module):
    """Tables, a composite, a list of tensors, a gradient, and kernels of both libraries."""

    def __init__(self):
        super().__init__()
        self.tables = server(SERVED, output_dtype=SparseType.BF16)
        self.top = torch.nn.Linear(16, 2)

    def forward(self, indices, offsets, history, bounds):
        ops = torch.ops.fbgemm
        pooled = ops.Bfloat16QuantizedToFloat(self.tables(indices, offsets))
        weights = ops.jagged_softmax(history, bounds, 4)[0]
        return self.top(pooled) + ops.jagged_to_padded_dense(weights, [bounds], [4]).square().sum(1)


@pytest.fixture(scope="module")
def package(tmp_path_factory):
    model = Model().eval()
    example, batch = (
        (
            *arguments(request(model.tables, size)),
            torch.randn(2 * size, 2),
            torch.arange(size + 1) * 2,
        )
        for size in (3, 5)
    )
    path = tmp_path_factory.mktemp("package") / "model.pt2"
    with torch.no_grad():
        program = torch.export.export(model, example, dynamic_shapes=[DYNAMIC] * 4)
        torch._inductor.aoti_compile_and_package(program, package_path=str(path))
        return path, batch, model(*batch)


def test_an_aotinductor_package_serves_two_threads(serve, package):
    path, batch, expected = package
    result_of = serve(scripted("def inputs(self):\n    return self.tensors\n", batch), path)
    torch.testing.assert_close([result_of("first"), result_of("second")], [[expected]] * 2)


def test_two_python_threads_share_an_aotinductor_package(package, tmp_path):
    """A thread that waits for the model holds the GIL, so a kernel in Python would never end."""
    path, batch, expected = package
    torch.save((batch, expected), tmp_path / "batch.pt")
    script = """if True:
        import sys, torch, torch._inductor.codecache, fbgemm_gpu
        from concurrent.futures import ThreadPoolExecutor
        model = torch._inductor.aoti_load_package(sys.argv[1])
        batch, expected = torch.load(sys.argv[2])
        for result in ThreadPoolExecutor(2).map(lambda _: model(*batch), range(400)):
            torch.testing.assert_close(result, expected)
    """
    command = [sys.executable, "-c", script, path, tmp_path / "batch.pt"]
    subprocess.run(command, check=True, timeout=120)
