"""Linear models and support vector machines."""

from __future__ import annotations

import numpy as np

from ortpy._kernels.classical.support_vectors import PANEL
from ortpy._kernels.dtypes import FLOAT32, INT64
from ortpy.compiler.graph.ir import Fact, Node, Value
from ortpy.compiler.opdef import kernels
from ortpy.compiler.opdef.builder import Builder
from ortpy.compiler.opdef.registry import INTERNAL, ML, composite, operator
from ortpy.compiler.opdef.signature import Floats, Ints, Strings
from ortpy.compiler.ops.classical import scores
from ortpy.errors import InvalidGraph
from ortpy.runtime.constant import Array, Constant
from ortpy.runtime.plan import Recipe

KERNEL_TYPES = ("LINEAR", "POLY", "RBF", "SIGMOID")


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


def _machine(
    g: Builder,
    x: Value,
    node: Node,
    sizes: Ints,
    weights: Array,
    rho: Floats,
    calibration: Array,
    width: int,
) -> list[Value]:
    """`sizes` counts each class's support vectors. A regressor has one class."""
    kind, parameters = node.attrs["kernel_type"], node.attrs["kernel_params"]
    if kind not in KERNEL_TYPES or len(parameters) not in (0, 3):
        raise InvalidGraph(f"{kind!r} with parameters {list(parameters)} is not an SVM kernel")
    vectors = _matrix("support_vectors", node.attrs["support_vectors"], sum(sizes))
    features = vectors.shape[1]
    panels = np.pad(vectors, [(0, -len(vectors) % PANEL), (0, 0)]).reshape(-1, PANEL, features)
    starts = np.cumsum([0, *sizes], dtype=np.int64)
    tables = panels.swapaxes(1, 2), weights, starts, np.array(rho, np.float64), calibration
    kernel = kernels.SupportVectorMachine(
        *(kernels.Packed(Constant.of(table)) for table in tables),
        features,
        (KERNEL_TYPES.index(kind), *(parameters or (0.0, 0.0, 0.0))),
    )
    rows, outputs = scores.as_rows(g, x), min(len(sizes), 2)
    return g.several("ortpy.SupportVectors", outputs, rows, kernel=kernel, width=width)


def _decided(node: Node) -> list[Fact]:
    rows = scores.row_count(node.inputs[0])
    return [Fact(FLOAT32, [rows, node.attrs["width"]]), Fact(INT64, [rows])]


@operator(domain=INTERNAL, facts=_decided)
def support_vectors(x: Value, *, kernel: Recipe, width: int) -> Recipe:
    return kernel


@composite("SVMRegressor", domain=ML)
def svm_regressor(
    g: Builder,
    x: Value,
    *,
    node: Node,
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
        weights = _matrix("coefficients", coefficients, n_supports)[:, 0]
        (y,) = _machine(g, x, node, (n_supports,), weights, rho[:1] or (0.0,), np.zeros(0), 1)
    else:
        y = _linear(g, x, coefficients, rho[:1], 1)
    if one_class:
        y = g.Where(g.Greater(y, 0.0), np.float32(1), np.float32(-1))
    return scores.regressed(g, y, 1, post_transform)


@composite("SVMClassifier", domain=ML)
def svm_classifier(
    g: Builder,
    x: Value,
    *,
    node: Node,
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
    if min(vectors_per_class) < 0:
        raise InvalidGraph("vectors_per_class has a negative count")
    weights = _matrix("coefficients", coefficients, len(labels) - 1)
    calibration = np.array([prob_a, prob_b], np.float64).T
    width = len(labels) if prob_a or len(labels) == 2 else len(rho)
    raw, winners = _machine(g, x, node, vectors_per_class, weights, rho, calibration, width)
    return [g.Gather(labels, winners), scores.transformed(g, raw, post_transform)]
