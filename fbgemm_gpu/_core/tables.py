"""The shapes of a module's tables, and the memory that holds them."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor

from fbgemm_gpu import _native
from fbgemm_gpu._compat.options.embedding import (
    ComputeDevice,
    EmbeddingLocation,
    PoolingMode,
    SplitState,
)
from fbgemm_gpu._compat.options.formats import SparseType
from fbgemm_gpu._core.errors import ensure, member_of, whole_number

FLOAT_OUTPUTS = (SparseType.FP32, SparseType.FP16, SparseType.BF16)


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
        pooling: PoolingMode,
        is_allocated: bool = True,
    ) -> "Tables":
        """From each table's rows and dimension."""
        ensure(len(shapes), "embedding_specs must have at least one table")
        rows = [whole_number(s[0], f"the rows of table {t}", 0) for t, s in enumerate(shapes)]
        dims = [whole_number(s[1], f"the dimension of table {t}", 1) for t, s in enumerate(shapes)]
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
            pooling != PoolingMode.NONE or len(set(dims)) == 1,
            f"with pooling_mode NONE all tables need one dimension, not {sorted(set(dims))}",
        )
        ensure(
            tables.total_dim < 2**31,
            f"the features' dimensions add up to {tables.total_dim}, past 2^31",
        )
        values = sum(tables.sizes(is_rowwise=False))
        ensure(values < 2**60 or not is_allocated, f"the tables have {values} values, past 2^60")
        ensure(sum(rows) < 2**63, f"the tables have {sum(rows)} rows, past 2^63")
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


def check_fields(embedding_specs: Sequence[Any], *fields: str) -> None:
    for table, spec in enumerate(embedding_specs):
        ensure(
            isinstance(spec, Sequence) and len(spec) == len(fields),
            f"embedding_specs[{table}] must be ({', '.join(fields)}), not {spec!r}",
        )


def device_of(device: str | int | torch.device | None, on_cpu: bool) -> torch.device:
    if device is not None:
        return torch.device(device)
    if on_cpu:
        return torch.device("cpu")
    ensure(
        torch.cuda.is_available(), "the tables ask for a GPU, but there is none: use HOST and CPU"
    )
    return torch.device("cuda", torch.cuda.current_device())


def common_location(locations: Sequence[Any], on_cpu: bool) -> EmbeddingLocation:
    """The one location of a module's tables."""
    members = [member_of(EmbeddingLocation, where, "a table's location") for where in locations]
    managed = EmbeddingLocation.MANAGED, EmbeddingLocation.MANAGED_CACHING
    is_managed = bool(set(members) & set(managed))
    if on_cpu and is_managed:
        # On the CPU unified memory is ordinary memory, as is the device's own.
        return EmbeddingLocation.MANAGED
    for table, location in enumerate(members):
        ensure(
            (location == EmbeddingLocation.HOST) == on_cpu,
            f"table {table} is in EmbeddingLocation.{location.name}, but tables are in HOST "
            "exactly when they are computed on the CPU",
        )
        if location == EmbeddingLocation.MTIA:
            raise NotImplementedError(
                f"EmbeddingLocation.MTIA, asked for by table {table}, is not available"
            )
    return EmbeddingLocation.MANAGED if is_managed else members[0]


def zeros(size: int, dtype: torch.dtype, device: torch.device) -> Tensor:
    """A flat table. Random access to it is much faster from huge pages."""
    tensor = torch.empty(size, dtype=dtype, device=device)
    _native.advise_huge_pages(tensor)
    return tensor.zero_()


def construct_split_state(
    embedding_specs: list[tuple[int, int, EmbeddingLocation, ComputeDevice]],
    rowwise: bool,
    cacheable: bool,
    precision: SparseType = SparseType.FP32,
    int8_emb_row_dim_offset: int = 8,
    placement: EmbeddingLocation | None = None,
) -> SplitState:
    """Lays one state of each table out in the device, host and unified-memory buffers."""
    ends = {"dev": 0, "host": 0, "uvm": 0}
    placements, offsets = [], []
    for rows, dim, own, _ in embedding_specs:
        location = own if placement is None else placement
        if rowwise and location != EmbeddingLocation.HOST:
            location = EmbeddingLocation.DEVICE
        elif location == EmbeddingLocation.MANAGED_CACHING and not cacheable:
            location = EmbeddingLocation.MANAGED
        buffer = buffer_name(location)
        placements.append(location)
        offsets.append(ends[buffer])
        width = dim + int8_emb_row_dim_offset * (precision == SparseType.INT8)
        ends[buffer] += rows if rowwise else rows * width
    return SplitState(ends["dev"], ends["host"], ends["uvm"], placements, offsets)


def buffer_name(location: int) -> str:
    """The ending of the flat buffer that holds the tables of a location."""
    if location in (EmbeddingLocation.HOST, EmbeddingLocation.MTIA):
        return "host"
    return "dev" if location == EmbeddingLocation.DEVICE else "uvm"
