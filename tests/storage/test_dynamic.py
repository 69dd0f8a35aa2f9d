"""Tables that grow: against fixed ones, and against a dict under any order of calls."""

import copy
import io
import pickle

import pytest
import torch
import torch.distributed.checkpoint as dcp
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, rule
from torch.distributed.checkpoint.state_dict import get_model_state_dict, set_model_state_dict
from torch.utils.checkpoint import checkpoint

from fbgemm_gpu.nn import (
    DeltaStream,
    DynamicEmbedding,
    DynamicEmbeddingBag,
    QuantizedDynamicEmbedding,
)
from fbgemm_gpu.split_embedding_configs import EmbOptimType
from tests.storage.support import assert_equal
from tests.tbe.support import MEAN, trainer

IDS = torch.tensor([-(2**63), -(2**40), -1, 0, 1, 7, 2**31, 2**40, 2**62, 2**63 - 1])
OPTIMIZERS = {
    "sgd": "EXACT_SGD",
    "adagrad": "EXACT_ADAGRAD",
    "rowwise_adagrad": "EXACT_ROWWISE_ADAGRAD",
    "lars": "LARS_SGD",
    **{name: name.upper() for name in ("adam", "partial_rowwise_adam")},
    **{name: name.upper() for name in ("lamb", "partial_rowwise_lamb")},
    **{name: name.upper() for name in ("sgd_momentum", "rmsprop", "rowwise_rmsprop_ar", "ftrl")},
}


def step(table, *ids):
    output = table(torch.tensor(ids, dtype=torch.int64))
    output.sum().backward()
    return output.detach()


def held(table):
    return table.ids().tolist()


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_trains_as_a_fixed_table(name):
    table = DynamicEmbeddingBag(5, name, 0.1)
    options = {"optimizer": EmbOptimType[OPTIMIZERS[name]], "learning_rate": 0.1}
    plain = trainer([(len(IDS), 5)], pooling_mode=MEAN, **options)
    table.set_rows(IDS, plain.split_embedding_weights()[0])
    for _ in range(4):
        rows, offsets = torch.randint(len(IDS), (9,)), torch.tensor([0, 4, 4, 9])
        factors = [torch.rand(9).requires_grad_()]
        factors.append(factors[0].detach().requires_grad_())
        outputs = table(IDS[rows], offsets[:-1], factors[0]), plain(rows, offsets, factors[1])
        torch.autograd.backward(outputs, [torch.randn(3, 5)] * 2)
        assert_equal((outputs[0], factors[0].grad), (outputs[1], factors[1].grad))
    assert_equal(table.get_rows(IDS), plain.split_embedding_weights()[0])


def test_takes_the_inputs_of_torch():
    rows, ids = torch.randn(10, 3), torch.randint(10, (4, 6))
    table, bags = DynamicEmbedding(3), DynamicEmbeddingBag(3, mode="sum", include_last_offset=True)
    for each in table, bags:
        each.set_rows(torch.arange(10), rows)
    for given in ids, ids.T.int(), ids[0, 0], ids[:0]:
        assert_equal(table(given), rows[given])
    torch.testing.assert_close(bags(ids), rows[ids].sum(1))
    assert_equal(bags(ids.view(-1), torch.arange(5, dtype=torch.int32) * 6), bags(ids))


