"""Takes out of a Loop or a Scan whatever is the same in all its iterations."""

from __future__ import annotations

from typing import Any

from ortpy.compiler.graph.ir import Graph, Node, Value
from ortpy.compiler.graph.reader import DeclaredShapes, declared_shapes
from ortpy.compiler.opdef.bodies import captured_inputs, own_inputs, write_with_body
from ortpy.compiler.opdef.builder import Builder
from ortpy.compiler.opdef.infer import operator_of
from ortpy.compiler.passes.rewrite import Results, Rules

rules = Rules()


@rules.on("Loop", "Scan")
def capture_unchanged_state(g: Builder, node: Node) -> Results:
    """TensorFlow's loops carry their weights. As outer values, constant ones are packed once."""
    body, own = node.attrs["body"], own_inputs(node)
    # A Loop's state comes after the trip count and the condition, and its body returns the latter.
    first_input, first_output = (2, 1) if node.op == "Loop" else (0, 0)
    carried = len(own) - first_input - node.attrs.get("num_scan_inputs", 0)
    same = [
        index
        for index in range(carried)
        if body.outputs[first_output + index] is body.inputs[first_input + index]
    ]
    if not same:
        return None
    starts = {index: own[first_input + index] for index in same}
    stand_ins = [body.inputs[first_input + index] for index in same]

    def without_same(values: list[Any], first: int) -> list[Any]:
        return [value for index, value in enumerate(values, -first) if index not in starts]

    declared = declared_shapes(body)
    body.sink.attrs["declared"] = DeclaredShapes(
        without_same(declared.inputs, first_input), without_same(declared.outputs, first_output)
    )
    body.inputs = without_same(body.inputs, first_input) + stand_ins
    body.sink.set_inputs(without_same(body.outputs, first_output))
    inputs = [*without_same(own, first_input), *captured_inputs(node), *starts.values()]
    outputs: list[Value] = []
    if count := len(without_same(node.outputs, 0)):
        captured = node.captured + len(same)
        outputs = write_with_body(g, node.op, count, inputs, captured, **node.attrs)[::-1]
    return [starts.get(index) or outputs.pop() for index in range(len(node.outputs))]


def hoist_invariants(graph: Graph) -> None:
    """The last pass: it gives a node a second graph, which only the lowering knows of.

    That prologue runs only if the body does, so a step cannot fail where it would not have run.
    """
    for node in graph.nodes:
        for body in node.graphs:
            hoist_invariants(body)
        if node.op in ("Loop", "Scan") and node.captured:
            _split_off_prologue(node)


def _split_off_prologue(node: Node) -> None:
    (body,) = node.graphs
    captures, hoisted, kept = body.inputs[-node.captured :], list[Node](), list[Node]()
    invariant = set(captures)
    for step in body.nodes:
        varies = any(
            value and not value.constant and value not in invariant for value in step.inputs
        )
        if varies or _is_random(step):
            kept.append(step)
        else:
            hoisted.append(step)
            invariant.update(step.outputs)
    if hoisted:
        read = (value for step in (*kept, body.sink) for value in step.inputs)
        passed = [value for value in dict.fromkeys(read) if value in invariant]
        body.inputs, body.nodes = body.inputs[: -node.captured] + passed, kept
        node.graphs = [body, Graph(captures, hoisted, passed)]


def _is_random(node: Node) -> bool:
    inner = (step for body in node.graphs for step in body.walk())
    return any(operator_of(step).random for step in (node, *inner))
