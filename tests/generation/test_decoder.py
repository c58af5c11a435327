"""Decoder, held against one plain onnxruntime call over the whole sequence."""

import json
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import onnx
import onnxruntime
import pytest
from onnx import helper
from support import assert_same, build, f32, i64, rand
from support.decoders import VOCABULARY, all_logits, decoder_model, merged

import ortpy
from ortpy.generation.sampling import Sampler

TOKENS = np.random.default_rng(0).integers(0, VOCABULARY, 700).tolist()
FORMS = {
    "grouped": {"style": "grouped"},
    "concatenated": {"style": "concatenated"},
    "unfused": {"style": "unfused"},
    "windowed": {"style": "grouped", "window": 5},
    "recurrent": {"style": "grouped", "recurrent": True},
}


@pytest.fixture
def open_decoder(tmp_path):
    def open_(model, *options, **keywords):
        onnx.save(model, tmp_path / "model.onnx")
        return ortpy.Decoder(tmp_path, *options, **keywords)

    return open_


def follow(decoder, want, ends, tol=1e-3):
    sequence = decoder.start()
    for end in ends:
        assert_same(sequence.append(TOKENS[len(sequence) : end]), want[end - 1], tol)
    return sequence


def watch_steps(decoder, monkeypatch):
    """A list that gains (operator, inputs, outputs) for each step that the decoder runs."""
    seen, session = [], decoder._session

    def observe(label, kernel, start, end, inputs, outputs):
        seen.append((label.op, inputs, outputs))

    monkeypatch.setattr(session, "_execute", lambda x, _: session._observe(x, None, observe), False)
    return seen


@pytest.mark.parametrize("form", FORMS)
def test_prompts_single_tokens_and_growth(open_decoder, form):
    model = decoder_model(**FORMS[form])
    want = all_logits(model, TOKENS, onnxruntime)
    sequence = follow(open_decoder(model), want, [3, 4, 5, 130, 131, 132, 133, 650, 651, 660])
    assert sequence.tokens == TOKENS[:660]
    for length in (659, 650, 300, 131, 2, 0):
        sequence.truncate(length)
        assert_same(sequence.append([TOKENS[length]]), want[length], 1e-3)


@pytest.mark.parametrize("style", ["grouped", "concatenated"])
@pytest.mark.parametrize(
    ("made", "asked", "kept"),
    [
        ({}, None, np.float32),
        ({}, "float16", np.float16),
        ({"bits": 4}, None, np.float16),
        ({"bits": 4}, np.float32, np.float32),
        ({"dtype": np.float16}, None, np.float16),
    ],
)
def test_a_token_reads_the_cache_in_place(open_decoder, monkeypatch, style, made, asked, kept):
    want = all_logits(decoder_model(style, bits=made.get("bits")), TOKENS[:202], onnxruntime)
    decoder = open_decoder(decoder_model(style, **made), cache_dtype=asked)
    tol = 1e-3 if kept == np.float32 else 3e-2
    sequence = follow(decoder, want, [200], tol)
    caches, seen = dict(sequence._states.arrays), watch_steps(decoder, monkeypatch)
    assert_same(sequence.append(TOKENS[200:202]), want[201], tol)
    assert all(cache.dtype == kept for cache in caches.values())
    assert all(sequence._states.arrays[index] is cache for index, cache in caches.items())
    large = {op for op, _, outputs in seen if any(x.size >= 200 * 32 for x in outputs)}
    assert large == {"ortpy.AppendToCache"}
    assert all(x.shape[-2] == 1 for _, _, xs in seen for x in xs if x.shape[-1:] == (VOCABULARY,))


@pytest.mark.parametrize("style", ["concatenated", "unmasked"])
def test_a_merged_model(open_decoder, style):
    want = all_logits(decoder_model("concatenated"), TOKENS[:12], onnxruntime)
    decoder = open_decoder(merged(decoder_model(style)))
    follow(decoder, want, [5, 6, 12])
    assert (decoder._piece_length == 1) == (style == "unmasked")


@pytest.mark.parametrize("style", ["concatenated", "unmasked"])
def test_a_merged_model_whose_tokens_share_a_quantisation_scale(open_decoder, style):
    model = decoder_model(style)
    rounding = "u, s, z = DynamicQuantizeLinear(embedded) x0 = DequantizeLinear(u, s, z)"
    place = next(i for i, node in enumerate(model.graph.node) if node.output[0] == "x0")
    del model.graph.node[place]
    for node in reversed(build(rounding, {}, []).graph.node):
        model.graph.node.insert(place, node)
    decoder = open_decoder(merged(model))
    assert (decoder._piece_length == 1) == (style == "unmasked")
    follow(decoder, all_logits(decoder_model("concatenated"), TOKENS[:9], onnxruntime), [8, 9], 0.2)


