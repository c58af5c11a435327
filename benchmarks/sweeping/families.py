"""The cases, by family. Most hold about a quarter of a million elements."""

from collections.abc import Callable, Iterator
from itertools import product

import numpy as np
from onnx import helper

from sweeping.case import Case, Feed, Shape, Weights

FLOATS = ("float32", "float64", "float16")
NUMBERS = (*FLOATS, "int32", "int64", "uint8", "int8")
ONE_OF_EACH_SIZE = ("uint8", "float16", "float32", "int64")

WIDE, NARROW, SHORT, CUBE, PAIRS = (64, 4096), (65536, 3), (8192, 16), (32, 64, 128), (8192, 8, 2)
LINES = (  # a shape and an axis
    *product([WIDE, NARROW], [0, 1]),
    *product([SHORT, (2048, 100), CUBE, PAIRS, (512, 49, 7)], [1]),
)
IMAGES = ((1, 1, 384, 384), (1, 3, 256, 256), (1, 64, 56, 56), (256, 32, 4, 4), (2, 512, 7, 7))


def unary() -> Iterator[Case]:
    for dtype in FLOATS:
        for op in (
            *("Ceil", "Floor", "Round", "Reciprocal", "Exp", "Erf", "Sin", "Cos", "Tan", "Asin"),
            *("Acos", "Atan", "Sinh", "Cosh", "Tanh", "Asinh", "Atanh", "Sigmoid", "HardSigmoid"),
            *("HardSwish", "Mish", "Softplus", "Softsign", "Elu", "Selu", "Celu", "Gelu", "IsNaN"),
            *("IsInf", "LeakyRelu", "ThresholdedRelu"),
        ):
            yield Case(op, Feed(dtype, WIDE))
        for op in ("Sqrt", "Log", "Acosh"):
            yield Case(op, Feed(dtype, WIDE, 1, 9))
    for dtype in NUMBERS:
        for op in ("Abs", "Neg", "Sign", "Relu", "Shrink", "BitwiseNot"):
            yield Case(op, Feed(dtype, WIDE))
        yield Case("Clip", Feed(dtype, WIDE), np.array(0, dtype), np.array(1, dtype))
    yield Case("Not", Feed("bool", WIDE))
    for source, target in product((*NUMBERS, "bool"), repeat=2):
        to = helper.np_dtype_to_tensor_dtype(np.dtype(target))
        yield Case("Cast", Feed(source, WIDE, 0), to=to)


def binary() -> Iterator[Case]:
    plain: list[tuple[Shape, Shape]] = [(WIDE, WIDE), (WIDE, ())]
    broadcasts: list[tuple[Shape, Shape]] = [
        *((WIDE, (64, 1)), (NARROW, (3,)), (NARROW, (65536, 1)), (SHORT, (8192, 1))),
        *(((512, 1), (1, 512)), (PAIRS, (8192, 1, 2)), ((256, 32, 4, 4), (32, 1, 1))),
    ]
    for dtype in NUMBERS:
        for op, (a, b) in (
            *product(["Add", "Div", "Max", "Less"], plain + broadcasts),
            *product(["Sub", "Mul", "Min", "Equal", "GreaterOrEqual", "PRelu"], plain),
            *product(["BitwiseAnd", "Mod"], plain * (dtype not in FLOATS)),
        ):
            yield Case(op, Feed(dtype, a), Feed(dtype, b, 1, 9))
        yield Case("Mod", Feed(dtype, WIDE), Feed(dtype, WIDE, 1, 9), fmod=1)
        yield Case("Pow", Feed(dtype, WIDE, 1, 9), Feed(dtype, WIDE, 0, 3))
        for exponent in (2, 3, 0.5, 1.5) if dtype in FLOATS else (2, 3):
            yield Case("Pow", Feed(dtype, WIDE, 1, 9), np.array(exponent, dtype))
        if dtype in NUMBERS[:5]:
            for exponent in (Feed(dtype, (), 3, 3), np.int64(2), np.float32(2), np.float32(0.5)):
                yield Case("Pow", Feed(dtype, WIDE, 1, 9), exponent)
        for op in ("Sum", "Mean"):
            yield Case(op, *[Feed(dtype, WIDE)] * 3)
        for a, b in plain + broadcasts[:3]:
            yield Case("Where", Feed("bool", b), Feed(dtype, a), Feed(dtype, ()))
    for op, (a, b) in product(["And", "Or", "Xor"], plain + broadcasts):
        yield Case(op, Feed("bool", a), Feed("bool", b))
    for dtype, (a, b) in product(["uint8", "uint32", "uint64"], plain):
        yield Case("BitShift", Feed(dtype, a), Feed(dtype, b, 0, 7), direction="RIGHT")


