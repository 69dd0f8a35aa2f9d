"""Whole models, against themselves in PyTorch."""

import copy
from functools import cache

import pytest
import torch
from torch import nn

from fbgemm_cpu._extensions import extensions_allowed
from fbgemm_gpu import deploy
from fbgemm_gpu import nn as ours
from tests.serving import models
from tests.serving.support import Function, assert_same, error, exact, kinds, left_in_pytorch

each_model = pytest.mark.parametrize("make", models.MODELS, ids=lambda make: make.__name__)


@cache
def planned(make):
    torch.manual_seed(0)
    model = make().eval()
    return model, exact(model, model.request(4))


@each_model
def test_one_plan_gives_the_models_scores_at_any_batch_size(make, isa):
    model, served = planned(make)
    assert left_in_pytorch(served) == []
    for items in 1, 2, 77:
        assert_same(served, model, model.request(items))


@each_model
def test_a_saved_model_gives_the_same_bits(make, tmp_path):
    model, served = planned(make)
    served.save(tmp_path / "model.fbg")
    loaded, request = deploy.load(tmp_path / "model.fbg"), model.request(9)
    assert_same(loaded, served, request, tolerance=0)
    assert repr(loaded) == repr(served)


@pytest.mark.parametrize("make", [models.CrossNetworks, models.MMoE, models.ListsOfBags])
def test_int8_is_the_default_and_leaves_the_model_alone(make):
    model = make().train()
    before = copy.deepcopy(model.state_dict())
    served = deploy.optimize(model, model.request(1))
    assert all(module.training for module in model.modules())
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)
    assert {"lookup", "linear"} <= {s.kind[:6] for s in served.steps if s.precision == "int8"}
    request = model.request(500)
    assert 0 < error(served, model.eval(), request) < 0.09
    scores = served(*request)
    for weight in model.parameters():
        weight.data.zero_()
    torch.testing.assert_close(served(*request), scores, rtol=0, atol=0)


def test_spare_tolerance_buys_headroom_on_x86_without_vnni(isa):
    model, x = models.mlp(256, 256, 256, 4), torch.randn(900, 256)
    with extensions_allowed(False):
        for tolerance, has_headroom in (0.09, isa.startswith("avx")), (0.016, False):
            served = deploy.optimize(model, x[:5], tolerance=tolerance)
            assert ("headroom" in repr(served)) == has_headroom
            assert error(served, model, (x,)) < tolerance


@pytest.mark.parametrize("interaction", models.INTERACTIONS)
def test_every_spelling_of_the_interaction_is_the_same_step(interaction):
    model = models.DLRM(interaction).eval()
    served = exact(model, model.request(3))
    assert kinds(served) == kinds(planned(models.DLRM)[1])
    assert "copy" not in kinds(served)
    (dots,) = (step for step in served.steps if step.kind == "dots")
    assert dots.note == f"{15 * models.DIM} products → 15"
    assert_same(served, model, model.request(20))


class ReadsItself(nn.Module):
    """The exporter alone would refuse each line."""

    def __init__(self):
        super().__init__()
        self.table = nn.Embedding(20, 8, max_norm=1.0)
        self.blocks = nn.TransformerEncoder(
            nn.TransformerEncoderLayer(8, 2, 8, batch_first=True), 1
        )
        self.register_buffer("is_doubled", torch.tensor(True))
        self.sizes = torch.tensor([1, 3])

    def forward(self, ids):
        x = torch.cat(self.table(ids).split(self.sizes.tolist(), 1)[::-1], 1)
        x = self.blocks(x, nn.Transformer.generate_square_subsequent_mask(4))
        (chosen := torch.zeros(8))[2:5] = 1
        return x[:, -1, int(chosen.sum())] * (2 if self.is_doubled else 1)


def test_a_model_may_read_what_no_request_changes():
    model = ReadsItself().eval()
    before = model.table.weight.clone()
    served = exact(model, torch.randint(20, (3, 4)))
    assert left_in_pytorch(served) == [] and torch.equal(model.table.weight, before)
    assert_same(served, model, (torch.randint(20, (30, 4)),))


def test_this_librarys_modules_converted_and_fused():
    def forward(dense, ids, words, starts, named, dlrm, films):
        pooled = named({"a": ids[:, 0], "b": ids, "c": (words, starts)})
        return dlrm(dense, ids) + ours.functional.gather_dot(pooled, films.weight, ids).sum(1)

    tables = {"s": (models.ROWS, 8), "t": (models.ROWS, 3)}
    named = ours.EmbeddingBagCollection(tables, {"a": "s", "b": "t", "c": "s"})
    parts = {"named": named, "dlrm": models.DLRM(), "films": nn.Embedding(models.ROWS, 19)}
    model = ours.fuse(ours.convert(Function(forward, **parts))).eval()

    def request(items):
        words, offsets = models.bags(items)
        return *parts["dlrm"].request(items), words, offsets[:-1]

    served = exact(model, request(3))
    assert left_in_pytorch(served) == []
    assert_same(served, model, request(20))
