"""Modules and functions that are given GPU tensors, against the same on the CPU."""

import copy
from itertools import pairwise

import pytest
import torch

from fbgemm_gpu import nn, optim
from fbgemm_gpu.nn import functional
from fbgemm_gpu.split_table_batched_embeddings_ops_common import CacheAlgorithm
from fbgemm_gpu.tbe.ssd import SSDTableBatchedEmbeddingBags
from tests.tbe.configurations import CONFIGURATIONS
from tests.tbe.support import assert_near, request, trainer
from tests.triton.support import CACHED, batch_of, gpu_trainer, moved

IDS = torch.tensor([[1, 0, 4], [4, 4, 0]])
FLAT = IDS.flatten(), torch.tensor([0, 2, 2, 5])


def to(value, device):
    return torch.utils._pytree.tree_map_only(torch.Tensor, lambda x: x.to(device), value)


PLAIN = [
    (lambda: nn.Embedding(5, 4, padding_idx=0), [IDS], "SGD"),
    (lambda: nn.EmbeddingBag(5, 4, padding_idx=0), FLAT, "Adam"),
    (lambda: nn.EmbeddingBag(5, 4, include_last_offset=True), FLAT, "Adagrad"),
    (lambda: nn.EmbeddingBag(5, 4, mode="sum"), [IDS, None, IDS / 3], "RMSprop"),
    (
        lambda: nn.EmbeddingBagCollection({"a": (5, 4), "b": (6, 8)}),
        [{"a": IDS, "b": IDS}],
        "AdamW",
    ),
]


@pytest.mark.parametrize("in_backward", [False, True])
@pytest.mark.parametrize(("make", "batch", "kind"), PLAIN)
def test_the_front_door(gpu, make, batch, kind, in_backward):
    theirs = make()
    ours = copy.deepcopy(theirs).to(gpu)
    for module, device in (ours, gpu), (theirs, "cpu"):
        optimizer = getattr(optim, kind)(module.parameters(), 0.1, in_backward=in_backward)
        for _ in range(2):
            optimizer.zero_grad()
            module(*to(batch, device)).square().sum().backward()
            optimizer.step()
    torch.testing.assert_close(to(ours.state_dict(), "cpu"), theirs.state_dict())


def test_retrieval(gpu):
    table, queries, found = nn.Embedding(5, 4), torch.randn(2, 4), []
    for device in gpu, "cpu":
        own, x = copy.deepcopy(table).to(device), queries.to(device, copy=True).requires_grad_()
        ids, offsets = to((IDS, torch.tensor([0, 2])), device)
        biases = {"time_bias": x[0], "timestamps": offsets}
        mixed = functional.jagged_attention(*[x[:, None]] * 3, offsets, True, **biases)[:, 0]
        loss = functional.sampled_softmax_loss(mixed, own, ids[:, 0], ids[:, 1:], normalize=True)
        loss.backward()
        best = functional.top_k(x.detach(), own, 2, exclude=ids[:, :1])
        found.append(to((loss, x.grad, own.weight.grad.to_dense(), *best), "cpu"))
    torch.testing.assert_close(*found)


@pytest.mark.parametrize(("algorithm", "name"), [("LRU", "adam"), ("LFU", "rowwise")])
def test_a_cache_that_is_too_small_changes_nothing(gpu, algorithm, name):
    shapes, options = [(60, 8), (9, 4)], CONFIGURATIONS[name]
    plain = gpu_trainer(shapes=shapes, **options)
    cached = gpu_trainer([CACHED] * 2, shapes, cache_algorithm=CacheAlgorithm[algorithm], **options)
    batches = [moved(request(plain, 8, 5), gpu) for _ in range(4)]
    cached.prefetch(batches[0].indices, batches[0].offsets)
    for batch, following in pairwise(batches):
        cached.prefetch(following.indices, following.offsets)
        outputs = batch(cached), batch(plain)
        assert torch.equal(*outputs)
        torch.autograd.backward(outputs, [x.detach() for x in outputs])
        for module in cached, plain:  # a write through a view
            module.split_embedding_weights()[1].mul_(0.5)
    for _ in range(2):  # the first takes the last prefetch
        cached(*batch_of(1, 2, 3, 4))
    assert (cached.lxu_cache_state >= 0).any()
    assert all(map(torch.equal, *(x.split_embedding_weights() for x in (cached, plain))))


def test_a_new_cache_is_sized_without_the_old_one(simulator):
    simulator.capacity = simulator.used + 200_000
    module = gpu_trainer([CACHED], [(4000, 64)], cache_sets=0, cache_load_factor=1)
    module(*batch_of(1, 2)).sum().backward()
    sets = len(module.lxu_cache_state)
    assert 10 < sets < 4000 // 32
    for change in lambda: module.load_state_dict(module.state_dict()), module.cuda:
        change()
        assert len(module.lxu_cache_state) == sets
    assert len(module.half().float().lxu_cache_state) == sets


def test_stored_tables_fill_their_part_of_an_output_on_the_gpu(gpu, tmp_path):
    sizes, starts = [[1, 2], [0, 1]], torch.tensor([[30, 0], [10, 2]])
    batch = request(trainer([(9, 4), (7, 8)]), sizes, 3)
    gradient, found = torch.randn(40), []
    for number, device in enumerate((gpu, "cpu")):
        torch.manual_seed(0)
        module = SSDTableBatchedEmbeddingBags([(9, 4), (7, 8)], None, 4, f"{tmp_path}/{number}")
        others = torch.ones(40, device=device, requires_grad=True)
        given = {"vbe_output": others * 1, "vbe_output_offsets": starts.to(device)}
        own = moved(batch, device)
        output = module(own.indices, own.offsets, batch_size_per_feature_per_rank=sizes, **given)
        assert output.data_ptr() == given["vbe_output"].data_ptr()
        output.backward(gradient.to(device))
        after = module(own.indices, own.offsets, batch_size_per_feature_per_rank=sizes)
        found.append(torch.cat([output, others.grad, after]).cpu())
    assert_near(*found, 1)
