"""Chains and epilogues give what their operators give one by one."""

import numpy as np
import pytest
from support import assert_same, build, check, f32, load, rand, steps

import ortpy
from ortpy._kernels.tensor.chain import INPUT_LIMIT, OPERATOR_LIMIT

UNARY = ["Relu", "Neg", "Tanh", "Sigmoid", "HardSwish", "Swish", "LeakyRelu", "Abs", "Gelu"]
BINARY = ["Add", "Add", "Mul", "Mul", "Sub", "Max", "Min", "PRelu"]


def random_chain(rng, names, length):
    """Text that computes `y` from the named values, the first of which it reads."""
    names, lines = list(names), []
    previous = names[0]
    for index in range(length):
        result = "y" if index == length - 1 else f"t{index}"
        a, b = rng.permutation([previous, rng.choice(names)])
        c, d = rng.choice(names, 2)
        kind = rng.random()
        if kind < 0.3:
            lines.append(f"{result} = {rng.choice(UNARY)}({previous})")
        elif kind < 0.88:
            lines.append(f"{result} = {rng.choice(BINARY)}({a}, {b})")
        else:
            lines.append(f"m{index} = Less({c}, {d})  {result} = Where(m{index}, {a}, {b})")
        names.append(previous := result)
    return "\n".join(lines)


def assert_fusion_changes_nothing(body, feeds, consts, dynamic):
    model = build(body, feeds, consts=consts, opset=24, dynamic=dynamic)
    fused = load(model, threads=3)
    (want,) = load(model, threads=1, optimise=False).run(None, feeds)
    assert_same(fused.run(None, feeds)[0], want, 1e-4)


@pytest.mark.parametrize("seed", range(60))
def test_random_chains(seed):
    rng = np.random.default_rng(seed)
    n, h, c = rng.choice([1, 3]), rng.choice([1, 7, 150]), rng.choice([1, 8, 24, 100, 700])
    shapes = [(n, h, c), (n, h, c), (c,), (n, 1, c), (h, 1), ()]
    feeds = {f"x{i}": rand(*shape, seed=i) for i, shape in enumerate(shapes)}
    consts = {"k": f32(0.3), "deep": f32([[[[-0.7]]]]), "w": rand(c, seed=9)}
    body = random_chain(rng, [*feeds, *consts], rng.integers(2, 30))
    assert_fusion_changes_nothing(body, feeds, consts, dynamic=seed % 2)


@pytest.mark.parametrize("producer", ["MatMul(x, w)", "LayerNormalization(full, column)"])
@pytest.mark.parametrize("seed", range(50))
def test_random_epilogues(seed, producer):
    rng = np.random.default_rng(seed)
    rows, width = rng.choice([1, 5, 70]), rng.choice([1, 8, 24, 100, 1100])
    shapes = {"full": (2, rows, width), "column": (width,), "row": (2, rows, 1), "one": (1,)}
    if seed % 5 == 0:
        shapes["unfit"] = (3, 1, rows, 1)
    feeds = {name: rand(*shape, seed=1) for name, shape in shapes.items()}
    names = ["p", "dead", "k", *feeds]
    dead = "Softmax(other)" if seed % 4 < 2 else "Add(other, full)"
    start = "s = Add(q, dead)  p = Relu(s)" if seed % 3 == 0 else "p = Identity(q)"
    body = f"other = MatMul(x, v)  dead = {dead}  q = {producer}  {start}\n"
    body += random_chain(rng, names, rng.integers(1, 6))
    consts = {"w": rand(9, width) / 3, "v": rand(9, width, seed=1) / 3, "k": f32(0.3)}
    assert_fusion_changes_nothing(body, {"x": rand(2, rows, 9), **feeds}, consts, seed % 2)


def test_a_subgraph_with_reused_values_and_masks_is_one_step():
    body = """
        t = Mul(x, w)  u = Tanh(t)  big = Greater(t, u)  both = And(big, mask)
        v = Where(both, t, u)  counted = Cast<to=1>(both)  y = Add(v, counted)
    """
    feeds = {"x": rand(50, 24), "mask": rand(50, 1) > 0}
    assert steps(check(body, feeds, consts={"w": rand(24)})) == ["ortpy.Chain"]


def test_a_chain_may_end_in_a_comparison():
    session = check("t = Abs(x)  y = Less(t, k)", {"x": rand(3000)}, consts={"k": f32(1)})
    assert steps(session) == ["ortpy.Chain"]


def test_a_value_that_is_read_elsewhere_ends_a_chain():
    body = "s = Neg(x)  t = Exp(s)  u = Add(t, x)  y = Relu(u)"
    assert steps(check(body, {"x": rand(70)}, outputs=("t", "y"))) == ["ortpy.Chain"] * 2


def test_a_small_operand_is_computed_once():
    body = "gate = Sigmoid(s)  t = Mul(x, gate)  y = Add(t, x)"
    assert steps(check(body, {"x": rand(9, 8), "s": rand(8)})) == ["Sigmoid", "ortpy.Chain"]


def test_chains_are_cut_at_their_limits():
    count = 2 * max(INPUT_LIMIT, OPERATOR_LIMIT)
    feeds = {f"x{i}": rand(5, seed=i) for i in range(count)}
    assert 1 < len(steps(check(f"y = Sum({', '.join(feeds)})", feeds))) < count // 4


def test_a_sum_of_two_products_joins_the_later_one():
    body = "a = MatMul(x, v)  b = MatMul(x, w)  t = Add(b, a)  y = Relu(t)"
    session = check(body, {"x": rand(7, 5)}, consts={"v": rand(5, 9), "w": rand(5, 9, seed=1)})
    first, second = session._program.labels
    assert first.op == second.op
    assert [origin.op for origin in second.origins] == ["MatMul", "Add", "Relu"]


def test_each_product_in_a_sum_takes_its_own_terms():
    body = """
        a = MatMul(x, v)  s = Add(a, x)  b = MatMul(z, v)  t = Add(b, z)  u = Add(s, t)
        c = MatMul(r, v)  w = Tanh(c)  y = Mul(u, w)
    """
    feeds = {name: rand(7, 5, seed=seed) for seed, name in enumerate("xzr")}
    labels = check(body, feeds, consts={"v": rand(5, 5)})._program.labels
    taken = [[origin.op for origin in label.origins[1:]] for label in labels]
    assert taken == [["Add"], ["Add", "Add"], ["Tanh", "Mul"]]


def test_a_residual_that_is_still_needed_is_not_overwritten():
    body = "r = Softmax(x)  p = MatMul(x, w)  t = Add(p, r)  y = Mul(t, r)"
    check(body, {"x": rand(40, 32)}, consts={"w": rand(32, 32)})


def test_an_epilogue_operand_of_the_wrong_shape_is_an_error():
    feeds = {"x": rand(4, 5), "r": rand(3, 6)}
    model = build("p = MatMul(x, w)  y = Add(p, r)", feeds, consts={"w": rand(5, 6)}, dynamic=True)
    with pytest.raises(ortpy.errors.InvalidArgument, match=r"\[4, 6\] and \[3, 6\]"):
        load(model).run(None, feeds)
