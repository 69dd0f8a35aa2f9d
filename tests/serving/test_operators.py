"""Each native step against the PyTorch operators that it stands for."""

import math
import random
from functools import cache

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import fbgemm_cpu
from fbgemm_cpu._extensions import extensions_allowed
from fbgemm_gpu import deploy
from tests.serving.support import Function, assert_same, exact, left_in_pytorch

ACTIVATIONS = {
    name: getattr(torch, name, None) or getattr(F, name)
    for name in (
        *("relu", "sigmoid", "tanh", "erf", "exp", "expm1", "log", "log1p", "log2", "sqrt"),
        *("rsqrt", "abs", "floor", "ceil", "sin", "cos", "neg", "reciprocal", "square", "sign"),
        *("isnan", "silu", "softplus", "elu", "selu", "mish", "leaky_relu", "hardswish", "relu6"),
        *("softsign", "nan_to_num", "gelu", "round", "trunc", "exp2"),
    )
}
ACTIVATIONS["gelu_tanh"] = lambda x: F.gelu(x, approximate="tanh")
ACTIVATIONS["power"] = lambda x: x.abs() ** 1.7
EXTREMES = [0.0, -0.0, 1e-30, -1e-30, 1e-5, 0.2499, 0.2501, -1, 30, -30, 87, -86, 89, -110, 3e30]


@cache
def planned(function, *shapes):
    model = Function(function)
    served = exact(model, tuple(torch.rand(3, *shape) + 1 for shape in shapes))
    assert left_in_pytorch(served) == []
    return model, served


def activations(x):
    return {name: function(x) for name, function in ACTIVATIONS.items()}


def test_activations_hold_over_the_whole_range(isa):
    model, served = planned(activations, (19,))
    x = torch.cat([torch.randn(19 * 50) * 3, torch.tensor([*EXTREMES, math.nan, 1, 2, -1e4])])
    ours, theirs = served(x.view(-1, 19)), model(x.view(-1, 19).double())
    for name, wanted in theirs.items():
        wanted = wanted.float().nan_to_num(math.nan) if name == "nan_to_num" else wanted
        # Several are differences of numbers near 1.
        torch.testing.assert_close(
            ours[name], wanted.to(ours[name].dtype), rtol=3e-6, atol=5e-7, equal_nan=True, msg=name
        )


def along_each_dimension(x, y):
    results = [x @ y.mT, x.mT @ y, x * y[:, :1], x - y[..., :1], torch.where(x > y, x, 2.0)]
    for dim in 1, 2:
        results += [x.sum(dim), x.amax(dim), x.min(dim).values, (x / 4 + 1).prod(dim), x.var(dim)]
        results += [x.softmax(dim), (x * y).sum(dim), (x * y[..., :1]).mean(dim), x.norm(dim=dim)]
    return *results, F.layer_norm(x, x.shape[2:]), (x > 0).any(2), (x > 0).sum(1)


@pytest.mark.parametrize("shape", [(2, 3), (5, 16), (7, 37), (6, 128)])
def test_reductions_and_products(shape, isa):
    model, served = planned(along_each_dimension, shape, shape)
    assert_same(served, model, (torch.randn(11, *shape), torch.randn(11, *shape)))


@pytest.mark.parametrize("shape", [(2, 4, 16), (3, 9, 43), (1, 17, 32)])
def test_attention(shape, isa):
    model, served = planned(F.scaled_dot_product_attention, shape, shape, shape)
    assert_same(served, model, torch.randn(3, 5, *shape).unbind())


def ranking(x, ids):
    values, places = x.topk(2)
    gates = torch.zeros_like(x).scatter(2, places, values.softmax(2))
    counts = torch.zeros(len(x), 5).scatter_add(1, ids, x[:, 0, :3])
    picks = x.gather(1, ids[:, :, None].expand(-1, -1, 7)), x[torch.arange(len(x)), ids[:, 0] - 2]
    sums = ids.sum(1), ids.amin(1), ids.cumsum(1), x.cumsum(1), ids.gather(1, ids % 3), ids >> 1
    extremes = *x.min(1), *x.max(2, keepdim=True), x.argmax(1), *x.topk(3, 1, largest=False)
    bins = [torch.bucketize(x.round(), torch.arange(-2.0, 2), right=r) for r in (False, True)]
    orders = [(x * 2).round().sort(stable=True, descending=own) for own in (False, True)]
    bins += [torch.searchsorted(torch.arange(-2.0, 2), x.round(), side="right")]
    others = F.one_hot(ids, 5), x % -0.7, x.fmod(0.7), *orders[0], *orders[1]
    return gates, counts, *picks, *sums, *extremes, *bins, *others


def test_ranking_and_picking():
    model, x, ids = Function(ranking), torch.randn(40, 5, 7), torch.randint(5, (40, 3))
    served = exact(model, (x[:3], ids[:3]))
    assert left_in_pytorch(served) == []
    x[0, 1, 2], x[1, 1, 1] = math.nan, -math.inf
    assert_same(served, model, (x, ids))
    with pytest.raises(RuntimeError, match=r"index 5, out of range .* size 5"):
        served(x, ids.clamp(min=5))


def test_what_picks_along_the_batch_stays_in_pytorch():
    def forward(x, ids, top):
        y, across = top(x), ids.expand(-1, 4)
        return y.cumsum(0), y.gather(0, across), y[ids[:, 0]], y.sort(0)[0], y.scatter(0, across, 1)

    model = Function(forward, top=nn.Linear(3, 4))
    served = exact(model, (torch.randn(2, 3), torch.tensor([[0], [1]])))
    assert_same(served, model, (torch.randn(9, 3), torch.randint(9, (9, 1))))


