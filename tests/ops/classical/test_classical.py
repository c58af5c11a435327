"""ai.onnx.ml, against onnxruntime."""

from itertools import product

import numpy as np
import pytest
from onnx import TensorProto, helper, numpy_helper
from support import assert_same, build, check, f32, i64, load, onnxruntime_answer, rand, steps

import ortpy
from ortpy._kernels.classical.forest import reachable_nodes
from ortpy.compiler.ops.classical.forest import fold_chains
from ortpy.compiler.ops.classical.trees import _forest_by_id

MODES = [f"BRANCH_{name}" for name in ("LEQ", "LT", "GTE", "GT", "EQ", "NEQ")]
TRANSFORMS = ["NONE", "SOFTMAX", "LOGISTIC", "SOFTMAX_ZERO"]
BOTH = ("y", "z")


def ml(op, inputs="x", outputs=("y",), **attrs):
    return [helper.make_node(op, list(inputs), outputs, domain="ai.onnx.ml", **attrs)]


def floats(*shape, seed=0):
    return rand(*shape, seed=seed).ravel().tolist()


def random_trees(seed, kind, targets, modes=MODES, trees=19, positive=False, depth=4, features=5):
    rng, nodes, leaves = np.random.default_rng(seed), [], []

    def grow(tree, depth):
        number = sum(row[0] == tree for row in nodes)
        nodes.append(row := [tree, number, "LEAF", 0, 0.0, 0, 0, 0])
        if depth and rng.random() < 0.85:
            row[2:5] = (
                str(rng.choice(modes)),
                int(rng.integers(features)),
                float(rng.integers(-2, 3)),
            )
            row[5:] = grow(tree, depth - 1), grow(tree, depth - 1), int(rng.integers(2))
        else:
            weights = rng.random(targets) / trees if positive else rng.normal(size=targets)
            leaves.extend((tree, number, *pair) for pair in enumerate(weights.tolist()))
        return number

    for tree in range(trees):
        grow(tree, depth)
    return tree_attributes(kind, nodes, leaves)


def tree_attributes(kind, nodes, leaves):
    fields = "treeids nodeids modes featureids values truenodeids falsenodeids"
    names = [f"nodes_{name}" for name in (*fields.split(), "missing_value_tracks_true")]
    names += [f"{kind}_{name}" for name in ("treeids", "nodeids", "ids", "weights")]
    columns = [*zip(*nodes, strict=True), *zip(*leaves, strict=True)]
    return dict(zip(names, map(list, columns), strict=True))


def rows(count=300):
    choices = f32([-2, -1, -0.0, 0, 0.5, 1, 2, np.nan, np.inf, -np.inf])
    return {"x": np.random.default_rng(0).choice(choices, (count, 5))}


@pytest.mark.parametrize("aggregate", ["SUM", "AVERAGE", "MIN", "MAX"])
@pytest.mark.parametrize(("targets", "modes"), [(1, MODES[:4]), (3, MODES)])
def test_tree_regressor(aggregate, targets, modes):
    attrs = random_trees(targets, "target", targets, modes)
    attrs.update(n_targets=targets, aggregate_function=aggregate, base_values=floats(targets))
    check(ml("TreeEnsembleRegressor", **attrs), rows())


@pytest.mark.parametrize("dtype", [np.float64, np.int32, np.int64])
@pytest.mark.parametrize("transform", TRANSFORMS)
def test_tree_classifier(transform, dtype):
    attrs = random_trees(2, "class", 3) | {"classlabels_strings": ["a", "b", "c"]}
    body = ml("TreeEnsembleClassifier", outputs=BOTH, post_transform=transform, **attrs)
    check(body, {"x": (rand(40, 5) * 2).astype(dtype)}, outputs=BOTH)


@pytest.mark.parametrize(
    ("positive", "transform", "base"),
    [
        (True, "NONE", None),
        (False, "NONE", None),
        (False, "LOGISTIC", None),
        (False, "LOGISTIC", [1.5]),
    ],
)
def test_two_classes_from_one_score(positive, transform, base):
    attrs = random_trees(3, "class", 1, positive=positive) | {"classlabels_int64s": [4, 7]}
    attrs.update(post_transform=transform, base_values=base)
    check(ml("TreeEnsembleClassifier", outputs=BOTH, **attrs), rows(), outputs=BOTH)


