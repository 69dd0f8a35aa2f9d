"""Row maps and the tables that grow in them, on a GPU against the CPU."""

import copy
import io
import random

import pytest
import torch

from fbgemm_gpu import nn
from fbgemm_gpu._storage.rowmap import RowMap, empty_map, moved_map
from fbgemm_gpu.split_embedding_configs import SparseType
from fbgemm_gpu.tbe.cache.kv_embedding_ops_inference import KVEmbeddingInference
from tests.tbe.support import assert_near
from tests.triton.support import batch_of, gpu_server, on_cpu

CPU = torch.device("cpu")


def contents(map, ids):
    return *map.listed(), map.holes(), map.tensors[0], map.find(ids)[0], *map.read(ids, 7)


@pytest.mark.parametrize("tables", [0, 130])
def test_random_changes_give_the_slots_of_the_cpu(gpu, tables):
    draw, known = random.Random(0), torch.randint(-(2**62), 2**62, (90,))
    known = torch.cartesian_prod(torch.tensor([0, 1, 129]), known[:30]) if tables else known
    theirs, ours = (RowMap(moved_map(empty_map([4, 3], tables), side)) for side in (CPU, gpu))
    for number in range(14):
        ids, removed = (known[torch.randint(90, (draw.choice([0, 1, 9, 60]),))] for _ in "ab")
        records = torch.randint(256, (len(ids), draw.randint(0, 7)), dtype=torch.uint8)
        usage = torch.randint(2**31, (len(ids),))
        for map, side in (theirs, CPU), (ours, draw.choice([CPU, gpu])):
            change = (x.to(side) for x in (ids, usage, records, removed))
            map.write(*change, clears=number == 9, spare_slots=number % 3)
            map.find(torch.cat([known[:20]] * 2).to(side), number, counts=number % 3)
        expected = contents(theirs, known)
        # The CPU's kernels read the index that the GPU's have made.
        for map in ours, RowMap(moved_map(ours.tensors, CPU)):
            torch.testing.assert_close(contents(map, known), expected, rtol=0, atol=0)
    assert ours.device == gpu and ours.removals


def test_full_buckets_pass_ids_on_and_forget_them(gpu):
    map, ids = RowMap(moved_map(empty_map([1]), gpu)), torch.arange(180) * 7919
    map.write(ids)
    assert map.tensors[1][:, 3].any() and map.find(ids)[0].tolist() == list(range(1, 181))
    map.remove(ids)
    assert not map.tensors[1].any()


@pytest.mark.parametrize(
    "options",
    [
        {"max_rows": 6, "evict_by": "norm", "optimizer": "adam"},
        {"admit_after": 2, "sketch_bytes": 640, "max_age": 2, "count_decay": 0.5, "evict_every": 1},
    ],
)
def test_training_admission_and_eviction(gpu, options):
    theirs = nn.DynamicEmbeddingBag(4, **options)
    ours = copy.deepcopy(theirs).to(gpu)
    stream, served = nn.DeltaStream(ours, "fp32"), ours.quantized("fp32").to(gpu)
    for number in range(4):
        ids, gradient = torch.randint(12, (2, 3)) << 40, torch.randn(2, 4)
        outputs = ours(ids.to(gpu)), theirs(ids)
        torch.autograd.backward(outputs, [gradient.to(gpu), gradient])
        assert_near(outputs[0].cpu(), outputs[1], 16)
        served.apply_delta(stream.export())
        if number == 1:
            ours.load_state_dict(ours.state_dict())
    assert ours._rows.map.device == served._rows.map.device == gpu
    torch.testing.assert_close(on_cpu(ours.state_dict()), on_cpu(theirs.state_dict()))
    ids = torch.arange(12).view(6, 2) << 40
    expected = theirs.eval()(ids)
    with torch.no_grad():
        for module in ours.eval(), served, copy.deepcopy(ours).cpu():
            assert_near(module(ids.to(gpu)).cpu(), expected, 16)


def test_rows_by_id_and_pickles(gpu):
    module, ids = nn.DynamicEmbedding(4, device=gpu), torch.tensor([7, -3, 2**60]).to(gpu)
    rows = torch.randn(3, 4).to(gpu)
    module.set_rows(ids, rows)
    module.delete(ids[:1])
    rows[0] = 0
    assert module.contains(ids).tolist() == [False, True, True]
    assert torch.equal(module.get_rows(ids), rows)
    torch.save(module, file := io.BytesIO())
    loaded = torch.load(io.BytesIO(file.getvalue()), map_location="cpu", weights_only=False)
    for own, device in (copy.deepcopy(module), gpu), (loaded, CPU):
        assert own._rows.map.device == device and torch.equal(own.eval()(ids), rows)


@pytest.mark.parametrize("output", ["FP16", "INT8"])
def test_key_value_inference(gpu, output):
    module = gpu_server(kind=KVEmbeddingInference, output_dtype=SparseType[output])
    module.embedding_trigger_evict(0)
    batch = batch_of(1, 19, 3, 8)
    found = [module(*batch).cpu(), torch.jit.script(module)(*batch).cpu()]
    assert module._map[2].is_cuda and found[0].any()
    expected = module.cpu()(*(x.cpu() for x in batch))
    assert module._map[2].is_cpu and all(torch.equal(own, expected) for own in found)
