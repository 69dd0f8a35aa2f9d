"""In FBGEMM's key-value classes any int64 is an id, and the tables' ids stay apart."""

import copy
import pickle
import shutil
from pathlib import Path

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from fbgemm_gpu import nn
from fbgemm_gpu.split_embedding_configs import EmbOptimType, SparseType
from fbgemm_gpu.split_embedding_inference_converter import SplitEmbInferenceConverter
from fbgemm_gpu.tbe.cache.kv_embedding_ops_inference import BoundsCheckMode
from fbgemm_gpu.tbe.ssd import (
    EvictionPolicy,
    KVZCHParams,
    load_key_value_tables,
    save_key_value_tables,
)
from tests.storage.support import assert_equal, stored
from tests.storage.test_key_value_inference import key_value as served

# Stacked, table 0's 5 would be table 1's 0, and table 1's -1 would be table 0's 4.
SHAPES, IDS = [(5, 4), (3, 4), (2**62, 4)], [-(2**63), -5, -1, 0, 4, 5, 8, 2**62, 2**63 - 1]
SGD = {"optimizer": EmbOptimType.EXACT_SGD, "learning_rate": 1}
ZEROS = {"ssd_uniform_init_lower": 0, "ssd_uniform_init_upper": 0}
BAGS = st.lists(st.lists(st.sampled_from(IDS), max_size=30), min_size=3, max_size=3)
FIXTURE = Path(__file__).parent / "stored"
CALLS = st.one_of(BAGS, st.sampled_from(["evict", "reload", "reshard", "send"]))


def batch_of(bags):
    indices = torch.tensor([id for bag in bags for id in bag], dtype=torch.int64)
    return indices, torch.tensor([0, *map(len, bags)]).cumsum(0)


def everything(module, tables=3):
    """[ids, tables]: the first value of each row."""
    with torch.no_grad():
        output = module(torch.tensor(IDS * tables), torch.arange(len(IDS) * tables + 1))
    return output[:, ::4].float()


@pytest.mark.parametrize("is_on_disk", [False, True])
@settings(max_examples=12)
@given(calls=st.lists(CALLS, min_size=3, max_size=7))
def test_any_calls_against_a_dict(tmp_path_factory, is_on_disk, calls):
    directory = tmp_path_factory.mktemp("store") if is_on_disk else None
    policy = EvictionPolicy(3, 3, l2_weight_thresholds=[5, 5, 5])  # rows used once or twice go
    params = KVZCHParams(eviction_policy=policy)
    module, model = stored(SHAPES, directory, kv_zch_params=params, **SGD, **ZEROS), {}
    stream, server = nn.DeltaStream(module, "fp32"), served([(*s, "FP32") for s in SHAPES], None)
    for call in [*calls, "send"]:
        if isinstance(call, list):
            module.train().prefetch(*batch_of(call))
            module(*batch_of(call)).sum().backward()
            for key in ((table, id) for table, bag in enumerate(call) for id in bag):
                model[key] = model.get(key, 0) - 1
        elif call == "evict":
            module.trigger_evict_in_all_tbes()
            model = {key: value for key, value in model.items() if value < -2}
        elif call == "reload":
            saved = module.state_dict()
            module.train()(*batch_of([IDS] * 3)).sum().backward()
            module.load_state_dict(saved)
        elif call == "reshard":
            save_key_value_tables(module, folder := tmp_path_factory.mktemp("shards"))
            module.train()(*batch_of([IDS] * 3)).sum().backward()
            load_key_value_tables(module, folder)
        expected = torch.tensor([[model.get((t, id), 0.0) for t in range(3)] for id in IDS]).float()
        assert_equal(everything(module.eval()), expected)
        weights, ids, buckets, _ = module.split_embedding_weights(no_snapshot=False)
        for table in range(3):
            own = sorted(id for t, id in model if t == table)
            assert ids[table][:, 0].tolist() == own and buckets[table].sum() == len(own)
            assert weights[table].full_tensor()[:, 0].tolist() == [model[table, id] for id in own]
        if call == "send":
            server.apply_delta(stream.export())
            assert_equal(everything(server), expected)
    module.close()


def trained(directory=None, shapes=SHAPES, **options):
    module = stored(shapes, directory, **options)
    output = module(*batch_of([IDS] * len(shapes)))
    output.backward(torch.randn_like(output))
    return module.eval()


