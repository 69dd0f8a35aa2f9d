"""Walks the dispatcher, so that no operator escapes the compilers' requirements or the snapshot.

After adding an operator, run `python -m tests.deploy.test_registry` to extend the snapshot.
"""

from functools import partial
from pathlib import Path

import pytest
import torch
from torch.testing._internal.optests import aot_autograd_check
from torch.utils._pytree import tree_leaves, tree_map_only

from fbgemm_gpu.ops._registry import HELPERS
from tests.cases import cases_of
from tests.support import NAMES, op

SNAPSHOT = Path(__file__).parents[2] / "fbgemm_gpu/csrc/libtorch/schemas.txt"
REGISTERED = sorted(
    name.removeprefix("fbgemm::")
    for name in torch._C._dispatch_get_all_op_names()
    if name.startswith("fbgemm::")
)


def has_kernel(name, *keys):
    return any(torch._C._dispatch_has_kernel_for_dispatch_key(f"fbgemm::{name}", k) for k in keys)


def test_every_operator_is_declared_through_the_registry():
    assert sorted([*NAMES, *HELPERS]) == REGISTERED


def test_every_operator_runs_on_the_cpu_has_a_shape_function_and_is_tagged():
    composite = "CompositeImplicitAutograd"
    assert [
        n for n in REGISTERED if not has_kernel(n, "CompositeExplicitAutograd", composite)
    ] == []
    assert [n for n in REGISTERED if not has_kernel(n, "Meta", composite)] == []
    assert [n for n in REGISTERED if torch.Tag.pt2_compliant_tag not in op(n).tags] == []


def breaking_changes():
    """Saved programs name private operators too, so those may only be extended as well."""
    for line in SNAPSHOT.read_text().splitlines():
        promised = torch._C.parse_schema(line)
        name = promised.name.removeprefix("fbgemm::")
        if name not in REGISTERED or not op(name)._schema.is_backward_compatible_with(promised):
            yield line


def snapshot():
    return "".join(f"{op(name)._schema}\n" for name in REGISTERED)


def test_schemas_keep_their_promises():
    assert list(breaking_changes()) == []
    assert SNAPSHOT.read_text() == snapshot(), "run `python -m tests.deploy.test_registry`"


def tensors_of(case):
    return [leaf for leaf in tree_leaves(case.args) if isinstance(leaf, torch.Tensor)]


def is_differentiable(case):
    return any(tensor.requires_grad for tensor in tensors_of(case))


def typical(cases):
    """The first case that has a gradient, or else the first, avoiding empty and large ones."""

    def oddness(case):
        sizes = [tensor.numel() for tensor in tensors_of(case)]
        return not is_differentiable(case), not 1 < max(sizes, default=2) < 100_000

    return min(cases, key=oddness)


@pytest.fixture
def comparing_any_values(monkeypatch):
    """opcheck takes two NaNs to differ, and looks for writes with allclose, which lacks FP8."""

    def widened(*tensors, allclose=torch.allclose, **options):
        return allclose(*(x.float() if x.itemsize == 1 else x for x in tensors), **options)

    monkeypatch.setattr(torch, "allclose", widened)
    close = partial(torch.testing.assert_close, equal_nan=True)
    monkeypatch.setattr(torch.testing, "assert_close", close)


@pytest.mark.usefixtures("comparing_any_values")
@pytest.mark.parametrize("name", NAMES)
def test_opcheck_passes_with_dynamic_shapes(name, request):
    cases = cases_of(name)
    for case in [typical(cases), *cases[: request.config.getoption("opcheck_cases")]]:
        if is_differentiable(case) and not tree_leaves(case.run(op(name)))[0].is_floating_point():
            # opcheck adds the results up in the type of the first, so it fails on its own sum.
            torch.library.opcheck(op(name), tree_map_only(torch.Tensor, torch.detach, case.args))
            aot_autograd_check(lambda *args: op(name)(*args)[::-1], case.args, {}, dynamic=True)
        else:
            torch.library.opcheck(op(name), case.args)


@pytest.mark.parametrize("name", NAMES)
def test_no_gradient_leaks_from_a_plain_implementation(name):
    def tracked(tensor):
        return tensor.detach().requires_grad_(tensor.is_floating_point())

    if not op(name)._schema.is_mutable:
        args = tree_map_only(torch.Tensor, tracked, typical(cases_of(name)).args)
        torch.library.opcheck(op(name), args, test_utils="test_autograd_registration")


if __name__ == "__main__":
    if SNAPSHOT.exists() and (broken := list(breaking_changes())):
        raise SystemExit("\n".join(["Saved programs need these schemas:", *broken]))
    SNAPSHOT.write_text(snapshot())
