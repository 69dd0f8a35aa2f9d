"""Nodes for this library's table modules."""

from typing import Any

import torch
from torch import Tensor, nn

from fbgemm_gpu._compat.inference.module import IntNBitTableBatchedEmbeddingBagsCodegen
from fbgemm_gpu._compat.options.embedding import INT8_EMB_ROW_DIM_OFFSET, PoolingMode
from fbgemm_gpu._compat.options.formats import SparseType
from fbgemm_gpu._core.errors import ensure
from fbgemm_gpu._core.module import StoredTables
from fbgemm_gpu.deploy._node import Node
from fbgemm_gpu.ops.sparse_nodes import TABLES, Call
from fbgemm_gpu.ops.tbe.blocks import check_ranks, flat_sizes, nested_sizes, packed_size


class TablesNode(Node):
    def __init__(self, module: Any, path: str) -> None:
        super().__init__(module, path, module._feature_dims)
        output = SparseType.from_int(module.output_dtype)
        ensure(output != SparseType.INT4, f"{path}: no graph can hold an output_dtype of INT4")
        self._pooling, self._dtype = int(module.pooling_mode), output.as_dtype()
        self._width = module._width
        if output == SparseType.INT8 and self._pooling != PoolingMode.NONE:
            self._width += INT8_EMB_ROW_DIM_OFFSET * len(self._dims)

    def forward(
        self,
        indices: Tensor,
        offsets: Tensor,
        per_sample_weights: Tensor | None = None,
        feature_requires_grad: Tensor | None = None,
        batch_size_per_feature_per_rank: list[list[int]] | None = None,
        total_unique_indices: int | None = None,
        **others: Any,
    ) -> Tensor:
        for name, value in others.items():
            ensure(value is None, f"{self._path}: a single graph node takes no {name}")
        sizes, features = batch_size_per_feature_per_rank, len(self._dims)
        if sizes is not None:
            check_ranks(sizes, features, self._pooling)
            shape = [packed_size(sizes, self._dims)]
        elif self._pooling == PoolingMode.NONE:
            shape = [indices.shape[0], self._width]
        else:
            shape = [(offsets.shape[0] - 1) // features, self._width]
        inputs = [indices, offsets, per_sample_weights, feature_requires_grad]
        flat = flat_sizes(sizes, features)
        return self._operator(self._path, TABLES, inputs, shape, self._dtype, flat, [], [], [])[0]


def node_for(module: nn.Module, path: str) -> Node | None:
    return TablesNode(module, path) if isinstance(module, StoredTables) else None


def run(module: nn.Module, dims: list[int], call: Call) -> list[Tensor]:
    indices, offsets, factors, wanted = call.inputs
    options: dict[str, Any] = {} if factors is None else {"per_sample_weights": factors}
    if wanted is not None and not isinstance(module, IntNBitTableBatchedEmbeddingBagsCodegen):
        options["feature_requires_grad"] = wanted
    if call.batch_sizes is not None:
        options["batch_size_per_feature_per_rank"] = nested_sizes(list(call.batch_sizes), len(dims))
    output = module(indices, offsets, **options)
    if (output.dtype == torch.uint8) != (call.dtype == torch.uint8):
        ensure(False, f"{call.module} gives {output.dtype}, but the program needs {call.dtype}")
    return [output.to(call.dtype)]
