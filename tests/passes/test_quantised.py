"""Quantised graphs run on integer kernels, and give what their plain steps give.

Scales are powers of two, so that both ways are exact and must agree on every quantised value.
"""

import ml_dtypes
import numpy as np
import pytest
from support import assert_same, build, f32, i64, load, rand, steps
from support.quantised import BYTE_TYPES, quantised

from ortpy import errors

PRODUCT = "ortpy.IntegerProduct"
TABLE = "ortpy.LookUpBytes"
VIEWS = {"Transpose", "Reshape"}


def fused_steps(body, feeds, consts, outputs=("y",), tol=0):
    """The steps that compute something, with symbolic shapes."""
    want = load(build(body, feeds, outputs, consts), optimise=False).run(None, feeds)
    for dynamic in (False, True):
        session = load(build(body, feeds, outputs, consts, dynamic=dynamic))
        for got, expected in zip(session.run(None, feeds), want, strict=True):
            assert_same(got, expected, tol)
    return [op for op in steps(session) if op not in VIEWS]


def network(dtype, channels=70):
    rng = np.random.default_rng(channels)
    middle = 0 if dtype == np.int8 else 128
    consts = {
        "s": f32(2**-4),
        "z": dtype(middle - 9),
        "t": f32(2**-3),
        "u": dtype(middle + 21),
        "wq": quantised(rng, np.int8, channels, channels, 3, 3),
        "mq": quantised(rng, np.int8, 10, channels),
        "ws": f32(2.0 ** rng.integers(-12, -10, channels)),
        "ms": f32(2.0 ** rng.integers(-11, -9, 10)),
        "bq": rng.integers(-999, 999, channels).astype(np.int32),
        "bs": f32(2**-10),
        "zero": f32(0),
        "six": f32(6),
        "grow": f32([1, 1, 2, 2]),
    }
    feeds = {name: quantised(rng, dtype, 2, channels, 7, 6) for name in ("a", "b")}
    return feeds, consts


START = """x = DequantizeLinear(a, s, z)  other = DequantizeLinear(b, t, u)
    w = DequantizeLinear <axis = 0> (wq, ws)  bias = DequantizeLinear(bq, bs) """
CONV = START + "c = Conv <pads = [1, 1, 1, 1]> (x, w, bias) "
REQUANTISED = CONV + "cq = QuantizeLinear(c, t, u)  cd = DequantizeLinear(cq, t, u) "
END = " y = QuantizeLinear(r, t, z)"


@pytest.mark.parametrize("dtype", BYTE_TYPES)
@pytest.mark.parametrize(
    ("body", "wanted"),
    [
        (CONV + "r = Relu(c)", [PRODUCT]),
        (CONV + "r = Clip(c, zero, six)", [PRODUCT]),
        (CONV + "d = Relu(c)  r = MaxPool <kernel_shape = [2, 2]> (d)", [PRODUCT, "ortpy.MaxPool"]),
        (REQUANTISED + "d = Add(x, cd)  r = Relu(d)", [PRODUCT]),
        (REQUANTISED + "r = Add(cd, other)", [PRODUCT]),
        (REQUANTISED + "r = Add(cd, cd)", [PRODUCT, TABLE]),
        (START + "d = Add(x, other)  r = Relu(d)", ["ortpy.QuantisedAdd"]),
        (START + "r = Concat <axis = 1> (x, other)", [TABLE, TABLE, "Concat"]),
        (START + 'r = Resize(x, "", grow)', ["Resize", TABLE]),
        (
            START + """d = Sigmoid(x)  e = QuantizeLinear(d, bs)  f = DequantizeLinear(e, bs)
            r = Mul(x, f)""",
            [TABLE],
        ),
    ],
)  # fmt: skip
def test_exact_qdq_stays_in_eight_bits(body, wanted, dtype):
    assert fused_steps(body + END, *network(dtype)) == wanted


