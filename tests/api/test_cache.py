import errno
import logging
import os
import pickle
import re
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import onnx
import pytest
from onnx.external_data_helper import set_external_data
from support import assert_same, build, f32, rand

import ortpy
from ortpy.runtime.cache import folder, keys

X = rand(1, 16, 12, 12)
FEEDS = {"x": X}


def network(seed=0):
    body = """
        a = Conv<pads=[1,1,1,1]>(x, w)
        b = Relu(a)
        c = Flatten(b)
        y = MatMul(c, v)
    """
    consts = {"w": rand(16, 16, 3, 3, seed=seed), "v": rand(16 * 144, 10, seed=seed)}
    return build(body, FEEDS, consts=consts)


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("ORTPY_CACHE_DIR", raising=False)
    onnx.save(network(), "model.onnx")
    return tmp_path / "cache"


def load(model="model.onnx", cache_dir="cache", change=None, **settings):
    options = ortpy.SessionOptions()
    for name, value in (settings | {"cache_dir": cache_dir}).items():
        setattr(options, name, value)
    if change:
        change(options)
    return ortpy.InferenceSession(model, options)


def assert_right(session, model="model.onnx"):
    assert session.run(None, FEEDS)[0].tobytes() == load(model, "").run(None, FEEDS)[0].tobytes()


def entries(cache):
    return sorted(cache.glob("*.ortpy-plan"))


def python(code, **env):
    env = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)} | env
    pipe = subprocess.PIPE
    return subprocess.Popen([sys.executable, "-c", code], env=env, stdout=pipe, text=True)


def test_it_is_off_unless_asked_for(tmp_path):
    assert not load(cache_dir="")._cache_entry
    assert os.listdir(tmp_path) == ["model.onnx"]


def test_a_later_load_maps_the_entry_and_leaves_it_unchanged(cache):
    assert_right(load())
    (entry,) = entries(cache)
    before = entry.stat().st_ino, entry.read_bytes()
    session = load(intra_op_num_threads=1)
    assert session._cache_entry == entry.name
    assert_right(session)
    assert (entry.stat().st_ino, entry.read_bytes()) == before
    assert [x.shape for x in session.get_inputs()] == [list(X.shape)]
    assert_right(pickle.loads(pickle.dumps(session)))


def test_a_later_process_imports_no_compiler():
    load()
    code = (
        "import sys, ortpy; ortpy.InferenceSession('model.onnx');"
        "print([m for m in sys.modules if m.startswith(('ortpy.compiler', 'onnx', 'google.pro'))])"
    )
    assert python(code, ORTPY_CACHE_DIR="cache").communicate()[0].strip() == "[]"


def test_errors_still_name_the_node():
    model = build("[pick] y = Gather(w, i)", {"i": np.array([0])}, consts={"w": rand(3)})
    for _ in range(2):
        with pytest.raises(ortpy.InvalidArgument, match="pick"):
            load(model).run(None, {"i": np.array([7])})


def test_bytes_and_a_file_share_an_entry(cache):
    assert load()._cache_entry == load(network().SerializeToString())._cache_entry != ""


@pytest.mark.parametrize(
    "settings",
    [
        {"enable_winograd": False},
        {"use_deterministic_compute": True},
        {"graph_optimization_level": 0},
        {"change": lambda options: options.add_initializer("v", rand(16 * 144, 10, seed=5))},
        {"change": lambda options: options.add_free_dimension_override_by_name("n", 3)},
    ],
)
def test_options_that_shape_the_program_get_their_own_entry(cache, settings):
    load()
    for _ in range(2):
        got = load(**settings).run(None, FEEDS)[0]
        assert got.tobytes() == load(cache_dir="", **settings).run(None, FEEDS)[0].tobytes()
    assert len(entries(cache)) == 2


@pytest.mark.parametrize("name", ["TARGET", "build_digest"])
def test_another_cpu_or_build_ignores_the_entry(cache, monkeypatch, name):
    first = load()._cache_entry
    monkeypatch.setattr(keys, name, lambda: "another")
    assert load()._cache_entry not in ("", first)


def save(seed, is_external):
    """Keeps the files' sizes, inodes and modification times."""
    model, files = network(seed), {"data": b""}
    for tensor in model.graph.initializer if is_external else ():
        set_external_data(tensor, "data", len(files["data"]), len(tensor.raw_data))
        files["data"] += tensor.raw_data
        tensor.ClearField("raw_data")
    for name, data in (files | {"model.onnx": model.SerializeToString()}).items():
        Path(name).write_bytes(data)
        os.utime(name, (1e9, 1e9))


