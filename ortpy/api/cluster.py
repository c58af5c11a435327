"""Batch scoring with Dask."""

from __future__ import annotations

import hashlib
import pickle
import threading
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from ortpy._kernels import dtypes
from ortpy.api.feeds import without_loss
from ortpy.api.metadata import NodeArg
from ortpy.errors import InvalidArgument
from ortpy.runtime.constant import Array
from ortpy.runtime.system import after_fork
from ortpy.session import InferenceSession

KEPT_SESSIONS = 4  # in each worker process

_sessions: dict[str, InferenceSession] = {}
_loading = threading.Lock()


def _renew_lock() -> None:
    """The thread that held it during a fork does not exist in the child."""
    global _loading
    _loading = threading.Lock()


after_fork(_renew_lock)


class Job(NamedTuple):
    key: str  # of the session, in `_sessions`
    threads: int
    output: str
    dtype: np.dtype[Any]
    row_shape: tuple[int, ...]


def map_dask(
    session: InferenceSession, data: Any, *, output: str | None = None, threads: int = 1
) -> Any:
    """Lazily runs the model over the rows of `data`; returns one output, by default the first.

    `data` is a Dask array, a dict of them by input name, or a Dask dataframe or series, which
    gives a dataframe back. Each worker process loads the model once. Dask runs a task on each
    core, hence `threads=1`.
    """
    try:
        import cloudpickle
        import dask
        import dask.array as da
    except ImportError as error:
        raise ImportError(f"map_dask needs ortpy's `dask` extra: {error}") from None
    if not isinstance(session, InferenceSession):
        raise TypeError(f"map_dask takes an InferenceSession, not a {type(session).__name__}")
    is_table = hasattr(data, "map_partitions") and hasattr(data, "ndim")
    if is_table and data.ndim == 1:
        data = data.to_frame()
    if not is_table and not isinstance(data, Mapping):
        data = {session.get_inputs()[0].name: data}
    if not is_table and not all(isinstance(x, da.Array) and x.ndim for x in data.values()):
        raise TypeError(
            "map_dask takes a Dask array of rows, a dict of them, a dataframe or a series"
        )

    described = session.get_outputs()[session._indices_of([output])[0] if output else 0]
    pickled = cloudpickle.dumps(session)
    key = f"ortpy-session-{hashlib.sha256(pickled).hexdigest()}-{threads}"
    job = Job(key, threads, described.name, *_row_type(session, described, data, is_table))
    # One key of the graph, so that the model travels to each worker once, and again to a new one.
    model = dask.delayed(pickled, name=key, traverse=False)
    if is_table:
        meta = _as_table(np.empty((0, *job.row_shape), job.dtype), job.output, data._meta.index)
        return data.map_partitions(_score_table, model, job, meta=meta)

    axes = {f"output{axis}": size for axis, size in enumerate(job.row_shape)}
    operands: list[Any] = [model, None, job, None, tuple(data), None]
    for index, array in enumerate(data.values()):
        operands += [array, ("row", *(f"input{index}.{axis}" for axis in range(1, array.ndim)))]
    meta = np.empty((0,) * (1 + len(axes)), job.dtype)
    return da.blockwise(
        _score_block, ("row", *axes), *operands, new_axes=axes, concatenate=True, meta=meta
    )


def _row_type(
    session: InferenceSession, output: NodeArg, data: Any, is_table: bool
) -> tuple[np.dtype[Any], tuple[int, ...]]:
    """Dask needs these beforehand. If the model does not tell, one row is run to find out."""
    kind, dtype, shape, _ = output._type
    if kind != "tensor":
        return np.dtype(object), ()
    sizes = tuple(size for size in (shape or ())[1:] if isinstance(size, int))
    if dtype and shape and len(sizes) == len(shape) - 1:
        return dtypes.numpy_type(dtype), sizes
    if is_table:
        feeds = _table_feeds(session, data.head(1, npartitions=-1))
    else:
        feeds = {name: array.blocks[0].compute()[:1] for name, array in data.items()}
    (result,) = session.run([output.name], feeds)
    return result.dtype, result.shape[1:]


def _worker_session(pickled: bytes, job: Job) -> InferenceSession:
    with _loading:
        session = _sessions.pop(job.key, None) or pickle.loads(pickled)
        session._threads = job.threads
        _sessions[job.key] = session  # the most recently used comes last
        if len(_sessions) > KEPT_SESSIONS:
            del _sessions[next(iter(_sessions))]
    return session


def _score(session: InferenceSession, job: Job, feeds: dict[str, Array], rows: int) -> Array:
    if rows == 0:
        return np.empty((0, *job.row_shape), job.dtype)
    (result,) = session.run([job.output], feeds)
    array: Array = np.fromiter(result, object) if isinstance(result, list) else result
    if array.shape != (rows, *job.row_shape):
        raise InvalidArgument(
            f"output '{job.output}' has the shape {list(array.shape)} for {rows} rows, not "
            f"{[rows, *job.row_shape]}: map_dask needs one result of a fixed shape for each row"
        )
    return array


def _score_block(pickled: bytes, job: Job, names: tuple[str, ...], *blocks: Array) -> Array:
    feeds = dict(zip(names, blocks, strict=True))
    return _score(_worker_session(pickled, job), job, feeds, len(blocks[0]))


def _score_table(table: Any, pickled: bytes, job: Job) -> Any:
    session = _worker_session(pickled, job)
    feeds = _table_feeds(session, table) if len(table) else {}
    return _as_table(_score(session, job, feeds, len(table)), job.output, table.index)


def _table_feeds(session: InferenceSession, table: Any) -> dict[str, Array]:
    """Each input takes the column of its name. A sole input without one takes all columns."""
    feeds, inputs = {}, session.get_inputs()
    for entry in inputs:
        if entry.name in table.columns:
            columns = [entry.name]
        elif len(inputs) == 1:
            columns = list(table.columns)
        else:
            raise InvalidArgument(f"the dataframe has no column for the input '{entry.name}'")
        wanted = dtypes.numpy_type(entry._type.dtype)
        parts = [table[column].to_numpy() for column in columns]
        if wanted.hasobject:
            parts = [part.astype(object) for part in parts]
        else:
            parts = [
                without_loss(part, wanted, f"column {column!r}")
                for part, column in zip(parts, columns, strict=True)
            ]
        is_vector = len(entry.shape) == 1 and len(parts) == 1
        feeds[entry.name] = parts[0] if is_vector else np.stack(parts, axis=1)
    return feeds


def _as_table(result: Array, name: str, index: Any) -> Any:
    import pandas

    width = int(np.prod(result.shape[1:]))
    columns = [name] if width == 1 else [f"{name}_{column}" for column in range(width)]
    return pandas.DataFrame(result.reshape(len(result), width), index, columns, result.dtype)
