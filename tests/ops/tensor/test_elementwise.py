"""Each elementwise operator against numpy, over types, broadcasts and special values."""

import math

import ml_dtypes
import numpy as np
import pytest
from onnx import helper
from support import assert_same, build, check, f32, i64, load, rand, reference_answer

import ortpy

INTEGERS = ["int8", "int16", "int32", "int64", "uint8", "uint16", "uint32", "uint64"]
SPECIAL = [0.0, -0.0, 1.0, -1.0, 0.5, 2.5, math.inf, -math.inf, math.nan, 1e-40, 3e38, -3e38]

erf, erfc = np.vectorize(math.erf), np.vectorize(math.erfc)


@pytest.fixture(autouse=True)
def quiet_numpy():
    with np.errstate(all="ignore"):
        yield


def sigmoid(x):
    return 1 / (1 + np.exp(-x))


def run(body, opset=29, **feeds):
    return load(build(body, feeds, opset=opset)).run(None, feeds)[0]


FUNCTIONS = {
    "Abs": np.abs,
    "Neg": np.negative,
    "Sign": np.sign,
    "Floor": np.floor,
    "Ceil": np.ceil,
    "Round": np.rint,
    "Reciprocal": np.reciprocal,
    "Sqrt": np.sqrt,
    "Exp": np.exp,
    "Expm1": np.expm1,
    "Log": np.log,
    "Log1p": np.log1p,
    "Erf": erf,
    **{name: getattr(np, name.lower()) for name in ("Sin", "Cos", "Tan", "Sinh", "Cosh", "Tanh")},
    **{f"A{f}": getattr(np, f"arc{f}") for f in ("sin", "cos", "tan", "sinh", "cosh", "tanh")},
    "Relu": lambda x: np.maximum(x, 0),
    "LeakyRelu<alpha=1.5>": lambda x: np.where(x < 0, 1.5 * x, x),
    "ThresholdedRelu<alpha=0.5>": lambda x: np.where(x > 0.5, x, 0),
    "Elu<alpha=2.0>": lambda x: np.where(x < 0, 2 * np.expm1(x), x),
    "Celu<alpha=2.0>": lambda x: np.where(x < 0, 2 * np.expm1(x / 2), x),
    "Selu<alpha=2.0, gamma=0.5>": lambda x: np.where(x < 0, np.expm1(x), x / 2),
    "Softplus": lambda x: np.logaddexp(x, 0),
    "Softsign": lambda x: x / (1 + np.abs(x)),
    "Mish": lambda x: x * np.tanh(np.logaddexp(x, 0)),
}
# Accurate beside 1, not beside their own tails.
GATES = {
    "Sigmoid": sigmoid,
    "Swish": lambda x: x * sigmoid(x),
    "Swish<alpha=1.5>": lambda x: x * sigmoid(1.5 * x),
    "HardSigmoid<alpha=0.25>": lambda x: np.clip(x / 4 + 0.5, 0, 1),
    "HardSwish": lambda x: x * np.clip(x / 6 + 0.5, 0, 1),
    "Gelu": lambda x: x * (erfc(-x / math.sqrt(2)) / 2),
    'Gelu<approximate="tanh">': lambda x: x * sigmoid((8 / math.pi) ** 0.5 * (x + 0.044715 * x**3)),
}


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("name", [*FUNCTIONS, *GATES])
def test_functions_are_accurate_over_their_whole_range(name, dtype):
    sizes = np.geomspace(1e-30, 1e30, 3001)
    x = np.concatenate([np.linspace(-110, 110, 20001), rand(5000), sizes, -sizes, SPECIAL])
    x = f32(x[x != -math.inf] if name == "Gelu" else x).astype(dtype)
    want = (FUNCTIONS | GATES)[name](x.astype(np.float64)).astype(dtype)
    rtol, atol = (6e-7, 2e-7 if name in GATES else 1e-37) if dtype == "float32" else (1e-12, 1e-14)
    np.testing.assert_allclose(run(f"y = {name}(x)", x=x), want, rtol, atol)


@pytest.mark.parametrize("name", [*FUNCTIONS, *GATES])
def test_a_value_gives_the_same_result_wherever_it_stands(name):
    x = np.full(37, 0.7321, np.float32)
    assert len({item.tobytes() for item in run(f"y = {name}(x)", x=x)}) == 1


