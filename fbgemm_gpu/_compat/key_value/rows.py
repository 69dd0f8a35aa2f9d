"""The hash map of the key-value inference module, and the ways in which it is shown and saved."""

from itertools import pairwise
from typing import Any

import torch
from torch import Tensor

from fbgemm_gpu._compat.inference.module import IntNBitTableBatchedEmbeddingBagsCodegen
from fbgemm_gpu._compat.key_value.dense_copy import DenseCopy
from fbgemm_gpu._core.errors import ensure

LARGEST_TABLES = 1 << 40  # in bytes, of those that are ever made whole
_SAVED = ("kv_ids", "kv_times", "kv_rows")


def _whole(values: Tensor) -> Tensor:
    return torch.tensor([0, values.size(0)], device=values.device)


def places_of(ids: Tensor, slots: Tensor) -> Tensor:
    return torch.ops.fbgemm.pruned_hashmap_lookup(ids, _whole(ids), slots, _whole(slots))


def _enter(ids: Tensor, first_place: int, slots: Tensor) -> None:
    places = torch.arange(first_place, first_place + ids.size(0), device=ids.device)
    torch.ops.fbgemm.pruned_hashmap_insert(ids, places, _whole(ids), slots, _whole(slots))


def _holding(ids: Tensor, times: Tensor, rows: Tensor, room: int) -> list[Tensor]:
    """A hash table of places, and copies of the three, all with room for that many rows."""
    held = [torch.full([2 * room, 2], -1, dtype=torch.int64, device=ids.device)]
    _enter(ids, 0, held[0])
    for values in [ids, times, rows]:
        shape = list(values.shape)
        shape[0] = room
        held.append(values.new_empty(shape))
        held[-1][: values.size(0)] = values
    return held


