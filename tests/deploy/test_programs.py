"""Exported, scripted and traced programs, which run without the module that they came from."""

import io

import pytest
import torch

from fbgemm_gpu.ops._registry import HELPERS
from fbgemm_gpu.split_embedding_configs import SparseType
from fbgemm_gpu.split_table_batched_embeddings_ops_training import (
    ComputeDevice,
    EmbeddingLocation,
    OptimType,
    SplitTableBatchedEmbeddingBagsCodegen,
)
from tests.deploy.support import (
    DYNAMIC,
    PRUNED,
    SERVED,
    SHAPES,
    TABLE_OF,
    arguments,
    dense,
    exported,
    gradient_for,
    in_new_process,
)
from tests.tbe.configurations import CONFIGURATIONS, rowwise
from tests.tbe.support import MEAN, NONE, contents, request, server, trainer


def through_a_file(scripted):
    file = io.BytesIO()
    torch.jit.save(scripted, file)
    return torch.jit.load(io.BytesIO(file.getvalue()))


def traced(module):
    example = arguments(request(module, weighted=True))
    return torch.jit.trace(module, example, check_trace=False)


PROGRAMS = {
    "export": lambda module: exported(module, weighted=True).module(),
    "strict export": lambda module: exported(module, weighted=True, strict=True).module(),
    "script": lambda module: through_a_file(torch.jit.script(module)),
    "trace": lambda module: through_a_file(traced(module)),
    "fx": torch.fx.symbolic_trace,
}


def assert_trains_alike(program, eager, steps=5):
    """The outputs show the updates before them."""
    for seed in range(steps):
        batch, results = request(eager, 2 + seed, weighted=True), []
        for each, own in (program, batch.with_gradient()), (eager, batch.with_gradient()):
            output = own(each)
            output.backward(gradient_for(output, seed))
            results.append((output, own.weights.grad))
        torch.testing.assert_close(*results, rtol=0, atol=0)


@pytest.mark.parametrize("name", CONFIGURATIONS)
def test_an_exported_module_goes_on_training(name):
    options = CONFIGURATIONS[name] | {"weights_precision": SparseType.FP16}
    eager, module = (trainer(SHAPES, TABLE_OF, **options) for _ in range(2))
    assert_trains_alike(PROGRAMS["export"](module), eager)


@pytest.mark.parametrize("kind", PROGRAMS)
@pytest.mark.parametrize(("name", "is_training"), [("ensemble", True), ("global_decay", False)])
def test_every_kind_of_program_goes_on_training(kind, name, is_training):
    options = CONFIGURATIONS[name] | {"pooling_mode": MEAN, "gradient_clipping": True}
    eager, module = (trainer(SHAPES, TABLE_OF, **options).train(is_training) for _ in range(2))
    assert_trains_alike(PROGRAMS[kind](module), eager)


@pytest.mark.parametrize("kind", PROGRAMS)
@pytest.mark.parametrize("build", [dense, lambda: trainer(SHAPES, optimizer=OptimType.NONE)])
def test_every_kind_of_program_returns_gradients(kind, build):
    eager, program = build(), PROGRAMS[kind](build())
    assert_trains_alike(program, eager, steps=2)
    (ours,), (theirs,) = ([p.grad for p in m.parameters() if p.numel()] for m in (program, eager))
    assert ours.layout == theirs.layout and torch.equal(ours.to_dense(), theirs.to_dense())


def test_an_exported_module_compiles_and_trains(backend):
    eager, module = (trainer(SHAPES, TABLE_OF, **CONFIGURATIONS["adam"]) for _ in range(2))
    program = PROGRAMS["export"](module)
    assert_trains_alike(
        torch.compile(program, fullgraph=True, dynamic=True, backend=backend), eager
    )


def test_a_scripted_module_takes_every_batch_and_shows_its_tables():
    eager, module = (trainer(SHAPES, TABLE_OF, **rowwise()) for _ in range(2))
    scripted, batch = torch.jit.script(module), request(eager, [[2, 0], [1, 3], [4, 1]], 4, True)
    for each in scripted, eager:
        each.set_learning_rate(0.5)
        output = batch.with_gradient()(each, feature_requires_grad=torch.tensor([1, 0, 1]))
        output.backward(gradient_for(output))
    torch.testing.assert_close(scripted.split_embedding_weights(), eager.split_embedding_weights())
    assert contents(module) == contents(eager)
    with pytest.raises(torch.jit.Error, match="needs 3 lists of one length"):
        scripted(*arguments(batch), None, [[2, 0, 1], [3], [4, 1]])
    with pytest.raises(torch.jit.Error, match="takes no vbe_output"):
        batch(scripted, vbe_output=torch.zeros(44), vbe_output_offsets=torch.zeros(2, 3).long())


