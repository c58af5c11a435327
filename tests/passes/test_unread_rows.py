"""Selections move up through row-wise steps: the answers stay, and the products shrink."""

import pytest
from support import INT64_MAX, build, check, i64, load, rand
from support.observing import shapes_made_by

from ortpy import InvalidArgument

WEIGHTS = {
    **{name: rand(16, 16, seed=seed) / 4 for seed, name in enumerate(("wq", "wk", "wv", "wo"))},
    "scale": rand(16),
    "heads": i64([0, 0, 2, 8]),
    "flat": i64([0, 0, 16]),
}
PROJECTIONS = "q = MatMul(x, wq) k = MatMul(x, wk) v = MatMul(x, wv)"
TAIL = "o = MatMul(joined, wo) sum = Add(o, x) h = LayerNormalization(sum, scale)"
LAYER = f"""
    {PROJECTIONS}
    q4 = Reshape(q, heads) k4 = Reshape(k, heads) v4 = Reshape(v, heads)
    qt = Transpose<perm = [0, 2, 1, 3]>(q4) kt = Transpose<perm = [0, 2, 3, 1]>(k4)
    vt = Transpose<perm = [0, 2, 1, 3]>(v4)
    scores = MatMul(qt, kt) masked = Add(scores, mask) p = Softmax(masked) mixed = MatMul(p, vt)
    back = Transpose<perm = [0, 2, 1, 3]>(mixed) joined = Reshape(back, flat)
    {TAIL}
"""


def sliced(start, end, step=1):
    bounds = {"start": i64([start]), "end": i64([end]), "axis": i64([1]), "step": i64([step])}
    return "y = Slice(h, start, end, axis, step)", bounds


@pytest.mark.parametrize("mask_rows", [1, 9])
@pytest.mark.parametrize(
    ("selection", "consts", "rows"),
    [
        ("y = Gather<axis = 1>(h, at)", {"at": i64(0)}, 1),
        ("y = Gather<axis = -2>(h, at)", {"at": i64(-1)}, 1),
        ("y = Gather<axis = 1>(h, at)", {"at": i64([-1])}, 1),
        (*sliced(-3, INT64_MAX), 3),
        (*sliced(0, INT64_MAX, 2), 5),
    ],
)
def test_last_layer_computes_the_selected_rows(selection, consts, rows, mask_rows):
    feeds = {"x": rand(3, 9, 16), "mask": rand(3, 1, mask_rows, 9)}
    session = check(LAYER + selection, feeds, consts=WEIGHTS | consts)
    assert shapes_made_by("ortpy.Attention", session, feeds) == [(3, rows, 16)]


@pytest.mark.parametrize("at", [i64(4), i64([7, 2]), i64([1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1])])
def test_a_selection_that_would_cut_a_broadcast_operand_away_stops_there(at):
    feeds = {"x": rand(3, 9, 16), "mask": rand(3, 1, 1, 9), "shift": rand(3, 1, 16)}
    body = LAYER + "moved = Add(h, shift) z = MatMul(moved, wq) y = Gather<axis = 1>(z, at)"
    check(body, feeds, consts=WEIGHTS | {"at": at})


@pytest.mark.parametrize(
    ("selection", "at", "rows"),
    [("Slice(z, at, end, axis)", i64([-2]), 2), ("Gather<axis = 1>(z, at)", i64(5), 1)],
)
def test_positions_may_be_fed(selection, at, rows):
    feeds = {"x": rand(2, 9, 16), "at": at}
    consts = WEIGHTS | {"end": i64([INT64_MAX]), "axis": i64([1])}
    body = f"h = LayerNormalization(x, scale) z = MatMul(h, wq) y = {selection}"
    session = load(build(body, feeds, consts=consts))
    check(body, {"x": feeds["x"]}, consts=consts | {"at": at})
    assert shapes_made_by("ortpy.Linear", session, feeds) == [(2, rows, 16)]


@pytest.mark.parametrize("start", [-1, -3, 0, 2, -20])
def test_causal_queries_keep_their_positions(start):
    selection, bounds = sliced(start, 5 if start >= 0 else INT64_MAX)
    attend = "joined = Attention<is_causal = 1, q_num_heads = 2, kv_num_heads = 2>(q, k, v)"
    body = f"{PROJECTIONS} {attend} {TAIL} {selection}"
    check(body, {"x": rand(2, 9, 16)}, consts=WEIGHTS | bounds, opset=23)


def test_a_value_that_is_also_read_whole_is_computed_once():
    feeds = {"x": rand(3, 9, 16), "mask": rand(3, 1, 1, 9)}
    body, consts = LAYER + "y = Gather<axis = 1>(h, at)", WEIGHTS | {"at": i64(0)}
    session = check(body, feeds, consts=consts, outputs=("y", "h"))
    assert shapes_made_by("ortpy.Attention", session, feeds) == [(3, 9, 16)]


@pytest.mark.parametrize(
    "step", ["Softmax<axis = 1>(z)", "LayerNormalization<axis = 1>(z, scale)", "CumSum(z, one)"]
)
def test_steps_that_mix_rows_see_them_all(step):
    consts = WEIGHTS | {"at": i64(0), "one": i64(1), "scale": rand(9, 16)}
    body = f"z = MatMul(x, wq) m = {step} h = MatMul(m, wk) y = Gather<axis = 1>(h, at)"
    check(body, {"x": rand(2, 9, 16)}, consts=consts)


def test_an_index_out_of_range_is_still_refused():
    body, feeds = "z = MatMul(x, wq) y = Gather<axis = 1>(z, at)", {"x": rand(2, 3, 16)}
    session = load(build(body, feeds, consts=WEIGHTS | {"at": i64(5)}, dynamic=True))
    with pytest.raises(InvalidArgument, match="5"):
        session.run(None, feeds)


@pytest.mark.parametrize("size", [8, 9])
def test_strided_pointwise_convolutions_thin_the_block_before_them(size):
    body = """
        a = Conv<pads = [1, 1, 1, 1]>(x, w3) b = Relu(a) c = Conv(b, w1) d = Add(c, x) e = Relu(d)
        left = Conv<strides = [2, 2]>(e, wl) right = Conv<strides = [2, 2]>(e, wr)
        y = Mul(left, right)
    """
    consts = {name: rand(8, 8, 1, 1, seed=seed) for seed, name in enumerate(("w1", "wl", "wr"))}
    feeds = {"x": rand(2, 8, size, 6)}
    session = check(body, feeds, consts=consts | {"w3": rand(8, 8, 3, 3) / 8}, tol=1e-3)
    assert set(shapes_made_by("ortpy.Conv", session, feeds)) == {(2, (size + 1) // 2, 3, 8)}
