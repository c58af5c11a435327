import numpy as np
import pytest
from onnx import helper
from support import (
    assert_same,
    build,
    check,
    f32,
    i64,
    load,
    onnxruntime_answer,
    rand,
    reference_answer,
    steps,
)

from ortpy import OrtValue, errors


def node(op, inputs, outputs=("y",), **attrs):
    domain, _, name = op.rpartition(".")
    return [helper.make_node(name, inputs, outputs, domain=domain, **attrs)]


def given(feeds, names):
    return [name if name in feeds else "" for name in names.split()]


def i32(values):
    return np.asarray(values, np.int32)


STANDARD_INPUTS = "q k v mask past_k past_v lengths"


def random_mask(rng, shape):
    shape = [size if rng.random() < 0.7 else 1 for size in shape[:-1]] + [shape[-1]]
    shape = shape[rng.integers(0, 3) :]
    keep = rng.random(shape) < 0.7
    if rng.random() < 0.5:  # whole blocks of keys that are all seen or all hidden
        keep = np.broadcast_to(np.arange(shape[-1]) < rng.integers(0, shape[-1] + 1), shape).copy()
    if rng.random() < 0.5:
        return keep
    return f32(np.where(keep, rng.choice([0, 1]) * rng.random(shape), -np.inf))


@pytest.mark.parametrize("seed", range(120))
def test_standard_attention_over_random_shapes(seed):
    rng = np.random.default_rng(seed)
    batch, kv_heads, group = (int(n) for n in rng.integers(1, 4, 3))
    queries = rng.choice([1, 1, 2, 3, 7, 17, 33, 50, 70])
    keys = rng.choice([1, 2, 5, 16, 27, 64, 65, 150])
    depth, value_depth = rng.choice([1, 7, 8, 15, 32, 64, 80], 2)
    feeds = {
        "q": rand(batch, kv_heads * group, queries, depth, seed=1),
        "k": rand(batch, kv_heads, keys, depth, seed=2),
        "v": rand(batch, kv_heads, keys, value_depth, seed=3),
    }
    attrs, outputs, total = {}, ["y"], keys
    if rng.random() < 0.5:
        feeds = {
            n: x.transpose(0, 2, 1, 3).reshape(batch, x.shape[2], -1) for n, x in feeds.items()
        }
        attrs.update(q_num_heads=kv_heads * group, kv_num_heads=kv_heads)
    if rng.random() < 0.4:
        total += (past := rng.choice([0, 3, 100]))
        feeds["past_k"] = rand(batch, kv_heads, past, depth, seed=4)
        feeds["past_v"] = rand(batch, kv_heads, past, value_depth, seed=5)
        outputs += ["present_k", "present_v"]
    elif rng.random() < 0.4:
        feeds["lengths"] = i64(rng.integers(0, keys + 1, batch))
    if rng.random() < 0.6:
        covered = max(1, total - rng.choice([0, 0, 2]))
        feeds["mask"] = random_mask(rng, [batch, kv_heads * group, queries, covered])
    for name, value in {"softcap": 2.0, "scale": 0.3, "left_window_size": 9}.items():
        if rng.random() < 0.3:
            attrs[name] = value
    if rng.random() < 0.5 and ("mask" not in feeds or feeds["mask"].shape[-2] == queries):
        attrs.update({"is_causal": 1} if rng.random() < 0.7 else {"right_window_size": 4})
    body = node("Attention", given(feeds, STANDARD_INPUTS), outputs, **attrs)
    session = check(body, feeds, reference_answer, opset=25, outputs=outputs, tol=2e-5)
    assert "ortpy.Attention" in steps(session)


def test_long_rows_are_gathered_from_a_wide_projection():
    feeds = {name: rand(2, 400, 48, seed=seed) for seed, name in enumerate("qkv")}
    body = node("Attention", list(feeds), q_num_heads=3, kv_num_heads=3, is_causal=1)
    session = check(body, feeds, reference_answer, opset=24, tol=2e-5)
    assert steps(session) == ["ortpy.Attention"]


