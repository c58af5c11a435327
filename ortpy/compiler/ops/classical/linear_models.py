"""Linear models and support vector machines."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from ortpy._kernels.classical.features import couple
from ortpy._kernels.dtypes import FLOAT32, INT64
from ortpy.compiler.graph.ir import Fact, Node, Value
from ortpy.compiler.opdef import kernels
from ortpy.compiler.opdef.builder import Builder
from ortpy.compiler.opdef.registry import INTERNAL, ML, composite, operator
from ortpy.compiler.opdef.signature import Floats, Ints, Strings
from ortpy.compiler.ops.classical import scores
from ortpy.errors import InvalidArgument, InvalidGraph
from ortpy.runtime.constant import Array
from ortpy.runtime.plan import Recipe

KERNEL_TYPES = ("LINEAR", "POLY", "RBF", "SIGMOID")
SIMILARITIES_AT_ONCE = 1 << 18
LEAST_PROBABILITY = 1e-7


def _matrix(name: str, values: Floats, rows: int) -> Array:
    if rows < 1 or not values or len(values) % rows:
        raise InvalidGraph(f"{name} has {len(values)} values, which do not make {rows} rows")
    return np.array(values, np.float32).reshape(rows, -1)


def _linear(g: Builder, x: Value, coefficients: Floats, intercepts: Floats, count: int) -> Value:
    y = g.MatMul(scores.as_rows(g, x), _matrix("coefficients", coefficients, count).T.copy())
    if len(intercepts) not in (0, 1, count):
        raise InvalidGraph(f"there are {len(intercepts)} intercepts for {count} scores")
    return g.Add(y, np.array(intercepts, np.float32)) if intercepts else y


@composite(domain=ML)
def linear_regressor(
    g: Builder,
    x: Value,
    *,
    coefficients: Floats = (),
    intercepts: Floats = (),
    targets: int = 1,
    post_transform: str = "NONE",
) -> Value:
    raw = _linear(g, x, coefficients, intercepts, targets)
    return scores.regressed(g, raw, targets, post_transform)


@composite(domain=ML)
def linear_classifier(
    g: Builder,
    x: Value,
    *,
    coefficients: Floats,
    intercepts: Floats = (),
    classlabels_ints: Ints = (),
    classlabels_strings: Strings = (),
    multi_class: int = 0,
    post_transform: str = "NONE",
) -> list[Value]:
    labels = scores.class_labels(classlabels_ints, classlabels_strings)
    count = len(intercepts) or len(labels)
    raw = _linear(g, x, coefficients, intercepts, count)
    if count == 1 and len(labels) == 2:
        return scores.classified_by_one_score(g, raw, labels, post_transform, is_probability=False)
    if count != len(labels):
        raise InvalidGraph(f"there are {count} intercepts for {len(labels)} classes")
    return scores.classified(g, raw, labels, post_transform)


class Machine:
    """Decision values of a support vector machine, in double: the RBF's distances cancel."""

    def __init__(
        self,
        kind: str,
        parameters: Floats,
        vectors: Array,
        combine: Callable[[Array], Array],
    ) -> None:
        if kind not in KERNEL_TYPES or len(parameters) not in (0, 3):
            raise InvalidGraph(f"{kind!r} with parameters {list(parameters)} is not an SVM kernel")
        self.kind, self.combine = kind, combine
        self.gamma, self.offset, self.degree = parameters or (0.0, 0.0, 0.0)
        self.vectors = vectors.T.astype(np.float64)
        self.norms = np.square(self.vectors).sum(0)

    def __call__(self, x: Array) -> Array:
        features, count = self.vectors.shape
        if x.shape[1] != features:
            raise InvalidArgument(f"rows must have {features} features, but have {x.shape[1]}")
        step = SIMILARITIES_AT_ONCE // count + 1
        blocks = [x[row : row + step].astype(np.float64) for row in range(0, len(x) or 1, step)]
        return np.concatenate([self.combine(self._similarities(block)) for block in blocks])

    def _similarities(self, x: Array) -> Array:
        result: Array = x @ self.vectors
        if self.kind == "RBF":
            result = np.exp(self.gamma * (2 * result - self.norms - (x * x).sum(1, keepdims=True)))
        elif self.kind == "POLY":
            result = (self.gamma * result + self.offset) ** self.degree
        elif self.kind == "SIGMOID":
            result = np.tanh(self.gamma * result + self.offset)
        return result


def _decided(node: Node) -> list[Fact]:
    rows = scores.row_count(node.inputs[0])
    return [Fact(FLOAT32, [rows, node.attrs["width"]]), Fact(INT64, [rows])]


