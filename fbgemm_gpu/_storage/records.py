"""The record of a trained row: its weights, then each optimizer state, all at the largest width."""

from dataclasses import dataclass
from itertools import accumulate
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from fbgemm_gpu._core.tables import Tables
from fbgemm_gpu._storage.cached_store import Plane
from fbgemm_gpu._storage.stores import Ids, Records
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
        self.size, widest = 0, max(tables.dims)
        self.planes: list[Plane] = []
        for name, kind in kinds.items():
            field = self.fields[name] = Field(self.size, *kind)
            self.planes.append(Plane(field.start, field.size(widest)))
            self.size += field.size(widest)


def tables_of(first_ids: Ids | list[int], ids: Ids) -> Ids:
    return np.searchsorted(first_ids, ids, side="right") - 1
