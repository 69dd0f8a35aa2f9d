"""Exports a model as a functional graph of flat tensors that holds for any batch size."""

import builtins
import importlib
import io
import operator
import warnings
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext, redirect_stderr
from dataclasses import dataclass, field
from functools import partial
from typing import Any
from unittest import mock

import torch
from torch import Tensor, fx, nn
from torch.export import Dim, ExportedProgram
from torch.export.graph_signature import InputKind, OutputKind
from torch.fx.experimental.symbolic_shapes import statically_known_true

from fbgemm_gpu.deploy._lowering import operators  # noqa: F401
from fbgemm_gpu.deploy._lowering.cells import ensure
from fbgemm_gpu.deploy._lowering.known import KnownValues
from fbgemm_gpu.deploy._serving.trees import Tree, tree_of
from fbgemm_gpu.nn import EmbeddingBagCollection

_TABLE_OPERATORS = ("_tbe_lookup", "_tbe_fused_lookup", "_tbe_differentiable_lookup")
# What only checks that which the operators themselves check.
_CHECKS = ("_assert_scalar", "_assert_tensor_metadata", "sym_constrain_range")
_WRAPPERS = "model.model."
_TRIED_BATCHES = (*range(2, 66), 100, 127, 128, 1000, 4097, 1 << 20)


@dataclass
class Graph:
    nodes: list[fx.Node]
    inputs: list[fx.Node]
    outputs: list[Any]
    result: Tree
    constants: dict[fx.Node, Any]
    names: dict[fx.Node, str]  # for each constant, of the largest tensor that it comes from
    positional: set[int]  # the inputs that begin a KeyedJaggedTensor whose order may matter
    prefix: str = ""  # of every name, where the model is a part of another
    # By address, each table of a collection: that module's path, and the table's number in a delta.
    collected: dict[int, tuple[str, int]] = field(default_factory=dict)

    def module_name(self, node: fx.Node) -> str:
        """The path of the module that made a node."""
        stack = [("", None), *node.meta.get("nn_module_stack", {}).values()]
        return self._path(stack[-1][0])

    def _path(self, wrapped: str) -> str:
        return (self.prefix + f"{wrapped}.".removeprefix(_WRAPPERS))[:-1]

    def name_table(self, table: Any) -> Any:
        """Gives a collection's table the name by which deltas find it."""
        if place := self.collected.get(table.rows.data_ptr()):
            table.module, table.number = self._path(place[0]), place[1]
        return table

    def layer_name(self, node: fx.Node) -> str:
        if name_of(node) in ("lookup", "_rowmap_lookup"):
            return self.module_name(node)
        named = [own for own in node.all_input_nodes if own in self.names]
        largest = max(named, key=lambda own: _size(self.constants[own]), default=None)
        return f".{self.names[largest]}".removesuffix(".weight")[1:] if largest else node.name


def name_of(node: Any) -> str:
    packet = getattr(getattr(node, "target", None), "overloadpacket", None)
    return packet.__name__ if packet else ""


def _size(value: Any) -> int:
    return value.numel() if isinstance(value, Tensor) else 0


def example_size(size: Any) -> int | None:
    """None for a size that depends on a request's values."""
    if isinstance(size, int):
        return size
    # Its own hint would miss a size that was only later found to follow the batch's.
    sizes = size.node.shape_env
    value = size.node.expr.xreplace(getattr(sizes, "backed_var_to_val", None) or sizes.var_to_val)
    return None if getattr(value, "free_symbols", None) else int(value)


def is_fixed(size: Any) -> bool:
    return isinstance(size, int) or bool(size.node.expr.is_number)


def is_same_size(a: Any, b: Any) -> bool:
    return bool(statically_known_true(a == b))


def named_arguments(node: Any) -> dict[str, Any]:
    schema = node.target._schema.arguments
    defaults = {own.name: own.default_value for own in schema}
    return defaults | dict(zip((own.name for own in schema), node.args, strict=False)) | node.kwargs


def _traced(made: dict[int, Any], tree: Tree, values: Tensor, lengths: Tensor, weights: Any) -> Any:
    from fbgemm_gpu.deploy._lowering.keyed import TracedFeatures

    chosen = list(range(len(tree.data)))
    made[tree.first] = TracedFeatures(tree.data, (values, weights, lengths), chosen, False)
    return made[tree.first]


def _features_traced(signature: Tree) -> AbstractContextManager[None]:
    if all(own.kind != "keyed" for own in signature.walk()):
        return nullcontext()
    from fbgemm_gpu.deploy._lowering.keyed import all_traced

    return all_traced()


