"""`nn.fuse` on TorchRec's own layers."""

import copy

import pytest
import torch
from torch.testing import assert_close
from torchrec import EmbeddingBagCollection, EmbeddingBagConfig, KeyedJaggedTensor
from torchrec.fx import symbolic_trace
from torchrec.models.dlrm import DLRM, DLRM_DCN, InteractionArch
from torchrec.modules.crossnet import CrossNet, LowRankCrossNet
from torchrec.modules.mlp import Perceptron

from fbgemm_gpu.nn import fuse
from tests.test_fuse import small_numbers, step

KEYS = ["a", "b", "c"]


def tables():
    configs = [EmbeddingBagConfig(9, 8, name, feature_names=[name]) for name in KEYS]
    return EmbeddingBagCollection(configs)


def batch(size=5):
    lengths = torch.randint(3, (len(KEYS) * size,))
    values = torch.randint(9, (int(lengths.sum()),))
    return torch.randn(size, 4), KeyedJaggedTensor(KEYS, values, lengths=lengths)


MODELS = {
    "dlrm": (lambda: DLRM(tables(), 4, [8], [6, 1]), batch, "_dot_interaction_backward"),
    "dcn": (lambda: DLRM_DCN(tables(), 4, [8], [6, 1], 2, 3), batch, "_cross_backward"),
    "cross": (lambda: CrossNet(7, 3), lambda: [torch.randn(5, 7)], "_cross_backward"),
}


@pytest.mark.parametrize("name", MODELS)
@pytest.mark.parametrize("autocast", [False, True])
def test_a_step_gives_the_same_result_and_gradients(name, autocast):
    build, inputs_of, kernel = MODELS[name]
    model, inputs = build(), inputs_of()
    for parameter in model.parameters():
        parameter.data.normal_(0, 0.4)
    fused = fuse(copy.deepcopy(model))
    (expected, gradients), _ = step(model, *inputs, autocast=autocast)
    (actual, ours), names = step(fused, *inputs, autocast=autocast)
    assert kernel in names and not names & {"bmm", "index", "split_with_sizes"}
    assert list(fused.state_dict()) == list(model.state_dict()) and actual.dtype == expected.dtype
    error = 8 * torch.finfo(torch.bfloat16 if autocast else torch.float32).eps
    for a, b in zip((actual, *ours), (expected, *gradients), strict=True):
        assert (a - b).norm() <= error * b.norm()


def test_a_wide_perceptron_is_one_kernel_on_avx2_unless_its_layer_is_watched(isa):
    model, x = Perceptron(128, 130), small_numbers(129, 128)
    for weight in model.parameters():
        weight.data = small_numbers(*weight.shape)
    expected, _ = step(model, x)
    actual, names = step(fuse(model), x)
    assert_close(actual, expected, rtol=0, atol=0)
    assert ("relu" in names) == (isa != "avx2")
    model._linear.register_forward_hook(lambda _, inputs, output: output * 0)
    assert not model(x).any()


def test_features_that_arrive_in_another_order_are_put_in_order():
    model, inputs = MODELS["dlrm"][0](), batch()
    model.sparse_arch._sparse_feature_names.reverse()
    expected = model(*inputs)
    assert_close(fuse(model)(*inputs), expected)


@pytest.mark.parametrize(
    ("layer", "inputs"),
    [
        (LowRankCrossNet(4, 2), [torch.randn(2, 3, 4)]),
        (LowRankCrossNet(4, 2).double(), [torch.randn(2, 4).double()]),
        (InteractionArch(2), [torch.randn(3, 4), torch.randn(3, 5, 4)]),
        (InteractionArch(0), [torch.randn(3, 4), torch.randn(3, 0, 4)]),
    ],
)
def test_calls_that_the_kernels_do_not_suit_run_as_before(layer, inputs):
    expected = layer(*inputs)
    assert torch.equal(fuse(layer)(*inputs), expected)


def test_a_fused_model_is_traced_scripted_and_compiled():
    model, inputs = fuse(MODELS["dlrm"][0]()), batch()
    expected, traced = model(*inputs), symbolic_trace(model)
    assert "fbgemm._dot" not in traced.code
    assert_close(torch.jit.script(traced)(*inputs), expected)
    model.inter_arch = torch.compile(model.inter_arch, fullgraph=True, backend="aot_eager")
    assert_close(model(*inputs), expected)
    model(*inputs).sum().backward()
