"""Gathers, scatters and NonZero, against numpy."""

import numpy as np
import pytest
from support import INT64_MIN, assert_same, build, check, f32, i64, load, rand, reference_answer
from support.messages import assert_mentions, error_of

import ortpy

TYPES = [np.uint8, np.int16, np.float32, np.int64, np.complex128, object]
NUMBERS = [np.int8, np.uint16, np.int32, np.uint64, np.float32, np.float64, np.bool_]
UFUNCS = {"add": np.add, "mul": np.multiply, "max": np.maximum, "min": np.minimum}


def values(rng, shape, dtype):
    numbers = np.asarray(rng.integers(-100, 100, shape))
    if dtype is np.bool_:
        return np.asarray(numbers > 0)
    return (numbers.astype(str) if dtype is object else numbers).astype(dtype)


def indices(rng, limit, shape):
    return np.asarray(rng.integers(-limit, limit, shape), rng.choice([np.int32, np.int64]))


def random_data(seed, types=TYPES):
    rng = np.random.default_rng(seed)
    shape = rng.choice([1, 2, 3, 9], rng.integers(1, 5))
    return rng, values(rng, shape, types[seed % len(types)]), int(rng.integers(len(shape)))


def element_indices(rng, data, axis):
    shape = [rng.integers(1, size + 1) for size in data.shape]
    shape[axis] = rng.integers(0, 12)
    return indices(rng, data.shape[axis], shape)


def element_positions(at, axis):
    positions = list(np.indices(at.shape))
    positions[axis] = at
    return tuple(positions)


def tuples(rng, limits, shape):
    return np.stack([indices(rng, limit, shape) for limit in limits], -1)


def scattered(data, positions, updates, reduction):
    result = data.copy()
    if reduction == "none":
        result[positions] = updates
    else:
        UFUNCS[reduction].at(result, positions, updates)
    return result


@pytest.mark.parametrize("seed", range(48))
def test_gathers(seed):
    rng, data, axis = random_data(seed)
    at = indices(rng, data.shape[axis], rng.integers(0, 4, seed % 3))
    want = np.asarray(np.take(data, at, axis), data.dtype)
    check(f"y = Gather<axis={axis}>(x, at)", {"x": data, "at": at}, want)

    at = element_indices(rng, data, axis)
    want = data[element_positions(at, axis)]
    check(f"y = GatherElements<axis={axis - data.ndim}>(x, at)", {"x": data, "at": at}, want)

    lead = rng.integers(0, axis + 1)
    at = tuples(rng, data.shape[lead : axis + 1], (*data.shape[:lead], 3))
    want = data[(*np.indices(at.shape[:-1])[:lead], *np.moveaxis(at, -1, 0))]
    check(f"y = GatherND<batch_dims={lead}>(x, at)", {"x": data, "at": at}, want, opset=29)


@pytest.mark.parametrize("reduction", ["none", *UFUNCS])
@pytest.mark.parametrize("seed", range(14))
def test_scatters(seed, reduction):
    types = TYPES if reduction == "none" else NUMBERS
    rng, data, axis = random_data(seed, types)
    at = element_indices(rng, data, axis)
    updates = values(rng, at.shape, types[seed % len(types)])
    want = scattered(data, element_positions(at, axis), updates, reduction)
    body = f'y = ScatterElements<axis={axis}, reduction="{reduction}">(x, at, u)'
    check(body, {"x": data, "at": at, "u": updates}, want)

    at = tuples(rng, data.shape[: axis + 1], (2, 3))
    updates = values(rng, (2, 3, *data.shape[axis + 1 :]), types[seed % len(types)])
    want = scattered(data, tuple(np.moveaxis(at, -1, 0)), updates, reduction)
    body = f'y = ScatterND<reduction="{reduction}">(x, at, u)'
    check(body, {"x": data, "at": at, "u": updates}, want, opset=29)


@pytest.mark.parametrize("shape", [(700, 333), (2, 500, 301), (3, 70000), (70000, 3)])
def test_large_inputs_along_every_axis(shape):
    rng = np.random.default_rng(0)
    data = values(rng, shape, np.float32)
    for axis, limit in enumerate(shape):
        at = indices(rng, limit, shape)
        feeds, positions = {"x": data, "at": at}, element_positions(at, axis)
        check(f"y = GatherElements<axis={axis}>(x, at)", feeds, data[positions])
        body = f't = Neg(x) y = ScatterElements<axis={axis}, reduction="add">(t, at, x)'
        check(body, feeds, scattered(-data, positions, data, "add"))


def test_long_slices_that_meet_are_all_added():
    rng = np.random.default_rng(0)
    data, updates = values(rng, (9, 300), np.float32), values(rng, (900, 300), np.float32)
    at = indices(rng, 9, (900, 1))
    want = scattered(data, at[:, 0], updates, "add")
    check('y = ScatterND<reduction="add">(x, at, u)', {"x": data, "at": at, "u": updates}, want)


