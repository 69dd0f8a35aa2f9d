"""A step is lost on the host, in launches and in waits, so warm calls may not take more of them."""

import pytest
import torch

from fbgemm_gpu import nn, optim
from fbgemm_gpu.quantize_comm import QuantizedCommCodec
from fbgemm_gpu.split_embedding_configs import SparseType
from fbgemm_gpu.tbe.cache.kv_embedding_ops_inference import KVEmbeddingInference
from tests.tbe.configurations import CONFIGURATIONS
from tests.triton.support import CACHED, DEVICE, SHAPES, batch_of, gpu_server, gpu_trainer

ops = torch.ops.fbgemm
UNPRUNED = [torch.arange(rows, dtype=torch.int32) for rows, _ in SHAPES]


def step(locations=(DEVICE, DEVICE), name="rowwise", sizes=None):
    module, batch = gpu_trainer(locations, **CONFIGURATIONS[name]), batch_of(1, 2, 3, 1)
    gradient = torch.ones((24,) if sizes else (1, 24)).cuda()
    return lambda: module(*batch, batch_size_per_feature_per_rank=sizes).backward(gradient)


def request(*location, **options):
    module, batch = gpu_server(*location, **options), [x.int() for x in batch_of(1, 2, 3, 1)]
    return lambda: module(*batch)


def plain_step(module, batch=None):
    optimizer = optim.Adam(module.cuda().parameters(), in_backward=True)
    batch = batch or torch.tensor([[1, 2], [0, 1]]).cuda()
    return lambda: (module(batch).sum().backward(), optimizer.step())


def collection_step():
    batch = {"a": batch_of(1, 2)[0], "b": batch_of(1, 2, 3)}
    return plain_step(nn.EmbeddingBagCollection({"a": (5, 4), "b": (5, 4)}), batch)


def growing(trains):
    module, ids = nn.DynamicEmbeddingBag(4, device="cuda"), torch.tensor([[1, 2**50]]).cuda()
    module(ids)
    if trains:
        return lambda: module(ids).sum().backward()
    return torch.no_grad()(lambda: module.eval()(ids))


def hashing():
    identities, stamps = ops.create_zch_buffer(64, True, torch.device("cuda"), True)
    ids = torch.randint(2**60, (9,)).cuda()
    return lambda: ops.zero_collision_hash(ids, identities, 8, True, metadata=stamps)


def selection(is_grouped, count=12):
    rows = [torch.ones(3, 4).cuda().requires_grad_() for _ in range(count)]
    flat, picks = torch.cat(rows).detach().requires_grad_(), torch.randint(3, (count, 2)).cuda()
    lists, gradient = ([n] * count for n in (2, 3, 4)), torch.ones(count, 2, 4).cuda()
    if is_grouped:
        select = ops.group_index_select_dim0
        return lambda: torch.autograd.grad(select(rows, list(picks)), rows, list(gradient))
    arguments = flat.view(-1), picks.view(-1), *lists, True
    return lambda: torch.autograd.grad(
        ops.batch_index_select_dim0(*arguments), flat, gradient.view(-1)
    )


def codec():
    own, values = QuantizedCommCodec(SparseType.FP8), torch.randn(256).cuda()
    context = own.create_context()
    return lambda: own.decode(own.encode(values, context), context)


def operator(name, *arguments):
    own = [torch.tensor(x).cuda() if isinstance(x, list) else x for x in arguments]
    return lambda: getattr(ops, name)(*own)


def remapping():
    features, ids = torch.tensor([[0], [4], [0]]), torch.tensor([0, 1, 0, 1]).cuda()
    tables = ids.clone(), torch.zeros(4).cuda(), torch.tensor([0, 4]).cuda()
    return lambda: ops.remap_indices_update_utils(11, *features, ids, *tables)


def regrouping():
    pooled = [torch.ones(2, 8).cuda()]
    return lambda: ops.regroup_keyed_tensor(pooled, [["a", "b"]], [[4, 4]], [["b"], ["a"]])


IDS, LENGTHS, OFFSETS = [5, 1, 5, 2], [1, 3], [0, 1, 4]
# The most launches, the most waits, and what makes the call.
BUDGETS = {
    "step": (7, 0, step),
    "step, variable batches": (10, 0, lambda: step(sizes=[[1], [1]])),
    "step, global decay": (10, 0, lambda: step(name="global_decay")),
    "step, cached": (15, 0, lambda: step((CACHED, CACHED))),
    "step, one cached, Adam": (15, 0, lambda: step((DEVICE, CACHED), "adam")),
    "request": (1, 0, request),
    "request, cached": (9, 0, lambda: request(CACHED, cache_sets=1)),
    "request, pruned": (6, 0, lambda: request(index_remapping=UNPRUNED)),
    "request, hashed": (6, 0, lambda: request(
        index_remapping=UNPRUNED, use_array_for_index_remapping=False
    )),
    "request, key-value": (7, 0, lambda: request(kind=KVEmbeddingInference)),
    "Embedding": (18, 0, lambda: plain_step(nn.Embedding(5, 4, padding_idx=0))),
    "EmbeddingBag": (21, 0, lambda: plain_step(nn.EmbeddingBag(5, 4, padding_idx=0))),
    "EmbeddingBagCollection": (17, 0, collection_step),
    "growing, step": (26, 2, lambda: growing(True)),
    "growing, request": (4, 0, lambda: growing(False)),
    "zero_collision_hash": (7, 1, hashing),
    "batch_index_select_dim0": (6, 0, lambda: selection(False)),
    "group_index_select_dim0": (8, 0, lambda: selection(True)),
    "FP8 codec": (2, 0, codec),
    "permute": (5, 0, lambda: operator("permute_1D_sparse_data", [1, 0], LENGTHS, IDS, None, 4)),
    "select, size unknown": (4, 1, lambda: operator(
        "keyed_jagged_index_select_dim1", IDS, LENGTHS, OFFSETS, [1, 0], 2
    )),
    "bucketize": (9, 0, lambda: operator(
        "block_bucketize_sparse_features", LENGTHS, IDS, False, True, [3], 2
    )),
    "select rows, size unknown": (21, 1, lambda: operator(
        "jagged_index_select_2d_forward_v2", [[1], [2], [3], [4]], [1, 0], [1, 4], [3, 4]
    )),
    "remap": (2, 0, remapping),
    "regroup": (5, 0, regrouping),
    "dedup": (11, 1, lambda: operator("jagged_unique_indices", [0, 9], [0, 1], OFFSETS, IDS)),
}  # fmt: skip


@pytest.mark.parametrize("name", BUDGETS)
def test_a_warm_call_keeps_its_budget(simulator, name):
    launches, waits, make = BUDGETS[name]
    (call := make())()
    simulator.counts.clear()
    call()
    assert 0 < simulator.counts["launches"] <= launches
    assert simulator.counts["waits"] <= waits
