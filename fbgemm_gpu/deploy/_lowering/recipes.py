"""Says what a graph node needs in order to become steps, and how it then does."""

import operator
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor, fx

from fbgemm_gpu.deploy._lowering import pointwise, products  # noqa: F401
from fbgemm_gpu.deploy._lowering.cells import INTEGERS, Tracer, ensure
from fbgemm_gpu.deploy._lowering.export import Graph, is_same_size, named_arguments
from fbgemm_gpu.deploy._lowering.layout import FACTORIES, MOVES
from fbgemm_gpu.deploy._lowering.lookups import from_bags, from_cells, plain_table, table_of
from fbgemm_gpu.deploy._plan.steps import Bags, Combine, Form, Lookup, OnStray, Port
from fbgemm_gpu.ops.tbe import _bounds
from fbgemm_gpu.ops.tbe._layout import bytes_of, features_of

Values = Mapping[fx.Node, Any]
_ON_STRAY = {_bounds.WARNING: OnStray.report, _bounds.IGNORE: OnStray.ignore}
_CASTS = ("to", "_to_copy", "contiguous", "clone", "alias", "detach")
_SIZED = (*MOVES, *FACTORIES, "slice_scatter")


@dataclass
class Recipe:
    lower: Callable[[Tracer, Values], Any]
    cells: list[fx.Node]  # the tensors and sizes that `lower` finds among its values
    ports: list[fx.Node] = field(default_factory=list)  # those that it reads as they are


def name_of(node: Any) -> str:
    packet = getattr(getattr(node, "target", None), "overloadpacket", None)
    return packet.__name__ if packet else ""


def recipe_for(node: Any, graph: Graph) -> Recipe:
    name = name_of(node)
    if name in ("embedding_bag", "_embedding_bag", "_embedding_bag_forward_only"):
        return _embedding_bag(node, graph)
    if name == "lookup":
        return _tables(node, graph)
    if name in ("jagged_to_padded_dense", "jagged_2d_to_dense"):
        return _padded_sequence(node, graph)
    if part := _part_of(node, "lengths"):
        lengths, features = part.args[2:4]
        return Recipe(lambda _, values: values[lengths][features].flatten(), [lengths])
    ensure(name, "it is no operator on tensors")
    inputs = [own for own in node.all_input_nodes if own not in graph.constants]
    has_sizes = any(not isinstance(own.meta["val"], Tensor) for own in inputs)
    ensure(name in _SIZED or not has_sizes, "it computes with a size")

    def lower(tracer: Tracer, values: Values) -> Any:
        args, kwargs = fx.node.map_arg((node.args, node.kwargs), values.__getitem__)
        is_made = name in FACTORIES
        return tracer.call(node.target, args, kwargs) if is_made else node.target(*args, **kwargs)

    return Recipe(lower, inputs)


def _part_of(node: Any, what: str) -> Any:
    """The node that picks features of a KeyedJaggedTensor, if `node` is their `what`."""
    position = ("values", "weights", "lengths", "offsets").index(what)
    is_item = getattr(node, "target", None) is operator.getitem and node.args[1] == position
    return node.args[0] if is_item and name_of(node.args[0]) == "features" else None


def _uncast(node: Any) -> Any:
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
        return _uncast(args[0])
    if name in ("pad", "constant_pad_nd") and list(args[1]) == [1, 0]:
        sums = _uncast(args[0]) if all(x in (None, 0, "constant") for x in args[2:]) else None
    elif name in ("cat", "concat") and len(args[0]) == 2 and _is_zero(args[0][0], graph):
        sums = _uncast(args[0][1])
    else:
        return None
    return _uncast(sums.args[0]) if sums and name_of(sums) == "cumsum" else None


def _is_zero(node: fx.Node, graph: Graph) -> bool:
    return node in graph.constants and graph.constants[node].tolist() == [0]


def _without_last(node: Any) -> Any:
    is_cut = name_of(node) == "slice" and node.args[2:] in ((0, -1), (None, -1))
    return _uncast(node.args[0]) if is_cut else None


def _bags(
    graph: Graph, ids: Any, offsets: Any, weights: Any, features: int, has_last: bool
) -> tuple[Bags, list[int]]:
    """Where a request has a lookup's ids, and which of the features there are the lookup's."""
    ids, offsets, weights = _uncast(ids), _uncast(offsets), weights and _uncast(weights)
    form = Form.offsets if has_last else Form.starts
    if not has_last and (whole := _without_last(offsets)):
        offsets, form = whole, Form.offsets
    if form == Form.offsets and (lengths := _summed(offsets, graph)):
        offsets, form = lengths, Form.lengths
    part = form != Form.starts and _part_of(offsets, form.name)
    is_keyed = part and _part_of(ids, "values") is part and len(part.args[3]) == features
    first, chosen, width = 0, list(range(features)), features
    if is_keyed and (weights is None or _part_of(weights, "weights") is part):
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


