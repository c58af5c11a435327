"""Initializers that are also inputs."""

import os
import pickle

import numpy as np
import onnx
import pytest
from support import assert_same, build, i64, load, rand, steps

import ortpy
from ortpy.api import original

X, W, B = rand(2, 40), rand(40, 50), rand(50)


def linear():
    return build(
        "p = MatMul(x, w) y = Add(p, b)", {"x": X, "w": W, "b": B}, consts={"w": W, "b": B}
    )


def test_defaults_are_constants_until_a_feed_overrides_them():
    session = load(linear())
    assert steps(session) == ["ortpy.Linear"]
    assert [x.name for x in session.get_inputs()] == ["x"]
    assert [x.name for x in session.get_overridable_initializers()] == ["w", "b"]
    for fed in ({}, {"b": -B}, {"w": -W}, {"w": 2 * W, "b": 3 * B}, {"b": 2 * B}, {}):
        want = X @ fed.get("w", W) + fed.get("b", B)
        assert_same(session.run(None, {"x": X} | fed)[0], want)
    assert len(session._overrides._programs) == 2
    with pytest.raises(ortpy.InvalidArgument, match="'b' has 3 entries"):
        session.run(None, {"x": X, "b": rand(3)})


@pytest.mark.parametrize("is_large", [False, True])
def test_overriding_works_after_the_files_are_gone(tmp_path, monkeypatch, is_large):
    monkeypatch.setattr(original, "MAX_BYTES_IN_MEMORY", 100 if is_large else 1 << 20)
    onnx.save(linear(), tmp_path / "model.onnx", save_as_external_data=True, location="data")
    session = ortpy.InferenceSession(tmp_path / "model.onnx")
    for file in tmp_path.iterdir():
        os.remove(file)
    binding = session.io_binding()
    binding.bind_cpu_input("x", X)
    binding.bind_cpu_input("b", -B)
    binding.bind_output("y")
    session.run_with_iobinding(binding)
    assert_same(binding.copy_outputs_to_cpu()[0], X @ W - B)
    assert_same(pickle.loads(pickle.dumps(session)).run(None, {"x": X})[0], X @ W + B)


@pytest.mark.parametrize("default", [[8, 10], [7, 7]])
def test_a_default_shape_binds_neither_the_load_nor_the_outputs(default):
    model = build("y = Reshape(x, s)", {"x": X, "s": i64(default)}, consts={"s": i64(default)})
    session = load(model)
    assert session.get_outputs()[0].shape == [None, None]
    assert session.run(None, {"x": X, "s": i64([4, 20])})[0].shape == (4, 20)


def test_large_bytes_leave_memory_and_still_pickle():
    weights = rand(600, 600)
    session = load(build("y = MatMul(x, w)", {"x": rand(1, 600)}, consts={"w": weights}))
    assert isinstance(session._original._model, original.SpilledStore)
    (y,) = pickle.loads(pickle.dumps(session)).run(None, {"x": np.eye(1, 600, dtype=np.float32)})
    assert_same(y, weights[:1])
