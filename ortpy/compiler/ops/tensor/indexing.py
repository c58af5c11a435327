"""Operators that read or write where indices say."""

from __future__ import annotations

from ortpy._kernels.dtypes import COMPLEX64, COMPLEX128, INT64
from ortpy.compiler.graph.ir import Fact, Node, Value
from ortpy.compiler.opdef import kernels
from ortpy.compiler.opdef.builder import Builder
from ortpy.compiler.opdef.facts import like_input
from ortpy.compiler.opdef.registry import composite, operator
from ortpy.compiler.opdef.sizes import Dims, shape_rule
from ortpy.runtime.plan import Recipe


@shape_rule
def _gathered(node: Node) -> Dims:
    data, indices = node.inputs
    axis = range(data.rank)[node.attrs["axis"]]
    return [*data.shape[:axis], *indices.shape, *data.shape[axis + 1 :]]


@operator(facts=_gathered, keeps_halves=True)
def gather(data: Value, indices: Value, *, axis: int = 0) -> Recipe:
    return kernels.Gather(axis)


@operator(facts=lambda node: Fact(node.inputs[0].dtype, node.inputs[1].shape), keeps_halves=True)
def gather_elements(data: Value, indices: Value, *, axis: int = 0) -> Recipe:
    return kernels.GatherElements(axis)


@shape_rule
def _gathered_slices(node: Node) -> Dims | None:
    data, indices = node.inputs
    if not isinstance(indices.shape[-1], int):
        return None
    return [*indices.shape[:-1], *data.shape[node.attrs["batch_dims"] + indices.shape[-1] :]]


@operator("GatherND", facts=_gathered_slices, keeps_halves=True)
def gather_nd(data: Value, indices: Value, *, batch_dims: int = 0) -> Recipe:
    return kernels.GatherND(batch_dims)


def _is_rare(data: Value, reduction: str) -> bool:
    return reduction == "mean" or (reduction != "none" and data.dtype in (COMPLEX64, COMPLEX128))


@operator(facts=like_input)
def scatter_elements(
    data: Value, indices: Value, updates: Value, *, axis: int = 0, reduction: str = "none"
) -> Recipe:
    if _is_rare(data, reduction):
        from ortpy.compiler.ops.tensor.scatter import scatter_by_numpy

        return scatter_by_numpy(reduction, axis)
    return kernels.ScatterElements(axis, reduction)


@composite()
def scatter(g: Builder, data: Value, indices: Value, updates: Value, *, axis: int = 0) -> Value:
    return g.ScatterElements(data, indices, updates, axis=axis)


@operator("ScatterND", facts=like_input)
def scatter_nd(data: Value, indices: Value, updates: Value, *, reduction: str = "none") -> Recipe:
    if _is_rare(data, reduction):
        from ortpy.compiler.ops.tensor.scatter import scatter_by_numpy

        return scatter_by_numpy(reduction, axis=None)
    return kernels.ScatterND(reduction)


@operator(facts=lambda node: Fact(INT64, (node.inputs[0].rank, None)), keeps_halves=True)
def non_zero(x: Value) -> Recipe:
    return kernels.NonZero()


@composite()
def compress(g: Builder, input: Value, condition: Value, *, axis: int | None = None) -> Value:
    chosen = g.Squeeze(g.NonZero(condition), [0])
    return g.Gather(g.Reshape(input, [-1]) if axis is None else input, chosen, axis=axis or 0)
