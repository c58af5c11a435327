"""The layers of hybrid language models, against onnxruntime."""

import numpy as np
import pytest
from onnx import helper
from support import assert_same, build, check, i64, load, onnxruntime_answer, rand, steps

from ortpy import errors

RULES = ["linear", "gated", "delta", "gated_delta"]
DELTA_INPUTS = "q k v bounds decay beta past a_log dt_bias counts"


def contrib(op, order, given, outputs=("y", "present"), **attrs):
    inputs = [name if name in given else "" for name in order.split()]
    while not inputs[-1]:
        inputs.pop()
    return [helper.make_node(op, inputs, outputs, domain="com.microsoft", **attrs)]


def gates(rule, decay_shape, beta_shape):
    feeds = {"decay": -np.abs(rand(*decay_shape))} if "gated" in rule else {}
    return feeds | ({"beta": np.abs(rand(*beta_shape, seed=1)) / 3} if "delta" in rule else {})


def linear_feeds(rule, heads, tokens, for_each_entry=False):
    queries, keys, values = heads
    feeds = {"q": rand(2, tokens, queries * 12), "k": rand(2, tokens, keys * 12, seed=1) / 4}
    feeds |= {"v": rand(2, tokens, values * 70), "past": rand(2, values, 12, 70)}
    widths = (values * 12, 1) if for_each_entry else (values, values)
    return feeds | gates(rule, *((2, tokens, width) for width in widths))


@pytest.mark.parametrize("rule", RULES)
@pytest.mark.parametrize(
    ("heads", "tokens"), [((2, 2, 2), 1), ((6, 2, 2), 5), ((2, 2, 4), 9), ((2, 2, 2), 5)]
)
def test_linear_attention(rule, heads, tokens):
    feeds = linear_feeds(rule, heads, tokens, for_each_entry=tokens == 5)
    if tokens == 9:
        del feeds["past"]
    attrs = {"q_num_heads": heads[0], "kv_num_heads": heads[2], "update_rule": rule}
    body = contrib("LinearAttention", "q k v past decay beta", feeds, **attrs)
    check(body, feeds, outputs=("y", "present"))


def test_a_window_of_states_holds_those_after_the_last_tokens():
    def body(feeds, **attrs):
        return contrib(
            "LinearAttention",
            "q k v past decay beta",
            feeds,
            q_num_heads=2,
            kv_num_heads=2,
            **attrs,
        )

    feeds, states = linear_feeds("gated_delta", (2, 2, 2), 2), [np.zeros((2, 2, 12, 70), "f4")]
    for end in (1, 2):
        part = {name: x if name == "past" else x[:, :end].copy() for name, x in feeds.items()}
        y, state = onnxruntime_answer(build(body(part), part, ["y", "present"]), part)
        states.append(state)
    feeds["past"] = np.stack([states[0], states[0], feeds["past"]])
    check(body(feeds, state_window=3), feeds, {"y": y, "present": np.stack(states)})


@pytest.mark.parametrize(
    ("name", "shape"),
    [("past", (2, 2, 12, 7)), ("beta", (2, 3, 5)), ("decay", (2, 3, 6)), ("k", (2, 4, 24))],
)
def test_linear_attention_of_shapes_that_do_not_fit(name, shape):
    feeds = linear_feeds("gated_delta", (2, 2, 2), 3)
    body = contrib("LinearAttention", "q k v past decay beta", feeds, q_num_heads=2, kv_num_heads=2)
    with pytest.raises(errors.InvalidArgument, match="must have shape"):
        load(build(body, feeds, dynamic=True)).run(None, feeds | {name: rand(*shape)})


@pytest.mark.parametrize("rule", RULES)
@pytest.mark.parametrize("form", ["batched", "uniform", "ragged", "packed"])
def test_gated_delta_net(rule, form):
    tokens = (2, 5) if form in ("batched", "packed") else (10,)
    feeds = {
        "q": rand(*tokens, 2, 20),
        "k": rand(*tokens, 2, 20, seed=1) / 4,
        "v": rand(*tokens, 4, 6),
    }
    if form == "packed":
        feeds = {"q": np.concatenate([x.reshape(*tokens, -1) for x in feeds.values()], -1)}
    feeds |= gates(rule, (*tokens, 4, 20) if form == "uniform" else (*tokens, 4), (*tokens, 4))
    feeds |= {"past": rand(2, 4, 6, 20), "counts": np.int32([2, 9])}
    attrs = {"update_rule": rule, "state_update_capacity": 4, "qk_l2_norm": int(form == "packed")}
    if form == "ragged":
        feeds["bounds"] = np.int32([0, 7, 10])
    elif rule == "gated_delta":
        feeds |= {"a_log": rand(4), "dt_bias": rand(80 if form == "uniform" else 4)}
        attrs["gate_activation"] = "kda" if form == "uniform" else "softplus"
        attrs["beta_activation"] = "sigmoid"
    outputs = ("y", "present", "captured")
    check(contrib("GatedDeltaNet", DELTA_INPUTS, feeds, outputs, **attrs), feeds, outputs=outputs)


