import ml_dtypes
import numpy as np
import pytest
from support import build, check, f32, load, rand, reference_answer
from support.quantised import BYTE_TYPES, attributes, quantise, quantised

from ortpy import errors
from ortpy.compiler.ops.quantised.gguf import FORMATS


def random_factors(rng, shape):
    """Attributes, and the shape of the scales for them."""
    axis, kind = int(rng.integers(-len(shape), len(shape))), rng.integers(3)
    if kind < 2:
        return attributes({"axis": axis}), (shape[axis],)[:kind]
    block, blocked = int(rng.choice([2, 5, 32])), list(shape)
    blocked[axis] = -(-shape[axis] // block)
    return attributes({"axis": axis, "block_size": block}), blocked


def check_conversions(seed, make_quantised):
    rng = np.random.default_rng(seed)
    shape = rng.choice([2, 3, 17, 70], rng.integers(2, 4)).tolist()
    settings, factor_shape = random_factors(rng, shape)
    consts = {
        "s": f32(rng.uniform(0.005, 0.05, factor_shape)),
        "z": make_quantised(rng, factor_shape),
    }
    for op, x in (("Quantize", rand(*shape)), ("Dequantize", make_quantised(rng, shape))):
        check(f"y = {op}Linear {settings} (x, s, z)", {"x": x}, reference_answer, consts, 25, 1e-7)


@pytest.mark.parametrize("seed", range(20))
def test_native_conversions(seed):
    check_conversions(seed, lambda rng, shape: quantised(rng, BYTE_TYPES[seed % 2], *shape))


@pytest.mark.parametrize("dtype", [np.int16, np.uint16, ml_dtypes.int4, ml_dtypes.uint2])
@pytest.mark.parametrize("seed", range(3))
def test_other_widths(seed, dtype):
    check_conversions(seed, lambda rng, shape: np.asarray(rng.integers(0, 4, shape)).astype(dtype))


@pytest.mark.parametrize("dtype", [np.int8, np.int16, np.uint16])
@pytest.mark.parametrize(
    ("shape", "factors", "settings"),
    [
        ((2, 3000), (), ""),
        ((2, 3000), (3000,), ""),
        ((2000, 3), (3,), ""),
        ((2000, 3), (2000,), "<axis=0>"),
        ((300, 8, 2), (8,), ""),
        ((50, 64), (50, 4), "<block_size=16>"),
        ((50, 8, 3), (50, 2, 3), "<block_size=4>"),
    ],
)
def test_whole_range_in_long_and_short_runs(shape, factors, settings, dtype):
    rng, limits = np.random.default_rng(0), np.iinfo(dtype)
    zeros, q = (
        np.asarray(rng.integers(limits.min, limits.max, s), dtype) for s in (factors, shape)
    )
    consts = {"s": f32(rng.uniform(0.5, 2, factors) / limits.max), "z": zeros}
    check(f"y = QuantizeLinear {settings} (x, s, z)", {"x": rand(*shape)}, reference_answer, consts)
    check(
        f"y = DequantizeLinear {settings} (x, s, z)", {"x": q}, reference_answer, consts, tol=1e-7
    )


@pytest.mark.parametrize("scale", [0.1, 0.0371, 3, 1e-39])
@pytest.mark.parametrize("zero", [np.uint8(101), np.int8(-3)])
def test_native_rounding_is_that_of_division(scale, zero):
    ties = f32((np.arange(-300, 300) + 0.5) * scale)
    x = np.concatenate([ties, np.nextafter(ties, 1e9), np.nextafter(ties, -1e9)])
    x = np.append(x, f32([np.inf, -np.inf, 3e38, -3e38, 1e10]))
    with np.errstate(over="ignore"):
        want = quantise(x, f32(scale), zero)
    check("y = QuantizeLinear(x, s, z)", {"x": x}, want, {"s": f32(scale), "z": zero})


@pytest.mark.parametrize("shape", [(), (1,), (67,), (300, 700)])
@pytest.mark.parametrize("shift", [-9, 0, 9])
def test_native_dynamic_quantisation(shape, shift):
    body, x = "y, s, z = DynamicQuantizeLinear(x)", f32(rand(*shape) + shift)
    check(body, {"x": x}, outputs=("y", "s", "z"), tol=1e-7)


def test_empty_tensors():
    x = np.zeros((0, 3), np.float32)
    body = "q, s, z = DynamicQuantizeLinear(x)  y = DequantizeLinear(q, s, z)"
    check(body, {"x": x}, x)
    check("y = QuantizeLinear(x, s)", {"x": x}, x.astype(np.uint8), {"s": f32([1, 2, 3])})


@pytest.mark.parametrize("dtype", [np.uint8, np.int16])
@pytest.mark.parametrize(
    ("settings", "scales", "zeros"),
    [("", 4, 4), ("", 3, 2), ("<axis = 2>", 3, 3), ("<block_size = 2>", (2, 1), (2, 1))],
)
def test_factors_that_do_not_fit(settings, scales, zeros, dtype):
    feeds = {"x": rand(2, 3), "s": np.ones(scales, np.float32), "z": np.zeros(zeros, dtype)}
    session = load(build(f"y = QuantizeLinear {settings} (x, s, z)", feeds))
    with pytest.raises(errors.InvalidArgument, match=r"shape|axis"):
        session.run(None, feeds)


@pytest.mark.parametrize("name", FORMATS)
def test_gguf_formats(name):
    values, size, _ = FORMATS[name]
    x = np.random.default_rng(size).integers(0, 256, 12 * size, np.uint8)
    body = f'y = DequantizePacked <format = "{name}", shape = [4, {3 * values}]> (x)'
    with np.errstate(all="ignore"):
        check(body, {"x": x}, reference_answer, opset=29, tol=0)


def test_gguf_format_with_a_codebook_is_refused():
    body = 'y = DequantizePacked <format = "gguf:iq2_xs", shape = [256]> (x)'
    with pytest.raises(errors.NotImplemented, match="iq2_xs"):
        load(build(body, {"x": np.zeros(74, np.uint8)}, opset=29))
