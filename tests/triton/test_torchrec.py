"""A sharded step of TorchRec on one GPU, against its plain modules on the CPU."""

import pytest
import torch
import torch.distributed as dist

from tests.tbe.support import assert_near

torchrec = pytest.importorskip("torchrec")
from torchrec.distributed import DistributedModelParallel, sharding_plan  # noqa: E402
from torchrec.distributed.embeddingbag import EmbeddingBagCollectionSharder  # noqa: E402
from torchrec.distributed.types import ShardingPlan  # noqa: E402


@pytest.fixture
def one_rank(gpu, device, tmp_path):
    store = dist.FileStore(str(tmp_path / "store"), 1)
    dist.init_process_group(
        "nccl" if device == "cuda" else "gloo", store=store, rank=0, world_size=1
    )
    yield
    dist.destroy_process_group()


def tables(device):
    configs = [torchrec.EmbeddingBagConfig(40, 8, name, feature_names=[name]) for name in "ab"]
    return torchrec.EmbeddingBagCollection(configs, device=torch.device(device))


@pytest.mark.parametrize("varies", [False, True])
def test_a_step_with_one_table_cached(gpu, one_rank, varies):
    theirs, ours = tables("cpu"), torch.nn.Sequential(tables("meta"))
    sharder = EmbeddingBagCollectionSharder(fused_params={"learning_rate": 0.5})
    kernels = zip("ab", ("fused", "fused_uvm_caching"), strict=True)
    places = {name: sharding_plan.table_wise(0, compute_kernel=own) for name, own in kernels}
    plan = sharding_plan.construct_module_sharding_plan(ours[0], places, sharder, 1, 1, "cuda")
    options = {
        "plan": ShardingPlan({"0": plan}),
        "sharders": [sharder],
        "init_data_parallel": False,
    }
    ours = DistributedModelParallel(ours, device=gpu, **options)
    shards = {
        name.partition(".")[2]: own.local_shards()[0].tensor
        for name, own in ours.state_dict().items()
    }
    for name, weight in theirs.state_dict().items():
        shards[name].copy_(weight)
    optimizer = torch.optim.SGD(theirs.parameters(), 0.5)
    inverse = ["b", "a"], torch.tensor([[0, 2, 1, 1], [0, 0, 0, 0]])
    sizes = {"stride_per_key_per_rank": [[3], [1]], "inverse_indices": inverse} if varies else {}
    for _ in range(2):
        ids, lengths = torch.randint(40, (7,)), torch.tensor([2, 0, 4, 1])
        features = torchrec.KeyedJaggedTensor(["b", "a"], ids, lengths=lengths, **sizes)
        outputs = ours(features.to(gpu)).wait(), theirs(features)
        optimizer.zero_grad()
        sum(x.values().square().sum().cpu() for x in outputs).backward()
        optimizer.step()
        for name in "ab":
            assert_near(outputs[0][name].cpu(), outputs[1][name], 64)
    for name, weight in theirs.state_dict().items():
        assert_near(shards[name].cpu(), weight, 64)
