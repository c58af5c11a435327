"""The preprocessing operators of ai.onnx.ml, and those that read or write maps."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from ortpy._kernels.dtypes import FLOAT32, FLOATS, INT32, INT64, STRING, numpy_type
from ortpy.compiler.graph.ir import Fact, Node, Value
from ortpy.compiler.opdef import kernels
from ortpy.compiler.opdef.builder import Builder
from ortpy.compiler.opdef.registry import INTERNAL, ML, composite, operator
from ortpy.compiler.opdef.signature import Floats, Ints, Strings
from ortpy.compiler.ops.classical.scores import as_float, class_labels
from ortpy.errors import InvalidArgument, InvalidGraph
from ortpy.runtime.constant import Array, Constant
from ortpy.runtime.plan import Recipe

NORMS = {"MAX": "ReduceMax", "L1": "ReduceL1", "L2": "ReduceL2"}
MAP_CASTS = {"TO_FLOAT": FLOAT32, "TO_INT64": INT64, "TO_STRING": STRING}


@composite(domain=ML)
def scaler(g: Builder, x: Value, *, offset: Floats = (), scale: Floats = ()) -> Value:
    x = x if x.dtype in FLOATS else as_float(g, x)
    dtype = numpy_type(x.dtype)
    centred = g.Sub(x, np.array(offset or (0,), dtype))
    return as_float(g, g.Mul(centred, np.array(scale or (1,), dtype)))


@composite(domain=ML)
def normalizer(g: Builder, x: Value, *, norm: str = "MAX") -> Value:
    if norm not in NORMS:
        raise InvalidGraph(f"norm is {norm!r}, not one of {', '.join(NORMS)}")
    x = as_float(g, x)
    size = g.op(NORMS[norm], x, [-1])
    return g.Div(x, g.Where(g.Equal(size, 0.0), np.float32(1), size))


@composite(domain=ML)
def binarizer(g: Builder, x: Value, *, threshold: float = 0.0) -> Value:
    above = g.Greater(x if x.dtype in FLOATS else as_float(g, x), threshold)
    return g.Cast(above, to=x.dtype)


@composite(domain=ML)
def imputer(
    g: Builder,
    x: Value,
    *,
    imputed_value_floats: Floats = (),
    imputed_value_int64s: Ints = (),
    replaced_value_float: float = 0.0,
    replaced_value_int64: int = 0,
) -> Value:
    if not (imputed := imputed_value_floats or imputed_value_int64s):
        raise InvalidGraph("there are no imputed values")
    replaced = replaced_value_float if imputed_value_floats else replaced_value_int64
    missing = g.IsNaN(x) if math.isnan(replaced) else g.Equal(x, replaced)
    return g.Where(missing, np.array(imputed).astype(numpy_type(x.dtype)), x)


@composite(domain=ML)
def array_feature_extractor(g: Builder, x: Value, y: Value) -> Value:
    picked = g.Gather(x, g.Reshape(y, [-1]), axis=-1)
    if x.rank is None:  # a vector becomes one row, and other ranks stay
        return g.Expand(picked, [1, 1])
    return g.Unsqueeze(picked, [0]) if x.rank == 1 else picked


@composite(domain=ML)
def feature_vectorizer(g: Builder, *inputs: Value, inputdimensions: Ints = ()) -> Value:
    def fitted(x: Value, width: int) -> Value:
        rows = as_float(g, x if x.rank == 2 else g.Flatten(g.Expand(x, [1, 1])))
        if rows.shape and rows.shape[1] == width:
            return rows
        return g.Slice(g.Pad(rows, [0, 0, 0, width]), [0], [width], [1])

    if len(inputs) != len(inputdimensions) or min(inputdimensions, default=-1) < 0:
        raise InvalidGraph(f"inputdimensions must give a width to each of {len(inputs)} inputs")
    return g.Concat(*map(fitted, inputs, inputdimensions), axis=1)


@operator(domain=INTERNAL, facts=lambda node: Fact(INT32, node.inputs[0].shape))
def find_category(
    x: Value, *, keys: Constant, truncates: int = 0, allows_unknown: int = 1
) -> Recipe:
    """Each element's position among the keys, or their count. Of equal keys, the last counts."""
    return kernels.Categories(keys, bool(truncates), bool(allows_unknown))


def _look_up(g: Builder, x: Value, keys: Array, values: Array, default: object) -> Value:
    if len(keys) != len(values):
        raise InvalidGraph(f"there are {len(keys)} keys, but {len(values)} values")
    if x.dtype and (x.dtype == STRING) != keys.dtype.hasobject:
        raise InvalidGraph("the keys and the input must both be strings, or both be numbers")
    if not keys.dtype.hasobject:
        keys = keys.astype(np.int64 if keys.dtype.kind in "iub" else np.float64)
    positions = g.op("ortpy.FindCategory", x, keys=Constant.of(keys))
    return g.Gather(np.append(values, np.array([default], values.dtype)), positions)


