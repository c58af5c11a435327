"""Mishaps in the middle of a load or a save lose nothing, and never mix two models."""

import gc
import os
import shutil
import threading
import time
from pathlib import Path

import numpy as np
import onnx
import pytest
from support import assert_same, build, f32, load

import ortpy
from ortpy.runtime.model_files import FileStore

SIZE = 100
X = np.ones((1, SIZE), np.float32)


def save_version(folder, value, external):
    weights = {name: np.full((SIZE, SIZE + i), value, np.float32) for i, name in enumerate("vw")}
    model = build("a = MatMul(x, v)  b = MatMul(x, w)", {"x": X}, "ab", weights)
    folder.mkdir()
    onnx.save(model, folder / "model.onnx", save_as_external_data=external, location="data")
    for path in folder.iterdir():
        os.utime(path, (0, 0))  # as reproducible builds do
    return folder / ("data" if external else "model.onnx")


def load_while(monkeypatch, path, mishap):
    """The mishap comes just after the first weight has been read."""
    read, pending = FileStore.read_array, [mishap]

    def read_first(store, offset, size):
        array = read(store, offset, size)
        if pending:
            time.sleep(0.02)  # longer than a tick of the clock that stamps files
            pending.pop()()
        return array

    monkeypatch.setattr(FileStore, "read_array", read_first)
    options = ortpy.SessionOptions()
    options.intra_op_num_threads = 1
    return ortpy.InferenceSession(path, options)


@pytest.mark.parametrize("copy", [shutil.copyfile, shutil.copy2], ids=["new time", "same time"])
@pytest.mark.parametrize("external", [False, True])
def test_a_file_overwritten_during_a_load_is_refused(tmp_path, monkeypatch, external, copy):
    old, new = (save_version(tmp_path / str(value), value, external) for value in (1, 2))
    with pytest.raises(ortpy.Fail, match="has changed"):
        load_while(monkeypatch, old.with_name("model.onnx"), lambda: copy(new, old))


@pytest.mark.skipif(os.name == "nt", reason="an open file cannot be replaced")
def test_a_model_replaced_by_renaming_loads_as_it_was(tmp_path, monkeypatch):
    old, new = (save_version(tmp_path / str(value), value, False) for value in (1, 2))
    session = load_while(monkeypatch, old, lambda: new.replace(old))
    assert [y[0, 0] for y in session.run(None, {"x": X})] == [SIZE, SIZE]


def test_the_folder_for_external_data_holds_for_a_model_given_by_path(tmp_path):
    old, new = (save_version(tmp_path / str(value), value, True) for value in (1, 2))
    options = ortpy.SessionOptions()
    key = "session.model_external_initializers_file_folder_path"
    options.add_session_config_entry(key, str(new.parent))
    session = ortpy.InferenceSession(old.with_name("model.onnx"), options)
    assert session.run(None, {"x": X})[0][0, 0] == 2 * SIZE


def test_overlapping_loads_leave_the_collector_on(monkeypatch):
    """The second load begins while the first has the collector off, and outlasts it."""
    model, disable = build("y = Neg(x)", {"x": X}), gc.disable
    paused, second_began = threading.Event(), threading.Event()
    first = threading.Thread(target=load, args=(model,))

    def disable_at_the_worst_time():
        if threading.current_thread() is first:
            disable()
            paused.set()
            second_began.wait(0.5)
        else:
            second_began.set()
            first.join()
            disable()

    monkeypatch.setattr(gc, "disable", disable_at_the_worst_time)
    try:
        first.start()
        paused.wait()
        load(model)
        second_began.set()
        first.join()
        assert gc.isenabled()
    finally:
        gc.enable()


def test_a_profile_that_could_not_be_written_can_be_written_later(tmp_path):
    options = ortpy.SessionOptions()
    options.enable_profiling, options.profile_file_prefix = True, str(tmp_path / "later" / "trace")
    session = ortpy.InferenceSession(build("y = Neg(x)", {"x": f32([1])}), options)
    assert_same(session.run(None, {"x": [1]})[0], f32([-1]))
    with pytest.raises(ortpy.Fail, match="cannot write"):
        session.end_profiling()
    (tmp_path / "later").mkdir()
    assert "y_kernel_time" in Path(session.end_profiling()).read_text()
    assert session.end_profiling() == ""
