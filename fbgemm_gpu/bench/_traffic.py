"""The least that a workload's step must do: the memory that it touches, and its arithmetic."""

from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor

BLOCK = 1024  # bytes: a whole tensor is touched in regions of this size


@dataclass(frozen=True)
class Sweep:
    """One pass over memory. Steps take the lists of regions in turn, as they take the batches."""

    kind: Literal["read", "rewrite", "write"]
    regions: list[Tensor]  # each [N, 2]: addresses and sizes
    owner: object = None  # keeps the memory alive


@dataclass(frozen=True)
class Traffic:
    sweeps: list[Sweep]
    multiply_adds: int = 0
    of_integers: bool = False


def rows_of(table: Tensor, rows: Tensor, row_bytes: int | None = None) -> Tensor:
    stride = table.stride(0) * table.itemsize
    addresses = table.data_ptr() + rows.long() * stride
    return torch.stack([addresses, torch.full_like(addresses, row_bytes or stride)], 1)


def through(kind: Literal["read", "write"], size: int) -> Sweep:
    """A pass over a buffer of `size` bytes."""
    buffer = torch.ones(-(-size // BLOCK), BLOCK, dtype=torch.uint8)
    return Sweep(kind, [rows_of(buffer, torch.arange(len(buffer)))], buffer)
