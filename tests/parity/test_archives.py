"""Modules that the peer scripts and saves. They hold its code, so none is kept as a fixture."""

import io
import subprocess
import sys

import pytest
import torch

from fbgemm_gpu._script_classes import _PATH, WHY_MISSING

pytestmark = pytest.mark.skipif(WHY_MISSING is not None, reason="no script classes")

CONFIGURATIONS = {
    "mixed": {"formats": ["INT8", "INT4", "INT2", "FP16", "FP32", "FP8"], "output": "FP16"},
    "weighted": {"formats": ["INT8", "INT4"], "is_weighted": True},
    "mean": {"formats": ["INT4", "FP16"], "pooling": "MEAN"},
    "sequence": {"formats": ["INT8", "INT8"], "pooling": "NONE"},
    "pruned by array": {"formats": ["INT8", "INT4"], "pruning": "array"},
    "pruned by hash": {"formats": ["INT8", "INT4"], "pruning": "hash"},
}


def script_and_run(formats, pooling="SUM", output="FP32", pruning=None, is_weighted=False):
    """The archive, a batch, its output and the tables' bytes."""
    import io

    from fbgemm_gpu import split_table_batched_embeddings_ops_inference as api

    torch.manual_seed(0)
    kept = torch.tensor([3, -1, 0, 7, -1, 1, 2, 9, 4, 5], dtype=torch.int32)
    module = api.IntNBitTableBatchedEmbeddingBagsCodegen(
        [("", 10, 16, api.SparseType[name], api.EmbeddingLocation.HOST) for name in formats],
        index_remapping=[kept] * len(formats) if pruning else None,
        use_array_for_index_remapping=pruning != "hash",
        pooling_mode=api.PoolingMode[pooling],
        output_dtype=api.SparseType[output],
        device="cpu",
    )
    module.initialize_weights()
    for name, (values, pair) in zip(formats, module.split_embedding_weights(), strict=True):
        if name in ("FP16", "FP32"):
            floats = torch.rand(10, 16).to(api.SparseType[name].as_dtype())
            values.copy_(floats.view(torch.uint8))
        else:
            values.random_(64)
        if pair is not None:
            pair.copy_((torch.rand(10, 2) / 64).half().view(torch.uint8))
    offsets = torch.randint(4, (5 * len(formats) + 1,)).cumsum(0).int()
    offsets -= offsets[0].item()
    indices = torch.randint(10, (int(offsets[-1]),)).int()
    batch = indices, offsets, torch.rand(len(indices)) if is_weighted else None
    file = io.BytesIO()
    torch.jit.save(torch.jit.script(module), file)
    tables = [values.clone() for values, _ in module.split_embedding_weights()]
    return file.getvalue(), batch, module(*batch), tables


@pytest.mark.parametrize("name", CONFIGURATIONS)
def test_an_archive_of_the_peer_gives_its_output_and_saves_again(name, peer):
    archive, batch, expected, tables = peer.call(script_and_run, **CONFIGURATIONS[name])
    loaded, again = torch.jit.load(io.BytesIO(archive)), io.BytesIO()
    torch.jit.save(loaded, again)
    for module in loaded, torch.jit.load(io.BytesIO(again.getvalue())):
        for _ in range(3):  # TorchScript optimizes after the first calls
            torch.testing.assert_close(module(*batch), expected)
        torch.testing.assert_close([v for v, _ in module.split_embedding_weights()], tables)


def test_the_library_for_libtorch_is_all_that_the_archives_need(peer, tmp_path):
    saved = [peer.call(script_and_run, **options)[:3] for options in CONFIGURATIONS.values()]
    torch.save(saved, tmp_path / "saved.pt")
    script = """if True:
        import io, sys, torch
        torch.ops.load_library(sys.argv[1])
        for archive, batch, expected in torch.load(sys.argv[2], weights_only=False):
            torch.testing.assert_close(torch.jit.load(io.BytesIO(archive))(*batch), expected)
    """
    library = _PATH.with_name("libfbgemm_libtorch.so")
    subprocess.run([sys.executable, "-c", script, library, tmp_path / "saved.pt"], check=True)
