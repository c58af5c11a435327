"""Steps that pack a padded batch into one sequence and back, for passes/rows/padding.py."""

from __future__ import annotations

from typing import Any, NamedTuple

from ortpy._kernels.dtypes import INT64
from ortpy.compiler.graph.ir import Fact, Node, Value
from ortpy.compiler.opdef import kernels
from ortpy.compiler.opdef.registry import INTERNAL, operator
from ortpy.runtime.plan import Recipe


class Role(NamedTuple):
    """What an input of FindLiveRows is. kernels/attention/live_rows.pyx explains the fields."""

    name: str
    batch_axis: int = -1
    axis: int = -1
    keeps: bool = True
    replaces: bool = False
    fill: float = 0.0
    folded_heads: int = 1
    has_packed_queries: bool = False
    is_causal: bool = False
    zeroes_hidden_rows: bool = False


@operator(domain=INTERNAL, facts=lambda node: Fact(INT64, [None]))
def find_live_rows(*operands: Value, roles: Any, shows_padding: int) -> Recipe:
    return kernels.FindLiveRows([tuple(role) for role in roles], bool(shows_padding))


def _resized(node: Node) -> Fact:
    x, axes = node.inputs[0], (node.attrs["batch_axis"], node.attrs["axis"])
    shape = x.shape and [None if axis in axes else dim for axis, dim in enumerate(x.shape)]
    return Fact(x.dtype, shape)


@operator(domain=INTERNAL, facts=_resized, keeps_halves=True)
def pack_rows(x: Value, rows: Value, *, batch_axis: int, axis: int) -> Recipe:
    return kernels.PackRows(batch_axis, axis)


@operator(domain=INTERNAL, facts=_resized, keeps_halves=True)
def unpack_rows(
    x: Value, rows: Value, *, batch_axis: int, axis: int, clears: int, hides_padding: int
) -> Recipe:
    return kernels.UnpackRows(batch_axis, axis, bool(clears), bool(hides_padding))
