"""Gives each step's results a place in an item's row.

A kernel reads vectors that lie in one piece. Where a vector joins the results of several steps,
those are placed side by side, so that they write the concatenation. Only what cannot be placed so
is copied.
"""

from dataclasses import dataclass, field
from itertools import pairwise

import numpy as np

from fbgemm_gpu.deploy._plan.steps import Codes, Kind, Step, Steps, common_run

_LINE = 16  # floats
_SHORTEST_VECTOR = 4


@dataclass(eq=False)
class _Group:
    """Steps whose results have fixed distances."""

    offsets: dict[Step, int]
    start: int = 0


@dataclass
class Placed:
    """A step whose operands are vectors in one piece, each given by its first code."""

    step: Step
    length: int = 0
    depth: int = 0
    lists: list[Codes] = field(default_factory=list)


def _integers(codes: Codes) -> Codes:
    """An integer constant's code is minus its number, and its place one less."""
    return (codes - (codes <= 0)).ravel()


class Placement:
    def __init__(self, steps: Steps, order: list[Step]) -> None:
        self.placed: list[Placed] = []
        self.constants: list[Codes] = []
        self._steps = steps
        self._groups = {step: _Group({step: 0}) for step in order}
        self._pool: dict[bytes, int] = {}
        self._pooled = 0
        self._copies: dict[bytes, Step] = {}
        for step in order:
            self.placed.append(self._arranged(step))
        self.widths = [self._allocate(is_integer) for is_integer in (False, True)]

    def place_of(self, step: Step) -> int:
        return self._groups[step].start + self._groups[step].offsets[step]

    def places(self, starts: Codes) -> Codes:
        """`starts` has cells, and constants that have their places already."""
        places = starts.copy()
        for source in self._steps.sources(starts):
            own = (starts >= source.first) & (starts < source.first + source.size)
            places[own] += self.place_of(source) - source.first
        return places

    def pooled(self, codes: Codes) -> int:
        """The place of some float constants."""
        if (key := codes.tobytes()) not in self._pool:
            self._pool[key] = ~self._pooled
            self.constants.append(codes)
            self._pooled += len(codes)
        return self._pool[key]

    def _arranged(self, step: Step) -> Placed:
        kind, operands = step.kind, step.operands
        if kind == Kind.map:
            return self._arranged_map(step)
        if kind == Kind.load:
            return Placed(step, step.op.outer)
        if kind == Kind.linear:
            return self._arranged_linear(step)
        if kind == Kind.store:
            lists = [_integers(operands[0]), np.ones_like(operands[0])]
            return Placed(step, lists=lists if step.is_integer else self._runs(operands[0]))
        if kind == Kind.lookup:
            ids = [_integers(codes) for codes in operands[:1]]
            return Placed(step, lists=ids + [self._scalars(codes) for codes in operands[1:]])
        if kind in (Kind.integer, Kind.to_floats):
            return Placed(step, lists=[_integers(codes) for codes in operands])
        if kind == Kind.ids:
            return Placed(step, step.size, step.op.feature)
        if kind == Kind.pick:
            choices = (_integers if step.is_integer else self._scalars)(operands[0])
            return Placed(step, operands[0].shape[1], 0, [choices, _integers(operands[1])])
        if kind == Kind.to_integers:
            return Placed(step, lists=[self._scalars(operands[0])])
        length, depth = operands[0].shape[-1], operands[0].shape[-2]
        if kind == Kind.dots:
            both = self._vectors(np.concatenate(operands), in_row=True)
            return Placed(step, length, 0, np.split(both, 2))
        vectors = self._vectors(operands[0].reshape(-1, length))
        depth = step.size // len(vectors) // 2 if kind == Kind.order else depth
        return Placed(step, length, depth, [vectors, *map(self._scalars, operands[1:])])

    def _arranged_map(self, step: Step) -> Placed:
        """Cuts the operands into equal pieces, each a vector or one scalar that is repeated."""
        length = step.size
        for codes in step.operands:
            cells = codes[codes > 0]
            if len(np.unique(cells)) < len(cells):
                breaks = np.diff(codes) == 0, np.diff(codes) == 1, codes[1:] != codes[0]
                run = max(int(np.gcd(length, common_run(continues))) for continues in breaks)
                length = run if run >= _SHORTEST_VECTOR else length
        pieces = [codes.reshape(-1, length) for codes in step.operands]
        scalars = [length > 1 and bool((piece == piece[:, :1]).all()) for piece in pieces]
        lists = [
            self._scalars(piece[:, 0]) if is_scalar else self._vectors(piece)
            for piece, is_scalar in zip(pieces, scalars, strict=True)
        ]
        return Placed(step, length, sum(flag << i for i, flag in enumerate(scalars)), lists)

    def _arranged_linear(self, step: Step) -> Placed:
        """The repeats must be evenly spaced."""
        inputs = step.operands[0]
        repeats, width = inputs.shape
        gap = int(inputs[-1, 0] - inputs[0, 0]) // max(repeats - 1, 1)
        spaced = inputs[0, 0] + gap * np.arange(repeats)[:, None] + np.arange(width)
        is_one_source = inputs.min() > 0 and len(self._steps.sources(inputs)) == 1
        if gap >= width and is_one_source and np.array_equal(inputs, spaced):
            return Placed(step, repeats, gap, [inputs[0, :1]])
        return Placed(step, repeats, width, [self._vectors(inputs.reshape(1, -1), in_row=True)])

    def _scalars(self, codes: Codes) -> Codes:
        starts = codes.flatten()
        if (is_constant := starts <= 0).any():
            distinct, ranks = np.unique(starts[is_constant], return_inverse=True)
            starts[is_constant] = self.pooled(distinct) - ranks
        return starts

    def _vectors(self, vectors: Codes, in_row: bool = False) -> Codes:
        """Where each of [count, length] starts, once it is in one piece."""
        starts = vectors[:, 0].copy()
        is_ready = (np.diff(vectors) == 1).all(1) & (starts > 0)
        scattered: dict[bytes, list[int]] = {}
        for number in np.flatnonzero(~is_ready).tolist():
            vector = vectors[number]
            if not in_row and vector.max() <= 0:
                starts[number] = self.pooled(vector)
            elif (key := vector.tobytes()) in scattered or not self._join(vector):
                scattered.setdefault(key, []).append(number)
        if scattered:
            copy = self._copy(np.concatenate([vectors[same[0]] for same in scattered.values()]))
            for position, same in enumerate(scattered.values()):
                starts[same] = copy.first + position * vectors.shape[1]
        return starts

    def _copy(self, codes: Codes) -> Step:
        if (key := codes.tobytes()) not in self._copies:
            step = self._copies[key] = self._steps.add(Kind.copy, 0, [codes], len(codes))
            self._groups[step] = _Group({step: 0})
            self.placed.append(Placed(step, lists=self._runs(codes)))
        return self._copies[key]

    def _runs(self, codes: Codes) -> list[Codes]:
        is_cell = codes > 0
        continues = np.where(is_cell[:-1], np.diff(codes) == 1, ~is_cell[1:])
        runs = np.split(codes, np.flatnonzero(~continues) + 1)
        starts = [run[0] if run[0] > 0 else self.pooled(run) for run in runs]
        return [np.array(starts), np.array([len(run) for run in runs])]

    def _join(self, vector: Codes) -> bool:
        """Places the steps that give `vector` so that it lies in one piece, if they can be."""
        if vector.min() <= 0:
            return False
        positions = np.append(0, np.flatnonzero(np.diff(vector) != 1) + 1)
        shifts: dict[_Group, int] = {}
        for position, owner in zip(positions, self._steps.owners(vector[positions]), strict=True):
            step = self._steps.all[owner]
            group = self._groups[step]
            shift = int(position - (vector[position] - step.first) - group.offsets[step])
            if shifts.setdefault(group, shift) != shift:
                return False
        offsets = {s: at + shift for g, shift in shifts.items() for s, at in g.offsets.items()}
        spans = sorted((at, at + step.size) for step, at in offsets.items())
        if any(end > begin for (_, end), (begin, _) in pairwise(spans)):
            return False
        joined = _Group({step: at - spans[0][0] for step, at in offsets.items()})
        self._groups |= dict.fromkeys(offsets, joined)
        return True

    def _allocate(self, is_integer: bool) -> int:
        """A place is used again once its last reader has run. Returns the row's width."""
        lives: dict[_Group, list[int]] = {}
        time, previous = 0, None
        for placed in self.placed:
            step = placed.step
            time += not step.kind == previous == Kind.lookup  # those run as one
            previous = step.kind
            has_lengths = step.kind in (Kind.copy, Kind.store)
            for used in (step, *self._steps.sources(*placed.lists[: 1 if has_lengths else 3])):
                if used.is_integer == is_integer and used.size:
                    lives.setdefault(self._groups[used], [time, time])[1] = time
        taken: list[tuple[int, int, int]] = []  # start, end, and the time of the last use
        width = 0
        for group, (born, last) in lives.items():
            size = max(at + step.size for step, at in group.offsets.items())
            taken = sorted(span for span in taken if span[2] >= born)
            size = size if is_integer else -(-size // _LINE) * _LINE
            for start, end, _ in taken:
                if group.start + size > start:
                    group.start = end
            end = group.start + size
            taken.append((group.start, end, last))
            width = max(width, end)
        return width
