"""Single quantised layers are exact. Scales are powers of two, so that no float rounds."""

import numpy as np
import pytest
from support import build, check, f32, load, steps
from support.quantised import SIGNS, attributes, centred, convolve, quantise, quantised

from ortpy import errors


def random_convolution(rng, x_type, w_type):
    rank = int(rng.choice([1, 2, 2, 2, 3]))
    group, channels, filters = [
        (1, rng.choice([1, 3, 8, 21, 64]), rng.choice([1, 16, 37, 64, 130])),
        (rng.choice([2, 3]), rng.choice([1, 4, 5]), rng.choice([2, 20, 70])),
        (rng.choice([2, 16, 19, 80]), 1, 1),
    ][rng.choice([0, 0, 1, 2])]
    taps = rng.integers(1, 4, rank)
    settings = {
        "group": int(group),
        "strides": rng.integers(1, 3, rank).tolist(),
        "dilations": rng.choice([1, 1, 2], rank).tolist(),
        "pads": (rng.integers(0, 3, 2 * rank) * rng.integers(2)).tolist(),
    }
    sizes = (taps - 1) * settings["dilations"] + rng.integers(1, [300, 14, 5][rank - 1], rank)
    x = quantised(rng, x_type, rng.choice([0, 1, 1, 1, 2, 2]), group * channels, *sizes)
    w = quantised(rng, w_type, group * filters, channels, *taps)
    w_zero = quantised(rng, w_type, len(w)) if rng.integers(2) else np.zeros(len(w), w_type)
    x_zero = quantised(rng, x_type)
    sums = convolve(centred(x, x_zero), centred(w.T, w_zero).T, **settings)
    return x, {"w": w, "xz": x_zero, "wz": w_zero}, attributes(settings), sums


@pytest.mark.parametrize(("a_type", "b_type"), SIGNS)
@pytest.mark.parametrize("seed", range(8))
def test_exact_matrix_product(seed, a_type, b_type):
    rng = np.random.default_rng(seed)
    depth, columns = rng.choice([1, 7, 64, 130, 900]), rng.choice([1, 15, 48, 64, 200])
    rows = [(), (0,), (1,), (5,), (2, 7), (49,), (3, 100), (13,)][seed]
    a, b = quantised(rng, a_type, *rows, depth), quantised(rng, b_type, depth, columns)
    a_zero, b_zero = quantised(rng, a_type), quantised(rng, b_type, *[columns][: seed % 2])
    want = (centred(a, a_zero) @ centred(b, b_zero)).astype(np.int32)
    session = check(
        "y = MatMulInteger(a, b, az, bz)", {"a": a}, want, {"b": b, "az": a_zero, "bz": b_zero}
    )
    assert steps(session) == ["ortpy.IntegerProduct"]
    check("y = MatMulInteger(a, b)", {"a": a}, a.astype(np.int32) @ b.astype(np.int32), {"b": b})


@pytest.mark.parametrize("depth", [4, 8, 12, 16, 20, 37, 64])
@pytest.mark.parametrize("zero", [0, -128, 127])
def test_exact_where_16_bit_sums_would_saturate(depth, zero):
    """Weights that meet in 16 bits add up to just below, at and above what fits."""
    rng = np.random.default_rng(depth)
    sizes = [0, 0, 1, 31, 32, 33, 63, 64, 65, 126, 127, 128, 255]
    mixed = rng.choice(sizes, (depth, 300)) * rng.choice([-1, 1], (depth, 300))
    even = np.broadcast_to(sizes, (depth, len(sizes)))
    b = np.clip(np.hstack([mixed, abs(mixed), -abs(mixed), even, -even]) + zero, -128, 127)
    a = np.vstack([np.full(depth, 255), 255 * rng.integers(0, 2, (12, depth))])
    consts = {"b": b.astype(np.int8), "az": np.uint8(0), "bz": np.int8(zero)}
    want = (a @ (b - zero)).astype(np.int32)
    check("y = MatMulInteger(a, b, az, bz)", {"a": a.astype(np.uint8)}, want, consts)


