"""Bad input gets a clear error or the documented repair, and the tables stay whole."""

import warnings

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from fbgemm_gpu.split_table_batched_embeddings_ops_training import (
    BoundsCheckMode,
    DenseTableBatchedEmbeddingBagsCodegen,
)
from tests.tbe.configurations import CONFIGURATIONS
from tests.tbe.support import NONE, Request, contents, request, server, step, trainer

T = torch.tensor
SHAPES = [(5, 4), (3, 4)]
GOOD = T([4, 0, 2]), T([0, 2, 3])


def serving(**options):
    return server([(*shape, "INT8") for shape in SHAPES], **options)


def training(**options):
    return trainer(SHAPES, **options)


both_modules = pytest.mark.parametrize("build", [training, serving])


@both_modules
@pytest.mark.parametrize("mode", ["WARNING", "V2_WARNING"])
def test_a_bad_index_reads_row_0_and_warns(build, mode):
    module, indices = build(bounds_check_mode=BoundsCheckMode[mode]), T([4, 0, 3, -2])
    with pytest.warns(UserWarning, match=r"indices\[2\] is 3, but table 1 has 3 rows"):
        output = module(indices, T([0, 2, 4]))
    assert indices.tolist() == [4, 0, 3, -2] and module.bounds_check_warning == 2
    assert torch.equal(output, module(T([4, 0, 0, 0]), T([0, 2, 4])))
    assert module.bounds_check_warning == 0


@both_modules
@pytest.mark.parametrize("mode", [None, "FATAL", "V2_FATAL", "NONE"])
@pytest.mark.parametrize(
    ("indices", "offsets", "message"),
    [
        ([4, 0, 2**40], [0, 2, 3], r"indices\[2\] is 1099511627776, but table 1 has 3 rows"),
        ([4, 0, 2], [0, 2, 4], r"offsets\[2\] is 4, but .* number of indices, 3"),
        ([4, 0, 2], [2, 1, 3], r"offsets\[0\] and offsets\[1\] are 2 and 1"),
        ([4, 0, 2], [-1, 1, 3], r"offsets\[0\] and offsets\[1\] are -1 and 1"),
    ],
)
def test_the_default_and_the_strict_modes_raise(build, mode, indices, offsets, message):
    module = build(bounds_check_mode=BoundsCheckMode[mode]) if mode else build()
    before = contents(module)
    with pytest.raises(RuntimeError, match=message):
        module(T(indices), T(offsets))
    assert contents(module) == before


@both_modules
def test_the_environment_can_ask_for_repairs(build, monkeypatch):
    monkeypatch.setenv("FBGEMM_TBE_BOUNDS_CHECK_MODE", "2")
    assert torch.equal((module := build())(T([4, 0, 3]), GOOD[1]), module(T([4, 0, 0]), GOOD[1]))


@both_modules
def test_only_the_unchecked_mode_lets_the_last_offset_fall_short(build):
    module = build(bounds_check_mode=BoundsCheckMode.NONE, pooling_mode=NONE)
    output = module(T([4, 0, 2, 99]), GOOD[1])
    assert torch.equal(output[:3], module(*GOOD)) and not output[3].any()
    with pytest.raises(RuntimeError, match="last offset"):
        build(bounds_check_mode=BoundsCheckMode.FATAL)(T([4, 0, 2, 1]), GOOD[1])


extremes = st.integers(-3, 9) | st.sampled_from([-(2**63), 2**63 - 1, 2**32, 2**31])


@given(
    st.lists(extremes.filter(lambda i: i != -1), max_size=8),
    st.lists(extremes, min_size=5, max_size=5),
)
def test_a_repaired_batch_trains_as_its_repair_does(indices, offsets):
    quiet, strict = (
        training(bounds_check_mode=BoundsCheckMode[mode], **CONFIGURATIONS["global_decay"])
        for mode in ("IGNORE", "FATAL")
    )
    bad = Request(T(indices, dtype=torch.int64), T(offsets), None, [])
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        repaired = Request(*quiet.prepare_inputs(bad.indices, bad.offsets)[:3], [])
        for _ in range(4):
            assert torch.equal(step(quiet, bad), step(strict, repaired))
    assert contents(quiet) == contents(strict)
    assert (bad.indices.tolist(), bad.offsets.tolist()) == (indices, offsets)


def test_the_environment_overrides_the_mode(monkeypatch):
    monkeypatch.setenv("FBGEMM_TBE_BOUNDS_CHECK_MODE", "0")
    with pytest.raises(RuntimeError, match="has 5 rows"):
        training()(T([5]), T([0, 1, 1]))
    monkeypatch.setenv("FBGEMM_TBE_BOUNDS_CHECK_MODE", "loud")
    with pytest.raises(ValueError, match="FBGEMM_TBE_BOUNDS_CHECK_MODE must be"):
        training()


