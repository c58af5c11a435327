"""Pointwise convolutions that compute their input band by band."""

import pytest
from support import assert_same, build, check, load, onnxruntime_answer, rand, steps

import ortpy


def separable(channels, outputs, taps):
    return {
        "d": rand(channels, 1, *taps) / 3,
        "e": rand(channels),
        "w": rand(outputs, channels, *[1] * len(taps)) / 8,
        "b": rand(outputs, seed=1),
    }


@pytest.mark.parametrize("activation", ["Identity", "Relu", "HardSwish"])
@pytest.mark.parametrize(
    ("shape", "outputs", "taps", "stride"),
    [
        ((2, 20, 9, 7), 33, (3, 3), 1),
        ((1, 100, 5, 333), 98, (5, 5), 1),
        ((1, 6, 40, 600), 17, (3, 3), 2),
        ((3, 24, 1000), 16, (7,), 1),
        ((1, 8, 1, 1), 8, (3, 3), 1),
    ],
)
def test_depthwise_then_pointwise(shape, outputs, taps, stride, activation):
    window = f"pads={[size // 2 for size in taps] * 2}, strides={[stride] * len(taps)}"
    body = f"""p = Conv<group={shape[1]}, {window}>(x, d, e)  q = {activation}(p)
               r = Conv(q, w, b)  y = Tanh(r)"""
    session = check(body, {"x": rand(*shape)}, consts=separable(shape[1], outputs, taps))
    assert "ortpy.SeparableConv" in steps(session)


def test_a_residual_that_is_the_input_is_not_overwritten():
    body = """a = Relu(x)  p = Conv<group=32, pads=[1, 1, 1, 1]>(a, d)  q = Conv(p, w)
              y = Add(q, a)"""
    session = check(body, {"x": rand(1, 32, 30, 30)}, consts=separable(32, 32, (3, 3)))
    assert "ortpy.SeparableConv" in steps(session)


@pytest.mark.parametrize("rest", ["q = Relu(p)  z = Neg(q)", "q = Mul(p, x)  z = Neg(x)"])
def test_a_stage_that_is_read_elsewhere_or_reads_more_stays_apart(rest):
    body = f"p = Conv<group=16, pads=[1, 1, 1, 1]>(x, d, e)  {rest}  y = Conv(q, w, b)"
    feeds, consts = {"x": rand(1, 16, 6, 6)}, separable(16, 24, (3, 3))
    assert "ortpy.SeparableConv" not in steps(check(body, feeds, consts=consts, outputs=("y", "z")))


GATED = """c = Conv(x, v)  a = MaxPool<kernel_shape=[2, 2]>(c)
           s = GlobalAveragePool(u)  t = Conv(s, v)  g = Sigmoid(t)
           m = Mul(g, a)  r = Conv(m, w, b)  y = Relu(r)"""


@pytest.mark.parametrize(("samples", "gates"), [(1, 1), (3, 3), (3, 1), (1, 3)])
@pytest.mark.parametrize("plane", [(3, 5), (30, 31)])
def test_a_gate_is_folded_into_the_next_product(samples, gates, plane):
    feeds = {"x": rand(samples, 16, *plane), "u": rand(gates, 16, 2, 2)}
    consts = {"v": rand(100, 16, 1, 1) / 4, "w": rand(97, 100, 1, 1) / 10, "b": rand(97)}
    assert "ortpy.GatedConv" in steps(check(GATED, feeds, consts=consts))


def test_batches_that_do_not_broadcast_are_refused():
    feeds = {"x": rand(2, 16, 4, 4), "u": rand(2, 16, 2, 2)}
    consts = {"v": rand(20, 16, 1, 1), "w": rand(24, 20, 1, 1), "b": rand(24)}
    model = build(GATED, feeds, consts=consts, dynamic=True)
    session = load(model)
    with pytest.raises(ortpy.InvalidArgument, match="cannot broadcast"):
        session.run(None, {**feeds, "u": rand(3, 16, 2, 2)})
    assert_same(session.run(None, feeds)[0], onnxruntime_answer(model, feeds)[0])
