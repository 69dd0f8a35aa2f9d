"""Turns a batch's indices into the ids by which a cache or a map knows rows."""

import numpy as np
import torch
from torch import Tensor

from fbgemm_gpu._core.errors import ensure
from fbgemm_gpu._core.tables import Tables
from fbgemm_gpu._script_classes import direct_call
from fbgemm_gpu._storage.stores import Ids, paired
from fbgemm_gpu.ops.tbe._bounds import FATAL, IGNORE, PRUNED, UNCHECKED, WARNING, Reporter

ops = torch.ops.fbgemm
_stacked_ids, _stacked_keys = (
    direct_call(op.default) for op in (ops._stacked_ids, ops._stacked_keys)
)


class Stacking:
    """`first_ids` has each feature's first id, or -1 for one whose lookups get the placeholder."""

    def __init__(
        self, first_ids: list[int], heights: list[int], placeholder: int, skip_pruned: bool
    ) -> None:
        records = [(0, first, rows) for first, rows in zip(first_ids, heights, strict=True)]
        self._features = torch.tensor(records, device="cpu")
        self._placeholder, self._skip_pruned = placeholder, skip_pruned

    def bags(self, offsets: Tensor, blocks: Tensor | None) -> Tensor:
        """Each feature's number of bags."""
        count = len(self._features)
        if blocks is not None:
            return blocks.new_zeros(count).index_add_(0, blocks[:, 0], blocks[:, 1])
        if offsets.numel() == 0 or (offsets.numel() - 1) % count:
            ensure(
                False,
                f"offsets has {offsets.numel()} entries, but {count} features need a multiple of "
                f"{count}, plus 1",
            )
        return self._features.new_full((count,), (offsets.numel() - 1) // count)

    def features(self, offsets: Tensor, blocks: Tensor | None) -> Tensor:
        """The first argument of `_stacked_ids`."""
        features = self._features.clone() if blocks is None else self._features[blocks[:, 0]]
        features[:, 0] = self.bags(offsets, None) if blocks is None else blocks[:, 1]
        return features

    def _stacked(self, features: Tensor, indices: Tensor, offsets: Tensor) -> tuple[Tensor, Tensor]:
        return _stacked_ids(features, indices, offsets, self._placeholder)

    def ids_of(
        self,
        indices: Tensor,
        offsets: Tensor,
        blocks: Tensor | None,
        bounds_check_mode: int,
        warning: Tensor | None = None,
    ) -> tuple[Tensor, Tensor]:
        """The ids, and the offsets as repaired. Without a `warning` repairs are silent."""
        features = self.features(offsets, blocks)
        ids, is_sound = self._stacked(features, indices, offsets)
        mode = Reporter(bounds_check_mode).mode
        if is_sound:
            if warning is not None and mode == WARNING:
                warning.zero_()
            return ids, offsets

        indices, offsets = indices.clone(), offsets.clone()
        checked = indices[: max(int(offsets[-1]), 0)] if mode == UNCHECKED else indices
        if features[0, 2] < 0:  # only the offsets can be at fault
            checked = torch.zeros_like(checked)
        if not self._skip_pruned and len(pruned := (checked == PRUNED).nonzero()):
            ensure(
                False, f"indices[{int(pruned[0])}] is -1, but training tables have no pruned rows"
            )
        if warning is None:
            mode, warning = IGNORE if mode == WARNING else mode, indices.new_zeros(1).long()
        first_bags = torch.nn.functional.pad(features[:, 0].cumsum(0), (1, 0))
        heights, first_bags = features[:, 2].abs().to(indices.device), first_bags.to(indices.device)
        mode = FATAL if mode == UNCHECKED else mode
        ops.bounds_check_indices(heights, checked, offsets, mode, warning, None, first_bags.int())
        return self._stacked(features, indices, offsets)[0], offsets


class PairedStacking(Stacking):
    """Gives the pairs of a shared map, and -1 twice for an index that is in no bag."""

    def __init__(self, tables: Tables, takes_any_id: bool, skip_pruned: bool) -> None:
        heights = [-1] * len(tables.rows) if takes_any_id else tables.rows
        super().__init__(tables.row_offsets[:-1], tables.by_feature(heights), -1, skip_pruned)
        numbers = self._features.new_tensor(tables.feature_table_map)
        self._features = torch.cat([self._features, numbers[:, None]], 1)
        self._ends = np.cumsum(tables.rows)

    def _stacked(self, features: Tensor, indices: Tensor, offsets: Tensor) -> tuple[Tensor, Tensor]:
        return _stacked_keys(features, indices, offsets)

    def of_rows(self, rows: Ids) -> Ids:
        """The pairs of rows that are numbered through the stacked tables."""
        return paired(np.searchsorted(self._ends, rows, "right"), rows)
