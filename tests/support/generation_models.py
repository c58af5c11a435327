"""Small seeded GPT-2, T5 and Whisper models, wrapped in a search operator."""

import numpy as np
import onnx
from onnx import helper, numpy_helper

from support import build, i64, rand

VOCABULARY, HEADS, HEAD_SIZE, LAYERS, POSITIONS = 19, 2, 4, 2, 32
WIDTH = HEADS * HEAD_SIZE
PAD, EOS = 0, 1
SEARCH_INPUTS = {
    "GreedySearch": "input_ids max_length min_length repetition_penalty",
    "BeamSearch": "input_ids max_length min_length num_beams num_return_sequences length_penalty "
    "repetition_penalty",
}
SEARCH_INPUTS["Sampling"] = SEARCH_INPUTS["GreedySearch"]
SEARCH_INPUTS["WhisperBeamSearch"] = SEARCH_INPUTS["BeamSearch"]
LATER_INPUTS = {
    "Sampling": "presence_mask seed",
    "WhisperBeamSearch": "decoder_input_ids logits_processor _ _ temperature",
}
MASKS = ["vocab_mask", "prefix_vocab_mask", "attention_mask"]


class Writer:
    """Writes one subgraph. Weights of the same name are the same in every subgraph."""

    def __init__(self, weights, dtype):
        self.weights, self.lines, self.inputs, self.outputs = weights, [], [], []
        self.float = "float16" if dtype == np.float16 else "float"
        self.to = f"Cast<to={helper.np_dtype_to_tensor_dtype(np.dtype(dtype))}>"

    def op(self, op, *inputs):
        self.lines.append(f"t{len(self.lines)} = {op}({', '.join(inputs)})")
        return f"t{len(self.lines) - 1}"

    def const(self, name, array):
        self.weights.setdefault(name, array)
        return name

    def weight(self, name, *shape):
        return self.const(name, rand(*shape, seed=sum(name.encode())) * np.float32(0.6))

    def integers(self, name, shape):
        self.inputs.append(f"int32[{shape}] {name}")
        return name

    def floats(self, name, shape):
        self.inputs.append(f"{self.float}[{shape}] {name}")
        return self.op("Cast<to=1>", name)

    def give(self, name, shape, value):
        self.lines.append(f"{name} = {self.to}({value})")
        self.outputs.append(f"{self.float}[{shape}] {name}")

    def embed(self, table, ids, size=VOCABULARY):
        return self.op("Gather", self.weight(table, size, WIDTH), ids)

    def heads(self, x, name):
        x = self.op("MatMul", x, self.weight(name, WIDTH, WIDTH))
        x = self.op("Reshape", x, self.const("split_heads", i64([0, 0, HEADS, HEAD_SIZE])))
        return self.op("Transpose<perm=[0,2,1,3]>", x)

    def attend(self, x, keys, values, name, mask=None):
        scores = self.op("MatMul", self.heads(x, name), self.op("Transpose<perm=[0,1,3,2]>", keys))
        if mask:
            mask = self.op("Unsqueeze", self.op("Cast<to=1>", mask), self.const("two", i64([1, 2])))
            scores = self.op("Add", scores, self.op("Mul", mask, self.const("big", np.float32(30))))
        y = self.op(
            "Transpose<perm=[0,2,1,3]>", self.op("MatMul", self.op("Softmax", scores), values)
        )
        y = self.op("Reshape", y, self.const("join_heads", i64([0, 0, WIDTH])))
        return self.op("Tanh", self.op("Add", x, y))

    def give_logits(self, x):
        logits = self.op("MatMul", x, self.weight("unembed", WIDTH, VOCABULARY))
        likelier_end = self.const("bias", np.eye(VOCABULARY, dtype=np.float32)[EOS])
        self.give("logits", f"b,s,{VOCABULARY}", self.op("Add", logits, likelier_end))
        self.outputs.insert(0, self.outputs.pop())

    def graph(self):
        signature = f"({', '.join(self.inputs)}) => ({', '.join(self.outputs)})"
        return onnx.parser.parse_graph(f"part {signature} {{ {' '.join(self.lines)} }}")


def cache_shape(length):
    return f"b,{HEADS},{length},{HEAD_SIZE}"


def gpt(w, table="words"):
    x = w.embed(table, w.integers("input_ids", "b,s"))
    x = w.op("Add", x, w.embed("places", w.integers("position_ids", "b,s"), POSITIONS))
    mask, first = w.integers("attention_mask", "b,total"), w.const("first", i64([0]))
    for layer in range(LAYERS):
        new = [w.op("Unsqueeze", w.heads(x, f"{part}{layer}"), first) for part in "kv"]
        past = w.floats(f"past_{layer}", "2," + cache_shape("past"))
        present = w.op("Concat<axis=3>", past, w.op("Concat<axis=0>", *new))
        w.give(f"present_{layer}", "2," + cache_shape("total"), present)
        keys, values = (w.op("Gather", present, w.const(f"index{i}", i64(i))) for i in (0, 1))
        x = w.attend(x, keys, values, f"q{layer}", mask)
    w.give_logits(x)
    return w.graph()


