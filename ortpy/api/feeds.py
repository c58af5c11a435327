"""Checks and converts what callers feed. Passes rely on the declared types and fixed sizes."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np

from ortpy._kernels import dtypes
from ortpy.errors import InvalidArgument
from ortpy.runtime.constant import Array
from ortpy.runtime.interface import Interface, ValueType, no_such_name

_REQUIRED = object()


class MissingInput(InvalidArgument, ValueError):
    """onnxruntime raises ValueError here, and ortpy promises a Fail."""


class Input:
    __slots__ = ("accepted_shape", "default", "dtype", "name", "type")

    def __init__(self, name: str, value_type: ValueType, default: Array | None) -> None:
        self.name, self.type = name, value_type
        self.default = (
            default if default is not None or value_type.kind == "optional" else _REQUIRED
        )
        is_numeric = value_type.kind == "tensor" and value_type.dtype not in (0, dtypes.STRING)
        # An array of this dtype and of the shape last accepted needs no further look.
        self.dtype = dtypes.numpy_type(value_type.dtype) if is_numeric else None
        self.accepted_shape: tuple[int, ...] | None = None
        if default is not None:  # passes rely on the declared type, whoever gives the value
            self.default = self.convert(default)

    def convert(self, value: Any) -> Any:
        # An unpickled array has a dtype that is equal to ours, but another object.
        is_familiar = type(value) is np.ndarray and value.shape == self.accepted_shape
        if is_familiar and self.dtype is not None and value.dtype == self.dtype:
            return value
        value = convert(value, self.type, f"input '{self.name}'")
        if self.dtype is not None:
            self.accepted_shape = value.shape
        return value


class TextInput(Input):
    """Its strings must be looked at on every call."""

    __slots__ = ("is_clean",)

    def __init__(self, name: str, value_type: ValueType, default: Array | None) -> None:
        from ortpy._kernels.classical.strings import holds_only_str

        self.is_clean = holds_only_str
        super().__init__(name, value_type, default)

    def convert(self, value: Any) -> Any:
        if type(value) is not np.ndarray or not self.is_clean(value):
            return super().convert(value)
        if value.shape != self.accepted_shape:
            value = _with_shape(value, self.type, f"input '{self.name}'")
            self.accepted_shape = value.shape
        return value


def inputs_of(interface: Interface) -> list[Input]:
    fixed, defaults = set(interface.fixed), interface.defaults
    return [
        (TextInput if kind[:2] == ("tensor", dtypes.STRING) else Input)(
            name, kind, defaults.get(name)
        )
        for name, kind in interface.inputs
        if name not in fixed
    ]


def arguments_for(inputs: list[Input], feeds: Mapping[str, Any]) -> list[Any]:
    """The program's arguments, in order. A feed of None counts as not given."""
    if type(feeds) is not dict:
        if not hasattr(feeds, "keys"):
            raise InvalidArgument(
                f"feeds must map input names {[entry.name for entry in inputs]} to values, "
                f"but are of type {type(feeds).__name__}"
            )
        feeds = dict(feeds)
    arguments, unused = [], len(feeds)
    for entry in inputs:
        value = feeds.get(entry.name)
        if value is None:
            if entry.default is _REQUIRED:
                raise _wrong_names(inputs, feeds)
            value = entry.default
        else:
            unused -= 1
            if (
                type(value) is not np.ndarray
                or value.dtype is not entry.dtype
                or value.shape != entry.accepted_shape
            ):
                value = entry.convert(value)
        arguments.append(value)
    if unused and unused > sum(value is None for value in feeds.values()):
        raise _wrong_names(inputs, feeds)
    return arguments


def _wrong_names(inputs: list[Input], feeds: Mapping[str, Any]) -> InvalidArgument:
    names = [entry.name for entry in inputs]
    given = [name for name, value in feeds.items() if value is not None]
    missing = [e.name for e in inputs if e.default is _REQUIRED and e.name not in given]
    how = "missing from the feeds" + (", or None" if any(name in feeds for name in missing) else "")
    faults = [f"required inputs {missing} are {how}"] if missing else []
    faults += [no_such_name("input", name, names) for name in given if name not in names][:3]
    return (MissingInput if missing else InvalidArgument)("; ".join(faults))


