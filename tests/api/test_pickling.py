import multiprocessing
import pickle
import pickletools
from pathlib import Path

import joblib
import numpy as np
import onnx
import pytest
from support import assert_same, build, f32, rand

import ortpy
from ortpy.api import pickling

X, W = rand(3, 64), rand(64, 32)


class Scorer(ortpy.InferenceSession):
    def __init__(self, path):
        super().__init__(path)
        self.threshold = 0.5


@pytest.fixture
def path(tmp_path):
    model = build("y = MatMul(x, w)", {"x": X}, consts={"w": W})
    onnx.save(model, tmp_path / "model.onnx", save_as_external_data=True, location="w.bin")
    return tmp_path / "model.onnx"


def test_a_pickle_of_format_1_still_opens():
    """The fixture must never be written again: it stands for the pickles that users have stored."""
    data = (Path(__file__).parent / "fixtures" / "format_1.pickle").read_bytes()
    session, options, run_options, value = pickle.loads(data)
    assert_same(session.run(None, {"x": value})[0], f32([[13, 28]]))
    assert session.get_inputs()[0].shape == [1, 2]
    assert session.note == "kept"
    assert options.intra_op_num_threads == 3
    assert options.graph_optimization_level is ortpy.GraphOptimizationLevel.ORT_ENABLE_BASIC
    assert options.get_session_config_entry("key") == "value"
    assert run_options.terminate


def test_a_pickle_needs_no_file_and_names_only_public_classes(path):
    data = pickle.dumps([ortpy.InferenceSession(path), ortpy.SessionOptions()], protocol=3)
    for file in path.parent.iterdir():
        file.unlink()
    assert_same(pickle.loads(data)[0].run(None, {"x": X})[0], X @ W)
    named = {arg for op, arg, _ in pickletools.genops(data) if op.name == "GLOBAL"}
    assert named == {"ortpy InferenceSession", "ortpy SessionOptions"}


@pytest.mark.parametrize("name", ["model.onnx", "w.bin"])
def test_a_changed_file_is_refused(path, name):
    session = ortpy.InferenceSession(path)
    path.with_name(name).write_bytes(b"something else")
    with pytest.raises(ortpy.Fail, match=f"cannot pickle.*{name}' has changed"):
        pickle.dumps(session)


def test_a_newer_format_is_refused(monkeypatch):
    data = pickle.dumps(ortpy.SessionOptions())
    monkeypatch.setattr(pickling, "FORMAT", 0)
    with pytest.raises(ortpy.InvalidArgument, match="upgrade"):
        pickle.loads(data)


def test_subclasses_and_custom_operators_survive(path):
    copy = pickle.loads(pickle.dumps(Scorer(path)))
    assert (type(copy), copy.threshold) == (Scorer, 0.5)
    options = ortpy.SessionOptions()
    options.add_custom_operator("", "Square", np.square)
    session = ortpy.InferenceSession(build("y = Square(x)", {"x": X}), options)
    assert_same(pickle.loads(pickle.dumps(session)).run(None, {"x": X})[0], X * X)


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
@pytest.mark.parametrize("method", ["fork", "spawn"])
def test_multiprocessing(path, method):
    session = ortpy.InferenceSession(path)
    with multiprocessing.get_context(method).Pool(1) as pool:
        assert_same(pool.apply_async(session.run, (None, {"x": X})).get(120)[0], X @ W)
        with pytest.raises(ValueError, match="missing"):
            pool.apply_async(session.run, (None, {})).get(120)


def test_joblib(path):
    run = joblib.delayed(ortpy.InferenceSession(path).run)
    (a,), (b,) = joblib.Parallel(2)(run(None, {"x": x}) for x in (X, -X))
    assert_same(a, X @ W)
    assert_same(b, -a)
