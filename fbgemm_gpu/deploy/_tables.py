"""Nodes for this library's table modules."""

import inspect
from typing import Any

import torch
from torch import Tensor, nn

from fbgemm_gpu._core.errors import ensure
from fbgemm_gpu._core.module import TableModule
from fbgemm_gpu._core.tables import row_extra
from fbgemm_gpu.deploy._node import Node
from fbgemm_gpu.ops.sparse_nodes import TABLES, Call
from fbgemm_gpu.ops.tbe._layout import DTYPES, RowFormat
from fbgemm_gpu.ops.tbe._plan import UNPOOLED
from fbgemm_gpu.ops.tbe.blocks import check_ranks, flat_sizes, nested_sizes, packed_size


class TablesNode(Node):
    def __init__(self, module: Any, path: str) -> None:
        super().__init__(module, path, module._feature_dims)
        output = module.output_dtype
        ensure(output != RowFormat.INT4, f"{path}: no graph can hold an output_dtype of INT4")
        self._pooling, self._dtype = int(module.pooling_mode), DTYPES.get(output, torch.uint8)
        if self._pooling != UNPOOLED:
            self._width = sum(dim + row_extra(self._dtype) for dim in self._dims)
        else:
            self._width = module._width if output == RowFormat.INT8 else self._dims[0]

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
        elif self._pooling == UNPOOLED:
            shape = [indices.shape[0], self._width]
        else:
            shape = [(offsets.shape[0] - 1) // features, self._width]
        inputs = [indices, offsets, per_sample_weights, feature_requires_grad]
        flat = flat_sizes(sizes, features)
        return self._operator(self._path, TABLES, inputs, shape, self._dtype, flat, [], [], [])[0]


def node_for(module: nn.Module, path: str) -> Node | None:
    return TablesNode(module, path) if isinstance(module, TableModule) else None


def run(module: nn.Module, dims: list[int], call: Call) -> list[Tensor]:
    indices, offsets, factors, wanted = call.inputs
    options: dict[str, Any] = {} if factors is None else {"per_sample_weights": factors}
    if (
        wanted is not None
        and "feature_requires_grad" in inspect.signature(module.forward).parameters
    ):
        options["feature_requires_grad"] = wanted
    if call.batch_sizes is not None:
        options["batch_size_per_feature_per_rank"] = nested_sizes(list(call.batch_sizes), len(dims))
    output = module(indices, offsets, **options)
    if (output.dtype == torch.uint8) != (call.dtype == torch.uint8):
        ensure(False, f"{call.module} gives {output.dtype}, but the program needs {call.dtype}")
    return [output.to(call.dtype)]
