"""Changes of element type."""

from __future__ import annotations

from functools import partial

from ortpy._kernels.dtypes import INT64, STRING, UNKNOWN, name_of, numpy_type
from ortpy._kernels.tensor.elementwise import casts_natively
from ortpy.compiler.graph.ir import Fact, Node, Value
from ortpy.compiler.opdef import kernels
from ortpy.compiler.opdef.builder import Builder
from ortpy.compiler.opdef.registry import composite, operator
from ortpy.errors import InvalidGraph
from ortpy.runtime.plan import Recipe

ROUND_MODES = ("up", "down", "nearest")
# The names that Cast had for types before opset 6, in the order of their numbers.
TYPE_NAMES = (
    *("UNDEFINED", "FLOAT", "UINT8", "INT8", "UINT16", "INT16", "INT32", "INT64", "STRING"),
    *("BOOL", "FLOAT16", "DOUBLE", "UINT32", "UINT64"),
)


def _target(node: Node) -> Fact:
    return Fact(node.attrs["to"], node.inputs[0].shape)


@operator(since=6, facts=_target, elementwise=True, keeps_halves=True)
def cast(input: Value, *, to: int, saturate: int = 1, round_mode: str = "up") -> Recipe:
    numpy_type(to)  # refuses a number that is no type's
    if round_mode not in ROUND_MODES:
        raise InvalidGraph(f"round_mode is {round_mode!r}, not one of {', '.join(ROUND_MODES)}")
    if input.dtype == to or casts_natively(input.dtype or to, to):
        return kernels.Cast(to)
    if (input.dtype, to) == (INT64, STRING):
        return kernels.SpellIntegers()
    from ortpy.compiler.ops.tensor.narrow_casts import convert

    return kernels.NumpyKernel(
        partial(convert, to=to, saturate=bool(saturate), round_mode=round_mode)
    )


@composite("Cast", until=5)
def cast_by_name(g: Builder, input: Value, *, to: str) -> Value:
    return g.Cast(input, to=TYPE_NAMES.index(to))


@composite()
def cast_like(
    g: Builder, input: Value, target_type: Value, *, saturate: int = 1, round_mode: str = "up"
) -> Value:
    if target_type.dtype == UNKNOWN:
        raise InvalidGraph("the element type of target_type is not declared")
    return g.Cast(input, to=target_type.dtype, saturate=saturate, round_mode=round_mode)


@operator(facts=_target, elementwise=True, keeps_halves=True)
def bit_cast(input: Value, *, to: int) -> Recipe:
    if to == STRING or (input.dtype and _bits(input.dtype) != _bits(to)):
        raise InvalidGraph(f"the bits of {name_of(input.dtype)} cannot be read as {name_of(to)}")
    return kernels.BitCast(to)


def _bits(dtype: int) -> int:
    family = name_of(dtype).partition("_")[0]
    narrow = family in ("int2", "uint2", "int4", "uint4", "float4", "float6")
    return int(family[-1]) if narrow else 8 * numpy_type(dtype).itemsize