def convert(value: Any, expected: ValueType, role: str) -> Any:
    """`value` as the runtime holds that type. `role` names it in errors."""
    if hasattr(value, "_ortpy_value"):  # an OrtValue
        value = value._ortpy_value
    if expected.content is None:
        return _with_shape(as_tensor(value, expected.dtype, role), expected, role)
    # The shapes inside containers are hints, on which nothing relies.
    content = expected.content._replace(shape=None)
    if expected.kind == "optional":
        return None if value is None else convert(value, content, role)
    if expected.kind == "map":
        return _as_map(value, expected, role)
    if not isinstance(value, list | tuple):
        raise InvalidArgument(f"{role} is {expected} and takes a list, not {_kind(value)}")
    return [convert(item, content, f"item {i} of {role}") for i, item in enumerate(value)]


def _as_map(value: Any, expected: ValueType, role: str) -> dict[Any, Any]:
    if isinstance(value, list | tuple) and len(value) == 1:
        (value,) = value
    if not isinstance(value, Mapping):
        raise InvalidArgument(f"{role} is {expected} and takes a dict, not {_kind(value)}")
    assert expected.content is not None
    keys = as_tensor(list(value), expected.dtype, f"a key of {role}")
    values = as_tensor(list(value.values()), expected.content.dtype, f"a value of {role}")
    return dict(zip(keys.tolist(), values.tolist(), strict=True))


def as_tensor(value: Any, dtype: int, role: str) -> Array:
    """Arrays must have the element type already; Python values are converted without loss."""
    is_python = isinstance(value, list | tuple | range | int | float | complex | str | bytes)
    if not is_python and not isinstance(value, np.ndarray | np.generic):
        value = _foreign_array(value, role)
    if dtype == dtypes.STRING:
        return _as_strings(value, role)
    try:
        array = np.asarray(value)
    except (ValueError, TypeError, RuntimeError) as error:
        raise InvalidArgument(f"{role} is not a rectangular array: {error}") from None
    if dtype == dtypes.UNKNOWN:
        return _as_strings(array, role) if array.dtype.kind in "OSUT" else array
    wanted = dtypes.numpy_type(dtype)
    if array.dtype == wanted:
        return array
    if is_python or isinstance(value, np.generic):
        if array.dtype.kind in "SU":  # one string has made text of all
            array = np.array(value, object)
        elif is_python and wanted.kind in "iu" and array.dtype.kind == "f":
            array = _with_exact_integers(value, array)
        return without_loss(array, wanted, role)
    if array.dtype.newbyteorder("=") == wanted:
        return array.astype(wanted)
    raise InvalidArgument(
        f"{role} must be {wanted.name}, but is {array.dtype.name}: convert it with "
        f".astype('{wanted.name}')"
    )


def _foreign_array(value: Any, role: str) -> Array:
    try:
        if hasattr(value, "detach"):  # torch refuses to export a tensor that tracks gradients
            value = value.detach()
        if str(getattr(value, "dtype", "")) == "torch.bfloat16":
            return np.asarray(value.float()).astype(dtypes.numpy_type(dtypes.BFLOAT16))
        has_only_dlpack = hasattr(value, "__dlpack__") and not hasattr(value, "__array__")
        if has_only_dlpack or type(value).__name__ == "PyCapsule":
            from ortpy.api.dlpack import from_dlpack

            return from_dlpack(value)
        array = np.asarray(value)
    except (ValueError, TypeError, RuntimeError, BufferError) as error:
        raise InvalidArgument(f"{role} cannot be read as an array: {error}") from None
    if array.dtype == object and array.ndim == 0:
        raise InvalidArgument(f"{role} must be an array, not {_kind(value)}")
    return array


