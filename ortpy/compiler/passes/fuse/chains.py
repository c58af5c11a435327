"""Fuses elementwise steps with each other, and into the kernel before them."""

from __future__ import annotations

from ortpy._kernels.dtypes import BOOL, FLOAT32, HALVES
from ortpy._kernels.tensor.chain import INPUT_LIMIT, INSTRUCTIONS, OPERATOR_LIMIT
from ortpy.compiler.graph.ir import Graph, Node, Value
from ortpy.compiler.lower import lower_node
from ortpy.compiler.opdef.infer import operator_of
from ortpy.compiler.ops.tensor.chains import WIDENINGS, Line
from ortpy.compiler.ops.tensor.elementwise import LOGIC


class Group:
    """Nodes that will be one step. Only the last is read from outside; earlier ones are added."""

    def __init__(self, last: Node) -> None:
        self.last = last
        self.nodes: list[Node] = []
        self.inputs: list[Value] = []

    def admit(self, node: Node, line: Line) -> bool:
        read = [x for x in line.operands if isinstance(x, Value) and not _is_number(x)]
        inputs = [x for x in dict.fromkeys(read + self.inputs) if x is not node.output]
        if len(inputs) > INPUT_LIMIT or len(self.nodes) == OPERATOR_LIMIT:
            return False
        self.nodes.insert(0, node)
        self.inputs = inputs
        return True


def fuse_chains(graph: Graph) -> None:
    lines: dict[Node, Line] = {}
    for node in graph.nodes:
        for body in node.graphs:
            fuse_chains(body)
        if line := _line_of(node, lines):
            lines[node] = line
    positions = {node: index for index, node in enumerate(graph.nodes)}
    groups = [part for group in _partition(lines, {}) for part in _split(group, lines, positions)]
    for group in groups:
        producer = max(_possible_producers(group), key=positions.__getitem__, default=None)
        if producer is not None or len(group.nodes) > 1:
            fused = _fuse(group, [lines[node] for node in group.nodes], producer)
            graph.nodes[positions[group.last]] = fused
    graph.nodes = [node for node in graph.nodes if not node.removed]


def _line_of(node: Node, lines: dict[Node, Line]) -> Line | None:
    """The node as a float32 instruction, if it is one."""
    if node.output.dtype not in (FLOAT32, BOOL) or not operator_of(node).elementwise:
        return None
    types = [value.dtype for value in node.inputs if value is not None]
    if node.op == "Cast":
        widens = types[0] in WIDENINGS and node.output.dtype == FLOAT32
        return Line("Identity", node.output, node.inputs) if widens else None
    if node.op in LOGIC:  # on its own, logic is faster over bytes
        fits = set(types) == {BOOL} and any(value.producer in lines for value in node.inputs)
    else:
        fits = types == [BOOL, FLOAT32, FLOAT32] if node.op == "Where" else set(types) == {FLOAT32}
    if not fits or node.fallback is not None:
        return None
    kernel, inputs = lower_node(node)
    if kernel.name != "Elementwise" or kernel.args[0] not in INSTRUCTIONS:
        return None
    name, numbers = kernel.args[:2]
    return Line(name, node.output, [*filter(None, inputs), *numbers])


def _is_number(value: Value) -> bool:
    return value.constant is not None and value.constant.size == 1


def _is_smaller(value: Value, output: Value) -> bool:
    """Whether the facts suggest that `value` is broadcast to reach the shape of `output`."""
    if value.shape is None or output.shape is None:
        return value.shape is not None and all(dim == 1 for dim in value.shape)
    padded = (1,) * len(output.shape) + value.shape
    pairs = zip(reversed(padded), reversed(output.shape), strict=False)
    return any(dim == 1 and wanted != 1 for dim, wanted in pairs)


def _would_repeat(node: Node, group: Group) -> bool:
    """Whether the node's result is broadcast, so that the chain would compute it many times over.

    A cast from 16 bits is cheap enough to repeat.
    """
    return node.inputs[0].dtype not in HALVES and _is_smaller(node.output, group.last.output)


def _partition(lines: dict[Node, Line], owners: dict[Node, Node]) -> list[Group]:
    """Groups nodes with their readers. Nodes of different `owners` (see `_split`) do not mix."""
    groups, group_of = [], dict[Node, Group]()
    for node, line in reversed(lines.items()):
        readers = {group_of.get(use) for use in node.output.uses}
        group = readers.pop() if len(readers) == 1 else None
        if group and node in owners and owners[node] is not owners[group.last]:
            group = None
        if not group or _would_repeat(node, group) or not group.admit(node, line):
            group = Group(node)
            group.admit(node, line)
            groups.append(group)
        group_of[node] = group
    return groups


def _split(group: Group, lines: dict[Node, Line], positions: dict[Node, int]) -> list[Group]:
    """Splits a group that reads several products, so that each can run a part as its epilogue.

    A node's owner is the latest of those products that it depends on.
    """
    owners = {producer: producer for producer in _possible_producers(group)}
    if len(owners) < 2:
        return [group]
    for node in group.nodes:
        if upstream := [owners[x.producer] for x in node.inputs if x and x.producer in owners]:
            owners[node] = max(upstream, key=positions.__getitem__)
    return _partition({node: lines[node] for node in group.nodes}, owners)


def _possible_producers(group: Group) -> list[Node]:
    output = group.last.output
    if any(value.dtype != FLOAT32 for value in (output, *group.inputs)):
        return []
    return [
        producer
        for value in group.inputs
        if (producer := value.producer) is not None
        and operator_of(producer).takes_epilogue
        and producer.fallback is None
        and len(producer.outputs) == 1
        and all(use in group.nodes for use in value.uses)
        and not _is_smaller(value, output)
    ]


def _fuse(group: Group, lines: list[Line], producer: Node | None) -> Node:
    numbers = [x for node in group.nodes for x in node.inputs if x and _is_number(x)]
    scalars: dict[Value | float, float] = {x: float(x.scalar()) for x in numbers}
    attrs = {
        "lines": [x._replace(operands=[scalars.get(y, y) for y in x.operands]) for x in lines],
        "least_rank": max((x.rank or 0 for x in numbers), default=0),
    }
    merged = [producer, *group.nodes] if producer else group.nodes
    origins = tuple(dict.fromkeys(origin for node in merged for origin in node.origins))
    for node in merged:
        node.detach()
        node.removed = True
    output = group.last.output
    if producer is None:
        return Node("ortpy.Chain", group.inputs, [output], attrs, origins)
    others = [value for value in group.inputs if value is not producer.output]
    attrs |= {
        "producer": producer,
        "chain_inputs": [producer.output, *others],
        "residuals": [value for value in others if not _is_smaller(value, output)],
    }
    return Node("ortpy.Fused", [*producer.inputs, *others], [output], attrs, origins)
