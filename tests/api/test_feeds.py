from types import MappingProxyType

import ml_dtypes
import numpy as np
import pytest
from onnx import TensorProto, helper
from support import assert_same, build, check, declare, f32, i64, load, rand

import ortpy


def echo(example, dynamic=False):
    session = load(build("y = Identity(pixels)", {"pixels": example}, dynamic=dynamic))
    return lambda value: session.run(None, {"pixels": value})[0]


class ForeignTensor:
    def __array__(self, dtype=None, copy=None):
        return f32([1, 2])


@pytest.mark.parametrize(
    ("value", "want"),
    [
        ([[1, 2.5]], f32([[1, 2.5]])),
        ((1, 2.0), i64([1, 2])),
        ([2**62 + 1], i64([2**62 + 1])),
        ([1, 0], np.array([True, False])),
        (0.5, f32(0.5)),
        (np.int32(7), i64(7)),
        (i64([7]), i64(7)),
        (np.array([1, 2], ">f4"), f32([1, 2])),
        (f32([1, 2, 3, 4])[::-2], f32([4, 2])),
        (ForeignTensor(), f32([1, 2])),
        (ortpy.OrtValue.ortvalue_from_numpy(f32([1, 2])), f32([1, 2])),
        (np.array([b"ab", b"c"]), np.array(["ab", "c"], object)),
        (np.array(["é", "東京"]), np.array(["é", "東京"], object)),
        (["a", b"b"], np.array(["a", "b"], object)),
        (np.array(["a", np.nan, None, 7], object), np.array(["a", "nan", "None", "7"], object)),
        (["a", None], np.array(["a", "None"], object)),
        ([10**20, -(10**30), 0.5], f32([1e20, -1e30, 0.5])),
        ([2**53 + 1, 2.0], i64([2**53 + 1, 2])),
        ([2**64 - 1, 1], np.array([2**64 - 1, 1], np.uint64)),
    ],
)
def test_converted(value, want):
    assert_same(echo(want)(value), want, 0)


@pytest.mark.parametrize(
    ("value", "example", "fault"),
    [
        ([1.7, 2], i64([0, 0]), "cannot hold 1.7"),
        ([300], np.uint8([0]), "cannot hold 300"),
        ([-1], np.uint64([0]), "cannot hold -1"),
        ([1e40], f32([0]), "cannot hold"),
        ([2, "1"], f32([0, 0]), r"must be float32, but holds the text '1' at \[1\]"),
        ([[1], [2, 3]], f32([[0], [0]]), "rectangular"),
        ([10**40], f32([0]), "cannot hold"),
        ([10**5000], np.zeros(1), "cannot hold a number of 16610 bits"),
        ([2**64], i64([0]), "cannot hold 18446744073709551616"),
        ([2**60, 0.5], i64([0, 0]), "cannot hold 0.5"),
        ([None], f32([0]), "holds None"),
        (np.zeros(2), f32([0, 0]), "must be float32, but is float64"),
        (rand(2, 3), rand(6), "rank 2, not 1"),
        (rand(2, 3), rand(2, 4), "3 entries on axis 1, not 4"),
        (i64([1, 2]), np.array(["", ""], object), "must hold strings"),
        ([["a"], ["b", "c"]], np.array(["", ""], object), "must hold strings"),
    ],
)
def test_refused_by_name_even_after_a_good_call(value, example, fault):
    run = echo(example)
    run(example)
    with pytest.raises(ortpy.InvalidArgument, match=f"input 'pixels'.*{fault}"):
        run(value)


def test_names():
    x = rand(2)
    session = load(build("logits = Identity(pixels)", {"pixels": x}, ["logits"]))
    assert_same(session.run([], MappingProxyType({"pixels": x}))[0], x)
    with pytest.raises(ValueError, match=r"missing.*'pixel' \(did you mean 'pixels'"):
        session.run(None, {"pixel": x})
    with pytest.raises(ortpy.InvalidArgument, match="no input 'mask'"):
        session.run(None, {"pixels": x, "mask": x})
    with pytest.raises(ortpy.InvalidArgument, match="did you mean 'logits'"):
        session.run(["logit"], {"pixels": x})
    with pytest.raises(ortpy.InvalidArgument, match="list of output names"):
        session.run("logits", {"pixels": x})
    with pytest.raises(ortpy.InvalidArgument, match="must map input names"):
        session.run(None, [x])
    first, second = session.run(["logits", "logits"], {"pixels": x})
    assert_same(first, second)
    assert not np.shares_memory(first, second)


