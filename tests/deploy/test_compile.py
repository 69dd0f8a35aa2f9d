"""`torch.compile(fullgraph=True)`. With `--inductor`, every test here goes through Inductor."""

import gc
import random

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from fbgemm_gpu._core import compiled as compiled_steps
from fbgemm_gpu.split_embedding_configs import SparseType
from fbgemm_gpu.split_table_batched_embeddings_ops_training import (
    ComputeDevice,
    EmbeddingLocation,
    OptimType,
    SplitTableBatchedEmbeddingBagsCodegen,
    UserEnabledConfigDefinition,
)
from fbgemm_gpu.tbe.monitoring import TBEInputMultiplexer
from tests.deploy.support import (
    PRUNED,
    SERVED,
    SHAPES,
    TABLE_OF,
    arguments,
    compiled_already,
    dense,
    gradient_for,
)
from tests.storage.support import assert_equal, rows_and_states, stored, train
from tests.tbe.configurations import CONFIGURATIONS, adam, rowwise
from tests.tbe.support import MEAN, NONE, contents, request, server, step, trainer


def twins(**options):
    return [trainer(SHAPES, TABLE_OF, **options) for _ in range(2)]


def placed_twins(location, **options):
    specs = [(*shape, EmbeddingLocation[location], ComputeDevice.CPU) for shape in SHAPES]
    pair = [SplitTableBatchedEmbeddingBagsCodegen(specs, TABLE_OF, **options) for _ in range(2)]
    for module in pair:
        torch.manual_seed(1)
        module.init_embedding_weights_uniform(-1, 1)
    return pair


def assert_trains_alike(eager, module, backend, weighted=False, settles_after=1, steps=5):
    compiled = torch.compile(module, fullgraph=True, dynamic=True, backend=backend)
    for seed in range(steps):
        batch = request(eager, 3 + seed, weighted=weighted)
        ours, theirs = (batch.with_gradient() if weighted else batch for _ in range(2))
        with compiled_already(seed >= settles_after):
            assert torch.equal(step(compiled, ours, seed), step(eager, theirs, seed))
        assert not weighted or torch.equal(ours.weights.grad, theirs.weights.grad)
        for each in (eager, module) if getattr(eager, "_is_fused", False) else ():
            each.update_hyper_parameters({"lr": 0.1 / (seed + 1), "eps": 0.01 * (seed + 1)})
    assert contents(module) == contents(eager)


@pytest.mark.parametrize(
    ("name", "options", "weighted"),
    [
        ("adam", {"weights_precision": SparseType.FP16, "pooling_mode": MEAN}, True),
        ("lamb", {"weights_precision": SparseType.NFP8, "output_dtype": SparseType.BF16}, False),
        ("sgd_clipped", {"pooling_mode": NONE}, False),
        ("global_decay", {}, True),
        ("counter_l2_increase", {}, False),
        ("ensemble", {}, False),
    ],
)
def test_one_graph_trains_on_any_batch_at_any_rate(name, options, weighted, backend):
    assert_trains_alike(*twins(**CONFIGURATIONS[name], **options), backend, weighted)


@pytest.mark.parametrize("location", ["MANAGED", "MANAGED_CACHING"])
def test_managed_tables_train(location, backend):
    assert_trains_alike(*placed_twins(location, **rowwise(), cache_sets=1), backend, weighted=True)


@pytest.mark.parametrize(
    "options",
    [
        rowwise(gradient_accumulation_steps=2),
        {"extra_optimizer_config": UserEnabledConfigDefinition(use_writeback_bwd_prehook=True)},
    ],
    ids=["accumulation", "write-back"],
)
def test_steps_with_state_in_python_train_and_leave_nothing_behind(options, backend):
    eager, module = twins(**options)
    assert_trains_alike(eager, module, backend)
    torch.compile(module, fullgraph=True, dynamic=True, backend=backend)(
        *arguments(request(module))
    )
    gc.collect()
    assert not compiled_steps._graphs


def test_stored_tables_train(backend):
    eager, module = (stored(SHAPES, table_of=TABLE_OF) for _ in range(2))
    for table, rows in zip(
        module.split_embedding_weights()[0], rows_and_states(eager), strict=False
    ):
        table.set_weights_and_ids(rows, torch.arange(len(rows)))
    compiled = torch.compile(module, fullgraph=True, dynamic=True, backend=backend)
    batches = [request(eager, size, weighted=True) for size in (3, 4, 5)]
    assert_equal(train(compiled, batches, depth=1), train(eager, batches, depth=1))
    assert_equal(rows_and_states(module), rows_and_states(eager))


