"""Attention with relative positions, as DeBERTa and VITS spell it."""

import numpy as np
import pytest
from support import INT64_MAX, assert_same, build, f32, i64, load, onnxruntime_answer, rand, steps
from support.encoders import CONSTANTS, DEPTH, HEADS, batch, encoder
from support.observing import shapes_made_by

import ortpy

BATCHES = [
    batch("xxx......", "xxxxxxxxx", "x.x..xx..", "....xxxxx"),
    batch("xxx.", "...."),
    batch("x"),
    batch("x" * 70, "x" * 20 + "." * 50),
]


@pytest.mark.parametrize("ending", ["states", "first token", "mean"])
def test_disentangled_attention_is_fused_and_packed(ending):
    model = build(
        encoder(ending, "outer", "disentangled"), BATCHES[0], consts=CONSTANTS, dynamic=True
    )
    session = load(model)
    assert (
        steps(session).count("ortpy.RelativeBias") == steps(session).count("ortpy.Attention") == 2
    )
    for feeds in BATCHES:
        assert_same(session.run(None, feeds)[0], onnxruntime_answer(model, feeds)[0], tol=2e-3)
    rows = np.prod(shapes_made_by("ortpy.Linear", session, BATCHES[3])[0][:-1])
    assert rows == (140 if ending == "states" else 90)


def test_a_distance_outside_the_table_is_refused():
    consts = CONSTANTS | {"farthest": i64(20)}
    session = load(
        build(encoder("states", "outer", "disentangled"), BATCHES[0], consts=consts, dynamic=True)
    )
    with pytest.raises(ortpy.InvalidArgument, match="outside its table"):
        session.run(None, BATCHES[3])


SHAW = """
    batch = Shape<end = 1>(x) s = Shape<start = 2, end = 3>(x)
    less = Sub(s, l1) more = Add(s, l1) twice = Mul(s, l2) odd = Sub(twice, l1) margin = Sub(s, l3)
    table_pads = Concat<axis = 0>(l0, margin, l0, l0, margin, l0)
    a = Pad(key_table, table_pads) b = Pad(value_table, table_pads)
    q = Mul(x, half) k = Tanh(x) v = Sin(x) kt = Transpose<perm = [0, 1, 3, 2]>(k)
    at = Transpose<perm = [0, 2, 1]>(a) by_key = MatMul(q, kt) by_distance = MatMul(q, at)

    p1 = Concat<axis = 0>(z7, l1) s1 = Pad(by_distance, p1)
    area = Mul(twice, s) t2 = Concat<axis = 0>(batch, heads, area) s2 = Reshape(s1, t2)
    p3 = Concat<axis = 0>(z5, less) s3 = Pad(s2, p3)
    t4 = Concat<axis = 0>(batch, heads, more, odd) s4 = Reshape(s3, t4)
    s5 = Slice(s4, l0, s, l2) skewed = Slice(s5, less, end, l3)

    scores = Add(by_key, skewed) MASKING p = Softmax(masked) mixed = MatMul(p, v)

    rows = Shape<start = 2, end = 3>(p) fewer = Sub(rows, l1) texts = Shape<end = 1>(p)
    q1 = Concat<axis = 0>(z7, fewer) u1 = Pad(p, q1)
    square = Mul(rows, rows) rest = Mul(rows, fewer) both = Add(square, rest)
    r2 = Concat<axis = 0>(texts, heads, both) u2 = Reshape(u1, r2)
    q3 = Concat<axis = 0>(z2, rows, z3) u3 = Pad(u2, q3)
    double = Mul(rows, l2) r4 = Concat<axis = 0>(texts, heads, rows, double) u4 = Reshape(u3, r4)
    unskewed = Slice(u4, l1, end, l3) shifted = MatMul(unskewed, b) y = Add(mixed, shifted)
"""
SHAW_CONSTANTS = {
    **{f"l{n}": i64([n]) for n in range(4)},
    **{f"z{n}": i64([0] * n) for n in (2, 3, 5, 7)},
    "heads": i64([HEADS]),
    "end": i64([INT64_MAX]),
    "half": f32(0.5),
    "fill": f32(-1e4),
    "key_table": rand(1, 5, DEPTH),
    "value_table": rand(HEADS, 5, DEPTH),
}


def check_with_any_length(body, length):
    feeds = {"x": rand(3, HEADS, length, DEPTH)}
    model = build(body, feeds, consts=SHAW_CONSTANTS)
    model.graph.input[0].type.tensor_type.shape.dim[2].dim_param = "length"
    session = load(model)
    assert_same(session.run(None, feeds)[0], onnxruntime_answer(model, feeds)[0])
    return steps(session)


@pytest.mark.parametrize("length", [1, 2, 7, 101])
@pytest.mark.parametrize(
    "masking", ["Where(kept, scores, fill)", "Add(scores, terms)", "Identity(scores)"]
)
def test_learnt_keys_and_values_for_distances(masking, length):
    mask = "column = ReduceMax(x, l3) row = Transpose<perm = [0, 1, 3, 2]>(column)"
    mask += " terms = Sub(column, row) kept = Less(terms, half)"
    found = check_with_any_length(SHAW.replace("MASKING", f"{mask} masked = {masking}"), length)
    assert "ortpy.RelativeAttention" in found and "Softmax" not in found


@pytest.mark.parametrize(
    ("right", "wrong"),
    [
        ("Concat<axis = 0>(z5, less)", "Concat<axis = 0>(z2, less, z3)"),
        ("Concat<axis = 0>(z2, rows, z3)", "Concat<axis = 0>(z5, rows)"),
        ("Slice(s4, l0, s, l2)", "Slice(s4, l1, more, l2)"),
    ],
)
def test_another_shuffle_is_not_taken_for_a_skew(right, wrong):
    body = SHAW.replace("MASKING", "masked = Identity(scores)").replace(right, wrong)
    assert "Softmax" in check_with_any_length(body, 7)
