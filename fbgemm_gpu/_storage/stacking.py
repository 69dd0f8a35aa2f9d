"""Turns a batch's indices into the ids by which a cache knows rows."""

import torch
from torch import Tensor

from fbgemm_gpu._core.errors import ensure
from fbgemm_gpu._script_classes import direct_call
from fbgemm_gpu.ops.tbe._bounds import FATAL, IGNORE, PRUNED, UNCHECKED, WARNING, Reporter

ops = torch.ops.fbgemm
_stacked_ids = direct_call(ops._stacked_ids.default)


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
        ids, is_sound = _stacked_ids(features, indices, offsets, self._placeholder)
        mode = Reporter(bounds_check_mode).mode
        if is_sound:
            if warning is not None and mode == WARNING:
                warning.zero_()
            return ids, offsets

        indices, offsets = indices.clone(), offsets.clone()
        checked = indices[: max(int(offsets[-1]), 0)] if mode == UNCHECKED else indices
        if not self._skip_pruned and len(pruned := (checked == PRUNED).nonzero()):
            ensure(
                False, f"indices[{int(pruned[0])}] is -1, but training tables have no pruned rows"
            )
        if warning is None:
            mode, warning = IGNORE if mode == WARNING else mode, indices.new_zeros(1).long()
        first_bags = torch.nn.functional.pad(features[:, 0].cumsum(0), (1, 0))
        heights, first_bags = features[:, 2].to(indices.device), first_bags.to(indices.device)
        mode = FATAL if mode == UNCHECKED else mode
        ops.bounds_check_indices(heights, checked, offsets, mode, warning, None, first_bags.int())
        return ops._stacked_ids(features, indices, offsets, self._placeholder)[0], offsets
