"""`pickle`, `torch.save`, `deepcopy` and `torch.package` of every module."""

import copy
import importlib
import inspect
import io
import pickle
import pickletools
import pkgutil
import re
import zipfile

import pytest
import torch
from torch.package import PackageExporter, PackageImporter, sys_importer

import fbgemm_cpu
import fbgemm_gpu
from fbgemm_gpu import metrics
from fbgemm_gpu.batched_unary_embeddings_ops import BatchedUnaryEmbeddingBag
from fbgemm_gpu.permute_pooled_embedding_modules import PermutePooledEmbeddings
from fbgemm_gpu.permute_pooled_embedding_modules_split import PermutePooledEmbeddingsSplit
from fbgemm_gpu.split_embedding_configs import SparseType
from fbgemm_gpu.split_table_batched_embeddings_ops_training import (
    ComputeDevice,
    EmbeddingLocation,
    OptimType,
    SplitTableBatchedEmbeddingBagsCodegen,
)
from tests.deploy.support import PRUNED, SERVED, SHAPES, TABLE_OF, in_new_process
from tests.fixtures.save import BATCH, MODULES
from tests.tbe.configurations import CONFIGURATIONS
from tests.tbe.support import server, trainer

PRIVATE = re.compile(r"fbgemm_[cg]pu\.(.*\.)?(_|ops\.|kernels\.)")
SCORES = torch.tensor([[0.1, 0.5, 0.4, 0.8]]), torch.tensor([[0, 0, 1, 1]]), torch.ones(1, 4)
FLOATS = (torch.linspace(-1, 1, 16).view(2, 8),)


def cached():
    specs = [(*shape, EmbeddingLocation.MANAGED_CACHING, ComputeDevice.CPU) for shape in SHAPES]
    module = SplitTableBatchedEmbeddingBagsCodegen(
        specs, TABLE_OF, weights_precision=SparseType.NFP8, cache_precision=SparseType.NFP8
    )
    module.init_embedding_weights_uniform(-1, 1)
    return module


EVERY_MODULE = {
    **{name: (build, BATCH) for name, build in MODULES.items()},
    "counter": (lambda: trainer(SHAPES, TABLE_OF, **CONFIGURATIONS["counter_sgd"]), BATCH),
    "sparse": (lambda: trainer(SHAPES, TABLE_OF, optimizer=OptimType.NONE), BATCH),
    "cached": (cached, BATCH),
    "hashed": (
        lambda: server(SERVED, index_remapping=PRUNED, use_array_for_index_remapping=False),
        BATCH,
    ),
    "unary": (lambda: BatchedUnaryEmbeddingBag(2, [3, 4, 5]), BATCH[::-1]),
    "permute": (lambda: PermutePooledEmbeddings([5, 3], [1, 0]), FLOATS),
    "permute module": (lambda: PermutePooledEmbeddingsSplit([5, 3], [1, 0]), FLOATS),
    "auc": (metrics.BatchAuc, (1, *SCORES)),
    "linear": (lambda: fbgemm_cpu.Linear.from_float(torch.nn.Linear(8, 3), "int4"), FLOATS),
}


def two_steps(module, inputs):
    if (first := module(*inputs)).requires_grad:
        first.sum().backward()
    return first.detach(), module(*inputs).detach()


def packaged(thing, rules=lambda exporter: exporter.extern("fbgemm_*.**"), importer=sys_importer):
    file = io.BytesIO()
    with PackageExporter(file, importer) as exporter:
        rules(exporter)
        exporter.save_pickle("model", "model.pkl", thing)
    return io.BytesIO(file.getvalue())


def packaged_twice(module):
    importer = PackageImporter(packaged(module))
    again = packaged(importer.load_pickle("model", "model.pkl"), importer=(importer, sys_importer))
    return PackageImporter(again).load_pickle("model", "model.pkl")


def saved(module):
    file = io.BytesIO()
    torch.save(module, file)
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


