"""Published networks, against onnxruntime. Those that need no PyTorch are fetched on first use."""

import os

import numpy as np
import pytest
from support import build, rand

import ortpy
from ortpy._kernels.runtime.program import NumpyKernel
from racing.answers import FLOAT_TOLERANCE, QUANTISED_TOLERANCES, distance
from reference_models import FLOAT_MODELS, Unavailable, inputs, is_present, obtain, read_feed

FETCHED = ["squeezenet", "alexnet", "minilm", "piper", "silero-vad", "ppocr-rec"]
FETCHED += ["minilm-int8"]
DECODER = "smollm2-gqa"


def folder_of(name):
    if name not in (*FETCHED, DECODER) and not is_present(name):
        pytest.skip(f"`python benchmarks/fetch_models.py {name}` fetches this model")
    try:
        return obtain(name)
    except Unavailable as reason:
        # A developer may be offline. CI must not pass for want of its models.
        (pytest.fail if os.environ.get("CI") else pytest.skip)(str(reason))


def onnxruntime_session(folder):
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    options.log_severity_level = 3
    return onnxruntime.InferenceSession(folder / "model.onnx", options)


def numpy_steps(program):
    for kernel, label in zip(program.kernels, program.labels, strict=True):
        if isinstance(getattr(kernel, "producer", kernel), NumpyKernel):
            yield label.op
        for attribute in ("then_branch", "else_branch", "body", "fallback"):
            if (inner := getattr(kernel, attribute, None)) is not None:
                yield from numpy_steps(inner)


@pytest.mark.parametrize("name", FETCHED)
def test_answer_matches_onnxruntime(name):
    folder = folder_of(name)
    session, feed = ortpy.InferenceSession(folder / "model.onnx"), read_feed(folder)
    want = onnxruntime_session(folder).run(None, feed)
    for _ in range(2):
        error = distance(session.run(None, feed), want)
        assert error <= QUANTISED_TOLERANCES.get(name, FLOAT_TOLERANCE)


def test_a_decoder_continues_a_passage_from_its_own_cache():
    folder = folder_of(DECODER)

    def greedy_steps(session):
        feed, names = inputs.smollm2_prompt(), [output.name for output in session.get_outputs()]
        for _ in range(6):
            outputs = dict(zip(names, session.run(None, feed), strict=True))
            yield (logits := outputs.pop("logits"))
            feed = {
                "input_ids": logits[:, -1:].argmax(-1),
                "attention_mask": np.pad(feed["attention_mask"], [(0, 0), (0, 1)], "edge"),
                **{name.replace("present", "past_key_values"): x for name, x in outputs.items()},
            }

    got = list(greedy_steps(ortpy.InferenceSession(folder / "model.onnx")))
    assert distance(got, list(greedy_steps(onnxruntime_session(folder)))) <= FLOAT_TOLERANCE
    # A graph that was put together wrongly would foresee none of the prompt's words.
    foreseen = got[0][0].argmax(-1)[:-1] == inputs.smollm2_prompt()["input_ids"][0, 1:]
    assert foreseen.mean() > 0.2


def test_a_model_that_cannot_be_fetched_fails_in_ci(monkeypatch):
    def offline(name):
        raise Unavailable("no network")

    monkeypatch.setitem(globals(), "obtain", offline)
    monkeypatch.setenv("CI", "true")
    with pytest.raises((pytest.fail.Exception, pytest.skip.Exception)) as outcome:
        folder_of("minilm")
    assert outcome.type is pytest.fail.Exception


@pytest.mark.parametrize("name", FLOAT_MODELS)
def test_float32_network_has_no_numpy_step(name):
    session = ortpy.InferenceSession(folder_of(name) / "model.onnx")
    assert list(numpy_steps(session._program)) == []


def test_a_numpy_step_in_a_subgraph_is_noticed():
    body = """y = If(c) <then_branch = a () => (float t) { t = Det(x) },
                         else_branch = b () => (float e) { e = ReduceSum<keepdims = 0>(x) }>"""
    model = build(body, {"c": np.array(True), "x": rand(3, 3)})
    assert list(numpy_steps(ortpy.InferenceSession(model)._program)) == ["Det"]


def test_one_piper_session_speaks_mixed_and_repeated_lengths():
    folder, random = folder_of("piper"), np.random.default_rng(0)
    counts = [*range(1, 13), *range(1, 13), 20, 31]  # most lengths come with two different texts
    feeds = [inputs.phonemes(count, start=random.integers(70)) for count in counts]
    oracle = onnxruntime_session(folder)
    audio = [oracle.run(None, feed) for feed in feeds]

    session = ortpy.InferenceSession(folder / "model.onnx")
    order = random.integers(len(feeds), size=100).repeat(random.integers(1, 5, 100))[:200]
    assert len(order) == 200
    for call, index in enumerate(order):
        error = distance(session.run(None, feeds[index]), audio[index])
        assert error <= FLOAT_TOLERANCE, f"call {call}, of {counts[index]} phonemes"
