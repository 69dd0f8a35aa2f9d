import copy
import doctest
import io

import pytest
import torch
from torch import nn

import fbgemm_cpu
from fbgemm_cpu import Linear, convert

# The relative error of one layer on Gaussian data is about half of these.
ERRORS = {"int8_dynamic": 0.015, "int8": 0.008, "int4": 0.12, "fp16": 4e-4, "bf16": 3e-3}
ERRORS["bf16_dynamic"] = ERRORS["bf16"] * 2**0.5  # two roundings


def mlp():
    return nn.Sequential(nn.Linear(64, 48), nn.ReLU(), nn.Linear(48, 20, bias=False)).eval()


def relative_error(actual, expected):
    return (actual - expected).norm() / expected.norm()


@pytest.mark.parametrize("precision", ERRORS)
def test_a_converted_model_is_close(precision):
    model, x = mlp(), torch.randn(3, 7, 64)
    expected = model(x)
    assert convert(model, precision) is model
    assert [type(layer) for layer in model] == [Linear, nn.ReLU, Linear]
    assert 0 < relative_error(model(x), expected) < 2**0.5 * ERRORS[precision]


@pytest.mark.parametrize("precision", ERRORS)
def test_state_loads_from_packed_and_from_float_layers(precision):
    original, x = nn.Linear(40, 9), torch.randn(2, 40)
    layer = Linear.from_float(original, precision, relu=True)
    for state in (layer.state_dict(), original.state_dict()):
        fresh = Linear(40, 9, precision=precision, relu=True)
        keys = list(state)
        fresh.load_state_dict(state)
        assert torch.equal(fresh(x), layer(x)) and list(state) == keys
    assert layer(x).min() == 0


def test_a_failed_load_changes_nothing():
    layer = Linear.from_float(nn.Linear(8, 4))
    before = copy.deepcopy(layer.state_dict())
    damaged = Linear(8, 4).state_dict()
    damaged["packed_weight"][-1] ^= 1
    for state, message in [
        (damaged, "checksum"),
        (Linear(7, 4).state_dict(), r"is \('int8', 4, 8, None\), but the weights' is .*7"),
        (Linear(8, 4, precision="fp16").state_dict(), "fp16"),
    ]:
        with pytest.raises(RuntimeError, match=message):
            layer.load_state_dict(state)
        torch.testing.assert_close(layer.state_dict(), before, rtol=0, atol=0)


def test_a_whole_model_pickles():
    model, x, file = convert(mlp()), torch.randn(2, 64), io.BytesIO()
    torch.save(model, file)
    file.seek(0)
    assert torch.equal(torch.load(file, weights_only=False)(x), model(x))
    model[0].packed_weight[-1] ^= 1
    with pytest.raises(RuntimeError, match="checksum"):
        copy.deepcopy(model)


def test_a_converted_model_exports_and_compiles():
    model, x = convert(mlp()), torch.randn(5, 64)
    batch = ({0: torch.export.Dim("batch")},)
    exported = torch.export.export(model, (x,), dynamic_shapes=batch).module()
    assert torch.equal(exported(x[:3]), model(x[:3]))
    assert torch.equal(torch.compile(model, fullgraph=True, backend="aot_eager")(x), model(x))


def test_conversion_keeps_sharing_and_leaves_special_layers():
    shared, hooked = nn.Linear(4, 4), nn.Linear(4, 4)
    hooked.register_forward_hook(lambda *_: None)
    model = nn.Sequential(shared, shared, hooked, nn.Linear(4, 4), nn.MultiheadAttention(4, 1))
    convert(model, skip=lambda name, layer: name == "3")
    assert model[0] is model[1]
    assert [name for name, layer in model.named_modules() if type(layer) is Linear] == ["0"]
    assert type(convert(shared)) is Linear


def test_a_failed_conversion_changes_nothing():
    model = nn.Sequential(nn.Linear(4, 4), nn.Linear(70000, 1))
    with pytest.raises(RuntimeError, match=r"layer '1' cannot be converted: .* could overflow"):
        convert(model)
    with pytest.raises(RuntimeError, match=r"precision must be one of .* not 'int3'"):
        convert(model, "int3")
    assert type(model[0]) is nn.Linear


def test_a_transformer_encoder_calls_the_converted_layers(monkeypatch):
    layer = nn.TransformerEncoderLayer(32, 4, 64, batch_first=True)
    model, x = nn.TransformerEncoder(layer, 2).eval(), torch.randn(2, 5, 32)
    padding = torch.arange(5) >= torch.tensor([[5], [3]])
    expected = model(x, src_key_padding_mask=padding)[~padding]
    convert(model)
    monkeypatch.delattr(fbgemm_cpu.PackedWeights, "unpack")
    with torch.no_grad():
        actual = model(x, src_key_padding_mask=padding)[~padding]
    assert 0 < relative_error(actual, expected) < ERRORS["int8_dynamic"]


def test_weight_reads_like_a_tensor_and_refuses_writes():
    original = nn.Linear(8, 4)
    layer = Linear.from_float(original, "bf16")
    assert torch.equal(layer.weight, original.weight.bfloat16().float())
    assert layer.bfloat16().weight.dtype == torch.bfloat16
    assert layer(torch.ones(8).bfloat16()).dtype == torch.bfloat16
    with pytest.raises(RuntimeError, match="read-only"):
        layer.weight.data.zero_()


@pytest.mark.parametrize("name", fbgemm_cpu.__all__)
def test_docstring_example_is_true(name):
    text, names = getattr(fbgemm_cpu, name).__doc__, {"torch": torch, **vars(fbgemm_cpu)}
    example = doctest.DocTestParser().get_doctest(text, names, name, "", 0)
    assert text and not doctest.DocTestRunner().run(example).failed
