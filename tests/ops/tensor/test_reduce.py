"""Reductions, extremes, TopK, running totals and softmax."""

import numpy as np
import pytest
from support import assert_same, build, check, f32, i64, load, rand
from support.oracles import softmax

from ortpy import errors

SHAPES = [(), (1,), (67,), (3, 1, 17), (9, 130), (2, 19, 3, 5), (3, 0, 4), (300, 33), (2, 3, 1100)]


def extreme(function, lowest):
    def fold(x, **where):
        limits = (-np.inf, np.inf) if x.dtype.kind == "f" else (False, True)
        if x.dtype.kind in "iu":
            limits = (np.iinfo(x.dtype).min, np.iinfo(x.dtype).max)
        return function(x, initial=limits[not lowest], **where)

    return fold


FOLDS = {
    "Sum": np.sum,
    "Mean": lambda x, **where: np.sum(x, **where) / np.sum(np.ones(x.shape), **where),
    "Prod": np.prod,
    "Max": extreme(np.max, lowest=True),
    "Min": extreme(np.min, lowest=False),
    "L1": lambda x, **where: np.sum(abs(x), **where),
    "L2": lambda x, **where: np.sqrt(np.sum(x * x, **where)),
    "SumSquare": lambda x, **where: np.sum(x * x, **where),
    "LogSum": lambda x, **where: np.log(np.sum(x, **where)),
    "LogSumExp": lambda x, **where: np.log(np.sum(np.exp(x), **where)),
}


def run(body, outputs=("y",), opset=21, threads=2, **feeds):
    results = load(build(body, feeds, outputs, opset=opset), threads).run(None, feeds)
    return results[0] if len(results) == 1 else results


@pytest.mark.parametrize("kind", FOLDS)
@pytest.mark.parametrize("dtype", ["f4", "f8", "i4", "i8", "u8"])
def test_reductions_over_random_axes(kind, dtype):
    rng = np.random.default_rng(0)
    for shape in SHAPES * 2:
        x = np.asarray(rand(*shape) * (0.01 if kind == "Prod" else 3) + (kind == "Prod"))
        x = np.asarray(abs(x) + 1 if kind == "LogSum" else abs(x) if dtype == "u8" else x, dtype)
        if x.size == 0 and dtype[0] != "f" and kind in ("Mean", "LogSum", "LogSumExp"):
            continue
        axes = tuple(a - x.ndim * (a % 2) for a in range(x.ndim) if rng.random() < 0.5)
        keep, noop = rng.integers(2, size=2)
        with np.errstate(all="ignore"):
            wide = x.astype("f8") if dtype == "f4" else x
            want = FOLDS[kind](wide, axis=axes if axes or noop else None, keepdims=bool(keep))
        if kind == "LogSumExp" and dtype[0] != "f":
            continue  # log(exp(n)) may round below n
        body = f"y = Reduce{kind}<keepdims={keep}, noop_with_empty_axes={noop}>(x, axes)"
        assert_same(run(body, x=x, axes=i64(axes)), np.asarray(want).astype(dtype), 2e-4)


# Each takes another way along axis 1: in tiles of turned lines, as narrow columns, or in segments.
THIN_SHAPES = [
    (1100, 3),
    (300, 13),
    (210, 8, 2),
    (20, 49, 7),
    (2, 3001, 3),
    (2, 7000),
    (1, 40, 200),
]


@pytest.mark.parametrize("dtype", ["f4", "f8", "i4", "i8", "u1"])
@pytest.mark.parametrize("shape", THIN_SHAPES)
def test_thin_shapes(shape, dtype):
    x = np.random.default_rng(0).integers(0, 200, shape).astype(dtype)
    axis, order = i64([1]), np.argsort(-x.astype("f8"), 1, kind="stable")
    for kind in ("Max", "Min", "Sum", "Mean", "L2", "LogSumExp")[
        : {"f": 6, "i": 5, "u": 2}[dtype[0]]
    ]:
        want = FOLDS[kind](x.astype("f8"), axis=1, keepdims=True)
        assert_same(run(f"y = Reduce{kind}(x, a)", x=x, a=axis), want.astype(dtype), 1e-5)
    assert_same(run("y = ArgMin<axis=1, keepdims=0>(x)", x=x), x.argmin(1))
    last = run("y = ArgMax<axis=1, keepdims=0, select_last_index=1>(x)", x=x)
    assert_same(last, shape[1] - 1 - x[:, ::-1].argmax(1))
    for k in (1, 3, min(11, shape[1])):
        values, indices = run("v, i = TopK<axis=1>(x, k)", ("v", "i"), x=x, k=i64([k]))
        assert_same(indices, order[:, :k])
        assert_same(values, np.take_along_axis(x, indices, 1))
    assert_same(run("y = CumSum(x, a)", x=x, a=axis), x.cumsum(1, dtype))
    if dtype[0] == "f":
        assert_same(run("y = Softmax<axis=1>(x)", x=x), softmax(x, 1).astype(dtype), 1e-5)