def test_observers_see_compiled_steps(backend):
    seen = []

    class Recorder(TBEInputMultiplexer):
        def should_run(self, step):
            return True

        def run(self, tbe_input_info):
            seen.append(tbe_input_info.indices)

    module = trainer(SHAPES)
    module.tbe_input_multiplexer, batch = Recorder(), request(module)
    step(torch.compile(module, fullgraph=True, backend=backend), batch)
    assert len(seen) == 1 and torch.equal(seen[0], batch.indices)


def test_modules_that_return_gradients_return_the_same(backend):
    for eager, module in (dense(), dense()), twins(optimizer=OptimType.NONE):
        assert_trains_alike(eager, module, backend, weighted=True)
        ours, theirs = (each._own_weights().grad.to_dense() for each in (module, eager))
        assert theirs.any() and torch.equal(ours, theirs)


def variable_batch(module, draw):
    sizes = [[draw.randrange(4) for _ in range(2)] for _ in TABLE_OF]
    sizes[0][0] += 2  # a tensor of 0 or 1 elements gets a graph of its own
    while len((batch := request(module, sizes, weighted=True)).indices) < 2:
        pass
    return batch


@pytest.mark.parametrize("accumulated", [1, 2])
def test_variable_batches_stop_recompiling(accumulated, backend):
    eager, module = twins(**rowwise(gradient_accumulation_steps=accumulated))
    compiled, draw = torch.compile(module, fullgraph=True, backend=backend), random.Random(0)
    wanted = torch.tensor([1, 0, 1])
    for seed in range(20):
        # Every size differs between the first two, so the second graph takes any, even 0 and 1.
        sizes = [[2 + seed, 4 + seed] for _ in TABLE_OF]
        batch = request(eager, sizes, weighted=True) if seed < 2 else variable_batch(eager, draw)
        results = []
        for each, own in (compiled, batch.with_gradient()), (eager, batch.with_gradient()):
            with compiled_already(seed >= 2):
                output = own(each, feature_requires_grad=wanted)
            output.backward(gradient_for(output, seed))
            results.append((output, own.weights.grad))
        torch.testing.assert_close(*results, rtol=0, atol=0)
    assert contents(module) == contents(eager)
    batch.sizes[0][0] += 1
    with pytest.raises(RuntimeError, match="but offsets has"):
        batch.with_gradient()(compiled, feature_requires_grad=wanted)


@pytest.mark.parametrize("accumulated", [1, 2])
def test_modules_share_a_variable_output(accumulated, backend):
    sizes, starts = [[2], [1], [3]], torch.tensor([[16, 0, 4]])
    options = rowwise(gradient_accumulation_steps=accumulated)
    pairs = twins(**options), twins(**options)
    batch = request(pairs[0][0], sizes)

    def chained(first, second):
        output = batch(first, vbe_output=torch.zeros(48), vbe_output_offsets=starts)
        return batch(second, vbe_output=output, vbe_output_offsets=starts + 24) * 2

    compiled = torch.compile(chained, fullgraph=True, backend=backend)
    for _ in range(2):
        outputs = [f(*own) for f, *own in zip((compiled, chained), *pairs, strict=True)]
        assert outputs[0][24:].any() and torch.equal(*outputs)
        for output in outputs:
            output.backward(gradient_for(output))
    assert all(contents(ours) == contents(theirs) for ours, theirs in pairs)


class TwoTowers(nn.Module):
    """Reads one module twice. Adam makes the order and the number of each update matter."""

    def __init__(self, tables):
        super().__init__()
        self.tables, self.scale = tables, nn.Parameter(torch.tensor(2.0))

    def forward(self, first, second):
        return (self.tables(*first) * self.scale * self.tables(*second)).sum()


@pytest.mark.inductor
@pytest.mark.parametrize("accumulated", [1, pytest.param(3, marks=pytest.mark.costly)])
def test_inductor_makes_each_update_once_in_order_and_in_place(accumulated):
    eager, model = map(TwoTowers, twins(**adam("ADAM", gradient_accumulation_steps=accumulated)))
    compiled = torch.compile(model, fullgraph=True, dynamic=True)
    for seed in range(4):
        batches = [request(eager.tables, 3 + seed, 4 + i * 5, weighted=True) for i in range(2)]
        gradients = []
        for each in eager, compiled:
            own = [batch.with_gradient() for batch in batches]
            with compiled_already(seed > 0):
                each(*map(arguments, own)).backward()
            gradients.append([batch.weights.grad for batch in own])
        torch.testing.assert_close(*gradients)
        for each in eager, model:
            each.tables.set_learning_rate(0.1 / (seed + 1))
    assert model.tables.rounding[1] == 8 // accumulated  # the count of updates
    torch.testing.assert_close(model.state_dict(), eager.state_dict())


