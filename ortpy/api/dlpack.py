"""DLPack for what numpy lacks: bare capsules, bfloat16 and the 8-bit floats.

numpy does the exchange, and keeps the memory alive. While it looks, a tensor of a type that it does
not know passes for unsigned integers of the same width.
"""

from __future__ import annotations

import ctypes
from types import SimpleNamespace
from typing import Any

import numpy as np

from ortpy._kernels import dtypes
from ortpy.runtime.constant import Array

# DLDataTypeCode, from dlpack.h.
UNSIGNED = 1
TYPE_CODES = {
    dtypes.BFLOAT16: 4,
    dtypes.FLOAT8E4M3FN: 10,
    dtypes.FLOAT8E4M3FNUZ: 11,
    dtypes.FLOAT8E5M2: 12,
    dtypes.FLOAT8E5M2FNUZ: 13,
    dtypes.FLOAT8E8M0: 14,
}

# Where the DLTensor begins, by the capsule's name, and where its type's code lies within it.
TENSOR_OFFSETS = {b"dltensor": 0, b"dltensor_versioned": 32}
TYPE_CODE_OFFSET = 20

_name_of = ctypes.PYFUNCTYPE(ctypes.c_char_p, ctypes.py_object)(
    ("PyCapsule_GetName", ctypes.pythonapi)
)
_pointer_of = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


def from_dlpack(source: Any) -> Array:
    """An array over the memory of a capsule, or of an object that has `__dlpack__`."""
    if isinstance(source, np.ndarray):
        return source
    capsule = source if type(source).__name__ == "PyCapsule" else source.__dlpack__()
    code, is_versioned = _type_code(capsule), _name_of(capsule) != b"dltensor"
    stated = code.value
    foreign = next((dtype for dtype, known in TYPE_CODES.items() if known == stated), None)
    code.value = UNSIGNED if foreign else stated
    try:
        array = np.from_dlpack(_Exporter(capsule))
    finally:
        code.value = stated
    if not is_versioned:  # such a capsule cannot be read-only, though numpy takes it to be
        interface = array.__array_interface__ | {"data": (array.ctypes.data, False)}
        array = np.asarray(SimpleNamespace(__array_interface__=interface, owner=array))
    return array.view(dtypes.numpy_type(foreign)) if foreign else array


def to_dlpack(array: Array, **options: Any) -> Any:
    if (code := TYPE_CODES.get(dtypes.code_of(array.dtype))) is None:
        return array.__dlpack__(**options)
    capsule = array.view(f"u{array.itemsize}").__dlpack__(**options)
    _type_code(capsule).value = code
    return capsule


class _Exporter:
    def __init__(self, capsule: Any) -> None:
        self.capsule = capsule

    def __dlpack__(self, **options: Any) -> Any:
        return self.capsule


def _type_code(capsule: Any) -> ctypes.c_uint8:
    if (name := _name_of(capsule)) not in TENSOR_OFFSETS:
        raise ValueError("the capsule holds no DLPack tensor, or has been used already")
    tensor = _pointer_of(capsule, name) + TENSOR_OFFSETS[name]
    return ctypes.c_uint8.from_address(tensor + TYPE_CODE_OFFSET)
