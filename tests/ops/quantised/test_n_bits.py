import ml_dtypes
import numpy as np
import pytest
from support import assert_same, build, check, f32, i64, load, onnxruntime_answer, rand, steps
from support.quantised import attributes

from ortpy import errors


def pack(fields, bits):
    stream = np.unpackbits(fields.astype(np.uint8)[..., None], -1, bits, "little")
    return np.packbits(stream.reshape(*fields.shape[:-1], -1), -1, "little")


def random_layer(rng, depth, columns, bits, block, zeros="", scale_type=np.float32, quant=0):
    """A MatMulNBits node with a bias, its constants, and the matrix that they stand for."""
    blocks = -(-depth // block)
    quantised = rng.integers(0, 1 << bits, (columns, blocks, block))
    scales = f32((rng.uniform(-1, 1, (columns, blocks)) / 2**bits).astype(scale_type))
    zero = (
        rng.integers(0, 1 << bits, scales.shape) if zeros else np.full(scales.shape, 2**bits // 2)
    )
    consts = {"b": pack(quantised, bits), "s": scales, "c": rand(columns)}
    if zeros == "float":
        consts["z"] = zero = f32(zero + rng.uniform(0, 1, zero.shape))
    elif zeros:
        consts["z"] = pack(zero, bits)
    matrix = ((quantised - zero[..., None]) * scales[..., None]).reshape(columns, -1)[:, :depth].T
    settings = {
        "K": depth,
        "N": columns,
        "bits": bits,
        "block_size": block,
        "accuracy_level": quant,
    }
    inputs = 'x, b, s, z, "", c' if zeros else 'x, b, s, "", "", c'
    node = f"com.microsoft.MatMulNBits {attributes(settings)} ({inputs})"
    return node, consts, matrix


@pytest.mark.parametrize("quant", [0, 4])
@pytest.mark.parametrize("seed", range(30))
def test_native_products(seed, quant):
    rng = np.random.default_rng(seed)
    depth, columns = int(rng.choice([16, 40, 77, 256, 576])), int(rng.choice([1, 9, 32, 65, 200]))
    bits, block = int(rng.choice([2, 3, 4, 4, 4, 8, 8])), int(rng.choice([16, 32, 32, 128, 256]))
    scale_type = [np.float32, np.float16, ml_dtypes.bfloat16][rng.integers(3)]
    zeros = rng.choice(["", "packed", "float"])
    node, consts, matrix = random_layer(rng, depth, columns, bits, block, zeros, scale_type, quant)
    rows = [(), (0,), (1, 2), (3,), (4,), (5,), (6,), (11,), (2, 20), (130,)][seed % 10]
    # Whole numbers with 127 in every block of 16 lose nothing by being quantised.
    x = f32(rng.integers(-127, 128, (*rows, depth)))
    x[..., ::16] = 127
    x /= 64
    residual = rand(*rows, columns)
    want = f32(np.maximum(x @ matrix + consts["c"] + residual, 0))
    body = f"p = {node}  t = Add(p, r)  y = Relu(t)"
    assert "ortpy.NBitsProduct" in steps(check(body, {"x": x, "r": residual}, want, consts))


def test_native_products_keep_nan_and_zero():
    node, consts, _ = random_layer(np.random.default_rng(0), 64, 8, 4, 32, quant=4)
    x = np.zeros((3, 64), np.float32)
    x[1, 40], x[2] = np.nan, 1e-42
    check(f"y = {node}", {"x": x}, f32([[0], [np.nan], [0]]) + consts["c"], consts)


@pytest.mark.parametrize("zeros", ["", "packed"])
def test_products_agree_with_onnxruntime(zeros):
    node, consts, _ = random_layer(np.random.default_rng(1), 96, 24, 4, 32, zeros)
    check(f"y = {node}", {"x": rand(5, 96)}, consts=consts)
    check(f"y = {node}", {"x": rand(5, 96), **consts})


def test_group_indices():
    node, consts, _ = random_layer(np.random.default_rng(1), 96, 24, 4, 32)
    groups = np.random.default_rng(2).permutation(96).astype(np.int32) // 32
    body = "y = " + node.replace('"", c)', "g, c)")
    check(body, {"x": rand(5, 96)}, consts={**consts, "g": groups})


def test_float16_product():
    node, consts, matrix = random_layer(np.random.default_rng(1), 96, 24, 4, 32, "", np.float16)
    consts |= {name: consts[name].astype(np.float16) for name in "sc"}
    x = rand(2, 96).astype(np.float16)
    check(f"y = {node}", {"x": x}, (x @ matrix + consts["c"]).astype(np.float16), consts, tol=2e-3)


def test_products_of_one_input_share_its_quantisation():
    node, consts, matrix = random_layer(np.random.default_rng(0), 64, 8, 4, 32, quant=4)
    body, x = f"y = {node}  w = {node.replace('c)', 'd)')}", rand(2, 64)
    session = load(build(body, {"x": x}, "yw", {**consts, "d": rand(8, seed=1)}))
    assert steps(session).count("ortpy.QuantiseForNBits") <= 1
    assert_same(session.run(None, {"x": x})[0], f32(x @ matrix + consts["c"]), 0.03)


@pytest.mark.parametrize("name", "bsz")
def test_constants_of_the_wrong_size_are_refused(name):
    node, consts, _ = random_layer(np.random.default_rng(0), 64, 8, 4, 32, "packed")
    with pytest.raises(errors.Fail, match="must have"):
        load(build(f"y = {node}", {"x": rand(2, 64)}, consts={**consts, name: consts[name][1:]}))


@pytest.mark.parametrize("quant", [0, 4])
def test_input_of_the_wrong_depth(quant):
    node, consts, _ = random_layer(np.random.default_rng(0), 64, 8, 4, 32, quant=quant)
    session = load(build(f"y = {node}", {"x": rand(2, 64)}, consts=consts, dynamic=True))
    with pytest.raises(errors.InvalidArgument, match="K is 64"):
        session.run(None, {"x": rand(2, 60)})


@pytest.mark.parametrize("has_zeros", [False, True])
@pytest.mark.parametrize(
    ("bits", "axes"), [(2, (0, 1)), (4, (0, 1)), (8, (0, 1)), (0, (0, 1)), (0, (1, 1)), (0, (1, 0))]
)
def test_gather(bits, axes, has_zeros):
    rng = np.random.default_rng(bits)

    def stored(*shape):
        if bits:
            return pack(rng.integers(0, 1 << bits, shape), bits)
        return rng.integers(-8, 8, shape).astype(ml_dtypes.int4)

    factor_shape = (48, 3) if axes[1] else (3, 48)
    consts = {"d": stored(48, 48), "s": rand(*factor_shape), "z": stored(*factor_shape)}
    settings = {
        "bits": bits or 4,
        "block_size": 16,
        "gather_axis": axes[0],
        "quantize_axis": axes[1],
    }
    inputs = "d, i, s, z" if has_zeros else "d, i, s"
    body = f"y = com.microsoft.GatherBlockQuantized {attributes(settings)} ({inputs})"
    check(body, {"i": i64([[0, 47, -2], [17, 99, 17]])}, consts=consts)


@pytest.mark.parametrize("scale_type", [np.float32, np.float16])
@pytest.mark.parametrize("stored", [np.uint8, ml_dtypes.uint4])
def test_rows_of_a_table_are_gathered_natively(stored, scale_type):
    table = np.random.default_rng(0).integers(0, 16, (9, 40 if stored != np.uint8 else 20))
    consts = {"d": table.astype(stored), "s": rand(9, 3).astype(scale_type)}
    body = "y = com.microsoft.GatherBlockQuantized<block_size = 16>(d, i, s)"
    feeds = {"i": np.int32([8, -9, 3])}
    session = check(body, feeds, consts=consts, tol=1e-3)
    assert type(session._program.kernels[0]).__name__ == "GatherQuantisedRows"
    with pytest.raises(errors.InvalidArgument, match="do not fit"):
        load(build(body, feeds, consts=consts | {"s": consts["s"][:, :2]})).run(None, feeds)


@pytest.mark.parametrize("kind", [0, 1])
@pytest.mark.parametrize(
    ("rows", "depth", "block", "transposes"),
    [(1, 128, 64, 1), (40, 48, 32, 1), (3, 21, 16, 1), (2, 32, 16, 0)],
)
def test_bitsandbytes_weights(kind, rows, depth, block, transposes):
    codes = np.random.default_rng(0).integers(0, 256, -(-37 * depth // 2), np.uint8)
    consts = {"b": codes, "s": rand(-(-37 * depth // block))}
    settings = {"K": depth, "N": 37, "block_size": block, "quant_type": kind, "transB": transposes}
    body = f"y = com.microsoft.MatMulBnb4 {attributes(settings)} (x, b, s)"
    feeds = {"x": rand(rows, depth if transposes else 37)}
    # onnxruntime's own product is right only with transB, so it is asked for the matrix.
    identity = {"x": f32(np.eye(depth))}
    reading = build(
        body.replace("transB = 0", "transB = 1"),
        identity,
        consts=consts,
    )
    (matrix,) = onnxruntime_answer(reading, identity)
    want = feeds["x"] @ (matrix if transposes else matrix.T)
    session = check(body, feeds, want, consts)
    assert ("ortpy.LevelsProduct" in steps(session)) == (depth in (128, 48))
    check(body, feeds | consts, want)
