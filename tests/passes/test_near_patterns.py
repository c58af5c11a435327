"""Graphs that look like a fusable pattern must give the answer of the unfused graph."""

import numpy as np
import pytest
from support import check, f32, i64, rand
from support.oracles import conv, normalize, pool, softmax

LAYER_NORM = """
    mean = ReduceMean<axes=[{axis}]>(x)
    centred = Sub(x, mean)
    squared = Pow(centred, two)
    variance = ReduceMean<axes=[{axis}]>(squared)
    shifted = Add(variance, eps)
    deviation = Sqrt(shifted)
    unit = Div(centred, deviation)
    scaled = Mul(unit, gain)
    y = Add(scaled, bias)
"""


def layer_norm_consts(shape, eps=1e-5):
    return {"two": f32(2), "eps": f32(eps), "gain": rand(*shape), "bias": rand(*shape, seed=1)}


def test_zero_pad_before_max_pool_takes_part_in_the_maximum():
    x = -1 - np.abs(rand(1, 2, 6, 6))
    want = pool(np.pad(x, [(0, 0), (0, 0), (1, 1), (1, 1)]), np.max, 3, 2)
    body = "p = Pad(x, pads)  y = MaxPool<kernel_shape=[3,3], strides=[2,2]>(p)"
    check(body, {"x": x}, want, {"pads": i64([0, 0, 1, 1, 0, 0, 1, 1])})


def test_nonzero_pad_before_conv_keeps_its_value():
    x, w = rand(1, 3, 5, 5), rand(4, 3, 3, 3)
    want = conv(np.pad(x, [(0, 0), (0, 0), (1, 1), (1, 1)], constant_values=2.5), w)
    consts = {"pads": i64([0, 0, 1, 1, 0, 0, 1, 1]), "fill": f32(2.5), "w": w}
    check("p = Pad(x, pads, fill)  y = Conv(p, w)", {"x": x}, want, consts)


@pytest.mark.parametrize("shape", [(1, 12, 6, 6), (6,), (12, 1, 1)], ids=str)
def test_constant_added_to_grouped_conv_broadcasts_as_written(shape):
    x, w, c = rand(1, 12, 6, 6), rand(12, 4, 1, 1), rand(*shape, seed=1)
    want = conv(x, w, group=3) + c
    check("t = Conv<group=3>(x, w)  y = Add(t, c)", {"x": x}, want, {"w": w, "c": c})


def test_batch_norm_folding_leaves_shared_weights_alone():
    x, w = rand(1, 3, 5, 5), rand(4, 3, 3, 3)
    gain, bias, mean = (rand(4, seed=seed) for seed in range(3))
    var = f32([0.5, 1, 2, 4])
    plain = conv(x, w)
    channels_last = (plain.transpose(0, 2, 3, 1) - mean) / np.sqrt(var + f32(0.01)) * gain + bias
    body = """
        t = Conv(x, w)
        y = BatchNormalization<epsilon=0.01>(t, gain, bias, mean, var)
        flipped = Neg(x)
        z = Conv(flipped, w)
    """
    consts = {"w": w, "gain": gain, "bias": bias, "mean": mean, "var": var}
    check(body, {"x": x}, {"y": channels_last.transpose(0, 3, 1, 2), "z": -plain}, consts)


def test_value_inside_a_pattern_can_be_a_graph_output():
    x, w, b = rand(3, 5), rand(5, 4), rand(4)
    want = {"product": x @ w, "biased": x @ w + b, "y": np.maximum(x @ w + b, 0)}
    body = "product = MatMul(x, w)  biased = Add(product, b)  y = Relu(biased)"
    check(body, {"x": x}, want, {"w": w, "b": b})


@pytest.mark.parametrize("shape", [(3, 1), (2, 1, 1, 3, 3)], ids=str)
def test_matmul_bias_that_is_not_a_row_vector(shape):
    x, w, b = rand(3, 5), rand(5, 3), rand(*shape, seed=1)
    check("t = MatMul(x, w)  y = Add(t, b)", {"x": x}, x @ w + b, {"w": w, "b": b})