def test_an_initializer_that_is_an_input_is_a_default():
    model = build("y = Neg(gain)", {}, consts={"gain": f32([2])})
    model.graph.input.append(declare("gain", f32([2]), [1]))
    session = load(model)
    assert session.get_inputs() == []
    assert [entry.name for entry in session.get_overridable_initializers()] == ["gain"]
    assert session.run(None, {"gain": [5]})[0] == -5
    assert session.run(None, {})[0] == -2
    assert session.run(None, {"gain": None, "token_type_ids": None})[0] == -2
    with pytest.raises(ortpy.InvalidArgument, match="no input 'mask'"):
        session.run(None, {"gain": None, "mask": [1]})


def test_none_for_a_required_input_is_a_missing_input():
    with pytest.raises(ValueError, match=r"\['pixels'\] are missing from the feeds, or None"):
        echo(f32([0]))(None)


class OnlyDLPack:
    def __init__(self, value):
        self.__dlpack__ = value.__dlpack__


@pytest.mark.parametrize("dtype", [np.float32, bool, ml_dtypes.bfloat16, ml_dtypes.float8_e4m3fn])
def test_dlpack_shares_memory_in_both_directions(dtype):
    x = np.array([[0, 1, 2.5], [-3, 0, 1]]).astype(dtype)
    value = ortpy.OrtValue.ortvalue_from_numpy(x)
    for export in (value.__dlpack__, lambda: OnlyDLPack(value)):
        assert_same(echo(x)(export()), x, 0)
        imported = ortpy.OrtValue.from_dlpack(export()).numpy()
        assert_same(imported, x, 0)
        assert np.shares_memory(imported, x)
        assert imported.flags.writeable


def test_a_dlpack_capsule_serves_once_and_keeps_its_memory():
    capsule = np.arange(1e5)[::-2].__dlpack__()
    assert ortpy.OrtValue.from_dlpack(capsule).numpy()[0] == 99_999
    with pytest.raises(ortpy.InvalidArgument, match="used already"):
        ortpy.OrtValue.from_dlpack(capsule)


def test_sequences_maps_and_optionals():
    tensor = helper.make_tensor_type_proto(TensorProto.FLOAT, None)
    types = {
        "items": helper.make_sequence_type_proto(tensor),
        "counts": helper.make_map_type_proto(TensorProto.STRING, tensor),
        "maybe": helper.make_optional_type_proto(tensor),
    }
    model = build([], {}, ())
    for side in (model.graph.input, model.graph.output):
        side.extend(helper.make_value_info(*entry) for entry in types.items())
    session = load(model)
    assert [entry.type for entry in session.get_outputs()] == [
        *("seq(tensor(float))", "map(string,tensor(float))", "optional(tensor(float))")
    ]
    items, counts, maybe = session.run(None, {"items": ([1, 2], f32(3)), "counts": {"a": 2}})
    assert_same(items[0], f32([1, 2]))
    assert (len(items), counts, maybe) == (2, {"a": 2.0}, None)
    with pytest.raises(ortpy.InvalidArgument, match="item 0 of input 'items' must be float32"):
        session.run(None, {"items": [i64([1])], "counts": {}})


X, W = rand(6, 11), rand(11, 5)


LAYOUTS = {
    "fortran": lambda: np.asfortranarray(X),
    "every_other_column": lambda: rand(6, 22)[:, ::2],
    "reversed": lambda: X[::-1, ::-1],
    "broadcast": lambda: np.broadcast_to(X[0], X.shape),
    "read_only": lambda: np.frombuffer(X.tobytes(), np.float32).reshape(X.shape),
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_memory_layout_does_not_change_the_answer(layout):
    x = LAYOUTS[layout]()
    check("y = MatMul(x, w)  z = Relu(x)", {"x": x}, {"y": x @ W, "z": np.maximum(x, 0)}, {"w": W})


def test_non_ascii_strings_pass_through():
    words = np.array(["", "naïve", "東京", "a b"], object)
    check("y = Identity(x)", {"x": words}, words)


def test_outputs_come_in_the_order_asked_for():
    session = load(build("a = Neg(x)  b = Abs(x)", {"x": X}, ["a", "b"]))
    b, a = session.run(["b", "a"], {"x": X})
    assert_same(a, -X)
    assert_same(b, np.abs(X))