@pytest.mark.parametrize("name", EVERY_MODULE)
def test_every_copy_behaves_as_the_module_and_shares_nothing(name):
    build, inputs = EVERY_MODULE[name]
    module = build()
    data = pickle.dumps(module)
    names = [text for _, text, _ in pickletools.genops(data) if isinstance(text, str)]
    assert not list(filter(PRIVATE.match, names))
    copies = [pickle.loads(data), saved(module), copy.deepcopy(module), packaged_twice(module)]
    results = []
    for each in module, *copies:
        torch.manual_seed(0)
        results.append(two_steps(each, inputs))
    torch.testing.assert_close(results[1:], results[:1] * len(copies), rtol=0, atol=0)


def test_pickles_and_packages_open_in_a_new_process(tmp_path):
    modules = {name: (build(), inputs) for name, (build, inputs) in EVERY_MODULE.items()}
    del modules["cached"]  # whose cache rounds with PyTorch's generator
    (tmp_path / "modules.pkl").write_bytes(pickle.dumps(modules))
    (tmp_path / "package.pt").write_bytes(packaged(modules).getvalue())
    script = f"""
import pickle, torch.package
{inspect.getsource(two_steps)}
pickled = pickle.load(open("modules.pkl", "rb"))
packaged = torch.package.PackageImporter("package.pt").load_pickle("model", "model.pkl")
result = [{{name: two_steps(*own) for name, own in all.items()}} for all in (pickled, packaged)]
"""
    expected = {name: two_steps(*own) for name, own in modules.items()}
    torch.testing.assert_close(in_new_process(tmp_path, script), [expected] * 2, rtol=0, atol=0)


MODEL_SOURCE = """
import torch
from fbgemm_gpu import split_table_batched_embeddings_ops_training as api

class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.tables = api.DenseTableBatchedEmbeddingBagsCodegen([(3, 2)] * 3, use_cpu=True)

    def forward(self, indices, offsets):
        return self.tables(indices, offsets).sin()
"""


@pytest.mark.parametrize("pattern", ["**", "packaged_model"])
def test_a_package_holds_the_models_code_and_never_ours(pattern, tmp_path, monkeypatch):
    (tmp_path / "packaged_model.py").write_text(MODEL_SOURCE)
    monkeypatch.syspath_prepend(tmp_path)
    model = loaded = importlib.import_module("packaged_model").Model()
    importer = sys_importer
    for _ in range(2):
        file = packaged(loaded, lambda exporter: exporter.intern(pattern), importer)
        sources = [name for name in zipfile.ZipFile(file).namelist() if name.endswith(".py")]
        assert [name.partition("/")[2] for name in sources] == ["packaged_model.py"]
        importer = PackageImporter(io.BytesIO(file.getvalue())), sys_importer
        loaded = importer[0].load_pickle("model", "model.pkl")
    assert type(loaded) is not type(model) and type(loaded.tables) is type(model.tables)
    assert torch.equal(loaded(*BATCH), model(*BATCH))


def test_a_package_that_has_taken_our_code_already_is_refused():
    def rules(exporter):
        exporter.intern("fbgemm_gpu.**")
        exporter.extern("**")
        exporter.save_module("fbgemm_gpu.tbe.formats")

    with pytest.raises(RuntimeError, match="must not be interned"):
        packaged(trainer(SHAPES), rules)


@pytest.mark.parametrize("name", ["fused", "dense", "served"])
def test_a_pickle_from_fbgemm_is_refused_with_advice(name):
    kind = type(MODULES[name]())
    with pytest.raises(RuntimeError, match="pickled by FBGEMM"):
        kind.__new__(kind).__setstate__(vars(torch.nn.Module()))


def test_every_public_class_is_pickled_under_a_public_name():
    names = [info.name for info in pkgutil.walk_packages(fbgemm_gpu.__path__, "fbgemm_gpu.")]
    strays = set()
    for name in ["fbgemm_cpu", *names]:
        if not PRIVATE.match(f"{name}.") and not re.search(r"\.(bench|libfbgemm)", name):
            module = importlib.import_module(name)
            members = [getattr(module, name) for name in getattr(module, "__all__", vars(module))]
            strays |= {m for m in members if inspect.isclass(m) and PRIVATE.match(m.__module__)}
    assert not strays