@pytest.mark.parametrize("mode", range(4))
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_scores_as_an_output(mode, dtype):
    feeds = {
        name: rand(2, n, 5, 8, seed=n).astype(dtype)
        for name, n in zip("qkv", (4, 2, 2), strict=True)
    }
    feeds["mask"] = rand(5, 4) > 0
    body = node(
        *("Attention", list(feeds), ["y", "", "", "scores"]),
        qk_matmul_output_mode=mode,
        is_causal=1,
    )
    check(body, feeds, reference_answer, opset=24, outputs=["y", "scores"])


@pytest.mark.parametrize(
    ("first", "second"), [("float32", "float64"), ("float32", "float16"), ("float16", "float32")]
)
def test_values_of_another_type(first, second):
    types = {"q": first, "k": first, "v": second}
    feeds = {name: rand(2, 2, 5, 8, seed=ord(name)).astype(types[name]) for name in types}
    feeds["mask"] = rand(5, 5).astype(first)
    wide = {name: f32(x) for name, x in feeds.items()}
    body = node("Attention", list(feeds))
    (want,) = reference_answer(build(body, wide, opset=24), wide)
    check(body, feeds, want.astype(first), opset=24, tol=2e-3)


@pytest.mark.parametrize("queries", [1, 20])
def test_keys_beyond_the_length_are_never_read(queries):
    feeds = {"q": rand(1, 2, queries, 8), "k": rand(1, 2, 40, 8), "v": rand(1, 2, 40, 8, seed=1)}
    feeds["lengths"] = i64([25])
    body = node("Attention", given(feeds, STANDARD_INPUTS))
    (want,) = reference_answer(build(body, feeds, opset=24), feeds)
    feeds["k"][:, :, 25:] = feeds["v"][:, :, 25:] = np.nan
    check(body, feeds, want, opset=24)


@pytest.mark.parametrize(
    ("q", "k", "v", "mask"),
    [
        ((1, 2, 3, 8), (1, 2, 4, 7), (1, 2, 4, 8), (3, 4)),
        ((1, 2, 3, 8), (1, 2, 4, 8), (1, 2, 5, 8), (3, 4)),
        ((1, 3, 3, 8), (1, 2, 4, 8), (1, 2, 4, 8), (3, 4)),
        ((2, 2, 3, 8), (3, 2, 4, 8), (3, 2, 4, 8), (3, 4)),
        ((1, 2, 3, 8), (1, 0, 4, 8), (1, 0, 4, 8), (3, 4)),
        ((1, 2, 3, 8), (1, 2, 4, 8), (1, 2, 4, 8), (3, 5)),
        ((1, 2, 3, 8), (1, 2, 4, 8), (1, 2, 4, 8), (2, 4)),
        ((1, 2, 1, 8), (1, 2, 4, 8), (1, 2, 4, 8), (2, 4)),
    ],
)
def test_shapes_that_do_not_fit(q, k, v, mask):
    feeds = {"q": rand(*q), "k": rand(*k), "v": rand(*v), "mask": rand(*mask)}
    session = load(build(node("Attention", list(feeds)), feeds, opset=24, dynamic=True))
    with pytest.raises(errors.InvalidArgument, match="do not fit together"):
        session.run(None, feeds)