class KeyValueRows(IntNBitTableBatchedEmbeddingBagsCodegen):
    """A row's id is its place among the stacked tables. Every row is as long as the longest."""

    # What `_holding` returns. It is replaced whole, so that a lookup sees one state or the other.
    _held: list[Tensor]
    _count: int
    _stride: int
    _first_ids: list[int]
    _as_bytes: Tensor  # a layout of the rows as one table

    def _has_a_row_for_each_id(self) -> bool:
        return False

    def _start(self) -> None:
        self._copy: Any = None  # a DenseCopy, once a user has asked for whole tables
        self._clear()

    def _clear(self) -> None:
        # Meta tensors could not be hashed, and an empty map takes no room elsewhere.
        device = "cpu" if self.current_device.type == "meta" else self.current_device
        ids = torch.empty(0, dtype=torch.int64, device=device)
        self._keep(ids, ids, ids.new_empty(0, self._stride, dtype=torch.uint8))

    def _keep(self, ids: Tensor, times: Tensor, rows: Tensor) -> None:
        self._held = _holding(ids, times, rows, ids.size(0) + 1)
        self._count = ids.size(0)

    def _put(self, ids: Tensor, new_rows: Tensor, time: int | None) -> None:
        if not torch.jit.is_scripting():
            self._adopt_edits()
        self._write(ids, new_rows, time)
        if not torch.jit.is_scripting():
            self._show(ids)

    def _write(self, ids: Tensor, new_rows: Tensor, time: int | None) -> None:
        held, count = self._held, self._count
        places = places_of(ids, held[0])
        added, ranks = torch.unique(ids[places < 0], return_inverse=True)
        places[places < 0] = ranks + count
        end = count + added.size(0)
        if end > held[1].size(0):
            room = max(end, count * 3 // 2)
            held = _holding(held[1][:count], held[2][:count], held[3][:count], room)
        layout = self._as_bytes.cpu().clone()
        layout[:, 2] = held[3].size(0)
        torch.ops.fbgemm._tbe_write_rows(
            held[3].view(-1), layout, torch.zeros_like(places), places, new_rows.view(-1)
        )
        held[1][count:end] = added
        held[2].index_fill_(0, places, torch.ops.fbgemm._seconds_now() if time is None else time)
        _enter(added, count, held[0])  # last, so that no lookup finds a row before it is there
        self._held, self._count = held, end

    @torch.jit.export
    def embedding_trigger_evict(self, inplace_update_ts_sec: int) -> None:
        """Drops the rows that were last written before that time."""
        if not torch.jit.is_scripting():
            self._adopt_edits()
        ids, times, rows = [values[: self._count] for values in self._held[1:]]
        kept = times >= inplace_update_ts_sec
        self._keep(ids[kept], times[kept], rows[kept])
        if not torch.jit.is_scripting():
            self._show(ids[~kept])

    def _dense(self, heights: list[int]) -> IntNBitTableBatchedEmbeddingBagsCodegen:
        """Plain tables in these formats."""
        shapes = zip(heights, self._tables.dims, self._types, strict=True)
        return IntNBitTableBatchedEmbeddingBagsCodegen(
            [("", *shape, self._location) for shape in shapes],
            device=self.current_device,
            row_alignment=self.row_alignment,
            fp8_exponent_bits=self.fp8_exponent_bits,
            fp8_exponent_bias=self.fp8_exponent_bias,
            scale_bias_size_in_bytes=self.scale_bias_size_in_bytes,
            reverse_qparam=self.reverse_qparam,
        )

    def _heights(self) -> list[int]:
        return [end - first for first, end in pairwise(self._first_ids)]

    @torch.jit.unused
    def split_embedding_weights_with_scale_bias(
        self, split_scale_bias_mode: int = 1
    ) -> list[tuple[Tensor, Tensor | None, Tensor | None]]:
        """As the base's. They follow updates, and what is written to them is served.

        Tables that are too large for a tensor show as read-only zeros, for as long as they are.
        """
        heights, ids = self._heights(), self._held[1][: self._count]
        if self._copy is None:
            try:
                if self._first_ids[-1] * self._stride >= LARGEST_TABLES:
                    raise MemoryError
                self._copy = DenseCopy(self._dense(heights), self._first_ids)
            except MemoryError:
                ensure(not len(ids), "the tables are too large for tensors: use state_dict()")
                dense = self._dense([1] * len(heights))
                dense.initialize_weights()
                views: Any = dense.split_embedding_weights_with_scale_bias(split_scale_bias_mode)
                views = [
                    tuple(None if part is None else part.expand(rows, -1) for part in parts)
                    for parts, rows in zip(views, heights, strict=True)
                ]
                return views
            self._show(ids)
        return self._copy.tables.split_embedding_weights_with_scale_bias(split_scale_bias_mode)

    @torch.jit.unused
    def _show(self, ids: Tensor) -> None:
        """Brings those rows of the copy up to date."""
        if self._copy is not None and len(ids):
            ids, held = ids.unique(), self._held
            places = places_of(ids, held[0])
            self._copy.follow(ids, held[3][places] * (places >= 0)[:, None])

    @torch.jit.unused
    def _adopt_edits(self) -> None:
        if (copy := self._copy) is not None and copy.is_edited:
            with copy.lock:
                held = self._held[1][: self._count], self._held[3][: self._count]
                for ids, rows in copy.user_edits(*held) if copy.is_edited else ():
                    self._write(ids, rows, None)

    def __prepare_scriptable__(self) -> "KeyValueRows":
        self._adopt_edits()
        return self

    def __getstate__(self) -> dict[str, Any]:
        self._adopt_edits()
        return super().__getstate__() | {"_copy": None}

    def _restore_derived(self, was_meta: bool) -> None:
        super()._restore_derived(was_meta)
        if "_held" not in vars(self):
            return  # the base is still being made
        if self._copy is not None and self._copy.tables.current_device != self.current_device:
            self._adopt_edits()
            self._copy = None
        if self.current_device.type == "meta":
            self._clear()
        else:
            self._held = [tensor.to(self.current_device) for tensor in self._held]

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        self._adopt_edits()
        super()._save_to_state_dict(destination, prefix, keep_vars)
        destination[prefix + "kv_first_ids"] = torch.tensor(self._first_ids, device="cpu")
        for name, values in zip(_SAVED, self._held[1:], strict=True):
            destination[prefix + name] = values[: self._count].clone()

    def _saved_problem(self, firsts: Tensor, ids: Tensor, times: Tensor, rows: Tensor) -> str:
        if firsts.tolist() != self._first_ids:
            return (
                f"kv_first_ids is {firsts.tolist()} in the checkpoint, but {self._first_ids} here"
            )
        found = [(list(tensor.shape), tensor.dtype) for tensor in (ids, times, rows)]
        wanted = [([ids.numel()], torch.int64)] * 2 + [([ids.numel(), self._stride], torch.uint8)]
        if found != wanted:
            return f"{', '.join(_SAVED)} are {found} in the checkpoint, but must be {wanted}"
        if len(ids[(ids >= 0) & (ids < self._first_ids[-1])].unique()) != len(ids):
            return "kv_ids in the checkpoint has ids that repeat, or that no table has"
        return ""

    def _prepare_to_load(self, stored: dict[str, Any], notes: dict[str, Any]) -> list[str]:
        names = "kv_first_ids", *_SAVED
        if not stored:
            return []
        if missing := [name for name in names if name not in stored]:
            return [f"the checkpoint lacks {', '.join(missing)}, so it holds no key-value rows"]
        firsts, *saved = (stored.pop(name) for name in names)
        if problem := self._saved_problem(firsts, *saved):
            return [problem]
        problems = super()._prepare_to_load(stored, notes)
        if not problems:
            self._adopt_edits()
            old = self._held[1][: self._count]
            self._keep(*(tensor.to(old.device) for tensor in saved))
            self._show(torch.cat([old, self._held[1][: self._count]]))
        return problems
