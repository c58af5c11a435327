"""Initializers, declared shapes, external data and file paths."""

import shutil

import numpy as np
import onnx
import pytest
from support import assert_same, build, check, declare, f32, i64, load, rand
from support.messages import assert_mentions, error_of

import ortpy

X, W = rand(2, 16), rand(16, 24)


def linear():
    return build("y = MatMul(x, w)", {"x": X}, consts={"w": W})


def save_external(model, folder, data="weights.bin"):
    """Save with every initializer, however small, in a separate file."""
    folder.mkdir(parents=True, exist_ok=True)
    path = folder / "model.onnx"
    onnx.save(model, path, save_as_external_data=True, location=data, size_threshold=0)
    return path


def assert_linear(session):
    assert_same(session.run(None, {"x": X})[0], X @ W)


def test_initializer_used_as_a_shape_and_as_data():
    x, shape = rand(12), i64([3, 4])
    body = "y = Reshape(x, shape)  z = Add(shape, n)"
    check(
        body, {"x": x, "n": i64([1, 1])}, {"y": x.reshape(3, 4), "z": shape + 1}, {"shape": shape}
    )


def test_long_list_of_split_sizes():
    x, names = rand(60), [f"part{i}" for i in range(40)]
    sizes = i64([1, 2] * 20)
    want = dict(zip(names, np.split(x, np.cumsum(sizes)[:-1]), strict=True))
    check(f"{', '.join(names)} = Split(x, sizes)", {"x": x}, want, {"sizes": sizes})


def test_initializer_that_is_also_an_input_is_only_a_default():
    x, gain = rand(3), f32([2, 2, 2])
    model = build("g = Neg(gain)  y = Mul(x, g)", {"x": x}, consts={"gain": gain})
    model.graph.input.append(declare("gain", gain, [3]))
    session = load(model)
    assert_same(session.run(None, {"x": x, "gain": f32([5, 6, 7])})[0], x * f32([-5, -6, -7]))
    assert_same(session.run(None, {"x": x})[0], x * -2)


def test_one_symbolic_name_for_two_lengths_is_computed():
    body = """
        a1 = Neg(a)  a2 = Exp(a1)  total = ReduceSum(a2)
        b1 = Add(b, total)  b2 = Sqrt(b1)  y = Neg(b2)
    """
    a, b = rand(13), np.abs(rand(29))
    model = build(body, {"a": a, "b": b})
    for value in model.graph.input:
        value.type.tensor_type.shape.dim[0].dim_param = "sequence"
    assert_same(load(model).run(None, {"a": a, "b": b})[0], -np.sqrt(b + np.exp(-a).sum()))


def test_output_shape_left_over_from_a_batch_of_one():
    x = rand(5, 3)
    model = build("y = Relu(x)", {"x": x}, dynamic=True)
    model.graph.output[0].CopyFrom(declare("y", x, [1, 3]))
    assert_same(load(model).run(None, {"x": x})[0], np.maximum(x, 0))


def test_reshape_target_stored_as_external_data(tmp_path):
    want = X.reshape(8, 4)
    model = build("y = Reshape(x, shape)", {"x": X}, consts={"shape": i64([8, -1])})
    session = ortpy.InferenceSession(str(save_external(model, tmp_path)))
    assert_same(session.run(None, {"x": X})[0], want)


def test_external_data_is_found_next_to_the_model_not_in_the_working_folder(tmp_path, monkeypatch):
    save_external(linear(), tmp_path / "models")
    (tmp_path / "weights.bin").write_bytes(bytes(W.nbytes))
    monkeypatch.chdir(tmp_path)
    assert_linear(ortpy.InferenceSession("models/model.onnx"))


def test_model_and_data_are_links_into_a_download_cache(tmp_path):
    blobs, snapshot = tmp_path / "blobs", tmp_path / "snapshots" / "main"
    save_external(linear(), blobs)
    snapshot.mkdir(parents=True)
    for name, blob in (("model.onnx", "1f3a"), ("weights.bin", "9c07")):
        (blobs / name).rename(blobs / blob)
        (snapshot / name).symlink_to(f"../../blobs/{blob}")
    assert_linear(ortpy.InferenceSession(str(snapshot / "model.onnx")))


def test_missing_external_data_names_the_file(tmp_path):
    path = save_external(linear(), tmp_path)
    (tmp_path / "weights.bin").unlink()
    assert_mentions(error_of(lambda: ortpy.InferenceSession(str(path))), "weights.bin")


def test_half_downloaded_model_names_the_file(tmp_path):
    path = tmp_path / "partial.onnx"
    path.write_bytes(linear().SerializeToString()[:700])
    assert_mentions(error_of(lambda: ortpy.InferenceSession(str(path))), "partial.onnx")


def test_files_can_be_deleted_once_loaded(tmp_path):
    session = ortpy.InferenceSession(str(save_external(linear(), tmp_path / "download")))
    shutil.rmtree(tmp_path / "download")
    assert_linear(session)


@pytest.mark.parametrize("folder", ["模型 目录", "modèles_été"], ids=["chinese", "accents"])
def test_non_ascii_folder_with_external_data(tmp_path, folder):
    assert_linear(ortpy.InferenceSession(save_external(linear(), tmp_path / folder)))
