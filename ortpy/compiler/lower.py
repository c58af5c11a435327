"""Graph to Plan: picks each node's kernel, and numbers the values' slots."""

from __future__ import annotations

from ortpy._kernels.runtime.program import NO_OPERAND, constant_operand
from ortpy.compiler.graph.ir import Fact, Graph, Node, Value
from ortpy.compiler.opdef.infer import learn, operator_of
from ortpy.compiler.opdef.registry import Lowered
from ortpy.errors import InvalidArgument
from ortpy.runtime.constant import Constant
from ortpy.runtime.labels import ChannelsLast, Label, Operand, Origin, blame
from ortpy.runtime.plan import NodeRecord, Plan, Recipe, Step, ValueRecord

# The operands of channels-last kernels that keep the order of axes that the model gives them.
UNMOVED_ROLES = ("weights", "grid")


def lower(graph: Graph, *, is_body: bool = False) -> Plan:
    steps = list(map(_lower_or_refuse if is_body else lower_node, graph.nodes))
    last_reader = {value: index for index, step in enumerate(steps) for value in step.inputs}
    last_reader.update(dict.fromkeys(graph.outputs, len(steps)))

    slots = {value: slot for slot, value in enumerate(graph.inputs)}
    slot_count, free_slots = len(slots), list[int]()
    constants: dict[Constant, int] = {}

    def operand(value: Value | None) -> int:
        if value is None:
            return NO_OPERAND
        if (constant := value.constant) is None:
            return slots[value]
        return constants.setdefault(constant, constant_operand(len(constants)))

    planned = []
    for index, (node, step) in enumerate(zip(graph.nodes, steps, strict=True)):
        inputs = [operand(value) for value in step.inputs]
        for value in node.outputs:
            slots[value] = free_slots.pop() if free_slots else slot_count
            slot_count = max(slot_count, slots[value] + 1)
        released = [
            slots[value]
            for value in dict.fromkeys((*step.inputs, *node.outputs))
            if value in slots and value is not None and last_reader.get(value, index) == index
        ]
        free_slots += released
        outputs = [slots[value] for value in node.outputs]
        planned.append(Step(step.kernel, inputs, outputs, released, _fallback(node, step)))
    results = [operand(value) for value in graph.outputs]
    labels = list(map(_label, graph.nodes, steps))
    return Plan(planned, labels, list(constants), len(graph.inputs), results, slot_count)


def lower_node(node: Node) -> Lowered:
    """A subgraph reaches its operator's function as a Graph whose `plan` is set."""
    for graph in node.graphs:
        graph.plan = lower(graph, is_body=True)
    with blame(node):
        made = operator_of(node).call(node)
    lowered = made if isinstance(made, Lowered) else Lowered(made, node.inputs)
    if lowered.kernel.name == "NumpyKernel":
        inputs = [value and _record(value) for value in node.inputs]
        outputs = list(map(_record, node.outputs))
        lowered.kernel.node = NodeRecord(node.op, node.version, node.attrs, inputs, outputs)
    return lowered


def _lower_or_refuse(node: Node) -> Lowered:
    """A body may never run, so operands that do not fit must not keep the model from loading."""
    try:
        return lower_node(node)
    except InvalidArgument as error:
        return Lowered(Recipe("Refusal", str(error).removeprefix(f"{node}: ")), node.inputs)


def _record(value: Value) -> ValueRecord:
    shape = (
        None
        if value.shape is None
        else tuple(d if isinstance(d, int) else None for d in value.shape)
    )
    return ValueRecord(value.dtype, shape, value.container, value.constant)


def lower_again(record: NodeRecord) -> Recipe:
    """For a step that runs in Python: a stored plan cannot hold its function."""

    def value_of(known: ValueRecord) -> Value:
        value = Value.of(known.constant) if known.constant else Value()
        learn(value, Fact(known.dtype, known.shape, known.container))
        return value

    inputs = [known and value_of(known) for known in record.inputs]
    outputs = list(map(value_of, record.outputs))
    return lower_node(Node(record.op, inputs, outputs, record.attrs, (), record.version)).kernel


def _fallback(node: Node, step: Lowered) -> Plan | None:
    """It is called with the kernel's inputs, and has its own hold on any constant."""
    if node.fallback is None:
        return None
    stand_ins: dict[Value | None, list[Value]] = {}
    for value, stand_in in zip(node.inputs, node.fallback.inputs, strict=True):
        stand_ins.setdefault(value, []).append(stand_in)
        stand_in.producer = value and value.producer  # so that errors can name it
    for inner in node.fallback.nodes:
        inner.origins = node.origins[:1]
    node.fallback.inputs = [(stand_ins.get(value) or [Value()]).pop(0) for value in step.inputs]
    return lower(node.fallback)


def _label(node: Node, step: Lowered) -> Label:
    principal = node.attrs.get("producer", node)  # of a kernel that has taken an epilogue
    signature = operator_of(principal).signature
    roles = {value: index for index, value in reversed(list(enumerate(node.inputs)))}
    is_moved = bool(node.origins) and type(node.origins[0]) is ChannelsLast

    def operand(index: int, value: Value) -> Operand:
        role = signature.role(index if step.inputs is node.inputs else roles.get(value, index))
        is_image = is_moved and role not in UNMOVED_ROLES and node.op != "Transpose"
        source = value
        while (maker := source.made_by("Transpose")) and maker.origins[:1] == node.origins[:1]:
            source = maker.inputs[0]  # as the model's node reads it
        makers = source.producer.origins if source.producer else ()
        producer = Origin(*makers[0]) if makers else None
        return Operand(role, source.name, producer, source.constant is not None, is_image)

    operands = [operand(i, value) if value else None for i, value in enumerate(step.inputs)]
    origins = tuple(Origin(*origin) for origin in node.origins)
    return Label(principal.op, origins, operands, [value.name for value in node.outputs])