@pytest.mark.parametrize("bounds", [[0, 9, 4], [1, 4], [0, 3], [0]])
def test_bounds_that_do_not_cover_the_tokens(bounds):
    feeds = {name: rand(4, 1, 3) for name in "qkv"} | {"bounds": np.int32(bounds)}
    body = contrib("GatedDeltaNet", DELTA_INPUTS, feeds, ["y"], update_rule="linear")
    with pytest.raises(errors.InvalidArgument, match="cu_seqlens"):
        load(build(body, feeds)).run(None, feeds)


@pytest.mark.parametrize("length", [1, 2, 11])
@pytest.mark.parametrize("attrs", [{}, {"activation": "silu", "dilation": 2}, {"channels_last": 1}])
def test_causal_convolution(length, attrs):
    history = 3 * attrs.get("dilation", 1)
    feeds = {"x": rand(2, 530, length), "w": rand(530, 1, 4), "past": rand(2, 530, history)}
    if "channels_last" in attrs:
        feeds |= {"x": rand(2, length, 10, 53), "past": rand(2, history, 10, 53)}
    feeds |= {"b": rand(530)} if attrs else {}
    if length == 2:
        del feeds["past"]
    body = contrib("CausalConvWithState", "x w b past", feeds, **attrs)
    check(body, feeds, outputs=("y", "present"))


def test_the_transposes_around_a_causal_convolution_cancel():
    body = """t = Transpose<perm = [0, 2, 1]>(x)
        c, present = com.microsoft.CausalConvWithState<activation = "silu">(t, w)
        y = Transpose<perm = [0, 2, 1]>(c)"""
    session = check(body, {"x": rand(1, 5, 8)}, consts={"w": rand(8, 1, 3)})
    assert "Transpose" not in steps(session)


@pytest.mark.parametrize(("dtype", "tol"), [(np.float32, 1e-4), (np.float16, 1e-2)])
def test_gates(dtype, tol):
    feeds = {"a": rand(2, 3, 24).astype(dtype), "b": rand(2, 3, 24, seed=1).astype(dtype)}
    consts = {"bias": rand(24), "speed": rand(24, seed=1), "scale": rand(8).astype(dtype)}
    body = """decay, beta = com.microsoft.LinearAttentionGate(a, bias, speed, b)
        y = com.microsoft.GatedRMSNorm(a, scale, b)
        z = com.microsoft.GatedRMSNorm<activation = "sigmoid", epsilon = 0.5>(a, scale, b)"""
    check(body, feeds, consts=consts, outputs=("decay", "beta", "y", "z"), tol=tol)


@pytest.mark.parametrize("shape", [(2, 5, 48), (2, 3, 5, 16)])
@pytest.mark.parametrize(
    "attrs",
    [
        {"mrope_section": [2, 3, 3], "scale": 1.5},
        {
            "mrope_section": [3, 2, 1],
            "mrope_layout": 1,
            "rotary_embedding_dim": 12,
            "interleaved": 1,
        },
    ],
)
def test_multimodal_rotary_embedding(shape, attrs):
    pairs, positions = (
        sum(attrs["mrope_section"]),
        np.random.default_rng(0).integers(0, 9, (3, 2, 5)),
    )
    feeds = {
        "x": rand(*shape),
        "p": i64(positions),
        "c": rand(9, pairs),
        "s": rand(9, pairs, seed=1),
    }
    check(contrib("MRotaryEmbedding", "x p c s", feeds, ["y"], num_heads=3, **attrs), feeds)


def test_no_tokens_leave_the_state_as_it_was():
    feeds = linear_feeds("gated_delta", (2, 2, 2), 0)
    body = contrib("LinearAttention", "q k v past decay beta", feeds, q_num_heads=2, kv_num_heads=2)
    y, state = load(build(body, feeds, ["y", "present"], dynamic=True)).run(None, feeds)
    assert y.shape == (2, 0, 140)
    assert_same(state, feeds["past"])
