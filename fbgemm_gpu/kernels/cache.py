"""The row cache: ids, the search of a set, the choice of a line, and the moves of rows."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from fbgemm_gpu.kernels import _tiles
from fbgemm_gpu.kernels._indexing import count_up_to, program, span
from fbgemm_gpu.kernels._launch import divide_up, kernel, launch
from fbgemm_gpu.kernels._memory import constant, upload
from fbgemm_gpu.kernels._rows import WORDS, are_indices
from fbgemm_gpu.kernels.tbe._lines import line_of
from fbgemm_gpu.ops.cache import _spans, directory
from fbgemm_gpu.ops.tbe._layout import records_of

_MOST_KEPT = 256


@kernel
def _stack(
    records: tl.tensor,
    offsets: tl.tensor,
    indices: tl.tensor,
    ids: tl.tensor,
    features: tl.int64,
    bags: tl.int64,
    size: tl.int64,
    placeholder: tl.int64,
    ROWS: tl.constexpr,
) -> None:
    """A record has the end of a feature's bags, its first id and its rows."""
    at = span(program(), ROWS)
    bag = count_up_to(offsets, bags + 1, at) - 1
    feature = count_up_to(records, features, bag, 3)
    live = (at < size) & (bag >= 0) & (feature < features)
    row = tl.load(indices + at, live, other=-1).to(tl.int64)
    first = tl.load(records + 3 * feature + 1, live, other=0)
    is_good = (row >= 0) & (row < tl.load(records + 3 * feature + 2, live, other=0))
    own = tl.where(first < 0, placeholder, first + row)
    tl.store(ids + at, tl.where(is_good, own, -1), at < size)


def ids_of(features: Tensor, indices: Tensor, offsets: Tensor, placeholder: int) -> Tensor:
    """The first result of `_stacked_ids`, which is unspecified if the offsets are unsound."""
    records, size, tile = features.cpu().numpy().copy(), indices.numel(), _tiles.ELEMENTS.tile()
    records[:, 0] = records[:, 0].cumsum()
    ids, device = indices.new_empty(size, dtype=torch.int64), indices.device
    # Variable batch sizes have many records, which never come again.
    is_few = len(records) <= _MOST_KEPT
    table = constant(device, tuple(records.ravel().tolist())) if is_few else upload(records, device)
    launch(
        *(_stack, divide_up(size, tile.rows), tile, table),
        *(offsets.contiguous(), indices.contiguous(), ids),
        *(len(records), offsets.numel() - 1, size, placeholder),
    )
    return ids


def stacked_ids(features: Tensor, indices: Tensor, offsets: Tensor, placeholder: int) -> object:
    bags = [record[0] for record in records_of(features, "features", 3)]
    is_shaped = (indices.dim(), offsets.shape) == (1, (sum(bags) + 1,))
    if not (are_indices(indices, offsets) and is_shaped and min(bags) >= 0):
        return NotImplemented
    ids, size = ids_of(features, indices, offsets, placeholder), len(indices)
    falls = (offsets[1:] < offsets[:-1]).any() | (offsets[0] < 0) | (offsets[-1] > size)
    is_bad = (ids == -1) & (torch.arange(size, device=ids.device) >= offsets[0])
    return ids.masked_fill_(falls, -1), ~(falls | is_bad.any())