def random_shapes(rng, count):
    full = rng.choice([1, 2, 3, 8, 24, 100, 600, 1500], rng.integers(0, 6))
    while full.prod() > 300_000:
        full[full.argmax()] = 2
    if rng.random() < 0.05:
        full[:1] = 0
    return [
        np.where(rng.random(len(full)) < 0.6, full, 1)[rng.integers(0, len(full) // 2 + 1) :]
        for _ in range(count)
    ]


@pytest.mark.parametrize("dtype", ["float32", "float16", "uint8", "int16", "int64", "complex128"])
def test_every_kind_of_broadcast(dtype):
    rng = np.random.default_rng(0)
    for _ in range(150):
        c, a, b = (rng.integers(0, 100, shape) for shape in random_shapes(rng, 3))
        c, a, b = np.asarray(c < 50), np.asarray(a, dtype), np.asarray(b, dtype)
        assert_same(run("y = Where(c, a, b)", c=c, a=a, b=b), np.where(c, a, b), 0)
        if dtype != "complex128":
            assert_same(run("y = Sub(a, b)", a=a, b=b), np.asarray(a - b), 0)
            assert_same(run("y = Less(a, b)", a=a, b=b), np.asarray(a < b), 0)


BINARY = {
    "Add": np.add,
    "Sub": np.subtract,
    "Mul": np.multiply,
    "Max": np.maximum,
    "Min": np.minimum,
    "Mod": np.mod,
    "Mod<fmod=1>": np.fmod,
    "Equal": np.equal,
    "Less": np.less,
    "LessOrEqual": np.less_equal,
    "Greater": np.greater,
    "GreaterOrEqual": np.greater_equal,
}


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_binary_operators_on_special_floats(dtype):
    a = np.array(SPECIAL, dtype)
    for name, function in (BINARY | {"Div": np.divide, "Pow": np.power}).items():
        assert_same(run(f"y = {name}(a, b)", a=a[:, None], b=a), function(a[:, None], a), 1e-6)


@pytest.mark.parametrize("dtype", INTEGERS)
def test_integers_are_exact_at_their_limits(dtype):
    limits = np.iinfo(dtype)
    values = [limits.min, limits.min + 1, limits.max - 1, limits.max, -7, -1, 0, 1, 3, 7, 64]
    a = np.array([value for value in values if value >= limits.min], dtype)
    a, b = a[:, None], a[a != 0]
    bitwise = {f"Bitwise{x}": getattr(np, f"bitwise_{x.lower()}") for x in ("And", "Or", "Xor")}
    others = {
        "Div": lambda a, b: (a - np.fmod(a, b)) // b,
        'BitShift<direction="LEFT">': np.left_shift,
        'BitShift<direction="RIGHT">': np.right_shift,
    }
    for name, function in (BINARY | bitwise | others).items():
        assert_same(run(f"y = {name}(a, b)", a=a, b=b), function(a, b))


@pytest.mark.parametrize("op", ["Div", "Mod", "Mod<fmod=1>"])
def test_integer_division_by_zero_raises(op):
    b = np.ones(100_000, np.int32)
    b[-1] = 0
    with pytest.raises(ortpy.errors.InvalidArgument, match="division by zero"):
        run(f"y = {op}(a, b)", a=b + 1, b=b)


def test_operands_that_do_not_fit_are_named():
    with pytest.raises(ortpy.errors.InvalidArgument, match=r"\[2, 3\] and \[4\]"):
        run("y = Add(a, b)", a=rand(2, 3), b=rand(4))
    with pytest.raises(ortpy.errors.InvalidArgument, match="float32 and int64"):
        run("y = Add(a, b)", a=rand(2), b=i64([1, 2]))
    with pytest.raises(ortpy.errors.InvalidArgument, match="not defined for int64"):
        run("y = LeakyRelu(a)", a=i64([1, 2]))
    with pytest.raises(ortpy.errors.InvalidArgument, match="same shape"):
        run("y = SwiGLU(a, b)", a=rand(2, 3), b=rand(3))


@pytest.mark.parametrize("exponent", [f32(x) for x in (2, 3, 0.5, -0.5, -1, 1, 2.5)] + [i64([2])])
def test_constant_exponents(exponent):
    x = np.abs(rand(3, 7))
    check("y = Pow(x, e)", {"x": x}, f32(x**exponent), {"e": exponent}, tol=1e-6)


def test_float_powers_round_as_double_precision_does():
    special = [0, 1e-42, 1e-20, 0.5, 1, 1.0000001, 2, 3, 7, 10, 127, 1e9, 3e38, np.inf, np.nan]
    values = f32([*special, *-f32(special), *rand(150) * 8])
    x, e = values[:, None], values
    with np.errstate(all="ignore"):
        want = f32(x.astype("f8") ** e)
    got = run("y = Pow(x, e)", x=x, e=e)
    np.testing.assert_allclose(got, want, rtol=1.2e-7, atol=1e-37)
    assert (np.signbit(got) == np.signbit(want))[want == want].all()
    x, e = f32(range(-15, 16))[:, None], f32(range(7))
    np.testing.assert_array_equal(run("y = Pow(x, e)", x=x, e=e), x.astype("f8") ** e)


def test_arctangent_is_accurate_at_every_scale():
    x = f32([*rand(2000) * np.logspace(-8, 8, 2000), *rand(2000), 0, np.inf, -np.inf, np.nan])
    np.testing.assert_allclose(run("y = Atan(x)", x=x), np.arctan(x.astype("f8")), rtol=3e-7)


def test_integer_powers_are_exact():
    x, e = i64([3, -3, 2, 1, -1, 0]), np.array([39, 39, -1, -5, -5, 0], np.int32)
    assert_same(run("y = Pow(x, e)", x=x, e=e), i64([3**39, -(3**39), 0, 1, -1, 1]))


@pytest.mark.parametrize(
    ("body", "opset"),
    [
        ("y = Sum(a, b, c)", 13),
        ("y = Mean(a, b, c)", 13),
        ("y = Max(a, b, c)", 13),
        ("y = Min(a)", 13),
        ("y = Clip(a)", 13),
        ('y = Clip(a, "", c)', 13),
        ("y = Clip(a, c)", 13),
        ("y = Clip<min=-0.5>(a)", 10),
        ("y = PRelu(a, b)", 16),
        ("y = Shrink<bias=0.25>(a)", 13),
        ("y = com.microsoft.Gelu(a)", 13),
        ("y = com.microsoft.BiasGelu(a, b)", 13),
        ("y = com.microsoft.FastGelu(a, b)", 13),
        ("y = com.microsoft.QuickGelu(a)", 13),
    ],
)
def test_forms_agree_with_onnxruntime(body, opset):
    check(body, {"a": rand(3, 5), "b": rand(5), "c": f32(0.3)}, opset=opset, tol=1e-5)


def test_broadcasting_along_an_axis_before_opset_7():
    a, b = rand(2, 3, 4), rand(3)
    check("y = Mul<broadcast=1, axis=1>(a, b)", {"a": a, "b": b}, a * b[:, None], opset=6)


def test_strings_can_be_compared_and_chosen():
    a, b = np.array(["a", "é", ""], object), np.array([["é"], [""]], object)
    check("y = Equal(a, b)", {"a": a, "b": b}, a == b)
    check("c = Equal(a, b)  y = Where(c, a, b)", {"a": a, "b": b}, np.where(a == b, a, b))


NATIVE_TYPES = [*INTEGERS, "bool", "float16", "float32", "float64", ml_dtypes.bfloat16]


def cast(x, dtype):
    return run(f"y = Cast<to={helper.np_dtype_to_tensor_dtype(np.dtype(dtype))}>(x)", x=x)


@pytest.mark.parametrize("source", NATIVE_TYPES)
def test_casts_between_all_native_types(source):
    x = np.linspace(0, 120, 2500).astype(source)
    for target in NATIVE_TYPES:
        assert_same(cast(x, target), x.astype(np.float64).astype(target), 0)


@pytest.mark.parametrize("source", INTEGERS)
def test_casts_between_integers_wrap(source):
    x = np.array([np.iinfo(source).min, np.iinfo(source).max, 100], source)
    for target in [*INTEGERS, "bool", "float32", "float64"]:
        assert_same(cast(x, target), x.astype(target), 0)


@pytest.mark.parametrize("half", [np.float16, ml_dtypes.bfloat16])
def test_halves_convert_exactly_and_round_to_even(half):
    every = np.arange(1 << 16, dtype=np.uint16).view(half)
    assert_same(cast(every, np.float32), f32(every), 0)
    ties = f32(every[:-1]) / 2 + f32(every[1:]) / 2
    assert_same(cast(ties, half), ties.astype(half), 0)


def test_numbers_to_and_from_strings():
    text = np.array(["0.1", "-INF", "NaN", "3"], object)
    assert_same(cast(text, np.float32), f32([0.1, -math.inf, math.nan, 3]), 0)
    assert_same(cast(f32([0.1, -math.inf, math.nan, 3]), object), text)
    assert_same(cast(np.array([str(-(2**62) - 1)], object), np.int64), i64([-(2**62) - 1]))
    with pytest.raises(ortpy.errors.InvalidArgument, match="'ten'"):
        cast(np.array(["ten"], object), np.float32)


@pytest.mark.parametrize("saturate", [0, 1])
@pytest.mark.parametrize("to", [17, 18, 19, 20])
def test_float8_saturates_on_request(to, saturate):
    body = f"t = Cast<to={to}, saturate={saturate}>(x)  y = Cast<to=1>(t)"
    check(body, {"x": f32([*SPECIAL, 300, 1e5])}, reference_answer, tol=0)


def test_bit_cast_needs_equal_widths():
    x = rand(5)
    assert_same(run("y = BitCast<to=6>(x)", x=x), x.view(np.int32))
    with pytest.raises(ortpy.errors.InvalidGraph, match="bits of float32"):
        run("y = BitCast<to=7>(x)", x=x)


def with_nans(length=67):
    x = rand(length)
    x[[0, 17, length - 1]] = np.nan
    return x


@pytest.mark.parametrize("operands", ["x, bound", "bound, x"])
def test_max_with_a_one_element_operand_propagates_nan(operands):
    x = with_nans()
    check(f"y = Max({operands})", {"x": x}, np.maximum(x, f32(0.25)), {"bound": f32([0.25])})


def test_relu_propagates_nan():
    x = with_nans()
    check("y = Relu(x)", {"x": x}, np.maximum(x, 0))


def test_clip_propagates_nan():
    x = with_nans()
    check("y = Clip(x, low, high)", {"x": x}, np.clip(x, -1, 1), {"low": f32(-1), "high": f32(1)})


@pytest.mark.parametrize("dtype", [np.int32, np.int64])
def test_integer_div_truncates_toward_zero(dtype):
    a, b = np.array([13, -13, 13, -13, -1], dtype), np.array([4, 4, -4, -4, 2], dtype)
    check("y = Div(a, b)", {"a": a, "b": b}, np.array([3, -3, -3, 3, 0], dtype))


@pytest.mark.parametrize(("fmod", "remainder"), [(0, np.mod), (1, np.fmod)])
def test_mod_takes_the_sign_its_mode_names(fmod, remainder):
    a, b = i64([13, -13, 13, -13, 0]), i64([5, 5, -5, -5, -5])
    check(f"y = Mod<fmod={fmod}>(a, b)", {"a": a, "b": b}, remainder(a, b))


def test_mod_of_64_bit_hashes_is_exact():
    a = i64([2**62 + 12345, 2**53 + 1, -(2**61) - 7])
    check("y = Mod(a, buckets)", {"a": a}, a % 100003, {"buckets": i64(100003)})


def test_int64_clip_compares_all_64_bits():
    x = np.tile(i64([2**31, 2**32 - 1, -(2**31) - 1, 2**32 + 5, 7, 2**53 + 1]), 3)
    consts = {"low": i64(0), "high": i64(2**53 + 1)}
    check("y = Clip(x, low, high)", {"x": x}, np.clip(x, 0, 2**53 + 1), consts)


def test_cast_to_bool_is_true_for_every_nonzero():
    x = i64([256, 2**32, -1, 0])
    check("y = Cast<to=9>(x)", {"x": x}, x != 0)
