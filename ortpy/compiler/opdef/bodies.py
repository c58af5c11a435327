"""Working with the subgraphs of a node: checking, typing, writing and inlining them."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from ortpy.compiler.graph.ir import Dim, Fact, Graph, Node, Value
from ortpy.compiler.opdef.builder import Builder
from ortpy.compiler.opdef.infer import infer, learn, operator_of
from ortpy.errors import InvalidGraph

Guess = list[Dim | None] | None
MAX_GUESSES = 4


def own_inputs(node: Node) -> list[Any]:
    return node.inputs[: len(node.inputs) - node.captured]


def captured_inputs(node: Node) -> list[Value]:
    return node.inputs[len(node.inputs) - node.captured :]


def check_body(node: Node, body: Graph, inputs: int, least_outputs: int) -> None:
    if (found := len(body.inputs) - node.captured) != inputs:
        raise InvalidGraph(f"a subgraph takes {found} inputs, but is given {inputs}")
    if len(body.outputs) < least_outputs:
        raise InvalidGraph(f"a subgraph has {len(body.outputs)} outputs, but needs {least_outputs}")


def common_shape(a: Sequence[Dim | None] | None, b: Sequence[Dim | None] | None) -> Guess:
    """The sizes on which two shapes agree, with None for the others."""
    if a is None or b is None or len(a) != len(b):
        return None
    return [x if x == y else None for x, y in zip(a, b, strict=True)]


def learn_carried(
    body: Graph, starts: Sequence[Value], inputs: Sequence[Value], outputs: Sequence[Value]
) -> None:
    """Infers the shapes of a loop's carried inputs.

    It guesses that they keep the shapes that they start with, infers the body under that guess, and
    forgets each size that the body changes, until a guess holds.
    """
    for value, start in zip(inputs, starts, strict=False):
        learn(value, Fact(start.dtype, None, start.container))
    guesses = [common_shape(start.shape, start.shape) for start in starts]
    for _ in range(MAX_GUESSES if any(guess is not None for guess in guesses) else 0):
        shapes = _shapes_assuming(body, dict(zip(inputs, guesses, strict=False)), outputs)
        kept = [common_shape(*pair) for pair in zip(guesses, shapes, strict=False)]
        if kept == guesses:
            for value, guess in zip(inputs, guesses, strict=False):
                learn(value, Fact(value.dtype, guess))
            return
        guesses = kept


def _shapes_assuming(
    body: Graph, guesses: dict[Value, Guess], outputs: Sequence[Value]
) -> list[Any]:
    values = [*guesses, *(value for node in body.walk() for value in node.outputs)]
    values += [value for node in body.walk() for inner in node.graphs for value in inner.inputs]
    proven = [(value.shape, value.items) for value in values]
    for value, guess in guesses.items():
        learn(value, Fact(value.dtype, guess))
    _infer_throughout(body)
    shapes = [value.shape for value in outputs]
    for value, (shape, items) in zip(values, proven, strict=True):
        value.shape, value.items = shape, items
    return shapes


def _infer_throughout(graph: Graph) -> None:
    for node in graph.nodes:
        for body in node.graphs:
            for index in range(-node.captured, 0):
                inner, outer = body.inputs[index], node.inputs[index]
                inner.shape, inner.items = outer.shape, outer.items
            _infer_throughout(body)
        infer(node)


def write_with_body(
    g: Builder, op: str, output_count: int, inputs: list[Any], captured: int, **attrs: Any
) -> list[Value]:
    """Writes a node with graphs among its attributes. The last `captured` inputs are for them."""
    node = Node(op, inputs, [Value() for _ in range(output_count)], attrs, g.origins)
    node.graphs, node.captured = [x for x in attrs.values() if isinstance(x, Graph)], captured
    operator_of(node).signature.complete(node)
    g.nodes.append(node)
    return node.outputs


def inline(g: Builder, body: Graph, arguments: Sequence[Value]) -> list[Value]:
    """Moves the body's nodes into the builder, and returns its outputs."""
    for stand_in, argument in zip(body.inputs, arguments, strict=True):
        stand_in.redirect(argument)
    g.nodes += body.nodes
    body.sink.detach()
    return body.outputs
