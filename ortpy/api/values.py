"""OrtValue: onnxruntime's wrapper of a value. Here it wraps the numpy array or list itself."""

from __future__ import annotations

import operator
from collections.abc import Sequence
from typing import Any

import numpy as np

from ortpy._kernels import dtypes
from ortpy.api.feeds import as_tensor
from ortpy.errors import InvalidArgument, RuntimeException
from ortpy.runtime.constant import Array
from ortpy.runtime.interface import element_name


# onnxruntime's OrtValue and IOBinding raise RuntimeError, which callers may well catch.
class InvalidValue(InvalidArgument, RuntimeError):
    pass


class BoundRunFailed(RuntimeException, RuntimeError):
    pass


def element_code(element_type: Any) -> int:
    """ONNX's number for a numpy type, or for that number."""
    if not isinstance(element_type, int):
        return dtypes.code_of(np.dtype(element_type))
    if element_name(element_type) == "undefined":
        raise InvalidValue(f"{element_type} is not an ONNX element type")
    return element_type


def expect_cpu(device_type: str) -> None:
    if str(device_type).lower() != "cpu":
        raise InvalidValue(f"ortpy has only the device 'cpu', not {device_type!r}")


def checked_shape(shape: Sequence[int]) -> tuple[int, ...]:
    sizes = tuple(map(operator.index, shape))
    if min(sizes, default=0) < 0:
        raise InvalidValue(f"the shape {list(sizes)} has a negative size")
    return sizes


def type_text(value: Any) -> str:
    if isinstance(value, np.ndarray):
        return f"tensor({element_name(dtypes.code_of(value.dtype))})"
    if isinstance(value, list):
        return f"seq({type_text(value[0]) if value else ''})"
    if isinstance(value, dict):
        key, item = next(iter(value.items()), (0, 0.0))
        items = {str: "string", int: "int64"}.get(type(item), "float")
        return f"map({'string' if isinstance(key, str) else 'int64'},tensor({items}))"
    return "optional()"


class OrtValue:
    """A tensor, a sequence, a map or an empty optional. Make one with the class methods."""

    __module__ = "ortpy"

    def __init__(self, value: Any) -> None:
        self._ortpy_value = value

    @classmethod
    def ortvalue_from_numpy(
        cls, numpy_obj: Array, /, device_type: str = "cpu", device_id: int = 0, vendor_id: int = -1
    ) -> OrtValue:
        """Shares the array's memory if it is contiguous and in the machine's byte order."""
        expect_cpu(device_type)
        array = as_tensor(numpy_obj, dtypes.UNKNOWN, "an OrtValue")
        return cls(np.asarray(array, array.dtype.newbyteorder("="), order="C"))

    @classmethod
    def ortvalue_from_numpy_with_onnx_type(cls, data: Array, /, onnx_element_type: int) -> OrtValue:
        """Reads the array's bits as another type of the same size, such as uint16 as bfloat16."""
        array = cls.ortvalue_from_numpy(data).numpy()
        wanted = dtypes.numpy_type(element_code(onnx_element_type))
        if wanted.itemsize != array.itemsize or wanted.hasobject != array.dtype.hasobject:
            raise InvalidValue(f"{array.dtype} elements cannot be read as {wanted}")
        return cls(array.view(wanted))

    @classmethod
    def ortvalue_from_shape_and_type(
        cls,
        shape: Sequence[int],
        element_type: Any,
        device_type: str = "cpu",
        device_id: int = 0,
        vendor_id: int = -1,
    ) -> OrtValue:
        """A tensor of zeros, or of empty strings."""
        expect_cpu(device_type)
        dtype, shape = dtypes.numpy_type(element_code(element_type)), checked_shape(shape)
        return cls(np.full(shape, "", dtype) if dtype.hasobject else np.zeros(shape, dtype))

    @classmethod
    def from_dlpack(cls, data: Any, /) -> OrtValue:
        """Takes a capsule, or an object that has `__dlpack__`, and shares its memory."""
        from ortpy.api.dlpack import from_dlpack

        try:
            return cls.ortvalue_from_numpy(from_dlpack(data))
        except (AttributeError, BufferError, RuntimeError, ValueError) as error:
            raise InvalidValue(f"this is no DLPack tensor in the CPU's memory: {error}") from None

    def numpy(self) -> Array:
        """The tensor itself, not a copy."""
        if not isinstance(self._ortpy_value, np.ndarray):
            raise InvalidValue(f"this OrtValue is {self.data_type()}, not a tensor")
        return self._ortpy_value

    def update_inplace(self, data: Array | OrtValue) -> None:
        target = self.numpy()
        source = data.numpy() if isinstance(data, OrtValue) else data
        source = as_tensor(source, self.element_type(), "the new value")
        if source.size != target.size:
            raise InvalidValue(f"{source.size} new values for a tensor of {target.size}")
        target[...] = source.reshape(target.shape)

    def shape(self) -> list[int]:
        return list(self.numpy().shape)

    def data_type(self) -> str:
        return type_text(self._ortpy_value)

    def element_type(self) -> int:
        return dtypes.code_of(self.numpy().dtype)

    def data_ptr(self) -> int:
        return int(self.numpy().__array_interface__["data"][0])

    def tensor_size_in_bytes(self) -> int:
        return self.numpy().nbytes

    def device_name(self) -> str:
        return "cpu"

    def has_value(self) -> bool:
        return self._ortpy_value is not None

    def is_tensor(self) -> bool:
        return isinstance(self._ortpy_value, np.ndarray)

    def is_tensor_sequence(self) -> bool:
        value = self._ortpy_value
        return isinstance(value, list) and all(isinstance(item, np.ndarray) for item in value)

    def is_sparse_tensor(self) -> bool:
        return False

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        return np.array(self.numpy(), dtype) if copy else np.asarray(self.numpy(), dtype)

    def __dlpack__(self, **options: Any) -> Any:
        from ortpy.api.dlpack import to_dlpack

        return to_dlpack(self.numpy(), **options)

    def __dlpack_device__(self) -> Any:
        return self.numpy().__dlpack_device__()

    def __reduce__(self) -> tuple[Any, ...]:
        return OrtValue, (self._ortpy_value,)
