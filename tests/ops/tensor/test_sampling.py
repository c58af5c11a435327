"""The random operators: their distributions, and what a seed promises."""

import math

import numpy as np
import pytest
from support import assert_same, build, f32, load

import ortpy

COUNT = 40_001


def draw(body, x, threads=2):
    return load(build(body, {"x": x}, dynamic=True), threads).run(None, {"x": x})[0]


def assert_distributed(values, cumulative):
    """Kolmogorov and Smirnov's test, and no correlation between neighbours."""
    values, bound = values.astype(np.float64), 2 / math.sqrt(values.size)
    assert np.abs(cumulative(np.sort(values)) - np.linspace(0, 1, values.size)).max() < bound
    assert abs(np.corrcoef(values[1:], values[:-1])[0, 1]) < 2 * bound


@pytest.mark.parametrize("dtype", [np.float16, np.float32, np.float64])
def test_normal(dtype):
    y = draw("y = RandomNormalLike<mean=1.0, scale=3.0, seed=1.0>(x)", np.zeros(COUNT, dtype))
    assert y.dtype == dtype
    assert_distributed(y, np.vectorize(lambda x: (1 + math.erf((x - 1) / 3 / math.sqrt(2))) / 2))


@pytest.mark.parametrize("dtype", [np.float16, np.float32, np.float64])
def test_uniform(dtype):
    y = draw("y = RandomUniformLike<low=-1.0, high=3.0, seed=1.0>(x)", np.zeros(COUNT, dtype))
    assert y.dtype == dtype
    assert_distributed(y, lambda x: (x + 1) / 4)


def test_uniform_never_reaches_its_upper_bound():
    y = draw("y = RandomUniformLike<low=16777214.0, high=16777216.0>(x)", f32(np.zeros(99)))
    assert y.max() < 16777216


@pytest.mark.parametrize("shape", [(), (0, 3), (2, 3)])
def test_like_takes_only_the_shape(shape):
    y = draw("y = RandomNormalLike<dtype=11>(x)", np.zeros(shape, np.int64))
    assert (y.dtype, y.shape) == (np.float64, shape)


@pytest.mark.parametrize("op", ["RandomNormal", "RandomUniform"])
def test_seed_fixes_the_series_of_runs_at_any_thread_count(op):
    model = build(f"y = {op}<shape=[{COUNT}], seed=7.0>()", {})
    one, other = load(model, threads=1), load(model, threads=3)
    first, second = (one.run(None, {})[0] for _ in range(2))
    assert not np.array_equal(first, second)
    assert_same(other.run(None, {})[0], first, tol=0)
    assert_same(other.run(None, {})[0], second, tol=0)


def test_unseeded_nodes_are_neither_merged_nor_repeated():
    model = build("a = RandomNormal<shape=[9]>()  b = RandomNormal<shape=[9]>()", {}, ["a", "b"])
    draws = [*load(model).run(None, {}), *load(model).run(None, {})]
    assert len({array.tobytes() for array in draws}) == 4


def test_bernoulli():
    odds = f32([0, 0.25, 1])
    y = draw("y = Bernoulli<dtype=9, seed=1.0>(x)", np.tile(odds, (COUNT, 1)))
    assert y.dtype == bool
    assert y.mean(0) == pytest.approx(odds, rel=0.04)


def test_multinomial():
    logits = f32([[1000, 1000 + math.log(3), -np.inf], [-np.inf, -np.inf, -5]])
    y = draw(f"y = Multinomial<sample_size={COUNT}, seed=1.0>(x)", logits)
    assert (y.dtype, y.shape) == (np.int32, (2, COUNT))
    assert np.bincount(y[0]) / COUNT == pytest.approx([0.25, 0.75], abs=0.01)
    assert (y[1] == 2).all()


@pytest.mark.parametrize("row", [[], [np.nan, 0], [-np.inf]], ids=str)
def test_multinomial_needs_a_possible_class(row):
    with pytest.raises(ortpy.InvalidArgument, match="row 0"):
        draw("y = Multinomial(x)", f32([row]))
