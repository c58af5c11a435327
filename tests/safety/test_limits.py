"""The limits that docs/safety.md states: up to each a model runs, and past it comes a refusal."""

import numpy as np
import onnx
import pytest
from safety.models import FILLED, nested_branches, network_feeds
from support import assert_same, build, f32, i64, load, rand, steps

import ortpy
from ortpy.compiler.graph import reader
from ortpy.runtime.system import memory_quota


def limited(model, limit):
    options = ortpy.SessionOptions()
    options.memory_limit = limit
    return ortpy.InferenceSession(model, options)


def test_rank():
    x = rand(*[1] * 15, 2)
    assert_same(load(build("y = Neg(x)", {"x": x})).run(None, {"x": x})[0], -x)
    with pytest.raises(ortpy.InvalidGraph, match="limit of 16"):
        load(build("y = Neg(x)", {"x": x[None]}))
    with pytest.raises(ortpy.InvalidArgument, match="16"):
        load(build("y = Unsqueeze(x, at)", {"x": x}, consts={"at": i64([0])})).run(None, {"x": x})


def test_nesting():
    feeds = {**network_feeds(2), "flag": np.array(True)}
    assert_same(load(nested_branches(32, "y = Abs(x)")).run(None, feeds)[0], np.abs(feeds["x"]))
    with pytest.raises(ortpy.InvalidGraph, match="more than 32 deep"):
        load(nested_branches(33, "y = Abs(x)"))


def test_functions_that_double_at_each_level_are_refused_before_they_are_inlined(monkeypatch):
    model = build("y = f.F30(x)", {"x": f32([1])})
    for level in range(31):
        op = f"f.F{level - 1}" if level else "Neg"
        text = f'<domain: "f"> F{level} (a) => (c) {{ b = {op}(a)  c = {op}(b) }}'
        model.functions.append(onnx.parser.parse_function(text))
    monkeypatch.delattr(reader.GraphReader, "inline")
    with pytest.raises(ortpy.InvalidGraph, match="more than 2,000,000 nodes"):
        load(model)


@pytest.mark.parametrize(("count", "is_folded"), [(1 << 20, True), (1 << 21, False)])
def test_growth_of_folded_constants(count, is_folded):
    session = load(build("y = ConstantOfShape(count)", {}, consts={"count": i64([count])}))
    assert (steps(session) == []) == is_folded
    assert session.run(None, {})[0].shape == (count,)


def test_constant_that_doubles_at_each_node_is_not_folded_for_ever():
    body = "\n".join(f"v{i + 1} = Concat<axis=0>(v{i}, v{i})" for i in range(50))
    session = limited(build(body, {}, ["v50"], {"v0": f32([1])}), 1 << 26)
    with pytest.raises(ortpy.RuntimeException, match="memory limit"):
        session.run(None, {})


@pytest.mark.parametrize(
    ("shape", "error", "message"),
    [
        ([1 << 40], ortpy.RuntimeException, "memory limit"),
        ([1 << 32, 1 << 32], ortpy.InvalidArgument, "too large"),
        ([0, 1 << 62, 4], ortpy.InvalidArgument, "too large"),
    ],
)
def test_tensor_size(shape, error, message):
    session = load(build(FILLED, {"count": i64([1])}, dynamic=True))
    with pytest.raises(error, match=message):
        session.run(None, {"count": i64(shape)})
    assert_same(session.run(None, {"count": i64([2])})[0], f32([1, 1]))


def test_memory_that_a_sequence_held_stops_counting_once_it_is_freed():
    body = """y = Loop<body = turn (int64 i, bool go, float[N] a) => (bool on, float[N] c) {
        on = Identity(go)
        b = Neg(a)
        pair = SequenceConstruct(b, b)
        at = Mod(i, two)
        c = SequenceAt(pair, at)
    }>(trips, "", x)"""
    x = rand(1000)
    model = build(body, {"x": x}, consts={"trips": i64(500), "two": i64(2)})
    assert_same(limited(model, 10 * x.nbytes).run(None, {"x": x})[0], x)


@pytest.mark.parametrize(
    ("line", "files", "quota"),
    [
        ("0::/a/b", {"a/memory.max": "4096", "a/b/memory.max": "max"}, 4096),
        ("0::/", {"memory.max": "max"}, np.inf),
        ("4:memory:/a", {"memory/a/memory.limit_in_bytes": "8192"}, 8192),
    ],
)
def test_memory_quota_of_a_container(tmp_path, line, files, quota):
    for name, text in {**files, "cgroup": line}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{text}\n")
    assert memory_quota(str(tmp_path), str(tmp_path / "cgroup")) == quota
