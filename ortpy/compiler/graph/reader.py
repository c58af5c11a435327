"""GraphProto to Graph: resolves names, inlines the model's functions, and closes subgraphs."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import numpy as np

from ortpy._kernels.runtime.core import RANK_LIMIT
from ortpy.compiler.graph.ir import Graph, Node, Shape, Symbol, Value
from ortpy.compiler.graph.proto import AttributeProto, Message
from ortpy.compiler.graph.tensors import Locate, read_sparse_tensor, read_tensor
from ortpy.errors import InvalidGraph
from ortpy.runtime.constant import Constant
from ortpy.runtime.labels import Origin

MAX_NESTING = 32  # of subgraphs and function calls together
MAX_NODES = 2_000_000  # after inlining, which can grow exponentially

IMPLIED_OPSETS = {"com.microsoft": 1}  # some optimisers write its operators and no import

# These operators have lists of millions of numbers, which stay arrays instead of becoming tuples.
TABULAR = "ai.onnx.ml.TreeEnsemble"
NUMBER_LISTS = {AttributeProto.INTS: "ints", AttributeProto.FLOATS: "floats"}

CONSTANT_TYPES = {
    **dict.fromkeys(("value_float", "value_floats"), np.float32),
    **dict.fromkeys(("value_int", "value_ints"), np.int64),
    **dict.fromkeys(("value_string", "value_strings"), object),
}


def read_opsets(imports: Iterable[Message]) -> dict[str, int]:
    return {_domain(entry.domain): entry.version for entry in imports}


def declare(value: Value, type_proto: Message, *, trust_shape: bool) -> None:
    """Gives a value its declared type. Only feeds are held to their declared shapes."""
    while (kind := type_proto.WhichOneof("value")) in ("sequence_type", "optional_type"):
        value.container, type_proto = True, getattr(type_proto, kind).elem_type
    if kind == "map_type":
        value.container, value.dtype = True, type_proto.map_type.value_type.tensor_type.elem_type
    elif kind is not None and kind != "opaque_type":
        tensor = getattr(type_proto, kind)
        value.dtype = tensor.elem_type
        if trust_shape and not value.container and tensor.HasField("shape"):
            if len(tensor.shape.dim) > RANK_LIMIT:
                raise InvalidGraph(f"'{value.name}' has a rank above the limit of {RANK_LIMIT}")
            value.shape = tuple(
                dim.dim_value if dim.HasField("dim_value") and dim.dim_value >= 0 else Symbol()
                for dim in tensor.shape.dim
            )


class DeclaredShapes(NamedTuple):
    """What a subgraph says of its inputs and outputs: hints, for where nothing else tells."""

    inputs: list[Shape | None]
    outputs: list[Shape | None]


def declared_shapes(body: Graph) -> DeclaredShapes:
    unknown = DeclaredShapes([None] * len(body.inputs), [None] * len(body.outputs))
    declared: DeclaredShapes = body.sink.attrs.get("declared", unknown)
    return declared


def _shapes_of(infos: Iterable[Message]) -> list[Shape | None]:
    shapes = []
    for info in infos:
        declare(value := Value(info.name), info.type, trust_shape=True)
        shapes.append(value.shape)
    return shapes


class Scope:
    """The names of one graph or function body."""

    def __init__(self, outer: Scope | None = None, caller: Scope | None = None) -> None:
        self.outer = outer
        self.graph: Scope = caller.graph if caller else self  # the one that the nodes end up in
        self.values: dict[str, Value] = {}
        self.omitted: set[str] = set()  # a function's inputs that this call leaves out
        self.captures: dict[Value, Value] = {}  # the outer scope's value, and its stand-in here

    def define(self, name: str) -> Value:
        value = Value(name)
        if name and self.values.setdefault(name, value) is not value:
            raise InvalidGraph(f"the name '{name}' is defined twice")
        return value

    def find(self, name: str, reader: object) -> Value | None:
        if name in self.values:
            return self.values[name]
        if not name or name in self.omitted:
            return None
        if self.outer is None:
            raise InvalidGraph(f"{reader} reads '{name}', which nothing defines")
        if (source := self.outer.find(name, reader)) is None:
            return None
        if source not in self.captures:
            self.captures[source] = Value(name)
        return self.captures[source]


class Context(NamedTuple):
    """What a node's meaning depends on, besides names."""

    opsets: Mapping[str, int]
    attributes: Mapping[str, Any] = {}  # of the function call that is being inlined
    prefix: str = ""  # for the names of nodes
    depth: int = 0

    def deeper(self) -> Context:
        if self.depth >= MAX_NESTING:
            raise InvalidGraph(f"subgraphs and functions nest more than {MAX_NESTING} deep")
        return self._replace(depth=self.depth + 1)


class _Body(NamedTuple):
    """A graph attribute, which is read once its node's scope is known."""

    proto: Message
    context: Context
    scope: Scope  # where it is written, which is a function's caller if it is passed as an argument


