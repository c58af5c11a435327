"""Between two convolutions, no operator should need the data to be channels-first."""

import pytest
from support import build, check, f32, i64, load, rand, steps

CONSTS = {
    "first": rand(8, 3, 3, 3) / 5,
    "last": rand(6, 8, 1, 1),  # fewer filters would take the kernel that writes channels-first
    "gain": rand(8, 1, 1),
    "row": rand(10),
    "spatial": i64([2, 3]),
    "halves": i64([4, 4]),
    "starts": i64([1, 2]),
    "ends": i64([5, -1]),
    "pads": i64([0, 0, 1, 2, 0, 0, 0, 1]),
    "scales": f32([1, 1, 2, 2]),
    "slope": f32([0.5]),
}


@pytest.mark.parametrize(
    "middle",
    [
        "s = Sigmoid(a)  b = Mul(a, s)",
        "r = Relu(a)  b = Mul(r, gain)",
        "b = Add(a, row)",
        "b = PRelu(a, slope)",
        "p, q = Split<axis=1>(a, halves)  b = Concat<axis=-3>(q, p)",
        "b = Concat<axis=2>(a, a)",
        "b = Slice(a, starts, ends, spatial)",
        'b = Pad<mode="reflect">(a, pads)',
        'b = Resize<mode="linear">(a, "", scales)',
        "m = GlobalAveragePool(a)  b = Mul(a, m)",
        "b = Softmax<axis=1>(a)",
        "b = MaxPool<kernel_shape=[2,2]>(a)",
    ],
)
def test_network_stays_channels_last(middle):
    body = f"a = Conv(x, first)  {middle}  y = Conv(b, last)"
    session = check(body, {"x": rand(2, 3, 9, 12)}, consts=CONSTS)
    assert steps(session).count("Transpose") == 2


@pytest.mark.parametrize(
    "ending",
    ["y = Shape<start=1>(a)", "y = ReduceMax<keepdims=0>(a, axis)", "y = Unsqueeze(a, axis)"],
)
@pytest.mark.parametrize("axis", [0, 1, 2, -1])
def test_operators_that_change_the_rank_see_the_original_order(ending, axis):
    consts = {"first": CONSTS["first"], "axis": i64([axis])}
    check(f"a = Conv(x, first)  {ending}", {"x": rand(2, 3, 9, 12)}, consts=consts)


def test_one_dimensional_residual_with_a_channels_first_input():
    body = "a = Conv<pads=[1,1]>(x, w)  b = Add(a, x)  c = Mul(b, mask)  y = Conv(c, w)"
    check(body, {"x": rand(2, 4, 9), "mask": rand(2, 1, 9)}, consts={"w": rand(4, 4, 3)})


@pytest.mark.parametrize("target", ["Concat<axis=0>(n, eight, hw)", "Shape(a)"])
def test_tokens_become_an_image_without_a_transpose(target):
    consts = CONSTS | {"flat": i64([0, 0, -1]), "eight": i64([8]), "mix": rand(8, 8)}
    body = f"""a = Conv(x, first)  f = Reshape(a, flat)  t = Transpose<perm=[0,2,1]>(f)
        m = MatMul(t, mix)  u = Transpose<perm=[0,2,1]>(m)  n = Shape<end=1>(a)
        hw = Shape<start=2>(a)  s = {target}  b = Reshape(u, s)  y = Conv(b, last)"""
    assert steps(check(body, {"x": rand(2, 3, 9, 12)}, consts=consts)).count("Transpose") == 2


@pytest.mark.parametrize(
    "target", [[0, 0, 0, 2, -1], [2, 8, -1, 0], [-1, 8, 70], [0, -1, 5, 14], [4, 8, 35], [2, 4, -1]]
)
def test_reshapes_after_a_convolution(target):
    consts = CONSTS | {"s": i64(target)}
    check("a = Conv(x, first)  y = Reshape(a, s)", {"x": rand(2, 3, 9, 12)}, consts=consts)


def test_channel_shuffle_is_one_transpose():
    consts = CONSTS | {"apart": i64([2, 2, 4, 7, 10]), "joined": i64([2, 8, 7, 10])}
    body = """a = Conv(x, first)  p = Reshape(a, apart)  t = Transpose<perm=[0,2,1,3,4]>(p)
        b = Reshape(t, joined)  y = Conv(b, last)"""
    feeds = {"x": rand(2, 3, 9, 12)}
    check(body, feeds, consts=consts)
    assert steps(load(build(body, feeds, consts=consts))).count("Transpose") == 3


def test_normalising_over_time_stays_channels_last():
    body = """a = Conv(x, w)  m = ReduceMean(a, time)  d = Sub(a, m)  q = Mul(d, d)
        v = ReduceMean(q, time)  r = Sqrt(v)  b = Div(d, r)  y = Conv(b, w)"""
    session = check(body, {"x": rand(2, 6, 19)}, consts={"w": rand(6, 6, 3), "time": i64([2])})
    assert steps(session).count("Transpose") == 2
