"""No constructor option is silently ignored: it acts, is refused by name, or is a listed hint."""

import inspect
import re
import warnings
from pathlib import Path

import pytest
import torch

from fbgemm_gpu import split_table_batched_embeddings_ops_training as api
from fbgemm_gpu.split_table_batched_embeddings_ops_inference import (
    IntNBitTableBatchedEmbeddingBagsCodegen,
)
from fbgemm_gpu.split_table_batched_embeddings_ops_training import (
    BoundsCheckMode,
    OptimType,
    SparseType,
    WeightDecayMode,
)
from tests.tbe.configurations import CONFIGURATIONS, adam, rowwise, using
from tests.tbe.support import CPU, HOST, MEAN, NONE, contents, request, server, step, trainer

T = torch.tensor
SHAPES = [(5, 4), (3, 4)]
FP16 = {"weights_precision": SparseType.FP16}


def changed(name, option, **fields):
    """A configuration, and its definition `option` with other `fields`."""
    definition = CONFIGURATIONS[name][option]
    return CONFIGURATIONS[name], type(definition)(**vars(definition) | fields)


# The other options, and a value that must change what six steps give.
EFFECTIVE = {
    "weights_precision": ({}, SparseType.BF16),
    "output_dtype": ({}, SparseType.BF16),
    "optimizer": ({}, OptimType.ADAM),
    "stochastic_rounding": (FP16, False),
    "gradient_clipping": ({}, True),
    "max_gradient": ({"gradient_clipping": True}, 0.1),
    "max_norm": (rowwise(), 0.1),
    "learning_rate": ({}, 0.5),
    "eps": (rowwise(), 0.5),
    "momentum": (CONFIGURATIONS["lars"], 0.1),
    "eta": (CONFIGURATIONS["lars"], 0.1),
    "weight_decay": (rowwise("L2"), 10),
    "weight_decay_mode": (rowwise("L2"), WeightDecayMode.DECOUPLE),
    "beta1": (adam("ADAM"), 0.1),
    "beta2": (adam("LAMB"), 0.1),
    "ensemble_mode": changed("ensemble", "ensemble_mode", step_swap=3),
    "emainplace_mode": changed("ema_in_place", "emainplace_mode", step_ema_coef=0.9),
    "counter_based_regularization": changed(
        "counter_sgd", "counter_based_regularization", adjustment_ub=9
    ),
    "cowclip_regularization": changed("cowclip_l2", "cowclip_regularization", lower_bound=9),
    "global_weight_decay": changed("global_decay", "global_weight_decay", lower_bound=1),
    "pooling_mode": ({}, MEAN),
    "optimizer_state_dtypes": (adam("PARTIAL_ROWWISE_ADAM"), {"momentum1": SparseType.BF16}),
    "extra_optimizer_config": (adam("ADAM"), api.UserEnabledConfigDefinition(True)),
    "gradient_accumulation_steps": ({}, 2),
    "frozen_tables": ({}, [1]),
    "initial_accumulator_value": (rowwise(), 0.5),
    "nesterov": (CONFIGURATIONS["momentum"], True),
    "ema_beta": (CONFIGURATIONS["rmsprop"], 0.1),
    "ar_alpha": (CONFIGURATIONS["rmsprop_ar"], 0.1),
    "min_shrinkage": (CONFIGURATIONS["rmsprop_ar"], 0.9),
    "ftrl_learning_rate_power": (CONFIGURATIONS["ftrl"], -1),
    **dict.fromkeys(("ftrl_beta", "ftrl_l1_reg", "ftrl_l2_reg"), (CONFIGURATIONS["ftrl"], 0.01)),
}

