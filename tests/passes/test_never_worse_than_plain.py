"""What the plain graph computes, the optimised one must not refuse, nor lose to an underflow."""

import numpy as np
import pytest
from support import check, f32, i64, rand, reference_answer

import ortpy


def test_a_table_is_not_made_of_a_function_that_fails_for_some_byte():
    body = """d = DequantizeLinear(x, s)  n = Cast<to=6>(d)  share = Div(total, n)
        t = Cast<to=1>(share)  y = QuantizeLinear(t, s)"""
    x = np.uint8([1, 3, 50])
    check(body, {"x": x}, 200 // x, {"s": f32(1), "total": np.int32(200)})


@pytest.mark.parametrize(
    "failing",
    [
        "t = Gather(table, ids)",
        "d = Div(ids, zero)  t = Cast<to=1>(d)",
        "t = Reshape(table, wrong)",
        "t = Add(table, other)",
        "w = Neg(other)  t = MatMul(x, w)",
        "w = Neg(filters)  t = Conv(image, w, other)",
        "w = Neg(filters)  t = Conv<group=2>(image, w)",
        "w = Neg(filters)  t = ConvTranspose<group=2>(image, w)",
        "w = Neg(filters)  t = LSTM<hidden_size=3>(x, w, w)",
        "w = Neg(filters)  t = LayerNormalization(x, w)",
        "w = Neg(other)  t = Gemm(x, w, w)",
        "w = Neg(ids)  t = Pad(x, w)",
        "w = Neg(wrong)  t = Tile(table, w)",
        "w = Neg(wrong)  t = Expand(table, w)",
        "w = Neg(other)  t = BatchNormalization(image, w, w, w, w)",
    ],
)
@pytest.mark.parametrize("holder", ["If", "Loop"])
def test_a_body_that_never_runs_may_hold_what_cannot_be_computed(holder, failing):
    if holder == "If":
        body = f"""y = If(flag) <
            then_branch = yes () => (float[] r) {{ {failing}  r = Mul(t, x) }},
            else_branch = no () => (float[] e) {{ e = Identity(x) }}>"""
    else:
        body = f"""y = Loop(one, flag, x) <body = b (int64 i, bool c, float[] v) =>
            (bool more, float[] r) {{ more = Identity(c)  {failing}  r = Mul(t, v) }}>"""
    consts = {"table": rand(3000, 2), "ids": np.arange(5000) + 1, "zero": i64(0), "one": i64(1)}
    consts |= {"wrong": i64([3001, 2]), "other": rand(3001, 2), "filters": rand(3, 2, 3, 3)}
    feeds = {"x": rand(1, 2), "image": rand(1, 4, 5, 5), "flag": np.array(False)}
    session = check(body, feeds, feeds["x"], consts)
    with pytest.raises(ortpy.InvalidArgument):
        session.run(None, {**feeds, "flag": np.array(True)})


@pytest.mark.parametrize("folded", [[4, -1, 6], [4, 3, 6]])
@pytest.mark.parametrize("is_masked_last", [False, True])
def test_a_mask_may_have_more_rows_than_the_one_query_of_folded_heads(folded, is_masked_last):
    masked = "t = Add(u, mask)  masked = Reshape(t, folded)"
    if is_masked_last:
        masked, folded = "t = Reshape(u, folded)  masked = Add(t, mask)", [4, 1, 6]
    body = f"""raw = MatMul(q, kt)  u = Reshape(raw, unfolded)  {masked}
        p = Softmax(masked)  y = MatMul(p, v)"""
    feeds = {"q": rand(4, 1, 8), "kt": rand(4, 8, 6), "v": rand(4, 6, 5), "mask": rand(3, 6)}
    check(body, feeds, reference_answer, {"unfolded": i64([2, 2, -1, 6]), "folded": i64(folded)})


@pytest.mark.parametrize("layer", ["Conv", "ConvTranspose"])
@pytest.mark.parametrize("channels", [2, 300])
@pytest.mark.parametrize(("weight", "factor", "size"), [(1e-25, 1e-25, 1e35), (1e-30, 1e-9, 1e30)])
def test_a_factor_is_not_folded_into_weights_that_would_vanish(
    layer, channels, weight, factor, size
):
    w = f32(weight * np.eye(channels))[..., None]
    x = np.full((1, channels, 3), size, np.float32)
    consts = {"w": w, "factor": f32(factor), "unit": f32(1 / (weight * factor * size))}
    body = f"c = {layer}(x, w)  m = Mul(c, factor)  a = Abs(m)  y = Mul(a, unit)"
    check(body, {"x": x}, np.ones_like(x), consts)


def test_a_factor_is_not_folded_into_weights_that_would_overflow():
    consts = {"w": np.full((2, 2, 1), 1e35, np.float32), "factor": f32(1e5)}
    x = np.full((1, 2, 3), 1e-30, np.float32)
    check("c = Conv(x, w)  y = Mul(c, factor)", {"x": x}, np.full_like(x, 2e10), consts)


def test_factors_of_an_integer_product_are_not_merged_into_nothing():
    body = """p = DequantizeLinear(x, large)  q = DequantizeLinear(w, small)  m = MatMul(p, q)
        t = Mul(m, small)  a = Abs(t)  y = Div(a, small)"""
    consts = {"w": np.ones((4, 2), np.int8), "large": f32(1e25), "small": f32(1e-25)}
    check(body, {"x": np.ones((1, 4), np.uint8)}, f32([[4, 4]]), consts)


def test_factors_around_an_activation_are_not_merged_into_nothing():
    body = """a = Mul(x, small)  s = Sigmoid(x)  b = Mul(a, s)  c = Mul(b, small)
        d = Abs(c)  y = Div(d, small)"""
    check(body, {"x": f32([1e25])}, f32([1]), {"small": f32(1e-25)})
