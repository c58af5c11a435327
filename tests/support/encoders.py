"""Small text encoders, spelt in the ways that exporters spell them."""

import numpy as np
from onnx import TensorProto

from support import INT64_MAX, f32, i64, rand

WIDTH, HEADS, DEPTH, LAYERS, POSITIONS = 16, 2, 8, 2, 640
LOWEST = np.finfo(np.float32).min

CONSTANTS = {
    "words": rand(50, WIDTH),
    "places": rand(1, POSITIONS, WIDTH),
    "gamma": rand(WIDTH),
    "distances": rand(2 * POSITIONS, HEADS),
    "angles": rand(1, 1, POSITIONS, DEPTH),
    **{name: i64([value]) for name, value in {"l0": 0, "l1": 1, "l2": 2, "l4": 4}.items()},
    **{name: i64(value) for name, value in {"i0": 0, "i1": 1, "middle": POSITIONS}.items()},
    "zero": f32(0),
    "one": f32(1),
    "lowest": LOWEST,
    "minus_inf": f32(-np.inf),
    "mild": f32(-10000),
    "tiny": f32(1e-9),
    "window": i64(3),
    "last": i64([-1]),
    "end": i64([INT64_MAX]),
    "l12": i64([1, 2]),
    "l13": i64([1, 3]),
    "split": i64([0, 0, HEADS, DEPTH]),
    "join": i64([0, 0, WIDTH]),
    "free_heads": i64([-1, DEPTH]),
    "heads": i64([HEADS]),
    "depth": i64([DEPTH]),
    "flat": i64([-1, WIDTH]),
    "width": i64([WIDTH]),
    **{
        f"w{name}{layer}": rand(WIDTH, WIDTH, seed=10 * layer + index) / 3
        for layer in range(LAYERS)
        for index, name in enumerate("qkvof")
    },
    **{f"wqkv{layer}": rand(WIDTH, 3 * WIDTH, seed=layer) / 3 for layer in range(LAYERS)},
    "key_positions": rand(HEADS, 12, DEPTH),
    "query_positions": rand(HEADS, 12, DEPTH, seed=1),
    "reach": i64(6),
    "farthest": i64(11),
    "root": f32(3),
    "bqkv": rand(3 * WIDTH),
}