# The other options, and a value that is refused.
REFUSED = [
    ("embedding_specs", {}, []),
    ("embedding_specs", {}, [(5, 4)]),
    ("feature_table_map", {}, [0, 2, 1]),
    ("feature_table_map", {}, [0]),
    ("weights_precision", {}, SparseType.INT4),
    ("output_dtype", {}, SparseType.INT8),
    ("optimizer", {}, OptimType.SHAMPOO),
    ("optimizer", {}, "adagrad"),
    ("learning_rate", {}, float("nan")),
    ("eps", rowwise(), -1),
    ("beta2", using("ADAM"), 1),
    ("max_gradient", {}, -1),
    ("ema_beta", using("RMSPROP"), 1),
    ("initial_accumulator_value", rowwise(), -1),
    ("ftrl_learning_rate_power", using("FTRL"), 0.5),
    ("weight_decay_mode", rowwise(), WeightDecayMode.COUNTER),
    (
        "weight_decay_mode",
        CONFIGURATIONS["global_decay"] | using("ADAM"),
        WeightDecayMode.DECOUPLE_GLOBAL,
    ),
    ("cowclip_regularization", rowwise(), api.CowClipDefinition()),
    ("emainplace_mode", {}, api.EmainplaceModeDefinition(step_ema=0)),
    ("pooling_mode", {}, 7),
    ("device", {}, "cuda"),
    ("bounds_check_mode", {}, 9),
    ("table_names", {}, ["one"]),
    ("optimizer_state_dtypes", adam("ADAM"), {"momentum1": SparseType.BF16}),
    ("optimizer_state_dtypes", {}, {"momentum1": SparseType.FP32}),
    ("embedding_table_index_type", {}, torch.int16),
    ("embedding_table_offset_type", {}, torch.float32),
    ("embedding_shard_info", {}, [(1, 2, 3, 4)]),
    ("enable_raw_embedding_streaming", {}, True),
    ("preallocated_host_buffers", {}, {"weights": torch.zeros(31)}),
    ("preallocated_host_buffers", {}, {"momentum1": torch.zeros(8)}),
    ("gradient_accumulation_steps", {}, 0),
    ("frozen_tables", {}, [2]),
    ("frozen_tables", {}, ["users"]),
    ("frozen_tables", CONFIGURATIONS["global_decay"], [0]),
    ("gradient_accumulation_steps", {"optimizer": OptimType.NONE}, 2),
]

# These have a test of their own, below or in another file.
OBSERVED = {
    "stats_reporter_config",
    "tbe_input_multiplexer_config",
    "record_cache_metrics",
    "gather_uvm_cache_stats",
}
SERVING = {
    *("embedding_specs", "feature_table_map", "index_remapping", "pooling_mode", "device"),
    *("bounds_check_mode", "weight_lists", "pruning_hash_load_factor", "output_dtype"),
    *("use_array_for_index_remapping", "row_alignment", "fp8_exponent_bits", "fp8_exponent_bias"),
    *("scale_bias_size_in_bytes", "cacheline_alignment", "reverse_qparam", "indices_dtype"),
    "feature_names_per_table",
}


def test_every_option_is_tested_or_listed_as_a_hint():
    page = (Path(__file__).parents[2] / "docs" / "migration.md").read_text()
    hints = set(re.findall(r"`(\w+)`", page.split("## Hints")[1].split("\n## ")[0]))
    tested = {*EFFECTIVE, *(option for option, _, _ in REFUSED)}
    for module, known in (
        (api.SplitTableBatchedEmbeddingBagsCodegen, tested),
        (IntNBitTableBatchedEmbeddingBagsCodegen, SERVING),
    ):
        assert not inspect.signature(module).parameters.keys() - known - OBSERVED - hints


@pytest.mark.parametrize("option", EFFECTIVE)
def test_option_changes_the_result(option):
    def result(options):
        torch.manual_seed(2)
        with warnings.catch_warnings():
            warnings.simplefilter("error")
            module = trainer(SHAPES, **options)
        return [step(module, request(module, 2, 2), seed).tolist() for seed in range(7)]

    others, value = EFFECTIVE[option]
    assert result(others) == result(others) != result(others | {option: value})


@pytest.mark.parametrize(("option", "others", "value"), REFUSED)
def test_bad_value_is_refused_by_name(option, others, value):
    options = {
        "embedding_specs": [(*shape, HOST, CPU) for shape in SHAPES],
        **others,
        option: value,
    }
    with pytest.raises((AssertionError, NotImplementedError), match=option):
        api.SplitTableBatchedEmbeddingBagsCodegen(**options)


