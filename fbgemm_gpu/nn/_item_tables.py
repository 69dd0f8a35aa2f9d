"""Reads the rows of whatever holds a table: a matrix, or any of the embedding modules."""

from contextlib import nullcontext
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from fbgemm_gpu._core.errors import UsageError, ensure
from fbgemm_gpu._core.module import TableModule
from fbgemm_gpu.nn._collection import EmbeddingBagCollection
from fbgemm_gpu.nn._dynamic import _DynamicTable
from fbgemm_gpu.nn._dynamic_serving import _ServedTable
from fbgemm_gpu.nn._embedding import Embedding
from fbgemm_gpu.ops.tbe._plan import UNPOOLED

ops = torch.ops.fbgemm


class Stored(NamedTuple):
    """Rows where they lie, as the operators take them."""

    rows: Tensor
    layout: Tensor | None = None


class ItemTable:
    def __init__(self, holder: Any, table: int | str | None) -> None:
        ensure(
            isinstance(holder, Tensor | nn.Module),
            f"the table must be a tensor or an embedding module, not a {type(holder).__name__}",
        )
        self._part: range | None = None  # its rows, in a module that stacks several tables
        if isinstance(holder, EmbeddingBagCollection):
            names = sorted(set(holder.features.values()))
            table = names[0] if table is None and len(names) == 1 else table
            ensure(table in names, f"table is {table!r}, but must be one of {names}")
            holder, self._part = holder._stack_of(str(table))
            table = None
        # Of a module of several tables, the first feature that reads this one.
        tables = getattr(holder, "feature_table_map", [0])
        count = max(tables) + 1
        ensure(table is not None or count == 1, f"there are {count} tables: say which, as table=")
        ensure((table or 0) in tables, f"table is {table!r}, outside [0, {count})")
        self._holder, self._feature = holder, list(tables).index(table or 0)

    @property
    def scales_by_frequency(self) -> bool:
        return bool(getattr(self._holder, "scale_grad_by_freq", False))

    def search(self, queries: Tensor, k: int, *excluded: Tensor | None) -> tuple[Tensor, Tensor]:
        holder = self._holder
        if not isinstance(holder, _DynamicTable | _ServedTable):
            return ops._top_k.default(queries, *self.stored(), k, *excluded)
        # A training step holds this lock. A delta is one native call, which the search waits for.
        with holder._rows.lock if isinstance(holder, _DynamicTable) else nullcontext():
            map = holder._rows.map.tensors
            given = [None if x is None else x.to(map[2].device) for x in (queries, *excluded)]
            scores, ids = ops._rowmap_top_k.default(given[0], map, holder._layout, k, *given[1:])
        return scores.to(queries.device), ids.to(queries.device)

    def stored(self) -> Stored:
        holder, part = self._holder, self._part
        if isinstance(holder, nn.Embedding | nn.EmbeddingBag):
            return Stored(holder.weight if part is None else holder.weight[part.start : part.stop])
        if isinstance(holder, Tensor):
            # Such rows start with their scale and bias, and would be misread without a sign of it.
            is_of_module = holder.dtype == torch.uint8 and holder._base is not None
            ensure(
                not (is_of_module and holder._base.dim() == 1),  # type: ignore[union-attr]
                "these bytes look like a view of a table module, whose rows are laid out otherwise:"
                " pass the module. If a quantize operator made them, pass rows.detach()",
            )
            return Stored(holder)
        if not (isinstance(holder, TableModule) and holder._has_a_row_for_each_id()):
            raise UsageError(
                f"this {type(holder).__name__} is no table in memory with a row for each id: it is "
                "of another kind, pruned, on disk or unallocated. Pass its rows as a matrix"
            )
        weights, feature = holder._own_weights().detach(), self._feature
        return Stored(weights.view(torch.uint8), holder._layout[feature : feature + 1])

    def is_read_in_place(self) -> bool:
        """False where a module's own lookup must run: to find its rows, or to train them."""
        holder = self._holder
        if isinstance(holder, TableModule):
            return holder._own_weights().dtype == torch.uint8 and holder._has_a_row_for_each_id()
        if type(holder) in (nn.Embedding, Embedding):
            if holder.max_norm is not None or holder._forward_hooks or holder._forward_pre_hooks:
                return False
            is_dense = (
                not (holder.sparse or holder.scale_grad_by_freq) and holder.padding_idx is None
            )
            return is_dense or not (holder.weight.requires_grad and torch.is_grad_enabled())
        return isinstance(holder, Tensor)

    def rows_at(self, ids: Tensor, dim: int) -> Tensor:
        """ids: [U]. Returns [U, dim], whose gradient goes to the table as that of a lookup does."""
        holder, count = self._holder, ids.shape[0]
        if self.is_read_in_place():
            rows, layout = self.stored()
            if rows.dtype != torch.uint8:
                return nn.functional.embedding(ids, rows)
            ones = rows.new_ones((count, 1), dtype=torch.float32)
            return ops._gather_dot_to_queries(ones, rows, layout, ids[:, None], dim)
        if (part := self._part) is not None:
            outside = ids[(ids < 0) | (ids >= len(part))][:1].tolist()
            ensure(not outside, f"the ids hold {outside}, outside [0, {len(part)})")
            ids = ids + part.start
        if not hasattr(holder, "feature_table_map"):
            return holder(ids[:, None]).flatten(1)  # which is one id to a bag, if there are bags
        dims, feature = holder._feature_dims, self._feature
        bags = torch.arange(len(dims) * count + 1, device=ids.device, dtype=ids.dtype)
        vectors = holder(ids, (bags - feature * count).clamp(0, count))
        if int(holder.pooling_mode) == UNPOOLED:
            return vectors
        return vectors.narrow(1, sum(dims[:feature]), dims[feature])
