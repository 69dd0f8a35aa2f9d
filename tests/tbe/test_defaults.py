"""With no option set, ordinary use gives no wrong result and loses no work."""

import copy
import warnings
from functools import partial

import pytest
import torch
from torch.distributed import checkpoint
from torch.distributed.checkpoint.state_dict import get_model_state_dict, set_model_state_dict
from torch.utils.checkpoint import checkpoint as recomputed

from fbgemm_gpu.split_embedding_configs import SparseType
from tests.deploy.support import exported
from tests.tbe.configurations import CONFIGURATIONS
from tests.tbe.support import NONE, contents, request, server, step, trainer

T = torch.tensor
SHAPES = [(9, 4), (4, 6)]
FP16 = {"weights_precision": SparseType.FP16}
every_optimizer = pytest.mark.parametrize("name", CONFIGURATIONS)
FORMS = {
    "eager": lambda module: module,
    "scripted": torch.jit.script,
    "exported": lambda module: exported(module, weighted=True).module(),
}
every_form = pytest.mark.parametrize("form", FORMS.values(), ids=FORMS)


def twins(name, **options):
    return [trainer(SHAPES, **CONFIGURATIONS[name], **options) for _ in range(2)]


@every_optimizer
@pytest.mark.parametrize("is_reentrant", [False, True])
def test_evaluating_and_recomputing_leave_no_trace(name, is_reentrant):
    module, plain = twins(name)
    for _ in range(5):
        batch, before = request(plain, weighted=True), contents(module)
        batch(module), batch(module.eval())
        with torch.no_grad():
            batch(module.train())
        assert contents(module) == before
        ours, theirs = batch.with_gradient(), batch.with_gradient()
        inputs = ours.indices, ours.offsets, ours.weights
        loss = recomputed(lambda *x: module(*x).square().sum(), *inputs, use_reentrant=is_reentrant)
        loss.backward(), theirs(plain).square().sum().backward()
        assert contents(module) == contents(plain)
        assert torch.equal(ours.weights.grad, theirs.weights.grad)


@pytest.mark.parametrize("is_reentrant", [False, True])
def test_a_recomputed_lookup_does_not_see_the_update_of_a_later_one(is_reentrant):
    def loss(module, call):
        def layer(x):
            return (x * batch(module)).tanh()

        return (call(layer, call(layer, torch.ones(1, requires_grad=True))) * batch(module)).sum()

    module, plain = twins("adam")
    batch = request(plain)
    loss(module, partial(recomputed, use_reentrant=is_reentrant)).backward()
    loss(plain, lambda layer, x: layer(x)).backward()
    assert contents(module) == contents(plain)


def through_a_distributed_checkpoint(source, target, folder):
    source, target = torch.nn.Sequential(source), torch.nn.Sequential(target)
    checkpoint.save(get_model_state_dict(source), checkpoint_id=folder, no_dist=True)
    checkpoint.load(state := get_model_state_dict(target), checkpoint_id=folder, no_dist=True)
    set_model_state_dict(target, state)


def through_bare_tensors(source, target, folder):
    torch.save({key: value.clone() for key, value in source.state_dict().items()}, folder / "saved")
    target.load_state_dict(torch.load(folder / "saved"))


@pytest.mark.parametrize("name", ["adam", "rowwise", "global_decay", "counter_l2_increase"])
@pytest.mark.parametrize("move", [through_a_distributed_checkpoint, through_bare_tensors])
@pytest.mark.parametrize("passes", [1, 3])
def test_tensors_hold_all_that_a_resume_needs(name, move, passes, tmp_path):
    options = CONFIGURATIONS[name] | FP16 | {"gradient_accumulation_steps": passes}
    module = trainer(SHAPES, **options)
    torch.manual_seed(9)
    resumed = trainer(SHAPES, **options)
    for each, steps in (module, 8), (resumed, 13):
        for seed in range(steps):
            step(each, request(each, weighted=seed % 2), seed)
    move(module, resumed, tmp_path)
    for seed in range(5):
        batch = request(module)
        assert torch.equal(step(module, batch, seed), step(resumed, batch, seed))


def test_a_step_that_no_row_shows_is_saved():
    module, resumed = twins("counter_sgd")
    assert "iter" not in module.state_dict()
    module.set_optimizer_step(7)
    resumed.load_state_dict(dict(module.state_dict()))
    assert resumed.iter == 7


