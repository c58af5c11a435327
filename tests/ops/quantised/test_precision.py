"""`SessionOptions.precision` on float models. tests/targets/micro/ holds the sums exactly."""

import logging
import pickle

import numpy as np
import pytest
from support import assert_same, assert_survives_the_cache, build, f32, load, rand

import ortpy
from ortpy._kernels.gemm import float_gemm, scaled_gemm
from ortpy._kernels.runtime.core import TARGET

# Bounds on the relative L2 error of one layer with Gaussian operands. An int16 is rounded by at
# most 16 / 32,700 / sqrt(12) of its size in each operand, and a byte by 4 / 80 / sqrt(12).
ERRORS = {"int16": 2e-4, "int8": 2.1e-2}
INTEGERS = pytest.mark.parametrize("precision", ERRORS)
ATTENTION = """
    t = Transpose<perm=[0, 1, 3, 2]>(k)  s = MatMul(q, t)  m = Add(s, mask)
    p = Softmax<axis=-1>(m)  y = MatMul(p, v)
"""


@pytest.fixture(autouse=True)
def on_any_cpu(monkeypatch):
    """Where the CPU gains nothing, the same arithmetic still runs."""
    monkeypatch.setattr(scaled_gemm, "GAINFUL_BITS", frozenset({8, 16}))


def session_in(precision, model, threads=2, **settings):
    options = ortpy.SessionOptions()
    options.precision, options.intra_op_num_threads = precision, threads
    for name, value in settings.items():
        setattr(options, name, value)
    return ortpy.InferenceSession(model.SerializeToString(), options)


def error(got, want):
    assert got.shape == want.shape and got.dtype == want.dtype
    got, want = got.astype(np.float64), want.astype(np.float64)
    return np.linalg.norm(got - want) / np.linalg.norm(want)


def both(precision, body, feeds, consts=None, **settings):
    model = build(body, feeds, consts=consts)
    session = session_in(precision, model, **settings)
    return session.run(None, feeds)[0], load(model, optimise=False).run(None, feeds)[0]


LAYERS = {
    "one row": ("y = MatMul(x, w)", (1, 301), (301, 70)),
    "several slabs": ("y = MatMul(x, w)", (2, 70, 3500), (3500, 130)),
    "many rows": ("y = MatMul(x, w)", (2500, 128), (128, 49)),
    "transposed": ("y = Gemm<transB=1>(x, w)", (13, 129), (200, 129)),
    "epilogue": ("p = MatMul(x, w)  s = Add(p, x)  y = Gelu(s)", (40, 192), (192, 192)),
    "clamped": ("p = MatMul(x, w)  y = Relu(p)", (9, 3200), (3200, 64)),
    "stem": ("y = Conv<pads=[3,3,3,3], strides=[2,2]>(x, w)", (2, 3, 33, 37), (64, 3, 7, 7)),
    "groups": ("y = Conv<strides=[2,2], group=2>(x, w)", (1, 38, 9, 9), (100, 19, 3, 3)),
    "long filter": ("y = Conv<strides=[7], dilations=[2]>(x, w)", (1, 1, 1500), (48, 1, 400)),
    "joined": ("n = Abs(x)  j = Concat<axis=1>(x, n)  y = Conv(j, w)", (1, 80, 81), (48, 160, 1)),
    "upsampling": ("y = ConvTranspose<strides=[4], pads=[2,2]>(x, w)", (2, 70, 150), (70, 20, 8)),
}  # fmt: skip


@INTEGERS
@pytest.mark.parametrize("layer", LAYERS)
def test_a_layer_rounds_by_as_much_as_its_precision(precision, layer):
    body, x, w = LAYERS[layer]
    feeds = {"x": rand(*x)}
    model = build(body, feeds, consts={"w": rand(*w)})
    session = session_in(precision, model)
    (got,), (want,) = session.run(None, feeds), load(model, optimise=False).run(None, feeds)
    is_raw = layer in ("stem", "long filter")
    bound = ERRORS["int16" if is_raw or ("Conv" in body and not TARGET.has_byte_dot) else precision]
    assert bound / 20 < error(got, want) < bound
    for threads in (1, 5):
        assert_same(session_in(precision, model, threads).run(None, feeds)[0], got, tol=0)
    assert_survives_the_cache(session, feeds)


@pytest.mark.parametrize(
    ("x", "w", "group"),
    [((1, 64, 30, 29), (80, 64, 3, 3), 1), ((2, 140, 14, 14), (192, 70, 3, 3), 2)],
)
@pytest.mark.parametrize("is_dynamic", [False, True])
def test_winograd_in_int16(x, w, group, is_dynamic):
    feeds, body = {"x": rand(*x)}, f"c = Conv<pads=[1,1,1,1], group={group}>(x, w, b)  y = Relu(c)"
    model = build(body, feeds, consts={"w": rand(*w), "b": rand(w[0])}, dynamic=is_dynamic)
    session, plain = session_in("int16", model), load(model, optimise=False)
    assert (
        1e-5 < error(session.run(None, feeds)[0], plain.run(None, feeds)[0]) < 5 * ERRORS["int16"]
    )
    assert_survives_the_cache(session, feeds)
    feeds["x"][0, 3, 5, 5], feeds["x"][0, -1, 12, 0] = np.inf, np.nan
    assert_same(session.run(None, feeds)[0], plain.run(None, feeds)[0], tol=0.2)


