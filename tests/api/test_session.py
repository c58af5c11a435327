import json
import logging
import queue
import subprocess
import sys
import threading

import numpy as np
import onnx
import pytest
from support import assert_same, build, f32, i64, load, rand, steps

import ortpy
from ortpy.runtime.system import cpu_quota

X, W = rand(3, 8), rand(8, 4)
ENDLESS = """y = Loop<body = turn (int64 i, bool go, float[1] a) => (bool on, float[1] b) {
    on = Identity(go)  [flip] b = Neg(a) }>(trips, yes, x)"""


def linear():
    return build("[dense] y = MatMul(x, w)", {"x": X}, consts={"w": W}, dynamic=True)


def loop():
    return build(ENDLESS, {"x": f32([1]), "trips": i64(0)}, consts={"yes": np.array(True)})


def options_with(**settings):
    options = ortpy.SessionOptions()
    for name, value in settings.items():
        setattr(options, name, value)
    return options


def test_options_refuse_wrong_names_and_values():
    with pytest.raises(AttributeError, match="intra_op_threads"):
        options_with(intra_op_threads=2)
    with pytest.raises(TypeError, match="intra_op_num_threads"):
        options_with(intra_op_num_threads="2")
    with pytest.raises(ortpy.InvalidArgument, match="bfloat16"):
        options_with(precision="fp16")


def test_a_session_keeps_its_own_copy_of_the_options():
    options = options_with(memory_limit=10_000)
    session = ortpy.InferenceSession(linear(), options)
    options.memory_limit = 0
    with pytest.raises(ortpy.RuntimeException, match="memory limit of 10,000"):
        session.run(None, {"x": rand(5000, 8)})
    assert_same(session.run(None, {"x": X})[0], X @ W)


def test_another_provider_gives_a_warning_and_the_cpu():
    with pytest.warns(UserWarning, match="CUDAExecutionProvider"):
        session = ortpy.InferenceSession(linear(), providers=[("CUDAExecutionProvider", {})], foo=1)
    assert session.get_providers() == ["CPUExecutionProvider"]


def test_terminate_stops_an_endless_loop():
    session, options = load(loop()), ortpy.RunOptions()
    threading.Timer(0.05, setattr, (options, "terminate", True)).start()
    with pytest.raises(ortpy.Fail, match="terminate"):
        session.run(None, {"x": [1], "trips": 2**62}, options)
    options.terminate = False
    assert session.run(None, {"x": [1], "trips": 3}, options)[0] == -1


def test_run_async_reports_results_and_errors():
    session, answers = load(linear()), queue.Queue()
    session.run_async(None, {"x": X}, lambda *answer: answers.put(answer), "first")
    results, tag, error = answers.get(timeout=60)
    assert_same(results[0], X @ W)
    assert (tag, error) == ("first", "")
    session.run_async(None, {"x": W}, lambda *answer: answers.put(answer), None)
    assert "dense" in answers.get(timeout=60)[2]


def test_a_fixed_dimension_folds_and_is_enforced():
    options, model = ortpy.SessionOptions(), build("y = Shape(x)", {"x": X}, dynamic=True)
    options.add_free_dimension_override_by_name("x_0", 3)
    options.add_free_dimension_override_by_denotation("data_feature", 8)
    model.graph.input[0].type.tensor_type.shape.dim[1].denotation = "DATA_FEATURE"
    session = ortpy.InferenceSession(model, options)
    assert (steps(session), session.get_inputs()[0].shape) == ([], [3, 8])
    with pytest.raises(ortpy.InvalidArgument, match="axis 0"):
        session.run(None, {"x": X[:2]})


def test_supplied_initializers_are_folded_and_need_no_file():
    model = build("s = Abs(t)  y = Reshape(x, s)", {"x": X}, consts={"t": i64([3, 8])})
    onnx.external_data_helper.set_external_data(model.graph.initializer[0], "absent.bin")
    model.graph.initializer[0].ClearField("raw_data")
    by_value, by_file = ortpy.SessionOptions(), ortpy.SessionOptions()
    by_value.add_external_initializers(["t"], [ortpy.OrtValue.ortvalue_from_numpy(i64([-6, 4]))])
    by_file.add_external_initializers_from_files_in_memory(["absent.bin"], [i64([-6, 4])], [16])
    for options in (by_value, by_file):
        session = ortpy.InferenceSession(model, options)
        assert (steps(session), session.get_outputs()[0].shape) == (["Reshape"], [6, 4])
    by_value.add_initializer("t", f32([6, 4]))
    with pytest.raises(ortpy.InvalidArgument, match=r"'t' is int64\[2\], but was given float32"):
        ortpy.InferenceSession(model, by_value)


