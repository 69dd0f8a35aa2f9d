"""Random sequences of calls on one module, against the plain model of `reference.py`."""

import copy
import pickle

import pytest
import torch
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, precondition, rule

from fbgemm_gpu.split_table_batched_embeddings_ops_training import (
    EmbeddingLocation,
    SplitTableBatchedEmbeddingBagsCodegen,
)
from tests.tbe.configurations import CONFIGURATIONS
from tests.tbe.reference import Reference
from tests.tbe.support import CPU, HOST, Request, assert_near, request, trainer

SHAPES, TABLE_OF = [(9, 4), (4, 6)], [0, 1, 0]
seeds = st.integers(0, 2**16)


def joined(passes):
    """One batch of the samples of all passes, and its gradient."""
    indices, lengths = [], []
    for feature in range(len(TABLE_OF)):
        for batch, _ in passes:
            size = batch.sizes[0][0]
            offsets = batch.offsets[feature * size : (feature + 1) * size + 1]
            indices.append(batch.indices[offsets[0] : offsets[-1]])
            lengths.append(offsets.diff())
    gradient = torch.cat([own for _, own in passes])
    offsets = torch.cat([torch.tensor([0]), *lengths]).cumsum(0)
    return Request(torch.cat(indices), offsets, None, [[len(gradient)]] * len(TABLE_OF)), gradient


class Training(RuleBasedStateMachine):
    @initialize(
        name=st.sampled_from(list(CONFIGURATIONS)),
        steps=st.integers(1, 3),
        location=st.sampled_from([HOST, EmbeddingLocation.MANAGED_CACHING]),
    )
    def build(self, name, steps, location):
        self.options, self.steps, self.location = CONFIGURATIONS[name], steps, location
        self.module = self.fresh()
        self.module.load_state_dict(trainer(SHAPES, TABLE_OF, **self.options).state_dict())
        self.reference, self.pending = Reference(self.module, self.options), []
        self.awaited, self.saved = [], None

    def fresh(self):
        specs = [(*shape, self.location, CPU) for shape in SHAPES]
        options = {"gradient_accumulation_steps": self.steps, "cache_sets": 1, **self.options}
        return SplitTableBatchedEmbeddingBagsCodegen(specs, TABLE_OF, **options)

    def batch(self, seed):
        torch.manual_seed(seed)
        return request(self.module, 1 + seed % 3, seed % 4)

    def assert_near(self, actual, expected):
        assert_near(actual, expected, 16 * (self.reference.t + 1))

    @rule(seed=seeds, goes_back=st.booleans())
    def look_up(self, seed, goes_back):
        batch = self.batch(seed)
        with torch.set_grad_enabled(goes_back):
            output = batch(self.module.train())
        self.assert_near(
            output, copy.deepcopy(self.reference).step(batch, torch.zeros_like(output))
        )
        if goes_back:
            self.awaited.append((batch, output))

    @precondition(lambda self: self.awaited)
    @rule(seed=seeds)
    def backward(self, seed):
        batch, output = self.awaited.pop(seed % len(self.awaited))
        gradient = torch.randn(output.shape, generator=torch.Generator().manual_seed(seed))
        output.backward(gradient)
        self.pending.append((batch, gradient))
        if len(self.pending) == self.steps:
            self.update_the_model()

    @rule(seed=seeds)
    def train(self, seed):
        self.look_up(seed, True)
        self.backward(seed)

    def update_the_model(self):
        if self.pending:
            self.reference.step(*joined(self.pending))
        self.pending = []

    @rule()
    def update_early(self):
        self.module.train().apply_accumulated_gradients()
        self.update_the_model()

    @rule(seed=seeds)
    def evaluate(self, seed):
        batch = self.batch(seed)
        self.module.prefetch(batch.indices, batch.offsets)
        batch(self.module.eval())

    @rule()
    def refuse(self):
        with pytest.raises(RuntimeError, match="is 9, but table 0 has 9 rows"):
            self.module(torch.tensor([9, 1, 1]), torch.arange(4))

    @rule()
    def save(self):
        tensors = {key: value.clone() for key, value in self.module.state_dict().items()}
        self.saved = tensors, copy.deepcopy(self.reference), list(self.pending)

    @precondition(lambda self: self.saved)
    @rule(is_fresh=st.booleans())
    def load(self, is_fresh):
        if is_fresh:
            self.module, self.awaited = self.fresh(), []
        self.module.load_state_dict(self.saved[0])
        self.reference, self.pending = copy.deepcopy(self.saved[1]), list(self.saved[2])

    @rule(clone=st.sampled_from([copy.deepcopy, lambda module: pickle.loads(pickle.dumps(module))]))
    def go_on_with_a_copy(self, clone):
        self.module, self.awaited = clone(self.module), []

    @rule()
    def convert_to_what_it_is(self):
        self.module.to("cpu", torch.float32)

    @invariant()
    def has_the_rows_of_the_model(self):
        for pair in zip(self.module.split_embedding_weights(), self.reference.tables, strict=True):
            self.assert_near(*pair)


TestTraining = Training.TestCase
TestTraining.settings = settings(max_examples=60, stateful_step_count=25)
