"""Nodes for TorchRec's collections. Only a model that holds one makes this import TorchRec."""

from itertools import chain
from typing import Any

import torch
from torch import Tensor, nn
from torchrec import JaggedTensor, KeyedJaggedTensor, KeyedTensor
from torchrec.distributed.types import Awaitable
from torchrec.modules import embedding_modules as plain
from torchrec.modules.fp_embedding_modules import FeatureProcessedEmbeddingBagCollection
from torchrec.quant import embedding_modules as quantized

from fbgemm_gpu._core.errors import ensure
from fbgemm_gpu.deploy._node import Node
from fbgemm_gpu.ops.sparse_nodes import INDEXED_SEQUENCE, POOLED, SEQUENCE, Call

_WITH_REMAPPED_FEATURES = (
    quantized.QuantManagedCollisionEmbeddingBagCollection,
    quantized.QuantManagedCollisionEmbeddingCollection,
)


class CollectionNode(Node):
    def __init__(self, module: nn.Module, path: str, tables: Any, kind: str) -> None:
        configs = tables.embedding_bag_configs() if kind == POOLED else tables.embedding_configs()
        by_table = plain.get_embedding_names_by_table(configs)
        dims = {n: c.embedding_dim for c, own in zip(configs, by_table, strict=True) for n in own}
        # A quantized collection groups its output by format.
        names = list(getattr(tables, "_embedding_names", dims) if kind == POOLED else dims)
        super().__init__(module, path, [dims[name] for name in names])
        self._kind, self._names = kind, names
        self._dtype = tables.output_dtype() if hasattr(tables, "output_dtype") else torch.float32
        ensure(
            self._dtype.is_floating_point,
            f"{path}: a single graph node needs an output_dtype of floats, not {self._dtype}",
        )

    def forward(self, features: KeyedJaggedTensor) -> KeyedTensor | dict[str, JaggedTensor]:
        inverse_keys, inverse = features.inverse_indices_or_none() or ([], None)
        sizes = features._stride_per_key_per_rank
        inputs = [features.values(), features.weights_or_none(), features.lengths_or_none()]
        inputs += [features.offsets_or_none(), sizes, inverse]
        if self._kind == POOLED:
            shape = [features.stride(), sum(self._dims)]
        else:
            shape = [features.stride()] if sizes is None else []
        names: tuple[list[str], ...] = features.keys(), inverse_keys, self._names
        outputs = self._operator(self._path, self._kind, inputs, shape, self._dtype, None, *names)
        if self._kind == POOLED:
            return KeyedTensor(self._names, self._dims, outputs[0])
        each = len(outputs) // len(self._names)
        return {
            name: JaggedTensor(
                outputs[i * each],
                lengths=outputs[i * each + 1],
                weights=outputs[i * each + 2] if self._kind == INDEXED_SEQUENCE else None,
            )
            for i, name in enumerate(self._names)
        }


def node_for(module: nn.Module, path: str) -> Node | None:
    ensure(
        not isinstance(module, _WITH_REMAPPED_FEATURES),
        f"{path}: {type(module).__name__} cannot be a single graph node",
    )
    if isinstance(module, FeatureProcessedEmbeddingBagCollection):
        return CollectionNode(module, path, module._embedding_bag_collection, POOLED)
    if isinstance(module, plain.EmbeddingBagCollectionInterface):
        return CollectionNode(module, path, module, POOLED)
    if isinstance(module, plain.EmbeddingCollectionInterface):
        kind = INDEXED_SEQUENCE if module.need_indices() else SEQUENCE
        return CollectionNode(module, path, module, kind)
    return None


def run(module: nn.Module, dims: list[int], call: Call) -> list[Tensor]:
    values, weights, lengths, offsets, sizes, inverse = call.inputs
    features = KeyedJaggedTensor(
        *(list(call.keys), values, weights, lengths, offsets),
        stride_per_key_per_rank=sizes,
        inverse_indices=None if inverse is None else (list(call.inverse_keys), inverse),
    )
    found = module(features)
    found = found.wait() if isinstance(found, Awaitable) else found
    names, own = list(call.names), list(found.keys())
    if missing := [name for name in names if name not in own]:
        ensure(False, f"{call.module} gives the features {own}, without {missing}")
    if call.kind == POOLED:
        widths = dict(zip(own, found.length_per_key(), strict=True))
        _check_dims(call, [widths[name] for name in names], dims)
        pooled = found.values() if own == names else torch.cat([found[n] for n in names], 1)
        return [pooled.to(call.dtype)]
    sequences = [found[name] for name in names]
    _check_dims(call, [sequence.values().shape[1] for sequence in sequences], dims)
    counts = features.lengths().dtype
    parts = [[s.values().to(call.dtype), s.lengths().flatten().to(counts)] for s in sequences]
    if call.kind == INDEXED_SEQUENCE:
        for part, sequence in zip(parts, sequences, strict=True):
            part.append(sequence.weights().to(features.values().dtype))
    return list(chain(*parts))


def _check_dims(call: Call, found: list[int], dims: list[int]) -> None:
    if found != dims:
        ensure(False, f"{call.module} gives dimensions {found}, but the program needs {dims}")
