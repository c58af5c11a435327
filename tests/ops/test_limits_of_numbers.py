"""Operators at the edges of their types: infinities, subnormals, ties and long sums."""

import math
from fractions import Fraction

import ml_dtypes
import numpy as np
import pytest
from support import INT64_MAX, INT64_MIN, build, check, f32, i64, load, rand, steps

HALF = Fraction(1, 2)


@pytest.mark.parametrize("function", ["Exp", "Softplus"])
@pytest.mark.parametrize("producer", ["MatMul", "Conv"])
def test_an_epilogue_keeps_subnormals(producer, function):
    x = f32([-90, -95, -99]).reshape(1, 1, 3, 1)
    w = np.ones((1, 1) if producer == "MatMul" else (1, 1, 1, 1), np.float32)
    body = f"p = {producer}(x, w)  e = {function}(p)  y = Log(e)"
    check(body, {"x": x}, x, {"w": w}, tol=1e-3)


@pytest.mark.parametrize(("shape", "axis"), [((1, 3), 1), ((1, 99), 1), ((3, 20), 0)])
def test_softmax_keeps_subnormals(shape, axis):
    x = np.full(shape, -95, np.float32)
    np.moveaxis(x, axis, 0)[0] = 0
    check(f"p = Softmax<axis={axis}>(x)  y = Log(p)", {"x": x}, x, tol=1e-3)


@pytest.mark.parametrize("exponent", [0.5, -0.5, 2, 3, -1])
def test_the_short_cuts_of_pow_keep_its_special_cases(exponent):
    x = f32([-0.0, 0, -np.inf, np.inf, -4, 4])
    (y,) = load(build("y = Pow(x, e)", {"x": x}, consts={"e": f32(exponent)})).run(None, {"x": x})
    with np.errstate(all="ignore"):
        want = np.float_power(x, exponent)
    assert list(map(repr, y.tolist())) == list(map(repr, want.tolist()))


@pytest.mark.parametrize("sizes", [(700, 700), (300_000,), (1, 300_000), (300_000, 1)], ids=str)
@pytest.mark.parametrize("channels", [1, 4])
def test_a_large_window_keeps_its_digits(sizes, channels):
    feeds = {"x": np.full((1, channels, *sizes), 0.1, np.float32)}
    window = f"kernel_shape={list(sizes)}"
    body = f"a = AveragePool<{window}>(x)  b = GlobalAveragePool(x)  c = LpPool<{window}>(x)"
    a, b, c = load(build(body, feeds, "abc")).run(None, feeds)
    np.testing.assert_allclose([a, b, c / math.sqrt(math.prod(sizes))], 0.1, rtol=1e-5)


@pytest.mark.parametrize("rounding", ["round_prefer_floor", "round_prefer_ceil"])
@pytest.mark.parametrize("coordinates", ["half_pixel", "asymmetric", "half_pixel_symmetric"])
@pytest.mark.parametrize("by_scale", [False, True])
def test_nearest_resize_breaks_exact_ties_as_told(rounding, coordinates, by_scale):
    settings = f'nearest_mode="{rounding}", coordinate_transformation_mode="{coordinates}"'
    body = f"y = Resize<{settings}>(x, , {'' if by_scale else ','} s)"
    given = f32 if by_scale else i64
    session = load(build(body, {"x": f32([0]), "s": given([1])}, dynamic=True))
    for before in (10, 14, 20, 30):
        for after in range(3, 45):
            scale, x = Fraction(after, before), f32(np.arange(before))
            (y,) = session.run(None, {"x": x, "s": given([scale if by_scale else after])})
            shift = {"half_pixel": HALF / scale - HALF, "asymmetric": 0}.get(
                coordinates, (HALF - HALF * len(y)) / scale + HALF * (before - 1)
            )
            places = [index / scale + shift for index in range(len(y))]
            up = rounding == "round_prefer_ceil"
            nearest = [math.floor(p + HALF) if up else math.ceil(p - HALF) for p in places]
            assert y.tolist() == np.clip(nearest, 0, before - 1).tolist()


@pytest.mark.parametrize("is_constant", [True, False])
@pytest.mark.parametrize(
    ("base", "exponent", "want"),
    [
        (f32([-1, 1]), i64(2**24 + 1), [-1, 1]),
        (f32([-1, 1]), np.int32(-(2**24) - 1), [-1, 1]),
        (np.float16([-1, 1]), i64(2**24 + 1), [-1, 1]),
        (f32([-2, 1]), np.float64(2 + 1e-12), [np.nan, 1]),
        (np.int32([0, -1]), i64(2**32), [0, 1]),
    ],
)
def test_an_exponent_is_not_rounded(base, exponent, want, is_constant):
    operand = {"e": np.asarray(exponent)}
    feeds, consts = ({}, operand) if is_constant else (operand, {})
    check("y = Pow(x, e)", {"x": base, **feeds}, np.array(want, base.dtype), consts, tol=0)


