"""The native map from raw ids to rows. Each change to it is one call, which nothing can split."""

from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor

from fbgemm_gpu import kernels
from fbgemm_gpu._script_classes import direct_call
from fbgemm_gpu.ops._atomic import makes_lasting_tensors
from fbgemm_gpu.ops.rowmap._index import FREE, FREE_SLOT, LAST_SLOT, REMOVALS, ROWS

ops = torch.ops.fbgemm
_find, direct_map_lookup = (
    direct_call(op.default) for op in (ops._rowmap_find, ops._rowmap_lookup)
)
# Larger temporary arrays would stay in the heap, and count against the process's memory.
_CHUNK_BYTES = 1 << 20
NO_IDS = torch.zeros(0, dtype=torch.int64, device="cpu")
_NO_RECORDS = torch.zeros(0, 0, dtype=torch.uint8, device="cpu")


def chunks(count: int, record_bytes: int) -> Iterator[slice]:
    step = max(_CHUNK_BYTES // record_bytes, 1)
    return (slice(first, min(first + step, count)) for first in range(0, count, step))


@makes_lasting_tensors
def empty_map(plane_bytes: list[int]) -> list[Tensor]:
    """The tensors that the operators `_rowmap_*` take."""
    counts = NO_IDS.new_zeros(4)
    index, headers = counts.new_zeros(1, 16, dtype=torch.int32), counts.new_tensor([[0, FREE]])
    return [counts, index, headers, *(_NO_RECORDS.new_zeros(1, size) for size in plane_bytes)]


@makes_lasting_tensors
def moved_map(tensors: list[Tensor], device: torch.device) -> list[Tensor]:
    """The map on a GPU that has kernels for it, and else on the CPU."""
    device = device if kernels.serve(device) else torch.device("cpu")
    if tensors[2].device == device:
        return tensors
    return [tensors[0].clone(), *(tensor.to(device) for tensor in tensors[1:])]


def times_of(usage: Tensor) -> Tensor:
    return usage & 0xFFFFFFFF


def uses_of(usage: Tensor) -> Tensor:
    """A view of the FP32 counts in the high halves."""
    return usage[:, None].view(torch.float32)[:, 1]


class RowMap:
    """A slot has an id, an int64 of usage, and an item in each plane. Slot 0 is no row.

    The tensors grow in place, so a view of one is good only until the next write. All but the
    counts may be on a GPU. Ids may then be on either side, and results are where the ids are.
    """

    def __init__(self, tensors: list[Tensor]) -> None:
        self.tensors, self.planes = tensors, tensors[3:]
        self._counts = tensors[0].numpy().data  # far quicker to read than a tensor

    def __len__(self) -> int:
        return self._counts[ROWS]

    @property
    def device(self) -> torch.device:
        return self.tensors[2].device

    @property
    def removals(self) -> int:
        """Rows keep their slots for as long as this stays the same."""
        return self._counts[REMOVALS]

    @property
    def end(self) -> int:
        """The first slot past those that were ever used."""
        return self._counts[LAST_SLOT] + 1

    @property
    def usage(self) -> Tensor:
        """A view, by slot."""
        return self.tensors[2][:, 1]

    def listed(self, slots: slice = slice(None)) -> tuple[Tensor, Tensor]:
        """Copies, on the CPU, of the ids and the usage of the rows in those slots."""
        all = self.tensors[2]
        headers = all.numpy()[: self.end][slots] if all.is_cpu else self._fetched(slots)
        is_taken = headers[:, 1] != FREE
        return torch.from_numpy(headers[:, 0][is_taken]), torch.from_numpy(headers[:, 1][is_taken])

    def _fetched(self, slots: slice) -> np.ndarray:
        return self.tensors[2][: self.end][slots].cpu().numpy()

    def holes(self) -> Tensor:
        """The free slots, in the order in which they will be taken."""
        links, slots = self.tensors[2][:, 0].cpu().numpy().data, [self._counts[FREE_SLOT]]
        while slots[-1]:
            slots.append(links[slots[-1]])
        return NO_IDS.new_tensor(slots[:-1])

    def find(self, ids: Tensor, time: int = -1, counts: bool = False) -> tuple[Tensor, Tensor]:
        """Each id's slot, and the positions of those that have none. It may stamp their usage."""
        return _find(self.tensors, ids, time, counts)

    def read(self, ids: Tensor, record_bytes: int) -> tuple[Tensor, Tensor]:
        """Each id's usage, or FREE, and the start of its record."""
        return ops._rowmap_read.default(self.tensors, ids, record_bytes)

    def write(
        self,
        ids: Tensor,
        usage: Tensor | int = 0,
        records: Tensor | None = None,
        removed: Tensor = NO_IDS,
        clears: bool = False,
        spare_slots: int = 0,
    ) -> None:
        """Zeros complete a short record."""
        usage = usage if isinstance(usage, Tensor) else NO_IDS.new_tensor([usage])
        records = _NO_RECORDS.new_empty(len(ids), 0) if records is None else records
        ops._rowmap_write.default(self.tensors, ids, usage, records, removed, clears, spare_slots)

    def remove(self, ids: Tensor) -> None:
        self.write(NO_IDS, removed=ids)
