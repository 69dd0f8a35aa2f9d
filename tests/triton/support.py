"""Modules and batches on a GPU, beside the same on the CPU."""

from contextlib import contextmanager
from dataclasses import replace

import torch

from fbgemm_gpu.split_embedding_configs import SparseType
from fbgemm_gpu.split_table_batched_embeddings_ops_inference import (
    IntNBitTableBatchedEmbeddingBagsCodegen,
)
from fbgemm_gpu.split_table_batched_embeddings_ops_training import (
    ComputeDevice,
    EmbeddingLocation,
    SplitTableBatchedEmbeddingBagsCodegen,
)

DEVICE, CACHED = EmbeddingLocation.DEVICE, EmbeddingLocation.MANAGED_CACHING
SHAPES = [(20, 16), (9, 8)]


def gpu_trainer(locations=(DEVICE, DEVICE), shapes=SHAPES, device="cuda", **options):
    """Its weights depend on their shapes alone."""
    specs = [(*shape, at, ComputeDevice.CUDA) for shape, at in zip(shapes, locations, strict=True)]
    options = {"cache_sets": 1, **options} if CACHED in locations else options
    module = SplitTableBatchedEmbeddingBagsCodegen(specs, device=device, **options)
    for table in module.split_embedding_weights():
        table.copy_(torch.rand(table.shape, generator=torch.Generator().manual_seed(1)))
    return module


def gpu_server(location=DEVICE, kind=IntNBitTableBatchedEmbeddingBagsCodegen, **options):
    specs = [("", *shape, SparseType.INT8, location) for shape in SHAPES]
    module = kind(specs, device="cuda", **options)
    module.fill_random_weights()
    return module


def batch_of(*indices, device="cuda"):
    """Bags of two, which the two tables share evenly."""
    return torch.tensor(indices).to(device), torch.arange(0, len(indices) + 1, 2).to(device)


def moved(batch, device):
    weights = None if batch.weights is None else batch.weights.to(device)
    indices, offsets = batch.indices.to(device), batch.offsets.to(device)
    return replace(batch, indices=indices, offsets=offsets, weights=weights)


def on_cpu(state):
    return {name: tensor.as_subclass(torch.Tensor).cpu() for name, tensor in state.items()}


@contextmanager
def without_waiting():
    torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode("default")