def categorical_trees(categories, copies, trees=40):
    """Each set is a chain of BRANCH_EQ nodes, which share a subtree or each have a copy of it."""
    rng, nodes, leaves = np.random.default_rng(0), [], []

    def draw(depth):
        if not depth:
            return float(rng.normal())
        members = rng.choice(categories, rng.integers(1, 4 if copies else 40)).tolist()
        return int(rng.integers(2)), members, int(rng.integers(2)), draw(depth - 1), draw(depth - 1)

    def write(tree, shape, shared=None):
        nodes.append(row := [tree, len(nodes), "LEAF", 0, 0.0, 0, 0, 0])
        if isinstance(shape, float):
            leaves.append((tree, row[1], 0, shape))
            return row[1]
        feature, (value, *others), nan_passes, inside, outside = shape
        passed = write(tree, inside) if shared is None or copies else shared
        rest = (feature, others, 0, inside, outside)
        failed = write(tree, rest, passed) if others else write(tree, outside)
        row[2:] = "BRANCH_EQ", feature, value, passed, failed, nan_passes
        return row[1]

    for tree in range(trees):
        write(tree, draw(3 if copies else 5))
    return nodes, leaves


def walked(nodes, leaves, x):
    weights, total = {leaf[1]: leaf[3] for leaf in leaves}, 0.0
    for node in {row[0]: row for row in reversed(nodes)}.values():
        while node[2] != "LEAF":
            is_member = node[7] if np.isnan(x[node[3]]) else x[node[3]] == node[4]
            node = nodes[node[5 if is_member else 6]]
        total += weights[node[1]]
    return total


@pytest.mark.parametrize("copies", [False, True])
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_chains_of_categories_become_one_test(copies, dtype):
    categories = [*map(float, range(-3, 90)), 0.5, 1e9, np.inf]
    nodes, leaves = categorical_trees(categories, copies)
    x = np.random.default_rng(1).choice([*categories, np.nan, 7.25, -0.0], (83, 2)).astype(dtype)
    attrs = tree_attributes("target", nodes, leaves)
    want = f32([[walked(nodes, leaves, row)] for row in x])
    check(ml("TreeEnsembleRegressor", n_targets=1, **attrs), {"x": x}, want)
    splits, _, roots = fold_chains(_forest_by_id(attrs, "target"))
    assert len(reachable_nodes(splits.children, roots)) <= 40 * (7 if copies else 31)


def test_thresholds_between_floats_are_exact():
    limits = [0.1, -0.1, 1e-50, -1e-50, 1e300, -1e300, np.inf, -np.inf, np.nan, 0.0]
    x = np.array([*limits, -0.0])
    with np.errstate(over="ignore"):
        x = f32([*x, *np.nextafter(f32(x), f32(np.inf)), *np.nextafter(f32(x), f32(-np.inf))])
    comparisons = np.less_equal, np.less, np.greater_equal, np.greater, np.equal, np.not_equal
    nodes, leaves, values, want = [], [], [], []
    tests = product(zip(MODES, comparisons, strict=True), limits)
    for tree, ((mode, compare), limit) in enumerate(tests):
        nodes += [(tree, i, "LEAF" if i else mode, 0, 0.0, 1, 2, 0) for i in range(3)]
        leaves.append((tree, 1, tree, 1.0))
        values += [limit, 0, 0]
        want.append(compare(x.astype(np.float64), limit))
    attrs = tree_attributes("target", nodes, leaves) | {"nodes_values": None}
    attrs["nodes_values_as_tensor"] = numpy_helper.from_array(np.array(values))
    body = ml("TreeEnsembleRegressor", n_targets=len(want), **attrs)
    for dtype in (np.float32, np.float64):
        check(body, {"x": x[:, None].astype(dtype)}, f32(want).T, tol=0)


def test_a_few_trees_on_wide_rows():
    attrs = random_trees(5, "target", 1, trees=2, depth=8, features=900)
    check(ml("TreeEnsembleRegressor", n_targets=1, **attrs), {"x": np.round(rand(33, 900))})


def test_trees_on_no_rows():
    body = ml("TreeEnsembleRegressor", n_targets=2, **random_trees(0, "target", 2))
    check(body, rows(0), rand(0, 2))


@pytest.mark.parametrize(
    ("name", "value", "message"),
    [
        ("nodes_truenodeids", 0, "cycle"),
        ("nodes_falsenodeids", 999, "has no node 999"),
        ("nodes_featureids", -1, "feature -1"),
        ("nodes_featureids", 5, "at least 6 numbers"),
        ("nodes_nodeids", 1, "distinct ids"),
        ("nodes_modes", "BRANCH", "not a mode"),
        ("target_ids", 2, "target 2"),
        ("target_treeids", 99, "tree 99 has no node"),
    ],
)
def test_broken_trees_are_refused(name, value, message):
    attrs = random_trees(0, "target", 2)
    attrs[name][0] = value
    with pytest.raises(ortpy.errors.Fail, match=message):
        load(build(ml("TreeEnsembleRegressor", n_targets=2, **attrs), rows())).run(None, rows())