class Calls(RuleBasedStateMachine):
    """The model is a dict of each id's weight and last use, under SGD and a capacity."""

    some_ids = st.lists(st.sampled_from(IDS.tolist()), max_size=4)

    @initialize(admit_after=st.integers(1, 3), max_rows=st.integers(4, 11))
    def start(self, admit_after, max_rows):
        options = {"admit_after": admit_after, "max_rows": max_rows, "sketch_bytes": 1 << 16}
        self.make = lambda: DynamicEmbedding(1, "sgd", 1, init_scale=0, **options)
        self.table, self.options = self.make(), options
        self.rows, self.used, self.seen, self.clock, self.waiting = {}, {}, {}, 0, []
        self.stream, self.served = (
            DeltaStream(self.table, "fp32"),
            QuantizedDynamicEmbedding(1, "fp32"),
        )

    @rule(ids=some_ids)
    def look_up(self, ids):
        self.clock += 1
        for id in set(ids) - set(self.rows):
            self.seen[id] = self.seen.get(id, 0) + ids.count(id)
        admitted = {id for id in ids if self.seen.get(id, 0) >= self.options["admit_after"]}
        output = self.table(torch.tensor(ids, dtype=torch.int64))
        self.rows = dict.fromkeys(admitted, 0.0) | self.rows
        self.used |= dict.fromkeys(ids, self.clock)
        # Among rows of one age, any may go.
        gone, kept = set(self.rows) - set(held(self.table)), held(self.table)
        assert len(gone) == max(len(self.rows) - self.options["max_rows"], 0)
        assert all(self.used[old] <= self.used[new] for old in gone for new in kept)
        self.rows = {id: row for id, row in self.rows.items() if id not in gone}
        assert output.view(-1).tolist() == [self.rows.get(id, 0) for id in ids]
        self.waiting.append((ids, output))

    @rule(place=st.integers(-1, 0))
    def backward(self, place):
        if self.waiting:
            ids, output = self.waiting.pop(place)
            output.sum().backward()
            self.rows = {id: row - ids.count(id) for id, row in self.rows.items()}

    @rule(ids=some_ids)
    def delete(self, ids):
        self.table.delete(torch.tensor(ids, dtype=torch.int64))
        self.rows = {id: row for id, row in self.rows.items() if id not in ids}

    @rule()
    def save(self):
        self.saved = (
            self.table.state_dict(),
            copy.deepcopy((self.rows, self.used, self.seen, self.clock)),
        )

    @rule()
    def load(self):
        if hasattr(self, "saved"):
            self.table.load_state_dict(self.saved[0])
            self.rows, self.used, self.seen, self.clock = copy.deepcopy(self.saved[1])

    @rule(clone=st.sampled_from([copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))]))
    def go_on_with_a_copy(self, clone):
        self.table, self.waiting = clone(self.table), []
        self.stream = DeltaStream(self.table, "fp32")

    @rule(is_lost=st.booleans())
    def send_delta(self, is_lost):
        if is_lost and self.stream.mark:
            self.stream.export()
        self.served.apply_delta(self.stream.export(self.served.mark if self.stream.mark else 0))
        assert_equal(self.served(IDS), self.table.get_rows(IDS))
        assert self.served.num_embeddings == len(self.rows)

    @invariant()
    def evaluates_as_the_model(self):
        found = self.table.eval()(IDS).view(-1).tolist()
        assert found == [self.rows.get(id, 0) for id in IDS.tolist()]
        assert held(self.table.train()) == sorted(self.rows)


TestCalls = Calls.TestCase
TestCalls.settings = settings(max_examples=40, stateful_step_count=25)


def test_admission_keeps_rare_ids_out_in_bounded_memory():
    table = DynamicEmbedding(1, admit_after=3, sketch_bytes=1 << 20)
    frequent = torch.arange(500) * -7919
    for round in range(60):  # twenty times as many rare ids as the sketch could tell apart
        table(torch.cat([torch.arange(50_000) + 50_000 * round + 1, frequent]))
        assert table.contains(frequent).all() == (round >= 5) or 2 <= round < 5
    assert table.num_embeddings < 500 + 3_000_000 // 1000


@pytest.mark.parametrize(
    ("by", "kept"), [("age", [2, 3, 4]), ("count", [1, 3, 4]), ("norm", [1, 2, 4])]
)
def test_capacity(by, kept):
    table = DynamicEmbedding(2, "sgd", 0, max_bytes=3 * (8 + 32) + 39, evict_by=by)
    table.set_rows(torch.tensor([1, 2, 3]), torch.tensor([[5.0, 0], [4, 0], [3, 0]]))
    for ids in [1], [1], [2], [3], [4]:
        step(table, *ids)
    assert held(table) == kept
    assert step(table, 5, 6, 7, 8).any(1).tolist() == [True] * 3 + [False]
    with pytest.raises(RuntimeError, match="4 rows to write, but room for 3"):
        table.set_rows(torch.arange(4), torch.zeros(4, 2))


def test_large_table_at_its_capacity_keeps_the_rows_in_use():
    table, hot = DynamicEmbedding(1, max_rows=50_000), -1 - torch.arange(10_000)
    for number in range(60):
        table(torch.cat([hot[number % 10 :: 10], torch.arange(2000) + 2000 * number]))
    assert table.num_embeddings == 50_000 and table.contains(hot).all()


def test_a_round_is_spread_over_the_steps():
    table = DynamicEmbedding(1, max_age=10)
    table(torch.arange(100_000))
    counts = [table.num_embeddings for _ in range(20) if step(table, -1) is not None]
    assert counts[8] == 100_001 and counts[-1] == 1
    assert max(-torch.tensor(counts).diff()) <= 10_001


def test_counts_decay_and_small_norms_go():
    table = DynamicEmbedding(1, min_count=1.5, count_decay=0.5)
    for ids in [1, 2, 2], [1, 3], [1, 3], [1]:
        step(table, *ids)
    for kept in [1, 3], [1], []:
        table.evict()
        assert held(table) == kept
    table = DynamicEmbedding(2, min_norm=5, dtype=torch.bfloat16)
    table.set_rows(torch.arange(2), torch.tensor([[3.0, 4], [3, -3]]))
    table.evict()
    assert held(table) == [0]


