"""Convolutions of every kind against onnxruntime, and float64 against float32."""

import numpy as np
import pytest
from support import assert_same, build, check, f32, load, onnxruntime_answer, rand, steps
from support.oracles import conv, conv_transpose

import ortpy

# A residual, a clamp and more: every stage of an epilogue.
EPILOGUE = "s = Neg(skip)  a = Add(c, s)  r = Relu(a)  t = Tanh(r)  y = Mul(t, skip)"


def attributes(**values):
    pairs = (f"{k}={np.array(v).tolist()!r}".replace("'", '"') for k, v in values.items())
    return f"<{', '.join(pairs)}>"


def check_layer(op, x, w, channels, epilogue=True, **attrs):
    consts = {"w": w / np.float32(np.sqrt(w[0].size)), "b": rand(channels)}
    layer = f"= {op}{attributes(**attrs)}(x, w, b)"
    (y,) = onnxruntime_answer(build(f"y {layer}", {"x": x}, consts=consts), {"x": x})
    check(f"y {layer}", {"x": x}, y, consts)
    check(f"y {layer}", {"x": x, **consts}, y)
    if epilogue:
        # The second layer only keeps the residual channels-last.
        skip = f"skip = {op}{attributes(**attrs)}(x, w)"
        check(f"{skip}  c {layer}  {EPILOGUE}", {"x": x}, consts=consts)
    return y, layer, consts


