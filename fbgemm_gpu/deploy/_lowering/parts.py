"""Recognizes the parts of a request's KeyedJaggedTensor, however a model cuts and joins them."""

import operator
from typing import Any, NamedTuple

import torch
from torch import fx

from fbgemm_gpu.deploy._lowering.cells import INTEGERS
from fbgemm_gpu.deploy._lowering.export import is_same_size, name_of, named_arguments
from fbgemm_gpu.deploy._plan.steps import Arithmetic
from fbgemm_gpu.ops.tbe._plan import UNPOOLED

_CASTS = ("to", "_to_copy", "contiguous", "clone", "alias", "detach")
_VIEWS = ("view", "reshape", "flatten", "_unsafe_view")
_CHANGES = {"add": "add", "sub": "subtract", "mul": "multiply", "remainder": "remainder"}
_CHANGES |= {"floor_divide": "quotient", "__and__": "bitwise_and", "bitwise_and": "bitwise_and"}
_CHANGES |= {"__xor__": "bitwise_xor", "clamp_min": "maximum", "clamp_max": "minimum"}
_JAGGED = ("values", "weights", "rows")


class Entry(NamedTuple):
    feature: int  # its number in the request
    changes: tuple[int, ...] = ()  # to its ids, as in `Lookup`
    # Of weights, a constant that gives them by position. Of rows, their lookup and feature there.
    origin: Any = None


class Part(NamedTuple):
    """One kind of tensor of some features, which lie in it one after the other."""

    what: str  # "values", "weights", "rows" of tables, "lengths", or "offsets" through all
    source: tuple[Any, ...]  # the request's values, weights, and lengths [F, B]
    entries: tuple[Entry, ...]

    @property
    def features(self) -> list[int]:
        return [own.feature for own in self.entries]

    def has_features_of(self, other: "Part | None", what: str) -> bool:
        same = (what, self.source, self.features)
        return other is not None and (other.what, other.source, other.features) == same

    def only(self, position: int) -> "Part":
        return self._replace(entries=(self.entries[position],))


def uncast(node: Any) -> Any:
    """Looks through conversions and views that change no value."""
    while name_of(node) in _CASTS + _VIEWS:
        given, made = node.args[0].meta["val"], node.meta["val"]
        is_kept = given.dtype == made.dtype or {given.dtype, made.dtype} <= {*INTEGERS}
        if not is_kept or (name_of(node) in _VIEWS and not given.dim() == made.dim() == 1):
            break
        node = node.args[0]
    return node


def unchanged(ids: Any) -> tuple[Any, tuple[int, ...]]:
    """Looks through arithmetic with constants on each id, such as hashing, and returns it too."""
    ids, name = uncast(ids), name_of(uncast(ids))
    if name not in (*_CHANGES, "clamp", "div") or ids.meta["val"].dtype not in INTEGERS:
        return ids, ()
    _, *operands = named_arguments(ids).values()
    steps = [(_CHANGES.get(name), operands[0])] if operands[1:] in ([], [1]) else []
    if name == "clamp":
        steps = [x for x in zip(("maximum", "minimum"), operands, strict=True) if x[1] is not None]
    elif name == "div":
        steps = [("quotient", operands[0])] * (operands[1:] == ["floor"])
    is_plain = steps and all(type(operand) is int for _, operand in steps)
    if not is_plain or ids.args[0].meta["val"].dtype not in INTEGERS:
        return ids, ()
    steps += [("to_int32", 0)] * (ids.meta["val"].dtype == torch.int32)
    before, changes = unchanged(ids.args[0])
    return before, changes + tuple(x for op, operand in steps for x in (Arithmetic[op], operand))


def row_of(node: Any) -> tuple[Any, int]:
    """A tensor, and which entry of its first dimension `node` is. Or None and 0."""
    if name_of(node) == "select" and node.args[1] == 0 and isinstance(node.args[2], int):
        return node.args[0], node.args[2]
    maker = node.args[0] if getattr(node, "target", None) is operator.getitem else None
    if maker and name_of(maker) == "unbind" and maker.args[1:] in ((), (0,)):
        return maker.args[0], node.args[1]
    return None, 0


def summed(node: Any, constants: dict[fx.Node, Any]) -> Any:
    """The lengths whose running sums `node` is, after a zero."""
    name, args = name_of(node), node.args
    sums: Any
    if name == "asynchronous_complete_cumsum":
        return uncast(args[0])
    if name in ("pad", "constant_pad_nd") and list(args[1]) == [1, 0]:
        sums = uncast(args[0]) if all(x in (None, 0, "constant") for x in args[2:]) else None
    elif name in ("cat", "concat") and len(args[0]) == 2 and args[0][0] in constants:
        zero = constants[args[0][0]]
        sums = uncast(args[0][1]) if zero.shape == (1,) and not zero else None
    else:
        return None
    is_sums = sums and name_of(sums) == "cumsum" and sums.meta["val"].dim() == 1
    return uncast(sums.args[0]) if is_sums else None


