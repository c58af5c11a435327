"""Each place where ortpy leans on another package. `make test-oldest` runs this beside the oldest
releases that pyproject.toml allows, so the tests' own code must get by with those too.
"""

import json
import pickle

import ml_dtypes
import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper, numpy_helper
from support import assert_same, build, f32, load, rand

import ortpy
from ortpy import backend
from ortpy._kernels import dtypes
from ortpy.cli import main

X, W = rand(40, 64), rand(64, 48)


def linear():
    return build("y = MatMul(x, w)", {"x": X}, consts={"w": W})


def test_the_demo(capsys):
    assert main(["demo", "--json"]) == 0
    report = json.loads(capsys.readouterr().out)
    assert report["correct"] > 0.95 * len(report["labels"])


def test_the_backend():
    assert_same(backend.run_model(linear(), [X]).y, X @ W)
    assert_same(backend.run_node(helper.make_node("Neg", ["x"], ["y"]), [X]).y, -X)


def test_saving_caching_and_pickling(tmp_path):
    options = ortpy.SessionOptions()
    options.optimized_model_filepath = str(tmp_path / "saved.onnx")
    options.add_session_config_entry("session.optimized_model_external_initializers_file_name", "w")
    ortpy.InferenceSession(linear(), options)
    options = ortpy.SessionOptions()
    options.cache_dir = str(tmp_path / "cache")
    sessions = [ortpy.InferenceSession(tmp_path / "saved.onnx", options) for _ in range(2)]
    assert sessions[1]._cache_entry
    for session in (*sessions, pickle.loads(pickle.dumps(sessions[1]))):
        assert_same(session.run(None, {"x": X})[0], X @ W)


def test_stored_data_sets(tmp_path):
    onnx.save(linear(), tmp_path / "model.onnx")
    (folder := tmp_path / "test_data_set_0").mkdir()
    for name, array in (("input_0", X), ("output_0", X @ W)):
        onnx.save_tensor(numpy_helper.from_array(array), folder / f"{name}.pb")
    assert main(["test", str(tmp_path), "--atol", "1e-4"]) == 0


def test_bfloat16_through_dlpack():
    x = f32([1, -2.5]).astype(ml_dtypes.bfloat16)
    model = build("y = Neg(x)", {"x": f32([0, 0])})
    model.graph.input[0].type.tensor_type.elem_type = TensorProto.BFLOAT16
    capsule = ortpy.OrtValue.ortvalue_from_numpy(x).__dlpack__()
    assert_same(load(model).run(None, {"x": capsule})[0], -x, 0)


def test_a_type_that_ml_dtypes_lacks_says_what_to_upgrade(monkeypatch):
    monkeypatch.delattr(ml_dtypes, "float8_e8m0fnu", raising=False)
    monkeypatch.delitem(dtypes._NUMPY, dtypes.FLOAT8E8M0, raising=False)
    model = build("y = Identity(x)", {"x": f32([1])})
    model.graph.input[0].type.tensor_type.elem_type = dtypes.FLOAT8E8M0
    with pytest.raises(ortpy.NotImplemented, match=r"no float8_e8m0fnu.*upgrade ml_dtypes"):
        load(model)


def test_an_operator_that_onnx_lacks_says_what_to_upgrade(monkeypatch):
    monkeypatch.setattr(onnx.defs, "onnx_opset_version", lambda: 21)
    with pytest.raises(ortpy.NotImplemented, match=r"Pack 'y'.*upgrade onnx"):
        load(build([helper.make_node("Pack", ["x"], ["y"])], {"x": np.uint8([1])}, opset=29))


@pytest.mark.parametrize(
    ("kind", "data"),
    [
        (TensorProto.INT4, b"\x81\x07"),
        (TensorProto.UINT4, b"\xf1\x07"),
        (TensorProto.FLOAT8E4M3FN, b"\x38\xb0\x7e"),
        (TensorProto.BFLOAT16, b"\x80\x3f\x00\xc0\x49\x40"),
    ],
)
def test_narrow_weights_are_saved_as_they_came(tmp_path, kind, data):
    model = build("w32 = Cast<to = 1>(w)  y = Mul(x, w32)", {"x": f32([1, 1, 1])})
    model.graph.initializer.add(name="w", data_type=kind, dims=[3], raw_data=data)
    options = ortpy.SessionOptions()
    options.graph_optimization_level = ortpy.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.optimized_model_filepath = str(tmp_path / "saved.onnx")
    ortpy.InferenceSession(model, options)
    assert onnx.load(tmp_path / "saved.onnx").graph.initializer[0] == model.graph.initializer[0]
