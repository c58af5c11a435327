"""TensorProto and SparseTensorProto as Constants."""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import partial

import numpy as np

from ortpy._kernels import dtypes
from ortpy._kernels.runtime.core import RANK_LIMIT
from ortpy.compiler.graph.proto import Message, TensorProto
from ortpy.errors import InvalidGraph
from ortpy.runtime.constant import Array, Constant

# Given a tensor whose bytes are stored elsewhere and how many it needs, checks that they are there
# and returns a function that reads them into a new uint8 array.
Locate = Callable[[Message, int], Callable[[], Array]]

PACKED_BITS = {
    **dict.fromkeys((dtypes.INT4, dtypes.UINT4, dtypes.FLOAT4E2M1), 4),
    **dict.fromkeys((dtypes.INT2, dtypes.UINT2), 2),
    **dict.fromkeys((dtypes.FLOAT6E2M3, dtypes.FLOAT6E3M2), 6),
}
TYPED_FIELDS = {
    **dict.fromkeys((dtypes.FLOAT32, dtypes.COMPLEX64), ("float_data", np.float32)),
    **dict.fromkeys((dtypes.FLOAT64, dtypes.COMPLEX128), ("double_data", np.float64)),
    **dict.fromkeys((dtypes.UINT32, dtypes.UINT64), ("uint64_data", np.uint64)),
    dtypes.INT64: ("int64_data", np.int64),
}


def read_tensor(tensor: Message, locate: Locate | None = None) -> Constant:
    dtype, shape = tensor.data_type, _checked_shape(tensor.name, tensor.dims)
    numpy_type, count = dtypes.numpy_type(dtype), math.prod(shape)
    if dtype == dtypes.STRING:
        _expect(tensor, len(tensor.string_data), count, "strings")
        strings = [text.decode(errors="surrogateescape") for text in tensor.string_data]
        return Constant.of(np.array(strings, object).reshape(shape))
    bits = PACKED_BITS.get(dtype) or 8 * numpy_type.itemsize
    size = (count * bits + 7) // 8
    if tensor.data_location == TensorProto.EXTERNAL:
        if locate is None:
            raise InvalidGraph(f"tensor '{tensor.name}' has external data, which is out of reach")
        return Constant(dtype, shape, partial(_decode, tensor, shape, size, locate(tensor, size)))
    if tensor.HasField("raw_data"):
        return Constant(dtype, shape, partial(_decode, tensor, shape, size, None))
    field, field_type = TYPED_FIELDS.get(dtype, ("int32_data", np.int32))
    values = np.array(getattr(tensor, field), field_type)
    if values.dtype.kind != "f":  # each holds one element's bits, or one packed byte
        values = values.astype(f"u{numpy_type.itemsize}")
    if bits == 6:  # unlike raw data, these are not packed
        _expect(tensor, values.size, count, "values")
        return Constant.of(values.view(numpy_type).reshape(shape))
    return Constant.of(_decode(tensor, shape, size, lambda: values.view(np.uint8)))


def _decode(
    tensor: Message, shape: tuple[int, ...], size: int, read: Callable[[], Array] | None
) -> Array:
    data = read() if read else np.frombuffer(tensor.raw_data, np.uint8)
    _expect(tensor, data.size, size, "bytes")
    if bits := PACKED_BITS.get(dtype := tensor.data_type):
        data = _unpack(data, bits, math.prod(shape))
    elif dtype == dtypes.BOOL:
        data = data != 0
    return data.view(dtypes.numpy_type(dtype)).reshape(shape)


def _expect(tensor: Message, found: int, needed: int, unit: str) -> None:
    if found != needed:
        raise InvalidGraph(
            f"tensor '{tensor.name}' is {dtypes.name_of(tensor.data_type)}{list(tensor.dims)}, "
            f"which takes {needed} {unit}, but holds {found}"
        )


def read_sparse_tensor(sparse: Message, locate: Locate | None = None) -> Constant:
    name = sparse.values.name
    shape = _checked_shape(name, sparse.dims)
    values, indices = read_tensor(sparse.values, locate), read_tensor(sparse.indices, locate)

    def densify() -> Array:
        dense = np.zeros(shape, dtypes.numpy_type(values.dtype))
        if values.dtype == dtypes.STRING:
            dense[...] = ""
        at = indices.array()
        try:
            coordinates, bounds = (at.T, shape) if at.ndim == 2 else (at[None], (dense.size,))
            flat = np.ravel_multi_index(tuple(coordinates), bounds)
            dense.reshape(-1)[flat] = values.array().reshape(flat.shape)
        except (ValueError, TypeError) as error:
            raise InvalidGraph(f"sparse tensor '{name}' has bad indices: {error}") from None
        return dense

    return Constant(values.dtype, shape, densify)


def raw_bytes(array: Array, dtype: int) -> bytes:
    """As `raw_data` holds them. An older onnx package cannot write the narrow types itself."""
    if (bits := PACKED_BITS.get(dtype)) is None:
        return array.tobytes()
    elements = array.reshape(-1, 1).view(np.uint8)
    stream = np.unpackbits(elements, axis=1, count=bits, bitorder="little")
    return np.packbits(stream, bitorder="little").tobytes()


def _checked_shape(name: str, dims: Message) -> tuple[int, ...]:
    shape = tuple(dims)
    if len(shape) > RANK_LIMIT:
        raise InvalidGraph(f"tensor '{name}' has rank {len(shape)}; the limit is {RANK_LIMIT}")
    if shape and (min(shape) < 0 or math.prod(dim for dim in shape if dim) >= 1 << 56):
        raise InvalidGraph(f"tensor '{name}' has the impossible shape {list(shape)}")
    return shape


def _unpack(data: Array, bits: int, count: int) -> Array:
    """Elements narrower than a byte, lowest bits first, as one byte each."""
    if 8 % bits == 0:
        shifts = np.arange(0, 8, bits, dtype=np.uint8)
        return ((data[:, None] >> shifts) & np.uint8((1 << bits) - 1)).ravel()[:count]
    stream = np.unpackbits(data, count=count * bits, bitorder="little")
    return np.packbits(stream.reshape(count, bits), axis=1, bitorder="little").ravel()
