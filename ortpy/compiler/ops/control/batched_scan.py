"""Opset 8's Scan, as a Scan over the batch around a Scan over each sequence."""

from __future__ import annotations

from ortpy.compiler.graph.ir import Fact, Graph, Node, Value
from ortpy.compiler.opdef.bodies import captured_inputs, check_body, own_inputs, write_with_body
from ortpy.compiler.opdef.builder import Builder
from ortpy.compiler.opdef.infer import learn
from ortpy.compiler.opdef.registry import composite
from ortpy.compiler.opdef.signature import Ints
from ortpy.errors import InvalidGraph


def _body_facts(node: Node) -> None:
    body, inputs = node.attrs["body"], own_inputs(node)[1:]
    check_body(node, body, len(inputs), len(node.outputs))
    for inner, outer in zip(body.inputs, inputs, strict=False):
        learn(inner, Fact(outer.dtype))


@composite(since=8, until=8, body_facts=_body_facts)
def scan(
    g: Builder,
    sequence_lens: Value | None = None,
    *inputs: Value,
    body: Graph,
    num_scan_inputs: int,
    directions: Ints | None = None,
    node: Node,
) -> list[Value]:
    if not 0 < num_scan_inputs <= len(inputs):
        raise InvalidGraph(f"num_scan_inputs is {num_scan_inputs}, with {len(inputs)} inputs")
    batched = [*inputs, sequence_lens] if sequence_lens else [*inputs]
    operands = [*batched, *captured_inputs(node)]
    stand_ins = [Value(value.name, value.dtype) for value in operands]
    carried, count = len(inputs) - num_scan_inputs, len(node.outputs)

    one = Builder(g.origins)  # writes what happens to one member of the batch
    sequences = stand_ins[carried : len(inputs)]
    if sequence_lens:
        length = one.Reshape(stand_ins[len(inputs)], [1])
        padding = one.Concat([0], one.Sub(one.Shape(sequences[0], end=1), length), axis=0)
        sequences = [one.Slice(sequence, [0], length) for sequence in sequences]
    results = write_with_body(
        one,
        "Scan",
        count,
        [*stand_ins[:carried], *sequences, *stand_ins[len(batched) :]],
        node.captured,
        body=body,
        num_scan_inputs=num_scan_inputs,
        scan_input_directions=directions,
    )
    if sequence_lens:
        padded = [one.Pad(stack, padding, None, [0]) for stack in results[carried:]]
        results = results[:carried] + padded
    member = Graph(stand_ins, one.nodes, results)
    return write_with_body(
        g, "Scan", count, operands, node.captured, body=member, num_scan_inputs=len(batched)
    )
