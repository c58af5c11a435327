"""Tensors with a zero-length axis: no detections, an empty cache, an empty batch."""

import numpy as np
import pytest
from support import assert_same, build, check, f32, i64, load, rand
from support.messages import assert_mentions, error_of


def test_concat_with_an_empty_cache():
    past, new = rand(1, 2, 0, 4), rand(1, 2, 3, 4)
    check("y = Concat<axis=2>(past, new)", {"past": past, "new": new}, new)


def test_linear_layer_on_zero_rows():
    x, consts = rand(1, 0, 24), {"w": rand(24, 10), "b": rand(10)}
    check("t = MatMul(x, w)  y = Add(t, b)", {"x": x}, rand(1, 0, 10), consts)


def test_matmul_over_an_empty_inner_axis_is_zero():
    check("y = MatMul(a, b)", {"a": rand(3, 0), "b": rand(0, 5)}, np.zeros((3, 5), np.float32))


def test_conv_on_an_empty_batch():
    check("y = Conv(x, w)", {"x": rand(0, 3, 6, 6)}, rand(0, 4, 4, 4), {"w": rand(4, 3, 3, 3)})


@pytest.mark.parametrize(("op", "neutral"), [("Sum", 0), ("Prod", 1), ("Max", -np.inf)])
def test_reduction_of_nothing_is_the_neutral_element(op, neutral):
    want = np.full((2, 3), neutral, np.float32)
    body = f"y = Reduce{op}<keepdims=0>(x, axes)"
    check(body, {"x": rand(2, 0, 3)}, want, {"axes": i64([1])}, opset=20)


def test_reducing_the_last_axis_of_zero_rows():
    check("y = ReduceSum<keepdims=0>(x, axes)", {"x": rand(0, 4)}, rand(0), {"axes": i64([-1])})


def test_reshape_with_allowzero_keeps_a_literal_zero():
    check("y = Reshape<allowzero=1>(x, s)", {"x": rand(3, 0)}, rand(1, 3, 0), {"s": i64([1, 3, 0])})


def test_detection_head_alternates_between_some_and_no_boxes():
    body = """
        keep = Greater(scores, threshold)
        found = NonZero(keep)
        rows = Squeeze(found, first)
        y = Gather(boxes, rows)
    """
    boxes, consts = rand(4, 4), {"threshold": f32(0.5), "first": i64([0])}
    session = load(build(body, {"scores": rand(4), "boxes": boxes}, consts=consts))
    for scores in f32([[0.9, 0, 0.7, 0], [0, 0, 0, 0], [0, 1, 0, 0]]):
        (y,) = session.run(None, {"scores": scores, "boxes": boxes})
        assert_same(y, boxes[scores > 0.5])


def test_reshaping_nothing_into_something_names_node_and_shapes():
    x = rand(0, 13)
    model = build("[pick_best] y = Reshape(x, s)", {"x": x}, consts={"s": i64([29])}, dynamic=True)
    assert_mentions(error_of(lambda: load(model).run(None, {"x": x})), "pick_best", 13, 29)