def test_gemm_keeps_its_alpha_when_followed_by_an_activation_with_another():
    x, w, b = rand(3, 5), rand(5, 4), rand(4)
    t = 0.5 * (x @ w) + 3 * b
    body = "t = Gemm<alpha=0.5, beta=3.0>(x, w, b)  y = LeakyRelu<alpha=0.25>(t)"
    check(body, {"x": x}, np.where(t > 0, t, t / 4), {"w": w, "b": b})


def test_channels_first_layer_norm_normalizes_the_channels():
    x, consts = rand(2, 4, 4, 4), layer_norm_consts((4, 1, 1))
    want = normalize(x, 1) * consts["gain"] + consts["bias"]
    check(LAYER_NORM.format(axis=1), {"x": x}, want, consts, opset=17)


def test_layer_norm_with_a_gain_per_row():
    x, consts = rand(2, 6, 6), layer_norm_consts((6, 1))
    want = normalize(x) * consts["gain"] + consts["bias"]
    check(LAYER_NORM.format(axis=-1), {"x": x}, want, consts, opset=17)


def test_layer_norm_keeps_an_unusual_epsilon():
    x, consts = rand(2, 3, 8), layer_norm_consts((8,), eps=0.75)
    want = normalize(x, eps=0.75) * consts["gain"] + consts["bias"]
    check(LAYER_NORM.format(axis=-1), {"x": x}, want, consts, opset=17)


def test_residual_layer_norm_with_rank_three_gain():
    x, skip, gain, bias = rand(2, 3, 8), rand(2, 3, 8, seed=1), rand(1, 1, 8), rand(1, 1, 8, seed=1)
    body = "t = Add(x, skip)  y = LayerNormalization(t, gain, bias)"
    want = normalize(x + skip) * gain + bias
    check(body, {"x": x, "skip": skip}, want, {"gain": gain, "bias": bias})


def test_cast_through_integer_truncates():
    x = f32([-3.9, -0.4, 0.6, 7.5])
    check("t = Cast<to=6>(x)  y = Cast<to=1>(t)", {"x": x}, f32([-3, 0, 0, 7]))


def test_cast_through_bool_gives_zero_or_one():
    check("t = Cast<to=9>(x)  y = Cast<to=1>(t)", {"x": f32([42, 0, -0.5])}, f32([1, 0, 1]))


def test_cast_through_float16_rounds():
    x = f32([1.0002, 2049, 1e-10, 0.1])
    want = f32(x.astype(np.float16))
    check("t = Cast<to=10>(x)  y = Cast<to=1>(t)", {"x": x}, want, tol=0)


def test_transposes_around_split_keep_the_split_axis():
    x = rand(2, 5, 5, 5)
    body = """
        t = Transpose<perm=[0,3,1,2]>(x)
        a, b = Split<axis=1>(t, sizes)
        y = Transpose<perm=[0,2,3,1]>(a)
        z = Transpose<perm=[0,2,3,1]>(b)
    """
    check(body, {"x": x}, {"y": x[..., :2], "z": x[..., 2:]}, {"sizes": i64([2, 3])})


def test_similar_nodes_with_different_attributes_are_not_merged():
    x = rand(4, 4)
    body = "a = Softmax<axis=0>(x)  b = Softmax<axis=1>(x)  y = Sub(a, b)"
    check(body, {"x": x}, softmax(x, 0) - softmax(x, 1))


def test_relu_after_conv_passes_nan_on_like_a_lone_relu():
    x, w = rand(1, 8, 4, 4), rand(16, 8, 1, 1)
    x[0, 3, 1, 2] = np.nan
    check("t = Conv(x, w)  y = Relu(t)", {"x": x}, np.maximum(conv(x, w), 0), {"w": w})
