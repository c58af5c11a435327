"""ortpy's decoder against the protobuf package."""

import numpy as np
import onnx
import pytest
from google.protobuf.descriptor import FieldDescriptor as Kinds

from ortpy import InvalidGraph
from ortpy._kernels.io.wire import WireError, decode
from ortpy.compiler.graph.proto import AttributeProto, ModelProto, TensorProto
from ortpy.runtime.interface import element_name

SCALARS = {
    Kinds.TYPE_INT32: [0, 5, -1, 2**31 - 1],
    Kinds.TYPE_INT64: [0, 300, 0xFFFF, -(2**63), 2**63 - 1],
    Kinds.TYPE_UINT64: [0, 2**64 - 1],
    Kinds.TYPE_FLOAT: [0.0, -1.5],
    Kinds.TYPE_DOUBLE: [0.1, 1e300],
    Kinds.TYPE_STRING: ["", "name", "東京" * 5000],
    Kinds.TYPE_BYTES: [b"", b"\0\xff"],
}


def parse(data, message_class=ModelProto, limit=10**6):
    return decode(
        message_class, lambda offset, size: data[offset : offset + size], len(data), limit
    )


def randomised(message, random, depth=0):
    """Sets about half of all the fields that onnx.proto has."""
    message.SetInParent()
    for field in message.DESCRIPTOR.fields:
        is_repeated = hasattr(getattr(message, field.name), "extend")
        for _ in range(random.integers(3 if is_repeated else 2)):
            target = getattr(message, field.name)
            if field.message_type is None:
                choices = SCALARS.get(field.type, [0, 1])
                value = choices[random.integers(len(choices))]
                target.append(value) if is_repeated else setattr(message, field.name, value)
            elif depth < 7 and random.random() < 0.8:
                randomised(target.add() if is_repeated else target, random, depth + 1)
    return message


def assert_equal(ours, theirs, seen):
    for number, field in ours.FIELDS.items():
        name = theirs.DESCRIPTOR.fields_by_number[number].name
        assert field.name == name.replace("data_location", "stated_location")
        got, want = getattr(ours, field.name), getattr(theirs, name)
        if not field.is_repeated:
            assert ours.HasField(field.name) == theirs.HasField(name)
            got, want = ([got], [want]) if theirs.HasField(name) else ([], [])
        if field.message_class is None:
            assert list(got) == list(want)
        else:
            for pair in zip(got, want, strict=True):
                assert_equal(*pair, seen)
    seen.add(type(ours))


def test_random_models_decode_as_protobuf_decodes_them():
    seen = set()
    for seed in range(20):
        model = randomised(onnx.ModelProto(), np.random.default_rng(seed))
        assert_equal(parse(model.SerializeToString()), model, seen)
    assert len(seen) == 19


def test_messages_that_follow_each_other_are_merged():
    pieces = [onnx.TensorProto(float_data=[n] * 2000, name=f"{n}") for n in (1, 2, 3)]
    data = b"".join(piece.SerializeToString() for piece in pieces)
    assert_equal(parse(data, TensorProto), onnx.TensorProto.FromString(data), set())


def test_every_cut_inside_a_field_is_noticed():
    graph = onnx.GraphProto(name="main", node=[onnx.NodeProto(input=["x"] * 80)])
    data = onnx.ModelProto(graph=graph).SerializeToString()
    for size in range(1, len(data)):
        with pytest.raises(WireError):
            parse(data[:size])


def test_limits_on_count_and_depth():
    model = onnx.ModelProto(graph=onnx.GraphProto(node=[onnx.NodeProto()] * 100))
    with pytest.raises(InvalidGraph, match="too many"):
        parse(model.SerializeToString(), limit=100)
    graph = model.graph
    for _ in range(50):
        graph = graph.node.add().attribute.add().g
    with pytest.raises(InvalidGraph, match="too deeply"):
        parse(model.SerializeToString())


def test_constants_and_names_are_onnxs():
    for ours in (AttributeProto, TensorProto):
        for name in set(filter(str.isupper, vars(ours))) - {"FIELDS"}:
            assert getattr(ours, name) == getattr(getattr(onnx, ours.__name__), name)
    for name, code in onnx.TensorProto.DataType.items():
        assert element_name(code) == name.lower()
