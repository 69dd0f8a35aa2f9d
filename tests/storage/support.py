import torch

from fbgemm_gpu.tbe.ssd import BackendType, SSDTableBatchedEmbeddingBags
from tests.tbe.support import trainer


def stored(shapes, directory=None, table_of=None, sets=1, **options):
    """On RocksDB if there is a directory, and else in DRAM."""
    backend = BackendType.SSD if directory else BackendType.DRAM
    options = {"ssd_uniform_init_lower": -1, "ssd_uniform_init_upper": 1, **options}
    if extra := options.pop("extra_optimizer_config", None):
        options["use_rowwise_bias_correction"] = extra.use_rowwise_bias_correction
    return SSDTableBatchedEmbeddingBags(
        shapes, table_of, sets, str(directory), backend_type=backend, **options
    )


def in_memory(module, **options):
    """A plain module that starts with the same rows."""
    options = {"optimizer": module.optimizer, **options}
    plain = trainer(module.embedding_specs, module.feature_table_map, **options)
    plain.rounding.copy_(module._rounding)
    pairs = zip(
        plain.split_embedding_weights(), module.debug_split_embedding_weights(), strict=True
    )
    for table, rows in pairs:
        table.copy_(rows)
    return plain


def sizes_of(batch):
    return {"batch_size_per_feature_per_rank": batch.sizes if batch.is_variable else None}


def forward(module, batch):
    return module(batch.indices, batch.offsets, per_sample_weights=batch.weights, **sizes_of(batch))


def backward(output):
    noise = torch.randn(output.shape, generator=torch.Generator().manual_seed(output.numel()))
    output.backward(noise.to(output.dtype))


def train(module, batches, depth=0):
    """Prefetches `depth` batches ahead, between forward and backward. Returns all results."""
    results = []
    for batch in batches[:depth]:
        module.prefetch(batch.indices, batch.offsets, **sizes_of(batch))
    for number, batch in enumerate(batches):
        batch = batch if batch.weights is None else batch.with_gradient()
        output = forward(module, batch)
        for coming in batches[number + depth :][: min(depth, 1)]:
            module.prefetch(coming.indices, coming.offsets, **sizes_of(coming))
        backward(output)
        results.append((output.detach(), None if batch.weights is None else batch.weights.grad))
    return results


def rows_and_states(module):
    if isinstance(module, SSDTableBatchedEmbeddingBags):
        weights = module.debug_split_embedding_weights()
    else:
        module.flush()
        weights = module.split_embedding_weights()
    states = [state for table in module.split_optimizer_states() for state in table]
    return [tensor.clone() for tensor in (*weights, *states)]


def assert_equal(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)