def cache_names(kind):
    return [f"{part}_{kind}_{layer}" for layer in range(LAYERS) for part in ("key", "value")]


def t5_layers(w, ids, mask, past, crossed):
    x = w.embed("words", ids)
    for layer in range(LAYERS):
        present = []
        for index in (2 * layer, 2 * layer + 1):
            new = w.heads(x, name := cache_names("self")[index])
            present.append(w.op("Concat<axis=2>", past[index], new) if past else new)
            w.give(f"present_{name}", cache_shape("total"), present[-1])
        x = w.attend(x, *present, f"q{layer}")
        x = w.attend(x, *crossed[2 * layer : 2 * layer + 2], f"cross{layer}", mask)
    w.give_logits(x)


def t5_encoder(w, starts_decoding):
    states = w.embed("words", w.integers("encoder_input_ids", "b,e"))
    mask = w.integers("encoder_attention_mask", "b,e")
    crossed = [w.heads(states, name) for name in cache_names("cross")]
    if starts_decoding:
        w.give("encoder_hidden_states", f"b,e,{WIDTH}", states)
        t5_layers(w, w.integers("decoder_input_ids", "b,1"), mask, None, crossed)
    for name, value in zip(cache_names("cross"), crossed, strict=True):
        w.give(f"present_{name}", cache_shape("e"), value)
    return w.graph()


def t5_decoder(w, takes_states):
    ids, mask = w.integers("input_ids", "b,1"), w.integers("encoder_attention_mask", "b,e")
    if takes_states:
        w.floats("encoder_hidden_states", f"b,e,{WIDTH}")
    past = [w.floats(f"past_{name}", cache_shape("past")) for name in cache_names("self")]
    crossed = [w.floats(f"past_{name}", cache_shape("e")) for name in cache_names("cross")]
    t5_layers(w, ids, mask, past, crossed)
    return w.graph()


def whisper_encoder(w):
    states = w.op("Transpose<perm=[0,2,1]>", w.floats("encoder_input_ids", f"b,{WIDTH},e"))
    crossed = [w.heads(states, name) for name in cache_names("cross")]
    w.give("encoder_hidden_states", f"b,e,{WIDTH}", states)
    t5_layers(w, w.integers("decoder_input_ids", "b,s"), None, None, crossed)
    for name, value in zip(cache_names("cross"), crossed, strict=True):
        w.give(f"present_{name}", cache_shape("e"), value)
    return w.graph()


def whisper_decoder(w, shares_buffers):
    ids = w.integers("input_ids", "b,1")
    past = [w.floats(f"past_{name}", cache_shape("past")) for name in cache_names("self")]
    crossed = [w.floats(f"past_{name}", cache_shape("e")) for name in cache_names("cross")]
    if shares_buffers:
        zero, two = w.const("first", i64([0])), w.const("length_axis", i64([2]))
        seen = w.op("Cast<to=7>", w.integers("past_sequence_length", "1"))
        past = [w.op("Slice", buffer, zero, seen, two) for buffer in past]
        w.integers("beam_width", "1"), w.integers("cache_indirection", "n,beams,total")
    t5_layers(w, ids, None, past, crossed)
    return w.graph()


WHISPERS = {
    "whisper": lambda w: {"encoder": whisper_encoder(w()), "decoder": whisper_decoder(w(), False)},
    "buffers": lambda w: {"encoder": whisper_encoder(w()), "decoder": whisper_decoder(w(), True)},
}
ARCHITECTURES = {
    "gpt": lambda w: {"decoder": gpt(w())},
    "gpt_with_init_decoder": lambda w: {"decoder": gpt(w()), "init_decoder": gpt(w(), "prompt")},
    "t5": lambda w: {"encoder": t5_encoder(w(), False), "decoder": t5_decoder(w(), False)},
    "t5_older": lambda w: {"encoder": t5_encoder(w(), True), "decoder": t5_decoder(w(), True)},
}


def search_model(op, architecture, feeds, outputs, dtype=np.float32, shared=True, **attributes):
    """With `shared`, the subgraphs read their weights from the outer graph."""
    weights = {}
    graphs = (ARCHITECTURES | WHISPERS)[architecture](lambda: Writer(weights, dtype))
    if not shared:
        for graph in graphs.values():
            graph.initializer.extend(
                numpy_helper.from_array(np.asarray(array), name) for name, array in weights.items()
            )
    if "encoder" in graphs:
        attributes |= {"model_type": 1 + (architecture in WHISPERS), "decoder_start_token_id": 2}
    order = [*SEARCH_INPUTS[op].split(), *MASKS, *LATER_INPUTS.get(op, "").split()]
    inputs = [name if name in feeds else "" for name in order]
    attributes = {"eos_token_id": EOS, "pad_token_id": PAD, **graphs, **attributes}
    node = helper.make_node(op, inputs, outputs, "search", domain="com.microsoft", **attributes)
    return build([node], feeds, outputs, weights if shared else None, 17, dynamic=True)
