"""NaN, integer exactness, casts and quantisation.

Lengths such as 67 reach both the vector body and the scalar tail of a SIMD kernel.
"""

import numpy as np
import pytest
from support import build, check, f32, i64, load, rand
from support.oracles import quantize


def with_nans(length=67):
    x = rand(length)
    x[[0, 17, length - 1]] = np.nan
    return x


@pytest.mark.parametrize("operands", ["x, bound", "bound, x"])
def test_max_with_a_one_element_operand_propagates_nan(operands):
    x = with_nans()
    check(f"y = Max({operands})", {"x": x}, np.maximum(x, f32(0.25)), {"bound": f32([0.25])})


def test_relu_propagates_nan():
    x = with_nans()
    check("y = Relu(x)", {"x": x}, np.maximum(x, 0))


def test_clip_propagates_nan():
    x = with_nans()
    check("y = Clip(x, low, high)", {"x": x}, np.clip(x, -1, 1), {"low": f32(-1), "high": f32(1)})


def test_reduce_max_does_not_depend_on_where_the_nan_is():
    row = rand(19)
    row[0] = np.nan
    x = np.stack([np.roll(row, shift) for shift in range(19)])
    model = build("y = ReduceMax<axes=[1], keepdims=0>(x)", {"x": x}, opset=17)
    (y,) = load(model).run(None, {"x": x})
    assert y.shape == (19,)
    assert np.isnan(y).all() or (y == np.nanmax(row)).all(), y


def test_layer_norm_of_a_large_constant_row_is_the_bias():
    x, bias = np.full((2, 128), 3000, np.float32), rand(128)
    consts = {"gain": np.ones(128, np.float32), "bias": bias}
    check("y = LayerNormalization(x, gain, bias)", {"x": x}, np.tile(bias, (2, 1)), consts, tol=0.1)


def test_log_sum_exp_of_large_values_is_finite():
    x = f32([[200, 199, 150], [-300, -301, -400]])
    want = np.logaddexp.reduce(x, 1, keepdims=True)
    check("y = ReduceLogSumExp<axes=[1]>(x)", {"x": x}, want, opset=17)


@pytest.mark.parametrize("dtype", [np.int32, np.int64])
def test_integer_div_truncates_toward_zero(dtype):
    a, b = np.array([13, -13, 13, -13, -1], dtype), np.array([4, 4, -4, -4, 2], dtype)
    check("y = Div(a, b)", {"a": a, "b": b}, np.array([3, -3, -3, 3, 0], dtype))


@pytest.mark.parametrize(("fmod", "remainder"), [(0, np.mod), (1, np.fmod)])
def test_mod_takes_the_sign_its_mode_names(fmod, remainder):
    a, b = i64([13, -13, 13, -13, 0]), i64([5, 5, -5, -5, -5])
    check(f"y = Mod<fmod={fmod}>(a, b)", {"a": a, "b": b}, remainder(a, b))


def test_mod_of_64_bit_hashes_is_exact():
    a = i64([2**62 + 12345, 2**53 + 1, -(2**61) - 7])
    check("y = Mod(a, buckets)", {"a": a}, a % 100003, {"buckets": i64(100003)})


def test_int64_clip_compares_all_64_bits():
    x = np.tile(i64([2**31, 2**32 - 1, -(2**31) - 1, 2**32 + 5, 7, 2**53 + 1]), 3)
    consts = {"low": i64(0), "high": i64(2**53 + 1)}
    check("y = Clip(x, low, high)", {"x": x}, np.clip(x, 0, 2**53 + 1), consts)


def test_int64_sum_is_exact_beyond_double_precision():
    x = i64([[2**53, 1, 2], [2**60 + 1, -(2**60), 4]])
    check("y = ReduceSum<keepdims=0>(x, axes)", {"x": x}, x.sum(1), {"axes": i64([1])})


def test_cast_to_bool_is_true_for_every_nonzero():
    x = i64([256, 2**32, -1, 0])
    check("y = Cast<to=9>(x)", {"x": x}, x != 0)


def test_integer_mod_by_zero_raises(scenario):
    scenario("integer_mod_by_zero")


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
