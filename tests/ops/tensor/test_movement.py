"""Views, strided copies and generators, against numpy."""

import itertools

import ml_dtypes
import numpy as np
import pytest
from support import (
    INT64_MAX,
    INT64_MIN,
    assert_same,
    build,
    check,
    f32,
    i64,
    load,
    rand,
    reference_answer,
)

import ortpy

TYPES = [np.uint8, np.int16, np.float32, np.int64, np.complex128, object]


def distinct(shape, dtype=np.float32):
    values = np.random.default_rng(0).integers(0, 1 << 20, shape)
    return np.asarray(values.astype(str) if dtype is object else values).astype(dtype)


def random_case(seed, least_rank=0):
    rng = np.random.default_rng(seed)
    rank = rng.integers(least_rank, 5)
    shape = rng.choice([0, 1, 2, 3, 5, 17], rank, p=[0.04, 0.2, 0.2, 0.2, 0.2, 0.16])
    return rng, distinct(shape, TYPES[seed % len(TYPES)])


def failure(body, feeds, outputs=("y",), opset=24):
    with pytest.raises(ortpy.errors.Fail) as caught:
        load(build(body, feeds, outputs, opset=opset, dynamic=True)).run(None, feeds)
    return str(caught.value)


@pytest.mark.parametrize("dtype", [np.uint8, np.int16, np.float32, np.int64])
def test_transposed_planes_of_every_tail(dtype):
    session = load(build("y = Transpose(x)", {"x": distinct((1, 1), dtype)}, dynamic=True))
    sizes = [1, 2, 3, 4, 5, 7, 8, 9, 15, 16, 17, 33, 64, 130, 700]
    for shape in [*itertools.product(sizes, sizes), (3, 40000), (40000, 3), (9000, 10)]:
        x = distinct(shape, dtype)
        np.testing.assert_array_equal(session.run(None, {"x": x})[0], x.T)


@pytest.mark.parametrize("perm", list(itertools.permutations(range(4))))
def test_transpose_on_several_threads(perm):
    x = distinct((3, 70, 37, 20))
    check(f"y = Transpose<perm={list(perm)}>(x)", {"x": x}, x.transpose(perm))


@pytest.mark.parametrize("seed", range(36))
def test_transpose_expand_and_tile(seed):
    rng, x = random_case(seed, least_rank=1)
    perm = rng.permutation(x.ndim).tolist()
    check(f"y = Transpose<perm={perm}>(x)", {"x": x}, x.transpose(perm))
    goal = [2, *(rng.integers(0, 5) if n == 1 else rng.choice([1, n]) for n in x.shape)]
    want = np.broadcast_to(x, np.broadcast_shapes(x.shape, goal))
    check("y = Expand(x, s)", {"x": x}, want, {"s": i64(goal)})
    repeats = rng.integers(0 if seed % 7 == 0 else 1, 4, x.ndim)
    check("y = Tile(x, r)", {"x": x}, np.tile(x, repeats), {"r": repeats})


@pytest.mark.parametrize("seed", range(90))
def test_slice(seed):
    rng, x = random_case(seed, least_rank=1)
    axes = rng.permutation(x.ndim)[: rng.integers(1, x.ndim + 1)]
    steps = rng.choice([1, 1, 1, 2, 3, -1, -2, INT64_MAX, INT64_MIN], len(axes))
    starts = np.where(steps > 0, *(rng.choice(c, len(axes)) for c in ([0, 1, -3], [-1, 2, 99])))
    ends = rng.choice([INT64_MAX, INT64_MIN, 3, -1, 0], len(axes))
    window = [slice(None)] * x.ndim
    for axis, *bounds in zip(axes, starts, ends, steps, strict=True):
        window[axis] = slice(*map(int, bounds))
    consts = {"a": starts, "b": ends, "c": axes - x.ndim * (seed % 2), "d": steps}
    check("y = Slice(x, a, b, c, d)", {"x": x}, x[tuple(window)], consts)


