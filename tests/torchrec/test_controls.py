"""What TorchRec's users do to fused tables besides training them."""

import pytest
import torch
import torch.distributed as dist
from torch.distributed.optim import _apply_optimizer_in_backward
from torchrec import DataType
from torchrec.distributed.utils import EmbeddingQuantizationUtils
from torchrec.modules.itep_modules import GenericITEPModule

from fbgemm_gpu.optim import GradScaler
from tests.torchrec.models import (
    ROWS,
    Model,
    Sharded,
    Unsharded,
    assert_trains_alike,
    copy_weights,
    distribute,
    features_of,
    loss_of,
    pooled_tables,
    sharder_of,
    sharding_plan,
    weights_of,
)
from tests.torchrec.ranks import on_two_ranks

SGD = torch.optim.SGD, {"lr": 0.05}


@pytest.mark.parametrize("sharding", ["table_wise", "column_wise"])
@on_two_ranks
def test_a_table_is_frozen_through_fused_params(sharding):
    model = Model(pooled_tables())
    sharded = Sharded(model, sharding, *SGD, fused_params={"frozen_tables": ("movies",)})
    model.tables.embedding_bags["movies"].requires_grad_(False)
    assert_trains_alike(sharded, Unsharded(model, *SGD))


@on_two_ranks
def test_weights_are_narrowed_for_a_while_and_then_train_on():
    model, utils = Model(pooled_tables()), EmbeddingQuantizationUtils()
    sharded, features = Sharded(model, "row_wise", *SGD), features_of(0, dist.get_rank())
    model.half().float()
    utils.quantize_embedding_modules(sharded.model, DataType.FP16)
    with torch.no_grad():
        torch.testing.assert_close(sharded.model(features), model(features))
    utils.recreate_embedding_modules(sharded.model)
    copy_weights(model, sharded.model)  # TorchRec has drawn them anew, for a checkpoint to replace
    assert_trains_alike(sharded, Unsharded(model, *SGD))


@on_two_ranks
def test_an_overflow_on_one_rank_skips_the_step_on_all():
    tables = pooled_tables()
    _apply_optimizer_in_backward(torch.optim.SGD, tables.parameters(), {"lr": 0.05})
    plan = {name: sharding_plan.table_wise(int(name == "tags")) for name in ROWS}
    model, scaler = distribute(Model(tables), plan, sharder_of(tables)), GradScaler("cpu")
    plain = Unsharded(Model(pooled_tables()), *SGD)
    plain.model.load_state_dict(weights_of(model))
    for step, factor in enumerate((1, torch.inf, 1)):
        outputs = model(features_of(step, dist.get_rank()))
        scaler.scale(loss_of(outputs | {"tag": outputs["tag"] * factor})).backward()
        scaler.step(model.fused_optimizer)
        scaler.update()
        if factor == 1:
            plain.step([features_of(step, rank) for rank in range(2)])
    torch.testing.assert_close(weights_of(model), weights_of(plain.model))
    assert scaler.get_scale() == 2**15


@on_two_ranks
def test_pruning_resets_its_own_table_behind_one_that_two_features_share():
    sharded = Sharded(Model(pooled_tables(dims=(8, 8, 8))), "row_wise", *SGD).model
    pruner = GenericITEPModule({"tags": 300})
    pruner.lookups, pruner.table_name_to_idx = sharded.module.tables._lookups, {"tags": 0}
    pruner.reset_weight_momentum(torch.tensor([1]), torch.tensor([0, 1]))
    zeros = {name: int((~own.any(1)).sum()) for name, own in weights_of(sharded).items()}
    assert {name.split(".")[-2] for name, count in zeros.items() if count} == {"tags"}
