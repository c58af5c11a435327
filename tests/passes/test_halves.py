"""float16 and bfloat16 are computed in float32, and rounded only where the type shows."""

import ml_dtypes
import numpy as np
import pytest
from support import build, check, f32, i64, rand, reference_answer, steps

halves = pytest.mark.parametrize("half", [np.float16, ml_dtypes.bfloat16])


@halves
def test_intermediates_stay_wide_through_data_movement(half):
    x = np.full((2, 3), 300, half)
    body = "big = Mul(x, x)  t = Transpose(big)  c = Concat<axis=0>(t, t)  y = Sqrt(c)"
    check(body, {"x": x}, np.full((6, 2), 300, half), tol=0)


def test_an_explicit_cast_rounds():
    x = f32([1.0002, 2049, 1e-10, 7e4])
    with np.errstate(over="ignore"):
        want = f32(x.astype(np.float16)) * 2
    check("h = Cast<to=10>(x)  d = Add(h, h)  y = Cast<to=1>(d)", {"x": x}, want, tol=0)


@halves
def test_a_large_table_is_gathered_while_narrow(half):
    table, ids = rand(300, 32).astype(half), i64([5, 299])
    body = "t = Gather(table, ids)  y = Relu(t)"
    session = check(body, {"ids": ids}, np.maximum(table[ids], half(0)), {"table": table}, tol=0)
    assert steps(session) == ["Gather", "ortpy.Chain", "Cast"]


def test_arithmetic_on_large_constants_is_folded():
    x, w = rand(100, 100).astype(np.float16), rand(100, 100, seed=1).astype(np.float16)
    session = check("n = Neg(w)  y = Add(x, n)", {"x": x}, x - w, {"w": w}, tol=0)
    assert steps(session) == ["ortpy.Chain", "Cast"]


def test_bit_cast_sees_the_declared_type():
    x = rand(9).astype(np.float16)
    check("n = Neg(x)  y = BitCast<to=4>(n)", {"x": x}, (-x).view(np.uint16), opset=26)


def test_sequences_and_subgraphs_keep_the_declared_type():
    body = """
        n = Neg(x)
        t = If(c) <then_branch = a () => (float16[3] p) { p = Abs(n) },
                   else_branch = b () => (float16[3] q) { q = Identity(n) }>
        s = SequenceConstruct(n, t, x)
        y = ConcatFromSequence<axis=0>(s)
    """
    x = rand(3).astype(np.float16)
    check(body, {"x": x, "c": np.array(True)}, np.concatenate([-x, abs(x), x]), tol=0)


@halves
@pytest.mark.parametrize(("alpha", "size"), [(1e5, 1 / 64), (1e-8, 1024), (1.0004, 1.0003)])
def test_an_attribute_is_not_rounded(half, alpha, size):
    x, c = np.full((1, 1), size, half), np.full(1, -alpha * size * size, half)
    want = f32(alpha) * (f32(x) * f32(x)) + f32(c)
    body = f"g = Gemm<alpha={alpha}>(x, x, c)  y = Mul(g, big)"
    big = np.array(1024, half)
    check(body, {"x": x, "c": c}, (want * 1024).astype(half), {"big": big}, tol=1e-3)


@pytest.mark.parametrize(
    "observer",
    [
        "o = Identity(t)",
        "o = IsInf(t)",
        "o = Cast<to=1>(t)",
        "o = Greater(t, limit)",
        "o = Equal(t, limit)",
        "o = ArgMax(t)",
        "u = Concat<axis=0>(t, x)  o = IsInf(u)",
    ],
)
def test_an_observed_value_is_rounded_for_all_its_readers(observer):
    x, limit = np.float16([256, 300, 45.28, 2]), np.float16(2050)
    with np.errstate(over="ignore"):
        want = {"y": np.sqrt(x * x)}
        body = f"t = Mul(x, x)  {observer}  y = Sqrt(t)"
        (want["o"],) = reference_answer(build(body, {"x": x}, "o", {"limit": limit}), {"x": x})
    check(body, {"x": x}, want, {"limit": limit}, tol=0)


def test_a_cast_within_a_composite_observes_nothing():
    x = np.float16([[300, -300]])
    body = "a = Abs(x)  t = Mul(a, x)  y = LayerNormalization(t, one)"
    check(body, {"x": x}, np.float16([[1, -1]]), {"one": np.ones(2, np.float16)}, tol=0)
