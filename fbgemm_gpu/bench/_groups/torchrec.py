"""A training step of TorchRec's DLRM, whole, with `nn.fuse` on our side.

The tables are those of `train/dlrm_rowwise_adagrad`. It needs TorchRec in both environments. In the
peer's, install that with ``--no-deps``, or pip replaces FBGEMM with its CUDA build.
"""

import importlib
import importlib.util
from functools import partial
from itertools import cycle
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from fbgemm_gpu.bench import _runtimes
from fbgemm_gpu.bench._measure import Workload
from fbgemm_gpu.bench._tables import EPS, dlrm, fill

LEARNING_RATE = 0.001


def _sharded(model: Any) -> Any:
    distributed = importlib.import_module("torchrec.distributed")
    plans = importlib.import_module("torchrec.distributed.sharding_plan")
    optimizers = importlib.import_module("fbgemm_gpu.split_embedding_configs").EmbOptimType
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    sharder = distributed.embeddingbag.EmbeddingBagCollectionSharder(
        {"optimizer": optimizers.EXACT_ROWWISE_ADAGRAD, "learning_rate": LEARNING_RATE, "eps": EPS}
    )
    collection, cpu = model.sparse_arch.embedding_bag_collection, torch.device("cpu")
    # Without the kernel's name, TorchRec makes dense tables, which no fused optimizer updates.
    places = {
        name: plans.table_wise(0, compute_kernel="fused") for name in collection.embedding_bags
    }
    plan = plans.construct_module_sharding_plan(collection, places, sharder, 1, 1, "cpu")
    whole = distributed.types.ShardingPlan({"sparse_arch.embedding_bag_collection": plan})
    return distributed.DistributedModelParallel(model, device=cpu, plan=whole, sharders=[sharder])


def _training(batch: int, fuses: bool) -> Workload:
    tables, keyed = dlrm(64, batch), importlib.import_module("torchrec").KeyedJaggedTensor
    model = _runtimes.dlrm("dlrm", tables.rows, "meta")
    if fuses and importlib.util.find_spec("fbgemm_gpu.nn"):
        importlib.import_module("fbgemm_gpu.nn").fuse(model)
    optimizer = torch.optim.SGD([x for x in model.parameters() if not x.is_meta], LEARNING_RATE)
    model, turns = _sharded(model), cycle(tables.requests(torch.int32))
    for name, value in model.state_dict().items():
        if "embedding_bags" in name:
            fill(value.local_shards()[0].tensor, 0.2)
    dense, labels = _runtimes.request_of(batch, 0)[0], (torch.arange(batch) % 3 == 0).float()

    def step() -> Tensor:
        indices, offsets = next(turns)
        logits = model(dense, keyed(_runtimes.KEYS, indices, lengths=offsets.diff())).squeeze(1)
        torch.nn.functional.binary_cross_entropy_with_logits(logits, labels).backward()
        optimizer.step()
        optimizer.zero_grad()
        return logits.detach()

    return Workload(step, lambda: torch.cat([step() for _ in range(3)]), 1e-3)


WORKLOADS = {
    f"{name}_{batch}": partial(_training, batch, name == "fused")
    for name in ("fused", "plain")
    for batch in (256, 2048)
    if importlib.util.find_spec("torchrec")
}
