"""If, Loop and Scan."""

import signal
import threading

import numpy as np
import pytest
from support import build, check, f32, i64, load, rand, steps
from support.facts import check_facts
from support.messages import assert_mentions, error_of

import ortpy
from ortpy.runtime.settings import Tuning

TRUE = np.array(True)
BRANCHES = """
    y = If<then_branch = yes () => (float a) { a = Add(x, w) },
           else_branch = no () => (float b) { b = Mul(x, x) }>(flag)
"""
ENDLESS = """
    y = Loop<body = step (int64 i, bool go, float s) => (bool go, float t) {
        t = Neg(s)
    }>("", "", x)
"""


@pytest.mark.parametrize("flag", [True, False])
def test_if_with_a_known_condition_is_inlined(flag):
    x, w = rand(3), rand(3, seed=1)
    session = check(BRANCHES, {"x": x}, x + w if flag else x * x, {"w": w, "flag": np.array(flag)})
    assert "If" not in steps(session)


def test_constant_captures_are_not_passed():
    x, w = rand(3), rand(3, seed=1)
    session = check(BRANCHES, {"x": x, "flag": TRUE}, x + w, {"w": w})
    assert [operand.name for operand in session._program.labels[0].operands] == ["flag", "x"]


def test_branch_that_cannot_be_taken_need_not_fit_the_shapes():
    body = """
        length = Shape<start=1>(x)
        is_one = Equal(length, one)
        y = If<then_branch = yes () => (float a) { a = Squeeze(x, one) },
               else_branch = no () => (float b) { b = Identity(x) }>(is_one)
    """
    check(body, {"x": rand(2, 3)}, rand(2, 3), {"one": i64([1])})
    check(body, {"x": rand(2, 1)}, rand(2, 1)[:, 0], {"one": i64([1])})


def test_condition_must_be_one_value():
    feeds = {"x": rand(3), "w": rand(3), "flag": np.array([True, False])}
    with pytest.raises(ortpy.InvalidArgument, match=r"one value, but is bool\[2\]"):
        load(build(BRANCHES, feeds)).run(None, feeds)


@pytest.mark.parametrize("trips", [0, 1, 5])
def test_carried_value_may_grow(trips):
    body = """
        grown, sizes = Loop<body = step (int64 i, bool go, float s) => (bool go, float t, int64 n) {
            t = Concat<axis=0>(s, x)
            n = Size(s)
        }>(trips, "", x)
        y = Shape(grown)
    """
    feeds, want = {"x": rand(2, 3), "trips": i64(trips)}, i64([2 + 2 * trips, 3])
    check(body, feeds, {"y": want, "sizes": 6 + 6 * np.arange(trips)})
    check_facts(build(body, feeds, ["y", "sizes"]), feeds, Tuning())


def test_carried_value_may_change_rank_or_places():
    body = """
        a, b, c = Loop<body = step (int64 i, bool go, float p, float q, float r)
                           => (bool go, float q, float p, float t) {
            t = Unsqueeze(r, zero)
        }>(trips, "", x, z, x)
        y = Shape(a)
    """
    x, z = rand(2), rand(3)
    want = {"y": i64([3]), "b": x, "c": x[None, None, None]}
    check(body, {"x": x, "z": z, "trips": i64(3)}, want, {"zero": i64([0])})


def test_shape_that_the_body_keeps_is_known_outside():
    body = """
        z = Loop<body = step (int64 i, bool go, float s) => (bool go, float t) {
            first = Less(i, trips)
            t = If<then_branch = yes () => (float a) { a = Add(s, x) },
                   else_branch = no () => (float b) { b = Neg(s) }>(first)
        }>(trips, "", x)
        y = Shape(z)
    """
    assert steps(load(build(body, {"x": rand(2, 3), "trips": i64(3)}))) == []


@pytest.mark.parametrize("limit", [0, 1, 16, 17, 100])
def test_while_loop_stacks_any_number_of_entries(limit):
    body = """
        start = Less(zero, limit)
        y = Loop<body = step (int64 i, bool go) => (bool more, int64[2] entry) {
            next = Add(i, one)
            more = Less(next, limit)
            entry = Mul(i, pair)
        }>("", start)
    """
    consts = {"zero": i64(0), "one": i64(1), "pair": i64([1, -1])}
    check(body, {"limit": i64(limit)}, np.arange(limit)[:, None] * consts["pair"], consts)