def random_layer(seed):
    random = np.random.default_rng(seed)
    rank = random.choice([1, 2, 2, 3])
    groups = random.choice([1, 1, 2, 3])
    inputs, outputs = random.choice([1, 3, 8, 17, 33], 2)
    taps, strides, dilations = random.integers(1, [[5], [4], [3]], (3, rank))
    sizes = (taps - 1) * dilations + random.integers(1, 30 // rank, rank)
    x = rand(random.integers(1, 3), groups * inputs, *sizes)
    attrs = {"group": groups, "strides": strides, "dilations": dilations}
    return random, x, outputs, taps, attrs


@pytest.mark.parametrize("seed", range(40))
def test_random_conv(seed):
    random, x, outputs, taps, attrs = random_layer(seed)
    w = rand(attrs["group"] * outputs, x.shape[1] // attrs["group"], *taps)
    pads = random.integers(0, 3, 2 * len(taps)) * (seed % 4 > 0)
    y, layer, consts = check_layer("Conv", x, w, len(w), pads=pads, **attrs)
    doubles = {name: value.astype(np.float64) for name, value in {"x": x, **consts}.items()}
    check(f"y {layer}", doubles, y.astype(np.float64))


@pytest.mark.parametrize("seed", range(30))
def test_random_conv_transpose(seed):
    random, x, outputs, taps, attrs = random_layer(seed)
    attrs["pads"] = random.integers(0, np.tile((taps + 1) // 2, 2))
    attrs["output_padding"] = random.integers(0, attrs["strides"])
    w = rand(x.shape[1], outputs, *taps)
    y, layer, consts = check_layer("ConvTranspose", x, w, outputs * attrs["group"], **attrs)
    doubles = {name: value.astype(np.float64) for name, value in {"x": x, **consts}.items()}
    check(f"y {layer}", doubles, y.astype(np.float64))


@pytest.mark.parametrize("taps", [(3, 3), (5, 5), (7, 7), (2, 4), (3,), (2, 3, 3)], ids=str)
@pytest.mark.parametrize(("stride", "dilation"), [(1, 1), (2, 1), (3, 2)])
@pytest.mark.parametrize("channels", [3, 40])
def test_depthwise(taps, stride, dilation, channels):
    rank = len(taps)
    x, w = rand(2, channels, *(3, 11, 43)[-rank:]), rand(channels, 1, *taps)
    attrs = {"strides": [stride] * rank, "dilations": [dilation] * rank}
    check_layer("Conv", x, w, channels, group=channels, pads=[k // 2 for k in taps] * 2, **attrs)


@pytest.mark.parametrize("seed", range(24))
def test_small_groups(seed):
    random, x, _, taps, attrs = random_layer(seed)
    inputs, outputs = random.choice([1, 2, 3, 4, 8], 2)
    attrs["group"] = groups = random.integers(2, 20)
    x, w = rand(len(x), groups * inputs, *x.shape[2:]), rand(groups * outputs, inputs, *taps)
    check_layer("Conv", x, w, len(w), pads=random.integers(0, 3, 2 * len(taps)), **attrs)


@pytest.mark.parametrize("channels", [1, 2, 3, 7])
@pytest.mark.parametrize(("width", "pad", "dilation"), [(301, 4, 2), (5000, 0, 1), (20, 30, 1)])
def test_filters_over_few_channels(channels, width, pad, dilation):
    x, w = rand(2, channels, 3, width), rand(channels, 1, 2, 5)
    check_layer("Conv", x, w, channels, group=channels, pads=[1, pad] * 2, dilations=[1, dilation])


def test_nan_stays_in_its_small_group():
    x = rand(1, 10, 40)
    x[0, 2, 20] = np.nan
    check("y = Conv<group=5>(x, w)", {"x": x}, consts={"w": rand(10, 2, 3)})


@pytest.mark.parametrize("seed", range(20))
def test_depthwise_transpose(seed):
    random, x, _, taps, attrs = random_layer(seed)
    attrs["group"] = channels = x.shape[1]
    attrs["pads"] = random.integers(0, np.tile((taps + 1) // 2, 2))
    attrs["output_padding"] = random.integers(0, attrs["strides"])
    check_layer("ConvTranspose", x, rand(channels, 1, *taps), channels, **attrs)


@pytest.mark.parametrize(
    ("sizes", "taps", "dilation", "inputs", "outputs", "groups"),
    [
        ((23, 30), (3, 3), 1, 40, 70, 1),
        ((14, 14), (3, 3), 1, 160, 130, 1),
        ((7, 7), (3, 3), 1, 256, 256, 1),
        ((21, 19), (5, 5), 1, 48, 64, 2),
        ((301,), (3,), 1, 48, 40, 1),
        ((301,), (3,), 2, 64, 33, 1),
        ((301,), (5,), 6, 33, 64, 1),
        ((16,), (5,), 1, 200, 200, 1),
        ((500,), (7,), 12, 32, 32, 1),
        ((120, 3), (5, 1), 1, 64, 64, 1),
        ((3, 120), (1, 7), 1, 64, 64, 1),
    ],
    ids=str,
)
@pytest.mark.parametrize("padded", [True, False])
def test_shapes_that_suit_winograd(sizes, taps, dilation, inputs, outputs, groups, padded):
    x, w = rand(1 + padded, groups * inputs, *sizes), rand(groups * outputs, inputs, *taps)
    pads = [k // 2 * dilation * padded for k in taps] * 2
    check_layer("Conv", x, w, len(w), group=groups, pads=pads, dilations=[dilation] * len(taps))


def test_winograd_can_be_turned_off():
    x, w = rand(1, 64, 24, 24), rand(64, 64, 3, 3)
    model = build("y = Conv(x, w)", {"x": x}, consts={"w": w})
    options = ortpy.SessionOptions()
    options.enable_winograd = False
    (direct,) = ortpy.InferenceSession(model, options).run(None, {"x": x})
    assert np.array_equal(load(model, optimise=False).run(None, {"x": x})[0], direct)
    assert not np.array_equal(load(model).run(None, {"x": x})[0], direct)


@pytest.mark.parametrize("contrast", [0, 1e-30, 1e-4, 25, 1e3, 1e9])
@pytest.mark.parametrize(
    ("sizes", "taps"),
    [((23, 22), (3, 3)), ((23, 22), (5, 5)), ((1, 300), (1, 3)), ((1, 300), (1, 7))],
    ids=str,
)
def test_error_is_small_against_the_outputs_own_window(sizes, taps, contrast):
    x, w = rand(2, 40, *sizes), rand(70, 40, *taps)
    x[0, ..., 13:] *= contrast
    x[1, 7, -1, 5] *= contrast
    x[1, :, :9, 11:20] *= contrast
    pads = [k // 2 for k in taps] * 2
    model = build(f"y = Conv<pads={pads}>(x, w)", {"x": x}, consts={"w": w})
    (y,) = load(model).run(None, {"x": x})
    assert (abs(y - conv(x, w, pads)) <= 1e-4 * conv(abs(x), np.ones_like(w), pads)).all()


@pytest.mark.parametrize("kind", ["ones", "whole", "binomial", "selection", "one of many"])
def test_filters_that_count_or_select_are_exact(kind):
    random, shape = np.random.default_rng(0), (32, 32, 3, 3)
    x, w = f32(random.integers(1, 9, (1, 32, 24, 24))), np.ones(shape, np.float32)
    if kind == "whole":
        w = f32(random.integers(-99, 99, shape))
    elif kind == "binomial":
        w *= f32(np.outer([1, 2, 1], [1, 2, 1]) / 16)
    elif kind == "selection":
        w = f32(np.eye(32, 288, 4).reshape(shape) * rand(32, 1, 1, 1))
    elif kind == "one of many":
        w[:-1] = rand(31, 32, 3, 3)
    for dynamic in (False, True):
        model = build("y = Conv(x, w)", {"x": x}, consts={"w": w}, dynamic=dynamic)
        (y,) = load(model).run(None, {"x": x})
        np.testing.assert_array_equal(y[:, -1], conv(x, w)[:, -1])


@pytest.mark.parametrize("fault", [np.nan, np.inf, -np.inf, -1e34])
@pytest.mark.parametrize(
    ("sizes", "taps", "dilation"), [((23, 22), 3, 1), ((6, 6), 3, 1), ((200,), 7, 3)], ids=str
)
def test_extreme_pixel_reaches_only_the_outputs_under_it(sizes, taps, dilation, fault):
    rank, x = len(sizes), rand(2, 160, *sizes)
    x[(1, 5, *[4] * rank)] = x[(1, 90, *[-1] * rank)] = fault
    attrs = attributes(pads=[taps // 2 * dilation] * 2 * rank, dilations=[dilation] * rank, group=2)
    consts = {"w": rand(160, 80, *[taps] * rank) / 25, "b": rand(160)}
    body = f"a = LeakyRelu<alpha=0.1>(x)  c = Conv{attrs}(a, w, b)  y = Add(c, x)"
    check(body, {"x": x}, consts=consts)


@pytest.mark.parametrize("length", [3, 400])
def test_leaky_input_beside_a_residual(length):
    body = "t = Conv(x, v)  a = LeakyRelu<alpha=0.1>(t)  c = Conv<pads=[2,2]>(a, w)  y = Add(c, t)"
    consts = {"v": rand(32, 4, 1), "w": rand(32, 32, 5) / 12}
    session = check(body, {"x": rand(1, 4, length)}, consts=consts)
    assert steps(session).count("ortpy.Conv") == len(steps(session)) - 2


def test_window_with_more_taps_than_one_pointer_table():
    check_layer("Conv", rand(1, 9, 1000), rand(5, 9, 300), 5, dilations=[2], pads=[9, 9])


@pytest.mark.parametrize("spread", ["strides=[1000000,1]", "dilations=[1,1000000]"])
def test_transposed_filter_that_is_mostly_gaps_is_not_filled_in(spread):
    feeds, consts = {"x": rand(1, 64, 1, 1)}, {"w": rand(64, 64, 2, 2)}
    pads = [0, 0, 0, 999_990 * spread.startswith("dilations")]
    body = f"c = ConvTranspose<{spread}, pads={pads}>(x, w)  y = Relu(c)"
    check(body, feeds, consts=consts)


@pytest.mark.parametrize(
    ("layer", "weights"), [("ConvTranspose", (2**40, 0, 1)), (f"Conv<group={2**40}>", (0, 1, 1))]
)
def test_huge_empty_weights_load_at_once(layer, weights):
    feeds, consts = {"x": np.empty((0, 2**40, 1), np.float32)}, {"w": np.empty(weights, np.float32)}
    (y,) = load(build(f"y = {layer}(x, w)", feeds, consts=consts)).run(None, feeds)
    assert y.shape == (0, 0, 1)


def test_empty_channels_give_the_bias():
    b = rand(4)
    want = np.tile(b[:, None], (1, 1, 3))
    check("y = Conv(x, w, b)", {"x": rand(1, 0, 5)}, want, {"w": rand(4, 0, 3), "b": b})


def test_fused_conv_of_onnxruntime():
    consts = {"w": rand(4, 3, 3, 3), "b": rand(4)}
    body = 'y = com.microsoft.FusedConv<activation="Clip", activation_params=[0.0, 2.0]>(x, w, b)'
    check(body, {"x": rand(1, 3, 6, 6)}, consts=consts)


@pytest.mark.parametrize(
    ("shape", "message"), [((1, 5, 8, 8), "5 channels"), ((1, 3, 8, 2), "length 2, too short")]
)
def test_wrong_input_is_explained_and_the_session_still_works(shape, message):
    good = {"x": rand(1, 3, 8, 8)}
    model = build("[stem] y = Conv(x, w)", good, consts={"w": rand(4, 3, 3, 3)}, dynamic=True)
    session = load(model)
    with pytest.raises(ortpy.InvalidArgument, match=f"Conv 'stem'.*{message}"):
        session.run(None, {"x": rand(*shape)})
    assert_same(session.run(None, good)[0], onnxruntime_answer(model, good)[0])


@pytest.mark.parametrize(
    "settings", ['auto_pad="SAME_UPPER"', 'auto_pad="SAME_LOWER"', "output_shape=[14,19]"]
)
@pytest.mark.parametrize("taps", [1, 4])
def test_depthwise_transpose_pads_as_the_general_kernel_does(settings, taps):
    body = f"y = ConvTranspose<group=5, strides=[3,3], {settings}>(x, w)"
    x, w = rand(1, 5, 5, 7), rand(5, 1, taps, taps)
    (general,) = load(build(body, {"x": x, "w": w}, dynamic=True)).run(None, {"x": x, "w": w})
    check(body, {"x": x}, general, {"w": w})


@pytest.mark.parametrize(
    ("mode", "pads"), [("SAME_UPPER", (0, 0, 1, 1)), ("SAME_LOWER", (1, 1, 0, 0))]
)
def test_strided_same_conv_puts_the_odd_pad_on_the_right_side(mode, pads):
    x, w = rand(1, 2, 6, 8), rand(3, 2, 3, 3)
    body = f'y = Conv<auto_pad="{mode}", strides=[2,2]>(x, w)'
    check(body, {"x": x}, conv(x, w, pads, stride=2), {"w": w})


def test_same_conv_with_dilation():
    x, w = rand(1, 2, 9, 8), rand(3, 2, 3, 3)
    body = 'y = Conv<auto_pad="SAME_UPPER", dilations=[3,3]>(x, w)'
    check(body, {"x": x}, conv(x, w, (3, 3, 3, 3), dilation=3), {"w": w})


@pytest.mark.parametrize(
    ("attribute", "kept"),
    [('auto_pad="SAME_UPPER"', slice(0, 8)), ("output_shape=[8,8]", slice(1, 9))],
    ids=["same_upper", "output_shape"],
)
def test_conv_transpose_crops_the_side_the_spec_names(attribute, kept):
    x, w = rand(1, 2, 4, 4), rand(2, 3, 3, 3)
    want = conv_transpose(x, w, 2)[:, :, kept, kept]
    check(f"y = ConvTranspose<strides=[2,2], {attribute}>(x, w)", {"x": x}, want, {"w": w})


@pytest.mark.parametrize("op", ["Conv", "ConvTranspose"])
@pytest.mark.parametrize("seed", range(16))
def test_few_output_channels_take_the_planar_kernel(op, seed):
    random = np.random.default_rng(seed)
    sizes = [(3000,), (70, 90), (9, 9), (9, 12, 14)][seed % 4]
    x, outputs = rand(40 if sizes == (9, 9) else 2, random.choice([1, 3, 9]), *sizes), seed % 7 + 1
    taps, strides, dilations = random.integers(1, [[4], [3], [3]], (3, len(sizes)))
    attrs = {"strides": strides, "dilations": dilations, "pads": np.tile(taps // 2, 2)}
    if seed >= 12:  # nothing to pad or to split, so that tensors are used in place
        attrs, taps = {"strides": [1] * len(sizes)}, [taps[0], *[1] * (len(sizes) - 1)]
    w = rand(outputs, x.shape[1], *taps) if op == "Conv" else rand(x.shape[1], outputs, *taps)
    _, layer, consts = check_layer(op, x, w, outputs, **attrs)
    assert "ortpy.PlanarConv" in steps(load(build(f"y {layer}", {"x": x}, consts=consts)))


def test_planar_kernel_between_channels_last_layers():
    consts = {"a": rand(12, 16, 1, 1), "b": rand(2, 12, 3, 3) / 9, "c": rand(20, 2, 1, 1)}
    body = "p = Conv(x, a)  q = LeakyRelu(p)  r = Conv<pads=[1,1,1,1]>(q, b)  y = Conv(r, c)"
    assert "ortpy.PlanarConv" in steps(check(body, {"x": rand(2, 16, 20, 30)}, consts=consts))


@pytest.mark.parametrize("pads", [[4, 4, 4, 4], [8, 1, 0, 7], [5, 9, 9, 3]])
@pytest.mark.parametrize("stride", [1, 3])
def test_taps_that_only_meet_padding(pads, stride):
    attrs = {"pads": pads, "dilations": [4, 4], "strides": [stride] * 2}
    check_layer("Conv", rand(2, 16, 4, 3), rand(16, 16, 3, 3), 16, epilogue=False, **attrs)


@pytest.mark.parametrize(
    ("outputs", "attrs"),
    [
        (1, {"strides": [1, 1]}),
        (3, {"strides": [2, 1], "pads": [1, 0, 0, 2], "output_padding": [1, 0]}),
        (20, {"dilations": [2, 3], "pads": [0, 1, 2, 3]}),
    ],
)
def test_small_transposed_convolutions_are_folded(outputs, attrs):
    x, w = rand(3, 130, 4, 9), rand(130, outputs, 4, 3)
    _, layer, consts = check_layer("ConvTranspose", x, w, outputs, epilogue=False, **attrs)
    assert "ortpy.FoldTaps" in steps(load(build(f"y {layer}", {"x": x}, consts=consts)))
