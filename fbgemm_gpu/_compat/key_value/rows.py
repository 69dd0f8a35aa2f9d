"""The row map of the key-value inference module, and the ways in which it is shown and saved."""

import time
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor

from fbgemm_gpu._compat.inference.module import IntNBitTableBatchedEmbeddingBagsCodegen
from fbgemm_gpu._compat.key_value.dense_copy import DenseCopy
from fbgemm_gpu._core.errors import ensure
from fbgemm_gpu._core.locks import ForkSafeLock
from fbgemm_gpu._core.saving import resizable
from fbgemm_gpu._storage.delta import layout_text
from fbgemm_gpu._storage.rowmap import RowMap, empty_map, moved_map
from fbgemm_gpu._storage.saving import ids_problem
from fbgemm_gpu.kernels import faults

LARGEST_TABLES = 1 << 40  # in bytes, of those that are ever made whole
_SAVED = ("kv_ids", "kv_times", "kv_rows")


class KeyValueRows(IntNBitTableBatchedEmbeddingBagsCodegen):
    """A row's id is a pair of its table and its index, and its usage the time of its last write.

    Every row is as long as the longest.
    """

    __jit_ignored_attributes__ = ("_writing",)
    _PARTS = (
        *IntNBitTableBatchedEmbeddingBagsCodegen._PARTS,
        "_map",
        "_copy",
        "_writing",
        "_layouts",
    )
    _map: list[Tensor]
    _stride: int
    _first_ids: list[int]
    _position: list[int]  # the stream and the mark of the last delta

    def _has_a_row_for_each_id(self) -> bool:
        return False

    def _settle(self) -> None:
        for plane in vars(self).get("_map", ())[3:4]:
            faults.settle(plane)

    def _start(self) -> None:
        self._copy: Any = None  # a DenseCopy, once a user has asked for whole tables
        self._writing = ForkSafeLock()  # lookups do not take it: the map has a lock of its own
        self._layouts = [layout_text(feature) for feature in self._features()]
        self._map = moved_map(empty_map([self._stride], len(self._layouts)), self.current_device)

    def _change(
        self, ids: Tensor, times: Tensor, rows: Tensor, removed: Tensor, clears: bool
    ) -> None:
        if torch.jit.is_scripting():
            torch.ops.fbgemm._rowmap_write(self._map, ids, times, rows, removed, clears, 0)
        else:
            self._change_and_show(ids, times, rows, removed, clears)

    @torch.jit.unused
    def _change_and_show(
        self, ids: Tensor, times: Tensor, rows: Tensor, removed: Tensor, clears: bool
    ) -> None:
        with self._writing:
            self._adopt_edits()
            gone = self._listed()[0] if clears and self._copy else removed
            RowMap(self._map).write(ids, times, rows, removed, clears)
            self._position = [0, 0] if clears else self._position
            if self._copy is not None:
                self._show(torch.cat([gone, ids]))

    def _put(self, ids: Tensor, rows: Tensor, when: int | None) -> None:
        now = torch.ops.fbgemm._seconds_now() if when is None else when
        self._change(ids, ids.new_full([1], now), rows, ids[:0], False)

    def _listed(self) -> tuple[Tensor, Tensor]:
        """The ids, and their times."""
        end = int(self._map[0][1]) + 1
        slots = torch.cat([self._map[4][:end].long(), self._map[2][:end]], 1).cpu()
        slots = slots[slots[:, 2] != slots[0, 2]]  # slot 0 is free
        return slots[:, :2].contiguous(), slots[:, 2].contiguous()

    def _evict(self, before: int) -> None:
        ids, times = self._listed()
        rows = torch.empty([0, 0], dtype=torch.uint8, device=ids.device)
        self._change(ids[:0], times[:0], rows, ids[times < before], False)

    @torch.jit.unused
    def _evict_alone(self, before: int) -> None:
        with self._writing:
            self._adopt_edits()
            self._evict(before)

    @torch.jit.export
    def embedding_trigger_evict(self, inplace_update_ts_sec: int) -> None:
        """Drops the rows that were last written before that time."""
        if torch.jit.is_scripting():
            self._evict(inplace_update_ts_sec)
        else:
            self._evict_alone(inplace_update_ts_sec)

    def _contents(self) -> tuple[Tensor, Tensor, Tensor]:
        """Copies of the ids, their times and their rows."""
        with self._writing:
            ids, times = self._listed()
            return ids, times, RowMap(self._map).read(ids, self._stride)[1]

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
        heights, ids = self._heights(), self._listed()[0]
        if self._copy is None:
            try:
                if self._first_ids[-1] * self._stride >= LARGEST_TABLES:
                    raise MemoryError
                self._copy = DenseCopy(self._dense(heights))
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
            device = self.current_device
            rows = RowMap(self._map).read(ids, self._stride)[1]
            self._copy.follow(ids.to(device), rows.to(device))

    @torch.jit.unused
    def _adopt_edits(self) -> None:
        if (copy := self._copy) is not None and copy.is_edited:
            with self._writing:
                if copy.is_edited:
                    held = (own.to(copy.tables.current_device) for own in self._contents()[::2])
                    for ids, rows in copy.user_edits(*held):
                        RowMap(self._map).write(ids.cpu(), int(time.time()), rows.cpu())

    def __prepare_scriptable__(self) -> "KeyValueRows":
        self._adopt_edits()
        return self

    def __getstate__(self) -> dict[str, Any]:
        self._adopt_edits()
        return super().__getstate__() | {"_saved": self._contents()}

    def _upgraded(self, state: dict[str, Any]) -> dict[str, Any]:
        state = super()._upgraded(state)
        if "_held" not in state:
            return state
        saved = [values[: state["_count"]] for values in state["_held"][1:]]
        kept = {k: v for k, v in state.items() if k not in ("_held", "_count", "_as_bytes")}
        return kept | {"_saved": saved, "_position": [0, 0]}

    def _paired(self, ids: Tensor) -> Tensor:
        """Format 1 numbered the rows through the stacked tables."""
        if ids.dim() != 1 or ids.dtype != torch.int64:
            return ids
        firsts = ids.new_tensor(self._first_ids)
        tables = torch.searchsorted(firsts, ids.contiguous(), right=True) - 1
        return torch.stack([tables, ids - firsts[tables]], 1)

    def _restore_derived(self, was_meta: bool) -> None:
        super()._restore_derived(was_meta)
        if saved := vars(self).pop("_saved", None):
            self._start()
            ids, times, rows = (tensor.cpu() for tensor in saved)
            RowMap(self._map).write(self._paired(ids), times, rows)
        elif "_map" in vars(self):
            with self._writing:
                if self._copy and self._copy.tables.current_device != self.current_device:
                    self._adopt_edits()
                    self._copy = None
                self._map = moved_map(self._map, self.current_device)

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        self._adopt_edits()
        super()._save_to_state_dict(destination, prefix, keep_vars)
        destination[prefix + "kv_first_ids"] = torch.tensor(self._first_ids, device="cpu")
        for name, values in zip(_SAVED, self._contents(), strict=True):
            destination[prefix + name] = resizable(values)

    def _saved_problem(self, firsts: Tensor, ids: Tensor, times: Tensor, rows: Tensor) -> str:
        if firsts.tolist() != self._first_ids:
            return (
                f"kv_first_ids is {firsts.tolist()} in the checkpoint, but {self._first_ids} here"
            )
        found = [(list(tensor.shape), tensor.dtype) for tensor in (ids, times, rows)]
        shapes = [times.numel(), 2], [times.numel()], [times.numel(), self._stride]
        wanted = list(zip(shapes, (torch.int64, torch.int64, torch.uint8), strict=True))
        if found != wanted:
            return f"{', '.join(_SAVED)} are {found} in the checkpoint, but must be {wanted}"
        return ids_problem(ids, len(self._layouts))

    def _prepare_to_load(self, stored: dict[str, Any], notes: dict[str, Any]) -> list[str]:
        names = "kv_first_ids", *_SAVED
        if not stored:
            return []
        if missing := [name for name in names if name not in stored]:
            return [f"the checkpoint lacks {', '.join(missing)}, so it holds no key-value rows"]
        firsts, ids, times, rows = (stored.pop(name).as_subclass(Tensor).cpu() for name in names)
        if problem := self._saved_problem(firsts, ids := self._paired(ids), times, rows):
            return [problem]
        problems = super()._prepare_to_load(stored, notes)
        if not problems:
            self._change(ids, times, rows, ids[:0], clears=True)
        return problems
