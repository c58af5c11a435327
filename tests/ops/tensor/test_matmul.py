"""Products against float64, over every tail of every tile."""

import ml_dtypes
import numpy as np
import pytest
from support import assert_same, build, check, f32, load, rand, steps

import ortpy
from ortpy._kernels.gemm.float_gemm import FloatWeights


def exact(a, b):
    return f32(a.astype(np.float64) @ b.astype(np.float64))


@pytest.mark.parametrize("constant", [True, False], ids=["packed", "computed"])
@pytest.mark.parametrize("columns", [*range(1, 18), 31, 32, 33, 47, 48, 49, 63, 64, 65, 80, 130])
def test_every_tile_tail(columns, constant):
    for depth in (1, 7, 34):
        w = rand(depth, columns)
        weights = ({}, {"w": w}) if constant else ({"w": w}, {})
        feeds = {"x": rand(1, depth), **weights[0]}
        session = load(build("y = MatMul(x, w)", feeds, consts=weights[1], dynamic=True))
        for rows in (*range(20), 25, 49):
            x = rand(rows, depth)
            assert_same(session.run(None, {**feeds, "x": x})[0], exact(x, w))


@pytest.mark.parametrize(
    ("rows", "depth", "columns"), [(250, 1100, 70), (3, 5000, 200), (700, 40, 24), (100, 2600, 1)]
)
def test_blocks_of_rows_and_depth_with_an_epilogue(rows, depth, columns):
    x, skip = rand(rows, depth), rand(rows, columns, seed=1)
    consts = {"w": rand(depth, columns) / 30, "b": rand(columns)}
    want = np.tanh(np.maximum(exact(x, consts["w"]) + consts["b"] - skip, 0))
    body = "s = Neg(skip)  p = MatMul(x, w)  q = Add(p, b)  r = Add(q, s)  t = Relu(r)  y = Tanh(t)"
    check(body, {"x": x, "skip": skip}, want, consts)


@pytest.mark.parametrize("narrow", [np.float16, ml_dtypes.bfloat16])
@pytest.mark.parametrize("columns", [256, 275])
def test_weights_that_are_exactly_narrow_take_half_the_space(narrow, columns):
    w = f32(rand(300, columns).astype(narrow))
    assert FloatWeights(w).storage.size < 0.6 * FloatWeights(rand(300, columns)).storage.size
    session = load(build("y = MatMul(x, w)", {"x": rand(1, 300)}, consts={"w": w}, dynamic=True))
    for rows in (*range(1, 9), 40, 130):
        x = rand(rows, 300)
        assert_same(session.run(None, {"x": x})[0], exact(x, w))
    w[-1, -1] = 1 + 2**-20
    assert FloatWeights(w).storage.size == FloatWeights(rand(300, columns)).storage.size


@pytest.mark.parametrize(
    ("a", "b"),
    [
        ((5,), (5,)),
        ((5,), (2, 5, 3)),
        ((2, 3, 5), (5,)),
        ((2, 1, 4, 5), (3, 5, 20)),
        ((9, 4, 5), (1, 5, 2)),
        ((50, 3, 3), (50, 3, 1)),
        ((4, 5), (7, 5, 2)),
        ((0, 4, 5), (5, 2)),
        ((2, 3, 0), (2, 0, 4)),
        ((2, 90, 70), (2, 70, 150)),
    ],
)
def test_batches_broadcast(a, b):
    a, b = rand(*a), rand(*b, seed=1)
    check("y = MatMul(a, b)", {"a": a, "b": b}, exact(a, b))
    check("y = MatMul(a, b)", {"a": a}, exact(a, b), {"b": b})


def test_transposed_operand_is_read_in_place():
    a, b = rand(6, 9, 21), rand(6, 35, 21)
    body = "t = Transpose<perm=[0,2,1]>(b)  y = MatMul(a, t)"
    session = check(body, {"a": a, "b": b}, exact(a, b.swapaxes(1, 2)))
    assert steps(session) == ["ortpy.MatMulTransposed"]


@pytest.mark.parametrize("dtype", [np.float64, np.int32, np.int64, np.uint64])
def test_other_types_are_exact(dtype):
    a, b = (np.arange(6, dtype=dtype).reshape(shape) * 1001 for shape in ((2, 3), (3, 2)))
    check("y = MatMul(a, b)", {"a": a, "b": b}, a @ b, tol=0)


