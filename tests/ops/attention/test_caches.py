"""Caches that are narrow, windowed, long, or updated in place."""

import numpy as np
import pytest
from onnx import helper
from support import assert_same, build, check, f32, load, onnxruntime_answer, rand, steps

from ortpy import OrtValue, errors

INPUTS = ["q", "k", "v", "past_k", "past_v", "last", "total", "cos", "sin", "", "bias", "sink"]
INPUTS += ["k_scale", "v_scale", "", "", "real"]
OUTPUTS = ["y", "present_k", "present_v"]


def i32(values):
    return np.asarray(values, np.int32)


def grouped(feeds, outputs=OUTPUTS, **attrs):
    inputs = [name if name in feeds else "" for name in INPUTS]
    while not inputs[-1]:
        inputs.pop()
    attrs |= {"num_heads": 6, "kv_num_heads": 2}
    return [
        helper.make_node("GroupQueryAttention", inputs, outputs, domain="com.microsoft", **attrs)
    ]


def step_feeds(added, lengths, capacity, dtype=np.float32):
    batch, seed = len(lengths), max(lengths)
    feeds = {
        n: rand(batch, added, 16 * h, seed=seed + i)
        for i, (n, h) in enumerate(zip("qkv", (6, 2, 2), strict=True))
    }
    feeds |= {f"past_{n}": rand(batch, 2, capacity, 16, seed=i) for i, n in enumerate("kv")}
    feeds = {name: x.astype(dtype) for name, x in feeds.items()}
    return feeds | {"last": i32(lengths) - 1, "total": i32(max(lengths))}


def run_bound(session, feeds):
    """Runs with the caches of `feeds` bound both ways, and returns y."""
    binding = session.io_binding()
    for name, array in feeds.items():
        binding.bind_cpu_input(name, array)
    binding.bind_output("y")
    for name in "kv":
        binding.bind_ortvalue_output(
            f"present_{name}", OrtValue.ortvalue_from_numpy(feeds[f"past_{name}"])
        )
    session.run_with_iobinding(binding)
    return binding.copy_outputs_to_cpu()[0]


def float32_caches_made(session, feeds):
    """The steps that write a float32 tensor as large as a cache."""
    found = []

    def observe(label, kernel, start, end, inputs, outputs):
        if any(x.dtype == np.float32 and x.size >= feeds["past_k"].size for x in outputs):
            found.append(label.op)

    session._observe(list(feeds.values()), None, observe)
    return found


@pytest.mark.parametrize(("added", "lengths"), [(1, [1400, 3]), (3, [1100]), (1, [513])])
@pytest.mark.parametrize("attrs", [{}, {"local_window_size": 300}, {"smooth_softmax": 1}])
def test_threads_share_out_a_long_cache(added, lengths, attrs):
    feeds = step_feeds(added, lengths, max(lengths) - added)
    check(grouped(feeds, **attrs), feeds, outputs=OUTPUTS)
    model = build(grouped(feeds, **attrs), feeds, OUTPUTS)
    alone, shared = (load(model, threads).run(["y"], feeds)[0] for threads in (1, 3))
    np.testing.assert_array_equal(alone, shared)


def test_a_long_row_whose_keys_are_all_hidden_or_not_numbers():
    feeds = {"q": rand(1, 1, 3, 4), "k": rand(1, 1, 1200, 4), "v": rand(1, 1, 1200, 4)}
    feeds["mask"] = np.arange(1200) >= np.array([[1200], [700], [0]])
    feeds["q"][0, 0, 2, 0] = np.nan
    weights = np.exp(feeds["k"][0, 0, 700:] @ feeds["q"][0, 0, 1] / 2)
    middle = weights / weights.sum() @ feeds["v"][0, 0, 700:]
    want = f32([[[np.zeros(4), middle, np.full(4, np.nan)]]])
    check("y = Attention(q, k, v, mask)", feeds, want, opset=23)