@pytest.mark.parametrize("dtype", [np.float16, np.float32, np.float64])
def test_floats_are_spelt_as_onnxruntime_spells_them(dtype):
    x = f32([0.1, 1 / 3, 1e6, 1234567, 123456789, 1e20, 1e-4, 1e-5, -0.0, 100, -np.inf, np.nan])
    with np.errstate(over="ignore"):
        check("y = Cast<to=8>(x)", {"x": x.astype(dtype)})


@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16, np.float32, np.float64])
@pytest.mark.parametrize("bounds", ["", ", one", ", , one"])
def test_a_missing_bound_of_clip_is_the_largest_finite_number(dtype, bounds):
    largest = float(ml_dtypes.finfo(dtype).max)
    want = [1 if bounds == ", one" else -largest, 1 if bounds == ", , one" else largest, np.nan]
    feeds, consts = {"x": np.array([-np.inf, np.inf, np.nan], dtype)}, {"one": np.ones((), dtype)}
    check(f"y = Clip(x{bounds})", feeds, np.array(want, dtype), consts, tol=0)


def test_a_missing_attribute_of_clip_is_the_largest_finite_number():
    check("y = Clip<min=0.0>(x)", {"x": f32([-np.inf, np.inf])}, opset=10, tol=0)


@pytest.mark.parametrize("step", [1, 2, -1, -2, INT64_MAX, -INT64_MAX])
@pytest.mark.parametrize("end", [2**31 - 1, INT64_MAX - 1, -(2**31), INT64_MIN])
def test_slice_to_the_limits_of_its_integers(end, step):
    consts = {"start": i64([2]), "end": i64([end]), "axis": i64([0]), "step": i64([step])}
    body = "y = Slice(x, start, end, axis, step)  n = Shape(y)"
    check(body, {"x": rand(5)}, consts=consts, outputs="yn")


def test_q_gemm_gives_floats_without_an_output_zero_point():
    consts = {"s": f32(0.5), "z": np.uint8(10), "b": np.uint8([[12]])}
    body = 'y = com.microsoft.QGemm(a, s, z, b, s, z, "", s)'
    check(body, {"a": np.uint8([[7]])}, f32([[-1.5]]), consts)


@pytest.mark.parametrize(
    "body",
    [
        "p = DequantizeLinear(x, s)  q = DequantizeLinear(w, s)  y = MatMul(p, q)",
        "y = com.microsoft.MatMulIntegerToFloat(x, w, s, s)",
        """p = DequantizeLinear(x, s)  t = Unsqueeze(p, last)  q = DequantizeLinear(filters, s)
        c = Conv(t, q)  y = Squeeze(c, last)""",
    ],
    ids=["MatMul", "MatMulIntegerToFloat", "Conv"],
)
def test_a_real_product_of_bytes_does_not_wrap_over_a_long_axis(body):
    depth = 40_000
    x, w = np.full((2, depth), 255, np.uint8), np.full((depth, 3), 255, np.uint8)
    consts = {"w": w, "filters": w.T[..., None].copy(), "s": f32(0.5), "last": i64([2])}
    check(body, {"x": x}, np.full((2, 3), depth * 127.5**2, np.float32), consts, tol=1e-3)


def test_a_long_product_of_small_bytes_stays_in_integers():
    x, w = np.full((2, 40_000), 255, np.uint8), np.ones((40_000, 3), np.int8)
    body = "p = DequantizeLinear(x, s)  q = DequantizeLinear(w, s)  y = MatMul(p, q)"
    session = check(body, {"x": x}, f32(x) @ f32(w), {"w": w, "s": f32(1)})
    assert steps(session) == ["ortpy.IntegerProduct"]


@pytest.mark.parametrize("opset", [7, 9])
@pytest.mark.parametrize("read", ["y", "yabcd"])
def test_old_batch_normalization_trains_if_it_lists_statistics(opset, read):
    consts = {name: abs(rand(3, seed=seed)) for seed, name in enumerate(["s", "t", "mean", "var"])}
    body = "y, a, b, c, d = BatchNormalization(x, s, t, mean, var)"
    check(body, {"x": rand(4, 3, 5)}, consts=consts, opset=opset, outputs=read)
