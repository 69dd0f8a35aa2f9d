"""Follows a lookup's ids and offsets back to the tensors that the request brings."""

import operator
from typing import Any

from torch import Tensor, fx

from fbgemm_gpu.deploy._lowering.cells import INTEGERS, ensure
from fbgemm_gpu.deploy._lowering.export import Graph, is_same_size, name_of, named_arguments
from fbgemm_gpu.deploy._plan.steps import Bags, Form, Port

_CASTS = ("to", "_to_copy", "contiguous", "clone", "alias", "detach")


def part_of(node: Any, what: str) -> Any:
    """The node that picks features of a KeyedJaggedTensor, if `node` is their `what`."""
    position = ("values", "weights", "lengths", "offsets").index(what)
    is_item = getattr(node, "target", None) is operator.getitem and node.args[1] == position
    return node.args[0] if is_item and name_of(node.args[0]) == "features" else None


def uncast(node: Any) -> Any:
    """Looks through conversions that change no value."""
    while name_of(node) in _CASTS:
        given, made = node.args[0].meta["val"].dtype, node.meta["val"].dtype
        if given != made and not (given in INTEGERS and made in INTEGERS):
            break
        node = node.args[0]
    return node


def _summed(node: Any, graph: Graph) -> Any:
    """The lengths whose running sums `node` is, after a zero."""
    name, args = name_of(node), node.args
    if name == "asynchronous_complete_cumsum":
        return uncast(args[0])
    if name in ("pad", "constant_pad_nd") and list(args[1]) == [1, 0]:
        sums = uncast(args[0]) if all(x in (None, 0, "constant") for x in args[2:]) else None
    elif name in ("cat", "concat") and len(args[0]) == 2 and _is_zero(args[0][0], graph):
        sums = uncast(args[0][1])
    else:
        return None
    return uncast(sums.args[0]) if sums and name_of(sums) == "cumsum" else None


def _is_zero(node: fx.Node, graph: Graph) -> bool:
    return node in graph.constants and graph.constants[node].tolist() == [0]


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


def bags_for(
    graph: Graph, ids: Any, offsets: Any, weights: Any, features: int, has_last: bool
) -> tuple[Bags, list[int]]:
    """Where a request has a lookup's ids, and which of the features there are the lookup's."""
    ids, offsets, weights = uncast(ids), uncast(offsets), weights and uncast(weights)
    form = Form.offsets if has_last else Form.starts
    if has_last and (starts := _before_end(offsets, ids)):
        offsets, form = starts, Form.starts
    if form == Form.starts and (whole := _without_last(offsets)):
        offsets, form = whole, Form.offsets
    if form == Form.offsets and (lengths := _summed(offsets, graph)):
        offsets, form = lengths, Form.lengths
    part = form != Form.starts and part_of(offsets, form.name)
    is_keyed = part and part_of(ids, "values") is part and len(part.args[3]) == features
    first, chosen, width = 0, list(range(features)), features
    if is_keyed and (weights is None or part_of(weights, "weights") is part):
        ids, given, offsets, chosen, _ = part.args
        weights, form = weights and given, Form.lengths
        features = width = int(offsets.meta["val"].shape[0])
    elif name_of(offsets) == "select" and offsets.args[1] == 0 and form != Form.offsets:
        height = offsets.args[0].meta["val"].shape[0]
        if isinstance(height, int) and features == 1:
            offsets, first, width = offsets.args[0], offsets.args[2] % height, height
    ensure(ids.meta["val"].dim() == 1, "its ids are not a vector")
    ensure(not {ids, offsets, weights} & graph.constants.keys(), "its bags are constants")
    bounds = Port(offsets, True, width, int(form == Form.offsets))
    ports = Port(ids, True), bounds, weights and Port(weights, False)
    return Bags(*ports, form, first, features), chosen


def even_length(offsets: Any, ids: Any, has_last: bool) -> int | None:
    """The length of every bag, if `offsets` only counts up to the end of `ids`."""
    offsets, factor = uncast(offsets), 1
    if name_of(offsets) == "mul":
        offsets, factor = offsets.args
    if name_of(offsets) != "arange":
        return None
    settings = named_arguments(offsets)
    step, bags = settings.get("step", 1), offsets.meta["val"].shape[0] - has_last
    if settings.get("start", 0) != 0 or not isinstance(step, int) or not isinstance(factor, int):
        return None
    return step * factor if is_same_size(bags * step * factor, ids.meta["val"].shape[0]) else None


def is_from_sizes(node: fx.Node, graph: Graph) -> bool:
    """Whether no value of the request reaches a node."""
    if node in graph.constants or not isinstance(node.meta["val"], Tensor):
        return True
    return node.op != "placeholder" and all(is_from_sizes(x, graph) for x in node.all_input_nodes)
