"""Training with MANAGED_CACHING tables. Weights are cached; optimizer state is not."""

import weakref
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor

from fbgemm_gpu._compat.options.embedding import BoundsCheckMode
from fbgemm_gpu._compat.options.formats import SparseType
from fbgemm_gpu._compat.trainable import Batch, TrainableTables, ops
from fbgemm_gpu._core.tables import Tables
from fbgemm_gpu._storage.by_dim import ByDim
from fbgemm_gpu._storage.row_cache import TableCache
from fbgemm_gpu._storage.stacking import Stacking
from fbgemm_gpu.ops.cache._spans import move_rows
from fbgemm_gpu.ops.cache.directory import add_to_locks
from fbgemm_gpu.ops.tbe._bounds import UNCHECKED
from fbgemm_gpu.ops.tbe._layout import features_of
from fbgemm_gpu.ops.tbe._optimizers import STATE_NAMES


class Rows(TrainableTables):
    """Tables like the module's, but in other memory. Their batches have been checked."""

    def __init__(self, module: Any, tables: Tables, weights: Tensor) -> None:
        types = SparseType.from_dtype(weights.dtype), SparseType.from_int(module.output_dtype)
        super().__init__(tables, module.pooling_mode, *types, BoundsCheckMode.NONE, weights.device)
        self.weights, self.bounds_check_warning = weights, module.bounds_check_warning

    def _own_weights(self) -> Tensor:
        return self.weights


class Staged:
    """A compact copy of a batch's distinct rows, each from the cache or else from its table."""

    def __init__(self, module: Any, batch: Batch, warning: Tensor | None = None) -> None:
        cache, tables, bounds = module._cache, module._tables, module.bounds_check_mode_int
        ids, offsets = cache.all_rows.ids_of(*batch[:2], batch.blocks, bounds, warning)
        self.ids, ranks = ids.unique(return_inverse=True)
        outside = int((self.ids[:1] < 0).sum())  # indices that are in no bag have the id -1
        self.ids, ranks = self.ids[outside:], (ranks - outside).clamp_(min=0)
        own = torch.searchsorted(cache.records[0], self.ids, right=True) - 1
        first_rows, first_ids, first_values, self._dims = cache.records[:, own]
        bounds = torch.searchsorted(self.ids, cache.records[0])
        numbers = torch.arange(len(own), device=ids.device) - bounds[own]
        indices = numbers[ranks] if len(own) else ranks
        self.batch = batch._replace(indices=indices, offsets=offsets)

        rows = self.ids - first_rows
        lines = cache.find(torch.where(first_ids < 0, -1, first_ids + rows)).long()
        self._starts = first_values + rows * self._dims
        self._packed, held = self._dims.cumsum(0) - self._dims, lines >= 0
        self._homes = [
            (home, starts[part], self._packed[part], self._dims[part])
            for home, starts, part in (
                (cache.buffers.weights, self._starts, (~held).nonzero()[:, 0]),
                (cache.lines, lines * cache.width, held.nonzero()[:, 0]),
            )
        ]
        dtype = cache.lines.dtype
        if module._weights_type.itemsize > 1 and dtype != module._weights_type:
            dtype = torch.float32
        heights = bounds.diff(append=bounds.new_tensor([len(own)])).tolist()
        compact = Tables(heights, tables.dims, tables.feature_table_map)
        values = cache.lines.new_empty(sum(compact.sizes(is_rowwise=False)), dtype=dtype)
        for home, starts, packed, dims in self._homes:
            move_rows(values, packed, home, starts, dims)
        self.tables = Rows(module, compact, values)

    def put_back(self, is_stochastic: bool) -> None:
        for home, starts, packed, dims in self._homes:
            move_rows(home, starts, self.tables.weights, packed, dims, is_stochastic)

    def state_of(self, state: Tensor, is_rowwise: bool) -> Tensor:
        if is_rowwise:
            return state[self.ids]
        copy = state.new_empty(len(self.tables.weights))
        move_rows(copy, self._packed, state, self._starts, self._dims)
        return copy

    def put_state(self, state: Tensor, copy: Tensor, is_rowwise: bool) -> None:
        if is_rowwise:
            state[self.ids] = copy
        else:
            move_rows(state, self._starts, copy, self._packed, self._dims)


