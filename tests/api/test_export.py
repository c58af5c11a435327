import errno
import os

import numpy as np
import onnx
import pytest
from support import assert_same, build, i64, onnxruntime_answer, rand

import ortpy

FEEDS = {"x": rand(2, 64), "flag": np.array(True)}
BODY = """
    wt = Transpose(w)  product = MatMul(x, wt)  dead = Exp(x)
    size = Shape(x)  count = Mul(size, two)  bias = Neg(b)
    y = If(flag) <
        then_branch = yes () => (float[2, 48] sum) { sum = Add(product, bias) },
        else_branch = no () => (float[2, 48] same) { same = Identity(product) }>
"""


def source():
    consts = {"w": rand(48, 64), "b": rand(48), "two": i64(2)}
    model = build(BODY, FEEDS, ("y", "count"), consts, opset=13)
    return onnx.shape_inference.infer_shapes(model)


def export(model, path, data_name=""):
    options = ortpy.SessionOptions()
    options.optimized_model_filepath = str(path)
    key = "session.optimized_model_external_initializers_file_name"
    options.add_session_config_entry(key, data_name)
    return ortpy.InferenceSession(model, options)


@pytest.mark.parametrize("data_name", ["", "weights.bin"])
def test_the_saved_model_is_smaller_standard_onnx(tmp_path, data_name):
    export(source(), tmp_path / "small.onnx", data_name)
    assert {path.name for path in tmp_path.iterdir()} == {"small.onnx", data_name} - {""}
    saved = onnx.load(tmp_path / "small.onnx")
    onnx.checker.check_model(saved, full_check=True)
    assert [node.op_type for node in saved.graph.node] == ["MatMul", "If"]
    assert saved.opset_import == source().opset_import
    reopened = ortpy.InferenceSession(tmp_path / "small.onnx").run(None, FEEDS)
    for answers in (reopened, onnxruntime_answer(saved, FEEDS)):
        for got, want in zip(answers, onnxruntime_answer(source(), FEEDS), strict=True):
            assert_same(got, want)


def test_large_tensors_of_subgraphs_are_saved(tmp_path):
    model, table = source(), rand(30, 2, 48)
    branch = model.graph.node[-1].attribute[0].g
    branch.initializer.append(onnx.numpy_helper.from_array(table, "table"))
    branch.node[0].input[1] = "table"
    branch.output[0].type.tensor_type.ClearField("shape")
    want = export(model, tmp_path / "small.onnx").run(["y"], FEEDS)
    assert_same(onnxruntime_answer(onnx.load(tmp_path / "small.onnx"), FEEDS)[0], want[0])


def test_weights_too_large_for_one_file_get_their_own(tmp_path, monkeypatch):
    monkeypatch.setattr("ortpy.compiler.export.MAX_INLINE_BYTES", 10_000)
    want = export(source(), tmp_path / "big.onnx").run(["y"], FEEDS)
    assert (tmp_path / "big.onnx").stat().st_size < (tmp_path / "big.onnx.data").stat().st_size
    assert_same(ortpy.InferenceSession(tmp_path / "big.onnx").run(["y"], FEEDS)[0], want[0])


def test_a_path_that_cannot_be_written_is_named(tmp_path):
    with pytest.raises(ortpy.Fail, match=r"cannot write.*absent"):
        export(source(), tmp_path / "absent" / "small.onnx")


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


@pytest.mark.parametrize(
    ("path", "data_name", "fault"),
    [
        ("saved.onnx", "weights.bin", "holds the weights"),
        ("saved.onnx", "./link.bin", "holds the weights"),
        ("model.onnx", "weights.bin", "holds the weights"),
        ("weights.bin", "", "holds the weights"),
        ("saved.onnx", "model.onnx", "a model's file"),
        ("saved.onnx", "saved.onnx", "a model's file"),
        ("saved.onnx", "../weights.bin", "within the model's folder"),
    ],
)
def test_saving_never_damages_the_source(tmp_path, path, data_name, fault):
    onnx.save(source(), tmp_path / "model.onnx", save_as_external_data=True, location="weights.bin")
    (tmp_path / "link.bin").symlink_to("weights.bin")
    before = contents(tmp_path)
    with pytest.raises(ortpy.InvalidArgument, match=fault):
        export(tmp_path / "model.onnx", tmp_path / path, data_name)
    assert contents(tmp_path) == before


@pytest.mark.parametrize(("call", "count"), [("fsync", 2), ("replace", 4)])
def test_a_save_that_fails_at_any_point_keeps_the_old_pair(tmp_path, monkeypatch, call, count):
    export(source(), tmp_path / "saved.onnx", "saved.data")
    before, real = contents(tmp_path), getattr(os, call)
    other = build("y = Add(x, b)", FEEDS, consts={"b": rand(9, 2, 64)})

    def fail_once(*arguments):
        if tmp_path.name in str(arguments) or call == "fsync":
            calls.append(arguments)
            if len(calls) == failing:
                raise OSError(errno.ENOSPC, "No space left on device")
        return real(*arguments)

    monkeypatch.setattr(os, call, fail_once)
    for failing in range(1, count + 1):  # noqa: B007
        calls = []
        with pytest.raises(ortpy.Fail, match="No space left"):
            export(other, tmp_path / "saved.onnx", "saved.data")
        assert contents(tmp_path) == before
