"""The shapes of a module's tables, and the memory that holds them."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor

from fbgemm_gpu import _native
from fbgemm_gpu._core.errors import ensure, whole_number
from fbgemm_gpu.ops.tbe._layout import FORMATS, Feature, RowFormat, as_layout
from fbgemm_gpu.ops.tbe._plan import UNPOOLED


@dataclass(frozen=True)
class Tables:
    rows: list[int]
    dims: list[int]
    feature_table_map: list[int]

    @classmethod
    def checked(
        cls,
        shapes: Sequence[Sequence[Any]],
        feature_table_map: Sequence[int] | None,
        pooling: int,
        is_allocated: bool = True,
    ) -> "Tables":
        """From each table's rows and dimension."""
        ensure(len(shapes), "embedding_specs must have at least one table")
        rows = [whole_number(s[0], f"the rows of table {t}", 0) for t, s in enumerate(shapes)]
        dims = [whole_number(s[1], f"the dimension of table {t}", 1) for t, s in enumerate(shapes)]
        if not is_allocated and sum(rows) >= 2**63:  # so tall, they take any id whatever their rows
            rows = [min(own, (2**63 - 1) // len(rows)) for own in rows]
        given = range(len(shapes)) if feature_table_map is None else feature_table_map
        tables = cls(
            rows, dims, [whole_number(t, "an entry of feature_table_map", 0) for t in given]
        )
        for table in set(tables.feature_table_map) ^ set(range(len(rows))):
            ensure(
                table < len(rows),
                f"feature_table_map names table {table}, but there are {len(rows)}",
            )
            ensure(False, f"feature_table_map gives table {table} no feature")
        ensure(
            pooling != UNPOOLED or len(set(dims)) == 1,
            f"with pooling_mode NONE all tables need one dimension, not {sorted(set(dims))}",
        )
        ensure(
            tables.total_dim < 2**31,
            f"the features' dimensions add up to {tables.total_dim}, past 2^31",
        )
        values = sum(tables.sizes(is_rowwise=False))
        ensure(values < 2**60 or not is_allocated, f"the tables have {values} values, past 2^60")
        return tables

    def by_feature(self, by_table: Sequence[Any]) -> list[Any]:
        return [by_table[table] for table in self.feature_table_map]

    @property
    def total_dim(self) -> int:
        return sum(self.by_feature(self.dims))

    @property
    def column_offsets(self) -> list[int]:
        return list(accumulate(self.by_feature(self.dims), initial=0))

    @property
    def row_offsets(self) -> list[int]:
        """Each feature's first row among the stacked tables, and then their total."""
        *starts, total = accumulate(self.rows, initial=0)
        return [*self.by_feature(starts), total]

    def sizes(self, is_rowwise: bool, extra: int = 0) -> list[int]:
        """Each table's elements in a flat buffer with one for each row, or for each value."""
        shapes = zip(self.rows, self.dims, strict=True)
        return [rows * (1 if is_rowwise else dim + extra) for rows, dim in shapes]

    def views(self, flat: Tensor, is_rowwise: bool = False) -> list[Tensor]:
        """Each table's part of a flat buffer: [rows], or [rows, dim]."""
        extra = row_extra(flat.dtype)
        parts = flat.detach().view(-1).split(self.sizes(is_rowwise, extra))
        shapes = zip(parts, self.rows, self.dims, strict=True)
        return [part if is_rowwise else part.view(rows, dim + extra) for part, rows, dim in shapes]

    def layout(self, dtype: torch.dtype) -> Tensor:
        """Of the tables end to end, as FBGEMM has them."""
        extra, size = row_extra(dtype), dtype.itemsize
        format = (RowFormat.INT8, 4, 7, extra, 1) if extra else (FORMATS[dtype],)
        starts = accumulate(self.sizes(False, extra), initial=0)
        shapes = enumerate(zip(starts, self.rows, self.dims, strict=False))
        features = [
            Feature(table, start * size, rows, dim, (dim + extra) * size, *format)
            for table, (start, rows, dim) in shapes
        ]
        return as_layout(self.by_feature(features))


def row_extra(dtype: torch.dtype) -> int:
    """Rows of uint8 end in an FP32 scale and bias."""
    return 8 if dtype == torch.uint8 else 0


def state_of(weights: Tensor) -> object:
    """It changes with the values, unless they are written through `.data`."""
    return weights.data_ptr(), 0 if weights.is_inference() else weights._version


def zeros(size: int, dtype: torch.dtype, device: torch.device) -> Tensor:
    """A flat table. Random access to it is much faster from huge pages."""
    tensor = torch.empty(size, dtype=dtype, device=device)
    _native.advise_huge_pages(tensor)
    return tensor.zero_()
