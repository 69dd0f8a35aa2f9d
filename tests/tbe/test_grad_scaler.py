"""With `GradScaler`, a model trains as it does without loss scaling."""

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from fbgemm_gpu.optim import GradScaler
from tests.tbe.configurations import CONFIGURATIONS
from tests.tbe.support import contents, request, trainer


class Model(nn.Module):
    def __init__(self, wrap=lambda tables: tables, **options):
        super().__init__()
        self.tables = trainer([(9, 4), (4, 6)], **options)
        self.lookup = wrap(self.tables).__call__
        self.factor, self.top = nn.Parameter(torch.ones(())), nn.Parameter(torch.ones(10))
        self.optimizer = torch.optim.SGD([self.factor, self.top], lr=0.01)

    def forward(self, batch):
        pooled = self.lookup(batch.indices, batch.offsets, batch.weights * self.factor)
        return (pooled * self.top).square().mean()

    def contents(self):
        return contents(self.tables), self.factor.item(), self.top.tolist()


def recomputing(tables):
    return lambda *inputs: checkpoint(tables, *inputs, use_reentrant=True)


def compiling(tables):
    return torch.compile(tables, fullgraph=True, dynamic=True, backend="aot_eager")


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("adam", {}),
        ("sgd_clipped", {}),
        ("rowwise", {"gradient_accumulation_steps": 2}),
        *(("adam", {"wrap": wrap}) for wrap in (torch.jit.script, recomputing, compiling)),
    ],
)
def test_scaling_changes_nothing_and_an_overflow_skips_the_whole_step(name, options):
    scaler = GradScaler("cpu", init_scale=1024)
    scaled, plain = (Model(**CONFIGURATIONS[name], **options) for _ in range(2))
    for overflows in False, "dense", False, "everywhere", False, False:
        batch, scale = request(plain.tables, weighted=True), scaler.get_scale()
        scaled.optimizer.zero_grad(), plain.optimizer.zero_grad()
        scaler.scale(scaled(batch) * (torch.inf if overflows == "everywhere" else 1)).backward()
        if overflows == "dense":
            scaled.top.grad[0] = torch.inf
        if not overflows:
            plain(batch).backward()
            plain.optimizer.step()
        batch.indices.zero_()
        scaler.step(scaled.optimizer)
        scaler.update()
        assert scaled.contents() == plain.contents()
        assert scaler.get_scale() == scale / (2 if overflows else 1)


@pytest.mark.parametrize("fused", [False, True])
def test_an_overflow_in_the_tables_alone_skips_the_optimizer(fused):
    model, scaler = Model(), GradScaler("cpu")
    optimizer = torch.optim.Adam([model.top], fused=fused)
    before, batch = model.contents(), request(model.tables)
    scaler.scale(batch(model.tables).sum() * 1e38 + model.top.sum()).backward()
    scaler.step(optimizer)
    assert model.contents() == before


def test_other_backward_passes_are_left_alone():
    model, plain, scaler = Model(), Model(), GradScaler("cpu")
    batch, loss = request(model.tables, weighted=True), model.top.sum()
    loss.register_hook(lambda _: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        scaler.scale(loss).backward()
    scaler.scale(model.top.sum()).backward()
    model(batch).backward(), plain(batch).backward()
    assert model.contents() == plain.contents()