def _tensors_of(model: nn.Module) -> dict[tuple[str, str], Tensor]:
    return {
        (path, name): value
        for path, module in model.named_modules()
        for held in (module._parameters, module._buffers, vars(module))
        for name, value in held.items()
        if isinstance(value, Tensor)
    }


class _Flat(nn.Module):
    def __init__(self, model: nn.Module, signature: Tree) -> None:
        super().__init__()
        self.model = model
        # In a function, since the exporter undoes what `forward` assigns.
        seen: dict[str, Any] = {}
        real = _tensors_of(model)
        self.signature, self.seen, self.real = lambda: signature, lambda: seen, lambda: real

    def forward(self, *tensors: Tensor) -> Any:
        keyed: dict[int, Any] = {}
        arguments = self.signature().rebuilt(tensors, partial(_traced, keyed))
        flat: list[Tensor] = []
        real, shown = self.real(), _tensors_of(self.model)
        with KnownValues((shown[key], real[key]) for key in real.keys() & shown.keys()):
            result = self.model(arguments)
        self.seen().update(keyed=keyed, result=tree_of(result, "output", flat))
        return tuple(flat)


@contextmanager
def _symbolic_len() -> Iterator[None]:
    """`len` must return an int, and so would fix the batch size of any model that calls it."""
    # The compiler lists the builtins as it is imported, and would never know the real one.
    importlib.import_module("torch._dynamo")
    plain = builtins.len

    def symbolic(value: Any) -> Any:
        return value.shape[0] if isinstance(value, Tensor) and value.dim() else plain(value)

    with mock.patch.object(builtins, "len", symbolic):
        yield


def export(
    model: nn.Module, signature: Tree, tensors: Sequence[Tensor], batch: int, may_be_one: bool
) -> Graph:
    """Raises `Unsupported`, or whatever the exporter does."""
    flat = _Flat(model, signature)
    varying = [signature.batch_dims(number, own, batch) for number, own in enumerate(tensors)]
    shapes = tuple(dict.fromkeys(dims, Dim.AUTO) for dims in varying)
    sizes_config: Any = torch.fx.experimental._config
    with torch.no_grad(), sizes_config.patch(backed_size_oblivious=may_be_one):
        # The exporter prints the graph so far when it gives up, which here is no failure.
        with _symbolic_len(), _features_traced(signature), redirect_stderr(io.StringIO()):
            program = torch.export.export(
                flat, tuple(tensors), dynamic_shapes=(shapes,), strict=False
            )
        _check_sizes(program, batch)
        _simplify(program)
        if any(map(_needs_functionalizing, program.graph.nodes)):
            with warnings.catch_warnings():
                warnings.simplefilter("ignore", FutureWarning)  # of PyTorch's own calls
                program = program.run_decompositions({})
            _simplify(program)
        graph = _graph_of(program, flat.seen())
    for path, module in flat.named_modules():
        if isinstance(module, EmbeddingBagCollection):
            for number, name in enumerate(sorted(set(module.features.values()))):
                graph.collected[module.table(name).data_ptr()] = path, number
    return graph


def _check_sizes(program: ExportedProgram, batch: int) -> None:
    """The exporter follows the branches that the example takes, and notes which sizes do so."""
    names = program.graph_signature.user_inputs
    sizes = [n for own in program.graph.nodes if own.name in names for n in own.meta["val"].shape]
    symbols = [size for size in sizes if not is_fixed(size)]
    results = [own.meta["val"] for own in program.graph.output_node().all_input_nodes]
    varies = any(not is_fixed(size) for result in results for size in result.shape)
    is_lost = not varies and any(is_fixed(size) and size == batch for size in sizes)
    ensure(symbols and not is_lost, "its code fixes the batch size")
    environment = symbols[0].node.shape_env
    hints = {own.node.expr: own.node.hint for own in symbols}
    for guard in (environment.replace(own.expr) for own in environment.guards):
        if len(guard.free_symbols) == 1 and (symbol := min(guard.free_symbols)) in hints:
            per_item, rest = divmod(hints[symbol], batch)
            tried = (max(per_item, 1) * items + rest for items in _TRIED_BATCHES)
            holds = all(guard.xreplace({symbol: size}) for size in tried)
            ensure(holds, f"its code branches on a size: {guard}")


