"""The native map from raw ids to rows. Each change to it is one call, which nothing can split."""

from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor

from fbgemm_gpu import kernels
from fbgemm_gpu._core.errors import ensure
from fbgemm_gpu._script_classes import direct_call
from fbgemm_gpu._storage.stores import Ids, paired
from fbgemm_gpu.ops._atomic import makes_lasting_tensors
from fbgemm_gpu.ops.rowmap._index import FREE, FREE_SLOT, LAST_SLOT, NEVER, REMOVALS, ROWS, parts_of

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
def empty_map(plane_bytes: list[int], tables: int = 0) -> list[Tensor]:
    """The tensors that the operators `_rowmap_*` take. With `tables`, its ids are pairs."""
    ensure(tables < 2**15, f"there are {tables} tables, but at most {2**15 - 1} can share a map")
    counts = NO_IDS.new_zeros(4)
    index, headers = counts.new_zeros(1, 16, dtype=torch.int32), counts.new_tensor([[0, FREE]])
    planes = [_NO_RECORDS.new_zeros(1, size) for size in plane_bytes]
    owners = counts.new_zeros(1, 1, dtype=torch.int8 if tables < 2**7 else torch.int16)
    return [counts, index, headers, *planes, *[owners] * bool(tables)]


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
        self.tensors, (self.planes, self._tables) = tensors, parts_of(tensors)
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
        headers = self._fetched(self.tensors[2], slots)
        is_taken = headers[:, 1] != FREE
        ids = headers[:, 0][is_taken]
        if self._tables is not None:
            ids = paired(self._fetched(self._tables, slots)[:, 0][is_taken], ids)
        return torch.from_numpy(ids), torch.from_numpy(headers[:, 1][is_taken])

    def ids_of(self, table: int) -> Ids:
        """Those of one table of a shared map, without that table."""
        assert self._tables is not None
        slots = np.flatnonzero(self._fetched(self._tables, slice(None)) == table)
        headers = self._fetched(self.tensors[2], slice(None)).take(slots, 0)
        return headers[:, 0][headers[:, 1] != FREE]

    def _fetched(self, array: Tensor, slots: slice) -> np.ndarray:
        if array.is_cpu:
            return array.numpy()[: self.end][slots]
        return array[: self.end][slots].cpu().numpy()

    def holes(self) -> Tensor:
        """The free slots, in the order in which they will be taken."""
        links, slots = self.tensors[2][:, 0].cpu().numpy().data, [self._counts[FREE_SLOT]]
        while slots[-1]:
            slots.append(links[slots[-1]])
        return NO_IDS.new_tensor(slots[:-1])

    def find(self, ids: Tensor, time: int = -1, counts: int = NEVER) -> tuple[Tensor, Tensor]:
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
