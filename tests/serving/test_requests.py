"""Requests that are wrong, odd, large or simultaneous."""

import copy
import pickle
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn

from fbgemm_gpu import deploy
from tests.serving import models
from tests.serving.support import Function, assert_same, error


@pytest.fixture(scope="module")
def wide():
    model = models.WideAndDeep().eval()
    return model, deploy.optimize(model, model.request(4))


def changed(tensor, position, value):
    tensor = tensor.clone()
    tensor[position] = value
    return tensor


FAULTS = [
    (0, lambda x: x[:, 1:], r"dense has shape \[6, 6\].*\[any, 7\]"),
    (0, lambda x: x.flatten(), r"dense has shape \[42\]"),
    (0, lambda x: x[1:], "elements, but needs"),
    (0, lambda x: x.double(), "dense is torch.float64"),
    (0, lambda x: x.to("meta"), "on meta"),
    (0, lambda x: x.tolist(), "must be a tensor"),
    (1, lambda x: changed(x, (5, 3), 50), "is 50, out of range for peaks, which has 50 rows"),
    (1, lambda x: changed(x, (0, 3), -1), "is -1, out of range"),
    (2, lambda x: changed(x, -1, 1000), "is 1000, out of range for wide"),
    (3, lambda x: changed(x, 0, 1), "must start at 0"),
    (3, lambda x: changed(x, 2, 2**30), "must not fall"),
    (3, lambda x: changed(x, -1, 2**30), "covers 1073741824 ids"),
    (3, lambda x: x[:-1], "elements, but needs"),
    (4, lambda x: x[1:], "weights has .* elements, but words has"),
]


@pytest.mark.parametrize(("position", "spoil", "message"), FAULTS)
def test_a_wrong_request_gets_a_clear_error(wide, position, spoil, message):
    model, served = wide
    request = list(model.request(6))
    before = served(*request)
    with pytest.raises(RuntimeError, match=message):
        served(*request[:position], spoil(request[position]), *request[position + 1 :])
    assert torch.equal(served(*request), before)


def test_names_strides_and_integer_types_change_nothing(wide):
    model, served = wide
    dense, ids, words, offsets, weights = request = model.request(6)
    strided = dense.T.contiguous().T.requires_grad_(), ids.int(), words.long()
    assert torch.equal(served(*strided, weights=weights, offsets=offsets), served(*request))
    with pytest.raises(TypeError, match="optimized for the arguments"):
        served(dense, ids)
    assert served(*model.request(0)).shape == (0,)


def test_an_argument_that_is_no_tensor_must_be_the_examples():
    model = models.TwoTowers().eval()
    served, (viewer, item) = deploy.optimize(model, model.request(2)), model.request(3)
    assert torch.equal(served(viewer, item, 0.5), served(viewer, item))
    with pytest.raises(RuntimeError, match=r"temperature is 2, but .* optimized for 0\.5"):
        served(viewer, item, temperature=2)
    with pytest.raises(RuntimeError, match=r"item must be a dict with"):
        served(viewer, {"id": item["id"]})


@pytest.mark.parametrize("width", [64, 1200], ids=["shared by item", "shared by layer"])
def test_an_items_bits_depend_on_no_other_item_or_thread(width):
    model = nn.Sequential(nn.EmbeddingBag(99, 64), *models.mlp(64, width, width, 1)).eval()
    ids, before = torch.randint(99, (700, 3)), torch.get_num_threads()
    served = deploy.optimize(model, ids[:64])
    whole = served(ids)
    try:
        for threads in 1, 3:
            torch.set_num_threads(threads)
            parts = ids.split([1, 2, 30, 667])
            with ThreadPoolExecutor(4) as pool:
                assert torch.equal(torch.cat(list(pool.map(served, parts))), whole)
    finally:
        torch.set_num_threads(before)


def test_an_optimized_model_is_not_copied(wide):
    for duplicate in copy.deepcopy, pickle.dumps:
        with pytest.raises(TypeError, match="use save"):
            duplicate(wide[1])


def precisions(served):
    return {step.name: step.precision for step in served.steps if step.size}


@pytest.mark.parametrize(
    ("precision", "limit"),
    # Twice the rounding of one value, in each of three layers.
    [("int4", 0.4), ("int8", 0.03), ("bf16_dynamic", 0.02), ("bf16", 0.02), ("fp16", 0.002)],
)
def test_a_precision_can_be_chosen_for_the_model_or_by_layer(precision, limit):
    model = nn.Sequential(nn.EmbeddingBag(99, 33), *models.mlp(33, 64, 9)).eval()
    ids = torch.randint(99, (200, 2))
    served = deploy.optimize(model, ids, precision={"": precision, "3": "fp32"})
    table = precision.removesuffix("_dynamic")
    assert precisions(served) == {"0": table, "1": precision, "3": "fp32"}
    assert limit / 100 < error(served, model, (ids,)) <= served.error * 1.01 < limit


def test_a_wrong_setting_is_refused():
    model, x = nn.Sequential(nn.Linear(3, 3)), torch.rand(2, 3)
    with pytest.raises(RuntimeError, match="must be one of"):
        deploy.optimize(model, x, precision="int3")
    with pytest.raises(RuntimeError, match="no such module"):
        deploy.optimize(model, x, precision={"top": "fp32"})


def test_a_few_large_inputs_are_balanced():
    model, scale = models.mlp(40, 64, 64, 1).eval(), torch.ones(40)
    scale[:2] = 1000
    model[0].weight.data /= scale
    served = deploy.optimize(model, torch.rand(5, 40) * scale)
    assert precisions(served)["0"] == "int8" and "balanced" in served.steps[1].note
    assert error(served, model, (torch.rand(500, 40) * scale,)) < 0.05


def test_only_a_layer_that_would_spoil_the_scores_is_kept_in_higher_precision():
    def forward(x, first, second):
        return second(first(x)).sum(1)

    model = Function(forward, first=nn.Linear(40, 64), second=nn.Linear(64, 16)).eval()
    model.parts.first.bias.data.normal_(0, 30)  # the second layer's inputs then hardly vary
    served, request = deploy.optimize(model, torch.randn(5, 40)), (torch.randn(500, 40),)
    assert precisions(served) == {"parts.first": "int8", "parts.second": "fp16"}
    assert "kept in higher precision" in repr(served)
    assert error(served, model, request) < 0.09
    assert error(deploy.optimize(model, request, precision="int8"), model, request) > 0.09


@pytest.mark.parametrize("scale", [1e-7, 1e6])
def test_tables_beyond_the_range_of_fp16_keep_their_accuracy(scale):
    table = nn.EmbeddingBag(99, 32, _weight=torch.randn(99, 32) * scale)
    ids = torch.randint(99, (70, 2))
    served = deploy.optimize(table, ids)
    assert set(precisions(served).values()) == {"int8"} and error(served, table, (ids,)) < 0.01


def test_a_bf16_model_gives_bf16():
    model = nn.Sequential(nn.Embedding(9, 16), nn.Linear(16, 4)).bfloat16()
    served = deploy.optimize(model, torch.arange(3), precision="fp32")
    assert_same(served, model, (torch.arange(9),), tolerance=2**-7)