@pytest.mark.parametrize("reduction", ["max", "min"])
def test_extremes_keep_nan(reduction):
    feeds = {"x": f32([np.nan, 1]), "at": i64([0, 1, 1]), "u": f32([2, np.nan, 3])}
    check(f'y = ScatterElements<reduction="{reduction}">(x, at, u)', feeds, f32([np.nan] * 2))


@pytest.mark.parametrize(
    ("reduction", "dtype"), [("mean", np.int8), ("mean", np.float32), ("mul", np.complex64)]
)
def test_reductions_in_numpy(reduction, dtype):
    data = values(np.random.default_rng(0), (2, 2), dtype)
    feeds = {"x": data, "at": i64([[0, -1], [0, 1]]), "u": data.T.copy()}
    body = f'y = ScatterElements<reduction="{reduction}">(x, at, u)'
    check(body, feeds, reference_answer, opset=29)
    feeds["u"] = data[0]
    check(f'y = ScatterND<reduction="{reduction}">(x, at, u)', feeds, reference_answer, opset=29)


@pytest.mark.parametrize("value", [10, -11, 1 << 32, INT64_MIN])
@pytest.mark.parametrize(
    "node",
    [
        "Gather<axis=1>(x, at)",
        "GatherElements<axis=1>(x, at)",
        "GatherND(x, at)",
        "ScatterElements<axis=1>(x, at, grid)",
        "ScatterND(x, at, row)",
        'ScatterElements<axis=1, reduction="mean">(x, at, grid)',
        'ScatterND<reduction="mean">(x, at, row)',
    ],
)
def test_bad_index_is_reported_with_its_position_and_range(node, value):
    at = np.zeros((57, 2), np.int64)
    at[12, 1] = value
    feeds = {"x": rand(57, 10), "at": at, "grid": rand(57, 2), "row": rand(57)}
    with pytest.raises(ortpy.errors.InvalidArgument) as caught:
        load(build(f"[lookup] y = {node}", feeds, opset=29)).run(None, feeds)
    assert (
        f"'lookup': indices[12, 1] is {value}, but axis 1 of data has 10 entries (valid: -10 to 9)"
    ) in str(caught.value)


@pytest.mark.parametrize("dtype", [np.int32, np.int64])
@pytest.mark.parametrize("axis", [0, 1])
def test_bad_index_in_any_lane_of_a_long_row(axis, dtype):
    feeds = {"x": rand(37, 37), "at": np.zeros((37, 37), dtype)}
    session = load(build(f"y = GatherElements<axis={axis}>(x, at)", feeds))
    for column in range(37):
        value = [37, -38, np.iinfo(dtype).min, np.iinfo(dtype).max // 2 + 1][column % 4]
        at = feeds["at"].copy()
        at[5, column] = value
        with pytest.raises(ortpy.errors.InvalidArgument, match=rf"\[5, {column}\] is {value},"):
            session.run(None, {**feeds, "at": at})


@pytest.mark.parametrize(
    ("node", "data_shape", "at", "message"),
    [
        ("Gather(x, at)", (0, 2), [0], "has 0 entries"),
        ("Gather(x, at)", (3,), 3, "indices is 3"),
        ("GatherElements(x, at)", (0,), [0], "has 0 entries"),
        ("GatherElements(x, at)", (2, 1), [[0, 0]], "data only 1"),
        ("GatherND(x, at)", (2,), [[0, 0]], "does not hold tuples"),
        ("ScatterElements(x, at, u)", (0,), [0], "has 0 entries"),
        ("ScatterElements(x, at, u)", (2,), [0, 1], "must have the shape [2]"),
        ("ScatterND(x, at, u)", (0,), [[0]], "data is empty"),
    ],
)
def test_operands_that_do_not_fit(node, data_shape, at, message):
    feeds = {"x": rand(*data_shape), "at": i64(at), "u": rand(1)}
    with pytest.raises(ortpy.errors.InvalidArgument) as caught:
        load(build(f"y = {node}", feeds)).run(None, feeds)
    assert message in str(caught.value)


@pytest.mark.parametrize("dtype", [*NUMBERS, np.float16, np.complex64, np.complex128])
@pytest.mark.parametrize("shape", [(0, 2), (13,), (3, 1, 11), (50, 41, 33)])
def test_non_zero(shape, dtype):
    rng = np.random.default_rng(0)
    x = values(rng, shape, dtype) * (rng.random(shape) < 0.2)  # floats get -0.0 too
    check("y = NonZero(x)", {"x": x}, i64(np.nonzero(x)))


def test_non_zero_of_a_scalar_and_of_strings():
    check("y = NonZero(x)", {"x": f32(2)}, np.zeros((0, 1), np.int64))
    check("y = NonZero(x)", {"x": np.array(["", "a", "0"], object)}, i64([[1, 2]]))


@pytest.mark.parametrize("axis", [None, 0, -1])
def test_compress(axis):
    x, keep = rand(4, 5), np.array([True, False, True])
    attrs = "" if axis is None else f"<axis={axis}>"
    check(f"y = Compress{attrs}(x, keep)", {"x": x, "keep": keep}, np.compress(keep, x, axis))


SIZE = 37


VALID_RANGE = (SIZE, SIZE - 1)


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