@pytest.mark.parametrize(("x_type", "w_type"), SIGNS)
@pytest.mark.parametrize("seed", range(10))
def test_exact_convolution(seed, x_type, w_type):
    rng = np.random.default_rng([seed, SIGNS.index((x_type, w_type))])
    x, consts, settings, sums = random_convolution(rng, x_type, w_type)
    body = f"y = ConvInteger {settings} (x, w, xz, wz)"
    assert "ortpy.IntegerProduct" in steps(check(body, {"x": x}, sums.astype(np.int32), consts))


@pytest.mark.parametrize(("x_type", "w_type"), SIGNS)
@pytest.mark.parametrize("seed", range(6))
def test_exact_requantised_convolution(seed, x_type, w_type):
    rng = np.random.default_rng([seed, 9, SIGNS.index((x_type, w_type))])
    x, consts, settings, sums = random_convolution(rng, x_type, w_type)
    filters = len(consts["w"])
    scales, bias = f32(2.0 ** rng.integers(-9, -5, filters)), rng.integers(-9999, 9999, filters)
    consts |= {"xs": f32(0.5), "ws": scales, "b": bias.astype(np.int32), "ys": f32(2)}
    consts["yz"] = quantised(rng, x_type)
    real = np.moveaxis((np.moveaxis(sums, 1, -1) + bias) * scales * 0.5, -1, 1)
    body = f"y = QLinearConv {settings} (x, xs, xz, w, ws, wz, ys, yz, b)"
    session = load(build(body, {"x": x}, consts=consts, dynamic=True))
    assert set(steps(session)) <= {"Transpose", "Reshape", "ortpy.IntegerProduct"}
    np.testing.assert_array_equal(session.run(None, {"x": x})[0], quantise(real, 2, consts["yz"]))


@pytest.mark.parametrize(("x_type", "w_type"), SIGNS)
@pytest.mark.parametrize(
    ("shape", "filters", "pads"),
    [((1, 32, 26, 26), 17, 0), ((2, 45, 15, 23), 70, 1), ((1, 128, 22, 30), 66, 2)],
)
def test_exact_winograd_convolution(shape, filters, pads, x_type, w_type):
    rng = np.random.default_rng(filters)
    x, w = quantised(rng, x_type, *shape), quantised(rng, w_type, filters, shape[1], 3, 3)
    x_zero, w_zero = quantised(rng, x_type), w_type(np.iinfo(w_type).max - 120)
    sums = convolve(centred(x, x_zero), centred(w, w_zero), pads=[pads] * 4)
    body = f"y = ConvInteger <pads = {[pads] * 4}> (x, w, xz, wz)"
    check(body, {"x": x}, sums.astype(np.int32), {"w": w, "xz": x_zero, "wz": w_zero})


@pytest.mark.parametrize(("channels", "zero"), [(114, 0), (115, 0), (32, 127)])
def test_exact_at_the_limits_of_winograd(channels, zero):
    x, w = np.full((1, channels, 26, 26), 255, np.uint8), np.full((16, channels, 3, 3), -128, "i1")
    want = np.full((1, 16, 24, 24), 255 * (-128 - zero) * 9 * channels, np.int32)
    check('y = ConvInteger(x, w, "", wz)', {"x": x}, want, {"w": w, "wz": np.int8(zero)})


def test_exact_saturation_of_huge_results():
    a, b = np.full((2, 8), 255, np.uint8), np.tile(np.array([127, -128], np.int8), (8, 64))
    consts = {"b": b, "one": f32(1), "tiny": f32(1e-9), "z": np.uint8(0), "bz": np.int8(0)}
    want = np.tile(np.array([255, 0], np.uint8), (2, 64))
    check("y = QLinearMatMul(a, one, z, b, one, bz, tiny, z)", {"a": a}, want, consts)