@pytest.mark.parametrize("body", [REQUANTISED + "r = Add(cd, other)", START + "r = Add(x, other)"])
@pytest.mark.parametrize("small", "ab")
def test_a_sum_that_turns_out_to_broadcast(body, small):
    feeds, consts = network(np.uint8, 8)
    feeds[small] = feeds[small][:1, :, :1].copy()
    assert len(fused_steps(body + END, feeds, consts)) == 1


@pytest.mark.parametrize("shared", ["c", "cq", "cd", "d"])
def test_intermediates_that_others_read(shared):
    body = REQUANTISED + "d = Add(cd, other)  r = Relu(d)" + END
    assert fused_steps(body, *network(np.uint8, 8), outputs=("y", shared)).count(PRODUCT) == 1


@pytest.mark.parametrize(
    "body", [REQUANTISED + "r = Add(cd, other)" + END, CONV + "d = Add(c, other)  y = Abs(d)"]
)
def test_exact_epilogues_of_large_images(body):
    feeds, consts = network(np.int8, 40)
    feeds = {name: np.tile(x, (1, 1, 3, 3)) for name, x in feeds.items()}
    assert PRODUCT in fused_steps(body, feeds, consts)


@pytest.mark.parametrize("channels", [4, 8, 16, 32, 64])
@pytest.mark.parametrize("body", [CONV + "r = Relu(c)", REQUANTISED + "r = Add(cd, other)"])
@pytest.mark.parametrize("zero", [0, 77])
def test_exact_at_each_width(body, channels, zero):
    feeds, consts = network(np.uint8, channels)
    feeds = {name: x[:, :, :, :5].copy() for name, x in feeds.items()}
    assert fused_steps(body + END, feeds, {**consts, "z": np.uint8(zero)}) == [PRODUCT]


def test_padding_uses_the_zero_point():
    feeds, consts = network(np.uint8, 8)
    consts["pads"] = i64([0, 0, 1, 2, 0, 0, 2, 1])
    body = START + "p = Pad(x, pads)  r = Conv(p, w)" + END
    assert fused_steps(body, feeds, consts) == ["Pad", PRODUCT]


def test_exact_gemm_with_transposed_weights():
    feeds, consts = network(np.uint8)
    body = """x = DequantizeLinear(a, s, z)  m = DequantizeLinear <axis = 0> (mq, ms)
        r = Gemm <transB = 1> (x, m, six)"""
    assert fused_steps(body + END, {"a": feeds["a"][:, :, 0, 0].copy()}, consts) == [PRODUCT]


@pytest.mark.parametrize(
    "body",
    [
        START.replace("axis = 0", "axis = 1") + "r = Conv(x, w)",
        START + "d = DequantizeLinear(a, ws)  r = Conv(d, w)",
    ],
)
def test_scales_along_the_depth_stay_in_floats(body):
    assert PRODUCT not in fused_steps(body + END, *network(np.uint8, 8))


def test_weights_that_are_quantised_in_the_graph():
    feeds, consts = network(np.uint8, 8)
    consts |= {"real": rand(8, 8, 1, 1), "signed": np.int8(0)}
    body = START + "d = QuantizeLinear(real, s, signed)  e = DequantizeLinear(d, s)  r = Conv(x, e)"
    assert fused_steps(body + END, feeds, consts) == [PRODUCT]


DYNAMIC = """q, s, z = DynamicQuantizeLinear({x})  {y}i = {op}(q, w, z)  {y}f = Cast <to = 1> ({y}i)
    {y}s = Mul(s, ws)  {y}m = Mul({y}f, {y}s)  {y} = Add(bias, {y}m) """


@pytest.mark.parametrize("rows", [1, 50])
def test_native_dynamic_product(rows):
    consts = {"w": quantised(np.random.default_rng(0), np.int8, 40, 70), "ws": rand(70) / 99}
    feeds = {"x": rand(2, rows, 40), "r": rand(2, rows, 70)}
    body = DYNAMIC.format(x="x", y="p", op="MatMulInteger") + "d = Add(p, r)  y = Tanh(d)"
    found = fused_steps(body, feeds, {**consts, "bias": rand(70)}, tol=1e-5)
    assert found == ["DynamicQuantizeLinear", PRODUCT]


