"""What a session tells of its model: inputs, outputs and the model's own description."""

from __future__ import annotations

from collections.abc import Mapping
from typing import NamedTuple

from ortpy._kernels.dtypes import name_of
from ortpy.compiler.graph.ir import Dim, Value
from ortpy.compiler.graph.proto import Message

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


def element_name(dtype: int) -> str:
    """As ONNX spells it: float, double, int64."""
    name = name_of(dtype)
    return "undefined" if " " in name else ONNX_SPELLINGS.get(name, name.replace("_", ""))


def read_type(proto: Message) -> ValueType:
    match proto.WhichOneof("value"):
        case "tensor_type" | "sparse_tensor_type" as field:
            tensor = getattr(proto, field)
            shape = tuple(map(_read_dim, tensor.shape.dim)) if tensor.HasField("shape") else None
            return ValueType(field.removesuffix("_type"), tensor.elem_type, shape)
        case "sequence_type":
            return ValueType("seq", content=read_type(proto.sequence_type.elem_type))
        case "optional_type":
            return ValueType("optional", content=read_type(proto.optional_type.elem_type))
        case "map_type":
            values = read_type(proto.map_type.value_type)
            return ValueType("map", proto.map_type.key_type, content=values)
    return ValueType("")


def _read_dim(dim: Message) -> DeclaredDim:
    if dim.HasField("dim_value"):
        return dim.dim_value if dim.dim_value >= 0 else None
    return dim.dim_param or None


def with_facts(declared: ValueType, value: Value, names: Mapping[Dim, DeclaredDim]) -> ValueType:
    """An output's type, completed by what inference found. `names` are those of input sizes."""
    if value.container or declared.kind not in ("", "tensor"):
        return declared
    shape = declared.shape
    if value.shape is not None:
        if shape is None or len(shape) != len(value.shape):
            shape = (None,) * len(value.shape)
        shape = tuple(
            found if isinstance(found, int) else names.get(found) if stated is None else stated
            for found, stated in zip(value.shape, shape, strict=True)
        )
    return ValueType("tensor", declared.dtype or value.dtype, shape)


class NodeArg:
    """An input or an output of a model."""

    __module__ = "ortpy"
    __slots__ = ("_type", "name")

    def __init__(self, name: str, value_type: ValueType) -> None:
        self.name, self._type = name, value_type

    @property
    def type(self) -> str:
        """Such as `tensor(float)` or `seq(map(int64,tensor(float)))`."""
        return str(self._type)

    @property
    def shape(self) -> list[DeclaredDim]:
        """Numbers, names, and None for a free size without a name. Empty if the rank is unknown."""
        described = self._type.content if self._type.kind == "optional" else self._type
        return list(described.shape or ()) if described else []

    def __repr__(self) -> str:
        return f"NodeArg(name='{self.name}', type='{self.type}', shape={self.shape})"


class ModelMetadata:
    """The model's description of itself."""

    __module__ = "ortpy"

    def __init__(self, model: Message) -> None:
        self.producer_name: str = model.producer_name
        self.graph_name: str = model.graph.name
        self.graph_description: str = model.graph.doc_string
        self.domain: str = model.domain
        self.description: str = model.doc_string
        # onnxruntime's value for a model that states no version.
        self.version: int = model.model_version if model.HasField("model_version") else 2**63 - 1
        self.custom_metadata_map: dict[str, str] = {p.key: p.value for p in model.metadata_props}
