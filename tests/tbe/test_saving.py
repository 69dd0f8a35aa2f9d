"""State dicts and pickles."""

import copy
import io
import pickle
import pickletools

import pytest
import torch

from fbgemm_gpu.split_embedding_configs import SparseType
from fbgemm_gpu.split_table_batched_embeddings_ops_training import (
    DenseTableBatchedEmbeddingBagsCodegen,
    OptimType,
)
from tests.tbe.configurations import CONFIGURATIONS, rowwise
from tests.tbe.support import contents, request, server, step, trainer

T = torch.tensor
SHAPES = [(9, 4), (4, 6)]
SERVED = [(9, 8, "INT4"), (4, 6, "FP8"), (3, 2, "NFP8")]
PRUNED = [T([8, -1, 0, 1, 2, 3, 4, 5, 6]), None, None]


def reloaded(thing, **options):
    file = io.BytesIO()
    torch.save(thing, file)
    return torch.load(io.BytesIO(file.getvalue()), **options)


def from_state_dict(module, options):
    fresh = trainer(SHAPES, **options)
    fresh.load_state_dict(reloaded(module.state_dict(), weights_only=True))
    return fresh


def assigned(module, options):
    fresh = trainer(SHAPES, **options, device="meta")
    fresh.load_state_dict(reloaded(module.state_dict()), assign=True)
    return fresh


@pytest.mark.parametrize("name", CONFIGURATIONS)
@pytest.mark.parametrize(
    "restore",
    [
        from_state_dict,
        assigned,
        lambda m, _: reloaded(m, weights_only=False),
        lambda m, _: copy.deepcopy(m),
    ],
)
def test_training_resumes_bit_for_bit(name, restore):
    options = CONFIGURATIONS[name] | {"weights_precision": SparseType.FP16}
    module = trainer(SHAPES, **options)
    for seed in range(3):
        step(module, request(module), seed)
    torch.manual_seed(99)
    resumed = restore(module, options)
    for seed in range(3):
        batch = request(module)
        assert torch.equal(step(module, batch, seed), step(resumed, batch, seed))
    assert contents(module) == contents(resumed)


def test_a_pickle_keeps_accumulated_passes_and_names_nothing_private():
    module = trainer(SHAPES, weights_precision=SparseType.NFP8, gradient_accumulation_steps=2)
    batch = request(module)
    step(module, batch)
    resumed = reloaded(module, weights_only=False)
    step(module, batch), step(resumed, batch)
    assert contents(module) == contents(resumed)
    for saved in (module, server(SERVED), DenseTableBatchedEmbeddingBagsCodegen(SHAPES)):
        names = [
            text for _, text, _ in pickletools.genops(pickle.dumps(saved)) if isinstance(text, str)
        ]
        assert not [name for name in names if name.startswith("fbgemm_gpu") and "._" in name]


@pytest.mark.parametrize(
    ("shapes", "options", "message"),
    [
        ([(6, 4), (6, 6)], {}, "hash_size_cumsum is"),
        ([(9, 4), (4, 8)], {}, "size mismatch for weights_host"),
        (SHAPES, {"optimizer": OptimType.EXACT_ADAGRAD}, "size mismatch for momentum1_host"),
    ],
)
def test_a_checkpoint_of_other_tables_is_refused_whole(shapes, options, message):
    module = trainer(SHAPES, **rowwise())
    step(module, request(module))
    before = contents(module)
    with pytest.raises(RuntimeError, match=message):
        module.load_state_dict(trainer(shapes, **options).state_dict(), strict=False)
    assert contents(module) == before


def test_a_newer_format_is_refused():
    module = trainer(SHAPES)
    state = module.state_dict()
    state._metadata[""]["fbgemm_format"] += 1
    with pytest.raises(RuntimeError, match="install a newer one"):
        module.load_state_dict(state)
    with pytest.raises(RuntimeError, match="install a newer one"):
        module.__setstate__(module.__getstate__() | {"fbgemm_format": 99})


def test_a_checkpoint_from_a_gpu_loads_on_the_cpu():
    source, module = trainer(SHAPES, **rowwise()), trainer(SHAPES, **rowwise())
    step(source, request(source))
    state = dict(source.state_dict())
    first, second = state["weights_host"].split([36, 24])
    state |= {"weights_uvm": first, "weights_dev": second, "weights_host": first[:0]}
    state |= {"weights_placements": T([2, 0]).int(), "weights_offsets": T([0, 0])}
    state |= {"momentum1_dev": state["momentum1_host"], "momentum1_host": first[:0]}
    state |= {"momentum1_placements": T([0, 0]).int(), "lxu_cache_weights": torch.ones(32, 4)}
    with pytest.raises(RuntimeError, match="weights_dev in the checkpoint lacks"):
        module.load_state_dict(state | {"weights_dev": second[1:]})
    module.load_state_dict(state)
    module.set_optimizer_step(1)
    assert contents(module) == contents(source)


def test_the_other_flavour_of_nfp8_loads_exactly_and_trains():
    module = trainer(
        [(2, 4)], weights_precision=SparseType.NFP8, learning_rate=1, stochastic_rounding=False
    )
    values = T([240, 2**-10, -1.5, 0, 3, 3, 3, 3])
    module.load_state_dict(module.state_dict() | {"weights_host": values.to(torch.float8_e4m3fnuz)})
    output = module(T([0]), T([0, 1]))
    assert torch.equal(output[0], values[:4])
    output.backward(T([[-100.0, 0, 1, 1]]))
    assert module.state_dict()["weights_host"][:4].float().tolist() == [240, 2**-10, -2.5, -1]


@pytest.mark.parametrize("by_array", [True, False])
def test_a_served_module_keeps_its_weights_and_pruning(by_array):
    module = server(SERVED, index_remapping=PRUNED, use_array_for_index_remapping=by_array)
    copies = [server(SERVED, is_filled=False), server(SERVED), server(SERVED, device="meta")]
    for fresh in copies:
        fresh.load_state_dict(reloaded(module.state_dict()), assign=fresh.weights_host.is_meta)
    batch = request(module)
    for other in (*copies, reloaded(module, weights_only=False), copy.deepcopy(module)):
        assert torch.equal(batch(other), batch(module))


def test_a_served_module_refuses_another_layout_and_a_checkpoint_without_weights():
    module = server(SERVED)
    before = contents(module)
    for options, message in [
        ({"fp8_exponent_bias": 9}, "table 1 has exponent_bias 9 in the checkpoint, but 7 here"),
        ({"reverse_qparam": True}, "table 0 has scale_bias_last 1"),
        ({"row_alignment": 64}, "stride 64"),
    ]:
        with pytest.raises(RuntimeError, match=message):
            module.load_state_dict(server(SERVED, **options).state_dict())
    weightless = {
        k: v for k, v in server(SERVED).state_dict().items() if k[-4:] not in ("host", "_dev")
    }
    for state in weightless, server(SERVED, is_filled=False).state_dict():
        with pytest.raises(RuntimeError, match=r"Missing key.*weights_host"):
            module.load_state_dict(state)
        assert "weights_host" in module.load_state_dict(state, strict=False).missing_keys
    assert contents(module) == before