@pytest.mark.inductor
@pytest.mark.parametrize("pooling", [NONE, pytest.param(MEAN, marks=pytest.mark.costly)])
def test_inductor_copies_no_table_and_counts_no_refused_batch(pooling):
    module = trainer([(100_000, 16)], pooling_mode=pooling, **CONFIGURATIONS["adam"])
    eager = trainer([(100_000, 16)], pooling_mode=pooling, **CONFIGURATIONS["adam"])
    compiled, batch = torch.compile(module, fullgraph=True), request(module)
    step(compiled, batch)
    with torch.profiler.profile(profile_memory=True) as profile:
        step(compiled, batch)
    assert 0 < max(event.cpu_memory_usage for event in profile.events()) < 100_000
    step(eager, batch), step(eager, batch)
    batch.indices[0] = -1
    with pytest.raises(RuntimeError, match="-1"):
        batch(compiled)
    assert contents(module) == contents(eager)


@pytest.mark.skipif(torch.__version__ < "2.13", reason="it checks the versions of all tensors")
def test_backward_passes_may_lag_behind(backend):
    eager, module = twins(**CONFIGURATIONS["adam"])
    compiled = torch.compile(module, fullgraph=True, dynamic=True, backend=backend)
    batches = [request(eager, size) for size in (3, 4, 5)]
    for each, own in (compiled, module), (eager, eager):
        outputs = [batch(each) for batch in batches]
        own.set_learning_rate(0.5)
        own.update_hyper_parameters({"beta1": 0.5})
        for output in outputs[:2]:  # the third makes no update
            output.backward(gradient_for(output))
    assert contents(module) == contents(eager)


@pytest.mark.parametrize(
    ("options", "is_recomputed"),
    [(adam("ADAM"), True), (CONFIGURATIONS["global_decay"], True), (adam("ADAM"), False)],
)
def test_recomputed_and_frozen_modules_train_as_eager_ones(options, is_recomputed, backend):
    eager, module = twins(**options)

    def loss(*batch):
        return module(*batch).square().sum()

    def recomputed(*batch):
        return checkpoint(loss, *batch, use_reentrant=False)

    compiled = torch.compile(recomputed if is_recomputed else loss, dynamic=True, backend=backend)
    # Older compilers run a thawed module's step opaquely, and cannot recompute that.
    thaws = not is_recomputed or torch.__version__ >= "2.13"
    for is_trained in True, True, False, True, True:
        if thaws:
            eager.requires_grad_(is_trained)
            module.requires_grad_(is_trained)
        batch = request(eager, weighted=True).with_gradient()
        batch(eager).square().sum().backward()
        compiled(*arguments(batch)).backward()
        torch.testing.assert_close(module.state_dict(), eager.state_dict())


def test_a_compiled_step_without_gradients_changes_no_table(backend):
    eager, module = twins(**rowwise())
    batch = request(eager)
    with torch.inference_mode():
        output = batch(torch.compile(module, fullgraph=True, backend=backend))
    assert contents(module) == contents(eager) and torch.equal(output, batch(eager))


def assert_serves_alike(module, backend, weighted=False):
    compiled = torch.compile(module, fullgraph=True, dynamic=True, backend=backend)
    for size in range(3, 7):
        batch = request(module, size, weighted=weighted)
        with compiled_already(size > 3):
            assert torch.equal(batch(compiled), batch(module))
    batch.indices[0] = 99
    with pytest.raises(RuntimeError, match="99"):
        batch(compiled)
    assert batch.indices[0] == 99


@pytest.mark.parametrize(
    "options",
    [
        {"index_remapping": PRUNED, "use_array_for_index_remapping": False},
        {"output_dtype": SparseType.INT8},
    ],
)
def test_quantized_tables_serve(options, backend):
    assert_serves_alike(server(SERVED, **options), backend, weighted=True)


@pytest.mark.inductor
def test_inductor_serves_pooled_and_sequence_tables():
    assert_serves_alike(server(SERVED, index_remapping=PRUNED), "inductor")
    assert_serves_alike(server([(9, 8, "INT8")] * 2, pooling_mode=NONE), "inductor")