@pytest.mark.parametrize("added", [1, 9])
@pytest.mark.parametrize("rotary", [0, 1])
def test_a_float16_cache_is_read_in_place(added, rotary):
    feeds = step_feeds(added, [150], 150 - added, np.float16)
    if rotary:
        feeds |= {"cos": np.float16(rand(150, 8) / 2), "sin": np.float16(rand(150, 8, seed=1) / 2)}
    session = check(grouped(feeds, do_rotary=rotary), feeds, outputs=OUTPUTS, tol=1e-2)
    assert not float32_caches_made(session, feeds)


def test_a_concatenated_float16_cache_is_read_in_place():
    shapes = {"q": 1, "k": 1, "v": 1, "past_k": 90, "past_v": 90}
    feeds = {
        n: np.float16(rand(1, 2, size, 16, seed=i)) for i, (n, size) in enumerate(shapes.items())
    }
    body = (
        'doubled = Add(k, k) y, present_k, present_v = Attention(q, doubled, v, "", past_k, past_v)'
    )
    session = check(body, feeds, outputs=OUTPUTS, opset=23, tol=1e-2)
    assert not float32_caches_made(session, feeds)


@pytest.mark.parametrize("bits", [8, 4])
@pytest.mark.parametrize("kind", ["PER_TENSOR", "PER_CHANNEL"])
@pytest.mark.parametrize("added", [1, 7])
def test_quantised_caches(bits, kind, added):
    feeds, rng = step_feeds(added, [80], 80 - added), np.random.default_rng(0)
    for name in "kv":
        stored = rng.integers(0, 256, (1, 2, 80 - added, 2 * bits), np.uint8)
        feeds[f"past_{name}"] = stored.view(np.int8) if bits == 8 else stored
        shape = (1,) if kind == "PER_TENSOR" else (1, 2, 1, 16)
        feeds[f"{name}_scale"] = f32(rng.uniform(2, 4, shape) / 2**bits)
    body = grouped(feeds, k_quant_type=kind, v_quant_type=kind, kv_cache_bit_width=bits)
    session = check(body, feeds, outputs=OUTPUTS)
    assert bits == 4 or not float32_caches_made(session, feeds)


@pytest.mark.parametrize("capacity", [4, 9])
@pytest.mark.parametrize("has_bias", [False, True])
def test_a_sliding_window_cache_evicts_as_onnxruntime_does(capacity, has_bias):
    length, session = 0, None
    caches = {name: x for name, x in step_feeds(1, [1], capacity).items() if "past" in name}
    theirs = {name: cache.copy() for name, cache in caches.items()}
    for added in [3, 1, 1, 1, 2, 1, 1, 1, 14, 1, 5, 1, 1]:
        length += added
        feeds = step_feeds(added, [length], capacity) | caches
        if has_bias:
            feeds["bias"] = rand(1, 6, added, length)
        body = grouped(feeds, sliding_window_cache=1, local_window_size=4)
        model = build(body, feeds, OUTPUTS, dynamic=True)
        want, theirs["past_k"], theirs["past_v"] = onnxruntime_answer(model, feeds | theirs)
        session = session or load(model)
        assert_same(session.run(["y"], feeds)[0], want)
        assert_same(run_bound(session, feeds), want)
        resident = length
        while resident > capacity:
            resident -= capacity - 3
        for name, cache in caches.items():
            assert_same(cache[:, :, :resident], theirs[name][:, :, :resident])


def test_each_sequence_has_its_own_window():
    feeds = step_feeds(1, [3, 7, 20], 6)
    model = build(grouped(feeds, sliding_window_cache=1, local_window_size=4), feeds, OUTPUTS)
    assert_same(load(model).run(None, feeds)[0], onnxruntime_answer(model, feeds)[0])


@pytest.mark.parametrize(("capacity", "last", "message"), [(3, 5, "window of 4"), (4, -9, "grow")])
def test_a_window_that_cannot_be_kept(capacity, last, message):
    feeds = step_feeds(1, [6], capacity) | {"last": i32([last])}
    model = build(grouped(feeds, sliding_window_cache=1, local_window_size=4), feeds, OUTPUTS)
    with pytest.raises(errors.InvalidArgument, match=message):
        load(model).run(None, feeds)


