"""The plain twin of a map's hash index. An id's place depends on those before it, so it loops."""

import torch
from torch import Tensor

from fbgemm_gpu.ops._checks import INDEX_DTYPES, require, require_dims, require_dtype
from fbgemm_gpu.ops._hashes import _shift_right, _signed

FREE = -(2**63)  # the usage of a slot that holds no row
ROWS, LAST_SLOT, FREE_SLOT, REMOVALS = range(4)  # the counts
NEVER, EACH_CALL, EACH_TIME = range(3)  # when a search counts a use
WAYS, MOST_ROWS = 12, 9
PASSED = 3  # of a bucket's 16 words, after the tags and before the slots


def parts_of(map: list[Tensor]) -> tuple[list[Tensor], Tensor | None]:
    """The planes, and each slot's table if the map is shared."""
    is_shared = len(map) > 3 and map[-1].dtype in (torch.int8, torch.int16)
    return (map[3:-1], map[-1]) if is_shared else (map[3:], None)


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
        self.counts, self.buckets, self.headers = map[:3]
        self.by_slot, (self.planes, self.tables) = map[2:], parts_of(map)
        dtypes = [torch.int64, torch.int32, torch.int64] + [torch.uint8] * len(self.planes)
        dtypes += [] if self.tables is None else [self.tables.dtype]
        for number, (tensor, dtype) in enumerate(zip(map, dtypes, strict=True)):
            require_dims(tensor, "an array of the map", 2 if number else 1)
            require_dtype(tensor, "an array of the map", dtype)
            if not tensor.is_contiguous():
                tensor.data = tensor.contiguous()

    def keys(self, ids: Tensor, name: str) -> Tensor:
        """As int64 [N, 2]: a table, or -1 for one that the map cannot have, and an id."""
        require_dtype(ids, name, *INDEX_DTYPES)
        if self.tables is None or ids.shape == (0,):
            require_dims(ids, name, 1)
            return torch.nn.functional.pad(ids.long()[:, None], (1, 0))
        require(ids.shape[1:] == (2,), f"{name} must be [N, 2], not {list(ids.shape)}")
        tables, ids = ids.long().unbind(1)
        is_known = (tables >= 0) & (tables < torch.iinfo(self.tables.dtype).max)
        return torch.stack([tables.where(is_known, -1), ids], 1)

    def keys_at(self, slots: Tensor) -> Tensor:
        ids = self.headers[:, 0][slots]
        tables = torch.zeros_like(ids) if self.tables is None else self.tables[:, 0][slots].long()
        return torch.stack([tables, ids], -1)

    def name(self, slots: Tensor, keys: Tensor) -> None:
        self.headers[:, 0][slots] = keys[:, 1]
        if self.tables is not None:
            self.tables[slots] = keys[:, :1].to(self.tables.dtype)

    def _hashed(self, keys: Tensor) -> tuple[Tensor, Tensor]:
        """Each key's own bucket, and its tag."""
        tables, bits = keys.unbind(1)
        for factor in 0x9E3779B97F4A7C15, 0xD6E8FEB86659FD93:
            bits = (bits ^ _shift_right(bits, 32)) * _signed(factor)
        homes = ((bits >> 32) + tables * 0x9E3779B9 & 0xFFFFFFFF) * len(self.buckets)
        return homes >> 32, ((bits >> 24 & 255).clamp(min=1) + (tables & 127) - 1) % 255 + 1

    def find(self, keys: Tensor) -> Tensor:
        """Each key's slot, or 0."""
        (at, tags), slots = self._hashed(keys), keys.new_zeros(len(keys))
        left = torch.arange(len(keys), device=keys.device)
        for _ in range(len(self.buckets)):
            if not len(left):
                break
            buckets = self.buckets[at[left]]
            ways = buckets[:, PASSED + 1 :].long()
            is_tagged = buckets.view(torch.uint8)[:, :WAYS] == tags[left, None]
            is_same = (self.keys_at(ways) == keys[left, None]).all(2)
            slots[left] = (ways * (is_tagged & is_same)).amax(1)
            left = left[(slots[left] == 0) & (buckets[:, PASSED] != 0)]
            at[left] = (at[left] + 1) % len(self.buckets)
        return slots

    def _move(self, slots: Tensor, enters: bool) -> None:
        """Enters the slots, or takes them out. Each passes buckets until it finds its way."""
        words, tags = self.buckets.numpy(), self.buckets.view(torch.uint8).numpy()
        hashed = self._hashed(self.keys_at(slots))
        for at, tag, slot in zip(*(x.tolist() for x in (*hashed, slots)), strict=True):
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
        for array in self.by_slot:
            array.data = grown(array, max(rows, last) + 1 + spare_slots)
        if (buckets := grown(self.buckets, -(-rows // MOST_ROWS))) is not self.buckets:
            self.buckets.data = buckets.zero_()
            slots = (self.headers[: last + 1, 1] != FREE).nonzero()[:, 0]
            self._move(slots, enters=True)

    def clear(self) -> None:
        self.buckets.zero_()
        self.counts[:REMOVALS] = 0
        self.counts[REMOVALS] += 1

    def remove(self, keys: Tensor) -> None:
        slots = _in_order_once(self.find(keys)[:, None])[:, 0]
        slots = slots[slots != 0]
        self._move(slots, enters=False)
        chain = torch.cat([self.counts[FREE_SLOT, None], slots])
        self.headers[slots, 0], self.headers[slots, 1] = chain[:-1], FREE
        self.counts[FREE_SLOT] = chain[-1]
        self.counts[ROWS] -= len(slots)
        self.counts[REMOVALS] += len(slots)

    def add(self, keys: Tensor) -> None:
        """Gives a slot to each key that has none: the slot freed last, or else a new one."""
        new, counts, taken = _in_order_once(keys[self.find(keys) == 0]), self.counts.numpy(), []
        for _ in range(len(new)):
            if counts[FREE_SLOT]:
                taken.append(int(counts[FREE_SLOT]))
                counts[FREE_SLOT] = int(self.headers[taken[-1], 0])
            else:
                counts[LAST_SLOT] += 1
                taken.append(int(counts[LAST_SLOT]))
        counts[ROWS] += len(new)
        self.name(new.new_tensor(taken), new)
        self._move(new.new_tensor(taken), enters=True)


def _in_order_once(rows: Tensor) -> Tensor:
    return rows.new_tensor(list(dict.fromkeys(map(tuple, rows.tolist())))).view(-1, rows.shape[1])