def test_a_tall_table_needs_no_key_value_options_and_its_rows_are_saved(tmp_path):
    module, on_disk = trained(), trained(tmp_path)
    expected, committed = everything(module), everything(on_disk)
    assert len(expected.unique()) == expected.numel()
    on_disk.close()
    assert_equal(everything(stored(SHAPES, tmp_path).eval()), committed)
    assert_equal(everything(pickle.loads(pickle.dumps(module))), expected)
    window = pickle.loads(pickle.dumps(module.split_embedding_weights()[0][1]))
    assert_equal(window.get_weights_by_ids(torch.tensor(IDS))[:, 0], expected[:, 1])
    assert module.split_optimizer_states([torch.tensor(IDS)] * 3)[1][0].all()
    model = SplitEmbInferenceConverter(SparseType.FP16, None).convert_model(
        torch.nn.Sequential(module)
    )
    for server in model[0], copy.deepcopy(model[0]), torch.jit.script(model[0]):
        assert_equal(everything(server), expected.half().float())


def test_second_format_still_opens(tmp_path):
    shutil.copytree(FIXTURE / "format-2", tmp_path, dirs_exist_ok=True)
    expected, *pickled, of_trainer, of_server = torch.load(
        FIXTURE / "any-id-2.pt", weights_only=False
    )
    module, server = stored(SHAPES), served([(*shape, "FP32") for shape in SHAPES], None)
    module.load_state_dict(of_trainer), server.load_state_dict(of_server)
    for own in stored(SHAPES, tmp_path), *pickled, module, server:
        assert_equal(everything(own.eval()), expected)


def test_a_pickled_table_brings_its_states():
    window, *expected = torch.load(FIXTURE / "listed-table-2.pt", weights_only=False)
    module = stored(SHAPES, kv_zch_params=KVZCHParams())
    module.split_embedding_weights()[0][1].copy_(window)
    weights, _, _, usage = module.split_embedding_weights()
    found = [weights[1].full_tensor(), usage[1], module.split_optimizer_states()[1]]
    assert_equal(found, expected)


def test_tables_may_each_declare_all_ids(tmp_path):
    shapes = [(2**63 - 1, 4)] * 3
    module = trained(tmp_path, shapes, kv_zch_params=KVZCHParams())
    server = served([(*shape, "FP32") for shape in shapes], None)
    server.apply_delta(nn.DeltaStream(module, "fp32").export())
    assert_equal(everything(server), everything(module))
    assert [ids[:, 0].tolist() for ids in module.split_embedding_weights()[1]] == [IDS] * 3


def test_whole_states_show_only_the_declared_rows():
    module = trained(shapes=[(5, 4), (2**31, 4)], optimizer=EmbOptimType.EXACT_ROWWISE_ADAGRAD)
    ids = [torch.tensor([0, 4]), torch.tensor([0, 4, 5, 8])]
    expected, whole = module.split_optimizer_states(ids), module.split_optimizer_states()
    assert_equal([[state[own]] for (state,), own in zip(whole, ids, strict=True)], expected)
    assert not whole[0][0][1:4].any() and not whole[1][0][1:4].any()


def test_more_tables_than_a_tag_tells_apart():
    module = trained(shapes=[(0, 4)] * 300, kv_zch_params=KVZCHParams(), **SGD, **ZEROS)
    expected = everything(module, 300)
    assert len(expected[0].unique()) == 300 and len(module._rows.map) == 300 * len(IDS)
    assert_equal(everything(copy.deepcopy(module), 300), expected)


def test_only_offsets_are_repaired():
    mode = {"bounds_check_mode": BoundsCheckMode.WARNING}
    module, server = trained(**mode), served([(*s, "FP32") for s in SHAPES], None, **mode)
    server.apply_delta(nn.DeltaStream(module, "fp32").export())
    indices, expected = torch.tensor([-5, 8, -1]), everything(module)[[1, 6, 2], [0, 1, 2]]
    for own in module, server:
        with pytest.warns(UserWarning, match="Repairs in this batch: 1"):
            assert_equal(own(indices, torch.tensor([0, 1, 2, 9]))[0, ::4].detach(), expected)
