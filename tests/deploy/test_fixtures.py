"""Opens what earlier releases saved. `tests/fixtures/save.py` made the files."""

import copy
from pathlib import Path

import pytest
import torch
from torch.distributed import checkpoint
from torch.package import PackageImporter

from fbgemm_gpu._core.saving import FORMAT_VERSION, STAMP
from fbgemm_gpu.deploy import restore_sparse_modules
from tests.fixtures import plain, save, tables
from tests.fixtures.save import MODULES, behaviour

FOLDERS = sorted(path.parent for path in Path(save.__file__).parent.glob("*/expected.pt"))
PROGRAMS = ["fused", "dense", "served"]


@pytest.fixture(params=FOLDERS, ids=lambda folder: folder.name)
def folder(request):
    return request.param


@pytest.fixture
def expected(folder):
    return torch.load(folder / "expected.pt")


def load_program(path, expected):
    if torch.__version__ < expected["torch"].partition("+")[0]:
        pytest.skip("PyTorch does not read the programs of its later releases")
    return torch.export.load(path)


def test_there_are_fixtures():
    assert [folder.name for folder in FOLDERS] == [f"format-{n + 1}" for n in range(FORMAT_VERSION)]


@pytest.mark.parametrize("name", MODULES)
def test_state_dicts_pickles_and_packages_open(folder, expected, name):
    fresh = MODULES[name]()
    fresh.load_state_dict(torch.load(folder / "states.pt")[name])
    pickled = torch.load(folder / "modules.pt", weights_only=False)[name]
    packaged = PackageImporter(str(folder / "package.pt")).load_pickle("model", "modules.pkl")[name]
    for module in fresh, pickled, packaged:
        torch.testing.assert_close(behaviour(module), expected[name])


@pytest.mark.parametrize("name", [*tables.OPTIONS, "cached", "served"])
def test_tables_go_on_from_where_they_were_saved(folder, name):
    modules, states, expected = torch.load(folder / "tables.pt", weights_only=False)
    resumed = [modules[name], copy.deepcopy(modules[name])]
    if (folder.name, name) != ("format-1", "accumulating"):  # which left pending passes out
        resumed.append(tables.build(name))
        resumed[-1].load_state_dict(states[name])
    if name in tables.SCRIPTED:
        resumed.append(torch.jit.load(folder / f"{name}.script"))
    for module in resumed:
        torch.testing.assert_close(tables.outputs(module), expected[name])


@pytest.mark.parametrize("folder", FOLDERS[1:], ids=lambda folder: folder.name)
def test_plain_models_and_their_optimizers_go_on(folder):
    pickled, states, expected = torch.load(folder / "plain.pt", weights_only=False)
    for name in plain.OPTIMIZERS:
        fresh = plain.build(name)
        for part, state in zip(fresh, states[name], strict=True):
            part.load_state_dict(copy.deepcopy(state))
        for pair in fresh, pickled[name]:
            torch.testing.assert_close(plain.step(*pair), expected[name])


def test_a_plain_pickle_of_a_later_release_is_refused():
    model, optimizer = plain.build("Adam")
    for part in model.bags, optimizer:
        with pytest.raises(RuntimeError, match="install a newer one"):
            part.__setstate__(part.__getstate__() | {STAMP: FORMAT_VERSION + 1})


def test_a_distributed_checkpoint_of_format_1_loads_without_the_newer_keys(tmp_path):
    _, states, _ = torch.load(FOLDERS[0] / "tables.pt", weights_only=False)
    checkpoint.save(states["rounding"], checkpoint_id=tmp_path, no_dist=True)
    module, planner = (
        tables.build("rounding"),
        checkpoint.DefaultLoadPlanner(allow_partial_load=True),
    )
    checkpoint.load(
        state := module.state_dict(), checkpoint_id=tmp_path, planner=planner, no_dist=True
    )
    module.load_state_dict(state)
    assert all(
        torch.equal(module.state_dict()[key], own) for key, own in states["rounding"].items()
    )


def test_a_pickled_dense_layer_opens(folder, expected):
    layer, (x, y) = (
        torch.load(folder / "modules.pt", weights_only=False)["linear"],
        expected["linear"],
    )
    torch.testing.assert_close(layer(x), y)


@pytest.mark.parametrize("name", PROGRAMS)
def test_scripted_programs_open(folder, expected, name):
    torch.testing.assert_close(behaviour(torch.jit.load(folder / f"{name}.script")), expected[name])


@pytest.mark.parametrize("name", PROGRAMS)
def test_exported_programs_open(folder, expected, name):
    program = load_program(folder / f"{name}.pt2", expected)
    torch.testing.assert_close(behaviour(program.module()), expected[name])


def test_a_program_of_nodes_opens(folder, expected):
    tables = torch.load(folder / "modules.pt", weights_only=False)["fused"]
    model = restore_sparse_modules(load_program(folder / "node.pt2", expected), tables)
    torch.testing.assert_close(behaviour(model), expected["fused"])
