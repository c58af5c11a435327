"""A model of one node, described by its operands."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import numpy as np
from numpy.typing import NDArray
from onnx import helper, numpy_helper

Array = NDArray[Any]
Shape = tuple[int, ...]


@dataclass(frozen=True)
class Feed:
    """Random values from `low` up to `high`: by default -1 to 1, or 0 to 100 for integers."""

    dtype: str
    shape: Shape
    low: float | None = None
    high: float | None = None
    ascending: bool = False

    def __str__(self) -> str:
        return f"{'ascending ' * self.ascending}{self.dtype}{list(self.shape)}"


class Weights(Feed):
    """A random initializer."""

    def __str__(self) -> str:
        return f"const {super().__str__()}"


@lru_cache(maxsize=64)
def draw(operand: Feed, seed: int) -> Array:
    rng, is_float = np.random.default_rng(seed), operand.dtype.startswith("float")
    low = operand.low if operand.low is not None else -1 if is_float else 0
    high = operand.high or (1 if is_float else 2 if operand.dtype == "bool" else 100)
    values = rng.uniform(low, high, operand.shape)
    values = np.asarray(values if is_float else np.floor(values), operand.dtype)
    return np.sort(values) if operand.ascending else values


def _describe(constant: Array) -> str:
    return str(constant) if constant.size <= 8 else f"const {constant.dtype}{list(constant.shape)}"


class Case:
    """Operands that are not a Feed become initializers, and None is an omitted input."""

    def __init__(self, op: str, *operands: Any, outputs: int = 1, **attributes: Any) -> None:
        self.op, self.operands, self.outputs, self.attributes = op, operands, outputs, attributes

    def __str__(self) -> str:
        operands = [
            str(x) if x is None or isinstance(x, Feed) else _describe(np.asarray(x))
            for x in self.operands
        ]
        attributes = [f"{name}={value}" for name, value in self.attributes.items()]
        return f"{self.op}({', '.join(operands + attributes)})"

    def feeds(self) -> dict[str, Array]:
        return {f"x{i}": draw(x, i) for i, x in enumerate(self.operands) if type(x) is Feed}

    def models(self) -> Iterator[bytes]:
        """The model at several opsets, since onnxruntime has some kernels only at older ones."""
        feeds = self.feeds()
        inputs = ["" if x is None else f"x{i}" for i, x in enumerate(self.operands)]
        outputs = [f"y{i}" for i in range(self.outputs)]
        graph = helper.make_graph(
            [helper.make_node(self.op, inputs, outputs, **self.attributes)],
            "case",
            [
                helper.make_tensor_value_info(
                    name, helper.np_dtype_to_tensor_dtype(array.dtype), array.shape
                )
                for name, array in feeds.items()
            ],
            [helper.make_empty_tensor_value_info(name) for name in outputs],
            [
                numpy_helper.from_array(draw(x, i) if isinstance(x, Feed) else np.asarray(x), name)
                for i, (name, x) in enumerate(zip(inputs, self.operands, strict=True))
                if name and name not in feeds
            ],
        )
        for version in (23, 21, 19):
            opsets = [helper.make_opsetid("", version)]
            yield helper.make_model(graph, opset_imports=opsets, ir_version=10).SerializeToString()