@every_optimizer
@pytest.mark.parametrize("value", [torch.inf, torch.nan, 1e30])
def test_a_row_whose_gradient_overflows_stays_as_it_is(name, value, isa):
    options = CONFIGURATIONS[name] | FP16 | {"gradient_clipping": False, "max_gradient": 1.0}
    module, plain = (trainer([(5, 4)], **options) for _ in range(2))
    gradient = T([[1.0, 2, 3, 4], [1, 2, value, 4]])
    with pytest.warns(UserWarning, match="gradient of 2 rows overflowed"):
        module(T([0, 1, 2, 1]), T([0, 2, 4])).backward(gradient)
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        module(T([3]), T([0, 1])).backward(gradient[1:])
    plain(T([0]), T([0, 1])).backward(gradient[:1])
    plain(T([0])[:0], T([0, 0])).backward(gradient[:1])
    assert contents(module) == contents(plain) and module.skipped_rows == 3


def test_a_gradient_that_is_handed_back_shows_its_overflow():
    module = trainer([(5, 4)], optimizer="none")
    module(T([1]), T([0, 1])).backward(torch.full((1, 4), torch.inf))
    assert module.weights_dev.grad.to_dense()[1].isinf().all()


@every_form
@pytest.mark.parametrize("name", ["adam", "ema_in_place"])
def test_a_module_that_requires_no_gradient_stays(form, name):
    module, plain = twins(name)
    before, frozen = contents(module), form(module)
    for parameter in frozen.parameters():
        parameter.requires_grad_(False)
    batch = request(module, weighted=True)
    ours, theirs = batch.with_gradient(), batch.with_gradient()
    step(frozen, ours), step(plain, theirs)
    assert contents(module) == before and torch.equal(ours.weights.grad, theirs.weights.grad)
    for parameter in frozen.parameters():
        parameter.requires_grad_(True)
    step(frozen, batch)
    assert contents(module) == contents(plain)


@every_form
def test_single_tables_are_frozen_by_name_or_number(form):
    module, plain = twins("adam", table_names=["users", "items"])
    module.frozen_tables = ["items", "of another module"]
    before, batch = copy.deepcopy(module), request(module, weighted=True)
    step(form(module), batch), step(plain, batch)
    assert module.frozen_tables == before.frozen_tables == [1]
    for table, expected in enumerate((plain, before)):
        for method in "split_embedding_weights", "split_optimizer_states":
            found = (getattr(each, method)()[table] for each in (module, expected))
            torch.testing.assert_close(*found, rtol=0, atol=0)


@every_form
@pytest.mark.parametrize("name", ["ema_in_place", "ensemble", "counter_l2_increase"])
def test_a_refused_batch_changes_nothing_at_any_step(form, name):
    module = twins(name)[0]
    program = form(module)
    for seed in range(4):
        before, batch = contents(module), request(module, weighted=True)
        with pytest.raises(RuntimeError, match="but table 1 has 4 rows"):
            program(T([0, 1, 2, 4]), torch.arange(5), torch.ones(4))
        assert contents(module) == before
        step(program, batch, seed)


def test_weights_of_another_type_can_be_assigned():
    module, direct = twins("adam")[0], twins("adam", **FP16)[0]
    direct.weights_host.copy_(module.weights_host)
    module.weights_host = module.weights_host.half()
    batch = request(module)
    assert torch.equal(step(module, batch), step(direct, batch))
    assert contents(module) == contents(direct)


@pytest.mark.parametrize("format", ["FP32", "FP16", "BF16"])
def test_a_lookup_without_pooling_keeps_every_bit(format, isa):
    kind = SparseType[format]
    options = {"pooling_mode": NONE, "output_dtype": kind}
    trained = trainer([(70, 32)], weights_precision=kind, **options)
    served = server([(70, 32, format)], **options)
    stored = trained.split_embedding_weights()[0].view(torch.uint8).random_()
    stored[0] = torch.full((32,), -0.0, dtype=kind.as_dtype()).view(torch.uint8)
    served.assign_embedding_weights([(stored, None)])
    for module in trained, served:
        found = module(torch.arange(70), T([0, 70])).detach()
        assert torch.equal(found.view(torch.uint8), stored)
