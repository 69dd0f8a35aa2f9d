"""`nn.fuse` on hand-written models. tests/torchrec/test_fuse.py has TorchRec's layers."""

import copy
import io
import pickle

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint

from fbgemm_gpu.nn import fuse

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning")


class Calls(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.names = set()

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        self.names.add(op._opname)
        return op(*args, **(kwargs or {}))


def step(model, *inputs, autocast=False):
    """The result and all gradients, and the names of the operators that ran."""
    inputs = [x.detach().requires_grad_() if torch.is_tensor(x) else x for x in inputs]
    with Calls() as calls:
        with torch.autocast("cpu", enabled=autocast):
            result = model(*inputs)
        wanted = [*filter(torch.is_tensor, inputs), *model.parameters()]
        weights = torch.arange(result.numel()).view(result.shape) % 3 - 1
        gradients = torch.autograd.grad((result * weights).sum(), wanted, allow_unused=True)
    return (result, gradients), calls.names


class Layer(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, *inputs):
        return self.function(*inputs)


class Reversal(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x: x.view_as(x))
    backward = staticmethod(lambda ctx, gradient: -gradient)


def lower(z):
    pairs = [(i, j) for i in range(z.shape[1]) for j in range(i)]
    return z[:, torch.tensor([i for i, _ in pairs]).long(), [j for _, j in pairs]]


def upper_mask(z):
    return torch.ones(z.shape[1:], dtype=torch.bool).triu(1)


def scaled_in_place(x):
    z = x @ x.mT
    z *= 0.5
    return lower(z).mul_(2)


def changed_after_its_transpose(x):
    x = x.clone()
    transposed = x.mT
    with torch.no_grad():
        x += 1
    return x @ transposed


def penalized(x):
    z = torch.bmm(x, x.mT)
    return torch.cat(
        [
            g.flatten()
            for g in torch.autograd.grad(lower(z).square().sum(), (z, x), create_graph=True)
        ]
    )


PRODUCTS = {
    "bmm": lambda x: torch.bmm(x, torch.transpose(x, 1, 2)),
    "matmul": lambda x: torch.matmul(x, x.transpose(-1, -2)),
    "operator": lambda x: x @ x.mT,
    "permute": lambda x: x.bmm(x.permute(0, 2, 1)),
    "einsum": lambda x: torch.einsum("bid, bjd -> bij", x, x),
    "ellipsis": lambda x: torch.einsum("...fk,...gk->...fg", x, x),
}
SELECTIONS = {
    "indices": lower,
    "negative": lambda z: z[..., torch.tensor([[-1], [0]]), torch.tensor([0, -1, 0])],
    "mask": lambda z: z[:, upper_mask(z)],
    "whole mask": lambda z: z[..., upper_mask(z).expand_as(z)],
    "rows": lambda z: z[:, [0, 0]],
    "columns": lambda z: z[..., [0, 0]],
    "masked_select": lambda z: z.masked_select(upper_mask(z)),
    "triu": lambda z: z.triu().flatten(1),
}
# Each looks like an interaction, or meddles with one.
TRAPS = {
    "detached": lambda x: x @ x.detach().mT,
    "reversed": lambda x: x @ Reversal.apply(x).mT,
    "reversed after": lambda x: x @ Reversal.apply(x.mT),
    "another": lambda x: x @ x.flip(1).mT,
    "samples swapped": lambda x: x @ x.transpose(0, 1),
    "columns": lambda x: x.mT @ x,
    "diagonal": lambda x: torch.einsum("bii,bji->bij", x, x),
    "doubles": lambda x: (y := x.double()) @ y.mT,
    "in place": scaled_in_place,
    "changed": changed_after_its_transpose,
    "penalty": penalized,
    "checkpoint": lambda x: checkpoint(lambda y: lower(y @ y.mT), x, use_reentrant=False),
    "vmap": lambda x: torch.vmap(lambda y: y @ y.mT)(x[None]),
}


def small_numbers(*shape):
    """Their products and sums are exact, even in BF16."""
    return torch.randint(-1, 2, shape).float()


@pytest.mark.parametrize("product", PRODUCTS)
@given(
    st.tuples(st.integers(0, 5), st.integers(1, 20), st.integers(2, 40)),
    st.sampled_from(list(SELECTIONS)),
    st.booleans(),
)
def test_a_dot_interaction_is_found_however_it_is_spelt(product, shape, selection, autocast):
    model = Layer(lambda x: SELECTIONS[selection](PRODUCTS[product](x)))
    x = small_numbers(*shape)
    expected, _ = step(model, x, autocast=autocast)
    actual, names = step(fuse(model), x, autocast=autocast)
    assert_close(actual, expected, rtol=0, atol=0)
    assert "_dot_interaction_backward" in names and "bmm" not in names
    assert ("gather" in names) == (selection in ("indices", "negative", "mask"))


@pytest.mark.parametrize("trap", TRAPS)
def test_a_model_computes_what_it_did(trap):
    model, x = Layer(TRAPS[trap]), small_numbers(4, 4, 4)
    expected, _ = step(model, x)
    assert_close(step(fuse(model), x)[0], expected, rtol=0, atol=0)


class Ranker(nn.Module):
    def __init__(self):
        super().__init__()
        self.mix, self.top = nn.Linear(64, 64), nn.Linear(64 + 6, 1)
        self.register_buffer("pairs", torch.tril_indices(4, 4, -1))

    def forward(self, x):
        vectors = x.view(-1, 4, 16)
        products = torch.bmm(vectors, vectors.transpose(1, 2))[:, self.pairs[0], self.pairs[1]]
        return self.top(torch.cat([x * self.mix(x) + x, products], 1))


def test_a_cross_layer_takes_mixed_precisions_without_a_copy():
    model, x = Ranker(), small_numbers(2048, 64)
    expected, _ = step(model, x, autocast=True)
    actual, names = step(fuse(model), x, autocast=True)
    assert {"_cross", "_cross_backward"} <= names
    assert_close(actual, expected, rtol=2**-6, atol=2**-6)


@pytest.mark.parametrize("autocast", [False, True])
def test_wide_linear_layers_skip_zeros_on_avx2(autocast, isa):
    model = Layer(nn.Sequential(nn.Linear(130, 256), nn.ReLU(inplace=True), nn.Linear(256, 128)))
    for weight in model.parameters():
        weight.data = small_numbers(*weight.shape)
    x = small_numbers(131, 130)
    expected, _ = step(model, x, autocast=autocast)
    actual, names = step(fuse(model), x, autocast=autocast)
    assert_close(actual, expected, rtol=0, atol=0)
    assert ("_skipping_product" in names) == (isa == "avx2" and not autocast)


def test_the_model_keeps_its_state_its_types_and_its_hooks():
    model, seen = Ranker(), []
    model.register_forward_hook(lambda module, *_: seen.append(module))
    state, text = model.state_dict(keep_vars=True), repr(model)
    assert fuse(fuse(model)) is model and isinstance(model, Ranker) and repr(model) == text
    assert type(model).__mro__[1] is Ranker and type(model.top) is nn.Linear
    step(model, torch.randn(3, 64))
    after = model.state_dict(keep_vars=True)
    assert list(after) == list(state) and all(after[key] is state[key] for key in state)
    assert seen == [model]


def test_a_module_with_nothing_to_replace_is_soon_left_alone():
    model = fuse(Layer(lambda: torch._C._len_torch_function_stack()))
    assert [model() for _ in range(5)] == [1, 1, 1, 0, 0]


def test_an_error_leaves_nothing_behind():
    with pytest.raises(RuntimeError, match="invalid for input of size 63"):
        fuse(Ranker())(torch.ones(63))
    assert torch._C._len_torch_function_stack() == 0
    with pytest.raises(TypeError, match="Module, not list"):
        fuse([Ranker()])


def through_a_file(scripted):
    torch.jit.save(scripted, file := io.BytesIO())
    return torch.jit.load(io.BytesIO(file.getvalue()))


SAVERS = {
    "pickle": lambda model, x: pickle.loads(pickle.dumps(model)),
    "script": lambda model, x: through_a_file(torch.jit.script(model)),
    "trace": lambda model, x: through_a_file(torch.jit.trace(model, x)),
    "fx": lambda model, x: torch.fx.symbolic_trace(model),
    "export": lambda model, x: torch.export.export(model, (x,)).module(),
}


@pytest.mark.parametrize("way", SAVERS)
def test_what_is_saved_holds_the_layers_as_they_were_written(way):
    model, x = fuse(Ranker()), torch.randn(3, 64)
    (result, _), names = step(SAVERS[way](model, x), x)
    assert "bmm" in names
    assert_close(result, model(x))


def test_a_copy_is_fused_and_has_its_own_parameters():
    model = fuse(Ranker())
    clone = copy.deepcopy(model)
    assert "bmm" not in step(clone, torch.randn(3, 64))[1]
    assert clone.top.weight is not model.top.weight


def test_a_fused_model_compiles_whole_or_in_part():
    model, x = Ranker(), torch.randn(3, 64)
    expected, options = model(x), {"fullgraph": True, "backend": "eager"}
    assert_close(torch.compile(fuse(model), **options)(x), expected)
    model.mix = torch.compile(model.mix, **options)
    assert_close(model(x), expected)