@pytest.mark.parametrize("dtype", [np.float16, np.float32, np.float64])
def test_tree_ensemble_with_sets(dtype):
    def tensor(values, dtype=dtype):
        return numpy_helper.from_array(np.array(values, dtype))

    body = ml(
        "TreeEnsemble",
        n_targets=1,
        tree_roots=[0],
        nodes_modes=tensor([6, 6], np.uint8),
        nodes_featureids=[0, 0],
        nodes_splits=tensor([0, 0]),
        nodes_truenodeids=[0, 1],
        nodes_trueleafs=[1, 1],
        nodes_falsenodeids=[1, 2],
        nodes_falseleafs=[0, 1],
        nodes_missing_value_tracks_true=[0, 1],
        membership_values=tensor([5, 1, 3, np.nan, 2, np.nan]),
        leaf_targetids=[0, 0, 0],
        leaf_weights=tensor([10, 20, 30]),
    )
    feeds = {"x": np.array([[0], [1], [2], [3], [5], [6], [np.nan]], dtype)}
    model = build(body, feeds)
    model.opset_import[2].version = 5
    want = np.array([[30], [10], [20], [10], [10], [30], [20]], dtype)
    assert_same(load(model).run(None, feeds)[0], want)


@pytest.mark.parametrize("transform", TRANSFORMS)
def test_linear_models(transform):
    attrs = {"coefficients": floats(3, 5), "intercepts": floats(3), "post_transform": transform}
    check(ml("LinearRegressor", targets=3, **attrs), {"x": rand(9, 5)})
    body = ml("LinearClassifier", outputs=BOTH, classlabels_ints=[5, 3, 8], **attrs)
    check(body, {"x": rand(9, 5)}, outputs=BOTH)
    check(body, {"x": i64([1, 0, -2, 1, 1])}, outputs=BOTH)


def test_probit():
    body = ml("LinearRegressor", coefficients=[1.0], post_transform="PROBIT")
    check(body, {"x": f32([[0.01], [0.3], [0.9]])})


@pytest.mark.parametrize("kernel", ["LINEAR", "POLY", "RBF", "SIGMOID"])
def test_support_vector_machines(kernel):
    feeds = {"x": rand(20, 4)}
    shared = {
        "kernel_type": kernel,
        "kernel_params": [0.3, 0.5, 3.0],
        "support_vectors": floats(9, 4),
    }
    for one_class in (0, 1):
        attrs = {"n_supports": 9, "coefficients": floats(9), "rho": [0.2], "one_class": one_class}
        check(ml("SVMRegressor", **attrs, **shared), feeds)
    for sizes in ([4, 5], [2, 3, 1, 3]):
        pairs = len(sizes) * (len(sizes) - 1) // 2
        attrs = {"vectors_per_class": sizes, "coefficients": floats(len(sizes) - 1, 9), **shared}
        attrs.update(rho=floats(pairs), classlabels_strings=list("wxyz"[: len(sizes)]))
        check(ml("SVMClassifier", outputs=BOTH, **attrs), feeds, outputs=BOTH)
        attrs.update(prob_a=floats(pairs, seed=1), prob_b=floats(pairs, seed=2))
        check(ml("SVMClassifier", outputs=BOTH, **attrs), feeds, outputs=BOTH)


NUMBERS = f32([[1, -3, 2], [0, 0, 0], [-1, -2, -4]])
WORDS = np.array([["b", "?"], ["a", "b"]], object)


@pytest.mark.parametrize(
    ("op", "x", "attrs"),
    [
        *[("Normalizer", NUMBERS, {"norm": norm}) for norm in ("MAX", "L1", "L2")],
        ("Scaler", i64(NUMBERS), {"offset": floats(3), "scale": floats(3, seed=1)}),
        ("Binarizer", NUMBERS, {"threshold": 1.0}),
        (
            "Imputer",
            f32([[np.nan, 1]]),
            {"imputed_value_floats": [7.0], "replaced_value_float": np.nan},
        ),
        ("Imputer", i64(NUMBERS), {"imputed_value_int64s": [7, 8, 9]}),
        ("OneHotEncoder", WORDS, {"cats_strings": ["a", "b"]}),
        ("OneHotEncoder", NUMBERS + 0.5, {"cats_int64s": [2, 0, -3]}),
        ("CategoryMapper", WORDS, {"cats_strings": ["a", "b"], "cats_int64s": [4, 2]}),
        ("CategoryMapper", i64(NUMBERS), {"cats_strings": ["a", "b"], "cats_int64s": [2, 0]}),
        ("LabelEncoder", f32([0, 1, -5, 9]), {"keys_floats": [1.0, -5.0], "values_int64s": [3, 4]}),
        (
            "LabelEncoder",
            WORDS,
            {"keys_strings": ["b"], "values_floats": [0.5], "default_float": 2.0},
        ),
    ],
)
def test_preprocessing(op, x, attrs):
    check(ml(op, **attrs), {"x": x})


