"""Each derivative of each operator is right, or raises. The operators' cases drive it all."""

import re
from functools import cache

import pytest
import torch
from torch import Tensor, func
from torch.autograd import forward_ad
from torch.testing import assert_close
from torch.utils._pytree import tree_flatten, tree_leaves

from tests.cases import cases_of
from tests.support import NAMES, op

# These make a tensor anew, view its memory from another device, or write into an argument.
NOT_FUNCTIONS = re.compile("new_|uvm_to_(cpu$|device)|masked_index_|.*Out$")
PRODUCTS = re.compile("bmm|attention|vec_jagged_2d_mul")


def floats_in(tree):
    return [x for x in tree_leaves(tree) if isinstance(x, Tensor) and x.is_floating_point()]


class Call:
    """An operator as a function from some of a case's tensors to its float results."""

    def __init__(self, name, args, chosen):
        self.name, (self.leaves, self.structure) = name, tree_flatten(args)
        self.places = [i for i, x in enumerate(self.leaves) if any(x is y for y in chosen)]
        self.inputs = tuple(self.leaves[i].detach() for i in self.places)

    def __call__(self, *inputs):
        leaves = [x.detach() if isinstance(x, Tensor) else x for x in self.leaves]
        for place, tensor in zip(self.places, inputs, strict=True):
            leaves[place] = tensor
        return tuple(floats_in(op(self.name)(*self.structure.unflatten(leaves))))

    def loss(self, *inputs):
        return sum(result.sin().sum() for result in self(*inputs))


def tracked(tensors):
    return tuple(x.detach().clone().requires_grad_() for x in tensors)


def is_refused(call):
    results = [x for x in call(*tracked(call.inputs)) if x.requires_grad]
    try:
        torch.autograd.backward(results, [torch.zeros_like(x) for x in results])
    except NotImplementedError as error:
        return f"fbgemm::{call.name} has no derivative" in str(error)
    return False


@cache
def calls_of(name):
    """Whether the operator refuses derivatives, and its calls: in FP64, unless it refuses."""
    cases = cases_of(name)
    wanted = [(case, [x for x in floats_in(case.args) if x.requires_grad]) for case in cases]
    if calls := [Call(name, case.args, chosen) for case, chosen in wanted if chosen]:
        return False, calls
    has_kernel = torch._C._dispatch_has_kernel_for_dispatch_key(f"fbgemm::{name}", "Autograd")
    if NOT_FUNCTIONS.match(name) or (name.startswith("_") and not has_kernel):
        return False, []
    calls = [Call(name, case.args, floats_in(case.args)) for case in cases if floats_in(case.args)]
    calls.sort(key=lambda call: abs(sum(x.numel() for x in call.inputs) - 100))
    calls = [call for call in calls[:3] if call(*(x.clone() for x in call.inputs))]
    if calls and is_refused(calls[0]):
        return True, calls
    for call in calls:
        call.inputs = tuple(x.double() for x in call.inputs)
    return False, [call for call in calls if any(x.any() for x in call(*call.inputs))]


def differentiable_calls(name, most=3):
    refuses, calls = calls_of(name)
    return [] if refuses else calls[:: -(-len(calls) // most) or 1]


each_operator = pytest.mark.parametrize(
    "name", [name for name in NAMES if re.search(r"Tensor.*-> .*Tensor", str(op(name)._schema))]
)


@each_operator
def test_gradients_and_tangents_match_finite_differences(name):
    for call in differentiable_calls(name, most=100):
        torch.autograd.gradcheck(call, tracked(call.inputs), fast_mode=True, check_forward_ad=True)


@each_operator
def test_every_way_to_a_second_derivative_agrees(name):
    """A gradient penalty, and `torch.func` in either order, against differences of gradients."""
    for call in differentiable_calls(name):
        x, every = call.inputs, tuple(range(len(call.inputs)))
        small = torch.finfo(call(*x)[0].dtype).eps ** (1 / 3)
        direction = tuple(map(torch.randn_like, x))

        def gradient_at(inputs, call=call):
            options = {"create_graph": True, "materialize_grads": True}
            return torch.autograd.grad(call.loss(*inputs), inputs, **options)

        ahead, behind = (
            gradient_at(tracked(a + step * d for a, d in zip(x, direction, strict=True)))
            for step in (small, -small)
        )
        expected = tuple((a - b) / (2 * small) for a, b in zip(ahead, behind, strict=True))
        first = gradient_at(inputs := tracked(x))
        slope = sum((g * d).sum() for g, d in zip(first, direction, strict=True))
        forward_slope = lambda *at: func.jvp(call.loss, at, direction)[1]  # noqa: B023, E731
        assert_close(forward_slope(*x), slope, check_dtype=False)
        gradient, over_reverse = func.jvp(func.grad(call.loss, every), x, direction)
        assert_close(gradient, first)
        penalty = torch.autograd.grad(slope, inputs, materialize_grads=True)
        for second in penalty, over_reverse, func.grad(forward_slope, every)(*x):
            size = max(1, *(float(e.detach().norm()) for e in expected))
            assert_close(second, expected, rtol=0, atol=small * size)


@each_operator
def test_a_derivative_that_is_not_offered_raises(name):
    refuses, calls = calls_of(name)
    for call in calls if refuses else []:
        assert is_refused(call)
        x, message = call.inputs, f"fbgemm::{name} has no derivative"
        with pytest.raises(NotImplementedError, match=message):
            func.vjp(call, *x)
        with pytest.raises(NotImplementedError, match=message), forward_ad.dual_level():
            call(*(forward_ad.make_dual(a.contiguous(), a.contiguous()) for a in x))


@each_operator
def test_autocast_is_followed(name):
    """Products run in its low precision, as `bmm` does. The others take mixed floats, as `cat`."""
    if name.startswith("_") or "backward" in name:  # which run outside autocast
        return
    for call in differentiable_calls(name, most=2):
        call = Call(name, call.structure.unflatten(call.leaves), floats_in(call.leaves))
        low = tuple(x.bfloat16() for x in call.inputs)
        for narrow in range(-1, min(len(low), 3)):
            mixed = tracked(x if i == narrow else x.float() for i, x in enumerate(low))
            with torch.autocast("cpu", torch.bfloat16):
                results = call(*mixed)
            if PRODUCTS.search(name):
                assert_close(results, call(*low), rtol=0, atol=0)
            else:
                expected = call(*(x.float() for x in low))
                assert_close(results, expected, rtol=2**-7, atol=2**-7, check_dtype=False)
            sum(result.sum() for result in results).backward()


def test_a_compiled_program_raises_only_when_it_reaches_a_missing_derivative():
    decode = torch.compile(
        lambda x: torch.ops.fbgemm.Bfloat16QuantizedToFloat(x), fullgraph=True, backend="aot_eager"
    )
    result = decode(torch.ones(3, dtype=torch.bfloat16, requires_grad=True))
    assert result.tolist() == [1, 1, 1]
    with pytest.raises(NotImplementedError, match="Bfloat16QuantizedToFloat has no derivative"):
        result.sum().backward()
