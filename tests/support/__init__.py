"""Building models, running them, and comparing the answers."""

import os
import tempfile

import numpy as np
import onnx
from onnx import helper, numpy_helper

import ortpy

os.environ["ORT_DISABLE_TELEMETRY"] = "1"

INT64_MAX = np.iinfo(np.int64).max
INT64_MIN = np.iinfo(np.int64).min


def f32(values):
    return np.asarray(values, np.float32)


def i64(values):
    return np.asarray(values, np.int64)


def rand(*shape, seed=0):
    return f32(np.random.default_rng([seed, *shape]).standard_normal(shape))


def declare(name, array, shape):
    return helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(array.dtype), shape)


def build(body, feeds, outputs=("y",), consts=None, opset=21, dynamic=False):
    """A model of nodes in ONNX's text syntax (or NodeProtos), its inputs typed after `feeds`."""
    if isinstance(body, str):
        graph = onnx.parser.parse_graph(f"main () => () {{ {body} }}")
    else:
        graph = helper.make_graph(body, "main", [], [])
    for name, array in feeds.items():
        shape = [f"{name}_{axis}" for axis in range(array.ndim)] if dynamic else array.shape
        graph.input.append(declare(name, array, shape))
    graph.output.extend(onnx.ValueInfoProto(name=name) for name in outputs)
    for name, array in (consts or {}).items():
        graph.initializer.append(numpy_helper.from_array(np.asarray(array), name))
    versions = {"": opset, "com.microsoft": 1, "ai.onnx.ml": 3}
    opsets = [helper.make_opsetid(*pair) for pair in versions.items()]
    return helper.make_model(graph, ir_version=10, opset_imports=opsets)


def load(model, threads=2, optimise=True, runtime=ortpy):
    options = runtime.SessionOptions()
    options.intra_op_num_threads = threads
    options.log_severity_level = 3
    if not optimise:
        options.graph_optimization_level = runtime.GraphOptimizationLevel.ORT_DISABLE_ALL
    return runtime.InferenceSession(model.SerializeToString(), options)


def onnxruntime_answer(model, feeds):
    import onnxruntime

    return load(model, 1, optimise=False, runtime=onnxruntime).run(None, feeds)


def reference_answer(model, feeds):
    from onnx.reference import ReferenceEvaluator

    return [np.asarray(output) for output in ReferenceEvaluator(model).run(None, feeds)]


def steps(session):
    """The operators that the session's top-level steps run, after all passes."""
    return [label.op for label in session._program.labels]


def assert_same(got, want, tol=1e-4):
    """Same type and shape; floats within tol (NaN only where expected), the rest exactly."""
    assert isinstance(got, np.ndarray), f"got a {type(got).__name__}"
    assert got.dtype == want.dtype, f"dtype {got.dtype}, expected {want.dtype}"
    assert got.shape == want.shape, f"shape {got.shape}, expected {want.shape}"
    if "float" in want.dtype.name:
        got, want = got.astype(np.float64), want.astype(np.float64)
        np.testing.assert_allclose(got, want, rtol=tol, atol=tol, equal_nan=True)
    else:
        np.testing.assert_array_equal(got, want)


def assert_survives_the_cache(session, feeds):
    """A session that is rebuilt from its cache entry gives the same bits."""
    options = session.get_session_options()
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as options.cache_dir:
        cached = ortpy.InferenceSession(session._original.read()[0], options)
    for got, expected in zip(cached.run(None, feeds), session.run(None, feeds), strict=True):
        assert_same(got, expected, tol=0)


def check(body, feeds, want=onnxruntime_answer, consts=None, opset=21, tol=1e-4, outputs=("y",)):
    """Checks a model with fixed shapes, with symbolic ones, and unoptimised; feeds stay untouched.

    `want` is the value of `y`, a dict of outputs, or an oracle `want(model, feeds)` for `outputs`.
    Returns the optimised session with symbolic shapes.
    """
    if callable(want):
        answers = want(build(body, feeds, outputs, consts, opset), feeds)
        want = dict(zip(outputs, answers, strict=True))
    want = want if isinstance(want, dict) else {"y": want}
    before = {name: array.copy() for name, array in feeds.items()}
    for dynamic, optimise, threads in ((True, False, 1), (False, True, 3), (True, True, 2)):
        session = load(build(body, feeds, want, consts, opset, dynamic), threads, optimise)
        for got, expected in zip(session.run(None, feeds), want.values(), strict=True):
            assert_same(got, np.asarray(expected), tol)
        if not dynamic:
            assert_survives_the_cache(session, feeds)
    for name, array in feeds.items():
        assert array.tobytes() == before[name].tobytes(), f"input {name} was modified"
    return session
