"""Says what a graph node needs in order to become steps, and how it then does."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor, fx

from fbgemm_gpu.deploy._lowering import pointwise, products, windows  # noqa: F401
from fbgemm_gpu.deploy._lowering.bags import bags_for, bags_of, even_length, is_from_sizes
from fbgemm_gpu.deploy._lowering.cells import Tracer, ensure
from fbgemm_gpu.deploy._lowering.export import (
    Graph,
    example_size,
    is_fixed,
    is_same_size,
    name_of,
    named_arguments,
)
from fbgemm_gpu.deploy._lowering.layout import FACTORIES, MOVES
from fbgemm_gpu.deploy._lowering.lookups import (
    for_each_item,
    from_bags,
    from_cells,
    plain_table,
    shared,
)
from fbgemm_gpu.deploy._lowering.parts import Part, part_of, uncast
from fbgemm_gpu.deploy._plan.steps import Arithmetic, Bags, Combine, Ids, Kind, Lookup, OnStray
from fbgemm_gpu.deploy._plan.weights import Table
from fbgemm_gpu.ops.rowmap._index import LAST_SLOT
from fbgemm_gpu.ops.tbe import _bounds
from fbgemm_gpu.ops.tbe._layout import bytes_of, features_of
from fbgemm_gpu.ops.tbe._plan import UNPOOLED

Values = Mapping[fx.Node, Any]
_ON_STRAY = {_bounds.WARNING: OnStray.report, _bounds.IGNORE: OnStray.ignore}
_SIZED = (*MOVES, *FACTORIES, "slice_scatter")


@dataclass
class Recipe:
    lower: Callable[[Tracer, Values], Any]
    cells: list[fx.Node]  # the tensors and sizes that `lower` finds among its values
    ports: list[fx.Node] = field(default_factory=list)  # those that it reads as they are


def recipe_for(node: Any, graph: Graph) -> Recipe:
    name, part = name_of(node), part_of(node, graph.constants)
    if part and part.what == "lengths":
        lengths, shape = (
            part.source[2],
            [int(n) if is_fixed(n) else -1 for n in node.meta["val"].shape],
        )
        return Recipe(lambda _, values: values[lengths][part.features].view(shape), [lengths])
    if part and part.what in ("values", "rows") and (recipe := _even_features(node, part, graph)):
        return recipe
    if name in ("embedding_bag", "_embedding_bag", "_embedding_bag_forward_only"):
        return _embedding_bag(node, graph)
    if name in ("lookup", "_rowmap_lookup"):
        return _tables(node, graph)
    if name in ("jagged_to_padded_dense", "jagged_to_padded_dense_forward", "jagged_2d_to_dense"):
        return _padded_sequence(node, graph)
    ensure(name, "it is no operator on tensors")
    inputs = [own for own in node.all_input_nodes if own not in graph.constants]
    counters = [own for own in inputs[1:] if name == "index" and _counts_items(own, inputs[0])]
    inputs = [own for own in inputs if own not in counters]
    has_sizes = any(not isinstance(own.meta["val"], Tensor) for own in inputs)
    ensure(name in _SIZED or not has_sizes, "it computes with a size")

    def lower(tracer: Tracer, values: Values) -> Any:
        def value_of(own: fx.Node) -> Any:
            if own not in counters:
                return values[own]
            return torch.arange(tracer.items).view(
                [int(n) if is_fixed(n) else -1 for n in own.meta["val"].shape]
            )

        args, kwargs = fx.node.map_arg((node.args, node.kwargs), value_of)
        is_made = name in FACTORIES
        return tracer.call(node.target, args, kwargs) if is_made else node.target(*args, **kwargs)

    return Recipe(lower, inputs)


def _counts_items(index: Any, data: fx.Node) -> bool:
    """Whether `index` is ``arange(len(data))``, with any more dimensions of 1."""
    while name_of(index) in ("unsqueeze", "view", "reshape", "to", "_to_copy"):
        index = index.args[0]
    size = data.meta["val"].shape[0]
    is_range = name_of(index) == "arange" and len(index.args) == 1 and not is_fixed(size)
    return is_range and is_same_size(index.meta["val"].shape[0], size)


def _even_features(node: fx.Node, part: Part, graph: Graph) -> Recipe | None:
    """The ids or rows of features that the model takes to have equally many for each item."""
    size, items = node.meta["val"].shape[0], example_size(part.source[2].meta["val"].shape[1])
    ratios = {
        own: size.node.expr / batch.node.expr / len(part.entries)
        for own in graph.inputs
        for batch in own.meta["val"].shape
        if own not in part.source[:2] and example_size(batch) == items
        if not is_fixed(batch) and not is_fixed(size)
    }
    sizing, count = next(((own, int(x)) for own, x in ratios.items() if x.is_Integer), (None, 0))
    if sizing is None:
        return None
    dtype, bags = node.meta["val"].dtype, bags_of(part)

    def lower(tracer: Tracer, _: Values) -> Tensor:
        results = []
        for feature, changes, origin in part.entries:
            step = tracer.steps.add(Kind.ids, Ids(bags, feature), [], count, True)
            ids = for_each_item(tracer, step, torch.int64).flatten()
            for op, operand in zip(changes[::2], changes[1::2], strict=True):
                ids = pointwise.apply(tracer, Arithmetic(op).name, torch.int64, ids, operand)
            lookup = origin and _row_lookup(tracer, origin, graph)
            results.append(from_cells(tracer, lookup, ids[:, None], None, dtype) if lookup else ids)
        return torch.cat(results).to(dtype)

    return Recipe(lower, [sizing], _sources(bags))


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
    if length := even_length(offsets, ids, has_last):

        def lower_dense(tracer: Tracer, values: Values) -> Tensor:
            bags = values[ids].view(features, -1, length)
            factors = values[weights].view(bags.shape) if weights else [None] * features
            vectors = [
                from_cells(tracer, lookup, bags[i], factors[i], dtype)
                for i, lookup in enumerate(lookups(tracer))
            ]
            return torch.cat(vectors, 1)

        return Recipe(lower_dense, [x for x in (ids, weights) if x and x not in graph.constants])
    bags, entries = bags_for(graph, ids, offsets, weights, features, has_last)

    def lower(tracer: Tracer, _: Values) -> Tensor:
        vectors = []
        for lookup, (feature, changes, origin) in zip(lookups(tracer), entries, strict=True):
            own = replace(
                lookup, bags=bags, feature=feature, changes=changes, is_weighted=bool(weights)
            )
            vectors.append(from_bags(tracer, own, dtype, 1, graph.constants.get(origin)))
        return torch.cat(vectors, 1)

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
        table = graph.name_table(plain_table(tracer, weight))
        return [Lookup(table, Combine(given["mode"]), padding=-1 if padding is None else padding)]

    batch = given["indices"], given["offsets"], given["per_sample_weights"]
    recipe = _pooled(graph, batch, given["include_last_offset"], 1, lookups, weight.dtype)
    return replace(recipe, lower=lambda *args: (recipe.lower(*args), None, None, None))


def _table_lookups(tracer: Tracer, node: Any, graph: Graph) -> list[Lookup]:
    given = named_arguments(node)
    features, module = features_of(_constant(graph, given["layout"])), graph.module_name(node)
    combine = Combine.mean if given["pooling_mode"] == Combine.mean else Combine.sum
    if "map" in given:
        counts, index, headers, rows, *_ = (_constant(graph, own) for own in given["map"])
        end = int(counts[LAST_SLOT]) + 1
        ensure(len(set(features)) == 1, "its map holds several tables")
        feature = features[0]._replace(offset=0, rows=end, stride=rows.shape[1])
        table = Table(module, None, rows[:end], feature, (counts, index, headers[:end]))
        return [Lookup(shared(tracer, table), combine)] * len(features)
    stored = bytes_of(_constant(graph, given["weights"]), features)
    on_stray = _ON_STRAY.get(_bounds.Reporter(given["bounds_check_mode"]).mode, OnStray.refuse)
    tables = [Table(module, own.table, own.padded_rows(stored), own) for own in features]
    rules = {"on_stray": on_stray, "skips_pruned": given["skip_pruned"]}
    return [Lookup(shared(tracer, table), combine, **rules) for table in tables]


def _tables(node: Any, graph: Graph) -> Recipe:
    """This library's own operators, on fixed tables or on a row map."""
    given, dtype = named_arguments(node), node.meta["val"].dtype
    ids, offsets = given.get("indices") or given["ids"], given["offsets"]
    features = len(_constant(graph, given["layout"]))

    def lookups(tracer: Tracer) -> list[Lookup]:
        return _table_lookups(tracer, node, graph)

    if given["pooling_mode"] != UNPOOLED:
        batch = ids, offsets, given["per_sample_weights"]
        return _pooled(graph, batch, True, features, lookups, dtype)
    ensure(features == 1 and is_from_sizes(offsets, graph), "it gives a row for each id of a bag")

    def lower(tracer: Tracer, values: Values) -> Tensor:
        return from_cells(tracer, lookups(tracer)[0], values[ids][:, None], None, dtype)

    return Recipe(lower, [ids])


