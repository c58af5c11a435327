"""Published networks, against onnxruntime. Those that need no PyTorch are fetched on first use."""

import numpy as np
import pytest
from support import build, rand

import ortpy
from ortpy._kernels.runtime.program import NumpyKernel
from racing.answers import FLOAT_TOLERANCE, distance
from reference_models import FLOAT_MODELS, Unavailable, inputs, is_present, obtain, read_feed

FETCHED = ["squeezenet", "alexnet", "minilm", "piper", "silero-vad", "ppocr-rec"]


def folder_of(name):
    if name not in FETCHED and not is_present(name):
        pytest.skip(f"`python benchmarks/fetch_models.py {name}` fetches this model")
    try:
        return obtain(name)
    except Unavailable as reason:
        pytest.skip(str(reason))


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
        assert distance(session.run(None, feed), want) <= FLOAT_TOLERANCE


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
