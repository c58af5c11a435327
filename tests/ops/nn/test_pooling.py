import itertools

import numpy as np
import pytest
from onnx import helper
from support import build, check, f32, i64, load, oracles, rand, reference_answer, steps

import ortpy


def random_window(seed):
    rng = np.random.default_rng(seed)
    rank = rng.integers(1, 4)
    taps, dilations = rng.integers(1, 4, rank), rng.integers(1, 3, rank)
    sizes = (taps - 1) * dilations + rng.integers(2, 7, rank)
    attrs = {
        "kernel_shape": taps.tolist(),
        "dilations": dilations.tolist(),
        "strides": rng.integers(1, 4, rank).tolist(),
        "pads": rng.integers(0, np.tile(taps, 2)).tolist(),
        "ceil_mode": seed % 2,
    }
    return rand(rng.integers(1, 3), rng.choice([1, 3, 16, 21, 64, 83]), *sizes, seed=seed), attrs


def pool(op, outputs=("y",), **attrs):
    return [helper.make_node(op, ["x"], outputs, **attrs)]


@pytest.mark.parametrize("seed", range(24))
def test_max_pool(seed):
    x, attrs = random_window(seed)
    dtype = (np.float32, np.uint8, np.int8, np.float64, np.float32)[seed % 5]
    x = (x * 60).astype(np.int64).astype(dtype)
    check(pool("MaxPool", **attrs), {"x": x}, tol=0)


@pytest.mark.parametrize("seed", range(12))
def test_max_pool_indices(seed):
    x, attrs = random_window(seed)
    body = pool("MaxPool", ("y", "i"), storage_order=seed // 2 % 2, **attrs)
    check(body, {"x": x.round()}, outputs=("y", "i"), tol=0)


@pytest.mark.parametrize("seed", range(16))
def test_average_pool(seed):
    x, attrs = random_window(seed)
    check(pool("AveragePool", count_include_pad=seed // 2 % 2, **attrs), {"x": x})


@pytest.mark.parametrize("seed", range(9))
def test_lp_pool(seed):
    x, attrs = random_window(seed)
    check(pool("LpPool", p=1 + seed % 3, **attrs), {"x": x})


@pytest.mark.parametrize("dtype", [np.float16, np.float32, np.float64])
def test_pooling_over_four_axes(dtype):
    x = rand(2, 5, 4, 2, 6, 4).astype(dtype)
    want = x.reshape(2, 5, 2, 2, 1, 2, 3, 2, 2, 2).mean((3, 5, 7, 9), np.float64).astype(dtype)
    check(pool("AveragePool", kernel_shape=[2] * 4, strides=[2] * 4), {"x": x}, want, tol=1e-3)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_max_pool_passes_nan_on_from_any_position(dtype):
    x = np.array([[[np.nan, 1, 2, np.nan, -np.inf, -np.inf]]], dtype)
    want = np.array([[[np.nan, np.nan, -np.inf]]], dtype)
    check(pool("MaxPool", kernel_shape=[2], strides=[2]), {"x": x}, want)


@pytest.mark.parametrize("op", ["MaxPool", "AveragePool", "LpPool"])
@pytest.mark.parametrize(("channels", "stride"), [(1, 2), (1, 3), (2, 3), (3, 2), (5, 2)])
def test_strides_over_few_channels(op, channels, stride):
    body = pool(op, kernel_shape=[2, 3], strides=[1, stride], pads=[0, 1, 1, 1])
    check(body, {"x": rand(2, channels, 4, 75)})


def test_the_first_nan_is_the_located_maximum():
    x = f32([[[1, np.nan, np.nan, 5, 5, 2]]])
    want = {"y": f32([[[np.nan, 5]]]), "i": i64([[[1, 3]]])}
    check(pool("MaxPool", ("y", "i"), kernel_shape=[3], strides=[3]), {"x": x}, want)


def test_threads_may_split_a_row():
    check(pool("MaxPool", kernel_shape=[3, 3], pads=[1] * 4), {"x": rand(1, 70, 7, 301)}, tol=0)


def test_pooling_an_empty_batch():
    check(pool("MaxPool", kernel_shape=[2]), {"x": rand(0, 3, 5)}, rand(0, 3, 4))


def test_a_window_larger_than_the_input_is_refused():
    feeds = {"x": rand(1, 1, 2)}
    with pytest.raises(ortpy.errors.InvalidArgument, match="too short"):
        load(build(pool("MaxPool", kernel_shape=[5]), feeds)).run(None, feeds)


@pytest.mark.parametrize(
    ("size", "beta", "shape", "dtype"),
    [
        *itertools.product([1, 4, 5], [0.75, 0.5], [(2, 37, 9, 11)], [np.float32]),
        (9, 0.6, (3, 2, 5), np.float32),
        (3, 1.0, (4, 16), np.float32),
        (4, 0.75, (2, 7, 3), np.float64),
    ],
)
def test_lrn(size, beta, shape, dtype):
    body = pool("LRN", size=size, alpha=0.5, beta=beta, bias=2.0)
    check(body, {"x": rand(*shape).astype(dtype)}, reference_answer)


def test_max_unpool_puts_maxima_back():
    body = """m, i = MaxPool<kernel_shape=[2], strides=[2]>(x)
              y = MaxUnpool<kernel_shape=[2], strides=[2]>(m, i)"""
    check(body, {"x": f32([[[1, 2, 4, 3], [8, 7, 5, 6]]])}, f32([[[0, 2, 4, 0], [8, 0, 0, 6]]]))


@pytest.mark.parametrize("index", [-1, 2])
def test_max_unpool_checks_its_indices(index):
    feeds = {"x": f32([[[1]]]), "i": i64([[[index]]])}
    with pytest.raises(ortpy.errors.InvalidArgument, match=f"index {index} is outside"):
        load(build("y = MaxUnpool<kernel_shape=[2]>(x, i)", feeds)).run(None, feeds)


@pytest.mark.parametrize(("op", "reduce"), [("MaxPool", np.max), ("AveragePool", np.mean)])
def test_ceil_mode_drops_a_window_that_starts_in_the_padding(op, reduce):
    x = rand(1, 2, 5, 7)
    body = f"y = {op}<kernel_shape=[2,2], strides=[2,2], pads=[1,1,1,1], ceil_mode=1>(x)"
    check(body, {"x": x}, oracles.pool(x, reduce, 2, 2, (1, 1), ceil=True), opset=22)


@pytest.mark.parametrize("opset", [11, 19])
def test_average_pool_does_not_count_cells_beyond_the_padding(opset):
    """The spec leaves this divisor open; models exported from PyTorch rely on this one."""
    x = rand(1, 2, 8, 8)
    body = """y = AveragePool<kernel_shape=[3,3], strides=[2,2], pads=[1,1,1,1],
                              ceil_mode=1, count_include_pad=1>(x)"""
    check(
        body,
        {"x": x},
        oracles.pool(x, np.mean, 3, 2, (1, 1), ceil=True, count_pad=True),
        opset=opset,
    )


@pytest.mark.parametrize("dtype", ["f4", "f8", "u1"])
@pytest.mark.parametrize(
    "settings",
    ["pads=[4,3,2,3]", 'auto_pad="SAME_LOWER"', "strides=[1,2], dilations=[2,1], ceil_mode=1"],
)
def test_large_maxima_are_taken_axis_by_axis(settings, dtype):
    x = abs(rand(2, 3, 25, 30) * 50).astype(dtype)
    session = check(f"y = MaxPool<kernel_shape=[9,7], {settings}>(x)", {"x": x})
    assert steps(session).count("ortpy.MaxPool") == 2