@INTEGERS
def test_a_row_does_not_depend_on_its_batch(precision):
    x = rand(300, 1700) * f32(10.0 ** np.linspace(-20, 20, 300))[:, None]
    model = build("y = MatMul(x, w)", {"x": x}, consts={"w": rand(1700, 100)}, dynamic=True)
    session = session_in(precision, model)
    (together,), (want,) = session.run(None, {"x": x}), load(model).run(None, {"x": x})
    for row in (0, 150, 299):
        assert_same(session.run(None, {"x": x[row : row + 1]})[0][0], together[row], tol=0)
        assert error(together[row], want[row]) < 1.5 * ERRORS[precision]


@INTEGERS
def test_channels_may_come_in_any_units(precision):
    units = f32(10.0 ** np.linspace(-5, 5, 256))
    feeds, consts = {"x": rand(20, 256) * units}, {"w": rand(256, 64) / units[:, None]}
    # These take 16 bits. Rows are evened out to within a factor of 8, which costs at most 4.
    assert error(*both(precision, "y = MatMul(x, w)", feeds, consts)) < 4 * ERRORS["int16"]


def chain_of(count, body, shape):
    lines = [body.format(y=f"x{i + 1}", x=f"x{i}", w=f"w{i}") for i in range(count)]
    consts = {f"w{i}": rand(*shape, seed=i) / f32(np.prod(shape[1:]) ** 0.5) for i in range(count)}
    return "  ".join(lines), consts


def test_the_first_layers_of_a_deep_network_stay_wider():
    feeds, (body, consts) = {"x0": rand(9, 128)}, chain_of(20, "{y} = MatMul({x}, {w})", (128, 128))
    model = build(body, feeds, ("x2", "x3", "x20"), consts)
    got, want = session_in("int8", model).run(None, feeds), load(model).run(None, feeds)
    assert error(got[0], want[0]) < 2 * ERRORS["int16"] < 1e-3 < error(got[1], want[1])


@pytest.mark.parametrize("upsamplings", [1, 2])
def test_what_a_vocoder_decodes_stays_float32(upsamplings):
    layer = "{y} = ConvTranspose<strides=[2]>({x}, {w})"
    feeds, (body, consts) = {"x": rand(1, 32, 20)}, chain_of(upsamplings, layer, (32, 32, 4))
    outputs, consts["w"] = ("x0", f"x{upsamplings}"), rand(32, 32, 1)
    model = build(f"x0 = Conv(x, w)  {body}", feeds, outputs, consts)
    got, want = session_in("int16", model).run(None, feeds), load(model).run(None, feeds)
    assert (error(got[0], want[0]) < 1e-6) == (upsamplings > 1)
    assert error(got[1], want[1]) > 1e-5


@INTEGERS
@pytest.mark.parametrize("size", [1, 1e35])
def test_the_largest_sums_do_not_overflow(precision, size):
    feeds, consts = {"x": f32(np.full((7, 1024), size))}, {"w": f32(np.full((1024, 64), -0.5))}
    # Equal values all round the same way, by up to half a step in each operand.
    bound = {"int16": 0.5 * 16 / 32_700 + 0.5 * 16 / 65_400, "int8": ERRORS["int8"]}[precision]
    assert error(*both(precision, "y = MatMul(x, w)", feeds, consts)) < bound


