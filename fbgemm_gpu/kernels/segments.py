"""Permutes and selects segments.

Given a size hint, these never wait for the device, so they cannot report bad values: indices are
clamped, and rows outside a tensor read as zeros. Without one they wait once, for the size, and
leave a selection that is unsound to the twin, which says why.
"""

from typing import NamedTuple

import torch
import triton.language as tl
from torch import Tensor

from fbgemm_gpu.kernels import _tiles
from fbgemm_gpu.kernels._indexing import program, span
from fbgemm_gpu.kernels._launch import divide_up, kernel, launch
from fbgemm_gpu.kernels._rows import are_indices, are_rows, gathered, ranges, selected
from fbgemm_gpu.ops._segments import check_indices, check_weights
from fbgemm_gpu.ops.jagged._common import REAL_DTYPES

Permuted = tuple[Tensor, Tensor, Tensor | None]


def _chosen(indices: Tensor, name: str, count: int, hint: int | None) -> Tensor:
    if hint is None or count == 0:
        return check_indices(indices, name, count)
    return indices.flatten().clamp(0, count - 1)


def _is_size(hint: int | None) -> bool:
    return hint is None or hint >= 0


@kernel
def _pick(
    lengths: tl.tensor,
    bounds: tl.tensor,
    indices: tl.tensor,
    picked: tl.tensor,
    starts: tl.tensor,
    sizes: tl.tensor,
    count: tl.int64,
    selected: tl.int64,
    batch_size: tl.int64,
    height: tl.int64,
    ARE_ENDS: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:
    """After the sizes comes a verdict from each program: 1 if its segments are unsound."""
    at = span(program(), ROWS)
    live = at < count
    index = tl.load(indices + at % selected, live, other=0)
    own = at // selected * batch_size + tl.minimum(tl.maximum(index, 0), batch_size - 1)
    size = tl.load(lengths + own, live, other=0).to(tl.int64)
    start = tl.load(bounds + own, live, other=0) - (size if ARE_ENDS else 0)
    is_bad = (
        (index < 0) | (index >= batch_size) | (size < 0) | (start < 0) | (size > height - start)
    )
    tl.store(picked + at, own if ARE_ENDS else size, live)
    tl.store(starts + at, start, live)
    tl.store(sizes + at, size, live)
    tl.store(sizes + count + program(), tl.max((live & is_bad).to(tl.int64)))


class Selection(NamedTuple):
    picked: Tensor  # each segment's number, or its length if the offsets were given
    starts: Tensor
    ends: Tensor
    size: int


def _selection(
    lengths: Tensor,
    offsets: Tensor | None,
    indices: Tensor,
    batch_size: int,
    height: int,
    hint: int | None,
) -> Selection | None:
    """The same segments from each batch of them. Without `offsets` they lie end to end."""
    chosen, tile, new = indices.numel(), _tiles.BUCKET_TILE, lengths.new_empty
    if not (batch_size and (count := lengths.numel() // batch_size * chosen)):
        return None
    programs, lengths = divide_up(count, tile.rows), lengths.contiguous()
    picked = new(count, dtype=torch.int64 if offsets is None else lengths.dtype)
    starts, ends = new(count, dtype=torch.int64), new(count + programs, dtype=torch.int64)
    bounds = lengths.cumsum(0) if offsets is None else offsets.contiguous()
    launch(
        *(_pick, programs, tile, lengths, bounds, indices.contiguous(), picked, starts, ends),
        *(count, chosen, batch_size, height),
        ARE_ENDS=offsets is None,
    )
    ends.cumsum_(0)
    if hint is not None:
        return Selection(picked, starts, ends, hint)
    size, *_, with_verdicts = ends[count - 1 :: programs].tolist()
    return Selection(picked, starts, ends, size) if size == with_verdicts else None


def permute_2d(
    permute: Tensor,
    lengths: Tensor,
    values: Tensor,
    weights: Tensor | None = None,
    hint: int | None = None,
) -> Permuted:
    values = values.flatten()
    is_valid = lengths.dim() == 2 and are_indices(permute, lengths) and _is_size(hint)
    if not is_valid or not are_rows(values, weights):
        return NotImplemented
    check_weights(weights, height := values.numel())
    sizes = lengths.sum(1) if lengths.shape[1] != 1 else lengths.flatten()
    if not (found := _selection(sizes, None, permute, sizes.numel(), height, hint)):
        return NotImplemented
    new_weights = None if weights is None else gathered(weights, *found[1:])
    return selected(lengths, found.picked), gathered(values, *found[1:]), new_weights


def permute_2d_flat(
    permute: Tensor, lengths: Tensor, values: Tensor, stride: int, *options: Tensor | int | None
) -> Permuted:
    if stride <= 0 or lengths.numel() % stride:
        return NotImplemented
    rows = lengths.reshape(lengths.numel() // stride, stride)
    result = permute_2d(permute, rows, values, *options)  # type: ignore[arg-type]
    return result if result is NotImplemented else (result[0].flatten(), *result[1:])


def permute_1d(
    permute: Tensor, lengths: Tensor, values: Tensor, *options: Tensor | int | None
) -> Permuted:
    return permute_2d_flat(permute, lengths, values, 1, *options)


def jagged_index_select(
    values: Tensor, lengths: Tensor, indices: Tensor, hint: int | None = None
) -> list[Tensor]:
    if not (are_rows(values) and are_indices(lengths, indices) and _is_size(hint)):
        return NotImplemented
    sizes = lengths.flatten()
    if not (found := _selection(sizes, None, indices, len(sizes), len(values), hint)):
        return NotImplemented
    return [gathered(values, *found[1:]), selected(sizes, found.picked)]


def jagged_index_select_2d_forward(
    values: Tensor, indices: Tensor, ends: Tensor, output_ends: Tensor, hint: int | None = None
) -> Tensor:
    is_valid = are_indices(indices, ends, output_ends) and indices.numel() == output_ends.numel()
    if not (is_valid and are_rows(values) and _is_size(hint)):
        return NotImplemented
    if not (indices.numel() and ends.numel()):
        return NotImplemented
    chosen, output_ends = indices.flatten().clamp(0, ends.numel() - 1), output_ends.flatten()
    starts = torch.where(chosen > 0, ends.flatten()[chosen - 1], 0)
    if hint is None:
        lengths = output_ends.diff(prepend=output_ends.new_zeros(1))
        is_bad = (chosen != indices.flatten()) | (torch.minimum(starts, lengths) < 0)
        is_bad |= lengths > len(values) - starts
        if (hint := int(output_ends[-1].masked_fill(is_bad.any(), -1))) < 0:
            return NotImplemented
    return gathered(values, starts, output_ends, hint)


def keyed_jagged_index_select_dim1(
    values: Tensor,
    lengths: Tensor,
    offsets: Tensor,
    indices: Tensor,
    batch_size: int,
    weights: Tensor | None = None,
    hint: int | None = None,
) -> list[Tensor]:
    bags = lengths.numel()
    if not (
        are_rows(values, weights)
        and are_indices(lengths, offsets, indices)
        and _is_size(hint)
        and (weights is None or len(weights) == len(values))
        and (batch_size > 0 and bags % batch_size == 0 and offsets.numel() == bags + 1)
    ):
        return NotImplemented
    if not (found := _selection(lengths, offsets, indices, batch_size, len(values), hint)):
        return NotImplemented
    first, *rest = (gathered(x, *found[1:]) for x in (values, weights) if x is not None)
    return [first, found.picked, *rest]


def _are_ranges(values: Tensor, starts: Tensor, lengths: Tensor) -> bool:
    return are_rows(values) and are_indices(starts, lengths) and starts.numel() == lengths.numel()


def gather_ranges(values: Tensor, starts: Tensor, lengths: Tensor, rows: int | None) -> Tensor:
    if rows is None or rows < 0 or not _are_ranges(values, starts, lengths):
        return NotImplemented
    return gathered(values, starts, lengths.flatten().cumsum(0), rows)


def add_ranges(values: Tensor, starts: Tensor, lengths: Tensor, rows: int) -> Tensor:
    if rows <= 0 or values.dtype not in REAL_DTYPES or not _are_ranges(values, starts, lengths):
        return NotImplemented
    targets = ranges(starts, lengths.flatten().cumsum(0), len(values), torch.int64)
    terms = values.to(torch.promote_types(values.dtype, torch.float32))
    sums = terms.new_zeros(rows, *values.shape[1:])
    return sums.index_add_(0, targets.clamp_(0, rows - 1), terms).to(values.dtype)


def offsets_range(offsets: Tensor, range_size: int) -> Tensor:
    if not (are_indices(offsets) and offsets.numel()):
        return NotImplemented
    if not 0 <= range_size <= torch.iinfo(offsets.dtype).max:
        return NotImplemented
    ends = torch.nn.functional.pad(offsets.flatten()[1:], (0, 1), value=range_size)
    return ranges(torch.zeros_like(ends), ends, range_size, offsets.dtype)


def expand_into_jagged_permute(
    permute: Tensor, input_offset: Tensor, output_offset: Tensor, output_size: int
) -> Tensor:
    count = permute.numel()
    is_valid = input_offset.numel() == output_offset.numel() == count + 1 and output_size >= 0
    if not (is_valid and are_indices(permute, input_offset, output_offset)):
        return NotImplemented
    starts = input_offset.flatten()[_chosen(permute, "permute", count, output_size)]
    return ranges(starts, output_offset.flatten()[1:], output_size, permute.dtype)


def invert_permute(permute: Tensor) -> Tensor:
    count = permute.numel()
    if not are_indices(permute):
        return NotImplemented
    places = torch.arange(count, dtype=permute.dtype, device=permute.device)
    chosen = _chosen(permute, "permute", count, count).long()
    return torch.zeros_like(places).scatter_(0, chosen, places).view(permute.shape)
