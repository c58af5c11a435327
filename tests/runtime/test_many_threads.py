"""Work as it is cut up for more cores than this machine has, and the model of its speed-up."""

import numpy as np
import pytest
from scaling import makespan, measure
from support import assert_same, build, load, rand


@pytest.mark.parametrize("threads", [3, 16, 64])
@pytest.mark.parametrize(
    ("body", "x", "w"),
    [
        ("y = MatMul(x, w)", (197, 1100), (1100, 200)),
        ("y = MatMul(x, w)", (7, 500), (500, 700)),
        ("y = MatMul(x, w)", (2001, 96), (96, 130)),
        ("y = Conv<pads = [1, 1, 1, 1], strides = [2, 2]>(x, w)", (1, 96, 14, 14), (200, 96, 3, 3)),
        ("y = Conv<group = 2>(x, w)", (1, 256, 9, 11), (192, 128, 1, 1)),
    ],
)
def test_products_give_one_threads_answer(body, x, w, threads):
    feeds = {"x": rand(*x)}
    model = build(body, feeds, consts={"w": rand(*w) / 32})
    assert_same(load(model, threads).run(None, feeds)[0], load(model, 1).run(None, feeds)[0], 1e-5)


def test_few_rows_are_cut_evenly_for_many_threads():
    feeds = {"x": rand(197, 512)}
    model = build("y = MatMul(x, w)", feeds, consts={"w": rand(512, 768)}).SerializeToString()
    (alone,), (shared,) = (measure(model, feeds, threads, rounds=1) for threads in (1, 16))
    assert alone.jobs == []
    assert shared.jobs and all(len(job) % 16 == 0 or len(job) >= 128 for job in shared.jobs)
    assert np.all(np.concatenate(shared.jobs) > 0)


@pytest.mark.parametrize(
    ("tasks", "threads", "duration"),
    [([5] * 8, 4, 10), ([5] * 9, 4, 15), ([1, 9], 8, 9), ([9, 1, 1, 1, 1, 1], 2, 9)],
)
def test_the_model_deals_and_steals_as_the_pool_does(tasks, threads, duration):
    assert makespan(tasks, threads) == duration
