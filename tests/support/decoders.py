"""Tiny language models, written in the ways that exporters write them."""

import numpy as np
import onnx
from onnx import helper

from support import build, f32, i64, load, rand

VOCABULARY, WIDTH, HEADS, KEY_HEADS, SIZE, LAYERS = 40, 64, 4, 2, 16, 2

GROUPED = """
    last64 = ReduceSum<keepdims = 0>(attention_mask, one) less = Sub(last64, one)
    last = Cast<to = 6>(less) total64 = Shape<start = 1>(attention_mask)
    total = Cast<to = 6>(total64)
"""
GROUPED_LAYER = """
    a#, present_#_key, present_#_value = com.microsoft.GroupQueryAttention
        <num_heads = 4, kv_num_heads = 2, do_rotary = 1 {window}>
        (q#, k#, v#, past_#_key, past_#_value, last, total, cosines, sines)
"""
# The mask comes from the past's length, as in transformers.
CONCATENATED = """
    seen = Shape<start = 2, end = 3>(past_0_key) added = Shape<start = 1>(input_ids)
    all = Add(seen, added) seen0 = Squeeze(seen) all0 = Squeeze(all)
    rows = Range(seen0, all0, step) column = Unsqueeze(rows, one)
    columns = Range(origin, all0, step)
    causal = LessOrEqual(columns, {column}) real = Cast<to = 9>(attention_mask)
    shown = And(causal, real) terms = Where(shown, nothing, hidden)
"""
CONCATENATED_LAYER = """
    q#a = Reshape(q#, by_head) q#b = Transpose<perm = [0, 2, 1, 3]>(q#a)
    k#a = Reshape(k#, by_head) k#b = Transpose<perm = [0, 2, 1, 3]>(k#a)
    v#a = Reshape(v#, by_head) v#b = Transpose<perm = [0, 2, 1, 3]>(v#a)
    present_#_key = Concat<axis = -2>(past_#_key, k#b)
    present_#_value = Concat<axis = -2>(past_#_value, v#b)
    n# = Shape<start = 2>(present_#_key) wide# = Concat<axis = 0>(grouped, n#)
    flat# = Concat<axis = 0>(heads, n#)
    k#c = Unsqueeze(present_#_key, two) k#d = Expand(k#c, wide#) k#e = Reshape(k#d, flat#)
    v#c = Unsqueeze(present_#_value, two) v#d = Expand(v#c, wide#) v#e = Reshape(v#d, flat#)
    k#f = Transpose<perm = [0, 1, 3, 2]>(k#e) s# = MatMul(q#b, k#f) m# = Add(s#, terms)
    p# = {softmax}(m#) o# = MatMul(p#, v#e) t# = Transpose<perm = [0, 2, 1, 3]>(o#)
    a# = Reshape(t#, joined)
"""
# A running sum over the tokens: a state that cannot be cut short.
RECURRENCE = """
    sums = CumSum(embedded, step) recalled = Add(sums, past_sum) mixed = Sin(recalled)
    x0 = Add(embedded, mixed) present_sum = Slice(recalled, back, far, one)
"""


def _product(consts, x, y, columns, bits, dtype):
    seed = len(consts)
    if bits is None:
        consts[f"w_{y}"] = (rand(WIDTH, columns, seed=seed) / 12).astype(dtype)
        return f" {y} = MatMul({x}, w_{y}) "
    consts[f"w_{y}"] = np.random.default_rng(seed).integers(0, 256, (columns, 2, 16), np.uint8)
    consts[f"s_{y}"] = (rand(columns, 2, seed=seed) / 60).astype(dtype)
    attrs = f"K = {WIDTH}, N = {columns}, block_size = 32"
    return f" {y} = com.microsoft.MatMulNBits<{attrs}>({x}, w_{y}, s_{y}) "