def test_dynamic_convolutions_stay_channels_last():
    consts = {"w": quantised(np.random.default_rng(0), np.uint8, 6, 6, 2, 2), "ws": f32(2**-9)}
    second = DYNAMIC.replace("q, s, z", "q2, s2, z2").replace("(q, w, z)", "(q2, w, z2)")
    body = DYNAMIC.format(x="x", y="p", op="ConvInteger")
    body += second.replace("(s,", "(s2,").format(x="p", y="y", op="ConvInteger")
    feeds, consts["bias"] = {"x": rand(1, 6, 5, 5)}, rand(6, 1, 1)
    assert fused_steps(body, feeds, consts, tol=0.02) == ["DynamicQuantizeLinear", PRODUCT] * 2
    assert steps(load(build(body, feeds, consts=consts))).count("Transpose") == 2


def test_factors_for_each_row_are_not_absorbed():
    consts = {"w": quantised(np.random.default_rng(0), np.int8, 4, 4), "ws": rand(4, 1) / 99}
    body = DYNAMIC.format(x="x", y="y", op="MatMulInteger")
    assert PRODUCT in fused_steps(body, {"x": rand(4, 4)}, {**consts, "bias": rand(4, 1)}, tol=1e-5)


def test_a_product_of_two_activations_is_native():
    rng = np.random.default_rng(0)
    feeds = {"a": quantised(rng, np.uint8, 2, 5, 9), "b": quantised(rng, np.uint8, 2, 9, 4)}
    body = "i = MatMulInteger(a, b, z)  y = Cast <to = 1> (i)"
    assert fused_steps(body, feeds, {"z": np.uint8(7)}) == ["ortpy.FedIntegerProduct"]


@pytest.mark.parametrize(
    ("settings", "shape"),
    [("", ()), ("<axis = 0>", (100,)), ("<axis = 1>", (64,)), ("<block_size = 16>", (100, 4))],
)
def test_tables_are_gathered_before_they_are_dequantised(settings, shape):
    rng = np.random.default_rng(0)
    consts = {"q": quantised(rng, np.int8, 100, 64), "s": f32(rng.uniform(1, 2, shape))}
    body = f"table = DequantizeLinear {settings} (q, s)  y = Gather(table, i)"
    assert "DequantizeLinear" in fused_steps(body, {"i": i64([[3, -1, 99]] * 2)}, consts)


@pytest.mark.parametrize("dtype", [ml_dtypes.int4, ml_dtypes.uint4, np.int8, np.uint8])
@pytest.mark.parametrize("zeros", ["", ", z"])
def test_blocked_weights_stay_packed(dtype, zeros):
    rng = np.random.default_rng(0)
    consts = {"q": rng.integers(-8, 8, (72, 20)).astype(dtype), "s": rand(3, 20) / 99}
    consts["z"] = rng.integers(-8, 8, (3, 20)).astype(dtype)
    body = f"w = DequantizeLinear <axis = 0, block_size = 32> (q, s{zeros})  y = MatMul(x, w)"
    assert fused_steps(body, {"x": rand(3, 72)}, consts, tol=1e-4) == ["ortpy.NBitsProduct"]


@pytest.mark.parametrize("first", [True, False])
def test_a_table_that_cannot_be_computed_is_refused(first):
    bad = "<block_size = -4>"
    body = f"""x = DequantizeLinear {bad * first} (a, s)
               r = Sigmoid(x)
               y = QuantizeLinear {bad * (not first)} (r, s)"""
    with pytest.raises(errors.InvalidGraph, match="block_size is -4"):
        load(build(body, {"a": np.zeros(3, np.uint8)}, consts={"s": f32(0.5)}))