def test_custom_operators():
    def top(x, *, scale):
        return x.max(axis=1) * scale, x.argmax(axis=1)

    model = build("[best] v, at = my.Top<scale = 2.0>(x)  y = Neg(v)", {"x": X}, ("y", "at"))
    model.opset_import.add(domain="my", version=1)
    options = ortpy.SessionOptions()
    options.add_custom_operator("my", "Top", top, [np.float32, np.int64])
    y, at = ortpy.InferenceSession(model, options).run(None, {"x": X})
    assert_same(y, -2 * X.max(axis=1))
    assert_same(at, X.argmax(axis=1))
    with pytest.raises(ortpy.NotImplemented, match="Top"):
        load(model)
    options.add_custom_operator("my", "Top", top)
    with pytest.raises(ortpy.InvalidArgument, match="'best': output 1 must be float32"):
        ortpy.InferenceSession(model, options).run(None, {"x": X})


def test_a_profile_has_every_step_of_subgraphs_too(tmp_path):
    options = options_with(enable_profiling=True, profile_file_prefix=tmp_path / "trace")
    session = ortpy.InferenceSession(loop(), options)
    session.run(None, {"x": [1], "trips": 3})
    with open(session.end_profiling()) as file:
        events = json.load(file)
    (run,) = (event for event in events if event["name"] == "model_run")
    flips = [event for event in events if event["name"] == "flip_kernel_time"]
    assert len(flips) == 3
    assert flips[0]["args"]["input_type_shape"] == [{"float": [1]}]
    assert flips[0]["args"]["nodes"] == ["flip"]
    assert all(run["ts"] <= flip["ts"] <= run["ts"] + run["dur"] for flip in flips)
    assert session.end_profiling() == ""
    ortpy.InferenceSession(loop(), options)
    assert len(list(tmp_path.iterdir())) == 2


def test_logging_follows_the_severity_or_else_the_logger(caplog):
    ortpy.InferenceSession(linear())
    ortpy.InferenceSession(linear(), options_with(log_severity_level=1, logid="asked"))
    with caplog.at_level(logging.INFO, "ortpy"):
        ortpy.InferenceSession(linear(), options_with(log_severity_level=3, logid="quiet"))
        ortpy.InferenceSession(linear(), options_with(logid="heard"))
    assert [message.split()[0] for message in caplog.messages] == ["[asked]", "[heard]"]


@pytest.mark.parametrize(
    ("line", "files", "quota"),
    [
        ("0::/a/b", {"a/cpu.max": "150000 100000", "a/b/cpu.max": "max 100000"}, 1.5),
        ("0::/", {"cpu.max": "max 100000"}, np.inf),
        ("3:cpu:/gone", {"cpu/cpu.cfs_quota_us": "400000", "cpu/cpu.cfs_period_us": "100000"}, 4),
        ("3:cpu:/", {"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100000"}, np.inf),
    ],
)
def test_cpu_quota(tmp_path, line, files, quota):
    for name, text in {**files, "cgroup": line}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{text}\n")
    assert cpu_quota(str(tmp_path), str(tmp_path / "cgroup")) == quota


def test_an_ordinary_start_imports_nothing_slow(tmp_path):
    onnx.save(linear(), tmp_path / "model.onnx")
    script = """
import sys, numpy
before = set(sys.modules)
import ortpy
ortpy.InferenceSession("model.onnx").run(None, {"x": numpy.ones((1, 8), "f")})
print(*set(sys.modules) - before)
"""
    imported = subprocess.check_output([sys.executable, "-c", script], cwd=tmp_path, text=True)
    slow = {"onnx", "google", "ml_dtypes", "logging", "json", "dataclasses", "concurrent", "socket"}
    assert not slow & set(imported.split())
