"""The optimizers against PyTorch's, whose rows are put back where a batch has not touched them."""

import copy
import gc
import os
from functools import partial

import pytest
import torch
import torch.distributed as dist
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.distributed.checkpoint.state_dict import (
    get_optimizer_state_dict,
    set_optimizer_state_dict,
)
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint as checkpoint_activations

from fbgemm_gpu import nn, optim
from tests.plain.support import assert_same_gradients, batch, loss, pair, train

T = torch.tensor
ADAM = {"betas": (0.8, 0.9), "eps": 1e-3}
STOCK = [
    ("SGD", {}),
    ("SGD", {"weight_decay": 0.1, "maximize": True}),
    ("SGD", {"momentum": 0.7, "weight_decay": 0.1, "nesterov": True}),
    ("SGD", {"momentum": 0.7, "dampening": 0.4}),
    ("Adagrad", {"eps": 1e-3}),
    ("Adagrad", {"lr_decay": 0.2, "weight_decay": 0.1, "initial_accumulator_value": 0.3}),
    ("Adam", ADAM | {"weight_decay": 0.1}),
    ("Adam", ADAM | {"amsgrad": True, "maximize": True}),
    ("Adam", ADAM | {"fused": True}),
    ("AdamW", ADAM | {"weight_decay": 0.3}),
    ("RMSprop", {"alpha": 0.8, "eps": 1e-3, "weight_decay": 0.1}),
    ("RMSprop", {"momentum": 0.5, "centered": True, "eps": 1e-2}),
]
ALL = [
    *STOCK,
    ("SparseAdam", ADAM),
    ("RowwiseAdagrad", {"weight_decay": 0.1}),
    ("FTRL", {"ftrl_beta": 0.1}),
]


def lazy_step(model, optimizer, seeds):
    history, target, tags = (
        torch.cat([x.flatten() for x in xs]) for xs in zip(*map(batch, seeds), strict=True)
    )
    items, kept = torch.cat([history, target]), []
    for table, ids in (model.items.weight, items[items != 0]), (model.tags.weight, tags):
        idle = ~torch.isin(torch.arange(len(table)), ids)
        tensors = {"weight": table, **optimizer.state[table]}
        kept.append((table, idle, {k: v.detach().clone() for k, v in tensors.items() if v.dim()}))
    optimizer.step()
    for table, idle, old in kept:
        for key, value in {"weight": table.detach(), **optimizer.state[table]}.items():
            if value.dim():
                value[idle] = old.get(key, torch.zeros_like(value))[idle]


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize(("name", "options"), STOCK)
@settings(max_examples=4)
@given(
    st.lists(
        st.sampled_from(["step", "two passes", "rate", "reload", "from stock"]),
        min_size=5,
        max_size=5,
    ),
    st.booleans(),
)
def test_any_sequence_of_calls_gives_pytorchs_rows(name, options, dtype, calls, in_backward):
    stock, model = (own.to(dtype) for own in pair())
    theirs = getattr(torch.optim, name)(stock.parameters(), lr=0.05, **options)
    ours = getattr(optim, name)(model.parameters(), lr=0.05, **options, in_backward=in_backward)
    for seed, call in enumerate(calls):
        if call == "rate":
            ours.param_groups[0]["lr"] = theirs.param_groups[0]["lr"] = 0.01 * seed
        elif call in ("reload", "from stock"):
            saved = copy.deepcopy((ours if call == "reload" else theirs).state_dict())
            ours = getattr(optim, name)(model.parameters(), in_backward=in_backward)
            ours.load_state_dict(saved)
        seeds = [seed, seed + 50][: 1 + (call == "two passes" and not in_backward)]
        for own, optimizer in (stock, theirs), (model, ours):
            optimizer.zero_grad(set_to_none=bool(seed % 3))
            for one in seeds:
                loss(own, one).backward()
        lazy_step(stock, theirs, seeds)
        ours.step()
    assert_close(model.state_dict(), stock.state_dict(), atol=2e-5, rtol=1e-4)
    for number, state in theirs.state_dict()["state"].items():
        own = ours.state_dict()["state"].get(number, {})
        assert_close({key: own[key] for key in state}, state, atol=2e-5, rtol=1e-4)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("stock_too", [False, True])