def test_nested_bodies_read_every_outer_scope():
    body = """
        y = Loop<body = outer (int64 i, bool go, float s) => (bool go, float t) {
            doubled = Add(s, s)
            t = Loop<body = inner (int64 j, bool on, float u) => (bool on, float v) {
                same = Equal(i, j)
                v = If<then_branch = yes () => (float a) { a = Add(u, doubled) },
                       else_branch = no () => (float b) { b = Sum(u, x, w) }>(same)
            }>(trips, "", s)
        }>(trips, "", x)
    """
    x = want = rand(4)
    for _ in range(3):
        want = 3 * want + 2 * (x + 1)
    check(body, {"x": x, "trips": i64(3)}, want, {"w": f32(1)})


def test_strings_are_stacked():
    body = 'y = Loop<body = step (int64 i, bool go) => (bool go, string x) {}>(trips, "")'
    x = np.array(["a", "é"], object)
    check(body, {"x": x, "trips": i64(20)}, np.tile(x, (20, 1)))


def test_scan_output_that_changes_shape_is_refused():
    body = """y = Loop<body = step (int64 i, bool go) => (bool go, int64 r) {
        r = Range(zero, i, one) }>(trips, "")"""
    feeds = {"trips": i64(3)}
    session = load(build(body, feeds, consts={"zero": i64(0), "one": i64(1)}))
    with pytest.raises(ortpy.InvalidArgument, match=r"shape \[0\] became int64\[1\]"):
        session.run(None, feeds)


def test_body_with_too_few_inputs_is_refused():
    body = 'y = Loop<body = step (int64 i, bool go) => (bool go, float x) {}>("", "", x)'
    with pytest.raises(ortpy.InvalidGraph, match="takes 2 inputs, but is given 3"):
        load(build(body, {"x": rand(1)}))


def test_terminate_stops_an_endless_loop():
    feeds, options = {"x": rand(1)}, ortpy.RunOptions()
    session = load(build(ENDLESS, feeds))
    threading.Timer(0.05, setattr, (options, "terminate", True)).start()
    with pytest.raises(ortpy.Fail, match="terminate"):
        session.run(None, feeds, options)


def test_ctrl_c_stops_an_endless_loop():
    session = load(build(ENDLESS, {"x": rand(1)}))
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt):
            threading.Timer(0.05, signal.raise_signal, [signal.SIGINT]).start()
            session.run(None, {"x": rand(1)})
    finally:
        signal.signal(signal.SIGINT, previous)


@pytest.mark.parametrize("seed", range(24))
def test_scan_along_any_axes(seed):
    rng = np.random.default_rng(seed)
    x = rand(*rng.integers(seed % 3 > 0, 5, 3))
    (axis, out_axis), (backwards, out_backwards) = rng.integers(-3, 3, 2), rng.integers(0, 2, 2)
    rows = np.moveaxis(x, axis, 0)[:: -1 if backwards else 1]
    sums = np.moveaxis(np.cumsum(rows, 0)[:: -1 if out_backwards else 1], 0, out_axis)
    body = f"""
        y, sums = Scan<
            num_scan_inputs=1, scan_input_axes=[{axis}], scan_output_axes=[{out_axis}],
            scan_input_directions=[{backwards}], scan_output_directions=[{out_backwards}],
            body = step (float s, float row) => (float t, float{list(rows.shape[1:])} u) {{
                t = Add(s, row)
                u = Identity(t)
            }}
        >(zero, x)
    """
    feeds = {"x": x, "zero": np.zeros(rows.shape[1:], np.float32)}
    check(body, feeds, {"y": rows.sum(0), "sums": sums})


def test_scan_inputs_of_different_lengths_are_refused():
    body = """y = Scan<num_scan_inputs=2, body = step (float p, float q) => (float r) {
        r = Add(p, q) }>(a, b)"""
    feeds = {"a": rand(3), "b": rand(4)}
    with pytest.raises(ortpy.InvalidArgument, match="lengths 3 and 4"):
        load(build(body, feeds)).run(None, feeds)


