import numpy as np
import pytest
from onnx import helper
from support import build, check, f32, i64, load, rand, reference_answer
from support.oracles import interpolate

import ortpy

COORDINATES = ["half_pixel", "pytorch_half_pixel", "half_pixel_symmetric", "align_corners"]
COORDINATES += ["asymmetric", "tf_crop_and_resize"]
ROUNDINGS = ["round_prefer_floor", "round_prefer_ceil", "floor", "ceil"]


def resize(*inputs, **attrs):
    return [helper.make_node("Resize", ["x", *inputs], ["y"], **attrs)]


@pytest.mark.parametrize("seed", range(60))
def test_interpolation_along_any_axes(seed):
    rng = np.random.default_rng(seed)
    shape = rng.choice([2, 3, 7, 19, 33], rng.integers(1, 4))
    axes = rng.permutation(len(shape))[: rng.integers(1, len(shape) + 1)]
    starts, ends = rng.uniform(-0.2, 0.3, len(axes)), rng.uniform(0.7, 1.2, len(axes))
    consts = {"roi": f32([*starts, *ends] if seed % 4 else [*ends, *starts])}
    if by_size := rng.random() < 0.5:
        consts["size"] = rng.integers(1, 50, len(axes))
    else:
        consts["size"] = f32(rng.choice([0.5625, 0.625, 1, 1.75, 2, 3.25], len(axes)))
    body = resize(
        *["roi", "", "size"] if by_size else ["roi", "size"],
        axes=axes.tolist(),
        mode=str(rng.choice(["linear", "cubic"])),
        coordinate_transformation_mode=COORDINATES[seed % 6],
        antialias=int(rng.integers(2)),
        exclude_outside=int(rng.integers(2)),
        extrapolation_value=7.0,
    )
    if seed % 6 != 5:
        consts["roi"] = f32([])
        body[0].input[1] = ""
    x = rand(*shape).astype(np.float64 if seed % 5 == 0 else np.float32)
    check(body, {"x": x}, reference_answer, consts)


@pytest.mark.parametrize("rounding", ROUNDINGS)
@pytest.mark.parametrize("coordinates", [*COORDINATES[:5], "tf_half_pixel_for_nn"])
def test_nearest_picks_the_pixels_that_onnxruntime_does(coordinates, rounding):
    body = resize("", "", "n", coordinate_transformation_mode=coordinates, nearest_mode=rounding)
    for sizes in ([2, 3, 9, 70], [2, 3, 5, 17], [1, 6, 21, 7]):
        check(body, {"x": rand(2, 3, 14, 42)}, consts={"n": i64(sizes)}, tol=0)


@pytest.mark.parametrize("channels", [1, 3, 16, 40])
@pytest.mark.parametrize(
    "dtype", [bool, np.int8, np.float16, np.float32, np.int64, complex, object]
)
def test_nearest_copies_any_type(dtype, channels):
    x = (rand(2, 5, 9, channels) * 9).astype(np.int64)
    x = x.astype(str).astype(object) if dtype is object else x.astype(dtype)
    consts = {"s": f32([1, 2, 3, 1])}
    check(resize("", "s"), {"x": x}, x.repeat(2, 1).repeat(3, 2), consts, tol=0)


@pytest.mark.parametrize("dtype", [np.uint8, np.int8, np.int32])
def test_interpolated_integers_round_and_saturate(dtype):
    x = np.array([0, 127, 127, 0, 0, 90, 3], dtype)
    check(resize("", "s", mode="cubic"), {"x": x}, reference_answer, {"s": f32([3])})


@pytest.mark.parametrize("scales", [[2, 4, 1], [0.5, 0.25, 1], [1, 2, 2]])
def test_uint8_images(scales):
    x = np.random.default_rng(0).integers(0, 256, (6, 44, 3), np.uint8)
    check(resize("", "s", mode="linear"), {"x": x}, reference_answer, {"s": f32(scales)})


@pytest.mark.parametrize("shape", [(1, 2, 3, 9001), (1, 4, 300, 48)])
def test_long_rows_are_cut_up(shape):
    consts = {"s": f32([1, 1, 2, 2] if shape[3] > 100 else [1, 2, 2, 1])}
    check(resize("", "s", mode="linear"), {"x": rand(*shape)}, consts=consts)


@pytest.mark.parametrize("mode", ["nearest", "linear"])
@pytest.mark.parametrize(
    ("op", "opset", "scales"), [("Resize", 10, [1, 1, 0.7, 0.6]), ("Upsample", 9, [1, 1, 1.7, 2])]
)
def test_old_forms(op, opset, scales, mode):
    body = f'y = {op}<mode="{mode}">(x, s)'
    check(body, {"x": rand(1, 2, 10, 15)}, consts={"s": f32(scales)}, opset=opset)


def test_resizing_to_nothing():
    check(resize("", "", "n"), {"x": rand(2, 3)}, rand(2, 0), {"n": i64([2, 0])})


@pytest.mark.parametrize(
    ("shape", "size", "message"),
    [
        ((2, 2), f32([1, np.nan]), "not positive"),
        ((2, 2), f32([1, 1e30]), "too large"),
        ((2, 2), f32([2]), "must be 2 floats"),
        ((2, 2), f32([]), "exactly one"),
        ((2, 2), i64([2, -1]), "cannot be resized"),
        ((2, 0), i64([2, 3]), "cannot be resized"),
        ((2, 2), i64([2, 1 << 40]), "out of range"),
    ],
)
def test_bad_sizes_are_refused(shape, size, message):
    feeds = {"x": rand(*shape), "s": size}
    body = resize("", "s") if size.dtype == np.float32 else resize("", "", "s")
    with pytest.raises(ortpy.errors.InvalidArgument, match=message):
        load(build(body, feeds)).run(None, feeds)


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


@pytest.mark.parametrize("dtype", ["f4", "f8", "u1", "i4"])
@pytest.mark.parametrize("mode", ["nearest", "linear", "cubic"])
def test_many_tiny_planes_get_what_each_would_alone(mode, dtype):
    x = abs(rand(3, 43, 4, 5) * 50).astype(dtype)
    model = build(
        resize("", "s", mode=mode), {"x": x}, consts={"s": f32([1, 1, 2, 1.5])}, dynamic=True
    )
    session = load(model)
    alone = [session.run(None, {"x": plane[None, None]})[0] for plane in x.reshape(-1, 4, 5)]
    np.testing.assert_array_equal(session.run(None, {"x": x})[0], np.reshape(alone, (3, 43, 8, 7)))
