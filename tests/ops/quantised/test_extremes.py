"""Ties, saturation and all-zero inputs in quantised arithmetic."""

import numpy as np
from support import check, f32
from support.oracles import quantize


def test_quantize_rounds_ties_to_even_before_adding_the_zero_point():
    x, scale, zero = f32(np.arange(-33, 34) / 8), f32(0.25), np.uint8(101)
    consts = {"scale": scale, "zero": zero}
    check("y = QuantizeLinear(x, scale, zero)", {"x": x}, quantize(x, scale, zero), consts)


def test_quantize_without_zero_point_saturates_as_uint8():
    x = np.tile(f32([-5, 0, 100, 127.5, 128, 1e6]), 7)
    want = quantize(x, f32(0.5), np.uint8(0))
    check("y = QuantizeLinear(x, scale)", {"x": x}, want, {"scale": f32(0.5)})


def test_matmul_integer_does_not_saturate_at_the_extremes():
    a = np.full((5, 130), 255, np.uint8)
    b = np.tile(np.array([127, -128, 126], np.int8), (130, 6))
    check("y = MatMulInteger(a, b)", {"a": a}, a.astype(np.int32) @ b.astype(np.int32), {"b": b})


def test_dynamic_quantization_of_all_zeros_round_trips():
    x = np.zeros((2, 9), np.float32)
    body = "q, s, z = DynamicQuantizeLinear(x)  y = DequantizeLinear(q, s, z)"
    check(body, {"x": x}, x, opset=19)
