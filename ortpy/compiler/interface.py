"""Reads what a model declares of its inputs, its outputs and itself."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from ortpy.compiler.graph.ir import Dim, Value
from ortpy.compiler.graph.proto import Message
from ortpy.runtime.interface import DeclaredDim, ValueType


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


def read_metadata(model: Message) -> dict[str, Any]:
    return {
        "producer_name": model.producer_name,
        "graph_name": model.graph.name,
        "graph_description": model.graph.doc_string,
        "domain": model.domain,
        "description": model.doc_string,
        # onnxruntime's value for a model that states no version.
        "version": model.model_version if model.HasField("model_version") else 2**63 - 1,
        "custom_metadata_map": {entry.key: entry.value for entry in model.metadata_props},
    }
