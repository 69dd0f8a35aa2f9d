"""What has no native kernel, or mixes the items of a batch, still gives the model's answer."""

import importlib
import sys

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from fbgemm_gpu import deploy
from fbgemm_gpu.deploy._lowering.export import _symbolic_len
from tests.serving.support import Function, assert_same, exact, kinds, left_in_pytorch
from tests.test_extremes import in_own_process


def zeroed_after_four(x):
    return torch.cat([x[:4], x[4:] * 0])


BETWEEN_LAYERS = {
    "unknown": torch.atan,
    "batch_mean": lambda x: x - x.mean(0),
    "batch_softmax": lambda x: x.softmax(0) + torch.ones_like(x).softmax(0),
    "first_item": lambda x: x + x[0],
    "neighbours": lambda x: x + x.roll(2, 0) + x.flip(0),
    "batch_size": lambda x: x / x.shape[0] + torch.arange(len(x))[:, None],
    "batch_triangle": lambda x: x.triu(-3),
    "all_pairs": lambda x: (x @ x.T).softmax(1) @ x,
    "doubles": lambda x: (x.double() ** 2).float(),
    "mask": lambda x: x + x[x > 0].sum(),
    "branch_on_values": lambda x: x * 2 if x.sum() > 0 else x - 1,
    "branch_on_size": lambda x: x * 2 if x.shape[0] > 20 else x,
    "slice_of_batch": zeroed_after_four,
    "loop_over_items": lambda x: torch.stack([row * i for i, row in enumerate(x)]),
    "written_constant": lambda x: (
        x * bool((y := torch.zeros(2))[:1].add_(x.sum()) * 0 + y.sum() > 9)
    ),
    "vmap": lambda x: torch.vmap(lambda row: row * row.sum())(x),
    "numpy": lambda x: torch.from_numpy(x.numpy() + 1),
}


def between_layers(function):
    def forward(ids, table, first, last):
        return last(function(first(table(ids)).relu()))

    layers = {"first": nn.Linear(8, 12), "last": nn.Linear(12, 3)}
    return Function(forward, table=nn.EmbeddingBag(20, 8), **layers).eval()


@pytest.mark.parametrize("name", BETWEEN_LAYERS)
def test_the_rest_runs_in_pytorch(name):
    model = between_layers(BETWEEN_LAYERS[name])
    served = exact(model, torch.randint(20, (3, 2)))
    assert left_in_pytorch(served) and kinds(served).count("lookup") == 1
    assert sum(kind.startswith("linear") for kind in kinds(served)) == 2
    for items in 1, 3, 30:
        assert_same(served, model, (torch.randint(20, (items, 2)),))


def test_a_step_in_pytorch_is_shown_profiled_and_named_by_save(tmp_path):
    request = torch.randint(20, (3, 2))
    served = deploy.optimize(between_layers(torch.atan), request)
    assert "there is no native atan" in repr(served)
    profile = served.profile(request)
    assert [step for step, _ in profile.steps] == served.steps
    assert all(seconds > 0 for _, seconds in profile.steps) and "atan" in repr(profile)
    with pytest.raises(RuntimeError, match=r"cannot be saved.*atan"):
        served.save(tmp_path / "model.fbg")
    assert list(tmp_path.iterdir()) == []


@pytest.mark.parametrize("users", [1, 4])
def test_towers_may_have_batch_sizes_of_their_own(users):
    def scores(user, items, left, right):
        return F.normalize(left(user), dim=1) @ right(items).T

    model = Function(scores, left=nn.Linear(5, 8), right=nn.Linear(6, 8))
    served = exact(model, (torch.rand(users, 5), torch.rand(4, 6)))
    assert kinds(served).count("linear") == 2
    assert_same(served, model, (torch.rand(users, 5), torch.rand(9, 6)))


def test_a_model_that_changes_itself_goes_on_doing_so_in_a_copy():
    class Counting(nn.Linear):
        def forward(self, x):
            self.bias.add_(1)
            return super().forward(x)

    model, x = Counting(3, 2).requires_grad_(False), torch.rand(2, 3)
    bias = model.bias.clone()
    served = exact(model, x)
    assert torch.equal(model.bias, bias)
    torch.testing.assert_close(served(x) + 1, served(x))


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_scripted_modules_run_as_they_are():
    top, request = torch.jit.script(nn.Sequential(nn.Linear(12, 12))), (torch.rand(5, 12),)
    for model in top, nn.Sequential(nn.Linear(12, 12), top):
        assert_same(exact(model, torch.rand(2, 12)), model, request)


def test_a_random_model_stays_random():
    model = between_layers(lambda x: F.dropout(x + 1, 0.5, training=True))
    request = torch.randint(20, (30, 2))
    served = exact(model, request)
    assert not torch.equal(served(request), served(request))


def test_inputs_constants_and_repeats_may_be_outputs():
    def forward(x, layer):
        y = layer(x)
        return {"a": y, "b": [y, x, None], "c": layer.bias * 2}

    model = Function(forward, layer=nn.Linear(3, 4))
    served, request = exact(model, torch.rand(2, 3)), (torch.rand(5, 3),)
    served(*request)["c"].zero_()
    assert_same(served, model, request)


def import_the_compiler_while_exporting():
    assert "torch._dynamo" not in sys.modules
    plain = len
    with _symbolic_len():
        assert len is not plain
        importlib.import_module("torch._dynamo")  # as the exporter does
    compiled = torch.compile(lambda x, items: x * len(items), fullgraph=True, backend="eager")
    assert len is plain and compiled(torch.ones(()), [1, 2]) == 2


def test_the_compiler_knows_len_although_optimize_was_the_first_to_import_it():
    in_own_process(import_the_compiler_while_exporting)