def _even_length(offsets: Any, ids: Any, has_last: bool) -> int | None:
    """The length of every bag, if `offsets` only counts up to the end of `ids`."""
    offsets = _uncast(offsets)
    if name_of(offsets) != "arange":
        return None
    settings = named_arguments(offsets)
    length, bags = settings.get("step", 1), offsets.meta["val"].shape[0] - has_last
    is_even = settings.get("start", 0) == 0 and isinstance(length, int)
    return length if is_even and is_same_size(bags * length, ids.meta["val"].shape[0]) else None


def _pooled(
    graph: Graph,
    batch: tuple[Any, Any, Any],
    has_last: bool,
    features: int,
    lookups: Callable[[Tracer], list[Lookup]],
    dtype: torch.dtype,
) -> Recipe:
    """The features' vectors side by side."""
    ids, offsets, weights = batch
    if length := _even_length(offsets, ids, has_last):

        def lower_dense(tracer: Tracer, values: Values) -> Tensor:
            bags = values[ids].view(features, -1, length)
            factors = values[weights].view(bags.shape) if weights else [None] * features
            vectors = [
                from_cells(tracer, lookup, bags[i], factors[i], dtype)
                for i, lookup in enumerate(lookups(tracer))
            ]
            return torch.cat(vectors, 1)

        return Recipe(lower_dense, [x for x in (ids, weights) if x and x not in graph.constants])
    bags, chosen = _bags(graph, ids, offsets, weights, features, has_last)

    def lower(tracer: Tracer, _: Values) -> Tensor:
        own = [
            replace(lookup, bags=bags, feature=feature, is_weighted=weights is not None)
            for lookup, feature in zip(lookups(tracer), chosen, strict=True)
        ]
        return torch.cat([from_bags(tracer, lookup, dtype) for lookup in own], 1)

    return Recipe(lower, [], _sources(bags))


def _sources(bags: Bags) -> list[Any]:
    return [port.source for port in (bags.ids, bags.bounds, bags.weights) if port]


def _constant(graph: Graph, node: fx.Node) -> Tensor:
    ensure(node in graph.constants, "its table depends on the request")
    return graph.constants[node]


def _embedding_bag(node: fx.Node, graph: Graph) -> Recipe:
    given = named_arguments(node)
    weight, padding = _constant(graph, given["weight"]), given.get("padding_idx")
    if padding is not None and name_of(node) == "embedding_bag":
        padding %= len(weight)

    def lookups(tracer: Tracer) -> list[Lookup]:
        table = plain_table(tracer, weight)
        return [Lookup(table, Combine(given["mode"]), padding=-1 if padding is None else padding)]

    batch = given["indices"], given["offsets"], given["per_sample_weights"]
    recipe = _pooled(graph, batch, given["include_last_offset"], 1, lookups, weight.dtype)
    return replace(recipe, lower=lambda *args: (recipe.lower(*args), None, None, None))


def _table_lookups(tracer: Tracer, graph: Graph, given: dict[str, Any]) -> list[Lookup]:
    features = features_of(_constant(graph, given["layout"]))
    stored = bytes_of(_constant(graph, given["weights"]), features)
    mode = _bounds.Reporter(given["bounds_check_mode"]).mode
    # The module's own name says more than that of its flat buffer.
    module = graph.names.get(given["weights"], "tables").rpartition(".")[0] or "tables"
    return [
        Lookup(
            table_of(tracer, f"{module}.{feature.table}", feature.padded_rows(stored), feature),
            (Combine.sum, Combine.mean, Combine.sum)[given["pooling_mode"]],
            on_stray=_ON_STRAY.get(mode, OnStray.refuse),
            skips_pruned=given["skip_pruned"],
        )
        for feature in features
    ]


def _tables(node: fx.Node, graph: Graph) -> Recipe:
    given, dtype = named_arguments(node), node.meta["val"].dtype
    ensure(given["pooling_mode"] != 2, "it gives a row for each id")
    batch = given["indices"], given["offsets"], given["per_sample_weights"]
    features = len(_constant(graph, given["layout"]))
    return _pooled(graph, batch, True, features, lambda t: _table_lookups(t, graph, given), dtype)


def _padded_sequence(node: Any, graph: Graph) -> Recipe:
    """A feature's embeddings, cut or padded with zeros to one length."""
    rows, offsets, length, *padding = node.args
    if isinstance(offsets, list):
        ensure(len(offsets) == 1, "it has several jagged dimensions")
        offsets, length = offsets[0], length[0]
    rows = _uncast(rows)
    is_plain = isinstance(length, int) and not any(padding) and not any(node.kwargs.values())
    ensure(name_of(rows) == "embedding" and is_plain, "there is no native padding of this kind")
    weight = _constant(graph, rows.args[0])
    bags, (feature,) = _bags(graph, rows.args[1], offsets, None, 1, True)

    def lower(tracer: Tracer, _: Values) -> Tensor:
        tracer.name = graph.layer_name(rows)
        lookup = Lookup(plain_table(tracer, weight), Combine.none, bags, feature)
        return from_bags(tracer, lookup, weight.dtype, length).view(tracer.items, length, -1)

    return Recipe(lower, [], _sources(bags))