def reductions() -> Iterator[Case]:
    for dtype, (shape, axis) in product(NUMBERS[:6], LINES):
        for kind in ("Sum", "Mean", "Max", "Prod", "L2", "LogSumExp"):
            if dtype in FLOATS or kind not in ("Prod", "LogSumExp"):
                yield Case(f"Reduce{kind}", Feed(dtype, shape), [axis])
        yield Case("ArgMax", Feed(dtype, shape), axis=axis)
    for dtype, kind in product(NUMBERS, ("Sum", "Min", "L1", "SumSquare", "LogSum")):
        for axes in ([0, 1, 2], [0, 2]):
            yield Case(f"Reduce{kind}", Feed(dtype, CUBE, 0), axes)


def along_an_axis() -> Iterator[Case]:
    for dtype, (shape, axis) in product(NUMBERS[:5], LINES):
        x = Feed(dtype, shape)
        yield Case("CumSum", x, axis)
        for k in sorted({1, min(5, shape[axis]), min(50, shape[axis])}):
            yield Case("TopK", x, [k], axis=axis, outputs=2)
        if dtype in FLOATS:
            for op in ("Softmax", "LogSoftmax", "Hardmax", "LpNormalization"):
                yield Case(op, x, axis=axis)
    for dtype, k in product(NUMBERS[:5], (1, 5, 1000)):
        yield Case("TopK", Feed(dtype, (1, 100000), 0, 6e4, ascending=True), [k], outputs=2)
        yield Case("TopK", Feed(dtype, (1, 100000), 0, 6e4), [k], outputs=2)
    for dtype, shape in product(NUMBERS[:5], (WIDE, NARROW)):
        yield Case("CumSum", Feed(dtype, shape), 1, exclusive=1, reverse=1)


