"""MoE and QMoE against onnxruntime, with constant and with fed weights."""

import numpy as np
import pytest
from onnx import helper
from support import assert_same, build, check, f32, load, onnxruntime_answer, rand

from ortpy import errors

EXPERTS, HIDDEN, INNER = 5, 64, 96
FLOAT_INPUTS = "x router w1 b1 w2 b2 w3"
QUANTISED_INPUTS = "x router w1 s1 b1 w2 s2 b2 _ _ _ z1 z2 _ mixing"
SWIGLU = {"activation_type": "swiglu", "swiglu_fusion": 1}


def mixture(op, order, given, **attrs):
    inputs = [name if name in given else "" for name in order.split()]
    while not inputs[-1]:
        inputs.pop()
    return [helper.make_node(op, inputs, ["y"], domain="com.microsoft", **attrs)]


def token_feeds(*shape):
    return {"x": rand(*shape, HIDDEN), "router": rand(int(np.prod(shape)), EXPERTS)}


def float_weights(fused):
    weights = {
        "w1": rand(EXPERTS, fused * INNER, HIDDEN) / 8,
        "w2": rand(EXPERTS, HIDDEN, INNER) / 8,
    }
    return weights | {"b1": rand(EXPERTS, fused * INNER), "b2": rand(EXPERTS, HIDDEN)}


def quantised_weights(bits, block, has_zeros):
    rng, weights = np.random.default_rng(bits), float_weights(2)
    for n, (columns, depth) in enumerate([(2 * INNER, HIDDEN), (HIDDEN, INNER)], 1):
        shape = (EXPERTS, columns, depth // block) if block else (EXPERTS, columns)
        weights[f"w{n}"] = rng.integers(0, 256, (EXPERTS, columns, depth * bits // 8), np.uint8)
        weights[f"s{n}"] = f32(rng.uniform(0.2, 0.5, shape) / 2**bits)
        if has_zeros:
            weights[f"z{n}"] = rng.integers(
                0, 256, (*shape[:-1], -(-shape[-1] * bits // 8)), np.uint8
            )
    return weights


def check_both_ways(body, feeds, weights, want=onnxruntime_answer, tol=1e-4):
    if callable(want):
        (want,) = want(build(body, feeds, consts=weights), feeds)
    session = check(body, feeds, want, weights, tol=tol)
    assert "NumpyKernel" not in {type(kernel).__name__ for kernel in session._program.kernels}
    check(body, feeds | weights, want, tol=tol)


@pytest.mark.parametrize("shape", [(1,), (2, 17)])
@pytest.mark.parametrize(
    "attrs",
    [
        {},
        {"activation_type": "gelu", "k": 2, "normalize_routing_weights": 1},
        {"activation_type": "silu", "k": 5},
        {"activation_type": "identity", "k": 2},
        SWIGLU | {"k": 2, "activation_alpha": 1.7, "activation_beta": 1.0, "swiglu_limit": 1.0},
    ],
)
def test_float_experts(shape, attrs):
    feeds, weights = token_feeds(*shape), float_weights(1 + attrs.get("swiglu_fusion", 0))
    feeds["router"][0] = 1  # a tie
    check_both_ways(mixture("MoE", FLOAT_INPUTS, feeds | weights, **attrs), feeds, weights)


@pytest.mark.parametrize("form", ["halves", "third"])
def test_other_layouts_of_swiglu(form):
    feeds, weights = token_feeds(7), float_weights(2)
    del weights["b1"]
    body = mixture("MoE", FLOAT_INPUTS, feeds | weights, k=2, **SWIGLU)
    (want,) = onnxruntime_answer(build(body, feeds, consts=weights), feeds)
    gate, linear = weights["w1"][:, ::2], weights["w1"][:, 1::2]
    weights |= {"w1": np.hstack([gate, linear])} if form == "halves" else {"w1": gate, "w3": linear}
    attrs = SWIGLU | {"swiglu_fusion": 2 * (form == "halves"), "k": 2}
    check_both_ways(mixture("MoE", FLOAT_INPUTS, feeds | weights, **attrs), feeds, weights, want)


@pytest.mark.parametrize(("bits", "block"), [(4, 32), (4, 0), (8, 16), (8, 0), (2, 32)])
@pytest.mark.parametrize("has_zeros", [False, True])
def test_quantised_experts(bits, block, has_zeros):
    feeds, weights = token_feeds(3, 11), quantised_weights(bits, block, has_zeros)
    attrs = SWIGLU | {"k": 2, "expert_weight_bits": bits} | ({"block_size": block} if block else {})
    body = mixture("QMoE", QUANTISED_INPUTS, feeds | weights, **attrs)
    # For blocks of 8 or 2 bits, onnxruntime rounds the activations to int8.
    check_both_ways(body, feeds, weights, tol=5e-2 if block and bits != 4 else 1e-4)


@pytest.mark.parametrize("attrs", [{}, {"normalize_routing_weights": 1}, {"accuracy_level": 4}])
def test_routing_weights_of_their_own(attrs):
    feeds, weights = token_feeds(9), quantised_weights(4, 32, False)
    feeds["mixing"] = np.abs(rand(9, EXPERTS, seed=1)) / 3
    body = mixture("QMoE", QUANTISED_INPUTS, feeds | weights, k=3, block_size=32, **SWIGLU, **attrs)
    check_both_ways(body, feeds, weights, tol=5e-2 if "accuracy_level" in attrs else 1e-4)


@pytest.mark.parametrize("op", ["MoE", "QMoE"])
def test_float16_experts(op):
    feeds = token_feeds(6)
    weights = float_weights(2) if op == "MoE" else quantised_weights(4, 0, False)
    halves = [
        {n: np.float16(x) if x.dtype == np.float32 else x for n, x in d.items()}
        for d in (feeds, weights)
    ]
    body = mixture(
        op, FLOAT_INPUTS if op == "MoE" else QUANTISED_INPUTS, feeds | weights, k=2, **SWIGLU
    )
    (want,) = onnxruntime_answer(build(body, feeds, consts=weights), feeds)
    check_both_ways(body, *halves, np.float16(want), tol=1e-2)


@pytest.mark.parametrize("router", [(4, EXPERTS + 1), (3, EXPERTS), (4, 1)])
def test_a_router_that_does_not_fit(router):
    feeds, weights = token_feeds(4), float_weights(1)
    body = mixture("MoE", FLOAT_INPUTS, feeds | weights, k=2)
    session = load(build(body, feeds, consts=weights, dynamic=True))
    with pytest.raises(errors.InvalidArgument):
        session.run(None, feeds | {"router": rand(*router)})
    assert_same(session.run(None, token_feeds(0))[0], rand(0, HIDDEN))


def test_gated_add():
    feeds = {"x": rand(2, 3, 19), "z": rand(2, 3, 19, seed=1), "gate": rand(2, 3, 1)}
    check("y = com.microsoft.GatedAdd(x, z, gate)", feeds)