@pytest.mark.parametrize("backwards", [0, 1])
def test_scan_of_opset_8_takes_a_batch_with_lengths(backwards):
    body = f"""
        y, sums = Scan<num_scan_inputs=1, directions=[{backwards}],
                       body = step (float[2] s, float[2] row) => (float[2] t, float[2] u) {{
            t = Add(s, row)
            u = Mul(t, gain)
        }}>(lengths, start, x)
    """
    feeds = {"lengths": i64([4, 1, 3]), "start": rand(3, 2), "x": rand(3, 4, 2), "gain": rand(2)}
    check(body, feeds, opset=8, outputs=["y", "sums"])


RUNNING_SUM = """
    y, history = Loop<body = step (int64 i, bool go, float[3] total)
                              => (bool more, float[3] next, float[3] seen) {
        more = Identity(go)
        next = Add(total, increment)
        seen = Identity(total)
    }>(trips, start, x)
"""


@pytest.mark.parametrize("flag", [True, False])
def test_initializer_used_only_inside_a_branch(flag):
    body = """
        y = If<then_branch = yes () => (float[3] a) { a = Add(x, offset) },
               else_branch = no () => (float[3] b) { b = Mul(x, gain) }>(flag)
    """
    x, consts = rand(3), {"offset": rand(3, seed=1), "gain": rand(3, seed=2)}
    want = x + consts["offset"] if flag else x * consts["gain"]
    check(body, {"x": x, "flag": np.array(flag)}, want, consts)


def test_outer_initializer_is_a_shape_both_outside_and_inside_a_branch():
    body = """
        z = Reshape(x, shape)
        y = If<then_branch = yes () => (float[2,3] a) { n = Neg(x)  a = Reshape(n, shape) },
               else_branch = no () => (float[2,3] b) { b = Reshape(x, shape) }>(flag)
    """
    x = rand(6)
    want = {"y": -x.reshape(2, 3), "z": x.reshape(2, 3)}
    check(body, {"x": x, "flag": np.array(True)}, want, {"shape": i64([2, 3])})


@pytest.mark.parametrize("flag", [True, False])
def test_constant_branches_may_use_the_same_local_name(flag):
    body = """
        y = If<then_branch = yes () => (float[1] a) {
                   c = Constant<value = float[1] {3}>()  a = Neg(c) },
               else_branch = no () => (float[1] b) {
                   c = Constant<value = float[1] {8}>()  b = Neg(c) }>(flag)
    """
    check(body, {"flag": np.array(flag)}, f32([-3 if flag else -8]))


@pytest.mark.parametrize("trips", [0, 4])
def test_loop_records_the_state_before_each_update(trips):
    x, increment = rand(3), f32([1, 2, 3])
    want = {"y": x + trips * increment, "history": x + f32(np.arange(trips))[:, None] * increment}
    consts = {"increment": increment, "start": np.array(True)}
    check(RUNNING_SUM, {"x": x, "trips": i64(trips)}, want, consts)


def test_scan_over_a_reversed_input():
    body = """
        y, sums = Scan<num_scan_inputs=1, scan_input_directions=[1],
                       body = step (float[2] total, float[2] row) => (float[2] next, float[2] out) {
            next = Add(total, row)
            out = Mul(next, gain)
        }>(zero, x)
    """
    x, gain = rand(5, 2), f32([2, -1])
    want = {"y": x.sum(0), "sums": np.cumsum(x[::-1], 0) * gain}
    check(body, {"x": x}, want, {"zero": f32([0, 0]), "gain": gain})


def test_error_inside_a_loop_names_the_inner_node():
    body = """
        y = Loop<body = step (int64 i, bool go) => (bool more, float row) {
            more = Identity(go)
            id = Gather(ids, i)
            [embedding] row = Gather(table, id)
        }>(trips, start)
    """
    feeds = {"ids": i64([1, 875])}
    consts = {"table": rand(23), "trips": i64(2), "start": np.array(True)}
    model = build(body, feeds, consts=consts)
    assert_mentions(error_of(lambda: load(model).run(None, feeds)), "embedding", 875, (22, 23))