def _padded_sequence(node: Any, graph: Graph) -> Recipe:
    """A feature's embeddings, cut or padded with zeros to one length."""
    rows, offsets, length, *padding = node.args
    if isinstance(offsets, list):
        ensure(len(offsets) == 1, "it has several jagged dimensions")
        offsets, length = offsets[0], length[0]
    is_plain = isinstance(length, int) and not any(padding) and not any(node.kwargs.values())
    ensure(is_plain, "there is no native padding of this kind")
    part, origin = part_of(rows, graph.constants), (uncast(rows), 0)
    if (
        part
        and part.what == "rows"
        and part.has_features_of(part_of(offsets, graph.constants), "offsets")
    ):
        bags, entries, origin = bags_of(part), list(part.entries), part.entries[0].origin
    else:
        given = named_arguments(origin[0]) if name_of(origin[0]) else {}
        is_rows = name_of(origin[0]) == "embedding" or (
            given.get("pooling_mode") == UNPOOLED and len(_constant(graph, given["layout"])) == 1
        )
        ensure(is_rows, "it pads something other than a table's rows")
        bags, entries = bags_for(
            graph, given.get("indices") or given["ids"], offsets, None, 1, True
        )
    ensure(len(entries) == 1, "it pads several features")

    def lower(tracer: Tracer, _: Values) -> Tensor:
        where: Any = {"bags": bags, "feature": entries[0].feature, "changes": entries[0].changes}
        lookup = replace(_row_lookup(tracer, origin, graph), combine=Combine.none, **where)
        vectors = from_bags(tracer, lookup, node.meta["val"].dtype, length)
        return vectors.view(tracer.items, length, -1)

    return Recipe(lower, [], _sources(bags))


def _row_lookup(tracer: Tracer, origin: tuple[Any, int], graph: Graph) -> Lookup:
    """Of a node that gives a row for each id, and one of its features."""
    node, feature = origin
    tracer.name = graph.layer_name(node)
    if name_of(node) == "embedding":
        return Lookup(plain_table(tracer, _constant(graph, node.args[0])), Combine.sum)
    return _table_lookups(tracer, node, graph)[feature]
