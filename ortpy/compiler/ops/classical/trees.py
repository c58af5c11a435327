"""Tree ensembles. ONNX has two encodings of them, and both become the tables of one kernel."""

from __future__ import annotations

from typing import Any

import numpy as np

from ortpy._kernels.dtypes import FLOAT32, FLOAT64, HALVES, STRING
from ortpy.compiler.graph.ir import Fact, Node, Value
from ortpy.compiler.opdef.builder import Builder
from ortpy.compiler.opdef.registry import INTERNAL, ML, composite, operator
from ortpy.compiler.opdef.signature import Floats, Ints, Strings
from ortpy.compiler.ops.classical import scores
from ortpy.compiler.ops.classical.forest import LEAF, Forest, Votes, splits_of
from ortpy.compiler.ops.classical.forest_tables import SUM, forest_kernel
from ortpy.errors import InvalidGraph
from ortpy.runtime.constant import Array, Constant
from ortpy.runtime.plan import Recipe

MODES = {
    **{f"BRANCH_{name}": mode for mode, name in enumerate(("LEQ", "LT", "GTE", "GT", "EQ", "NEQ"))},
    "LEAF": LEAF,
}
AGGREGATES = ("AVERAGE", "SUM", "MIN", "MAX")
MAX_TARGETS = 1 << 24


def _columns(attrs: dict[str, Any], *names: str) -> list[Array]:
    """Attributes that run in parallel, each given as a list or a tensor."""
    columns: list[Array] = []
    for name in names:
        given = attrs.get(f"{name}_as_tensor") or attrs[name]
        is_real = name.endswith(("values", "weights", "splits"))
        if isinstance(given, Constant):
            given = given.array().ravel()
        elif name == "nodes_modes":
            if unknown := set(given) - MODES.keys():
                raise InvalidGraph(f"{min(unknown)!r} is not a mode of a tree node")
            given = np.frombuffer(bytes(map(MODES.__getitem__, given)), np.uint8)
        elif name == "nodes_missing_value_tracks_true" and not given:
            given = np.zeros(len(columns[0]))
        columns.append(np.asarray(given, np.float64 if is_real else np.int64))
        if len(given) != len(columns[0]):
            raise InvalidGraph(
                f"{name} has {len(given)} entries, but {names[0]} has {len(columns[0])}"
            )
    return columns


def _forest_by_id(attrs: dict[str, Any], kind: str) -> Forest:
    """Reads the older encoding: nodes and leaves in one list, each named by its tree and an id."""
    fields = ("treeids", "nodeids", "modes", "featureids", "values", "truenodeids", "falsenodeids")
    trees, ids, modes, features, splits, passed, failed, nan_passes = _columns(
        attrs, *(f"nodes_{field}" for field in (*fields, "missing_value_tracks_true"))
    )
    leaf_trees, leaf_ids, targets, weights = _columns(
        attrs, *(f"{kind}_{field}" for field in ("treeids", "nodeids", "ids", "weights"))
    )
    keys = trees << 32 | ids
    order = np.argsort(keys, kind="stable")
    keys = keys[order]
    if not keys.size or (keys[1:] == keys[:-1]).any() or ((trees | ids) >> 31).any():
        raise InvalidGraph("there must be tree nodes, with distinct ids from 0 to 2147483647")

    def find(tree: Array, node: Array) -> Array:
        found = order[np.minimum(np.searchsorted(keys, tree << 32 | node), len(keys) - 1)]
        if (missing := (trees[found] != tree) | (ids[found] != node)).any():
            raise InvalidGraph(f"tree {tree[missing][0]} has no node {node[missing][0]}")
        return np.asarray(found)

    inner = modes != LEAF
    numbers = np.where(inner, np.cumsum(inner) - 1, ~np.arange(len(modes)))
    children = np.stack([numbers[find(trees[inner], side[inner])] for side in (passed, failed)], 1)
    return Forest(
        splits_of(modes[inner], features[inner], splits[inner], nan_passes[inner], children, []),
        Votes(len(modes), find(leaf_trees, leaf_ids), targets, weights),
        numbers[np.unique(trees, return_index=True)[1]],
    )


def _base(given: Array, targets: int) -> Array:
    if not 0 < targets <= MAX_TARGETS:
        raise InvalidGraph(f"n_targets must be from 1 to {MAX_TARGETS}, but is {targets}")
    if len(given) not in (0, targets):
        raise InvalidGraph(f"there are {len(given)} base values for {targets} targets")
    return given if len(given) else np.zeros(targets)


def _score(
    g: Builder, x: Value, trees: Forest, base: Array, aggregate: int = SUM, dtype: int = FLOAT32
) -> Value:
    if x.dtype == STRING:
        raise InvalidGraph("the trees need numbers, but the input holds strings")
    wide = FLOAT32 if x.dtype in (FLOAT32, *HALVES) else FLOAT64
    kernel = forest_kernel(trees, base, aggregate, takes_doubles=wide == FLOAT64, dtype=dtype)
    x = x if x.dtype == wide else g.Cast(x, to=wide)
    return g.op("ortpy.Forest", x, kernel=kernel, targets=len(base), dtype=dtype)


def _scored(node: Node) -> Fact:
    return Fact(node.attrs["dtype"], [scores.row_count(node.inputs[0]), node.attrs["targets"]])


@operator(domain=INTERNAL, facts=_scored)
def forest(x: Value, *, kernel: Recipe, targets: int, dtype: int) -> Recipe:
    return kernel