@pytest.mark.parametrize("is_external", [False, True])
@pytest.mark.parametrize("is_remembered", [False, True])
def test_changed_weights_are_never_served_stale(cache, monkeypatch, is_external, is_remembered):
    if is_remembered:
        monkeypatch.setattr(keys, "MIN_REMEMBERED_BYTES", 0)
        monkeypatch.setattr(keys, "SETTLED_NANOSECONDS", 20_000_000)
    for seed in (0, 1, 0):
        save(seed, is_external)
        time.sleep(0.04)
        for _ in range(2):
            assert_right(load(), network(seed))
    assert len(entries(cache)) == 2
    assert any(cache.glob("*.ortpy-digest")) == (is_remembered and os.name != "nt")


def test_missing_external_data_is_reported_as_without_the_cache():
    save(0, is_external=True)
    assert_right(pickle.loads(pickle.dumps([load(), load()][1])))
    os.remove("data")
    with pytest.raises(ortpy.NoSuchFile, match="data"):
        load()


@pytest.mark.parametrize(
    "damage",
    [
        lambda data: b"",
        lambda data: data[:40],
        lambda data: data[:-64],
        lambda data: data + b"\0",
        lambda data: data[:-100] + bytes([data[-100] ^ 1]) + data[-99:],
        lambda data: data.replace(b'"recipe"', b'"recipX"', 1),
        lambda data: pickle.dumps(print),
    ],
)
def test_a_damaged_entry_costs_a_warning_and_is_replaced(cache, caplog, damage):
    load()
    (entry,) = entries(cache)
    whole = entry.read_bytes()
    entry.write_bytes(damage(whole))
    assert_right(load())
    assert len(caplog.records) == 1 and "is not used" in caplog.text
    assert entry.read_bytes() == whole


def test_an_entry_that_misnames_its_external_data_is_replaced(cache):
    save(0, is_external=True)
    load()
    (entry,) = entries(cache)
    whole = entry.read_bytes()
    damaged = re.sub(rb"(data\W+)data", rb"\1dada", whole, count=1)
    assert damaged != whole
    entry.unlink()
    entry.write_bytes(damaged)
    assert_right(load())
    assert entry.read_bytes() != damaged


def test_another_models_entry_under_this_name_is_refused(cache, caplog):
    ours, theirs = load()._cache_entry, load(network(1))._cache_entry
    os.replace(cache / theirs, cache / ours)
    assert_right(load())
    assert "belongs to another" in caplog.text


def test_a_folder_that_cannot_be_made_costs_a_warning(caplog):
    assert_right(load(cache_dir="model.onnx/cache"))
    assert "cannot cache" in caplog.text


def test_a_full_disk_costs_a_warning_and_leaves_nothing(cache, caplog, monkeypatch):
    def until_full(pieces):
        yield pieces[0]
        raise OSError(errno.ENOSPC, "No space left on device")

    add = folder.Folder.add
    monkeypatch.setattr(folder.Folder, "add", lambda it, name, p: add(it, name, until_full(p)))
    assert_right(load())
    assert "No space left" in caplog.text
    assert os.listdir(cache) == []


def test_the_least_recently_used_entry_goes_first(cache):
    names = [load(network(seed))._cache_entry for seed in range(2)]
    (cache / "notes.txt").write_text("mine")
    for age, name in enumerate(names):
        os.utime(cache / name, (1e9 + age,) * 2)
    load(network(0))
    third = load(network(2), cache_limit=int(2.5 * (cache / names[0]).stat().st_size))
    assert {*os.listdir(cache)} == {names[0], third._cache_entry, "notes.txt"}


def test_a_model_over_the_limit_is_not_stored(cache, caplog):
    assert_right(load(cache_limit=1000))
    assert "the limit is 1,000" in caplog.text and not entries(cache)


@pytest.mark.skipif(os.name == "nt", reason="Windows does not delete a mapped file")
def test_a_session_outlives_its_entry(cache):
    session = load()
    entries(cache)[0].unlink()
    assert_right(session)


def test_processes_that_start_together_leave_one_entry(cache):
    np.save("x.npy", X)
    code = (
        "import numpy, ortpy; session = ortpy.InferenceSession('model.onnx');"
        "print(session._cache_entry, session.run(None, {'x': numpy.load('x.npy')})[0].tolist())"
    )
    children = [python(code, ORTPY_CACHE_DIR="cache") for _ in range(4)]
    (printed,) = {child.communicate()[0] for child in children}
    assert os.listdir(cache) == [printed.split()[0]]


def test_a_model_with_custom_operators_loads_as_before(cache, caplog):
    model = build("y = com.microsoft.Twice(x)", FEEDS)
    caplog.set_level(logging.INFO, "ortpy")
    for factor in (2, 3):

        def register(options, factor=factor):
            options.add_custom_operator("com.microsoft", "Twice", lambda x: x * factor)

        assert_same(load(model, change=register).run(None, FEEDS)[0], f32(X * factor))
    assert "not cached" in caplog.text and not entries(cache)


def test_a_bad_limit_is_named(monkeypatch):
    monkeypatch.setenv("ORTPY_CACHE_LIMIT_MB", "1 GB")
    with pytest.raises(ortpy.InvalidArgument, match="ORTPY_CACHE_LIMIT_MB"):
        load()
