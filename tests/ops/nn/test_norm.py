"""The normalisation operators."""

import numpy as np
import pytest
from onnx import helper
from support import build, check, f32, load, rand, reference_answer

from ortpy import errors


def standardise(x, axes, epsilon=1e-5):
    centred = x.astype("f8") - x.mean(axes, dtype="f8", keepdims=True)
    return centred / np.sqrt((centred**2).mean(axes, keepdims=True) + epsilon)


@pytest.mark.parametrize("dtype", ["f4", "f8"])
@pytest.mark.parametrize(
    ("shape", "axis", "terms"),
    [
        ((19, 77), -1, (77,)),
        ((2, 3, 130), 1, (3, 130)),
        ((2, 3, 5), 1, (5,)),
        ((4, 4), -1, (4, 1)),
        ((3, 8), -1, ()),
        ((2, 20000), -1, (1, 20000)),
    ],
)
def test_layer_and_rms_norm_with_any_broadcast(shape, axis, terms, dtype):
    x, scale, bias = (rand(*s, seed=i).astype(dtype) for i, s in enumerate((shape, terms, terms)))
    axes, consts = tuple(range(len(shape))[axis:]), {"scale": scale, "bias": bias}
    want = {
        "y": (standardise(x, axes) * scale + bias).astype(dtype),
        "mean": f32(x.mean(axes, keepdims=True)),
        "inverse": f32((x.var(axes, keepdims=True) + 1e-5) ** -0.5),
    }
    body = f"y, mean, inverse = LayerNormalization<axis={axis}>(x, scale, bias)"
    check(body, {"x": x}, want, consts)
    check(body, {"x": x, **consts}, want["y"])
    want = x / np.sqrt((x * x).mean(axes, keepdims=True) + 1e-5) * scale
    check(f"y = RMSNormalization<axis={axis}>(x, scale)", {"x": x}, want, consts, opset=23)


def test_a_large_mean_costs_no_accuracy():
    x, ones = rand(2, 100, 100) + 1e5, {"one": np.ones(100, "f4"), "zero": np.zeros(100, "f4")}
    check("y = LayerNormalization(x, one)", {"x": x}, f32(standardise(x, 2)), ones)
    body = "t = Transpose<perm=[0, 2, 1]>(x)  y = InstanceNormalization(t, one, zero)"
    check(body, {"x": x}, f32(standardise(x, 1)).swapaxes(1, 2), ones)


@pytest.mark.parametrize("dtype", ["f4", "f8"])
@pytest.mark.parametrize("shape", [(2, 6), (2, 6, 17), (1, 120, 13, 11), (3, 18, 2, 3, 4)])
def test_group_norm_in_both_layouts(shape, dtype):
    x, scale, bias = (
        rand(*s, seed=i).astype(dtype) for i, s in enumerate([shape, *[shape[1:2]] * 2])
    )
    spread, consts = (-1, *[1] * (x.ndim - 2)), {"scale": scale, "bias": bias}
    y = standardise(x.reshape(len(x), 3, -1), 2).reshape(shape)
    want = (y * scale.reshape(spread) + bias.reshape(spread)).astype(dtype)
    body = "y = GroupNormalization<num_groups=3>(x, scale, bias)"
    check(body, {"x": x}, want, consts)
    body = f"x = Transpose<perm={[0, x.ndim - 1, *range(1, x.ndim - 1)]}>(last) {body}"
    check(body, {"last": np.moveaxis(x, 1, -1).copy()}, want, consts)


def test_group_norm_18_has_terms_for_each_group():
    x, scale, bias = rand(2, 6, 5), rand(3), rand(3, seed=1)
    want = standardise(x.reshape(2, 3, 10), 2) * scale[:, None] + bias[:, None]
    body, consts = "y = GroupNormalization<num_groups=3>(x, s, b)", {"s": scale, "b": bias}
    check(body, {"x": x}, f32(want.reshape(x.shape)), consts, opset=18)


@pytest.mark.parametrize("shape", [(4, 3), (2, 3, 5, 4)])
@pytest.mark.parametrize("dtype", ["f2", "f4", "f8"])
def test_batch_norm(shape, dtype):
    consts = {name: (abs(rand(3, seed=i)) + 0.5).astype(dtype) for i, name in enumerate("sbmv")}
    feeds, tol = {"x": rand(*shape).astype(dtype)}, 1e-2 if dtype == "f2" else 1e-4
    check("y = BatchNormalization(x, s, b, m, v)", feeds, reference_answer, consts, tol=tol)
    body = "y, mean, var = BatchNormalization<training_mode=1>(x, s, b, m, v)"
    check(body, feeds, reference_answer, consts, tol=tol, outputs=("y", "mean", "var"))


@pytest.mark.parametrize(
    "op", ["LpNormalization<p=1, axis=1>", "LpNormalization", "MeanVarianceNormalization"]
)
def test_plain_normalisations(op):
    x = rand(2, 3, 4, 5)
    x[0] = 0
    check(f"y = {op}(x)", {"x": x})


@pytest.mark.parametrize(
    ("op", "inputs"),
    [
        ("SkipLayerNormalization", ["gamma", "beta", "bias"]),
        ("SkipLayerNormalization", ["gamma"]),
        ("SkipSimplifiedLayerNormalization", ["gamma", "bias"]),
    ],
)
def test_skip_norms(op, inputs):
    node = helper.make_node(
        op, ["x", "skip", *inputs], ["y", "", "", "sum"], domain="com.microsoft"
    )
    consts = {name: rand(24, seed=i) for i, name in enumerate(inputs)}
    feeds = {"x": rand(2, 3, 24), "skip": rand(1, 3, 24)}
    check([node], feeds, consts=consts, outputs=("y", "sum"))


def test_simplified_layer_norm():
    check("y = SimplifiedLayerNormalization(x, s)", {"x": rand(3, 24)}, consts={"s": rand(24)})


@pytest.mark.parametrize("rest", ["", ", mask", ", mask, positions"])
def test_embed_layer_norm(rest):
    ids = np.int32([[3, 1, 4], [1, 5, 0]])
    feeds = {"ids": ids, "kinds": ids % 2, "mask": np.int32(ids > 0), "positions": ids[:1] % 4}
    consts = {"w": rand(6, 8), "p": rand(4, 8), "k": rand(2, 8), "g": rand(8), "b": rand(8, seed=1)}
    body = f"y, n, sum = com.microsoft.EmbedLayerNormalization(ids, kinds, w, p, k, g, b{rest})"
    check(body, feeds, consts=consts, outputs=("y", "n", "sum"))


@pytest.mark.parametrize(
    ("op", "message"),
    [
        ("LayerNormalization", "scale must have 4 values"),
        ("InstanceNormalization", "scale must have 3 values"),
        ("GroupNormalization<num_groups=2>", "3 channels do not divide into 2 groups"),
    ],
)
def test_terms_that_do_not_fit(op, message):
    feeds = {"x": rand(2, 3, 4)}
    with pytest.raises(errors.InvalidArgument, match=message):
        load(build(f"y = {op}(x, s, s)", feeds, consts={"s": rand(5)})).run(None, feeds)


def test_layer_norm_of_a_large_constant_row_is_the_bias():
    x, bias = np.full((2, 128), 3000, np.float32), rand(128)
    consts = {"gain": np.ones(128, np.float32), "bias": bias}
    check("y = LayerNormalization(x, gain, bias)", {"x": x}, np.tile(bias, (2, 1)), consts, tol=0.1)
