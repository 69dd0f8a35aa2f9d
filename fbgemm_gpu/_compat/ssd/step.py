"""The row source of stored tables: the lines of their cache, which are one pool."""

from collections.abc import Callable
from typing import Any

import torch

from fbgemm_gpu._core.rows import Batch, Result, Rows
from fbgemm_gpu._core.tables import FORMATS
from fbgemm_gpu._storage.cached_store import Placement
from fbgemm_gpu.ops.tbe._bounds import UNCHECKED
from fbgemm_gpu.ops.tbe._layout import Feature, as_layout


class Lines:
    def __init__(self, module: Any) -> None:
        self._module = module

    def _rows(self) -> Rows:
        cache, tables = self._module._cache, self._module._tables
        fields = zip(self._module._records.fields.items(), cache.arrays, strict=True)
        flats = {name: array.view(field.dtype).view(-1) for (name, field), array in fields}
        shape = cache.arrays[0].shape[1], FORMATS[flats["weights"].dtype]
        features = [Feature(t, 0, cache.capacity, dim, *shape) for t, dim in enumerate(tables.dims)]
        return Rows(flats["weights"], as_layout(tables.by_feature(features)), flats)

    def _placed(self, batch: Batch) -> tuple[Placement, Batch]:
        module = self._module
        ids, offsets = module._ids_of(batch.indices, batch.offsets, batch.blocks, batch.warning)
        if batch.warning is None:
            placement = module._cache.place(ids, module._oldest_needed())
            placement = module._cache.ready(placement, module._oldest_needed())
        else:
            placement = module._begin_pass(ids)
        return placement, batch._replace(indices=placement.lines, offsets=offsets, bounds=UNCHECKED)

    def read(self, batch: Batch, kernel: Callable[[Rows, Batch], Result]) -> Result:
        located = self._placed(batch)[1]
        return kernel(self._rows(), located)

    def write(self, batch: Batch, kernel: Callable[[Rows, Batch], None]) -> None:
        module, (placement, located) = self._module, self._placed(batch)
        ids = torch.empty(module._cache.capacity, 1, dtype=torch.int64, device="cpu")
        used = placement.lines >= 0
        ids[placement.lines[used].long(), 0] = placement.ids[used]
        module._cache.is_modified = True
        kernel(self._rows()._replace(row_ids=ids), located)
        if module._usage:
            module._usage.touch(placement, is_counted=False)
        module._training.clear()
