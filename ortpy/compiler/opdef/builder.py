"""Writes nodes, for composites and rewrites: `g.Mul(x, g.Sigmoid(x))`."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from ortpy._kernels.dtypes import FLOAT32, HALVES, numpy_type
from ortpy.compiler.graph.ir import Graph, Node, Value
from ortpy.compiler.opdef.infer import infer, operator_of
from ortpy.errors import InvalidGraph
from ortpy.runtime.constant import Constant
from ortpy.runtime.labels import Origin


class NeedsRank(InvalidGraph):
    def __init__(self, value: Value, ranks: Sequence[int]) -> None:
        super().__init__("the rank of an operand must be known")
        self.value, self.ranks = value, ranks


def rank_of(value: Value, ranks: Sequence[int] = range(1, 6)) -> int:
    """The rank, for a composite that needs it.

    If it is unknown, this raises NeedsRank. The composite is then expanded once for each of
    `ranks`, and an If chooses among them at run time.
    """
    if value.rank is None:
        raise NeedsRank(value, ranks)
    return value.rank


class Rounded(Constant):
    """A Python number that a composite combines with a float16 or bfloat16 tensor.

    It has that type, so that types agree. Once the node computes in float32 it gets `exact`
    instead: an epsilon of 1e-12 would be 0 in float16.
    """

    __slots__ = ("exact",)

    def __init__(self, number: float, dtype: int) -> None:
        self.exact = Constant.of(np.array(number, np.float32))
        with np.errstate(over="ignore"):
            rounded = self.exact.array().astype(numpy_type(dtype))
        super().__init__(dtype, (), lambda: rounded)


class Builder:
    """Inputs may be Values, None, Constants, arrays, lists (int64) and Python numbers (which take
    the type of the node's first Value). Composites are expanded at once, so results have facts.
    """

    def __init__(self, origins: tuple[Origin, ...], *, in_body: bool = False) -> None:
        self.origins = origins
        self.in_body = in_body  # of an If or a loop, so that the nodes may never run
        self.nodes: list[Node] = []

    def __getattr__(self, op: str) -> Callable[..., Value]:
        if not op[0].isupper():
            raise AttributeError(op)
        return lambda *inputs, **attrs: self.op(op, *inputs, **attrs)

    def op(self, op: str, /, *inputs: Any, **attrs: Any) -> Value:
        return self.several(op, 1, *inputs, **attrs)[0]

    def several(self, op: str, output_count: int, /, *inputs: Any, **attrs: Any) -> list[Value]:
        dtype = FLOAT32
        for x in inputs:
            if type(x) is Value:
                dtype = x.dtype or FLOAT32
                break
        values = [x if x is None or type(x) is Value else self.constant(x, dtype) for x in inputs]
        while values and values[-1] is None:
            values.pop()
        attrs = {name: tuple(x) if type(x) is list else x for name, x in attrs.items()}
        node = Node(op, values, [Value() for _ in range(output_count)], attrs, self.origins)
        operator = operator_of(node)
        operator.signature.complete(node)
        if operator.is_composite:
            node.remove()
            return as_list(operator.call(node, self))[:output_count]
        infer(node)
        self.nodes.append(node)
        return node.outputs

    def copy(self, node: Node, *inputs: Any, **changed: Any) -> Value:
        """The one-output `node` again, on other inputs or with some other attributes."""
        return self.op(node.op, *inputs, **{**node.attrs, **changed})

    def constant(self, source: Any, dtype: int = FLOAT32) -> Value:
        if isinstance(source, Constant):
            return Value.of(source)
        if isinstance(source, list | tuple):
            source = np.array(source, np.int64)
        elif not isinstance(source, np.ndarray | np.generic):
            if dtype in HALVES:
                return Value.of(Rounded(source, dtype))
            source = np.array(source).astype(numpy_type(dtype))
        return Value.of(Constant.of(np.asarray(source)))

    def guard(self, fused: Value, unfused: Callable[..., Value | Sequence[Value]]) -> Value:
        """Gives the node behind `fused` a fallback, for when its kernel's `prepare` declines.

        `unfused(g, *inputs)` writes the same computation in plain steps, over that node's inputs.
        """
        node, g = fused.producer, Builder(self.origins)
        assert node is not None
        inputs = [source and source.stand_in() for source in node.inputs]
        outputs = as_list(unfused(g, *inputs))
        node.fallback = Graph([value or Value() for value in inputs], g.nodes, outputs)
        return fused


def as_list(results: Value | Sequence[Value]) -> list[Value]:
    return [results] if isinstance(results, Value) else list(results)