def _one_of(strings: Strings, integers: Ints, floats: Floats, tensor: Constant | None) -> Array:
    if tensor is not None:
        return tensor.array().ravel()
    return np.array(floats, np.float32) if floats else class_labels(integers, strings)


@composite(domain=ML, since=2)
def label_encoder(
    g: Builder,
    x: Value,
    *,
    keys_strings: Strings = (),
    keys_int64s: Ints = (),
    keys_floats: Floats = (),
    keys_tensor: Constant | None = None,
    values_strings: Strings = (),
    values_int64s: Ints = (),
    values_floats: Floats = (),
    values_tensor: Constant | None = None,
    default_string: str = "_Unused",
    default_int64: int = -1,
    default_float: float = -0.0,
    default_tensor: Constant | None = None,
) -> Value:
    keys = _one_of(keys_strings, keys_int64s, keys_floats, keys_tensor)
    values = _one_of(values_strings, values_int64s, values_floats, values_tensor)
    default = {"O": default_string, "f": default_float}.get(values.dtype.kind, default_int64)
    if default_tensor is not None:
        default = default_tensor.array().item()
    return _look_up(g, x, keys, values, default)


@composite(domain=ML)
def category_mapper(
    g: Builder,
    x: Value,
    *,
    cats_strings: Strings = (),
    cats_int64s: Ints = (),
    default_string: str = "_Unused",
    default_int64: int = -1,
) -> Value:
    names, numbers = np.array(cats_strings, object), np.array(cats_int64s, np.int64)
    if x.dtype == STRING:
        return _look_up(g, x, names, numbers, default_int64)
    return _look_up(g, x, numbers, names, default_string)


@composite("LabelEncoder", domain=ML, until=1)
def label_encoder_by_position(
    g: Builder,
    x: Value,
    *,
    classes_strings: Strings = (),
    default_string: str = "_Unused",
    default_int64: int = -1,
) -> Value:
    return g.op(
        f"{ML}.CategoryMapper",
        x,
        cats_strings=classes_strings,
        cats_int64s=tuple(range(len(classes_strings))),
        default_string=default_string,
        default_int64=default_int64,
    )


def _one_hot(node: Node) -> Fact:
    shape, width = (
        node.inputs[0].shape,
        len(node.attrs["cats_strings"] or node.attrs["cats_int64s"]),
    )
    return Fact(FLOAT32, None if shape is None else [*shape, width])


@operator(domain=ML, facts=_one_hot)
def one_hot_encoder(
    x: Value, *, cats_strings: Strings = (), cats_int64s: Ints = (), zeros: int = 1
) -> Recipe:
    return kernels.OneHotEncoder(class_labels(cats_int64s, cats_strings), True, bool(zeros))


@operator(domain=ML, facts=lambda node: Fact(FLOAT32, container=True))
def zip_map(
    x: Value, *, classlabels_int64s: Ints = (), classlabels_strings: Strings = ()
) -> Recipe:
    return kernels.ZipMap(class_labels(classlabels_int64s, classlabels_strings).tolist())


def _row(given: object, keys: Sequence[Any] | None, dtype: int) -> Array:
    """The values of a map at `keys`, or at its own keys in order."""
    if not isinstance(given, dict):
        raise InvalidArgument("the input must be a map")
    keys = sorted(given) if keys is None else keys
    return np.array([[given.get(key, "" if dtype == STRING else 0) for key in keys]], object)


def _vectorised(node: Node) -> Fact:
    width = len(node.attrs["string_vocabulary"] or node.attrs["int64_vocabulary"])
    return Fact(node.inputs[0].dtype, [1, width])


@operator(domain=ML, facts=_vectorised)
def dict_vectorizer(
    x: Value, *, string_vocabulary: Strings = (), int64_vocabulary: Ints = ()
) -> Recipe:
    vocabulary, dtype = string_vocabulary or int64_vocabulary, x.dtype
    return kernels.NumpyKernel(lambda x: _row(x, vocabulary, dtype).astype(numpy_type(dtype)))


@operator(domain=ML, facts=lambda node: Fact(MAP_CASTS[node.attrs["cast_to"]], [1, None]))
def cast_map(
    x: Value, *, cast_to: str = "TO_FLOAT", map_form: str = "DENSE", max_map: int = 1
) -> Recipe:
    if cast_to not in MAP_CASTS or map_form not in ("DENSE", "SPARSE") or max_map >> 31:
        raise InvalidGraph(f"cannot cast a map {cast_to} in the form {map_form} of {max_map}")
    dtype, keys = MAP_CASTS[cast_to], range(max_map) if map_form == "SPARSE" else None

    def cast(x: object) -> Array:
        row = _row(x, keys, dtype)
        if dtype == STRING:
            return np.array([[v if isinstance(v, str) else f"{v:f}" for v in row[0]]], object)
        try:
            return row.astype(numpy_type(dtype))
        except (ValueError, OverflowError) as error:
            raise InvalidArgument(f"the map holds a value that cannot be cast: {error}") from None

    return kernels.NumpyKernel(cast)