@pytest.mark.parametrize("mode", [1, 2])
def test_scores_cover_the_positions_so_far_and_not_the_whole_cache(mode):
    feeds, outputs = step_feeds(2, [5], 8), [*OUTPUTS, "scores"]
    model = build(grouped(feeds, outputs, qk_output=mode), feeds, outputs)
    assert_same(load(model).run(None, feeds)[3], onnxruntime_answer(model, feeds)[3])


def test_a_bound_cache_is_updated_in_place_inside_if():
    feeds = step_feeds(1, [8], 32) | {"flag": np.array(True)}
    untyped = [helper.make_empty_tensor_value_info(f"inner_{name}") for name in OUTPUTS]
    branch = helper.make_graph(grouped(feeds, [x.name for x in untyped]), "branch", [], untyped)
    body = [helper.make_node("If", ["flag"], OUTPUTS, then_branch=branch, else_branch=branch)]
    session, before = load(build(body, feeds, OUTPUTS)), feeds["past_k"].copy()
    want = onnxruntime_answer(build(grouped(feeds), feeds, OUTPUTS), feeds)
    assert steps(session) == ["If"]
    assert_same(run_bound(session, feeds), want[0])
    assert_same(feeds["past_k"][:, :, :8], want[1][:, :, :8])
    assert_same(feeds["past_k"][:, :, 8:], before[:, :, 8:])  # a copy would have zeros here


@pytest.mark.parametrize("queries", [1, 2, 4])
@pytest.mark.parametrize("shape", [(1, 2, 4, 3), (1, 4, 6)])
def test_the_last_unidirectional_query_sees_every_key(queries, shape):
    feeds = {"q": rand(1, queries, 6), "k": rand(*shape), "v": rand(*shape, seed=1)}
    check("y = com.microsoft.MultiHeadAttention<num_heads = 2, unidirectional = 1>(q, k, v)", feeds)


@pytest.mark.parametrize("op", ["MultiHeadAttention", "DecoderMaskedMultiHeadAttention"])
@pytest.mark.parametrize("form", ["buffer", "beams", "masked", "cross"])
def test_shared_buffers_and_beams(op, form):
    feeds = {name: rand(4, 1, 12, seed=seed) for seed, name in enumerate("qkv")} | {"b": rand(36)}
    outputs, is_masked = ["y", "present_k", "present_v"], op.startswith("Decoder")
    if form == "cross":
        feeds |= {"k": rand(4, 3, 9, 4), "v": rand(4, 3, 9, 4, seed=1)}
        feeds["b"][12:], outputs = 0, ["y"]
    else:
        feeds |= {"past_k": rand(4, 3, 9, 4), "past_v": rand(4, 3, 9, 4, seed=1), "seen": i32([5])}
        beams = i32(np.random.default_rng(0).integers(0, 2, (2, 2, 9)))
        if form != "buffer":
            feeds |= {"beams": beams} | ({"width": i32([2])} if is_masked else {})
        elif not is_masked:
            feeds["beams"] = np.zeros((4, 1, 9), np.int32)
    if form == "masked":
        feeds |= {"mask": i32(np.arange(6) != np.arange(4)[:, None]), "bias": rand(1, 3, 1, 6)}
    order = (
        "q k v mask bias past_k past_v seen width beams b"
        if is_masked
        else "q k v b mask bias past_k past_v seen beams"
    )
    attrs = {"past_present_share_buffer": int(form != "cross")} if is_masked else {}
    inputs = [name if name in feeds else "" for name in order.split()]
    body = [helper.make_node(op, inputs, outputs, domain="com.microsoft", num_heads=3, **attrs)]
    model = build(body, feeds, outputs, dynamic=True)
    (want, *their_caches), (got, *caches) = (
        onnxruntime_answer(model, feeds),
        load(model).run(None, feeds),
    )
    assert_same(got, want)
    for ours, theirs in zip(caches, their_caches, strict=True):
        assert ours.shape == (4, 3, 9, 4)
        assert_same(ours[:, :, :6], theirs[:, :, :6])