def decoder_model(style, dtype=np.float32, bits=None, context=1024, window=0, recurrent=False):
    """`style` is grouped (onnxruntime-genai), concatenated (torch.onnx), unfused (the same, with
    attention that no pass recognises) or unmasked (traced for one token).
    """
    angles = np.outer(np.arange(context), 0.5 ** np.arange(SIZE // 2))
    floats = {"table": rand(VOCABULARY, WIDTH), "places": rand(context, WIDTH) / 2}
    floats |= {"cosines": np.cos(angles), "sines": np.sin(angles), "nothing": 0, "hidden": -1e4}
    consts = {name: np.asarray(x, dtype) for name, x in floats.items()}
    integers = {"one": [1], "two": [2], "back": [-1], "far": [1 << 40], "step": 1, "origin": 0}
    integers |= {"by_head": [0, 0, -1, SIZE], "joined": [0, 0, -1], "heads": [1, HEADS]}
    consts |= {name: i64(x) for name, x in (integers | {"grouped": [1, KEY_HEADS, 2]}).items()}
    inputs = {"input_ids": ["batch", "added"], "attention_mask": ["batch", "total"]}
    if style == "grouped":
        text = GROUPED + "embedded = Gather(table, input_ids)"
        sliding = f", sliding_window_cache = 1, local_window_size = {window}" if window else ""
        layer = GROUPED_LAYER.format(window=sliding)
    else:
        inputs["position_ids"] = ["batch", "added"]
        text = CONCATENATED.format(column="all" if style == "unmasked" else "column")
        text += "words = Gather(table, input_ids) where = Gather(places, position_ids)"
        text += " embedded = Add(words, where)"
        layer = CONCATENATED_LAYER.format(softmax="Sigmoid" if style == "unfused" else "Softmax")
    text += RECURRENCE if recurrent else " x0 = Identity(embedded) "
    states = {"past_sum": ["batch", 1, WIDTH]} if recurrent else {}
    for n in range(LAYERS):
        for name, heads in zip("qkv", (HEADS, KEY_HEADS, KEY_HEADS), strict=True):
            text += _product(consts, f"x{n}", f"{name}{n}", heads * SIZE, bits, dtype)
        text += layer.replace("#", str(n)) + f"b{n} = Tanh(a{n}) x{n + 1} = Add(x{n}, b{n})"
        shape = ["batch", KEY_HEADS, "past", "size" if style == "grouped" else SIZE]
        states |= {f"past_{n}_{kind}": shape for kind in ("key", "value")}
    text += _product(consts, f"x{LAYERS}", "logits", VOCABULARY, bits, dtype)

    model = build(text, {}, [], consts)
    declare, code = helper.make_tensor_value_info, helper.np_dtype_to_tensor_dtype(np.dtype(dtype))
    model.graph.input.extend(declare(n, onnx.TensorProto.INT64, s) for n, s in inputs.items())
    model.graph.input.extend(declare(name, code, shape) for name, shape in states.items())
    model.graph.output.append(declare("logits", code, ["batch", "added", VOCABULARY]))
    model.graph.output.extend(declare(n.replace("past", "present"), code, None) for n in states)
    return model


def merged(with_past):
    """As optimum merges two graphs: an If chooses, and the weights lie outside it."""
    model = onnx.ModelProto()
    model.CopyFrom(with_past)
    branch = helper.make_graph(model.graph.node, "branch", [], model.graph.output)
    names = [output.name for output in model.graph.output]
    choice = helper.make_node(
        "If",
        ["use_cache_branch"],
        [f"{name}." for name in names],
        then_branch=branch,
        else_branch=branch,
    )
    del model.graph.node[:]
    model.graph.node.append(choice)
    for output in model.graph.output:
        output.name += "."
    model.graph.input.append(helper.make_tensor_value_info("use_cache_branch", 9, [1]))
    return model


def all_logits(model, tokens, runtime):
    """For each position, from one plain call with an empty past."""
    session, feeds = load(model, 1, runtime=runtime), {}
    for entry in session.get_inputs():
        sizes = {"batch": 1, "past": len(tokens) if "size" in entry.shape else 0, "size": SIZE}
        dtype = np.float16 if "16" in entry.type else np.float32
        feeds[entry.name] = {
            "input_ids": i64([tokens]),
            "attention_mask": np.ones((1, len(tokens)), np.int64),
            "position_ids": i64([range(len(tokens))]),
        }.get(entry.name)
        if feeds[entry.name] is None:
            feeds[entry.name] = np.zeros([sizes.get(n, n) for n in entry.shape], dtype)
    return f32(session.run(["logits"], feeds)[0][0])