@pytest.mark.usefixtures("route")
def test_sparse_adam_is_pytorchs_and_adam_for_the_rest(dtype, stock_too):
    stock, model = (own.to(dtype) for own in pair())
    stock.items.sparse = stock.tags.sparse = True
    if stock_too:
        nn.convert(stock)
    *tables, weight, bias = stock.parameters()
    theirs = torch.optim.SparseAdam(tables, **ADAM), torch.optim.Adam([weight, bias], **ADAM)
    train(model, optim.SparseAdam(model.parameters(), **ADAM), range(4))
    for seed in range(4):
        stock.zero_grad()
        loss(stock, seed).backward()
        for optimizer in theirs:
            optimizer.step()
    assert_close(model.state_dict(), stock.state_dict())


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.usefixtures("route")
def test_rowwise_adagrad_and_ftrl_follow_their_formulas(dtype):
    def stepped(kind, **options):
        table = nn.Embedding.from_pretrained(torch.ones(3, 2, dtype=dtype), freeze=False)
        dense = torch.ones(2, dtype=dtype, requires_grad=True)
        optimizer = kind([table.weight, dense], lr=0.5, **options)
        ((table(T(1)) + dense) * T([1, 7])).sum().backward()
        optimizer.step()
        assert table.weight[::2].eq(1).all()
        return table.weight[1].tolist(), dense.tolist(), optimizer.state[table.weight]

    row, dense, state = stepped(optim.RowwiseAdagrad, initial_accumulator_value=75)
    assert row == pytest.approx([0.95, 0.65]) and state["sum"].tolist() == [75, 100, 75]
    assert dense == pytest.approx([1 - 0.5 / 76**0.5, 1 - 3.5 / 124**0.5])
    row, dense, _ = stepped(optim.FTRL, ftrl_beta=1, ftrl_l1_reg=2, ftrl_l2_reg=4)
    assert row == pytest.approx([0, 0.25]) == dense


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize(("name", "options"), ALL)
@pytest.mark.parametrize("is_distributed", [False, True])
@pytest.mark.usefixtures("route")
def test_a_resume_is_bit_for_bit(name, options, dtype, is_distributed):
    _, model = pair()
    optimizer = getattr(optim, name)(model.to(dtype).parameters(), lr=0.05, **options)
    train(model, optimizer, range(2))
    model.zero_grad()
    resumed = copy.deepcopy(model)
    other = getattr(optim, name)(resumed.parameters(), lr=0.05, **options)
    if is_distributed:  # which loads into the tensors that a new optimizer shows
        saved, empty = (
            get_optimizer_state_dict(model, optimizer),
            get_optimizer_state_dict(resumed, other),
        )
        for key, state in empty["state"].items():
            for field, tensor in state.items():
                tensor.copy_(saved["state"][key][field])
        set_optimizer_state_dict(resumed, other, empty)
        resumed.load_state_dict(model.state_dict())
    else:
        other.load_state_dict(copy.deepcopy(optimizer.state_dict()))
    train(model, optimizer, range(2, 4))
    train(resumed, other, range(2, 4))
    assert_close(resumed.state_dict(), model.state_dict(), atol=0, rtol=0)


def test_small_steps_of_a_narrow_table_add_up():
    table = nn.Embedding.from_pretrained(torch.ones(1, 4096, dtype=torch.bfloat16), freeze=False)
    optimizer = optim.SGD(table.parameters(), lr=2**-12)
    for _ in range(16):
        optimizer.zero_grad()
        table(T([0])).sum().backward()
        optimizer.step()
    assert table.weight.float().mean().item() == pytest.approx(1 - 2**-8, abs=2**-11)


def test_groups_schedulers_closures_and_hooks():
    stock, model = pair()
    torch.optim.Adagrad(stock.parameters())  # which wraps its class's step in the hooks
    for own, library in (stock, torch.optim), (model, optim):
        groups = [{"params": own.items.parameters(), "lr": 0.3}]
        later = {"params": [own.tags.weight, own.top.weight]}
        # PyTorch 2.10's own Adagrad keeps no state for a group that is added.
        optimizer, calls = library.Adagrad(groups + [later] * (own is stock), eps=1e-3), []
        if own is model:
            optimizer.add_param_group(later)
        optimizer.register_step_post_hook(lambda *_, calls=calls: calls.append(1))
        scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.5)
        for seed in range(3):
            optimizer.zero_grad()
            assert (
                optimizer.step(lambda own=own, seed=seed: loss(own, seed).backward() or seed)
                == seed
            )
            scheduler.step()
        assert len(calls) == 3 and isinstance(optimizer, torch.optim.Adagrad)
    assert_close(model.state_dict(), stock.state_dict())


def test_an_unconverted_sparse_table_and_a_compiled_step():
    stock, model = pair()
    unconverted = copy.deepcopy(stock)
    unconverted.items.sparse = unconverted.tags.sparse = True
    train(stock, torch.optim.Adagrad(stock.parameters(), eps=1e-3), range(2))
    train(unconverted, optim.Adagrad(unconverted.parameters(), eps=1e-3), range(2))
    torch.compile(train, backend="eager")(
        model, optim.Adagrad(model.parameters(), eps=1e-3), range(2)
    )
    for own in (unconverted, model):
        assert_close(own.state_dict(), stock.state_dict())