class VariableBatches(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.tables = trainer(SHAPES, TABLE_OF)

    def forward(self, indices, offsets, sizes):
        return self.tables(indices, offsets, batch_size_per_feature_per_rank=sizes.tolist())


def test_an_exported_module_takes_batch_sizes_from_a_tensor():
    model = VariableBatches()
    example, batch = (
        (*arguments(request(model.tables, sizes)), torch.tensor(sizes))
        for sizes in ([[2, 2], [3, 3], [4, 4]], [[0, 1], [5, 0], [1, 2]])
    )
    program = torch.export.export(model, example, dynamic_shapes=[DYNAMIC, DYNAMIC, None])
    assert torch.equal(program.module()(*batch), model(*batch))


def test_what_a_program_cannot_hold_is_refused_by_name():
    module = trainer(SHAPES, gradient_accumulation_steps=2)
    batch = request(module)
    output = exported(module).module()(*arguments(batch))
    assert torch.equal(output, batch(module))
    with pytest.raises(NotImplementedError, match=r"cannot train .* gradient_accumulation_steps"):
        output.sum().backward()
    specs = [(9, 4, EmbeddingLocation.MANAGED_CACHING, ComputeDevice.CPU)]
    with pytest.raises(NotImplementedError, match="cannot hold the cache"):
        exported(SplitTableBatchedEmbeddingBagsCodegen(specs))


@pytest.mark.parametrize("kind", PROGRAMS)
@pytest.mark.parametrize(
    "options", [{}, {"index_remapping": PRUNED}, {"output_dtype": SparseType.INT8}]
)
def test_every_kind_of_program_serves(kind, options):
    module = server(SERVED, **options)
    program, batch = PROGRAMS[kind](module), request(module, 7, weighted=True)
    assert torch.equal(batch(program), batch(module))


def test_a_scripted_served_module_shows_its_tables():
    module = server(SERVED)
    ours, theirs = (
        each.split_embedding_weights_with_scale_bias(2)[0]
        for each in (module, PROGRAMS["script"](module))
    )
    torch.testing.assert_close(ours, theirs)


def test_scripting_needs_no_script_classes(monkeypatch):
    monkeypatch.setattr("fbgemm_gpu._script_classes.WHY_MISSING", "not built")
    monkeypatch.setattr(torch, "classes", None)
    module = server(SERVED)
    batch = request(module)
    assert torch.equal(batch(PROGRAMS["script"](module)), batch(module))


def test_saved_programs_run_in_a_new_process(tmp_path):
    modules = {
        "pooled": lambda: trainer(SHAPES, TABLE_OF, **CONFIGURATIONS["adam"]),
        "sequence": lambda: trainer(SHAPES, pooling_mode=NONE, weights_precision=SparseType.NFP8),
        "dense": dense,
        "served": lambda: server(SERVED, index_remapping=PRUNED),
    }
    batches, expected = {}, {}
    for name, build in modules.items():
        module = build()
        torch.export.save(exported(module), tmp_path / f"{name}.pt2")
        batches[name] = arguments(request(module, 6))
        if (first := module(*batches[name])).requires_grad:
            first.sum().backward()
        expected[name] = first, module(*batches[name])
    script = """
        result = {}
        for name, batch in batches.items():
            module = torch.export.load(f"{name}.pt2").module()
            if (first := module(*batch)).requires_grad:
                first.sum().backward()
            result[name] = first, module(*batch)
    """
    found = in_new_process(tmp_path, script, batches=batches)
    torch.testing.assert_close(found, expected, rtol=0, atol=0)


@pytest.mark.parametrize(
    ("name", "build"),
    [
        ("_tbe_fused_lookup", lambda: trainer(SHAPES, **rowwise("DECOUPLE"))),
        ("_tbe_differentiable_lookup", dense),
    ],
)
def test_a_programs_one_operator_passes_opcheck_and_decomposes(name, build):
    module, calls = build(), []
    program, batch = exported(module), arguments(request(module))

    class Recorder(torch.fx.Interpreter):
        def call_function(self, target, args, kwargs):
            if getattr(target, "namespace", None) == "fbgemm":
                calls.append((target, args))
            return super().call_function(target, args, kwargs)

    (output,) = torch.utils._pytree.tree_leaves(Recorder(program.module()).run(*batch))
    ((target, args),) = calls
    assert target.name() == f"fbgemm::{name}" and name in HELPERS
    torch.library.opcheck(target, args)
    assert torch.equal(program.run_decompositions().module()(*batch), output)