@pytest.mark.parametrize(
    ("option", "options"),
    [
        ("weight_decay", {"weight_decay": 0.1}),
        ("weight_decay", rowwise(weight_decay=0.1)),
        ("weight_decay_mode", adam("ADAM", weight_decay_mode=WeightDecayMode.L2)),
        ("max_norm", CONFIGURATIONS["cowclip_l2"] | {"max_norm": 1}),
        ("beta1", rowwise(beta1=0.5)),
        ("gradient_clipping", {"optimizer": OptimType.NONE, "gradient_clipping": True}),
        ("global_weight_decay", rowwise(global_weight_decay=api.GlobalWeightDecayDefinition())),
        ("ensemble_mode", rowwise(ensemble_mode=api.EnsembleModeDefinition())),
    ],
)
def test_option_that_the_optimizer_does_not_read_warns(option, options):
    with pytest.warns(UserWarning, match=f"^{option} has no effect"):
        trainer(SHAPES, **options)


@pytest.mark.parametrize(
    ("shapes", "options", "message"),
    [
        ([(5, 0)], {}, "dimension of table 0"),
        ([(5, 4), (-1, 4)], {}, "rows of table 1"),
        ([(2**58, 64)], {}, "past 2"),
        ([(5, 4), (5, 8)], {"pooling_mode": NONE}, "one dimension"),
        ([(5, 4), (5, 8)], {"optimizer": OptimType.NONE}, "one dimension"),
        ([(5, 3)], CONFIGURATIONS["ema_in_place"], "even dimensions"),
        (
            SHAPES,
            rowwise(extra_optimizer_config=api.UserEnabledConfigDefinition(True)),
            "needs ADAM",
        ),
        (
            SHAPES,
            rowwise(extra_optimizer_config=api.UserEnabledConfigDefinition(False, True)),
            "needs EXACT_SGD",
        ),
    ],
)
def test_impossible_tables_are_refused(shapes, options, message):
    with pytest.raises(AssertionError, match=message):
        trainer(shapes, **options)


@pytest.mark.parametrize(
    "options",
    [
        {"row_alignment": 0},
        {"scale_bias_size_in_bytes": 6},
        {"fp8_exponent_bits": 8},
        {"fp8_exponent_bias": 200},
        {"indices_dtype": torch.int8},
        {"output_dtype": SparseType.INT4},
        {"index_remapping": [T([0.0])]},
        {
            "pruning_hash_load_factor": 2,
            "index_remapping": [T([0])],
            "use_array_for_index_remapping": False,
        },
    ],
)
def test_bad_serving_option_is_refused_by_name(options):
    with pytest.raises(AssertionError, match=next(iter(options))):
        server([(3, 4, "FP8")], **options)


def test_serving_options_shape_the_buffers():
    def module(**options):
        return server([(3, 4, "INT8")] * 2, **options)

    assert module().weights_offsets.tolist() == [0, 128]
    assert module(cacheline_alignment=False, row_alignment=16).weights_offsets.tolist() == [0, 48]
    assert module(feature_names_per_table=[["a", "b"], ["c"]]).get_feature_num_per_table() == [2, 1]
    hashed = {"index_remapping": [T([0, 1, 2]), None], "use_array_for_index_remapping": False}
    assert len(module(**hashed, pruning_hash_load_factor=0.25).index_remapping_hash_table) == 13
    assert (
        module(**hashed, indices_dtype=torch.int64).index_remapping_hash_table.dtype == torch.int64
    )


def test_hyper_parameters_change_as_if_given_at_first():
    values = {"eps": 0.3, "beta1": 0.2, "beta2": 0.4, "weight_decay": 0.5}
    given, updated = (
        trainer(SHAPES, **using("ADAM", **values)),
        trainer(SHAPES, optimizer=OptimType.ADAM),
    )
    for bad in ({"lr": 1, "eta": 1}, {"lr": 1, "beta1": 2}):
        with pytest.raises((NotImplementedError, ValueError), match=[*bad][1]):
            updated.update_hyper_parameters(bad)
        assert updated.get_learning_rate() == pytest.approx(0.01)
    updated.update_hyper_parameters(values | {"lr": 7})
    updated.set_learning_rate(0.125)
    batch = request(given)
    step(given, batch), step(updated, batch)
    assert contents(given) == contents(updated) and updated.get_learning_rate() == 0.125


