"""com.microsoft's BeamSearch and GreedySearch."""

from __future__ import annotations

from typing import Any

import numpy as np

from ortpy import errors
from ortpy._kernels.dtypes import FLOAT32, INT32, numpy_type
from ortpy._kernels.runtime.control import Invoker
from ortpy.compiler.graph.ir import Fact, Graph, Node, Value
from ortpy.compiler.graph.reader import declared_shapes
from ortpy.compiler.opdef import kernels
from ortpy.compiler.opdef.bodies import own_inputs
from ortpy.compiler.opdef.infer import learn, operator_of
from ortpy.compiler.opdef.registry import MICROSOFT, operator
from ortpy.compiler.ops.text import token_search as search
from ortpy.compiler.ops.text.language_models import EncoderDecoder, Gpt, LanguageModel, Subgraph
from ortpy.runtime.constant import Array
from ortpy.runtime.plan import Recipe

GPT, ENCODER_DECODER = 0, 1
MAX_BEAMS = 128
MAX_LENGTH = 1 << 20


def _subgraph_facts(node: Node) -> None:
    """Ranks are as declared, and so are a cache's number of heads and their size."""
    for body in node.graphs:
        for value, shape in zip(body.inputs, declared_shapes(body).inputs, strict=False):
            if shape is not None:
                kept = (len(shape) - 3, len(shape) - 1) if len(shape) >= 4 else ()
                dims = [dim if axis in kept else None for axis, dim in enumerate(shape)]
                learn(value, Fact(value.dtype, dims))


class _Generator:
    """What both searches make of their node."""

    def __init__(self, node: Node) -> None:
        attrs = node.attrs
        self.attrs = {name: value for name, value in attrs.items() if isinstance(value, int)}
        self.input_names = operator_of(node).signature.inputs[: len(own_inputs(node))]
        if attrs["model_type"] not in (GPT, ENCODER_DECODER):
            raise errors.NotImplemented("model_type must be 0 (GPT-2) or 1 (T5)")
        first = attrs["init_decoder" if attrs["model_type"] == GPT else "encoder"]
        if first is None and attrs["model_type"] == ENCODER_DECODER:
            raise errors.InvalidGraph("model_type 1 needs the attribute 'encoder'")
        self.first = Subgraph(first or attrs["decoder"], node)
        self.decoder = Subgraph(attrs["decoder"], node)
        if any(parameter.name == "past_sequence_length" for parameter in self.decoder.parameters):
            raise errors.NotImplemented("a decoder whose past and present share a buffer")
        ids_shape = declared_shapes(attrs["decoder"]).inputs[0]
        self.takes_whole_sequences = ids_shape is not None and ids_shape[1:] != (1,)

    def start(
        self, invoke: Invoker, operands: tuple[Any, ...]
    ) -> tuple[LanguageModel, search.Rules, dict[str, Array]]:
        named = zip(self.input_names, operands, strict=False)
        inputs = {name: array for name, array in named if array is not None}
        captured = list(operands[len(self.input_names) :])
        model = self._model(inputs, lambda index, own: invoke(index, own + captured))
        rules = search.Rules(
            eos=self.attrs["eos_token_id"],
            pad=self.attrs["pad_token_id"],
            vocabulary=self.attrs["vocab_size"],
            max_length=_whole(inputs, "max_length", model.start.shape[1] + 1, MAX_LENGTH),
            min_length=int(_number(inputs, "min_length", 0)),
            repetition_penalty=_number(inputs, "repetition_penalty", 1.0),
            ngram_size=self.attrs["no_repeat_ngram_size"],
            vocab_mask=inputs.get("vocab_mask"),
            prefix_vocab_mask=inputs.get("prefix_vocab_mask"),
        )
        if not rules.repetition_penalty > 0:
            raise errors.InvalidArgument("repetition_penalty must be above 0")
        return model, rules, inputs

    def _model(self, inputs: dict[str, Array], invoke: Any) -> LanguageModel:
        ids, mask = inputs["input_ids"], inputs.get("attention_mask")
        if ids.dtype != np.int32 or ids.ndim != 2 or ids.size == 0:
            raise errors.InvalidArgument("input_ids must be an int32 matrix that is not empty")
        if mask is not None and mask.shape != ids.shape:
            raise errors.InvalidArgument("attention_mask must have the shape of input_ids")
        pad = self.attrs["pad_token_id"]
        if self.attrs["model_type"] == GPT:
            return Gpt(invoke, self.first, self.decoder, ids, mask, pad)
        return EncoderDecoder(
            invoke,
            self.first,
            self.decoder,
            ids,
            mask,
            pad=pad,
            start_token=self.attrs["decoder_start_token_id"],
            takes_whole_sequences=self.takes_whole_sequences,
        )