@pytest.mark.parametrize("dtype", [np.float64, np.int32, np.int64])
@pytest.mark.parametrize(
    ("a", "b"),
    [((140, 150), (150, 270)), ((2, 40), (40, 70)), ((3, 1, 4, 20), (5, 20, 1)), ((2, 0), (0, 3))],
)
def test_other_types_in_every_layout(a, b, dtype):
    a, b = (np.round(rand(*shape) * 9).astype(dtype) for shape in (a, b))
    check("y = MatMul(a, b)", {"a": a, "b": b}, a @ b, tol=0)
    perm = [*range(b.ndim - 2), b.ndim - 1, b.ndim - 2]
    body = f"t = Transpose<perm={perm}>(b)  y = MatMul(a, t)"
    check(body, {"a": a, "b": b.swapaxes(-1, -2).copy()}, a @ b, tol=0)


@pytest.mark.parametrize("transposes", ["", "transA=1,", "transB=1,", "transA=1, transB=1,"])
@pytest.mark.parametrize("bias", [(), (19,), (19, 1), (19, 19)], ids=str)
def test_gemm(transposes, bias):
    body = f"y = Gemm<{transposes} alpha=0.5, beta=2.0>(a, b, c)"
    check(body, {"a": rand(19, 19)}, consts={"b": rand(19, 19, seed=1), "c": rand(*bias, seed=2)})


def test_fused_products_of_onnxruntime():
    feeds = {"a": rand(4, 2, 3), "b": rand(2, 5, 3)}
    check("y = com.microsoft.FusedMatMul<alpha=0.5, transBatchA=1, transB=1>(a, b)", feeds)
    body = 'y = com.microsoft.FusedGemm<activation="LeakyRelu", activation_alpha=0.2>(a, b, c)'
    check(body, {"a": rand(3, 4)}, consts={"b": rand(4, 5), "c": rand(5)})


def test_mismatched_depth_names_both_sizes():
    feeds = {"x": rand(2, 13)}
    session = load(
        build("[dense] y = MatMul(x, w)", feeds, consts={"w": rand(17, 3)}, dynamic=True)
    )
    with pytest.raises(ortpy.InvalidArgument, match=r"MatMul 'dense'.* 13 columns.* 17 rows"):
        session.run(None, feeds)


@pytest.mark.parametrize("rows", [1, 3, 8])
@pytest.mark.parametrize(("depth", "columns"), [(131, 70), (300, 1100), (5000, 6)])
@pytest.mark.parametrize("transposes", [0, 1])
def test_few_rows_read_fed_weights_in_place(rows, depth, columns, transposes):
    x, w = rand(rows, depth), rand(depth, columns) / 10
    feeds = {"x": x, "w": w.T.copy() if transposes else w}
    check(f"y = Gemm<transB={transposes}>(x, w)", feeds, exact(x, w))


@pytest.mark.parametrize("columns", [1, 3])
def test_a_transposed_matrix_times_few_columns(columns):
    a, b = rand(90, 70), rand(90, columns)
    session = load(build("y = Gemm<transA=1>(a, b)", {"a": a, "b": b}))
    assert_same(session.run(None, {"a": a, "b": b})[0], exact(a.T, b))


@pytest.mark.parametrize("pixels", [1, 4])
def test_a_pointwise_convolution_of_few_pixels_with_fed_weights(pixels):
    feeds = {"x": rand(1, 200, pixels), "w": rand(1500, 200, 1) / 10, "b": rand(1500)}
    feeds["skip"] = rand(1, 1500, pixels)
    check("c = Conv(x, w, b)  s = Add(c, skip)  r = Relu(s)  y = Tanh(r)", feeds)


@pytest.mark.parametrize(("cell", "gates"), [("RNN", 1), ("GRU", 3), ("LSTM", 4)])
@pytest.mark.parametrize("hidden", [64, 301])
def test_few_recurrent_steps_with_fed_weights(cell, gates, hidden):
    shapes = {"w": (2, gates * hidden, 70), "r": (2, gates * hidden, hidden)}
    feeds = {name: rand(*shape) / 15 for name, shape in shapes.items()}
    feeds |= {"x": rand(2, 2, 70), "b": rand(2, 2 * gates * hidden)}
    check(f'y = {cell}<hidden_size={hidden}, direction="bidirectional">(x, w, r, b)', feeds)
