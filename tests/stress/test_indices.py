"""Indices count from the end when negative; outside the range the error says where and what."""

import numpy as np
import pytest
from support import assert_same, build, check, f32, i64, load, rand
from support.messages import assert_mentions, error_of

SIZE = 37
VALID_RANGE = (SIZE, SIZE - 1)

# Operator: shape of the indices and of the updates (if any), for data of (SIZE, 2).
SHAPES = {
    "Gather": ((1,), None),
    "GatherElements": ((1, 2), None),
    "GatherND": ((1, 1), None),
    "ScatterElements": ((1, 2), (1, 2)),
    "ScatterND": ((1, 1), (1, 2)),
}


def lookup(op, index):
    """A session with one indexing node, and feeds that address row `index`."""
    index_shape, update_shape = SHAPES[op]
    feeds = {"data": rand(SIZE, 2), "at": np.full(index_shape, index, np.int64)}
    if update_shape:
        feeds["updates"] = rand(*update_shape)
    body = f"[table_access] y = {op}({', '.join(feeds)})"
    return load(build(body, feeds)), feeds


@pytest.mark.parametrize("op", SHAPES)
def test_lowest_valid_index_is_the_first_row(op):
    session, feeds = lookup(op, -SIZE)
    data = feeds["data"]
    want = np.concatenate([feeds["updates"], data[1:]]) if "updates" in feeds else data[:1]
    assert_same(session.run(None, feeds)[0], want)


@pytest.mark.parametrize("op", SHAPES)
def test_index_past_the_end_names_node_value_and_range(op):
    session, feeds = lookup(op, 4321)
    assert_mentions(error_of(lambda: session.run(None, feeds)), "table_access", 4321, VALID_RANGE)


def test_index_equal_to_the_size_is_refused_and_the_session_still_works():
    session, feeds = lookup("Gather", SIZE)
    assert_mentions(error_of(lambda: session.run(None, feeds)), "table_access", SIZE)
    feeds["at"] = i64([SIZE - 1])
    assert_same(session.run(None, feeds)[0], feeds["data"][-1:])


def test_gather_elements_with_indices_smaller_than_the_data():
    data, at = rand(4, 5), i64([[4, 0, -1], [2, 2, 1]])
    want = np.take_along_axis(data[:2], at, 1)
    check("y = GatherElements<axis=1>(data, at)", {"data": data, "at": at}, want)


def test_scatter_nd_with_row_column_pairs():
    data, at, updates = rand(3, 4), i64([[0, 3], [2, -4], [-2, 1]]), f32([10, 20, 30])
    want = data.copy()
    want[at[:, 0], at[:, 1]] = updates
    check("y = ScatterND(data, at, updates)", {"data": data, "at": at, "updates": updates}, want)


def test_scatter_nd_add_counts_every_duplicate_with_several_threads():
    at = np.random.default_rng(0).integers(0, 4, (60_000, 1))
    feeds = {"data": f32(np.zeros((4, 16))), "at": at, "updates": f32(np.ones((len(at), 16)))}
    want = f32(np.tile(np.bincount(at[:, 0])[:, None], 16))
    model = build('y = ScatterND<reduction="add">(data, at, updates)', feeds)
    session = load(model, threads=4)
    for _ in range(10):
        assert_same(session.run(None, feeds)[0], want, tol=0)