@pytest.mark.parametrize("dtype", ["f4", "f8"])
@pytest.mark.parametrize("shape", THIN_SHAPES[:5])
def test_a_sum_has_the_same_bits_in_any_batch(shape, dtype):
    x = np.random.default_rng(0).standard_normal(shape).astype(dtype)
    together, alone = (run("y = ReduceSum(x, a)", x=part, a=i64([1])) for part in (x, x[-1:]))
    np.testing.assert_array_equal(together[-1:], alone)


@pytest.mark.parametrize("kind", ["Max", "Min"])
@pytest.mark.parametrize("dtype", ["?", "i1", "u1"])
def test_extremes_of_small_types(kind, dtype):
    for shape in [(5, 300), (0, 3)]:
        x = (rand(*shape) * 40).astype("i1").astype(dtype)
        for axis in (0, 1):
            want = FOLDS[kind](x, axis=axis, keepdims=True)
            assert_same(run(f"y = Reduce{kind}(x, axes)", x=x, axes=i64([axis])), want)


@pytest.mark.parametrize(("shape", "axis"), [((1, 1 << 21), 1), ((1 << 19, 3), 0)])
def test_long_sums_stay_accurate_on_any_number_of_threads(shape, axis):
    x = np.full(shape, 0.1, "f4")
    one, three = (run("y = ReduceMean(x, a)", threads=n, x=x, a=i64([axis])) for n in (1, 3))
    np.testing.assert_array_equal(one, three)
    np.testing.assert_allclose(one, 0.1, rtol=2e-5)


@pytest.mark.parametrize("axis", [0, 1])
def test_nan_and_infinity_anywhere(axis):
    for special in (np.nan, np.inf, -np.inf):
        x = rand(83, 83)
        np.fill_diagonal(x, special)
        x[5] = x[:, 5] = special
        for kind in ("Max", "Min", "LogSumExp"):
            with np.errstate(all="ignore"):
                want = FOLDS[kind](x, axis=axis, keepdims=True)
            assert_same(run(f"y = Reduce{kind}(x, a)", x=x, a=i64([axis])), want)
        assert_same(run(f"y = ArgMax<axis={axis}, keepdims=0>(x)", x=x), x.argmax(axis))
        assert_same(run(f"y = ArgMin<axis={axis}, keepdims=0>(x)", x=x), x.argmin(axis))


@pytest.mark.parametrize("op", ["GlobalAveragePool", "GlobalMaxPool", "GlobalLpPool<p=3>"])
def test_global_pools_with_and_without_a_known_rank(op):
    x = rand(2, 5, 3, 7)
    check(f"y = {op}(x)", {"x": x})
    model = build(f"y = {op}(x)", {"x": x})
    model.graph.input[0].type.tensor_type.ClearField("shape")
    assert_same(load(model).run(None, {"x": x})[0], run(f"y = {op}(x)", x=x))


def lines(dtype):
    """Inputs with many ties, and each of their axes."""
    for shape in SHAPES:
        x = np.round(rand(*shape) * 4 + 12 * (dtype[0] == "u")).clip(-99 * (dtype[0] != "u"))
        yield from ((x.astype(dtype), axis) for axis in range(len(shape)))