def test_a_nan_key_matches_nan_and_the_last_of_equal_keys_counts():
    body = ml("LabelEncoder", keys_floats=[1.0, np.nan, 1.0], values_int64s=[3, 4, 5])
    check(body, {"x": f32([np.nan, 1, 2])}, i64([4, 5, -1]))


@pytest.mark.parametrize("dtype", [np.int32, np.int64, np.float32, np.float64])
def test_many_categories(dtype):
    keys = np.random.default_rng(0).permutation(np.arange(-500, 500) * 4096)
    x = np.append(keys[::-3], [1, -0.0]).astype(dtype)
    body = ml("OneHotEncoder", cats_int64s=keys.tolist())
    check(body, {"x": x}, f32(x[:, None] == keys))
    with pytest.raises(ortpy.InvalidArgument, match=r"1(\.0)? is not a known category"):
        check(ml("OneHotEncoder", cats_int64s=keys.tolist(), zeros=0), {"x": x}, f32(0))


@pytest.mark.parametrize("with_numbers", [False, True])
def test_a_product_picks_rows_for_encoded_columns(with_numbers):
    body = f"""
        p = ai.onnx.ml.OneHotEncoder<cats_strings = ["a", "b", "c", "d", "e"]>(words)
        q = ai.onnx.ml.OneHotEncoder<cats_int64s = [7, 1, 4, 2], zeros = 0>(codes)
        both = Concat<axis = -1>(p, q)
        flat = Reshape(both, shape)
        wide = Concat<axis = 1>({"x, " * with_numbers} flat)
        y = MatMul(wide, w)
    """
    feeds = {"words": WORDS.reshape(4, 1), "codes": i64([[4], [7], [2], [4]]), "x": rand(4, 2)}
    consts = {"shape": i64([-1, 9]), "w": rand(9 + 2 * with_numbers, 3)}
    check(body, feeds, consts=consts)
    model = build(body, feeds, consts=consts)
    for given in model.graph.input:
        given.type.tensor_type.shape.dim[0].dim_param = "rows"
    session = load(model)
    assert "ai.onnx.ml.OneHotEncoder" not in steps(session)
    with pytest.raises(ortpy.InvalidArgument, match="3 is not a known category"):
        session.run(None, feeds | {"codes": i64([[4], [3], [2], [4]])})
    short = "x" if with_numbers else "codes"
    with pytest.raises(ortpy.InvalidArgument):
        session.run(None, feeds | {short: feeds[short][:1]})


def test_selecting_and_joining_features():
    check(ml("ArrayFeatureExtractor", "xi"), {"x": rand(4, 5), "i": i64([[3], [0]])})
    check(ml("ArrayFeatureExtractor", "xi"), {"x": WORDS[0], "i": i64([1, 1, 0])})
    feeds = {"a": rand(2, 3), "b": rand(2, 1), "c": rand(2, 2)}
    check(ml("FeatureVectorizer", feeds, inputdimensions=[2, 3, 2]), feeds)


def test_zip_map_gives_each_call_its_own_dicts():
    feeds = {"x": f32([[1, 2], [3, 4]])}
    session = load(build(ml("ZipMap", classlabels_strings=["a", "b"]), feeds, dynamic=True))
    session.run(None, feeds)[0][0].clear()
    assert session.run(None, feeds) == [[{"a": 1, "b": 2}, {"a": 3, "b": 4}]]
    with pytest.raises(ortpy.errors.InvalidArgument, match="2 labels"):
        session.run(None, {"x": rand(2, 3)})


@pytest.mark.parametrize(
    ("op", "given", "attrs"),
    [
        ("DictVectorizer", {"b": 2.5, "z": 1.0}, {"string_vocabulary": ["a", "b"]}),
        ("DictVectorizer", {4: 2.5}, {"int64_vocabulary": [4, 1]}),
        ("CastMap", {3: 2.5, 1: -1.0}, {"cast_to": "TO_STRING"}),
        ("CastMap", {3: 2.5, 1: -1.0}, {"cast_to": "TO_INT64", "map_form": "SPARSE", "max_map": 5}),
    ],
)
def test_maps_as_inputs(op, given, attrs):
    model = build(ml(op, **attrs), {})
    key = TensorProto.STRING if "b" in given else TensorProto.INT64
    kind = helper.make_map_type_proto(key, helper.make_tensor_type_proto(TensorProto.FLOAT, None))
    model.graph.input.append(helper.make_value_info("x", kind))
    assert_same(load(model).run(None, {"x": given})[0], onnxruntime_answer(model, {"x": given})[0])