def test_windows_and_other_dtypes():
    def forward(x, mask, image, line, norm, pairs, memory):
        x = x.float() * mask.bool()[..., None] + mask[..., None].float()
        planes, last = image(x[:, None]), memory(x)[0]
        pools = F.max_pool2d(planes, 2, 1, 1), F.avg_pool2d(planes, 2), F.max_pool1d(x, 3)
        return *pools, line(x), norm(x), pairs(x, x), torch.cdist(x, x), last.double()

    model = Function(
        forward,
        image=nn.Conv2d(1, 3, (2, 3), (1, 2), (1, 0)),
        line=nn.Conv1d(4, 2, 2, dilation=2),
        norm=nn.GroupNorm(2, 4),
        pairs=nn.Bilinear(7, 7, 2),
        memory=nn.LSTM(7, 3, batch_first=True, bidirectional=True),
    )
    x, mask = torch.randn(9, 4, 7).double(), torch.randint(3, (9, 4), dtype=torch.uint8)
    served = exact(model, (x[:2], mask[:2]))
    assert left_in_pytorch(served) == []
    assert_same(served, model, (x, mask))


@pytest.mark.parametrize("lines", [1, 2, 4])
def test_codes_at_the_edge_of_their_headroom_give_the_same_bits(lines, isa):
    """Every 16-bit sum is as large as it may be, for one sign or the other, or one code larger."""
    for excess in 0, 1:
        signs = torch.randint(2, (70, 7, 1, 2, 1)) * 2 - 1
        codes = (signs * 64 // lines).expand(-1, -1, lines, 2, 2).flatten(1)[:, :-5].clone()
        codes[-1, 0] += excess * codes[-1, 0].sign()
        layer = fbgemm_cpu.Linear(codes.shape[1], 70, bias=False)
        layer.packed_weight = fbgemm_cpu.pack_codes(codes.char(), 1.0).data
        x = (torch.rand(31, codes.shape[1]) < 0.9).float()
        with extensions_allowed(False):
            served = deploy.optimize(layer, x)
            for items in 1, 2, 3, 4, 5, 31:
                assert torch.equal(served(x[:items]), layer(x[:items]))


def test_integers_wrap_and_round_as_pytorchs_do():
    def hashes(a, b):
        mixed = (a * 2654435761123 + b) ^ 77
        rounded = a // 7, a % -7, torch.div(a, 5, rounding_mode="trunc"), a.clamp(-3, 9), a.abs()
        return mixed, *rounded, a.int() * 65599, (a & 255) | 256, torch.where(a < b, a, 3), a / 2

    def request(items):
        sizes = 2 ** torch.randint(1, 63, (2, items, 5))
        return tuple(torch.randint(-(2**62), 2**62, sizes.shape) // sizes)

    served = exact(Function(hashes), request(2))
    assert left_in_pytorch(served) == []
    assert_same(served, hashes, request(99), tolerance=0)


def test_dividing_an_id_by_zero_raises():
    served = exact(Function(torch.remainder), (torch.ones(2, 1).long(), torch.ones(2, 1).long()))
    with pytest.raises(RuntimeError, match="by zero"):
        served(torch.ones(3, 1).long(), torch.zeros(3, 1).long())


class RandomProgram(nn.Module):
    """Operations on [B, any], each of which reads any earlier results."""

    def __init__(self, seed):
        super().__init__()
        self.seed, self.layers = seed, nn.ModuleDict()
        self(torch.rand(2, 24))

    def forward(self, x):
        draw, values = random.Random(self.seed), [x]
        for step in range(30):
            a, b = draw.choice(values[-4:]), draw.choice(values)
            width, cut = a.shape[1], min(a.shape[1], b.shape[1])
            factor = draw.choice([n for n in range(1, width + 1) if width % n == 0])
            grid, outputs = a.unflatten(1, (factor, -1)), draw.choice([1, 4, 12, 20])
            kind = draw.randrange(12)
            if kind < 2 and str(step) not in self.layers:
                self.layers[str(step)] = nn.Linear(grid.shape[2] if kind else width, outputs)
            if kind < 2:
                value = self.layers[str(step)](grid if kind else a)
                value = draw.choice([torch.relu, torch.tanh, lambda y: y * 0.5 - 1])(value)
            elif kind < 4:
                value = torch.cat(draw.sample([a, b, a[:, width // 2 :], F.pad(b, (0, 1))], 2), 1)
            elif kind == 4:
                value = a[:, :cut] * b[:, -cut:].sigmoid() + a[:, -cut:]
            elif kind == 5:
                value = draw.choice([grid.mT, grid.flip(1), grid.roll(1, 2), grid.triu()])
            elif kind == 6:
                value = (grid[:, :6] @ grid.mT).tanh()
            elif kind == 7:
                value = grid.softmax(draw.choice([1, 2]))
            elif kind == 8:
                value = grid * grid.mean(draw.choice([1, 2]), keepdim=True).cos()
            elif kind == 9:
                value = grid[:, :, 0].softmax(1)[:, None] @ grid
            elif kind == 10:
                value = a[:, draw.choices(range(width), k=outputs)]
            else:
                value = a.clone()
                value[:, :cut] -= b[:, :cut]
            values.append(value.flatten(1)[:, :120])
        return values[-1], *draw.sample(values[1:-1], 3)


@pytest.mark.parametrize(
    "seed", [0, 1, *(pytest.param(seed, marks=pytest.mark.costly) for seed in range(2, 5))]
)
def test_random_programs(seed):
    model = RandomProgram(seed).eval()
    served = exact(model, torch.randn(3, 24))
    assert left_in_pytorch(served) == []
    assert_same(served, model, (torch.randn(50, 24),))