def normalisations() -> Iterator[Case]:
    for dtype in FLOATS:
        for shape in (WIDE, NARROW, SHORT, (2048, 100)):
            x, scale = Feed(dtype, shape), Weights(dtype, shape[-1:], 1, 2)
            yield Case("LayerNormalization", x, scale, scale)
            yield Case("RMSNormalization", x, scale)
        for shape in (*IMAGES, (8192, 8, 2)):
            x, scale = Feed(dtype, shape), Weights(dtype, shape[1:2], 1, 2)
            yield Case("BatchNormalization", x, scale, scale, scale, scale)
            yield Case("InstanceNormalization", x, scale, scale)
            yield Case("GroupNormalization", x, scale, scale, num_groups=max(shape[1] // 4, 1))
            yield Case("LRN", x, size=3)
            yield Case("MeanVarianceNormalization", x, axes=[0, 2])


def movement() -> Iterator[Case]:
    for dtype in ONE_OF_EACH_SIZE:
        for shape, perm in (
            *product([WIDE, NARROW, (3, 65536), SHORT], [[1, 0]]),
            *product([PAIRS, CUBE, (16384, 4, 4)], [[0, 2, 1], [1, 0, 2], [2, 1, 0]]),
            *product(IMAGES[1:4], [[0, 2, 3, 1]]),
        ):
            yield Case("Transpose", Feed(dtype, shape), perm=perm)
        for shape in (WIDE, NARROW, SHORT, PAIRS):
            x, last = Feed(dtype, shape), len(shape) - 1
            yield Case("Concat", x, x, x, axis=last)
            yield Case("Split", x, axis=last, num_outputs=2, outputs=2)
            for start, end, step in ((1, 1 << 30, 1), (0, 1 << 30, 2), (-1, -(1 << 30), -1)):
                yield Case("Slice", x, [start], [end], [last], [step])
            for mode in ("constant", "reflect", "edge"):
                yield Case("Pad", x, [1] * 2 * len(shape), mode=mode)
            yield Case("Tile", x, [1] * last + [2])
            yield Case("Tile", x, [2] + [1] * last)
        yield Case("Concat", *[Feed(dtype, (10000, 1))] * 20, axis=1)
        for shape, target in (((1, 3), NARROW), ((65536, 1), NARROW), ((64, 1), WIDE), ((), WIDE)):
            yield Case("Expand", Feed(dtype, shape), target)
        yield Case("Expand", Feed(dtype, (8192, 1, 2)), PAIRS)
        yield Case("Tile", Feed(dtype, (1, 3)), [256, 256])
        for shape in ((512, 512), (16384, 4, 4)):
            yield Case("Trilu", Feed(dtype, shape))
        for shape in ((1, 12, 128, 128), (256, 32, 4, 4)):
            yield Case("DepthToSpace", Feed(dtype, shape), blocksize=2)
            yield Case("SpaceToDepth", Feed(dtype, shape), blocksize=2)
        yield Case("ReverseSequence", Feed(dtype, (64, 1024, 3)), Feed("int64", (1024,), 1, 64))


def indexing() -> Iterator[Case]:
    for dtype in ONE_OF_EACH_SIZE:
        for shape, axis in LINES[:5]:
            x, length = Feed(dtype, shape), shape[axis]
            places = Feed("int64", shape, 0, length)
            yield Case("Gather", x, Feed("int64", (length,), 0, length), axis=axis)
            yield Case("GatherElements", x, places, axis=axis)
            yield Case("ScatterElements", x, places, x, axis=axis, reduction="max")
            yield Case("Compress", x, Feed("bool", (length,)), axis=axis)
        for shape in (WIDE, NARROW):
            x, rows = Feed(dtype, shape), Feed("int64", (shape[0], 1), 0, shape[0])
            yield Case("GatherND", x, rows)
            yield Case("GatherND", x, Feed("int64", (65536, 2), 0, 3))
            yield Case("ScatterND", x, rows, x, reduction="max")
            yield Case("NonZero", Feed(dtype, shape, 0, 2))
        for depth in (3, 100):
            indices = Feed("int64", (200000 // depth,), 0, depth)
            yield Case("OneHot", indices, depth, np.array([0, 1], dtype))
        yield Case("Unique", Feed(dtype, (20000,), 0, 100), outputs=4)
        yield Case("Range", Feed(dtype, (), 0, 1), np.array(100, dtype) * 2, np.array(1, dtype))
        yield Case("EyeLike", Feed(dtype, (512, 512)))


def products() -> Iterator[Case]:
    shapes = (
        *(((1, 512), (512, 512)), ((4, 512), (512, 512)), ((128, 128), (128, 128))),
        *(((512, 512), (512, 1)), ((65536, 3), (3, 3)), ((3, 65536), (65536, 3))),
        *(((8192, 4, 4), (8192, 4, 4)), ((12, 64, 32), (12, 32, 64)), ((512, 1), (1, 512))),
    )
    for dtype, (a, b), second in product(NUMBERS[:5], shapes, (Feed, Weights)):
        yield Case("MatMul", Feed(dtype, a), second(dtype, b))
    for dtype, (a, b), second in product(FLOATS, shapes[:4], (Feed, Weights)):
        yield Case("Gemm", Feed(dtype, a), second(dtype, b[::-1]), Weights(dtype, b[1:]), transB=1)
        yield Case("Gemm", Feed(dtype, a[::-1]), second(dtype, b), transA=1)
    for dtype in NUMBERS[:5]:
        square, stack = Feed(dtype, (96, 96), 0, 2), Feed(dtype, (16, 64, 64), 0, 2)
        yield Case("Einsum", square, square, square, equation="ij,jk,kl->il")
        for equation in ("bij,bkj->bik", "bij,bij->b", "bij,bij->bi"):
            yield Case("Einsum", stack, stack, equation=equation)
        for equation in ("bii->bi", "bij->bj", "bij->jib"):
            yield Case("Einsum", stack, equation=equation)
    for dtype, side in product(FLOATS[:2], (3, 32)):
        yield Case("Det", Feed(dtype, (8192 // side**2, side, side)))


def quantised() -> Iterator[Case]:
    step = np.float32(0.01)
    for dtype in ("uint8", "int8", "uint16", "int16", "int32"):
        for op, x in (("QuantizeLinear", "float32"), ("DequantizeLinear", dtype)):
            yield Case(op, Feed(x, WIDE), step, np.array(0, dtype))
            for shape, axis in (*LINES[:2], (NARROW, 1), (PAIRS, 1)):
                scales, zeros = np.full(shape[axis], step), np.zeros(shape[axis], dtype)
                yield Case(op, Feed(x, shape), scales, zeros, axis=axis)
            scales, zeros = np.full((64, 128), step), np.zeros((64, 128), dtype)
            yield Case(op, Feed(x, WIDE), scales, zeros, axis=1, block_size=32)
        yield Case("QuantizeLinear", Feed("float16", WIDE), np.float16(step), np.array(0, dtype))
        yield Case("DequantizeLinear", Feed(dtype, WIDE), np.float16(step), np.array(0, dtype))
    yield Case("DynamicQuantizeLinear", Feed("float32", WIDE), outputs=3)
    for dtype, second in product(("int8", "uint8"), (Feed, Weights)):
        zero, three = np.array(0, dtype), np.uint8(3)
        for a, b in (
            *(((1, 512), (512, 512)), ((128, 512), (512, 512)), ((65536, 3), (3, 3))),
            *(((12, 128, 64), (12, 64, 128)), ((1024, 4, 4), (1024, 4, 4))),
        ):
            left, right = Feed("uint8", a), second(dtype, b, 0, 60)
            yield Case("MatMulInteger", left, right, three, zero)
            yield Case("QLinearMatMul", left, step, three, right, step, zero, step * 50, three)
        for shape, taps in product(IMAGES[1:4], (1, 3)):
            left, right = (
                Feed("uint8", shape),
                second(dtype, (shape[1], shape[1], taps, taps), 0, 60),
            )
            yield Case("ConvInteger", left, right, three, zero)
            yield Case("QLinearConv", left, step, three, right, step, zero, step * 50, three)


def convolutions() -> Iterator[Case]:
    for shape in (*IMAGES, (1, 1, 100000), (16, 8, 512), (1, 4, 24, 24, 24)):
        x, channels, axes = Feed("float32", shape), shape[1], len(shape) - 2
        for outputs in sorted({1, 3, min(2 * channels, 32)}):
            for taps, stride in ((1, 1), (3, 1), (3, 2)):
                weights = Weights("float32", (outputs, channels, *[taps] * axes))
                yield Case("Conv", x, weights, strides=[stride] * axes, pads=[taps // 2] * 2 * axes)
            for taps, stride in ((2, 2), (3, 1), (4, 2)):
                weights = Weights("float32", (channels, outputs, *[taps] * axes))
                yield Case("ConvTranspose", x, weights, strides=[stride] * axes)
        depthwise, pads = Weights("float32", (channels, 1, *[3] * axes)), [4] * 2 * axes
        yield Case("Conv", x, depthwise, group=channels)
        yield Case("Conv", x, depthwise, group=channels, dilations=[4] * axes, pads=pads)
        yield Case("ConvTranspose", x, depthwise, group=channels, strides=[2] * axes)
        yield Case("Conv", x, Feed("float32", (3, channels, *[1] * axes)))
        yield Case("Conv", Feed("float16", shape), Weights("float16", (8, channels, *[3] * axes)))


def pooling() -> Iterator[Case]:
    for shape in (*IMAGES, (1, 1, 100000), (16, 8, 512), (1, 4, 24, 24, 24)):
        axes = len(shape) - 2
        for taps, stride in ((2, 2), (3, 1), (3, 2), (9 if axes < 3 else 5, 1)):
            window = {"kernel_shape": [taps] * axes, "strides": [stride] * axes}
            window["pads"] = [(taps - 1) // 2] * 2 * axes
            for op, dtype in (
                *product(["MaxPool"], ["float32", "float64", "uint8"]),
                *product(["AveragePool", "LpPool"][: 1 + (taps < 5)], ["float32"]),
            ):
                yield Case(op, Feed(dtype, shape), outputs=1, **window)
        x = Feed("float32", shape)
        yield Case("MaxPool", x, kernel_shape=[2] * axes, strides=[2] * axes, outputs=2)
        for op in ("GlobalAveragePool", "GlobalMaxPool", "GlobalLpPool"):
            yield Case(op, x)


def images() -> Iterator[Case]:
    for shape, factor in product(IMAGES, (0.5, 1.5, 2)):
        scales = np.array([1, 1, factor, factor], np.float32)
        for dtype, mode in product(("float32", "uint8", "int32"), ("nearest", "linear")):
            yield Case("Resize", Feed(dtype, shape), None, scales, mode=mode)
        if factor == 0.5:
            yield Case("Resize", Feed("float32", shape), None, scales, mode="cubic")
            yield Case("Resize", Feed("float32", shape), None, scales, mode="linear", antialias=1)
    for dtype, mode in product(("float32", "uint8"), ("nearest", "linear")):
        scales = np.array([1, 2, 2, 1], np.float32)
        yield Case("Resize", Feed(dtype, (1, 128, 128, 3)), None, scales, mode=mode)
    for shape, mode in product(IMAGES[1:4], ("nearest", "linear")):
        grid = Feed("float32", (shape[0], *shape[2:], 2))
        yield Case("GridSample", Feed("float32", shape), grid, mode=mode)
    yield Case("AffineGrid", Feed("float32", (4, 2, 3)), [4, 3, 128, 128])
    yield Case("AffineGrid", Feed("float32", (2, 3, 4)), [2, 3, 24, 24, 24])
    yield Case("Col2Im", Feed("float32", (1, 144, 900)), [32, 32], [3, 3])
    yield Case("Col2Im", Feed("float32", (1, 12, 4096)), [128, 128], [2, 2], strides=[2, 2])
    boxes, batches = Weights("float32", (32, 4), 0, 56, ascending=True), np.zeros(32, np.int64)
    yield Case("RoiAlign", Feed("float32", IMAGES[2]), boxes, batches, output_height=7)
    boxes, scores = Feed("float32", (1, 2000, 4)), Feed("float32", (1, 4, 2000))
    yield Case("NonMaxSuppression", boxes, scores, [100], np.float32([0.5]))


def filters() -> Iterator[Case]:
    """Convolutions with more channels, and with groups, wide strides or long filters."""
    for shape in (*IMAGES[1:], (1, 16, 64, 64), (512, 64, 1, 1), (1, 1, 32000), (1, 32, 2048)):
        x, channels, axes = Feed("float32", shape), shape[1], len(shape) - 2
        for outputs, groups, taps, stride, dilation in (
            *((8, 1, 5, 1, 1), (16, 1, 7, 2, 1), (16, 1, 4, 4, 1), (32, 1, 3, 1, 2)),
            *((8, 1, 1, 2, 1), (32, 4, 3, 1, 1), (channels, channels, 5, 2, 1)),
            *((2 * channels, channels, 3, 1, 1), (channels, channels, 1, 1, 1)),
        ):
            if channels % groups:
                continue
            window = {"strides": [stride] * axes, "dilations": [dilation] * axes, "group": groups}
            weights = Weights("float32", (outputs, channels // groups, *[taps] * axes))
            yield Case("Conv", x, weights, pads=[taps // 2 * dilation] * 2 * axes, **window)
            if taps < 5 and stride < 4:
                weights = Weights("float32", (channels, outputs // groups, *[taps] * axes))
                yield Case("ConvTranspose", x, weights, **window)
    for taps, stride in ((64, 1), (251, 1), (400, 160)):
        signal = Feed("float32", (1, 1, 32000))
        yield Case("Conv", signal, Weights("float32", (2, 1, taps)), strides=[stride])


def others() -> Iterator[Case]:
    for dtype in ("int16", "uint16", "uint32", "uint64"):
        for op in ("Add", "Div", "Max", "Equal"):
            yield Case(op, Feed(dtype, WIDE), Feed(dtype, WIDE, 1, 9))
    for dtype, shape in product(("float32", "float64", "int64"), (WIDE, NARROW, PAIRS)):
        x, places = Feed(dtype, shape), Feed("int64", shape, 0, shape[1])
        yield Case("ArgMin", x, axis=1, select_last_index=1)
        yield Case("TopK", x, [2], axis=1, largest=0, outputs=2)
        yield Case("ScatterElements", x, places, x, axis=1, reduction="add")
        yield Case("Gather", x, np.int64(1), axis=1)
        yield Case("Clip", x, Feed(dtype, (), 0, 1), Feed(dtype, (), 1, 2))
        yield Case("Where", Feed("bool", shape), x, x)
        yield Case("Pad", x, [0] * (2 * len(shape) - 1) + [1], mode="wrap")
        yield Case("Concat", x, x, axis=0)
    for shape, reduction in product(((256, 1000), NARROW), ("mean", "none")):
        scores, labels = Feed("float32", shape), Feed("int64", shape[:1], 0, shape[1])
        for op in ("SoftmaxCrossEntropyLoss", "NegativeLogLikelihoodLoss"):
            yield Case(op, scores, labels, reduction=reduction)
    for shape in IMAGES[1:4]:
        x, twice = Feed("float32", shape), {"kernel_shape": [2, 2], "strides": [2, 2]}
        yield Case("MaxUnpool", x, Feed("int64", shape, 0, 4 * np.prod(shape)), **twice)
        yield Case("AveragePool", x, kernel_shape=[3, 3], dilations=[2, 2], pads=[2] * 4)
        yield Case("CenterCropPad", x, [3, 3], axes=[2, 3])
        yield Case("GridSample", x, Feed("float32", (shape[0], 4, 4, 2)), mode="cubic")
        yield Case("Resize", x, None, np.float32([1, 1, 2, 2]), mode="cubic")
    for dtype in FLOATS:
        x, angles = Feed(dtype, (1, 8, 256, 64)), Feed(dtype, (1, 256, 32))
        yield Case("RotaryEmbedding", x, angles, angles)
        yield Case("RotaryEmbedding", x, angles, angles, interleaved=1)
        yield Case("Dropout", x, outputs=2)
        yield Case("STFT", Feed(dtype, (1, 16000, 1)), np.int64(160), Weights(dtype, (512,)))


def sequences() -> Iterator[Case]:
    for (op, gates), (steps, batch, size), kind in product(
        (("RNN", 1), ("GRU", 3), ("LSTM", 4)),
        ((1, 1, 256), (200, 1, 8), (20, 16, 64)),
        (Feed, Weights),
    ):
        weights = kind("float32", (1, gates * size, size), -0.05, 0.05)
        yield Case(op, Feed("float32", (steps, batch, size)), weights, weights, hidden_size=size)
    for dtype, (queries, keys, size) in product(
        ("float32", "float16"), ((1, 1024, 64), (64, 64, 64), (128, 128, 4))
    ):
        past = Feed(dtype, (1, 8, keys, size))
        yield Case("Attention", Feed(dtype, (1, 8, queries, size)), past, past)
    for dtype, shape in product(FLOATS[:2], ((16, 1024, 1), (2048, 8, 1), (16, 400, 2))):
        yield Case("DFT", Feed(dtype, shape))


FAMILIES: dict[str, Callable[[], Iterator[Case]]] = {
    family.__name__: family
    for family in (
        *(unary, binary, reductions, along_an_axis, normalisations, movement, indexing, products),
        *(quantised, convolutions, filters, pooling, images, sequences, others),
    )
}