def _number(inputs: dict[str, Array], name: str, default: float) -> float:
    if name in inputs and inputs[name].size != 1:
        raise errors.InvalidArgument(f"{name} must hold one value")
    return float(inputs[name].item()) if name in inputs else default


def _whole(inputs: dict[str, Array], name: str, least: int, most: int) -> int:
    if not least <= (value := int(_number(inputs, name, least))) <= most:
        raise errors.InvalidArgument(f"{name} is {value}, but must be from {least} to {most}")
    return value


def _score_type(node: Node) -> int:
    penalty = node.input(5) or node.input(6)
    return penalty.dtype if penalty else FLOAT32


def _beam_facts(node: Node) -> list[Fact]:
    scores = _score_type(node)
    return [Fact(INT32, [None] * 3), Fact(scores, [None] * 2), Fact(scores, [None] * 4)]


@operator(domain=MICROSOFT, facts=_beam_facts, body_facts=_subgraph_facts, keeps_halves=True)
def beam_search(
    input_ids: Value,
    max_length: Value,
    min_length: Value | None = None,
    num_beams: Value | None = None,
    num_return_sequences: Value | None = None,
    length_penalty: Value | None = None,
    repetition_penalty: Value | None = None,
    vocab_mask: Value | None = None,
    prefix_vocab_mask: Value | None = None,
    attention_mask: Value | None = None,
    decoder_input_ids: Value | None = None,
    logits_processor: Value | None = None,
    *,
    decoder: Graph,
    eos_token_id: int,
    pad_token_id: int,
    decoder_start_token_id: int = -1,
    early_stopping: int = 0,
    encoder: Graph | None = None,
    init_decoder: Graph | None = None,
    model_type: int = GPT,
    no_repeat_ngram_size: int = 0,
    vocab_size: int = -1,
    node: Node,
) -> Recipe:
    generator, keeps_scores = _Generator(node), len(node.outputs) > 2
    score_type = numpy_type(_score_type(node))

    def generate(invoke: Invoker, *operands: Any) -> list[Array]:
        model, rules, inputs = generator.start(invoke, operands)
        if "decoder_input_ids" in inputs or _number(inputs, "logits_processor", 0):
            raise errors.NotImplemented("decoder_input_ids and logits_processor are for Whisper")
        width = _whole(inputs, "num_beams", 1, MAX_BEAMS)
        returned = _whole(inputs, "num_return_sequences", 1, width)
        penalty = _number(inputs, "length_penalty", 1.0)
        beams = search.Beams(width, returned, penalty, bool(early_stopping))
        sequences, *scores = search.beam_search(model, rules, beams, keeps_scores=keeps_scores)
        return [sequences, *(array.astype(score_type, copy=False) for array in scores)]

    return kernels.Driver(generate, *(graph.plan for graph in node.graphs))


def _greedy_facts(node: Node) -> Fact:
    return Fact(INT32, [None, None])


@operator(domain=MICROSOFT, facts=_greedy_facts, body_facts=_subgraph_facts, keeps_halves=True)
def greedy_search(
    input_ids: Value,
    max_length: Value,
    min_length: Value | None = None,
    repetition_penalty: Value | None = None,
    vocab_mask: Value | None = None,
    prefix_vocab_mask: Value | None = None,
    attention_mask: Value | None = None,
    *,
    decoder: Graph,
    eos_token_id: int,
    pad_token_id: int,
    decoder_start_token_id: int = -1,
    encoder: Graph | None = None,
    init_decoder: Graph | None = None,
    model_type: int = GPT,
    no_repeat_ngram_size: int = 0,
    vocab_size: int = -1,
    node: Node,
) -> Recipe:
    generator = _Generator(node)

    def generate(invoke: Invoker, *operands: Any) -> list[Array]:
        model, rules, _ = generator.start(invoke, operands)
        return [search.greedy_search(model, rules)]

    return kernels.Driver(generate, *(graph.plan for graph in node.graphs))
