"""Sequences and optionals."""

import numpy as np
import pytest
from support import build, check, i64, load, rand, steps

import ortpy


def has_sequences(session):
    return any("Sequence" in op for op in steps(session))


@pytest.mark.parametrize("position", [0, 1, -1, -2])
@pytest.mark.parametrize(
    ("split", "keepdims"), [(None, 0), (None, 1), (i64(3), 1), (i64([1, 4, 2]), 1)], ids=str
)
def test_part_of_a_split_needs_no_sequence(split, keepdims, position):
    consts = {"at": i64(position)} | ({} if split is None else {"split": split})
    inputs = "x" if split is None else "x, split"
    body = f"s = SplitToSequence<axis=-1, keepdims={keepdims}>({inputs})  y = SequenceAt(s, at)"
    feeds = {"x": rand(2, 7)}
    check(body, feeds, consts=consts)
    assert not has_sequences(load(build(body, feeds, consts=consts)))


@pytest.mark.parametrize("new_axis", [0, 1])
def test_fixed_list_needs_no_sequence(new_axis):
    body = f"""
        empty = SequenceEmpty()
        one = SequenceInsert(empty, a)
        two = SequenceInsert(one, b)
        y = ConcatFromSequence<axis=-1, new_axis={new_axis}>(two)
    """
    assert not has_sequences(check(body, {"a": rand(2, 3), "b": rand(2, 3, seed=1)}))


@pytest.mark.parametrize("dtype", [np.float32, np.float16, np.int64])
def test_sequence_keeps_values_that_later_steps_could_overwrite(dtype):
    body = """
        empty = SequenceEmpty<dtype={dtype}>()
        last, all = Loop<body = step (int64 i, bool go, {name} s, seq({name}) list)
                             => (bool go, {name} t, seq({name}) longer) {{
            longer = SequenceInsert(list, s, zero)
            t = Add(s, x)
        }}>(trips, "", x, empty)
        shorter = SequenceErase(all)
        y = ConcatFromSequence<axis=0, new_axis=1>(shorter)
    """
    code, name = {np.float32: (1, "float"), np.float16: (10, "float16")}.get(dtype, (7, "int64"))
    x = np.arange(3).astype(dtype)
    want = np.stack([4 * x, 3 * x, 2 * x])
    check(body.format(dtype=code, name=name), {"x": x, "trips": i64(4)}, want, {"zero": i64(0)})


def test_sequence_map_reads_outer_values():
    body = """
        rows = SplitToSequence(x)
        mapped = SequenceMap<body = each (float row, float g) => (float z) {
            t = Mul(row, g)
            z = Add(t, offset)
        }>(rows, gain)
        y = ConcatFromSequence<axis=0>(mapped)
    """
    x, gain, offset = rand(3, 2), rand(2), rand(2, seed=1)
    check(body, {"x": x, "gain": gain, "offset": offset}, x * gain + offset)


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("s = SequenceConstruct(x, x)  y = SequenceAt(s, five)", "position is 5.*has 2"),
        ("s = SequenceEmpty()  y = SequenceErase(s)", "has 0"),
        ("y = SequenceConstruct(x, five)", "float32 and int64"),
        ("y = SplitToSequence(x, sizes)", r"3 cannot be split into parts of \[1, 1\]"),
        ("y = SequenceLength(x)", "must be a sequence"),
        ("o = Optional<type=float[3]>()  y = OptionalGetElement(o)", "is empty"),
    ],
)
def test_misuse_is_explained(body, message):
    feeds = {"x": rand(3)}
    with pytest.raises(ortpy.InvalidArgument, match=message):
        load(build(body, feeds, consts={"five": i64(5), "sizes": i64([1, 1])})).run(None, feeds)
