"""What a model takes, gives and says of itself, as data."""

from __future__ import annotations

from collections.abc import Collection
from typing import Any, NamedTuple

from ortpy._kernels.dtypes import name_of
from ortpy.runtime.constant import Array

DeclaredDim = int | str | None

ONNX_SPELLINGS = {
    "float32": "float",
    "float64": "double",
    "float4_e2m1fn": "float4e2m1",
    "float6_e2m3fn": "float6e2m3",
    "float6_e3m2fn": "float6e3m2",
    "float8_e8m0fnu": "float8e8m0",
}


class ValueType(NamedTuple):
    """What a TypeProto declares."""

    kind: str  # "tensor", "sparse_tensor", "seq", "map", "optional", or "" if undeclared
    dtype: int = 0  # of a tensor's elements or a map's keys
    shape: tuple[DeclaredDim, ...] | None = None
    content: ValueType | None = None

    def __str__(self) -> str:
        parts = [element_name(self.dtype)] if self.kind.endswith(("tensor", "map")) else []
        parts += [str(self.content)] if self.content else []
        return f"{self.kind}({','.join(parts)})" if self.kind else ""


class Interface(NamedTuple):
    inputs: list[tuple[str, ValueType]]  # the program's arguments in order, and the fixed ones
    defaults: dict[str, Array]  # of the arguments that a feed may leave out
    outputs: list[tuple[str, ValueType]]
    metadata: dict[str, Any]  # the attributes of ModelMetadata
    fixed: tuple[str, ...] = ()  # the inputs whose defaults this program holds as constants


def element_name(dtype: int) -> str:
    """As ONNX spells it: float, double, int64."""
    name = name_of(dtype)
    return "undefined" if " " in name else ONNX_SPELLINGS.get(name, name.replace("_", ""))


def no_such_name(role: str, name: object, names: Collection[str]) -> str:
    from difflib import get_close_matches

    if nearest := get_close_matches(str(name), names, 1):
        return f"the model has no {role} {name!r} (did you mean '{nearest[0]}'?)"
    shown = ", ".join(map(repr, list(names)[:10])) + (", ..." if len(names) > 10 else "")
    return f"the model has no {role} {name!r} (it has {shown or 'none'})"