@INTEGERS
@pytest.mark.parametrize("layer", ["several slabs", "groups", "upsampling"])
def test_nan_and_infinity_reach_the_outputs_under_them(precision, layer):
    body, x, w = LAYERS[layer]
    x, w = rand(*x), rand(*w)
    x.flat[[0, 1, x.size // 2, -1]] = np.inf, -np.inf, np.nan, np.inf
    got, want = both(precision, body, {"x": x}, {"w": w})
    is_finite = np.isfinite(want)
    assert_same(np.isfinite(got), is_finite)
    assert error(got[is_finite], want[is_finite]) < ERRORS[precision]
    if precision == "int16":
        assert_same(got[~is_finite], want[~is_finite])


@INTEGERS
@pytest.mark.parametrize("odd", [np.nan, np.inf, 1e30])
@pytest.mark.parametrize(
    ("body", "x", "w"),
    [
        ("y = MatMul(x, w)", (5, 128), (128, 64)),
        ("y = Conv(x, w)", (1, 64, 26, 26), (64, 64, 3, 3)),
    ],
)
def test_weights_out_of_range_stay_floats(precision, odd, body, x, w):
    feeds, w = {"x": rand(*x)}, rand(*w)
    w.flat[77] = odd
    model = build(body, feeds, consts={"w": w})
    session = session_in(precision, model)
    assert_same(session.run(None, feeds)[0], load(model, optimise=False).run(None, feeds)[0], 1e-3)
    assert_survives_the_cache(session, feeds)


def attention_feeds(queries=70, keys=150, depth=33):
    mask = f32(np.where(np.arange(keys) <= np.arange(queries)[:, None] + 60, 0, -np.inf))
    shapes = {"q": (queries, depth), "k": (keys, depth), "v": (keys, 40)}
    feeds = {name: rand(2, 3, *shape, seed=ord(name)) for name, shape in shapes.items()}
    return feeds | {"q": feeds["q"] / f32(depth**0.5), "mask": mask}


@INTEGERS
def test_attention_multiplies_in_int16(precision):
    assert 1e-5 < error(*both(precision, ATTENTION, attention_feeds())) < ERRORS["int16"]


def test_hidden_keys_and_values_leave_attention_alone():
    feeds = attention_feeds()
    (clean, _), session = (
        both("int16", ATTENTION, feeds),
        session_in("int16", build(ATTENTION, feeds)),
    )
    feeds["k"][:, :, 100:] *= 1e6
    feeds["v"][:, :, 100:] *= 1e6
    assert_same(session.run(None, feeds)[0][:, :, :40], clean[:, :, :40], tol=0)


@pytest.mark.parametrize("name", ["q", "k", "v"])
@pytest.mark.parametrize("odd", [np.nan, np.inf, 1e25])
def test_attention_over_extreme_values_is_that_of_floats(name, odd):
    feeds = attention_feeds()
    feeds[name][1, 2, 20, 5] = odd
    model = build(ATTENTION, feeds)
    assert_same(
        session_in("int16", model).run(None, feeds)[0], load(model).run(None, feeds)[0], 1e-3
    )


def test_attention_within_a_window():
    feeds = {name: rand(1, 2, 300, 16, seed=ord(name)) for name in "qkv"}
    body = "y = Attention<is_causal=1, left_window_size=70>(q, k, v)"
    model = build(body, feeds, opset=25)
    got, want = session_in("int16", model).run(None, feeds)[0], load(model).run(None, feeds)[0]
    assert 1e-5 < error(got, want) < ERRORS["int16"]


@INTEGERS
def test_a_pickled_session_keeps_its_precision(precision, monkeypatch):
    feeds = {"x": rand(5, 128)}
    model = build("y = MatMul(x, w)", feeds, consts={"w": rand(128, 64)})
    sessions = [session_in(precision, model), ortpy.InferenceSession(model.SerializeToString())]
    monkeypatch.setenv("ORTPY_PRECISION", "int8" if precision == "int16" else "int16")
    for session in sessions:
        copy = pickle.loads(pickle.dumps(session))
        assert_same(copy.run(None, feeds)[0], session.run(None, feeds)[0], tol=0)


@pytest.mark.parametrize(
    ("bits", "has_bfloat16", "asked", "used"),
    [
        ({8, 16}, False, "bfloat16", "int16"),
        ({8}, False, "bfloat16", "float32"),
        ({8}, True, "int16", "float32"),
        (set(), True, "int8", "bfloat16"),
        (set(), False, "int8", "float32"),
    ],
)
def test_the_next_more_exact_precision_runs(monkeypatch, caplog, bits, has_bfloat16, asked, used):
    monkeypatch.setattr(scaled_gemm, "GAINFUL_BITS", bits)
    monkeypatch.setattr(float_gemm, "HAS_BFLOAT16", has_bfloat16)
    layer = "y = MatMul(x, w)", {"x": rand(5, 128)}, {"w": rand(128, 64)}
    with caplog.at_level(logging.WARNING, "ortpy"):
        assert_same(both(asked, *layer)[0], both(used, *layer)[0], tol=0)
    assert caplog.messages == [f"the model runs in {used}: this CPU gains nothing from {asked}"]


def test_the_environment_sets_the_default(monkeypatch):
    monkeypatch.setenv("ORTPY_PRECISION", "int16")
    feeds = {"x": rand(5, 128)}
    model = build("y = MatMul(x, w)", feeds, consts={"w": rand(128, 64)})
    (got,) = ortpy.InferenceSession(model.SerializeToString()).run(None, feeds)
    assert_same(got, session_in("int16", model).run(None, feeds)[0], tol=0)
    assert error(got, session_in("float32", model).run(None, feeds)[0]) > 1e-5
    monkeypatch.setenv("ORTPY_PRECISION", "fp16")
    with pytest.raises(ortpy.InvalidArgument, match=r"ORTPY_PRECISION must be one of .*'fp16'"):
        ortpy.SessionOptions()