@kernel
def _find(
    ids: tl.tensor,
    state: tl.tensor,
    lines: tl.tensor,
    size: tl.int64,
    sets: tl.int64,
    placeholder: tl.int64,
    WAYS: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:
    at = span(program(), ROWS)[:, None]
    wanted = tl.load(ids + at, at < size, other=-1)
    line = line_of(wanted, (wanted >= 0) & (wanted != placeholder), state, sets, WAYS)
    tl.store(lines + at, line.to(tl.int32), at < size)


def _is_served(ids: Tensor, state: Tensor) -> bool:
    return (
        (ids.dim(), state.dim(), ids.dtype, state.dtype) == (1, 2, torch.int64, torch.int64)
        and 0 < state.numel() < 2**31
        and state.shape[1] <= _tiles.MOST_WAYS
    )


def lines_of(ids: Tensor, placeholder: int, state: Tensor) -> Tensor:
    (sets, ways), lines = state.shape, ids.new_empty(len(ids), dtype=torch.int32)
    tile, tensors = _tiles.ELEMENTS.tile(ways), (ids.contiguous(), state.contiguous(), lines)
    programs = divide_up(len(ids), tile.rows)
    launch(_find, programs, tile, *tensors, len(ids), sets, placeholder, WAYS=ways)
    return lines


def find(ids: Tensor, placeholder: int, state: Tensor) -> object:
    return lines_of(ids, placeholder, state) if _is_served(ids, state) else NotImplemented


@triton.jit
def claimed_lines(
    sets: tl.tensor,
    turn: tl.tensor,
    highest: tl.tensor,
    live: tl.tensor,
    state: tl.tensor,
    ranks: tl.tensor,
    locks: tl.tensor,
    ranked: tl.tensor,
    IS_LFU: tl.constexpr,
    WAYS: tl.constexpr,
) -> tl.tensor:
    """As the twin's `_chosen_lines`, for claims [rows, 1]."""
    ways = tl.arange(0, triton.next_power_of_2(WAYS))[None, :]
    lines, live = sets * WAYS + ways, live & (ways < WAYS)
    held = tl.load(state + lines, live, other=-1)
    places = held if IS_LFU else lines
    keys = tl.load(ranks + places, (held >= 0) & (places < ranked), other=-(2**63))
    if locks is not None:
        live &= tl.load(locks + lines, live, other=0) <= 0
    # A line's turn is the number of free ones that come before it.
    mine, other, is_left = keys[:, :, None], keys[:, None, :], ways[:, None, :] < ways[:, :, None]
    is_before = live[:, None, :] & ((other < mine) | ((other == mine) & is_left))
    wins = live & (tl.sum(is_before.to(tl.int32), 2) == turn) & (keys <= highest)
    return tl.max(tl.where(wins, lines, -1), 1)[:, None]


def claim_tile(ways: int) -> _tiles.Tile:
    columns = _tiles.ELEMENTS.tile(ways).columns
    return _tiles.Tile(max(_tiles.WAY_PAIRS // columns**2, 1), columns, _tiles.ELEMENTS.threads)


@kernel
def _choose(
    claims: tl.tensor,
    state: tl.tensor,
    ranks: tl.tensor,
    locks: tl.tensor,
    taken: tl.tensor,
    size: tl.int64,
    ranked: tl.int64,
    IS_LFU: tl.constexpr,
    WAYS: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:
    at = span(program(), ROWS)[:, None]
    own = tl.load(claims + at, at < size, other=0)
    turn = tl.load(claims + size + at, at < size, other=0)
    highest = tl.load(claims + 2 * size + at, at < size, other=0)
    line = claimed_lines(own, turn, highest, at < size, state, ranks, locks, ranked, IS_LFU, WAYS)
    tl.store(taken + at, line, at < size)


def chosen_lines(
    claims: Tensor, state: Tensor, ranks: Tensor, is_lfu: bool, locks: Tensor | None
) -> Tensor:
    size, ways = claims.shape[1], state.shape[1]
    tile, taken = claim_tile(ways), claims.new_empty(size)
    tensors = (x if x is None else x.contiguous() for x in (claims, state, ranks, locks, taken))
    arguments = *tensors, size, ranks.numel()
    launch(_choose, divide_up(size, tile.rows), tile, *arguments, IS_LFU=is_lfu, WAYS=ways)
    return taken


def admit(
    ids: Tensor,
    placeholder: int,
    state: Tensor,
    ranks: Tensor,
    is_lfu: bool,
    now: int,
    keep_from: int,
    locks: Tensor | None,
) -> object:
    if not _is_served(ids, state) or (locks is not None and locks.numel() != state.numel()):
        return NotImplemented
    arguments = ids, placeholder, state, ranks, is_lfu, now, keep_from, locks
    return directory.admit_by(lines_of, chosen_lines, *arguments)


@kernel
def _copy(
    target: tl.tensor,
    source: tl.tensor,
    spans: tl.tensor,
    count: tl.int64,
    target_size: tl.int64,
    source_size: tl.int64,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    at = span(program(), ROWS)[:, None]
    to = tl.load(spans + 3 * at, at < count, other=-1)
    start = tl.load(spans + 3 * at + 1, at < count, other=-1)
    size = tl.load(spans + 3 * at + 2, at < count, other=0)
    fits = (to >= 0) & (start >= 0) & (size <= target_size - to) & (size <= source_size - start)
    size = tl.where(fits, size, 0)
    first, longest = program() * 0, tl.max(size)
    while first < longest:
        columns = first + tl.arange(0, COLUMNS)[None, :]
        words = tl.load(source + start + columns, columns < size)
        tl.store(target + to + columns, words, columns < size)
        first += COLUMNS


def copy_spans(target: Tensor, source: Tensor, spans: Tensor) -> object:
    _spans.check_shapes(target, source, spans)
    if not target.is_contiguous():
        return NotImplemented
    word, tile = WORDS[target.itemsize], _tiles.MOVE_TILE
    tensors = target.detach().view(word), source.detach().contiguous().view(word)
    sizes = len(spans), target.numel(), source.numel()
    launch(_copy, divide_up(len(spans), tile.rows), tile, *tensors, spans.contiguous(), *sizes)
    return None
