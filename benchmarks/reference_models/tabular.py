"""Tabular models, trained or drawn from seeded data."""

from pathlib import Path
from typing import Any

import numpy as np
import onnx
from onnx import TensorProto, helper

from reference_models.inputs import Feed

CATEGORIES, CATEGORICAL_FEATURES, FEATURES = 80, 5, 10


def table(rows: int = 2000) -> Feed:
    """Seven columns of 25 words each, and five of numbers with gaps."""
    rng = np.random.default_rng(0)
    words = {f"c{i}": rng.integers(25, size=(rows, 1)).astype(str) for i in range(7)}
    numbers = rng.normal(size=(5, rows, 1)).astype(np.float32)
    numbers[rng.random(numbers.shape) < 0.05] = np.nan
    return words | {f"n{i}": column for i, column in enumerate(numbers)}


def column_pipeline(path: Path, feed: Feed) -> None:
    """One-hot words, imputed and scaled numbers, and a logistic regression."""
    import pandas
    from skl2onnx import to_onnx
    from sklearn.compose import make_column_transformer
    from sklearn.impute import SimpleImputer
    from sklearn.linear_model import LogisticRegression
    from sklearn.pipeline import make_pipeline
    from sklearn.preprocessing import OneHotEncoder, StandardScaler

    frame = pandas.DataFrame({name: column[:, 0] for name, column in feed.items()})
    words, numbers = ([name for name in feed if name[0] == kind] for kind in "cn")
    frame = frame.astype(dict.fromkeys(words, object))
    columns = make_column_transformer(
        (OneHotEncoder(handle_unknown="ignore"), words),
        (make_pipeline(SimpleImputer(), StandardScaler()), numbers),
    )
    pipeline = make_pipeline(columns, LogisticRegression()).fit(frame, frame["n0"] > 0)
    onnx.save(to_onnx(pipeline, frame[:1], options={"zipmap": False}), path)


def coded_rows(rows: int = 1000) -> Feed:
    rng = np.random.default_rng(0)
    x = rng.normal(size=(rows, FEATURES))
    x[:, :CATEGORICAL_FEATURES] = rng.integers(CATEGORIES, size=(rows, CATEGORICAL_FEATURES))
    return {"X": x.astype(np.float32)}


def categorical_trees(path: Path, feed: Feed) -> None:
    """100 trees of depth 6. As converters do, it writes a set as a chain of equality tests."""
    rng, nodes, leaves = np.random.default_rng(0), list[list[Any]](), list[list[Any]]()

    def grow(tree: int, depth: int) -> int:
        first, feature = len(nodes), int(rng.integers(FEATURES))
        if not depth:
            nodes.append([tree, first, "LEAF", 0, 0.0, 0, 0])
            leaves.append([tree, first, 0, rng.normal()])
            return first
        mode, values = "BRANCH_LT", [rng.normal()]
        if feature < CATEGORICAL_FEATURES:
            mode, values = "BRANCH_EQ", rng.permutation(CATEGORIES)[: rng.integers(1, 50)].tolist()
        chain = [[tree, i, mode, feature, float(x), 0, i + 1] for i, x in enumerate(values, first)]
        nodes.extend(chain)
        passed, chain[-1][6] = grow(tree, depth - 1), grow(tree, depth - 1)
        for link in chain:
            link[5] = passed
        return first

    for tree in range(100):
        grow(tree, 6)
    fields = "treeids", "nodeids", "modes", "featureids", "values", "truenodeids", "falsenodeids"
    names = [f"nodes_{name}" for name in fields]
    names += [f"target_{name}" for name in ("treeids", "nodeids", "ids", "weights")]
    columns = (*zip(*nodes, strict=True), *zip(*leaves, strict=True))
    attributes = dict(zip(names, columns, strict=True), n_targets=1, domain="ai.onnx.ml")
    graph = helper.make_graph(
        [helper.make_node("TreeEnsembleRegressor", ["X"], ["y"], **attributes)],
        "trees",
        [helper.make_tensor_value_info("X", TensorProto.FLOAT, [None, FEATURES])],
        [helper.make_tensor_value_info("y", TensorProto.FLOAT, [None, 1])],
    )
    opsets = [helper.make_opsetid("", 21), helper.make_opsetid("ai.onnx.ml", 3)]
    onnx.save(helper.make_model(graph, opset_imports=opsets, ir_version=10), path)