@pytest.mark.parametrize(
    ("scaler", "in_backward"), [(torch.amp.GradScaler, False), (optim.GradScaler, True)]
)
def test_loss_scaling_unscales_and_skips(scaler, in_backward):
    stock, model = pair()
    train(stock, torch.optim.SGD(stock.parameters(), lr=0.1), [0, 2])
    optimizer, scaler = (
        optim.SGD(model.parameters(), lr=0.1, in_backward=in_backward),
        scaler("cpu"),
    )
    for seed in range(3):
        optimizer.zero_grad()
        scaler.scale(loss(model, seed) * (1e38 if seed == 1 else 1)).backward()
        scaler.step(optimizer)
        scaler.update()
    assert_close(model.state_dict(), stock.state_dict())
    del scaler
    gc.collect()


def test_the_stock_scaler_is_refused_after_an_update_in_backward():
    _, model = pair()
    optimizer, scaler = optim.SGD(model.parameters(), in_backward=True), torch.amp.GradScaler("cpu")
    scaler.scale(loss(model, 0)).backward()
    with pytest.raises(RuntimeError, match=r"fbgemm_gpu\.optim\.GradScaler"):
        scaler.step(optimizer)


def test_only_an_accumulating_pass_updates_in_backward():
    table = nn.Embedding.from_pretrained(torch.zeros(3, 1), freeze=False)
    optimizer = optim.SGD(table.parameters(), lr=1, in_backward=True)
    (gradient,) = torch.autograd.grad(table(T([1])).sum(), table.weight)
    assert gradient.to_dense().tolist() == [[0], [1], [0]] and not table.weight.any()
    table(T([1, 1])).sum().backward()
    assert table.weight.tolist() == [[0], [-2], [0]] and table.weight.grad is None
    later = optim.SGD(table.parameters())
    table(T([2])).sum().backward()
    assert table.weight[2] == 0 and table.weight.grad is not None and later is not optimizer


@pytest.mark.parametrize("in_backward", [False, True])
@pytest.mark.parametrize("is_reentrant", [False, True])
def test_recomputing_changes_nothing(is_reentrant, in_backward):
    def trained(call):
        def layer(x):
            return (x * model.tags(T([[1, 2], [2, 3]]))).tanh()

        model = copy.deepcopy(first)
        optimizer = optim.Adagrad(model.parameters(), lr=0.5, eps=0.1, in_backward=in_backward)
        layer(call(layer, call(layer, model.top.weight))).sum().backward()
        optimizer.step()
        return model.state_dict()

    first, recomputed = pair()[1], partial(checkpoint_activations, use_reentrant=is_reentrant)
    assert_close(trained(recomputed), trained(lambda layer, x: layer(x)))


def test_a_row_that_overflows_is_skipped_and_counted():
    table = nn.Embedding.from_pretrained(torch.zeros(3, 1), freeze=False)
    optimizer = optim.SGD(table.parameters(), lr=1)
    table(T([0, 1])).backward(T([[torch.inf], [1]]))
    with pytest.warns(UserWarning, match="overflowed"):
        optimizer.step()
    assert table.weight.tolist() == [[0], [-1], [0]] and optimizer.skipped_rows == 1


def _replica(rank, path):
    dist.init_process_group("gloo", f"file://{path}", rank=rank, world_size=2)
    torch.manual_seed(0)
    stock, model = pair()
    replica = torch.nn.parallel.DistributedDataParallel(model)
    optimizers = (
        torch.optim.Adagrad(stock.parameters(), eps=1e-3),
        optim.Adagrad(model.parameters(), eps=1e-3),
    )
    for seed in (0, 2):
        loss(replica, seed + rank).backward()
        ((loss(stock, seed) + loss(stock, seed + 1)) / 2).backward()
        assert_same_gradients(model, stock)
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()
    assert_close(model.state_dict(), stock.state_dict())
    # Replicas that updated alone would drift apart.
    early = optim.SGD(model.parameters(), in_backward=True)
    with pytest.raises(RuntimeError, match="sparse gradient"):
        loss(replica, rank).backward()
    assert not early.state
    with pytest.raises(RuntimeError, match="a table of its own"):
        torch.nn.parallel.DistributedDataParallel(nn.DynamicEmbedding(4))(T([rank]))
    dist.destroy_process_group()
    os._exit(0)  # DDP's destructor holds the GIL while it joins a thread that may be waiting for it


def test_replicas_train_as_one(tmp_path):
    torch.multiprocessing.spawn(_replica, (tmp_path / "store",), 2)