@pytest.mark.parametrize("dtype", ["f4", "f8", "i1", "u8"])
@pytest.mark.parametrize("op", ["ArgMax", "ArgMin"])
def test_positions_of_extremes(op, dtype):
    find = np.argmax if op == "ArgMax" else np.argmin
    for x, axis in lines(dtype):
        if x.shape[axis]:
            assert_same(
                run(f"y = {op}<axis={axis}, keepdims=0>(x)", x=x), np.asarray(find(x, axis))
            )
            last = x.shape[axis] - 1 - find(np.flip(x, axis), axis, keepdims=True)
            assert_same(run(f"y = {op}<axis={axis}, select_last_index=1>(x)", x=x), last)


@pytest.mark.parametrize("dtype", ["f4", "f8", "i4", "u8"])
@pytest.mark.parametrize("largest", [0, 1])
def test_top_k_breaks_ties_by_position(dtype, largest):
    for x, axis in lines(dtype):
        order = np.argsort(x.astype("f8") * (-1 if largest else 1), axis, kind="stable")
        for k in {0, min(1, x.shape[axis]), x.shape[axis] // 7, x.shape[axis]}:
            body = f"v, i = TopK<axis={axis}, largest={largest}>(x, k)"
            values, indices = run(body, ("v", "i"), x=x, k=i64([k]))
            assert_same(indices, order.take(range(k), axis))
            assert_same(values, np.take_along_axis(x, indices, axis))


@pytest.mark.parametrize("largest", [0, 1])
@pytest.mark.parametrize("k", [1, 3, 8])
def test_top_few_of_short_lines_with_special_values(largest, k):
    x = np.random.default_rng(k).choice(f32([np.nan, np.inf, -np.inf, 0, -0.0, 1, 2]), (200, 9))
    body = f"v, y = TopK<largest={largest}>(x, k)"
    assert_same(run(body, x=x, k=i64([k])), run(body, x=x.astype("f8"), k=i64([k])))


def test_top_k_counts_nan_as_largest():
    x = rand(200)
    x[150] = np.nan
    indices = run("v, y = TopK(x, k)", x=x, k=i64([2]))
    assert indices.tolist() == [150, np.nanargmax(x)]


@pytest.mark.parametrize("dtype", ["f4", "i8"])
@pytest.mark.parametrize(("exclusive", "reverse"), [(0, 0), (1, 0), (0, 1), (1, 1)])
def test_running_totals(dtype, exclusive, reverse):
    for x, axis in lines(dtype):
        for op, fold, start in (("CumSum", np.cumsum, 0), ("CumProd", np.cumprod, 1)):
            given = np.where(x > 2, -1, 1).astype(dtype) if start else x
            want = fold(np.flip(given, axis) if reverse else given, axis)
            if exclusive:
                want = np.insert(want, 0, start, axis).take(range(x.shape[axis]), axis)
            body = f"y = {op}<exclusive={exclusive}, reverse={reverse}>(x, axis)"
            got = run(body, opset=26, x=given, axis=i64(axis))
            assert_same(got, np.flip(want, axis) if reverse else want)


def test_running_log_sum_exp_does_not_overflow():
    x = f32([[-np.inf, -np.inf, 1000, 1000, np.inf, 3, np.nan, 1]])
    with np.errstate(all="ignore"):
        want = np.logaddexp.accumulate(x, 1)
    assert_same(run("y = LogCumSumExp<axis=1>(x)", opset=29, x=x), want)


@pytest.mark.parametrize("shape", [(37, 2), (33, 16), (3, 16, 83), (11, 17), (2, 6625), (0, 3)])
@pytest.mark.parametrize("dtype", ["f4", "f8"])
def test_softmax_on_every_axis(shape, dtype):
    x = (rand(*shape) * 30 + 500).astype(dtype)
    for axis in range(x.ndim):
        shifted = x.astype("f8") - x.max(axis, keepdims=True, initial=-np.inf)
        with np.errstate(all="ignore"):
            want = shifted - np.log(np.exp(shifted).sum(axis, keepdims=True))
        assert_same(run(f"y = LogSoftmax<axis={axis}>(x)", x=x), want.astype(dtype), 1e-5)
        assert_same(run(f"y = Softmax<axis={axis}>(x)", x=x), np.exp(want).astype(dtype), 2e-6)


@pytest.mark.parametrize("length", [5, 40])
def test_softmax_of_masked_and_nan_rows(length):
    x = np.zeros((3, length), "f4")
    x[0, 1:], x[1], x[2, 3] = -np.inf, -np.inf, np.nan
    want = np.full_like(x, np.nan)
    want[0] = np.arange(length) == 0
    assert_same(run("y = Softmax(x)", x=x), want, 0)
    assert_same(run("y = Softmax<axis=0>(x)", x=x.T.copy()), want.T, 0)


@pytest.mark.parametrize("op", ["Softmax", "LogSoftmax", "Hardmax"])
@pytest.mark.parametrize("opset", [11, 13])
@pytest.mark.parametrize("shape", [(2, 3, 4), (2, 5, 1)])
def test_axis_means_what_the_opset_says(op, opset, shape):
    check(f"y = {op}<axis=1>(x)", {"x": rand(*shape)}, opset=opset)


@pytest.mark.parametrize(
    ("body", "n", "message"),
    [
        ("y = ReduceSum(x, n)", [2], "axis 2 does not exist"),
        ("y = CumSum(x, n)", -3, "axis -3 does not exist"),
        ("y, i = TopK(x, n)", [4], "K is 4, but axis 1 has 3 entries"),
        ("y = ArgMax(x)", 0, "axis 0 is empty"),
    ],
)
def test_bad_operands_are_named(body, n, message):
    with pytest.raises(errors.InvalidArgument, match=message):
        run(body, x=rand(0, 3), n=i64(n))


def test_reduce_max_does_not_depend_on_where_the_nan_is():
    row = rand(19)
    row[0] = np.nan
    x = np.stack([np.roll(row, shift) for shift in range(19)])
    model = build("y = ReduceMax<axes=[1], keepdims=0>(x)", {"x": x}, opset=17)
    (y,) = load(model).run(None, {"x": x})
    assert y.shape == (19,)
    assert np.isnan(y).all() or (y == np.nanmax(row)).all(), y


def test_log_sum_exp_of_large_values_is_finite():
    x = f32([[200, 199, 150], [-300, -301, -400]])
    want = np.logaddexp.reduce(x, 1, keepdims=True)
    check("y = ReduceLogSumExp<axes=[1]>(x)", {"x": x}, want, opset=17)


def test_int64_sum_is_exact_beyond_double_precision():
    x = i64([[2**53, 1, 2], [2**60 + 1, -(2**60), 4]])
    check("y = ReduceSum<keepdims=0>(x, axes)", {"x": x}, x.sum(1), {"axes": i64([1])})


def test_reduce_with_empty_axes_reduces_everything():
    x = rand(2, 3, 4)
    check("y = ReduceSum<keepdims=0>(x, axes)", {"x": x}, x.sum(), {"axes": i64([])})


def test_reduce_noop_without_axes_returns_integers_unchanged():
    x = np.arange(6, dtype=np.int32).reshape(2, 3)
    check("y = ReduceSum<noop_with_empty_axes=1>(x)", {"x": x}, x)


def test_reduce_noop_still_squares():
    x = rand(2, 3)
    body = "y = ReduceSumSquare<noop_with_empty_axes=1>(x, axes)"
    check(body, {"x": x}, x * x, {"axes": i64([])}, opset=18)


def test_reduce_axes_can_arrive_at_run_time():
    x = rand(2, 3, 4)
    want = x.mean((0, 2), keepdims=True)
    check("y = ReduceMean(x, axes)", {"x": x, "axes": i64([0, -1])}, want, opset=18)


@pytest.mark.parametrize(
    ("opset", "attribute", "axes"),
    [(11, "", (1, 2, 3)), (12, "<axis=2>", (2, 3)), (13, "<axis=2>", 2), (13, "", 3)],
    ids=["11_default", "12_axis", "13_axis", "13_default"],
)
def test_softmax_axis_means_what_the_opset_says(opset, attribute, axes):
    x = rand(2, 3, 4, 5)
    check(f"y = Softmax{attribute}(x)", {"x": x}, softmax(x, axes), opset=opset)


def test_top_k_prefers_the_lower_index_among_equals():
    x = f32([[1, 5, 5, -np.inf, 5, 1], [-np.inf, -np.inf, 2, -np.inf, -np.inf, -np.inf]])
    order = i64([[1, 2, 4, 0], [2, 0, 1, 3]])
    want = {"values": np.take_along_axis(x, order, 1), "order": order}
    check("values, order = TopK(x, k)", {"x": x}, want, {"k": i64([4])})