@operator(domain=INTERNAL, facts=_decided)
def support_vectors(x: Value, *, decide: Callable[[Array], object], width: int) -> Recipe:
    """Gives scores and, for a classifier, the winning class's number."""
    return kernels.NumpyKernel(decide)


@composite("SVMRegressor", domain=ML)
def svm_regressor(
    g: Builder,
    x: Value,
    *,
    coefficients: Floats = (),
    support_vectors: Floats = (),
    n_supports: int = 0,
    rho: Floats = (),
    kernel_type: str = "LINEAR",
    kernel_params: Floats = (),
    one_class: int = 0,
    post_transform: str = "NONE",
) -> Value:
    if n_supports:
        weights = _matrix("coefficients", coefficients, n_supports)[:, :1].astype(np.float64)
        vectors, bias = _matrix("support_vectors", support_vectors, n_supports), sum(rho[:1])
        machine = Machine(kernel_type, kernel_params, vectors, lambda k: k @ weights + bias)
        rows = scores.as_rows(g, x)
        y = g.op("ortpy.SupportVectors", rows, decide=lambda x: np.float32(machine(x)), width=1)
    else:
        y = _linear(g, x, coefficients, rho[:1], 1)
    if one_class:
        y = g.Where(g.Greater(y, 0.0), np.float32(1), np.float32(-1))
    return scores.regressed(g, y, 1, post_transform)


class Contests:
    """One-against-one classification: a decision value for each pair of classes."""

    def __init__(self, sizes: Ints, coefficients: Floats, rho: Floats) -> None:
        self.classes = len(sizes)
        self.weights = _matrix("coefficients", coefficients, self.classes - 1).T.astype(np.float64)
        pairs = self.classes * (self.classes - 1) // 2
        if min(sizes) < 0 or len(self.weights) != sum(sizes) or len(rho) != pairs:
            raise InvalidGraph("coefficients and rho do not fit vectors_per_class")
        self.first, self.second = np.triu_indices(self.classes, 1)
        ends = np.cumsum(sizes).tolist()
        self.parts = [slice(end - size, end) for size, end in zip(sizes, ends, strict=True)]
        self.rho = np.array(rho)

    def decisions(self, similarities: Array) -> Array:
        sums = np.stack([similarities[:, part] @ self.weights[part] for part in self.parts], 1)
        both = sums[:, self.first, self.second - 1] + sums[:, self.second, self.first]
        return np.asarray(both + self.rho)

    def table(self, first_wins: Array) -> Array:
        wins = np.zeros((len(first_wins), self.classes, self.classes))
        wins[:, self.first, self.second] = first_wins
        wins[:, self.second, self.first] = 1.0 - first_wins
        return wins


@composite("SVMClassifier", domain=ML)
def svm_classifier(
    g: Builder,
    x: Value,
    *,
    classlabels_ints: Ints = (),
    classlabels_strings: Strings = (),
    coefficients: Floats = (),
    support_vectors: Floats = (),
    vectors_per_class: Ints = (),
    rho: Floats = (),
    prob_a: Floats = (),
    prob_b: Floats = (),
    kernel_type: str = "LINEAR",
    kernel_params: Floats = (),
    post_transform: str = "NONE",
) -> list[Value]:
    labels = scores.class_labels(classlabels_ints, classlabels_strings)
    if not any(vectors_per_class):
        raw = _linear(g, x, coefficients, rho[:1], len(labels))
        return scores.classified(g, raw, labels, post_transform)
    if len(vectors_per_class) != len(labels) or not len(prob_a) == len(prob_b) in (0, len(rho)):
        raise InvalidGraph("vectors_per_class, prob_a or prob_b does not fit the class labels")
    contests = Contests(vectors_per_class, coefficients, rho)
    vectors = _matrix("support_vectors", support_vectors, sum(vectors_per_class))
    machine = Machine(kernel_type, kernel_params, vectors, contests.decisions)
    slopes, shifts = np.array(prob_a), np.array(prob_b)

    def decide(x: Array) -> tuple[Array, Array]:
        values = machine(x)
        winners = contests.table(values > 0).sum(2).argmax(1).astype(np.int64)
        if slopes.size:
            chances = 1 / (1 + np.exp(values * slopes + shifts))
            values = couple(contests.table(chances.clip(LEAST_PROBABILITY, 1 - LEAST_PROBABILITY)))
        elif contests.classes == 2:
            values = np.hstack([-values, values])
        return values.astype(np.float32), winners

    width = len(labels) if prob_a or len(labels) == 2 else len(rho)
    rows = scores.as_rows(g, x)
    raw, winners = g.several("ortpy.SupportVectors", 2, rows, decide=decide, width=width)
    return [g.Gather(labels, winners), scores.transformed(g, raw, post_transform)]