def part_of(node: Any, constants: dict[fx.Node, Any]) -> Part | None:
    if not isinstance(node, fx.Node):
        return None
    if "part" not in node.meta:
        node.meta["part"] = _found(node, constants)
    return node.meta["part"]


def _lengths_by_row(node: Any, constants: Any) -> Part | None:
    """If `node` is lengths, with a row for each feature."""
    part = part_of(node, constants)
    shape: Any = node.meta["val"].shape if part and part.what == "lengths" else ()
    return part if part and len(shape) == 2 and is_same_size(shape[0], len(part.entries)) else None


def _found(node: Any, constants: Any) -> Part | None:
    node, changes = unchanged(node)
    part = _picked(node, constants) or _made(node, constants)
    if part is None or not changes:
        return part
    entries = tuple(own._replace(changes=own.changes + changes) for own in part.entries)
    return part._replace(entries=entries) if part.what == "values" else None


def _chosen(picker: Any, position: int, constants: Any) -> Part:
    """A result of `features`, whose own operands may be parts that the model has put together."""
    *source, chosen, _ = picker.args
    what = ("values", "weights", "lengths", "offsets")[position]
    parts: list[Any] = [part_of(own, constants) for own in source[:2]]
    parts += [lengths := _lengths_by_row(source[2], constants)] * 2
    if (
        lengths
        and lengths.has_features_of(parts[0], "values")
        and (source[1] is None or lengths.has_features_of(parts[1], "weights"))
    ):
        entries = (parts[position] or lengths).entries
        return Part(what, lengths.source, tuple(entries[own] for own in chosen))
    return Part(what, tuple(source), tuple(map(Entry, chosen)))


def _picked(node: Any, constants: Any) -> Part | None:
    whole, row = row_of(node)
    if whole and (part := _lengths_by_row(whole, constants)):
        return part.only(row)
    if node.target is not operator.getitem:
        return None
    maker, position = node.args
    if name_of(maker) == "features":
        return _chosen(maker, position, constants)
    if name_of(maker) != "split_with_sizes" or maker.args[2:] not in ((), (0,)):
        return None
    part, sizes = part_of(maker.args[0], constants), maker.args[1]
    if not part or part.what not in _JAGGED or len(sizes) != len(part.entries):
        return None
    for number, size in enumerate(sizes):
        totals, row = row_of(size.args[0]) if name_of(size) == "item" else (None, 0)
        totals = uncast(totals)
        is_total = (
            row == number and name_of(totals) == "sum" and totals.args[1:] in (([1],), ([-1],))
        )
        if not (
            is_total and part.has_features_of(_lengths_by_row(totals.args[0], constants), "lengths")
        ):
            return None
    return part.only(position)


def _made(node: Any, constants: Any) -> Part | None:
    name = name_of(node)
    if name in _VIEWS:
        part = part_of(node.args[0], constants)
        return part if part and part.what == "lengths" else None
    if name == "diff" and len(node.args) == 1 and not node.kwargs:
        part = part_of(node.args[0], constants)
        return part._replace(what="lengths") if part and part.what == "offsets" else None
    if lengths := summed(node, constants):
        part = part_of(lengths, constants)
        return part._replace(what="offsets") if part and part.what == "lengths" else None
    if name in ("cat", "concat") and node.meta["val"].dim() == 1:
        parts: list[Any] = [part_of(own, constants) for own in node.args[0]]
        if all(parts) and len({own[:2] for own in parts}) == 1 and parts[0].what != "offsets":
            return parts[0]._replace(entries=sum((own.entries for own in parts), ()))
    if name == "gather" and node.args[0] in constants and name_of(node.args[2]) == "offsets_range":
        part = part_of(node.args[2].args[0], constants)
        if part and part.what == "offsets":
            entries = tuple(own._replace(origin=node.args[0]) for own in part.entries)
            return Part("weights", part.source, entries)
    if name in ("embedding", "lookup", "_rowmap_lookup"):
        return _rows(node, constants)
    return None


def _rows(node: Any, constants: Any) -> Part | None:
    given = named_arguments(node)
    part = part_of(given.get("indices") or given["ids"], constants)
    if not part or part.what != "values" or given.get("pooling_mode", UNPOOLED) != UNPOOLED:
        return None
    is_one_table = "layout" not in given or len(constants.get(given["layout"], ())) == 1
    if not is_one_table and not (
        part.has_features_of(part_of(given["offsets"], constants), "offsets")
        and len(constants.get(given["layout"], ())) == len(part.entries)
    ):
        return None
    origins = [(node, 0 if is_one_table else i) for i in range(len(part.entries))]
    entries = (own._replace(origin=x) for own, x in zip(part.entries, origins, strict=True))
    return Part("rows", part.source, tuple(entries))
