"""Checks a batch of lookups on its own, and repairs it in place."""

import torch
import triton.language as tl
from torch import Tensor

from fbgemm_gpu.kernels import _tiles, faults
from fbgemm_gpu.kernels._indexing import count_up_to, program, span
from fbgemm_gpu.kernels._launch import divide_up, kernel, launch
from fbgemm_gpu.kernels.tbe._bounds import (
    NOWHERE,
    checked_rows,
    count_repairs,
    repaired_offsets,
    report,
)
from fbgemm_gpu.ops._checks import INDEX_DTYPES
from fbgemm_gpu.ops.tbe._bounds import FATAL, UNCHECKED, WARNING, Reporter
from fbgemm_gpu.ops.tbe._plan import SUM, bags_per_feature, check_arguments


@kernel
def _repair_indices(
    heights: tl.tensor,
    repaired: tl.tensor,
    first_bags: tl.tensor,
    indices: tl.tensor,
    offsets: tl.tensor,
    repairs: tl.tensor,
    record: tl.tensor,
    features: tl.int64,
    bags: tl.int64,
    size: tl.int64,
    ROWS: tl.constexpr,
) -> None:
    at = span(program(), ROWS)
    tl.store(offsets + at, tl.load(repaired + at, at <= bags), at <= bags)
    if first_bags is None:
        feature = count_up_to(repaired, features, at, bags // features) - 1
    else:
        feature = count_up_to(first_bags, features, count_up_to(repaired, bags + 1, at) - 1) - 1
    live = (feature >= 0) & (at < size)
    height = tl.load(heights + feature, live, other=0)
    row, _, is_bad = checked_rows(indices + at, live, height, True, False)
    count_repairs(repairs, is_bad)
    if record is not None:
        first = tl.min(tl.where(is_bad, at, NOWHERE))
        own = tl.max(tl.where(at == first, feature, 0))
        report(record, indices, first, own, tl.load(heights + own))
        tl.debug_barrier()
        row -= 1
    tl.store(indices + at, row, is_bad)


def bounds_check_indices(
    rows_per_table: Tensor,
    indices: Tensor,
    offsets: Tensor,
    bounds_check_mode: int,
    warning: Tensor,
    weights: Tensor | None = None,
    B_offsets: Tensor | None = None,
    *launch_hints: object,
) -> object:
    """FATAL is served only for a module that has looked up with this `warning`, and will again.

    Bad indices are then marked as pruned. Any other caller can only be told by waiting.
    """
    mode, features, size = Reporter(bounds_check_mode).mode, rows_per_table.numel(), indices.numel()
    if mode == UNCHECKED:
        return None
    check_arguments(indices, offsets, None, SUM)
    listener, bags = faults.attached_to(warning) if mode == FATAL else None, offsets.numel() - 1
    if not (
        rows_per_table.dim() == 1
        and rows_per_table.dtype in INDEX_DTYPES
        and min(features, bags + 1) > 0
        and indices.is_contiguous()
        and (weights is None or weights.numel() in (0, size))
        and (B_offsets is None or B_offsets.numel() == features + 1)
        and (mode != WARNING or (warning.numel() == 1 and warning.dtype == torch.int64))
        and (mode != FATAL or listener)
    ):
        return NotImplemented
    if B_offsets is None:
        bags_per_feature(features, bags)
    else:
        B_offsets = B_offsets.to(offsets.device).contiguous()
    if listener:
        listener.report()
        listener.was_asked = True
    found = warning.zero_() if mode == WARNING else None, listener.record if listener else None
    tile, target = _tiles.ELEMENTS.tile(), offsets.contiguous()
    launch(
        *(_repair_indices, divide_up(max(size, bags + 1), tile.rows), tile),
        *(rows_per_table.contiguous(), repaired_offsets(target, size, size, *found), B_offsets),
        *(indices, target, *found, features, bags, size),
    )
    if target is not offsets:
        offsets.copy_(target)
    return None
