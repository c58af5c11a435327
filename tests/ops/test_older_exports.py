"""Operators from before the standard had them, and the leeway that old models count on."""

import numpy as np
import pytest
from onnx import helper
from support import assert_same, build, check, f32, i64, load, onnxruntime_answer, rand
from support.facts import check_facts

import ortpy
from ortpy.runtime.settings import Tuning

IMAGE = rand(2, 3, 5, 6)


def i32(values):
    return np.asarray(values, np.int32)


@pytest.mark.parametrize(
    "call",
    [
        "Affine<alpha = 2.0, beta = -1.0>(x)",
        "Scale<scale = 0.5>(x)",
        "ImageScaler<scale = 0.25, bias = [1.0, 2.0, 3.0]>(x)",
        "ScaledTanh<alpha = 2.0, beta = 0.5>(x)",
        "ParametricSoftplus<alpha = 2.0, beta = 50.0>(x)",
        "Crop<border = [1, 2, 3, 0]>(x)",
        "Crop<border = [1, 2, 0, 0], scale = [2, 4]>(x)",
        "DynamicSlice(x, starts, ends)",
        "DynamicSlice(x, starts, ends, axes)",
        "MeanVarianceNormalization(x)",
        "MeanVarianceNormalization<across_channels = 1>(x)",
        "MeanVarianceNormalization<normalize_variance = 0>(x)",
    ],
)
def test_the_early_zoo(call):
    feeds = {"x": IMAGE, "starts": i32([1, -2]), "ends": i32([9, 99]), "axes": i32([3, 2])}
    check(f"y = {call}", feeds, opset=8)


@pytest.mark.parametrize("window", ["[0, 4, 0, 2]", "[0, 4, 0, 0], scale = [2, 2]"])
def test_a_crop_beyond_the_image_is_refused(window):
    with pytest.raises(ortpy.InvalidArgument, match="Crop 'y'"):
        load(build(f"y = Crop<border = {window}>(x)", {"x": IMAGE})).run(None, {"x": IMAGE})


BYTES = (IMAGE * 40).astype(np.int8)
CONTRIB = {
    "ExpandDims(x, a)": {"x": IMAGE, "a": i32(-2)},
    "ExpandDims(a, x)": {"a": IMAGE, "x": i32(4)},
    "GatherND(x, i)": {"x": IMAGE, "i": i32([[1, 2], [0, -1]])},
    "GridSample(x, g)": {"x": IMAGE, "g": rand(2, 4, 3, 2)},
    'GridSample<mode = "bicubic", align_corners = 1>(x, g)': {"x": IMAGE, "g": rand(2, 4, 3, 2)},
    "Inverse(x)": {"x": rand(2, 3, 4, 4) + 4 * np.eye(4, dtype=np.float32)},
    "Inverse(d)": {"d": rand(3, 3).astype(np.float64)},
    "NhwcMaxPool<kernel_shape = [2, 3], pads = [1, 0, 0, 1]>(x)": {"x": BYTES},
    "NhwcMaxPool<kernel_shape = [2], strides = [2], ceil_mode = 1>(x)": {"x": BYTES[0].view("u1")},
    "Pad(x, p, v)": {"x": IMAGE[0, 0], "p": i64([[1, 0, 2, -1]]), "v": f32([7])},
    'Pad<mode = "reflect">(x, p)': {"x": IMAGE[0, 0], "p": i64([1, 0, 2, 1])},
    "Range(a, b)": {"a": i32([2]), "b": i32([7])},
    "Range(a, b, c)": {"a": f32(2), "b": f32(-1), "c": f32(-0.75)},
    "TransposeMatMul<transA = 1, alpha = 0.5>(x, x)": {"x": IMAGE},
    "Trilu<upper = 0>(x, k)": {"x": IMAGE, "k": i64(-1)},
}


@pytest.mark.parametrize("call", CONTRIB)
def test_contrib_operators(call):
    check(f"y = com.microsoft.{call}", CONTRIB[call], opset=12)


def test_copies_between_devices_are_no_copies():
    check("t = MemcpyFromHost(x)  n = Neg(t)  y = MemcpyToHost(n)", {"x": IMAGE}, -IMAGE)


@pytest.mark.parametrize("counts_padding", [0, 1])
def test_a_quantised_pool_takes_a_window_longer_than_its_axis(counts_padding):
    window = f"kernel_shape = [2, 2], strides = [2, 2], count_include_pad = {counts_padding}"
    body = f"y = com.microsoft.QLinearAveragePool<{window}>(x, s, z, s, z)"
    check(body, {"x": np.uint8([[[[10, 50, 30, 42]]]])}, consts={"s": f32(0.5), "z": np.uint8(0)})


def test_contrib_unique():
    check("y, i, n = com.microsoft.Unique(x)", {"x": f32([2, 1, 1, 3, 4, 3])}, outputs="yin")


def test_a_singular_matrix_leaves_its_batch_alone():
    x = f32([[[1, 2], [2, 4]], [[2, 0], [0, 4]]])
    check(
        "y = com.microsoft.Inverse(x)", {"x": x}, f32([[[np.nan] * 2] * 2, [[0.5, 0], [0, 0.25]]])
    )