def split_and_join(x, axis, cuts):
    parts = dict(zip("abc", np.split(x, cuts, axis), strict=True))
    sizes = i64([part.shape[axis] for part in parts.values()])
    check(f"a, b, c = Split<axis={axis}>(x, s)", {"x": x}, parts, {"s": sizes})
    check(f"y = Concat<axis={axis}>(a, b, c)", parts, x)


@pytest.mark.parametrize("seed", range(36))
def test_split_and_concat(seed):
    rng, x = random_case(seed, least_rank=1)
    axis = rng.integers(-x.ndim, x.ndim)
    split_and_join(x, axis, sorted(rng.integers(0, x.shape[axis] + 1, 2)))


@pytest.mark.parametrize("shape", [(3000, 96), (2, 150000), (1, 200000), (40, 9000)])
def test_split_and_concat_on_several_threads(shape):
    split_and_join(distinct(shape), 1, [shape[1] // 6, shape[1] // 2 + 1])


def test_runs_of_every_short_length():
    feeds = {name: distinct((5, 1), np.uint8) for name in "ab"}
    session = load(build("y = Concat<axis=1>(a, b)", feeds, dynamic=True))
    for length in range(200):
        feeds["a"] = distinct((5, length), np.uint8)
        np.testing.assert_array_equal(session.run(None, feeds)[0], np.hstack([*feeds.values()]))


@pytest.mark.parametrize("mode", ["constant", "edge", "reflect", "wrap"])
@pytest.mark.parametrize("seed", range(18))
def test_pad_crops_and_then_extends(mode, seed):
    rng = np.random.default_rng(seed)
    x = distinct(rng.integers(3, 7, rng.integers(1, 5)), TYPES[seed % len(TYPES)])
    axes = rng.permutation(x.ndim)[: rng.integers(1, x.ndim + 1)]
    pads = np.zeros((x.ndim, 2), np.int64)
    pads[axes] = rng.choice([-1, 0, 1, 2, 11], (len(axes), 2))
    value = distinct((), x.dtype if x.dtype != object else object)
    kept = x[tuple(slice(max(-a, 0), b if b < 0 else None) for a, b in pads)]
    extra = {"constant_values": value} if mode == "constant" else {}
    want = np.pad(kept, np.maximum(pads, 0), mode, **extra)
    consts = {"p": pads[axes].T.ravel(), "v": value, "a": axes}
    check(f'y = Pad<mode="{mode}">(x, p, v, a)', {"x": x}, want, consts)


@pytest.mark.parametrize(("length", "pads"), [(0, [1, 2]), (2, [-3, 4])])
def test_pad_with_no_interior(length, pads):
    check("y = Pad(x, p)", {"x": rand(length)}, np.zeros(3, np.float32), {"p": i64(pads)})


@pytest.mark.parametrize("op", ["DepthToSpace", "SpaceToDepth"])
@pytest.mark.parametrize("mode", ["DCR", "CRD"])
@pytest.mark.parametrize("side", [1, 2, 3])
def test_blocks_in_both_layouts(op, mode, side):
    node = f'y = {op}<blocksize={side}, mode="{mode}">(t)'
    x = distinct((2, 36, 6, 72))
    check(node, {"t": x}, reference_answer, opset=28)
    check(f"t = Transpose<perm=[0,3,1,2]>(x) {node}", {"x": x}, reference_answer, opset=28)


@pytest.mark.parametrize(
    ("shape", "target", "result"),
    [
        ((2, 3, 4), [0, -1], (2, 12)),
        ((1, 1), [], ()),
        ((), [1, -1], (1, 1)),
        ((0, 6), [0, 2, -1], (0, 2, 3)),
        ((3, 0), [-1, 3], (0, 3)),
    ],
)
def test_reshape(shape, target, result):
    x = distinct(shape)
    check("y = Reshape(x, s)", {"x": x}, x.reshape(result), {"s": i64(target)})
    check("y = Reshape(x, s)", {"x": x, "s": i64(target)}, x.reshape(result))


@pytest.mark.parametrize(
    "body",
    [
        "y = Squeeze(x)",
        "y = Squeeze<axes=[-3]>(x)",
        "y = Unsqueeze<axes=[4, 0]>(x)",
        "y = Flatten<axis=0>(x)",
        "y = Flatten<axis=4>(x)",
        "y = Size(x)",
        "y = Dropout<ratio=0.3>(x)",
        "t, y = Split<axis=2, split=[1, 3]>(x)",
    ],
)
def test_attribute_forms_of_opset_11(body):
    check(body, {"x": rand(3, 1, 4, 1)}, opset=11)


@pytest.mark.parametrize(
    "body",
    [
        "y = Slice<starts=[1, -2], ends=[100, -1], axes=[0, 1]>(x)",
        "y = Pad<pads=[1, 0, 2, 3], value=1.5>(x)",
    ],
)
def test_attribute_forms_of_opset_9(body):
    check(body, {"x": rand(3, 4)}, opset=9)


@pytest.mark.parametrize("dtype", [np.int16, np.int32, np.int64, np.float32, np.float64])
@pytest.mark.parametrize("bounds", [(0, 30000, 1), (9, -4, -3), (5, 5, 1), (3, 1, 2)])
def test_range(dtype, bounds):
    feeds = {name: np.array(bound, dtype) for name, bound in zip("abc", bounds, strict=True)}
    check("y = Range(a, b, c)", feeds, np.arange(*bounds, dtype=dtype))


def test_range_across_all_of_int64():
    feeds = {"a": i64(INT64_MIN), "b": i64(INT64_MAX), "c": i64(INT64_MAX)}
    check("y = Range(a, b, c)", feeds, i64([INT64_MIN, -1, INT64_MAX - 1]))


@pytest.mark.parametrize("shape", [(), (0, 3), (300, 301)])
def test_constant_of_shape(shape):
    body = "y = ConstantOfShape<value=int32[1] {7}>(s)"
    check(body, {"s": i64(shape)}, np.full(shape, 7, np.int32))


@pytest.mark.parametrize("k", [INT64_MIN, -2, 0, 1, 9, INT64_MAX])
def test_trilu_and_eye(k):
    x, near = rand(2, 5, 7), min(max(k, -99), 99)
    check("t = Neg(x) y = Trilu(t, k)", {"x": x, "k": i64(k)}, np.triu(-x, near))
    check("y = Trilu<upper=0>(x, k)", {"x": x, "k": i64(k)}, np.tril(x, near))
    check(f"y = EyeLike<k={near}>(x)", {"x": x[0]}, f32(np.eye(5, 7, near)))


@pytest.mark.parametrize("axis", [0, 1, -1])
def test_one_hot_ignores_indices_out_of_range(axis):
    feeds = {"i": i64([[0, -1, 4], [INT64_MIN, -4, 2]]), "d": f32(4), "v": f32([-1, 3])}
    check(f"y = OneHot<axis={axis}>(i, d, v)", feeds, reference_answer)


@pytest.mark.parametrize("batch_axis", [0, 1])
def test_reverse_sequence(batch_axis):
    body = f"y = ReverseSequence<batch_axis={batch_axis}, time_axis={1 - batch_axis}>(x, n)"
    check(body, {"x": rand(4, 4, 3), "n": i64([4, 1, 3, 2])})


@pytest.mark.parametrize(("mode", "starts"), [("linear", [0, 2]), ("circular", [4, 13])])
def test_tensor_scatter(mode, starts):
    feeds = {"x": rand(2, 3, 5, 4), "u": rand(2, 3, 3, 4), "at": i64(starts)}
    check(
        f't = Neg(x) y = TensorScatter<mode="{mode}">(t, u, at)', feeds, reference_answer, opset=24
    )


def test_narrow_types_move_unchanged():
    x = np.arange(-6, 6).reshape(3, 4).astype(ml_dtypes.int4)
    check("y = Transpose(x)", {"x": x}, x.T)


@pytest.mark.parametrize(
    ("body", "operand", "message"),
    [
        ("y = Reshape(x, a)", [5], "cannot reshape float32[2, 3] to [5]"),
        ("y = Reshape(x, a)", [-1, -1], "only one dimension"),
        ("y = Reshape(x, a)", [1, 1, 0], "does not exist"),
        ("y = Reshape(x, a)", [1 << 40, 1 << 40], "too large"),
        ("y = Squeeze(x, a)", [1], "axis 1 has length 3"),
        ("y = Unsqueeze(x, a)", [1, -3], "twice"),
        ("y = Unsqueeze(x, a)", list(range(15)), "rank 17"),
        ("y = Expand(x, a)", [4], "cannot broadcast float32[2, 3] to [4]"),
        ("y = Expand(x, a)", [-2, 1, 1], "negative"),
        ("y = Tile(x, a)", [2], "repeats has 1 values"),
        ("y = Tile(x, a)", [-1, 1], "negative"),
        ("y = Slice(x, a, a, a, a)", [0], "steps[0] is 0"),
        ("y = Slice(x, a, a, a)", [2], "axis 2 does not exist"),
        ("y = Concat<axis=0>(x, a)", [1], "inputs[1] is int64[1]"),
        ("y, z = Split<axis=1>(x, a)", [2, 2], "does not split"),
        ("y, z = Split<axis=1>(x, a)", [4, -1], "does not split"),
        ("y = Pad(x, a)", [0, 0], "pads has 2 values"),
        ("y = Pad(x, a)", [0, -2, 0, -2], "cannot take pads"),
        ("y = Pad(x, a)", [0, INT64_MAX, 0, INT64_MAX], "cannot take pads"),
        ('y = Pad<mode="edge">(x, a)', [0, -3, 0, 1], "no values to repeat"),
        ("y = Range(a, a, a)", 0, "delta is 0"),
        ("y = Transpose<perm=[0, 0]>(x)", 0, "each axis once"),
        ("y = Transpose<perm=[0, 1, 2]>(x)", 0, "must have rank 3"),
        ("y = ReverseSequence(x, a)", [1, 3, 1], "sequence_lens[1] is 3"),
        ("y = TensorScatter<axis=1>(x, x, a)", [0, 1], "write_indices[1] is 1"),
    ],
)
def test_bad_operands_are_explained(body, operand, message):
    assert message in failure(body, {"x": rand(2, 3), "a": i64(operand)})


def test_negative_pads_crop():
    x = rand(4, 6)
    want = np.pad(x[1:, :-2], [(0, 2), (1, 0)])
    check("y = Pad(x, pads)", {"x": x}, want, {"pads": i64([-1, 1, 2, -2])})


@pytest.mark.parametrize("mode", ["reflect", "edge", "wrap"])
def test_pad_on_the_outer_axis_only(mode):
    x = rand(4, 5)
    want = np.pad(x, [(2, 1), (0, 0)], mode)
    check(f'y = Pad<mode="{mode}">(x, pads)', {"x": x}, want, {"pads": i64([2, 0, 1, 0])}, 19)


def test_reflect_pad_wider_than_the_input():
    x = rand(2, 3)
    want = np.pad(x, [(0, 0), (5, 4)], "reflect")
    body = '[mirror] y = Pad<mode="reflect">(x, pads)'
    model = build(body, {"x": x}, consts={"pads": i64([0, 5, 0, 4])})
    assert_same(load(model).run(None, {"x": x})[0], want)


@pytest.mark.parametrize(
    ("start", "end", "step", "picked"),
    [
        (-1, INT64_MIN, -1, [6, 5, 4, 3, 2, 1, 0]),
        (-1, INT64_MAX, -1, []),
        (100, -100, -3, [6, 3, 0]),
        (2, INT64_MAX, 2, [2, 4, 6]),
    ],
    ids=["flip", "backwards_to_int_max", "clamped_backwards", "to_int_max"],
)
def test_slice_clamps_its_bounds(start, end, step, picked):
    x = rand(2, 7)
    consts = {"start": i64([start]), "end": i64([end]), "axis": i64([-1]), "step": i64([step])}
    check("y = Slice(x, start, end, axis, step)", {"x": x}, x[:, picked], consts)
