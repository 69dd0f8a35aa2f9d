"""A run saved with `torch.distributed.checkpoint` goes on as if it had never stopped."""

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as checkpoint
from torchrec.optim import LAMB, PartialRowWiseAdam, RowWiseAdagrad

from tests.torchrec.models import (
    Model,
    Sharded,
    features_of,
    pooled_tables,
    sequence_tables,
    weights_of,
)
from tests.torchrec.ranks import on_two_ranks

ROWWISE_ADAGRAD = RowWiseAdagrad, {"lr": 0.1, "eps": 1e-3}
ADAGRAD = torch.optim.Adagrad, {"lr": 0.1, "eps": 1e-3}
ADAM = torch.optim.Adam, {"lr": 0.05, "eps": 1e-3}
SAVED_AFTER = 2


def train(run, steps):
    for step in steps:
        run.step(features_of(step, dist.get_rank()))
    return weights_of(run.model)


def state_of(run):
    return {"model": run.model.state_dict(), "optimizer": run.model.fused_optimizer.state_dict()}


def both_endings(folder, tables, optimizer, saved_as, resumed_as):
    """The final weights of a run that was resumed, and of the one that wrote the checkpoint."""
    first = Sharded(Model(tables()), saved_as, *optimizer)
    saved = train(first, range(SAVED_AFTER))
    checkpoint.save(state_of(first), checkpoint_id=folder)

    resumed = Sharded(Model(tables()), resumed_as, *optimizer)
    state = state_of(resumed)
    checkpoint.load(state, checkpoint_id=folder)
    resumed.model.load_state_dict(state["model"])
    resumed.model.fused_optimizer.load_state_dict(state["optimizer"])
    torch.testing.assert_close(weights_of(resumed.model), saved, rtol=0, atol=0)
    rest = range(SAVED_AFTER, SAVED_AFTER + 2)
    return train(resumed, rest), train(first, rest)


@pytest.mark.parametrize(
    ("tables", "optimizer", "sharding"),
    [
        (pooled_tables, ROWWISE_ADAGRAD, "table_wise"),
        (pooled_tables, ROWWISE_ADAGRAD, "column_wise"),
        (pooled_tables, ADAM, "row_wise"),
        (sequence_tables, ADAGRAD, "row_wise"),
        (pooled_tables, (PartialRowWiseAdam, {"lr": 0.05, "beta1": 0.8}), "column_wise"),
        (pooled_tables, (LAMB, {"lr": 0.05}), "row_wise"),
    ],
)
@on_two_ranks
def test_resumes_exactly(tmp_path, tables, optimizer, sharding):
    endings = both_endings(tmp_path, tables, optimizer, sharding, sharding)
    torch.testing.assert_close(*endings, rtol=0, atol=0)


@pytest.mark.parametrize(
    ("tables", "optimizer", "saved_as", "resumed_as"),
    [
        (pooled_tables, ROWWISE_ADAGRAD, "table_wise", "row_wise"),
        (pooled_tables, ADAM, "row_wise", "column_wise"),
        (sequence_tables, ADAGRAD, "column_wise", "table_wise"),
    ],
)
@on_two_ranks
def test_resumes_under_another_sharding(tmp_path, tables, optimizer, saved_as, resumed_as):
    # The loaded weights are exact. Later steps add in another order.
    torch.testing.assert_close(*both_endings(tmp_path, tables, optimizer, saved_as, resumed_as))


@on_two_ranks
def test_the_step_is_left_out_to_load_into_another_number_of_shards(tmp_path):
    """The manual's recipe, which also opens the checkpoints of format 1, as they have no step."""
    first = Sharded(Model(pooled_tables()), "table_wise", *ADAM)
    train(first, range(SAVED_AFTER))
    checkpoint.save(state_of(first), checkpoint_id=tmp_path)
    resumed = Sharded(Model(pooled_tables()), "row_wise", *ADAM)
    state = state_of(resumed)
    for entries in state["optimizer"]["state"].values():
        for key in [key for key in entries if key.endswith((".iter", "_seed", "_count"))]:
            del entries[key]
    checkpoint.load(state, checkpoint_id=tmp_path)
    resumed.model.fused_optimizer.set_optimizer_step(SAVED_AFTER)
    torch.testing.assert_close(train(resumed, [SAVED_AFTER]), train(first, [SAVED_AFTER]))