@pytest.mark.parametrize("attributes", ["", "<seed = 42, positive = 0>", "<seed = -1>"])
@pytest.mark.parametrize(
    "x",
    [
        np.array([["", "a", "ab", "abc"], ["abcd", "naïve", "東京都", "b"]], object),
        i32([3, -1, 0]),
        i64([[2**40, -5]]),
        f32(0.5),
        np.zeros((0, 2)),
    ],
    ids=lambda x: x.dtype.name,
)
def test_murmur_hash(x, attributes):
    check(f"y = com.microsoft.MurmurHash3{attributes}(x)", {"x": x})


@pytest.mark.parametrize("size", [(3, 4), (1, 1), (7, 1)])
@pytest.mark.parametrize("mode", ["bilinear", "nearest"])
def test_crop_and_resize(mode, size):
    boxes = [[0, 0, 1, 1], [0.9, 0.8, 0.13, 0.21], [-0.3, 0.1, 0.6, 1.4], [np.nan, 0, 1, 1]]
    feeds = {"x": IMAGE, "r": f32(boxes), "i": i32([1, 0, 1, 0]), "s": i32(size)}
    attributes = f'mode = "{mode}", extrapolation_value = -7.0'
    check(f"y = com.microsoft.CropAndResize<{attributes}>(x, r, i, s)", feeds)


def test_a_file_saved_for_one_cpu_says_how_to_save_it_again():
    model = build("y = com.microsoft.nchwc.ReorderInput(x)", {"x": IMAGE})
    model.opset_import.add(domain="com.microsoft.nchwc", version=1)
    with pytest.raises(ortpy.NotImplemented, match=r"for one CPU.*again.*ORT_ENABLE_EXTENDED"):
        load(model)


@pytest.mark.parametrize("opset", [11, 19])
@pytest.mark.parametrize(
    "op", ["MaxPool<", "LpPool<", "AveragePool<", "AveragePool<count_include_pad = 1,"]
)
@pytest.mark.parametrize(
    "window",
    [
        "kernel_shape = [7, 2], strides = [3, 2]",
        "kernel_shape = [2, 9], strides = [1, 4], pads = [0, 1, 0, 1]",
        'kernel_shape = [7, 7], strides = [7, 7], auto_pad = "VALID"',
        "kernel_shape = [6, 2]",
    ],
)
def test_a_pool_takes_a_window_longer_than_its_axis(op, window, opset):
    check(f"y = {op} {window}>(x)", {"x": IMAGE}, opset=opset)


@pytest.mark.parametrize(
    "shapes", [[(2, 3), (0, 5)], [(0, 0), (2, 3), (0, 1), (1, 3)], [(0, 3), (0, 5)]], ids=str
)
def test_concat_passes_over_empty_parts_of_another_width(shapes):
    feeds = {f"x{index}": rand(*shape) for index, shape in enumerate(shapes)}
    body = f"y = Concat<axis = 0>({', '.join(feeds)})  size = Shape(y)"
    want = onnxruntime_answer(build(body, feeds, dynamic=True), feeds)[0]
    check(body, feeds, {"y": want, "size": i64(want.shape)})
    check_facts(build(body, feeds, dynamic=True), feeds, Tuning())
    check(
        f"s = SequenceConstruct({', '.join(feeds)})  y = ConcatFromSequence<axis = 0>(s)",
        feeds,
        want,
    )


@pytest.mark.parametrize("shape", [(4, 0), (1, 5)])
def test_concat_refuses_a_part_that_would_leave_a_gap(shape):
    feeds = {"a": rand(2, 3), "b": rand(*shape)}
    with pytest.raises(ortpy.InvalidArgument, match="may differ only along axis 0"):
        load(build("y = Concat<axis = 0>(a, b)", feeds)).run(None, feeds)


@pytest.mark.parametrize("place", range(3))
@pytest.mark.parametrize(("opset", "attributes"), [(11, {}), (13, {}), (18, {"num_outputs": 3})])
def test_split_counts_outputs_that_have_no_name(place, opset, attributes):
    names = ["y" if index == place else "" for index in range(3)]
    x = f32(range(6))
    check(
        [helper.make_node("Split", ["x"], names, **attributes)],
        {"x": x},
        x[2 * place :][:2],
        opset=opset,
    )


def test_notes_of_tools_and_unknown_groups_are_passed_over():
    data = build("y = Neg<__note = 1>(x)", {"x": IMAGE}).SerializeToString()
    opening, closing = b"\xa3\x38", b"\xa4\x38"  # of a group in field 900
    group = opening + b"\x08\x05" + opening + closing + closing
    assert_same(ortpy.InferenceSession(data + group).run(None, {"x": IMAGE})[0], -IMAGE)
    for damaged in (opening, closing, opening * 10_000 + closing * 10_000):
        with pytest.raises(ortpy.InvalidProtobuf):
            ortpy.InferenceSession(data + damaged)
