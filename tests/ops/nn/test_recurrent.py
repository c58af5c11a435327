"""RNN, GRU and LSTM."""

import numpy as np
import pytest
from onnx import helper
from support import assert_same, build, check, load, onnxruntime_answer, rand

from ortpy import errors

GATES = {"RNN": 1, "GRU": 3, "LSTM": 4}
CELLS = [("RNN", {}), ("GRU", {}), ("GRU", {"linear_before_reset": 1}), ("LSTM", {})]


class Layer:
    def __init__(self, op, steps=5, batch=3, hidden=19, optional="blhcp", **attrs):
        count, width = 1 + (attrs.get("direction") == "bidirectional"), GATES[op] * hidden
        arrays = {
            "x": rand(steps, batch, 7),
            "w": rand(count, width, 7) / 3,
            "r": rand(count, width, hidden) / hidden**0.5,
            "b": rand(count, 2 * width) / 3,
            "l": np.int32((np.arange(batch) * 2 + steps) % (steps + 1)),
            "h": rand(count, batch, hidden),
            "c": rand(count, batch, hidden, seed=1),
            "p": rand(count, 3 * hidden),
        }
        names = [n if n in "xwr" + optional else "" for n in arrays][: 8 if op == "LSTM" else 6]
        self.outputs = ("y", "y_h", "y_c")[: 3 if op == "LSTM" else 2]
        self.node = helper.make_node(op, names, self.outputs, hidden_size=hidden, **attrs)
        self.feeds = {name: arrays[name] for name in names if name}

    def model(self):
        return build([self.node], self.feeds, self.outputs)

    def answers(self):
        return dict(zip(self.outputs, onnxruntime_answer(self.model(), self.feeds), strict=True))

    def check(self, want):
        """With packed weights, with weights that are fed, and in double precision."""
        feeds = {name: array for name, array in self.feeds.items() if name not in "wr"}
        check([self.node], feeds, want, {name: self.feeds[name] for name in "wr"})
        for dtype in ("f4", "f8"):
            self.feeds = {n: a if n == "l" else a.astype(dtype) for n, a in self.feeds.items()}
            results = load(self.model()).run(None, self.feeds)
            for got, expected in zip(results, want.values(), strict=True):
                assert_same(got, expected.astype(dtype))


@pytest.mark.parametrize(("op", "attrs"), CELLS)
@pytest.mark.parametrize("direction", ["forward", "reverse", "bidirectional"])
@pytest.mark.parametrize("optional", ["", "bhc", "blhcp"])
def test_directions_and_optional_inputs(op, attrs, direction, optional):
    layer = Layer(op, optional=optional, direction=direction, **attrs)
    layer.check(layer.answers())


@pytest.mark.parametrize(("op", "attrs"), CELLS)
@pytest.mark.parametrize(("batch", "hidden"), [(1, 1), (26, 48), (2, 330)])
def test_every_way_of_sharing_out_the_work(op, attrs, batch, hidden):
    layer = Layer(op, 4, batch, hidden, "blhc", direction="bidirectional", **attrs)
    layer.check(layer.answers())


@pytest.mark.parametrize(("op", "attrs"), CELLS)
def test_batch_first(op, attrs):
    want = Layer(op, direction="bidirectional", **attrs).answers()
    layer = Layer(op, direction="bidirectional", layout=1, **attrs)
    layer.feeds = {n: a.swapaxes(0, 1).copy() if n in "xhc" else a for n, a in layer.feeds.items()}
    layer.check({name: np.moveaxis(array, -2, 0) for name, array in want.items()})


@pytest.mark.parametrize(
    ("op", "attrs"),
    [
        ("LSTM", {"clip": 0.4}),
        ("GRU", {"clip": 0.4}),
        ("LSTM", {"input_forget": 1}),
        (
            "LSTM",
            {
                "activations": ["HardSigmoid", "Softsign", "Relu"],
                "activation_alpha": [0.3],
                "activation_beta": [0.4],
            },
        ),
        ("GRU", {"activations": ["Sigmoid", "Elu"], "activation_alpha": [0.7]}),
        ("GRU", {"activations": ["Sigmoid", "LeakyRelu"], "activation_alpha": [0.1]}),
        ("RNN", {"activations": ["Softplus"]}),
        ("RNN", {"activations": ["ThresholdedRelu"], "activation_alpha": [0.5]}),
        ("RNN", {"activations": ["Affine"], "activation_alpha": [0.5], "activation_beta": [0.1]}),
        (
            "RNN",
            {"activations": ["ScaledTanh"], "activation_alpha": [2.0], "activation_beta": [0.3]},
        ),
    ],
)
def test_options(op, attrs):
    layer = Layer(op, **attrs)
    layer.check(layer.answers())


def test_no_steps_leave_the_state_as_it_was():
    layer = Layer("LSTM", steps=0, optional="hc")
    layer.check({"y": rand(0, 1, 3, 19), "y_h": layer.feeds["h"], "y_c": layer.feeds["c"]})


@pytest.mark.parametrize(
    ("name", "array", "message"),
    [
        ("l", np.int32([1, 6, 2]), r"sequence_lens\[1\] is 6, but X has 5 steps"),
        ("x", rand(5, 3, 8), "X has 8 features, but W takes 7"),
        ("h", rand(1, 2, 19), r"initial_h must have the shape \[1, 3, 19\]"),
        ("r", rand(1, 76, 18), r"R must have the shape \[1, 76, 19\]"),
    ],
)
def test_operands_that_do_not_fit(name, array, message):
    layer = Layer("LSTM")
    layer.feeds[name] = array
    with pytest.raises(errors.InvalidArgument, match=message):
        load(layer.model()).run(None, layer.feeds)
