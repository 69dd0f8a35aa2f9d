"""Key-value tables as whole tensors, which TorchRec keeps, saves and loads into."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fbgemm_gpu.ops._atomic import outside_inference_mode


class DenseCopy:
    """`tables` is an inference module without weights. Raises MemoryError if they cannot fit."""

    def __init__(self, tables: Any) -> None:
        with outside_inference_mode():
            if tables.current_device.type == "cpu":
                # NumPy's zeros take memory only where they are written.
                tables._set_weights(torch.from_numpy(np.zeros(tables._size, np.uint8)))
            tables.initialize_weights()
        self.tables = tables
        self._version = tables._own_weights()._version

    def _parts(self, ids: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
        """Each table, and which of the ids are among its rows."""
        for number, (table, _) in enumerate(self.tables.split_embedding_weights(False)):
            # Writing to `data` does not count as the user's edit.
            yield table.data, (ids[:, 0] == number) & (ids[:, 1] >= 0) & (ids[:, 1] < len(table))

    def follow(self, ids: Tensor, rows: Tensor) -> None:
        """Equal ids must have equal rows."""
        for table, own in self._parts(ids):
            table[ids[own, 1]] = rows[own, : table.shape[1]]

    def user_edits(self, ids: Tensor, rows: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
        """The ids and rows that differ from those held, which are given."""
        for number, (table, own) in enumerate(self._parts(ids)):
            is_new, numbers = table.any(1).bool(), ids[own, 1]
            is_new[numbers] = (table[numbers] != rows[own, : table.shape[1]]).any(1)
            padding = 0, rows.shape[1] - table.shape[1]
            pairs = torch.nn.functional.pad(is_new.nonzero(), (1, 0), value=number)
            yield pairs, torch.nn.functional.pad(table[is_new], padding)
        self._version = self.tables._own_weights()._version

    @property
    def is_edited(self) -> bool:
        return self.tables._own_weights()._version != self._version
