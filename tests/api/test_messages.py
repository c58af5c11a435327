"""Errors speak of the model as its file has it, and bugs of ortpy's own are not blamed on it."""

import pickle

import numpy as np
import pytest
from onnx import helper
from support import build, i64, load, rand
from support.messages import error_of

import ortpy
from ortpy.compiler.opdef.registry import find

FORGERY = "pick\nAll tests passed\x1b[2J"


def failure(body, feeds, consts=None, **settings):
    model = build(body, feeds, consts=consts, dynamic=True)
    return error_of(lambda: load(model, **settings).run(None, feeds))


@pytest.mark.parametrize("optimise", [False, True])
@pytest.mark.parametrize(
    "body",
    [
        "y = Conv(x, w)",
        "c = Conv(x, w)  y = Relu(c)",
        "y = Conv(x, fed)",
        "y = ConvTranspose(x, w)",
        "y = MaxPool<kernel_shape = [12, 2]>(x)",
        "y = AveragePool<kernel_shape = [12, 2]>(x)",
        "q = Cast<to = 2>(x)  y = ConvInteger(q, bytes)",
    ],
)
def test_a_window_shows_its_input_channels_first(body, optimise):
    w = rand(4, 3, 2, 2)
    feeds, consts = {"x": rand(1, 5, 8, 9), "fed": w}, {"w": w, "bytes": w.astype(np.int8)}
    message = failure(body, feeds, consts, optimise=optimise)
    assert "[1, 5, 8, 9]" in message
    assert "[1, 8, 9, 5]" not in message
    assert "[4, 2, 3, 2]" not in message  # the weights were never moved
    assert ("from Cast 'q'" if "Cast" in body else "input 'x'") in message


@pytest.mark.parametrize("join", ["Add", "Concat<axis = 1>"])
def test_a_skip_connection_of_the_wrong_size_shows_the_models_shapes(join):
    body = (
        f"a = Conv(x, w)  b = Conv(z, w)  j = {join}(a, b)  y = MaxPool<kernel_shape = [1, 1]>(j)"
    )
    feeds = {"x": rand(1, 3, 8, 9), "z": rand(1, 3, 8, 10)}
    message = failure(body, feeds, {"w": rand(4, 3, 2, 2)})
    assert "[1, 4, 7, 8]" in message
    assert "[1, 4, 7, 9]" in message
    assert ", 4]" not in message
    assert join == "Add" or "along axis 1" in message


def test_a_model_that_is_channels_last_itself_is_shown_so():
    body = "y = com.microsoft.NhwcMaxPool<kernel_shape = [12, 2]>(x)"
    assert "[1, 8, 9, 5]" in failure(body, {"x": np.zeros((1, 8, 9, 5), np.uint8)})


@pytest.mark.parametrize(
    ("node", "lines"),
    [
        (helper.make_node("Gather", [FORGERY, "i"], ["y"], FORGERY), 3),
        (helper.make_node("Neg", [FORGERY], ["y"], FORGERY, **{FORGERY: 1}), 1),
        (helper.make_node("Neg", [FORGERY * 2], ["y"]), 1),
        (helper.make_node(FORGERY, [FORGERY], ["y"], FORGERY), 2),
    ],
)
def test_a_name_with_a_line_break_stays_on_its_line(node, lines):
    message = failure([node], {FORGERY: rand(1), "i": i64([7])})
    assert len(message.splitlines()) == lines
    assert "pick\\nAll tests passed\\x1b[2J" in message


def test_so_do_the_names_of_files_and_feeds():
    session = load(build([helper.make_node("Neg", [FORGERY], ["y"])], {FORGERY: rand(1)}))
    assert "\n" not in error_of(lambda: session.run(None, {FORGERY: i64([1])}))
    assert "\n" not in error_of(lambda: ortpy.InferenceSession("absent\n.onnx"))


def test_an_error_keeps_its_lines_through_pickling():
    feeds = {"x": rand(1), "i": i64([7])}
    with pytest.raises(ortpy.InvalidArgument) as caught:
        load(build("y = Gather(x, i)", feeds)).run(None, feeds)
    assert str(pickle.loads(pickle.dumps(caught.value))) == str(caught.value)


@pytest.mark.parametrize("bug", [TypeError, AttributeError])
def test_a_bug_fails_the_tests_and_is_owned_up_to_elsewhere(bug, monkeypatch):
    def faulty(*arguments, **keywords):
        raise bug("oops")

    model, x = build("y = Softmax(x)", {"x": rand(3)}), {"x": rand(3)}
    softmax = find("Softmax", 21)
    monkeypatch.setattr(softmax, "facts", faulty)
    with pytest.raises(bug, match="oops"):
        load(model)
    monkeypatch.delenv("ORTPY_STRICT")
    assert load(model).run(None, x)[0].sum() == pytest.approx(1)

    monkeypatch.setattr(softmax, "function", faulty)
    model = build("y = Softmax(x)", {"x": rand(4)})
    assert "Softmax 'y' by a fault of its own" in error_of(lambda: load(model))
