"""Reads the rows of whatever holds a table: a matrix, or any of the embedding modules."""

from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from fbgemm_gpu._core.errors import UsageError, ensure
from fbgemm_gpu._core.module import TableModule
from fbgemm_gpu.ops.tbe._plan import UNPOOLED


class Stored(NamedTuple):
    """Rows where they lie, as the operators take them."""

    rows: Tensor
    layout: Tensor | None = None


class ItemTable:
    def __init__(self, holder: Any, table: int | None) -> None:
        ensure(
            isinstance(holder, Tensor | nn.Module),
            f"the table must be a tensor or an embedding module, not a {type(holder).__name__}",
        )
        # Of a module of several tables, the first feature that reads this one.
        tables = getattr(holder, "feature_table_map", [0])
        count = max(tables) + 1
        ensure(table is not None or count == 1, f"there are {count} tables: say which, as table=")
        ensure((table or 0) in tables, f"table is {table}, outside [0, {count})")
        self._holder, self._feature = holder, list(tables).index(table or 0)

    def stored(self) -> Stored:
        holder = self._holder
        if isinstance(holder, nn.Embedding | nn.EmbeddingBag):
            return Stored(holder.weight)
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
                f"this {type(holder).__name__} does not hold the row of each id at that place in "
                "memory: it is pruned, keyed by raw ids, on disk, or not yet allocated"
            )
        weights, feature = holder._own_weights().detach(), self._feature
        return Stored(weights.view(torch.uint8), holder._layout[feature : feature + 1])

    def is_read_in_place(self) -> bool:
        """False where a module's own lookup must run: to find its rows, or to train them."""
        holder = self._holder
        if isinstance(holder, TableModule):
            return holder._own_weights().dtype == torch.uint8 and holder._has_a_row_for_each_id()
        return isinstance(holder, Tensor)

    def rows_at(self, ids: Tensor, dim: int) -> Tensor:
        """ids: [U]. Returns [U, dim], whose gradient goes to the table as that of a lookup does."""
        holder, count = self._holder, ids.shape[0]
        if self.is_read_in_place():
            rows, layout = self.stored()
            if rows.dtype != torch.uint8:
                return nn.functional.embedding(ids, rows)
            ones = rows.new_ones((count, 1), dtype=torch.float32)
            return torch.ops.fbgemm._gather_dot_to_queries(ones, rows, layout, ids[:, None], dim)
        if not hasattr(holder, "feature_table_map"):
            return holder(ids[:, None]).flatten(1)  # which is one id to a bag, if there are bags
        dims, feature = holder._feature_dims, self._feature
        bags = torch.arange(len(dims) * count + 1, device=ids.device, dtype=ids.dtype)
        vectors = holder(ids, (bags - feature * count).clamp(0, count))
        if int(holder.pooling_mode) == UNPOOLED:
            return vectors
        return vectors.narrow(1, sum(dims[:feature]), dims[feature])
