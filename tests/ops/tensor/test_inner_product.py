"""Winograd's inner product against float64, forced on whatever the CPU is."""

import ml_dtypes
import numpy as np
import pytest
from support import assert_same, build, check, f32, load, rand

import ortpy
from ortpy._kernels.gemm.inner_product import BalancedWeights
from ortpy.compiler.passes.cpu import inner_product


@pytest.fixture(autouse=True)
def _forced(monkeypatch):
    monkeypatch.setattr(inner_product, "has_spare_adders", lambda: True)
    monkeypatch.setattr(inner_product, "MIN_WEIGHTS", 0)


def model_of(w):
    return build("y = MatMul(x, w)", {"x": rand(1, len(w))}, consts={"w": w}, dynamic=True)


def multiply(x, w, threads=1, **settings):
    options = ortpy.SessionOptions()
    options.intra_op_num_threads = threads
    for name, value in settings.items():
        setattr(options, name, value)
    return ortpy.InferenceSession(model_of(w).SerializeToString(), options).run(None, {"x": x})[0]


def assert_accurate(got, x, w):
    """Each output is held to the size of its own terms, whatever its neighbours' are."""
    x, w = x.astype(np.float64), w.astype(np.float64)
    assert (np.abs(got - x @ w) <= 2e-5 * np.sqrt(x**2 @ w**2)).all()


@pytest.mark.parametrize(
    ("rows", "depth", "columns"),
    [(20, 96, 96), (23, 101, 97), (57, 769, 130), (251, 1700, 112), (700, 131, 175), (3, 200, 99)],
)
@pytest.mark.parametrize("threads", [1, 2, 3])
def test_blocks_slabs_and_tails(rows, depth, columns, threads):
    x, w = np.abs(rand(rows, depth)), rand(depth, columns)
    assert_accurate(multiply(x, w, threads), x, w)


def test_it_is_used_unless_an_option_forbids_it(monkeypatch):
    x, w = rand(40, 200), rand(200, 128)
    by_default = multiply(x, w)
    forbidden = multiply(x, w, enable_winograd=False)
    deterministic = multiply(x, w, use_deterministic_compute=True)
    monkeypatch.setattr(inner_product, "has_spare_adders", lambda: False)
    plain = multiply(x, w)
    assert (by_default != plain).any()
    assert (forbidden == plain).all()
    assert (deterministic == plain).all()


@pytest.mark.parametrize("rows", [2, 40])
def test_rows_and_columns_of_any_size(rows):
    x = f32(rand(rows, 150) * np.logspace(-8, 14, rows)[:, None])
    w = f32(rand(150, 100) * np.logspace(-24, 5, 100))
    assert BalancedWeights(w).is_balanced
    assert_accurate(multiply(x, w), x, w)


def test_outliers():
    x, w = rand(40, 300), rand(300, 128)
    x[::2, 7] *= 1e4
    got, want = multiply(x, w), x.astype(np.float64) @ w
    assert (np.abs(got - want).max(1) <= 5e-6 * np.abs(want).max(1)).all()


def test_a_huge_feature_with_tiny_weights():
    x, w = rand(40, 300), rand(300, 128)
    x[:, 5] *= 1e7
    w[5] *= 1e-7
    assert_accurate(multiply(x, w), x, w)


def test_zero_rows_and_columns_give_zeros():
    x, w = rand(40, 120), rand(120, 100)
    x[[0, 17, 18]], w[:, [3, 99]] = 0, 0
    assert BalancedWeights(w).is_balanced
    assert_accurate(multiply(x, w), x, w)