@composite(domain=ML)
def tree_ensemble_regressor(
    g: Builder,
    x: Value,
    *,
    node: Node,
    n_targets: int = 0,
    aggregate_function: str = "SUM",
    post_transform: str = "NONE",
    base_values: Floats = (),
    base_values_as_tensor: Constant | None = None,
    nodes_treeids: Ints = (),
    nodes_nodeids: Ints = (),
    nodes_modes: Strings = (),
    nodes_featureids: Ints = (),
    nodes_values: Floats = (),
    nodes_values_as_tensor: Constant | None = None,
    nodes_truenodeids: Ints = (),
    nodes_falsenodeids: Ints = (),
    nodes_missing_value_tracks_true: Ints = (),
    nodes_hitrates: Floats = (),
    nodes_hitrates_as_tensor: Constant | None = None,
    target_treeids: Ints = (),
    target_nodeids: Ints = (),
    target_ids: Ints = (),
    target_weights: Floats = (),
    target_weights_as_tensor: Constant | None = None,
) -> Value:
    if aggregate_function not in AGGREGATES:
        raise InvalidGraph(f"{aggregate_function!r} is not an aggregate function")
    trees = _forest_by_id(node.attrs, "target")
    targets = n_targets or int(trees.votes.targets.max(initial=0)) + 1
    base = _base(_columns(node.attrs, "base_values")[0], targets)
    raw = _score(g, x, trees, base, AGGREGATES.index(aggregate_function))
    return scores.regressed(g, raw, targets, post_transform)


@composite(domain=ML)
def tree_ensemble_classifier(
    g: Builder,
    x: Value,
    *,
    node: Node,
    classlabels_int64s: Ints = (),
    classlabels_strings: Strings = (),
    post_transform: str = "NONE",
    base_values: Floats = (),
    base_values_as_tensor: Constant | None = None,
    nodes_treeids: Ints = (),
    nodes_nodeids: Ints = (),
    nodes_modes: Strings = (),
    nodes_featureids: Ints = (),
    nodes_values: Floats = (),
    nodes_values_as_tensor: Constant | None = None,
    nodes_truenodeids: Ints = (),
    nodes_falsenodeids: Ints = (),
    nodes_missing_value_tracks_true: Ints = (),
    nodes_hitrates: Floats = (),
    nodes_hitrates_as_tensor: Constant | None = None,
    class_treeids: Ints = (),
    class_nodeids: Ints = (),
    class_ids: Ints = (),
    class_weights: Floats = (),
    class_weights_as_tensor: Constant | None = None,
) -> list[Value]:
    labels = scores.class_labels(classlabels_int64s, classlabels_strings)
    (base,) = _columns(node.attrs, "base_values")
    trees = _forest_by_id(node.attrs, "class")
    voted = trees.votes.targets
    if len(labels) != 2 or not voted.size or not 0 <= voted.min() == voted.max() <= 1:
        if len(labels) == 2 and len(base) == 1:
            base = np.append(base, 0)
        raw = _score(g, x, trees, _base(base, len(labels)))
        return scores.classified(g, raw, labels, post_transform)

    # Converters score only the second of two classes, whichever id they give it. Forests write
    # its probability, and boosted trees its margin.
    votes = trees.votes._replace(targets=np.zeros_like(voted))
    base = base[voted[0] :][:1] if len(base) == 2 else base
    raw = _score(g, x, trees._replace(votes=votes), _base(base, 1))
    is_probability = post_transform in ("NONE", "PROBIT") and not (votes.weights < 0).any()
    return scores.classified_by_one_score(
        g, raw, labels, post_transform, is_probability=is_probability
    )


@composite(domain=ML)
def tree_ensemble(
    g: Builder,
    x: Value,
    *,
    node: Node,
    tree_roots: Ints,
    nodes_modes: Constant,
    nodes_featureids: Ints,
    nodes_splits: Constant,
    nodes_truenodeids: Ints,
    nodes_trueleafs: Ints,
    nodes_falsenodeids: Ints,
    nodes_falseleafs: Ints,
    leaf_targetids: Ints,
    leaf_weights: Constant,
    n_targets: int = 0,
    aggregate_function: int = 1,
    post_transform: int = 0,
    nodes_missing_value_tracks_true: Ints = (),
    nodes_hitrates: Constant | None = None,
    membership_values: Constant | None = None,
) -> Value:
    fields = ("modes", "featureids", "splits", "missing_value_tracks_true")
    fields_of_edges = ("truenodeids", "falsenodeids", "trueleafs", "falseleafs")
    modes, features, splits, nan_passes, *edges = _columns(
        node.attrs, *(f"nodes_{field}" for field in (*fields, *fields_of_edges))
    )
    ids, roots = np.stack(edges[:2], 1), np.array(tree_roots, np.int64)
    if (ids < 0).any() or (roots < 0).any():
        raise InvalidGraph("the trees refer to a node or a leaf by a negative number")
    if post_transform not in range(len(scores.POST_TRANSFORMS)):
        raise InvalidGraph(f"{post_transform} is not a post_transform")
    sets = []
    if membership_values is not None:
        (members,) = _columns(node.attrs, "membership_values")
        sets = np.split(members, np.flatnonzero(np.isnan(members)))
    children = np.where(np.stack(edges[2:], 1), ~ids, ids)
    tests = splits_of(modes, features, splits, nan_passes, children, sets)
    targets, weights = _columns(node.attrs, "leaf_targetids", "leaf_weights")
    votes = Votes(len(targets), np.arange(len(targets)), targets, weights)
    base = _base(np.zeros(0), n_targets or int(targets.max(initial=0)) + 1)
    dtype = FLOAT64 if x.dtype == FLOAT64 else FLOAT32
    raw = _score(g, x, Forest(tests, votes, roots), base, aggregate_function, dtype)
    y = scores.regressed(g, raw, len(base), scores.POST_TRANSFORMS[post_transform])
    return y if x.dtype == dtype else g.CastLike(y, x)
