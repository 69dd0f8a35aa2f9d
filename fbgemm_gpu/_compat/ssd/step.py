"""One batch's lookup and update, by the usual kernels, on the lines of the cache."""

from typing import Any

import torch
from torch import Tensor

from fbgemm_gpu._compat.trainable import Batch, ops
from fbgemm_gpu._core.tables import Tables
from fbgemm_gpu._storage.by_dim import ByDim
from fbgemm_gpu._storage.cached_rows import Rows
from fbgemm_gpu._storage.cached_store import Placement
from fbgemm_gpu.ops.tbe._bounds import UNCHECKED
from fbgemm_gpu.ops.tbe._optimizers import STATE_NAMES, Rule


class Lines(Rows):
    """The cache's lines as one table, which each feature reads at its own dimension."""

    def __init__(self, module: Any) -> None:
        cache, records = module._cache, module._records
        self.capacity = cache.capacity
        self.states = {
            key: cache.arrays[plane].view(records.fields[key[0]].dtype).view(-1)
            for key, plane in records.plane_of.items()
        }
        dims = module._tables.dims
        tables = Tables([0] * len(dims), dims, module.feature_table_map)
        super().__init__(module, tables, self.states["weights", module.max_D])
        stride, format = cache.arrays[0].shape[1], int(self._layout[0, 5])
        self.by_dim = ByDim(tables, self.capacity, stride, format, self.pooling_mode.do_pooling())
        self._layout = self.by_dim.lookup_layout


class CachedStep:
    """Stands in for the module in `Lookup`, whose batch has ids in the place of indices."""

    def __init__(self, module: Any, placement: Placement) -> None:
        self._module, self._placement = module, placement

    def _placed(self, batch: Batch) -> Batch:
        module = self._module
        self._placement = module._cache.ready(self._placement, module._oldest_needed())
        return batch._replace(indices=self._placement.lines)

    def _look_up(self, batch: Batch, decay: None, output: Tensor | None, size: int) -> Tensor:
        batch = self._placed(batch)
        return self._module._lines()._look_up(batch, None, output, size)

    def _prepare_gradient(self, gradient: Tensor) -> Tensor:
        args = self._module.optimizer_args
        if args.gradient_clipping:
            return gradient.float().clamp(-args.max_gradient, args.max_gradient)
        return gradient

    def _sample_weight_gradient(self, batch: Batch, gradient: Tensor, wanted: Any) -> Tensor:
        batch = self._placed(batch)
        lines, modes = self._module._lines(), (int(self._module.pooling_mode), UNCHECKED)
        if wanted is not None:
            gradient = lines._only_features(gradient, batch.blocks, wanted)
        result = batch.indices.new_zeros(len(batch.indices), dtype=torch.float32)
        positions = torch.arange(len(result), device=result.device)
        for _, layout, part, own in lines.by_dim(
            batch._replace(per_sample_weights=positions), gradient
        ):
            result[part.per_sample_weights] = ops._tbe_sample_weight_gradient(
                lines.weights, layout, part.indices, part.offsets, *modes, part.blocks, own
            )
        return result

    def _take_gradient(self, batch: Batch, gradient: Tensor, step: Tensor | None) -> None:
        module, batch = self._module, self._placed(batch)
        lines, is_counted = module._lines(), module._optimizer.rule == Rule.COUNTER
        max_counter = torch.ones(1, device="cpu") if is_counted else None
        module._cache.is_modified = True
        for dim, layout, part, own in lines.by_dim(batch, gradient):
            ops._tbe_update.default(
                *(lines.weights, layout, *part[:3], int(module.pooling_mode), UNCHECKED),
                *(part.blocks, own, module._settings, module.learning_rate_tensor),
                *(module._rounding, step, max_counter),
                *(lines.states.get((name, dim)) for name in STATE_NAMES),
            )
        if module._usage:
            module._usage.touch(self._placement, is_counted=False)
        module._training.clear()
        for hook in module._hooks:
            hook(gradient)
