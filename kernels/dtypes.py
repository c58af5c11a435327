"""Element types: ONNX's numbers for them, and their numpy equivalents."""

from typing import Any

import numpy as np

from ortpy._kernels import errors

UNKNOWN = 0
FLOAT32, UINT8, INT8, UINT16, INT16, INT32, INT64, STRING, BOOL = range(1, 10)
FLOAT16, FLOAT64, UINT32, UINT64, COMPLEX64, COMPLEX128, BFLOAT16 = range(10, 17)
FLOAT8E4M3FN, FLOAT8E4M3FNUZ, FLOAT8E5M2, FLOAT8E5M2FNUZ, UINT4, INT4 = range(17, 23)
FLOAT4E2M1, FLOAT8E8M0, UINT2, INT2, FLOAT6E2M3, FLOAT6E3M2 = range(23, 29)

HALVES = frozenset({FLOAT16, BFLOAT16})
FLOATS = HALVES | {FLOAT32, FLOAT64}
INTEGERS = frozenset({INT8, INT16, INT32, INT64, UINT8, UINT16, UINT32, UINT64})

_NAMES = (
    *("undefined", "float32", "uint8", "int8", "uint16", "int16", "int32", "int64", "string"),
    *("bool", "float16", "float64", "uint32", "uint64", "complex64", "complex128", "bfloat16"),
    *("float8_e4m3fn", "float8_e4m3fnuz", "float8_e5m2", "float8_e5m2fnuz", "uint4", "int4"),
    *("float4_e2m1fn", "float8_e8m0fnu", "uint2", "int2", "float6_e2m3fn", "float6_e3m2fn"),
)
_NUMPY: dict[int, np.dtype[Any]] = {
    code: np.dtype(object if code == STRING else _NAMES[code]) for code in range(1, BFLOAT16)
}
_CODES = {dtype: code for code, dtype in _NUMPY.items()}


def name_of(code: int) -> str:
    return _NAMES[code] if 0 <= code < len(_NAMES) else f"element type {code}"


def numpy_type(code: int) -> np.dtype[Any]:
    if code not in _NUMPY:
        if not 0 < code < len(_NAMES):
            raise errors.InvalidGraph(f"{code} is not an ONNX element type")
        import ml_dtypes  # slow to import, and most models never need it

        if not hasattr(ml_dtypes, _NAMES[code]):
            raise errors.NotImplemented(
                f"ml_dtypes {ml_dtypes.__version__} has no {_NAMES[code]}: upgrade it, with "
                "`pip install --upgrade ml_dtypes`"
            )
        _NUMPY[code] = np.dtype(getattr(ml_dtypes, _NAMES[code]))
    return _NUMPY[code]


def code_of(dtype: np.dtype[Any]) -> int:
    if dtype not in _CODES:
        if dtype.kind in "UT":
            return STRING
        if dtype.name not in _NAMES:
            raise errors.InvalidArgument(f"ONNX has no element type for numpy's {dtype}")
        _CODES[dtype] = _NAMES.index(dtype.name)
    return _CODES[dtype]
