"""The scatters that have no native form: means, and reductions of complex numbers."""

from __future__ import annotations

import numpy as np

from ortpy._kernels.tensor.indexing import index_error
from ortpy.compiler.opdef import kernels
from ortpy.errors import InvalidArgument
from ortpy.runtime.constant import Array
from ortpy.runtime.plan import Recipe


def scatter_by_numpy(reduction: str, axis: int | None) -> Recipe:
    """ScatterElements along `axis`, or ScatterND if that is None."""

    def scatter(data: Array, indices: Array, updates: Array) -> Array:
        indices = indices.astype(np.int64, casting="safe")
        positions = np.arange(data.size).reshape(data.shape)
        targets = (
            _slices(positions, indices) if axis is None else _elements(positions, indices, axis)
        )
        if updates.shape != targets.shape or updates.dtype != data.dtype:
            raise InvalidArgument(f"updates must be {data.dtype}{list(targets.shape)}")
        return _reduce(reduction, data.flatten(), targets.ravel(), updates.ravel()).reshape(
            data.shape
        )

    return kernels.NumpyKernel(scatter)


def _check(indices: Array, axis: int, limit: int, *suffix: int) -> None:
    for position in np.argwhere((indices < -limit) | (indices >= limit))[:1]:
        raise index_error([*position, *suffix], indices[tuple(position)], axis, limit)


def _elements(positions: Array, indices: Array, axis: int) -> Array:
    axis = range(positions.ndim)[axis]
    _check(indices, axis, positions.shape[axis])
    window = [slice(None if i == axis else size) for i, size in enumerate(indices.shape)]
    return np.take_along_axis(positions[tuple(window)], indices, axis)


def _slices(positions: Array, indices: Array) -> Array:
    columns = [indices[..., axis] for axis in range(indices.shape[-1])]
    for axis, column in enumerate(columns):
        _check(column, axis, positions.shape[axis], axis)
    if not columns:
        return np.broadcast_to(positions, indices.shape[:-1] + positions.shape)
    return np.asarray(positions[tuple(columns)])


def _reduce(reduction: str, data: Array, targets: Array, updates: Array) -> Array:
    if reduction in ("add", "mul"):
        (np.add if reduction == "add" else np.multiply).at(data, targets, updates)
        return data
    if reduction != "mean" or data.dtype.kind not in "iuf":
        raise InvalidArgument(f"the reduction {reduction!r} is not defined for {data.dtype}")
    counts = 1 + np.bincount(targets, minlength=data.size)
    if data.dtype.kind == "f":
        # Dividing first keeps a sum of large numbers finite.
        means = data.astype(np.float64) / counts
        np.add.at(means, targets, updates.astype(np.float64) / counts[targets])
        return means.astype(data.dtype)
    sums = data.astype(object)  # Python's integers do not overflow
    np.add.at(sums, targets, updates.astype(object))
    return np.asarray(sums // counts.astype(object), data.dtype)