def _simplify(program: ExportedProgram) -> None:
    graph = program.graph
    for table in graph.find_nodes(op="placeholder"):
        _renormalize_once(table)
    for node in list(graph.nodes):
        name = name_of(node)
        if name.startswith(_CHECKS):
            graph.erase_node(node)
        elif "dropout" in name and named_arguments(node).get("train") is False:
            if isinstance(node.meta["val"], Tensor):
                node.replace_all_uses_with(node.args[0])
                graph.erase_node(node)
        elif (
            name in _TABLE_OPERATORS and (given := named_arguments(node)).get("batch_sizes") is None
        ):
            given = {"skip_pruned": False, "width": node.meta["val"].shape[1]} | given
            node.target, node.kwargs = torch.ops.fbgemm_deploy.lookup.default, {}
            node.args = tuple(given[own.name] for own in node.target._schema.arguments)
    graph.eliminate_dead_code()
    program.graph_module.recompile()


def _renormalize_once(table: Any) -> None:
    """`max_norm` shrinks rows as they are looked up, which gives what shrinking them all does."""
    views = [own for own in table.users if name_of(own) == "detach"]
    writes = [user for own in views for user in own.users]
    if {name_of(own) for own in writes} != {"embedding_renorm_"}:
        return
    lookups = [own for own in table.users if own not in views]
    limits = {own.args[2:] for own in writes}
    is_each = len(lookups) == len(writes) and all("embedding" in name_of(x) for x in lookups)
    if len(limits) == 1 and is_each and not any(own.users for own in writes):
        (limit, power), graph = limits.pop(), table.graph
        with graph.inserting_before(min(views)):
            shrunk = graph.call_function(torch.ops.aten.renorm.default, (table, power, 0, limit))
        shrunk.meta = dict(table.meta)
        for own in lookups:
            own.replace_input_with(table, shrunk)
        for own in writes:
            graph.erase_node(own)


def _needs_functionalizing(node: fx.Node) -> bool:
    schema = getattr(node.target, "_schema", None)
    is_block = isinstance(node.target, torch._ops.HigherOrderOperator)
    return is_block or (schema is not None and schema.is_mutable)


def _graph_of(program: ExportedProgram, seen: dict[str, Any]) -> Graph:
    specs, state = program.graph_signature, {**program.state_dict, **program.constants}
    outputs = []
    for spec, value in zip(specs.output_specs, program.graph.output_node().args[0], strict=True):
        is_harmless = spec.kind in (OutputKind.USER_OUTPUT, OutputKind.USER_INPUT_MUTATION)
        ensure(is_harmless, f"each call changes {str(spec.target).removeprefix(_WRAPPERS)}")
        outputs += [value] * (spec.kind == OutputKind.USER_OUTPUT)
    graph = Graph([], [], outputs, seen["result"], {}, {}, set())
    for spec, node in zip(specs.input_specs, program.graph.nodes, strict=False):
        if spec.kind == InputKind.USER_INPUT:
            graph.inputs.append(node)
        else:
            value = state[str(spec.target)]
            graph.constants[node] = value.detach() if isinstance(value, Tensor) else value
            graph.names[node] = str(spec.target).removeprefix(_WRAPPERS)
    for node in program.graph.nodes:
        if node.op == "get_attr":
            graph.constants[node] = operator.attrgetter(node.target)(program.graph_module)
        elif node.op == "call_function" and not _folded(node, graph):
            graph.nodes.append(node)
    for number, features in seen["keyed"].items():
        is_read_whole = any(not own.args[4] for own in graph.inputs[number].users)
        if features.is_read_by_position or is_read_whole:
            graph.positional.add(number)
    return graph


def _folded(node: Any, graph: Graph) -> bool:
    """Computes a node now, if no request can change it."""
    value, known = node.meta.get("val"), graph.constants
    if isinstance(value, int | torch.SymInt) and is_fixed(value):
        known[node] = int(value)
        return True
    inputs = node.all_input_nodes
    if str(node.target).startswith("aten.new_") and all(own in known for own in inputs[1:]):
        known = known | {inputs[0]: torch.empty(0, dtype=inputs[0].meta["val"].dtype)}
    is_random = torch.Tag.nondeterministic_seeded in getattr(node.target, "tags", ())
    is_foreign = getattr(node.target, "namespace", "aten") not in (
        "aten",
        "fbgemm",
        "fbgemm_deploy",
    )
    if is_random or is_foreign or value is None or not all(own in known for own in inputs):
        return False
    args, kwargs = fx.node.map_arg((node.args, node.kwargs), known.__getitem__)
    graph.constants[node] = node.target(*args, **kwargs)
    if any(own in graph.names for own in inputs):
        graph.names[node] = graph.layer_name(node)
    return True
