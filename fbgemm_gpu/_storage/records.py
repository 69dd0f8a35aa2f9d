"""The record of a trained row: its weights, then each optimizer state, all at the largest width."""

from dataclasses import dataclass
from functools import partial
from itertools import accumulate
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from fbgemm_gpu._core.tables import Tables
from fbgemm_gpu._storage.cached_store import Plane
from fbgemm_gpu._storage.stores import Ids, Mask, Records
from fbgemm_gpu.ops._rowwise_codec import reinterpret


def as_bytes(rows: Tensor) -> Records:
    return reinterpret(rows.detach().cpu(), torch.uint8).numpy()


class Field(NamedTuple):
    start: int
    dtype: torch.dtype
    is_rowwise: bool

    def size(self, dim: int) -> int:
        return self.dtype.itemsize * (1 if self.is_rowwise else dim)

    def of(self, records: Records, dim: int) -> Tensor:
        """[rows, dim], or [rows]."""
        part = torch.from_numpy(records[:, self.start : self.start + self.size(dim)].copy())
        values = reinterpret(part, self.dtype)
        return values[:, 0] if self.is_rowwise else values


@dataclass(frozen=True)
class FirstValues:
    """Makes the records of rows that were never written: random weights, and zeros."""

    seed: int
    lower: float
    upper: float
    dtype: torch.dtype
    dim: int
    size: int

    def __call__(self, ids: Ids) -> Records:
        draws = torch.ops.fbgemm._draw_rows(torch.from_numpy(ids), self.seed, self.dim)
        weights = as_bytes(draws.mul_(self.upper - self.lower).add_(self.lower).to(self.dtype))
        return np.pad(weights, ((0, 0), (0, self.size - weights.shape[1])))


class RecordLayout:
    """`kinds` has each field's type, and whether it has one value for a row."""

    def __init__(self, tables: Tables, kinds: dict[str, tuple[torch.dtype, bool]]) -> None:
        self.first_ids = list(accumulate(tables.rows, initial=0))
        self.fields: dict[str, Field] = {}
        self.size, widest, dims = 0, max(tables.dims), sorted(set(tables.dims))
        self.planes: list[Plane] = []
        self.plane_of: dict[tuple[str, int], int] = {}
        for name, kind in kinds.items():
            field = self.fields[name] = Field(self.size, *kind)
            self.size += field.size(widest)
            # The update takes weights at any stride, but a state only at its table's dimension.
            is_shared = name == "weights" or field.is_rowwise or len(dims) == 1
            for dim in dims:
                if not is_shared:
                    only = partial(_has_dim, np.array(self.first_ids), np.array(tables.dims), dim)
                    self.planes.append(Plane(field.start, field.size(dim), only))
                elif dim == dims[0]:
                    self.planes.append(Plane(field.start, field.size(widest)))
                self.plane_of[name, dim] = len(self.planes) - 1


def tables_of(first_ids: Ids | list[int], ids: Ids) -> Ids:
    return np.searchsorted(first_ids, ids, side="right") - 1


def _has_dim(first_ids: Ids, dims: Ids, dim: int, ids: Ids) -> Mask:
    return dims[tables_of(first_ids, ids)] == dim
