"""Graph to Program: picks each node's kernel, and numbers the values' slots."""

from __future__ import annotations

from typing import Any

from ortpy._kernels.runtime.program import NO_OPERAND, Program, constant_operand
from ortpy.compiler.graph.ir import Graph, Node, Value
from ortpy.compiler.opdef.infer import blame, operator_of
from ortpy.compiler.opdef.registry import Step
from ortpy.runtime.labels import Label, Operand


def lower(graph: Graph) -> Program:
    steps = [step_of(node) for node in graph.nodes]
    last_reader = {value: index for index, step in enumerate(steps) for value in step.inputs}
    last_reader.update(dict.fromkeys(graph.outputs, len(steps)))

    slots = {value: slot for slot, value in enumerate(graph.inputs)}
    slot_count, free_slots = len(slots), list[int]()
    constants: dict[object, int] = {}
    arrays: list[Any] = []

    def operand(value: Value | None) -> int:
        if value is None:
            return NO_OPERAND
        if (constant := value.constant) is None:
            return slots[value]
        if constant not in constants:
            constants[constant] = constant_operand(len(arrays))
            arrays.append(constant.shared("operand", constant.array))
        return constants[constant]

    records = []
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
        records.append((step.kernel, _label(node, step), inputs, outputs, released))
    results = [operand(value) for value in graph.outputs]
    return Program(records, arrays, len(graph.inputs), results, slot_count)


def step_of(node: Node) -> Step:
    """A subgraph reaches its operator's function as a Graph whose `program` is set."""
    for graph in node.graphs:
        graph.program = lower(graph)
    with blame(node):
        made = operator_of(node).call(node)
    step = made if isinstance(made, Step) else Step(made, node.inputs)
    if node.fallback is not None:
        # The fallback is called with the kernel's inputs; it has its own hold on any constant.
        stand_ins: dict[Value | None, list[Value]] = {}
        for value, stand_in in zip(node.inputs, node.fallback.inputs, strict=True):
            stand_ins.setdefault(value, []).append(stand_in)
            stand_in.producer = value and value.producer  # for messages, like the origins
        for inner in node.fallback.nodes:
            inner.origins = node.origins[:1]
        node.fallback.inputs = [(stand_ins.get(value) or [Value()]).pop(0) for value in step.inputs]
        step.kernel.fallback = lower(node.fallback)
    return step


def _label(node: Node, step: Step) -> Label:
    principal = node.attrs.get("producer", node)  # of a kernel that has taken an epilogue
    signature = operator_of(principal).signature
    roles = {value: index for index, value in reversed(list(enumerate(node.inputs)))}
    operands = [
        None
        if value is None
        else Operand(
            signature.role(index if step.inputs is node.inputs else roles.get(value, index)),
            value.name,
            value.producer.origins[0] if value.producer and value.producer.origins else None,
            value.constant is not None,
        )
        for index, value in enumerate(step.inputs)
    ]
    return Label(principal.op, node.origins, operands, [value.name for value in node.outputs])
