"""Operators that carry their scales, against onnxruntime. Results may differ by one, at a tie."""

import numpy as np
import pytest
from support import build, check, f32, load, onnxruntime_answer, rand, steps
from support.quantised import quantised

RNG = np.random.default_rng(0)
FEEDS = {
    "a": quantised(RNG, np.uint8, 2, 6, 5, 4),
    "b": quantised(RNG, np.uint8, 2, 6, 5, 4),
    "m": quantised(RNG, np.uint8, 7, 4),
    "x": rand(2, 3, 4),
}
CONSTS = {
    "s": f32(0.021),
    "z": np.uint8(119),
    "t": f32(0.047),
    "u": np.uint8(90),
    "p": f32(1 / 256),
    "o": np.uint8(0),
    "row": quantised(RNG, np.uint8, 4),
    "w": quantised(RNG, np.int8, 4, 12) // 2,
    "ws": f32(RNG.uniform(0.005, 0.02, 12)),
    "wz": np.zeros(12, np.int8),
    "bias": rand(12),
    "sums": np.arange(12, dtype=np.int32) * 99,
    "wt": quantised(RNG, np.int8, 12, 4) // 2,
    "k": quantised(RNG, np.int8, 12, 4, 2, 2) // 2,
    "c": RNG.integers(0, 2, (5, 1)).astype(bool),
}


@pytest.mark.parametrize(
    "node",
    [
        "QLinearAdd(a, s, z, b, t, u, t, z)",
        "QLinearAdd(a, s, z, row, t, u, t, z)",
        "QLinearMul(a, s, z, b, t, u, t, z)",
        "QLinearSigmoid(a, s, z, p, o)",
        "QLinearLeakyRelu <alpha = 0.2> (a, s, z, t, u)",
        "QLinearSoftmax <opset = 13, axis = 1> (a, s, z, p, o)",
        "QLinearSoftmax <opset = 11, axis = 2> (a, s, z, p, o)",
        "QLinearAveragePool <kernel_shape = [2, 3], pads = [1, 1, 0, 1]> (a, s, z, t, u)",
        "QLinearAveragePool <kernel_shape = [2, 2], channels_last = 1> (a, s, z, t, u)",
        "QLinearGlobalAveragePool(a, s, z, s, u)",
        "QLinearGlobalAveragePool <channels_last = 1> (a, s, z, s, u)",
        "QLinearConcat <axis = 1> (t, u, a, s, z, b, t, u)",
        "QLinearWhere(c, a, s, z, b, t, u, t, z)",
        "QLinearConv <channels_last = 1> (a, s, z, k, ws, wz, t, u, sums)",
        "QGemm <alpha = 0.5> (m, s, z, w, ws, wz, sums, t, u)",
        "QGemm <transB = 1> (m, s, z, wt, ws, wz, sums)",
        "MatMulIntegerToFloat(a, w, s, ws, z, wz, bias)",
        "DynamicQuantizeMatMul(x, w, ws, wz, bias)",
        "QuantizeLinear(x, s, z)",
        "DequantizeLinear(a, s, z)",
    ],
)
def test_contrib_operators(node):
    model = build(f"y = com.microsoft.{node}", FEEDS, consts=CONSTS)
    (want,) = onnxruntime_answer(model, FEEDS)
    for optimise in (False, True):
        (got,) = load(model, optimise=optimise).run(None, FEEDS)
        assert (got.dtype, got.shape) == (want.dtype, want.shape)
        np.testing.assert_allclose(f32(got), want, atol=1 if want.dtype == np.uint8 else 1e-5)


def test_attention():
    feeds = {"q": quantised(RNG, np.uint8, 2, 5, 4), "mask": np.array([5, 3], np.int32)}
    body = "y = com.microsoft.QAttention <num_heads = 2> (q, w, bias, s, ws, mask, z, wz)"
    check(body, feeds, consts=CONSTS)


@pytest.mark.parametrize("factor_shape", [(2,), (2, 12)])
def test_lstm(factor_shape):
    consts = {
        "w": quantised(RNG, np.int8, 2, 4, 12) // 2,
        "r": quantised(RNG, np.int8, 2, 3, 12) // 2,
    }
    consts |= {"s": f32(RNG.uniform(0.002, 0.01, factor_shape)), "z": np.zeros(factor_shape, "i1")}
    body = """y = com.microsoft.DynamicQuantizeLSTM <hidden_size = 3, direction = "bidirectional">
        (x, w, r, "", "", "", "", "", s, z, s, z)"""
    check(body, {"x": FEEDS["x"]}, consts=consts, tol=0.01)


@pytest.mark.parametrize("dtype", [np.int8, np.uint8])
@pytest.mark.parametrize(("batch", "hidden"), [(1, 70), (26, 33)])
@pytest.mark.parametrize("direction", ["reverse", "bidirectional"])
def test_lstm_with_all_its_inputs(dtype, batch, hidden, direction):
    count = 1 + (direction == "bidirectional")
    consts = {
        "w": quantised(RNG, dtype, count, 9, 4 * hidden) // 2,
        "r": quantised(RNG, dtype, count, hidden, 4 * hidden) // 2,
        "s": f32(RNG.uniform(0.001, 0.003, (count, 4 * hidden))),
        "z": np.full((count, 4 * hidden), 64 * (dtype == np.uint8), dtype),
        "b": rand(count, 8 * hidden),
    }
    feeds = {"x": rand(5, batch, 9), "n": RNG.integers(1, 6, batch, np.int32)}
    feeds |= {"h": rand(count, batch, hidden) / 3, "c": rand(count, batch, hidden, seed=1)}
    body = f"""y, yh, yc = com.microsoft.DynamicQuantizeLSTM
        <hidden_size = {hidden}, direction = "{direction}"> (x, w, r, b, n, h, c, "", s, z, s, z)"""
    outputs = ("y", "yh", "yc")
    assert "ortpy.ByteLSTM" in steps(check(body, feeds, consts=consts, tol=0.02, outputs=outputs))
    assert "LSTM" in steps(check(body, feeds | consts, tol=0.02, outputs=outputs))


def test_embeddings():
    consts = {name: quantised(RNG, np.uint8, 9, 8) for name in ("word", "place")}
    consts |= {name: quantised(RNG, np.uint8, 8) for name in ("gamma", "beta")} | CONSTS
    body = """y, n = com.microsoft.QEmbedLayerNormalization
        (ids, "", word, place, "", gamma, beta, "", s, t, "", s, t, z, u, "", z, u)"""
    check(body, {"ids": np.array([[1, 8, 3]], np.int32)}, consts=consts)


@pytest.mark.parametrize(("length", "batch"), [(0, 2), (3, 0)])
def test_lstm_on_nothing(length, batch):
    consts = {"w": quantised(RNG, np.int8, 1, 4, 12), "r": quantised(RNG, np.int8, 1, 3, 12)}
    consts |= {"s": f32([0.01]), "z": np.zeros(1, "i1")}
    body = """y, h = com.microsoft.DynamicQuantizeLSTM <hidden_size = 3>
        (x, w, r, "", "", "", "", "", s, z, s, z)"""
    want = {"y": rand(length, 1, batch, 3), "h": np.zeros((1, batch, 3), "f4")}
    check(body, {"x": rand(length, batch, 4)}, want, consts)