def test_preallocated_buffers_are_used_as_they_are():
    buffers = {"weights": torch.ones(32), "momentum1": torch.full((8,), 3.0)}
    specs = [(*shape, HOST, CPU) for shape in SHAPES]
    module = api.SplitTableBatchedEmbeddingBagsCodegen(
        specs, **using("EXACT_ROWWISE_ADAGRAD"), preallocated_host_buffers=buffers
    )
    module(T([2]), T([0, 0, 1])).sum().backward()
    assert buffers["momentum1"].tolist() == [3] * 7 + [4]
    assert buffers["weights"].tolist() == [1] * 28 + [1 - 0.125 / 2] * 4


@pytest.mark.parametrize("name", ["adam", "counter_l2_increase"])
def test_a_module_from_the_meta_device_trains_as_any_other(name):
    real, module = (
        trainer(SHAPES, **CONFIGURATIONS[name], device=where) for where in ("cpu", "meta")
    )
    batch = request(real)
    assert module(batch.indices.to("meta"), batch.offsets.to("meta")).shape == (4, 8)
    assert all(tensor.is_meta for tensor in module.state_dict().values())
    module.to_empty(device="cpu").weights_host.copy_(real.weights_host)
    assert torch.equal(step(real, batch), step(module, batch))
    assert contents(real) == contents(module)


def test_half_converts_the_weights_and_leaves_the_state():
    converted, direct = (
        trainer(SHAPES, **adam("ADAM")).half(),
        trainer(SHAPES, **adam("ADAM"), **FP16),
    )
    direct.weights_host.copy_(converted.weights_host)
    batch = request(direct)
    step(converted, batch), step(direct, batch)
    assert (
        contents(converted) == contents(direct) and converted.weights_precision == SparseType.FP16
    )


def test_state_accessors():
    module = trainer(SHAPES, [1, 0, 1], **CONFIGURATIONS["counter_adagradw"])
    assert [*module.get_optimizer_state()[0]] == ["sum", "prev_iter", "row_counter", "iter"]
    assert [state.shape for state in module.split_optimizer_states()[1]] == [(3,)] * 3
    *_, placements, offsets = module.get_states("row_counter")
    assert (placements.tolist(), offsets.tolist(), len(module.get_all_states())) == (
        [3, 3],
        [0, 5],
        4,
    )
    assert module.get_optimizer_buffer("iter") is module.iter
    assert trainer(SHAPES).get_optimizer_state() == trainer(SHAPES).split_optimizer_states() == []
    with pytest.raises(api.DoesNotHavePrefix):
        module.get_states("momentum2")


def test_observers_see_the_steps_that_they_ask_for():
    amounts, inputs, tables = {}, [], []

    class Reporter:
        def should_report(self, step):
            return step == 2

        def report_data_amount(self, iteration_step, event_name, data_bytes, embedding_id, tbe_id):
            amounts[iteration_step, event_name, embedding_id] = data_bytes

    class Observer:
        run = staticmethod(inputs.append)

        def should_run(self, step):
            return step > 1

        def create_reporter(self):
            return Reporter()

        def create_tbe_input_multiplexer(self, info):
            tables.append(info)
            return self

    observers = dict.fromkeys(("stats_reporter_config", "tbe_input_multiplexer_config"), Observer())
    module = trainer([(5, 4)], table_names=["a"], embedding_shard_info=[(10, 8, 5, 4)], **observers)
    for count in (1, 2, 3):
        module(torch.arange(count), T([0, count]))
    assert [len(seen.indices) for seen in inputs] == [2, 3]
    assert (tables[0].full_table_heights, tables[0].col_offset) == ([10], [4])
    events = ("fwd_input_size", "fwd_output_count", "uvm.embeddings")
    assert [amounts[2, f"tbe.{event}", "a"] for event in events] == [16, 4, 80]
    assert {key[0] for key in amounts} == {2}


def test_tables_without_a_cache_count_no_misses():
    options = {
        "record_cache_metrics": api.RecordCacheMetrics(True, True),
        "gather_uvm_cache_stats": True,
    }
    module = trainer(SHAPES, **options, bounds_check_mode=BoundsCheckMode.FATAL)
    step(module, request(module))
    assert (
        module.table_wise_cache_miss.tolist() == module.get_cache_miss_counter().tolist() == [0, 0]
    )
    assert module.get_uvm_cache_stats().tolist() == [0] * 6
    with pytest.raises(AssertionError, match="gather_uvm_cache_stats"):
        trainer(SHAPES).get_uvm_cache_stats()