def test_exact_at_the_extremes():
    a = np.full((7, 4000), 255, np.uint8)
    b = np.tile(np.array([127, -128, 126], np.int8), (4000, 30))
    check("y = MatMulInteger(a, b)", {"a": a}, a.astype(np.int32) @ b.astype(np.int32), {"b": b})


def test_operands_that_are_not_constant():
    rng = np.random.default_rng(0)
    feeds = {"a": quantised(rng, np.uint8, 2, 5, 600), "b": quantised(rng, np.int8, 2, 600, 4)}
    feeds |= {"az": quantised(rng, np.uint8, 5), "bz": quantised(rng, np.int8, 4)}
    want = centred(feeds["a"], feeds["az"][:, None]) @ centred(feeds["b"], feeds["bz"])
    check("y = MatMulInteger(a, b, az, bz)", feeds, want.astype(np.int32))
    x, consts, settings, sums = random_convolution(rng, np.uint8, np.int8)
    check(f"y = ConvInteger {settings} (x, w, xz, wz)", {"x": x, **consts}, sums.astype(np.int32))


@pytest.mark.parametrize(("a_type", "b_type"), SIGNS)
@pytest.mark.parametrize(
    ("a", "b"),
    [
        ((7, 130), (130, 83)),
        ((9, 5, 7), (9, 7, 16)),
        ((2, 1, 3, 64), (3, 64, 2)),
        ((5,), (5,)),
        ((2, 0), (0, 3)),
    ],
)
def test_matrices_that_are_fed(a, b, a_type, b_type):
    rng = np.random.default_rng(0)
    feeds = {"a": quantised(rng, a_type, *a), "b": quantised(rng, b_type, *b)}
    zeros = {"az": quantised(rng, a_type), "bz": quantised(rng, b_type)}
    sums = np.asarray(centred(feeds["a"], zeros["az"]) @ centred(feeds["b"], zeros["bz"]))
    session = check("y = MatMulInteger(a, b, az, bz)", feeds, sums.astype(np.int32), zeros)
    assert steps(session) == ["ortpy.FedIntegerProduct"]
    check("y = MatMulInteger(a, b)", feeds, np.int32(feeds["a"]) @ np.int32(feeds["b"]))
    body, consts = "y = QLinearMatMul(a, s, az, b, s, bz, ys, az)", {"s": f32(0.25), "ys": f32(64)}
    session = check(body, feeds, quantise(sums / 16, 64, zeros["az"]), consts | zeros)
    assert "ortpy.FedIntegerProduct" in steps(session)


def test_fed_sums_beyond_int32_do_not_wrap_when_scaled():
    feeds = {"a": np.full((1, 40000), 255, np.uint8), "b": np.full((40000, 2), 255, np.uint8)}
    body = "p = DequantizeLinear(a, s)  q = DequantizeLinear(b, s)  y = MatMul(p, q)"
    check(body, feeds, np.full((1, 2), 40000 * 255.0**2 / 4, "f4"), {"s": f32(0.5)}, tol=1e-3)


@pytest.mark.parametrize(("x_type", "w_type"), SIGNS)
@pytest.mark.parametrize("seed", range(6))
def test_filters_that_are_fed(seed, x_type, w_type):
    x, given, settings, sums = random_convolution(np.random.default_rng(seed), x_type, w_type)
    check(f"y = ConvInteger {settings} (x, w, xz, wz)", {"x": x, **given}, sums.astype(np.int32))


@pytest.mark.parametrize(
    ("a", "zero", "message"),
    [
        (np.zeros((2, 5), np.uint8), np.uint8(0), "take 4 values"),
        (np.zeros((2, 4), np.uint8), np.int8(0), "zero point"),
        (np.zeros((2, 4), np.int16), np.int16(0), "uint8 or int8"),
    ],
)
def test_operands_that_do_not_fit(a, zero, message):
    consts = {"b": np.ones((4, 3), np.int8), "z": zero}
    session = load(build("y = MatMulInteger(a, b, z)", {"a": a}, consts=consts, dynamic=True))
    with pytest.raises(errors.InvalidArgument, match=message):
        session.run(None, {"a": a})
