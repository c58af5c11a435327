"""MatMul, Conv and GatherElements, over shapes taken from real networks."""

import math
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import onnx
import pytest
from onnx import helper
from support import build

from racing.race import Case
from racing.workloads import Calls
from reference_models.inputs import Feed, noise

Racer = Callable[..., None]


def case_of(name: str, folder: Path, body: Any, feed: Feed, weights: Feed | None = None) -> Case:
    onnx.save(build(body, feed, consts=weights, opset=17), folder / "model.onnx")
    return Case(name, folder / "model.onnx", Calls(feed))


HELD_TO_PEAK = ["128x384x1536", "197x768x3072"]
FEW_ROWS = ["16x768x768", "1x576x1536", "1x4096x4096", "2x4096x4096"]


@pytest.mark.parametrize("sizes", [*HELD_TO_PEAK, *FEW_ROWS])
def test_matmul_constant_weights(race: Racer, tmp_path: Path, sizes: str) -> None:
    rows, depth, columns = map(int, sizes.split("x"))
    feed, weights = {"x": noise(rows, depth)}, {"w": noise(depth, columns)}
    case = case_of(f"matmul/{sizes}", tmp_path, "y = MatMul(x, w)", feed, weights)
    race(case, flops=2 * rows * depth * columns if sizes in HELD_TO_PEAK else 0)


@pytest.mark.parametrize("sizes", ["12x197x64x197", "48x128x128x32", "512x16x32x16"])
def test_matmul_batched(race: Racer, tmp_path: Path, sizes: str) -> None:
    batch, rows, depth, columns = map(int, sizes.split("x"))
    feed = {"a": noise(batch, rows, depth), "b": noise(batch, depth, columns)}
    race(case_of(f"matmul/batched-{sizes}", tmp_path, "y = MatMul(a, b)", feed))


class Layer(NamedTuple):
    weight_shape: tuple[int, ...]
    attributes: dict[str, Any]
    op: str = "Conv"


def same(*weight_shape: int, dilation: int = 1, stride: int = 1, group: int = 1) -> Layer:
    """A convolution padded so that only its stride changes the size."""
    taps = weight_shape[2:]
    pads = [dilation * (size // 2) for size in taps] * 2
    steps = {"dilations": [dilation] * len(taps), "strides": [stride] * len(taps)}
    return Layer(weight_shape, {"pads": pads, "group": group, **steps})


def upsampling(inputs: int, outputs: int, factor: int) -> Layer:
    attributes = {"strides": [factor], "pads": [factor // 2] * 2}
    return Layer((inputs, outputs, 2 * factor), attributes, "ConvTranspose")


# Every runtime changes the layout on the way into and out of its convolutions. A network pays for
# that once, so these are stacks of layers: a lone Conv would mostly time the two transposes.
STACKS = {
    "stem": ((1, 3, 224, 224), [same(64, 3, 7, 7, stride=2), same(64, 64, 1, 1, stride=2)]),
    "3x3-56": ((1, 64, 56, 56), [same(64, 64, 3, 3)] * 4),
    "3x3-14": ((1, 256, 14, 14), [same(256, 256, 3, 3)] * 4),
    "pointwise": ((1, 128, 28, 28), [same(512, 128, 1, 1), same(128, 512, 1, 1)] * 2),
    "depthwise": ((1, 144, 56, 56), [same(144, 1, 3, 3, group=144)] * 6),
    "dilated-1d": ((1, 64, 4096), [same(64, 64, 7, dilation=d) for d in (1, 3, 5, 12)]),
    "transposed": ((1, 256, 100), [upsampling(256, 128, 8), upsampling(128, 64, 8)]),
}


@pytest.mark.parametrize("stack", STACKS)
def test_conv(race: Racer, tmp_path: Path, stack: str) -> None:
    input_shape, layers = STACKS[stack]
    nodes, weights = [], {}
    for n, (shape, attributes, op) in enumerate(layers):
        weights[f"w{n}"] = noise(*shape, scale=math.sqrt(2 / math.prod(shape[1:])), seed=n)
        weights[f"b{n}"] = noise(shape[0] if op == "Conv" else shape[1], scale=0.1, seed=n)
        nodes += [
            helper.make_node(op, [f"x{n}", f"w{n}", f"b{n}"], [f"sum{n}"], **attributes),
            helper.make_node("Relu", [f"sum{n}"], [f"x{n + 1}" if n + 1 < len(layers) else "y"]),
        ]
    race(case_of(f"conv/{stack}", tmp_path, nodes, {"x0": noise(*input_shape)}, weights))


GATHERS = {  # the data's shape, the indices' shape, the axis
    "relative-positions": ((12, 128, 512), (12, 128, 128), 2),
    "top-boxes": ((1, 8400, 84), (1, 300, 84), 1),
    "spline-bins": ((221, 11), (221, 1), 1),
    "first-axis": ((1024, 256), (1024, 256), 0),
}


@pytest.mark.parametrize("use", GATHERS)
def test_gather_elements(race: Racer, tmp_path: Path, use: str) -> None:
    data_shape, index_shape, axis = GATHERS[use]
    indices = np.random.default_rng(0).integers(0, data_shape[axis], index_shape, np.int64)
    if use == "top-boxes":  # whole rows are picked
        indices[:] = indices[..., :1]
    body = f"y = GatherElements<axis = {axis}>(data, indices)"
    feed = {"data": noise(*data_shape), "indices": indices}
    race(case_of(f"gather-elements/{use}", tmp_path, body, feed))
