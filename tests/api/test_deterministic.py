"""With `use_deterministic_compute`, a sample's answer is the same bits in any batch on any threads.

The sizes are chosen to cross the thresholds at which kernels change how they cut up their work.
"""

import numpy as np
import pytest
from support import build, f32, i64, rand

import ortpy

BATCHES = {1: 1, 2: 3, 7: 2, 20: 1, 70: 4}  # and the threads for each
MAX_ELEMENTS = 1_500_000


def weights(*shape):
    return rand(*shape) / f32(np.sqrt(np.prod(shape[1:] if len(shape) > 2 else shape[:1])))


def halves(*shape):
    return f32(weights(*shape).astype(np.float16))


def four_bits(depth, columns):
    packed = np.random.default_rng(0).integers(0, 256, (columns, depth // 32, 16), np.uint8)
    return {"w": packed, "s": rand(columns * depth // 32)}


def recurrent(gates, hidden):
    return {"w": rand(2, gates * hidden, 40) / 6, "r": rand(2, gates * hidden, hidden) / 12}


def n_bits(level):
    settings = f"K=512, N=96, bits=4, block_size=32, accuracy_level={level}"
    return f"y = com.microsoft.MatMulNBits<{settings}>(x, w, s)"


def layer(op, hidden):
    return f"""t = Transpose<perm=[1,0,2]>(x)  o = {op}<hidden_size={hidden},
        direction="bidirectional">(t, w, r)  y = Transpose<perm=[2,0,1,3]>(o)"""


ATTENTION = """kt = Transpose<perm=[0,1,3,2]>(x)  q = Slice(x, zero, count, two)  s = MatMul(q, kt)
    m = Mul(s, small)  p = Softmax(m)  y = MatMul(p, x)"""
ATTENDING = {"zero": i64([0]), "two": i64([2]), "small": f32(0.1)}
PRODUCT = "y = MatMul(x, w)"
SAME = "y = Conv<pads=[1,1,1,1]>(x, w)"

# The body, the shape of a sample, and the constants.
CASES = {
    "product": (PRODUCT, (384,), lambda: {"w": weights(384, 200)}),
    "deep product": (PRODUCT, (5000,), lambda: {"w": weights(5000, 130)}),
    "product of many rows": (PRODUCT, (5, 1100), lambda: {"w": weights(1100, 300)}),
    "product of few columns": (PRODUCT, (300,), lambda: {"w": weights(300, 7)}),
    "product of one column": (PRODUCT, (900,), lambda: {"w": weights(900, 1)}),
    "tiny product": (PRODUCT, (5,), lambda: {"w": weights(5, 3)}),
    "16-bit weights": (PRODUCT, (1000,), lambda: {"w": halves(1000, 300)}),
    "row as a residual": (
        "p = MatMul(x, w)  a = Add(p, b)  y = Tanh(a)",
        (5000,),
        lambda: {"w": weights(5000, 64), "b": rand(1, 64) * 2e6},
    ),
    "residual": ("p = MatMul(x, w)  y = Add(p, x)", (900,), lambda: {"w": weights(900, 900)}),
    "products of samples": ("t = Transpose<perm=[0,2,1]>(x)  y = MatMul(x, t)", (9, 700), dict),
    "tiny products of samples": ("y = MatMul(x, x)", (4, 4), dict),
    "dot products of samples": ('y = Einsum<equation="bi,bi->b">(x, x)', (700,), dict),
    "double product": (
        "d = Cast<to=11>(x)  y = MatMul(d, w)",
        (300,),
        lambda: {"w": np.float64(weights(300, 40))},
    ),
    "double product with a transpose": (
        "d = Cast<to=11>(x)  y = Gemm<transB=1>(d, w)",
        (300,),
        lambda: {"w": np.float64(weights(40, 300))},
    ),
    "fed weights": (PRODUCT, (700,), lambda: {"w": weights(700, 90)}),
    "fed weights, transposed": ("y = Gemm<transB=1>(x, w)", (700,), lambda: {"w": rand(90, 700)}),
    "fed filters": (SAME, (60, 5, 5), lambda: {"w": weights(20, 60, 3, 3)}),
    "fed recurrent weights": (layer("LSTM", 64), (1, 40), lambda: recurrent(4, 64)),
    "support vectors": (
        f"""y = ai.onnx.ml.SVMRegressor<kernel_type="RBF", kernel_params=[0.05, 0.0, 3.0],
        n_supports=50, rho=[0.5], coefficients={rand(50).tolist()},
        support_vectors={rand(1000).tolist()}>(x)""",
        (20,),
        dict,
    ),
    "few channels": (SAME, (3, 20, 20), lambda: {"w": weights(3, 3, 3, 3)}),
    "4-bit product": (n_bits(0), (512,), lambda: four_bits(512, 96)),
    "4-bit product in integers": (n_bits(4), (512,), lambda: four_bits(512, 96)),
    "Winograd": (SAME, (32, 14, 14), lambda: {"w": weights(48, 32, 3, 3)}),
    "Winograd for batches": (SAME, (256, 3, 3), lambda: {"w": weights(128, 256, 3, 3)}),
    "Winograd on a line": ("y = Conv(x, w)", (40, 60), lambda: {"w": weights(40, 40, 5)}),
    "strided convolution": (
        "y = Conv<strides=[2,2]>(x, w)",
        (200, 7, 7),
        lambda: {"w": weights(70, 200, 5, 5)},
    ),
    "depthwise": ("y = Conv<group=24>(x, w)", (24, 9, 9), lambda: {"w": weights(24, 1, 3, 3)}),
    "transposed convolution": (
        "y = ConvTranspose<strides=[2]>(x, w)",
        (600, 5),
        lambda: {"w": weights(600, 20, 4)},
    ),
    "attention": (ATTENTION, (2, 70, 32), lambda: {**ATTENDING, "count": i64([37])}),
    "attention of one query": (ATTENTION, (1, 1200, 16), lambda: {**ATTENDING, "count": i64([1])}),
    "attention of few queries": (ATTENTION, (1, 90, 16), lambda: {**ATTENDING, "count": i64([3])}),
    "LSTM": (layer("LSTM", 200), (3, 40), lambda: recurrent(4, 200)),
    "GRU": (layer("GRU", 24), (3, 40), lambda: recurrent(3, 24)),
    "layer norm": ("y = LayerNormalization(x, w)", (3, 1000), lambda: {"w": rand(1000)}),
    "instance norm": (
        "y = InstanceNormalization(x, w, w)",
        (5, 60, 60),
        lambda: {"w": rand(5)},
    ),
    "instance norm after a convolution": (
        "c = Conv(x, w)  y = InstanceNormalization(c, s, s)",
        (5, 60, 60),
        lambda: {"w": weights(20, 5, 1, 1), "s": rand(20)},
    ),
    "short softmax": ("y = Softmax(x)", (10,), dict),
    "long softmax": ("y = LogSoftmax(x)", (20_000,), dict),
    "softmax down columns": ("y = Softmax<axis=1>(x)", (100, 3), dict),
    "short sum": ("y = ReduceSum(x, a)", (7,), lambda: {"a": i64([1])}),
    "long sum": ("y = ReduceSum(x, a)", (70_000,), lambda: {"a": i64([1])}),
    "sum down columns": ("y = ReduceMean(x, a)", (3000, 5), lambda: {"a": i64([1])}),
    "sum over two axes": ("y = ReduceL2(x, a)", (30, 4, 50), lambda: {"a": i64([1, 3])}),
    "cumulative sum": ("y = CumSum(x, a)", (20_000,), lambda: {"a": i64(1)}),
    "global pool": ("y = GlobalAveragePool(x)", (3, 50, 50), dict),
    "pool": ("y = AveragePool<kernel_shape=[3,3], strides=[2,2]>(x)", (3, 20, 21), dict),
    "functions": ("a = Gelu(x)  b = Sin(a)  c = Exp(b)  y = Pow(c, x)", (37,), dict),
    "resize": (
        'y = Resize<mode="cubic">(x, , s)',
        (3, 9, 9),
        lambda: {"s": f32([1, 1, 1.7, 0.6])},
    ),
    "Fourier transform": ("y = DFT(x)", (30, 1), dict),
}


def session_for(model, threads, precision="float32"):
    options = ortpy.SessionOptions()
    options.use_deterministic_compute, options.intra_op_num_threads = True, threads
    options.precision, options.log_severity_level = precision, 3
    return ortpy.InferenceSession(model.SerializeToString(), options)


def check_batches(case, precision):
    body, shape, make_consts = CASES[case]
    sample, consts = rand(1, *shape), make_consts()
    fed, consts = (consts, {}) if case.startswith("fed") else ({}, consts)
    model = build(body, {"x": sample, **fed}, consts=consts)
    (alone,) = session_for(model, 1, precision).run(None, {"x": sample, **fed})
    model.graph.input[0].type.tensor_type.shape.dim[0].dim_param = "batch"
    for batch, threads in [(1, 4), *BATCHES.items()]:
        if batch * sample.size <= MAX_ELEMENTS:
            x = rand(batch, *shape, seed=1) * 1000
            x[batch // 2] = x[-1] = sample[0]
            (y,) = session_for(model, threads, precision).run(None, {"x": x, **fed})
            for place in (batch // 2, -1):
                assert y[place].tobytes() == alone[0].tobytes(), f"{batch=}, {threads=}"


@pytest.mark.parametrize("case", CASES)
def test_a_sample_is_the_same_in_every_batch(case):
    check_batches(case, "float32")


@pytest.mark.parametrize("precision", ["bfloat16", "int16", "int8"])
@pytest.mark.parametrize(
    "case", ["deep product", "product of many rows", "Winograd", "strided convolution", "attention"]
)
def test_so_it_is_in_a_lower_precision(case, precision):
    check_batches(case, precision)


def test_a_padded_text_does_not_depend_on_the_lengths_of_its_neighbours():
    body = """
        h = MatMul(x, w)  r = Reshape(h, heads)  q = Transpose<perm=[0,2,1,3]>(r)
        kt = Transpose<perm=[0,2,3,1]>(r)  s = MatMul(q, kt)  u = Unsqueeze(mask, middle)
        m = Where(u, s, lowest)  p = Softmax(m)  o = MatMul(p, q)  t = Transpose<perm=[0,2,1,3]>(o)
        j = Reshape(t, joined)  a = Add(j, x)  n = LayerNormalization(a, gain)  f = MatMul(n, w)
        y = Gather<axis=1>(f, first)
    """
    consts = {"w": weights(64, 64), "gain": rand(64), "lowest": f32(-3e38), "first": i64(0)}
    consts |= {"heads": i64([0, 0, 2, 32]), "joined": i64([0, 0, 64]), "middle": i64([1, 2])}
    x, answers = rand(4, 100, 64), set()
    for threads, lengths in enumerate([[9], [9, 100], [9, 3, 3], [9, 70, 100, 100]], 1):
        feeds = {"x": x[: len(lengths)], "mask": np.arange(100) < np.array(lengths)[:, None]}
        session = session_for(build(body, feeds, consts=consts, dynamic=True), threads)
        answers.add(session.run(None, feeds)[0][0].tobytes())
    assert len(answers) == 1