def test_all_pieces_of_a_prompt_use_the_tables_for_its_whole_length(open_decoder):
    model = decoder_model("grouped")
    choice = """length = Shape<start = 1>(attention_mask) is_long = Greater(length, limit)
        chosen = If(is_long) <then_branch = long () => (float[n, m] a) { a = Neg(sines) },
                              else_branch = short () => (float[n, m] b) { b = Identity(sines) }>"""
    choosing = build(choice, {}, [], {"limit": i64([300])}).graph
    for node in model.graph.node:
        node.input[:] = ["chosen" if name == "sines" else name for name in node.input]
    for node in reversed(choosing.node):
        model.graph.node.insert(0, node)
    model.graph.initializer.extend(choosing.initializer)
    decoder = open_decoder(model)
    for length in (299, 400):
        follow(decoder, all_logits(model, TOKENS[: length + 1], onnxruntime), [length, length + 1])


def test_states_whose_names_say_nothing_are_paired_by_the_graph(open_decoder):
    model = decoder_model("concatenated", recurrent=True)
    want = all_logits(model, TOKENS[:9], onnxruntime)
    names = {output.name: f"cat_{n}" for n, output in enumerate(model.graph.output)}
    for node in model.graph.node:
        node.input[:] = [names.get(name, name) for name in node.input]
        node.output[:] = [names.get(name, name) for name in node.output]
    outputs = [helper.make_tensor_value_info(name, 1, None) for name in names.values()]
    del model.graph.output[:]
    model.graph.output.extend([outputs[0], *outputs[:0:-1]])
    follow(open_decoder(model), want, [5, 6, 9])


def test_a_model_without_a_past_reads_everything_again(open_decoder):
    consts = {"table": rand(VOCABULARY, VOCABULARY), "axis": i64(1)}
    body = "x = Gather(table, ids) logits = CumSum(x, axis)"
    model = build(body, {"ids": i64([[0]])}, ["logits"], consts, dynamic=True)
    follow(open_decoder(model), consts["table"][TOKENS].cumsum(0), [300, 301, 305])


@pytest.mark.parametrize("style", ["grouped", "concatenated"])
def test_past_the_context_the_sequence_still_works(open_decoder, style):
    model = decoder_model(style, context=12)
    want, decoder = all_logits(model, TOKENS[:12], onnxruntime), open_decoder(model)
    sequence = follow(decoder, want, [10])
    with pytest.raises(ortpy.InvalidArgument, match="context is 12 tokens"):
        sequence.append(TOKENS[10:13])
    assert_same(sequence.append(TOKENS[10:12]), want[11])
    with pytest.raises(ortpy.InvalidArgument, match="context is 12 tokens"):
        list(decoder.generate(TOKENS[:10]))


@pytest.mark.parametrize("form", FORMS)
def test_a_call_that_fails_midway_changes_nothing(open_decoder, form):
    model = decoder_model(**FORMS[form], context=400)
    want, decoder = all_logits(model, TOKENS[:30], onnxruntime), open_decoder(model)
    sequence, decoder.context_length = follow(decoder, want, [9, 10]), None
    with pytest.raises(ortpy.Fail):
        sequence.append(TOKENS[100:])
    assert_same(sequence.append(TOKENS[10:30]), want[29], 1e-3)


@pytest.mark.parametrize("tokens", [[], [-1], [VOCABULARY], [1.0], [[1, 2]], "text", 3])
def test_wrong_tokens(open_decoder, tokens):
    with pytest.raises(ortpy.InvalidArgument, match="token"):
        open_decoder(decoder_model("grouped")).start().append(tokens)


@pytest.mark.parametrize(
    ("name", "shape", "culprit"),
    [("pixel_values", [1, 3], "input 'pixel_values'"), ("mask", [1, 8], "input 'mask'")],
)
def test_an_input_that_is_not_understood_is_named(open_decoder, name, shape, culprit):
    model = decoder_model("grouped")
    model.graph.input.append(helper.make_tensor_value_info(name, 1, shape))
    with pytest.raises(ortpy.InvalidArgument, match=culprit):
        open_decoder(model)


