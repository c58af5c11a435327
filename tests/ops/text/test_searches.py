"""The search and sampling operators return onnxruntime's tokens."""

import sys

import numpy as np
import pytest
from support import assert_same, f32, load, onnxruntime_answer, rand
from support.generation_models import ARCHITECTURES, EOS, PAD, VOCABULARY, WIDTH, search_model

import ortpy


def i32(values):
    return np.asarray(values, np.int32)


def random_feeds(rng, op):
    batch = rng.integers(1, 4)
    ids = i32(rng.integers(2, VOCABULARY, (batch, rng.integers(2, 6))))
    ids[1:, 0] = PAD
    feeds = {"input_ids": ids, "max_length": i32([rng.integers(8, 16)])}
    feeds["min_length"] = i32([rng.integers(0, 8)])
    options = {
        "repetition_penalty": f32([rng.uniform(1, 2)]),
        "vocab_mask": i32(rng.permutation(VOCABULARY) > 2),
        "prefix_vocab_mask": i32(rng.random((batch, VOCABULARY)) > 0.2),
        "attention_mask": i32((ids != PAD) & (np.arange(ids.shape[1]) != 1) | (ids.shape[1] < 3)),
    }
    feeds |= {name: array for name, array in options.items() if rng.random() < 0.5}
    if op == "BeamSearch":
        beams = rng.integers(1, 5)
        feeds["num_beams"] = i32([beams])
        feeds["num_return_sequences"] = i32([rng.integers(1, beams + 1)])
        feeds["length_penalty"] = f32([rng.choice([0.5, 1, 2])])
    return feeds


def answers(op, architecture, feeds, outputs, seed, **options):
    """Pairs of ortpy's and onnxruntime's; the latter cannot always read outer weights."""
    ours, theirs = (
        search_model(op, architecture, feeds, outputs, shared=shared, **options)
        for shared in (seed < 6, False)
    )
    results = load(ours, optimise=seed > 0).run(None, feeds)
    return zip(results, onnxruntime_answer(theirs, feeds), strict=True)


@pytest.mark.parametrize("seed", range(8))
@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_beam_search(architecture, seed):
    rng = np.random.default_rng(seed)
    feeds = random_feeds(rng, "BeamSearch")
    options = {"early_stopping": seed % 2, "no_repeat_ngram_size": int(rng.choice([0, 2, 3]))}
    outputs = ["sequences", "sequences_scores"]
    for got, want in answers("BeamSearch", architecture, feeds, outputs, seed, **options):
        assert_same(got, want)


@pytest.mark.parametrize("seed", range(8))
@pytest.mark.parametrize("architecture", ["gpt", "gpt_with_init_decoder"])
def test_greedy_search(architecture, seed):
    feeds = random_feeds(np.random.default_rng(seed), "GreedySearch")
    options = {"no_repeat_ngram_size": seed % 4}
    ((got, want),) = answers("GreedySearch", architecture, feeds, ["y"], seed, **options)
    # Once every row has ended, onnxruntime leaves the rest of its output unwritten.
    written = np.flatnonzero((got != PAD).any(0))[-1] + 2
    assert got.shape == want.shape
    assert_same(got[:, :written], want[:, :written])


@pytest.mark.parametrize("op", ["BeamSearch", "GreedySearch"])
@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_float16_gives_the_tokens_of_float32(op, architecture):
    feeds = random_feeds(np.random.default_rng(1), op)
    half, single = (
        search_model(op, architecture, feeds, ["y"], t) for t in (np.float16, np.float32)
    )
    assert_same(load(half).run(None, feeds)[0], load(single).run(None, feeds)[0])


