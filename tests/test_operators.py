"""The checks that every operator gets from its cases."""

import copy
import doctest
import re

import pytest
import torch
from torch.utils._pytree import tree_map_only

from fbgemm_gpu.ops._registry import OPERATORS
from tests.cases import cases_of
from tests.support import NAMES, NATIVE, op, strided, threads


@pytest.mark.parametrize("name", NAMES)
def test_has_cases(name):
    assert cases_of(name)


@pytest.mark.parametrize("name", NATIVE)
def test_kernel_matches_plain_twin(name, isa):
    for case in cases_of(name):
        case.assert_same(case.run(op(name)), case.run(OPERATORS[name].plain))


@pytest.mark.parametrize("name", NATIVE)
def test_thread_count_changes_nothing(name):
    for case in cases_of(name):
        case.terms = 0
        with threads(1):
            expected = case.run(op(name))
        with threads(3):
            case.assert_same(case.run(op(name)), expected)


@pytest.mark.parametrize(
    "name", [n for n in NATIVE if re.search(r"Tensor\S*\[\].*\) ->", str(op(n)._schema))]
)
@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_a_scripted_caller_keeps_its_lists(name, mode):
    """Python's lists are converted for each call, but TorchScript's are shared with the kernel."""
    arguments = op(name)._schema.arguments
    names = ", ".join(argument.name for argument in arguments)
    typed = ", ".join(f"{argument.name}: {argument.type}" for argument in arguments)
    source = f"def call({typed}):\n    return torch.ops.fbgemm.{name}({names}), ({names},)\n"
    unit = torch.jit.CompilationUnit()
    unit.define(source, {"torch": torch}.get)
    for case in cases_of(name):
        given = [*case.args, *(argument.default_value for argument in arguments[len(case.args) :])]
        with mode():
            _, kept = unit.call(*copy.deepcopy(given))
        for before, after in zip(given, kept, strict=True):
            if isinstance(before, list):
                assert [x is None for x in after] == [x is None for x in before]


@pytest.mark.parametrize("name", NAMES)
def test_strides_change_nothing(name):
    for case in cases_of(name):
        args = tree_map_only(torch.Tensor, strided, case.args)
        case.assert_same((op(name)(*args), args), case.run(op(name)))


@pytest.mark.parametrize("name", NAMES)
def test_schema_and_shape_function_are_true(name, monkeypatch):
    # opcheck looks for writes with allclose, which has no kernel for FP8.
    def widened(*tensors, allclose=torch.allclose, **options):
        return allclose(*(x.float() if x.itemsize == 1 else x for x in tensors), **options)

    monkeypatch.setattr(torch, "allclose", widened)
    for case in cases_of(name)[:4]:
        torch.library.opcheck(op(name), case.args, test_utils=("test_schema", "test_faketensor"))


@pytest.mark.parametrize("name", [n for n in NAMES if not n.startswith("_")])
def test_docstring_example_is_true(name):
    names = {"torch": torch, "ops": torch.ops.fbgemm}
    example = doctest.DocTestParser().get_doctest(OPERATORS[name].plain.__doc__, names, name, "", 0)
    failed, attempted = doctest.DocTestRunner(optionflags=doctest.NORMALIZE_WHITESPACE).run(example)
    assert attempted and not failed
