"""What a node becomes when the user has given a function for it."""

from __future__ import annotations

from typing import Any

from ortpy._kernels.dtypes import FLOAT32
from ortpy.compiler.graph.ir import Fact, Node, Value
from ortpy.compiler.opdef import kernels
from ortpy.compiler.opdef.registry import INTERNAL, operator
from ortpy.runtime.plan import Recipe


def _facts(node: Node) -> list[Fact]:
    first, given = node.input(0), dict(enumerate(node.attrs["types"]))
    usual = first.dtype if first else FLOAT32
    return [Fact(given.get(i) or value.dtype or usual) for i, value in enumerate(node.outputs)]


@operator(domain=INTERNAL, facts=_facts, random=True, keeps_halves=True)
def custom(*inputs: Value | None, call: Any, types: Any, node: Node) -> Recipe:
    """`call(expected, arguments)` holds its results to the types on which passes have relied."""
    expected = [Fact(value.dtype, container=value.container) for value in node.outputs]
    return kernels.NumpyKernel(lambda *arguments: call(expected, arguments))