@pytest.mark.parametrize("mode", BoundsCheckMode)
def test_a_table_of_no_rows_serves_only_empty_bags(mode):
    shapes = [(0, 4), (3, 4)]
    modules = (
        trainer(shapes, bounds_check_mode=mode),
        server([(*s, "FP16") for s in shapes], bounds_check_mode=mode),
    )
    for module in modules:
        assert not module(T([1]), T([0, 0, 1]))[0, :4].any()
        with pytest.raises(RuntimeError, match="table 0 has 0 rows"):
            module(T([0]), T([0, 1, 1]))


BAD_CALLS = {
    "is -1, which marks a pruned row": (T([4, -1, 2]), GOOD[1]),
    "indices must be torch.int32 or torch.int64, not torch.float32": (GOOD[0].float(), GOOD[1]),
    "offsets must be torch.int32 or torch.int64, not torch.bool": (GOOD[0], GOOD[1].bool()),
    r"indices must be 1-D, but has shape \[1, 3\]": (GOOD[0][None], GOOD[1]),
    "offsets has 4 entries, but 2 features": (GOOD[0], T([0, 1, 2, 3])),
    "offsets is empty": (GOOD[0], GOOD[1][:0]),
    r"per_sample_weights has shape \[2\], but indices has shape \[3\]": (*GOOD, torch.ones(2)),
    r"per_sample_weights has shape \[1\]": (*GOOD, torch.ones(1)),
    r"feature_requires_grad must have shape \[2\]": (*GOOD, None, T([1])),
    "has 1 features, but the module has 2": (*GOOD, None, None, [[2]]),
    "adds up to 3, but offsets has 3 entries": (*GOOD, None, None, [[2], [1]]),
    r"rank\[1\] is \[-1\]": (*GOOD, None, None, [[3], [-1]]),
    r"rank\[1\] is \[1, 0\]": (*GOOD, None, None, [[1], [1, 0]]),
    "total_unique_indices is 4, but there are 3": (*GOOD, None, None, None, 4),
    "come together": (*GOOD, None, None, [[1], [1]], None, None, None, torch.zeros(8)),
    "overlap": (*GOOD, None, None, [[1], [1]], None, None, None, torch.zeros(8), T([[0, 3]])),
    "leave the 8 elements": (
        *GOOD,
        None,
        None,
        [[1], [1]],
        None,
        None,
        None,
        torch.zeros(8),
        T([[0, 5]]),
    ),
    "vbe_output must be torch.float32": (
        *GOOD,
        None,
        None,
        [[1], [1]],
        None,
        None,
        None,
        torch.zeros(8).half(),
        T([[0, 4]]),
    ),
}


@pytest.mark.parametrize("name", ["adam", "global_decay", "ensemble", "ema_in_place"])
def test_a_refused_batch_changes_nothing(name):
    module = training(**CONFIGURATIONS[name])
    for _ in range(3):
        step(module, request(module))
    before = contents(module)
    for message, arguments in BAD_CALLS.items():
        with pytest.raises(RuntimeError, match=message):
            module(*arguments)
    assert contents(module) == before


def test_indices_spoilt_before_the_backward_change_nothing():
    module = training(bounds_check_mode=BoundsCheckMode.FATAL)
    before, indices = contents(module), GOOD[0].clone()
    output = module(indices, GOOD[1])
    indices.numpy()[2] = 77  # behind autograd's back
    with pytest.raises(RuntimeError, match=r"indices\[2\] is 77"):
        output.sum().backward()
    assert contents(module) == before


def test_released_or_replaced_weights_raise():
    module = training()
    module.weights_host.untyped_storage().resize_(0)
    with pytest.raises(RuntimeError, match=r"0 bytes of storage|storage of size 0"):
        module(*GOOD)
    module.weights_host.data = torch.zeros(31)
    with pytest.raises(RuntimeError, match="the weights have 124 bytes"):
        module(*GOOD)
    with pytest.raises(RuntimeError, match=r"weights must be torch\.float32, not torch\.float64"):
        training().double()(*GOOD)


@both_modules
def test_sample_weights_need_pooling(build):
    with pytest.raises(RuntimeError, match="per_sample_weights need a pooling_mode"):
        build(pooling_mode=NONE)(*GOOD, torch.ones(3))


@both_modules
def test_empty_batches(build):
    module, none = build(), torch.zeros(0, dtype=torch.int64)
    outputs = (
        module(none, T([0])),
        module(none, T([0, 0, 0])),
        build(pooling_mode=NONE)(none, T([0])),
    )
    assert [output.shape for output in outputs] == [(0, 8), (1, 8), (0, 4)]
    before = contents(module)
    for output in outputs:
        assert not output.any()
        if output.requires_grad:
            output.sum().backward()
    assert contents(module) == before


def test_the_dense_module_raises_for_a_bad_index():
    module = DenseTableBatchedEmbeddingBagsCodegen([(5, 8), (3, 8)], pooling_mode=NONE)
    assert module(T([0, 1, 2, 0, 1, 2]), T([0, 3, 6])).shape == (6, 8)
    with pytest.raises(RuntimeError, match="table 1 has 3 rows"):
        module(T([4, 3]), T([0, 1, 2]))