def test_an_output_that_is_not_understood_is_named(open_decoder):
    body, feeds = "last_hidden_state = Gather(table, input_ids)", {"input_ids": i64([[0]])}
    model = build(body, feeds, ["last_hidden_state"], {"table": rand(4, 4)}, dynamic=True)
    with pytest.raises(ortpy.InvalidArgument, match="output 'last_hidden_state'"):
        open_decoder(model)


def test_greedy_tokens_are_those_of_a_plain_loop(open_decoder):
    model, tokens = decoder_model("concatenated"), TOKENS[:6]
    for _ in range(10):
        tokens.append(int(all_logits(model, tokens, onnxruntime)[-1].argmax()))
    decoder = open_decoder(model)
    sequence = decoder.start()
    assert list(sequence.generate(tokens[:6], max_tokens=10)) == tokens[6:]
    assert sequence.tokens == tokens
    assert_same(sequence.append([1]), all_logits(model, [*tokens, 1], onnxruntime)[-1])
    stop = tokens.index(tokens[-1], 6)
    assert list(decoder.generate(tokens[:6], stop_tokens=tokens[-1:])) == tokens[6:stop]


def test_sequences_in_threads_repeat_their_seeds(open_decoder):
    decoder = open_decoder(decoder_model("grouped"))

    def sample(seed):
        return list(decoder.generate(TOKENS[:5], max_tokens=40, temperature=2, seed=seed))

    with ThreadPoolExecutor(4) as pool:
        samples = list(pool.map(sample, range(8)))
    assert samples == [sample(seed) for seed in range(8)]
    assert len(set(map(tuple, samples))) == 8


@pytest.mark.parametrize(
    ("settings", "weights"),
    [
        ((1, 0, 1), [2, 4, 1, 3]),
        ((0.5, 0, 1), [4, 16, 1, 9]),
        ((1, 2, 1), [0, 4, 0, 3]),
        ((1, 0, 0.75), [2, 4, 0, 3]),
        ((1, 3, 0.4), [0, 1, 0, 0]),
    ],
)
def test_sampling_frequencies(settings, weights):
    sampler, logits = Sampler(*settings, seed=0), f32(np.log([2, 4, 1, 3]))
    counts = np.bincount([sampler.choose(logits) for _ in range(2000)], minlength=4)
    np.testing.assert_allclose(counts / 2000, np.divide(weights, sum(weights)), atol=0.04)
    assert ((counts == 0) == np.equal(weights, 0)).all()


@pytest.mark.parametrize(
    "wrong", [{"temperature": -1}, {"top_k": -1}, {"top_p": 0}, {"max_tokens": -1}]
)
def test_wrong_sampling_settings_are_refused_at_once(open_decoder, wrong):
    with pytest.raises(ortpy.InvalidArgument, match=next(iter(wrong))):
        open_decoder(decoder_model("grouped")).generate([1], **wrong)


def test_a_folder_of_the_hub_with_a_byte_order_mark(tmp_path):
    (tmp_path / "onnx").mkdir()
    for name in ("model_q4.onnx", "model_fp16.onnx"):
        onnx.save(decoder_model("grouped"), tmp_path / "onnx" / name)
    config = {"max_position_embeddings": 77, "eos_token_id": [3, 4]}
    (tmp_path / "config.json").write_text(json.dumps(config), encoding="utf-8-sig")
    with pytest.raises(ortpy.InvalidArgument, match="several models"):
        ortpy.Decoder(tmp_path)
    decoder = ortpy.Decoder(tmp_path / "onnx" / "model_q4.onnx")
    assert (decoder.context_length, decoder.stop_tokens) == (77, (3, 4))


def test_the_compiled_model_is_cached_apart_from_a_plain_session(open_decoder, tmp_path):
    model, options = decoder_model("concatenated"), ortpy.SessionOptions()
    options.cache_dir = tmp_path / "cache"
    want = all_logits(model, TOKENS[:6], onnxruntime)
    follow(open_decoder(model, options), want, [5, 6])
    assert len(ortpy.InferenceSession(tmp_path / "model.onnx", options).get_inputs()) == 7
    follow(ortpy.Decoder(tmp_path, options), want, [5, 6])


def test_importing_ortpy_leaves_generation_unloaded():
    code = "import sys, ortpy; sys.exit(any('ortpy.generation' in name for name in sys.modules))"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0
