"""MANAGED and MANAGED_CACHING tables give the bits of HOST tables."""

import pickle
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from fbgemm_gpu.split_embedding_configs import SparseType
from fbgemm_gpu.split_embedding_inference_converter import SplitEmbInferenceConverter
from fbgemm_gpu.tbe.cache import CacheAlgorithm, MultiPassPrefetchConfig
from fbgemm_gpu.tbe.config import EmbeddingLocation, RecordCacheMetrics
from fbgemm_gpu.tbe.inference import IntNBitTableBatchedEmbeddingBagsCodegen
from fbgemm_gpu.tbe.training import SplitTableBatchedEmbeddingBagsCodegen
from tests.storage.support import assert_equal, rows_and_states, train
from tests.tbe.configurations import CONFIGURATIONS
from tests.tbe.support import CPU, HOST, request, server, trainer

MANAGED, CACHED = EmbeddingLocation.MANAGED, EmbeddingLocation.MANAGED_CACHING
SHAPES, FEATURES = [(90, 8), (40, 4), (70, 8)], [0, 1, 2, 0]
OWED_TO_THE_STEP = {"global_weight_decay", "ensemble_mode", "emainplace_mode"}
MODES = [
    {"cache_algorithm": CacheAlgorithm.LFU},
    {"cache_precision": SparseType.FP32},
    {"prefetch_pipeline": True},
    {"prefetch_pipeline": True, "multipass_prefetch_config": MultiPassPrefetchConfig(3, 4)},
]


def pair(locations=(CACHED,) * 3, cache=None, **options):
    plain = trainer(SHAPES, FEATURES, **options)
    specs = [(*shape, at, CPU) for shape, at in zip(SHAPES, locations, strict=True)]
    cached = SplitTableBatchedEmbeddingBagsCodegen(specs, FEATURES, **options, **cache or {})
    cached.load_state_dict(plain.state_dict())
    # As on a GPU, which reads a batch from the lines if all of its rows are there.
    is_whole = set(locations) == {CACHED} and not options.keys() & OWED_TO_THE_STEP
    if is_whole:
        cached._cache.serves_lines = True
    return cached, plain


def check(locations, cache, depth, sizes, steps=5, **options):
    cached, plain = pair(locations, cache, **options)
    batches = [request(plain, sizes, weighted=i % 2) for i in range(steps)]
    assert_equal(train(cached, batches, depth), train(plain, batches))
    assert_equal(rows_and_states(cached), rows_and_states(plain))


@pytest.mark.parametrize("sets", [1, 20], ids=["conflicts", "hits"])
@pytest.mark.parametrize("name", CONFIGURATIONS)
def test_each_optimizer(name, sets):
    check(
        [CACHED] * 3, {"cache_sets": sets, "prefetch_pipeline": True}, 1, 5, **CONFIGURATIONS[name]
    )


@settings(max_examples=50)
@given(
    st.lists(st.sampled_from([CACHED, CACHED, MANAGED, HOST]), min_size=3, max_size=3),
    st.sampled_from(MODES),
    st.integers(1, 5),
    st.integers(0, 2),
    st.sampled_from([0, 1, 8, [[1, 5], [0, 3], [4, 4], [2, 0]]]),
    st.sampled_from(["adam", "rowwise", "sgd"]),
)
def test_any_cache(locations, mode, sets, depth, sizes, name):
    check(locations, {"cache_sets": sets, **mode}, depth, sizes, **CONFIGURATIONS[name])


@pytest.mark.parametrize("precision", ["FP16", "BF16", "NFP8"])
@pytest.mark.parametrize("locations", [[CACHED] * 3, [CACHED, MANAGED, CACHED]])
@pytest.mark.parametrize("cache", MODES[1:3])
def test_random_rounding_does_not_depend_on_the_cache(precision, locations, cache):
    check(locations, {"cache_sets": 3, **cache}, 1, 5, weights_precision=SparseType[precision])


def test_indices_in_no_bag():
    cached, plain = pair(cache={"cache_sets": 20})
    batch = request(plain, 30)
    batch.offsets.clamp_(min=3)
    assert_equal(train(cached, [batch] * 2), train(plain, [batch] * 2))
    assert_equal(rows_and_states(cached), rows_and_states(plain))


