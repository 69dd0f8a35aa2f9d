"""Builds table modules and batches for the tests."""

from dataclasses import dataclass, replace

import torch

from fbgemm_gpu.split_embedding_configs import SparseType
from fbgemm_gpu.split_table_batched_embeddings_ops_inference import (
    IntNBitTableBatchedEmbeddingBagsCodegen,
)
from fbgemm_gpu.split_table_batched_embeddings_ops_training import (
    BoundsCheckMode,
    ComputeDevice,
    EmbeddingLocation,
    PoolingMode,
    SplitTableBatchedEmbeddingBagsCodegen,
)

HOST, CPU = EmbeddingLocation.HOST, ComputeDevice.CPU
SUM, MEAN, NONE = PoolingMode
WARNING = BoundsCheckMode.WARNING
EPS = torch.finfo(torch.float32).eps


def trainer(shapes, table_of=None, **options):
    """A training module whose weights depend on their shapes alone."""
    specs = [(rows, dim, HOST, CPU) for rows, dim in shapes]
    module = SplitTableBatchedEmbeddingBagsCodegen(specs, table_of, **options)
    if module.current_device.type != "meta":
        with torch.random.fork_rng(devices=[]):
            torch.manual_seed(1)
            module.init_embedding_weights_uniform(-1, 1)
    return module


def server(shapes, table_of=None, is_filled=True, **options):
    """An inference module, from each table's rows, dimension and format's name."""
    specs = [("", rows, dim, SparseType[format], HOST) for rows, dim, format in shapes]
    options = {"output_dtype": SparseType.FP32, **options}
    module = IntNBitTableBatchedEmbeddingBagsCodegen(specs, table_of, **options)
    if is_filled:
        module.fill_random_weights()
    return module


@dataclass
class Request:
    """`sizes` has each feature's number of bags on each rank."""

    indices: torch.Tensor
    offsets: torch.Tensor
    weights: torch.Tensor | None
    sizes: list
    is_variable: bool = False

    def __call__(self, module, **options):
        if self.is_variable:
            options["batch_size_per_feature_per_rank"] = self.sizes
        return module(self.indices, self.offsets, self.weights, **options)

    def with_gradient(self):
        return replace(self, weights=self.weights.detach().clone().requires_grad_())


def request(module, sizes=4, longest=4, weighted=False):
    """A random batch. A list of lists of `sizes` makes it a variable one."""
    heights = module._tables.by_feature(module._tables.rows)
    is_variable = not isinstance(sizes, int)
    sizes = sizes if is_variable else [[sizes]] * len(heights)
    lengths = [torch.randint(longest + 1, (sum(own),)) for own in sizes]
    rows = [torch.randint(h, (int(n.sum()),)) for h, n in zip(heights, lengths, strict=True)]
    indices = torch.cat(rows)
    offsets = torch.cat([torch.zeros(1, dtype=torch.int64), *lengths]).cumsum(0)
    return Request(
        indices, offsets, torch.rand(len(indices)) if weighted else None, sizes, is_variable
    )


def pooled(tables, table_of, batch, pooling=SUM, scales=None):
    """What a lookup must give, bag by bag and differentiably. `scales` multiply the rows."""
    blocks, bag = {}, 0
    for feature, own in enumerate(batch.sizes):
        table = tables[table_of[feature]]
        table = table if scales is None else table * scales[table_of[feature]][:, None]
        for rank, size in enumerate(own):
            vectors = [table[:0]]
            for begin, end in batch.offsets[bag:].unfold(0, 2, 1)[:size].tolist() if size else ():
                indices = batch.indices[begin:end].long()
                rows = table[indices] * (indices >= 0)[:, None]
                if batch.weights is not None:
                    rows = rows * batch.weights[begin:end, None]
                if pooling != NONE:
                    rows = rows.sum(0, keepdim=True) / (
                        max(end - begin, 1) if pooling == MEAN else 1
                    )
                vectors.append(rows)
            blocks[rank, feature] = torch.cat(vectors)
            bag += size
    ordered = [blocks[key] for key in sorted(blocks)]
    if batch.is_variable:
        return torch.cat([block.flatten() for block in ordered])
    return torch.cat(ordered, 0 if pooling == NONE else 1)


def step(module, batch, seed=0):
    """One training step on a gradient that depends on `seed` alone. Returns the output."""
    output = batch(module)
    gradient = torch.randn(output.shape, generator=torch.Generator().manual_seed(seed))
    output.backward(gradient.to(output.dtype))
    return output.detach()


def contents(module):
    """A copy of all that a module would save, in a form that compares bit for bit."""
    tensors = {**module.state_dict(), "iter": getattr(module, "iter", torch.zeros(1))}
    tensors.pop("bounds_check_warning", None)
    filled = {name: tensor.flatten() for name, tensor in tensors.items() if tensor.numel()}
    return {name: tensor.view(torch.uint8).numpy().tobytes() for name, tensor in filled.items()}


def assert_near(actual, expected, terms, dtype=torch.float32):
    """Within `terms` FP32 roundings of numbers of the expected size, and one to `dtype`."""
    size = max(float(expected.detach().abs().max()), 1) if expected.numel() else 1
    rtol = 0 if dtype == torch.float32 else torch.finfo(dtype).eps / 2
    torch.testing.assert_close(
        actual.double(), expected.double(), rtol=rtol, atol=terms * EPS * size
    )
