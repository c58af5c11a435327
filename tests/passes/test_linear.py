"""What is folded into products and convolutions, and what must not be."""

import ml_dtypes
import numpy as np
import pytest
from support import assert_same, build, check, f32, i64, load, rand, steps

import ortpy
from ortpy._kernels.gemm import float_gemm as gemm


def computing(session):
    return [step for step in steps(session) if step != "Transpose"]


@pytest.mark.parametrize(
    ("op", "weights", "step"), [("Conv", (6, 2), "Conv"), ("ConvTranspose", (4, 3), "PlanarConv")]
)
def test_scales_and_shifts_go_into_the_weights(op, weights, step):
    consts = {"w": rand(*weights, 3, 3), "s": rand(6, 1, 1), "t": rand(1, 6, 1, 1), "k": f32(3)}
    body = f"a = {op}<group=2>(x, w)  b = Sub(a, t)  c = Mul(s, b)  d = Div(c, k)  y = Add(k, d)"
    assert computing(check(body, {"x": rand(1, 4, 5, 5)}, consts=consts)) == [f"ortpy.{step}"]


@pytest.mark.parametrize("scale", [0, np.inf])
def test_scale_that_would_spoil_the_weights_is_applied_afterwards(scale):
    consts = {"w": rand(2, 2, 3), "s": f32(scale)}
    check("a = Conv(x, w)  y = Div(a, s)", {"x": rand(1, 2, 5)}, consts=consts)


@pytest.mark.parametrize(
    ("pads", "folded"), [([0, 0, 2, 0, 0, 1], True), ([1, 0, 0, 0, 0, 0], False)]
)
@pytest.mark.parametrize("own", ["pads=[1,0]", 'auto_pad="VALID"'])
def test_spatial_zero_padding_becomes_the_convolutions(pads, folded, own):
    consts = {"v": rand(2, 2, 1), "w": rand(3, 2, 3), "pads": i64(pads)}
    body = f"a = Conv(x, v)  p = Pad(a, pads)  y = Conv<{own}>(p, w)"
    assert ("Pad" not in steps(check(body, {"x": rand(1, 2, 7)}, consts=consts))) == folded


@pytest.mark.parametrize("widths", [(16, 16), (32, 16, 48), (16, 5)], ids=str)
def test_pointwise_convolution_reads_a_concatenation_in_place(widths):
    consts = {f"w{i}": rand(width, 3, 1, 1, seed=i) for i, width in enumerate(widths)}
    body = " ".join(f"p{i} = Conv(x, w{i})" for i in range(len(widths)))
    body += f" j = Concat<axis=1>({', '.join(f'p{i}' for i in range(len(widths)))})"
    body += " m = MaxPool<kernel_shape=[2,2]>(j)  c = Conv(m, w)  y = Relu(c)"
    consts["w"] = rand(20, sum(widths), 1, 1) / 9
    session = check(body, {"x": rand(2, 3, 19, 17)}, consts=consts)
    assert ("Concat" in steps(session)) == (5 in widths)


def test_parts_of_different_sizes_are_refused():
    feeds = {"a": rand(1, 3, 4), "b": rand(1, 3, 5)}
    body = "p = Conv(a, v)  q = Conv(b, v)  j = Concat<axis=1>(p, q)  y = Conv(j, w)"
    consts = {"v": rand(16, 3, 1), "w": rand(4, 32, 1)}
    with pytest.raises(ortpy.InvalidArgument, match="differ only in channels"):
        load(build(body, feeds, consts=consts, dynamic=True)).run(None, feeds)


@pytest.fixture
def in_bfloat16(monkeypatch):
    """Runs a model in bfloat16, which is emulated where the CPU has no instructions for it."""
    monkeypatch.setattr(gemm, "HAS_BFLOAT16", True)
    options = ortpy.SessionOptions()
    options.precision = "bfloat16"
    return lambda model, feeds: ortpy.InferenceSession(model, options).run(None, feeds)


def rounded(x):
    return f32(x.astype(ml_dtypes.bfloat16))


@pytest.mark.parametrize(
    ("body", "x", "w"),
    [
        ("y = MatMul(x, w)", (13, 50), (50, 70)),
        ("y = MatMul(x, w)", (1, 16), (16, 1)),
        ("y = Conv<pads=[1,1,1,1], strides=[2,2], group=2>(x, w)", (2, 36, 9, 9), (40, 18, 3, 3)),
    ],
)
def test_bfloat16_rounds_the_operands_and_nothing_else(in_bfloat16, body, x, w):
    x, w = rand(*x), rand(*w)
    (got,) = in_bfloat16(build(body, {"x": x}, consts={"w": w}), {"x": x})
    model = build(body, {"x": x}, consts={"w": rounded(w)})
    assert_same(got, load(model).run(None, {"x": rounded(x)})[0])


def test_bfloat16_spares_products_that_decide_an_index(in_bfloat16):
    feeds = {"x": rand(5, 32)}
    body = "y = MatMul(x, w)  at = ArgMax<axis=1>(y)  z = Gather(w, at)"
    model = build(body, feeds, ("y", "z"), {"w": rand(32, 32)})
    assert_same(in_bfloat16(model, feeds)[0], load(model).run(None, feeds)[0], tol=0)


@pytest.mark.parametrize("layer", ["MatMul(x, w)", "Conv(x, k)", "LayerNormalization(x, s)"])
def test_rounding_by_a_huge_shift_is_kept(layer):
    consts = {"w": rand(4, 4), "k": rand(3, 3, 1), "s": rand(4)}
    up = np.full((3, 1) if "Conv" in layer else 4, 3 << 22, np.float32)
    body = f"t = {layer}  u = Add(t, up)  y = Add(u, down)"
    check(body, {"x": rand(2, 3, 4)}, consts=consts | {"up": up, "down": -up})
