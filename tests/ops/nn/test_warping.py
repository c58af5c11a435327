import io

import numpy as np
import pytest
from onnx import helper
from support import build, check, f32, i64, load, rand, reference_answer

import ortpy


def node(op, inputs, **attrs):
    return [helper.make_node(op, list(inputs), ["y"], **attrs)]


@pytest.mark.parametrize("aligned", [0, 1])
@pytest.mark.parametrize("padding", ["zeros", "border", "reflection"])
@pytest.mark.parametrize("mode", ["nearest", "linear", "cubic"])
def test_grid_sample(mode, padding, aligned):
    body = node("GridSample", "xg", mode=mode, padding_mode=padding, align_corners=aligned)
    check(body, {"x": rand(2, 19, 5, 7), "g": rand(2, 6, 9, 2) * 2})
    check(body, {"x": rand(3, 2, 9, 8), "g": rand(3, 30, 20, 2) / 2})
    # At a cubic border, ONNX's evaluator clamps the position; PyTorch and onnxruntime each tap.
    if (mode, padding) != ("cubic", "border"):
        feeds = {"x": rand(1, 2, 3, 4, 5).astype(float), "g": rand(1, 2, 2, 3, 3)}
        check(body, feeds, reference_answer)


@pytest.mark.parametrize("padding", ["zeros", "border", "reflection"])
@pytest.mark.parametrize("mode", ["nearest", "linear", "cubic"])
def test_grid_sample_survives_any_coordinates(mode, padding):
    grid = f32([np.nan, 0, np.inf, -np.inf, 1e30, -1e30, 0, 0]).reshape(1, 1, 4, 2)
    feeds = {"x": np.ones((1, 1, 5, 5), np.float32), "g": grid}
    body = node("GridSample", "xg", mode=mode, padding_mode=padding)
    (y,) = load(build(body, feeds)).run(None, feeds)
    assert y[0, 0, 0, 0] == 0
    assert y[0, 0, 0, 3] == pytest.approx(1)


@pytest.mark.parametrize("size", [(2, 1, 3, 5), (2, 3, 2, 4, 3)])
@pytest.mark.parametrize("aligned", [0, 1])
def test_affine_grid(size, aligned):
    feeds = {"t": rand(2, len(size) - 2, len(size) - 1)}
    check(node("AffineGrid", "ts", align_corners=aligned), feeds, consts={"s": i64(size)})


@pytest.mark.parametrize("ratio", [0, 2])
@pytest.mark.parametrize("shift", ["half_pixel", "output_half_pixel"])
@pytest.mark.parametrize("mode", ["avg", "max"])
def test_roi_align(mode, shift, ratio):
    corners = rand(9, 2) * 9 + 4
    rois = np.hstack([corners, corners + abs(rand(9, 2, seed=1)) * 20])
    body = node(
        "RoiAlign",
        "xrb",
        mode=mode,
        coordinate_transformation_mode=shift,
        sampling_ratio=ratio,
        output_height=3,
        output_width=2,
        spatial_scale=0.5,
    )
    check(body, {"x": rand(2, 21, 8, 11) - 1, "r": rois, "b": np.arange(9) % 2})


def test_roi_align_skips_what_lies_outside_and_checks_the_batch():
    rois = f32([[0, 0, 1e12, 1e12], [-1e30, 0, np.inf, np.nan]])
    feeds = {"x": rand(1, 1, 4, 4), "r": rois, "b": i64([0, 0])}
    session = load(build(node("RoiAlign", "xrb"), feeds))
    assert abs(session.run(None, feeds)[0]).max() < 1e-9
    with pytest.raises(ortpy.errors.InvalidArgument, match=r"batch_indices\[1\] is 1"):
        session.run(None, {**feeds, "b": i64([0, 1])})


def test_max_roi_pool():
    rois = f32([[0, 1, 1, 13, 9], [1, -4, 3, 40, 5], [1, 6, 6, 2, 2], [0, 50, 50, 60, 60]])
    body = node("MaxRoiPool", "xr", pooled_shape=[2, 3], spatial_scale=0.5)
    check(body, {"x": rand(2, 3, 8, 9), "r": rois})


@pytest.mark.parametrize(("group", "offset_group"), [(1, 1), (2, 3), (6, 1)])
def test_deform_conv(group, offset_group):
    feeds = {
        "x": rand(2, 6, 5, 6),
        "w": rand(6, 6 // group, 2, 3),
        "o": rand(2, offset_group * 12, 3, 4),
        "b": rand(6),
        "m": rand(2, offset_group * 6, 3, 4),
    }
    window = {"strides": [2, 1], "dilations": [1, 2], "pads": [1, 1, 0, 1]}
    check(
        node("DeformConv", feeds, group=group, offset_group=offset_group, **window), feeds, opset=22
    )


def test_col2im():
    body = node("Col2Im", "xib", strides=[2, 1], dilations=[1, 2], pads=[3, 1, 0, 2])
    check(body, {"x": rand(2, 12, 24)}, consts={"i": i64([6, 7]), "b": i64([2, 3])})
    consts = {"i": i64([20, 32]), "b": i64([3, 3])}
    check(node("Col2Im", "xib"), {"x": rand(2, 27, 18 * 30)}, consts=consts)


@pytest.mark.parametrize("seed", range(8))
def test_non_max_suppression(seed):
    feeds = {
        "b": abs(rand(2, 300 * (seed > 0), 4, seed=seed)),
        "s": rand(2, 5, 300 * (seed > 0), seed=seed).round(1),
        "n": i64([[3, 1 << 62, 0, 40][seed % 4]]),
        "i": f32([seed / 8]),
    }
    if seed > 3:
        feeds["t"] = f32([0.5])
    check(node("NonMaxSuppression", feeds, center_point_box=seed // 2 % 2), feeds)


def test_image_decoder():
    image = pytest.importorskip("PIL.Image")
    pixels, file = np.random.default_rng(0).integers(0, 256, (30, 20, 3), np.uint8), io.BytesIO()
    image.fromarray(pixels).save(file, "PNG")
    stream, body = (
        np.frombuffer(file.getvalue(), np.uint8),
        'y = ImageDecoder<pixel_format="BGR">(x)',
    )
    check(body, {"x": stream}, pixels[..., ::-1])
    check(body, {"x": stream[:200]}, np.zeros((0, 0, 3), np.uint8))
