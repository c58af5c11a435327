"""Expands a composite that needs a rank which is not known: once for each rank, in nested Ifs."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from ortpy.compiler.graph.ir import Graph, Node, Value
from ortpy.compiler.opdef.bodies import write_with_body
from ortpy.compiler.opdef.builder import Builder, NeedsRank
from ortpy.compiler.opdef.infer import operator_of
from ortpy.errors import Fail, InvalidGraph
from ortpy.runtime.labels import MALFORMED


def branch_on_rank(g: Builder, node: Node, need: NeedsRank) -> list[Value]:
    inputs: list[Value] = list(dict.fromkeys(filter(None, node.inputs)))
    # What needs the rank may have been made from an input, by a composite within the composite.
    unknown = [x for x in (need.value, *inputs) if x in inputs and x.rank is None]
    if not unknown:
        raise need
    place = inputs.index(unknown[0])

    def assuming(g: Builder, values: Sequence[Value], rank: int) -> Node:
        shape = g.Reshape(g.Shape(values[place]), [rank], allowzero=1)  # fails for other ranks
        renamed = dict(zip(inputs, values, strict=True))
        renamed[inputs[place]] = g.Reshape(values[place], shape, allowzero=1)
        outputs = [Value(value.name) for value in node.outputs]
        operands = [renamed.get(value) for value in node.inputs]
        g.nodes.append(Node(node.op, operands, outputs, node.attrs, node.origins, node.version))
        return g.nodes[-1]

    def choose(g: Builder, values: Sequence[Value], ranks: Sequence[int]) -> list[Value]:
        if len(ranks) == 1:
            return _used(node, assuming(g, values, ranks[0]).outputs)
        first, others = (
            _graph(node, values, lambda g, values, part=part: choose(g, values, part))
            for part in (ranks[:1], ranks[1:])
        )
        operands = [g.Equal(g.Size(g.Shape(values[place])), ranks[0]), *values]
        return write_with_body(
            g,
            "If",
            len(first.outputs),
            operands,
            len(values),
            then_branch=first,
            else_branch=others,
        )

    possible = [
        rank
        for rank in need.ranks
        if _expands(_graph(node, inputs, lambda g, values, rank=rank: choose(g, values, [rank])))
    ]
    if not possible:
        raise InvalidGraph(f"its attributes and operands fit none of the ranks {list(need.ranks)}")
    results = iter(choose(g, inputs, possible))
    return [next(results) if value.uses else value for value in node.outputs]


def _used(node: Node, outputs: Sequence[Value]) -> list[Value]:
    return [new for old, new in zip(node.outputs, outputs, strict=True) if old.uses]


def _graph(node: Node, sources: Sequence[Value], write: Callable[..., list[Value]]) -> Graph:
    g, inputs = Builder(node.origins), [source.stand_in() for source in sources]
    outputs = write(g, inputs)
    return Graph(inputs, g.nodes, outputs)


def _expands(trial: Graph) -> bool:
    node = trial.nodes[-1]
    try:
        operator_of(node).call(node, Builder(node.origins))
    except NeedsRank:  # of another input
        return True
    except (Fail, *MALFORMED):
        return False
    return True
