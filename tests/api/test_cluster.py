import os
import signal

import dask.array as da
import dask.dataframe as dd
import numpy as np
import pandas as pd
import pytest
from distributed import Client, LocalCluster
from support import assert_same, build, load, rand

import ortpy

X, W = rand(64, 8), rand(8, 3)


def linear():
    return load(build("y = MatMul(x, w)", {"x": X}, consts={"w": W}, dynamic=True))


def test_arrays_chunked_in_any_way():
    rows = da.from_array(X, chunks=((30, 0, 34), 5))
    assert_same(ortpy.map_dask(linear(), rows).compute(), X @ W)
    session = load(build("s = Neg(a)  y = Add(a, b)", {"a": X, "b": X}, "sy", dynamic=True))
    data = {"a": da.from_array(X, 10), "b": da.from_array(2 * X, 16)}
    assert_same(ortpy.map_dask(session, data, output="y").compute(), 3 * X)


@pytest.mark.parametrize("precision", ["int16", "bfloat16", "int8"])
def test_chunks_keep_the_precision_of_the_session(precision):
    x, options = rand(64, 128), ortpy.SessionOptions()
    options.precision, options.use_deterministic_compute = precision, True
    model = build("y = MatMul(x, w)", {"x": x}, consts={"w": rand(128, 64)}, dynamic=True)
    session = ortpy.InferenceSession(model.SerializeToString(), options)
    scores = ortpy.map_dask(session, da.from_array(x, (10, 128))).compute()
    assert_same(scores, session.run(None, {"x": x})[0], tol=0)


def test_dataframes_keep_their_index():
    table = pd.DataFrame(X.astype(np.float64), index=np.arange(100, 164), columns=list("abcdefgh"))
    scores = ortpy.map_dask(linear(), dd.from_pandas(table, 3)).compute()
    assert list(scores.columns) == ["y_0", "y_1", "y_2"]
    assert scores.index.equals(table.index)
    assert_same(scores.to_numpy(), X @ W)
    session = load(build("y = Sub(c, a)", {"a": X[:, 0], "c": X[:, 0]}, dynamic=True))
    scores = ortpy.map_dask(session, dd.from_pandas(table, 3)).compute()
    assert_same(scores["y"].to_numpy(), X[:, 2] - X[:, 0])


def test_a_series_is_one_column():
    series = dd.from_pandas(pd.Series(X[:, 0], np.arange(100, 164)), 3)
    session = load(build("y = Neg(x)", {"x": X[:, 0]}, dynamic=True))
    scores = ortpy.map_dask(session, series).compute()
    assert scores.index.equals(series.compute().index)
    assert_same(scores["y"].to_numpy(), -X[:, 0])


def test_a_column_of_text_may_have_missing_values():
    words = np.array(["a", None, "b", np.nan], object)
    session = load(build("y = Equal(x, a)", {"x": words}, consts={"a": words[:1]}, dynamic=True))
    scores = ortpy.map_dask(session, dd.from_pandas(pd.Series(words), 2)).compute()
    assert scores["y"].tolist() == [True, False, False, False]


def test_an_output_without_a_row_for_each_row_is_refused():
    session = load(build("y = ReduceMax(x)", {"x": X}, dynamic=True))
    with pytest.raises(ortpy.InvalidArgument, match="for each row"):
        ortpy.map_dask(session, da.from_array(X, 16)).compute()


def test_a_cluster_finishes_when_a_worker_is_killed(tmp_path):
    marker = tmp_path / "killed"

    def kill_one_worker_midway(block, block_id=None):
        if block_id[0] == 8 and not marker.exists():
            marker.touch()
            os.kill(os.getpid(), signal.SIGKILL)
        return block

    def loaded_sessions():
        from ortpy.api import cluster

        return [session._threads for session in cluster._sessions.values()]

    rows = da.from_array(X, (4, 8)).map_blocks(kill_one_worker_midway, meta=X[:0])
    layout = {"n_workers": 2, "threads_per_worker": 1, "local_directory": str(tmp_path)}
    with (
        LocalCluster(host="127.0.0.1", dashboard_address=None, **layout) as cluster,
        Client(cluster) as client,
    ):
        assert_same(client.compute(ortpy.map_dask(linear(), rows)).result(120), X @ W)
        client.wait_for_workers(2, timeout=120)
        loaded = list(client.run(loaded_sessions).values())
    assert marker.exists()
    assert sorted(loaded) in ([[], [1]], [[1], [1]])
