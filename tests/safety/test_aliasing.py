"""A result belongs to the caller: it shares memory with no input, weight or other result."""

import numpy as np
import pytest
from support import assert_same, build, check, i64, load, rand


@pytest.mark.parametrize(
    ("body", "output"),
    [("unused = Neg(x)", "x"), ("y = Identity(x)", "y"), ("y = Reshape(x, flat)", "y")],
    ids=["input_as_output", "identity", "reshape"],
)
def test_result_survives_reuse_of_the_input_buffer(body, output):
    x = rand(32)
    session = load(build(body, {"x": x}, [output], consts={"flat": i64([-1])}))
    (y,) = session.run(None, {"x": x})
    x[:] = 0
    assert_same(y, rand(32))


def test_results_survive_later_runs():
    x, w = rand(8, 8), rand(8, 8, seed=99)
    session = load(build("t = MatMul(x, w)  y = Relu(t)", {"x": x}, consts={"w": w}))
    results = [session.run(None, {"x": rand(8, 8, seed=seed)})[0] for seed in range(10)]
    for seed, y in enumerate(results):
        assert_same(y, np.maximum(rand(8, 8, seed=seed) @ w, 0))


def test_writing_to_a_constant_result_does_not_change_the_model():
    x, w = rand(64), rand(64, seed=1)
    session = load(build("y = Add(x, w)  z = Identity(w)", {"x": x}, ["y", "z"], consts={"w": w}))
    session.run(None, {"x": x})[1][:] = 0
    y, z = session.run(None, {"x": x})
    assert_same(y, x + w)
    assert_same(z, w)


def test_in_place_friendly_node_does_not_clobber_a_value_still_needed():
    x = rand(4, 6)
    body = "t = Neg(x)  view = Reshape(t, flat)  y = Relu(view)  z = Add(t, x)"
    want = {"y": np.maximum(-x, 0).ravel(), "z": np.zeros_like(x)}
    check(body, {"x": x}, want, {"flat": i64([-1])})
