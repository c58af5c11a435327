"""TopK, and running sums and products."""

from __future__ import annotations

from ortpy._kernels.dtypes import INT64
from ortpy.compiler.graph.ir import Dim, Fact, Node, Value
from ortpy.compiler.opdef import kernels
from ortpy.compiler.opdef.builder import Builder
from ortpy.compiler.opdef.facts import like_input
from ortpy.compiler.opdef.registry import INTERNAL, composite, operator
from ortpy.runtime.plan import Recipe


def _top_facts(node: Node) -> list[Fact]:
    x, k = node.inputs
    shape: list[Dim | None] | None = None
    if x.shape:
        shape = list(x.shape)
        shape[node.attrs["axis"] % len(shape)] = k.items[0] if k.items else None
    return [Fact(x.dtype, shape), Fact(INT64, shape)]


@operator(since=10, facts=_top_facts)
def top_k(x: Value, k: Value, *, axis: int = -1, largest: int = 1, sorted: int = 1) -> Recipe:
    return kernels.TopK(axis, largest)


@composite("TopK", until=9)
def top_k_1(g: Builder, x: Value, *, axis: int = -1, k: int) -> list[Value]:
    return g.several("TopK", 2, x, [k], axis=axis)


@operator(facts=like_input)
def cum_sum(x: Value, axis: Value, *, exclusive: int = 0, reverse: int = 0) -> Recipe:
    return kernels.Cumulative("Sum", exclusive, reverse)


@operator(facts=like_input)
def cum_prod(x: Value, axis: Value, *, exclusive: int = 0, reverse: int = 0) -> Recipe:
    return kernels.Cumulative("Prod", exclusive, reverse)


@operator(domain=INTERNAL, facts=like_input)
def cum_log_sum_exp(x: Value, axis: Value) -> Recipe:
    return kernels.Cumulative("LogSumExp", exclusive=0, reverse=0)


@composite()
def log_cum_sum_exp(g: Builder, x: Value, *, axis: int = 0) -> Value:
    return g.op(f"{INTERNAL}.CumLogSumExp", x, [axis])
