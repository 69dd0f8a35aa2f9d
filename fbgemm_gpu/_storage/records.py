"""The record of a row: its weights, then each optimizer state, all at the largest width."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from fbgemm_gpu._storage.stores import Ids, Records
from fbgemm_gpu.ops._rowwise_codec import reinterpret

# The last field of a record that has one: a time in 32 bits, and an FP32 count or score.
USAGE = "usage"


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


class RecordLayout:
    """`kinds` has each field's type, and whether it has one value for a row."""

    def __init__(self, dim: int, kinds: dict[str, tuple[torch.dtype, bool]]) -> None:
        self.dim, self.size = dim, 0
        self.fields: dict[str, Field] = {}
        for name, kind in kinds.items():
            self.fields[name] = Field(self.size, *kind)
            self.size += self.fields[name].size(dim)


@dataclass(frozen=True)
class FirstValues:
    """Makes the records of rows that were never written: random weights, and zeros."""

    seed: int
    lower: float
    upper: float
    dtype: torch.dtype
    dim: int
    size: int

    def weights(self, ids: Tensor) -> Tensor:
        """The bytes that start their records, up to the zeros."""
        if self.lower == self.upper == 0:
            return ids.new_empty(len(ids), 0, dtype=torch.uint8)
        draws = torch.ops.fbgemm._draw_rows(
            ids if ids.dim() == 1 else ids[:, 1], self.seed, self.dim
        )
        values = draws.mul_(self.upper - self.lower).add_(self.lower).to(self.dtype)
        return reinterpret(values, torch.uint8)

    def __call__(self, ids: Ids) -> Records:
        weights = self.weights(torch.from_numpy(ids)).numpy()
        return np.pad(weights, ((0, 0), (0, self.size - weights.shape[1])))