def reloaded(table, fresh, way, directory):
    if way == "distributed":
        dcp.save(get_model_state_dict(table), checkpoint_id=directory)
        dcp.load(state := get_model_state_dict(fresh), checkpoint_id=directory)
        set_model_state_dict(fresh, state)
    else:
        torch.save(table.state_dict(), file := io.BytesIO())
        fresh.load_state_dict(torch.load(io.BytesIO(file.getvalue())))
    return fresh


@pytest.mark.filterwarnings("ignore:torch.distributed is")
@pytest.mark.parametrize("way", ["state_dict", "distributed"])
def test_resumes_bit_for_bit(tmp_path, way):
    options = {"admit_after": 2, "max_rows": 9000, "max_age": 7, "dtype": torch.float16}
    table, fresh = (DynamicEmbedding(3, "adam", sketch_bytes=1 << 18, **options) for _ in range(2))
    batches = torch.randint(20_000, (20, 3000)).tolist()
    for ids in batches[:11]:
        step(table, *ids)
    table.delete(table.ids()[::50])
    table.lr = 0.5
    fresh = reloaded(table, fresh, way, tmp_path)
    for ids in batches[11:]:
        assert_equal(step(fresh, *ids), step(table, *ids))
    assert_equal(dict(fresh.state_dict()), dict(table.state_dict()))


def test_rounding_does_not_depend_on_the_slot():
    tables = [DynamicEmbedding(9, dtype=torch.bfloat16)]
    tables.append(copy.deepcopy(tables[0]))
    tables[1](torch.arange(50))
    for _ in range(3):
        assert_equal(*(step(table, 70, -3) for table in tables))


def test_only_a_first_training_lookup_leaves_a_trace():
    table = DynamicEmbedding(2, admit_after=2)
    assert not table.eval()(IDS).any()
    assert not table.train().requires_grad_(False)(IDS).any()
    table.requires_grad_(True)
    checkpoint(lambda ids: table(ids).exp(), IDS, use_reentrant=False).sum().backward()
    assert held(table) == []
    assert table(IDS).all()


def test_compiled_and_exported():
    table, ids = DynamicEmbeddingBag(4, "adam"), IDS.view(2, 5)
    twin = copy.deepcopy(table)
    compiled = torch.compile(twin, backend="aot_eager", fullgraph=True)
    for each in [table, compiled] * 2:
        each(ids).square().sum().backward()
    assert_equal(twin.get_rows(IDS), table.get_rows(IDS))
    with pytest.raises(RuntimeError, match="call eval"):
        torch.export.export(table, (ids,))
    program = torch.export.export(table.eval(), (ids,))
    torch.export.save(program, file := io.BytesIO())
    assert_equal(torch.export.load(io.BytesIO(file.getvalue())).module()(ids - 1), table(ids - 1))


def test_bad_input_changes_nothing():
    table, ids = DynamicEmbeddingBag(4), torch.arange(4)
    table(ids[None] + 9).sum().backward()
    before = table.state_dict()
    for call, message in [
        (lambda: table(ids, torch.tensor([0, 3, 2])), "offsets must rise"),
        (lambda: table(ids, torch.tensor([0, 5])), "end within the 4 ids"),
        (lambda: table(ids), "must be 2-D"),
        (lambda: table(ids[None].float()), "int64 or torch.int32"),
        (lambda: table(ids[None], None, torch.ones(4)), "per_sample_weights"),
        (lambda: table.set_rows(ids, torch.zeros(4, 3)), r"shape \(4, 4\)"),
        (lambda: table.load_state_dict(before | {"kv_ids": ids * 0}), "ids that repeat"),
        (lambda: table.load_state_dict(before | {"kv_holes": ids + 9}), "does not fit"),
        (lambda: table.load_state_dict(DynamicEmbeddingBag(5).state_dict()), "kv_weights is"),
        (lambda: table.load_state_dict(DynamicEmbeddingBag(4, "sgd").state_dict()), "kv_momentum1"),
        (lambda: table.load_state_dict(DynamicEmbeddingBag(4, "adam").state_dict()), "kv_momentum"),
        (lambda: DynamicEmbedding(4, "adamw"), "optimizer must be one of"),
        (lambda: DynamicEmbedding(4, "sgd", eps=1), "eps is no option"),
        (lambda: DynamicEmbedding(4, admit_after=256), "at most 255"),
        (lambda: DynamicEmbedding(4, max_bytes=51), "from 52 up"),
    ]:
        with pytest.raises((RuntimeError, ValueError), match=message):
            call()
    assert_equal(dict(table.state_dict()), dict(before))
