"""Follows a lookup's ids and offsets back to the tensors that the request brings."""

from typing import Any

from torch import Tensor, fx

from fbgemm_gpu.deploy._lowering.cells import ensure
from fbgemm_gpu.deploy._lowering.export import Graph, is_same_size, name_of, named_arguments
from fbgemm_gpu.deploy._lowering.parts import (
    Entry,
    Part,
    part_of,
    row_of,
    summed,
    uncast,
    unchanged,
)
from fbgemm_gpu.deploy._plan.steps import Bags, Form, Port


def _before_end(node: Any, ids: Any) -> Any:
    """The starts, if `node` is those and then the number of `ids`."""
    if name_of(node) not in ("cat", "concat") or len(node.args[0]) != 2:
        return None
    starts, end = map(uncast, node.args[0])
    if name_of(end) not in ("full", "new_full") or list(end.meta["val"].shape) != [1]:
        return None
    count = named_arguments(end)["fill_value"]
    is_end = isinstance(count, fx.Node) and is_same_size(
        count.meta["val"], ids.meta["val"].shape[0]
    )
    return starts if is_end else None


def _without_last(node: Any) -> Any:
    is_cut = name_of(node) == "slice" and node.args[2:] in ((0, -1), (None, -1))
    return uncast(node.args[0]) if is_cut else None


def _lengths_before(starts: Any) -> Any:
    """The lengths, if `starts` is their running sums less themselves."""
    if name_of(starts) != "sub" or starts.kwargs or name_of(uncast(starts.args[0])) != "cumsum":
        return None
    lengths = uncast(uncast(starts.args[0]).args[0])
    return lengths if lengths is uncast(starts.args[1]) else None


def bags_of(part: Part, is_weighted: bool = False) -> Bags:
    ids, weights, lengths = part.source
    features = int(lengths.meta["val"].shape[0])
    ports = (
        Port(ids, True),
        Port(lengths, True, features),
        Port(weights, False) if is_weighted else None,
    )
    return Bags(*ports, Form.lengths, 0, features)


def bags_for(
    graph: Graph, ids: Any, offsets: Any, weights: Any, features: int, has_last: bool
) -> tuple[Bags, list[Entry]]:
    """Where a request has a lookup's ids, and which of the features there are the lookup's.

    An entry's origin is the constant, if any, that has its weights.
    """
    offsets, weights, known = uncast(offsets), weights and uncast(weights), graph.constants
    ensure(ids.meta["val"].dim() == offsets.meta["val"].dim() == 1, "its ids are not a vector")
    form = Form.offsets if has_last else Form.starts
    if has_last and (starts := _before_end(offsets, ids)):
        offsets, form = starts, Form.starts
    if form == Form.starts and (whole := _without_last(offsets)):
        offsets, form = whole, Form.offsets
    if form == Form.starts and (lengths := _lengths_before(offsets)):
        offsets, form = lengths, Form.lengths
    part, factors = part_of(ids, known), part_of(weights, known)
    if (
        part
        and (part.what, len(part.entries)) == ("values", features)
        and part.has_features_of(part_of(offsets, known), form.name)
        and (weights is None or part.has_features_of(factors, "weights"))
    ):
        origins = [own.origin for own in (factors or part).entries]
        entries = [own._replace(origin=x) for own, x in zip(part.entries, origins, strict=True)]
        return bags_of(part, weights is not None and None in origins), entries
    if form == Form.offsets and (lengths := summed(offsets, known)):
        offsets, form = lengths, Form.lengths
    (ids, changes), (matrix, row), first, width = unchanged(ids), row_of(offsets), 0, features
    height = matrix and matrix.meta["val"].shape[0]
    if isinstance(height, int) and form != Form.offsets and features == 1:
        offsets, first, width = matrix, row % height, height
    ensure(not {ids, offsets, weights} & known.keys(), "its bags are constants")
    bounds = Port(offsets, True, width, int(form == Form.offsets))
    ports = Port(ids, True), bounds, weights and Port(weights, False)
    return Bags(*ports, form, first, features), [Entry(i, changes) for i in range(features)]


def even_length(offsets: Any, ids: Any, has_last: bool) -> int | None:
    """The length of every bag, if `offsets` only counts up to the end of `ids`."""
    offsets, factor = uncast(offsets), 1
    if name_of(offsets) == "mul":
        offsets, factor = offsets.args
    if name_of(offsets) != "arange":
        return None
    settings = named_arguments(offsets)
    step, bags = settings.get("step", 1), offsets.meta["val"].shape[0] - int(has_last)
    if settings.get("start", 0) != 0 or not isinstance(step, int) or not isinstance(factor, int):
        return None
    return step * factor if is_same_size(bags * step * factor, ids.meta["val"].shape[0]) else None


def is_from_sizes(node: fx.Node, graph: Graph) -> bool:
    """Whether no value of the request reaches a node."""
    if node in graph.constants or not isinstance(node.meta["val"], Tensor):
        return True
    return node.op != "placeholder" and all(is_from_sizes(x, graph) for x in node.all_input_nodes)