def _with_exact_integers(value: Any, rounded: Array) -> Array:
    """One float in a list has numpy make floats of all, which rounds integers past 2**53."""
    return np.array(value, object) if (np.abs(rounded) >= 2.0**53).any() else rounded


def _from_python_numbers(numbers: Array, wanted: np.dtype[Any], role: str) -> Array:
    """numpy keeps a list's numbers as objects if one of them is too large for 64 bits."""
    converted = np.empty(numbers.size, np.float64 if "float" in wanted.name else wanted)
    for index, number in enumerate(numbers.flat):
        try:
            converted[index] = number
            is_lost = converted.dtype.kind in "iub" and converted[index].item() != number
        except (OverflowError, ValueError):
            is_lost = True
        if is_lost:
            is_long = isinstance(number, int) and number.bit_length() > 128
            shown = f"a number of {number.bit_length()} bits" if is_long else number
            raise InvalidArgument(f"{role} is {wanted.name}, which cannot hold {shown}")
    return converted.reshape(numbers.shape)


def without_loss(array: Array, wanted: np.dtype[Any], role: str) -> Array:
    if array.dtype.hasobject and all(isinstance(x, int | float) for x in array.flat):
        array = _from_python_numbers(array, wanted, role)
    if array.dtype.kind in "OSUTMm" or (array.dtype.kind == "c" and wanted.kind != "c"):
        raise InvalidArgument(f"{role} must be {wanted.name}, but holds {_first_odd_item(array)}")
    with np.errstate(all="ignore"):
        converted = array.astype(wanted)
        if "float" in wanted.name or wanted.kind == "c":  # rounding is expected, overflow is not
            lost = np.isfinite(array) & ~np.isfinite(converted)
        else:
            lost = converted != array
    if lost.any():
        raise InvalidArgument(f"{role} is {wanted.name}, which cannot hold {array[lost][0]}")
    return converted


def _first_odd_item(array: Array) -> str:
    for index, item in enumerate(array.ravel().tolist()):
        if not isinstance(item, int | float):
            place = [int(axis) for axis in np.unravel_index(index, array.shape)]
            kind = "the text " if isinstance(item, str) else ""
            return f"{kind}{item!r:.40}" + (f" at {place}" if place else "")
    return str(array.dtype)


def _as_strings(value: Any, role: str) -> Array:
    """A column of text may hold None, NaN or a number. As in onnxruntime, str() spells these."""
    if isinstance(value, np.ndarray) and value.dtype.kind not in "OSUT":
        raise InvalidArgument(f"{role} must hold strings, but is {value.dtype.name}")
    if type(value) is np.ndarray and value.dtype.kind == "U":
        return value.astype(object)
    array = np.array(value, object, order="C")
    items = array.reshape(-1)
    for index, item in enumerate(items.tolist()):
        if isinstance(item, bytes):
            items[index] = item.decode(errors="surrogateescape")
        elif isinstance(item, list | tuple | dict | np.ndarray):
            raise InvalidArgument(f"{role} must hold strings, but holds {_kind(item)}")
        elif not isinstance(item, str):
            items[index] = str(item)
        elif type(item) is not str:
            items[index] = str.__str__(item)
    return array


def _with_shape(array: Array, expected: ValueType, role: str) -> Array:
    shape = expected.shape
    if shape is None:
        return array
    if not shape and array.size == 1:  # onnxruntime lets [x] stand for a scalar
        return array.reshape(())
    if len(shape) != array.ndim:
        fault = f"has rank {array.ndim}, not {len(shape)}"
    else:
        for axis, size in enumerate(array.shape):
            if size != shape[axis] and isinstance(shape[axis], int):
                fault = f"has {size} entries on axis {axis}, not {shape[axis]}"
                break
        else:
            return array
    raise InvalidArgument(
        f"{role} {fault}: its shape is {list(array.shape)}, and the model takes {list(shape)}"
    )


def _kind(value: object) -> str:
    return "None" if value is None else f"a value of type {type(value).__name__}"