def test_every_reader_gets_the_newest_rows():
    cached, plain = pair(cache={"cache_sets": 20})
    batch = request(plain)
    train(cached, [batch]), train(plain, [batch])
    assert_equal(cached.split_embedding_weights(), plain.split_embedding_weights())
    for module in cached, plain:
        module.state_dict()[module._flat_names["weights"]].add_(1)
        module.flush()
    assert_equal(train(cached, [batch]), train(plain, [batch]))
    converter = SplitEmbInferenceConverter(SparseType.FP32, None)
    assert_equal(*(batch(converter.convert_model(module)) for module in (cached, plain)))


def test_threads_share_a_cache():
    cached, plain = pair(cache={"cache_sets": 2})
    batches = [request(plain, 3) for _ in range(200)]
    with ThreadPoolExecutor(3) as threads:
        assert_equal(list(threads.map(lambda b: b(cached), batches)), [b(plain) for b in batches])


@pytest.mark.parametrize("sets", [1, 20], ids=["conflicts", "hits"])
def test_accumulated_gradients(sets):
    options = {"gradient_accumulation_steps": 2, **CONFIGURATIONS["rowwise"]}
    check([CACHED] * 3, {"cache_sets": sets}, 0, 5, **options)


def test_saving_leaves_the_cache_out():
    cached, plain = pair()
    batches = [request(plain) for _ in range(3)]
    train(cached, batches[:1]), train(plain, batches[:1])
    loaded, saved = trainer(SHAPES, FEATURES), pickle.dumps(cached)
    loaded.load_state_dict(cached.state_dict())
    expected = train(plain, batches[1:])
    assert b"cache._" not in saved
    for module in loaded, pickle.loads(saved):
        assert_equal(train(module, batches[1:]), expected)


def test_state_dict_of_fbgemm_gives_its_cached_rows():
    cached, plain = pair(cache={"cache_sets": 20})
    stale = cached.weights_uvm.clone()
    train(cached, [batch := request(plain, 2)]), train(plain, [batch])
    names = "lxu_cache_state", "lxu_cache_weights", "cache_hash_size_cumsum"
    unflushed = {name: getattr(cached, name).clone() for name in names} | {"weights_uvm": stale}
    loaded = trainer(SHAPES, FEATURES)
    loaded.load_state_dict(cached.state_dict() | unflushed)
    assert not torch.equal(unflushed["weights_uvm"], cached.weights_uvm)
    assert_equal(rows_and_states(loaded), rows_and_states(plain))


def test_counters():
    cache = {"cache_sets": 1, "gather_uvm_cache_stats": True}
    cache["record_cache_metrics"] = RecordCacheMetrics(True, True)
    cached, _ = pair([CACHED, MANAGED, CACHED], cache)
    assert cached.lxu_cache_state.shape == (1, 32) and cached.lxu_cache_weights.shape == (32, 8)
    for _ in range(2):
        cached(torch.tensor([*range(34), 5, 6, 33]), torch.tensor([0, 34, 36, 36, 37]))
    assert cached.get_uvm_cache_stats().tolist() == [2, 74, 70, 36, 4, (35 + 3) + (3 + 3)]
    assert cached.lxu_cache_locations.tolist() == [*range(32), *[-1] * 5]
    assert cached.get_cache_miss_counter().tolist() == [2, 35 + 3]
    assert cached.get_table_wise_cache_miss().tolist() == [36, 2, 0, 2]


@pytest.mark.parametrize("ways", [1, 32])
@pytest.mark.parametrize("location", [MANAGED, CACHED])
def test_serving(location, ways):
    shapes = [(90, 8, "INT4"), (40, 12, "FP16")]
    specs = [("", rows, dim, SparseType[kind], location) for rows, dim, kind in shapes]
    options = {"output_dtype": SparseType.FP32, "cache_sets": 2, "gather_uvm_cache_stats": True}
    cached = IntNBitTableBatchedEmbeddingBagsCodegen(
        specs, device="cpu", cache_assoc=ways, **options
    )
    for size in 1, 20, 3:
        plain = server(shapes)
        cached.assign_embedding_weights(plain.split_embedding_weights())
        if location == CACHED:
            cached._fresh_cache().serves_lines = True
        batch = request(plain, size, weighted=True)
        batch.indices[:1] = -1
        cached.prefetch(batch.indices, batch.offsets)
        assert_equal(batch(cached), batch(plain))
        for module in cached, plain:
            module.embedding_inplace_update([1], [range(40)], [torch.ones(40, 24).byte()])
        assert_equal(batch(cached), batch(plain))
    assert cached.get_uvm_cache_stats()[0] == 6 * (location == CACHED)
    for other in torch.jit.script(cached), pickle.loads(pickle.dumps(cached)):
        assert_equal(batch(other), batch(plain))
