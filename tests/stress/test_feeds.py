"""Whatever numpy can hold is read correctly; a wrong feed is refused by name."""

import numpy as np
import pytest
from support import assert_same, build, check, load, rand
from support.messages import assert_mentions, error_of

X, W = rand(6, 11), rand(11, 5)

LAYOUTS = {
    "fortran": lambda: np.asfortranarray(X),
    "every_other_column": lambda: rand(6, 22)[:, ::2],
    "reversed": lambda: X[::-1, ::-1],
    "broadcast": lambda: np.broadcast_to(X[0], X.shape),
    "read_only": lambda: np.frombuffer(X.tobytes(), np.float32).reshape(X.shape),
}


@pytest.fixture
def session():
    return load(build("y = MatMul(features, w)", {"features": X}, consts={"w": W}))


@pytest.mark.parametrize("layout", LAYOUTS)
def test_memory_layout_does_not_change_the_answer(layout):
    x = LAYOUTS[layout]()
    check("y = MatMul(x, w)  z = Relu(x)", {"x": x}, {"y": x @ W, "z": np.maximum(x, 0)}, {"w": W})


def test_byte_swapped_floats_are_converted(session):
    swapped = X.astype(X.dtype.newbyteorder())
    assert_same(session.run(None, {"features": swapped})[0], X @ W)


def test_non_ascii_strings_pass_through():
    words = np.array(["", "naïve", "東京", "a b"], object)
    check("y = Identity(x)", {"x": words}, words)


def test_wrong_dtype_names_the_input_and_the_type(session):
    message = error_of(lambda: session.run(None, {"features": X.astype(np.float64)}))
    assert_mentions(message, "features", ("double", "float64"))


def test_wrong_length_names_the_input_and_both_lengths(session):
    message = error_of(lambda: session.run(None, {"features": rand(6, 19)}))
    assert_mentions(message, "features", 19, 11)


def test_missing_input_is_named(session):
    assert_mentions(error_of(lambda: session.run(None, {})), "features")


def test_python_float_for_a_scalar_is_converted():
    feeds = {"x": X, "keep_rate": rand()}
    session = load(build("y = Mul(x, keep_rate)", feeds))
    assert_same(session.run(None, {"x": X, "keep_rate": 0.5})[0], X / 2)


def test_outputs_come_in_the_order_asked_for():
    session = load(build("a = Neg(x)  b = Abs(x)", {"x": X}, ["a", "b"]))
    b, a = session.run(["b", "a"], {"x": X})
    assert_same(a, -X)
    assert_same(b, np.abs(X))
