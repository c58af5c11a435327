"""Operators at the edges of their attributes: Resize, Pad, Slice, pooling, Conv, reductions."""

import numpy as np
import pytest
from support import INT64_MAX, INT64_MIN, assert_same, build, check, f32, i64, load, rand
from support.oracles import conv, conv_transpose, interpolate, pool, softmax

SOURCE_POSITION = {
    "half_pixel": lambda i, old, new: (i + 0.5) * old / new - 0.5,
    "align_corners": lambda i, old, new: i * (old - 1) / (new - 1),
    "asymmetric": lambda i, old, new: i * old / new,
}


@pytest.mark.parametrize("mode", SOURCE_POSITION)
def test_linear_resize_follows_the_coordinate_mode(mode):
    x = want = rand(1, 2, 5, 9)
    for axis, new in ((2, 8), (3, 4)):
        want = interpolate(want, axis, SOURCE_POSITION[mode](np.arange(new), x.shape[axis], new))
    body = f'y = Resize<mode="linear", coordinate_transformation_mode="{mode}">(x, "", "", sizes)'
    check(body, {"x": x}, want, {"sizes": i64([1, 2, 8, 4])})


@pytest.mark.parametrize(
    ("mode", "picked"),
    [("round_prefer_floor", [0, 2, 4, 6]), ("round_prefer_ceil", [1, 3, 5, 7])],
    ids=["prefer_floor", "prefer_ceil"],
)
def test_nearest_resize_breaks_ties_as_asked(mode, picked):
    x = rand(1, 1, 2, 8)
    body = f'y = Resize<mode="nearest", nearest_mode="{mode}">(x, "", scales)'
    check(body, {"x": x}, x[..., picked], {"scales": f32([1, 1, 1, 0.5])})


def test_resize_of_opset_10_is_asymmetric():
    x = rand(1, 1, 3, 4)
    want = interpolate(interpolate(x, 2, np.arange(6) / 2), 3, np.arange(8) / 2)
    consts = {"scales": f32([1, 1, 2, 2])}
    check('y = Resize<mode="linear">(x, scales)', {"x": x}, want, consts, opset=10)


def test_negative_pads_crop():
    x = rand(4, 6)
    want = np.pad(x[1:, :-2], [(0, 2), (1, 0)])
    check("y = Pad(x, pads)", {"x": x}, want, {"pads": i64([-1, 1, 2, -2])})


@pytest.mark.parametrize("mode", ["reflect", "edge", "wrap"])
def test_pad_on_the_outer_axis_only(mode):
    x = rand(4, 5)
    want = np.pad(x, [(2, 1), (0, 0)], mode)
    check(f'y = Pad<mode="{mode}">(x, pads)', {"x": x}, want, {"pads": i64([2, 0, 1, 0])}, 19)


def test_reflect_pad_wider_than_the_input():
    x = rand(2, 3)
    want = np.pad(x, [(0, 0), (5, 4)], "reflect")
    body = '[mirror] y = Pad<mode="reflect">(x, pads)'
    model = build(body, {"x": x}, consts={"pads": i64([0, 5, 0, 4])})
    assert_same(load(model).run(None, {"x": x})[0], want)


@pytest.mark.parametrize(
    ("start", "end", "step", "picked"),
    [
        (-1, INT64_MIN, -1, [6, 5, 4, 3, 2, 1, 0]),
        (-1, INT64_MAX, -1, []),
        (100, -100, -3, [6, 3, 0]),
        (2, INT64_MAX, 2, [2, 4, 6]),
    ],
    ids=["flip", "backwards_to_int_max", "clamped_backwards", "to_int_max"],
)
def test_slice_clamps_its_bounds(start, end, step, picked):
    x = rand(2, 7)
    consts = {"start": i64([start]), "end": i64([end]), "axis": i64([-1]), "step": i64([step])}
    check("y = Slice(x, start, end, axis, step)", {"x": x}, x[:, picked], consts)


@pytest.mark.parametrize(("op", "reduce"), [("MaxPool", np.max), ("AveragePool", np.mean)])
def test_ceil_mode_drops_a_window_that_starts_in_the_padding(op, reduce):
    x = rand(1, 2, 5, 7)
    body = f"y = {op}<kernel_shape=[2,2], strides=[2,2], pads=[1,1,1,1], ceil_mode=1>(x)"
    check(body, {"x": x}, pool(x, reduce, 2, 2, (1, 1), ceil=True), opset=22)


