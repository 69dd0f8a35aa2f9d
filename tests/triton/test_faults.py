"""On a GPU bad input costs no wait: it trains no row, and is raised at the next call or save."""

import pickle

import pytest
import torch

from fbgemm_gpu import kernels, nn, optim
from fbgemm_gpu.kernels import _target
from fbgemm_gpu.tbe.cache.kv_embedding_ops_inference import KVEmbeddingInference
from tests.triton.support import (
    CACHED,
    DEVICE,
    SHAPES,
    batch_of,
    gpu_server,
    gpu_trainer,
    without_waiting,
)


def weights_of(module):
    return [table.cpu() for table in module.split_embedding_weights()]


@pytest.mark.parametrize(("location", "bad"), [(DEVICE, 9), (DEVICE, -1), (CACHED, 2**40)])
def test_a_bad_id_reads_zeros_trains_no_row_and_is_raised_once(gpu, location, bad):
    module, batch = gpu_trainer([location] * 2, learning_rate=1), batch_of(1, 2, 3, bad)
    expected = weights_of(module)
    with without_waiting():
        output = module(*batch)
        output.sum().backward()
    assert torch.equal(output[0, 16:].cpu(), expected[1][3])
    torch.cuda.synchronize()
    with pytest.raises(IndexError, match=rf"indices\[3\] was {bad}, but table 1 has 9 rows"):
        module(*batch_of(1, 2, 3, 4))
    expected[0][1:3] -= 1
    expected[1][3] -= 1
    assert all(map(torch.equal, weights_of(module), expected))
    module.state_dict()


def test_bad_offsets_train_no_row(gpu):
    module = gpu_trainer()
    before = weights_of(module)
    module(batch_of(1, 2, 3, 4)[0], torch.tensor([0, 5, 4]).to(gpu)).sum().backward()
    with pytest.raises(RuntimeError, match=r"offsets\[1\] was 5"):
        pickle.dumps(module)
    assert all(map(torch.equal, weights_of(module), before))


UNPRUNED = {"index_remapping": [torch.arange(rows, dtype=torch.int32) for rows, _ in SHAPES]}
SERVERS = [{}, UNPRUNED, {"location": CACHED, "cache_sets": 1}]


@pytest.mark.parametrize("options", SERVERS)
@pytest.mark.parametrize("saves", [False, True])
def test_served_tables(gpu, options, saves):
    module = gpu_server(**options)
    good, bad = ([x.int() for x in batch_of(1, 2, 3, last)] for last in (-1, 9))
    expected = module(*good)
    with without_waiting():
        output = module(*bad)
    assert torch.equal(output, expected)
    with pytest.raises(RuntimeError, match=r"indices\[3\] was 9, but table 1 has 9 rows"):
        module.state_dict() if saves else module(*good)
    assert bad[0][3] == 9


def test_a_key_value_table_hears_only_of_bad_offsets(gpu):
    module = gpu_server(kind=KVEmbeddingInference)
    indices, offsets = (x.int() for x in batch_of(1, 2, 3, 9))
    module(indices, offsets), module.state_dict()
    with without_waiting():
        module(indices, offsets.flip(0))
    with pytest.raises(RuntimeError, match=r"offsets\[\d\] was"):
        module.state_dict()


@pytest.mark.parametrize("kind", [nn.Embedding, nn.EmbeddingBag])
def test_each_plain_module_hears_of_its_own(gpu, kind):
    module, other = kind(5, 4).to(gpu), kind(5, 4).to(gpu)
    optimizer, before = optim.SGD(module.parameters(), 1), module.weight.detach().cpu()
    good, bad = (torch.tensor([[1, last]]).to(gpu) for last in (2, 5))
    for hear in module.state_dict, module.cpu, lambda: pickle.dumps(module), lambda: module(good):
        module(bad).sum().backward()
        optimizer.step()
        torch.cuda.synchronize()
        other(good), other.state_dict()
        with pytest.raises(IndexError, match=r"indices\[1\] was 5, but table 0 has 5 rows"):
            hear()
    assert (module.weight.cpu() != before).any(1).tolist() == [False, True, False, False, False]


def test_a_collection_reports_offsets_that_start_late(gpu):
    module = nn.EmbeddingBagCollection({"a": (5, 4), "b": (5, 4)}).to(gpu)
    ids, offsets = batch_of(1, 2)
    module({"a": (ids, offsets), "b": (ids, offsets.clamp(min=1))})
    with pytest.raises(RuntimeError, match="offsets must rise from 0"):
        module.state_dict()


@pytest.mark.parametrize(("lacks", "advice"), [("CC", "a C compiler"), ("headers", "Python.h")])
def test_a_missing_tool_is_named(monkeypatch, tmp_path, lacks, advice):
    assert not kernels.missing_tools()
    if lacks == "CC":
        monkeypatch.setenv("CC", str(tmp_path / "cc"))
    else:
        monkeypatch.setattr("sysconfig.get_path", lambda *_: str(tmp_path))
    monkeypatch.setenv("TRITON_INTERPRET", "0")
    assert advice in kernels.status()
    building = _target.building_for(torch.device("cpu"))
    with pytest.raises(RuntimeError, match=f"{advice}.*apt install"), building:
        raise FileNotFoundError
