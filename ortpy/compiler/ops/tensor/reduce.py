"""Reductions, and the global pools that are reductions."""

from __future__ import annotations

from collections.abc import Collection, Sequence

from ortpy._kernels.dtypes import INT64
from ortpy.compiler.graph.ir import Dim, Fact, Node, Value
from ortpy.compiler.opdef import kernels
from ortpy.compiler.opdef.builder import Builder
from ortpy.compiler.opdef.registry import composite, operator
from ortpy.compiler.opdef.signature import Ints
from ortpy.errors import InvalidGraph
from ortpy.runtime.plan import Recipe

KINDS = ("Sum", "Mean", "Max", "Min", "Prod", "L1", "L2", "SumSquare", "LogSum", "LogSumExp")


def reduced_axes(node: Node) -> list[int] | None:
    """The axes that a Reduce node reduces, in order and counted from the front, if known."""
    rank, given = node.inputs[0].rank, node.input(1)
    axes = [] if given is None else given.integers()
    if rank is None or axes is None or not all(-rank <= axis < rank for axis in axes):
        return None
    if not axes and not node.attrs["noop_with_empty_axes"]:
        return list(range(rank))
    return sorted({axis % rank for axis in axes})


def _reduced_shape(shape: Sequence[Dim], axes: Collection[int], keepdims: int) -> list[Dim]:
    return [1 if i in axes else dim for i, dim in enumerate(shape) if keepdims or i not in axes]


def _reduce_facts(node: Node) -> Fact:
    data, keepdims = node.inputs[0], node.attrs["keepdims"]
    if (axes := reduced_axes(node)) is not None:
        return Fact(data.dtype, _reduced_shape(data.shape, axes, keepdims))
    if keepdims:
        return Fact(data.dtype, data.shape and [1 if dim == 1 else None for dim in data.shape])
    everything = node.input(1) is None and not node.attrs["noop_with_empty_axes"]
    return Fact(data.dtype, () if everything else None)


def _register_reduction(kind: str) -> None:
    name, axes_as_input = f"Reduce{kind}", 13 if kind == "Sum" else 18

    @operator(name, since=axes_as_input, facts=_reduce_facts)
    def newest(
        data: Value, axes: Value | None = None, *, keepdims: int = 1, noop_with_empty_axes: int = 0
    ) -> Recipe:
        return kernels.Reduce(kind, keepdims, noop_with_empty_axes)

    @composite(name, until=axes_as_input - 1)
    def older(g: Builder, data: Value, *, axes: Ints | None = None, keepdims: int = 1) -> Value:
        return g.op(name, data, axes or None, keepdims=keepdims)


for _kind in KINDS:
    _register_reduction(_kind)


def _position_facts(node: Node) -> Fact:
    shape, axis = node.inputs[0].shape, node.attrs["axis"]
    if not shape:
        return Fact(INT64)
    return Fact(INT64, _reduced_shape(shape, [axis % len(shape)], node.attrs["keepdims"]))


@operator(facts=_position_facts)
def arg_max(data: Value, *, axis: int = 0, keepdims: int = 1, select_last_index: int = 0) -> Recipe:
    return kernels.ArgExtreme(axis, keepdims, largest=True, last=select_last_index)


@operator(facts=_position_facts)
def arg_min(data: Value, *, axis: int = 0, keepdims: int = 1, select_last_index: int = 0) -> Recipe:
    return kernels.ArgExtreme(axis, keepdims, largest=False, last=select_last_index)


def axes_from(g: Builder, x: Value, first: int) -> Value:
    """`first` and every later axis of x."""
    if first < 0 or x.rank is not None:
        return g.constant(list(range(first, 0 if first < 0 else x.rank or 0)))
    return g.Range(g.constant(first, INT64), g.Size(g.Shape(x)), 1)


def _pool(g: Builder, kind: str, x: Value) -> Value:
    return g.op(f"Reduce{kind}", x, axes_from(g, x, 2), noop_with_empty_axes=int((x.rank or 0) < 3))


@composite()
def global_average_pool(g: Builder, x: Value) -> Value:
    return _pool(g, "Mean", x)


@composite()
def global_max_pool(g: Builder, x: Value) -> Value:
    return _pool(g, "Max", x)


@composite(since=2)
def global_lp_pool(g: Builder, x: Value, *, p: int = 2) -> Value:
    if p <= 0:
        raise InvalidGraph(f"p must be positive, but is {p}")
    if p <= 2:
        return _pool(g, f"L{p}", x)
    return g.Pow(_pool(g, "Sum", g.Pow(g.Abs(x), p)), 1 / p)
