"""What differs from one system to the next. These need no oracle, so they test every wheel."""

import _thread
import json
import multiprocessing
import os
import platform
import signal
import subprocess
import sys
import sysconfig
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import onnx
import pytest
from safety.models import ENDLESS
from support import assert_same, build, f32, load, rand

import ortpy
from ortpy._kernels.runtime.core import ISA, TARGET

X, W = rand(96, 256), rand(256, 192)
LINEAR = build("p = MatMul(x, w)  y = Relu(p)", {"x": X}, consts={"w": W}, dynamic=True)
WANT = np.maximum(np.einsum("ik,kj", X, W), 0)
ODD_NAME = "modèle 模型 #1"


def check(session):
    assert_same(session.run(None, {"x": X})[0], WANT, 1e-4)


@pytest.fixture
def saved(tmp_path):
    """With external data, in a folder whose name no code page of Windows can spell."""
    (tmp_path / "plain").mkdir()
    model = onnx.ModelProto.FromString(LINEAR.SerializeToString())
    onnx.save(model, tmp_path / "plain/model.onnx", save_as_external_data=True, location="w.data")
    return (tmp_path / "plain").rename(tmp_path / ODD_NAME) / "model.onnx"


@pytest.mark.skipif("ORTPY_ISA" in os.environ, reason="the instruction set was chosen")
def test_the_build_has_vector_kernels():
    assert ISA in {"aarch64": ["neon"], "arm64": ["neon"]}.get(
        platform.machine(), ["avx2", "avx512"]
    )
    assert 4096 <= TARGET.l1_bytes < TARGET.l2_bytes


@pytest.mark.skipif("ORTPY_REAL_MODEL" not in os.environ, reason="see real_model.py")
def test_a_published_model():
    folder = Path(os.environ["ORTPY_REAL_MODEL"])
    session = ortpy.InferenceSession(folder / "model.onnx")
    with np.load(folder / "inputs.npz") as feed:
        assert_same(session.run(None, dict(feed))[0], np.load(folder / "answer.npy"), 1e-4)


def test_threads_share_sessions_and_load_their_own():
    shared = load(LINEAR, threads=3)

    def serve(number):
        for session in [shared, load(LINEAR, threads=1 + number % 3)] * 3:
            check(session)

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(serve, range(8)))


@pytest.mark.skipif(not sysconfig.get_config_var("Py_GIL_DISABLED"), reason="this Python has a GIL")
def test_no_kernel_turns_the_gil_back_on():
    from ortpy.runtime.kernel_index import MODULES, kernel_class

    assert all(map(kernel_class, MODULES))
    assert not sys._is_gil_enabled()


def test_a_spawned_process_runs_a_pickled_session(saved):
    session = ortpy.InferenceSession(saved)
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        assert_same(pool.apply(session.run, (None, {"x": X}))[0], WANT, 1e-4)


def test_ctrl_c_stops_an_endless_loop(request):
    # A shell starts its background jobs with the signal ignored.
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    request.addfinalizer(lambda: signal.signal(signal.SIGINT, previous))
    session = load(build(ENDLESS, {"x": f32([1])}))
    with pytest.raises(KeyboardInterrupt):
        threading.Timer(0.3, _thread.interrupt_main).start()
        session.run(None, {"x": f32([1])})


def test_a_session_keeps_none_of_its_files_open(saved):
    session = ortpy.InferenceSession(saved)
    saved.with_name("w.data").replace(saved)
    saved.unlink()
    saved.parent.rmdir()
    check(session)


def test_the_cache_serves_while_its_entry_is_mapped(saved):
    options = ortpy.SessionOptions()
    options.cache_dir = str(saved.parent / "cache")
    sessions = [ortpy.InferenceSession(saved, options) for _ in range(3)]
    (entry,) = Path(options.cache_dir).iterdir()
    for session in sessions:
        assert entry.name in str(session._cache_entry)
        check(session)


def test_a_folder_is_called_a_folder(saved):
    with pytest.raises(ortpy.InvalidProtobuf, match="is a folder, not a file; it holds model"):
        ortpy.InferenceSession(saved.parent)


@pytest.mark.skipif(sys.platform != "win32", reason="elsewhere these are plain names")
@pytest.mark.parametrize("location", [r"..\w.data", r"\w.data", "Q:w.data", r"Q:\w.data"])
def test_external_data_stays_in_the_models_folder(saved, location):
    model = onnx.load(saved, load_external_data=False)
    model.graph.initializer[0].external_data[0].value = location
    saved.write_bytes(model.SerializeToString())
    with pytest.raises(ortpy.InvalidGraph, match="the model's folder"):
        ortpy.InferenceSession(saved)


def test_a_profile_has_one_clock(tmp_path):
    options = ortpy.SessionOptions()
    options.enable_profiling, options.profile_file_prefix = True, str(tmp_path / ODD_NAME)
    check(session := ortpy.InferenceSession(LINEAR.SerializeToString(), options))
    events = json.loads(Path(session.end_profiling()).read_bytes())
    (run,) = [event for event in events if event["name"] == "model_run"]
    step = next(event for event in events if event["cat"] == "Node")
    assert run["ts"] <= step["ts"] <= run["ts"] + run["dur"]


def test_the_command_line_writes_to_a_narrow_console(saved):
    command = [sys.executable, "-P", "-m", "ortpy", "inspect", saved]
    settings = {**os.environ, "PYTHONIOENCODING": "cp437"}
    done = subprocess.run(command, env=settings, capture_output=True)
    assert done.returncode == 0, done.stderr
    assert "modèle \\u6a21\\u578b".encode("cp437") in done.stdout
