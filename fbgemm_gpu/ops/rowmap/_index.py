"""The plain twin of a map's hash index. An id's place depends on those before it, so it loops."""

import torch
from torch import Tensor

from fbgemm_gpu.ops._checks import require, require_dims, require_dtype
from fbgemm_gpu.ops._hashes import _shift_right, _signed

FREE = -(2**63)  # the usage of a slot that holds no row
ROWS, LAST_SLOT, FREE_SLOT, REMOVALS = range(4)  # the counts
WAYS, MOST_ROWS = 12, 9
PASSED = 3  # of a bucket's 16 words, after the tags and before the slots


def grown(array: Tensor, needed: int) -> Tensor:
    """The array, if it has that many items, or else a copy with zeros after it."""
    if len(array) >= needed:
        return array
    larger = array.new_zeros(max(needed, len(array) * 3 // 2), array.shape[1])
    larger[: len(array)] = array
    return larger


class Index:
    def __init__(self, map: list[Tensor]) -> None:
        require(len(map) >= 3, f"a map has 3 or more tensors, not {len(map)}")
        self.counts, self.buckets, self.headers, *self.planes = map
        dtypes = [torch.int64, torch.int32, torch.int64] + [torch.uint8] * len(self.planes)
        for number, (tensor, dtype) in enumerate(zip(map, dtypes, strict=True)):
            require_dims(tensor, "an array of the map", 2 if number else 1)
            require_dtype(tensor, "an array of the map", dtype)
            if not tensor.is_contiguous():
                tensor.data = tensor.contiguous()

    def _hashed(self, ids: Tensor) -> tuple[Tensor, Tensor]:
        """Each id's own bucket, and its tag."""
        bits = ids.long()
        for factor in 0x9E3779B97F4A7C15, 0xD6E8FEB86659FD93:
            bits = (bits ^ _shift_right(bits, 32)) * _signed(factor)
        return _shift_right(bits, 32) * len(self.buckets) >> 32, (bits >> 24 & 255).clamp(min=1)

    def find(self, ids: Tensor) -> Tensor:
        """Each id's slot, or 0."""
        (at, tags), slots = self._hashed(ids), torch.zeros_like(ids, dtype=torch.int64)
        left = torch.arange(len(ids), device=ids.device)
        for _ in range(len(self.buckets)):
            if not len(left):
                break
            buckets = self.buckets[at[left]]
            ways = buckets[:, PASSED + 1 :].long()
            is_tagged = buckets.view(torch.uint8)[:, :WAYS] == tags[left, None]
            slots[left] = (ways * (is_tagged & (self.headers[ways, 0] == ids[left, None]))).amax(1)
            left = left[(slots[left] == 0) & (buckets[:, PASSED] != 0)]
            at[left] = (at[left] + 1) % len(self.buckets)
        return slots

    def _move(self, ids: Tensor, slots: Tensor, enters: bool) -> None:
        """Enters the slots, or takes them out. Each passes buckets until it finds its way."""
        words, tags = self.buckets.numpy(), self.buckets.view(torch.uint8).numpy()
        for at, tag, slot in zip(*(x.tolist() for x in (*self._hashed(ids), slots)), strict=True):
            sought = 0 if enters else slot
            for _ in range(len(words)):
                if sought in (ways := words[at, PASSED + 1 :].tolist()):
                    way = ways.index(sought)
                    tags[at, way], words[at, PASSED + 1 + way] = tag * enters, slot * enters
                    break
                words[at, PASSED] += 1 if enters else -1
                at = (at + 1) % len(words)

    def reserve(self, rows: int, spare_slots: int) -> None:
        last = int(self.counts[LAST_SLOT])
        for array in self.headers, *self.planes:
            array.data = grown(array, max(rows, last) + 1 + spare_slots)
        if (buckets := grown(self.buckets, -(-rows // MOST_ROWS))) is not self.buckets:
            self.buckets.data = buckets.zero_()
            slots = (self.headers[: last + 1, 1] != FREE).nonzero()[:, 0]
            self._move(self.headers[slots, 0], slots, enters=True)

    def clear(self) -> None:
        self.buckets.zero_()
        self.counts[:REMOVALS] = 0
        self.counts[REMOVALS] += 1

    def remove(self, ids: Tensor) -> None:
        slots = _in_order_once(self.find(ids))
        slots = slots[slots != 0]
        self._move(self.headers[slots, 0], slots, enters=False)
        chain = torch.cat([self.counts[FREE_SLOT, None], slots])
        self.headers[slots, 0], self.headers[slots, 1] = chain[:-1], FREE
        self.counts[FREE_SLOT] = chain[-1]
        self.counts[ROWS] -= len(slots)
        self.counts[REMOVALS] += len(slots)

    def add(self, ids: Tensor) -> None:
        """Gives a slot to each id that has none: the slot freed last, or else a new one."""
        new, counts, taken = _in_order_once(ids[self.find(ids) == 0]), self.counts.numpy(), []
        for _ in range(len(new)):
            if counts[FREE_SLOT]:
                taken.append(int(counts[FREE_SLOT]))
                counts[FREE_SLOT] = int(self.headers[taken[-1], 0])
            else:
                counts[LAST_SLOT] += 1
                taken.append(int(counts[LAST_SLOT]))
        counts[ROWS] += len(new)
        self.headers[new.new_tensor(taken), 0] = new
        self._move(new, new.new_tensor(taken), enters=True)


def _in_order_once(values: Tensor) -> Tensor:
    return values.new_tensor(list(dict.fromkeys(values.tolist())))
