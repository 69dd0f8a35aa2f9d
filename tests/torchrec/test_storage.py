"""TorchRec's compute kernels for tables beyond a GPU's memory: unified, cached, stored, virtual."""

import copy
import io
import shutil
import tempfile
from contextlib import contextmanager
from dataclasses import replace
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch.distributed import checkpoint
from torch.distributed.optim import _apply_optimizer_in_backward
from torchrec.distributed import batched_embedding_kernel, sharding_plan
from torchrec.distributed.global_settings import set_propogate_device
from torchrec.distributed.planner.types import ParameterConstraints
from torchrec.inference.modules import quantize_inference_model, shard_quant_model
from torchrec.modules.embedding_configs import CountBasedEvictionPolicy, NoEvictionPolicy
from torchrec.optim import RowWiseAdagrad
from torchrec.quant.embedding_modules import quant_prep_enable_quant_state_dict_split_scale_bias

from fbgemm_gpu.tbe.cache.kv_embedding_ops_inference import KVEmbeddingInference
from fbgemm_gpu.tbe.config import EmbeddingLocation
from fbgemm_gpu.tbe.ssd import (
    KVZCHTBEConfig,
    SSDTableBatchedEmbeddingBags,
    load_key_value_tables,
    save_key_value_tables,
)
from fbgemm_gpu.tbe.training import SplitTableBatchedEmbeddingBagsCodegen
from tests.torchrec import models
from tests.torchrec.models import ROWS, Model, Sharded, Unsharded, features_of, loss_of
from tests.torchrec.ranks import WORLD_SIZE, on_two_ranks

SETTINGS, BUCKETS, VIRTUAL_ROWS = {"lr": 0.1, "eps": 1e-3}, 4, 52


def tables_of(kind, **fields):
    """TorchRec wants one dimension in a store."""
    if kind == "pooled":
        tables = models.pooled_tables(dims=(16, 16, 16))
        configs = tables.embedding_bag_configs()
    else:
        tables = models.sequence_tables()
        configs = tables.embedding_configs()
    return type(tables)([replace(config, **fields) for config in configs], device=models.CPU)


def virtual_tables(kind, policy):
    fields = {"use_virtual_table": True, "virtual_table_eviction_policy": policy}
    return tables_of(kind, num_embeddings=VIRTUAL_ROWS, total_num_buckets=BUCKETS, **fields)


def modules_of(sharded):
    return [
        kernel.emb_module
        for lookup in sharded.module.tables._lookups
        for kernel in lookup._emb_modules
    ]


@pytest.mark.parametrize("location", ["MANAGED", "MANAGED_CACHING"])
@pytest.mark.parametrize("kind", ["pooled", "sequence"])
@on_two_ranks
def test_unified_and_cached_tables(kind, location):
    class AsOnAGpu(SplitTableBatchedEmbeddingBagsCodegen):
        """On the CPU TorchRec asks for HOST, whatever the compute kernel."""

        def __init__(self, embedding_specs, **options):
            specs = [(*spec[:2], EmbeddingLocation[location], spec[3]) for spec in embedding_specs]
            super().__init__(specs, **options)

    model, options = Model(tables_of(kind)), {"cache_sets": 1, "prefetch_pipeline": True}
    with mock.patch.object(batched_embedding_kernel, AsOnAGpu.__base__.__name__, AsOnAGpu):
        sharded = Sharded(model, "row_wise", RowWiseAdagrad, SETTINGS, fused_params=options)
    unsharded = Unsharded(model, RowWiseAdagrad, SETTINGS)
    first = copy.deepcopy(sharded.model.state_dict())
    models.assert_trains_alike(sharded, unsharded)
    (module,) = modules_of(sharded.model)
    assert (module.lxu_cache_state > 0).any() == (location == "MANAGED_CACHING")
    sharded.model.load_state_dict(first)
    loaded = {name: models.gathered(value) for name, value in sorted(first.items())}
    torch.testing.assert_close(models.weights_of(sharded.model), loaded)


@contextmanager
def in_stores(model, kernel, **options):
    """A row-wise copy of the model, with the weights of its own that the stores draw."""
    twin = copy.deepcopy(model)
    _apply_optimizer_in_backward(RowWiseAdagrad, twin.parameters(), dict(SETTINGS))

    def placed(*arguments):
        plan = sharding_plan.row_wise()(*arguments)
        plan.compute_kernel = kernel
        return plan

    with tempfile.TemporaryDirectory() as directory:
        options |= {"cache_sets": 1, "ssd_storage_directory": directory}
        sharder = models.sharder_of(twin.tables, fused_params=options)
        sharded = models.distribute(twin, dict.fromkeys(ROWS, placed), sharder)
        yield sharded
        for module in modules_of(sharded):
            module.close()