class GraphReader:
    def __init__(self, functions: Iterable[Message] = (), locate: Locate | None = None) -> None:
        self.functions = {(_domain(f.domain), f.name, f.overload): f for f in functions}
        self.locate = locate
        self.node_count = 0
        self.inlined_sizes: dict[int, int] = {}  # by the function's id

    def initializers(self, proto: Message) -> dict[str, Constant]:
        constants = {tensor.name: read_tensor(tensor, self.locate) for tensor in proto.initializer}
        for sparse in proto.sparse_initializer:
            constants[sparse.values.name] = read_sparse_tensor(sparse, self.locate)
        return constants

    def graph(
        self, proto: Message, context: Context, constants: Mapping[str, Constant], scope: Scope
    ) -> Graph:
        """An input that is named in `constants` is that constant, and no input."""
        for name, constant in constants.items():
            scope.define(name).become(constant)
        inputs = []
        for info in proto.input:
            if info.name not in constants:
                inputs.append(scope.define(info.name))
                declare(inputs[-1], info.type, trust_shape=scope.outer is None)
        nodes = self.nodes(proto.node, context, scope)
        for info in (*proto.value_info, *proto.output):
            if (value := scope.values.get(info.name)) is not None and value.producer is not None:
                declare(value, info.type, trust_shape=False)
        outputs = [scope.find(info.name, "the graph's output") for info in proto.output]
        if not all(outputs):
            raise InvalidGraph("an output of the graph has no name")
        return Graph(inputs, _in_running_order(nodes), list(filter(None, outputs)))

    def inline(
        self,
        function: Message,
        call: Message,
        inputs: list[Value | None],
        context: Context,
        caller: Scope,
    ) -> tuple[list[Node], list[Value | None]]:
        """The nodes and the results of one call, a NodeProto, of a FunctionProto."""
        given, scope = self._attributes(call.attribute, context, caller), Scope(caller=caller)
        scope.values = {n: v for n, v in zip(function.input, inputs, strict=False) if v is not None}
        scope.omitted = set(function.input) - set(scope.values)
        context = context.deeper()._replace(
            opsets={**context.opsets, **read_opsets(function.opset_import)}
        )
        defaults = self._attributes(function.attribute_proto, context, scope)
        nodes = self.nodes(function.node, context._replace(attributes=defaults | given), scope)
        names = function.output[: len(call.output)]
        return nodes, [scope.find(name, f"function {function.name}") for name in names]

    def nodes(self, protos: Message, context: Context, scope: Scope) -> list[Node]:
        self.node_count += len(protos)
        self._expect_room_for(0)
        # All outputs first, because some exporters do not write nodes in running order.
        outputs = [[scope.define(name) for name in proto.output] for proto in protos]
        nodes: list[Node] = []
        for proto, results in zip(protos, outputs, strict=True):
            # The number of a Split's outputs, named or not, says into how many parts it cuts.
            while results and not results[-1].name and proto.op_type != "Split":
                results.pop()
            if any(value.name for value in results):
                nodes += self._node(proto, results, context, scope)
        return nodes

    def _expect_room_for(self, count: int) -> None:
        if self.node_count + count > MAX_NODES:
            raise InvalidGraph(f"the model has more than {MAX_NODES:,} nodes")

    def _inlined_size(self, function: Message) -> int:
        """At least how many nodes a call brings, found without making them."""
        if id(function) not in self.inlined_sizes:
            self.inlined_sizes[id(function)] = 0  # recursion meets the limit of nesting instead
            keys = ((_domain(node.domain), node.op_type, node.overload) for node in function.node)
            sizes = [self._inlined_size(self.functions[k]) for k in keys if k in self.functions]
            self.inlined_sizes[id(function)] = len(function.node) + sum(sizes)
        return self.inlined_sizes[id(function)]

    def _node(
        self, proto: Message, outputs: list[Value], context: Context, scope: Scope
    ) -> list[Node]:
        domain, op_type = _domain(proto.domain), proto.op_type
        op = f"{domain}.{op_type}" if domain else op_type
        name = proto.name or next(value.name for value in outputs if value.name)
        origins = (Origin(op, context.prefix + name),)
        if op == "Constant":
            attributes = self._attributes(proto.attribute, context, scope)
            outputs[0].become(_constant(attributes, origins[0]))
            return []
        inputs = [scope.find(name, origins[0]) for name in proto.input]
        while inputs and inputs[-1] is None:
            inputs.pop()

        if function := self.functions.get((domain, op_type, proto.overload)):
            self._expect_room_for(self._inlined_size(function))
            context = context._replace(prefix=f"{origins[0].name}/")
            nodes, results = self.inline(function, proto, inputs, context, scope)
            if len(outputs) > len(results) or len(inputs) > len(function.input):
                raise InvalidGraph(f"{origins[0]} has more inputs or outputs than its function")
            pairs = zip(results, outputs, strict=False)
            return nodes + [Node("Identity", [a], [b], {}, origins, version=1) for a, b in pairs]

        version = context.opsets.get(domain, IMPLIED_OPSETS.get(domain))
        if version is None or domain == "ortpy" or "." in op_type:
            raise InvalidGraph(
                f"{origins[0]} is of domain '{domain}', which the model does not import"
            )
        attributes = self._attributes(proto.attribute, context, scope, op.startswith(TABULAR))
        node = Node(op, inputs, outputs, attributes, origins, version)
        if bodies := {k: body for k, body in attributes.items() if isinstance(body, _Body)}:
            self._read_bodies(node, bodies, scope)
        return [node]

    def _read_bodies(self, node: Node, bodies: dict[str, _Body], outer: Scope) -> None:
        # A graph that is passed into a function's own subgraph has no way to its outer values.
        scopes = {
            name: Scope(body.scope if body.scope.graph is outer.graph else Scope())
            for name, body in bodies.items()
        }
        for name, (proto, context, _) in bodies.items():
            constants = self.initializers(proto)
            node.attrs[name] = self.graph(proto, context.deeper(), constants, scopes[name])
            inputs = [info for info in proto.input if info.name not in constants]
            declared = DeclaredShapes(_shapes_of(inputs), _shapes_of(proto.output))
            node.attrs[name].sink.attrs["declared"] = declared
        captured = {value: None for scope in scopes.values() for value in scope.captures}
        for name, scope in scopes.items():
            node.attrs[name].inputs += [scope.captures.get(v) or Value(v.name) for v in captured]
        node.graphs, node.captured = [node.attrs[name] for name in bodies], len(captured)
        if node.op == "Loop":  # its captures must not be taken for a trip count or a condition
            node.inputs += [None] * (2 - len(node.inputs))
        node.set_inputs([*node.inputs, *captured])

    def _attributes(
        self, protos: Message, context: Context, scope: Scope, keeps_arrays: bool = False
    ) -> dict[str, Any]:
        attributes = {}
        for proto in protos:
            if proto.name.startswith("__"):  # ONNX keeps such names for the notes of tools
                continue
            if keeps_arrays and proto.type in NUMBER_LISTS and not proto.ref_attr_name:
                attributes[proto.name] = getattr(proto, NUMBER_LISTS[proto.type])
            elif not proto.ref_attr_name:
                attributes[proto.name] = self._attribute(proto, context, scope)
            elif proto.ref_attr_name in context.attributes:
                attributes[proto.name] = context.attributes[proto.ref_attr_name]
        return attributes

    def _attribute(self, proto: Message, context: Context, scope: Scope) -> Any:
        match proto.type:
            case AttributeProto.TENSOR:
                return read_tensor(proto.t, self.locate)
            case AttributeProto.TENSORS:
                return tuple(read_tensor(tensor, self.locate) for tensor in proto.tensors)
            case AttributeProto.INT:
                return proto.i
            case AttributeProto.INTS:
                return tuple(proto.ints[:])
            case AttributeProto.FLOAT:
                return proto.f
            case AttributeProto.FLOATS:
                return tuple(proto.floats[:])
            case AttributeProto.STRING:
                return proto.s.decode(errors="surrogateescape")
            case AttributeProto.STRINGS:
                # Trees repeat a few strings a million times.
                texts = {it: it.decode(errors="surrogateescape") for it in set(proto.strings)}
                return tuple(map(texts.__getitem__, proto.strings))
            case AttributeProto.GRAPH:
                return _Body(proto.g, context, scope)
            case AttributeProto.SPARSE_TENSOR:
                return read_sparse_tensor(proto.sparse_tensor, self.locate)
            case AttributeProto.TYPE_PROTO:
                declare(described := Value(), proto.tp, trust_shape=False)
                return described
        raise InvalidGraph(f"attribute '{proto.name}' has the unsupported type {proto.type}")


def _domain(name: str) -> str:
    return "" if name == "ai.onnx" else name


def _constant(attributes: dict[str, Any], origin: Origin) -> Constant:
    if len(attributes) == 1:
        ((name, value),) = attributes.items()
        if isinstance(value, Constant):
            return value
        if name in CONSTANT_TYPES:
            return Constant.of(np.array(value, CONSTANT_TYPES[name]))
    raise InvalidGraph(f"{origin} must have exactly one value attribute")


def _in_running_order(nodes: list[Node]) -> list[Node]:
    """Keeps the file's order wherever that is possible."""
    ordered: dict[Node, None] = {}
    waiting: set[Node] = set()
    stack = nodes[::-1]
    while stack:
        node = stack[-1]
        needed = [v.producer for v in node.inputs if v and v.producer and v.producer not in ordered]
        if not needed:
            ordered[stack.pop()] = None
        elif node in waiting:
            raise InvalidGraph(f"the graph has a cycle through {node}")
        else:
            waiting.add(node)
            stack += needed
    return list(ordered)