class TrainingCache(TableCache):
    def __init__(self, module: Any) -> None:
        weights, tables = module._own_weights().detach(), module._tables
        dtype = module._cache_options["dtype"] or weights.dtype
        features = sorted(set(features_of(module._layout)))
        super().__init__(
            module, weights, features, torch.half if dtype.itemsize == 1 else dtype, False
        )
        self.buffers.is_stochastic = module.optimizer_args.stochastic_rounding
        self.all_rows = Stacking(tables.row_offsets[:-1], tables.by_feature(tables.rows), -1, False)
        # For each table: its first stacked row, first id in the cache, first value and dimension.
        rows, values = (
            list(accumulate(tables.sizes(own), initial=0))[:-1] for own in (True, False)
        )
        self.records = self.state.new_tensor([rows, self.first_ids, values, tables.dims])
        self.hits = Rows(module, tables, self.lines)
        stride, format = self.width * self.lines.itemsize, int(self.hits._layout[0, 5])
        self._by_dim = ByDim(
            tables, len(self.lines), stride, format, module.pooling_mode.do_pooling()
        )
        self.hits._layout = self._by_dim.lookup_layout

    def all_hit(
        self, batch: Batch, mode: int, warning: Tensor | None
    ) -> tuple[Tensor, Batch] | None:
        """The batch's ids, and the batch with lines for indices, if every row is in the cache."""
        if not all(self.options["is_cached"]):
            return None
        ids, offsets = self.stacking.ids_of(*batch[:2], batch.blocks, mode, warning)
        lines = self.find(ids)
        return None if (lines < 0).any() else (ids, batch._replace(indices=lines, offsets=offsets))

    def update(
        self, module: Any, batch: Batch, gradient: Tensor, scalars: Any, states: Any
    ) -> None:
        def run(weights: Tensor, layout: Tensor, batch: Batch, gradient: Tensor) -> None:
            ops._tbe_update(
                *(weights, layout, *batch[:3], int(module.pooling_mode), UNCHECKED),
                *(batch.blocks, gradient, *scalars, *map(copies.get, STATE_NAMES)),
            )

        kept = {
            name: (state.detach(), module._optimizer.states[name].is_rowwise)
            for name, state in zip(STATE_NAMES, states, strict=True)
            if state is not None
        }
        is_light = all(is_rowwise for _, is_rowwise in kept.values())
        if is_light and (hit := self.all_hit(batch, module.bounds_check_mode_int, None)):
            # The rows are updated where they lie, and their few states come to them.
            ids, lines = hit[0], hit[1].indices.long()
            copies = {
                name: state.new_empty(len(self.lines)).scatter_(0, lines, state.gather(0, ids))
                for name, (state, _) in kept.items()
            }
            for _, layout, part, own in self._by_dim(hit[1], gradient):
                run(self.lines, layout, part, own)
            for name, (state, _) in kept.items():
                state.scatter_(0, ids, copies[name].gather(0, lines))
            return
        staged = Staged(module, batch)
        copies = {name: staged.state_of(*own) for name, own in kept.items()}
        run(staged.tables.weights, staged.tables._layout, staged.batch, gradient)
        staged.put_back(self.buffers.is_stochastic)
        for name, (state, is_rowwise) in kept.items():
            staged.put_state(state, copies[name], is_rowwise)

    def step(self, module: Any, indices: Tensor, offsets: Tensor, blocks: Tensor | None) -> Any:
        lines = self.take(indices, offsets, blocks, module.bounds_check_mode_int)
        vars(module)["lxu_cache_locations"] = lines
        return CachedPass(module, lines)


class CachedPass:
    """Stands in for the module in `Lookup`. It finds rows afresh, so no order of calls is wrong."""

    def __init__(self, module: Any, locked: Tensor) -> None:
        self._module, cache = module, module._cache
        # A pass that gets no backward must not hold its lines for ever.
        amount = -1 if cache.options["locks"] else 0
        self._unlock = weakref.finalize(self, add_to_locks, cache.locks, locked, amount)
        self._prepare_gradient = module._prepare_gradient

    def _found(self, batch: Batch, warning: Tensor | None) -> tuple[Rows, Batch]:
        module, cache = self._module, self._module._cache
        if hit := cache.all_hit(batch, module.bounds_check_mode_int, warning):
            return cache.hits, hit[1]
        staged = Staged(module, batch, None if all(cache.options["is_cached"]) else warning)
        return staged.tables, staged.batch

    def _look_up(self, batch: Batch, *others: Any) -> Tensor:
        rows, batch = self._found(batch, self._module.bounds_check_warning)
        return rows._look_up(batch, *others)

    def _sample_weight_gradient(self, batch: Batch, *others: Any) -> Tensor:
        staged = Staged(self._module, batch)
        return staged.tables._sample_weight_gradient(staged.batch, *others)

    def _take_gradient(self, *arguments: Any) -> None:
        self._module._take_gradient(*arguments)
        self._unlock()