@pytest.mark.parametrize("odd", [np.nan, np.inf, -np.inf, 1e36, 0])
@pytest.mark.parametrize("depth", [100, 1000])
def test_a_row_never_affects_another(odd, depth):
    x, w = rand(45, depth), rand(depth, 100)
    session, changed = load(model_of(w)), [0, 7, 8, 44]
    (before,) = session.run(None, {"x": x})
    x[changed, -2] = odd
    (after,) = session.run(None, {"x": x})
    assert (np.delete(after, changed, 0) == np.delete(before, changed, 0)).all()
    want = f32(x[changed].astype(np.float64) @ w)
    np.testing.assert_allclose(after[changed], want, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("kind", ["selection", "counts", "mask", "one column"])
def test_weights_that_select_or_count_give_exact_answers(kind):
    rng = np.random.default_rng(0)
    x = f32(rng.integers(-999, 999, (40, 160)))
    w = f32(np.eye(160)[:, rng.permutation(160)])
    if kind in ("counts", "mask"):
        w = f32(rng.integers(0, 50 if kind == "counts" else 2, w.shape))
    if kind == "one column":
        w[:, :-1] = rand(160, 159)
    exact = slice(-1 if kind == "one column" else 0, None)
    got = multiply(x, w)
    assert (got[:, exact] == x @ w[:, exact]).all()
    assert_accurate(got, x, w)


@pytest.mark.parametrize("odd", [np.nan, np.inf, 1e30])
def test_weights_that_are_not_finite_stay_in_their_column(odd):
    x, w = rand(30, 100), rand(100, 130)
    w[4, 70] = odd
    want = f32(x.astype(np.float64) @ w)
    np.testing.assert_allclose(multiply(x, w), want, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("narrow", [np.float16, ml_dtypes.bfloat16])
@pytest.mark.parametrize("stored_narrow", [False, True])
def test_narrow_weights(narrow, stored_narrow):
    halves = (rand(900, 275) * np.logspace(-3, 0, 275)).astype(narrow)
    w, x = f32(halves), rand(50, 900)
    packed = BalancedWeights(halves if stored_narrow else w)
    assert packed.is_balanced
    assert packed.storage.size < 0.65 * w.nbytes
    assert bytes(packed.storage) == bytes(BalancedWeights(w).storage)
    x[3] = 0
    assert_accurate(multiply(x, w), x, w)
    assert_accurate(multiply(x[:2], w), x[:2], w)


def test_an_epilogue_with_a_residual():
    x, skip = rand(130, 1100), rand(130, 100, seed=1)
    x[9] = 0
    consts = {"w": rand(1100, 100) / 30, "b": rand(100)}
    want = np.tanh(np.maximum(x.astype(np.float64) @ consts["w"] + consts["b"] - skip, 0))
    body = "s = Neg(skip)  p = MatMul(x, w)  q = Add(p, b)  r = Add(q, s)  t = Relu(r)  y = Tanh(t)"
    check(body, {"x": x, "skip": skip}, f32(want), consts)


@pytest.mark.parametrize(
    ("channels", "taps", "stride"), [(100, 1, 1), (100, 1, 2), (24, 3, 2), (100, 3, 2), (3, 16, 16)]
)
def test_convolutions(channels, taps, stride):
    x = rand(2, channels, 7 * stride, 6 * stride)
    consts = {"w": rand(100, channels, taps, taps) / 20, "b": rand(100)}
    pad = int(taps == 3)
    body = f"y = Conv<strides=[{stride}, {stride}], pads=[{pad}, {pad}, {pad}, {pad}]>(x, w, b)"
    check(body, {"x": x}, consts=consts)


@pytest.mark.parametrize(
    ("inputs", "outputs", "plane"), [(256, 270, (33, 34)), (259, 256, (401,)), (400, 256, (450,))]
)
def test_the_products_of_winograds_convolution(inputs, outputs, plane, monkeypatch):
    x = np.maximum(rand(1, inputs, *plane), 0)
    x[..., 4:18] = 0
    consts = {"w": rand(outputs, inputs, *[3] * len(plane)) / 50, "b": rand(outputs)}
    body = f"y = Conv<pads={[1] * 2 * len(plane)}>(x, w, b)"
    session = check(body, {"x": x}, consts=consts, tol=3e-4)
    monkeypatch.setattr(inner_product, "has_spare_adders", lambda: False)
    plain = load(build(body, {"x": x}, consts=consts, dynamic=True))
    assert (session.run(None, {"x": x})[0] != plain.run(None, {"x": x})[0]).any()
    few = {"x": x[..., :12]}
    assert_same(session.run(None, few)[0], plain.run(None, few)[0])


def test_a_plane_too_small_for_winograds_convolution():
    consts = {"w": rand(200, 300, 3, 3) / 50}
    check("y = Conv<pads=[1, 1, 1, 1]>(x, w)", {"x": rand(1, 300, 5, 5)}, consts=consts)


def test_a_convolution_of_concatenated_channels():
    feeds = {"p": rand(1, 64, 9, 9), "q": rand(1, 32, 9, 9)}
    body = "a = Conv(p, u)  b = Conv(q, v)  c = Concat<axis=1>(a, b)  y = Conv(c, w)"
    consts = {"u": rand(64, 64, 1, 1) / 8, "v": rand(32, 32, 1, 1) / 8, "w": rand(96, 96, 1, 1)}
    check(body, feeds, consts=consts)


def test_cached_weights_give_the_same_bits(tmp_path):
    x, w = rand(40, 200), rand(200, 128)
    want = multiply(x, w)
    for _ in range(2):
        assert_same(multiply(x, w, cache_dir=str(tmp_path)), want, tol=0)


@pytest.mark.parametrize(("length", "depth"), [(197, 64), (260, 50)])
def test_long_attention(length, depth, monkeypatch):
    feeds = {name: rand(2, 2, length, depth, seed=seed) for seed, name in enumerate("qkv")}
    feeds["v"][0, 1, 7] *= 1e4  # this head is left to the plain products
    feeds["k"][1, 0, 9, 0] = np.nan
    model = build("y = Attention(q, k, v)", feeds, opset=23)
    q, k, v = (x.astype(np.float64) for x in feeds.values())
    weights = np.exp(q @ k.swapaxes(2, 3) / depth**0.5)
    (got,) = load(model).run(None, feeds)
    assert_same(got, f32(weights / weights.sum(3, keepdims=True) @ v), tol=1e-5)
    monkeypatch.setattr(inner_product, "has_spare_adders", lambda: False)
    assert (load(model).run(None, feeds)[0][0, 0] != got[0, 0]).any()
