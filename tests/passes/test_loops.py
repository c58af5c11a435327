import numpy as np
import pytest
from support import assert_same, build, check, f32, i64, load, rand

import ortpy


def body_steps(session, part="body"):
    (kernel,) = [kernel for kernel in session._program.kernels if hasattr(kernel, "body")]
    return [label.op for label in getattr(kernel, part).labels]


@pytest.mark.parametrize("trips", [0, 1, 3])
def test_carried_weights_become_constants(trips):
    body = """
        same, y, all = Loop<body = step (int64 i, bool go, float[8, 8] w, float[2, 8] h)
                => (bool go, float[8, 8] w2, float[2, 8] h2, float[2, 8] a) {
            w2 = Identity(w)
            t = Transpose(w)
            a = MatMul(h, t)
            h2 = Tanh(a)
        }>(n, "", w0, x)
    """
    feeds = {"n": i64(trips), "x": rand(2, 8)}
    session = check(body, feeds, consts={"w0": rand(8, 8)}, outputs=("same", "y", "all"))
    assert "ortpy.Linear" in body_steps(session) and "Transpose" not in body_steps(session)


def test_a_scan_hands_unchanged_state_through():
    body = """
        same, y = Scan<num_scan_inputs = 1, body = step (float[4, 3] w, float[4] row)
                => (float[4, 3] w2, float[3] a) {
            w2 = Identity(w)
            e = Exp(w)
            a = MatMul(row, e)
        }>(w0, x)
    """
    session = check(body, {"w0": rand(4, 3), "x": rand(5, 4)}, outputs=("same", "y"))
    assert body_steps(session, "prologue") == ["Exp"]
    check(body, {"w0": rand(4, 3), "x": rand(5, 4)}, {"same": rand(4, 3)})


def test_swapped_state_is_not_unchanged():
    body = """
        y, z = Loop<body = step (int64 i, bool go, float a, float b)
                => (bool go, float b, float a) {
            unused = Neg(a)
        }>(n, "", p, q)
    """
    check(body, {"n": i64(3), "p": rand(2), "q": rand(3)}, {"y": rand(3), "z": rand(2)})


def test_an_invariant_step_runs_only_if_the_body_does():
    body = """
        y = Loop<body = step (int64 i, bool go, float s) => (bool go, float t) {
            [pick] row = Gather(x, k)
            t = Add(s, row)
        }>(n, "", start)
    """
    feeds = {"n": i64(3), "x": rand(4, 5), "k": i64(1), "start": rand(5)}
    session = check(body, feeds)
    assert body_steps(session, "prologue") == ["Gather"] and body_steps(session) == ["Add"]
    assert_same(session.run(None, feeds | {"n": i64(0), "k": i64(9)})[0], rand(5))
    with pytest.raises(ortpy.InvalidArgument, match="pick"):
        session.run(None, feeds | {"k": i64(9)})


def test_random_steps_stay_in_the_body():
    body = """
        y = Loop<body = step (int64 i, bool go) => (bool go, float noise) {
            noise = RandomUniformLike(x)
        }>(n, "")
    """
    feeds = {"n": i64(2), "x": rand(9)}
    (y,) = load(build(body, feeds)).run(None, feeds)
    assert (y[0] != y[1]).any()


def test_a_sequence_grows_in_place_only_where_nobody_else_reads_it():
    body = """
        first = SequenceConstruct(x)
        grown = Loop<body = step (int64 i, bool go, seq(float) s) => (bool go, seq(float) t) {
            last = SequenceAt(s, minus_one)
            twice = Add(last, last)
            t = SequenceInsert(s, twice)
        }>(n, "", first)
        shorter = SequenceErase(grown)
        y = ConcatFromSequence<axis = 0>(grown)
        z = ConcatFromSequence<axis = 0>(shorter)
        count = SequenceLength(first)
    """
    want = {"y": f32([1, 2, 4, 8]), "z": f32([1, 2, 4]), "count": np.int64(1)}
    check(body, {"n": i64(3), "x": f32([1])}, want, {"minus_one": i64(-1)})