def train_alike(sharded, model, height):
    """Gives the model the stores' rows, and trains both. `height` is that of a rank's part."""
    (module,) = modules_of(sharded)
    with torch.no_grad():
        for table, own in zip(model.parameters(), module.debug_split_embedding_weights()):  # noqa: B905
            part = table.zero_()[dist.get_rank() * height(table) :][: height(table)]
            part.copy_(own[: len(part)])
            dist.all_reduce(table)
    unsharded = Unsharded(model, RowWiseAdagrad, SETTINGS)
    for step in range(3):
        expected = unsharded.step([features_of(step, rank) for rank in range(WORLD_SIZE)])
        outputs = sharded(features_of(step, dist.get_rank()))
        torch.testing.assert_close(outputs, expected)
        loss_of(outputs).backward()


def half(table):
    return -(-len(table) // WORLD_SIZE)


@pytest.mark.parametrize("kind", ["pooled", "sequence"])
@on_two_ranks
def test_key_value_kernel(kind):
    model = Model(tables_of(kind))
    with in_stores(model, "key_value") as sharded:
        train_alike(sharded, model, half)
        for name, value in sharded.state_dict().items():
            for stored, expected in models.local_parts(value, model.state_dict()[name]):
                torch.testing.assert_close(stored.full_tensor(), expected)
        for states in sharded.fused_optimizer.state_dict()["state"].values():
            assert all(state.local_shards()[0].tensor.any() for state in states.values())


@on_two_ranks
def load_into_stores(folder):
    """From column-wise shards, so that each is read into a part of a store."""
    model = Model(tables_of("pooled"))
    saved = Sharded(model, "column_wise", RowWiseAdagrad, SETTINGS).model
    checkpoint.save(saved.state_dict(), checkpoint_id=folder / "fixed")
    expected = saved(features := features_of(0, dist.get_rank()))
    with in_stores(model, "key_value") as first, in_stores(model, "key_value") as second:
        for own, source, target in (first, "fixed", "stored"), (second, "stored", "again"):
            checkpoint.load(state := own.state_dict(), checkpoint_id=folder / source)
            own.load_state_dict(state)
            torch.testing.assert_close(own(features), expected)
            checkpoint.save(own.state_dict(), checkpoint_id=folder / target)


def test_distributed_checkpoints_of_the_key_value_kernel(tmp_path):
    load_into_stores(folder=tmp_path)


def local(sharded, table, part):
    (value,) = (v for name, v in sharded.state_dict().items() if name.endswith(f"{table}.{part}"))
    return value.local_shards()[0].tensor


@pytest.mark.parametrize("kernel", ["ssd_virtual_table", "dram_virtual_table"])
@pytest.mark.parametrize("kind", ["pooled", "sequence"])
@on_two_ranks
def test_virtual_tables(kind, kernel):
    model = Model(virtual_tables(kind, NoEvictionPolicy()))
    with in_stores(model, kernel) as sharded:
        train_alike(sharded, model, half)
        seen = [features_of(step, rank)["user"].values() for step in range(3) for rank in (0, 1)]
        seen = torch.cat(seen).unique()
        seen = seen[seen // (VIRTUAL_ROWS // WORLD_SIZE) == dist.get_rank()]
        assert local(sharded, "users", "weight_id")[:, 0].tolist() == seen.tolist()
        assert local(sharded, "users", "bucket").sum() == len(seen)
        rows, header = local(sharded, "users", "weight").full_tensor(), 4 * ("dram" in kernel)
        torch.testing.assert_close(rows[:, header : header + 16], next(model.parameters())[seen])
        assert len(sharded.fused_optimizer.state_dict()["state"]) == len(ROWS)
        assert modules_of(sharded)[0].get_optimizer_state(None)[0]["momentum1"].shape == seen.shape


def train_on(sharded, *steps):
    for step in steps:
        loss_of(outputs := sharded(features_of(step, dist.get_rank()))).backward()
    return outputs


@pytest.mark.parametrize("kernel", ["ssd_virtual_table", "dram_virtual_table"])
@pytest.mark.parametrize("kind", ["pooled", "sequence"])
@on_two_ranks
def test_a_state_dict_brings_virtual_tables_back(kind, kernel):
    model = Model(virtual_tables(kind, NoEvictionPolicy()))
    with in_stores(model, kernel) as first, in_stores(model, kernel) as second:
        train_on(first, 0, 1), train_on(second, 5)
        second.load_state_dict(first.state_dict())
        for part in "weight_id", "metadata":
            torch.testing.assert_close(local(second, "users", part), local(first, "users", part))
        torch.save(first.state_dict(), file := io.BytesIO())
        copied = copy.deepcopy(second.state_dict())
        expected = train_on(first, 2, 0, 1)
        torch.testing.assert_close(train_on(second, 2, 0, 1), expected, rtol=0, atol=0)
        first.load_state_dict(torch.load(io.BytesIO(file.getvalue()), weights_only=False))
        second.load_state_dict(copied)
        for own in first, second:
            assert modules_of(own)[0].step == 2
            torch.testing.assert_close(train_on(own, 2, 0, 1), expected, rtol=0, atol=0)
        local(first, "users", "weight").wrapped.base += 1
        with pytest.raises(RuntimeError, match="use save_key_value_tables"):
            second.load_state_dict(first.state_dict())


def resumed_step(kernel, folder, step):
    """Loads the checkpoint before a step, and saves that after. Returns what it looked up."""
    model, ranks = Model(virtual_tables("pooled", NoEvictionPolicy())), dist.get_world_size()
    with mock.patch.object(models, "WORLD_SIZE", ranks), in_stores(model, kernel) as sharded:
        if step:
            load_key_value_tables(sharded, folder / str(step))
            held = modules_of(sharded)[0].split_embedding_weights()[1]
            assert sum(len(local(sharded, name, "weight_id")) for name in ROWS) == sum(
                map(len, held)
            )
        loss_of(outputs := sharded(features_of(0, 0))).backward()
        save_key_value_tables(sharded, folder / str(step + 1))
    return outputs


@on_two_ranks
def run_on_two_ranks(kernel, folder, step):
    torch.save(resumed_step(kernel, folder, step), folder / f"outputs-{dist.get_rank()}")


@pytest.mark.parametrize("kernel", ["ssd_virtual_table", "dram_virtual_table"])
def test_virtual_tables_resume_at_another_world_size(kernel, tmp_path, monkeypatch):
    """From two ranks to one, and back, each against a run at the size that saved."""

    def resumed(ranks, first):
        if ranks == 2:
            run_on_two_ranks(kernel=kernel, folder=tmp_path, step=first)
            return torch.load(tmp_path / "outputs-0")
        dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
        try:
            return resumed_step(kernel, tmp_path, first)
        finally:
            dist.destroy_process_group()

    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    resumed(2, 0)
    for first in 1, 2:
        expected = resumed(3 - first, first)
        shutil.rmtree(tmp_path / str(first + 1))
        torch.testing.assert_close(resumed(first, first), expected)


@on_two_ranks
def test_virtual_tables_evict():
    policy = CountBasedEvictionPolicy(eviction_threshold=2, decay_rate=1)
    model, manual = Model(virtual_tables("sequence", policy)), KVZCHTBEConfig(3)
    options = {"kvzch_tbe_config": manual, "l2_cache_size": 1}
    with in_stores(model, "dram_virtual_table", **options) as sharded:
        train_alike(sharded, model, half)
        ids, uses = local(sharded, "movies", "weight_id"), local(sharded, "movies", "metadata")
        kept = ids[uses >> 32 & 0xFFFF >= 2].tolist()
        SSDTableBatchedEmbeddingBags.trigger_evict_in_all_tbes()
        sharded.eval()(features_of(0, 0))  # TorchRec keeps its state dict until a lookup
        assert local(sharded, "movies", "weight_id")[:, 0].tolist() == kept
        assert 0 < len(kept) < len(ids)


@pytest.mark.parametrize("kind", ["pooled", "sequence"])
def test_quantized_virtual_tables(kind, request):
    model, plain = (
        Model(virtual_tables(kind, NoEvictionPolicy())),
        Model(tables_of(kind, num_embeddings=VIRTUAL_ROWS)),
    )
    plain.load_state_dict(model.state_dict())
    quant_prep_enable_quant_state_dict_split_scale_bias(model.tables)
    model, plain = quantize_inference_model(model), quantize_inference_model(plain)
    features, (module,) = features_of(0, 0), model.tables._emb_modules
    expected, tables = plain(features), module.split_embedding_weights(False)
    assert isinstance(module, KVEmbeddingInference)
    torch.testing.assert_close(model(features), expected, rtol=0, atol=0)

    weights = {k: v.clone() for k, v in model.state_dict().items() if ".tbes." not in k}
    constraints = {name: ParameterConstraints(["row_wise"], ["quant"]) for name in ROWS}
    set_propogate_device(True)
    request.addfinalizer(lambda: set_propogate_device(False))
    sharded, _ = shard_quant_model(model, 2, "cpu", "cpu", constraints=constraints)
    sharded.load_state_dict(weights, strict=False)
    torch.testing.assert_close(sharded(features), expected)
    for shard in sharded.tables.tbes_configs():
        shard.embedding_trigger_evict(2**40)
        for table, first in enumerate(shard.table_sharding_offset):
            rows = torch.arange(first, first + shard.embedding_specs[table][1])
            shard.embedding_inplace_update_per_table(table, rows, tables[table][0][rows])
    torch.testing.assert_close(sharded(features), expected)
