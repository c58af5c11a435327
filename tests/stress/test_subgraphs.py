"""If, Loop and Scan: values from outer scopes, trip counts and directions."""

import numpy as np
import pytest
from support import build, check, f32, i64, load, rand
from support.messages import assert_mentions, error_of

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