PROLOGUE = f"""
    length = Shape<start = 1>(ids) sizes = Shape(mask) mask_length = Shape<start = 1>(mask)
    count = Squeeze(length) steps = Range(i0, count, i1) column = Unsqueeze(steps, l1)
    ahead = Sub(steps, column)
    real = Cast<to = {TensorProto.FLOAT}>(mask) flags = Cast<to = {TensorProto.BOOL}>(mask)
    keys = Unsqueeze(flags, l12) queries = Unsqueeze(flags, l13)
    real_keys = Unsqueeze(real, l12) hidden = Sub(one, real_keys)
    embedded = Gather(words, ids) placed = Slice(places, l0, length, l1)
    summed = Add(embedded, placed) x0 = LayerNormalization(summed, gamma)
"""
SOFTMAX = "p# = Softmax(masked#)"
# Each makes the weights p# from scores#, where # is the layer.
MASKINGS = {
    "lowest": f"m# = Mul(hidden, lowest) masked# = Add(scores#, m#) {SOFTMAX}",
    "mild": f"m# = Mul(hidden, mild) masked# = Add(scores#, m#) {SOFTMAX}",
    "infinite": f"m# = Where(keys, zero, minus_inf) masked# = Add(scores#, m#) {SOFTMAX}",
    "guarded": """
        m# = Where(keys, zero, minus_inf) masked# = Add(scores#, m#) raw# = Softmax(masked#)
        nan# = IsNaN(raw#) p# = Where(nan#, zero, raw#)""",
    "filled": f"""
        off# = Not(keys) size# = Shape(scores#) m# = Expand(off#, size#)
        masked# = Where(m#, lowest, scores#) {SOFTMAX}""",
    "outer": f"m# = And(keys, queries) masked# = Where(m#, scores#, lowest) {SOFTMAX}",
    "cleared": """
        both# = And(keys, queries) m# = Not(both#) masked# = Where(m#, lowest, scores#)
        raw# = Softmax(masked#) p# = Where(m#, zero, raw#)""",
    "causal": f"""
        past# = LessOrEqual(ahead, i0) m# = And(keys, past#)
        masked# = Where(m#, scores#, lowest) {SOFTMAX}""",
    "windowed": f"""
        far# = Abs(ahead) near# = Less(far#, window) m# = And(keys, near#)
        masked# = Where(m#, scores#, mild) {SOFTMAX}""",
    "biased": f"""
        at# = Add(ahead, middle) terms# = Gather(distances, at#)
        bias# = Transpose<perm = [2, 0, 1]>(terms#) m# = Mul(hidden, lowest) both# = Add(bias#, m#)
        masked# = Add(scores#, both#) {SOFTMAX}""",
}
PROJECTIONS = "q# = MatMul(x#, wq#) k# = MatMul(x#, wk#) v# = MatMul(x#, wv#)"
SPLIT = (
    PROJECTIONS
    + """
    qs# = Reshape(q#, TARGET) ks# = Reshape(k#, TARGET) vs# = Reshape(v#, TARGET)
    qh# = Transpose<perm = [0, 2, 1, 3]>(qs#) kh# = Transpose<perm = [0, 2, 1, 3]>(ks#)
    vh# = Transpose<perm = [0, 2, 1, 3]>(vs#)
"""
)
ATTEND = """
    kt# = Transpose<perm = [0, 1, 3, 2]>(kh#) scores# = MatMul(qh#, kt#) MASKING
    mixed# = MatMul(p#, vh#)
"""
JOIN = "back# = Transpose<perm = [0, 2, 1, 3]>(mixed#) joined# = Reshape(back#, join)"
ROTATE = """
    turn# = Slice(angles, l0, length, l2) cos# = Cos(turn#) sin# = Sin(turn#)
    a# = Slice(qh#, l0, l4, last) b# = Slice(qh#, l4, end, last) nb# = Neg(b#)
    swapped# = Concat<axis = -1>(nb#, a#) c# = Mul(qh#, cos#) s# = Mul(swapped#, sin#)
    qr# = Add(c#, s#)
"""
FOLD = """
    fold# = Concat<axis = 0>(last, length, depth)
    qf# = Reshape(qh#, fold#) kf# = Reshape(kh#, fold#) vf# = Reshape(vh#, fold#)
    kt# = Transpose<perm = [0, 2, 1]>(kf#) plain# = MatMul(qf#, kt#) BIAS
    unfold# = Concat<axis = 0>(last, heads, length, length) scores# = Reshape(folded#, unfold#)
    MASKING
    refold# = Concat<axis = 0>(last, length, length) pf# = Reshape(p#, refold#)
    mf# = MatMul(pf#, vf#) apart# = Concat<axis = 0>(last, heads, length, depth)
    mixed# = Reshape(mf#, apart#)
"""
DISENTANGLE = """
    texts# = Shape<end = 1>(x#) copies# = Concat<axis = 0>(texts#, l1, l1)
    matrices# = Shape<end = 1>(qf#) all# = Concat<axis = 0>(matrices#, length, length)
    to_key# = Sub(reach, ahead) near# = Clip(to_key#, i0, farthest) ie# = Expand(near#, all#)
    to_query# = Add(reach, ahead) j# = Clip(to_query#, i0, farthest) je# = Expand(j#, all#)
    pk# = Tile(key_positions, copies#) pkt# = Transpose<perm = [0, 2, 1]>(pk#)
    pq# = Tile(query_positions, copies#) pqt# = Transpose<perm = [0, 2, 1]>(pq#)
    c2p# = MatMul(qf#, pkt#) ci# = GatherElements<axis = -1>(c2p#, ie#) cs# = Div(ci#, root)
    p2c# = MatMul(kf#, pqt#) pj# = GatherElements<axis = -1>(p2c#, je#)
    pt# = Transpose<perm = [0, 2, 1]>(pj#) ps# = Div(pt#, root) terms# = Add(cs#, ps#)
    folded# = Add(plain#, terms#)
"""
MICROSOFT = f"""
    mask32# = Cast<to = {TensorProto.INT32}>(mask)
    joined# = com.microsoft.Attention<num_heads = {HEADS}>(x#, wqkv#, bqkv, mask32#)
"""
# Each makes joined# from x#.
ATTENTIONS = {
    "plain": SPLIT.replace("TARGET", "split") + ATTEND + JOIN,
    "sized by the mask": "target# = Concat<axis = 0>(sizes, free_heads)"
    + SPLIT.replace("TARGET", "target#")
    + ATTEND
    + JOIN,
    "flattened": SPLIT.replace("TARGET", "split").replace(
        "q# = MatMul(x#, wq#)",
        """flat# = Reshape(x#, flat) product# = Gemm(flat#, wq#, gamma) whole# = Shape(x#)
        q# = Reshape(product#, whole#)""",
    )
    + ATTEND
    + JOIN,
    "rotary": SPLIT.replace("TARGET", "split") + ROTATE + ATTEND.replace("qh#", "qr#") + JOIN,
    "folded": SPLIT.replace("TARGET", "split")
    + FOLD.replace("BIAS", "folded# = Identity(plain#)")
    + JOIN,
    "disentangled": SPLIT.replace("TARGET", "split") + FOLD.replace("BIAS", DISENTANGLE) + JOIN,
    "standard": f"""{PROJECTIONS} m# = And(keys, queries) wide# = Or(m#, keys)
        joined# = Attention<q_num_heads = {HEADS}, kv_num_heads = {HEADS}>(q#, k#, v#, wide#)""",
    "microsoft": MICROSOFT,
}
FEED_FORWARD = """
    o# = MatMul(joined#, wo#) r# = Add(o#, x#) n# = LayerNormalization(r#, gamma)
    f# = MatMul(n#, wf#) g# = Tanh(f#) x@ = Add(g#, n#)
"""
# Each makes y from h.
ENDINGS = {
    "states": "y = Identity(h)",
    "first token": "y = Gather<axis = 1>(h, i0)",
    "mean": """
        w = Unsqueeze(real, l2) weighed = Mul(h, w) total = ReduceSum<keepdims = 0>(weighed, l1)
        n = ReduceSum(real, l1) some = Max(n, tiny) y = Div(total, some)""",
    "max": """
        w = Unsqueeze(flags, l2) off = Not(w) kept = Where(off, mild, h)
        y = ReduceMax<keepdims = 0>(kept, l1)""",
    "product": "w = Unsqueeze(real, l1) y = MatMul(w, h)",
    "last token": """
        n = ReduceSum(mask, l1) at = Sub(n, i1) y = GatherND<batch_dims = 1>(h, at)""",
    "last token, flat": """
        n = ReduceSum<keepdims = 0>(mask, l1) at = Max(n, i1) batch = Gather(sizes, i0)
        texts = Range(i0, batch, i1) starts = Mul(texts, count) ends = Add(starts, at)
        picks = Sub(ends, i1) rows = Reshape(h, flat) y = Gather(rows, picks)""",
    "plain mean": "y = ReduceMean(h, l1)",
}


def encoder(ending="states", masking="lowest", attention="plain"):
    """The text of a graph from `ids` and `mask` to `y`."""
    layer = ATTENTIONS[attention].replace("MASKING", MASKINGS[masking]) + FEED_FORWARD
    layers = (layer.replace("#", str(i)).replace("@", str(i + 1)) for i in range(LAYERS))
    return f"{PROLOGUE} {' '.join(layers)} h = Identity(x{LAYERS}) {ENDINGS[ending]}"


def batch(*texts):
    """Feeds from strings such as "xx..x", in which a dot is padding."""
    mask = i64([[letter != "." for letter in text] for text in texts])
    return {"ids": np.random.default_rng(mask.shape).integers(50, size=mask.shape), "mask": mask}