@pytest.mark.parametrize("seed", range(24))
def test_standard_rotary_embedding(seed):
    rng = np.random.default_rng(seed)
    size = int(rng.choice([2, 12, 32, 70]))
    width = int(rng.choice([0, 2, size]))
    attrs = {"interleaved": seed % 2, "rotary_embedding_dim": width}
    feeds = {"x": rand(2, 3, 5, size)}
    if seed % 3 == 0:
        feeds, attrs["num_heads"] = {"x": rand(2, 5, 3 * size)}, 3
    leading = (2, 5) if seed % 4 < 2 else (11,)
    feeds |= {name: rand(*leading, (width or size) // 2, seed=i) for i, name in enumerate("cs")}
    if len(leading) == 1:
        feeds["positions"] = i64(rng.integers(0, 11, (2, 5)))
    check(node("RotaryEmbedding", list(feeds), **attrs), feeds, reference_answer, opset=23)


def test_rotary_tables_of_the_wrong_width():
    feeds = {"x": rand(1, 2, 3, 8), "cos": rand(1, 3, 5), "sin": rand(1, 3, 5)}
    session = load(build(node("RotaryEmbedding", list(feeds)), feeds, opset=23, dynamic=True))
    with pytest.raises(errors.InvalidArgument, match="do not fit"):
        session.run(None, feeds)


@pytest.mark.parametrize("shape", [(2, 5, 48), (2, 3, 5, 16)])
@pytest.mark.parametrize("positions", [[3], [[0, 1, 2, 3, 4], [9, 4, 4, 0, 1]]])
@pytest.mark.parametrize(
    "attrs", [{}, {"interleaved": 1, "num_heads": 3, "rotary_embedding_dim": 8}]
)
def test_contrib_rotary_embedding(shape, positions, attrs):
    pairs = attrs.get("rotary_embedding_dim", 16) // 2
    feeds = {
        "x": rand(*shape),
        "p": i64(positions),
        "c": rand(10, pairs),
        "s": rand(10, pairs, seed=1),
    }
    check(node("com.microsoft.RotaryEmbedding", list(feeds), **attrs), feeds)


PADDINGS = {
    "none": lambda total: None,
    "ends": lambda total: i32([total, 3]),
    "ends and starts": lambda total: i32([total, 4, 0, 0]),
    "matrix": lambda total: i32(np.arange(total) < [[total], [2]]),
    "per query": lambda total: i32((rand(2, 6, total) > 0) | (np.arange(total) == 0)),
}


@pytest.mark.parametrize("padding", PADDINGS)
@pytest.mark.parametrize("past", [0, 5])
@pytest.mark.parametrize("unidirectional", [0, 1])
def test_contrib_attention(padding, past, unidirectional):
    feeds, outputs = {"x": rand(2, 6, 10)}, ["y"]
    if (mask := PADDINGS[padding](6 + past)) is not None:
        feeds["mask"] = mask
    if past:
        feeds["past"], outputs = rand(2, 2, 3, past, 4), ["y", "present"]
    else:
        feeds["extra"] = rand(1, 3, 6, 6)
    consts = {"w": rand(10, 36) / 3, "b": rand(36)}
    inputs = given(feeds | consts, "x w b mask past extra")
    body = node(
        "com.microsoft.Attention", inputs, outputs, num_heads=3, unidirectional=unidirectional
    )
    check(body, feeds, consts=consts, outputs=outputs)


@pytest.mark.parametrize("width", [0, 4])
@pytest.mark.parametrize("past", [0, 5])
def test_contrib_attention_rotates_as_gpt_neox_does(width, past):
    feeds, w = {"x": rand(2, 3, 10), "past": rand(2, 2, 2, past, 8)}, rand(10, 48) / 3
    q, k, v = (feeds["x"] @ w).reshape(2, 3, 3, 2, 8).transpose(2, 0, 3, 1, 4)
    half = (width or 8) // 2
    turns = np.exp(1j * np.outer(past + np.arange(3), 1e4 ** (-np.arange(half) / half)))
    for x in (q, k):
        turned = (x[..., :half] + 1j * x[..., half : 2 * half]) * turns
        x[..., : 2 * half] = np.concatenate([turned.real, turned.imag], -1)
    present = np.concatenate([feeds["past"], [k, v]], 3)
    weights = np.exp(q @ present[0].swapaxes(2, 3) / 8**0.5)
    y = (weights / weights.sum(-1, keepdims=True) @ present[1]).swapaxes(1, 2).reshape(2, 3, 16)
    want = {"y": f32(y), "present": present}
    attrs = {"num_heads": 2, "do_rotary": 1, "rotary_embedding_dim": width}
    body = node("com.microsoft.Attention", ["x", "w", "", "", "past"], list(want), **attrs)
    check(body, feeds, want, {"w": w})


def test_contrib_attention_with_left_padding_and_narrow_values():
    feeds = {"x": rand(2, 6, 10), "w": rand(10, 30) / 3, "b": rand(30), "m": i32([6, 5, 2, 1])}
    attrs = {"num_heads": 3, "qkv_hidden_sizes": [12, 12, 6], "scale": 0.2}
    check(node("com.microsoft.Attention", list(feeds), **attrs), feeds)


@pytest.mark.parametrize("padding", ["none", "ends", "matrix", "per query"])
@pytest.mark.parametrize("form", ["self", "past", "cached", "scores"])
def test_multi_head_attention(padding, form):
    feeds = {name: rand(2, 6, 12, seed=seed) for seed, name in enumerate("qkv")}
    feeds["bias"], outputs, total = rand(36), ["y"], 6
    if form == "cached":
        feeds["k"], feeds["v"], total = rand(2, 3, 9, 4), rand(2, 3, 9, 4, seed=1), 9
        feeds["bias"][12:] = 0
    elif form != "self":
        feeds["past_k"], feeds["past_v"], total = rand(2, 3, 5, 4), rand(2, 3, 5, 4, seed=1), 11
        outputs += ["present_k", "present_v", "scores"][: 3 if form == "scores" else 2]
    if (mask := PADDINGS[padding](total)) is not None:
        feeds["mask"] = mask
    feeds["extra"] = rand(2, 1, 6, total)
    inputs = given(feeds, "q k v bias mask extra past_k past_v")
    attrs = {"num_heads": 3, "unidirectional": int(form == "past")}
    model = build(
        node("com.microsoft.MultiHeadAttention", inputs, outputs, **attrs), feeds, outputs
    )
    for output in model.graph.output:  # onnxruntime cannot infer the type of the scores
        output.type.tensor_type.elem_type = 1
    for got, want in zip(
        load(model).run(None, feeds), onnxruntime_answer(model, feeds), strict=True
    ):
        assert_same(got, want)


GROUPED_INPUTS = (
    "q k v past_k past_v last total cos sin positions extra sink _ _ q_norm k_norm real"
)
GROUPED_OUTPUTS = ["y", "present_k", "present_v"]


def grouped(feeds, outputs=GROUPED_OUTPUTS, **attrs):
    inputs = given(feeds, GROUPED_INPUTS)
    while not inputs[-1]:
        inputs.pop()
    return node(
        "com.microsoft.GroupQueryAttention", inputs, outputs, num_heads=6, kv_num_heads=2, **attrs
    )


def grouped_feeds(added, lengths, capacity, packed=False):
    batch = len(lengths)
    widths = {"q": 10 * 16} if packed else {"q": 6 * 16, "k": 2 * 16, "v": 2 * 16}
    feeds = {n: rand(batch, added, width, seed=i) for i, (n, width) in enumerate(widths.items())}
    feeds |= {n: rand(batch, 2, capacity, 16, seed=i) for i, n in enumerate(["past_k", "past_v"])}
    return feeds | {"last": i32(lengths) - 1, "total": i32(max(lengths))}


@pytest.mark.parametrize(
    ("added", "lengths", "capacity"),
    [(20, [20, 20], 0), (1, [90, 31], 89), (1, [8, 5], 32), (7, [19], 12), (5, [5], 16)],
)
@pytest.mark.parametrize(
    "feature",
    ["plain", "packed", "rotary", "positions", "window", "softcap", "bias", "sink", "smooth"],
)
def test_group_query_attention(added, lengths, capacity, feature):
    feeds = grouped_feeds(added, lengths, capacity, packed=feature in ("packed", "rotary"))
    attrs = {
        "rotary": {"do_rotary": 1},
        "positions": {"do_rotary": 1, "rotary_interleaved": 1},
        "window": {"local_window_size": 4},
        "softcap": {"softcap": 1.5, "scale": 0.5},
        "smooth": {"smooth_softmax": 1},
    }.get(feature, {})
    if "do_rotary" in attrs:
        feeds |= {"cos": rand(100, 8), "sin": rand(100, 8, seed=1)}
    if feature == "positions":
        feeds["positions"] = i64(np.tile(np.arange(added) + 3, (len(lengths), 1)))
    if feature == "bias":
        feeds["extra"] = rand(1, 6, added, max(lengths))
    if feature == "sink":
        feeds["sink"] = rand(6)
    check(grouped(feeds, **attrs), feeds, outputs=GROUPED_OUTPUTS)


def test_group_query_attention_normalises_heads_before_rotating_them():
    feeds = grouped_feeds(4, [9], 5) | {"cos": rand(20, 8), "sin": rand(20, 8, seed=1)}
    weights, normalised = {"q_norm": rand(16), "k_norm": rand(16, seed=1)}, dict(feeds)
    for name, epsilon in (("q", 0.5), ("k", 2.0)):
        heads = feeds[name].reshape(-1, 16)
        heads = heads / np.sqrt((heads**2).mean(-1, keepdims=True) + epsilon)
        normalised[name] = (heads * weights[f"{name}_norm"]).reshape(feeds[name].shape)
    plain = build(grouped(feeds, do_rotary=1), feeds, GROUPED_OUTPUTS)
    want = dict(zip(GROUPED_OUTPUTS, onnxruntime_answer(plain, normalised), strict=True))
    body = grouped(feeds | weights, do_rotary=1, qk_norm_epsilon=0.5, k_norm_epsilon=2.0)
    check(body, feeds, want, weights)


@pytest.mark.parametrize("mode", [1, 2])
def test_group_query_attention_scores(mode):
    feeds, outputs = grouped_feeds(4, [9], 5), [*GROUPED_OUTPUTS, "scores"]
    check(grouped(feeds, outputs, qk_output=mode), feeds, outputs=outputs)


def test_group_query_attention_over_a_cache_that_another_layer_filled():
    feeds = grouped_feeds(1, [9], 9) | {"k": rand(1, 0, 32), "v": rand(1, 0, 32)}
    check(grouped(feeds), feeds, outputs=GROUPED_OUTPUTS)


def test_a_padded_chunk_equals_the_chunk_without_its_padding():
    padded = grouped_feeds(6, [9], 16) | {"real": i32([4])}
    plain = {name: x[:, :4].copy() if name in "qkv" else x for name, x in padded.items()}
    del plain["real"]
    (got,) = load(build(grouped(padded), padded)).run(None, padded)
    assert_same(got[:, :4], onnxruntime_answer(build(grouped(plain), plain), plain)[0])


def test_a_padded_prompt_is_right_in_its_real_rows():
    feeds = grouped_feeds(9, [9, 4], 0)
    model = build(grouped(feeds), feeds, GROUPED_OUTPUTS)
    got, want = load(model).run(None, feeds)[0], onnxruntime_answer(model, feeds)[0]
    assert_same(got[0], want[0])
    assert_same(got[1, :4], want[1, :4])


@pytest.mark.parametrize("last", [8, 2**31 - 1])
def test_a_length_beyond_the_cache(last):
    feeds = grouped_feeds(1, [8], 7) | {"last": i32([last])}
    with pytest.raises(errors.InvalidArgument, match="the cache holds 7"):
        load(build(grouped(feeds), feeds, GROUPED_OUTPUTS)).run(None, feeds)


def test_a_bound_cache_is_appended_to_in_place():
    feeds = grouped_feeds(1, [8, 5], 32)
    model = build(grouped(feeds), feeds, GROUPED_OUTPUTS)
    session, (want, *presents) = load(model), onnxruntime_answer(model, feeds)
    binding, caches = session.io_binding(), {name: feeds[f"past_{name}"].copy() for name in "kv"}
    for name, array in feeds.items():
        binding.bind_cpu_input(name, array)
    binding.bind_output("y")
    for name, cache in caches.items():
        value = OrtValue.ortvalue_from_numpy(cache)
        binding.bind_ortvalue_input(f"past_{name}", value)
        binding.bind_ortvalue_output(f"present_{name}", value)
    session.run_with_iobinding(binding)
    assert_same(binding.copy_outputs_to_cpu()[0], want)
    for (name, cache), present in zip(caches.items(), presents, strict=True):
        assert_same(cache[0, :, :8], present[0, :, :8])
        # A copy would have had zeros after the last entry.
        assert_same(cache[0, :, 8:], feeds[f"past_{name}"][0, :, 8:])


def test_values_may_be_double_beside_float_queries():
    feeds = {"q": rand(1, 2, 3, 4), "k": rand(1, 2, 5, 4), "v": rand(1, 2, 5, 6)}
    body = node("Attention", list(feeds))
    (want,) = onnxruntime_answer(build(body, feeds, opset=23), feeds)
    check(body, feeds | {"v": feeds["v"].astype(np.float64)}, want, opset=23)
