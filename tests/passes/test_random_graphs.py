"""Seeded random graphs give the same results optimised as not, and their facts hold."""

import numpy as np
import pytest
from support import assert_same, build, f32, i64, load
from support.facts import check_facts

import ortpy
from ortpy.runtime.settings import Tuning

UNARY = [
    "Relu",
    "Sigmoid",
    "Tanh",
    "Neg",
    "Abs",
    "Erf",
    "HardSwish",
    "HardSigmoid",
    "LeakyRelu",
    "Gelu",
    "Identity",
]
MAX_ELEMENTS = 4000


class RandomGraph:
    """Grows a node at a time, and runs each as it is written to learn its shape."""

    def __init__(self, seed):
        self.rng = np.random.default_rng(seed)
        shape = [self.pick(1, 2), *(self.pick(1, 3, 4, 8) for _ in range(self.pick(1, 2, 3, 3)))]
        shape[1] = self.pick(shape[1], shape[1], 16)
        self.feeds = {"x": self.noise(*shape), "z": self.noise(*shape)}
        self.values, self.consts, self.lines = dict(self.feeds), {}, []

    def pick(self, *choices):
        return choices[self.rng.integers(len(choices))]

    def noise(self, *shape):
        return f32(self.rng.standard_normal(shape))

    def op(self, op, *inputs):
        """Inputs are names or constant arrays."""
        names = []
        for item in inputs:
            names.append(item if isinstance(item, str) else f"c{len(self.consts)}")
            if not isinstance(item, str):
                self.consts[names[-1]] = item
        name = f"v{len(self.lines)}"
        self.lines.append(f"{name} = {op}({', '.join(names)})")
        feeds = {x: (self.values | self.consts)[x] for x in names if x}
        session = load(build(self.lines[-1], feeds, [name]), 1, optimise=False)
        (self.values[name],) = session.run(None, feeds)
        return name

    def grow(self, count):
        usable = list(self.feeds)
        for _ in range(count):
            x = self.pick(*usable, *usable[-1:] * 2 * len(usable))
            shape = self.values[x].shape
            peer = self.pick(*(name for name in usable if self.values[name].shape == shape))
            kinds = [self.pointwise, self.pointwise, self.move, self.reduce, self.linear]
            kinds += [self.regroup, self.normalise]
            kind = self.pick(*kinds, *[self.window] * 2 * (len(shape) in (3, 4)))
            y = kind(x, peer, shape, int(self.rng.integers(-len(shape), len(shape))))
            if 0 < self.values[y].size <= MAX_ELEMENTS and 2 <= self.values[y].ndim <= 5:
                usable.append(y)
        return list(dict.fromkeys([usable[-1], self.pick(*usable)]))

    def pointwise(self, x, peer, shape, axis):
        spread = self.noise(*[self.pick(1, dim) for dim in shape[axis:]])
        operands = [x, self.pick(peer, spread, f32(self.pick(0, 1, 0.5)))][:: self.pick(1, -1)]
        return self.pick(
            lambda: self.op(self.pick(*UNARY), x),
            lambda: self.op(self.pick("Add", "Sub", "Mul", "Max"), *operands),
            lambda: self.op(self.pick("Add", "Mul"), *operands),
            lambda: self.op("Div", x, 1 + np.abs(spread)),
            lambda: self.op("Mul", x, self.op("Sigmoid", peer)),
            lambda: self.op("Clip", x, f32(self.pick(0, -1)), f32(self.pick(1, 6))),
            lambda: self.op("Where", spread > 0, *operands),
        )()

    def move(self, x, peer, shape, axis):
        axes, step = i64([axis]), self.pick(1, 2, -1)
        bounds = i64([self.pick(0, 1, -1)]), i64([99 * step])
        pads = i64([self.pick(0, 1), self.pick(0, 2)])
        return self.pick(
            lambda: self.op(f"Transpose<perm={self.rng.permutation(len(shape)).tolist()}>", x),
            lambda: self.op("Reshape", x, i64(self.pick([0, -1], [-1, shape[-1]], [0, 1, -1]))),
            lambda: self.op("Reshape", self.op("Flatten", x), self.op("Shape", peer)),
            lambda: self.op("Unsqueeze", x, axes),
            lambda: self.op(f"Concat<axis={axis}>", x, peer),
            lambda: self.op("Slice", x, *bounds, axes, i64([step])),
            lambda: self.op(f"Gather<axis={axis}>", x, i64(self.pick(0, -1, [0, -1]))),
            lambda: self.op("Pad", x, pads, f32(self.pick(0, 1)), axes),
            lambda: self.op("Expand", x, i64([2 if dim == 1 else 1 for dim in shape])),
        )()

    def size(self, x, axis):
        return self.op("Gather", self.op("Shape", x), i64([axis]))

    def regroup(self, x, peer, shape, axis):
        """Shapes that are computed, as exporters write them."""

        def reshaped(x, *sizes):
            target = self.op("Concat<axis=0>", *sizes)
            return self.op(f"Reshape<allowzero={self.pick(0, 0, 1)}>", x, target)

        def cut(x, axis, end):
            return self.op("Slice", x, i64([self.pick(0, 0, -2)]), end, i64([axis]))

        def sizes():
            return [self.size(self.pick(x, x, peer), index) for index in range(len(shape))]

        def folded():
            first, second, *rest = sizes()
            return reshaped(x, self.op("Mul", first, second), i64([1]), *rest)

        axes, rest, other = i64([axis]), i64([-1]), self.pick(0, 1, -1)
        return self.pick(
            lambda: reshaped(x, *sizes()[: self.pick(1, 2)], rest),
            lambda: reshaped(x, *sizes()[::-1]),
            lambda: reshaped(self.op("Relu", folded()), *sizes()),
            folded,
            lambda: cut(cut(x, axis, i64([2**31 - 1])), other, i64([self.pick(2, 2**63 - 1)])),
            lambda: cut(x, axis, self.size(peer, self.pick(axis, other))),
            lambda: self.op("Squeeze", self.op("Tanh", self.op("Unsqueeze", x, axes)), axes),
            lambda: self.op("Add", self.op("ConstantOfShape", self.op("Shape", peer)), x),
            lambda: self.op("Sub", self.op("Expand", x, self.op("Shape", peer)), x),
            lambda: self.op("Tile", x, i64([self.pick(1, 1, 2) for _ in shape])),
        )()

    def normalise(self, x, peer, shape, axis):
        axes = i64(self.pick([axis], range(axis % len(shape), len(shape))))
        y = self.op("Sub", x, self.op("ReduceMean", x, axes)) if self.pick(0, 1, 1) else x
        variance = self.op("ReduceMean", self.op("Mul", y, y), axes)
        y = self.op("Div", y, self.op("Sqrt", self.op("Add", variance, f32(0.5))))
        for _ in range(self.pick(0, 1, 2)):
            term = self.noise(shape[axis], *[self.pick(1, dim) for dim in shape[axis:][1:]])
            y = self.op(self.pick("Add", "Mul"), y, term)
        return y

    def reduce(self, x, peer, shape, axis):
        reduction = f"Reduce{self.pick('Mean', 'Max', 'Sum')}<keepdims={self.pick(0, 1)}>"
        terms = self.noise(*shape[axis:]), self.noise(*shape[axis:])
        statistics = [self.noise(shape[1]) for _ in range(3)] + [1 + self.noise(shape[1]) ** 2]
        return self.pick(
            lambda: self.op(reduction, x, i64([axis])),
            lambda: self.op(f"Softmax<axis={axis}>", x),
            lambda: self.op(f"LayerNormalization<axis={axis}, epsilon=0.1>", x, *terms),
            lambda: self.op("BatchNormalization", x, *statistics),
        )()

    def linear(self, x, peer, shape, axis):
        if self.pick(True, False):
            return self.op("MatMul", x, self.noise(shape[-1], self.pick(shape[-1], 5)) / 2)
        swap = [*range(len(shape) - 2), len(shape) - 1, len(shape) - 2]
        scores = self.op("MatMul", self.op("Tanh", x), self.op(f"Transpose<perm={swap}>", peer))
        return self.op("MatMul", self.op("Softmax", self.op("Mul", scores, f32(0.3))), peer)

    def window(self, x, peer, shape, axis):
        channels, rank, size = shape[1], len(shape) - 2, self.pick(1, 3)
        padding = f"pads={[size // 2] * 2 * rank}"
        geometry = f"kernel_shape={[size] * rank}, " + self.pick(padding, 'auto_pad="SAME_UPPER"')
        geometry += f", strides={[self.pick(1, 1, 2)] * rank}"
        group = self.pick(1, channels)
        weights = self.noise(channels, channels // group, *[size] * rank) / (2 * size)
        conv = f"Conv<{geometry}, group={group}>"
        pads = i64([dim for _ in "ab" for dim in (0, 0, *[self.pick(0, 1, 4)] * rank)])
        pointwise = self.noise(4, 2 * channels, *[1] * rank) / 4
        return self.pick(
            lambda: self.op(conv, self.op("Pad", x, pads), weights),
            lambda: self.op("Add", self.op(conv, self.op("LeakyRelu", x), weights), f32(1)),
            lambda: self.op("Conv", self.op("Concat<axis=1>", x, peer), pointwise),
            lambda: self.op(conv, x, weights),
            lambda: self.op(conv, x, weights, self.noise(channels)),
            lambda: self.op(f"ConvTranspose<{geometry}, group={group}>", x, weights),
            lambda: self.op(f"{self.pick('Max', 'Average')}Pool<{geometry}>", x),
            lambda: self.op("Mul", x, self.op("GlobalAveragePool", peer)),
            lambda: self.op("Resize", x, "", f32([1, 1] + [2] * rank)),
        )()


def in_a_loop(body, outputs):
    """One iteration, in which x is carried, z is captured and the outputs are stacked."""
    results = ", ".join(f"float {name}" for name in outputs)
    return f"""
        x0 = Identity(x)
        once = Constant<value_int=1>()
        last, {", ".join(f"all_{name}" for name in outputs)} = Loop<
            body = step (int64 i, bool go, float x) => (bool go, float x, {results}) {{ {body} }}
        >(once, "", x0)
    """


def assert_close(got, want):
    scale = max(1, np.abs(want[np.isfinite(want)]).max(initial=0))
    assert_same(got / scale, want / scale, tol=2e-4)


def resized(graph):
    """Feeds with an axis of another length, in both or in one so that it broadcasts."""
    shape = list(graph.feeds["x"].shape)
    shape[graph.pick(0, -1, *range(len(shape)))] = graph.pick(0, 1, 1, 2, 5)
    return graph.feeds | {name: graph.noise(*shape) for name in graph.pick("x", "z", "xz", "xz")}


@pytest.mark.parametrize("seed", range(200))
def test_optimised_graph_agrees_with_the_plain_one(seed):
    graph = RandomGraph(seed)
    outputs = graph.grow(10)
    body, names = "\n".join(graph.lines), outputs
    if seed % 4 == 0:
        body, names = in_a_loop(body, outputs), [f"all_{name}" for name in outputs]
    fixed, dynamic, unranked = (
        build(body, graph.feeds, names, graph.consts, dynamic=bool(index)) for index in range(3)
    )
    for value in unranked.graph.input[: graph.pick(1, 2)]:
        value.type.tensor_type.ClearField("shape")
    for model in (fixed, dynamic, unranked):
        for name, got in zip(outputs, check_facts(model, graph.feeds, Tuning()), strict=True):
            assert_close(got, graph.values[name] if names is outputs else graph.values[name][None])

    plain, optimised = load(dynamic, 1, optimise=False), load(dynamic, 1)
    for feeds in [resized(graph) for _ in range(6)]:
        try:
            wanted = plain.run(None, feeds)
        except ortpy.errors.InvalidArgument:
            continue
        for got, want in zip(optimised.run(None, feeds), wanted, strict=True):
            assert_close(got, want)
