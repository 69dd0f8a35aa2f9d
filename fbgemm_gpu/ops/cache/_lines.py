"""Copies rows between flat tables and the lines of their cache."""

from dataclasses import dataclass

import torch
from torch import Tensor

from fbgemm_gpu.ops._checks import require, require_dims
from fbgemm_gpu.ops._features import flat_integers, require_within
from fbgemm_gpu.ops._segments import check_indices
from fbgemm_gpu.ops.cache._spans import move_rows


@dataclass
class CachedBuffers:
    """FBGEMM's description of cached tables. `widths` has each feature's elements in a row."""

    weights: Tensor
    first_ids: Tensor
    feature_of: Tensor
    starts: Tensor
    widths: list[int]
    state: Tensor
    lines: Tensor
    is_stochastic: bool = False
    is_written_through: bool = False

    def __post_init__(self) -> None:
        require_dims(self.weights, "weights", 1)
        require_dims(self.lines, "lxu_cache_weights", 2)
        self.first_ids = flat_integers(self.first_ids, "cache_hash_size_cumsum")
        self.starts = flat_integers(self.starts, "weights_offsets")
        self._widths, count = self.starts.new_tensor(self.widths), len(self.widths)
        require(
            (len(self.first_ids), len(self.starts)) == (count + 1, count),
            f"cache_hash_size_cumsum and weights_offsets have {len(self.first_ids)} and "
            f"{len(self.starts)} entries, but there are {count} features",
        )
        require(
            len(self.lines) == self.state.numel(),
            f"lxu_cache_weights has {len(self.lines)} rows, not {self.state.numel()}",
        )

    def spans_of(self, ids: Tensor) -> tuple[Tensor, Tensor]:
        """Each row's first element in the weights, and its length."""
        ids = check_indices(ids, "the cached ids", self.feature_of.numel())
        features = check_indices(self.feature_of.take(ids), "their features", len(self.widths))
        starts, widths = self.starts[features], self._widths[features]
        require_within(starts, "the offsets of their tables", 0, len(self.weights) + 1)
        require_within(widths, "the lengths of their rows", 1, self.lines.shape[1] + 1)
        rows = ids - self.first_ids[features]
        require_within(rows, "their rows", 0, (len(self.weights) - starts) // widths)
        return starts + rows * widths, widths

    def fill(
        self,
        ids: Tensor,
        placeholder: int,
        ranks: Tensor,
        is_lfu: bool,
        now: int,
        locks: Tensor | None,
    ) -> tuple[Tensor, Tensor]:
        """`_cache_admit`, and its moves. Rows of bytes are never trained, so never written back."""
        lines, misses = torch.ops.fbgemm._cache_admit(
            ids, placeholder, self.state, ranks, is_lfu, now, now, locks
        )
        if len(misses):
            admitted, taken, displaced = misses[misses[:, 1] >= 0].unbind(1)
            if self.weights.dtype != torch.uint8 and not self.is_written_through:
                self.write_back(displaced, taken)
            self.fetch(admitted, taken)
        return lines, misses

    def fetch(self, ids: Tensor, lines: Tensor) -> None:
        to = lines * self.lines.shape[1]
        move_rows(self.lines, to, self.weights, *self.spans_of(ids), self.is_stochastic)

    def write_back(self, ids: Tensor, lines: Tensor) -> None:
        (to, sizes), starts = self.spans_of(ids[ids >= 0]), lines[ids >= 0] * self.lines.shape[1]
        move_rows(self.weights, to, self.lines, starts, sizes, self.is_stochastic)
