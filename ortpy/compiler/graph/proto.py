"""The fields of onnx.proto that ortpy reads. A test holds them against onnx's own.

These messages are read as protobuf's are, so the same code reads onnx's function bodies.
"""

from __future__ import annotations

from typing import Any

from ortpy._kernels.io.wire import KINDS, Field

Message = Any  # one of these messages, or onnx's of the same name

# Each field is `number name kind`, and a `*` repeats it.
SCHEMA = {
    "ModelProto": """1 ir_version int64, 2 producer_name text, 3 producer_version text,
        4 domain text, 5 model_version int64, 6 doc_string text, 7 graph GraphProto,
        8 opset_import OperatorSetIdProto*, 14 metadata_props StringStringEntryProto*,
        25 functions FunctionProto*""",
    "OperatorSetIdProto": "1 domain text, 2 version int64",
    "StringStringEntryProto": "1 key text, 2 value text",
    "GraphProto": """1 node NodeProto*, 2 name text, 5 initializer TensorProto*, 10 doc_string text,
        11 input ValueInfoProto*, 12 output ValueInfoProto*, 13 value_info ValueInfoProto*,
        15 sparse_initializer SparseTensorProto*""",
    "FunctionProto": """1 name text, 4 input text*, 5 output text*, 7 node NodeProto*,
        9 opset_import OperatorSetIdProto*, 10 domain text, 11 attribute_proto AttributeProto*,
        13 overload text""",
    "NodeProto": """1 input text*, 2 output text*, 3 name text, 4 op_type text,
        5 attribute AttributeProto*, 7 domain text, 8 overload text""",
    "AttributeProto": """1 name text, 2 f float, 3 i int64, 4 s bytes, 5 t TensorProto,
        6 g GraphProto, 7 floats float*, 8 ints int64*, 9 strings bytes*, 10 tensors TensorProto*,
        14 tp TypeProto, 20 type int32, 21 ref_attr_name text,
        22 sparse_tensor SparseTensorProto""",
    "TensorProto": """1 dims int64*, 2 data_type int32, 4 float_data float*, 5 int32_data int32*,
        6 string_data bytes*, 7 int64_data int64*, 8 name text, 9 raw_data bytes,
        10 double_data double*, 11 uint64_data uint64*, 13 external_data StringStringEntryProto*,
        14 stated_location int32""",
    "SparseTensorProto": "1 values TensorProto, 2 indices TensorProto, 3 dims int64*",
    "ValueInfoProto": "1 name text, 2 type TypeProto",
    "TypeProto": """1 tensor_type Tensor, 4 sequence_type Sequence, 5 map_type Map,
        7 opaque_type Opaque, 8 sparse_tensor_type SparseTensor, 9 optional_type Optional""",
    "Tensor": "1 elem_type int32, 2 shape TensorShapeProto",
    "SparseTensor": "1 elem_type int32, 2 shape TensorShapeProto",
    "Sequence": "1 elem_type TypeProto",
    "Optional": "1 elem_type TypeProto",
    "Map": "1 key_type int32, 2 value_type TypeProto",
    "Opaque": "2 name text",
    "TensorShapeProto": "1 dim Dimension*",
    "Dimension": "1 dim_value int64, 2 dim_param text, 3 denotation text",
}
PAYLOADS = ("raw_data", "float_data", "double_data", "int32_data", "int64_data", "uint64_data")
DEFAULTS = {"text": "", "bytes": b"", "float": 0.0, "double": 0.0}


class Decoded:
    """The fields that are present are instance attributes, and the class has the defaults."""

    def HasField(self, name: str) -> bool:
        return name in self.__dict__

    def WhichOneof(self, group: str) -> str | None:
        """For TypeProto, whose fields are all alternatives."""
        return next(reversed(self.__dict__), None)


class AttributeProto(Decoded):
    FLOAT, INT, STRING, TENSOR, GRAPH, FLOATS, INTS, STRINGS, TENSORS = range(1, 10)
    SPARSE_TENSOR, TYPE_PROTO = 11, 13


class TensorProto(Decoded):
    EXTERNAL = 1
    data_type: int
    stated_location: int
    span: tuple[Field, int, int] | None = None  # a payload that is still in the model's file

    @property
    def data_location(self) -> int:
        return self.EXTERNAL if self.span else self.stated_location


def _message_classes() -> dict[str, Any]:
    written = {"AttributeProto": AttributeProto, "TensorProto": TensorProto}
    classes: dict[str, Any] = {n: written.get(n) or type(n, (Decoded,), {}) for n in SCHEMA}
    for owner, fields in zip(classes.values(), SCHEMA.values(), strict=True):
        owner.FIELDS = {}
        for number, name, kind in map(str.split, fields.split(",")):
            is_repeated, kind = kind.endswith("*"), kind.rstrip("*")
            content = kind if kind in KINDS else classes[kind]
            owner.FIELDS[int(number)] = Field(name, content, is_repeated, name in PAYLOADS)
            default = DEFAULTS.get(kind, 0) if kind in KINDS else classes[kind]()
            setattr(owner, name, () if is_repeated else default)
    return classes


ModelProto = _message_classes()["ModelProto"]