def test_scores_of_each_step_add_up_to_the_sequence_score():
    feeds = {"input_ids": i32([[3, 4]]), "max_length": i32([6]), "min_length": i32([6])}
    feeds |= {"num_beams": i32([3]), "num_return_sequences": i32([1])}
    model = search_model("BeamSearch", "gpt", feeds, ["sequences", "final", "scores"])
    sequences, final, scores = load(model).run(None, feeds)
    assert scores.shape == (4, 1, 3, VOCABULARY)
    assert EOS not in sequences
    assert final.item() == pytest.approx(scores[-1].max() / 6)


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("max_length", i32([2])),
        ("num_beams", i32([0])),
        ("num_return_sequences", i32([3])),
        ("vocab_mask", i32([1, 1])),
        ("attention_mask", i32([[1]])),
        ("repetition_penalty", f32([0])),
    ],
)
def test_bad_option_is_named(name, value):
    feeds = {"input_ids": i32([[3, 4]]), "max_length": i32([6]), "num_beams": i32([2])}
    feeds |= {"num_return_sequences": i32([1]), name: value}
    with pytest.raises(ortpy.errors.InvalidArgument, match=f"'search': {name}"):
        load(search_model("BeamSearch", "gpt", feeds, ["y"])).run(None, feeds)


@pytest.mark.skipif(sys.platform != "linux", reason="onnxruntime draws other numbers elsewhere")
@pytest.mark.parametrize("seed", range(8))
def test_sampling(seed):
    feeds = random_feeds(np.random.default_rng(seed), "Sampling")
    feeds |= {"min_length": feeds["max_length"], "seed": i32([seed])}
    options = {"top_p": 0.5 + seed / 16, "temperature": 0.6 + seed / 4, "custom": seed % 2}
    options["min_tokens_to_keep"] = 1 + seed % 3
    ((got, want),) = answers("Sampling", "gpt", feeds, ["y"], seed, **options)
    assert_same(got, want)


def test_sampling_avoids_tokens_that_are_present():
    feeds = {"input_ids": i32([[3, 4]]), "max_length": i32([12]), "min_length": i32([12])}
    feeds["presence_mask"] = i32([np.arange(VOCABULARY) != 7])
    model = search_model("Sampling", "gpt", feeds, ["y", "last"], top_p=0.9, presence_penalty=50.0)
    tokens, filtered = load(model).run(None, feeds)
    assert tokens.tolist() == [[3, 4] + [7] * 10]
    assert np.flatnonzero(filtered > -1e19).tolist() == [7]


@pytest.mark.parametrize("seed", range(8))
def test_whisper(seed):
    rng = np.random.default_rng(seed)
    feeds = random_feeds(rng, "BeamSearch")
    batch = len(feeds["input_ids"])
    feeds = {name: x for name, x in feeds.items() if name != "attention_mask"}
    feeds |= {"input_ids": rand(batch, WIDTH, 5, seed=seed), "logits_processor": i32([seed % 2])}
    feeds |= {
        "temperature": f32([1 + seed // 4]),
        "decoder_input_ids": i32(rng.integers(2, 7, (batch, 1 + seed % 3))),
    }
    tokens = {"eos": 7, "translate": 8, "transcribe": 9, "start_of_lm": 10, "no_timestamps": 11}
    options = {f"{name}_token_id": n for name, n in (tokens | {"beginning_timestamp": 12}).items()}
    outputs = ["sequences", "sequences_scores"]
    pairs = list(answers("WhisperBeamSearch", "whisper", feeds, outputs, seed, **options))
    shared = load(search_model("WhisperBeamSearch", "buffers", feeds, outputs, **options))
    for (got, want), from_buffers in zip(pairs, shared.run(None, feeds), strict=True):
        assert_same(got, want)
        assert_same(from_buffers, want)


def test_the_probability_of_no_speech_is_that_of_its_token():
    feeds = {"input_ids": rand(2, WIDTH, 5), "max_length": i32([4]), "num_beams": i32([1])}
    outputs = ["sequences", "final", "scores", "", "silence"]
    model = search_model("WhisperBeamSearch", "whisper", feeds, outputs, no_speech_token_id=5)
    del model.graph.output[3]
    _, _, scores, silence = load(model).run(None, feeds)
    assert_same(silence, np.exp(scores[0, :, 0, 5]))
