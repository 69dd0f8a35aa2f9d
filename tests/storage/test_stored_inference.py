"""Serving from an SSD gives the bits of serving from memory."""

import pytest
import torch

from fbgemm_gpu.split_embedding_configs import SparseType
from fbgemm_gpu.tbe.ssd import SSDIntNBitTableBatchedEmbeddingBags
from tests.storage.support import assert_equal
from tests.tbe.support import MEAN, SUM, request, server

SHAPES, FEATURES = [(90, 8, "INT4"), (40, 12, "FP16"), (50, 20, "INT8")], [0, 1, 2, 0]


def opened(directory, **options):
    specs = [("", rows, dim, SparseType[kind]) for rows, dim, kind in SHAPES]
    options = {"output_dtype": SparseType.FP32, "cache_sets": 1, **options}
    return SSDIntNBitTableBatchedEmbeddingBags(
        specs, FEATURES, ssd_storage_directory=str(directory), **options
    )


def fill(module, **options):
    plain = server(SHAPES, FEATURES, row_alignment=16, **options)
    tables = [rows for rows, _ in plain.split_embedding_weights(False)]
    rows = torch.cat([torch.nn.functional.pad(t, (0, 32 - t.shape[1])) for t in tables])
    module.streaming_update(torch.arange(len(rows)), rows)
    return plain


@pytest.mark.parametrize(("pooling", "ways"), [(SUM, 32), (MEAN, 1)])
def test_equals_serving_from_memory(tmp_path, pooling, ways):
    module = opened(tmp_path, pooling_mode=pooling, cache_assoc=ways)
    for size in 2, 30, 0, 3:
        plain = fill(module, pooling_mode=pooling)
        batches = [request(plain, size, weighted=weighted) for weighted in (False, True)]
        for batch in batches:
            batch.indices[:1] = -1
            module.prefetch(batch.indices, batch.offsets)
        assert_equal([batch(module) for batch in batches], [batch(plain) for batch in batches])
    assert_equal(module.split_embedding_weights(), plain.split_embedding_weights())


def test_swapping_stores(tmp_path):
    module = opened(tmp_path / "first")
    plain = fill(module)
    batch = request(plain)
    with pytest.raises(OSError, match="there is no store"):
        module.load_snapshot(str(tmp_path / "second"))
    assert not (tmp_path / "second").exists()
    opened(tmp_path / "second").close()
    module.load_snapshot(str(tmp_path / "second"))
    assert not batch(module).any()
    module.load_snapshot(str(tmp_path / "first"))
    with pytest.raises(RuntimeError, match="is locked"):
        module.load_snapshot(str(tmp_path / "first"))
    assert_equal(batch(module), batch(plain))


def test_a_state_dict_names_its_rows(tmp_path):
    module, other = opened(tmp_path / "first"), opened(tmp_path / "second")
    plain = fill(module)
    saved, batch = module.state_dict(), request(plain)
    with pytest.raises(RuntimeError, match=r'Missing key.*"kv_commit"'):
        other.load_state_dict({})
    fill(module)
    module.close()
    for own in other, opened(tmp_path / "first"):
        batch(own)
        own.load_state_dict(saved)
        assert_equal(batch(own), batch(plain))
    own.load_state_dict({})  # as format 1 has it