@pytest.mark.parametrize("opset", [11, 19])
def test_average_pool_does_not_count_cells_beyond_the_padding(opset):
    """The spec leaves this divisor open; models exported from PyTorch rely on this one."""
    x = rand(1, 2, 8, 8)
    body = """y = AveragePool<kernel_shape=[3,3], strides=[2,2], pads=[1,1,1,1],
                              ceil_mode=1, count_include_pad=1>(x)"""
    check(body, {"x": x}, pool(x, np.mean, 3, 2, (1, 1), ceil=True, count_pad=True), opset=opset)


@pytest.mark.parametrize(
    ("mode", "pads"), [("SAME_UPPER", (0, 0, 1, 1)), ("SAME_LOWER", (1, 1, 0, 0))]
)
def test_strided_same_conv_puts_the_odd_pad_on_the_right_side(mode, pads):
    x, w = rand(1, 2, 6, 8), rand(3, 2, 3, 3)
    body = f'y = Conv<auto_pad="{mode}", strides=[2,2]>(x, w)'
    check(body, {"x": x}, conv(x, w, pads, stride=2), {"w": w})


def test_same_conv_with_dilation():
    x, w = rand(1, 2, 9, 8), rand(3, 2, 3, 3)
    body = 'y = Conv<auto_pad="SAME_UPPER", dilations=[3,3]>(x, w)'
    check(body, {"x": x}, conv(x, w, (3, 3, 3, 3), dilation=3), {"w": w})


@pytest.mark.parametrize(
    ("attribute", "kept"),
    [('auto_pad="SAME_UPPER"', slice(0, 8)), ("output_shape=[8,8]", slice(1, 9))],
    ids=["same_upper", "output_shape"],
)
def test_conv_transpose_crops_the_side_the_spec_names(attribute, kept):
    x, w = rand(1, 2, 4, 4), rand(2, 3, 3, 3)
    want = conv_transpose(x, w, 2)[:, :, kept, kept]
    check(f"y = ConvTranspose<strides=[2,2], {attribute}>(x, w)", {"x": x}, want, {"w": w})


def test_reduce_with_empty_axes_reduces_everything():
    x = rand(2, 3, 4)
    check("y = ReduceSum<keepdims=0>(x, axes)", {"x": x}, x.sum(), {"axes": i64([])})


def test_reduce_noop_without_axes_returns_integers_unchanged():
    x = np.arange(6, dtype=np.int32).reshape(2, 3)
    check("y = ReduceSum<noop_with_empty_axes=1>(x)", {"x": x}, x)


def test_reduce_noop_still_squares():
    x = rand(2, 3)
    body = "y = ReduceSumSquare<noop_with_empty_axes=1>(x, axes)"
    check(body, {"x": x}, x * x, {"axes": i64([])}, opset=18)


def test_reduce_axes_can_arrive_at_run_time():
    x = rand(2, 3, 4)
    want = x.mean((0, 2), keepdims=True)
    check("y = ReduceMean(x, axes)", {"x": x, "axes": i64([0, -1])}, want, opset=18)


@pytest.mark.parametrize(
    ("opset", "attribute", "axes"),
    [(11, "", (1, 2, 3)), (12, "<axis=2>", (2, 3)), (13, "<axis=2>", 2), (13, "", 3)],
    ids=["11_default", "12_axis", "13_axis", "13_default"],
)
def test_softmax_axis_means_what_the_opset_says(opset, attribute, axes):
    x = rand(2, 3, 4, 5)
    check(f"y = Softmax{attribute}(x)", {"x": x}, softmax(x, axes), opset=opset)


def test_top_k_prefers_the_lower_index_among_equals():
    x = f32([[1, 5, 5, -np.inf, 5, 1], [-np.inf, -np.inf, 2, -np.inf, -np.inf, -np.inf]])
    order = i64([[1, 2, 4, 0], [2, 0, 1, 3]])
    want = {"values": np.take_along_axis(x, order, 1), "order": order}
    check("values, order = TopK(x, k)", {"x": x}, want, {"k": i64([4])})
